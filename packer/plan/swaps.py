"""Swaps of one item for one, or two for two, between many pairs of parts at once."""

from typing import NamedTuple

import numpy as np

from packer.plan.layout import places_in, sums_by

# Up to this width every pair of slots is tried; beyond it, a fresh sample in each round.
_FULL_WIDTH = 12
# Slots handled in one go: keeps the working arrays in the cache.
_BLOCK = 1 << 14
_ROUNDS = 64
_PATIENCE = 8


class Cap(NamedTuple):
    """A limit other than the cost: the sizes in one part may add up to `most`."""

    sizes: np.ndarray
    most: int


class Swaps(NamedTuple):
    """For each pair of parts, the cost that would move from giver to taker, and the slots that each would hand over."""

    givers: np.ndarray
    takers: np.ndarray
    moved: np.ndarray
    given: np.ndarray
    taken: np.ndarray


class Board:
    """Items in the slots of their parts. An empty slot holds -1 and costs nothing, so a swap with it is a move."""

    def __init__(self, costs: np.ndarray, parts: np.ndarray, count: int, room: int | None, cap: Cap | None = None):
        places = places_in(parts)
        fullest = int(places.max()) + 1
        # With no limit on items, one crowded part must not widen all: its items past these slots stay where they are.
        used = min(fullest, room or 2 * len(parts) // count + 8)
        movable = np.flatnonzero(places < used)
        self._slots = np.full((count, min(used + 2, room or used + 2)), -1)
        self._slots[parts[movable], places[movable]] = movable
        self._parts = parts
        self._costs = np.append(costs, 0)
        self._cap = cap and Cap(np.append(cap.sizes, 0), cap.most)
        self._sizes = sums_by(parts, cap.sizes, count) if cap else np.zeros(0, np.int64)
        self._random = np.random.default_rng(0)
        self.loads = sums_by(parts, costs, count)

    def parts(self) -> np.ndarray:
        """The part of each item, as the swaps have left it."""
        parts = np.append(self._parts, 0)
        parts[self._slots] = np.arange(len(self._slots))[:, None]
        return parts[:-1]

    def find(self, givers: np.ndarray, takers: np.ndarray, most: np.ndarray) -> Swaps:
        """For each pair, a swap that moves from 1 to `most` of cost, and as near half of that as can be; else 0."""
        width = self._slots.shape[1]
        most = np.minimum(most, self.loads[givers] - 1)  # so that no part is emptied
        if self._cap:
            # The best swap may be over the cap, and would be in every round. Smaller aims find others.
            most = -(-most >> self._random.integers(4, size=len(most)) * self._random.integers(2, size=len(most)))
        swaps = Swaps(givers, takers, np.zeros_like(most), *np.zeros((2, len(most), 2), np.int64))
        misses = most + 1
        for left, right in self._choices(width):
            open_pairs = np.flatnonzero(misses > 1)
            stride = max(1, _BLOCK // width)
            for start in range(0, len(open_pairs), stride):
                block = open_pairs[start : start + stride]
                ours, theirs = (self._costs[self._slots[side[block]]] for side in (givers, takers))
                if left is not right:
                    ours, theirs = ours[:, left] + ours[:, right], theirs[:, left] + theirs[:, right]
                i, j = nearest(2 * ours - most[block, None] - 1, 2 * theirs)
                moved = ours[np.arange(len(block)), i] - theirs[np.arange(len(block)), j]
                miss = np.abs(2 * moved - most[block] - 1)
                given, taken = np.stack([left[i], right[i]], axis=1), np.stack([left[j], right[j]], axis=1)
                better = miss < misses[block]
                if self._cap:
                    shift = self._size_moved(Swaps(givers[block], takers[block], moved, given, taken))
                    fuller = np.maximum(self._sizes[givers[block]] - shift, self._sizes[takers[block]] + shift)
                    better &= fuller <= self._cap.most
                block = block[better]
                misses[block], swaps.moved[block] = miss[better], moved[better]
                swaps.given[block], swaps.taken[block] = given[better], taken[better]
        return swaps

    def apply(self, swaps: Swaps, chosen: np.ndarray) -> None:
        """Carry out the chosen swaps, of which no two may share a part."""
        swaps = Swaps(*(field[chosen] for field in swaps))
        if self._cap:
            shift = self._size_moved(swaps)
            self._sizes[swaps.givers] -= shift
            self._sizes[swaps.takers] += shift
        ours, theirs = (swaps.givers[:, None], swaps.given), (swaps.takers[:, None], swaps.taken)
        self._slots[ours], self._slots[theirs] = self._slots[theirs], self._slots[ours]
        self.loads[swaps.givers] -= swaps.moved
        self.loads[swaps.takers] += swaps.moved

    def _choices(self, width: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The slots to try: each alone (named twice), then in pairs."""
        slots = np.arange(width)
        if width < 3:
            return [(slots, slots)]
        if width <= _FULL_WIDTH:
            left, right = np.nonzero(slots[:, None] < slots)
        else:
            left = self._random.integers(width, size=4 * width)
            right = (left + self._random.integers(1, width, size=len(left))) % width
        return [(slots, slots), (left, right)]

    def _size_moved(self, swaps: Swaps) -> np.ndarray:
        assert self._cap
        ours = self._cap.sizes[self._slots[swaps.givers[:, None], swaps.given]]
        theirs = self._cap.sizes[self._slots[swaps.takers[:, None], swaps.taken]]
        difference = ours - theirs
        return difference[:, 0] + difference[:, 1] * (swaps.given[:, 0] != swaps.given[:, 1])


def nearest(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each line, the column in `ours` and the column in `theirs` whose values lie closest."""
    width = ours.shape[1]
    bits = width.bit_length()
    keys = np.concatenate([ours, theirs], axis=1)
    # Side and column ride in the low bits: a plain sort is faster than argsort, and unique keys leave it no ties.
    # Values too large for that lose their last bits, which costs only precision.
    keys >>= max(0, max(int(keys.max()), -int(keys.min())).bit_length() + bits - 59)
    keys <<= bits + 1
    keys |= np.concatenate([np.arange(width), np.arange(width) + (1 << bits)])
    keys.sort(axis=1)
    values = keys >> bits + 1
    gaps = values[:, 1:] - values[:, :-1]
    gaps |= (~(keys[:, 1:] ^ keys[:, :-1]) & 1 << bits) << 62 - bits  # neighbours of one side are no pair
    lines, at = np.arange(len(keys)), gaps.argmin(axis=1)
    low, high = keys[lines, at] & (2 << bits) - 1, keys[lines, at + 1] & (2 << bits) - 1
    return np.minimum(low, high), np.maximum(low, high) - (1 << bits)


def opponents(count: int, turn: int) -> tuple[np.ndarray, np.ndarray]:
    """Disjoint pairs of places, lower first. Turn 0 pairs the two ends, and later turns shift the pairing."""
    places = np.arange(count)
    partners = (-1 - turn % min(count - 1, _PATIENCE) * max(1, count // (4 * _PATIENCE)) - places) % count
    return places[places < partners], partners[places < partners]


def level(costs: np.ndarray, parts: np.ndarray, steps: int, dp: int, room: int | None, cap: Cap | None) -> np.ndarray:
    """Swap items between the parts of each step. No step's heaviest part gets heavier, nor its lightest lighter."""
    board = Board(costs, parts, steps * dp, room, cap)
    loads = board.loads.reshape(steps, dp)
    grain = int(np.gcd.reduce(costs))
    stalled = np.zeros(steps, np.int64)
    active = np.arange(steps)
    ranges = np.ptp(loads, axis=1)
    for turn in range(_ROUNDS):
        active = active[(ranges[active] > grain) & (stalled[active] < min(_PATIENCE, dp))]
        if not len(active):
            break
        order = np.argsort(-loads[active], axis=1, kind="stable") + active[:, None] * dp
        heavy, light = opponents(dp, turn)
        givers, takers = order[:, heavy].ravel(), order[:, light].ravel()
        swaps = board.find(givers, takers, board.loads[givers] - board.loads[takers] - grain)
        board.apply(swaps, swaps.moved > 0)
        before, ranges[active] = ranges[active], np.ptp(loads[active], axis=1)
        # Flops are large numbers: without a floor, swaps of no account would go on for every round.
        helped = swaps.moved.reshape(len(active), -1).mean(axis=1) > board.loads[order[:, 0]] >> 16
        stalled[active] = np.where(helped | (ranges[active] <= before * 0.75), 0, stalled[active] + 1)
    return board.parts()
