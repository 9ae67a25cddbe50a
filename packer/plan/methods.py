"""Split the items of every step between the ranks, by one of the three methods."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from packer.choices import Method
from packer.plan.layout import heaviest_parts
from packer.plan.search import EASY, search_lighter
from packer.plan.starts import karmarkar_karp, longest_first
from packer.plan.swaps import level

# In a longer plan, the few steps that a search would improve are not worth its time.
_SEARCHED_STEPS = 256


def split_steps(
    costs: np.ndarray, sizes: np.ndarray, dp: int, room: int, method: Method
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each item, and each step's heaviest load before any swap. Step s has the next `sizes[s]` items."""
    steps = np.repeat(np.arange(len(sizes)), sizes)
    if room == 1 or dp == 1:
        parts = steps if dp == 1 else np.arange(len(costs))
        return parts, heaviest_parts(parts, costs, len(sizes), dp)

    if method != "lpt":
        differenced = _start(costs, sizes, dp, lambda step: karmarkar_karp(step, dp, equal_size=True))
        if method == "kk":
            return differenced
    greedy = _start(costs, sizes, dp, lambda step: longest_first(step, dp, room))
    if method == "lpt":
        return greedy
    parts = np.where((greedy[1] < differenced[1])[steps], greedy[0], differenced[0])
    parts = level(costs, parts, len(sizes), dp, room, None)
    if len(sizes) <= _SEARCHED_STEPS:
        for step in np.flatnonzero(sizes <= EASY):
            some = steps == step
            parts[some] = step * dp + search_lighter(costs[some], parts[some] - step * dp, dp, room)
    return parts, np.minimum(greedy[1], differenced[1])


def deal_evenly(lengths: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Split each run of `sizes` items into `count` even rows of any number of items. Rows are numbered throughout."""
    rows, _ = _start(lengths, sizes, count, lambda run: longest_first(run, count, None))
    return level(lengths, rows, len(sizes), count, None, None)


def _start(
    costs: np.ndarray, sizes: np.ndarray, dp: int, split: Callable[[list[int]], list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    parts = np.repeat(np.arange(len(sizes)) * dp, sizes)
    for first, end in pairwise([0, *sizes.cumsum().tolist()]):
        parts[first:end] += split(costs[first:end].tolist())
    return parts, heaviest_parts(parts, costs, len(sizes), dp)
