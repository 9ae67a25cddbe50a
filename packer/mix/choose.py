"""What becomes of each record: filter, drop, decontaminate, hold out and mix."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain

import numpy as np

from packer.errors import PackerError, record_at
from packer.mix.records import Records
from packer.mix.resume import Begun
from packer.mix.sources import Run
from packer.mix.supply import Supply, largest_mixture, seeded_order
from packer.mix.where import passing
from packer.model import Json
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


class Fates:
    """Each array has an entry for each record. A stage takes its records from those that the earlier ones left."""

    def __init__(self, run: Run, records: Records, questions: list[Json], begun: Begun | None) -> None:
        self._run, self._recipe, self.records, self._questions = run, run.recipe, records, questions
        self.begun = begun or Begun(np.zeros(len(records.owner), np.int16), None)
        self._must_stay = records.greatest(self.begun.must_stay)
        self._reasons = np.zeros(len(records), np.int8)  # why it is in neither part, as an index of REASONS
        self._matched = np.full(len(records), -1)  # a record, or a test question
        self.held_out = self.never_held_out = np.zeros(len(records), bool)
        self.times = np.zeros(len(records), np.int64)  # how often it appears in the training part
        # For each phase and each sample, how often it has appeared by the end of the phase.
        self.ends = np.zeros((len(run.recipe.phases), len(records.owner)), np.int16)
        self.targets: list[list[int]] = []  # none, if a run in progress keeps its picks
        self.limited_by: str | None = None
        self.repeats: list[float] = []  # for each source, how often the items that were left to it appear

    def filter(self) -> None:
        records, passes = self.records, np.ones(len(self.records), bool)
        for ingredient, source, its in zip(self._recipe.sources, records.sources, records.by_source, strict=True):
            if where := ingredient.keys.where:
                passes[its] = np.isin(records.hashes[its], passing(self._run, source, where))
        self._take(~passes, "where")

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
                earlier = self.records.earlier(warning, self._left() | self._must_stay)
                # A record that the run has trained counts as the first, or it would come again as its twin.
                trained = np.flatnonzero(self._must_stay & (earlier >= 0))
                earlier[earlier[trained]], earlier[trained] = trained, -1
                self._take(earlier >= 0, warning, earlier)

    def decontaminate(self) -> None:
        self._take(self.records.test_questions >= 0, "contaminated", self.records.test_questions)

    def hold_out(self) -> None:
        """The families are those of all records, so that `drop` and `decontaminate` do not move the split."""
        if self._recipe.validation:
            self.held_out, self.never_held_out = self._left() & self.records.split(self._must_stay)

    def mix(self) -> None:
        """Apply each source's `limit`, then its `repeat`, then the shares and the budgets."""
        records, sources = self.records, self._recipe.sources
        orders = [self._shuffled(number, source.keys.limit) for number, source in enumerate(sources)]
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
                for supply, target in zip(supplies, targets, strict=True):
                    supply.take(target)
                ends[:] = by_item([supply.times for supply in supplies])[records.owner]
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

    def _supply(self, order: np.ndarray, repeat: Fraction) -> Supply:
        records, places = self.records, np.full(len(self.records.heads), -1)
        places[order] = np.arange(len(order))
        its = np.flatnonzero(places[records.owner] >= 0)
        return Supply(len(order), repeat, places[records.owner[its]], records.trained[its], self.begun.done[its])

    def _targets(self, supplies: list[Supply]) -> list[list[int]]:
        """For each phase, the trained tokens that each source is still to give."""
        most, (tokens, shares) = [supply.tokens for supply in supplies], self._recipe.phases[0]
        if tokens is None:
            return [self._largest(most, shares) if shares else most]
        self._require_enough(supplies)
        return self._budgets(most)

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

    def _largest(self, most: list[int], shares: list[Fraction]) -> list[int]:
        targets, limiting = largest_mixture(most, shares)
        self.limited_by = self._recipe.sources[limiting].name
        if not most[limiting]:
            raise self._used_up(limiting)
        return targets

    def _used_up(self, source: int) -> PackerError:
        its = self.records.by_source[source]
        return self._recipe.fault(
            ("sources", self._recipe.sources[source].name),
            f"has no record left for its share{self._what_took(its)}.",
            "Raise its `repeat`, or give it `share: 0`."
            if self._must_stay[its].any()
            else "Remove the source, or change what takes its records.",
        )

    def _require_enough(self, supplies: list[Supply]) -> None:
        """A phase with no shares asks more of a source once its `repeat` is higher, so the advice takes rounds."""
        most, names = [supply.tokens for supply in supplies], [source.name for source in self._recipe.sources]
        causes: dict[str, str] = {}
        repeats: dict[str, Fraction | None] = {}
        while all(repeats.values()):
            needs = [sum(targets) for targets in zip(*self._budgets(most), strict=True)]
            if not (short := [number for number, need in enumerate(needs) if need > most[number]]):
                break
            for number in short:
                name, supply, need = names[number], supplies[number], needs[number]
                if not len(supply.times):
                    raise self._used_up(number)
                causes.setdefault(name, f"is to give {need:,} trained tokens, and has {supply.tokens:,}.")
                repeats[name] = repeat = supply.repeat_for(need)
                most[number] = supply.tokens_within(repeat or Fraction())
        if causes:
            name, cause = next(iter(causes.items()))
            gifts = [f"{to} `repeat: {float(its):g}`" if its else f"{to} more data" for to, its in repeats.items()]
            raise self._recipe.fault(("sources", name), cause, f"Give {' and '.join(gifts)}, or lower `tokens`.")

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
        reason, matched = REASONS[self._reasons.item(record)], self._matched.item(record)
        entry = {**self.records.place(record), "reason": reason, "detail": DETAILS[reason]}
        if matched >= 0:
            place = self._questions[matched] if reason == "contaminated" else self.records.place(matched)
            entry |= {"detail": DETAILS[reason].format(record_at(**place)), "matched": place}
        return entry | {"record_hash": int(self.records.hashes[record])}

    def _what_took(self, which: slice) -> str:
        counts = self.counts(which) | {"held out": int(self.held_out[which].sum())}
        listed = ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
        return listed and f" ({listed})"
