"""Past a limit comes a clear refusal; below it, the work stays linear."""

import gzip
import itertools
import json
import resource
import time

import pytest

import packer
from packer import PackerError
from packer.encode.reference import Reference
from packer.json_text import MAX_DEPTH, MAX_RECORD_BYTES
from packer.render import sandbox
from packer.render.quick import QuickTemplate
from tests.real_tokenizers import TEMPLATES
from tests.support import (
    TOOLS_TEMPLATE,
    assistant,
    call,
    chat,
    load_tokenizer,
    read_jsonl,
    result,
    text_of,
    texts_of,
    tokenized,
    user,
)

GOOD = chat(user("Q"), assistant("A"))


def test_a_line_that_unpacks_past_the_limit_is_refused_or_skipped(tmp_path):
    path = tmp_path / "bomb.gz"
    line = json.dumps(GOOD).encode() + b"\n"
    path.write_bytes(gzip.compress(line + b'{"a": "' + b"x" * (2 * MAX_RECORD_BYTES) + b'"}\n' + line, 1))
    with pytest.raises(PackerError, match=r"bomb\.gz, record 2: the record is larger than 32 MiB"):
        packer.tokenize(path, out=tmp_path / "out")
    assert packer.tokenize(path, out=tmp_path / "out", skip_invalid=True, workers=1)["kept"] == 2
    assert [(entry["line"], entry["reason"]) for entry in read_jsonl(tmp_path / "out/rejected.jsonl")] == [
        (2, "too_large")
    ]


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_deep_nesting_is_refused(depth, form, tmp_path):
    (tmp_path / "deep").write_text(form.replace("{}", '{"a": ' + "[" * depth + "]" * depth + "}"))
    with pytest.raises(PackerError, match="deep, record 1: the record is nested more than 100 deep"):
        packer.tokenize(tmp_path / "deep", out=tmp_path / "out")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{{ 9**(9**9) }}", "computes a number"),
        ("{% set s = 'x' * 10**6 %}{% for a in range(99999) %}{{ s }}{% endfor %}", "writes more than 128 MiB"),
        ("{{ 'x' * 10**10 }}", "128 MiB of text"),
        ("{{ 'x'.ljust(3000000000)[0] }}", "128 MiB of text"),
        ("{{ 'x' | center(3000000000) | length }}", "128 MiB of text"),
        ("{{ ('%3000000000s' % 'x')[0] }}", "128 MiB of text"),
        ("{{ ('x' * 10**5).replace('x', 'x' * 10**5)[0] }}", "128 MiB of text"),
        (
            "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "128 MiB of text",
        ),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('x') }}", "128 MiB of text"),
        ("{% set t %}{% for a in range(99999) %}{{ 'x' * 10**4 }}{% endfor %}{% endset %}", "128 MiB of text"),
        ("{{ (['x' * 10**6] * 10**4) | join }}", "128 MiB of text"),
    ],
)
def test_a_record_on_which_a_template_runs_away_is_too_large(source, words, tmp_path, monkeypatch):
    if words == "steps":
        monkeypatch.setattr(sandbox, "MAX_STEPS", 5000)
    path = tmp_path / "t.jinja"
    path.write_text("{% if messages[0].content == 'Run' %}" + source + "{% endif %}" + TOOLS_TEMPLATE.read_text())
    summary, _ = tokenized(tmp_path, [chat(user("Run"), assistant("A")), GOOD], chat_template=path, skip_invalid=True)
    assert (summary["kept"], summary["rejected_by_reason"]) == (1, {"too_large": 1})
    assert words in read_jsonl(tmp_path / "packed/rejected.jsonl")[0]["detail"]


def test_rendering_neither_reads_the_clock_nor_limits_the_process(tmp_path, monkeypatch):
    hours = itertools.count(step=3600)
    limits = []
    monkeypatch.setattr(resource, "setrlimit", lambda *given: limits.append(given))
    render = sandbox.Sandbox.render

    def suspended(self, variables, steps):
        with monkeypatch.context() as patch:
            for clock in ("monotonic", "time", "perf_counter", "process_time"):
                patch.setattr(time, clock, lambda: next(hours))
            return render(self, variables, steps)

    monkeypatch.setattr(sandbox.Sandbox, "render", suspended)
    assert tokenized(tmp_path, [GOOD], skip_invalid=True)[0]["kept"] == 1 and limits == []


def test_a_template_that_always_runs_away_stops_the_run(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ 'x'.ljust(3000000000) }}")
    with pytest.raises(PackerError, match=r"(?s)128 MiB of text.*Name another template"):
        tokenized(tmp_path, [GOOD], chat_template=tmp_path / "t.jinja", skip_invalid=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("vocabulary", "odd"), [("qwen", "cafe\u0301"), ("qwen", "<|im_end|>"), ("smol", "\x04"), ("mistral", "▁")]
)
def test_one_odd_character_sends_little_of_a_long_text_to_the_reference(
    vocabulary, odd, tokenizer_named, tmp_path, monkeypatch
):
    encode, sizes = Reference.encode, []
    monkeypatch.setattr(Reference, "encode", lambda *given: sizes.append(len(given[1])) or encode(*given))
    name, half = tokenizer_named(vocabulary), "Some words, 中文。\n 1234  " * 8000
    record = chat(user("Q"), assistant(f"{half}{odd} {half}end"))
    summary, (sample,) = tokenized(tmp_path, [record], tokenizer=name, max_length=10**6)
    assert 0 < sum(sizes) < len(half) / 2 and sum(summary["notes"].values()) == 1
    expected = load_tokenizer(name).apply_chat_template(record["messages"], tokenize=False)
    if odd == "<|im_end|>":
        assert text_of(sample, name) == expected
    else:
        assert sample["input_ids"] == load_tokenizer(name).encode(expected, add_special_tokens=False)
    assert texts_of(sample, True, name)[0].endswith(f"end{load_tokenizer(name).eos_token}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "laguna", "mistral_medium_3_5"])
def test_the_messages_rendered_grow_as_the_conversation_does(name, tmp_path, monkeypatch):
    render, rendered = sandbox.Sandbox.render, []

    def counting(self, variables, steps):
        rendered[-1] += len(variables["messages"])
        return render(self, variables, steps)

    monkeypatch.setattr(sandbox.Sandbox, "render", counting)

    def with_id(answer, n):
        return answer | {"tool_calls": [answer["tool_calls"][0] | {"id": f"id{n}"}]}

    def turn(n):
        return (
            user(f"Q{n}"),
            with_id(call("f", n=n), n),
            result(f"R{n}") | {"tool_call_id": f"id{n}"},
            assistant(f"A{n}"),
        )

    for turns in (100, 1000):
        rendered.append(0)
        record = chat(*(message for n in range(turns) for message in turn(n)))
        assert (
            tokenized(tmp_path, [record], chat_template=TEMPLATES / f"{name}.jinja", add_tokens=True)[0]["shortened"]
            == 1
        )
    assert rendered[1] <= 10 * rendered[0]


def test_cutting_an_agent_run_takes_few_renderings(tmp_path, monkeypatch):
    draft, counts = QuickTemplate.draft, []
    monkeypatch.setattr(QuickTemplate, "draft", lambda *given: counts.append(1) or draft(*given))
    steps = [m for n in range(200) for m in (call("f", n=n) | {"reasoning_content": "think " * 50}, result("ok"))]
    record = chat(user("Go"), *steps, user("More"), assistant("A"))
    summary, _ = tokenized(tmp_path, [record], chat_template=TEMPLATES / "qwen3.jinja", max_length=5000)
    assert 4800 < summary["tokens"] <= 5000 and len(counts) <= 10


def test_one_unbroken_word_of_a_million_characters_is_kept(tmp_path):
    summary, (sample,) = tokenized(tmp_path, [chat(user("Q"), assistant("ab" * 500_000))], max_length=10**6)
    assert summary["trained_tokens"] == 500_001 and summary["notes"] == {} and len(sample["no_loss_spans"]) == 2
