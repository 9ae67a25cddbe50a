"""--share-prefixes. Each plan is unfolded here the slow and obvious way, and held against tokens/."""

import random
import shutil
from collections import defaultdict
from itertools import chain
from os.path import commonprefix
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packer
from packer.audit.check import check_rules
from packer.errors import PackerError, UsageError
from packer.options import Gates
from packer.plan import planner, prefixes
from tests.audit.test_check import rewrite
from tests.promises.record import RELEASED
from tests.real_tokenizers import TEMPLATES
from tests.support import (
    SAMPLES,
    assistant,
    chat,
    cli,
    labels_of,
    read_samples,
    read_shards,
    system,
    tokenized,
    user,
    write_jsonl,
)

TINY = RELEASED / "tiny"


def sample(prompt, answer, **more):
    return {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer), **more}


def shared(out, **options):
    """Balance, and assert all that holds of any plan. Returns the summary."""
    summary = packer.balance(out, share_prefixes=True, **options)
    samples, loads, saved = read_samples(out), [], 0
    for rows in read_shards(out):
        for row in rows:
            before, start = [], 0
            for number, count, own in zip(row["sample_ids"], row["shared_lengths"], row["seq_lengths"], strict=True):
                ids, labels = samples[number]["input_ids"], labels_of(samples[number])
                assert count <= len(before) and before[:count] + row["input_ids"][start : start + own] == ids
                assert [-100] * count + row["labels"][start : start + own] == labels and labels[count] == -100
                before, start, saved = ids, start + own, saved + count
            assert start == len(row["input_ids"]) <= options.get("max_tokens", start)
        loads.append(sum(len(row["input_ids"]) for row in rows))
    assert (summary["rank_tokens"], summary["saved_tokens"]) == (loads, saved)
    checked = check_rules(out, Gates(max_idle=10_000, max_spread=10**9))
    assert not checked.failures and checked.figures["idle_percent"] == summary["idle_percent"]
    return summary


def steps_of(out):
    steps = defaultdict(set)
    for row in (row for rows in read_shards(out) for row in rows):
        steps[row["step"]].update(row["sample_ids"])
    return steps


@pytest.fixture(scope="module")
def tools_once(tmp_path_factory):
    """Half of the samples start with one of three lists of tools. The first two lists start alike."""
    draw, folder = random.Random(0), tmp_path_factory.mktemp("tools")

    def ids(least, most):
        return draw.choices(range(10, 250), k=draw.randint(least, most))

    start = ids(50, 50)
    lists = [start + ids(150, 150), start + ids(100, 100), ids(200, 200), [], [], []]
    tokenized(folder, [sample(draw.choice(lists) + ids(3, 20), ids(2, 60)) for _ in range(1024)], tokenizer=TINY)
    return folder / "packed"


@pytest.fixture
def tools(tools_once, tmp_path):
    return shutil.copytree(tools_once, tmp_path / "packed")


@pytest.fixture
def turns(tmp_path):
    messages = [[(user(f"{n} and {turn}?"), assistant("so" * turn + "!")) for turn in range(4)] for n in range(40)]
    records = [chat(*chain(*its[: 1 + n % 4])) for n, its in enumerate(messages)]
    (tmp_path / "turns").mkdir()
    tokenized(tmp_path / "turns", records, tokenizer=TINY, split_turns=True)
    return tmp_path / "turns" / "packed"


@st.composite
def alike(draw):
    """Samples of two kinds of token, among them copies and prefixes of each other, with loss anywhere."""
    records, stems = [], [[10, 10]]
    for _ in range(draw(st.integers(1, 24))):
        stem = draw(st.sampled_from(stems))
        ids = stem[: draw(st.integers(2, 40))] + draw(st.lists(st.integers(10, 11), max_size=20))
        mask = [0] * draw(st.integers(1, len(ids) - 1)) + [1] + draw(st.lists(st.sampled_from([0, 1]), max_size=8))
        records.append({"input_ids": ids, "loss_mask": (mask + [1] * len(ids))[: len(ids)]})
        stems.append(ids)
    return records


@patch("packer.plan.balance.advice", lambda *_: "")  # which would plan each uneven case many times
@settings(max_examples=20)
@given(alike(), st.data())
def test_rows_unfold_to_their_samples(tmp_path_factory, records, data):
    folder, longest = tmp_path_factory.mktemp("alike"), max(len(record["input_ids"]) for record in records)
    tokenized(folder, records, tokenizer=TINY, workers=1)
    batch, cap = {"batch_size": data.draw(st.integers(1, 6))}, {"max_tokens": longest + data.draw(st.integers(0, 40))}
    for caps in batch, cap, batch | cap:
        options = caps | {"dp": data.draw(st.integers(1, 3)), "drop_last": data.draw(st.booleans())}
        options |= {"cost": data.draw(st.sampled_from(["tokens", "flops"])), "hidden_size": 4}
        try:
            shared(folder / "packed", **options)
        except PackerError as error:
            if "leaves nothing" not in str(error):  # fewer tokens may not fill a step
                with pytest.raises(PackerError):
                    packer.balance(folder / "packed", **options)


def test_a_row_shares_all_that_its_neighbours_have_in_common(tools):
    shared(tools, dp=2, batch_size=16)
    samples, most, taken = read_samples(tools), 0, 0
    for row in read_shards(tools)[0]:
        ids = sorted(samples[number]["input_ids"] for number in row["sample_ids"])
        most += sum(len(commonprefix(ids[at - 1 : at + 1])) for at in range(1, len(ids)))  # noqa: RUF071
        taken += sum(row["shared_lengths"])
    assert taken >= 0.995 * most > 0


def test_rows_are_right_if_every_hash_collides(tools, monkeypatch):
    monkeypatch.setattr(prefixes, "_keys", lambda batch, limits, wanted: np.zeros(wanted.sum(), "S1"))
    assert shared(tools, dp=2, batch_size=8)["saved_tokens"] > 0


@pytest.mark.parametrize("cost", ["tokens", "flops"])
@pytest.mark.parametrize("caps", [{"batch_size": 32}, {"max_tokens": 1500}], ids=str)
def test_what_is_computed_is_even_between_eight_ranks(tools, caps, cost):
    summary = shared(tools, dp=8, cost=cost, hidden_size=256, **caps)
    assert summary["idle_percent"][cost] < 0.5 and summary["saved_percent"] > 50


@pytest.mark.parametrize("cost", ["tokens", "flops"])
def test_with_both_caps_the_prefixes_that_cuts_repeat_are_evened_out_too(tools, cost):
    summary = shared(tools, dp=8, batch_size=32, max_tokens=900, cost=cost, hidden_size=256)
    assert summary["rows"] > 8 * summary["steps"] and summary["idle_percent"][cost] < 2.5
    assert summary["saved_percent"] > 50


def test_under_max_tokens_a_step_is_full_and_a_random_draw(tools, monkeypatch):
    monkeypatch.setattr(planner, "BLOCK_ITEMS", 300)
    assert shared(tools, dp=4, max_tokens=800, epochs=2)["fill_percent"] > 92
    has_tools = np.array([sample["no_loss_spans"][0][1] > 100 for sample in read_samples(tools)])
    assert all(0.2 < has_tools[list(step)].mean() < 0.8 for step in steps_of(tools).values())


def test_with_batch_size_each_step_has_the_samples_that_it_has_without_sharing(tools):
    packer.balance(tools, dp=4, batch_size=12, epochs=2)
    plain = steps_of(tools)
    shared(tools, dp=4, batch_size=12, epochs=2)
    assert steps_of(tools) == plain


@pytest.mark.parametrize(("caps", "parted_a_step"), [({"batch_size": 6}, 1), ({"max_tokens": 400}, 0)], ids=str)
def test_the_turns_of_a_record_stay_in_one_step_unless_it_ends_between_them(turns, caps, parted_a_step):
    assert shared(turns, dp=2, **caps)["saved_percent"] > 25
    lines, steps = [sample["line"] for sample in read_samples(turns)], steps_of(turns).values()
    assert sum(len({lines[number] for number in step}) for step in steps) <= 40 + parted_a_step * len(steps)


@pytest.mark.parametrize("options", [{"dp": 2, "max_tokens": 100}, {"dp": 50, "max_tokens": 400}], ids=str)
def test_a_record_is_parted_if_it_is_too_long_or_the_ranks_are_too_many(turns, options):
    longest = max(len(sample["input_ids"]) for sample in read_samples(turns))
    assert shared(turns, **options | {"max_tokens": max(longest, options["max_tokens"])})["samples"] == 100


@pytest.mark.parametrize("caps", [{"batch_size": 6}, {"max_tokens": 400}], ids=str)
def test_a_resumed_run_goes_on_sharing(turns, caps):
    shared(turns, dp=2, epochs=2, **caps)
    before = steps_of(turns)
    assert packer.balance(turns, dp=1, from_step=3, batch_size=12)["saved_tokens"] > 0
    assert packer.check(turns)["ok"]
    if "batch_size" in caps:
        assert steps_of(turns) == {step: samples for step, samples in before.items() if step >= 3}


def test_a_group_or_a_pair_fits_if_what_it_computes_does(tmp_path):
    records = [sample([10 + n // 4] * 50, [100 + n] * 5, group=n // 4) for n in range(16)]
    tokenized(tmp_path, records, tokenizer=TINY, keep=["group"])
    computed = 55 + 3 * 6
    assert shared(tmp_path / "packed", dp=2, max_tokens=computed, group_by="group")["fill_percent"] == 100
    assert shared(tmp_path / "packed", dp=2, max_tokens=computed - 1, batch_size=4, group_by="group")["rows"] == 8
    with pytest.raises(PackerError, match=f"raise --max-tokens to {computed}"):
        shared(tmp_path / "packed", dp=2, max_tokens=computed - 1, group_by="group")

    pairs = [{"prompt": f"{n} " + "why " * 30, "chosen": "yes", "rejected": "no"} for n in range(4)]
    _, samples = tokenized(tmp_path, pairs, tokenizer=TINY, task="dpo")
    assert shared(tmp_path / "packed", dp=2, max_tokens=len(samples[0]["input_ids"]) + 10)["rows"] == 4


def test_weights_stay_with_their_tokens_and_a_kept_field_keeps_its_name(tmp_path):
    records = [
        chat(system("Be kind."), user("Hi"), assistant(f"{n}", weight=n + 2), shared_lengths=7) for n in range(2)
    ]
    tokenized(tmp_path, records, tokenizer=TINY, keep=["shared_lengths"])
    packer.balance(tmp_path / "packed", dp=1, share_prefixes=True)
    ((row,),) = read_shards(tmp_path / "packed")
    assert row["shared_lengths"] == [7, 7] and row["shared_lengths_"][1] > 0 and packer.check(tmp_path / "packed")["ok"]
    assert [weight > 1 for weight in row["loss_weights"]] == [label != -100 for label in row["labels"]]


def take_one_more(rows):
    """The ids still unfold rightly, but nothing predicts the first trained token."""
    row = rows[0]
    row["shared_lengths"][1] += 1
    row["seq_lengths"][1] -= 1
    del row["input_ids"][row["seq_lengths"][0]], row["labels"][row["seq_lengths"][0]]


def take_from_the_row_before(rows):
    row = rows[1]
    row["shared_lengths"][0], row["seq_lengths"][0] = 1, row["seq_lengths"][0] - 1
    del row["input_ids"][0], row["labels"][0]


def name_another_prompt(rows):
    rows[0]["sample_ids"][1], rows[1]["sample_ids"][1] = rows[1]["sample_ids"][1], rows[0]["sample_ids"][1]


@pytest.mark.parametrize(
    ("damage", "column"),
    [(take_one_more, "labels"), (take_from_the_row_before, "shared_lengths"), (name_another_prompt, "input_ids")],
)
def test_check_finds_a_row_that_does_not_unfold(damage, column, tmp_path):
    records = [sample([10, 20 + n // 2, 30], [40, 41], group=n // 2) for n in range(4)]
    tokenized(tmp_path, records, tokenizer=TINY, keep=["group"])
    shared(tmp_path / "packed", dp=1, batch_size=2, group_by="group")
    rewrite(tmp_path / "packed" / "shards" / "rank-00000.arrow", damage)
    (failure,) = packer.check(tmp_path / "packed")["failures"]
    assert failure["rule"] == "rows" and f"its {column} do not match" in failure["detail"]


def test_balance_names_the_flag_only_where_it_saves_much(tools, turns, tmp_path):
    for out in tools, turns:
        promised = packer.balance(out, dp=1, batch_size=16)["would_save_percent"]
        assert promised == pytest.approx(shared(out, dp=1, batch_size=16)["saved_percent"], abs=6)
    assert "--share-prefixes would save" in cli("balance", turns, "--dp", 1).stdout
    assert "--share-prefixes" not in cli("balance", turns, "--dp", 1, "--pad-to", 2).stdout
    tokenized(tmp_path, [sample([n] * 9, [n] * 9) for n in range(10, 30)], tokenizer=TINY)
    assert "--share-prefixes" not in cli("balance", tmp_path / "packed", "--dp", 1).stdout


def test_the_summary_the_report_and_inspect_say_what_is_shared(turns, tmp_path):
    saved = f"{shared(turns, dp=1)['saved_tokens']:,} tokens"
    assert saved in cli("balance", turns, "--dp", 1, "--share-prefixes").stdout
    packer.report(turns, out=tmp_path / "report.html")
    assert f"Shared prefixes save {saved}" in (tmp_path / "report.html").read_text()
    row, shown = read_shards(turns)[0][0], packer.inspect(turns, rank=0, step=0)["samples"]
    assert [view["shared"] for view in shown] == row["shared_lengths"]
    assert f"its first {row['shared_lengths'][1]} tokens" in cli("inspect", turns, "--rank", 0, "--step", 0).stdout


def test_padding_is_refused_and_the_way_out_works(turns):
    packer.balance(turns, dp=1, pad_to=4)
    with pytest.raises(UsageError, match="--pad-to 1"):
        packer.balance(turns, dp=1, from_step=1, share_prefixes=True)
    shared(turns, dp=1, from_step=1, pad_to=1)


def test_init_shares_prefixes_where_the_records_repeat_them(tmp_path):
    turns = [(user(f"{n}?"), assistant("So.")) for n in range(9)]
    same = write_jsonl(tmp_path / "same.jsonl", [chat(system("Be kind."), *turn) for turn in turns])
    other = write_jsonl(tmp_path / "other.jsonl", [chat(*turn) for turn in turns])
    for data, shares in (SAMPLES / "pairs.jsonl", True), (same, True), (other, False):
        recipe = tmp_path / f"{data.stem}.yaml"
        packer.init([str(data)], out=recipe, tokenizer=str(TINY))
        assert ("saved_tokens" in packer.build(recipe, out=tmp_path / data.stem)["train"]) == shares


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [
        ("dpo_en_demo.json", {"task": "dpo"}, 26),
        ("glaive_toolcall_en_demo.json", {"split_turns": True}, 33),
        ("drone_training.jsonl", {}, 88),
    ],
)
def test_the_savings_on_real_data(name, options, least, real_data, tokenizer_named, tmp_path):
    qwen3 = {"tokenizer": tokenizer_named("qwen"), "chat_template": TEMPLATES / "qwen3.jinja"}
    packer.tokenize(real_data / name, out=tmp_path / "packed", max_length=4096, skip_invalid=True, **qwen3, **options)
    assert shared(tmp_path / "packed", dp=2, max_tokens=8192)["saved_percent"] >= least
