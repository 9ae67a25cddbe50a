"""Fill the rows of one step after the other, with items that cost less beside those that start as they do."""

from bisect import bisect_left, insort
from collections import deque

import numpy as np

from packer.plan.packing import fill_empty_rows
from packer.plan.sharing import Sharing

# A step is full when so many items for each rank have not fitted. They go first in the next step.
_MISFITS = 4
# To save one token, an item joins a row that is fuller by up to this many.
_PULL = 64
# Rows with equal tokens have unequal flops, and need space for the swaps that even them out.
_FILL_BY_FLOPS = 0.9


def fill_steps(sharing: Sharing, only_full_steps: bool) -> np.ndarray | None:
    """The part of each item, or -1 if it is left over. None if there are too few to give each row of the end one."""
    dp, max_tokens = sharing.settings.dp, sharing.settings.max_tokens
    assert max_tokens
    if sharing.settings.cost == "flops":
        max_tokens = max(int(_FILL_BY_FLOPS * max_tokens), int(sharing.alone[0].max()))
    filler, parts = _Filler(sharing), np.full(len(sharing.drawn), -1)
    steps = filler.steps(sharing.drawn.tolist(), max_tokens)
    if only_full_steps:
        steps.pop()
    else:
        # The last two steps share what is left. The lowest cap under which they can makes their rows even.
        tail, count = [item for step in steps[-2:] for item in step], len(steps[-2:])
        if len(tail) < count * dp:
            return None
        caps = range(int(sharing.alone[0, tail].max()), min(max_tokens, int(sharing.alone[0, tail].sum())))
        if (at := bisect_left(caps, True, key=lambda cap: len(filler.steps(tail, cap)) <= count)) < len(caps):
            steps[-2:] = filler.steps(tail, caps[at])
    for number, step in enumerate(steps):
        parts[list(step)] = [number * dp + row for row in step.values()]
    kept = parts >= 0
    if kept.any():
        parts[kept] = fill_empty_rows(parts[kept], len(steps) * dp)
    return parts


class _Filler:
    """It works on plain ints, since each item's row depends on those before it."""

    def __init__(self, sharing: Sharing) -> None:
        self._dp, self._lengths = sharing.settings.dp, sharing.alone[0].data
        self._firsts, self._lasts = sharing.firsts.data, sharing.lasts.data
        self._least, self._limits = [line.data for line in sharing.tree.least], sharing.tree.limits.data

    def steps(self, items: list[int], max_tokens: int) -> list[dict[int, int]]:
        """For each step, the row of each of its items."""
        waiting, steps = deque(items), []
        while waiting:
            steps.append(self._step(waiting, max_tokens))
        return steps

    def _step(self, waiting: deque[int], max_tokens: int) -> dict[int, int]:
        rows: list[list[int]] = [[] for _ in range(self._dp)]
        loads, row_of = [0] * self._dp, dict[int, int]()
        in_order, misfits = list[int](), list[int]()
        overflows = list(range(self._dp))  # where an item went that would have liked this row
        while waiting and len(misfits) < _MISFITS * self._dp:
            item = waiting.popleft()
            at = bisect_left(in_order, item)
            liked = [row_of[other] for other in in_order[max(0, at - 1) : at + 1]]
            tried = {loads.index(min(loads)), *liked, *(overflows[row] for row in liked)}
            added = {row: self._added(item, rows[row]) for row in tried}
            fitting = [(_PULL * added[row] + loads[row], row) for row in tried if loads[row] + added[row] <= max_tokens]
            if not fitting:
                misfits.append(item)
                continue
            row_of[item] = row = min(fitting)[1]
            for other in liked:
                if added[other] < added[row]:
                    overflows[other] = row
            loads[row] += added[row]
            insort(rows[row], item)
            in_order.insert(at, item)
        waiting.extendleft(reversed(misfits))
        return row_of

    def _added(self, item: int, row: list[int]) -> int:
        at, added = bisect_left(row, item), self._lengths[item]
        if at > 0:
            added -= self._shared(row[at - 1], item)
        if at < len(row):
            added -= self._shared(item, row[at]) - (self._shared(row[at - 1], row[at]) if at > 0 else 0)
        return added

    def _shared(self, before: int, after: int) -> int:
        """As Tree.shared, for two items."""
        last, first = self._lasts[before], self._firsts[after]
        level = (first - last).bit_length() - 1
        return min(self._least[level][last], self._least[level][first - (1 << level)], self._limits[first])
