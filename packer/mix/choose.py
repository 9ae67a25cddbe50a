"""What becomes of each record: drop, decontaminate, hold out and mix.

The mixture is worked out in whole numbers and fractions, so every machine picks the same.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain

import numpy as np

from packer.arrays import places_in
from packer.errors import PackerError, record_at
from packer.mix.recipe import Recipe
from packer.mix.records import Records
from packer.mix.split import scrambled
from packer.model import Json
from packer.warning_table import COMPARING, WARNINGS

DETAILS = {
    **{name: f"it has the warning {name}." for name in WARNINGS},
    "duplicate": "it has the ids and the mask of {}.",
    "near_duplicate": "it shares most of its text with {}.",
    "contaminated": "it holds the test question of {}.",
    "incomplete_group": "another record of its group was rejected, dropped or missing.",
    "limit": "the source's `limit` left it out.",
    "share": "the source has more than its `share` needs.",
    "repeat": "the source's `repeat` is under 1, and left it out.",
}
REASONS = ("", *DETAILS)
MOST_TOP_UPS = 100


class Fates:
    """Each array has an entry for each record. A stage takes its records from those that the earlier ones left."""

    def __init__(self, recipe: Recipe, records: Records, questions: list[Json]) -> None:
        self._recipe, self.records, self._questions = recipe, records, questions
        self._reasons = np.zeros(len(records), np.int8)  # why it is in neither part, as an index of REASONS
        self._matched = np.full(len(records), -1)  # a record, or a test question
        self.held_out = self.never_held_out = np.zeros(len(records), bool)
        self.times = np.zeros(len(records), np.int64)  # how often it appears in the training part
        self.limited_by: str | None = None
        self.repeats: list[float] = []  # for each source, how often the items that were left to it appear

    def drop(self) -> None:
        """Flaws go first, so that a flawed record does not take its sound near duplicate with it."""
        listed = self._recipe.drop
        for warning in listed:
            if warning not in COMPARING:
                self._take(self.records.have(warning), warning)
        if self._recipe.group_by:
            self._drop_incomplete()
        for warning in COMPARING:
            if warning in listed:
                earlier = self.records.earlier(warning, self._left())
                self._take(earlier >= 0, warning, earlier)

    def decontaminate(self) -> None:
        self._take(self.records.test_questions >= 0, "contaminated", self.records.test_questions)

    def hold_out(self) -> None:
        """The families are those of all records, so that `drop` and `decontaminate` do not move the split."""
        if self._recipe.validation:
            self.held_out, self.never_held_out = self._left() & self.records.split()

    def mix(self) -> None:
        """Apply each source's `limit`, then its `repeat`, then the shares."""
        sources, item = self._recipe.sources, self.records.item
        orders = [self._shuffled(number, source.limit) for number, source in enumerate(sources)]
        times = np.zeros(len(self.records.heads), np.int64)  # for each item
        for source, order in zip(sources, orders, strict=True):
            times[order] = repeated(len(order), source.repeat)
        self._take(times[item] == 0, "repeat")
        if shares := [source.share for source in sources if source.share]:
            self._cut_to_shares(times, orders, shares)
            self._take(times[item] == 0, "share")
        self.times = times[item]
        self.repeats = [int(times[order].sum()) / max(len(order), 1) for order in orders]
        if not times.any():
            raise PackerError(
                f"no record is left to train on{self._what_took(slice(None))}.",
                "Change the setting that removes them: `drop`, `decontaminate`, `validation`, "
                "or a source's `repeat` or `limit`.",
            )

    def entries(self) -> Iterator[Json]:
        """The lines of rejected.jsonl: of each source, the records that gave no sample, and then those taken here."""
        for source, its in zip(self.records.sources, self.records.by_source, strict=True):
            taken = its.start + np.flatnonzero(self._reasons[its])
            for entry in chain(source.rejected(), map(self._entry, taken.tolist())):
                yield entry | {"recipe_source": source.name}

    def counts(self, which: slice) -> dict[str, int]:
        """Of the records that are in neither part, by reason."""
        counts = np.bincount(self._reasons[which], minlength=len(REASONS)).tolist()
        return {reason: count for reason, count in zip(REASONS, counts, strict=True) if reason and count}

    def _left(self) -> np.ndarray:
        return (self._reasons == 0) & ~self.held_out

    def _take(self, which: np.ndarray, reason: str, matched: np.ndarray | None = None) -> None:
        """Take out these records, unless an earlier stage did, and the rest of their groups."""
        which = which & self._left()
        self._reasons[self.records.with_their_groups(which)] = REASONS.index("incomplete_group")
        self._reasons[which] = REASONS.index(reason)
        if matched is not None:
            self._matched[which] = matched[which]

    def _drop_incomplete(self) -> None:
        lacking = self.records.lack_a_member() & self._left()
        if lacking.any() and not self._recipe.balance.get("drop_incomplete"):
            first = self.records.first(lacking)
            raise self._recipe.fault(
                ("balance", "group_by"),
                f"makes an incomplete group of {first}: a member was rejected, or most groups of its source have more.",
                "That would bias its advantages. Pass --drop-incomplete to leave such groups out.",
            )
        self._take(lacking, "incomplete_group")

    def _shuffled(self, source: int, limit: int | None) -> np.ndarray:
        """The items that a source has left, and no more than its limit."""
        records = self.records
        left = np.flatnonzero((self._left() & (records.source == source))[records.heads])
        order = left[seeded_order(records.item_hashes[left], self._recipe.seed)]
        if limit is None:
            return order
        is_within = np.bincount(records.item)[order].cumsum() <= limit
        self._take(np.isin(records.item, order[~is_within]), "limit")
        return order[is_within]

    def _cut_to_shares(self, times: np.ndarray, orders: list[np.ndarray], shares: list[Fraction]) -> None:
        trained = self.records.item_sums(self.records.trained)
        totals = [int(times[order] @ trained[order]) for order in orders]
        targets, limiting = largest_mixture(totals, shares)
        self.limited_by = self._recipe.sources[limiting].name
        if not totals[limiting]:
            raise self._recipe.fault(
                ("sources", self.limited_by),
                f"has no record left for its share{self._what_took(self.records.by_source[limiting])}.",
                "Remove the source, or change what takes its records.",
            )
        for order, target in zip(orders, targets, strict=True):
            times[order] = cut_down(times[order], trained[order], target)

    def _entry(self, record: int) -> Json:
        reason, matched = REASONS[self._reasons.item(record)], self._matched.item(record)
        entry = {**self.records.place(record), "reason": reason, "detail": DETAILS[reason]}
        if matched >= 0:
            place = self._questions[matched] if reason == "contaminated" else self.records.place(matched)
            entry |= {"detail": DETAILS[reason].format(record_at(**place)), "matched": place}
        return entry | {"record_hash": int(self.records.hashes[record])}

    def _what_took(self, which: slice) -> str:
        counts = self.counts(which) | {"held out": int(self.held_out[which].sum())}
        return f" ({', '.join(f'{count:,} {reason}' for reason, count in counts.items() if count)})"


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
    limiting = min(range(len(shares)), key=lambda index: most[index] / shares[index])
    return [int(most[limiting] * share / shares[limiting]) for share in shares], limiting


def cut_down(times: np.ndarray, tokens: np.ndarray, target: int) -> np.ndarray:
    """Lower the `times` of shuffled items until their tokens are at most `target`, and as near to it as is easy.

    No item appears twice more than another.
    """
    rounds, room = divmod(target, int(tokens.sum()))
    result = np.full(len(times), rounds)
    waiting = np.flatnonzero(times > rounds)
    # Take items until one does not fit, then go on with those that still do.
    for _ in range(MOST_TOP_UPS):
        waiting = waiting[tokens[waiting] <= room]
        if not len(waiting):
            break
        taken = waiting[tokens[waiting].cumsum() <= room]
        result[taken] += 1
        room -= int(tokens[taken].sum())
        waiting = waiting[len(taken) :]
    return result
