"""Where a conversation's texts stand in its rendering, found by searching, and the gaps of markup between them.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n<think>\\nEasy.\\n</think>Zinc.<|im_end|>\\n
    gap               Hi gap                                          Easy. gap       Zinc. gap

A text here is a call's name, or a part of a message between white space and tags. A search may find a short text too
early, inside markup. That leaves gaps which the template never writes, so replay.py does not know them.
A blank result or system message has no text: it lies in a gap, and is part of the kind of the next text.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from json.encoder import encode_basestring
from operator import itemgetter
from typing import NamedTuple

import msgspec

from packer.model import Conversation
from packer.render.losses import last_answer
from packer.render.spellings import Finder, any_of
from packer.render.template import Template
from packer.tags import ALL_TAGS

LONGEST_HEADER = 200  # how far to look for a text that the template may have dropped
ROLE, CONTENT = itemgetter("role"), itemgetter("content")
_as_json = msgspec.json.Encoder(enc_hook=str).encode

EMPTY_SYSTEM = {"role": "system", "content": ""}
WORDS = "\ud800"  # No record holds it. It stands for each text in a *pattern*, such as "<think>\n□\n</think>□".

# Of a message: its role; up to the first question, the roles before it; and whether it is the last answer.
Standing = tuple[str, tuple[str, ...] | None, bool]
Blanks = tuple[tuple[str, str], ...]  # the role and the white space of each blank message just before one


@dataclass(frozen=True, eq=False)
class Kind:
    """All that matters of a text, other than its words. There is one object for each, so they compare quickly."""

    role: str
    is_name: bool  # of a call
    ends_message: bool
    may_be_dropped: bool
    is_opening: bool  # the system text or the first question, before any answer
    blanks: Blanks


class Places(NamedTuple):
    kinds: list[Kind]
    texts: list[str]
    gaps: list[str]  # one before each text, and one after the last
    arguments: list  # of each call


class Plain(NamedTuple):
    """A conversation in which each message is one text with no tag."""

    roles: tuple[str, ...]
    contents: list[str]
    texts: list[str]  # stripped
    has_empty_system: bool  # before these messages


class Searcher:
    def __init__(self, template: Template) -> None:
        tags, spellings = template.tags | ALL_TAGS, template.spellings
        self._unusual, self._spelled = Finder(tags | spellings), Finder(spellings)
        self._spelled_in_json = Finder(encode_basestring(spelling)[1:-1] for spelling in spellings)
        self._around_tags = any_of(tags, captures=True)
        self._end_of_calls = template.markup.after_call.pattern
        self._escapes_results = template.dialect.escapes_results

    def places(self, conversation: Conversation, rendering: str, plain: Plain | None) -> Places | None:
        """None if a text is missing, or if the record holds what only the full path handles."""
        if conversation.weighted_text or conversation.documents or conversation.images:
            return None
        arguments: list = []
        if plain and not plain.has_empty_system:
            wanted: tuple[list[Kind], list[str]] | None = _plain_kinds(plain.roles), plain.texts
        else:
            wanted = self._texts(conversation, arguments)
        if wanted is None:
            return None
        kinds, texts, gaps, position, follows_calls = [], [], [], 0, False
        for kind, text in zip(*wanted, strict=True):
            # A short result, such as `1`, may also stand in the arguments before it.
            stop = follows_calls and self._end_of_calls.search(rendering, position)
            start = stop.end() if stop else position
            limit = start + LONGEST_HEADER + len(text) if kind.may_be_dropped else None
            # To prepare the search for a long text takes longer than the search, so its start is tried first.
            start = rendering.find(text[:16], start, limit)
            if start >= 0 and not rendering.startswith(text, start, limit):
                start = rendering.find(text, start, limit)
            if start < 0 and kind.may_be_dropped:
                continue
            if start < 0:
                return None
            kinds.append(kind)
            texts.append(text)
            gaps.append(rendering[position:start])
            position, follows_calls = start + len(text), kind.is_name and kind.ends_message
        gaps.append(rendering[position:])
        return Places(kinds, texts, gaps, arguments)

    def plain(self, conversation: Conversation) -> Plain | None:
        messages = conversation.messages
        has_more = conversation.tools or conversation.weighted_text or conversation.documents or conversation.images
        if has_more or sum(map(len, messages)) != 2 * len(messages):
            return None
        if has_empty_system := len(messages) > 1 and messages[0] == EMPTY_SYSTEM:
            messages = messages[1:]
        roles, contents = tuple(map(ROLE, messages)), list(map(CONTENT, messages))
        texts = list(map(str.strip, contents))
        if "tool" in roles or not all(texts) or self._unusual.finds("\0".join(texts)):
            return None
        return Plain(roles, contents, texts, has_empty_system)

    def _texts(self, conversation: Conversation, arguments: list) -> tuple[list[Kind], list[str]] | None:
        messages = conversation.messages
        said = "\0".join([text for m in messages for text in (m["content"], m.get("reasoning_content")) if text])
        has_tags = self._unusual.finds(said)
        if (has_tags and self._spelled.finds(said)) or self._spelled_in_json.finds(_data_of(conversation)):
            return None

        kinds: list[Kind] = []
        texts: list[str] = []
        blanks: Blanks = ()
        for standing, message in zip(_standings(tuple(map(ROLE, messages))), messages, strict=True):
            first, content, calls = len(texts), message["content"], message.get("tool_calls", ())
            reasoning = self._add(thought, texts, has_tags) if (thought := message.get("reasoning_content")) else ""
            pattern = self._add(content, texts, has_tags) if content else ""
            if self._escapes_results and message["role"] == "tool" and type(content) is str:
                texts[first:] = [encode_basestring(text)[1:-1] for text in texts[first:]]
            for call in calls:
                texts.append(call["function"]["name"].strip())
                arguments.append(call["function"]["arguments"])
            if len(texts) > first:
                kinds += _kinds(standing, reasoning, pattern, len(calls), blanks)
                blanks = ()
            elif message["role"] in ("system", "tool") and not pattern:
                blanks += ((message["role"], content),)
            else:  # nothing would show where this message stands
                return None
        return None if blanks else (kinds, texts)

    def _add(self, text: str, texts: list[str], may_have_tags: bool) -> str:
        """Returns the pattern. It keeps the white space beside a tag, which a template may change."""
        if not may_have_tags and (bare := text.strip()):
            texts.append(bare)
            return WORDS
        parts = self._around_tags.split(text.strip())  # every second one is a tag
        for index in range(0, len(parts), 2):
            if bare := parts[index].strip():
                texts.append(bare)
                parts[index] = parts[index].replace(bare, WORDS)
        return "".join(parts)


def messages_of(kinds: Iterable[Kind]) -> Iterator[int]:
    """The index of the message of each text."""
    message, has_ended = -1, True
    for kind in kinds:
        if has_ended:
            message += 1 + len(kind.blanks)
        yield message
        has_ended = kind.ends_message


def _data_of(conversation: Conversation) -> str:
    """The tools, calls, names and ids, which may stand in the gaps."""
    others = [m for m in conversation.messages if len(m) > 2]
    data = [(m.get("tool_calls"), m.get("name"), m.get("tool_call_id")) for m in others]
    return _as_json([conversation.tools, data]).decode()


def _standings(roles: tuple[str, ...]) -> list[Standing]:
    first_question = roles.index("user") if "user" in roles else 1
    last = last_answer(roles)
    return [
        (role, roles[:index] if index <= first_question else None, index == last) for index, role in enumerate(roles)
    ]


@lru_cache(1024)
def _plain_kinds(roles: tuple[str, ...]) -> list[Kind]:
    return [_kinds(standing, "", WORDS, 0, ())[0] for standing in _standings(roles)]


@lru_cache(4096)
def _kinds(standing: Standing, reasoning: str, content: str, calls: int, blanks: Blanks) -> list[Kind]:
    """Of the texts of one message, from the patterns of its reasoning and its content."""
    role, opening, _ = standing
    is_opening = opening is not None and "assistant" not in (*opening, role)
    first_name = (reasoning + content).count(WORDS)
    last = first_name + calls - 1
    droppable = min(first_name, last) if role == "assistant" else 0  # all but its calls and its last text
    return [
        Kind(role, index >= first_name, index == last, index < droppable, is_opening, blanks)
        for index in range(last + 1)
    ]
