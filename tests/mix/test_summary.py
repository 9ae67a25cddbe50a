"""A build's figures and warnings are true of what it wrote."""

from collections import Counter

import packer
from packer.cli.app import run
from tests.mix.support import built, chats
from tests.support import assistant, chat, read_samples, read_shards, user


def printed(folder, capsys):
    run(["build", str(folder / "recipe.yaml"), "--out", str(folder / "out"), "--workers", "1"])
    return capsys.readouterr().out


def test_what_was_cut_is_counted_as_tokenize_counts_it(tmp_path, capsys):
    data = [chat(user("Hi"), assistant("Ho"), user("More"), assistant("word " * 200)), chat(user("A"), assistant("B"))]
    figures = built(tmp_path, {"a": data}, max_length=100)["sources"]["a"]
    alone = packer.tokenize(tmp_path / "a.jsonl", out=tmp_path / "alone", max_length=100, workers=1)
    assert all(figures[key] == alone[key] > 0 for key in ("shortened", "turns_cut", "tokens_cut"))
    assert f"a: max_length cut 1 turn and {alone['tokens_cut']} tokens from 1 sample\n" in printed(tmp_path, capsys)
    built(tmp_path, {"a": data + data}, max_length=100, drop="duplicate")
    assert "from 2 samples, counted before any record was left out" in printed(tmp_path, capsys)


def test_a_warning_about_the_input_reaches_the_report_of_the_part(tmp_path):
    (warning,) = built(tmp_path, {"a": chats(3, remark="A long text that nothing reads. " * 9)})["warnings"][:1]
    assert "remark" in warning and packer.stats(tmp_path / "out/train")["input_warnings"] == [warning]


def test_a_group_that_the_validation_shards_lack_is_counted_by_source(tmp_path):
    groups = [group for group in range(30) for _ in range(2 if group < 17 else 4)]
    data = [record | {"g": group} for record, group in zip(chats(len(groups)), groups, strict=True)]
    balance = {"dp": 1, "max_tokens": 2000, "group_by": "g", "drop_incomplete": True}
    result = built(tmp_path, {"a": data}, keep=["g"], balance=balance, validation={"share": 0.2, "seed": 2})
    assert result["sources"]["a"]["in_no_shard"] == {"validation": {"incomplete_group": 6}}


def test_samples_that_no_shard_holds_are_counted_by_source(tmp_path, capsys):
    balance = {"dp": 2, "batch_size": 8, "drop_last": True}
    result = built(tmp_path, {"a": chats(30), "b": chats(33, 1)}, balance=balance, validation=0.4)
    folder = tmp_path / "out/train"
    planned = {number for shard in read_shards(folder) for row in shard for number in row["sample_ids"]}
    lacking = Counter(s["source"][0] for number, s in enumerate(read_samples(folder)) if number not in planned)
    stated = {name: its["in_no_shard"].get("train", {}).get("last", 0) for name, its in result["sources"].items()}
    assert lacking and lacking == Counter(stated)
    held_out = sum(its["held_out"] for its in result["sources"].values())
    assert held_out % 16 and result["validation"]["samples"] == held_out
    assert "out/train/shards/manifest.json" in printed(tmp_path, capsys)


def test_max_rejected_is_of_the_records_read_whatever_is_held_out(tmp_path):
    for validation in (0, 0.3):
        keys = {"drop": "duplicate", "validation": validation, "check": {"max_rejected": 5}}
        assert built(tmp_path, {"a": chats(19) + chats(1)}, **keys)["ok"]
        checked = packer.check(tmp_path / "out/train")
        assert (checked["rejected"], checked["records"], checked["rejected_percent"]) == (1, 20, 5)


def test_a_limit_on_a_source_does_not_inflate_what_max_length_loses(tmp_path):
    data = chats(180) + [chat(user("Q"), assistant("word " * 400))] * 20
    figures = []
    for options in ({}, {"limit": 36}):
        built(tmp_path, {"a": {"data": data, **options}}, max_length=300)
        figures.append(packer.stats(tmp_path / "out/train")["truncation"])
    assert [its["too_long"] for its in figures] == [20, 4]
    assert [its["whole_percent_at"]["300"] for its in figures] == [90, 90]


def test_a_warning_goes_with_the_last_record_that_has_it(tmp_path):
    data = [*chats(2), chat(user("Hi"), assistant("", weight=1)), chat(user("Spell <|im_end|>"), assistant("No."))]
    empty, special = built(tmp_path, {"a": data})["warnings"]
    assert "say nothing" in empty and "special token" in special
    assert built(tmp_path, {"a": data}, drop="empty_answer")["warnings"] == [special]
    assert built(tmp_path, {"a": data}, drop=["empty_answer", "special_text"])["warnings"] == []


def test_an_empty_answer_in_a_pair_gets_no_advice_that_loses_the_pair(tmp_path):
    (warning,) = built(tmp_path, {"a": [{"prompt": "Hi?", "chosen": "Ho.", "rejected": ""}]}, task="dpo")["warnings"]
    assert "teaches the opposite" in warning and "weight" not in warning
