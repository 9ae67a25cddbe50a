"""The tokens/ folder. `to_batch` makes its columns, `labels_of` gives a sample its labels, and `TokensFolder` reads it.

The pipeline gives a sample as ids and spans, each with an end, a role and a weight:

    ids        [7, 8, 9, 10, 11]
    span_ends  [1,      2,    3,         4,     5]
    roles      [markup, user, reasoning, reply, markup]
    weights    [0,      0,    1,         0.5,   0]

No labels are stored. The columns name the [start, end) spans whose weight is not 1:

    no_loss_spans   [[0, 2], [4, 5]]
    weighted_spans  [[3, 4]]
    span_weights    [0.5]

Nothing predicts a sample's first token, so that never has loss either. A row of a shard gets:

    labels        [-100, -100, 9,  10, -100]
    loss_weights  [   0,    0, 1, 0.5,    0]

The functions here work on many samples at once, laid end to end in flat arrays. `lengths` then has the number of tokens
of each sample, and `counts` its number of spans. `lists` cuts such an array into a column, and `flat` undoes that.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from packer.arrays import offsets_of, ranges_of, sums_of
from packer.errors import PackerError, record_at
from packer.model import NO_LOSS, Json, Samples
from packer.store.arrow import flat, lists, map_stream, map_verified, numbers, sizes_of, texts, view
from packer.store.images import work_of
from packer.store.kept import arrow_type, kept_names
from packer.store.manifest import checksum_of_open, differing_checksum, fingerprint, listed_path, read_manifest, verify
from packer.store.staging import finished_folder
from packer.store.tokenizer import Architecture, Vocabulary, read_architecture

REJECTED = "rejected.jsonl"
LEFT_OUT = ("where", "limit", "repeat", "share")  # the reasons in rejected.jsonl that are a recipe's choice, no fault

Read = TypeVar("Read")


class Origins(NamedTuple):
    """Where the samples came from. Each list has an entry for each sample."""

    sources: list[str]
    lines: list[int]
    hashes: list[int]  # of the records
    full_lengths: list[int]  # before truncation
    turns_cut: list[int]
    fields: list[Json]  # those that are kept; an empty list if there are none


def to_batch(samples: Samples, origins: Origins, types: Json) -> pa.RecordBatch:
    """The columns of a file of tokens/, as docs/format.md lists them. `types` are those of the kept fields."""
    turn_ends = samples.span_ends[samples.turn_ends + samples.first_spans().repeat(samples.turn_counts)]
    warnings = np.zeros(len(samples.lengths), np.int32)
    warned_samples, _, bits = samples.warnings.T
    np.bitwise_or.at(warnings, warned_samples, bits)
    columns = {
        "input_ids": lists(numbers(samples.ids), samples.lengths),
        **_span_columns(samples),
        "source": texts(origins.sources),
        "line": numbers(origins.lines, np.int64),
        "record_hash": numbers(origins.hashes, np.int64),
        "turn_ends": lists(numbers(turn_ends), samples.turn_counts),
        "notes": numbers(warnings),  # the stored name of the warnings
        "full_length": numbers(origins.full_lengths),
        "turns_cut": numbers(origins.turns_cut),
    }
    for name, kind in types.items():
        columns[name] = pa.array([fields[name] for fields in origins.fields], arrow_type(kind))
    return pa.record_batch(columns)


def _span_columns(samples: Samples) -> dict[str, pa.Array]:
    """Spans with no token go. Neighbours with one weight become one span, and so do those with one role."""
    starts, count = samples.span_starts(), len(samples.lengths)
    has_tokens = samples.span_ends > starts
    owners = np.arange(count).repeat(samples.span_counts)  # the sample of each span
    owners, starts, ends, roles, weights = (
        values[has_tokens] for values in (owners, starts, samples.span_ends, samples.roles, samples.weights)
    )

    def by_sample(values: pa.Array, of_spans: np.ndarray) -> pa.Array:
        return lists(values, np.bincount(owners[of_spans], minlength=count))

    firsts, lasts = _runs(weights, owners)
    runs, run_weights = np.stack([starts[firsts], ends[lasts]], 1), weights[firsts]
    is_masked, is_weighted = run_weights == 0, (run_weights != 0) & (run_weights != 1)
    _, role_lasts = _runs(roles, owners)
    return {
        "no_loss_spans": by_sample(_pairs(runs[is_masked]), firsts[is_masked]),
        "weighted_spans": by_sample(_pairs(runs[is_weighted]), firsts[is_weighted]),
        "span_weights": by_sample(numbers(run_weights[is_weighted], np.float32), firsts[is_weighted]),
        "role_ends": by_sample(numbers(ends[role_lasts]), role_lasts),
        "roles": by_sample(numbers(roles[role_lasts], np.int8), role_lasts),
    }


def _pairs(spans: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(numbers(spans), 2)


def _runs(values: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last index of each run of equal values within a sample."""
    differs_from_next = (values[1:] != values[:-1]) | (owners[1:] != owners[:-1])
    last = np.flatnonzero(np.append(differs_from_next, True))
    return np.append(0, last[:-1] + 1), last


def labels_of(ids: np.ndarray, lengths: np.ndarray, no_loss_spans: np.ndarray, counts: np.ndarray) -> np.ndarray:
    starts = offsets_of(lengths)
    edges = (no_loss_spans + starts[:-1].repeat(counts)[:, None]).ravel()  # now from the start of `ids`
    sizes = np.diff(edges, prepend=0, append=len(ids))
    is_masked = np.arange(len(sizes)) % 2 == 1  # between the edges, trained and masked runs take turns
    labels = ids.copy()
    labels[is_masked.repeat(sizes)] = NO_LOSS
    labels[starts[:-1]] = NO_LOSS
    return labels


def weights_of(
    labels: np.ndarray, lengths: np.ndarray, weighted_spans: np.ndarray, counts: np.ndarray, span_weights: np.ndarray
) -> np.ndarray:
    """The weight of each token. It is 0 where the label is -100."""
    weights = (labels != NO_LOSS).astype(np.float32)
    starts, ends = (weighted_spans + offsets_of(lengths)[:-1].repeat(counts)[:, None]).T
    weights[ranges_of(starts, ends - starts)] *= span_weights.repeat(ends - starts)
    return weights


def spans_of(batch: pa.RecordBatch, name: str = "no_loss_spans") -> tuple[np.ndarray, np.ndarray]:
    """The spans of all samples, and how many each sample has."""
    return flat(batch.column(name)), sizes_of(batch.column(name))


def batch_labels(batch: pa.RecordBatch) -> np.ndarray:
    column = batch.column("input_ids")
    return labels_of(flat(column), sizes_of(column), *spans_of(batch))


def trained_counts(batch: pa.RecordBatch) -> np.ndarray:
    """How many tokens of each sample have loss."""
    spans, counts = spans_of(batch)
    after_the_first = sizes_of(batch.column("input_ids")) - 1
    masked_after_the_first = sums_of(spans[:, 1] - np.maximum(spans[:, 0], 1), counts)
    return after_the_first - masked_after_the_first


def has_weights(batch: pa.RecordBatch) -> bool:
    """Whether some weight is neither 0 nor 1. Before format 3, none could be."""
    return "span_weights" in batch.schema.names and bool(sizes_of(batch.column("span_weights")).any())


def batch_weights(batch: pa.RecordBatch) -> np.ndarray:
    labels, lengths = batch_labels(batch), sizes_of(batch.column("input_ids"))
    if not has_weights(batch):
        return (labels != NO_LOSS).astype(np.float32)
    return weights_of(labels, lengths, *spans_of(batch, "weighted_spans"), flat(batch.column("span_weights")))


def sample_weights(batch: pa.RecordBatch) -> np.ndarray:
    """For each sample, the sum of its tokens' weights."""
    if not has_weights(batch):
        return trained_counts(batch).astype(np.float64)
    starts = offsets_of(sizes_of(batch.column("input_ids")))[:-1]
    return np.add.reduceat(batch_weights(batch), starts, dtype=np.float64)


def times_weight(batch: pa.RecordBatch, factor: float) -> pa.RecordBatch:
    """The same samples, with each weight multiplied."""
    weights, firsts = batch_weights(batch) * np.float32(factor), offsets_of(sizes_of(batch.column("input_ids")))
    # A sample's first token has the weight 0, so no other run reaches into the next sample.
    edges = np.flatnonzero(np.diff(weights, prepend=0, append=0))
    starts, ends = edges[:-1], edges[1:]
    is_weighted = ~np.isin(weights[starts], (0, 1))
    starts, ends = starts[is_weighted], ends[is_weighted]
    counts = np.diff(np.searchsorted(starts, firsts))
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns["weighted_spans"] = lists(_pairs(np.stack([starts, ends], 1) - firsts[:-1].repeat(counts)[:, None]), counts)
    columns["span_weights"] = lists(numbers(weights[starts], np.float32), counts)
    return pa.record_batch(columns)


def ends_record(batch: pa.RecordBatch) -> np.ndarray:
    """Whether each sample is the last of its record."""
    lines, sources = view(batch.column("line")), np.array(batch.column("source").to_pylist(), object)
    next_is_another = (lines[1:] != lines[:-1]) | (sources[1:] != sources[:-1])
    if "record_hash" not in batch.schema.names:
        # Format 1 could read a file twice, so a line may come again. The samples of one record grew by turns.
        turns = sizes_of(batch.column("turn_ends"))
        next_is_another |= (turns[1:] <= turns[:-1]) & (turns[1:] > 0)
    return np.append(next_is_another, True)


class TokensFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = finished_folder(root, "tokens", "tokenize", "packer tokenize DATA")
        self.manifest = read_manifest(self.path)
        self.files: list[Json] = [file for file in self.manifest["files"] if "images" not in file]
        self.image_files: list[Json] = [file for file in self.manifest["files"] if "images" in file]
        self.task: str = self.manifest["settings"]["task"]
        self.kept = kept_names(self.manifest["settings"]["keep"], self.task)
        # Only upgrade.py gives a manifest these two keys.
        self.hash_column: str | None = self.manifest.get("hash_column", "record_hash")
        self.warnings_not_sought: list[str] = self.manifest.get("warnings_not_sought", [])
        checksums = [file["checksum"] for file in self.files]
        self.fingerprint = fingerprint([*checksums, self.manifest["rejected_checksum"]])
        self.starts = offsets_of([file["samples"] for file in self.files])  # the id of each file's first sample
        self.has_tokenizer = (root / "tokenizer").exists()  # a part of the folder may have been copied alone
        self.passed: dict[str, set[tuple]] = defaultdict(set)  # by file, for map_verified

    def __len__(self) -> int:
        return int(self.starts[-1])

    def verify(self, index: int) -> None:
        map_verified(self.path, self.files[index], self.passed[self.files[index]["name"]])

    def batch(self, index: int, verified: bool = True) -> pa.RecordBatch:
        """All the samples of one file."""
        file = self.files[index]
        passed = self.passed[file["name"]]
        batches = map_verified(self.path, file, passed) if verified else map_stream(listed_path(self.path, file))
        if [batch.num_rows for batch in batches] != [file["samples"]]:
            raise PackerError(
                f"{self.path / file['name']}: does not hold the {file['samples']:,} samples that the manifest lists.",
                "Run `packer tokenize` again.",
            )
        return batches[0]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.batch, range(len(self.files)))

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each sample: its tokens, and its trained tokens."""
        lengths, trained = [], []
        for batch in self.batches():
            lengths.append(sizes_of(batch.column("input_ids")))
            trained.append(trained_counts(batch))
        return np.concatenate(lengths, dtype=np.int64), np.concatenate(trained, dtype=np.int64)

    @cached_property
    def is_weighted(self) -> bool:
        return any(map(has_weights, self.batches()))

    @cached_property
    def image_work(self) -> np.ndarray | None:
        """Of each sample: the vision encoder's work, in tokens. None if no sample has an image."""
        return np.concatenate(list(map(work_of, self.batches()))) if self.image_files else None

    def weights(self) -> np.ndarray:
        """Of each sample: the sum of its tokens' weights."""
        return np.concatenate([sample_weights(batch) for batch in self.batches()])

    def phases(self) -> np.ndarray | None:
        """Of each sample: its phase in the recipe. None if all are of the first."""
        by_file = np.array([file.get("phase", 0) for file in self.files], np.int32)
        return by_file.repeat(np.diff(self.starts)) if by_file.any() else None

    def group_values(self, field: str) -> Iterator[tuple[str | None, int, Any]]:
        """Of each sample: its recipe's source, its copy and its value. No group spans two sources, or two copies."""
        for file, batch in zip(self.files, self.batches(), strict=True):
            yield from ((file.get("source"), file.get("copy", 0), value) for value in batch.column(field).to_pylist())

    def place_of(self, number: int) -> tuple[int, int]:
        """The file of a sample, and its line there."""
        index = int(np.searchsorted(self.starts, number, "right")) - 1
        return index, int(number - self.starts[index])

    def sample(self, number: int) -> pa.RecordBatch:
        index, line = self.place_of(number)
        return self.batch(index).slice(line, 1)

    def source_of(self, number: int) -> str:
        """The recipe's source, or outside a build the name of the data file."""
        index, line = self.place_of(number)
        return self.files[index].get("source") or PurePath(self.batch(index).column("source")[line].as_py()).name

    def describe(self, number: int) -> str:
        return f"sample {number} ({self.record_of(number)})"

    def record_of(self, number: int) -> str:
        return record_at(**self.sample(number).select(["source", "line"]).to_pylist()[0])

    def rejected(self) -> Iterator[Json]:
        path = listed_path(self.root, {"name": REJECTED})
        with path.open("rb") as file:
            if checksum_of_open(file.fileno()) != self.manifest["rejected_checksum"]:
                raise differing_checksum(path)
            yield from map(json.loads, file)

    @cached_property
    def tokenizer_path(self) -> Path:
        folder = self.root / "tokenizer"
        for file in self._tokenizer_files():
            verify(folder, file)
        return folder

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.from_tokenizer(Vocabulary)

    @cached_property
    def architecture(self) -> Architecture | None:
        return self.from_tokenizer(read_architecture)

    def from_tokenizer(self, read: Callable[[Path], Read]) -> Read:
        found = read(self.tokenizer_path)
        self._tokenizer_files()  # raises if another run has replaced the folder since it was verified
        return found

    def _tokenizer_files(self) -> list[Json]:
        folder = self.root / "tokenizer"
        manifest = read_manifest(folder)
        if fingerprint(manifest) != self.manifest["tokenizer_fingerprint"]:
            raise PackerError(f"{folder}: is not the tokenizer that made {self.path}.", "Run `packer tokenize` again.")
        return manifest["files"]
