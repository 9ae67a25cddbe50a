"""What the commands after tokenize do with preference data."""

import shutil

import pyarrow.parquet as pq
import pytest

import packer
from packer.errors import PackerError
from tests.audit.test_check import rewrite
from tests.support import (
    TOOLS_TEMPLATE,
    assistant,
    call,
    chat,
    cli,
    labels_of,
    read_jsonl,
    read_samples,
    read_shards,
    result,
    tokenized,
    user,
)

TOKENS, SHARD = "tokens/00000000.arrow", "shards/rank-00001.arrow"
ANY_PLAN = {"max_spread": 10**6, "max_idle": 1000}
# Of the 12 chosen answers, 3 are shorter than the rejected one, 1 is as long and 8 are longer.
PAIRS = [
    {"prompt": f"Ask {n}", "chosen": "yes" + " yes" * n, "rejected": "no no no no", "id": n // 2} for n in range(12)
]
LABELLED = [chat(user(f"Ask {n}"), assistant("so" + " so" * n), label=n % 4 > 0) for n in range(12)]


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    folders = {task: tmp_path_factory.mktemp(task) for task in ("dpo", "kto")}
    tokenized(folders["dpo"], PAIRS, task="dpo", keep=["id"])
    tokenized(folders["kto"], LABELLED, task="kto")
    for folder in folders.values():
        packer.balance(folder / "packed", dp=2, batch_size=4)
    return folders


@pytest.fixture
def pairs(made_once, tmp_path):
    return shutil.copytree(made_once["dpo"] / "packed", tmp_path / "pairs")


@pytest.fixture
def labelled(made_once, tmp_path):
    return shutil.copytree(made_once["kto"] / "packed", tmp_path / "labelled")


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_tokens": 200},
        {"batch_size": 6, "max_tokens": 100},
        {"batch_size": 4, "max_tokens": 100, "group_by": "id"},
        {"batch_size": 10, "drop_last": True},
    ],
)
def test_balance_keeps_pairs_side_by_side_with_no_flag(flags, pairs):
    packer.balance(pairs, dp=2, **flags)
    for row in (row for shard in read_shards(pairs) for row in shard):
        assert row["chosen"] == [True, False] * (len(row["chosen"]) // 2)
        assert [number + 1 for number in row["sample_ids"][::2]] == row["sample_ids"][1::2]
    checked = packer.check(pairs, **ANY_PLAN)
    assert checked["ok"] and checked["records"] == 12


def test_the_plan_that_balance_advises_for_pairs_passes(pairs):
    (warning,) = packer.balance(pairs, dp=5, batch_size=4)["warnings"]
    cli(*warning.split("`")[3].split()[1:])
    assert packer.check(pairs)["ok"]


def test_pairs_cannot_be_grouped_by_their_side(pairs):
    with pytest.raises(PackerError, match="would split every pair"):
        packer.balance(pairs, dp=2, group_by="chosen")


def change_a_prompt_token(rows):
    rows[3]["input_ids"][5] += 1


def train_the_end_of_one_prompt(rows):
    rows[3]["no_loss_spans"][0][1] -= 1


def train_both_prompts(rows):
    del rows[2]["no_loss_spans"][0], rows[3]["no_loss_spans"][0]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (change_a_prompt_token, "differ in their prompt"),
        (train_the_end_of_one_prompt, "where loss starts"),
        (train_both_prompts, "no prompt"),
        (lambda rows: rows.reverse(), "a chosen and then a rejected sample"),
        (lambda rows: rows[3].update(rows[2], chosen=False), "are equal"),
        (lambda rows: rows[3].update(line=9), "has its rejected sample from"),
    ],
)
def test_check_fails_a_damaged_pair(damage, words, pairs):
    rewrite(pairs / TOKENS, damage)
    (failure,) = packer.check(pairs)["failures"]
    assert failure["rule"] == "pairs" and words in failure["detail"]


def test_check_fails_a_missing_label(labelled):
    assert packer.check(labelled, **ANY_PLAN)["ok"]
    rewrite(labelled / TOKENS, lambda rows: rows[1].update(label=None))
    assert [failure["rule"] for failure in packer.check(labelled)["failures"]] == ["labels"]


@pytest.mark.parametrize(
    "orders", [([0, 1, 2], [3, 4, 5, 6, 7]), ([1, 0, 2, 3], [4, 5, 6, 7]), ([0, 1, 2, 5], [4, 3, 6, 7])]
)
def test_check_fails_true_rows_that_part_or_turn_a_pair(orders, pairs):
    samples = read_samples(pairs)

    def deal_anew(rows):
        numbers = rows[0]["sample_ids"] + rows[1]["sample_ids"]
        for row, order in zip(rows, orders, strict=False):
            row["sample_ids"] = [numbers[place] for place in order]
            members = [samples[number] for number in row["sample_ids"]]
            row["input_ids"] = [token for sample in members for token in sample["input_ids"]]
            row["labels"] = [label for sample in members for label in labels_of(sample)]
            row["seq_lengths"] = [len(sample["input_ids"]) for sample in members]
            row.update({name: [sample[name] for sample in members] for name in ("id", "chosen")})
            row["sources"] = row["sources"][:1] * len(members)

    rewrite(pairs / SHARD, deal_anew)
    assert "pairs" in [failure["rule"] for failure in packer.check(pairs, **ANY_PLAN)["failures"]]


def in_planned_order(out):
    samples = read_samples(out)
    return [samples[n] for rows in zip(*read_shards(out), strict=True) for row in rows for n in row["sample_ids"]]


def answer_of(sample):
    return [label for label in labels_of(sample) if label != -100]


def test_the_export_of_pairs_has_the_prompt_once_and_the_trained_tokens_of_each_answer(pairs, tmp_path):
    exported = packer.export(pairs, to="trl", out=tmp_path / "train.parquet")
    assert exported["rows"] == 12 and exported["settings"]["DPOConfig"]["per_device_train_batch_size"] == 2
    samples = in_planned_order(pairs)
    assert pq.read_table(tmp_path / "train.parquet").drop_columns("margin").to_pylist() == [
        {
            "prompt_ids": chosen["input_ids"][: chosen["no_loss_spans"][0][1]],
            "chosen_ids": answer_of(chosen),
            "rejected_ids": answer_of(rejected),
            "id": chosen["id"],
            "source": "data.jsonl",
        }
        for chosen, rejected in zip(samples[::2], samples[1::2], strict=True)
    ]


def test_the_export_of_labels_mismatches_the_answers_within_each_batch(labelled, tmp_path):
    packer.export(labelled, to="trl", out=tmp_path / "train.parquet")
    table, samples = pq.read_table(tmp_path / "train.parquet").to_pydict(), in_planned_order(labelled)
    assert table["label"] == [sample["label"] for sample in samples]
    assert table["completion_ids"] == [answer_of(sample) for sample in samples]
    assert table["KL_completion_ids"] == [answer_of(samples[n]) for n in (3, 0, 1, 2, 7, 4, 5, 6, 11, 8, 9, 10)]


def test_a_result_inside_an_answer_cannot_be_exported_to_trl(tmp_path):
    with_call = PAIRS[0] | {"rejected": [call("look"), result("blue"), assistant("Blue.")]}
    tokenized(tmp_path, [PAIRS[1], with_call], task="dpo", chat_template=TOOLS_TEMPLATE)
    packer.balance(tmp_path / "packed", dp=1)
    with pytest.raises(PackerError, match="sample 3 has tokens with no loss inside its answer"):
        packer.export(tmp_path / "packed", to="trl", out=tmp_path / "train.parquet")
    assert not (tmp_path / "train.parquet").exists()


@pytest.mark.parametrize("target", ["hf", "megatron", "axolotl", "llamafactory", "datasets"])
def test_no_export_lets_a_trainer_imitate_bad_answers(target, pairs, labelled, tmp_path):
    for folder in (pairs, labelled):
        with pytest.raises(PackerError, match="holds preference data"):
            packer.export(folder, to=target, out=tmp_path / "train.parquet")


def test_the_export_for_rewards_has_whole_samples_even_with_a_result_inside_an_answer(tmp_path):
    with_call = PAIRS[0] | {"rejected": [call("look"), result("blue"), assistant("Blue.")]}
    _, (chosen, rejected) = tokenized(tmp_path, [with_call], task="dpo", chat_template=TOOLS_TEMPLATE)
    packer.balance(tmp_path / "packed", dp=1, pad_to=64)
    packer.export(tmp_path / "packed", to="trl-reward", out=tmp_path / "train.parquet")
    whole = {"chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]}
    assert pq.read_table(tmp_path / "train.parquet").to_pylist() == [whole | {"source": "data.jsonl"}]


def test_the_export_for_rewards_needs_pairs(labelled, tmp_path):
    with pytest.raises(PackerError, match="RewardTrainer needs pairs"):
        packer.export(labelled, to="trl-reward", out=tmp_path / "train.parquet")


def test_json_lines_say_which_sample_is_chosen(pairs, tmp_path):
    packer.export(pairs, to="jsonl", out=tmp_path / "lines")
    assert [line["chosen"] for line in read_jsonl(tmp_path / "lines" / "rank-00000.jsonl")] == [True, False] * 6


@pytest.mark.parametrize("is_preview", [False, True])
@pytest.mark.parametrize(
    ("query", "lines"), [({}, [1]), ({"sample": 5}, [3]), ({"line": 4}, [4]), ({"search": "no no", "limit": 2}, [1, 2])]
)
def test_inspect_gives_both_samples_if_either_matches(query, lines, is_preview, made_once):
    place = (
        {"path": made_once["dpo"] / "data.jsonl", "task": "dpo"}
        if is_preview
        else {"path": made_once["dpo"] / "packed"}
    )
    views = packer.inspect(**place, **query)["samples"]
    assert [(view["line"], view["fields"]["chosen"]) for view in views] == [(n, side) for n in lines for side in (1, 0)]


def test_inspect_places_a_partner_that_did_not_match(pairs):
    row = read_shards(pairs)[1][2]
    views = packer.inspect(pairs, rank=1, step=2, search="no no")["samples"]
    assert [view["sample"] for view in views] == row["sample_ids"]
    assert [view["offset"] for view in views] == [sum(row["seq_lengths"][:n]) for n in range(4)]


def test_inspect_prints_the_prompt_once_and_then_both_answers(pairs):
    output = cli("inspect", pairs, "--sample", 3).stdout
    places = [output.index(text) for text in ("Ask 1", "chosen sample 2", "+ yes yes", "rejected sample 3", "+ no no")]
    assert places == sorted(places) and output.count("Ask 1") == 1


def test_stats_says_how_often_the_chosen_answer_is_longer_and_the_share_of_each_label(pairs, labelled, tmp_path):
    assert packer.stats(pairs)["preferences"] == {
        "pairs": 12,
        "chosen_longer_percent": pytest.approx(100 * 8 / 12),
        "rejected_longer_percent": 25,
        "mean_chosen_tokens": 7.5,
        "mean_rejected_tokens": 5,
    }
    assert "75.0% true (9 samples) and 25.0% false (3 samples)" in cli("stats", labelled).stdout
    packer.report(pairs, out=tmp_path / "report.html")
    assert "In 66.7% of 12 pairs" in (tmp_path / "report.html").read_text()
