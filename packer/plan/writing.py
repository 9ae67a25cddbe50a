"""Stream the samples of tokens/ into the shards, as a plan says."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import divide_up, offsets_of, padded, slices_of
from packer.model import Json, Plan
from packer.options import Balance, Planning
from packer.plan.measures import row_loads, step_loads
from packer.store.arrow import numbers
from packer.store.index import write_indexed
from packer.store.shards import STEP_TRAINED_TOKENS, RowMaker, own_column, shard_name
from packer.store.staging import Stage, renamed_to
from packer.store.tokenizer import read_facts
from packer.store.tokens import TokensFolder
from packer.workers import Workers

BATCH_TOKENS = 1 << 19
MOST_TASKS = 32  # each maps all of tokens/
TOKENS_WORTH_A_POOL = 100_000_000


class _Common(NamedTuple):
    """What is the same for every rank."""

    stage: Stage
    settings: Planning
    pad_id: int
    batch_rows: int  # so that an export can interleave the shards batch by batch
    row_steps: np.ndarray  # from 0
    step_trained_tokens: np.ndarray
    step_weights: np.ndarray | None
    trained_bits: np.ndarray | None  # what a resumed run has trained of its epoch


class _Rank(NamedTuple):
    number: int
    samples: np.ndarray
    row_sizes: np.ndarray
    shared: np.ndarray | None


def write_shards(
    plan: Plan, tokens: TokensFolder, settings: Planning, is_trained: np.ndarray | None, stage: Stage, options: Balance
) -> list[Json]:
    """Returns the files, for the manifest."""
    lengths, trained = tokens.sizes()
    row_lengths = row_loads(plan, padded(lengths, settings.pad_to))
    common = _Common(
        stage.anywhere(),
        settings,
        pad_id=read_facts(tokens.tokenizer_path).pad_id,
        batch_rows=max(1, BATCH_TOKENS // int(row_lengths.max())),
        row_steps=plan.row_steps,
        step_trained_tokens=step_loads(plan, trained).sum(axis=1),
        step_weights=step_loads(plan, tokens.weights()).sum(axis=1) if tokens.is_weighted else None,
        trained_bits=None if is_trained is None else np.packbits(is_trained),
    )
    workers = options.workers or (None if row_lengths.sum() > TOKENS_WORTH_A_POOL else 1)
    del lengths, trained, row_lengths  # the workers need the memory

    shards = slices_of(plan.row_sizes.sum(axis=1))
    ranks = [
        _Rank(rank, plan.samples[shard], plan.row_sizes[rank], None if plan.shared is None else plan.shared[shard])
        for rank, shard in enumerate(shards)
    ]
    size = divide_up(len(ranks), MOST_TASKS)
    tasks = ((common, ranks[first : first + size]) for first in range(0, len(ranks), size))
    with Workers(workers, options.ray) as pool, closing(pool.run(_write_ranks, tasks)) as results:
        return [file for files in results for file in files]


def _write_ranks(task: tuple[_Common, list[_Rank]]) -> list[Json]:
    common, ranks = task
    maker = RowMaker(TokensFolder(common.stage.root), common.settings.pad_to, common.pad_id)
    files = []
    for rank in ranks:
        name, in_index = shard_name(rank.number), {"rows_by_step": np.bincount(common.row_steps).astype(np.int32)}
        if rank.number == 0 and common.trained_bits is not None:
            in_index["trained_samples"] = common.trained_bits
        with renamed_to(common.stage.new / "shards" / name, common.stage.scratch) as path:
            files.append({"name": name, **write_indexed(path, _batches(maker, rank, common), in_index)})
    return files


def _batches(maker: RowMaker, rank: _Rank, common: _Common) -> Iterator[pa.RecordBatch]:
    """One rank's rows, a few at a time."""
    starts, first_step = offsets_of(rank.row_sizes), common.settings.from_step or 0
    for first in range(0, len(rank.row_sizes), common.batch_rows):
        end = min(first + common.batch_rows, len(rank.row_sizes))
        some, steps = slice(starts[first], starts[end]), common.row_steps[first:end]
        shared = None if rank.shared is None else rank.shared[some]
        weights = None if common.step_weights is None else common.step_weights[steps]
        rows = maker.rows(rank.samples[some], rank.row_sizes[first:end], first_step + steps, weights, shared)
        trained = numbers(common.step_trained_tokens[steps], np.int64)
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        yield pa.record_batch(columns | {own_column(STEP_TRAINED_TOKENS, maker.tokens.kept): trained})
