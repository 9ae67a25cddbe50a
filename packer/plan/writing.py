"""Stream the samples of tokens/ into the shards, as a plan says."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import divide_up, offsets_of, padded
from packer.model import Json, Plan
from packer.options import Balance, Planning
from packer.plan.measures import row_loads, shards_of, step_loads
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
    step_trained_tokens: np.ndarray
    step_weights: np.ndarray | None
    trained_bits: np.ndarray | None  # what a resumed run has trained of its epoch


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
        step_trained_tokens=step_loads(plan, trained).sum(axis=1),
        step_weights=step_loads(plan, tokens.weights()).sum(axis=1) if tokens.is_weighted else None,
        trained_bits=None if is_trained is None else np.packbits(is_trained),
    )
    workers = options.workers or (None if row_lengths.sum() > TOKENS_WORTH_A_POOL else 1)
    del lengths, trained, row_lengths  # the workers need the memory
    shards, size = list(enumerate(shards_of(plan))), divide_up(settings.dp, MOST_TASKS)
    tasks = ((common, shards[first : first + size]) for first in range(0, len(shards), size))
    with Workers(workers, options.ray) as pool, closing(pool.run(_write_ranks, tasks)) as results:
        return [file for files in results for file in files]


def _write_ranks(task: tuple[_Common, list[tuple[int, Plan]]]) -> list[Json]:
    common, shards = task
    maker = RowMaker(TokensFolder(common.stage.root), common.settings.pad_to, common.pad_id)
    files = []
    for rank, shard in shards:
        name, in_index = shard_name(rank), {"rows_by_step": np.bincount(shard.row_steps).astype(np.int32)}
        if rank == 0 and common.trained_bits is not None:
            in_index["trained_samples"] = common.trained_bits
        with renamed_to(common.stage.new / "shards" / name, common.stage.scratch) as path:
            files.append({"name": name, **write_indexed(path, _batches(maker, shard, common), in_index)})
    return files


def _batches(maker: RowMaker, shard: Plan, common: _Common) -> Iterator[pa.RecordBatch]:
    """One rank's rows, a few at a time."""
    (sizes,), first_step = shard.row_sizes, common.settings.from_step or 0
    starts = offsets_of(sizes)
    for first in range(0, len(sizes), common.batch_rows):
        end = min(first + common.batch_rows, len(sizes))
        some, steps = slice(starts[first], starts[end]), shard.row_steps[first:end]
        shared = None if shard.shared is None else shard.shared[some]
        weights = None if common.step_weights is None else common.step_weights[steps]
        rows = maker.rows(shard.samples[some], sizes[first:end], first_step + steps, weights, shared)
        trained = numbers(common.step_trained_tokens[steps], np.int64)
        yield rows.append_column(own_column(STEP_TRAINED_TOKENS, maker.tokens.kept), trained)
