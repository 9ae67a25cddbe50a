"""First splits of the items of one step, for swaps to improve. Each returns the part of every item.

The two classic ones work on plain ints, which beats NumPy at the size of a step.
"""

from bisect import insort
from heapq import heapify, heappop, heapreplace

import numpy as np

from packer.plan.layout import stable_order


def back_and_forth(costs: np.ndarray, count: int) -> np.ndarray:
    """Deal the items, costliest first, to parts 0 to `count` - 1, then back from the last part, and so on."""
    there_and_back = np.concatenate([np.arange(count), np.arange(count)[::-1]])
    parts = np.empty_like(costs)
    parts[stable_order(costs)[::-1]] = np.tile(there_and_back, len(costs) // (2 * count) + 1)[: len(costs)]
    return parts


def longest_first(costs: list[int], count: int, room: int | None) -> list[int]:
    """LPT: each item, costliest first, goes onto the lightest of `count` parts that has fewer than `room` items."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    parts = [0] * len(costs)
    free = [room or len(costs)] * count
    # An entry is load * count + part. Starting below zero serves every part once, even if items cost nothing.
    heap = list(range(-count, 0))
    for item in order:
        lightest = heap[0]
        parts[item] = part = lightest % count
        free[part] -= 1
        if free[part]:
            heapreplace(heap, (lightest if lightest >= 0 else part) + costs[item] * count)
        else:
            heappop(heap)
    return parts


def karmarkar_karp(costs: list[int], count: int, equal_size: bool) -> list[int]:
    """Largest differencing: join the two most uneven partial splits, heavy part to light part, until one is left.

    Ties fall as they do in verl, so that a result which starts from this one is never heavier than verl's.
    """
    # A part is one int that sorts by cost, then size, then first item. A split lists its non-empty parts, light first.
    bits = len(costs).bit_length()
    first, shift = (1 << bits) - 1, 2 * bits
    singles = sorted([cost << shift | 1 << bits | item for item, cost in enumerate(costs)], reverse=True)
    stride = count if equal_size else 1

    def entry(split: list[int]) -> tuple[int, int, list[int]]:
        lightest = split[0] >> shift if len(split) == count else 0
        return lightest - (split[-1] >> shift), -split[-1], split

    heap = [entry(singles[start : start + stride][::-1]) for start in range(0, len(costs), stride)]
    heapify(heap)
    joins = []
    while len(heap) > 1:
        host, guest = heappop(heap)[2], heap[0][2]
        # Empty parts take the heaviest of the other side, so only this many pairs of real parts meet.
        meeting = max(0, len(host) + len(guest) - count)
        pairs = list(zip(host[:meeting], guest[:meeting][::-1], strict=True))
        joins += pairs
        joined = [ours + (theirs & ~first) for ours, theirs in pairs]
        if len(guest) == 1:
            del host[:meeting]
            insort(host, (joined or guest)[0])
        else:
            host = sorted(host[meeting:] + guest[meeting:] + joined)
        heapreplace(heap, entry(host))

    parts = [0] * len(costs)
    for number, part in enumerate(heap[0][2]):
        parts[part & first] = number
    for ours, theirs in reversed(joins):
        parts[theirs & first] = parts[ours & first]
    return parts
