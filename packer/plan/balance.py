"""packer.balance: read the lengths and the groups, plan, and then stream the tokens into shards."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arguments import options_of, takes
from packer.arrays import divide_up, offsets_of, padded, slices_of, sums_of
from packer.errors import PackerError
from packer.model import Json, Plan
from packer.options import Balance, Planning
from packer.plan.advice import WILL_FAIL, advice
from packer.plan.inputs import Epoch
from packer.plan.measures import Limits, figures_of, step_loads
from packer.plan.planner import plan_epochs
from packer.plan.reading import read_samples, require_uncut
from packer.plan.resume import Past
from packer.store.arrow import write_stream
from packer.store.manifest import checksum, foreign_files, write_manifest
from packer.store.shards import TRUE_LENGTHS, RowMaker, flags_of, shard_name
from packer.store.staging import Stage, renamed_to, staging
from packer.store.tokenizer import read_facts
from packer.store.tokens import TokensFolder
from packer.workers import Workers

BATCH_TOKENS = 1 << 19
MOST_TASKS = 32  # each maps all of tokens/
TOKENS_WORTH_A_POOL = 100_000_000


@takes(Balance)
def balance(options: Balance) -> Json:
    """Do what `packer balance` does, and return what its `--json` prints.

    An argument that is None counts as left out. It then has its default, or with `from_step` the value that the
    present shards have.
    """
    root, given = options.dir, {name: options.given.get(name) for name in options_of(Planning)}
    TokensFolder(root)  # says what is missing before staging can say what is in the way
    with staging(root, "balance") as stage:
        tokens = TokensFolder(root)
        foreign_files(root / "shards")  # raises if the folder is not packer's
        past = None if options.from_step is None else Past(tokens, options.from_step)
        carried_over = past.carried_over(given) if past else {}
        facts = read_facts(tokens.tokenizer_path)
        settings = Planning.checked(**given | carried_over)
        settings.hidden_size = settings.hidden_size or facts.hidden_size
        _require_suitable(tokens, settings)
        stated = asdict(settings)

        lengths, trained = tokens.sizes()
        samples = read_samples(tokens, lengths, settings.group_by)
        to_plan = past.epochs_left(stated) if past else [Epoch(number) for number in range(settings.epochs)]
        plan, steps = plan_epochs(samples, settings, to_plan)
        figures = figures_of(plan, lengths, stated)
        # Only a kept field beside the group's own can be a reward. A run that is under way may go on.
        if samples.groups and len(tokens.kept) > 1 and not past:
            require_uncut(tokens, samples.groups, plan.samples)
        warnings = past.warnings(plan, stated) if past else []

        later_starts = [(settings.from_step or 0) + count for count in accumulate(steps[:-1])]
        epoch_starts = (past.epoch_starts if past else [0]) + later_starts
        trained_by_step = (past.trained_tokens_by_step if past else []) + step_loads(plan, trained).sum(axis=1).tolist()
        (stage.new / "shards").mkdir()
        body = {
            "settings": stated,
            "tokens_fingerprint": tokens.fingerprint,
            "task": tokens.task,
            "kept_fields": tokens.kept,
            "weighted": tokens.is_weighted,
            "pad_id": facts.pad_id,
            "architecture": tokens.architecture and tokens.architecture._asdict(),
            "counts": figures,
            "files": _write_shards(plan, tokens, lengths, settings, facts.pad_id, stage, options),
            "dropped": {reason: ids.tolist() for reason, ids in plan.dropped.items()},
            "trained_tokens_by_step": trained_by_step,
            "epoch_starts": epoch_starts,
            "resumed": past and past.manifest_entry(),
        }
        write_manifest(stage.new / "shards", "shards", body)
        stage.publish()

        # Only now, since a command that the advice names will start from the new shards.
        if breaches := Limits().breaches(figures, stated):
            way_out = advice(tokens, samples, stated, figures, Limits())
            warnings.append(f"{WILL_FAIL}: {', and '.join(breaches.values())}. {way_out}")
    resumed = past and {
        "epoch": past.epoch,
        "trained_samples": int(past.is_trained.sum()),
        "carried_over": shlex.join(flags_of(carried_over)),
    }
    return {
        "out": str(root / "shards"),
        "settings": stated,
        **figures,
        "epoch_starts": epoch_starts,
        "resumed": resumed,
        "warnings": warnings,
    }


def _require_suitable(tokens: TokensFolder, settings: Planning) -> None:
    if settings.pad_to > 1 and TRUE_LENGTHS in tokens.kept:
        raise PackerError(
            f"--pad-to writes a column `{TRUE_LENGTHS}`, and {tokens.path} has a kept field of that name.",
            "Tokenize again without that field in --keep, or rename it in the data.",
        )
    if settings.cost == "flops" and not settings.hidden_size:
        raise PackerError(
            f"--cost flops needs the model's hidden size, and {tokens.manifest['settings']['tokenizer']} has no "
            "config that gives it.",
            "Pass --hidden-size.",
        )


class _Task(NamedTuple):
    """To write the shards of some ranks."""

    stage: Stage
    ranks: range
    samples: list[np.ndarray]  # of each of those ranks
    row_sizes: np.ndarray
    row_steps: np.ndarray
    step_weights: np.ndarray | None  # for each row
    batch_rows: int
    pad_to: int
    pad_id: int


def _write_shards(
    plan: Plan,
    tokens: TokensFolder,
    lengths: np.ndarray,
    settings: Planning,
    pad_id: int,
    stage: Stage,
    options: Balance,
) -> list[Json]:
    dp, pad_to, steps = settings.dp, settings.pad_to, plan.row_steps + (settings.from_step or 0)
    longest = sums_of(padded(lengths, pad_to)[plan.samples], plan.row_sizes.ravel()).max()
    # The same on every rank, so that an export can interleave the shards batch by batch.
    batch_rows = max(1, BATCH_TOKENS // int(longest))
    by_rank = [plan.samples[shard] for shard in slices_of(plan.row_sizes.sum(axis=1))]
    step_weights = None
    if tokens.is_weighted:
        step_weights = np.bincount(plan.parts() // dp, tokens.weights()[plan.samples])[plan.row_steps]
    size, for_all = divide_up(dp, MOST_TASKS), (steps, step_weights, batch_rows, pad_to, pad_id)
    tasks = (
        _Task(stage.anywhere(), range(dp)[some], by_rank[some], plan.row_sizes[some], *for_all)
        for some in (slice(first, first + size) for first in range(0, dp, size))
    )
    workers = options.workers or (None if lengths[plan.samples].sum() > TOKENS_WORTH_A_POOL else 1)
    with Workers(workers, options.ray) as pool, closing(pool.run(_write_ranks, tasks)) as results:
        return [file for files in results for file in files]


def _write_ranks(task: _Task) -> list[Json]:
    maker = RowMaker(TokensFolder(task.stage.root), task.pad_to, task.pad_id)
    files = []
    for rank, samples, row_sizes in zip(task.ranks, task.samples, task.row_sizes, strict=True):
        with renamed_to(task.stage.new / "shards" / shard_name(rank), task.stage.scratch) as path:
            write_stream(path, _batches(maker, samples, row_sizes, task))
            files.append({"name": shard_name(rank), "checksum": checksum(path)})
    return files


def _batches(maker: RowMaker, samples: np.ndarray, row_sizes: np.ndarray, task: _Task) -> Iterator[pa.RecordBatch]:
    """One rank's rows, a few at a time."""
    starts = offsets_of(row_sizes)
    for first in range(0, len(row_sizes), task.batch_rows):
        end = min(first + task.batch_rows, len(row_sizes))
        weights = None if task.step_weights is None else task.step_weights[first:end]
        yield maker.rows(samples[starts[first] : starts[end]], row_sizes[first:end], task.row_steps[first:end], weights)
