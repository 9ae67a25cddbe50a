"""Split the items of every step between the ranks, by one of the three methods."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from packer.choices import Method
from packer.plan.layout import sums_by
from packer.plan.starts import karmarkar_karp, longest_first
from packer.plan.swaps import Cap, level


def split_steps(
    costs: np.ndarray, step_sizes: np.ndarray, dp: int, room: int | None, method: Method, cap: Cap | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each item, and each step's heaviest part before any swap. The items come step by step."""
    steps = np.repeat(np.arange(len(step_sizes)), step_sizes)
    bounds = [0, *step_sizes.cumsum().tolist()]

    def run(split: Callable[[list[int]], list[int]]) -> tuple[np.ndarray, np.ndarray]:
        parts = steps * dp
        for start, end in pairwise(bounds):
            parts[start:end] += split(costs[start:end].tolist())
        return parts, sums_by(parts, costs, len(step_sizes) * dp).reshape(-1, dp).max(axis=1)

    greedy = partial(longest_first, count=dp, room=room)
    differencing = partial(karmarkar_karp, count=dp, equal_size=room is not None)
    if room == 1 or dp == 1:
        parts = steps if dp == 1 else np.arange(len(costs))
        return parts, sums_by(parts, costs, len(step_sizes) * dp).reshape(-1, dp).max(axis=1)
    if method != "best":
        return run(greedy if method == "lpt" else differencing)
    (lpt, lpt_heaviest), (kk, kk_heaviest) = run(greedy), run(differencing)
    parts = np.where((lpt_heaviest < kk_heaviest)[steps], lpt, kk)
    return level(costs, parts, len(step_sizes), dp, room, cap), np.minimum(lpt_heaviest, kk_heaviest)
