"""The shortcut for usual records against the general path, on records that are changed at random."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packer.errors import InvalidRecord, OfNoUse
from packer.read.edits import edited
from packer.read.layouts import parse_any
from packer.read.records import read_usual
from packer.read.transcript import ReadOptions
from tests.read.layouts import FUNCTION, LAYOUTS
from tests.support import assistant, call, chat, moss, result, rollout, system, user

TURNS = [("human", "Go"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", "1"), ("gpt", "A")]
USUAL = [
    chat(system("S"), user("Q"), assistant("A"), id=1, prompt="Q"),
    chat(user("Q"), call("f", a=1), result("1") | {"name": "f"}, assistant("A"), tools=[FUNCTION]),
    chat(user("Q"), call("f", a=1), result({"a": [1]}), assistant("A"), chat_template_kwargs={"day": "1 May"}),
    LAYOUTS["openai"],
    chat(user("Q"), call("f", a=1) | {"thinking": "T"}, result("1"), assistant("A", reasoning="U")),
    {
        "conversations": [{"from": role, "value": text} for role, text in TURNS],
        "system": "S",
        "tools": '[{"name": "f"}]',
    },
    {"conversations": [user("Q"), assistant("A")], "source": "web"},
    {"instruction": "f", "input": "c1", "output": "A", "system": "S", "id": 1},
    chat(user("Q"), assistant("A", weight=0), user("R"), assistant("B", weight=1), system="S"),
    {"prompt": "Q", "completion": "A", "reward": 0.5},
    moss(("a",) * 5, ("b",) * 5) | {"conversation_id": 7},
]
UNUSUAL = [
    *LAYOUTS.values(),
    rollout(4, seq_lengths=[1, 3]),
    {"tokens": [[1, 2]], "masks": [[-100, 2]]},
    {"query": "Q", "answers": [{"name": "f"}], "tools": [{"name": "f", "parameters": {"a": {"type": "str"}}}]},
    {"conversation": [{"input": "Q", "output": "A"}]},
    {"q": "Q", "meta": {"resp": "A"}},
]

KEYS = """messages Messages conversations role content from value tool_calls function name arguments type text tools
chat turn_1 Human MOSS meta_instruction num_turns input_ids tokens masks labels loss_mask prompt completion history
weight system System id tool_call_id reasoning_content reasoning channel recipient label chosen documents train_detail
parts chat_template_kwargs functions input_schema image author position_ids attention_mask
thinking weights input context options is_correct metadata response a"""
WORDS = ["user", "assistant", "system", "tool", "gpt", "observation", "function_call", "function", "text", "tool_call"]
WORDS += ["c1", "c2", "f", "stock", "{}", "[1]", "", " ", "{'a': 1}", "<tool_response>1</tool_response>", "analysis"]
WORDS += ['[{"type": "function_call", "name": "f"}]', '[{"role": "user", "content": "Q"}]']
WORDS += ["<think>T</think>", "bad", json.dumps([FUNCTION])]
WORDS += [str([assistant("A")]), str(assistant("A"))]
keys = st.sampled_from(KEYS.split())
scalars = st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from([2.0, float("nan")]) | st.sampled_from(WORDS)
values = scalars | st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3), max_leaves=4
)


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@st.composite
def changed(draw, seeds):
    record = json.loads(json.dumps(draw(st.sampled_from(seeds))))
    for _ in range(draw(st.integers(1, 2))):
        place = draw(st.sampled_from(list(containers(record)) or [[0]]))
        key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        change = draw(st.sampled_from(["set", "add", "remove", "move"]))
        if change == "set":
            place[key] = draw(values)
        elif change == "remove":
            del place[key]
        elif isinstance(place, list):
            place.append(place.pop(key) if change == "move" else place[key])
        elif change == "move":
            place[key] = place.pop(key)
        else:
            place[draw(keys)] = draw(values)
    return record


@pytest.mark.parametrize("record", USUAL)
def test_the_usual_records_take_the_shortcut(record):
    assert read_usual(record, "sft", ReadOptions(), set()) is not None


@settings(max_examples=600)
@given(changed(USUAL))
def test_the_shortcut_gives_what_the_general_path_gives(record):
    fast_findings, findings, options = set(), set(), ReadOptions(keep=["id"])
    fast = read_usual(record, "sft", options, fast_findings)
    if fast is None:
        assert not fast_findings
        return
    general = parse_any(record, options, findings)
    assert (fast, fast_findings) == (general, findings)
    # A template may print a call as JSON, so the order of its keys counts.
    for ours, theirs in zip(getattr(fast, "messages", []), getattr(general, "messages", []), strict=True):
        assert json.dumps(ours.get("tool_calls")) == json.dumps(theirs.get("tool_calls"))


@settings(max_examples=400)
@given(changed(USUAL + UNUSUAL), st.sampled_from([{}, {}, {"prompt": ["q", "text"]}, {"completion": ["meta.resp"]}]))
def test_any_change_to_a_record_gives_a_record_or_a_refusal(record, columns):
    try:
        content = parse_any(record, ReadOptions(columns), set())
    except (InvalidRecord, OfNoUse) as refusal:
        assert refusal.detail.endswith(".")
        return
    if hasattr(content, "messages"):
        for version in (content, edited(content, ["reasoning", "tools"], "S", set())):
            assert all(isinstance(one["content"], str) or one["tool_calls"] for one in version.messages)
