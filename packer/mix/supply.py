"""How often each item of a source appears. It is all whole numbers and fractions, so every machine picks the same."""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from packer.arrays import places_in
from packer.mix.split import scrambled
from packer.options import MAX_REPEAT

MOST_TOP_UPS = 100


class Supply:
    """A source gives its shuffled items in rounds, so that none appears again before all have appeared.

    `items`, `trained` and `done` have an entry for each sample: its item's place in the shuffle, its trained tokens,
    and how often the run has trained it. Those appearances are used up, and count for nothing here.
    """

    def __init__(self, count: int, repeat: Fraction, items: np.ndarray, trained: np.ndarray, done: np.ndarray) -> None:
        self._items, self._trained, self._done = items, trained, done
        self.times, self.most = np.zeros(count, np.int64), repeated(count, repeat)
        self.tokens = self.tokens_within(repeat)

    def take(self, room: int) -> None:
        """Raise `times` by at most this many tokens, and by as nearly that many as is easy."""
        for round in range(self.most.max(initial=0)):
            waiting = np.flatnonzero((self.times == round) & (self.most > round))
            tokens = np.bincount(self._items, self._trained * (self._done <= round)).astype(np.int64)[waiting]
            fits = _fitting(tokens, room)
            self.times[waiting[fits]] += 1
            room -= int(tokens[fits].sum())
            if not fits.all():
                return

    def repeat_for(self, tokens: int) -> Fraction | None:
        """The least `repeat`, in hundredths, that would give so many tokens."""
        repeats = range(100 * MAX_REPEAT + 1)
        least = bisect_left(repeats, tokens, key=lambda repeat: self.tokens_within(Fraction(repeat, 100)))
        return Fraction(least, 100) if least in repeats else None

    def tokens_within(self, repeat: Fraction) -> int:
        return int(np.maximum(repeated(len(self.times), repeat)[self._items] - self._done, 0) @ self._trained)


def _fitting(tokens: np.ndarray, room: int) -> np.ndarray:
    """Take items until one does not fit, then go on with those that still do."""
    fits, waiting = np.zeros(len(tokens), bool), np.arange(len(tokens))
    for _ in range(MOST_TOP_UPS):
        waiting = waiting[tokens[waiting] <= room]
        if not len(waiting):
            break
        taken = waiting[tokens[waiting].cumsum() <= room]
        fits[taken] = True
        room -= int(tokens[taken].sum())
        waiting = waiting[len(taken) :]
    return fits


def seeded_order(hashes: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle by content, so that an item which is added leaves the others in their order."""
    if not len(hashes):
        return np.zeros(0, np.int64)
    earlier_twins = places_in(np.unique(hashes, return_inverse=True)[1])  # or twins would be picked together
    return np.argsort(scrambled(hashes + earlier_twins.astype(np.uint64), f"order {seed}"), kind="stable")


def repeated(count: int, repeat: Fraction) -> np.ndarray:
    """How often each of `count` shuffled items appears. With a fraction, the first ones appear once more."""
    times = np.full(count, int(repeat))
    times[: int(count * (repeat % 1) + Fraction(1, 2))] += 1
    return times


def largest_mixture(most: Sequence[int], shares: Sequence[Fraction]) -> tuple[list[int], int]:
    """Each source's tokens, if it can give at most `most`, and the source that limits the mixture."""
    sharing = [index for index, share in enumerate(shares) if share]
    limiting = min(sharing, key=lambda index: most[index] / shares[index])
    return [int(most[limiting] * share / shares[limiting]) for share in shares], limiting
