"""inspect and stats."""

import os
import re
from collections import defaultdict

import pytest

import packer
from tests.real_tokenizers import SMOL
from tests.support import (
    SAMPLES,
    assistant,
    call,
    chat,
    cli,
    cli_json,
    labels_of,
    load_tokenizer,
    moss,
    read_samples,
    read_shards,
    result,
    system,
    text_of,
    tokenized,
    user,
    write_jsonl,
)

RECORDS = [
    chat(system("Rules"), user("Name a fruit"), assistant("龘 pear 🙂")),
    chat(user("No answer")),
    chat(user("One"), assistant("Uno"), user("long " * 200), assistant("Dos")),
    chat(user("What is <|im_end|>?"), assistant("A token")),
    chat(system("Rules"), user("Name a fruit"), assistant("龘 pear 🙂")),
    chat(user("long " * 300), assistant("Too long")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected")
    tokenized(folder, RECORDS, max_length=128)
    packer.balance(folder / "packed", dp=2)
    return folder


def shown(folder, *arguments):
    return cli_json("inspect", *arguments, cwd=folder)


@pytest.mark.parametrize("arguments", [["--search", "pear", "--tokens"], ["--rank", 1, "--step", 0]])
def test_a_folder_needs_no_hub_and_no_cache(arguments, folder):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "none", "PACKER_CACHE": "none"}
    assert cli_json("inspect", *arguments, cwd=folder, env=offline) == shown(folder, *arguments)


def test_trained_and_masked_text_differ_without_colour(folder):
    text = cli("inspect", "--line", 1, cwd=folder).stdout
    assert (
        " masked | Name a fruit<|im_end|>↵\n masked | <|im_start|>assistant↵\nTRAINED + 龘 pear 🙂<|im_end|>\n" in text
    )
    assert "\x1b" not in text and 'trained  reply         "龘 pear 🙂<|im_end|>"' in text


@pytest.mark.parametrize(
    ("arguments", "samples"),
    [
        ([], [0]),
        (["--sample", 2], [2]),
        (["--line", 4], [2]),
        (["--line", "data.jsonl:3"], [1]),
        (["--search", "龘 pe"], [0, 3]),
        (["--search", "龘 pe", "--limit", 1], [0]),
        (["--search", "\n<|im_start|>system"], []),
        (["--shortened"], [1]),
        (["--sample", 0, "--shortened"], []),
        (["--warnings"], [2]),
    ],
)
def test_each_way_of_choosing(arguments, samples, folder):
    assert [view["sample"] for view in shown(folder, *arguments)["samples"]] == samples


def test_a_step_shows_its_samples_with_their_boundaries(folder):
    (row,) = read_shards(folder / "packed")[1]
    views = shown(folder, "--rank", 1, "--step", 0)["samples"]
    assert [(view["sample"], view["offset"]) for view in views] == list(
        zip(row["sample_ids"], [0, row["seq_lengths"][0]], strict=True)
    )


def test_the_token_view_has_every_label_and_whole_characters(folder):
    sample, (view,) = read_samples(folder / "packed")[0], shown(folder, "--tokens")["samples"]
    assert [(t["id"], t["label"]) for t in view["tokens"]] == list(
        zip(sample["input_ids"], labels_of(sample), strict=True)
    )
    assert "".join(token["text"] for token in view["tokens"]) == text_of(sample)
    assert '"龘"' in cli("inspect", "--tokens", cwd=folder).stdout


def test_a_rejected_line_says_why(folder):
    assert "data.jsonl:6 was rejected (nothing_fits)" in cli("inspect", "--line", 6, cwd=folder).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--sample", 9], 1, "from 0 to 3"),
        (["--line", "other.jsonl:1"], 1, "no record at line other.jsonl:1"),
        (["--rank", 2, "--step", 0], 1, "rank from 0 to 1"),
        (["--rank", 0], 2, "go together"),
        (["--line", "x"], 2, "N or FILE:N"),
        (["--train-on", "all"], 2, "already tokenized"),
    ],
)
def test_a_wrong_choice_is_a_clear_error(arguments, status, words, folder):
    assert words in cli("inspect", *arguments, status=status, cwd=folder).stderr


def test_a_preview_shows_what_tokenize_would_write_and_writes_nothing(folder, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", RECORDS)
    for choice in ([], ["--line", 3], ["--sample", 2], ["--search", "token"]):
        (view,) = cli_json("inspect", data, "--tokenizer", SMOL, "--max-length", 128, *choice, cwd=tmp_path)["samples"]
        assert view["stretches"] == shown(folder, *choice)["samples"][0]["stretches"]
    assert "(nothing_trained)" in cli("inspect", data, "--line", 2, cwd=tmp_path).stdout
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize("choice", [[], ["--search", "zebra"], ["--warnings"], ["--sample", 0]])
def test_a_preview_says_why_no_record_gave_a_sample(choice, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [RECORDS[1]] * 9)
    assert cli("inspect", data, *choice).stdout.count("was rejected (nothing_trained)") == 5


def test_stats_count_what_is_there(folder):
    stats, samples = cli_json("stats", cwd=folder), read_samples(folder / "packed")
    trained = sum(label != -100 for sample in samples for label in labels_of(sample))
    assert stats["roles"]["reply"] == {"tokens": trained, "trained_tokens": trained, "weight": trained}
    assert stats["roles"]["system"]["tokens"] == 2 * len(load_tokenizer(SMOL).encode("Rules"))
    assert sum(role["tokens"] for role in stats["roles"].values()) == sum(len(s["input_ids"]) for s in samples)
    assert sum(bar["samples"] for bar in stats["lengths"]["histogram"]) == 4
    assert stats["audit"]["duplicate"] == {"samples": 1, "examples": [3]}
    assert {name: found["examples"] for name, found in stats["audit"].items() if found["samples"]} == {
        "special_text": [2],
        "duplicate": [3],
    }
    whole = stats["truncation"]["whole_percent_at"]
    assert (whole["128"], whole["256"], whole["512"], stats["user_loss_percent"]) == (60, 80, 100, 0)


def test_reasoning_calls_and_replies_are_roles_of_their_own(tmp_path, tokenizer_named):
    looks = call("look") | {"reasoning_content": "I must look."}
    record = chat(user("Sky?"), looks, result("blue"), assistant("Blue.", reasoning_content="I saw it."))
    tokenized(tmp_path, [record], tokenizer=tokenizer_named("qwen"))
    (view,), said = packer.inspect(tmp_path / "packed")["samples"], defaultdict(str)
    for stretch in view["stretches"]:
        said[stretch["role"]] += stretch["text"] * stretch["trained"]
    for role, text in {"reasoning": "I must look.", "call": '"look"', "reply": "Blue."}.items():
        assert [name for name in said if text in said[name]] == [role]

    roles, listed = packer.stats(tmp_path / "packed")["roles"], cli("inspect", cwd=tmp_path).stdout
    assert list(roles) == ["markup", "user", "reasoning", "call", "reply", "tool"]
    packer.report(tmp_path / "packed", out=tmp_path / "report.html")
    printed, page = " ".join(cli("stats", cwd=tmp_path).stdout.split()), (tmp_path / "report.html").read_text()
    for role in ("reasoning", "call", "reply"):
        tokens = sum(stretch["end"] - stretch["start"] for stretch in view["stretches"] if stretch["role"] == role)
        assert roles[role] == {"tokens": tokens, "trained_tokens": tokens, "weight": tokens}
        assert f"{role} {tokens} {tokens} " in printed
        assert re.search(f'trained  {role} +"', listed) and f'data-role="{role}"' in page


def test_stats_find_samples_with_very_little_loss(tmp_path):
    tokenized(tmp_path, [chat(user("long " * 300), assistant("A")), RECORDS[0]])
    assert cli_json("stats", cwd=tmp_path)["audit"]["low_loss"]["examples"] == [0]


@pytest.mark.parametrize("name", ["moss.jsonl", "chat.jsonl"])
def test_stats_predict_the_cost_of_one_sample_a_turn(name, tmp_path):
    packer.tokenize(SAMPLES / name, out=tmp_path / "whole", split_turns=False)
    predicted = cli_json("stats", tmp_path / "whole")["turns"]
    packer.tokenize(SAMPLES / name, out=tmp_path / "split", split_turns=True)
    lengths = [len(sample["input_ids"]) for sample in read_samples(tmp_path / "split")]
    flops = sum(6 * 576 * length + length**2 for length in lengths)
    assert predicted["one_a_turn"] == {"samples": len(lengths), "tokens": sum(lengths), "flops": flops}
    assert cli_json("stats", tmp_path / "split")["turns"] == predicted


def test_stats_give_the_loss_on_the_humans_words_and_the_flag(tmp_path):
    _, (sample,) = tokenized(tmp_path, [moss(("one two three", "None", "None", "None", "A"))])
    human = len(load_tokenizer(SMOL).encode(" one two three<eoh>"))
    share = 100 * human / sum(label != -100 for label in labels_of(sample))
    assert (
        f"{share:.1f}% of the trained tokens. `--train-on assistant` turns that off."
        in cli("stats", cwd=tmp_path).stdout
    )
