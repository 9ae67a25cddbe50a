"""Even out parts by swapping items: one for one or two for two, between many pairs of parts at once.

A giver holds 9 5 4 and a taker 6 3 3. Their loads are 18 and 12, so any swap that moves from 1 to 5 brings them
closer, and one that moves 3 is best: the 9 for the 6. To find it, lower the giver's costs by 3, and look for the
nearest two values of the two sides.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from packer.arrays import places_in, sums_by

_ROUNDS = 64
_PAIRINGS = 8  # the ways to pair the parts, which take turns
# A swap is of no account if it moves less than a load divided by this. Flops are large numbers, and such swaps
# would go on for every round.
_FINEST_DIVISION = 65536
# Up to this many slots in a part, every two of them are tried together; beyond it, a fresh sample in each round.
_FULL_WIDTH = 12
_BLOCK = 1 << 16  # offers handled in one go, so that the working arrays stay in the cache
_KEY_BITS = 60  # of a sort key in `nearest`, which leaves room to add to the gap between two


class Cap(NamedTuple):
    """A limit other than the cost: the sizes of the items in one part may add up to `most`."""

    sizes: np.ndarray
    most: int


class Board:
    """Items in the slots of their parts. An empty slot holds -1 and costs nothing, so a swap with it is a move."""

    def __init__(
        self, costs: np.ndarray, parts: np.ndarray, max_items: int | None = None, cap: Cap | None = None
    ) -> None:
        places, count = places_in(parts), int(parts.max()) + 1
        # One crowded part must not widen all: its items past these slots stay where they are.
        self._width = width = min(int(places.max()) + 3, max_items or 2 * len(parts) // count + 10)
        movable = np.flatnonzero(places < width)
        self._slots = np.full((count, width), -1)
        self._slots[parts[movable], places[movable]] = movable
        # Index -1, an empty slot, finds what is appended.
        self._parts, self._costs = np.append(parts, 0), np.append(costs, 0)
        self._sizes = np.append(cap.sizes, 0) if cap else np.zeros_like(self._costs)
        self._space = (cap.most if cap else 0) - sums_by(parts, self._sizes[:-1], count)
        self._random = np.random.default_rng(0)
        self.loads = sums_by(parts, costs, count)
        self.grain = max(1, int(np.gcd.reduce(costs)))  # no swap moves less

    def parts(self) -> np.ndarray:
        """The part of each item, as the swaps have left it."""
        self._parts[self._slots] = np.arange(len(self._slots))[:, None]
        return self._parts[:-1].copy()

    def find(self, pairs: np.ndarray, most: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each pair, `size` slots of each side whose swap moves from 1 to `most` of cost, and near half of that.

        `pairs` has a line of givers and one of takers. Returns the slots, and the cost, which is 0 if none was found.
        """
        most = np.minimum(most, self.loads[pairs[0]] - 1)  # so that no part is emptied
        offers, chosen = self._offers(size), np.empty_like(pairs)
        stride = _BLOCK // len(offers) + 1
        for start in range(0, len(most), stride):
            block = slice(start, start + stride)
            costs = self._costs[self._slots[pairs[:, block]]]
            ours, theirs = reduce(np.add, (costs[..., slots] for slots in offers.T))
            # The middle of 1 and `most` may be a half, so all is doubled.
            chosen[:, block] = nearest(2 * ours - most[block, None] - 1, 2 * theirs)
        slots = pairs[..., None] * self._width + offers[chosen]
        moved, size_moved = self._moved(self._costs, slots), self._moved(self._sizes, slots)
        fits = (size_moved <= self._space[pairs[1]]) & (-size_moved <= self._space[pairs[0]])
        return slots, moved * (fits & (moved > 0) & (moved <= most))

    def swap(self, slots: np.ndarray) -> None:
        """Carry out swaps, of which no two may share a part."""
        pairs, signs = slots[..., 0] // self._width, np.array([[-1], [1]])
        self.loads[pairs] += signs * self._moved(self._costs, slots)
        self._space[pairs] -= signs * self._moved(self._sizes, slots)
        self._slots.put(slots, self._slots.take(slots[::-1]))

    def _moved(self, values: np.ndarray, slots: np.ndarray) -> np.ndarray:
        given, taken = values[self._slots.take(slots)]
        return (given - taken).sum(axis=1)

    def _offers(self, size: int) -> np.ndarray:
        """What a part may hand over, as lines of one slot or of two."""
        slots = np.arange(self._width)
        if size == 1 or self._width < 3:
            return slots[:, None]
        if self._width <= _FULL_WIDTH:
            return np.argwhere(slots[:, None] < slots)
        first = slots.repeat(4)
        return np.column_stack([first, (first + self._random.integers(1, self._width, len(first))) % self._width])


def level(board: Board, dp: int, light_enough: int = 0) -> np.ndarray:
    """Swap items between the parts of each step. No step's heaviest part gets heavier, nor its lightest lighter."""

    def is_uneven(loads: np.ndarray) -> np.ndarray:
        return (np.ptp(loads, axis=1) > board.grain) & (loads.max(axis=1) > light_enough)

    for pairs in rounds(board.loads.reshape(-1, dp), is_uneven, patience=min(_PAIRINGS, dp)):
        for size in 1, 2:
            most = board.loads[pairs[0]] - board.loads[pairs[1]] - board.grain
            slots, moved = board.find(pairs[:, most > 0], most[most > 0], size)
            board.swap(slots[:, moved > 0])
    return board.parts()


def rounds(loads: np.ndarray, is_uneven: Callable[[np.ndarray], np.ndarray], patience: int) -> Iterator[np.ndarray]:
    """For each round of swaps, the pairs of parts: a line of heavier ones, and a line of lighter ones of their steps.

    The swaps must show in `loads`, of the shape (steps, dp). A step is given up after `patience` rounds in vain.
    """
    steps, dp = loads.shape
    active, stalled = np.arange(steps), np.zeros(steps, np.int64)
    for turn in range(_ROUNDS):
        active = active[is_uneven(loads[active]) & (stalled[active] < patience)]
        if not len(active):
            return
        before = loads[active]
        heavy_first = np.argsort(-before, axis=1, kind="stable") + active[:, None] * dp
        yield np.stack([heavy_first[:, places].ravel() for places in opponents(dp, turn)])
        moved = np.abs(loads[active] - before).mean(axis=1) > before.max(axis=1) // _FINEST_DIVISION
        narrowed = np.ptp(loads[active], axis=1) <= 0.75 * np.ptp(before, axis=1)
        stalled[active] = np.where(moved | narrowed, 0, stalled[active] + 1)


def opponents(count: int, turn: int) -> np.ndarray:
    """Disjoint pairs of places, the lower in the first line. Turn 0 pairs the two ends, and later turns shift that."""
    shift = turn % min(count - 1, _PAIRINGS) * max(1, count // (4 * _PAIRINGS))
    places = np.arange(count)
    partners = (count - 1 - places - shift) % count
    return np.stack([places, partners])[:, places < partners]


def nearest(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each line, the column in `ours` and the column in `theirs` whose values lie closest.

    Once both sides are sorted together, those two are neighbours.
    """
    # A key is a value with its column in the low bits. A sort of such keys is faster than argsort, and has no ties.
    keys, width = np.concatenate([ours, theirs], axis=1), ours.shape[1]
    column_bits, value_bits = (2 * width).bit_length(), max(int(keys.max()), -int(keys.min())).bit_length()
    keys >>= max(0, value_bits + column_bits - _KEY_BITS)  # huge values lose their last bits, which costs precision
    keys <<= column_bits
    keys |= np.arange(2 * width)
    keys.sort(axis=1)
    columns = keys & ((1 << column_bits) - 1)
    gaps = np.diff(keys >> column_bits, axis=1)
    gaps += ~np.diff(columns < width, axis=1) * (2 << _KEY_BITS)  # neighbours from one side are no pair
    lines, at = np.arange(len(keys)), gaps.argmin(axis=1)
    one, other = columns[lines, at], columns[lines, at + 1]
    return np.minimum(one, other), np.maximum(one, other) - width
