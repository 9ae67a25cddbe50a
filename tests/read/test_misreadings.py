"""Records that could pass for something else. Each is read rightly, warned of, or refused with a way out."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packer
from packer.errors import InvalidRecord, PackerError
from packer.model import PlainText
from packer.read.splits import split_named_in
from tests.read.layouts import read, text
from tests.read.test_columns import advised
from tests.support import assistant, chat, read_samples, system, text_of, texts_of, tokenized, user, write_jsonl

PAIR = [user("Q"), assistant("A")]
RECORDS = [{"prompt": "q0", "completion": "a0"}, {"prompt": "q1", "completion": "a1"}]


def refusal(record, **options):
    with pytest.raises(InvalidRecord) as caught:
        read(record, **options)
    return f"{caught.value.detail} {caught.value.way_out}"


def test_bare_texts_are_read_as_turns_if_they_pair_up():
    record = {"id": "7", "data": ["Q", "A", "Q", "A"]}
    assert read(record, columns=advised(refusal(record)))[0].messages == PAIR * 2
    assert read({"dialog": ["Q", "A"]})[0].messages == PAIR
    assert "do not pair up" in refusal({"dialog": ["S", "Q", "A"]})


def test_items_that_a_column_passes_over_are_counted_with_a_warning(tmp_path):
    columns = {"prompt": "data.0.prompt", "completion": "data.0.completion"}
    summary, _ = tokenized(tmp_path, [{"data": RECORDS}, {"data": RECORDS[:1]}], columns=columns)
    assert summary["unread_keys"] == {"data[]": 1}
    assert "data[] (1)" in summary["input_warnings"][0]


def array(items):
    return np.array(items, dtype=object)


@pytest.mark.parametrize("kind", [list, array])
def test_a_repr_is_read_as_the_list_that_it_prints(kind):
    asked = [system("It's \"x\" 'y'} {\n"), user("array([1 2], dtype=object) \\")]
    calls = [{"name": "f", "arguments": {"a": ["x", "y"], "b": -1.5}}]
    printed = [{"name": "f", "arguments": {"a": kind(["x", "y"]), "b": np.float64(-1.5)}}]
    answer, cell = assistant("A", tool_calls=calls), assistant("A", tool_calls=kind(printed))
    expected = read(chat(*asked, answer))[0].messages
    assert read({"messages": str(kind([*asked, cell]))})[0].messages == expected
    assert read({"prompt": str(kind(asked)), "completion": str(kind([cell]))})[0].messages == expected
    assert read({"prompt": "Q", "completion": str(kind(PAIR[1:]))})[0].messages == PAIR
    assert read({"prompt": str(PAIR[0]), "completion": str(PAIR[1])})[0].messages == PAIR
    assert read({"dialog": str(kind(["Q", "A"]))})[0].messages == PAIR


def test_a_repr_with_a_gap_is_refused_and_other_python_stays_text():
    assert "has a gap" in refusal({"prompt": str(array(PAIR * 501)), "completion": "A"})
    assert read({"prompt": "Q", "completion": "[{'a': 1}]"})[0].messages[1] == assistant("[{'a': 1}]")


@pytest.mark.parametrize(
    "call", [{"function": {"name": "f"}, "arguments": {"a": 1}}, {"name": "f", "params": {"a": 1}}]
)
def test_arguments_are_found_beside_the_function_and_under_other_names(call):
    conversation, findings = read(chat(assistant("", tool_calls=[call])))
    assert (conversation.messages[0]["tool_calls"][0]["function"]["arguments"], findings) == ({"a": 1}, set())


def test_a_call_whose_arguments_may_lie_under_an_unread_key_is_refused():
    assert "tool_calls[0].city" in refusal(chat(assistant("", tool_calls=[{"name": "f", "city": "Paris"}])))
    for call in ({"name": "f", "id": "c", "index": 1}, {"name": "f", "arguments": {}, "time": 3}):
        assert (
            read(chat(assistant("", tool_calls=[call])))[0].messages[0]["tool_calls"][0]["function"]["arguments"] == {}
        )


@pytest.mark.parametrize("off", [{"label": 0}, {"label": False, "train": True}, {"metadata": {"train": False}}])
def test_a_label_or_metadata_switches_off_an_answer_or_a_part(off):
    assert read(chat(user("Q"), assistant("A", **off), assistant("B", label=1)))[0].muted == {1}
    assert read(chat(assistant([text("a"), text("bc", **off)])))[0].weighted_text == {0: [(1, 3, 0)]}


@pytest.mark.parametrize(
    "record",
    [
        user("hi"),
        {"conversation_id": "1", "role": "prompter", "text": "hi"},
        [message | {"conversation_id": number} for number in (1, 2) for message in PAIR],
    ],
)
def test_single_messages_are_refused(record):
    message = refusal(record)
    assert "single message" in message and "--column" not in message


def test_gathered_messages_and_other_roles_are_read():
    rows = [{"conversation_id": 1, "role": "prompter", "text": "Q"}, {"role": "assistant", "text": "A"}]
    assert read({"messages": rows})[0].messages == PAIR
    assert read({"role": "nurse", "text": "T"})[0] == read(rows[1] | {"text": "T"}, columns={"text": ["text"]})[0]
    assert read({"role": "nurse", "text": "T"})[0] == PlainText("T")


def test_a_split_is_known_by_a_joined_name(tmp_path):
    names = {"TestSet": "test", "valset": "validation", "MathDevData": "validation", "evalset_2": "test"}
    names |= {"trainset": "train", "latestdata": None, "DevOps": None, "testsetup": None}
    assert {name: split_named_in(f"{name}.jsonl") for name in names} == names
    (folder := tmp_path / "data").mkdir()
    for name in ("train", "testset"):
        write_jsonl(folder / f"{name}.jsonl", [chat(*PAIR)])
    summary = packer.tokenize(folder, out=tmp_path / "out")
    assert summary["kept"] == 1 and any("testset.jsonl" in warning for warning in summary["warnings"])


def test_a_result_in_a_user_message_has_no_loss_and_keeps_its_ids(tmp_path):
    asked, results = assistant('<tool_call>{"name": "f"}</tool_call>'), user("<tool_response>SUNNY</tool_response>")
    records = [chat(user("WHERE"), asked, results, results, assistant("FINE"), user("THANKS"), assistant("BYE"))]
    (sample,) = tokenized(tmp_path, records, train_on="dialogue")[1]
    trained = "".join(texts_of(sample))
    assert "SUNNY" not in trained and all(word in trained for word in ("WHERE", "tool_call", "FINE", "THANKS"))
    assert sample["input_ids"] == tokenized(tmp_path, records)[1][0]["input_ids"]


@pytest.mark.parametrize("written", [str, json.dumps])
@pytest.mark.parametrize("keys", [("role", "content"), ("content", "role")])
@pytest.mark.parametrize("field", ["prompt", "completion"])
def test_a_list_of_messages_that_a_cell_cut_off_is_not_trained_as_text(field, keys, written):
    whole = written([{key: assistant("A long }] answer")[key] for key in keys}])
    record = {"prompt": "Q", "completion": "A", field: whole[: whole.index("answer")]}
    assert "is cut off" in refusal(record)


@pytest.mark.parametrize(
    "text",
    [
        f"{PAIR} What is wrong with this?",
        str([user("it's")]) + " And with this?",
        "[{'from': 'NYC', 'to': 'LAX', 'price': 300}]\nWhich flight is cheapest?",
        "[{'name': 'Ann', 'role': 'admin', 'age': 30}] has one admin.",
        '[{"role": "Hamlet", "actor": "Olivier"}]',
    ],
)
def test_a_text_may_start_with_a_list(text):
    assert read({"prompt": text, "completion": text})[0].messages == [user(text), assistant(text)]
    assert read({"prompt": PAIR[:1], "completion": text})[0].messages == [user("Q"), assistant(text)]


def test_plain_text_with_a_class_of_0_is_read_as_the_error_advises():
    record = {"text": "A bad film", "label": 0}
    assert "--keep label" in refusal(record)
    assert read(record, keep=["label"])[0] == PlainText("A bad film")
    assert "--task kto" in refusal({"prompt": "Q", "completion": "A", "text": "T", "label": 0}, keep=["label"])


def test_a_call_to_a_built_in_tool_of_harmony_is_refused_unless_it_is_stripped():
    search = {"role": "assistant", "channel": "analysis", "recipient": "browser.search", "content": '{"query": "Q"}'}
    assert "--strip tools" in refusal(chat(user("Q"), search))
    assert read(chat(user("Q"), search), strip=["tools"])


def test_harmonys_commentary_is_part_of_the_answer_that_follows_it():
    conversation, findings = read(chat(assistant("Well.", channel="commentary"), assistant("A", channel="final")))
    assert (conversation.messages, findings) == ([assistant("Well.\n\nA")], {"changed:commentary_joined"})


@pytest.mark.parametrize("written", [str, json.dumps])
def test_a_conversation_in_the_field_of_plain_text_is_refused_with_the_flag_that_reads_it(written):
    record = {"text": written(PAIR)}
    assert "--column messages=text" in refusal(record)
    assert read(record, columns={"messages": ["text"]})[0].messages == PAIR
    assert read(record, columns={"text": ["text"]})[0] == PlainText(record["text"])
    whole = {"text": written(chat(*PAIR))}
    assert read(whole, columns=advised(refusal(whole)))[0].messages == PAIR


@pytest.mark.parametrize(("number", "spelled"), [(1.50, "1.5"), (0.00001, "0.00001"), (1e-30, "1e-30"), (2.0, "2.0")])
@pytest.mark.parametrize("columns", [{}, {"completion": ["answer"]}])
def test_a_float_as_text_has_no_needless_exponent_and_gets_a_warning(number, spelled, columns):
    conversation, findings = read({"question": "Q", "answer": number}, columns=columns)
    assert (conversation.messages[1], findings) == (assistant(spelled), {"odd:float"})
    assert read({"question": "Q", "answer": 7}, columns=columns)[1] == set()


def test_a_float32_is_trained_without_noise_and_kept_exactly(tmp_path):
    tenth = pa.array([0.1], pa.float32())
    pq.write_table(pa.table({"question": ["Q"], "answer": tenth, "reward": tenth}), tmp_path / "data.parquet")
    summary = packer.tokenize(tmp_path / "data.parquet", out=tmp_path / "out", keep="reward")
    (sample,) = read_samples(tmp_path / "out")
    assert "\n0.1<" in text_of(sample) and sample["reward"] == tenth[0].as_py()
    assert "a float that is taken as text" in summary["input_warnings"][0]


@pytest.mark.parametrize("mode", ["on", "off", "High"])
def test_a_mode_of_reasoning_is_no_thought(mode):
    conversation, findings = read({"input": PAIR[:1], "output": "A", "reasoning": mode})
    assert conversation.messages == PAIR and findings == {"unread:reasoning"}


@pytest.mark.parametrize("key", ["loser_response", "dispreferred_reply", "hallucinated_answer", "neg_answer"])
def test_no_advice_names_an_answer_that_is_called_bad(key):
    with pytest.raises(InvalidRecord, match=f"The candidates are problem, {key}"):
        read({"problem": "Q", key: "A"})


def test_a_run_that_skips_every_record_gives_the_way_out_of_the_first(tmp_path):
    records = [chat(user("Q"), assistant("A", reasoning_content="Hm."))]
    with pytest.raises(PackerError, match=r"(?s)no record was kept.*--strip reasoning"):
        tokenized(tmp_path, records, skip_invalid=True)
    assert tokenized(tmp_path, records, strip=["reasoning"])[0]["kept"] == 1
