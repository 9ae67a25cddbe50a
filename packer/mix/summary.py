"""A build's figures by source, and its warnings."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from packer.errors import plural
from packer.mix import cache
from packer.mix.choose import BUDGET_PERCENT, Fates
from packer.mix.recipe import Recipe
from packer.mix.sources import Run
from packer.model import Json
from packer.store.manifest import read_manifest
from packer.store.tokens import TokensFolder
from packer.tokenizing.summary import warning_on
from packer.wording import in_keys

SHARE_POINTS = 0.5  # how far a share may be off with no warning


def by_source(fates: Fates) -> dict[str, Json]:
    """A source's `records` are its `dropped`, its `held_out` and its `kept`.

    What was cut or changed is counted as tokenize does, over all its records. The rest is of the training part.
    """
    records = fates.records
    all_trained = int(fates.ends[-1] @ records.trained)
    figures = {}
    for number, (source, its) in enumerate(zip(records.sources, records.by_source, strict=True)):
        totals = records.totals(fates.ends[-1], records.samples_by_source[number])
        figures[source.name] = {
            "records": source.summary["records"],
            "dropped": dict(Counter(source.summary["rejected_by_reason"]) + Counter(fates.counts(its))),
            "held_out": int(fates.held_out[its].sum()),
            "kept": int(np.count_nonzero(fates.times[its])),
            **{key: source.summary[key] for key in ("shortened", "turns_cut", "tokens_cut", "changed_by_reason")},
            **totals,
            "share": totals["trained_tokens"] / all_trained,
            "repeat": fates.repeats[number],
        }
    return figures


def _by_phase(recipe: Recipe, fates: Fates, plan: Json) -> list[Json]:
    """In a resumed run, the figures are of the steps that are left."""
    records, before, phases = fates.records, fates.begun.done, []
    first_step = plan["settings"]["from_step"] or 0
    starts = plan["phase_starts"] or [first_step]
    starts = starts + [first_step + plan["steps"]] * (len(recipe.phases) - len(starts))
    for phase, ends, start in zip(recipe.phases, fates.ends, starts, strict=True):
        times, before = np.maximum(ends - before, 0), np.maximum(ends, before)
        trained = [records.totals(times, its)["trained_tokens"] for its in records.samples_by_source]
        shares = {name: tokens / max(sum(trained), 1) for name, tokens in zip(recipe.sources, trained, strict=True)}
        phases.append({"budget": phase.tokens, "first_step": start, "trained_tokens": sum(trained), "shares": shares})
    return phases


def result_of(run: Run, fates: Fates, figures: Json, plans: Json, failures: list[Json], serving: Json) -> Json:
    recipe, sources = run.recipe, fates.records.sources
    phases = _by_phase(recipe, fates, plans["train"])
    warnings = _source_warnings(fates) + fates.records.test_sets.warnings + _phase_warnings(recipe, fates, phases)
    if plans["train"]["dropped"] and recipe.phases[0].tokens:
        warnings += _drop_last_warnings(run.stage.new / "train", sum(phase["budget"] for phase in phases))
    warnings += _mixture_warnings(recipe, fates, figures)
    warnings += [warning for plan in plans.values() for warning in plan.pop("warnings")]
    left_out = {part: _in_no_shard(run.stage.new / part) for part, plan in plans.items() if plan["dropped"]}
    for source in sources:
        in_no_shard = {part: dict(counts[source.name]) for part, counts in left_out.items() if source.name in counts}
        figures[source.name] |= {"in_no_shard": in_no_shard, "reused": source.reused}
    return {
        "out": str(run.stage.root),
        "ok": not failures,
        "failures": [failure | {"detail": in_keys(failure["detail"])} for failure in failures],
        "sources": figures,
        "phases": phases,
        "limited_by": fates.limited_by,
        "train": plans["train"],
        "validation": plans.get("validation"),
        **{key: sources[0].summary[key] for key in ("added_tokens", "embedding_size")},
        "image_files": sum(source.summary["image_files"] for source in sources),
        "up_to_date": False,
        "warnings": list(map(in_keys, warnings)),
        "generation_config": serving["generation_config"],
        "model_needs": list(map(in_keys, serving["model_needs"])),
        "cache": str(cache.home()),
    }


def _in_no_shard(part: Path) -> dict[str, Counter]:
    """By source and reason, the samples that `balance` left out."""
    tokens = TokensFolder(part)
    counts: dict[str, Counter] = defaultdict(Counter)
    for reason, ids in read_manifest(part / "shards")["dropped"].items():
        for sample in ids:
            counts[tokens.source_of(sample)][reason] += 1
    return counts


def _source_warnings(fates: Fates) -> list[str]:
    """One that several sources share, as those about the tokenizer, is given once."""
    names: dict[str, list[str]] = {}
    records, is_used = fates.records, (fates.times > 0) | fates.held_out
    for source, its in zip(records.sources, records.by_source, strict=True):
        outdated = tuple(
            warning_on(name, count)
            for name, count in source.summary["notes"].items()
            if not (records.have(name) & is_used)[its].any()
        )
        for warning in source.found.warnings + source.summary["warnings"]:
            if not warning.startswith(outdated):
                names.setdefault(warning, []).append(source.name)
    return [f"{', '.join(its)}: {warning}" for warning, its in names.items()]


def _phase_warnings(recipe: Recipe, fates: Fates, phases: list[Json]) -> list[str]:
    warnings = []
    for number, targets in enumerate(fates.targets):
        (budget, shares), figures = recipe.phases[number], phases[number]
        name = f"phase {number + 1}" if recipe.phases[1:] else "the mixture"
        way_out = "Raise its `tokens`." if budget else "Give the source that limits it more data or a higher `repeat`."
        too_small = f"since {name} is too small for whole records to come nearer. {way_out}"
        if budget and 100 * (lacking := sum(targets) - figures["trained_tokens"]) > BUDGET_PERCENT * budget:
            warnings.append(f"the budget is missed by {plural(lacking, 'token')}, {too_small}")
        if not shares or not figures["trained_tokens"]:
            continue
        if abs((total := float(sum(shares))) - 1) > 0.011:  # three times 0.33 will do
            warnings.append(f"the shares add up to {total:g} and not to 1, so each was divided by that.")
        for (source, share), part in zip(figures["shares"].items(), shares, strict=True):
            if 100 * abs(share - (wanted := part / total)) > SHARE_POINTS:
                warnings.append(f"{source} has {share:.1%} of the trained tokens and not {wanted:.1%}, {too_small}")
    return list(dict.fromkeys(warnings))


def _drop_last_warnings(part: Path, budget: int) -> list[str]:
    left_out = read_manifest(part / "shards")["dropped"].get("last", [])
    lacking = int(TokensFolder(part).sizes()[1][left_out].sum())
    if 100 * lacking <= BUDGET_PERCENT * budget:
        return []
    return [f"the budget is missed by {plural(lacking, 'token')}, which `drop_last` leaves out."]


def _mixture_warnings(recipe: Recipe, fates: Fates, figures: dict[str, Json]) -> list[str]:
    warnings = []
    if count := int(fates.too_large.sum()):
        warnings.append(
            f"{count:,} records share questions or groups with so many others that they would not fit in the "
            f"validation part, such as {fates.records.first(fates.too_large)}. None of them is held out."
        )
    if count := int(fates.too_late.sum()):
        warnings.append(
            f"the validation part lacks {plural(count, 'record')}, such as {fates.records.first(fates.too_late)}, "
            "since the run has trained on the same questions. Keep `validation` as it was when the run began."
        )
    for name, source in figures.items():
        if not source["kept"]:
            why = "rejected.jsonl has the reasons" if source["dropped"] else "all were held out"
            warnings.append(f"{name}: none of its records is trained on; {why}.")
    if recipe.validation and not fates.held_out.any():
        warnings.append("no record was held out, so there is no validation part. Raise `validation`.")
    return warnings
