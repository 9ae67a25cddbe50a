"""Masks against the slow and obvious version, and replays against the full path, under published and odd templates."""

import random
import threading
from itertools import count, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packer
from packer.model import Conversation
from packer.render.mould import Mould
from packer.render.replay import Replay
from packer.render.sandbox import Sandbox
from tests.real_tokenizers import EACH_PUBLISHED, template
from tests.render import slow
from tests.render.rig import all_of, draft_of, renderer_for, text_of, trained_of
from tests.support import (
    assistant,
    call,
    chat,
    load_tokenizer,
    read_samples,
    result,
    system,
    texts_of,
    user,
    write_jsonl,
)

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": CITY}}]
# Plain text comes most often, so that gaps repeat with other texts.
BEFORE = ["", "", "", "", "Well, ", " ", "\n", "nothink ", "中文", '"', "a long way round to ", "It's "]
AFTER = ["", "", "", "", ".", " /no_think", "\n", "?", " 🙂", " a\\b\n\nc", " nothink"]


@st.composite
def conversations(draw, calls=True):
    numbers = count()

    def text():
        return f"{draw(st.sampled_from(BEFORE))}W{next(numbers)}X{draw(st.sampled_from(AFTER))}"

    def answer():
        kind = draw(st.sampled_from(["plain", "plain", "field", "inline"]))
        if kind == "field" and calls:
            return assistant(text(), reasoning_content=text())
        return assistant(f"<think>\n{text()}\n</think>\n\n{text()}" if kind == "inline" else text())

    messages, has_calls = [system(text())] if draw(st.booleans()) else [], False
    for _ in range(draw(st.integers(1, 2))):
        messages.append(user(text()))
        if calls and draw(st.integers(0, 3)) == 0:
            arguments = {"city": text(), **draw(st.sampled_from([{}, {"days": 3}, {"at": [1.5, {"x": None}]}]))}
            made = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
            messages += [assistant("", tool_calls=[made]), result(text())]
            has_calls = True
        messages.append(answer())
    return Conversation(messages, TOOLS if has_calls else None)


def compare(source, batch, facts, tokenizer):
    """Returns how many masks were compared with the slow version's."""
    fast, full = renderer_for(source, facts), renderer_for(source, facts, replays=False)
    drafts = [draft_of(fast, conversation) for conversation in batch]
    compared = 0
    for conversation, draft in zip(batch, drafts, strict=True):
        # The full path remembers nothing, so this also shows that the order of the records is of no account.
        assert all_of(draft) == all_of(draft_of(full, conversation)), conversation
        if isinstance(draft, str):
            continue

        def render(messages, prompt, tools=conversation.tools, **variables):
            options = {"chat_template": source, "add_generation_prompt": prompt, "tokenize": False}
            if "['content'][0]['t" in source:  # it takes a text only as a list of parts
                messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
            return tokenizer.apply_chat_template(messages, tools=tools, **options, **variables)

        try:
            whole = render(conversation.messages, False)
        except Exception:  # the template takes these messages only in another form
            continue
        text = text_of(draft)
        if slow.WORD.findall(whole) != slow.WORD.findall(text) or "{'city'" in whole:
            continue  # likewise: it drops reasoning under this key, or prints the arguments as Python does
        assert text.startswith(whole), conversation
        appended = text[len(whole) :]
        expected = slow.trained_texts(render, conversation.messages, "enable_thinking" in source)
        assert "|".join(trained_of(draft)) == "|".join(expected) + appended, conversation
        compared += 1
    return compared


@pytest.mark.parametrize("name", EACH_PUBLISHED)
def test_published_templates_give_the_slow_versions_masks_or_refuse(name, facts, tokenizer_named):
    tokenizer, batch = load_tokenizer(tokenizer_named("every_tag")), []
    settings(max_examples=25)(given(conversations())(lambda conversation: batch.append(conversation)))()
    assert compare(template(name), batch, facts, tokenizer) > 0


CONDITIONS = [
    "true",
    "false",
    "'nothink' in messages[0].content",
    "messages[-1].content.endswith('/no_think')",
    "messages[-1].content.startswith('Well')",
    "messages[-1].content[-1] == '?'",
    "messages[-1].content[:2] == '中文'",
    "messages[-1].content|length > 12",
    "messages[-1].content|length is odd",
    "messages[-1].content.split()|length > 1",
    "messages[-1].content.isascii()",
    "messages[-1].content is upper",
    "messages[-1].content < 'W'",
    "'%.4s' % messages[-1].content == 'Well'",
    "'{:.4}'.format(messages[-1].content) == 'Well'",
    "messages[-1].content|list|select('eq', '.')|list",
    "messages|map(attribute='content')|join|wordcount > 3",
    "(messages|map(attribute='content')|sort|first) == messages[0].content",
    "messages|selectattr('content', 'in', 'W0X W1X')|list",
    "{'W0X': 1}.get(messages[0].content)",
    "'\\\\' in messages[-1].content|tojson",
    "messages[-1].content|title == messages[-1].content.title()",
    "namespace([(messages[0].content, 1)]).W0X",
    "messages|length > 2",
    "messages[0].role == 'system'",
    "ns.seen",
]
BODIES = [
    "m.content",
    "m.content|trim",
    "m.content.rstrip('.')",
    "m.content.replace('\\n\\n', '\\n')",
    "m.content.split('</think>')[-1].lstrip() if not loop.last else m.content",
    "m.content.replace(' /no_think', '')",
    "m.content|tojson if m.role == 'user' else m.content",
]


@st.composite
def odd_templates(draw):
    header = draw(st.sampled_from(["<|im_start|>ROLE\n", "### ROLE:\n", "[ROLE] "]))
    opening = draw(st.sampled_from(["", "<think></think>", "Answer: "]))
    prefill = draw(st.sampled_from([opening, opening, "<think>\n", "Well"]))
    spelling_out = "{% for letter in m.content if letter == '?' %}{% set ns.seen = true %}{% endfor %}"
    return (
        "{% set ns = namespace(seen=false) %}{% for m in messages %}"
        f"{draw(st.sampled_from(['', '', '', spelling_out]))}"
        f"{header.replace('ROLE', '{{ m.role }}')}"
        f"{{{{ {opening!r} if m.role == 'assistant' }}}}{{{{ {draw(st.sampled_from(BODIES))} }}}}<|im_end|>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{header.replace('ROLE', 'assistant')}"
        f"{{{{ {prefill!r} if CONDITION }}}}{{% endif %}}"
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("condition", CONDITIONS)
def test_odd_templates_give_the_slow_versions_masks_or_refuse(condition, facts, tokenizer_named):
    tokenizer, compared = load_tokenizer(tokenizer_named("every_tag")), []

    @settings(max_examples=8)
    @given(odd_templates(), st.lists(conversations(calls=False), min_size=15, max_size=15))
    def run(source, batch):
        compared.append(compare(source.replace("CONDITION", condition), batch, facts, tokenizer))

    run()
    assert sum(compared) > 40


def test_the_masks_are_the_same_in_any_order_and_with_any_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("packer.read.chunks.CHUNK_BYTES", 1)
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<think></think>' if m.role == 'assistant' }}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '<think></think>' if messages[-1].content[-1] == '?' }}{% endif %}"
    )
    (tmp_path / "t.jinja").write_text(source)
    expected = {f"A{n}": "<think></think>" * (n % 2) + f"A{n}<|im_end|>" for n in range(24)}
    records = [chat(user(f"Q{n}" + "?."[n % 2]), assistant(f"A{n}")) for n in range(24)]
    for workers in (1, 2):
        random.Random(workers).shuffle(records)
        files = [write_jsonl(tmp_path / f"{part}.jsonl", records[part::3]) for part in range(3)]
        packer.tokenize(files, out=tmp_path / "out", chat_template=tmp_path / "t.jinja", workers=workers)
        assert sorted(texts_of(sample)[0] for sample in read_samples(tmp_path / "out")) == sorted(expected.values())


def agent(n, calls, name):
    """Each has other words, white space, tools, ids and arguments."""
    thought = {} if name in ("llama3_1", "gemma4") else {"reasoning_content": f"So\n{n}"}
    messages = [user(f"Q{n}"), assistant(f"A{n}\n"), user(f" Q{n}")]
    for step in range(calls):
        function = {"name": f"f{n}", "arguments": {"city": f"é{n}", "days": n}}
        made = {"id": f"call{n}n{step:03}", "type": "function", "function": function}
        messages += [assistant("", tool_calls=[made]), result(f'"rain"\n{n}') | {"tool_call_id": made["id"]}]
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "name": f"f{n}"}}]
    return Conversation([*messages, assistant(f"A{n}", **thought)], tools)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "gemma4", "mistral_medium_3_5"]
)
def test_an_agents_run_of_a_new_length_with_new_tools_needs_no_full_path(name, facts, monkeypatch):
    renderer = renderer_for(template(name), facts)
    for _ in range(2):  # the first replay is checked
        draft_of(renderer, agent(1, 3, name))
    expected = all_of(draft_of(renderer_for(template(name), facts, replays=False), agent(2, 7, name)))
    monkeypatch.delattr("packer.render.template.Template.examine")
    assert all_of(draft_of(renderer, agent(2, 7, name))) == expected and not isinstance(expected, str)


@pytest.mark.parametrize("name", ["gemma4", "gptoss"])
def test_the_full_path_renders_a_long_run_no_more_often_than_a_short_one(name, facts, monkeypatch):
    renderer, render, counts = renderer_for(template(name), facts, replays=False), Sandbox.render, []
    monkeypatch.setattr(Sandbox, "render", lambda *arguments: counts.append(counts.pop() + 1) or render(*arguments))
    for calls in (3, 60):
        counts.append(0)
        assert not isinstance(draft_of(renderer, agent(1, calls, name)), str)
    assert counts[0] == counts[1] > 1


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "mistral"])
def test_a_plain_chat_with_known_roles_and_any_white_space_needs_no_jinja(name, facts, monkeypatch):
    renderer = renderer_for(template(name), facts)
    draft_of(renderer, Conversation([user("Q"), assistant("A ")] * 2))
    ragged = Conversation([user(" One"), assistant("Uno 中"), user("Two"), assistant("Dos\n")])
    expected = all_of(draft_of(renderer_for(template(name), facts, replays=False), ragged))
    monkeypatch.delattr("packer.render.sandbox.Sandbox.render")
    assert all_of(draft_of(renderer, ragged)) == expected and not isinstance(expected, str)


@pytest.mark.parametrize("body", ["", "|trim", ".lstrip('\\n')", ".rstrip().lstrip('\\n')", ".strip(' ')"])
@pytest.mark.parametrize("prefill", ["", " ", "\n\n", "\t", "\r\n", "\u3000"])
def test_white_space_at_the_ends_of_a_text_has_the_full_paths_mask(body, prefill, facts):
    source = f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:{{{{ m.content{body} }}}}<|im_end|>{{% endfor %}}"
    source += f"{{{{ {'<|im_start|>assistant:' + prefill!r} if add_generation_prompt }}}}"
    fast, full = renderer_for(source, facts), renderer_for(source, facts, replays=False)
    for before, after in product(["", " ", "\n", "\n\n \n", "\t", "\r\n", "\n\u3000"], repeat=2):
        conversation = Conversation([user(f"{after}Q{before}"), assistant(f"{before}A{after}")])
        assert all_of(draft_of(fast, conversation)) == all_of(draft_of(full, conversation))


def with_results(*outputs, **arguments):
    steps = [
        it for n, output in enumerate(outputs) for it in (call(f"step_{'abcdef'[n]}", **arguments), result(output))
    ]
    return Conversation([user("Q"), *steps, assistant("Done")], TOOLS)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4"])
def test_blank_and_short_results_need_no_full_path(name, facts, monkeypatch):
    renderer = renderer_for(template(name), facts)
    for _ in range(2):
        draft_of(renderer, with_results("rain", "", "sun", "", city="Oslo"))
    other = with_results("1", "", "Rome", "", "1", "", city="Rome 1")
    expected = all_of(draft_of(renderer_for(template(name), facts, replays=False), other, "dialogue"))
    monkeypatch.delattr("packer.render.template.Template.examine")
    assert all_of(draft_of(renderer, other, "dialogue")) == expected and not isinstance(expected, str)


@pytest.mark.parametrize(("opening", "variables"), [([system("")], None), ([], {"enable_thinking": False, "id": 7})])
def test_an_empty_system_message_or_a_switch_needs_no_jinja(opening, variables, facts, monkeypatch):
    renderer = renderer_for(template("qwen3"), facts)
    draft_of(renderer, Conversation([user("Q"), assistant("A")]))
    draft_of(renderer, Conversation([*opening, user("Q"), assistant("A")], variables=variables))
    other = Conversation([*opening, user("One"), assistant("Uno")], variables=variables)
    expected = all_of(draft_of(renderer_for(template("qwen3"), facts, replays=False), other))
    monkeypatch.delattr("packer.render.sandbox.Sandbox.render")
    assert all_of(draft_of(renderer, other)) == expected and not isinstance(expected, str)


def test_a_change_to_the_white_space_beside_a_tag_is_counted_whatever_came_before(facts):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    source += "{{ m.content.replace('\\n\\n', '\\n') }}<|im_end|>{% endfor %}"
    fast, full = renderer_for(source, facts), renderer_for(source, facts, replays=False)
    for space in ("\n", "\n", "\n\n"):
        conversation = Conversation([user("Q"), assistant(f"<think>So</think>{space}Zinc")])
        assert all_of(draft_of(fast, conversation)) == all_of(draft_of(full, conversation))


@pytest.mark.parametrize(
    "condition", ["messages[-1].name == 'Ann'", "'Ann' in messages|tojson", "'Ann' in messages[-1].values()"]
)
def test_a_prefill_that_depends_on_a_name_is_not_remembered(condition, facts):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ 'So: ' if m.role == 'assistant' }}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ 'So: ' if CONDITION }}{% endif %}"
    ).replace("CONDITION", condition)
    renderer = renderer_for(source, facts)
    for name, trained in [("Bob", "So: A"), ("Bob", "So: A"), ("Ann", "A")]:
        conversation = Conversation([user("Q") | {"name": name}, assistant("A")])
        assert trained_of(draft_of(renderer, conversation)) == [f"{trained}<|im_end|>"]


def test_a_prefill_that_depends_on_the_number_of_tools_is_not_remembered(facts):
    source = (
        "{{ tools|tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ 'So: ' if m.role == 'assistant' }}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ 'So: ' if tools and tools|length > 1 }}{% endif %}"
    )
    renderer = renderer_for(source, facts)
    for count_of_tools, trained in [(1, "So: A"), (1, "So: A"), (2, "A")]:
        conversation = Conversation([user("Q"), assistant("A")], TOOLS * count_of_tools)
        assert trained_of(draft_of(renderer, conversation)) == [f"{trained}<|im_end|>"]


def test_no_mould_is_made_twice_in_a_chunk_however_many_role_sequences_there_are(facts, monkeypatch):
    monkeypatch.setattr("packer.render.quick.MOST_MOULDS", 2)
    renderer, make, made = renderer_for(template("qwen3"), facts), Mould.__init__, []
    monkeypatch.setattr(Mould, "__init__", lambda *arguments: made.append(make(*arguments)))
    for chunk in (1, 2):
        renderer.start_chunk()
        for turns in (1, 2, 3) * 3:
            draft_of(renderer, Conversation([user("Q"), assistant("A")] * turns))
        assert len(made) == 2 * chunk


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_template_that_looks_at_the_words_gives_its_own_text_for_each(condition, facts):
    source = (
        "{% set ns = namespace(seen=false) %}{% for letter in messages[0].content if letter == '?' %}"
        "{% set ns.seen = true %}{% endfor %}" * (condition == "ns.seen")
    )
    source += f"{{% set all = messages %}}{{% set messages = all[:1] %}}{{{{ 'Yes' if {condition} else 'No' }}}}"
    source += "{% for m in all %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    fast, full = renderer_for(source, facts), renderer_for(source, facts, replays=False)
    for question in ["Hi", "W0X", *(f"{before}W{after}" for before in BEFORE[4:] for after in AFTER[4:])]:
        conversation = Conversation([user(question), assistant("A")])
        assert all_of(draft_of(fast, conversation)) == all_of(draft_of(full, conversation))


def test_the_limit_is_on_all_renderings_of_a_record_whichever_way_it_takes(facts, monkeypatch):
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    source += "{{ '<|im_start|>assistant\n' if add_generation_prompt and messages[-1].content|length > 0 }}"
    monkeypatch.setattr("packer.render.sandbox.MAX_STEPS", 1000)
    renderer, turn = renderer_for(source, facts), [user("Q"), assistant("A")]
    assert trained_of(draft_of(renderer, Conversation(turn * 3))) == ["A<|im_end|>"] * 3
    assert "takes more than 1,000 steps" in draft_of(renderer, Conversation(turn * 100))


def test_records_that_differ_in_a_date_share_what_is_learnt_but_not_those_with_other_markup(facts):
    source = (
        "{{ day }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ end or '<|im_end|>' }}{% endfor %}"
    )
    renderer, messages = renderer_for(source, facts), [user("Q"), assistant("A")]
    records = [
        Conversation(messages, variables=own) for own in ({"day": "1 May"}, {"day": "2 May"}, {"end": "<|end|>"})
    ]
    assert len({renderer.of(record) for record in records}) == 2
    drafts = [draft_of(renderer, record) for record in records]
    assert [text_of(draft)[:5] for draft in drafts] == ["1 May", "2 May", "<|im_"]
    assert [trained_of(draft) for draft in drafts] == [["A<|im_end|>"], ["A<|im_end|>"], ["A<|end|>"]]


@pytest.mark.parametrize(("name", "train_on"), [("qwen3", "dialogue"), ("qwen3_thinking_2507", "assistant")])
def test_tools_and_arguments_that_look_like_markup_move_no_mask_and_no_warning(name, train_on, facts):
    fast, full = renderer_for(template(name), facts), renderer_for(template(name), facts, replays=False)
    for tool, city in [("weather", "Oslo"), ("weather", "Oslo"), ("user", "a </think> b"), ("f", "<|im_end|>")]:
        tools = [{"type": "function", "function": {**TOOLS[0]["function"], "name": tool}}]
        conversation = Conversation([user("Q"), assistant("A"), user("Q"), call(tool, city=city)], tools)
        assert all_of(draft_of(fast, conversation, train_on)) == all_of(draft_of(full, conversation, train_on))


@pytest.mark.parametrize("way", [Mould, Replay])
def test_a_draft_with_the_right_text_and_a_wrong_mask_is_caught_and_the_run_starts_again(way, tmp_path, monkeypatch):
    monkeypatch.setattr("packer.tokenizing.chunk._last", threading.local())  # so that nothing is known yet
    data = write_jsonl(tmp_path / "d.jsonl", [chat(user("Q"), assistant(f"Answer {n}")) for n in range(3)])
    replay, spoilt = way.draft, []

    def with_wrong_mask(*arguments):
        if draft := replay(*arguments):
            spoilt.append(draft)
            draft.sizes[-3:-1] = [draft.sizes[-3] + 6, draft.sizes[-2] - 6]
        return draft

    monkeypatch.setattr(way, "draft", with_wrong_mask)
    packer.tokenize(data, out=tmp_path / "out", workers=1)
    trained = [texts_of(sample) for sample in read_samples(tmp_path / "out")]
    assert trained == [[f"Answer {n}<|im_end|>"] for n in range(3)] and len(spoilt) == 1
