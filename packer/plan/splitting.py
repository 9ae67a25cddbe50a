"""Split the items of a step between the ranks, so that the heaviest part is light.

The costs 8 7 6 5 4, in two parts:

    lpt    each item, costliest first, joins the lighter part    8+5+4 = 17 and 7+6 = 13
    kk     uneven splits are joined so that they cancel          7+5+4 = 16 and 8+6 = 14
    best   the better of those, and then swaps                   6+5+4 = 15 and 8+7 = 15

The two classic methods work on plain ints, which beats NumPy at the size of a step.
"""

from bisect import insort
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heapreplace

import numpy as np

from packer.arrays import slices_of
from packer.options import Planning
from packer.plan.measures import heaviest_parts


def split_steps(costs: np.ndarray, step_sizes: np.ndarray, max_items: int, settings: Planning) -> np.ndarray:
    """The part of each item, before any swap. Step s has the next `step_sizes[s]` items."""
    dp, step_of = settings.dp, np.arange(len(step_sizes)).repeat(step_sizes)
    if max_items == 1 or dp == 1:  # there is no choice
        return step_of if dp == 1 else np.arange(len(costs))
    methods = {"kk": partial(karmarkar_karp, equal_size=True), "lpt": partial(longest_first, max_items=max_items)}
    if settings.method in methods:
        return split_each(costs, step_sizes, dp, methods[settings.method])
    kk, lpt = (split_each(costs, step_sizes, dp, method) for method in methods.values())
    return np.where((heaviest_parts(lpt, costs, dp) < heaviest_parts(kk, costs, dp))[step_of], lpt, kk)


def split_each(costs: np.ndarray, sizes: np.ndarray, count: int, split: Callable[..., list[int]]) -> np.ndarray:
    """Split each run of `sizes` items into `count` parts, which are numbered throughout."""
    parts = np.repeat(np.arange(len(sizes)) * count, sizes)
    for run in slices_of(sizes):
        parts[run] += split(costs[run].tolist(), count)
    return parts


def longest_first(costs: list[int], count: int, max_items: int | None = None) -> list[int]:
    """LPT: each item, costliest first, joins the lightest of `count` parts that has fewer than `max_items` items."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    parts = [0] * len(costs)
    free_slots = [max_items or len(costs)] * count
    # An entry is load * count + part, which sorts as the pair would, and faster.
    # An empty part has the load -1, so that every part gets an item even if items cost nothing.
    heap = list(range(-count, 0))
    for item in order:
        entry = heap[0]
        parts[item] = part = entry % count
        if entry < 0:
            entry = part
        free_slots[part] -= 1
        if free_slots[part]:
            heapreplace(heap, entry + costs[item] * count)
        else:
            heappop(heap)
    return parts


def karmarkar_karp(costs: list[int], count: int, equal_size: bool) -> list[int]:
    """Largest differencing: join the two most uneven partial splits, heavy part to light part, until one is left.

    Ties fall as they do in verl, so that a result which starts from this one is never heavier than verl's.
    """
    # A part is one int with three fields, from the top: its load, its number of items, and its first item.
    # So parts sort by those, and one addition joins two. A partial split lists its non-empty parts, light first.
    field_bits = len(costs).bit_length()
    load_shift = 2 * field_bits
    one_item = 1 << field_bits
    first_item = one_item - 1
    load_and_size = ~first_item

    def heap_entry(split: list[int]) -> tuple[int, int, list[int]]:
        """The most uneven split comes first, and of two such the one with the heavier part."""
        heaviest = split[-1] >> load_shift
        lightest = split[0] >> load_shift if len(split) == count else 0
        return lightest - heaviest, -split[-1], split

    singles = sorted([(cost << load_shift) + one_item + item for item, cost in enumerate(costs)], reverse=True)
    # If each partial split starts with one item in every part, the parts stay of one size.
    stride = count if equal_size else 1
    heap = [heap_entry(singles[start : start + stride][::-1]) for start in range(0, len(costs), stride)]
    heapify(heap)

    joins = []
    while len(heap) > 1:
        _, _, host = heappop(heap)
        _, _, guest = heap[0]
        # Empty parts take the heaviest of the other side, so only this many pairs of real parts meet.
        meeting = max(0, len(host) + len(guest) - count)
        pairs = list(zip(host[:meeting], guest[:meeting][::-1], strict=True))
        joins += pairs
        joined = [ours + (theirs & load_and_size) for ours, theirs in pairs]
        if len(guest) == 1:  # the common case, with no sort
            del host[:meeting]
            insort(host, joined[0] if joined else guest[0])
        else:
            host = sorted(host[meeting:] + guest[meeting:] + joined)
        heapreplace(heap, heap_entry(host))

    # Number the final parts by their first items, then go back through the joins to reach the other items.
    parts = [0] * len(costs)
    _, _, final = heap[0]
    for number, part in enumerate(final):
        parts[part & first_item] = number
    for ours, theirs in reversed(joins):
        parts[theirs & first_item] = parts[ours & first_item]
    return parts
