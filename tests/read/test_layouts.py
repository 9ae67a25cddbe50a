"""Every maker's layout, with its calls and reasoning."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packer
from packer.errors import InvalidRecord
from packer.model import JsonText, PlainText
from tests.read.layouts import LAYOUTS, TOOLS, read, text
from tests.real_tokenizers import SMOL, TEMPLATES
from tests.support import (
    CASES,
    assistant,
    call,
    chat,
    load_tokenizer,
    mask_of,
    read_jsonl,
    read_samples,
    result,
    system,
    text_of,
    texts_of,
    tokenized,
    user,
)

FULL = CASES / "fields" / "full.jinja"
NAN = float("nan")


def test_the_same_conversation_gives_the_same_ids_and_mask_in_every_layout(tmp_path):
    summary, samples = tokenized(tmp_path, LAYOUTS.values(), chat_template=FULL)
    calls = '<call>stock {"item": "bolts"}</call><call>stock {"item": "nuts"}</call>'
    trained = [f"<think>Count both.</think>Checking.{calls}<|im_end|>", "<think>Now add.</think>97 in all.<|im_end|>"]
    assert texts_of(samples[0]) == trained
    expected = samples[0]["input_ids"], mask_of(samples[0])
    alike = [name for name, one in zip(LAYOUTS, samples, strict=True) if (one["input_ids"], mask_of(one)) == expected]
    assert alike == list(LAYOUTS)
    assert summary["changed_by_reason"] == {"results_reordered": 4, "results_unwrapped": 1}


def test_every_layout_gives_the_same_samples_from_a_csv_or_a_parquet_file(tmp_path):
    (tmp_path / "tables").mkdir()
    records = [record for record in LAYOUTS.values() if isinstance(record, dict)]
    for number, record in enumerate(records):
        cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
        pq.write_table(pa.Table.from_pylist([cells]), tmp_path / "tables" / f"{number}.parquet")
        with (tmp_path / "tables" / f"{number}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([cells, cells.values()])
    packer.tokenize((tmp_path / "tables").iterdir(), out=tmp_path / "out", chat_template=FULL)
    _, (expected,) = tokenized(tmp_path, [LAYOUTS["openai"]], chat_template=FULL)
    found = [(sample["input_ids"], mask_of(sample)) for sample in read_samples(tmp_path / "out")]
    assert found == [(expected["input_ids"], mask_of(expected))] * 2 * len(records)


@pytest.mark.parametrize("name", LAYOUTS)
def test_reading_leaves_the_record_as_it_was_and_warns_of_nothing(name):
    before = json.dumps(LAYOUTS[name])
    conversation, findings = read(LAYOUTS[name])
    assert conversation.tools == TOOLS and json.dumps(LAYOUTS[name]) == before
    assert [finding for finding in findings if not finding.startswith(("unread:", "changed:"))] == []


PAIRS = [user("Q"), assistant("A"), user("R"), assistant("B")]
NUMBERS = [user("6"), assistant("7"), user("0.5"), assistant("true")]
TWO_CALLS = assistant(
    None, tool_calls=call("a.b", c="d=1)", **{"from": [True, None]})["tool_calls"] + call("f")["tool_calls"]
)


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"conversation": [{"human": "Q", "assistant": "A"}, {"human": "R", "assistant": "B"}]}, PAIRS),
        (
            {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"input": "R", "output": "B"}]},
            [system("S"), *PAIRS],
        ),
        ({"dialog": [["Q", "A"], ["R", "B"]]}, PAIRS),
        ({"history": [["Q", "A"]], "query": "R", "response": "B"}, PAIRS),
        ({"history": PAIRS[:2], "query": "R", "response": "B"}, PAIRS),
        (chat({"role": "USER", "message": "Q"}, {"role": "CHATBOT", "message": "A"}), PAIRS[:2]),
        ({"instruction": "Q", "input": NAN, "output": "A", "system": NAN, "history": NAN, "weight": NAN}, PAIRS[:2]),
        (chat(user("Q"), assistant("A", tool_calls=NAN, reasoning=NAN, weight=NAN), tools=NAN, image=NAN), PAIRS[:2]),
        (chat(user(6), assistant([text(7)]), user(0.5), assistant(True)), NUMBERS),
        ({"conversation": [{"input": 6, "output": 7}]}, NUMBERS[:2]),
        (chat(assistant(None, function_calls='a.b(c="d=1)", from=[true, null])\nf()')), [TWO_CALLS]),
        (chat(assistant(None, function_calls="a.b(c='d=1)', from=[True, None])\nf()")), [TWO_CALLS]),
        ({"inputs": "Q", "targets": "A"}, PAIRS[:2]),
        ({"System": "S", "User": "Q", "Assistant": "A"}, [system("S"), *PAIRS[:2]]),
        ({"messages": "", "question": "Q", "answer": "A"}, PAIRS[:2]),
        ({"question": "Q", "answer": 0.5}, [user("Q"), assistant("0.5")]),
        ({"question": "Q", "answer": False}, [user("Q"), assistant("false")]),
        ({"prompt": "Q", "completion": assistant("A")}, PAIRS[:2]),
        ({"prompt": "Q", "completion": json.dumps([user("x")])}, [user("Q"), assistant(json.dumps([user("x")]))]),
        ({"prompt": json.dumps(PAIRS), "completion": "A"}, [user(json.dumps(PAIRS)), assistant("A")]),
        (chat(*PAIRS, system='{"role": "judge"}'), [system('{"role": "judge"}'), *PAIRS]),
        ({"prompt": "Q", "thinking": "T", "response": "A"}, [user("Q"), assistant("A", reasoning_content="T")]),
        (chat({"type": "human", "content": "Q"}, {"type": "ai", "content": "A"}), PAIRS[:2]),
        (
            chat(assistant([{"type": "thinking", "thinking": [text("T")]}, text("A")])),
            [assistant("A", reasoning_content="T")],
        ),
        (
            chat({"role": "tool_call", "content": '<think>T</think><tool_call>{"name": "f"}</tool_call>'}),
            [call("f") | {"reasoning_content": "T"}],
        ),
    ],
)
def test_each_layout_gives_its_messages(record, messages):
    assert read(record)[0].messages == messages


@pytest.mark.parametrize(
    "record", [{"text": "Plain.", "id": 1}, {"conversation": [{"system": "", "input": "", "output": "Plain."}]}]
)
def test_plain_text_is_no_conversation(record):
    assert read(record)[0] == PlainText("Plain.")


def test_olmo_3s_record_gives_the_text_that_transformers_renders(tmp_path):
    (record,) = read_jsonl(CASES / "published" / "olmo_function_calls.jsonl")
    template = TEMPLATES / "olmo3_instruct.jinja"
    _, (sample,) = tokenized(tmp_path, [record], chat_template=template)
    assert texts_of(sample) == ['<function_calls>tide(port="Hull")</function_calls><|im_end|>', "At 06:10.<|im_end|>"]
    tokenizer = load_tokenizer(SMOL)
    assert text_of(sample) == tokenizer.apply_chat_template(
        record["messages"], chat_template=template.read_text(), tokenize=False
    )


def test_xlams_parameters_become_a_json_schema():
    parameters = {"ids": {"type": "List[int]", "description": "D"}, "type": {"type": "str, optional", "default": "x"}}
    tools, answers = [{"name": "f", "parameters": parameters}], [{"name": "f", "arguments": {"ids": [1]}}]
    conversation, _ = read({"query": "Q", "tools": json.dumps(tools), "answers": json.dumps(answers)})
    assert conversation.messages == [user("Q"), call("f", ids=[1])]
    assert conversation.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "ids": {"type": "array", "description": "D", "items": {"type": "integer"}},
            "type": {"type": "string", "default": "x"},
        },
        "required": ["ids"],
    }


@pytest.mark.parametrize(
    "entry",
    [
        assistant(
            [
                {"type": "server_tool_use", "name": "code_execution", "input": {"language": "PYTHON", "code": "1"}},
                {"type": "code_execution_tool_result", "content": "1"},
                text("One."),
            ]
        ),
        {
            "role": "model",
            "parts": [
                {"executableCode": {"language": "PYTHON", "code": "1"}},
                {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}},
                {"text": "One."},
            ],
        },
    ],
)
def test_a_result_inside_an_answer_is_not_trained_as_the_answer(entry):
    expected = [call("code_execution", language="PYTHON", code="1"), result("1"), assistant("One.")]
    assert read(chat(entry))[0].messages == expected


def test_a_users_text_after_a_result_stays_the_users():
    entry = user([{"type": "tool_result", "content": "1"}, text("Go on.")])
    assert read(chat(call("f"), entry))[0].messages == [call("f"), result("1"), user("Go on.")]


@pytest.mark.parametrize(
    "entry",
    [
        result({"count": 90}),
        user([{"toolResult": {"content": [{"json": {"count": 90}}]}}]),
        {"role": "function", "parts": {"functionResponse": {"response": {"count": 90}}}},
        {"type": "function_call_output", "output": {"count": 90}},
    ],
)
def test_a_result_that_is_an_object_is_marked_as_json(entry):
    content = read(chat(call("f"), entry))[0].messages[1]["content"]
    assert type(content) is JsonText and content == '{"count": 90}'


def calls(*ids_and_names):
    made = [{"id": id, "type": "function", "function": {"name": name, "arguments": {}}} for id, name in ids_and_names]
    return assistant("", tool_calls=made)


@pytest.mark.parametrize(
    ("made", "results", "order", "findings"),
    [
        (["af", "bf"], [{"tool_call_id": "b"}, {"tool_call_id": "a"}], "10", {"changed:results_reordered"}),
        (["af", "bg"], [{"name": "g"}, {"name": "f"}], "10", {"changed:results_reordered"}),
        (["af", "bf", "af"], [{"tool_call_id": id} for id in "aba"], "012", set()),
        (["af", "bf"], [{"tool_call_id": "b"}, {"tool_call_id": "x"}], "01", {"odd:result_without_call"}),
    ],
)
def test_results_follow_the_order_of_their_calls(made, results, order, findings):
    conversation, found = read(chat(calls(*made), *(result(str(n)) | keys for n, keys in enumerate(results))))
    assert "".join(message["content"] for message in conversation.messages) == order and found == findings


@pytest.mark.parametrize("arguments", ["{'a': 1}", '{"a": 1', '"{}"', "[1]"])
def test_arguments_that_are_no_json_object_are_never_trained(arguments):
    answer = assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])
    with pytest.raises(InvalidRecord, match="not a JSON object") as caught:
        read(chat(answer))
    assert "weight: 0" in caught.value.way_out and read(chat(answer | {"weight": 0}))[0].muted == {0}
    assert read(chat(answer), strip=["tools"])


def test_a_custom_tools_free_text_becomes_one_argument():
    conversation, findings = read(chat({"type": "custom_tool_call", "name": "f", "input": "ls -l"}))
    assert (conversation.messages, findings) == ([call("f", input="ls -l")], set())


@pytest.mark.parametrize(
    "entries",
    [
        [assistant([{"type": "redacted_thinking", "data": "eA=="}, text("A")])],
        [assistant([{"reasoningContent": {"redactedContent": "eA=="}}, {"text": "A"}])],
        [{"type": "reasoning", "summary": [], "encrypted_content": "eA=="}, assistant("A")],
    ],
)
def test_encrypted_reasoning_is_left_out_and_counted(entries):
    conversation, findings = read(chat(*entries))
    assert (conversation.messages, findings) == ([assistant("A")], {"changed:encrypted_reasoning_dropped"})


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_a_records_variables_and_documents_are_handed_on(spell):
    variables, documents = {"enable_thinking": False, "tools": TOOLS}, [{"title": "T", "text": "x"}, "y"]
    conversation, _ = read(chat(*PAIRS, chat_template_kwargs=spell(variables), documents=spell(documents)))
    assert (conversation.variables, conversation.tools) == ({"enable_thinking": False}, TOOLS)
    assert conversation.documents == [{"title": "T", "text": "x"}, {"text": "y"}]


@pytest.mark.parametrize(
    ("record", "reason", "words"),
    [
        ({"contents": [{"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}]}, "not_text", "an audio part"),
        (chat(user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}])), "bad_image", "no image"),
        (chat(user([{"document": {"name": "d"}}])), "not_text", "a 'document' part"),
        (chat({"type": "web_search_call", "id": "w"}), "not_text", "messages[0] is a 'web_search_call' item"),
        ([{"instruction": "Q", "output": "A"}] * 2, "malformed", "the record is a list"),
        ({"question": "Q", "text": "A"}, "unknown_layout", "candidates are question, text"),
        ({"question": "Q", "answer": NAN, "summary": "S"}, "malformed", "`answer` is null or NaN"),
        ({"system": "SYSTEM: S", "chat": "USER: Q\n\nASSISTANT: A <|endoftext|>"}, "unknown_layout", "Glaive's raw"),
        ({"sample": "SYSTEM: S\nUSER: Q\nASSISTANT: A"}, "unknown_layout", "Glaive's raw"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "not_to_imitate", "step-wise"),
        ({"prompt": "Q", "completion": "a b", "labels": [True, False]}, "not_to_imitate", "step-wise"),
        ({"question": {"problem": "Q"}, "label": {"steps": []}}, "not_to_imitate", "step-wise"),
        ({"input": "Q Step 1: a ки", "label": "Q Step 1: a -"}, "not_to_imitate", "step-wise"),
        ({"text": "Q a b", "label": [0.0, 1.0]}, "not_to_imitate", "step-wise"),
        (chat(assistant(None, function_calls="f(1)")), "malformed", "no call of the form name(key=value)"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(record, reason, words):
    with pytest.raises(InvalidRecord) as caught:
        read(record)
    assert caught.value.reason == reason and words in caught.value.detail


@pytest.mark.parametrize("kind", ["mcp_call", "function_call"])
def test_a_call_that_holds_its_output_gives_a_result(kind):
    item = {"type": kind, "name": "f", "arguments": {"a": 1}, "output": "97"}
    messages = read(chat(user("Q"), item, assistant("A")))[0].messages
    assert messages[1]["tool_calls"] == call("f", a=1)["tool_calls"]
    assert messages[2:] == [result("97") | {"name": "f"}, assistant("A")]


def test_bedrock_s_guarded_and_cited_texts_are_read():
    question = user([{"guardContent": {"text": {"text": "Q"}}}])
    answer = assistant([{"citationsContent": {"content": [{"text": "A"}]}}])
    assert read(chat(question, answer))[0].messages == [user("Q"), assistant("A")]


def test_the_role_and_the_name_may_stand_in_an_author():
    question = {"author": {"role": "user", "name": "Ann"}, "content": "Q"}
    answer = {"author": {"role": "assistant"}, "content": "A", "weight": 0}
    conversation = read(chat(question, answer))[0]
    assert (conversation.messages, conversation.muted) == ([user("Q") | {"name": "Ann"}, assistant("A")], {1})
