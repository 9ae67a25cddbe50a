"""Two ways to fill as few rows as possible. Both return the row of each item."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator

import numpy as np

# Lengths offered to one subset sum. Any length may close a row, so a few of them reach nearly every sum.
_OFFERS = 32


def best_fit(lengths: list[int], max_tokens: int) -> list[int]:
    """Each item, longest first, goes into the fullest row that can take it. The better way if few lengths repeat."""
    rows = [0] * len(lengths)
    spaces: list[tuple[int, int]] = []
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(spaces, (lengths[item],))
        space, rows[item] = spaces.pop(at) if at < len(spaces) else (max_tokens, len(spaces))
        insort(spaces, (space - lengths[item], rows[item]))
    return rows


def fill_rows(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """Fill one row after another by subset sum over the lengths left. Items of one length are used in order."""
    stock = _Stock(lengths)
    used: list[int] = []
    sizes: list[int] = []
    while stock.lengths:
        row = stock.fullest_row(max_tokens)
        # A row that is good once is good as long as its lengths last, so the work grows with the distinct lengths.
        times = stock.take(row)
        used += row * times
        sizes += [len(row)] * times
    rows = np.empty(len(lengths), np.int64)
    rows[np.argsort(lengths, kind="stable")] = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(used, kind="stable")]
    return rows


class _Stock:
    """The lengths that are in no row yet. Sets of sums are the bits of an int."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.counts = Counter(lengths.tolist())
        self.lengths = sorted(self.counts)
        self.top = self.lengths[-1]
        # Bit (top - length) is set for each length in stock, and for 0.
        self.mirror = sum(1 << self.top - length for length in [0, *self.lengths])

    def take(self, row: list[int]) -> int:
        """Take out as many rows like this one as there are, and return their number."""
        needs = Counter(row)
        times = min(self.counts[length] // need for length, need in needs.items())
        for length, need in needs.items():
            self.counts[length] -= need * times
            if not self.counts[length]:
                del self.lengths[bisect_left(self.lengths, length)]
                self.mirror ^= 1 << self.top - length
        return times

    def fullest_row(self, room: int) -> list[int]:
        """The longest item, and others that leave little or no room. Long items go first: short ones fit anywhere."""
        row: list[int] = []
        claimed: dict[int, int] = {}
        mirror = self.mirror
        for length in reversed(self.lengths):
            copies = min(self.counts[length], max(room // length - 3, 0 if row else 1))
            row += [length] * copies
            room -= length * copies
            claimed[length] = copies
            if copies < self.counts[length]:
                break
            mirror ^= 1 << self.top - length
        else:
            return row

        # Bit s of `closers`: one more item brings a sum of s to exactly `room`.
        closers = mirror << room >> self.top
        sums, within, trail = 1, (2 << room) - 1, []
        offers = self._offers(room, claimed)
        while not sums & closers:
            length, real = next(offers)
            trail.append((length, real, sums))
            sums |= sums << length & within
            if real and claimed[length] == self.counts[length]:
                closers ^= 1 << room - length

        total = (sums & closers).bit_length() - 1
        if total < room:
            row.append(room - total)
        for length, real, before in reversed(trail):
            if not before >> total & 1:
                total -= length
                row += [length] * real
        return row

    def _offers(self, room: int, claimed: dict[int, int]) -> Iterator[tuple[int, bool]]:
        """Lengths to add to the sums: real ones, long first, and then ever wider stretches of empty space."""
        end = bisect_right(self.lengths, room - self.lengths[0])
        for at in range(end - 1, -1, -(end // _OFFERS + 1)):
            length = self.lengths[at]
            for _ in range(min(self.counts[length] - claimed.get(length, 0), room // length, _OFFERS)):
                claimed[length] = claimed.get(length, 0) + 1
                yield length, True
        for power in range(room.bit_length()):
            yield 1 << power, False
