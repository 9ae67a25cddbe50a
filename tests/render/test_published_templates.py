"""Every published template in the trl wheel, against transformers and against TRL's own markers."""

import json
import re
from functools import cache
from itertools import groupby

import numpy as np
import pytest

from packer.encode.batch import Batch
from packer.encode.encoder import Encoder
from packer.model import Conversation
from packer.warning_table import Warn
from tests.real_tokenizers import EACH_PUBLISHED, PUBLISHED, TEMPLATES, TYPICAL, template
from tests.render.rig import draft_of, renderer_for
from tests.support import ROOT, assistant, call, load_tokenizer, result, system, user

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "NOT-tool", "parameters": CITY}}]
# Words that start with NOT must never be trained; those that start with YES must be, wherever they are rendered.
CONVERSATIONS = {
    "plain": Conversation([user("NOT-one 你好"), assistant("YES-one 好 🙂"), user("NOT-two"), assistant("YES-two")]),
    "system": Conversation([system("NOT-rules"), user("NOT-one"), assistant("YES-one")]),
    "spaces": Conversation([user(" NOT-one\n"), assistant("\nYES-one "), user("NOT-two"), assistant(" YES-two\n\n")]),
    "greeting": Conversation([assistant("YES-hello"), user("NOT-one"), assistant("YES-one"), user("NOT-two")]),
    "tools": Conversation(
        [user("NOT-one"), call("weather", city="YES-Oslo"), result("NOT-rain"), assistant("YES-wet")], TOOLS
    ),
    "ends_on_call": Conversation([user("NOT-one"), call("weather", None, city="YES-Oslo")]),
    "reasoning": Conversation(
        [
            user("NOT-one"),
            assistant("YES-one", reasoning_content="YES-early"),
            user("NOT-two"),
            assistant("YES-two", reasoning_content="YES-late"),
        ]
    ),
}


@pytest.fixture(scope="module")
def rig(tokenizer_named, tags_folder, facts):
    """transformers' tokenizer, and a function from a template and a conversation to what packer makes of them."""
    encoder, tokenizer = Encoder(tags_folder, "", False, fast=True), load_tokenizer(tokenizer_named("every_tag"))

    @cache
    def renderer(name):
        return renderer_for(template(name), facts)

    def run(name, kind):
        """The messages as the template was given them, the sample or why it was refused, and the trained texts."""
        conversation = CONVERSATIONS[kind]
        own = renderer(name).of(conversation)
        messages = list(map(own.dialect._in_form, own.adapt(conversation).messages))
        if isinstance(draft := draft_of(renderer(name), conversation), str):
            return messages, draft, []
        batch = Batch(encoder)
        sample = batch.gather(batch.add([draft]))
        weights = sample.weights.repeat(np.diff(sample.span_ends, prepend=0))
        runs = groupby(zip(weights, sample.ids, strict=True), lambda pair: pair[0])
        return messages, sample, [tokenizer.decode([token for _, token in run]) for weight, run in runs if weight]

    return tokenizer, run


def test_the_wheel_has_its_templates():
    assert len(PUBLISHED) > 100 and set(PUBLISHED) >= TYPICAL


@pytest.mark.parametrize("name", EACH_PUBLISHED)
def test_ids_equal_transformers_and_only_the_assistant_is_trained(name, rig):
    tokenizer, run = rig
    for kind, conversation in CONVERSATIONS.items():
        messages, sample, trained = run(name, kind)
        options = {"tools": conversation.tools, "chat_template": template(name)}
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            # transformers removes a null content, which is the one form in which these templates render a call.
            assert isinstance(sample, str) or messages[1]["content"] is None, kind
            continue
        if isinstance(sample, str):
            words = set(re.findall(r"(?:YES|NOT)-\w+", json.dumps([conversation.messages, conversation.tools])))
            dropped = {word for word in words - {"YES-early"} if word not in text}
            assert dropped or (kind == "greeting" and "no header" in sample), (kind, sample)
            continue
        appended = Warn.stop_token_added in sample.warnings[:, 2]
        assert (
            sample.ids.tolist()[: -1 if appended else None]
            == tokenizer.apply_chat_template(messages, **options)["input_ids"]
        )
        assert re.findall(r"(?:YES|NOT)-\w+", "".join(trained)) == re.findall(r"YES-\w+", text), kind
        # Each answer ends on one token that is markup, and holds no header of another role.
        assert [text for text in trained if not re.search(r"[>\]]$", text) or re.search(r"(system|user)\n", text)] == []


def marked_text(tokenizer, name, messages, tools):
    from transformers.utils.chat_template_utils import render_jinja_template

    (text,), (spans,) = render_jinja_template(
        [messages],
        tools,
        chat_template=template(name),
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    return text, [text[start:end] for start, end in spans]


@pytest.mark.exhaustive
def test_the_trained_text_agrees_with_trls_markers_and_the_docs_list_each_difference(rig):
    tokenizer, run = rig

    def bare(texts):
        """Less white space, and the tags that generation prompts prefill."""
        return re.sub(r"\s|</?think>|<\|channel>thought", "", "".join(texts))

    compared, differing = set(), {}
    for name in (name for name in PUBLISHED if (TEMPLATES / f"{name}_training.jinja").exists()):
        for kind in ("plain", "system", "tools", "ends_on_call", "reasoning"):
            messages, sample, trained = run(name, kind)
            tools = CONVERSATIONS[kind].tools
            if isinstance(sample, str) or messages[1].get("content", "") is None:
                continue
            text, marked = marked_text(tokenizer, f"{name}_training", messages, tools)
            if text == tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template(name), tokenize=False
            ):
                compared.add(name)
                if bare(trained) != bare(marked):
                    differing[name] = (kind, trained, marked)
    page = (ROOT / "docs" / "masks.md").read_text()
    assert set(differing) == set(re.findall(r"`(\w+)\.jinja`", page)), differing
    assert len(differing) <= 0.1 * len(compared)
    assert f"{len(compared) - len(differing)} of the {len(compared)} templates" in page
