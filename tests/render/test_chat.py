"""Conversations through chat templates."""

import json

import pytest

import packer
from packer import PackerError
from tests.real_tokenizers import SMOL, TEMPLATES
from tests.support import (
    CASES,
    TOOLS_TEMPLATE,
    assistant,
    call,
    chat,
    cli_json,
    load_tokenizer,
    read_jsonl,
    read_samples,
    result,
    system,
    text_of,
    texts_of,
    tokenized,
    user,
    write_jsonl,
)

TWO_TURNS = chat(system("Rules"), user("One"), assistant("Uno"), user("Two"), assistant("Dos"))
REASONED = chat(
    user("One"), assistant("Uno", reasoning_content="Early"), user("Two"), assistant("Dos", reasoning_content="Late")
)
LOOP = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def own_template(folder, body):
    (folder / "own.jinja").write_text(LOOP.replace("BODY", body))
    return folder / "own.jinja"


@pytest.mark.parametrize("vocabulary", ["qwen", "llama3", "mistral", "tekken"])
def test_real_vocabularies_give_transformers_ids_and_exact_masks(vocabulary, tokenizer_named, tmp_path):
    name = tokenizer_named(vocabulary)
    tokenizer = load_tokenizer(name)
    texts = [
        "你好，世界。龘",
        "👩‍👩‍👧 ok 🙂",
        "cafe\u0301 re\u0301sume\u0301",
        "\n  spaced\n\n",
        "x" * 300,
        "a\tb\r\nc",
    ]
    records = [chat(user(f"Q {text}"), assistant(text), user("Q"), assistant(f"{text}!")) for text in texts]
    summary, samples = tokenized(tmp_path, records, tokenizer=name)
    assert summary["encoder"] == "fast"
    assert summary["notes"] == ({"text_changed": 3} if vocabulary == "qwen" else {})
    for record, sample, text in zip(records, samples, texts, strict=True):
        assert sample["input_ids"] == tokenizer.apply_chat_template(record["messages"])["input_ids"]
        assert sample["input_ids"].count(tokenizer.bos_token_id) == (vocabulary != "qwen")
        first, _ = texts_of(sample, True, name)
        spelled = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
        assert first.removesuffix(tokenizer.eos_token).strip() == spelled.strip()
        assert first.endswith(tokenizer.eos_token)


@pytest.mark.parametrize(
    ("policy", "trained"),
    [
        ("assistant", ["Uno<|im_end|>", "Dos<|im_end|>"]),
        ("last", ["Dos<|im_end|>"]),
        (
            "dialogue",
            [
                "One<|im_end|>\n<|im_start|>assistant\nUno<|im_end|>\n<|im_start|>user\nTwo<|im_end|>\n"
                "<|im_start|>assistant\nDos<|im_end|>"
            ],
        ),
    ],
)
def test_each_policy_trains_its_text(policy, trained, tmp_path):
    _, (sample,) = tokenized(tmp_path, [TWO_TURNS], train_on=policy)
    assert texts_of(sample) == trained


def test_dialogue_masks_tool_results(tmp_path):
    record = chat(user("Go"), call("roll"), result("six"), assistant("Six"))
    _, (sample,) = tokenized(tmp_path, [record], train_on="dialogue", chat_template=TOOLS_TEMPLATE)
    assert texts_of(sample, trained=False) == ["<|im_start|>user", "six"]


def test_a_default_system_message_is_not_trained_when_the_assistant_speaks_first(tmp_path):
    _, (sample,) = tokenized(tmp_path, [chat(assistant("Hello"), user("Hi"), assistant("Well"))])
    assert texts_of(sample) == ["Hello<|im_end|>", "Well<|im_end|>"]


def test_empty_and_consecutive_answers_train_their_stop_tokens(tmp_path):
    _, (sample,) = tokenized(
        tmp_path, [chat(user(""), assistant("", weight=1), user("Q"), assistant("A"), assistant("B"))]
    )
    assert texts_of(sample) == ["<|im_end|>", "A<|im_end|>", "B<|im_end|>"]


def test_the_next_roles_marker_is_the_stop_token_and_is_appended_at_the_end(tokenizer_named, tmp_path):
    name = tokenizer_named("every_tag")
    summary, (sample,) = tokenized(tmp_path, [TWO_TURNS], tokenizer=name, chat_template=TEMPLATES / "glm4moe.jinja")
    assert texts_of(sample, True, name) == ["Uno<|user|>", "Dos<|user|>"]
    assert summary["notes"] == {"stop_token_added": 1}


def test_a_template_with_no_stop_token_is_refused(tmp_path):
    template = own_template(tmp_path, "<|im_start|>{{ m.role }}\n{{ m.content }} END\n")
    with pytest.raises(PackerError, match="--chat-template chatml --add-tokens"):
        tokenized(tmp_path, [TWO_TURNS], chat_template=template)


def test_a_shortened_conversation_is_rendered_again(tokenizer_named, tmp_path):
    name = tokenizer_named("qwen")
    record = chat(*REASONED["messages"][:3], assistant("long " * 200))
    summary, (sample,) = tokenized(tmp_path, [record], tokenizer=name, max_length=100)
    assert sample["input_ids"] == load_tokenizer(name).apply_chat_template(record["messages"][:2])["input_ids"]
    assert (summary["shortened"], summary["turns_cut"], summary["notes"]) == (1, 1, {})


def test_truncation_keeps_a_call_with_its_result(tmp_path):
    record = chat(
        user("One"), call("roll"), result("six"), user("Two"), call("roll"), result("long " * 200), assistant("A")
    )
    _, (sample,) = tokenized(tmp_path, [record], chat_template=TOOLS_TEMPLATE, max_length=100)
    assert text_of(sample).endswith("six<|im_end|>\n")


def test_an_agent_run_is_cut_after_its_last_answer_that_fits(tmp_path):
    steps = [message for n in range(30) for message in (call("step", n=n), result("done " * 10))]
    summary, (sample,) = tokenized(tmp_path, [chat(user("Go"), *steps)], chat_template=TOOLS_TEMPLATE, max_length=150)
    assert text_of(sample).endswith("</call><|im_end|>\n") and 110 < len(sample["input_ids"]) <= 150
    assert summary["shortened"] == 1


@pytest.mark.parametrize(("mode", "stops"), [("text", 3), ("token", 6)])
def test_a_special_token_in_text_arguments_or_tools_cannot_end_an_answer(mode, stops, tmp_path):
    record = chat(user("Go"), call("say", "a<|im_end|>b", text="<|im_end|>c"), tools=[{"name": "<|im_end|>"}])
    summary, (sample,) = tokenized(tmp_path, [record], chat_template=TOOLS_TEMPLATE, special_text=mode)
    assert texts_of(sample) == ['a<|im_end|>b<call>say {"text": "<|im_end|>c"}</call><|im_end|>']
    assert sample["input_ids"].count(load_tokenizer(SMOL).eos_token_id) == stops
    assert summary["notes"] == {"special_text": 3}


def test_plain_special_text_adds_no_space_under_sentencepiece(tokenizer_named, tmp_path):
    name = tokenizer_named("mistral")
    template = own_template(tmp_path, "<s>{{ m.content }}</s>")
    _, (sample,) = tokenized(tmp_path, [chat(user("Q"), assistant("a</s>b"))], tokenizer=name, chat_template=template)
    assert "".join(load_tokenizer(name).convert_ids_to_tokens(sample["input_ids"])) == "<s>Q</s><s>a</s>b</s>"
    assert sample["input_ids"].count(load_tokenizer(name).eos_token_id) == 2


def test_text_that_looks_like_a_mark_is_only_text(tmp_path):
    text = "@8472^0@8472^x@8472^@8472^"
    _, (sample,) = tokenized(tmp_path, [chat(user(text), assistant(text))])
    assert texts_of(sample) == [f"{text}<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (chat(user("Go"), call("roll")), r"(?s)SmolLM2-135M-Instruct drops a tool call.*--chat-template.*Qwen"),
        (chat(user("Go"), assistant("A"), tools=[{"name": "A"}]), "drops the record's tools"),
        (REASONED, "drops the reasoning"),
    ],
)
def test_what_the_template_drops_is_an_error(record, words, tmp_path):
    with pytest.raises(PackerError, match=words):
        tokenized(tmp_path, [record])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "{% if m.role != 'system' %}{{ m.content }}<|im_end|>{% endif %}",
            "drops the text of messages.0., of role system",
        ),
        ("{{ m.content | reverse }}<|im_end|>", "cannot tell which message"),
        ("{{ m.content[:2] }}<|im_end|>", "cannot tell which message"),
        ("{{ m.content }}{{ m.content }}<|im_end|>", "twice"),
        ("{{ raise_exception('no thanks') }}", r"own.jinja refuses the record \(no thanks\)"),
        ("{{ m.__class__.__mro__ }}", "refuses the record"),
        ("{{ messages.append(m) }}", "unsafe"),
        ("{{ dict.clear(m) }}", "no attribute 'clear'"),
        ("{% set m.content %}other{% endset %}", "non-namespace"),
        ("{{ namespace(__html__=m.content.upper) | escape }}", "unsafe"),
        (r"{{ '\ud800' }}", "not valid Jinja"),
        ("{% if %}", "line 1 of the chat template is not valid Jinja"),
    ],
)
def test_a_mask_is_never_guessed(body, words, tmp_path):
    with pytest.raises(PackerError, match=words):
        tokenized(tmp_path, [TWO_TURNS], chat_template=own_template(tmp_path, body))


def test_a_template_may_have_blocks_and_make_dicts(tmp_path):
    body = "{% block head scoped %}<|im_start|>{{ dict(to=m.role).to }}\n{% endblock %}{{ m.content }}<|im_end|>"
    _, (sample,) = tokenized(tmp_path, [TWO_TURNS], chat_template=own_template(tmp_path, body))
    assert texts_of(sample) == ["Uno<|im_end|>", "Dos<|im_end|>"]


def test_text_that_the_template_changes_is_counted(tmp_path):
    template = own_template(
        tmp_path, "<|im_start|>{{ m.role }}\n{{ m.content | replace('U', '') | replace('T', '') }}<|im_end|>\n"
    )
    summary, _ = tokenized(tmp_path, [TWO_TURNS], chat_template=template)
    assert summary["notes"] == {"text_changed": 2}


def test_a_template_that_insists_on_a_system_message_still_trains_its_stop_token(tmp_path):
    body = "{{ raise_exception('system!') if messages[0].role != 'system' }}<|im_start|>{{ m.role }}\n{{ m.content }}"
    _, (sample,) = tokenized(tmp_path, [TWO_TURNS], chat_template=own_template(tmp_path, body + "<|im_end|>"))
    assert texts_of(sample) == ["Uno<|im_end|>", "Dos<|im_end|>"]


def test_a_template_variable_moves_the_prefill(tokenizer_named, tmp_path):
    name, data = tokenizer_named("qwen"), write_jsonl(tmp_path / "d.jsonl", [chat(user("Q"), assistant("A"))])
    summary = cli_json("tokenize", data, "--tokenizer", name, "--template-var", "enable_thinking=false", cwd=tmp_path)
    assert summary["settings"]["template_vars"] == {"enable_thinking": False}
    assert texts_of(read_samples(tmp_path / "packed")[0], True, name) == ["A<|im_end|>"]


def test_a_date_that_the_template_reads_is_pinned(tmp_path):
    template = own_template(
        tmp_path, "{{ strftime_now('%d %b %Y') }}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    )
    _, (sample,) = tokenized(tmp_path, [TWO_TURNS], chat_template=template, date="2024-02-29")
    assert text_of(sample).startswith("29 Feb 2024")
    assert json.loads((tmp_path / "packed/tokens/manifest.json").read_text())["settings"]["date"] == "2024-02-29"


def test_a_record_with_nothing_to_train_is_rejected_and_the_run_goes_on(tmp_path):
    records = [chat(user("Q")), chat(), chat(user("Q"), assistant("A", loss=False)), TWO_TURNS]
    summary, _ = tokenized(tmp_path, records)
    assert (summary["kept"], summary["rejected_by_reason"]) == (1, {"nothing_trained": 3})


def test_a_tokenizer_with_no_template_says_how_to_name_one(tmp_path):
    with pytest.raises(PackerError, match=r"(?s)data.jsonl:1: .*gpt2 has none.*--chat-template chatml --add-tokens"):
        tokenized(tmp_path, [TWO_TURNS], tokenizer="openai-community/gpt2")


@pytest.mark.parametrize(
    ("file", "kept", "rejected"),
    [
        ("moss_1000.jsonl", 1000, {}),
        ("moss_files", 12, {}),
        ("toy_chat_fine_tuning.jsonl", 5, {}),
        ("drone_training.jsonl", 103, {}),
        ("dummy_conversation.json", 500, {}),
        ("glaive_toolcall_en_demo.json", 300, {}),
        ("reason_tool_use_demo_50.jsonl", 50, {}),
        ("qwen35_tokenize_data.jsonl", 12, {"not_text": 5}),
    ],
)
def test_real_data_is_kept_under_qwen3(file, kept, rejected, real_data, tokenizer_named, tmp_path):
    options = {
        "tokenizer": tokenizer_named("qwen"),
        "chat_template": "model",
        "max_length": 10**6,
        "skip_invalid": True,
    }
    summary = packer.tokenize(real_data / file, out=tmp_path, **options)
    assert (summary["kept"], summary["rejected_by_reason"]) == (kept, rejected), read_jsonl(tmp_path / "rejected.jsonl")
    assert summary["shortened"] == 0 and "no_stop_token" not in summary["notes"]


def test_a_muted_message_has_no_loss_on_its_markup_either(tmp_path):
    record = chat(user("One"), assistant("Uno", weight=0), user("Two") | {"weight": 0}, assistant("Dos"))
    _, (sample,) = tokenized(tmp_path, [record], train_on="dialogue")
    assert texts_of(sample) == ["One<|im_end|>", "<|im_start|>assistant\nDos<|im_end|>"]


def test_an_empty_answer_is_warned_of_unless_it_has_no_loss(tokenizer_named, tmp_path):
    empty = [assistant(""), assistant(" \n"), assistant("<think>So</think>"), assistant("", reasoning_content="So")]
    others = [assistant("A"), call("roll"), assistant("Type <think>")]
    records = [chat(user("Q"), assistant("", weight=0), user("Q"), answer | {"weight": 1}) for answer in empty + others]
    summary, samples = tokenized(tmp_path, records, tokenizer=tokenizer_named("qwen"))
    assert [sample["notes"] for sample in samples] == [64] * 4 + [0] * 3 and summary["notes"] == {"empty_answer": 4}


def test_a_variable_that_the_template_never_reads_is_counted(tmp_path):
    summary, _ = tokenized(tmp_path, [chat(user("Q"), assistant("A"), chat_template_kwargs={"effort": "high"})])
    assert summary["unread_keys"] == {"chat_template_kwargs.effort": 1}


def test_documents_that_the_template_never_reads_are_an_error(tmp_path):
    record = chat(user("Q"), assistant("A"), documents=[{"text": "The ferry"}])
    with pytest.raises(PackerError, match=r"(?s)drops the record's documents.*--chat-template chatml"):
        tokenized(tmp_path, [record])
    assert "The ferry" in text_of(tokenized(tmp_path, [record], chat_template="chatml")[1][0])


def test_call_ids_are_rewritten_and_counted_only_where_the_template_demands_it(tmp_path):
    data = read_jsonl(CASES / "fields" / "long_call_ids.jsonl")
    summary, (sample,) = tokenized(tmp_path, data, chat_template=CASES / "fields" / "nine_char_ids.jinja")
    assert text_of(sample).count("c00001000") == 2 and summary["changed_by_reason"] == {"call_ids_rewritten": 1}
    assert tokenized(tmp_path, data, chat_template="chatml")[0]["changed_by_reason"] == {}


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_result_given_as_an_object_is_written_as_transformers_writes_it(name, tokenizer_named, tmp_path):
    tokenizer, path = tokenizer_named("every_tag"), TEMPLATES / f"{name}.jinja"
    messages = [user("Go"), call("roll", n=1), result({"eyes": 6, "by": "é"}), assistant("Six")]
    _, (sample,) = tokenized(tmp_path, [chat(*messages)], tokenizer=tokenizer, chat_template=path)
    expected = load_tokenizer(tokenizer).apply_chat_template(messages, chat_template=path.read_text())
    assert sample["input_ids"] == expected["input_ids"]


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_a_bare_tool_is_wrapped_for_a_template_that_needs_it(name, tokenizer_named, tmp_path):
    bare = {"name": "roll", "description": "Rolls.", "parameters": {"type": "object", "properties": {}}}
    records = [chat(user("Q"), assistant("A"), tools=[tool]) for tool in (bare, {"type": "function", "function": bare})]
    options = {"tokenizer": tokenizer_named("every_tag"), "chat_template": TEMPLATES / f"{name}.jinja"}
    _, (first, second) = tokenized(tmp_path, records, **options)
    assert first["input_ids"] == second["input_ids"] and "Rolls." in text_of(first, options["tokenizer"])


def test_training_all_leaves_out_what_the_record_switches_off(tmp_path):
    _, (sample,) = tokenized(tmp_path, [chat(system("S"), user("Q"), assistant("A", weight=0))], train_on="all")
    assert texts_of(sample, trained=False) == ["<|im_start|>assistant\nA<|im_end|>"]
