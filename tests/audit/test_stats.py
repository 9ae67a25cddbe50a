"""What stats answers to each of its questions, against counts of the test's own."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

import packer
from packer.audit.answers import Answers, percent
from packer.cli.app import app
from tests.mix.support import built, chats
from tests.promises.record import FOLDERS, RELEASED
from tests.support import (
    ROOT,
    SAMPLES,
    assistant,
    chat,
    moss,
    read_samples,
    read_shards,
    rollout,
    tokenized,
    user,
    write_jsonl,
)


def printed(folder):
    done = CliRunner().invoke(app, ["stats", str(folder)], catch_exceptions=False)
    assert done.exit_code == 0
    return " ".join(done.stdout.split())


def verdict(folder):
    return Answers(packer.stats(folder), str(folder)).verdict()


def run_as_printed(command, cwd):
    """In a shell, as if it were pasted there."""
    script = f'packer() {{ "{sys.executable}" -m packer "$@"; }}; {command}'
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-c", script], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stderr)
    return done.stdout


@pytest.mark.parametrize("split_turns", [False, True])
def test_the_lengths_before_the_cut_are_those_of_a_run_with_no_limit(split_turns, tmp_path):
    data = SAMPLES / "moss.jsonl"
    packer.tokenize(data, out=tmp_path / "whole", max_length=10**6)
    whole = np.array([len(sample["input_ids"]) for sample in read_samples(tmp_path / "whole")])
    packer.tokenize(data, out=tmp_path / "cut", max_length=400, split_turns=split_turns)
    kept = {sample["line"]: len(sample["input_ids"]) for sample in read_samples(tmp_path / "cut")}

    figures = packer.stats(tmp_path / "cut")["truncation"]
    assert figures["shortened"] and figures["too_long"] == len(whole) - len(kept) > 0
    assert figures["tokens_lost"] == whole.sum() - sum(kept.values())
    assert figures["lost_percent"] == pytest.approx(100 - 100 * sum(kept.values()) / whole.sum())
    assert (figures["full_lengths"]["median"], figures["full_lengths"]["max"]) == (np.median(whole), whole.max())
    for bar in figures["full_lengths"]["histogram"]:
        inside = whole[(bar["from"] <= whole) & (whole <= bar["to"])]
        assert (bar["records"], bar["cut"]) == (len(inside), (inside > 400).sum())
    assert sum(bar["records"] for bar in figures["full_lengths"]["histogram"]) == len(whole)
    for limit, share in figures["whole_percent_at"].items():
        assert share == pytest.approx(100 * (whole <= int(limit)).mean())

    limit, share = re.search(r"With `--max-length (\d+)`, (\S+) of the records", printed(tmp_path / "cut")).groups()
    summary = packer.tokenize(data, out=tmp_path / "cut", max_length=int(limit))
    assert percent(100 * (summary["kept"] - summary["shortened"]) / summary["records"]) == share


def test_each_file_is_a_source_even_if_it_gave_no_sample(tmp_path):
    files = {"a": [*chats(9), chat(user("Hi"))], "b": [{"text": "word " * 300}, rollout(7)], "c": [chat(user("Hi"))]}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", records) for name, records in files.items()]
    packer.tokenize(paths, out=tmp_path / "out", max_length=200)
    packer.balance(tmp_path / "out", dp=2, batch_size=4, drop_last=True)
    samples, sources = read_samples(tmp_path / "out"), packer.stats(tmp_path / "out")["sources"]
    assert [(it["records"], it["kept"], it["samples"], it["dropped"]) for it in sources.values()] == [
        (10, 9, 9, {"nothing_trained": 1}),
        (2, 2, 3, {}),
        (1, 0, 0, {"nothing_trained": 1}),
    ]
    planned = {number for shard in read_shards(tmp_path / "out") for row in shard for number in row["sample_ids"]}
    left_out = Counter(sample["source"] for number, sample in enumerate(samples) if number not in planned)
    assert {name: it["in_no_shard"]["last"] for name, it in sources.items() if it["in_no_shard"]} == left_out
    assert "`balance` left out 4 samples for `--drop-last`." in printed(tmp_path / "out")


def test_the_sources_of_a_build_are_those_of_its_summary(tmp_path):
    sources = {"a": {"data": chats(40), "repeat": 2}, "b": {"data": chats(40, 1), "limit": 20, "max_length": 150}}
    summary = built(tmp_path, sources, validation=0.2, balance={"dp": 2, "batch_size": 7, "drop_last": True})
    train, validation = (packer.stats(tmp_path / "out" / part)["sources"] for part in ("train", "validation"))
    for name, expected in summary["sources"].items():
        keys = ("records", "dropped", "held_out", "kept", "samples", "tokens", "trained_tokens", "share")
        assert [train[name][key] for key in keys] == [expected[key] for key in keys]
        assert train[name]["in_no_shard"] == expected["in_no_shard"].get("train", {})
        assert validation[name]["records"] == validation[name]["kept"] == expected["held_out"] > 0
    assert "a lower limit: b (150)" in printed(tmp_path / "out/train")
    assert "This is the validation part" in printed(tmp_path / "out/validation")


@pytest.mark.parametrize(("task", "samples"), [("dpo", 6), ("kto", 3)])
def test_a_record_of_preference_data_counts_once(task, samples, tmp_path):
    fields = {"chosen": "Ho.", "rejected": "No, never."} if task == "dpo" else {"completion": "Ho.", "label": True}
    tokenized(tmp_path, [{"prompt": f"{number}?", **fields} for number in range(3)], task=task)
    figures = packer.stats(tmp_path / "packed")
    (source,) = figures["sources"].values()
    assert (source["records"], source["kept"], source["samples"]) == (3, 3, samples)
    assert sum(bar["records"] for bar in figures["truncation"]["full_lengths"]["histogram"]) == 3


def test_whole_and_split_records_in_one_folder_cost_what_they_do_alone(tmp_path):
    whole, split = (chat(*[user(f"{name}?"), assistant("So it is.")] * turns) for name, turns in (("A", 3), ("B", 2)))
    built(tmp_path, {"whole": [whole], "split": {"data": [split], "split_turns": True}})
    turns = packer.stats(tmp_path / "out/train")["turns"]
    for key, split_turns in (("multi_turn", False), ("one_a_turn", True)):
        summary, _ = tokenized(tmp_path, [whole, split], split_turns=split_turns)
        assert (turns[key]["samples"], turns[key]["tokens"]) == (summary["samples"], summary["tokens"])


def test_what_was_changed_is_counted_by_reason(tmp_path):
    summary, _ = tokenized(tmp_path, [chat(user("Hi"), assistant(""), user("Well?"), assistant("Ho."))])
    ((reason, count),) = packer.stats(tmp_path / "packed")["changed_by_reason"].items()
    assert summary["changed_by_reason"] == {reason: count} and f"1 `{reason}`" in printed(tmp_path / "packed")
    packer.report(tmp_path / "packed", out=tmp_path / "report.html")
    assert f"1 <code>{reason}</code>" in (tmp_path / "report.html").read_text()


def test_many_sources_share_one_row(tmp_path):
    for number, record in enumerate(chats(35)):
        write_jsonl(tmp_path / f"{number}.jsonl", [record])
    packer.tokenize(tmp_path / "*.jsonl", out=tmp_path / "out")
    assert len(packer.stats(tmp_path / "out")["sources"]) == 35
    assert re.search(r"5 other sources 5 0 5 5 \S+ \S+% all 35 0 35 35 \S+ 100%", printed(tmp_path / "out"))


@pytest.mark.parametrize("name", FOLDERS)
def test_format_1_has_its_sources_and_its_balance(name):
    figures = packer.stats(RELEASED / name)
    (source,) = figures["sources"].values()
    assert [source[key] for key in ("records", "kept", "samples")] == [
        figures[k] for k in ("records", "kept", "samples")
    ]
    assert figures["balance"]["idle_percent"] == packer.check(RELEASED / name)["idle_percent"]
    assert "Not checked: no_thought" in printed(RELEASED / name)


def test_the_verdict_rises_with_what_is_wrong(tmp_path):
    tokenized(tmp_path, chats(4))
    assert verdict(tmp_path / "packed") == ("fine", "No problem was found.", [])
    tokenized(tmp_path, chats(4) + chats(1))
    assert verdict(tmp_path / "packed").level == "look"
    tokenized(tmp_path, [*chats(3), chat(user("Hi"), assistant("```c\n" + "No, no, no. " * 200))])
    assert verdict(tmp_path / "packed").headline == "Fix before you train: 1 sample (25.0%) has a serious warning."


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_a_bad_answer_is_serious_only_where_it_is_preferred(task, tmp_path):
    loop = "No, no, no. " * 20
    avoided = {"chosen": "Ho.", "rejected": loop} if task == "dpo" else {"completion": loop, "label": False}
    preferred = {"chosen": loop, "rejected": "Ho."} if task == "dpo" else {"completion": loop, "label": True}
    tokenized(tmp_path, [{"prompt": "A?", **avoided}], task=task)
    assert verdict(tmp_path / "packed").level == "look" and "teaches the opposite" in printed(tmp_path / "packed")
    tokenized(tmp_path, [{"prompt": "A?", **avoided}, {"prompt": "B?", **preferred}], task=task)
    assert packer.stats(tmp_path / "packed")["serious_samples"] == 1
    assert verdict(tmp_path / "packed").points[0][1].startswith("`repetition` in 1 sample.")


def test_the_verdict_accounts_for_every_dropped_record(tmp_path):
    built(tmp_path, {"a": {"data": chats(10) + chats(1), "limit": 6}}, drop=["duplicate"])
    assert packer.stats(tmp_path / "out/train")["rejected"] == 5
    assert verdict(tmp_path / "out/train").points == [
        ("mixture", "5 records gave no sample: 1 `duplicate`, 4 `limit`.")
    ]


def test_the_viewer_spends_no_place_on_a_recipes_repeats(tmp_path):
    built(tmp_path, {"a": {"data": chats(10), "repeat": 3}})
    assert packer.report(tmp_path / "out/train", out=tmp_path / "report.html")["samples_shown"] == 10


def test_given_ids_get_no_clean_bill(tmp_path):
    tokenized(tmp_path, [rollout(9), rollout(10)])
    assert "no_stop_token" in packer.stats(tmp_path / "packed")["not_checked"]
    assert verdict(tmp_path / "packed").level == "look"
    assert re.search("Not checked: .*no_stop_token.* Pre-tokenized", printed(tmp_path / "packed"))


def test_uneven_shards_are_judged_by_the_limits_of_their_recipe(tmp_path):
    keys = {"sources": {"a": chats(8)}, "balance": {"dp": 8, "batch_size": 1}}
    assert not built(tmp_path, **keys)["ok"]
    assert verdict(tmp_path / "out/train").level == "serious" and "fails the check" in printed(tmp_path / "out/train")
    assert built(tmp_path, **keys, check={"max_idle": 100, "max_spread": 500})["ok"]
    assert verdict(tmp_path / "out/train").level == "fine"


def test_outdated_shards_cost_only_the_figures_of_the_balance(packed):
    packer.tokenize(SAMPLES / "chat.jsonl", out=packed)
    figures = packer.stats(packed)
    assert figures["samples"] == 128 and figures["balance"] is None
    assert "was made from other tokens" in figures["shards_error"] and verdict(packed).level == "serious"


PLANS = [{"batch_size": 2}, {"max_tokens": 2048}, {"batch_size": 2, "pad_to": 64}]


@pytest.mark.parametrize("flags", PLANS, ids=str)
def test_the_worst_step_is_the_one_with_the_longest_wait(flags, packed):
    packer.balance(packed, dp=4, **flags)
    assert_names_the_worst_step(packed)


def test_a_resumed_run_of_several_epochs_keeps_its_step_numbers(packed, tmp_path):
    flags = {"batch_size": 5, "epochs": 2, "drop_last": True}
    packer.balance(packed, dp=4, **flags)
    assert "left out 32 samples for `--drop-last`, summed over the epochs" in printed(packed)
    packer.balance(packed, dp=3, from_step=7, **flags)
    assert_names_the_worst_step(packed)
    assert "from step 7 of a run of 2 epochs." in printed(packed)
    run_as_printed(re.search("`(packer inspect [^`]*--step[^`]*)`", printed(packed))[1], tmp_path)
    packer.report(packed, out=tmp_path / "report.html")
    last = read_shards(packed)[0][-1]["step"]
    assert f"<span>step 7</span><span>step {last}</span>" in (tmp_path / "report.html").read_text()


def assert_names_the_worst_step(folder):
    loads = {}
    for rank, shard in enumerate(shards := read_shards(folder)):
        for row in shard:
            loads.setdefault(row["step"], [0] * len(shards))[rank] += len(row["input_ids"])
    step = max(loads, key=lambda step: max(loads[step]) - np.mean(loads[step]))
    worst, its = packer.stats(folder)["balance"]["worst_step"], loads[step]
    assert worst == {
        "step": step,
        "heaviest_rank": its.index(max(its)),
        "heaviest": max(its),
        "lightest": min(its),
        "idle_percent": pytest.approx(100 * (max(its) / np.mean(its) - 1)),
    }
    assert f"The worst step is step {step}," in printed(folder)


@pytest.mark.parametrize(
    ("records", "options", "token", "special"),
    [
        (chats(2), {}, "<|im_end|>", True),
        ([moss(("Hi", "None", "None", "None", "Ho"))] * 2, {"add_tokens": True}, "<eom>", True),
        ([moss(("Hi", "None", "None", "None", "Ho"))] * 2, {}, ">", False),
        ([{"input_ids": [49, 50, 51, 2], "loss_mask": [0, 1, 1, 0]}] * 2, {}, "C", False),
        ([{"input_ids": [49, 50, 198], "loss_mask": [0, 0, 1]}] * 2, {}, "\n", False),
    ],
)
def test_the_last_trained_token_is_named(records, options, token, special, tmp_path):
    tokenized(tmp_path, records, **options)
    assert packer.stats(tmp_path / "packed")["endings"] == [
        {"token": token, "special": special, "samples": 2, "example": 0}
    ]


@pytest.mark.parametrize("name", ["-it's  a $b", "a`b`\né"])
def test_the_printed_commands_work_whatever_the_folder_is_called(name, tmp_path, monkeypatch):
    tokenized(tmp_path, [*chats(3), chat(user("Hi"), assistant("```c\nint"))])
    shutil.move(tmp_path / "packed", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    output = CliRunner().invoke(app, ["stats", "--", name]).stdout
    assert "sample 3 " in run_as_printed(re.search("See: (.*)", output)[1], tmp_path)
    run_as_printed(re.search("`(packer balance [^`]*)`", output)[1], tmp_path)
    assert packer.stats(name)["balance"]["samples"] == 4


def test_a_share_is_never_rounded_to_none_or_all():
    assert [percent(share) for share in (0, 0.01, 50, 99.99, 100)] == ["0%", "<0.1%", "50.0%", ">99.9%", "100%"]
