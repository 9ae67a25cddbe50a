"""Rows with shared prefixes, made the slow and obvious way, and what their samples give alone."""

import pyarrow as pa
import pytest
import torch

import packer
from packer.store.shards import RowMaker


def fold(samples):
    """Each sample is a pair of ids and labels. How many tokens each takes from the one before it."""
    counts, before = [], []
    for ids, labels in samples:
        count = 0
        while count < min(len(before), len(ids) - 1) and ids[count] == before[count] and labels[count + 1] == -100:
            count += 1
        counts.append(count)
        before = ids
    return counts


def _folded_row(row):
    def by_sample(name):
        values = iter(row[name])
        return [[next(values) for _ in range(length)] for length in row["seq_lengths"]]

    counts = fold(zip(by_sample("input_ids"), by_sample("labels"), strict=True))
    folded = row | {"shared_lengths": counts}
    for name in row.keys() & {"input_ids", "labels", "loss_weights"}:
        folded[name] = [value for own, count in zip(by_sample(name), counts, strict=True) for value in own[count:]]
    for name in row.keys() & {"seq_lengths", "true_lengths"}:
        folded[name] = [length - count for length, count in zip(row[name], counts, strict=True)]
    return folded


def balance_folded(out, **options):
    def folded_rows(*arguments):
        rows = plain_rows(*arguments)
        schema = rows.schema.append(rows.schema.field("seq_lengths").with_name("shared_lengths"))
        return pa.RecordBatch.from_pylist([_folded_row(row) for row in rows.to_pylist()], schema)

    plain_rows = RowMaker.rows
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowMaker, "rows", folded_rows)
        packer.balance(out, **options)


def logprobs_alone(model, ids, labels):
    """Of each token but the first, and 0 where it has no loss."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="none")
