"""Which message wrote which text of a rendering.

Each text is put between two marks, and the messages are rendered again. If that rendering, less its marks, equals the
true one, then the marks changed nothing and show where each text went:

    true     <|im_start|>user\\nHi<|im_end|>
    marked   <|im_start|>user\\n@8472^0@8472^Hi@8472^@8472^<|im_end|>     text 0 stands at 17 to 19
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import Any, NamedTuple

from packer.model import IMAGE_MARK, Conversation, Json
from packer.render.dialect import Dialect
from packer.render.sandbox import Steps, TemplateRefused

# The kinds of marked text. SPELLED is a token's spelling inside arguments, ids, tools or documents.
TEXT, REASONING, NAME, SPELLED = "content", "reasoning_content", "name", "spelled"
NO_MESSAGE = -1
EVERY_ROLE = ("system", "user", "assistant", "tool")


class Origin(NamedTuple):
    """One marked text."""

    message: int
    kind: str
    text: str
    place: int | None = None  # in a content with weighted parts: where the text, with its white space, starts


class Anchor(NamedTuple):
    """Where a marked text stands in the rendering."""

    start: int
    end: int
    origin: int  # index into Marked.origins


class Way(NamedTuple):
    """One way to set the marks. Which of them a template is blind to depends on what it does with the text."""

    cut_roles: tuple[str, ...] = ()  # in whose messages the tags that the template acts on stay outside the marks
    marks_empty: bool = False  # whether an empty question or result gets marks
    alike: bool = False  # whether equal questions get equal marks


class Marked:
    """A conversation with marks. White space stays outside the marks, since templates trim it."""

    def __init__(
        self, conversation: Conversation, rendering: str, tags: re.Pattern[str], spelled: re.Pattern[str], way: Way
    ) -> None:
        # No letters, so that no change of case or JSON escape alters it.
        self._mark, number = "@8472^", 8472
        while self._mark in rendering:
            number = number * 7919 + len(rendering)
            self._mark = f"@{number}^"
        self.tags, self._spelled, self._way = tags, spelled, way
        self._weighted_text = conversation.weighted_text or {}
        self._images = conversation.images or {}
        self.origins: list[Origin] = []

        messages = []
        questions: dict[str, Json] = {}
        for index, message in enumerate(conversation.messages):
            if way.alike and message["role"] == "user":
                if repr(message) not in questions:
                    questions[repr(message)] = self._message(index, message)
                messages.append(questions[repr(message)])
            else:
                messages.append(self._message(index, message))
        tools, documents = self._spellings(NO_MESSAGE, [conversation.tools, conversation.documents])
        self.conversation = replace(conversation, messages=messages, tools=tools, documents=documents)

    def read(self, marked_rendering: str) -> tuple[str, list[Anchor]] | None:
        """The text without marks and where the marks stood, or None if the template parted a pair."""
        parts = marked_rendering.split(self._mark)
        if len(parts) % 4 != 1:  # a pair is four marks, around its number, its text and nothing
            return None
        anchors, position = [], 0
        for index in range(0, len(parts) - 1, 4):
            before, number, text, closing = parts[index : index + 4]
            if closing or not number.isdecimal() or int(number) >= len(self.origins):
                return None
            start = position + len(before)
            position = start + len(text)
            anchors.append(Anchor(start, position, int(number)))
        return "".join(parts[::2]), anchors

    def searched(self, rendering: str) -> list[Anchor] | None:
        """Where marks would change the rendering: each text must stand in it as it is, in order, and only once."""
        anchors, position = [], 0
        for number, origin in enumerate(self.origins):
            if origin.kind == SPELLED or (start := rendering.find(origin.text, position)) < 0:
                return None
            position = start + len(origin.text)
            anchors.append(Anchor(start, position, number))
        limits = [*(anchor.start for anchor in anchors[1:]), len(rendering)]
        for anchor, origin, limit in zip(anchors, self.origins, limits, strict=False):
            if rendering.find(origin.text, anchor.start + 1, limit) >= 0:
                return None
        return anchors

    def _message(self, index: int, message: Json) -> Json:
        marked, role = dict(message), message["role"]
        for key in ("name", "tool_call_id"):
            if key in message:
                marked[key] = self._spellings(index, message[key])
        if self._images and role != "assistant" and len(texts := IMAGE_MARK.split(message["content"])) > 1:
            parts = [part for text in texts for part in self._unless_image(index, role, text)]
            # An answer is looked for after the text before it, so one must follow the last image.
            ending = self._pair(Origin(index, TEXT, "")) if self._way.marks_empty and not texts[-1].strip() else ""
            return {**marked, "content": "".join(parts) + ending}
        if self._way.marks_empty and is_blank_input(message):
            return {**marked, "content": self._pair(Origin(index, TEXT, "")) + message["content"]}
        for kind in (REASONING, TEXT):
            if text := message.get(kind):
                marked[kind] = type(text)("".join(self._parts(index, role, kind, text)))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return marked

    def _unless_image(self, index: int, role: str, text: str) -> Iterable[str]:
        return [text] if text in self._images else self._parts(index, role, TEXT, text)

    def _parts(self, index: int, role: str, kind: str, text: str) -> Iterator[str]:
        """The text, marked in parts: it is cut at the template's tags, and where its weight changes."""
        tags = [match.span() for match in self.tags.finditer(text)] if role in self._way.cut_roles else []
        parts = [part[:2] for part in self._weighted_text.get(index, ())] if kind == TEXT else []
        if not tags and not parts:
            yield self._wrap(Origin(index, kind, text))
            return
        last_tag_start = tags[-1][0] if tags else 0
        tag_ends = dict(tags)  # by their starts
        edges = sorted({0, len(text), *(edge for span in tags + parts for edge in span)})
        tag_end = 0
        for start, end in pairwise(edges):
            part, tag_end = text[start:end], tag_ends.get(start, tag_end)
            # Templates part an answer at a tag to tell its reasoning from its reply.
            is_reasoning = role == "assistant" and end <= last_tag_start
            origin = Origin(index, REASONING if is_reasoning else kind, part, start if parts else None)
            is_in_tag = end <= tag_end
            yield part if is_in_tag else self._wrap(origin)

    def _call(self, index: int, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        function = {"name": self._wrap(Origin(index, NAME, name)), "arguments": self._spellings(index, arguments)}
        marked = {**call, "function": function}
        if "id" in call:
            marked["id"] = self._spellings(index, call["id"])
        return marked

    def _wrap(self, origin: Origin) -> str:
        text = origin.text
        core = text.strip()
        if not core:
            return text
        if len(core) == len(text):
            return self._pair(origin)
        start = len(text) - len(text.lstrip())
        return text[:start] + self._pair(origin._replace(text=core)) + text[start + len(core) :]

    def _pair(self, origin: Origin) -> str:
        mark, number = self._mark, len(self.origins)
        self.origins.append(origin)
        return f"{mark}{number}{mark}{origin.text}{mark}{mark}"

    def _spellings(self, index: int, value: Any) -> Any:
        """In arguments, ids, tools and documents, mark only what could be taken for the template's own markup."""
        if isinstance(value, str):
            return self._spelled.sub(lambda match: self._wrap(Origin(index, SPELLED, match[0])), value)
        if isinstance(value, dict):
            return {self._spellings(index, key): self._spellings(index, item) for key, item in value.items()}
        return [self._spellings(index, item) for item in value] if isinstance(value, list) else value


@dataclass
class Rendering:
    """A conversation's true text, with the places of its messages' texts in it."""

    text: str
    conversation: Conversation
    marked: Marked
    anchors: list[Anchor]
    dialect: Dialect
    steps: Steps

    def origin(self, anchor: int) -> Origin:
        return self.marked.origins[self.anchors[anchor].origin]

    def role(self, message: int) -> str:
        return "system" if message == NO_MESSAGE else self.conversation.messages[message]["role"]

    def start_of(self, anchor: int) -> int:
        """Past the last anchor comes the end of the text."""
        return self.anchors[anchor].start if anchor < len(self.anchors) else len(self.text)

    def end_of(self, anchor: int) -> int:
        """Before the first anchor comes the start of the text."""
        return self.anchors[anchor].end if anchor >= 0 else 0

    def changed(self) -> list[Anchor]:
        """The anchors whose text the template changed, other than by writing it as a JSON string."""
        changed = []
        for anchor in self.anchors:
            shown, written = self.text[anchor.start : anchor.end], self.marked.origins[anchor.origin].text
            if shown != written and shown not in escaped(written):
                changed.append(anchor)
        return changed

    def tail(self, count: int, anchor: int, prompt: bool) -> str | None:
        """What follows an anchor in the true rendering of the first `count` messages, if that can be told."""
        if not count:
            return None
        try:
            text = self.dialect.render(up_to(self.conversation, count), self.steps, prompt)
            if text.startswith(self.text[: self.end_of(anchor)]):
                return text[self.end_of(anchor) :]
            # The earlier messages come out differently now, so marks must show where the anchor went.
            read = self.marked.read(self.dialect.render(up_to(self.marked.conversation, count), self.steps, prompt))
        except TemplateRefused:
            return None
        if read is None:
            return None
        unmarked, anchors = read
        ends = [found.end for found in anchors if found.origin == self.anchors[anchor].origin]
        if not ends:
            return None
        end = ends[0] if self.origin(anchor).kind == NAME else ends[-1]  # a name may be echoed, and a question repeated
        return text[end:] if text[:end] == unmarked[:end] else None


def up_to(conversation: Conversation, count: int) -> Conversation:
    return replace(conversation, messages=conversation.messages[:count])


def ways_to_mark(messages: list[Json], tags: re.Pattern[str]) -> Iterator[Way]:
    """From the fewest cuts to the most, less those that would change nothing in these messages."""
    empty_choices = (True, False) if any(map(is_blank_input, messages)) else (False,)
    yield from (Way((), marks_empty) for marks_empty in empty_choices)
    tagged = {m["role"] for m in messages if any(tags.search(m.get(kind) or "") for kind in (TEXT, REASONING))}
    if "assistant" in tagged:
        yield from (Way(("assistant",), marks_empty) for marks_empty in empty_choices)
    if tagged - {"assistant"}:
        yield from (Way(EVERY_ROLE, marks_empty) for marks_empty in empty_choices)
    yield Way(alike=True)


def is_blank_input(message: Json) -> bool:
    """Or whether it is blank after its last image."""
    return message["role"] in ("user", "tool") and not message["content"].rpartition("\ufdd0")[2].strip()


def escaped(text: str) -> list[str]:
    """As the text stands inside a JSON string."""
    return [encode_basestring(text)[1:-1], encode_basestring_ascii(text)[1:-1]]
