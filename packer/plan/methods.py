"""Split the items of every step between the ranks, by one of the three methods."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from packer.choices import Method
from packer.plan.layout import heaviest_parts
from packer.plan.starts import karmarkar_karp, longest_first
from packer.plan.swaps import level


def split_steps(
    costs: np.ndarray, sizes: np.ndarray, dp: int, room: int, method: Method
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each item, and each step's heaviest load before any swap. Step s has the next `sizes[s]` items."""
    steps = np.repeat(np.arange(len(sizes)), sizes)
    if room == 1 or dp == 1:
        parts = steps if dp == 1 else np.arange(len(costs))
        return parts, heaviest_parts(parts, costs, len(sizes), dp)

    def start(split: Callable[[list[int]], list[int]]) -> tuple[np.ndarray, np.ndarray]:
        parts = steps * dp
        for first, end in pairwise([0, *sizes.cumsum().tolist()]):
            parts[first:end] += split(costs[first:end].tolist())
        return parts, heaviest_parts(parts, costs, len(sizes), dp)

    if method != "lpt":
        differenced = start(lambda step: karmarkar_karp(step, dp, equal_size=True))
        if method == "kk":
            return differenced
    greedy = start(lambda step: longest_first(step, dp, room))
    if method == "lpt":
        return greedy
    parts = np.where((greedy[1] < differenced[1])[steps], greedy[0], differenced[0])
    return level(costs, parts, len(sizes), dp, room, None), np.minimum(greedy[1], differenced[1])
