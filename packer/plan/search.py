"""Exact answers to small packing questions, where a rule of thumb could miss a plan that exists."""

from collections.abc import Iterator

import numpy as np

from packer.plan.layout import spread_out, sums_by

# More items than this are left to the heuristics.
SEARCHABLE = 24
# Up to this many, a search nearly always ends well within its bound.
EASY = 12
_NODES = 2000


def search_rows(lengths: list[int], count: int, max_tokens: int, room: int) -> list[int] | None:
    """The row of each item, in at most `count` rows of at most `room` items; None if a bounded search finds none."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    shortest = lengths[order[-1]]
    rows = [0] * len(lengths)
    spaces, sizes = [max_tokens] * count, [0] * count
    nodes = _NODES

    def place(done: int, spare: int) -> bool:
        nonlocal nodes
        if done == len(order):
            return True
        nodes -= 1
        item = order[done]
        length = lengths[item]
        tried = set()
        for row, space in enumerate(spaces):
            if space < length or sizes[row] == room or (space, sizes[row]) in tried or nodes < 0:
                continue
            tried.add((space, sizes[row]))
            wasted = space - length if space - length < shortest else 0
            if wasted > spare:
                continue
            rows[item] = row
            spaces[row] -= length
            sizes[row] += 1
            if place(done + 1, spare - wasted):
                return True
            spaces[row] += length
            sizes[row] -= 1
        return False

    return rows if place(0, count * max_tokens - sum(lengths)) else None


def search_lighter(costs: np.ndarray, parts: np.ndarray, count: int, room: int) -> np.ndarray:
    """The split with the lightest heaviest part that a search finds. Swaps miss one that takes three parts to reach."""
    while lighter := search_rows(costs.tolist(), count, int(sums_by(parts, costs, count).max()) - 1, room):
        parts = spread_out(np.array(lighter), count)
    return parts


def bundles(ascending: list[int], saving: int, max_tokens: int, room: int) -> Iterator[list[int]]:
    """Ways to put the first few lengths into `saving` rows fewer than one each: the row of each of those."""
    if 2 * saving <= len(ascending) and room > 1:
        pairs = [*range(saving), *reversed(range(saving))]
        if all(ascending[row] + ascending[2 * saving - 1 - row] <= max_tokens for row in range(saving)):
            yield pairs
    for count in range(min(saving - 1, len(ascending) - saving), 0, -1):
        lengths = ascending[: saving + count]
        if len(lengths) <= count * room and lengths[-1] <= max_tokens and len(lengths) <= 16 * SEARCHABLE:
            rows = search_rows(lengths, count, max_tokens, room)
            if rows and len(set(rows)) == count:
                yield rows
