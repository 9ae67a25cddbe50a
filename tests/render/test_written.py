"""Markup that the data has written itself."""

import pytest

from packer import PackerError
from packer.model import Conversation
from packer.render.written import has_marked_up_prompt, marked_up_draft
from packer.tokenizing.policy import weighed
from tests.real_tokenizers import EACH_PUBLISHED, SMOL, TEMPLATES, template
from tests.render.rig import renderer_for, text_of, trained_of
from tests.support import CASES, assistant, call, chat, load_tokenizer, system, texts_of, tokenized, user

HYBRID = CASES / "defaults" / "hybrid.jinja"
QUESTION = "<|im_start|>user\nA metal?<|im_end|>\n"
HEADER = "<|im_start|>assistant\n"
FOREIGN = [
    "<s>[INST] A metal? [/INST]",
    "<|user|>\nA metal?</s>\n<|assistant|>\n",
    "<bos><start_of_turn>user\nA metal?<end_of_turn>\n<start_of_turn>model\n",
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nA metal?<|eot_id|>",
    "<｜begin▁of▁sentence｜><｜User｜>A metal?<｜Assistant｜>",
]


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n", "<|im_end|> <|im_end|>"])
def test_an_answer_that_ends_in_the_stop_marker_has_one_stop_token(ending, tmp_path):
    def record(ending):
        return chat(user("Q"), assistant(f"Say <|im_end|> so{ending}"), user("Q"), assistant(f"B{ending}"))

    summary, (marked, clean) = tokenized(tmp_path, [record(ending), record("")])
    assert (marked["input_ids"], marked["no_loss_spans"]) == (clean["input_ids"], clean["no_loss_spans"])
    assert marked["input_ids"].count(2) == 5 and summary["changed_by_reason"] == {"stop_marker_removed": 1}


@pytest.mark.parametrize("thought", ["", "<think>T</think>"])
def test_an_answer_that_is_only_the_stop_marker_is_empty_and_has_no_loss(thought, tmp_path):
    _, (sample,) = tokenized(tmp_path, [chat(user("Q"), assistant(f"{thought}<|im_end|>"), user("Q"), assistant("B"))])
    assert texts_of(sample) == ["B<|im_end|>"]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [(QUESTION + HEADER, "Zinc."), (QUESTION + HEADER, "Zinc.<|im_end|>\n"), (QUESTION, HEADER + "Zinc.<|im_end|>")],
)
def test_a_prompt_in_the_models_markup_gets_no_second_template(prompt, answer, tmp_path):
    summary, (sample,) = tokenized(tmp_path, [{"prompt": prompt, "completion": answer}])
    assert sample["input_ids"] == load_tokenizer(SMOL).encode(f"{QUESTION}{HEADER}Zinc.<|im_end|>")
    assert texts_of(sample) == ["Zinc.<|im_end|>"]
    assert (summary["changed_by_reason"], summary["warnings"]) == ({"already_in_markup": 1}, [])


@pytest.mark.parametrize("name", EACH_PUBLISHED)
def test_each_templates_own_prompt_is_known_as_such(name, facts):
    renderer = renderer_for(template(name), facts, replays=False)
    own = renderer.default
    prompt = own.dialect.probe([user("Q"), assistant("Earlier"), user("Q")], prompt=True) + own.markup.implied
    conversation = Conversation([user(prompt), assistant("A")])
    if prompt.lstrip()[0].isalpha():  # such a prompt looks like any other text
        assert name.startswith(("idefics", "llava"))
        return
    assert has_marked_up_prompt(conversation, own)
    draft = weighed(marked_up_draft(conversation, own), "assistant", set())
    assert (text_of(draft), trained_of(draft)) == (f"{prompt}A{own.stop_markers[0]}", [f"A{own.stop_markers[0]}"])


@pytest.mark.parametrize("bos", ["", "<s>"])
@pytest.mark.parametrize("stop", ["", "</s>"])
def test_markup_gets_one_bos_and_one_stop_token(bos, stop, tokenizer_named, tmp_path):
    name, prompt = tokenizer_named("mistral"), f"{bos}[INST] Q [/INST]"
    records = [{"prompt": prompt, "completion": f" A{stop}"}, {"text": f"{prompt} A{stop}"}]
    _, samples = tokenized(tmp_path, records, tokenizer=name)
    expected = load_tokenizer(name).encode("<s>[INST] Q [/INST] A</s>", add_special_tokens=False)
    assert [sample["input_ids"] for sample in samples] == [expected, expected]


@pytest.mark.parametrize(
    "record",
    [
        chat(system("Rules"), user(QUESTION + HEADER), assistant("A")),
        chat(user(QUESTION + HEADER), call("roll")),
        chat(user(f"{QUESTION}{HEADER}A<|im_end|>\n{QUESTION}"), assistant("A")),
        chat(user(QUESTION + HEADER), assistant(f"A<|im_end|>\n{QUESTION}{HEADER}B")),
        chat(user(QUESTION), assistant("A")),
    ],
)
def test_a_prompt_in_the_markup_that_leads_to_no_one_answer_is_refused(record, tmp_path):
    with pytest.raises(PackerError, match=r"(?s)data.jsonl:1: .*markup.*Rewrite it as messages"):
        tokenized(tmp_path, [record])


@pytest.mark.parametrize("prompt", FOREIGN)
def test_another_models_markup_is_refused_unless_it_is_meant_as_text(prompt, tmp_path):
    for record in ({"prompt": prompt, "completion": "Zinc."}, {"text": f"{prompt}Zinc."}):
        with pytest.raises(PackerError, match=r"(?s)no conversation in the markup of.*--special-text text"):
            tokenized(tmp_path, [record])
        assert tokenized(tmp_path, [record], special_text="text")[0]["kept"] == 1


@pytest.mark.parametrize("prompt", ["Be brief.<｜User｜>A metal?<｜Assistant｜><think>\n", f"A metal?\n{HEADER}"])
def test_a_prompt_that_only_ends_in_markup_is_refused(prompt, tmp_path):
    with pytest.raises(PackerError, match=r"the prompt ends in .* no conversation in the markup"):
        tokenized(tmp_path, [{"prompt": prompt, "completion": "Zinc."}])


@pytest.mark.parametrize("text", ["<html>user\n", "[1] Cite it", "<|im_end|> is what?", f"What is {QUESTION}{HEADER}?"])
def test_a_question_that_only_quotes_markup_is_text(text, tmp_path):
    summary, (sample,) = tokenized(tmp_path, [chat(user(text), assistant("A"))])
    assert sample["input_ids"].count(2) == 3 and summary["changed_by_reason"] == {}


@pytest.mark.parametrize(
    "answer",
    [
        "Write:\n```\n</think>\n```\nDone.",
        "End on `</think>`.",
        "End on </think> then.",
        "<think>So</think>Use `</think>`",
    ],
)
@pytest.mark.parametrize("later", [[], [user("Q"), assistant("B")]])
def test_a_thoughts_tag_that_is_only_mentioned_is_text_or_the_record_is_refused(answer, later, tmp_path):
    record = chat(user("Q"), assistant(answer), *later)
    with pytest.raises(PackerError, match=r"acts on the .*</think> in messages\[1\]"):
        tokenized(tmp_path, [record], chat_template=HYBRID)
    assert texts_of(tokenized(tmp_path, [record], chat_template="chatml")[1][0])[0] == f"{answer}<|im_end|>"


def test_a_mention_in_a_turn_that_is_cut_is_of_no_account(tmp_path):
    record = chat(user("Q"), assistant("A"), user("Q " * 200), assistant("End on `</think>`."))
    assert tokenized(tmp_path, [record], chat_template=HYBRID, max_length=100)[0]["shortened"] == 1


def test_a_reply_that_ends_in_a_stray_tag_is_not_empty(tmp_path):
    record = chat(user("Q"), assistant("Done.\n</think>", reasoning_content="Hm."))
    summary, (sample,) = tokenized(tmp_path, [record], chat_template=str(TEMPLATES / "qwen3.jinja"))
    assert "Done." in texts_of(sample)[0] and "empty_answer" not in summary["notes"]
