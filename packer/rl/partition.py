"""Balanced partitions for RL trainers, by the same code that splits a step."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from packer.arguments import checked
from packer.arrays import divide_up, slices_of, stable_order, sums_by
from packer.options import Count
from packer.plan.measures import MAX_TOTAL_COST
from packer.plan.splitting import karmarkar_karp, longest_first
from packer.plan.swaps import Board, Cap, level

# Up to this many lengths, swaps from a second start are cheap enough to try in any case.
_SHORT_LIST = 2000


def get_seqlen_balanced_partitions(seqlen_list: Iterable[Any], k_partitions: int, equal_size: bool) -> list[list[int]]:
    """Split the indices of `seqlen_list` into `k_partitions` sorted, non-empty lists whose lengths add up evenly.

    A drop-in for the function of this name in verl, slime and MindSpeed-RL. The heaviest part is never heavier than
    verl's or than that of longest-first greedy. With `equal_size`, the sizes of the parts differ by at most one.
    Raises ValueError unless the lengths are whole numbers of at least 0, and at least `k_partitions` in number.
    """
    lengths = as_lengths("seqlen_list", seqlen_list)
    count = checked("k_partitions", k_partitions, Count)
    if count > len(lengths):
        raise ValueError(f"k_partitions is {count}, but seqlen_list has {len(lengths)} lengths; no part may be empty.")
    parts = _split(lengths, count, checked("equal_size", equal_size, bool))
    order = stable_order(parts).tolist()
    return [order[part] for part in slices_of(np.bincount(parts))]


def _split(lengths: np.ndarray, count: int, equal_size: bool) -> np.ndarray:
    """The part of each length."""
    fewest, max_items = (len(lengths) // count, divide_up(len(lengths), count)) if equal_size else (1, None)
    at_least_fewest = Cap(np.full(len(lengths), -1), -fewest)

    def heaviest(parts: np.ndarray) -> int:
        return int(sums_by(parts, lengths, count).max())

    def levelled(parts: np.ndarray) -> np.ndarray:
        return level(Board(lengths, parts, max_items, at_least_fewest), count)

    # On a long list, swaps from a start that costs one sort mostly reach the lower bound, which nothing can beat.
    parts = levelled(_back_and_forth(lengths, count))
    if heaviest(parts) > _lightest_possible(lengths, count, fewest):
        costs = lengths.tolist()
        starts = np.array([karmarkar_karp(costs, count, equal_size), longest_first(costs, count, max_items)])
        start = min((start for start in starts if np.bincount(start).min() >= fewest), key=heaviest)
        if heaviest(start) < heaviest(parts) or len(lengths) <= _SHORT_LIST:
            parts = min(parts, levelled(start), key=heaviest)
    return parts


def _back_and_forth(costs: np.ndarray, count: int) -> np.ndarray:
    """Deal the items, costliest first, to parts 0 to `count` - 1, then back from the last part, and so on."""
    laps, places = np.divmod(np.arange(len(costs)), count)
    parts = np.empty_like(costs)
    parts[stable_order(costs)[::-1]] = np.where(laps % 2, count - 1 - places, places)
    return parts


def _lightest_possible(lengths: np.ndarray, count: int, fewest: int) -> int:
    """A lower bound on the heaviest part: the mean, or the longest item with the shortest company."""
    grain = max(1, int(np.gcd.reduce(lengths)))  # every load is a multiple of it
    mean = divide_up(int(lengths.sum()), count * grain) * grain
    company = int(np.partition(lengths, fewest - 1)[: fewest - 1].sum())
    return max(mean, int(lengths.max()) + company)


def as_lengths(name: str, values: Iterable[Any]) -> np.ndarray:
    """A flat int64 array from a list, an array or a tensor of whole numbers that are at least 0."""
    array = np.array(None)
    with suppress(TypeError, ValueError):
        array = np.array(values.tolist() if hasattr(values, "tolist") else list(values))
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a flat sequence of whole numbers.")
    wrong = np.flatnonzero((array < 0) | (array != np.floor(array)))
    if len(wrong):
        raise ValueError(f"{name}[{wrong[0]}] is {array[wrong[0]]}; it must be a whole number of at least 0.")
    if array.sum(dtype=float) > MAX_TOTAL_COST:
        raise ValueError(f"{name} adds up to more than 2**61.")
    return array.astype(np.int64)
