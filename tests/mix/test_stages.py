"""Drop, decontaminate, hold out, mix, balance and check."""

import json
import random
from collections import Counter

import pytest

import packer
from packer import PackerError
from tests.mix.support import built, chats, places, rejected, sentence, write_recipe
from tests.support import (
    assistant,
    chat,
    labels_of,
    moss,
    read_samples,
    read_shards,
    rollout,
    text_of,
    user,
    write_jsonl,
)


def shares_in_the_shards(part):
    """Counted from the labels that a trainer would get."""
    samples, trained = read_samples(part), Counter()
    for row in (row for shard in read_shards(part) for row in shard):
        start = 0
        for number, length in zip(row["sample_ids"], row["seq_lengths"], strict=True):
            trained[samples[number]["source"]] += sum(label != -100 for label in row["labels"][start : start + length])
            start += length
    return {source: count / trained.total() for source, count in trained.items()}


def test_planted_records_are_dropped_with_what_they_matched(tmp_path):
    rng, sound = random.Random(1), chats(20)
    long = chat(user(sentence(rng, 20)), assistant(sentence(rng, 200)))
    near = chat(long["messages"][0], assistant(long["messages"][1]["content"].upper() + " Bye!"))
    question = "Tom has 3 red boxes with 14 apples each, and sells half of them. How many apples remain?"
    planted = {
        "duplicate": sound[4],
        "near_duplicate": near,
        "empty_answer": chat(user("Say nothing."), assistant(" ", weight=1)),
        "repetition": chat(user("Go on."), assistant("I will say it again and again. " * 30)),
        "contaminated": chat(user(f"Please help. {question.upper()} Thanks!"), assistant("21")),
    }
    write_jsonl(
        tmp_path / "test.jsonl", [{"question": "What is the colour of the sky on Mars?"}, {"question": question}]
    )
    sources = {"a": [*sound, long], "b": list(planted.values())}
    result = built(tmp_path, sources, drop=list(planted)[:4], decontaminate=["test.jsonl"])
    gone = rejected(tmp_path / "out")
    assert [(place, entry["reason"]) for place, entry in gone.items()] == [
        (("b.jsonl", line), reason) for line, reason in enumerate(planted, 1)
    ]
    matched = [tuple(entry["matched"].values()) for entry in gone.values() if "matched" in entry]
    assert matched == [("a.jsonl", 5), ("a.jsonl", 21), ("test.jsonl", 2)]
    assert result["warnings"][-1].startswith("b: none of its records is trained on")


QUESTION = "Which river flows through the old town of Prague?"


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": QUESTION}, {}),
        ({"question": QUESTION, "answer": [1, {}], "label": 0, "image": "a.png"}, {}),
        (chat(user(QUESTION)), {}),
        ([user(QUESTION), assistant("The Vltava.")], {}),
        ({"text": QUESTION}, {}),
        (moss((QUESTION, "None", "None", "None", "The Vltava.")), {}),
        ({"item": {"stem": QUESTION}}, {"columns": {"prompt": "item.stem"}}),
    ],
)
def test_a_test_set_is_read_like_any_data_and_needs_no_answers(record, options, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [record])
    data = [*chats(2), chat(user(QUESTION), assistant("No idea."))]
    result = built(tmp_path, {"a": data}, decontaminate=[{"path": "test.jsonl", **options}])
    assert result["sources"]["a"]["dropped"] == {"contaminated": 1}


def test_a_test_question_that_cannot_be_looked_for_is_never_passed_over_in_silence(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"question": QUESTION}, {"number": 5}])
    with pytest.raises(PackerError, match=r"test\.jsonl:2: "):
        built(tmp_path, {"a": chats(2)}, decontaminate="test.jsonl")


def test_no_question_is_on_both_sides_and_a_new_source_moves_no_sample(tmp_path):
    first = chats(200)
    built(tmp_path, {"a": first}, validation=0.25)
    before = places(tmp_path / "out/validation")
    assert 30 < len(before) < 70

    again = [chat(user(record["messages"][0]["content"].upper() + "?"), assistant("Other.")) for record in first]
    built(tmp_path, {"b": {"data": again, "system": "Be brief."}, "a": first}, validation=0.25)
    lines = {line for _, line in before}
    assert set(places(tmp_path / "out/validation")) == {
        (name, line) for name in ("a.jsonl", "b.jsonl") for line in lines
    }


def test_the_mixture_is_the_largest_that_meets_the_shares_in_trained_tokens(tmp_path):
    sources = {
        "a": {"data": chats(60), "share": 0.3, "repeat": 2.5},
        "b": {"data": chats(400, 1), "share": 0.5},
        "c": {"data": chats(90, 2), "share": 0.2, "repeat": 3, "limit": 70},
    }
    result = built(tmp_path, sources, balance={"dp": 2})
    assert result["ok"] and result["limited_by"] == "a" and not result["warnings"]
    for name, share in shares_in_the_shards(tmp_path / "out/train").items():
        assert share == result["sources"][name[0]]["share"] == pytest.approx(sources[name[0]]["share"], abs=0.002)
    times = Counter((source[0], count) for (source, _), count in places(tmp_path / "out/train").items())
    assert set(times) == {("a", 2), ("a", 3), ("b", 1), ("c", 1), ("c", 2)} and times["a", 2] == times["a", 3] == 30
    assert result["sources"]["a"]["repeat"] == 2.5 and result["sources"]["c"]["dropped"] == {"limit": 20}
    assert packer.stats(tmp_path / "out/train")["audit"]["duplicate"]["samples"] == 0


def test_limit_and_repeat_need_no_shares_and_are_no_rejections(tmp_path):
    sources = {"a": {"data": chats(40), "limit": 10, "repeat": 2}, "b": {"data": chats(40, 1), "repeat": 0.25}}
    result = built(tmp_path, sources, check={"max_rejected": 0, "fail_on": ["duplicate", "near_duplicate"]})
    figures = [(source["samples"], source["dropped"]) for source in result["sources"].values()]
    assert result["ok"] and figures == [(20, {"limit": 30}), (10, {"repeat": 30})]
    picked = set(places(tmp_path / "out/train"))
    built(tmp_path, sources, seed=1)
    assert set(places(tmp_path / "out/train")) != picked


def test_shares_that_cannot_be_met_are_reported(tmp_path):
    sources = {"a": {"data": chats(1), "share": 9}, "b": {"data": chats(1, 1), "share": 1}}
    first, second, *_ = built(tmp_path, sources)["warnings"]
    assert "add up to 10" in first and "and not 90.0%" in second
    sources["b"]["data"] = chats(1)
    with pytest.raises(PackerError, match=r"`sources.b` has too few records left for its share \(1 duplicate\)"):
        built(tmp_path, sources, drop="duplicate")
    with pytest.raises(PackerError, match=r"no record is left to train on \(1 held out\)"):
        built(tmp_path, {"a": chats(1)}, validation=0.9999)


def test_the_samples_of_a_record_stay_together(tmp_path):
    rng = random.Random(0)
    turns = [chat(*a["messages"], user("More."), assistant("No.")) for a in chats(30)]
    texts = [{"text": sentence(rng, 150)} for _ in range(30)]
    sources = {
        "turns": {"data": turns, "split_turns": True, "repeat": 1.5},
        "texts": {"data": texts, "max_length": 64, "limit": 10},
    }
    result = built(tmp_path, sources, validation=0.3, drop=["near_duplicate"])
    assert result["ok"] and result["sources"]["turns"]["dropped"] == {}
    assert packer.check(tmp_path / "out/validation", max_spread=1000, max_idle=1000)["ok"]
    for part, counts in (("train", {2, 4}), ("validation", {2})):
        assert {
            count for (name, _), count in places(tmp_path / "out" / part).items() if name == "turns.jsonl"
        } == counts


def test_a_group_is_dropped_held_out_and_repeated_whole(tmp_path):
    def groups(seed):
        answers = iter(chats(90, seed + 10))
        return [
            chat(first["messages"][0], next(answers)["messages"][1], group=number)
            for number, first in enumerate(chats(30, seed))
            for _ in range(3)
        ]

    a, b = groups(0), groups(1)  # both number their groups from 0
    a[1] = a[0]  # two equal rollouts are no duplicate
    a[3]["messages"][1] = assistant("", weight=1)
    a[6] = {"messages": 5, "group": 2}
    sources = {"a": {"data": a, "repeat": 2, "skip_invalid": True}, "b": {"data": b, "limit": 31}}
    balance = {"dp": 2, "batch_size": 6, "group_by": "group", "drop_incomplete": True}
    keys = {"keep": "group", "drop": ["duplicate", "empty_answer"], "validation": 0.2, "balance": balance}
    result = built(tmp_path, sources, **keys, check={"max_idle": 100, "max_spread": 1000})
    assert result["ok"] and not result["train"]["dropped"] and result["sources"]["b"]["kept"] == 30
    assert result["sources"]["a"]["dropped"] == {"malformed": 1, "empty_answer": 1, "incomplete_group": 4}
    for part, expected in (("train", {"a.jsonl": 6, "b.jsonl": 3}), ("validation", {"a.jsonl": 3, "b.jsonl": 3})):
        sizes = Counter((sample["source"], sample["group"]) for sample in read_samples(tmp_path / "out" / part))
        assert {(source, size) for (source, _), size in sizes.items()} == set(expected.items())


def test_all_sources_get_one_markup_and_one_tokenizer(tmp_path):
    sources = {"a": [moss(("Hi", "None", "None", "None", "Ho"))], "b": [chat(user("Hi"), assistant("Hu"))]}
    built(tmp_path, sources)
    assert all("<|im_start|>user\nHi<|im_end|>" in text_of(sample) for sample in read_samples(tmp_path / "out/train"))

    result = built(tmp_path, sources, chat_template="moss", add_tokens=True)
    eom = json.loads((tmp_path / "out/train/tokenizer/tokenizer.json").read_text())["added_tokens"][-1]
    assert eom["content"] == "<eom>" and "<eom>" in result["added_tokens"]
    assert all(eom["id"] in labels_of(sample) for sample in read_samples(tmp_path / "out/train"))


def test_sources_may_keep_different_fields(tmp_path):
    sources = {
        "a": {"data": chats(2, score=1, tags=["x"]), "keep": ["score", "tags"]},
        "b": {"data": chats(2, 1, score=0.5, copy=True), "keep": ["copy", "score"]},
        "c": [rollout(10)],
    }
    assert built(tmp_path, sources)["ok"]
    found = [(sample["score"], sample["tags"], sample["copy"]) for sample in read_samples(tmp_path / "out/train")]
    assert found == [(1.0, ["x"], None)] * 2 + [(0.5, None, True)] * 2 + [(None, None, None)]
    for target in ("trl", "datasets", "jsonl"):
        assert packer.export(tmp_path / "out/train", to=target, out=tmp_path / target)["rows"]

    sources["b"]["data"] = chats(2, 1, score="high", copy=True)
    with pytest.raises(PackerError, match="b keeps a field in another type"):
        built(tmp_path, sources)


def test_a_validation_part_too_small_for_the_ranks_gets_one_shard(tmp_path):
    result = built(tmp_path, {"a": chats(100)}, validation=0.04, balance={"dp": 16, "max_tokens": 512})
    assert 0 < result["validation"]["samples"] == result["sources"]["a"]["held_out"] < 16
    assert "so it has one shard" in result["warnings"][0] and packer.check(tmp_path / "out/validation")["ok"]


def test_a_failed_check_names_the_published_files_and_leaves_them_to_inspect(tmp_path):
    data = [*chats(8), chats(1)[0], chat(user("Hi"), assistant("", weight=1)), {"messages": []}]
    check = {"max_rejected": 5, "fail_on": ["duplicate", "empty_answer", "repetition"]}
    result = built(tmp_path, {"a": {"data": data, "skip_invalid": True}}, check=check)
    assert not result["ok"] and [failure["rule"] for failure in result["failures"]] == [
        "max_rejected",
        "fail_on",
        "fail_on",
    ]
    assert "1 record has the warning duplicate, such as a.jsonl:9" in result["failures"][1]["detail"]
    assert result["failures"][0]["file"] == str(tmp_path / "out/train/rejected.jsonl")
    assert built(tmp_path, {"a": data[:-1]}, check={"fail_on": check["fail_on"]}, drop=check["fail_on"])["ok"]


def test_a_mixture_of_real_files_meets_its_shares(real_data, tokenizer_named, tmp_path):
    shares = {
        "glaive_toolcall_en_demo.json": 0.35,
        "moss_files": 0.1,
        "dummy_conversation.json": 0.15,
        "gsm8k_test.jsonl": 0.4,
    }
    sources = {name: {"path": str(real_data / name), "share": share} for name, share in shares.items()}
    sources["moss_files"]["repeat"] = sources["dummy_conversation.json"]["repeat"] = 3
    keys = {"drop": ["duplicate", "empty_answer", "repetition"], "validation": 0.02, "max_length": 4096}
    result = built(tmp_path, sources, tokenizer=tokenizer_named("qwen"), balance={"dp": 4, "max_tokens": 4096}, **keys)
    assert result["ok"] and result["sources"]["glaive_toolcall_en_demo.json"]["dropped"]["duplicate"] >= 35
    found = shares_in_the_shards(tmp_path / "out/train")
    for name, share in shares.items():
        assert sum(part for source, part in found.items() if name in source) == pytest.approx(share, abs=0.005)


def test_a_gate_on_a_warning_that_given_ids_cannot_show_fails(tmp_path):
    sources = {"text": chats(4), "ids": [rollout(9), rollout(12)]}
    (failure,) = built(tmp_path, sources, check={"fail_on": ["no_stop_token", "duplicate"]})["failures"]
    assert failure["detail"].startswith("no_stop_token could not be checked")


def in_groups(size, count, seed):
    return [record | {"g": number // size} for number, record in enumerate(chats(size * count, seed))]


def test_each_source_has_a_group_size_of_its_own(tmp_path):
    sources = {"small": in_groups(2, 4, 1)[:-1], "large": in_groups(4, 9, 2)}
    balance = {"group_by": "g", "drop_incomplete": True}
    result = built(tmp_path, sources, keep=["g"], balance=balance | {"max_tokens": 4096})
    assert [source["dropped"] for source in result["sources"].values()] == [{"incomplete_group": 1}, {}]
    assert result["train"]["samples"] == 6 + 36
    with pytest.raises(PackerError, match="of the source small has 2 samples where most have 4"):
        built(tmp_path, sources, keep=["g"], balance=balance | {"batch_size": 4})


def test_a_group_is_known_as_incomplete_however_few_a_limit_leaves(tmp_path):
    data = [record for number, record in enumerate(in_groups(4, 9, 1)) if number not in (0, 4, 8, 12)]
    balance = {"group_by": "g", "drop_incomplete": True, "max_tokens": 4096}
    for seed in range(4):
        result = built(tmp_path, {"a": {"data": data, "limit": 4}}, keep=["g"], balance=balance, seed=seed)
        assert result["train"]["samples"] == 4


def test_an_incomplete_group_is_refused_whichever_part_it_would_go_to(tmp_path):
    sources, balance = {"a": in_groups(2, 6, 1)[1:]}, {"group_by": "g", "max_tokens": 4096}
    for seed in range(4):
        keys = {"keep": ["g"], "validation": {"share": 0.5, "seed": seed}}
        with pytest.raises(PackerError, match=r"(?s)incomplete group of a.jsonl:1: .*`drop_incomplete: true`"):
            built(tmp_path, sources, **keys, balance=balance)
    result = built(tmp_path, sources, **keys, balance=balance | {"drop_incomplete": True})
    assert result["sources"]["a"]["dropped"] == {"incomplete_group": 1}


def test_records_that_only_share_an_instruction_are_kept_beside_near_copies_that_are_not(tmp_path):
    rng = random.Random(0)
    instruction, answer = sentence(rng, 150), sentence(rng, 150)
    sources = {
        "copies": [chat(user("Tell me a story."), assistant(f"{answer} {number}")) for number in range(20)],
        "tasks": [chat(user(f"{instruction} {sentence(rng, 9)}"), assistant("Yes.")) for _ in range(20)],
    }
    result = built(tmp_path, sources, drop="near_duplicate", check={"fail_on": "near_duplicate"})
    assert [source["dropped"] for source in result["sources"].values()] == [{"near_duplicate": 19}, {}]
    assert result["ok"] and packer.check(tmp_path / "out/train", fail_on="near_duplicate")["ok"]


def test_a_resumed_recipe_that_lost_its_groups_is_told_to_keep_them(tmp_path):
    sources = {"a": {"data": in_groups(2, 12, 1), "repeat": 1.5}}
    built(tmp_path, sources, keep=["g"], balance={"group_by": "g", "batch_size": 4})
    with pytest.raises(PackerError, match="Keep its `group_by`"):
        built(tmp_path, sources, keep=["g"], balance={"from_step": 2})
    assert built(tmp_path, sources, keep=["g"], balance={"group_by": "g", "from_step": 2})["ok"]


def test_check_finds_the_duplicates_of_two_sources_that_read_one_file(tmp_path):
    path = str(write_jsonl(tmp_path / "data.jsonl", chats(5)))
    recipe = write_recipe(tmp_path, {"a": {"path": path, "repeat": 2}, "b": {"path": path}})
    packer.build(recipe, out=tmp_path / "out", workers=1)
    found = packer.check(tmp_path / "out/train", fail_on="near_duplicate")["findings"]
    assert found["duplicate"]["samples"] == found["near_duplicate"]["samples"] == 5
