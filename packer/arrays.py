"""Many runs of values, laid end to end in one flat array."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

Whole = TypeVar("Whole", int, np.ndarray)


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def slices_of(sizes: np.ndarray) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(offsets_of(sizes).tolist())]


def joined(runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The runs end to end, and the size of each."""
    return np.concatenate(runs), np.fromiter(map(len, runs), np.int64, len(runs))


def sums_of(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sum of each run of `sizes` values. A run may be empty."""
    return np.diff(offsets_of(values)[offsets_of(sizes)])


def ranges_of(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`sizes[0]` numbers from `starts[0]` on, then `sizes[1]` from `starts[1]` on, and so on."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)


def divide_up(number: Whole, divisor: Whole | int) -> Whole:
    return -(-number // divisor)


def padded(lengths: np.ndarray, pad_to: int) -> np.ndarray:
    """Each length, rounded up to a multiple of `pad_to`."""
    return lengths if pad_to == 1 else lengths + -lengths % pad_to


def positions_in(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, from 0 again for each size."""
    return ranges_of(np.zeros(len(sizes), np.int64), sizes)


def sums_by(keys: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum of the values under each of `count` keys. np.bincount would round them to floats."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, keys, values)
    return sums


def stable_order(values: np.ndarray) -> np.ndarray:
    """A stable argsort of numbers that are at least 0. NumPy sorts the narrowest types by radix, many times faster."""
    return np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")


def first_alike(values: np.ndarray) -> np.ndarray:
    """For each value, the position of the first that equals it."""
    _, firsts, kinds = np.unique(values, return_index=True, return_inverse=True)
    return firsts[kinds]


def places_in(keys: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier entries have the same key."""
    places = np.empty(len(keys), np.int64)
    places[stable_order(keys)] = positions_in(np.bincount(keys))
    return places


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many values both start with. Neither may be empty."""
    differs = one[: len(other)] != other[: len(one)]
    first = int(differs.argmax())
    return first if differs[first] else len(differs)
