"""`check`'s rules for shards/. A sample in a row must have the digests that token_rules.py took of it in tokens/.

So each file is read once, from its start to its end.
"""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import slices_of, stable_order
from packer.audit.samples import digests, field_digests
from packer.audit.token_rules import Broken, Lists, Samples, check_unlisted_files, checking, require
from packer.model import NO_LOSS, Plan
from packer.plan.measures import phase_starts
from packer.store.manifest import MANIFEST
from packer.store.shards import ShardsFolder, own_column, shard_name
from packer.store.tokens import TokensFolder

# The flag that allows each reason for dropping a sample.
MAY_DROP = {"last": "drop_last", "incomplete_group": "drop_incomplete"}
# In place of a sample's part, which is its step times the number of ranks, plus its rank.
DROPPED, TRAINED_BEFORE = -1, -2


class _Rows(NamedTuple):
    """What some rows of one rank were found to hold. But for the first two, each array has an entry for each row."""

    samples: np.ndarray
    shared: np.ndarray
    steps: np.ndarray
    sizes: np.ndarray  # in samples
    lengths: np.ndarray  # in tokens
    step_trained: np.ndarray  # the trained tokens that it states for its step
    step_weights: np.ndarray  # and the weight


def check_shards(shards: ShardsFolder, tokens: TokensFolder, samples: Samples) -> Plan:
    """Returns the plan that the files hold."""
    manifest = shards.path / MANIFEST
    with checking(manifest, "listed_files"):
        names = [shard_name(rank) for rank in range(shards.settings["dp"])]
        require([file["name"] for file in shards.manifest["files"]] == names, "does not list one shard for each rank.")
    check_unlisted_files(shards.path, shards.manifest)
    if shards.manifest["format_version"] < 3:
        del samples.digests[own_column("sources", tokens.kept)]
    ranks = [_true_shard(shards, rank, samples) for rank in range(shards.dp)]
    for name, rows in zip(names, ranks, strict=True):
        if not np.array_equal(rows.steps, ranks[0].steps):
            raise Broken(shards.path / name, "equal_rows", "has another number of rows in a step than the first shard.")

    steps, ids = ranks[0].steps - shards.first_step, np.concatenate([rows.samples for rows in ranks])
    with checking(manifest, "format"):
        dropped = {reason: np.array(its, np.int64) for reason, its in shards.manifest["dropped"].items()}
        parts = np.concatenate([(rows.steps * shards.dp + rank).repeat(rows.sizes) for rank, rows in enumerate(ranks)])
        _check_epochs(shards, tokens, ids, parts, dropped)
    with checking(manifest, "trained_tokens"):
        require(shards.is_weighted == tokens.is_weighted, "is wrong about whether the samples have weights.")
        trained, weights = (
            np.bincount(parts // shards.dp - shards.first_step, values[ids])[steps]
            for values in (samples.trained, samples.weights)
        )
        for rows in ranks:
            require(np.array_equal(rows.step_trained, trained), "its shards miscount a step's trained tokens.")
            require(np.allclose(rows.step_weights, weights, 1e-9, 0), "its shards misstate a step's weight.")
        # The rows before the first step are gone, but what they trained is on record twice.
        require(
            samples.trained[shards.trained_before(len(tokens))].sum() == shards.resumed["trained_tokens"],
            f"the samples that it lists as trained are not those of the steps before step {shards.first_step}.",
        )
    with checking(manifest, "format"):
        require(shards.end_step == ranks[0].steps[-1] + 1, "miscounts the steps.")
        is_right = all(np.array_equal(shards.shard(rank).rows_by_step, np.bincount(steps)) for rank in range(shards.dp))
        require(is_right, "the index of a shard miscounts the rows of a step.")
    shared = np.concatenate([rows.shared for rows in ranks]) if shards.shares else None
    plan = Plan(ids, np.stack([rows.sizes for rows in ranks]), steps, dropped, tokens.task == "dpo", shared)
    with checking(manifest, "phases"):
        starts = phase_starts(plan, tokens.phases(), shards.first_step)
        require(starts == shards.phase_starts, f"misstates where its phases start, which is at the steps {starts}.")
    return plan


def _true_shard(shards: ShardsFolder, rank: int, samples: Samples) -> _Rows:
    """The rules that one shard must keep by itself."""
    path, first = shards.path / shard_name(rank), shards.first_step
    with checking(path, "checksum"):
        batches = shards.batches(rank)
    with checking(path, "rows"):
        rows = _Rows(*map(np.concatenate, zip(*(_true_rows(batch, samples, shards) for batch in batches), strict=True)))
    with checking(path, "equal_rows"):
        counts_up = rows.steps[0] == first and np.isin(np.diff(rows.steps), (0, 1)).all()
        require(counts_up, f"its steps do not count up from {first}.")
    if shards.tokens and shards.tokens.task == "dpo":
        with checking(path, "pairs"):
            firsts, seconds = rows.samples[::2], rows.samples[1::2]
            are_pairs = not (rows.sizes % 2).any() and not (firsts % 2).any() and (seconds == firsts + 1).all()
            require(are_pairs, "has a row in which a chosen sample is not followed by its rejected one.")
    with checking(path, "caps"):
        batch_size, max_tokens = shards.settings["batch_size"], shards.settings["max_tokens"]
        largest, longest = int(np.bincount(rows.steps, rows.sizes).max()), int(rows.lengths.max())
        require(
            largest <= (batch_size or np.inf), f"has a step of {largest:,} samples, over --batch-size {batch_size}."
        )
        require(longest <= (max_tokens or np.inf), f"has a row of {longest:,} tokens, over --max-tokens {max_tokens}.")
    return rows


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


def _check_epochs(
    shards: ShardsFolder, tokens: TokensFolder, ids: np.ndarray, parts: np.ndarray, dropped: dict[str, np.ndarray]
) -> None:
    """In each epoch, a sample is in one row, or was trained before the first step, or is listed as dropped.

    All of a group has the same fate. `ids` are the samples of all rows, and `parts` say where each stands.
    """
    once, field = "every_sample_once", shards.settings["group_by"]
    with checking(shards.path / MANIFEST, "epochs"):
        epochs = _epochs_of(shards, parts // shards.dp)
    if not all(shards.settings[MAY_DROP[reason]] for reason in dropped):
        raise Broken(shards.path, once, "lists dropped samples, but no flag allowed that.")
    excuses = np.bincount(np.concatenate([np.zeros(0, np.int64), *dropped.values()]), minlength=len(tokens))
    leaders = None if field is None else _first_of_groups(tokens, field)

    for number, its in enumerate(epochs, shards.first_epoch):
        when = f" in epoch {number}" if shards.settings["epochs"] > 1 else ""
        was_trained = shards.trained_before(len(tokens)) & (number == shards.first_epoch)
        times = np.bincount(ids[its], minlength=len(tokens)) + was_trained
        if len(repeats := its[times[ids[its]] > 1]):
            sample, path = ids[repeats[-1]], shards.path / shard_name(parts[repeats[-1]] % shards.dp)
            raise Broken(path, once, f"holds sample {sample}, which is trained {times[sample]} times{when}.")
        excuses -= times == 0
        if len(missing := np.flatnonzero(excuses < 0)):
            raise Broken(shards.path, once, f"sample {missing[0]} is in no row{when}. Missing: {len(missing):,}.")
        if leaders is not None:
            fates = np.where(was_trained, TRAINED_BEFORE, DROPPED)
            fates[ids[its]] = parts[its]
            if len(parted := np.flatnonzero(fates != fates[leaders])):
                detail = f"the group of sample {parted[0]} by {field} is not whole on one rank in one step{when}."
                raise Broken(shards.path, "groups", detail)
    if excuses.any():
        raise Broken(shards.path, once, f"lists sample {excuses.argmax()} as dropped, but it is trained.")


def _epochs_of(shards: ShardsFolder, steps: np.ndarray) -> list[np.ndarray]:
    """For each epoch that the shards must complete, the positions of the `steps` that lie in it."""
    starts, wanted, first, epoch = shards.epoch_starts, shards.settings["epochs"], shards.first_step, shards.first_epoch
    edges = [*starts, int(steps.max()) + 1]
    require(len(starts) == wanted, f"lists the starts of {len(starts)} epochs, but --epochs is {wanted}.")
    require(edges[0] == 0 and edges == sorted(edges), "its epochs do not start at step 0 and follow each other.")
    require(shards.manifest["resumed"] or not first, f"does not say what was trained before step {first}.")
    require(edges[epoch] <= first <= edges[epoch + 1], f"step {first} is not in epoch {epoch}.")
    epochs = np.searchsorted(starts, steps, "right") - 1
    order = stable_order(epochs)
    return [order[its] for its in slices_of(np.bincount(epochs, minlength=wanted))[epoch:]]


def _first_of_groups(tokens: TokensFolder, field: str) -> np.ndarray:
    """For each sample, the first of its group."""
    firsts: dict[tuple, int] = {}
    groups = (
        (source, copy, json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value)
        for source, copy, value in tokens.group_values(field)
    )
    return np.array([firsts.setdefault(group, number) for number, group in enumerate(groups)])
