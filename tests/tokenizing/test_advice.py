"""balance warns of just the plans that check fails, and all the advice of both works when it is followed."""

import re
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import packer
from packer.cli.app import app
from tests.support import rollout, tokenized

MIXED = np.random.default_rng(0).integers(10, 200, 160).tolist()
FLOPS = {"cost": "flops", "hidden_size": 8}
# The lengths, the flags, and words that the warning must have.
UNEVEN = {
    "equal lengths": ([20] * 162, {"dp": 8}, r"--batch-size 5 --drop-last` \(which leaves out 2 samples\) or .*--dp 6"),
    "a long sample": ([10] * 800 + [500], {"dp": 4}, "--dp 4 --max-tokens 500`"),
    "a huge sample": ([10] * 64 + [600], {"dp": 8}, "smaller --max-length; the longest has 600 tokens"),
    "nothing helps": ([10, 10, 10, 900], {"dp": 2, "batch_size": 2}, "None of the other flags"),
    "one sample a rank": (MIXED, {"dp": 8, "batch_size": 1}, r"--dp 8 --batch-size \d`"),
    "groups": (MIXED, {"dp": 4, "batch_size": 4, "group_by": "g"}, r"--batch-size \d+ --group-by g`"),
    "packed": (MIXED[:40] + [199] * 3, {"dp": 8, "max_tokens": 200}, "--max-tokens"),
    "packed, equal lengths": ([20] * 162, {"dp": 8, "max_tokens": 100}, "--dp 6 --max-tokens 100`"),
    "both caps": (MIXED, {"dp": 16, "batch_size": 2, "max_tokens": 300}, "--max-tokens 300`"),
    "flops": (MIXED, {"dp": 8, "batch_size": 2, **FLOPS}, "idle in flops.*--cost flops --hidden-size 8`"),
    "kk": (MIXED[:48], {"dp": 8, "batch_size": 3, "method": "kk"}, r"run `[^`]*--batch-size \d+`"),
    "lpt": (MIXED[:32], {"dp": 8, "batch_size": 4, "method": "lpt"}, r"run `[^`]*--batch-size 4`"),
}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def folder_of(lengths, tmp_path):
    tokenized(tmp_path, [rollout(length, g=n // 4) for n, length in enumerate(lengths)], keep=["g"])
    return tmp_path / "packed"


def assert_advice_works(advice, out, *limits):
    accepting = re.search(r"pass `([^`]*)` to `packer check`", advice)[1]
    assert run("check", out, *limits, *accepting.split()).exit_code == 0
    for command, left_out in re.findall(r"`packer (balance [^`]*)`(?: \(which leaves out (\d+))?", advice):
        assert run(*shlex.split(command)).exit_code == 0
        assert run("check", out, *limits).exit_code == 0
        assert packer.check(out)["dropped"].get("last", 0) == int(left_out or 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", UNEVEN)
def test_a_plan_that_check_fails_is_warned_of_with_advice_that_works(name, tmp_path):
    lengths, flags, words = UNEVEN[name]
    out = folder_of(lengths, tmp_path)
    (warning,) = packer.balance(out, **flags)["warnings"]
    assert re.search(words, warning), warning
    failures = packer.check(out)["failures"]
    assert failures
    for failure in failures:
        breach, advice = failure["detail"].split(". ", 1)
        assert breach in warning and warning.endswith(advice)
    assert_advice_works(warning, out)


def test_balance_warns_if_and_only_if_check_fails(tmp_path):
    out, verdicts = folder_of(MIXED[:96], tmp_path), set()
    for dp in 2, 8:
        for flags in {"batch_size": 2}, {"batch_size": 4, "method": "kk"}, {"max_tokens": 300}, FLOPS:
            warnings, passes = packer.balance(out, dp=dp, **flags)["warnings"], packer.check(out)["ok"]
            assert passes == (not warnings)
            verdicts.add(passes)
    assert verdicts == {True, False}


def test_the_advice_of_check_is_for_the_limits_that_it_was_given(tmp_path):
    out = folder_of(MIXED, tmp_path)
    assert packer.balance(out, dp=4, batch_size=4)["warnings"] == []
    (failure,) = packer.check(out, max_idle=0.2)["failures"]
    assert "`packer balance" in failure["detail"]
    assert_advice_works(failure["detail"], out, "--max-idle", 0.2)


def test_the_warning_goes_to_stderr(tmp_path):
    result = run("balance", folder_of([20] * 162, tmp_path), "--dp", 8)
    assert result.stderr.startswith("warning: `packer check` will fail this plan: the spread is 20 tokens, over 4.")
    assert result.exit_code == 0 and "will fail" not in result.stdout
