"""Every layout of preference data gives the same sides."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packer.errors import InvalidRecord, OfNoUse
from packer.read.layouts import parse_any
from packer.read.preferences import read_pair
from packer.read.records import parse_preference, parse_record, read_usual
from packer.read.transcript import ReadOptions
from tests.support import assistant, call, chat, result, system, user

EARLIER = [system("Be brief."), user("Hi"), assistant("Hello")]
PROMPT = [*EARLIER, user("Sky?")]
GOOD, BAD = assistant("Blue."), assistant("Green.")
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
ALPACA = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sky?"}


def sharegpt(message):
    return {"from": SPEAKERS[message["role"]], "value": message["content"]}


def read(record, task="dpo", **columns):
    findings = set()
    return parse_preference(
        record, task, ReadOptions({name: [path] for name, path in columns.items()}), findings
    ), findings


def trained(side):
    return [m for index, m in enumerate(side.messages) if m["role"] == "assistant" and index not in side.muted]


LAYOUTS = {
    "TRL": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implied": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "TRL, text answers": {"prompt": PROMPT, "chosen": "Blue.", "rejected": "Green."},
    "TRL, question in both": {"prompt": EARLIER, "chosen": [user("Sky?"), GOOD], "rejected": [user("Sky?"), BAD]},
    "prompt repeated": {"prompt": PROMPT, "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "chosen repeated": {"messages": [*PROMPT, GOOD], "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "chosen text repeated": {"messages": [*PROMPT, GOOD], "chosen": "Blue.", "rejected": "Green."},
    "chosen answer repeated": {"messages": [*PROMPT, GOOD], "chosen": [GOOD], "rejected": [BAD]},
    "chosen answer repeated in another spelling": {
        "conversations": [*map(sharegpt, [*PROMPT, GOOD])],
        "chosen": GOOD,
        "rejected": BAD,
    },
    "chosen answer repeated with more": {
        "prompt": [*PROMPT, GOOD | {"reasoning_content": "Hm.", "name": "bot"}],
        "chosen": [GOOD],
        "rejected": [BAD],
    },
    "ShareGPT": {"conversations": [*map(sharegpt, PROMPT)], "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "Alpaca": {**ALPACA, "input": "", "chosen": "Blue.", "rejected": "Green."},
    "records": {"chosen": chat(*PROMPT, GOOD), "rejected": chat(*PROMPT, BAD)},
    "records of answers": {"prompt": PROMPT, "chosen": chat(GOOD), "rejected": chat(BAD)},
    "Alpaca's records": {"chosen": {**ALPACA, "output": "Blue."}, "rejected": {**ALPACA, "output": "Green."}},
    "chosen_messages": {"chosen_messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
    "OpenAI": {"input": {"messages": PROMPT, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "ms-swift": {"messages": [*PROMPT, GOOD], "rejected_response": "Green."},
    "ms-swift, a list": {"messages": [*PROMPT, GOOD], "rejected_response": [BAD]},
    "ms-swift, whole": {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
    "ms-swift, query": {**ALPACA, "response": "Blue.", "rejected_response": "Green."},
}


@pytest.mark.parametrize("in_cells", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair_with_no_key_unread(layout, in_cells):
    record = LAYOUTS[layout]
    if in_cells:
        record = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
    pair, findings = read(record)
    assert [side.messages for side in pair.sides] == [[*PROMPT, GOOD], [*PROMPT, BAD]]
    assert [side.muted for side in pair.sides] == [{2}, {2}]
    assert not findings


@pytest.mark.parametrize(
    "layout", [name for name, record in LAYOUTS.items() if "chosen" in record and "records" not in name]
)
def test_the_flag_that_the_manual_gives_reads_the_preferred_side_once(layout):
    record = LAYOUTS[layout]
    name = "messages" if record.keys() == {"chosen", "rejected"} else "completion"
    conversation = parse_record(record, ReadOptions({name: ["chosen"]}))
    assert conversation.messages == [*PROMPT, GOOD]
    assert trained(conversation)[-1] == GOOD


@pytest.mark.parametrize("prompt", ["Sky?", "Sky? ", PROMPT[1:]])
def test_a_question_that_the_preferred_conversation_repeats_is_read_once(prompt):
    record = {"prompt": prompt, "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]}
    assert parse_record(record, ReadOptions({"completion": ["chosen"]})).messages == [*PROMPT, GOOD]


def test_a_call_that_an_agent_makes_twice_is_no_repeat():
    poll = [call("status"), result("running")]
    record = {"messages": [user("Done?"), *poll], "chosen": [*poll, GOOD], "rejected": [BAD]}
    assert [len(side.messages) for side in read(record)[0].sides] == [6, 4]
    assert len(parse_record(record, ReadOptions({"completion": ["chosen"]})).messages) == 6


def test_a_call_in_the_prompt_has_no_loss_though_the_answer_repeats_it():
    prompt = [user("Sky?"), call("wrong"), result("error")]
    record = {"prompt": prompt, "completion": [*prompt, GOOD], "label": True}
    for conversation in (parse_record(record), read(record, "kto")[0].sides[0]):
        assert (len(conversation.messages), trained(conversation)) == (4, [GOOD])


def test_messages_that_python_printed_are_read_whatever_the_other_side_is():
    pair, _ = read({"prompt": "Sky?", "chosen": str([GOOD]), "rejected": "Green."})
    assert [side.messages for side in pair.sides] == [[user("Sky?"), GOOD], [user("Sky?"), BAD]]
    with pytest.raises(InvalidRecord, match="cut off"):
        read({"prompt": "Sky?", "chosen": str([GOOD]), "rejected": str([BAD])[:-5]})


def test_a_label_covers_a_call_whose_result_is_a_user_message():
    asked = assistant('<tool_call>{"name": "sky"}</tool_call>')
    record = {"messages": [*PROMPT, asked, user("<tool_response>blue</tool_response>"), GOOD], "label": True}
    assert trained(read(record, "kto")[0].sides[0]) == [asked, GOOD]


def test_columns_name_the_answers():
    record = {"q": "Sky?", "answers": {"good": "Blue.", "bad": [BAD]}, "chosen": 3}
    pair, findings = read(record, prompt="q", chosen="answers.good", rejected="answers.bad")
    assert [side.messages for side in pair.sides] == [[user("Sky?"), GOOD], [user("Sky?"), BAD]]
    assert findings == {"unread:chosen"}


def test_openais_tools_reach_both_sides():
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
    pair, _ = read(LAYOUTS["OpenAI"] | {"input": {"messages": PROMPT, "tools": tools}})
    assert [side.tools for side in pair.sides] == [tools, tools]


def test_openais_input_is_read_as_a_record_is():
    parts = json.dumps([{"type": "text", "text": "Be brief."}])
    request = {"messages": [], "prompt": "Sky?", "system": parts}
    pair, findings = read({"input": request, "chosen": "Blue.", "rejected": "Green."})
    assert pair.sides[0].messages == [system("Be brief."), user("Sky?"), GOOD]
    assert not findings


@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_a_side_that_stops_at_the_question_moves_no_loss_to_an_earlier_answer(side):
    with pytest.raises(OfNoUse, match=f"its {side} side has no answer"):
        read({"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD], side: PROMPT})


LOOK = call("look", at="sky")


@pytest.mark.parametrize(
    ("record", "chosen", "rejected"),
    [
        ({"prompt": PROMPT, "chosen": [LOOK, result("b"), GOOD], "rejected": [BAD]}, [LOOK, GOOD], [BAD]),
        ({"chosen": [*PROMPT, LOOK, result("b"), GOOD], "rejected": [*PROMPT, LOOK, result("b"), BAD]}, [GOOD], [BAD]),
        (
            {"chosen": [*PROMPT, LOOK, result("b"), GOOD], "rejected": [*PROMPT, LOOK, result("g"), BAD]},
            [LOOK, GOOD],
            [LOOK, BAD],
        ),
        (chat(*PROMPT, LOOK, result("b"), GOOD, rejected_response="Green."), [GOOD], [BAD]),
        (chat(*PROMPT, LOOK, result("b"), GOOD, rejected_messages=[*PROMPT, BAD]), [LOOK, GOOD], [BAD]),
    ],
)
def test_calls_belong_to_the_prompt_only_if_both_sides_share_them(record, chosen, rejected):
    assert [trained(side) for side in read(record)[0].sides] == [chosen, rejected]


def test_a_field_that_two_texts_start_with_is_no_lost_question():
    assert read({"problem": "Sky?", "chosen": "Sky? Blue.", "rejected": "Sky? Green."})[0].plain_prompt == "Sky?"


def test_columns_read_sides_that_are_records_with_other_keys():
    record = {"chosen": '{"q": "Sky?", "a": "Blue."}', "rejected": '{"q": "Sky?", "a": "Green."}'}
    pair, _ = read(record, prompt="chosen.q", chosen="chosen.a", rejected="rejected.a")
    assert [side.messages for side in pair.sides] == [[user("Sky?"), GOOD], [user("Sky?"), BAD]]


@pytest.mark.parametrize("spelled", [dict, json.dumps])
def test_sides_that_repeat_the_prompt_are_records(spelled):
    chosen, rejected = (spelled({"prompt": "Sky?", "response": answer}) for answer in ("Blue.", "Green."))
    pair, _ = read({"prompt": "Sky?", "chosen": chosen, "rejected": rejected})
    assert [side.messages for side in pair.sides] == [[user("Sky?"), GOOD], [user("Sky?"), BAD]]


def test_a_record_that_the_model_wrote_after_a_prompt_stays_text():
    written = json.dumps({"question": "Q", "answer": "A"})
    pair, _ = read({"prompt": "Write a quiz.", "chosen": written, "rejected": written.lower()})
    assert pair.sides[0].messages[-1] == assistant(written)


def test_an_empty_answer_has_loss_only_as_one_to_avoid():
    empty = assistant("")
    for answer in ("", [empty]):
        assert trained(read({"prompt": PROMPT, "chosen": [GOOD], "rejected": answer})[0].sides[1]) == [empty]
        with pytest.raises(OfNoUse, match="its chosen side has no answer"):
            read({"prompt": PROMPT, "chosen": answer, "rejected": [BAD]})
    assert trained(read(chat(*PROMPT, empty, label=False), "kto")[0].sides[0]) == [empty]
    with pytest.raises(OfNoUse):
        read(chat(*PROMPT, empty, label=True), "kto")


def test_a_verdict_beside_a_pair_or_a_label_is_no_fault():
    assert read(LAYOUTS["TRL"] | {"rejected_is_correct": False})
    assert read(chat(*PROMPT, BAD, label=False, is_correct=False), "kto")


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"problem": "Sky?", "problem_id": "a"}, "--column prompt=problem"),
        ({"problem": "Sky?", "old_problem": "Sea?"}, None),
        ({"topic": "What colour is the sky today?"}, None),
    ],
)
def test_two_texts_are_not_trained_without_a_field_that_may_be_their_question(fields, advice):
    record = {"chosen": "It is blue.", "rejected": "It is green.", **fields}
    with pytest.raises(InvalidRecord) as caught:
        read(record)
    field = next(iter(fields))
    assert caught.value.columns == advice and field in caught.value.detail.partition("knows")[2]
    assert read(record, prompt=field)[0].sides[0].messages == [user(fields[field]), assistant("It is blue.")]
    assert parse_preference(record, "dpo", ReadOptions(keep=list(fields)), set()).plain_prompt == "It is"


def test_an_answer_that_is_json_stays_text():
    pair, _ = read({"prompt": "Write a chat.", "chosen": json.dumps([user("Hi")]), "rejected": "No."})
    assert pair.sides[0].messages[-1] == assistant(json.dumps([user("Hi")]))


@pytest.mark.parametrize("key", ["label", "kto_tag"])
@pytest.mark.parametrize(
    ("spellings", "label"),
    [
        ((True, 1, 1.0, "1", "true", "True", "yes", "good", "Desirable"), True),
        ((False, 0, "0", "FALSE", "no", "bad", "thumbs_down"), False),
    ],
)
def test_labels_are_read_in_every_spelling(key, spellings, label):
    for spelling in spellings:
        preference, findings = read(chat(*PROMPT, LOOK, result("b"), GOOD, **{key: spelling}), "kto")
        assert preference.label is label and not findings
        assert trained(preference.sides[0]) == [LOOK, GOOD]


@pytest.mark.parametrize(
    ("task", "record", "words"),
    [
        ("dpo", chat(*PROMPT, GOOD), "needs a rejected answer"),
        ("dpo", chat(*PROMPT, GOOD, label=True), "Pass --task kto"),
        ("dpo", {"prompt": "Sky?", "rejected": "Green."}, "needs a chosen answer"),
        ("dpo", {"q": "Sky?", "chosen": "Blue.", "rejected": "Green."}, "--column prompt=FIELD"),
        ("dpo", {"chosen": [GOOD], "rejected": [BAD]}, "--column prompt=FIELD"),
        ("dpo", {"chosen": [user("Sky?"), GOOD], "rejected": [user("Grass?"), BAD]}, "first differ in message 1"),
        ("dpo", {"prompt": "Sky?", "chosen": "Blue.", "rejected": [7]}, "rejected[0] is a number"),
        ("dpo", chat(*PROMPT, GOOD, rejected_response=[BAD, BAD]), "rejected side holds several answers"),
        ("dpo", {"prompt": PROMPT, "chosen": [LOOK, LOOK], "rejected": [BAD]}, "chosen side holds several answers"),
        ("dpo", {"prompt": "Sky?", "chosen": "Blue.", "rejected": ["Green.", "Red."]}, "a list of several answers"),
        ("dpo", {"prompt": PROMPT, "chosen": [GOOD], "rejected": [[BAD], [BAD]]}, "a list of several answers"),
        ("dpo", {"prompt": "Sky?", "chosen": "Blue.", "rejected": '["Green.", "Red."]'}, "a list of several answers"),
        ("dpo", {"chosen": '{"q": "Q", "a": "A"}', "rejected": '{"q": "Q", "a": "B"}'}, "keys (q, a) match no layout"),
        ("dpo", {"prompt": "Q", "chosen": json.dumps(chat(*PROMPT, GOOD)), "rejected": [BAD]}, "rejected is a list"),
        ("dpo", LAYOUTS["TRL"] | {"skip": True}, "switched loss off"),
        ("kto", chat(*PROMPT, GOOD), "--column label=FIELD"),
        ("kto", {"text": "Blue.", "label": True}, "--column completion=FIELD"),
        ("kto", LAYOUTS["TRL"], "Pass --task dpo"),
        ("kto", chat(*PROMPT, GOOD, label=2), "label is 2"),
        ("kto", chat(*PROMPT, GOOD, label="maybe"), "label is 'maybe'"),
    ],
)
def test_an_invalid_record_gets_its_cause_and_the_way_out(task, record, words):
    with pytest.raises(InvalidRecord) as caught:
        read(record, task)
    assert words in f"{caught.value.detail} {caught.value.way_out}"


@pytest.mark.parametrize("last", [[], [assistant("Blue.", weight=0)]])
def test_a_label_never_moves_to_an_earlier_answer(last):
    with pytest.raises(OfNoUse, match="no answer with loss"):
        read(chat(*PROMPT, *last, label=False), "kto")


KEYS = sorted({key for record in LAYOUTS.values() for key in record} | {"label", "chat", "tools"})
VALUES = [None, "", "x", "[{", 3, True, [], {}, [[]], [None], [["a", "b"]], [{}], {"messages": 3}, GOOD, [result("r")]]


@settings(max_examples=400)
@given(
    st.sampled_from(list(LAYOUTS.values())),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3),
    st.sampled_from(["dpo", "kto"]),
)
def test_a_damaged_record_is_read_or_refused_and_never_crashes(record, damage, task):
    with suppress(InvalidRecord, OfNoUse):
        preference, _ = read({"label": 1} | record | damage, task)
        assert len(preference.sides) == {"dpo": 2, "kto": 1}[task]


OPENAI = [*PROMPT, BAD, LOOK, result("b"), assistant("x", weight=0), assistant("x", reasoning_content="Hm."), "text"]
OPENAI += [assistant("")]
SHAREGPT = [*map(sharegpt, PROMPT), {"from": "observation", "value": "b"}]
SHAREGPT += [{"from": "function_call", "value": json.dumps(LOOK["tool_calls"][0]["function"])}]
EXTRAS = {
    "id": 3,
    "why": "A sentence that is in neither answer.",
    "system": "Hm.",
    "history": [["a", "b"]],
    "weight": 0,
}


@settings(max_examples=300)
@given(st.data())
def test_the_shortcut_gives_what_the_general_path_gives(data):
    key, entries = data.draw(st.sampled_from([("prompt", OPENAI), ("conversations", SHAREGPT)]))
    before, one, other = (data.draw(st.lists(st.sampled_from(entries), max_size=2)) for _ in range(3))
    question, answer = entries[1:3]
    record = {key: [*before, question], "chosen": one or answer, "rejected": [answer, *other]}
    record |= {name: EXTRAS[name] for name in data.draw(st.lists(st.sampled_from(list(EXTRAS)), max_size=1))}
    quick_findings, findings = set(), set()
    if quick := read_usual(record, "dpo", ReadOptions(), quick_findings):
        assert (quick, quick_findings) == (parse_any(record, ReadOptions(), findings, read_pair), findings)


@pytest.mark.parametrize("layout", ["TRL", "ShareGPT"])
def test_the_usual_layouts_take_the_shortcut(layout):
    assert read_usual(LAYOUTS[layout] | {"id": 3}, "dpo", ReadOptions(), set())


def test_two_labels_must_agree_unless_one_is_named():
    record = chat(user("Sky?"), GOOD, label=True, kto_tag=False)
    with pytest.raises(InvalidRecord, match="label and kto_tag contradict"):
        read(record, "kto")
    with pytest.raises(InvalidRecord, match="contradict"):
        parse_record(record)
    assert read(record, "kto", label="kto_tag")[0].label is False
    assert read(record | {"kto_tag": "yes"}, "kto")[0].label is True
