"""What a template left out of a record. Reasoning may go from earlier answers; anything else is an error."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from packer.errors import InvalidRecord
from packer.model import Conversation, Json
from packer.render.answers import Answer
from packer.render.marks import NAME, NO_MESSAGE, REASONING, SPELLED, TEXT, Origin, Rendering, escaped
from packer.tags import mentions

ANOTHER = "Name another template with --chat-template FILE"
UNTAGGED = "@8474^"  # in place of a tag's `<`

Mentions = dict[int, list[re.Match[str]]]  # by message


def way_out(part: str) -> str:
    """For a template that has no place for a `part`: "tools" or "reasoning"."""
    return (
        f"Take the {part} out with --strip {part}, or name a template that renders it, "
        "such as --chat-template chatml or that of --tokenizer Qwen/Qwen3-0.6B"
    )


def not_rendered(template: str, what: str, way_out: str = ANOTHER) -> InvalidRecord:
    return InvalidRecord("not_rendered", f"the chat template of {template} {what}.", way_out)


def require_whole(rendering: Rendering, tags: re.Pattern[str]) -> set[int]:
    """Raise if the template dropped anything but earlier reasoning; return the messages that lost that."""
    messages = rendering.conversation.messages
    last = last_answer([message["role"] for message in messages])
    shown = {anchor.origin for anchor in rendering.anchors}
    lost = [
        origin
        for number, origin in enumerate(rendering.marked.origins)
        if number not in shown and origin.text and origin.kind != SPELLED
    ]
    for anchor in rendering.changed():
        origin = rendering.marked.origins[anchor.origin]
        if origin.message == last and _lacks_text(rendering.text[anchor.start : anchor.end], origin.text, tags):
            lost.append(origin)
    for origin in lost:
        if origin.message == last or not _is_earlier_reasoning(origin, rendering):
            raise _dropped(origin, rendering, tags)

    if tools := rendering.conversation.tools:
        markup = _unmarked(rendering, 0, len(rendering.text), range(len(rendering.anchors)))
        if not rendering.dialect.shows_tools or not names_all(tools, markup):
            raise not_rendered(rendering.dialect.sandbox.name, "drops the record's tools", way_out("tools"))
    return {origin.message for origin in lost}


def faults_of(rendering: Rendering) -> Iterator[tuple[int, InvalidRecord]]:
    """The answers that must not be trained as they are rendered. As context, they are what the model would see."""
    name, latest_system = rendering.dialect.sandbox.name, NO_MESSAGE
    for number, anchor in enumerate(rendering.anchors):
        message = rendering.origin(number).message
        if rendering.role(message) == "system":
            latest_system = max(latest_system, message)
        if rendering.role(message) != "assistant":
            continue
        if message < latest_system:  # it would be trained to know what it is told only later
            what = f"moves the system text of messages[{latest_system}] before the answer in messages[{message}]"
            yield message, not_rendered(name, what, f"{ANOTHER}, or put that text into the user's message")
        before = rendering.text[rendering.end_of(number - 1) : anchor.start]
        if rendering.text.startswith("<think>", anchor.start) and before.rstrip().endswith("</think>"):
            what = f"writes an empty thought before the one in the text of messages[{message}]"
            yield message, not_rendered(name, what, way_out("reasoning"))


def require_arguments(rendering: Rendering, answers: list[Answer]) -> None:
    """Arguments have no marks, since templates take them apart. Each value must stand somewhere in its answer."""
    messages = rendering.conversation.messages
    shown = {index: "" for index, message in enumerate(messages) if "tool_calls" in message}
    for start, end, run, stop, _ in answers:
        if run.message in shown:
            shown[run.message] += _unmarked(rendering, start, end - len(stop), range(run.first, run.after))
    for index, text in shown.items():
        arguments = [call["function"]["arguments"] for call in messages[index]["tool_calls"]]
        if not holds_all(text, arguments):
            what = f"drops arguments of a tool call of messages[{index}]"
            raise not_rendered(rendering.dialect.sandbox.name, what, way_out("tools"))


def mentions_in(conversation: Conversation) -> Mentions:
    """Tags of a thought that are only text, as in code. One character is found many times faster than two."""
    mentioned = {}
    for index, message in enumerate(conversation.messages):
        text = message["content"] if message["role"] == "assistant" else None
        if text and "<" in text and "</" in text and (tags := mentions(text)):
            mentioned[index] = tags
    return mentioned


def require_mentions_kept(
    conversation: Conversation, mentioned: Mentions, render: Callable[[Conversation], str], template: str
) -> None:
    """The template leaves the mentions alone if it writes the same text when they are no tags."""
    messages = conversation.messages.copy()
    for index, tags in mentioned.items():
        characters = list(messages[index]["content"])
        for tag in tags:
            characters[tag.start()] = UNTAGGED
        messages[index] = {**messages[index], "content": "".join(characters)}
    untagged = render(replace(conversation, messages=messages))
    if untagged.replace(UNTAGGED, "<") != render(conversation).replace(UNTAGGED, "<"):
        names = dict.fromkeys(tag[0] for tags in mentioned.values() for tag in tags)
        places = " or ".join(f"messages[{index}]" for index in list(mentioned)[:3])
        what = f"acts on the {' and '.join(names)} in {places}, which is text there and no thought"
        raise not_rendered(template, what, "Reword the text so that it holds no such tag")


def names_all(tools: list[Json], text: str) -> bool:
    """Whether the text holds the name of each tool."""
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
    return all(_holds(text, str(function.get("name", ""))) for function in functions)


def holds_all(text: str, value: Any) -> bool:
    """Whether the text holds each value in a call's arguments."""
    if isinstance(value, dict | list):
        return all(holds_all(text, item) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or value == "{}" or _holds(text, value)


def last_answer(roles: Sequence[str]) -> int | None:
    """The last assistant message, unless a question follows it."""
    for index in reversed(range(len(roles))):
        if roles[index] in ("user", "assistant"):
            return index if roles[index] == "assistant" else None
    return None


def _lacks_text(shown: str, written: str, tags: re.Pattern[str]) -> bool:
    """Whether a changed text lost something, and was not only respelled in another case or with escapes."""
    before, after = (Counter("".join(text.casefold().split())) for text in (tags.sub("", written), shown))
    gone, gained = before - after, after - before
    return any(character.isalnum() for character in gone) or bool(gone and not gained)


def _is_earlier_reasoning(origin: Origin, rendering: Rendering) -> bool:
    message, dialect = rendering.conversation.messages[origin.message], rendering.dialect
    if origin.kind == TEXT:  # text beside a call is reasoning to a template that shows it in the last turn only
        return "tool_calls" in message and dialect.shows_call_text
    is_from_field = origin.text in (message.get(REASONING) or "")
    return origin.kind == REASONING and bool(dialect.reasoning_key or not is_from_field)


def _dropped(origin: Origin, rendering: Rendering, tags: re.Pattern[str]) -> InvalidRecord:
    template, place = rendering.dialect.sandbox.name, f"messages[{origin.message}]"
    message = rendering.conversation.messages[origin.message]
    if origin.kind == NAME:
        return not_rendered(template, f"drops a tool call of {place}", way_out("tools"))
    if origin.text in (message.get(REASONING) or "") and not tags.search(message[REASONING]):
        return not_rendered(template, f"drops the reasoning of {place}", way_out("reasoning"))

    own_text = f"{message.get(REASONING) or ''} {message['content'] or ''}"
    if found := list(dict.fromkeys(tags.findall(own_text))):
        what = f"acts on the {' and '.join(found)} in {place}, and drops its text {origin.text[:40]!r}"
        if re.match(rf"\s*(?:{tags.pattern})\s*{re.escape(origin.text[:40])}", own_text):  # a thought, not a mention
            return not_rendered(template, what, way_out("reasoning"))
        return not_rendered(template, what, "Reword the text so that it holds no such tag")
    what = f"drops the text of {place}, of role {message['role']}"
    has_to_do_with_tools = message["role"] == "tool" or "tool_calls" in message
    return not_rendered(template, what, way_out("tools") if has_to_do_with_tools else ANOTHER)


def _unmarked(rendering: Rendering, start: int, end: int, anchors: range) -> str:
    """A part of the text, less the messages' texts and the calls' names that `anchors` mark in it."""
    parts = []
    for number in anchors:
        if rendering.origin(number).kind != SPELLED:
            parts.append(rendering.text[start : rendering.start_of(number)])
            start = rendering.end_of(number)
    return "".join([*parts, rendering.text[start:end]])


def _holds(text: str, value: Any) -> bool:
    """In any of the ways in which templates write a value."""
    if not isinstance(value, str):
        return str(value) in text or json.dumps(value) in text
    value = value.strip()
    if value in text or any(form in text for form in escaped(value)):
        return True
    # Quoted or escaped in another way, it still has its words.
    return all(word in text for word in re.findall(r"\w+", value) or [repr(value)[1:-1]])
