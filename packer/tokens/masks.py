"""Masks and labels from the columns of tokens/."""

import numpy as np
import pyarrow as pa

from packer.folder.arrow import offsets_of, sizes_of, view


def spans_of(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """The no-loss spans of all samples as pairs, and how many each sample has."""
    column = batch.column("no_loss_spans")
    offsets = view(column.offsets)
    return view(column.values.values).reshape(-1, 2)[offsets[0] : offsets[-1]], np.diff(offsets)


def loss_mask(batch: pa.RecordBatch) -> np.ndarray:
    """Whether each token of the samples, laid end to end, has loss. Nothing predicts a sample's first token."""
    starts = offsets_of(sizes_of(batch.column("input_ids")))
    spans, counts = spans_of(batch)
    edges = np.concatenate([[0], (spans + starts[:-1].repeat(counts)[:, None]).ravel(), starts[-1:]])
    mask = (np.arange(len(edges) - 1) % 2 == 0).repeat(np.diff(edges))
    mask[starts[:-1]] = False
    return mask


def trained_counts(batch: pa.RecordBatch) -> np.ndarray:
    spans, counts = spans_of(batch)
    masked = offsets_of(spans[:, 1] - np.maximum(spans[:, 0], 1))
    return sizes_of(batch.column("input_ids")) - 1 - np.diff(masked[offsets_of(counts)])
