"""Weights of roles, records, messages, parts and tokens, from the data to tokens/."""

from itertools import groupby

import pytest

import packer
from packer.errors import PackerError, UsageError
from packer.options import DEFAULT_TOKENIZER
from tests.read.layouts import text
from tests.support import (
    TOOLS_TEMPLATE,
    assistant,
    call,
    chat,
    cli,
    load_tokenizer,
    mask_of,
    moss,
    read_shards,
    result,
    tokenized,
    user,
    write_jsonl,
)

END = "<|im_end|>"
PAIR = {"prompt": [user("Q")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]}
THINKS = "<think>Hm</think>Yes"


def weights_of(sample):
    weights = list(map(float, mask_of(sample)))
    for (start, end), weight in zip(sample["weighted_spans"], sample["span_weights"], strict=True):
        weights[start:end] = [weight] * (end - start)
    return weights


def weighed(folder, *records, **options):
    """Of each sample: its runs of trained text, each with its weight."""
    decode = load_tokenizer(DEFAULT_TOKENIZER).decode

    def runs_of(sample):
        runs = groupby(zip(sample["input_ids"], weights_of(sample), strict=True), lambda pair: pair[1])
        return [(decode([token for token, _ in run]).strip(), weight) for weight, run in runs if weight]

    return list(map(runs_of, tokenized(folder, records, **options)[1]))


def test_the_weights_of_a_role_a_record_a_message_and_a_part_multiply(tmp_path):
    answer = assistant([text("<think>Hm</think>"), text("Yes", weight=7), text(" sir")], weight=5)
    record = chat(user("Q"), answer, user("R"), assistant("No"), loss_weight=3)
    assert weighed(tmp_path, record, weights={"reply": 2}) == [
        [("<think>Hm</think>", 15), ("Yes", 210), (f"sir{END}", 30), (f"No{END}", 6)]
    ]


def test_records_of_one_shape_keep_their_own_weights(tmp_path):
    weights = [1, 2, 1, 0.5] * 10
    records = [chat(user("Q"), assistant("A", weight=weight)) for weight in weights]
    assert weighed(tmp_path, *records) == [[(f"A{END}", weight)] for weight in weights]
    assert packer.stats(tmp_path / "packed")["changed_by_reason"] == {"weighted": 20}


@pytest.mark.parametrize(
    ("record", "runs"),
    [
        (chat(user("Q"), assistant([text("A", weight=2)])), [(f"A{END}", 2)]),
        (chat(user("Q"), assistant("A"), weights=[1, 2]), [(f"A{END}", 2)]),
        ({"conversation": [{"input": "Q", "output": "A", "weight": 2}]}, [(f"A{END}", 2)]),
        ({"conversation": [{"input": "", "output": "Plain", "weight": 2}]}, [(f"Plain{END}", 2)]),
        ({"prompt": "Q", "completion": "A", "sample_weight": "0,5"}, [(f"A{END}", 0.5)]),
        (chat(user(f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n"), assistant("A", weight=2)), [(f"A{END}", 2)]),
    ],
)
def test_a_weight_works_in_each_layout(record, runs, tmp_path):
    assert weighed(tmp_path, record) == [runs]


@pytest.mark.parametrize(
    "answer",
    [
        {"type": "function_call", "name": "f", "arguments": "{}", "weight": 2},
        assistant([{"type": "tool_use", "name": "f", "input": {}, "weight": 2}]),
        call("f") | {"weight": 2},
    ],
)
def test_the_weight_of_a_call_counts_once(answer, tmp_path):
    (runs,) = weighed(tmp_path, chat(user("Q"), answer), chat_template=TOOLS_TEMPLATE, weights={"call": 3})
    assert [weight for _, weight in runs] == [6]


def test_a_call_beside_text_has_its_own_weight(tmp_path):
    answer = assistant([text("Well"), {"type": "tool_use", "name": "f", "input": {}, "weight": 2}])
    (runs,) = weighed(tmp_path, chat(user("Q"), answer), chat_template=TOOLS_TEMPLATE)
    assert runs == [("Well", 1), (f"<call>f {{}}</call>{END}", 2)]


@pytest.mark.parametrize(
    "answer",
    [
        [assistant([{"type": "thinking", "thinking": "Hm", "weight": 0.5}, text("Yes", weight=2)])],
        [assistant("Hm", channel="analysis", weight=0.5), assistant("Yes", channel="final", weight=2)],
    ],
)
def test_a_thought_has_its_own_weight(answer, tmp_path):
    (runs,) = weighed(tmp_path, chat(user("Q"), *answer), chat_template="chatml")
    assert runs[0] == ("<think>\nHm\n</think>", 0.5) and [weight for run, weight in runs if "Yes" in run] == [2]


def test_a_role_with_the_weight_0_is_masked_and_needs_no_column(tmp_path):
    assert weighed(tmp_path, chat(user("Q"), assistant(THINKS)), weights={"reasoning": 0}) == [[(f"Yes{END}", 1)]]
    packer.balance(tmp_path / "packed", dp=1)
    ((row,),) = read_shards(tmp_path / "packed")
    assert row["sources"] == ["data.jsonl"] and "loss_weights" not in row


def test_weights_stay_with_their_messages_when_a_record_is_edited_cut_and_split(tmp_path):
    first = [user("Q"), call("f"), result("1"), assistant([text("A", weight=5), text(" b")], weight=2)]
    record = chat(*first, user("R"), assistant("B", weight=3), user("S"), assistant("long " * 99), loss_weight=0.5)
    options = {"strip": ["tools"], "system": "Be kind.", "split_turns": True, "max_length": 80}
    assert weighed(tmp_path, record, **options) == [[("A", 5), (f"b{END}", 1)], [(f"B{END}", 1.5)]]


def test_weights_work_in_moss_markup(tmp_path):
    records = chat(user("Q"), assistant("A", weight=2)), moss(("Q", "None", "None", "None", "A")) | {"loss_weight": 2}
    for runs in weighed(tmp_path, *records, chat_template="moss", train_on="assistant", weights={"reply": 3}):
        assert [weight for _, weight in runs] == [2] * (len(runs) - 1) + [6] and runs[-1][0].endswith("A<eom>")


def test_every_piece_of_a_long_text_has_the_records_weight(tmp_path):
    summary, samples = tokenized(
        tmp_path, [{"text": "word " * 20, "loss_weight": 2}], max_length=8, weights={"reply": 3}
    )
    assert [set(weights_of(sample)) for sample in samples] == [{2}] * 3
    assert "--weight has no effect" in summary["warnings"][-1]


def test_given_tokens_have_weights_in_a_packed_row_too(tmp_path):
    row = {"input_ids": [5] * 6, "seq_lengths": [3, 3], "loss_mask": [0, 1, 1, 0, 0, 1], "loss_weight": 2}
    _, samples = tokenized(tmp_path, [row | {"weights": [1, 0.5, 3, 1, 4, 0.25]}])
    assert list(map(weights_of, samples)) == [[0, 1, 6], [0, 0, 0.5]]


def test_a_pair_is_weighed_only_as_a_whole(tmp_path):
    assert weighed(tmp_path, PAIR | {"loss_weight": 2}, task="dpo") == [[(f"Yes{END}", 2)], [(f"No{END}", 2)]]
    for chosen in (assistant("Yes", weight=2), assistant([text("Yes", weight=2), text("!")])):
        with pytest.raises(PackerError, match="judged as a whole"):
            tokenized(tmp_path, [PAIR | {"chosen": [chosen]}], task="dpo")
    with pytest.raises(UsageError, match="--weight does not go with --task dpo"):
        tokenized(tmp_path, [PAIR], task="dpo", weights={"reply": 2})


def test_a_records_weight_may_be_kilograms_until_the_user_says_what_it_is(tmp_path):
    record = {"prompt": "Q", "completion": "A", "weight": 72}
    with pytest.raises(PackerError, match=r"(?s)--column weight=weight if it does.*--keep weight"):
        tokenized(tmp_path, [record])
    assert weighed(tmp_path, record, keep=["weight"]) == [[(f"A{END}", 1)]]
    assert weighed(tmp_path, record, columns={"weight": "weight"}, keep=["weight"]) == [[(f"A{END}", 72)]]
    with pytest.raises(PackerError, match="it must be a number"):
        tokenized(tmp_path, [record], columns={"weight": "prompt"})


def test_a_kept_weight_is_left_to_the_trainer_and_a_kept_field_keeps_its_name(tmp_path):
    record = chat(user("Q"), assistant("A", weight=3), loss_weights=[0, 2], sources=["web"])
    summary, _ = tokenized(tmp_path, [record], keep=["loss_weights", "sources"])
    assert "leaves to your trainer" in summary["warnings"][0]
    packer.balance(tmp_path / "packed", dp=1)
    ((row,),) = read_shards(tmp_path / "packed")
    assert (row["loss_weights"], row["sources"]) == ([[0, 2]], [["web"]])
    assert (set(row["loss_weights_"]), row["sources_"]) == ({0, 3}, ["data.jsonl"])


@pytest.mark.parametrize("value", ["reply=-1", "reply=inf", "reply=NaN", "reply=much", "user=2", "reply"])
def test_the_flag_takes_a_role_and_a_number(value, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [chat(user("Q"), assistant("A"))])
    assert "--weight" in cli("inspect", data, "--weight", value, status=2).stderr
