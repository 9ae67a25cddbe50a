"""What a plan is made from: the samples, gathered into items. An item is a sample, a pair, or a whole group."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packer.arrays import divide_up, offsets_of, padded, ranges_of, stable_order
from packer.errors import PackerError
from packer.options import Planning
from packer.plan.measures import costs_of
from packer.plan.prefixes import Prefixes


class Epoch(NamedTuple):
    """One pass over the samples, or what a run has left of it."""

    number: int = 0
    is_trained: np.ndarray | None = None
    """Of each sample, whether the run has trained it in this epoch."""
    first_dp: int | None = None
    """The ranks that the run had at first. They decided how the last two steps share a short tail."""


class Groups(NamedTuple):
    """The samples that share a value of --group-by."""

    ids: np.ndarray  # the group of each sample, from 0
    lost: np.ndarray  # for each group, how many of its members tokenize rejected
    describe: Callable[[int], str]  # names a group in a message
    sources: np.ndarray | None = None  # in a build, the number of each group's source, which has a size of its own


class Samples(NamedTuple):
    """All that the planner knows of the data."""

    lengths: np.ndarray
    groups: Groups | None = None
    has_pairs: bool = False  # the samples 2i and 2i + 1
    describe: Callable[[int], str] = "sample {}".format  # names a sample in a message
    phases: np.ndarray | None = None  # of each sample, if a recipe gave them several
    prefixes: Prefixes | None = None  # with --share-prefixes
    image_work: np.ndarray | None = None  # what the vision encoder adds to each sample's cost, in tokens

    @property
    def width(self) -> int:
        """How many samples must stay in one row."""
        return 2 if self.has_pairs else 1


class Layout(NamedTuple):
    """Some samples, with the part of each and its row within that part."""

    samples: np.ndarray
    parts: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class Items:
    """Items in some order. `samples` lists the samples of the first item, then those of the second, and so on.

    Lengths and costs are worked out when they are asked for, so only a block's take up memory.
    """

    samples: np.ndarray
    sizes: np.ndarray  # of each item, in samples
    data: Samples
    settings: Planning

    @property
    def noun(self) -> str:
        return "group" if self.data.groups else "pair" if self.data.has_pairs else "sample"

    @property
    def max_items(self) -> int:
        """In one part. --batch-size itself may be too large for NumPy."""
        assert self.settings.batch_size
        return min(self.settings.batch_size // int(self.sizes[0]), len(self) + 1)

    @cached_property
    def starts(self) -> np.ndarray:
        return offsets_of(self.sizes)[:-1]

    @property
    def first_samples(self) -> np.ndarray:
        return self.samples[self.starts]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.add.reduceat(self._sample_lengths(), self.starts)

    @cached_property
    def costs(self) -> np.ndarray:
        work = None if self.data.image_work is None else self.data.image_work[self.samples]
        costs = costs_of(self._sample_lengths(), self.settings.cost, self.settings.hidden_size, work)
        return np.add.reduceat(costs, self.starts)

    def _sample_lengths(self) -> np.ndarray:
        return padded(self.data.lengths[self.samples], self.settings.pad_to)

    def apart(self) -> "Items":
        """Each sample, or each pair, as an item of its own."""
        return replace(self, sizes=np.broadcast_to(self.data.width, len(self.samples) // self.data.width))

    def laid_out(self, parts: np.ndarray, rows: np.ndarray | None = None) -> Layout:
        """Given the part and the row of each item. An item whose part is -1 is left out."""
        kept, rows = parts >= 0, np.zeros_like(parts) if rows is None else rows
        return Layout(self[kept].samples, parts[kept].repeat(self.sizes[kept]), rows[kept].repeat(self.sizes[kept]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: np.ndarray | slice) -> "Items":
        sizes = self.sizes[which]
        return replace(self, samples=self.samples[ranges_of(self.starts[which], sizes)], sizes=sizes)


def gather_items(data: Samples, settings: Planning) -> tuple[Items, np.ndarray]:
    """The items to plan, and the samples of the incomplete groups that were dropped."""
    if groups := data.groups:
        sizes = np.bincount(groups.ids, minlength=len(groups.lost))
        is_whole = _whole_groups(sizes // data.width, groups, settings, "pairs" if data.has_pairs else "samples")
        items = Items(stable_order(groups.ids)[is_whole.repeat(sizes)], sizes[is_whole], data, settings)
        incomplete = np.flatnonzero(~is_whole[groups.ids])
    else:
        count = len(data.lengths)
        items = Items(np.arange(count), np.broadcast_to(data.width, count // data.width), data, settings)
        incomplete = np.zeros(0, np.int64)
    if settings.batch_size:
        _require_whole_items(items, settings.batch_size)
    if settings.max_tokens:
        _require_fit(items.apart(), settings.max_tokens)
        if groups and not settings.batch_size:
            _require_one_row_each(items, settings.max_tokens, groups)
    return items, incomplete


def _whole_groups(sizes: np.ndarray, groups: Groups, settings: Planning, members: str) -> np.ndarray:
    """Which groups have lost no member, and are no smaller than most of their source."""
    sources, wanted = np.zeros_like(sizes) if groups.sources is None else groups.sources, sizes + groups.lost
    for source in np.unique(sources[sizes > 0]):
        own = (sources == source) & (sizes > 0)
        wanted[own] = np.maximum(wanted[own], commonest_size(wanted[own]))
    # A group that lost every member has no advantages to bias.
    broken = np.flatnonzero((sizes < wanted) & (sizes > 0))
    if len(broken) and not settings.drop_incomplete:
        group = int(broken[0])
        why = f" (tokenize rejected {groups.lost[group]})" if groups.lost[group] else ""
        raise PackerError(
            f"The group {groups.describe(group)} has {sizes[group]} of its {wanted[group]} {members}{why}, which would "
            f"bias its advantages. Incomplete groups: {len(broken):,}.",
            "Pass --drop-incomplete to leave such groups out.",
        )
    if len(broken) == np.count_nonzero(sizes):
        raise PackerError(
            "Every group is incomplete, so --drop-incomplete leaves nothing.",
            "See rejected.jsonl for what tokenize rejected; a larger --max-length may keep it.",
        )
    return (sizes == wanted) & (sizes > 0)


def commonest_size(sizes: np.ndarray) -> int:
    """Of two equally common sizes the larger, since groups lose members and do not gain them."""
    frequencies = np.bincount(sizes)
    return int(np.flatnonzero(frequencies == frequencies.max())[-1])


def _require_whole_items(items: Items, batch_size: int) -> None:
    size, groups = int(items.sizes[0]), items.data.groups
    if groups and np.ptp(items.sizes):
        size = commonest_size(items.sizes)
        other = items[items.sizes != size]
        raise PackerError(
            f"The group {groups.describe(groups.ids[other.samples[0]])} has {other.sizes[0]} samples where most have "
            f"{size}, and --batch-size needs groups of one size.",
            "Give each group its own value of the --group-by field, or pass --max-tokens without --batch-size.",
        )
    if batch_size % size:
        raise PackerError(
            f"--batch-size {batch_size} is not a multiple of the {items.noun} size, {size}.",
            f"It counts samples, not {items.noun}s: pass --batch-size {divide_up(batch_size, size) * size}.",
        )


def _computed_lengths(items: Items) -> np.ndarray:
    """The tokens of each item in a row of its own."""
    if not items.data.prefixes:
        return items.lengths
    saved = items.data.prefixes.from_neighbour(items.samples)
    saved[items.starts] = 0
    return items.lengths - np.add.reduceat(saved, items.starts)


def _require_one_row_each(items: Items, max_tokens: int, groups: Groups) -> None:
    lengths = _computed_lengths(items)
    if lengths.max() > max_tokens:
        raise PackerError(
            f"The group {groups.describe(groups.ids[items.first_samples[lengths.argmax()]])} has {lengths.max():,} "
            f"tokens, and with --max-tokens {max_tokens} alone a group must fit in one row.",
            f"Pass --batch-size too (a multiple of {commonest_size(items.sizes)}), which lets a group span the rows of "
            f"one rank, or raise --max-tokens to {lengths.max()}.",
        )


def _require_fit(items: Items, max_tokens: int) -> None:
    lengths, data, pad_to = _computed_lengths(items), items.data, items.settings.pad_to
    if not len(too_long := np.flatnonzero(lengths > max_tokens)):
        return
    name = data.describe(int(items.first_samples[too_long[0]]))
    size = f"{lengths[too_long[0]]:,} tokens" + (" with its padding" if pad_to > 1 else "")
    rule = "a sample is never split. Samples"
    if data.has_pairs:
        name, rule = f"The pair that starts with {name}", "a pair stays in one row. Pairs"
    max_length = max_tokens // data.width // pad_to * pad_to
    shorten = f", or tokenize again with --max-length {max_length}" if max_length else ""
    raise PackerError(
        f"{name} has {size}, more than --max-tokens {max_tokens}, and {rule} that long: {len(too_long):,}.",
        f"Raise --max-tokens to {lengths.max()}{shorten}.",
    )
