"""packer.check: recompute everything from the files, and hold it against the limits.

A check that ran the writer's code would pass the writer's mistakes. So token_rules.py and shard_rules.py have their
own way to read a column, and to get labels, rows, groups and trained counts from tokens/. With `balance` they share
only the opening of files, and the figures and limits of a plan.
"""

from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from packer.arguments import takes
from packer.audit.find.findings import Audit
from packer.audit.shard_rules import check_shards
from packer.audit.token_rules import Broken, Samples, check_tokens, checking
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


class Checked(NamedTuple):
    failures: list[Json]
    figures: Json

    def fail(self, file: Path, rule: str, detail: str) -> None:
        self.failures.append(Broken(file, rule, detail).failure)


@takes(Check)
def check(options: Check) -> Json:
    """Do what `packer check` does, and return what its `--json` prints. A failed check has `"ok": False`."""
    return on_disk(options.dir, lambda root: _check(root, options), with_shards=not options.tokens_only)


def _check(root: Path, options: Check) -> Json:
    """As in a build, the limits and the warnings are those of the training part."""
    first, *others = parts_of(root)
    gates = _gates_for(first, options)
    parts = [(first, gates, options.tokens_only), *((other, None, options.tokens_only) for other in others)]
    # The search for warnings mostly waits for its workers, so the rules run beside it. Ctrl-C waits for no such thread.
    with ThreadPool(1) as thread:
        running = thread.starmap_async(check_rules, parts)
        warnings = _check_warnings(first, gates.fail_on, options.workers)
        rules = running.get()
    failures, figures = [failure for checked in rules for failure in checked.failures], rules[0].figures
    if figures:  # or else tokens/ broke a rule, and its warnings mean nothing
        failures, figures = failures + warnings.failures, figures | warnings.figures
    return {"ok": not failures, "failures": failures, **figures}


def check_rules(root: Path, gates: Gates | None, tokens_only: bool = False) -> Checked:
    """All but the warnings, which take reading every answer. A build knows them already. No `gates`, no limits."""
    checked = Checked([], {})
    try:
        with checking(root / "tokens", "finished"):
            tokens = TokensFolder(root)
        samples, figures = check_tokens(tokens)
        checked.figures.update(figures)
        rejected, trained = figures["rejected_percent"], figures["trained_percent"]
        if gates and gates.max_rejected is not None and rejected > gates.max_rejected:
            detail = f"{rejected:.2f}% of records are rejected, over {gates.max_rejected:g}%. This file says why."
            checked.fail(root / REJECTED, "max_rejected", detail)
        if gates and trained < (gates.min_trained or 0):
            detail = (
                f"{trained:.2f}% of tokens are trained, under {gates.min_trained:g}%. `packer inspect` shows which."
            )
            checked.fail(tokens.path, "min_trained", detail)
        if not tokens_only:
            _check_plan(tokens, samples, gates, checked)
    except Broken as broken:
        checked.failures.insert(0, broken.failure)
    return checked


def _check_plan(tokens: TokensFolder, samples: Samples, gates: Gates | None, checked: Checked) -> None:
    if not (path := tokens.root / "shards").exists():
        raise Broken(path, "finished", "is missing. Run `packer balance`, or pass --tokens-only to check the tokens.")
    with checking(path, "made_from_tokens"):
        shards = ShardsFolder(tokens.root)
    plan, settings = check_shards(shards, tokens, samples), shards.settings
    if gates is None:
        return
    limits, figures = Limits(gates.max_spread, gates.max_idle), checked.figures
    figures |= {"settings": settings, **figures_of(plan, samples.lengths, settings, tokens.image_work)}
    figures["limits"] = limits.applied_to(figures, settings)
    if breaches := limits.breaches(figures, settings):
        way_out = advice(tokens, read_samples(tokens, samples.lengths, settings), settings, figures, limits)
        for rule, breach in breaches.items():
            checked.fail(path, rule, f"{breach}. {advice_for(tokens.manifest.get('part'), way_out)}")


def _gates_for(root: Path, options: Check) -> Gates:
    """What is not given is as the recipe has it, so that a build's own check and a later one agree."""
    given = options.part(Gates).given
    with suppress(PackerError):  # the rules will name the fault
        if (manifest := TokensFolder(root).manifest).get("part") == PARTS[0]:
            given = (manifest["recipe"].get("check") or {}) | given
    return Gates.checked(**given)


def _check_warnings(root: Path, fail_on: list[str], workers: int | None) -> Checked:
    """A gate that could not look has not been passed, so a warning that was not checked fails it too."""
    try:
        with checking(root / "tokens", "format"):
            tokens = TokensFolder(root)
            audit = Audit(tokens, near_duplicates="near_duplicate" in fail_on, workers=workers)
            found, not_checked = audit.found(), audit.not_checked()
            checked = Checked([], {"findings": found, "not_checked": not_checked, **model_needs(tokens)})
    except Broken as broken:
        return Checked([broken.failure], {})
    for name in fail_on:
        if warning := found.get(name):
            count = f"{plural(warning['samples'], 'sample')} {'has' if warning['samples'] == 1 else 'have'}"
            detail = f"{count} the warning {name}, such as {warning['first']}. {warning['fix']}"
            checked.fail(tokens.path, "fail_on", detail)
        elif cause := not_checked.get(name):
            where = " in some samples" if cause["partly"] else ""
            detail = f"{name} could not be checked{where}. {cause['why']} Or leave out `--fail-on {name}`."
            checked.fail(tokens.path, "fail_on", detail)
    return checked
