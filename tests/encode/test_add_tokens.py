"""--add-tokens: which tokens it adds, and the tokenizer that it leaves in the output."""

from dataclasses import replace

import pytest

from packer.render.template import Template
from packer.store.tokenizer import read_facts
from packer.tokenizing.markers import markers_of
from tests import real_tokenizers
from tests.real_tokenizers import MARKERS, SMOL
from tests.support import SAMPLES, assistant, call, chat, cli, moss, result, system, tokenized, user

GPT2 = "openai-community/gpt2"
CHAT = chat(system("S"), user("Q"), call("add", a=1), result("1"), assistant("<think>Hm.</think> A"))
MOSS = moss(("Q", "None", "None", "None", "A"))


def saved(tmp_path):
    return real_tokenizers.load(tmp_path / "packed" / "tokenizer")


@pytest.mark.parametrize("name", ["small_base", "mistral"])
def test_a_base_model_gets_a_tokenizer_that_gives_the_same_ids(name, tokenizer_named, tmp_path):
    has_bos, name = name == "mistral", tokenizer_named(name)
    summary, (sample,) = tokenized(tmp_path, [CHAT], tokenizer=name, chat_template="chatml", add_tokens=True)
    base, tokenizer = real_tokenizers.load(name), saved(tmp_path)
    assert (summary["added_tokens"], summary["warnings"]) == (["<|im_start|>", "<|im_end|>"], [])
    assert summary["embedding_size"] == len(tokenizer) == len(base) + 2
    assert tokenizer.apply_chat_template(CHAT["messages"], return_dict=False) == sample["input_ids"]
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|im_end|>", base.eos_token)
    assert sample["input_ids"].count(tokenizer.eos_token_id) == len(CHAT["messages"])
    assert (sample["input_ids"][0] == base.bos_token_id) == has_bos
    assert "<|im_" not in tokenizer.decode(sample["input_ids"], skip_special_tokens=True)


def test_the_tokenizers_own_barred_eos_hides_no_marker_of_another_kind(tokenizer_named, tmp_path):
    (tmp_path / "mistral.jinja").write_text(real_tokenizers.template("mistral"))
    options = {"tokenizer": tokenizer_named("small_base"), "chat_template": tmp_path / "mistral.jinja"}
    summary, _ = tokenized(tmp_path, [chat(user("Q"), assistant("A"))], **options, add_tokens=True)
    assert summary["added_tokens"] == ["[INST]", "[/INST]"]


def test_a_base_model_works_in_one_command(tmp_path):
    flags = ["--tokenizer", GPT2, "--chat-template", "chatml", "--add-tokens"]
    done = cli("tokenize", SAMPLES / "chat.jsonl", *flags, "--max-length", 1024, cwd=tmp_path)
    assert "warning" not in done.stderr
    assert "<|im_start|> <|im_end|>; the embedding needs 50,259 rows" in done.stdout


def test_moss_data_gets_its_five_markers_and_a_template_for_them(tokenizer_named, tmp_path):
    summary, (sample,) = tokenized(tmp_path, [MOSS], tokenizer=tokenizer_named("small_chat"), add_tokens=True)
    tokenizer = saved(tmp_path)
    assert (summary["added_tokens"], summary["warnings"], tokenizer.eos_token) == (MARKERS, [], "<eom>")
    messages = [system("Be kind."), user("Q"), assistant("A")]
    assert tokenizer.apply_chat_template(messages, return_dict=False) == sample["input_ids"]


@pytest.mark.parametrize(
    ("records", "added"),
    [([MOSS], MARKERS), ([CHAT], ["<|im_start|>", "<|im_end|>"])],
    ids=["MOSS", "chat"],
)
def test_only_the_markup_of_the_input_gets_tokens(records, added, tokenizer_named, tmp_path):
    base = real_tokenizers.load(tokenizer_named("small_base"))
    base.chat_template = real_tokenizers.template("qwen2_5")
    base.save_pretrained(tmp_path / "model")
    assert tokenized(tmp_path, records, tokenizer=tmp_path / "model", add_tokens=True)[0]["added_tokens"] == added


def test_a_model_that_has_its_markers_keeps_its_ids(tokenizer_named, tmp_path):
    record, name = chat(user("Q"), assistant("A")), tokenizer_named("small_chat")
    _, before = tokenized(tmp_path, [record], tokenizer=name)
    summary, after = tokenized(tmp_path, [record], tokenizer=name, add_tokens=True)
    assert (summary["added_tokens"], summary["embedding_size"], after) == ([], 2000, before)
    assert saved(tmp_path).chat_template == real_tokenizers.load(SMOL).chat_template


def test_a_tokenizer_written_in_python_gets_the_tokens_too(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "slow")
    _, (sample,) = tokenized(tmp_path, [CHAT], tokenizer=tmp_path / "slow", chat_template="chatml", add_tokens=True)
    assert saved(tmp_path).apply_chat_template(CHAT["messages"], return_dict=False) == sample["input_ids"]
    assert sample["input_ids"][-2] == saved(tmp_path).eos_token_id


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("qwen3", "<|im_start|> <|im_end|>"),
        ("qwen3_coder", "<|im_start|> <|im_end|>"),
        ("olmo3_instruct", "<|im_start|> <|im_end|>"),
        ("llama3_1", "<|start_header_id|> <|end_header_id|> <|eot_id|>"),
        ("gemma3", "<start_of_turn> <end_of_turn>"),
        ("phi4_mini", "<|system|> <|user|> <|assistant|> <|tool|> <|end|>"),
        ("gptoss", "<|start|> <|message|> <|end|> <|channel|> <|return|> <|call|>"),
        ("mistral", "[INST] [/INST]"),
    ],
)
def test_markers_are_told_from_ordinary_tags(name, markers, packed_once):
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    facts = replace(read_facts(packed_once / "tokenizer"), named_tokens=named, special=["</s>"], added=["</s>"])
    template = Template(real_tokenizers.template(name), name, {}, "2000-01-01", facts, "text")
    assert set(markers_of(template)) - set(named.values()) == set(markers.split())
