"""packer.stats: what an output folder holds, in figures. answers.py puts them into words."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arguments import takes
from packer.arrays import divide_up, offsets_of, padded, sums_by, sums_of
from packer.audit.find.findings import Audit
from packer.audit.samples import is_preferred, record_ends, samples_together, span_starts
from packer.errors import PackerError
from packer.model import ANSWER_ROLES, NO_LOSS, Json, Role
from packer.options import Stats
from packer.plan.measures import (
    ASSUMED_HIDDEN_SIZE,
    Limits,
    baseline_loads,
    costs_of,
    figures_of,
    idle,
    saved_costs,
    step_loads,
)
from packer.store.arrow import flat, sizes_of, view
from packer.store.builds import on_disk, parts_of
from packer.store.shards import ShardsFolder
from packer.store.stops import model_needs
from packer.store.tokens import LEFT_OUT, TokensFolder, batch_labels, batch_weights, has_weights

# In the order of a conversation, and not of their stored numbers.
ROLES_AS_READ = (Role.markup, Role.system, Role.user, Role.image, *ANSWER_ROLES, Role.tool, Role.unknown)
MOST_ENDINGS = 5
REJECTED_EXAMPLES = 10  # of each reason
LONGEST_DETAIL = 500
SAMPLE_BINS = 16
RECORD_BINS = 24
# The histogram of records ends here, so that a few huge ones do not squeeze all others into one bar.
LAST_PERCENTILE = 99.5


@takes(Stats)
def stats(options: Stats) -> Json:
    """Do what `packer stats` does, and return what its `--json` prints."""
    return on_disk(options.dir, lambda root: Survey(root, options).figures())


class Measured(NamedTuple):
    """Each array has an entry for each sample, but the last, which has a line for each file."""

    sources: np.ndarray  # the position of its source among the names
    is_repeat: np.ndarray  # whether it is a further copy that a recipe made
    is_preferred: np.ndarray
    ends_record: np.ndarray
    lengths: np.ndarray
    full_lengths: np.ndarray
    trained: np.ndarray
    weights: np.ndarray  # the sum over its tokens
    last_trained: np.ndarray  # the position of the last trained token, white space aside
    last_trained_id: np.ndarray
    turns: np.ndarray
    turns_cut: np.ndarray
    split_tokens: np.ndarray  # the sum of the lengths of the samples that --split-turns would make of it
    split_squares: np.ndarray  # and of their squares
    by_role: np.ndarray  # for each role: its tokens, its trained tokens and their weight


def worst_step(loads: np.ndarray) -> int:
    """The one in which the ranks wait longest for the heaviest."""
    return int((loads.max(axis=1) * loads.shape[1] - loads.sum(axis=1)).argmax())


class Survey:
    """What stats and the report read from a folder. A build stands for its training part."""

    def __init__(self, root: Path, options: Stats) -> None:
        self.tokens = tokens = TokensFolder(parts_of(root)[0])
        self._of_recipe: Json = tokens.manifest.get("sources", {})
        # The sources are the named inputs of a recipe, or else the files.
        self._positions = {name: position for position, name in enumerate(self._of_recipe)}
        self._is_space = np.array([*map(bytes.isspace, tokens.vocabulary.pieces), False])  # last, an unknown id
        by_file = map(self._measure, tokens.files, tokens.batches())
        self.samples = Measured(*map(np.concatenate, zip(*by_file, strict=True)))
        self.audit = Audit(tokens, near_duplicates=options.near_duplicates, workers=options.workers)
        self.balance: Json | None = None
        self.loads: list[np.ndarray] = []  # of the plan and of its baseline, by step and rank
        self._in_no_shard: dict[str, np.ndarray] = {}
        self.shards_error: PackerError | None = None
        try:
            if (tokens.root / "shards").exists():
                self._measure_plan(ShardsFolder(tokens.root))
        except PackerError as error:  # as after a new run of tokenize; all the other figures still hold
            self.shards_error = error

    def _measure(self, file: Json, batch: pa.RecordBatch) -> Measured:
        names = [file["source"]] * batch.num_rows if "source" in file else batch.column("source").to_pylist()
        ids, has_loss = flat(batch.column("input_ids")), batch_labels(batch) != NO_LOSS
        lengths = sizes_of(batch.column("input_ids")).astype(np.int64)
        starts = offsets_of(lengths)
        last_trained = _last_trained(has_loss, self._is_space.take(ids, mode="clip"), starts)
        roles, spans_a_sample = flat(batch.column("roles")), sizes_of(batch.column("roles"))
        edges = span_starts(batch)
        span_lengths, span_trained = np.diff(edges, append=len(ids)), np.add.reduceat(has_loss, edges, dtype=np.int32)
        span_weights = np.add.reduceat(batch_weights(batch), edges, dtype=float) if has_weights(batch) else span_trained
        by_role = [np.bincount(roles, its, len(Role)) for its in (span_lengths, span_trained, span_weights)]

        # A turn's own sample would run to the turn's end, and then have the markup that follows the last answer here.
        turn_ends, turns = flat(batch.column("turn_ends")).astype(np.int64), sizes_of(batch.column("turn_ends"))
        last_turn_end, last_span = np.append(0, turn_ends)[turns.cumsum()], spans_a_sample.cumsum() - 1
        only_markup_follows = (roles[last_span] == Role.markup) & (last_turn_end + span_lengths[last_span] == lengths)
        split_lengths = turn_ends + np.where(only_markup_follows, span_lengths[last_span], 0).repeat(turns)

        return Measured(
            sources=np.array([self._positions.setdefault(name, len(self._positions)) for name in names], np.int32),
            is_repeat=np.full(batch.num_rows, file.get("copy", 0) > 0),
            is_preferred=is_preferred(batch, self.tokens.task),
            ends_record=record_ends(batch, self.tokens.task),
            lengths=lengths,
            full_lengths=view(batch.column("full_length")).astype(np.int64),
            trained=sums_of(span_trained, spans_a_sample),
            weights=np.add.reduceat(span_weights, offsets_of(spans_a_sample)[:-1], dtype=float),
            last_trained=last_trained - starts[:-1],
            last_trained_id=ids[last_trained],
            turns=turns,
            turns_cut=view(batch.column("turns_cut")).astype(np.int64),
            split_tokens=sums_of(split_lengths, turns),
            split_squares=sums_of(split_lengths**2, turns),
            by_role=np.column_stack(by_role)[None],
        )

    def _measure_plan(self, shards: ShardsFolder) -> None:
        plan, settings, image_work = shards.plan(), shards.settings, self.tokens.image_work
        lengths, cost = padded(self.samples.lengths, shards.pad_to), (settings["cost"], settings["hidden_size"])
        costs = costs_of(lengths, *cost, image_work)
        loads = step_loads(plan, costs, saved_costs(plan, *cost))
        baseline = baseline_loads(plan, lengths, costs, settings)
        figures, step = figures_of(plan, self.samples.lengths, settings, image_work), worst_step(loads)
        gates = self.tokens.manifest.get("recipe", {}).get("check") or {}
        limits = Limits(gates.get("max_spread"), gates.get("max_idle"))
        self.loads, self._in_no_shard = [loads, baseline], plan.dropped
        self.balance = {
            "settings": settings,
            **figures,
            "baseline_left_out_percent": 100 * (1 - int(baseline.sum()) / int(loads.sum())),
            "first_step": shards.first_step,
            "worst_step": {
                "step": shards.first_step + step,
                "heaviest_rank": int(loads[step].argmax()),
                "heaviest": int(loads[step].max()),
                "lightest": int(loads[step].min()),
                "idle_percent": idle(loads[step, None]),
            },
            "over_limits": list(limits.breaches(figures, settings).values()),
        }

    def figures(self) -> Json:
        tokens, samples, audit, rejected = self.tokens, self.samples, self.audit, _Rejected(self.tokens)
        settings, counts, facts = tokens.manifest["settings"], tokens.manifest["counts"], tokens.vocabulary.facts
        preferences = _preferences(samples, tokens.task)
        roles = {
            role.name: {"tokens": int(count), "trained_tokens": int(trained), "weight": float(weight)}
            for role, (count, trained, weight) in zip(Role, samples.by_role.sum(axis=0), strict=True)
        }
        return {
            "settings": settings,
            "part": tokens.manifest.get("part"),
            **{key: counts[key] for key in ("records", "kept", "rejected", "rejected_by_reason", "train_on")},
            "rejected_examples": dict(rejected.examples),
            "samples": len(tokens),
            "tokens": int(samples.lengths.sum()),
            "trained_tokens": int(samples.trained.sum()),
            "weighted": tokens.is_weighted,
            "weight": float(samples.weights.sum()),
            "sources": self._sources(rejected.by_source),
            "lengths": _range_of(samples.lengths, _histogram(samples.lengths, SAMPLE_BINS, samples=None)),
            "truncation": _truncation(samples, rejected.too_long, settings["max_length"], tokens.task),
            "context_length": facts.context_length,
            "roles": {role.name: roles[role.name] for role in ROLES_AS_READ if roles[role.name]["tokens"]},
            "user_loss_percent": float(100 * roles["user"]["weight"] / samples.weights.sum()),
            "endings": self._endings(),
            **model_needs(tokens),
            "findings": audit.found(),
            "not_checked": audit.not_checked(),
            "serious_samples": int(np.any([audit.is_serious(name) for name in audit.has], axis=0).sum()),
            "audit": {name: audit.count(name) for name in audit.has},
            "input_warnings": counts["input_warnings"],
            "changed_by_reason": counts["changed_by_reason"],
            "balance": self.balance,
            "shards_error": self.shards_error and " ".join(self.shards_error.args),
            "turns": None if preferences else _turn_costs(samples, facts.hidden_size),
            "preferences": preferences,
        }

    def _sources(self, rejected: dict[str, Counter]) -> dict[str, Json]:
        """A source's `records` are its `dropped`, its `held_out` and its `kept`, as in the summary of a build."""
        samples, manifest = self.samples, self.tokens.manifest
        names, once = list(dict.fromkeys([*self._positions, *rejected])), ~samples.is_repeat
        of_samples = {
            "kept": once & samples.ends_record,
            "shortened": once & (samples.turns_cut > 0),
            "tokens_cut": once * (samples.full_lengths - samples.lengths),
            "samples": np.ones_like(once),
            "tokens": samples.lengths,
            "trained_tokens": samples.trained,
        }
        sums = {key: sums_by(samples.sources, its.astype(np.int64), len(names)) for key, its in of_samples.items()}
        left_out = {reason: Counter(samples.sources[ids].tolist()) for reason, ids in self._in_no_shard.items()}
        weights = np.bincount(samples.sources, samples.weights, len(names))
        figures, all_trained = {}, int(samples.trained.sum())
        for position, name in enumerate(names):
            counts = {key: int(its[position]) for key, its in sums.items()}
            dropped = dict(sorted(rejected.get(name, {}).items()))
            held_out = self._of_recipe[name]["held_out"] if manifest.get("part") == "train" else 0
            figures[name] = {
                "records": sum(dropped.values()) + held_out + counts["kept"],
                "dropped": dropped,
                "held_out": held_out,
                **counts,
                "share": counts["trained_tokens"] / all_trained,
                "weight": float(weights[position]),
                "in_no_shard": {reason: its[position] for reason, its in left_out.items() if its[position]},
                "max_length": self._of_recipe.get(name, manifest)["settings"]["max_length"],
            }
        return figures

    def _endings(self) -> list[Json]:
        """The tokens that are most often a sample's last trained one, white space aside."""
        vocabulary = self.tokens.vocabulary
        ids, firsts, counts = np.unique(self.samples.last_trained_id, return_index=True, return_counts=True)
        endings = []
        for index in np.argsort(-counts, kind="stable")[:MOST_ENDINGS]:
            text = vocabulary.spell([int(ids[index])])[0].decode(errors="replace")
            is_marker = text in vocabulary.facts.added
            endings.append(
                {"token": text, "special": is_marker, "samples": int(counts[index]), "example": int(firsts[index])}
            )
        return endings


def _last_trained(has_loss: np.ndarray, is_space: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """White space counts only if nothing else is trained, since some markups train a newline after the stop token."""

    def last_of_each(is_wanted: np.ndarray) -> np.ndarray:
        ends_a_run = is_wanted & ~np.append(is_wanted[1:], False)  # no run crosses a sample's masked first token
        places = np.append(-1, np.flatnonzero(ends_a_run))
        return places[np.searchsorted(places, starts[1:]) - 1]

    of_text = last_of_each(has_loss & ~is_space)
    return np.where(of_text >= starts[:-1], of_text, last_of_each(has_loss))


class _Rejected:
    """One pass over rejected.jsonl."""

    def __init__(self, tokens: TokensFolder) -> None:
        self.by_source: dict[str, Counter] = defaultdict(Counter)
        self.examples: dict[str, list[Json]] = defaultdict(list)
        too_long = defaultdict(list)
        for entry in tokens.rejected():
            reason, source, detail = entry["reason"], entry.get("recipe_source") or entry["source"], entry["detail"]
            self.by_source[source][reason] += 1
            if "full_length" in entry:
                too_long[source].append(entry["full_length"])
            if len(self.examples[reason]) < REJECTED_EXAMPLES:
                detail = detail if len(detail) <= LONGEST_DETAIL else detail[:LONGEST_DETAIL] + "…"
                self.examples[reason].append({"source": entry["source"], "line": entry["line"], "detail": detail})
        of_recipe = tokens.manifest.get("sources", {})
        picked = [length for name, lengths in too_long.items() for length in _as_picked(lengths, of_recipe.get(name))]
        self.too_long = np.array(picked, np.int64)  # the lengths of the records of which nothing fits


def _as_picked(lengths: list[int], source: Json | None) -> list[int]:
    """A build trains on a share of a source's records. The same share of those that are too long counts as lost."""
    if not source:
        return lengths
    passed_over = source["held_out"] + sum(source["dropped"].get(reason, 0) for reason in LEFT_OUT)
    count = round(len(lengths) * source["kept"] / (source["kept"] + passed_over)) if passed_over else len(lengths)
    ordered = sorted(lengths)
    return [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]


def _truncation(samples: Measured, too_long: np.ndarray, max_length: int, task: str) -> Json:
    """A record counts once, however often a recipe repeats it. A pair counts as its longer sample."""
    once, size = ~samples.is_repeat, samples_together(task)
    full_lengths, turns_cut = samples.full_lengths[once], samples.turns_cut[once]
    # The last sample of a record that is split into turns holds all the others. Each piece of plain text counts.
    counts = (samples.ends_record | (samples.turns == 0))[once][size - 1 :: size]
    records = np.append(full_lengths.reshape(-1, size).max(axis=1)[counts], too_long)
    is_cut = np.append(turns_cut[::size][counts] > 0, np.ones(len(too_long), bool))
    tokens_cut = int((full_lengths - samples.lengths[once]).sum())
    tokens_lost = tokens_cut + int(too_long.sum())

    # Powers of two, from about a quarter of the present limit to one that leaves every record whole.
    highest = _exponent_to_reach(int(records.max()))
    lowest = max(min(max_length.bit_length() - 3, highest - 2), 0)
    limits = sorted({max_length, *(2**exponent for exponent in range(lowest, highest + 1))})
    return {
        "shortened": int((turns_cut > 0).sum()),
        "turns_cut": int(turns_cut.sum()),
        "tokens_cut": tokens_cut,
        "too_long": len(too_long),
        "tokens_lost": tokens_lost,
        "lost_percent": 100 * tokens_lost / int(records.sum()),
        "full_lengths": _range_of(records, _record_histogram(records, is_cut)),
        "whole_percent_at": {str(limit): float(100 * (records <= limit).mean()) for limit in limits},
    }


def _range_of(lengths: np.ndarray, histogram: list[Json]) -> Json:
    return {
        "min": int(lengths.min()),
        "median": float(np.median(lengths)),
        "mean": float(lengths.mean()),
        "max": int(lengths.max()),
        "histogram": histogram,
    }


def _exponent_to_reach(number: int) -> int:
    """The least n for which 2**n is at least `number`."""
    return (number - 1).bit_length()


def _histogram(lengths: np.ndarray, most_bins: int, **counted: np.ndarray | None) -> list[Json]:
    """Each bin has a count for each of `counted`: of the lengths for which that is true, or of all."""
    width = 2 ** _exponent_to_reach(divide_up(int(lengths.max()), most_bins))
    bins = (lengths - 1) // width
    counts = {name: np.bincount(bins, which) for name, which in counted.items()}
    return [
        {"from": index * width + 1, "to": (index + 1) * width} | {name: int(its[index]) for name, its in counts.items()}
        for index in range(bins.max() + 1)
    ]


def _record_histogram(lengths: np.ndarray, is_cut: np.ndarray) -> list[Json]:
    """The last bin also takes all that are longer."""
    end = int(np.percentile(lengths, LAST_PERCENTILE, method="higher"))
    histogram = _histogram(np.minimum(lengths, end), RECORD_BINS, records=None, cut=is_cut)
    histogram[-1]["to"] = max(histogram[-1]["to"], int(lengths.max()))
    return histogram


def _turn_costs(samples: Measured, hidden_size: int | None) -> Json | None:
    """Both ways to train the kept turns. A turn's own sample holds all the turns before it."""
    has_turns = samples.turns > 0
    if not has_turns.any():
        return None

    def cost(which: np.ndarray, counts: np.ndarray, tokens: np.ndarray, squares: np.ndarray) -> Json:
        count, length, square = (int(values[which].sum()) for values in (counts, tokens, squares))
        return {"samples": count, "tokens": length, "flops": 6 * (hidden_size or ASSUMED_HIDDEN_SIZE) * length + square}

    # A record that is split already counts as it is stored. Its last sample stands for the whole record.
    is_split = ~samples.ends_record | ~np.roll(samples.ends_record, 1)
    as_stored = (np.ones_like(samples.turns), samples.lengths, samples.lengths**2)
    if_split = (samples.turns, samples.split_tokens, samples.split_squares)
    return {
        "hidden_size": hidden_size,
        "multi_turn": cost(has_turns & samples.ends_record, *as_stored),
        "one_a_turn": cost(has_turns, *np.where(is_split, as_stored, if_split)),
    }


def _preferences(samples: Measured, task: str) -> Json | None:
    """A sample's trained tokens are those of its answer."""
    chosen, rejected = samples.trained[samples.is_preferred], samples.trained[~samples.is_preferred]
    if task == "dpo":
        return {
            "pairs": len(chosen),
            "chosen_longer_percent": float(100 * (chosen > rejected).mean()),
            "rejected_longer_percent": float(100 * (chosen < rejected).mean()),
            "mean_chosen_tokens": float(chosen.mean()),
            "mean_rejected_tokens": float(rejected.mean()),
        }
    if task == "kto":
        counts = {"true": len(chosen), "false": len(rejected)}
        shares = {label: 100 * count / len(samples.trained) for label, count in counts.items()}
        return {"labels": counts, "label_percent": shares}
    return None
