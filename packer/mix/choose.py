"""What becomes of each record: filter, drop, decontaminate, hold out and mix.

Mixing is all whole numbers and fractions, so every machine picks the same.
"""

from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain

import numpy as np

from packer.arrays import places_in
from packer.errors import PackerError, record_at
from packer.mix.records import Records
from packer.mix.resume import Begun
from packer.mix.sources import Run
from packer.mix.split import scrambled
from packer.mix.where import passing
from packer.model import Json
from packer.options import MAX_REPEAT
from packer.warning_table import COMPARING, WARNINGS

DETAILS = {
    **{name: f"it has the warning {name}." for name in WARNINGS},
    "duplicate": "it has the ids and the mask of {}.",
    "near_duplicate": "it shares most of its text with {}.",
    "contaminated": "it holds the test question of {}.",
    "incomplete_group": "another record of its group was rejected, dropped or missing.",
    "where": "the source's `where` left it out.",
    "limit": "the source's `limit` left it out.",
    "share": "the source has more than its `share` needs.",
    "repeat": "the source's `repeat` is under 1, and left it out.",
}
REASONS = ("", *DETAILS)
BUDGET_PERCENT = 1  # how far a budget may be off
MOST_TOP_UPS = 100


class Fates:
    """Each array has an entry for each record. A stage takes its records from those that the earlier ones left."""

    def __init__(self, run: Run, records: Records, begun: Begun) -> None:
        self._run, self._recipe, self.records, self.begun = run, run.recipe, records, begun
        self._must_stay = records.greatest(begun.done if begun.picked is None else begun.picked[-1]) > 0
        self._reasons = np.zeros(len(records), np.int8)  # why it is in neither part, as an index of REASONS
        self._matched = np.full(len(records), -1)  # a record, or a test question
        self.held_out = self.too_large = self.too_late = np.zeros(len(records), bool)  # as split.py has them
        self.times = np.zeros(len(records), np.int64)  # how often it appears in the training part
        # For each phase and each sample, how often it has appeared by the end of the phase.
        self.ends = np.zeros((len(run.recipe.phases), len(records.owner)), np.int16)
        self.targets: list[list[int]] = []  # none, if a run in progress keeps its picks
        self.limited_by: str | None = None
        self.repeats: list[float] = []  # for each source, how often the items that were left to it appear

    def filter(self) -> None:
        records, passes = self.records, np.ones(len(self.records), bool)
        for source, its in zip(records.sources, records.by_source, strict=True):
            if where := self._recipe.sources[source.name].where:
                passes[its] = np.isin(records.hashes[its], passing(self._run, source, where))
        self._take(~passes, "where")

    def drop(self) -> None:
        """Flaws go first, so that a flawed record does not take its sound near duplicate with it."""
        listed = self._recipe.keys.drop
        for warning in listed:
            if warning not in COMPARING:
                self._take(self.records.have(warning), warning)
        if self._recipe.group_by:
            self._drop_incomplete()
        for warning in COMPARING:
            if warning in listed:
                earlier = self.records.earlier(warning, self._left() | self._must_stay)
                # A record that the run has trained counts as the first, or it would come again as its twin.
                trained = np.flatnonzero(self._must_stay & (earlier >= 0))
                earlier[earlier[trained]], earlier[trained] = trained, -1
                self._take(earlier >= 0, warning, earlier)

    def decontaminate(self) -> None:
        questions = self.records.column("test_question")
        self._take(questions >= 0, "contaminated", questions)

    def hold_out(self) -> None:
        """The families are those of all records, so that `drop` and `decontaminate` do not move the split."""
        if self._recipe.validation:
            self.held_out, self.too_large, self.too_late = self._left() & self.records.split(self._must_stay)

    def mix(self) -> None:
        """Apply each source's `limit`, then its `repeat`, then the shares and the budgets."""
        records, sources = self.records, self._recipe.sources.values()
        orders = [self._shuffled(number, source.limit) for number, source in enumerate(sources)]
        supplies = [self._supply(order, source.repeat) for order, source in zip(orders, sources, strict=True)]

        def by_item(by_source: list[np.ndarray]) -> np.ndarray:
            values = np.zeros(len(records.heads), np.int16)
            values[np.concatenate(orders)] = np.concatenate(by_source)
            return values

        self._take(by_item([supply.most for supply in supplies])[records.item] == 0, "repeat")
        if self.begun.picked is not None:
            self.ends = self.begun.picked
        else:
            self.targets = self._targets(supplies)
            for ends, targets in zip(self.ends, self.targets, strict=True):
                ends[:] = by_item(list(map(Supply.take, supplies, targets)))[records.owner]
            self.ends[-1] = np.maximum(self.ends[-1], self.begun.done)
            self._require_something_to_train()
        self.times = records.greatest(self.ends[-1])
        self._take(self.times == 0, "share")
        self._reasons[self.times > 0] = 0  # the run may have trained it before the recipe changed
        self.repeats = [int(self.times[records.heads[order]].sum()) / max(len(order), 1) for order in orders]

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
        which, items = which & self._left(), self.records.item
        self._reasons[np.isin(items, items[which])] = REASONS.index("incomplete_group")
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
        order = left[seeded_order(records.item_hashes[left], self._recipe.keys.seed)]
        is_within = np.bincount(records.item)[order].cumsum() <= (limit or len(records))
        self._take(np.isin(records.item, order[~is_within]), "limit")
        return order[is_within]

    def _supply(self, order: np.ndarray, repeat: float) -> "Supply":
        records, places = self.records, np.full(len(self.records.heads), -1)
        places[order] = np.arange(len(order))
        its = np.flatnonzero(places[records.owner] >= 0)
        return Supply(Fraction(str(repeat)), places[records.owner[its]], records.trained[its], self.begun.done[its])

    def _targets(self, supplies: list["Supply"]) -> list[list[int]]:
        """For each phase, the trained tokens that each source is still to give."""
        most, (tokens, shares) = [supply.tokens for supply in supplies], self._recipe.phases[0]
        if tokens:
            self._require_enough(supplies)
            return self._budgets(most)
        if not shares:
            return [most]
        targets, limiting = largest_mixture(most, shares)
        self.limited_by = self.records.sources[limiting].name
        if not most[limiting]:
            raise self._used_up(limiting)
        return [targets]

    def _budgets(self, most: list[int]) -> list[list[int]]:
        by_phase, spent = [], int(self.begun.done @ self.records.trained)
        for tokens, shares in self._recipe.phases:
            assert tokens
            left, spent = tokens - spent, max(spent - tokens, 0)
            if 100 * left <= BUDGET_PERCENT * tokens:  # the run has finished this phase
                left = 0
            parts = shares or list(map(Fraction, most))
            by_phase.append([int(left * part / (sum(parts) or 1)) for part in parts])
        return by_phase

    def _require_enough(self, supplies: list["Supply"]) -> None:
        """A phase with no shares asks more of a source once its `repeat` is higher, so the advice takes rounds."""
        most, gifts = [supply.tokens for supply in supplies], {}
        while len(short := np.flatnonzero((needs := np.sum(self._budgets(most), axis=0)) > most)):
            for number in short.tolist():
                name, supply = self.records.sources[number].name, supplies[number]
                if not len(supply.most):
                    raise self._used_up(number)
                if (repeat := supply.repeat_for(needs[number])) is None:
                    cause = f"is to give {needs[number]:,} trained tokens, and has {supply.tokens:,}."
                    raise self._recipe.fault(("sources", name), cause, "Give it more data, or lower `tokens`.")
                most[number], gifts[name] = supply.tokens_within(repeat), f"{name} `repeat: {float(repeat):g}`"
        if gifts:
            way_out = f"Give {' and '.join(gifts.values())}, or lower `tokens`."
            raise self._recipe.fault(("sources", next(iter(gifts))), "cannot fill its part of the budget.", way_out)

    def _used_up(self, source: int) -> PackerError:
        return self._recipe.fault(
            ("sources", self.records.sources[source].name),
            f"has too few records left for its share{self._what_took(self.records.by_source[source])}.",
            "Give it more data, a higher `repeat` or `share: 0`, or change what takes its records.",
        )

    def _require_something_to_train(self) -> None:
        if (self.ends[-1] > self.begun.done).any():
            return
        if self.begun.done.any():
            cause = "leaves nothing to plan, since the run has trained all that the recipe gives."
            raise self._recipe.fault(("balance", "from_step"), cause, "Raise `tokens` or a source's `repeat`.")
        raise PackerError(
            f"no record is left to train on{self._what_took(slice(None))}.",
            "Change the setting that removes them: `drop`, `decontaminate`, `validation`, `tokens`, "
            "or a source's `where`, `repeat` or `limit`.",
        )

    def _entry(self, record: int) -> Json:
        records, reason, matched = self.records, REASONS[self._reasons.item(record)], self._matched.item(record)
        entry = {**records.place(record), "reason": reason, "detail": DETAILS[reason]}
        if matched >= 0:
            place = records.test_sets.places[matched] if reason == "contaminated" else records.place(matched)
            entry |= {"detail": DETAILS[reason].format(record_at(**place)), "matched": place}
        return entry | {"record_hash": int(records.hashes[record])}

    def _what_took(self, which: slice) -> str:
        counts = self.counts(which) | {"held out": int(self.held_out[which].sum())}
        listed = ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
        return listed and f" ({listed})"


class Supply:
    """A source gives its shuffled items in rounds, so that none appears again before all have appeared.

    `items`, `trained` and `done` have an entry for each sample: its item's place in the shuffle, its trained tokens,
    and how often the run has trained it. Those appearances are used up, and count for nothing here.
    """

    def __init__(self, repeat: Fraction, items: np.ndarray, trained: np.ndarray, done: np.ndarray) -> None:
        self._items, self._trained, self._done = items, trained, done
        self._times = np.zeros(items.max(initial=-1) + 1, np.int64)
        self.most, self.tokens = self._repeated(repeat), self.tokens_within(repeat)

    def take(self, room: int) -> np.ndarray:
        """Take up to so many tokens more, as nearly as is easy. Returns how often each item has appeared by now."""
        for round in range(self.most.max(initial=0)):
            waiting = np.flatnonzero((self._times == round) & (self.most > round))
            tokens = np.bincount(self._items, self._trained * (self._done <= round)).astype(np.int64)
            for _ in range(MOST_TOP_UPS):  # take items until one does not fit, then go on with those that still do
                if not len(waiting := waiting[tokens[waiting] <= room]):
                    break
                taken = waiting[tokens[waiting].cumsum() <= room]
                self._times[taken] += 1
                room, waiting = room - int(tokens[taken].sum()), waiting[len(taken) :]
            if self._times.min() == round:
                break
        return self._times

    def repeat_for(self, tokens: int) -> Fraction | None:
        """The least `repeat`, in hundredths, that would give so many tokens."""
        repeats = range(100 * MAX_REPEAT + 1)
        least = bisect_left(repeats, tokens, key=lambda repeat: self.tokens_within(Fraction(repeat, 100)))
        return Fraction(least, 100) if least in repeats else None

    def tokens_within(self, repeat: Fraction) -> int:
        return int(np.maximum(self._repeated(repeat)[self._items] - self._done, 0) @ self._trained)

    def _repeated(self, repeat: Fraction) -> np.ndarray:
        """How often each item may appear. With a fraction, the first ones appear once more."""
        count = len(self._times)
        return int(repeat) + (np.arange(count) < int(count * (repeat % 1) + Fraction(1, 2)))


def seeded_order(hashes: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle by content, so that an item which is added leaves the others in their order."""
    earlier_twins = places_in(np.unique(hashes, return_inverse=True)[1])  # or twins would be picked together
    return np.argsort(scrambled(hashes + earlier_twins.astype(np.uint64), f"order {seed}"), kind="stable")


def largest_mixture(most: list[int], shares: list[Fraction]) -> tuple[list[int], int]:
    """Each source's tokens, if it can give at most `most`, and the source that limits the mixture."""
    sharing = [index for index, share in enumerate(shares) if share]
    limiting = min(sharing, key=lambda index: most[index] / shares[index])
    return [int(most[limiting] * share / shares[limiting]) for share in shares], limiting
