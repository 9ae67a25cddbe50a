"""`check`'s rules for shards/. A sample in a row must have the digests that token_rules.py took of it in tokens/.

So each file is read once, from its start to its end.
"""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.audit.samples import samples_together
from packer.audit.token_rules import Failures, Lists, Samples, check_unlisted_files, digests, field_digests, require
from packer.model import NO_LOSS, Plan
from packer.plan.measures import phase_starts
from packer.store.manifest import MANIFEST
from packer.store.shards import ShardsFolder, own_column, shard_name
from packer.store.tokens import TokensFolder

# The flag that allows each reason for dropping a sample.
MAY_DROP = {"last": "drop_last", "incomplete_group": "drop_incomplete"}


class _Epoch(NamedTuple):
    number: int
    start: int
    end: int  # the step after its last
    trained_before: np.ndarray  # the ids of the samples that it trained before the shards' first step


class _Rows(NamedTuple):
    """What some rows of one rank were found to hold. But for the first two, each array has an entry for each row."""

    samples: np.ndarray
    shared: np.ndarray
    steps: np.ndarray
    sizes: np.ndarray  # in samples
    lengths: np.ndarray  # in tokens
    step_trained: np.ndarray  # the trained tokens that it states for its step
    step_weights: np.ndarray  # and the weight

    def within(self, epoch: _Epoch) -> tuple[np.ndarray, np.ndarray]:
        """The samples of this epoch, and the step of each."""
        first, end = np.searchsorted(self.steps, [epoch.start, epoch.end])
        steps = self.steps[first:end].repeat(self.sizes[first:end])
        before = self.sizes[:first].sum()
        return self.samples[before : before + len(steps)], steps


def check_shards(shards: ShardsFolder, tokens: TokensFolder, samples: Samples, failures: Failures) -> Plan | None:
    """The plan that the files hold, or None if a rule failed."""
    manifest, has_pairs = shards.path / MANIFEST, samples_together(tokens.task) == 2
    with failures.watching(manifest, "listed_files"):
        names = [shard_name(rank) for rank in range(shards.settings["dp"])]
        require([file["name"] for file in shards.manifest["files"]] == names, "does not list one shard for each rank.")
    check_unlisted_files(shards.path, shards.manifest, failures)
    if failures:
        return None
    if shards.manifest["format_version"] < 3:
        del samples.digests[own_column("sources", tokens.kept)]
    ranks = _read_ranks(shards, samples, failures)
    if failures:
        return None

    with failures.watching(manifest, "epochs"):
        epochs = _epochs_of(shards, ranks[0].steps, len(tokens))
    if failures:
        return None

    with failures.watching(manifest, "format"):
        dropped = {reason: np.array(ids, np.int64) for reason, ids in shards.manifest["dropped"].items()}
        _check_every_sample_once(shards, ranks, epochs, dropped, len(tokens), failures)
        _check_caps(shards, ranks, failures)
        if has_pairs:
            _check_pairs(shards, ranks, failures)
        if shards.settings["group_by"] is not None:
            _check_groups(shards, ranks, epochs, tokens, failures)
    if failures:
        return None
    steps = ranks[0].steps - shards.first_step
    with failures.watching(manifest, "trained_tokens"):
        require(shards.is_weighted == tokens.is_weighted, "is wrong about whether the samples have weights.")
        trained, weights = _of_steps(ranks, samples.trained), _of_steps(ranks, samples.weights)
        for rows in ranks:
            require(np.array_equal(rows.step_trained, trained), "its shards miscount a step's trained tokens.")
            require(np.allclose(rows.step_weights, weights, 1e-9, 0), "its shards misstate a step's weight.")
        # The rows before the first step are gone, but what they trained is on record twice.
        require(
            samples.trained[epochs[0].trained_before].sum() == shards.resumed["trained_tokens"],
            f"the samples that it lists as trained are not those of the steps before step {shards.first_step}.",
        )
    with failures.watching(manifest, "format"):
        require(shards.end_step == ranks[0].steps[-1] + 1, "miscounts the steps.")
        is_right = all(np.array_equal(shards.shard(rank).rows_by_step, np.bincount(steps)) for rank in range(shards.dp))
        require(is_right, "the index of a shard miscounts the rows of a step.")
    if failures:
        return None
    ids, sizes = np.concatenate([rows.samples for rows in ranks]), np.stack([rows.sizes for rows in ranks])
    shared = np.concatenate([rows.shared for rows in ranks]) if shards.shares else None
    plan = Plan(ids, sizes, steps, dropped, has_pairs, shared)
    with failures.watching(manifest, "phases"):
        starts = phase_starts(plan, tokens.phases(), shards.first_step)
        require(starts == shards.phase_starts, f"misstates where its phases start, which is at the steps {starts}.")
    return None if failures else plan


def _read_ranks(shards: ShardsFolder, samples: Samples, failures: Failures) -> list[_Rows]:
    """The rows of each shard whose rows are true."""
    ranks = []
    for rank in range(shards.dp):
        path = shards.path / shard_name(rank)
        with failures.watching(path, "checksum"):
            batches = shards.batches(rank)
            with failures.watching(path, "rows"):
                by_batch = [_true_rows(batch, samples, shards) for batch in batches]
                ranks.append(_Rows(*map(np.concatenate, zip(*by_batch, strict=True))))
                with failures.watching(path, "equal_rows"):
                    _require_steps(ranks[-1].steps, ranks[0].steps, shards.first_step)
    return ranks


def _require_steps(steps: np.ndarray, of_first_shard: np.ndarray, first: int) -> None:
    require(steps[0] == first and np.isin(np.diff(steps), (0, 1)).all(), f"its steps do not count up from {first}.")
    require(np.array_equal(steps, of_first_shard), "has another number of rows in a step than the first shard.")


def _true_rows(batch: pa.RecordBatch, samples: Samples, shards: ShardsFolder) -> _Rows:
    """Raises unless every row holds the ids, labels, weights, lengths and fields of the samples that it names."""
    rows, pad_to = Lists(batch.column("sample_ids")), shards.settings["pad_to"]
    named = rows.values
    require(rows.sizes.min() > 0, "has an empty row.")
    require(named.min() >= 0 and named.max() < len(samples.lengths), "names a sample that tokens/ does not hold.")

    def values_of(name: str, sizes: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        column = Lists(batch.column(name))
        _require_match(name, np.array_equal(column.sizes, sizes) and column.values.dtype == dtype)
        return column.values

    shared, column = np.zeros(len(named), np.int32), own_column("shared_lengths", shards.kept)
    _require_match(column, shards.shares == (column in batch.schema.names))
    lengths = samples.lengths[named]
    if shards.shares:
        shared, offered = values_of(column, rows.sizes), np.roll(lengths, 1)
        offered[rows.offsets[:-1]] = 0
        _require_match(column, ((shared >= 0) & (shared <= offered) & (shared < lengths)).all())
    padding = -lengths % pad_to
    own = lengths - shared + padding
    ends, row_lengths = np.cumsum(own), np.add.reduceat(own, rows.offsets[:-1])
    in_padding = np.arange(padding.sum()) + (ends - padding.cumsum()).repeat(padding)

    # The columns with a value for each token, and what their padding holds.
    fillers: dict[str, np.number] = {"input_ids": np.int32(shards.manifest["pad_id"]), "labels": np.int32(NO_LOSS)}
    fillers[own_column("loss_weights", shards.kept)] = np.float32(0)
    for name, expected in samples.digests.items():
        if name in fillers:
            values = values_of(name, row_lengths, type(fillers[name]))
            _require_match(name, (values[in_padding] == fillers[name]).all())
            if shards.shares:
                _require_match(name, name != "labels" or (values[ends - own] == NO_LOSS).all())
                values = _unfolded(values, own, shared, None if name == "input_ids" else fillers[name])
            found = digests(values, ends - own + shared.cumsum() - shared, lengths)
        else:
            _require_match(name, np.array_equal(np.diff(np.from_dlpack(batch.column(name).offsets)), rows.sizes))
            found = field_digests(batch.column(name).flatten().to_pylist())
        _require_match(name, np.array_equal(found, expected[named]))
    _require_match("seq_lengths", np.array_equal(values_of("seq_lengths", rows.sizes), own))
    if pad_to > 1:
        _require_match("true_lengths", np.array_equal(values_of("true_lengths", rows.sizes), lengths))
    steps = np.from_dlpack(batch.column("step"))
    trained, weights = shards.step_trained_tokens(batch), shards.step_weights(batch)
    return _Rows(named, shared, steps, rows.sizes, row_lengths, trained, weights)


def _unfolded(values: np.ndarray, own: np.ndarray, shared: np.ndarray, filler: np.number | None) -> np.ndarray:
    """The whole samples, end to end. A shared token has the id that the sample before has there, and no loss."""
    samples = [values[:0]]
    for end, size, count in zip(own.cumsum().tolist(), own.tolist(), shared.tolist(), strict=True):
        start = samples[-1][:count] if filler is None else np.full(count, filler)
        samples.append(np.concatenate([start, values[end - size : end]]))
    return np.concatenate(samples)


def _require_match(column: str, matches: object) -> None:
    require(matches, f"its {column} do not match the samples in tokens/.")


def _of_steps(ranks: list[_Rows], values: np.ndarray) -> np.ndarray:
    """For each row of a shard, the sum of the values of the samples in its step, on all ranks."""
    steps = ranks[0].steps - ranks[0].steps[0]
    return np.sum([np.bincount(steps.repeat(rows.sizes), values[rows.samples]) for rows in ranks], axis=0)[steps]


def _epochs_of(shards: ShardsFolder, steps: np.ndarray, count: int) -> list[_Epoch]:
    """The epochs that the shards must complete. `steps` are those of one shard's rows; there are `count` samples."""
    edges, wanted = [*shards.epoch_starts, int(steps[-1]) + 1], shards.settings["epochs"]
    require(len(edges) - 1 == wanted, f"lists the starts of {len(edges) - 1} epochs, but --epochs is {wanted}.")
    require(edges[0] == 0 and edges == sorted(edges), "its epochs do not start at step 0 and follow each other.")
    epochs = [_Epoch(number, edges[number], edges[number + 1], np.zeros(0, np.int64)) for number in range(wanted)]

    resumed = shards.manifest["resumed"]
    require(resumed or not shards.first_step, f"does not say what was trained before step {shards.first_step}.")
    if not resumed:
        return epochs
    first, *later = epochs[resumed["epoch"] :]
    require(first.start <= shards.first_step <= first.end, f"step {shards.first_step} is not in epoch {first.number}.")
    return [first._replace(trained_before=np.flatnonzero(shards.trained_before(count))), *later]


def _check_every_sample_once(
    shards: ShardsFolder,
    ranks: list[_Rows],
    epochs: list[_Epoch],
    dropped: dict[str, np.ndarray],
    count: int,
    failures: Failures,
) -> None:
    """In each epoch, a sample is in one row, or was trained before the first step, or is listed as dropped."""
    rule = "every_sample_once"
    allowed = [ids for reason, ids in dropped.items() if shards.settings[MAY_DROP[reason]]]
    if len(allowed) < len(dropped):
        failures.add(shards.path, rule, "lists dropped samples, but no flag allowed that.")
    excuses = np.bincount(np.concatenate([np.zeros(0, np.int64), *allowed]), minlength=count)

    for epoch in epochs:
        failures_before = len(failures)
        when = f" in epoch {epoch.number}" if shards.settings["epochs"] > 1 else ""
        by_rank = [rows.within(epoch)[0] for rows in ranks]
        times = np.bincount(np.concatenate([*by_rank, epoch.trained_before]), minlength=count)
        # Of the shards that hold a repeated sample, the last is named.
        for rank in reversed(range(shards.dp)):
            repeated = by_rank[rank][times[by_rank[rank]] > 1]
            if len(repeated):
                sample, total = repeated[-1], (times > 1).sum()
                detail = f"holds sample {sample}, which is trained {times[sample]} times{when}."
                failures.add(shards.path / shard_name(rank), rule, f"{detail} Repeated samples: {total:,}.")
                break
        excuses -= times == 0
        if len(missing := np.flatnonzero(excuses < 0)):
            failures.add(shards.path, rule, f"sample {missing[0]} is in no row{when}. Missing: {len(missing):,}.")
        if len(failures) > failures_before:
            return
    if excuses.any():
        failures.add(shards.path, rule, f"lists sample {excuses.argmax()} as dropped, but it is trained.")


def _check_caps(shards: ShardsFolder, ranks: list[_Rows], failures: Failures) -> None:
    batch_size, max_tokens = shards.settings["batch_size"], shards.settings["max_tokens"]
    for rank, rows in enumerate(ranks):
        path = shards.path / shard_name(rank)
        largest_step, longest_row = int(np.bincount(rows.steps, rows.sizes).max()), int(rows.lengths.max())
        if batch_size is not None and largest_step > batch_size:
            failures.add(path, "caps", f"has a step of {largest_step:,} samples, over --batch-size {batch_size}.")
        if max_tokens is not None and longest_row > max_tokens:
            failures.add(path, "caps", f"has a row of {longest_row:,} tokens, over --max-tokens {max_tokens}.")


def _check_pairs(shards: ShardsFolder, ranks: list[_Rows], failures: Failures) -> None:
    """The samples 2i and 2i + 1 stand side by side in one row."""
    for rank, rows in enumerate(ranks):
        with failures.watching(shards.path / shard_name(rank), "pairs"):
            require((rows.sizes % 2 == 0).all(), "has a row with an odd number of samples, so a pair is parted.")
            firsts, seconds = rows.samples[::2], rows.samples[1::2]
            is_pair = (firsts % 2 == 0) & (seconds == firsts + 1)
            found = f"the samples {firsts[is_pair.argmin()]} and {seconds[is_pair.argmin()]}"
            require(is_pair.all(), f"has {found} where a chosen one and its rejected one belong.")


def _check_groups(
    shards: ShardsFolder, ranks: list[_Rows], epochs: list[_Epoch], tokens: TokensFolder, failures: Failures
) -> None:
    field = shards.settings["group_by"]
    groups = [
        (source, copy, json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value)
        for source, copy, value in tokens.group_values(field)
    ]
    for epoch in epochs:
        part_of_sample = np.full(len(tokens), -1)  # -1 if it was dropped, and -2 if it was trained before
        part_of_sample[epoch.trained_before] = -2
        for rank, rows in enumerate(ranks):
            samples, steps = rows.within(epoch)
            part_of_sample[samples] = steps * shards.dp + rank
        part_of_group: dict[object, int] = {}
        for group, part in zip(groups, part_of_sample.tolist(), strict=True):
            if part_of_group.setdefault(group, part) != part:
                detail = f"the group {field}={group[-1]!r:.80} is not whole on one rank in one step."
                failures.add(shards.path, "groups", detail)
                return
