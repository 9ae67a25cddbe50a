"""Layouts of records."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packer.errors import InvalidRecord
from packer.json_text import parse_json
from packer.model import Conversation
from packer.read.records import parse_record
from tests.support import assistant, call, chat, moss, result, system, user

PLAIN = [system("S"), user("Q"), assistant("A")]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.parametrize(
    "record",
    [
        chat(*PLAIN),
        {
            "Messages": [
                {"Role": "Developer", "Content": "S"},
                {"ROLE": "USER", "content": "Q"},
                {"role": "Model", "text": "A"},
            ]
        },
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"system": "S", "instruction": "Q", "input": "", "output": "A"},
        {"system": "S", "prompt": "Q", "completion": "A"},
        {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
        {"messages": json.dumps(PLAIN)},
        chat(
            system([{"type": "text", "text": "S"}]), user(["Q"]), assistant([{"type": "text", "value": "A"}], weight=1)
        ),
    ],
)
def test_every_layout_gives_the_same_messages(record):
    assert parse_record(record).messages == PLAIN


def test_alpacas_input_follows_its_instruction():
    assert parse_record({"instruction": "Sum", "input": "1 2", "output": "3"}).messages[0] == user("Sum\n\n1 2")


def test_sharegpt_calls_results_and_tools():
    turns = [("human", "Go"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", "ok")]
    record = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "f"}]'}
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert parse_record(record) == Conversation([user("Go"), call("f", a=1), result("ok")], tools)


def test_weights_and_answers_inside_a_prompt_are_muted():
    assert parse_record(
        chat(user("Q"), assistant("A", weight=0), assistant("B", loss=False), assistant("C"))
    ).muted == {1, 2}
    assert 2 in parse_record({"prompt": [*PLAIN, user("Q")], "completion": "B"}).muted


@pytest.mark.parametrize(
    ("record", "reason", "words"),
    [
        (chat({"role": "narrator", "content": "x"}), "unknown_role", "messages[0].role is 'narrator'"),
        (chat(user([{"type": "video_url", "video_url": "x"}])), "not_text", "messages[0].content holds a video part"),
        (chat(user([{"type": "input_audio"}])), "not_text", "an audio part"),
        ({**chat(*PLAIN), "images": ["a.png"]}, "bad_image", "`images` has 1 image"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "not_to_imitate", "preference pair"),
        ({"prompt": "Q", "completion": "A", "label": False}, "not_to_imitate", "label: false"),
        ({"body": 1}, "unknown_layout", "keys (body)"),
        (chat(user({"a": 5})), "malformed", "messages[0].content is an object"),
        (chat({"role": "user"}), "malformed", "messages[0].content is missing"),
        (chat(assistant("A", train=0.5)), "malformed", "must be 0 or 1"),
        ([1], "malformed", "the record is a list"),
        ({**moss(("a",) * 5), "num_turns": "two"}, "malformed", "num_turns is 'two'"),
        ({**moss(("a",) * 5), "num_turns": 2}, "malformed", "chat.turn_2 is missing"),
        ({"input_ids": [1, 2]}, "malformed", "neither labels nor loss_mask"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "malformed", "labels[0] is neither"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "malformed", "loss_mask has 1 values"),
        ({"input_ids": [1, 2**40], "loss_mask": [1, 1]}, "malformed", "cannot be a token id"),
    ],
)
def test_a_bad_record_is_refused_by_name(record, reason, words):
    with pytest.raises(InvalidRecord) as caught:
        parse_record(record)
    assert caught.value.reason == reason and words in caught.value.detail


@given(json_values, st.booleans())
def test_whatever_json_writes_is_read_back_unchanged(value, ascii_only):
    record = {"value": value}
    assert repr(parse_json(json.dumps(record, ensure_ascii=ascii_only).encode())) == repr(record)


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "Solve", "question": "1+1", "answer": "2"}, [user("Solve\n\n1+1"), assistant("2")]),
        ({"instruction": "", "question": "Q", "completion": "", "response": "A"}, PLAIN[1:]),
        ({"instruction": "I", "input": "X", "context": "C", "output": "A"}, [user("I\n\nX\n\nC"), assistant("A")]),
        (chat(assistant("", refusal="No")), [assistant("No")]),
        (chat(assistant("A", reasoning_content="", reasoning="R")), [assistant("A", reasoning_content="R")]),
        (chat(call("f") | {"function_call": {"name": "f"}}), [call("f")]),
        (chat(result([{"type": "text", "text": "a", "id": 7}])), [result('[{"type": "text", "text": "a", "id": 7}]')]),
        (chat(result([{"type": "video", "title": "Cats"}])), [result('[{"type": "video", "title": "Cats"}]')]),
        (chat(result([{"type": "text", "text": "a"}]), rejected=False), [result("a")]),
    ],
)
def test_no_text_is_lost_to_a_key_of_like_meaning(record, messages):
    findings = set()
    assert parse_record(record, findings=findings).messages == messages
    assert not any(finding.startswith("suspect:") for finding in findings)


def test_two_spellings_of_one_key_are_refused():
    with pytest.raises(InvalidRecord, match="Content and content are the same key"):
        parse_record(chat({"role": "user", "Content": "a", "content": "b"}))
