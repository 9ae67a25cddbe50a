"""--strip and --system."""

import pytest

import packer
from packer.read.edits import edited
from tests.read.layouts import LAYOUTS, read, text
from tests.support import assistant, call, chat, moss, result, system, text_of, texts_of, tokenized, user

BOTH = ["reasoning", "tools"]


def edit(record, strip=(), system=None):
    content, findings = read(record, strip=strip)
    return edited(content, strip, system, findings), findings


def test_stripping_lets_every_layout_through_a_template_with_no_tools_or_reasoning(tmp_path):
    summary, samples = tokenized(tmp_path, LAYOUTS.values(), strip=BOTH)
    assert [texts_of(sample) for sample in samples] == [["Checking.\n\n97 in all.<|im_end|>"]] * len(LAYOUTS)
    changes = summary["changed_by_reason"]
    assert changes["reasoning_stripped"] == changes["tools_stripped"] == len(LAYOUTS)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("<think>\nT\n</think>\n\nA", "A"),
        ("T\n</think>\n\nA", "A"),
        ("T\r\n</think>\r\n\r\nA", "A"),
        ("So it is.</think>A", "A"),
        ("<think>End with `</think>`.</think>A", "A"),
        ("<think>\n```py\nx = 1\n</think>\nA\n```py\nx\n```", "A\n```py\nx\n```"),
        ("Write:\n```\n</think>\n```\nDone.", None),
        ('Use `re.sub(r"^.*?</think>", "", s)` on "...</think>".', None),
        (" <thinking>T</thinking>A", "A"),
        ("Close it with </think>, as in <think>x</think>.", None),
    ],
)
def test_a_thought_in_the_text_is_stripped_but_a_mention_is_not(before, after):
    conversation, findings = edit(chat(user("<think>Q</think>"), assistant(before)), ["reasoning"])
    assert conversation.messages == [user("<think>Q</think>"), assistant(after or before)]
    assert findings == ({"changed:reasoning_stripped"} if after else set())


def test_a_stray_closing_tag_beside_a_field_of_reasoning_takes_no_reply_with_it():
    conversation, _ = edit(chat(user("Q"), assistant("A.\n</think>", reasoning_content="So")), ["reasoning"])
    assert conversation.messages[1] == assistant("A.\n</think>")


def test_tool_markup_in_the_text_is_stripped():
    record = chat(
        system('Use <tools></tools>.\n<tools>\n{"name": "f"}\n</tools>'),
        user("Q"),
        assistant('<tool_call>{"name": "f"}</tool_call>\n<tool_call>{"name": "g"}</tool_call>'),
        user("<tool_response>1</tool_response>"),
        assistant("A <tool_call> tag opens a call."),
    )
    expected = [system("Use <tools></tools>."), user("Q"), assistant("A <tool_call> tag opens a call.")]
    assert edit(record, ["tools"])[0].messages == expected


def test_stripping_the_tools_leaves_roles_that_alternate(tokenizer_named, tmp_path):
    records = [chat(user("Q"), call("f"), result("1"), user("R"), assistant("A"))]
    with pytest.raises(packer.PackerError, match="--strip tools"):
        tokenized(tmp_path, records, tokenizer=tokenizer_named("mistral"))
    _, (sample,) = tokenized(tmp_path, records, tokenizer=tokenizer_named("mistral"), strip="tools")
    assert "Q\n\nR" in text_of(sample, tokenizer_named("mistral"))


def test_each_kind_leaves_the_other_alone():
    record = chat(user("Q"), call("f") | {"reasoning_content": "T"}, result("1"), assistant("A", reasoning_content="U"))
    assert edit(record, ["reasoning"])[0].messages == [user("Q"), call("f"), result("1"), assistant("A")]
    assert edit(record, ["tools"])[0].messages == [user("Q"), assistant("A", reasoning_content="T\n\nU")]


def test_switches_of_loss_move_with_their_text():
    parts = [text("<think>T</think>"), text("no", train=False), text("yes")]
    record = chat(
        *(user("Q"), call("f", "Wait."), result("1"), assistant(parts)),
        *(user("R"), call("f"), result("2"), assistant("B", weight=0)),
    )
    conversation, _ = edit(record, BOTH, "S")
    assert conversation.messages == [system("S"), user("Q"), assistant("Wait.\n\nnoyes"), user("R"), assistant("B")]
    assert (conversation.muted, conversation.weighted_text) == ({4}, {2: [(7, 9, 0)]})


def test_a_stripped_moss_record_is_one_without_plugins():
    enabled = "- Inner thoughts: enabled.\n- Web search: enabled. API: Search(query)\n"
    record = moss(("Q", "T", 'Search("x")', "found", "A<sup><|1|></sup> <|2|> <|3|>."), instruction=enabled)
    plain = moss(
        ("Q", "None", "None", "None", "A."), instruction="- Inner thoughts: disabled.\n- Web search: disabled.\n"
    )
    assert edit(record, BOTH) == (read(plain)[0], {"changed:reasoning_stripped", "changed:tools_stripped"})
    assert edit(plain, BOTH) == read(plain)


def test_all_real_moss_records_pass_a_plain_template_once_stripped(real_data, tmp_path):
    summary = packer.tokenize(real_data / "moss_1000.jsonl", out=tmp_path, chat_template="model", strip=BOTH)
    assert summary["records"] == 1000 and set(summary["rejected_by_reason"]) <= {"nothing_fits"}


def test_a_system_message_is_given_only_to_those_with_none(tmp_path):
    pair = [user("Q"), assistant("A")]
    records = [chat(*pair), chat(system(""), *pair), moss(("a",) * 5, instruction=""), chat(system("Own"), *pair)]
    summary, samples = tokenized(tmp_path, [*records, moss(("a",) * 5)], system="Be brief.", chat_template="moss")
    assert ["Be brief." in text_of(sample) for sample in samples] == [True, True, True, False, False]
    assert summary["changed_by_reason"] == {"system_added": 3}
