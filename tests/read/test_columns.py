"""--column, and the flags that errors and warnings advise."""

import json
import re
import shlex

import pytest

import packer
from packer.arguments import from_words, options_of
from packer.errors import InvalidRecord
from packer.model import PlainText
from packer.options import Settings
from tests.read.layouts import FUNCTION, TOOLS, read
from tests.support import assistant, chat, system, tokenized, user, write_jsonl

PAIR = [user("Q"), assistant("A")]


def parse_columns(words):
    return from_words(options_of(Settings)["columns"], words)


def advised(message):
    flags = re.findall(r"--column ('[^']+'|[a-z]+=(?!FIELD)\S*\w)", message)
    return parse_columns([shlex.split(flag)[0] for flag in flags])


@pytest.mark.parametrize(
    ("record", "columns", "messages", "unread"),
    [
        ({"q": "Q", "meta": {"resp": "A", "n": 1}}, ["prompt=q", "completion=meta.resp"], PAIR, ["meta.n"]),
        ({"m": '{"q": "Q", "a": "A"}'}, ["prompt=m.q", "completion=m.a"], PAIR, []),
        ({"a.b": "Q", "Best Reply": "A"}, ["prompt=a.b", "completion=best_reply"], PAIR, []),
        ({"data": ["Q", "A"]}, ["prompt=data.0", "completion=data.-1"], PAIR, []),
        ({"input": "A", "output": "Q"}, ["prompt=output", "completion=input"], PAIR, []),
        ({"instruction": "Q", "input": "x", "output": "A"}, ["prompt=instruction"], PAIR, ["input"]),
        ({"q": "Q", "a": "A", "messages": PAIR * 2}, ["prompt=q", "completion=a"], PAIR, ["messages"]),
        ({"body": {"turns": PAIR}, "s": "S"}, ["messages=body.turns", "system=s"], [system("S"), *PAIR], []),
        ({"messages": PAIR[:1], "choices": [{"message": PAIR[1]}]}, ["completion=choices.0.message"], PAIR, []),
        ({"chosen": PAIR, "rejected": PAIR}, ["messages=chosen"], PAIR, ["rejected"]),
        (chat(*PAIR, why="T"), ["reasoning=why"], [user("Q"), assistant("A", reasoning_content="T")], []),
        ({"q": "Q", "a": {"k": [1]}}, ["prompt=q", "completion=a"], [user("Q"), assistant('{"k": [1]}')], []),
        ({"q": "Q"}, ["prompt=q", "completion=q"], [user("Q"), assistant("Q")], []),
    ],
)
def test_a_column_reads_its_field_and_nothing_else(record, columns, messages, unread):
    conversation, findings = read(record, columns=parse_columns(columns))
    assert conversation.messages == messages
    assert sorted(name.removeprefix("unread:") for name in findings if name.startswith("unread:")) == unread


def test_columns_for_tools_text_and_label():
    assert read(chat(*PAIR, api=TOOLS), columns={"tools": ["api"]})[0].tools == TOOLS
    assert read({"prompt": "Q", "answer": "A", "api": [FUNCTION]}, columns={"tools": ["api"]})[0].tools == TOOLS
    assert read({"question": "Q", "answer": "A"}, columns={"text": ["question", "answer"]})[0] == PlainText("Q\n\nA")
    with pytest.raises(InvalidRecord, match="`good: 0` marks"):
        read(chat(*PAIR, good=0), columns={"label": ["good"]})
    with pytest.raises(InvalidRecord, match="preference pair"):
        read({"prompt": "Q", "x": "A", "y": "B"}, columns={"chosen": ["x"], "rejected": ["y"]})


def test_a_field_that_is_missing_is_an_error_or_a_warning(tmp_path):
    with pytest.raises(InvalidRecord, match=r"`typo`, which --column prompt names, is missing.*keys are q, output"):
        read({"q": "Q", "output": "A"}, columns={"prompt": ["typo"]})
    with pytest.raises(packer.PackerError, match="no record has `typo`, which --column names"):
        tokenized(tmp_path, [chat(*PAIR)], columns={"system": "typo"})
    summary, _ = tokenized(tmp_path, [chat(*PAIR), chat(*PAIR, rules="S")], columns={"system": "rules"})
    assert summary["input_warnings"] == ["1 record has no `rules`, which --column names."]


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ({"id": "x-1", "meta": {"resp": "A"}, "q": "Q"}, PAIR),
        ({"problem": "Q", "solution": "A", "source": "a-longer-text-than-both"}, PAIR),
        ({"id": "7", "Problem": "Q", "level": "easy", "Reply": "A"}, PAIR),
        ({"question": "Q", "best": "A"}, PAIR),
        ({"id": "x", "turns": PAIR}, PAIR),
        ({"content": "Plain."}, PlainText("Plain.")),
    ],
)
def test_the_flags_that_an_unknown_layout_shows_read_the_record(record, content):
    with pytest.raises(InvalidRecord) as caught:
        read(record)
    found, _ = read(record, columns=advised(caught.value.detail))
    assert getattr(found, "messages", found) == content


@pytest.mark.parametrize(
    ("record", "candidates"),
    [
        ({"question": "Q", "response_j": "A", "response_k": "A longer one"}, "question, response_j, response_k"),
        ({"question": "Q", "wrong_answer": "A"}, "question, wrong_answer"),
        ({"question": "Q", "topic": "metals"}, "question, topic"),
        ({"en": "Hello", "de": "Hallo"}, "en, de"),
        ({"conversation_a": PAIR, "conversation_b": PAIR}, "conversation_a, conversation_b"),
        ({"earlier": PAIR, "x": "Why?", "y": "So."}, "earlier, x, y"),
        ({"earlier": PAIR, "q": "Q", "reply": "A"}, "earlier, q, reply"),
        ({"chat_history": PAIR}, "chat_history"),
        ({"chat_history": PAIR + PAIR[:1], "reply": "A"}, "chat_history, reply"),
        ({"turns": PAIR + PAIR[:1]}, "turns"),
        ({"id": "x", "request": {"body": {"turns": PAIR}}}, "request.body.turns"),
        ({"q": "Q", "worse": {"reply": "A"}}, "q, worse.reply"),
        ({"q": "Q", "article": "It is a text that the question is about.", "reply": "A"}, "q, article, reply"),
        ({"question": "Q", "replies": [{"answer": "A"}, {"answer": "B"}]}, "question, replies"),
        ({"question": "Q", "answers": ["A", "B"]}, "question, answers"),
        ({"pair": ["Q", "A", "R", "B"]}, "pair"),
        ({"data": [{"prompt": "Q", "completion": "A"}]}, "data"),
    ],
)
def test_where_there_is_doubt_the_candidates_are_listed_and_none_is_advised(record, candidates):
    with pytest.raises(InvalidRecord) as caught:
        read(record)
    assert caught.value.detail.endswith(f"The candidates are {candidates}.")
    assert caught.value.columns is None and not advised(f"{caught.value.detail} {caught.value.way_out}")


def test_keys_that_differ_only_in_case_are_told_apart_by_a_column():
    record = {"instruction": "Q", "Output": "A", "output": "B"}
    for columns in ({}, {"prompt": ["instruction"]}):
        with pytest.raises(InvalidRecord, match="Output and output are the same key") as caught:
            read(record, columns=columns)
        assert caught.value.columns is None and advised(caught.value.way_out) == {"completion": ["Output", "output"]}
    assert read(record, columns={"completion": ["Output"]})[0].messages == PAIR
    assert read(record, columns={"completion": ["output"]})[0].messages[1] == assistant("B")


def test_a_history_is_not_trained_without_the_answer_beside_it():
    record = chat(*PAIR, user("Q"), response="A")
    with pytest.raises(InvalidRecord, match="ends without an answer") as caught:
        read(record)
    assert read(record, columns=advised(caught.value.way_out))[0].messages == PAIR * 2
    assert "--keep response" in caught.value.way_out and len(read(record, keep=["response"])[0].messages) == 3


def test_a_whole_record_is_no_completion():
    record = {"prompt": "Q", "chosen": json.dumps(chat(*PAIR)), "rejected": "B"}
    with pytest.raises(InvalidRecord, match="holds a whole record") as caught:
        read(record, columns={"completion": ["chosen"]})
    assert read(record, columns=advised(caught.value.way_out))[0].messages == PAIR


def test_following_the_error_leads_to_a_run_that_works(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"q": "Q", "meta": {"resp": "A"}}])
    with pytest.raises(packer.PackerError) as caught:
        packer.tokenize(data, out=tmp_path / "out")
    summary = packer.tokenize(data, out=tmp_path / "out", columns=advised(str(caught.value)))
    assert (summary["kept"], summary["unread_keys"]) == (1, {})


def test_the_flag_that_a_warning_shows_reads_reasoning(tmp_path):
    record = {"Question": "Q", "answer": "A", "Complex_CoT": "T"}
    (warning,) = packer.inspect(write_jsonl(tmp_path / "data.jsonl", [record]))["warnings"]
    assert read(record, columns=advised(warning))[0].messages == [user("Q"), assistant("A", reasoning_content="T")]


@pytest.mark.parametrize(
    ("more", "added"),
    [
        ({"options": {"A": "x", "B": "y"}}, "A. x\nB. y"),
        ({"options": '{"A": "x", "B": "y"}'}, "A. x\nB. y"),
        ({"choices": {"text": ["x", "y"], "label": ["A", "B"]}}, "A. x\nB. y"),
        ({"choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]}, "A. x\nB. y"),
        ({"choices": ["x", "y"]}, "A. x\nB. y"),
        ({"choices": [3, 4], "answer": 4}, "3\n4"),
        ({"option_a": "x", "option_b": "y"}, "A. x\nB. y"),
        ({"options": "(A) x (B) y", "passage": "P"}, "P\n\n(A) x (B) y"),
    ],
)
def test_the_options_of_a_question_follow_it_unless_they_are_kept(more, added):
    record = {"question": "Q", "answer": "B", **more}
    conversation, findings = read(record)
    assert conversation.messages[0] == user(f"Q\n\n{added}") and "changed:options_added" in findings
    assert not any(finding.startswith("unread:") for finding in findings)
    assert read(record, keep=list(more))[0].messages[0] == read(record, is_test_set=True)[0].messages[0] == user("Q")


@pytest.mark.parametrize(
    "more", [{"options": ["x", "y"]}, {"options": {"temperature": 1}}, {"choices": [{"index": 0}]}, {"a": "z"}]
)
def test_no_options_are_added_that_the_question_has_or_that_are_none(more):
    assert read({"question": "x or y?", "answer": "x", **more})[0].messages[0] == user("x or y?")


def test_options_that_the_question_mentions_are_added_if_the_answer_is_their_letter():
    assert read({"question": "x or y?", "choices": ["x", "y"], "answer": "B"})[0].messages[0] == user(
        "x or y?\n\nA. x\nB. y"
    )


def test_an_answer_that_counts_the_options_is_refused():
    with pytest.raises(InvalidRecord, match="from 0 or from 1"):
        read({"question": "Q", "choices": ["x", "y"], "answer": 1})
