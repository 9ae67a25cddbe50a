"""Markup that a record has written itself, which the template must not write again or act on.

- A stop marker after an answer is taken off, since the template adds one.
- A thought in an answer's text goes to its own field, if the template would not take it for one.
- A prompt in the markup gets no template, and its markers are tokens.
"""

import re
from dataclasses import replace

from packer.errors import InvalidRecord
from packer.model import PREAMBLE, Conversation, Draft, Json, Role
from packer.render.template import Template
from packer.tags import is_empty, thought_end
from packer.warning_table import Warn

STARTS_WITH_TAG = re.compile(r"\s*[^\w\s]")
# How the markups of most models open a conversation, perhaps after a BOS.
OPENS_A_CHAT = re.compile(
    r"""
    \s* (?: (?: <[^<>\s]+> | \[gMASK\] ) \s* ){0,2}?
    (?: \[INST\] | \[SYSTEM_PROMPT\]
      | <[|｜] (?: user | system | human | prompter ) (?: _token )? [|｜]>
      | (?: <\|[^<>\s]+> | <start_of_turn> ) \s? (?: user | system ) (?: \r?\n | <\| )
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# How they ask for an answer. A prompt that ends so is in markup, whatever it starts with.
ASKS_FOR_AN_ANSWER = re.compile(
    r"""
    (?: \[/INST\]
      | <[|｜] (?: assistant | chatbot ) (?: _token )? [|｜]>
      | (?: <\|[^<>\s]+> | <start_of_turn> ) (?: assistant | model ) (?: <\|[^<>\s]+> )?
    ) \s* (?: </?think> \s* ){0,2} \Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
LONGEST_HEADER = 100  # in characters
AS_PLAIN_TEXT = "pass --special-text text to train on it as plain text"


def without_stop_markers(conversation: Conversation, template: Template, mutes_empty: bool) -> Conversation:
    """The same object if no answer ends in one."""
    bare = {}
    for index, message in enumerate(conversation.messages):
        text = message["content"] if message["role"] == "assistant" else None
        if text and text[-1] in template.last_characters and text.rstrip().endswith(template.endings):
            bare[index] = {**message, "content": _before_endings(text, template.endings)}
    if not bare:
        return conversation
    changed = _with_messages(conversation, bare)
    if mutes_empty:
        emptied = {index for index, it in bare.items() if is_empty(it["content"]) and "tool_calls" not in it}
        changed.muted = conversation.muted | emptied
    return changed


def _with_messages(conversation: Conversation, changed: dict[int, Json]) -> Conversation:
    """A copy in which these messages, by their index, take the places of its own."""
    messages = [changed.get(index, message) for index, message in enumerate(conversation.messages)]
    return replace(conversation, messages=messages)


def _before_endings(text: str, endings: tuple[str, ...]) -> str:
    end = len(text)
    while True:
        last = end
        while last and text[last - 1].isspace():
            last -= 1
        ending = next((ending for ending in endings if text.endswith(ending, 0, last)), None)
        if ending is None:
            return text[:end]
        end = last - len(ending)


def with_thoughts_apart(conversation: Conversation) -> Conversation:
    """The same object if no thought moves. A text with weighted parts stays as it is."""
    moved = {}
    for index, message in enumerate(conversation.messages):
        text = message["content"] if message["role"] == "assistant" and not message.get("reasoning_content") else None
        if not text or "<" not in text or index in (conversation.weighted_text or ()):
            continue
        if text.endswith("</think>", 0, end := thought_end(text)):
            thought = text[:end].removesuffix("</think>").strip().removeprefix("<think>").strip()
            moved[index] = {**message, "reasoning_content": thought, "content": text[end:].lstrip()}
    return _with_messages(conversation, moved) if moved else conversation


def is_in_markup(text: str, template: Template | None) -> bool:
    """Whether a text is a conversation in the template's markup already. It must not be in another model's."""
    if template and STARTS_WITH_TAG.match(text) and template.markup.opens(text):
        return True
    opening = OPENS_A_CHAT.match(text)
    if opening and template:
        raise _in_other_markup(f"the text starts with {opening[0].strip()!r}", template)
    return bool(opening)


def _in_other_markup(sign: str, template: Template) -> InvalidRecord:
    return InvalidRecord(
        "not_rendered",
        f"{sign}, but is no conversation in the markup of {template.name}.",
        f"Rewrite it as messages, name the model that it is written for with --tokenizer, or {AS_PLAIN_TEXT}",
    )


def has_marked_up_prompt(conversation: Conversation, template: Template) -> bool:
    messages = conversation.messages
    first = 1 if len(messages) > 1 and messages[0]["role"] == "system" else 0
    if messages[first]["role"] != "user":
        return False
    prompt = messages[first]["content"]
    # Some data sets leave the answer's header to the answer.
    texts = (message["content"] or "" for message in messages[first : first + 2])
    if STARTS_WITH_TAG.match(prompt) and is_in_markup("".join(texts), template):
        return True
    end = prompt[-LONGEST_HEADER:]
    if ("<" in end or "[" in end) and (header := ASKS_FOR_AN_ANSWER.search(end)):
        raise _in_other_markup(f"the prompt ends in {header[0].strip()!r}", template)
    return False


def marked_up_draft(conversation: Conversation, template: Template) -> Draft:
    """Of a prompt in the markup and its answer, which has been through `without_stop_markers`."""
    messages, markup, cutter = conversation.messages, template.markup, template.cutter
    is_plain = not (conversation.tools or conversation.weighted_text) and all(len(message) == 2 for message in messages)
    if not is_plain or [message["role"] for message in messages] != ["user", "assistant"]:
        raise _not_one_answer("the record holds more than that prompt and the text of its answer")
    prompt, answer = (message["content"] for message in messages)
    bos = "" if prompt.lstrip().startswith(markup.bos) else markup.bos
    prompt, stop = bos + prompt, "".join(template.stop_markers[:1])
    *_, seam = markup.seam.finditer(prompt + answer)
    if seam.start() > len(prompt) or markup.after_text.pattern.search(prompt, seam.end()):
        raise _not_one_answer("that does not end on the header of the last answer")

    start, end = max(len(prompt), seam.end()), len(prompt + answer)
    text, thought = prompt + answer + stop, thought_end((prompt + answer)[start:])
    spans = [(seam.start(), Role.user, PREAMBLE), (start - seam.start(), Role.markup, PREAMBLE)]
    spans += [(thought, Role.reasoning, 1), (len(text) - start - thought, Role.reply, 1)]
    warnings = [(3, Warn.special_text)] * len(cutter.special.findall(text, start, end))
    warnings += [] if stop in template.added else [(3, Warn.no_stop_token)]
    draft = Draft.of(cutter.pieces(text, [(start, end)]), spans, turn_ends=[3], warnings=warnings)
    draft.outline.answer_ends, draft.outline.turns = {1: 3}, [[1]]
    return draft


def _not_one_answer(fault: str) -> InvalidRecord:
    detail = f"the prompt is in the model's markup already, but {fault}."
    return InvalidRecord("not_rendered", detail, f"Rewrite it as messages, or {AS_PLAIN_TEXT}")
