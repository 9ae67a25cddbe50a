"""Budgets, phases, and a run whose mixture changes. What the steps train is counted from the shards' own rows."""

import random
import re
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packer
from packer.errors import PackerError
from packer.mix.choose import Supply
from packer.store.shards import ShardsFolder
from packer.train.order import Position, position_in, state_of, steps_of_epoch
from tests.mix.support import built, chats, places, sentence
from tests.support import assistant, chat, cli, contents, labels_of, read_samples, read_shards, user

BALANCE = {"dp": 2, "batch_size": 4}
LENIENT = {"check": {"max_idle": 100, "max_spread": 10**6}}


def dialogues(count, seed):
    rng = random.Random(seed)
    return [chat(*(say(sentence(rng, 5)) for say in [user, assistant] * 3)) for _ in range(count * 2 // 3)]


def pairs(count, seed):
    rng = random.Random(seed)
    return [{key: sentence(rng, 5) for key in ("prompt", "chosen", "rejected")} for _ in range(count)]


def groups(count, seed):
    return [record | {"g": number // 2} for number, record in enumerate(chats(count, seed))]


def trained(folder, first=0, end=10**9):
    """Of each sample in these steps: its source, its trained tokens, and what it is."""
    samples = read_samples(folder / "out/train")
    return [
        (source, sum(label != -100 for label in labels_of(its)), (source, its["line"], tuple(its["input_ids"])))
        for shard in read_shards(folder / "out/train")
        for row in shard
        if first <= row["step"] < end
        for source, its in zip(row["sources"], (samples[number] for number in row["sample_ids"]), strict=True)
    ]


def assert_meets(samples, budget, **shares):
    total = sum(tokens for _, tokens, _ in samples)
    assert 0.99 * budget <= total <= budget
    for name, share in shares.items():
        assert abs(sum(tokens for source, tokens, _ in samples if source == name) / total - share) <= 0.005


def times(samples):
    return Counter(sample for _, _, sample in samples)


KINDS = {
    "plain": (chats, {}, BALANCE),
    "packed": (chats, {"weights": {"reply": 0.5}}, {"dp": 2, "max_tokens": 400}),
    "turns": (dialogues, {"split_turns": True}, BALANCE),
    "pairs": (pairs, {"task": "dpo"}, BALANCE),
    "groups": (groups, {"keep": ["g"]}, BALANCE | {"group_by": "g"}),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_phases_are_met_and_a_run_takes_other_shares_and_a_new_source(kind, tmp_path):
    make, keys, balance = KINDS[kind]
    sources = {"a": {"data": make(600, 1), "share": 0.8}, "b": {"data": make(100, 2), "share": 0.2, "repeat": 5}}
    keys = keys | LENIENT | {"validation": 0.1}
    phases = [{"tokens": "6k"}, {"tokens": 6000, "shares": {"b": 0.9, "a": 0.1}}]
    result = built(tmp_path, sources, **keys, phases=phases, balance=balance)
    start = result["phases"][1]["first_step"]
    assert result["ok"] and not result["warnings"]
    assert_meets(trained(tmp_path, end=start), 6000, a=0.8, b=0.2)
    assert_meets(trained(tmp_path, start), 6000, a=0.1, b=0.9)
    of_b = [count for sample, count in times(trained(tmp_path)).items() if sample[0] == "b"]
    assert 1 < max(of_b) <= min(of_b) + 1
    with pytest.raises(PackerError, match="give the recipe more `tokens`"):
        steps_of_epoch(ShardsFolder(tmp_path / "out/train"), 1)

    sources |= {"a": {"share": 0.1}, "b": {"share": 0, "repeat": 5}, "c": {"data": make(700, 3), "share": 0.9}}
    phases[0]["tokens"], past, first = 12_000, [], 0
    for step in start // 2, start // 2 + 3:
        past += trained(tmp_path, first, step)
        state = state_of(ShardsFolder(tmp_path / "out/train"), None, Position(0, step, 0))
        result = built(tmp_path, sources, **keys, phases=phases, balance=balance | {"from_step": step})
        assert result["ok"] and position_in(ShardsFolder(tmp_path / "out/train"), state) == (0, step, 0)
        start, first = result["phases"][1]["first_step"], step
        left = 12_000 - sum(tokens for _, tokens, _ in past)
        assert_meets(trained(tmp_path, end=start), left, **{name: its["share"] for name, its in sources.items()})
        assert_meets(trained(tmp_path, start), 6000, a=0.1, b=0.9)
        assert all(count <= (5 if sample[0] == "b" else 1) for sample, count in times(past + trained(tmp_path)).items())
        sources |= {"a": {"share": 0.5}, "c": {"share": 0.5, "weight": 2}}
    assert (
        packer.stats(tmp_path / "out/train")["sources"] and packer.check(tmp_path / "out/train", **keys["check"])["ok"]
    )


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=9), st.integers(0, 99))
def test_the_repeat_that_is_named_is_the_least_that_fills(samples, need):
    tokens, done = np.array(samples).T

    def given_with(repeat):
        supply = Supply(Fraction(round(100 * repeat), 100), np.arange(len(tokens)), tokens, done)
        return np.maximum(supply.take(10**6) - done, 0) @ tokens

    repeat = Supply(Fraction(1), np.arange(len(tokens)), tokens, done).repeat_for(need + 1)
    assert given_with(repeat - Fraction(1, 100)) <= need < given_with(repeat)


@pytest.mark.parametrize("shares", [{}, {"share": 0.5}])
@pytest.mark.parametrize(
    "budget", [{"tokens": "0.02M"}, {"phases": [{"tokens": "15k"}, {"tokens": "5k", "shares": {"a": 1}}]}]
)
def test_the_repeats_that_an_error_names_fill_the_budget(budget, shares, tmp_path):
    sources = {"a": {"data": chats(30), **shares}, "b": {"data": chats(50, 1), **shares}}
    with pytest.raises(PackerError, match=r"recipe.yaml:3: `sources.a` cannot fill its part") as error:
        built(tmp_path, sources, **budget)
    for name, repeat in re.findall(r"(\w) `repeat: ([\d.]+)`", str(error.value)):
        sources[name]["repeat"] = float(repeat)
    assert not built(tmp_path, sources, **budget)["warnings"]
    assert_meets(trained(tmp_path), 20_000)


def test_a_budget_that_no_repeat_fills_is_refused_with_both_figures(tmp_path):
    tokens = built(tmp_path, {"a": chats(3)})["sources"]["a"]["trained_tokens"]
    with pytest.raises(PackerError, match=f"to give 2,000,000 trained tokens, and has {tokens}.\n.*lower `tokens`"):
        built(tmp_path, {"a": chats(3)}, tokens="2M")


def test_a_budget_that_whole_records_miss_is_a_warning(tmp_path):
    (warning,) = built(tmp_path, {"a": chats(3)}, tokens=70)["warnings"]
    assert "the budget is missed by" in warning


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": "2 million"}, "a number with k, M or B"),
        ({"tokens": 9, "phases": [{"tokens": 9}]}, "does not go with `phases`"),
        ({"tokens": 9, "balance": {"epochs": 2}}, "give the sources a `repeat`"),
        ({"phases": [{"tokens": 9, "shares": {"b": 1}}]}, "`phases.shares.b` is not a source"),
        ({"phases": [{"tokens": 9, "shares": {"a": 0}}]}, "has no share above 0"),
    ],
)
def test_keys_that_do_not_agree_are_refused(keys, message, tmp_path):
    with pytest.raises(PackerError, match=message):
        built(tmp_path, {"a": []}, **keys)


def test_on_other_ranks_each_step_of_a_changed_run_keeps_its_samples(tmp_path):
    sources = {"a": {"data": chats(150), "share": 0.5}, "b": {"data": chats(99, 1), "share": 0.5, "repeat": 2}}
    keys = LENIENT | {"phases": [{"tokens": 4000}, {"tokens": 2000, "shares": {"b": 1}}]}
    built(tmp_path, sources, **keys, balance={"dp": 4, "batch_size": 3})
    sources["a"]["share"] = 0.9
    end = 2 + built(tmp_path, sources, **keys, balance={"dp": 4, "from_step": 2})["train"]["steps"]
    before = [times(trained(tmp_path, step, step + 1)) for step in range(3, end)]
    assert built(tmp_path, sources, **keys, balance={"dp": 3, "batch_size": 4, "from_step": 3})["ok"]
    assert [times(trained(tmp_path, step, step + 1)) for step in range(3, end)] == before
    with pytest.raises(PackerError, match="build the recipes that the run had"):
        packer.balance(tmp_path / "out/train", dp=2, from_step=1)
    with pytest.raises(PackerError, match="has phases, which run once"):
        packer.balance(tmp_path / "out/train", dp=2, epochs=2)


def test_a_run_changes_where_a_phase_ends_and_when_it_has_finished(tmp_path):
    sources, phases = {"a": chats(200)}, [{"tokens": 1000}, {"tokens": 1000}]
    step = built(tmp_path, sources, phases=phases, balance=BALANCE, **LENIENT)["phases"][1]["first_step"]
    past = trained(tmp_path, end=step)
    for phases[1]["tokens"] in 2000, 4000:
        result = built(tmp_path, sources, phases=phases, balance=BALANCE | {"from_step": step}, **LENIENT)
        past, step = past + trained(tmp_path), step + result["train"]["steps"]
        assert result["ok"] and max(times(past).values()) == 1
        assert_meets(past, 1000 + phases[1]["tokens"])
    with pytest.raises(PackerError, match="leaves nothing to plan"):
        built(tmp_path, sources, tokens=3000, balance=BALANCE | {"from_step": step})


def test_a_new_source_neither_brings_back_a_trained_record_nor_holds_it_out(tmp_path):
    old, rng = chats(60), random.Random(5)
    keys = LENIENT | {"drop": ["duplicate"], "validation": 0.4}
    built(tmp_path, {"a": old}, **keys, balance=BALANCE)
    past = trained(tmp_path, end=3)
    # Each joins the family of an old record, under another opening question.
    joining = [chat(user(sentence(rng, 9)), assistant("Yes."), *record["messages"]) for record in old]
    sources = {"new": old + joining, "a": {}}
    assert built(tmp_path, sources, **keys, balance=BALANCE | {"from_step": 3})["ok"]
    assert not {sample[2] for sample in times(past)} & {sample[2] for sample in times(trained(tmp_path))}
    held_out = {(line - 1) % 60 + 1 for _, line in places(tmp_path / "out/validation")}
    assert held_out and not held_out & {sample[1] for sample in times(past)}


def test_a_new_split_in_mid_run_says_what_the_validation_part_lacks(tmp_path):
    sources, validation = {"a": chats(80)}, {"share": 0.3, "seed": 1}
    whole = built(tmp_path, sources, validation=validation)["sources"]["a"]["held_out"]
    built(tmp_path, sources, validation=0.3, balance=BALANCE, **LENIENT)
    keys = LENIENT | {"balance": BALANCE | {"from_step": 4}}
    assert not built(tmp_path, sources, validation=0.3, **keys)["warnings"]
    result = built(tmp_path, sources, validation=validation, **keys)
    lacking = whole - result["sources"]["a"]["held_out"]
    assert result["warnings"][0].startswith(f"the validation part lacks {lacking} records")


def test_a_change_that_loses_track_of_the_trained_samples_is_refused(tmp_path):
    data, resumed = chats(40), BALANCE | {"from_step": 2}
    built(tmp_path, {"a": data}, balance=BALANCE, **LENIENT)
    before = contents(tmp_path / "out/train")
    for sources in {"b": data}, {"a": data[1:]}, {"a": {"data": data, "train_on": "all"}}:
        with pytest.raises(PackerError, match=r"`sources.a` no longer gives sample \d+ \(a.jsonl:"):
            built(tmp_path, sources, balance=resumed)
    with pytest.raises(PackerError, match="several `epochs`"):
        built(tmp_path, {"a": data, "b": chats(9, 1)}, balance=resumed | {"epochs": 2})
    assert contents(tmp_path / "out/train") == before

    result = built(tmp_path, {"a": data + chats(8, 1)}, balance=resumed, **LENIENT)
    assert result["train"]["samples"] == 48 - 16
    assert re.search(
        r"from step.*\n +1 +2 ", cli("build", "recipe.yaml", "--out", tmp_path / "out", cwd=tmp_path).stdout
    )


def test_a_budget_that_drop_last_cuts_short_gets_a_warning(tmp_path):
    keys = {"tokens": 2000, "balance": {"dp": 4, "batch_size": 16, "drop_last": True}}
    summary = built(tmp_path, {"a": chats(400, 0)}, **keys, **LENIENT)
    in_shards = sum(sample[1] for sample in trained(tmp_path))
    lacking = summary["phases"][0]["trained_tokens"] - in_shards
    assert f"the budget is missed by {lacking:,} tokens, which `drop_last` leaves out." in summary["warnings"]
