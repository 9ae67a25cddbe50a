"""What a plan is made from: the samples, gathered into items. An item is a sample, or all the samples of a group.

A pair is never parted, so it is planned as one sample with the length and the cost of both: pair i stands for the
samples 2i and 2i + 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packer.arrays import divide_up, offsets_of, padded, ranges_of, sums_by, sums_of
from packer.errors import PackerError
from packer.options import Planning
from packer.plan.measures import costs_of
from packer.plan.prefixes import Prefixes


class Epoch(NamedTuple):
    """One pass over the samples, or what a run has left of it."""

    number: int = 0
    is_trained: np.ndarray | None = None
    """Of each sample, whether the run has trained it in this epoch."""
    last_steps: Sequence[list[int]] = ()
    """The samples of each of its last steps in an earlier plan, if those steps should stay."""


class Groups(NamedTuple):
    """The samples that share a value of --group-by."""

    ids: np.ndarray
    """The group of each sample, from 0."""
    lost: np.ndarray
    """For each group, how many of its members tokenize rejected."""
    describe: Callable[[int], str]
    """Names a group in a message."""
    sources: np.ndarray | None = None
    """In a build, the number of each group's source. Each source has a group size of its own."""


class Samples(NamedTuple):
    """All that the planner knows of the data."""

    lengths: np.ndarray
    groups: Groups | None = None
    has_pairs: bool = False
    describe: Callable[[int], str] = "sample {}".format
    """Names a sample in a message."""
    phases: np.ndarray | None = None
    """The phase of each sample, if a recipe gave them several."""
    prefixes: Prefixes | None = None
    """With --share-prefixes."""
    image_work: np.ndarray | None = None
    """What the vision encoder adds to each sample's cost, in tokens."""
    costs: np.ndarray | None = None
    """If they do not follow from the lengths."""

    @property
    def width(self) -> int:
        """How many stored samples are planned as one."""
        return 2 if self.has_pairs else 1

    def stored_ids(self, planned: np.ndarray) -> np.ndarray:
        return ranges_of(self.width * planned, np.full(len(planned), self.width))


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
        return "groups" if self.data.groups else "pairs" if self.data.has_pairs else "samples"

    @property
    def batch_share(self) -> int:
        """How many samples of --batch-size an item takes."""
        return int(self.sizes[0]) * self.data.width

    @property
    def first_samples(self) -> np.ndarray:
        """The id of each item's first sample."""
        return self.samples[self._starts] * self.data.width

    @property
    def sample_lengths(self) -> np.ndarray:
        return self._padded_lengths().sum(axis=1)

    @cached_property
    def lengths(self) -> np.ndarray:
        return sums_of(self.sample_lengths, self.sizes)

    @cached_property
    def costs(self) -> np.ndarray:
        if self.data.costs is not None:
            return sums_of(self.data.costs[self.samples], self.sizes)
        work = None if self.data.image_work is None else self.data.image_work[self.data.stored_ids(self.samples)]
        costs = costs_of(self._padded_lengths().ravel(), self.settings.cost, self.settings.hidden_size, work)
        return sums_of(costs, self.sizes * self.data.width)

    @cached_property
    def _starts(self) -> np.ndarray:
        return offsets_of(self.sizes)[:-1]

    def _padded_lengths(self) -> np.ndarray:
        """A line for each sample, which for a pair has two lengths."""
        return padded(self.data.lengths.reshape(-1, self.data.width)[self.samples], self.settings.pad_to)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: np.ndarray | slice) -> "Items":
        sizes = self.sizes[which]
        return replace(self, samples=self.samples[ranges_of(self._starts[which], sizes)], sizes=sizes)


class Layout(NamedTuple):
    items: Items
    parts: np.ndarray
    """The part of each item."""
    rows: np.ndarray
    """Each sample's row within its part."""


def gather_items(samples: Samples, settings: Planning) -> tuple[Items, np.ndarray]:
    """The items to plan, and the samples of the incomplete groups that were dropped."""
    if samples.groups is None:
        count = len(samples.lengths) // samples.width
        items = Items(np.arange(count), np.broadcast_to(1, count), samples, settings)
        incomplete = np.zeros(0, np.int64)
    else:
        items, incomplete = _gather_groups(samples, samples.groups, settings)
    _require_whole_items(items, settings.batch_size)
    if settings.max_tokens is not None:
        _require_fit(items, settings.max_tokens)
    return items, incomplete


def _gather_groups(samples: Samples, groups: Groups, settings: Planning) -> tuple[Items, np.ndarray]:
    members = "pairs" if samples.has_pairs else "samples"
    ids = groups.ids[:: samples.width]
    sizes = np.bincount(ids, minlength=len(groups.lost))
    size, is_whole = _whole_groups(sizes, groups, settings, members)
    if settings.batch_size is not None:
        _require_one_size(sizes * is_whole, size, groups, members)
    elif settings.max_tokens is not None:
        lengths = sums_by(groups.ids, padded(samples.lengths, settings.pad_to), len(sizes))
        if samples.prefixes:
            others = np.delete(np.arange(len(groups.ids)), np.unique(groups.ids, return_index=True)[1])
            lengths -= sums_by(groups.ids[others], samples.prefixes.from_neighbour(others), len(sizes))
        _require_one_row_each(lengths * is_whole, size * samples.width, settings.max_tokens, groups)
    by_group = np.argsort(ids, kind="stable")
    return Items(by_group[is_whole.repeat(sizes)], sizes[is_whole], samples, settings), np.flatnonzero(~is_whole[ids])


def _whole_groups(sizes: np.ndarray, groups: Groups, settings: Planning, members: str) -> tuple[int, np.ndarray]:
    """The commonest group size, and which groups are whole."""
    sources = np.zeros_like(sizes) if groups.sources is None else groups.sources
    wanted = np.zeros_like(sizes)
    for source in np.unique(sources[sizes > 0]):
        wanted[sources == source] = commonest_size((sizes + groups.lost)[(sources == source) & (sizes > 0)])
    is_whole = (sizes >= wanted) & (sizes > 0) & (groups.lost == 0)
    # A group that lost every member has no advantages to bias.
    broken = np.flatnonzero(~is_whole & (sizes > 0))
    if len(broken) and not settings.drop_incomplete:
        group = int(broken[0])
        lost = int(groups.lost[group])
        why = f" (tokenize rejected {lost})" if lost else ""
        size = max(wanted[group], sizes[group] + lost)
        raise PackerError(
            f"The group {groups.describe(group)} has {sizes[group]} of its {size} {members}{why}, which would bias "
            f"its advantages. Incomplete groups: {len(broken):,}.",
            "Pass --drop-incomplete to leave such groups out.",
        )
    if not is_whole.any():
        raise PackerError(
            "Every group is incomplete, so --drop-incomplete leaves nothing.",
            "See rejected.jsonl for what tokenize rejected; a larger --max-length may keep it.",
        )
    return commonest_size(wanted[sizes > 0]), is_whole


def commonest_size(sizes: np.ndarray) -> int:
    """Of two equally common sizes the larger, since groups lose members and do not gain them."""
    frequencies = np.bincount(sizes)
    return int(np.flatnonzero(frequencies == frequencies.max())[-1])


def _require_one_size(sizes: np.ndarray, size: int, groups: Groups, members: str) -> None:
    if len(others := np.flatnonzero((sizes > 0) & (sizes != size))):
        group = int(others[sizes[others].argmax()])
        raise PackerError(
            f"The group {groups.describe(group)} has {sizes[group]} {members} where most have {size}, "
            "and --batch-size needs groups of one size.",
            "Give each group its own value of the --group-by field, or pass --max-tokens without --batch-size.",
        )


def _require_whole_items(items: Items, batch_size: int | None) -> None:
    size = items.batch_share
    if batch_size is not None and batch_size % size:
        raise PackerError(
            f"--batch-size {batch_size} is not a multiple of the {items.noun.removesuffix('s')} size, {size}.",
            f"It counts samples, not {items.noun}: pass --batch-size {divide_up(batch_size, size) * size}.",
        )


def _require_one_row_each(lengths: np.ndarray, size: int, max_tokens: int, groups: Groups) -> None:
    too_long = np.flatnonzero(lengths > max_tokens)
    if len(too_long):
        group = int(too_long[0])
        raise PackerError(
            f"The group {groups.describe(group)} has {lengths[group]:,} tokens, and with --max-tokens "
            f"{max_tokens} alone a group must fit in one row.",
            f"Pass --batch-size too (a multiple of {size}), which lets a group span the rows of one rank, "
            f"or raise --max-tokens to {lengths.max()}.",
        )


def _require_fit(items: Items, max_tokens: int) -> None:
    lengths, data, pad_to = items.sample_lengths, items.data, items.settings.pad_to
    if data.prefixes and data.has_pairs:
        lengths -= data.prefixes.from_neighbour(2 * items.samples + 1)
    too_long = np.flatnonzero(lengths > max_tokens)
    if not len(too_long):
        return
    name = data.describe(data.width * int(items.samples[too_long[0]]))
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
