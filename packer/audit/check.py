"""packer.check: recompute everything from the files, and hold it against the limits.

A check that ran the writer's code would pass the writer's mistakes. So token_rules.py and shard_rules.py have their
own way to read a column, and to get labels, rows, groups and trained counts from tokens/. With `balance` they share
only the opening of files, and the figures and limits of a plan.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packer.arguments import takes
from packer.audit.find.findings import Audit
from packer.audit.shard_rules import check_shards
from packer.audit.token_rules import Failures, check_tokens
from packer.errors import PackerError, plural
from packer.model import Json
from packer.options import Check, Gates
from packer.plan.advice import advice
from packer.plan.measures import Limits, figures_of
from packer.plan.reading import read_samples
from packer.store.builds import on_disk, parts_of
from packer.store.manifest import PARTS
from packer.store.shards import ShardsFolder
from packer.store.stops import model_needs
from packer.store.tokens import REJECTED, TokensFolder
from packer.wording import advice_for

NOT_ASKED = "It is slower, so `packer check` looks for it only with `--fail-on near_duplicate`."


class Checked(NamedTuple):
    failures: Failures
    figures: Json
    tokens: TokensFolder | None  # None if tokens/ broke a rule


@takes(Check)
def check(options: Check) -> Json:
    """Do what `packer check` does, and return what its `--json` prints. A failed check has `"ok": False`."""
    return on_disk(options.dir, lambda root: _check(root, options), with_shards=not options.tokens_only)


def _check(root: Path, options: Check) -> Json:
    """As in a build, the limits and the warnings are those of the training part."""
    first, *others = parts_of(root)
    gates = _gates_for(first, options)
    failures, figures, tokens = check_rules(first, gates, options.tokens_only)
    for other in others:
        failures += check_rules(other, None, options.tokens_only).failures
    if tokens is not None:
        with failures.watching(tokens.path, "format"):
            figures |= _check_warnings(tokens, gates.fail_on, failures, options.workers) | model_needs(tokens)
    return {"ok": not failures, "failures": list(failures), **figures}


def check_rules(root: Path, gates: Gates | None, tokens_only: bool = False) -> Checked:
    """All but the warnings, which take reading every answer. A build knows them already. No `gates`, no figures."""
    failures = Failures()
    with failures.watching(root / "tokens", "finished"):
        tokens = TokensFolder(root)
    recount = None if failures else check_tokens(tokens, failures)
    if recount is None:
        return Checked(failures, {}, None)
    plan = None
    if not tokens_only:
        has_shards = (root / "shards").exists()
        with failures.watching(root / "shards", "made_from_tokens" if has_shards else "finished"):
            shards = ShardsFolder(root)
        if failures and not has_shards:
            failures[-1]["detail"] += " Or pass --tokens-only to check the tokens alone."
        plan = None if failures else check_shards(shards, tokens, recount.samples, failures)

    if gates is None:
        return Checked(failures, {}, tokens)
    limits, max_rejected, min_trained = Limits(gates.max_spread, gates.max_idle), gates.max_rejected, gates.min_trained
    lengths, rejected = recount.samples.lengths, 100 * recount.rejected / recount.records
    trained = 100 * int(recount.samples.trained.sum()) / int(lengths.sum())
    figures: Json = {
        "records": recount.records,
        "rejected": recount.rejected,
        "rejected_percent": rejected,
        "trained_percent": trained,
    }
    if max_rejected is not None and rejected > max_rejected:
        detail = (
            f"{rejected:.2f}% of records are rejected, over {max_rejected:g}%. This file gives the reason for each."
        )
        failures.add(root / REJECTED, "max_rejected", detail)
    if min_trained is not None and trained < min_trained:
        detail = f"{trained:.2f}% of tokens are trained, under {min_trained:g}%. `packer inspect` shows which."
        failures.add(root / "tokens", "min_trained", detail)

    if plan is not None:
        settings = shards.settings
        figures |= {"settings": settings, **figures_of(plan, lengths, settings, tokens.image_work)}
        figures["limits"] = limits.applied_to(figures, settings)
        if breaches := limits.breaches(figures, settings):
            samples = read_samples(tokens, lengths, settings)
            way_out = advice_for(tokens.manifest.get("part"), advice(tokens, samples, settings, figures, limits))
            for rule, breach in breaches.items():
                failures.add(root / "shards", rule, f"{breach}. {way_out}")
    return Checked(failures, figures, tokens)


def _gates_for(root: Path, options: Check) -> Gates:
    """What is not given is as the recipe has it, so that a build's own check and a later one agree."""
    given = options.part(Gates).given
    with suppress(PackerError):  # the rules will name the fault
        if (manifest := TokensFolder(root).manifest).get("part") == PARTS[0]:
            given = (manifest["recipe"].get("check") or {}) | given
    return Gates.checked(**given)


def _check_warnings(tokens: TokensFolder, fail_on: list[str], failures: Failures, workers: int | None) -> Json:
    """A gate that could not look has not been passed, so a warning that was not checked fails it too."""
    audit = Audit(tokens, near_duplicates="near_duplicate" in fail_on, workers=workers)
    found, not_checked = audit.found(), audit.not_checked()
    if "near_duplicate" in not_checked:
        not_checked["near_duplicate"]["why"] = NOT_ASKED
    for name in fail_on:
        if warning := found.get(name):
            count = f"{plural(warning['samples'], 'sample')} {'has' if warning['samples'] == 1 else 'have'}"
            detail = f"{count} the warning {name}, such as {warning['first']}. {warning['fix']}"
            failures.add(tokens.path, "fail_on", detail)
        elif cause := not_checked.get(name):
            where = " in some samples" if cause["partly"] else ""
            detail = f"{name} could not be checked{where}. {cause['why']} Or leave out `--fail-on {name}`."
            failures.add(tokens.path, "fail_on", detail)
    return {"findings": found, "not_checked": not_checked}
