"""check catches a planner or a writer that gets padding, epochs or resuming wrong."""

import sys
from copy import copy

import numpy as np
import pytest

import packer
import packer.audit.check
from packer import arrays
from packer.plan import planner
from packer.plan.resume import Past
from packer.store import shards
from tests.audit.test_check import edit_manifest, with_column
from tests.support import rollout, tokenized


def with_epoch(change):
    """A planner that is told something else of each epoch."""
    return planner, "make_plan", lambda real, *arguments: real(*arguments[:-1], change(arguments[-1]))


def forgetting_a_group(epoch):
    is_trained = np.zeros(48, bool) if epoch.is_trained is None else epoch.is_trained.copy()
    first = np.flatnonzero(~is_trained)[0]
    is_trained[first : first + 2] = True
    return epoch._replace(is_trained=is_trained)


def one_step_further(real, past):
    further = copy(past)
    further.step += 1
    return real(further)


WRONG_WRITERS = {
    "loss on the padding": (shards, "_pad", lambda real, *given: real(*given[:-1], 2), "rows"),
    "padding of another id": (*with_column("input_ids", lambda ids: [n if n >= 10 else 9 for n in ids]), "rows"),
    "too much padding": (arrays, "padded", lambda real, lengths, pad_to: real(lengths + 1, pad_to), "rows"),
    "wrong true lengths": (*with_column("true_lengths", lambda lengths: [n + -n % 4 for n in lengths]), "rows"),
    "steps from 0": (*with_column("step", lambda step: step - 2), "equal_rows"),
    "a repeated start": (*with_epoch(lambda epoch: epoch._replace(is_trained=None)), "every_sample_once"),
    "a lost group": (*with_epoch(forgetting_a_group), "every_sample_once"),
    "a lost epoch": (Past, "epochs_left", lambda real, *given: real(*given)[:-1], "epochs"),
    "a skipped step": (Past, "_trained", one_step_further, "trained_tokens"),
}


@pytest.fixture
def out(tmp_path):
    tokenized(tmp_path, [rollout(6 + n, g=n // 2) for n in range(48)], keep=["g"])
    packer.balance(tmp_path / "packed", dp=3, batch_size=4, group_by="g", pad_to=4, epochs=3)
    return tmp_path / "packed"


def broken_rules(out):
    return {failure["rule"] for failure in packer.check(out, max_spread=10**6, max_idle=100)["failures"]}


@pytest.mark.parametrize("name", WRONG_WRITERS)
def test_a_fault_in_the_writer_fails_the_check(name, out, monkeypatch):
    owner, attribute, fault, rule = WRONG_WRITERS[name]
    real = getattr(owner, attribute)
    modules = [module for module_name, module in sys.modules.items() if module_name.startswith("packer.")]
    for holder in [owner, *modules]:
        if getattr(holder, attribute, None) is real:
            monkeypatch.setattr(holder, attribute, lambda *arguments: fault(real, *arguments))
    monkeypatch.setattr("packer.plan.balance.advice", lambda *_: "")
    packer.balance(out, dp=2, batch_size=8, from_step=2)
    assert broken_rules(out) == {rule}


WRONG_MANIFESTS = {
    "a moved epoch": (lambda m: m["epoch_starts"].append(m["epoch_starts"].pop() + 1), {"every_sample_once", "groups"}),
    "one more epoch": (lambda m: m["settings"].update(epochs=4), {"epochs"}),
    "no past": (lambda m: m.update(resumed=None), {"epochs"}),
    "the wrong epoch": (lambda m: m["resumed"].update(epoch=1), {"epochs"}),
    "nothing trained": (lambda m: m["resumed"].update(trained_tokens=0), {"trained_tokens"}),
    "other padding": (lambda m: m["settings"].update(pad_to=8), {"rows"}),
    "a drop that is none": (
        lambda m: (m["settings"].update(drop_last=True), m["dropped"].update(last=[0])),
        {"every_sample_once"},
    ),
}


@pytest.mark.parametrize("name", WRONG_MANIFESTS)
def test_a_manifest_that_the_rows_do_not_bear_out_fails_the_check(name, out):
    change, rules = WRONG_MANIFESTS[name]
    packer.balance(out, dp=2, from_step=2)
    assert broken_rules(out) == set()
    edit_manifest(out / "shards", change)
    assert broken_rules(out) and broken_rules(out) <= rules
