"""What moves as one: a sample, or all the samples of a group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packer.errors import PackerError
from packer.plan.layout import sums_by
from packer.plan.measures import costs_of
from packer.plan.settings import Settings


class Groups(NamedTuple):
    """The samples that share a value of --group-by."""

    ids: np.ndarray
    """The group of each sample, from 0."""
    lost: np.ndarray
    """For each group, how many of its members tokenize rejected."""
    describe: Callable[[int], str]
    """Names a group in an error."""


@dataclass(frozen=True)
class Items:
    """Items in some order. `samples` lists the samples of the first item, then those of the second, and so on."""

    samples: np.ndarray
    sample_lengths: np.ndarray
    sizes: np.ndarray
    lengths: np.ndarray
    costs: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: np.ndarray | slice) -> "Items":
        sizes = self.sizes[which]
        at = np.repeat(self.sizes.cumsum()[which] - sizes.cumsum(), sizes) + np.arange(sizes.sum())
        return Items(self.samples[at], self.sample_lengths[at], sizes, self.lengths[which], self.costs[which])


def gather_items(lengths: np.ndarray, settings: Settings, groups: Groups | None) -> tuple[Items, np.ndarray]:
    """The items to plan, and the samples of the incomplete groups that were dropped."""
    costs = costs_of(lengths, settings.cost, settings.hidden_size)
    if groups is None:
        return Items(np.arange(len(lengths)), lengths, np.ones_like(lengths), lengths, costs), np.zeros(0, np.int64)
    count = len(groups.lost)
    order = np.argsort(groups.ids, kind="stable")
    sizes = np.bincount(groups.ids, minlength=count)
    items = Items(order, lengths[order], sizes, sums_by(groups.ids, lengths, count), sums_by(groups.ids, costs, count))
    size, whole = _whole_groups(sizes, groups, settings)
    if settings.batch_size is not None:
        _require_one_size(sizes * whole, size, settings.batch_size, groups)
    elif settings.max_tokens is not None and (over := np.flatnonzero(items.lengths * whole > settings.max_tokens)).size:
        raise PackerError(
            f"The group {groups.describe(int(over[0]))} has {items.lengths[over[0]]:,} tokens, and with --max-tokens "
            f"{settings.max_tokens} alone a group must fit in one row.",
            f"Pass --batch-size too (a multiple of {size}), which lets a group span the rows of one rank, "
            f"or raise --max-tokens to {(items.lengths * whole).max()}.",
        )
    return items[np.flatnonzero(whole)], np.flatnonzero(~whole[groups.ids])


def _whole_groups(sizes: np.ndarray, groups: Groups, settings: Settings) -> tuple[int, np.ndarray]:
    """The group size, and which groups are whole."""
    # The commonest size; of two equally common ones the larger, since groups lose members and do not gain them.
    frequencies = np.bincount((sizes + groups.lost)[sizes > 0])
    size = int(np.flatnonzero(frequencies == frequencies.max())[-1])
    whole = (sizes >= size) & (groups.lost == 0)
    # A group that lost every member has no advantages to bias.
    broken = np.flatnonzero(~whole & (sizes > 0))
    if len(broken) and not settings.drop_incomplete:
        group = int(broken[0])
        lost = int(groups.lost[group])
        raise PackerError(
            f"The group {groups.describe(group)} has {sizes[group]} of its {max(size, sizes[group] + lost)} samples"
            + (f" (tokenize rejected {lost})" if lost else "")
            + f", which would bias its advantages. Incomplete groups: {len(broken):,}.",
            "Pass --drop-incomplete to leave such groups out.",
        )
    if not whole.any():
        raise PackerError(
            "Every group is incomplete, so --drop-incomplete leaves nothing.",
            "See rejected.jsonl for what tokenize rejected; a larger --max-length may keep it.",
        )
    return size, whole


def _require_one_size(sizes: np.ndarray, size: int, batch_size: int, groups: Groups) -> None:
    if sizes.max() > size:
        group = int(sizes.argmax())
        raise PackerError(
            f"The group {groups.describe(group)} has {sizes[group]} samples where most have {size}, "
            "and --batch-size needs groups of one size.",
            "Give each group its own value of the --group-by field, or pass --max-tokens without --batch-size.",
        )
    if batch_size % size:
        raise PackerError(
            f"--batch-size {batch_size} is not a multiple of the group size, {size}.",
            f"It counts samples, not groups: pass --batch-size {-(-batch_size // size) * size}.",
        )
