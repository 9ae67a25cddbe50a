"""`check` lists the warnings, `--fail-on` makes a gate of any of them, and `--tokens-only` needs no shards."""

import shutil

import pytest

import packer
from packer.audit.find import findings
from packer.read import chunks
from packer.warning_table import WARNINGS
from tests.mix.support import built, chats
from tests.promises.record import RELEASED
from tests.support import assistant, chat, cli, cli_json, rollout, tokenized, user, write_jsonl

CUT_OFF = chat(user("Some code?"), assistant("```c\nint"))


def details_of(result):
    return [failure["detail"] for failure in result["failures"] if failure["rule"] == "fail_on"]


def test_a_check_that_passes_still_lists_the_warnings(tmp_path):
    tokenized(tmp_path, [CUT_OFF, *chats(3)])
    packer.balance(tmp_path / "packed", dp=1)
    printed = cli("check", "--markdown", "job.md", cwd=tmp_path).stdout
    assert printed.startswith("packed: passed, with 1 warning")
    for text in (" ".join(its.split()) for its in (printed, (tmp_path / "job.md").read_text())):
        assert "unclosed" in text and "data.jsonl:1" in text and WARNINGS["unclosed"].fix in text
        assert "Not checked: near_duplicate" in text
    result = cli_json("check", cwd=tmp_path)
    assert result["ok"] and result["findings"]["unclosed"]["examples"] == [0]


def test_fail_on_fails_for_each_named_warning_that_is_found(tmp_path):
    flags = ["--fail-on", "unclosed", "--fail-on", "duplicate", "--fail-on", "repetition"]
    tokenized(tmp_path, [CUT_OFF, CUT_OFF, *chats(2)])
    first, second = details_of(cli_json("check", "--tokens-only", *flags, status=1, cwd=tmp_path))
    assert first.startswith("2 samples have the warning unclosed, such as")
    assert second.startswith(f"1 sample has the warning duplicate, such as {tmp_path}/data.jsonl:2.")
    assert packer.check(tmp_path / "packed", tokens_only=True, fail_on="repetition")["ok"]


def test_near_duplicates_are_looked_for_when_the_gate_names_them(tmp_path):
    words = " ".join(record["messages"][1]["content"] for record in chats(6))
    tokenized(tmp_path, [chat(user("Q"), assistant(words + end)) for end in (" one", " two")])
    assert "near_duplicate" in packer.check(tmp_path / "packed", tokens_only=True)["not_checked"]
    result = packer.check(tmp_path / "packed", tokens_only=True, fail_on=["near_duplicate"])
    assert details_of(result)[0].startswith("1 sample has") and not result["not_checked"]


def test_a_warning_that_could_not_be_checked_fails_its_gate(tmp_path):
    tokenized(tmp_path, [rollout(10), rollout(12)])
    assert packer.check(tmp_path / "packed", tokens_only=True, fail_on=["duplicate", "unknown_ids"])["ok"]
    (detail,) = details_of(packer.check(tmp_path / "packed", tokens_only=True, fail_on=["no_stop_token"]))
    assert detail.startswith("no_stop_token could not be checked. Pre-tokenized")

    built(tmp_path / "mix", {"text": chats(3), "ids": [rollout(10)]})
    (detail,) = details_of(packer.check(tmp_path / "mix/out/train", fail_on=["no_stop_token"]))
    assert detail.startswith("no_stop_token could not be checked in some samples.")

    (detail,) = details_of(packer.check(RELEASED / "tools", tokens_only=True, fail_on=["no_thought"]))
    assert "earlier release" in detail


def test_an_unknown_warning_is_an_error_that_gives_the_names(packed):
    error = cli("check", packed, "--fail-on", "no_stop", status=2).stderr
    assert all(name in error for name in WARNINGS)


def test_tokens_only_needs_no_shards_but_keeps_every_rule_on_tokens(packed):
    shutil.rmtree(packed / "shards")
    result = packer.check(packed)
    assert "--tokens-only" in result["failures"][0]["detail"] and "findings" in result
    assert "(the shards were not checked)" in cli("check", packed, "--tokens-only").stdout
    assert [f["rule"] for f in packer.check(packed, tokens_only=True, min_trained=99)["failures"]] == ["min_trained"]
    with (packed / "tokens/00000000.arrow").open("ab") as file:
        file.write(b"x")
    assert [f["rule"] for f in packer.check(packed, tokens_only=True)["failures"]] == ["checksum"]


@pytest.mark.parametrize("limit", ["max_spread", "max_idle"])
def test_a_limit_on_the_shards_is_not_ignored_under_tokens_only(limit, packed):
    with pytest.raises(packer.PackerError, match="which --tokens-only skips"):
        packer.check(packed, tokens_only=True, **{limit: 1})


def test_workers_find_the_warnings_that_one_process_finds(tmp_path, monkeypatch):
    looping = chat(user("Say it."), assistant("It is so. " * 50))
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", [*chats(5), looping]) for number in range(4)]
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    packer.tokenize(paths, out=tmp_path / "packed", workers=1)
    options = {"tokens_only": True, "fail_on": "near_duplicate"}
    alone = packer.check(tmp_path / "packed", **options), packer.stats(tmp_path / "packed")
    assert alone[0]["findings"]["repetition"]["examples"] == [5, 11, 17, 23]
    assert alone[0]["findings"]["duplicate"]["samples"] == 18

    monkeypatch.setattr(findings, "TOKENS_WORTH_A_POOL", 0)
    monkeypatch.setattr(findings, "features_of", None)  # only the workers have it now
    monkeypatch.chdir(tmp_path)
    assert packer.check("packed", **options, workers=2)["findings"] == alone[0]["findings"]
    assert packer.stats("packed", workers=2) == alone[1]
