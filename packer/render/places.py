"""Where a conversation's texts stand in its rendering, found by searching, and the gaps of markup between them.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n<think>\\nEasy.\\n</think>Zinc.<|im_end|>\\n
    gap               Hi gap                                          Easy. gap       Zinc. gap

A text here is a call's name, or a part of a message between white space and tags. A search may find a short text too
early, inside markup. That leaves gaps which the template never writes, so replay.py does not know them.
"""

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

# Of a content or a reasoning: its tags, and between them whether there is a text.
Pattern = tuple[str | bool, ...]
ONE_TEXT: Pattern = (True,)
# Of a message: its role; up to the first question, the roles before it; and whether it is the last answer.
Standing = tuple[str, tuple[str, ...] | None, bool]


@dataclass(frozen=True, eq=False)
class Kind:
    """All that matters of a text, other than its words. There is one object for each, so they compare quickly."""

    role: str
    is_name: bool  # of a call
    ends_message: bool
    may_be_dropped: bool
    is_opening: bool  # the system text or the first question, before any answer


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


class Searcher:
    def __init__(self, template: Template) -> None:
        tags, spellings = template.tags | ALL_TAGS, template.spellings
        self._unusual, self._spelled = Finder(tags | spellings), Finder(spellings)
        self._spelled_in_json = Finder(encode_basestring(spelling)[1:-1] for spelling in spellings)
        self._around_tags = any_of(tags, captures=True)
        self._escapes_results = template.dialect.escapes_results

    def places(self, conversation: Conversation, rendering: str) -> Places | None:
        """None if a text is missing, or if the record holds what only the full path handles."""
        if conversation.weighted_text or conversation.documents:
            return None
        arguments: list = []
        plain = self.plain(conversation)
        wanted = (_plain_kinds(plain.roles), plain.texts) if plain else self._texts(conversation, arguments)
        if wanted is None:
            return None
        kinds, texts, gaps, position = [], [], [], 0
        for kind, text in zip(*wanted, strict=True):
            if kind.may_be_dropped:
                if (start := rendering.find(text, position, position + LONGEST_HEADER + len(text))) < 0:
                    continue
            elif (start := rendering.find(text, position)) < 0:
                return None
            kinds.append(kind)
            texts.append(text)
            gaps.append(rendering[position:start])
            position = start + len(text)
        gaps.append(rendering[position:])
        return Places(kinds, texts, gaps, arguments)

    def plain(self, conversation: Conversation) -> Plain | None:
        messages = conversation.messages
        has_more = conversation.tools or conversation.weighted_text or conversation.documents
        if has_more or sum(map(len, messages)) != 2 * len(messages):
            return None
        roles, contents = tuple(map(ROLE, messages)), list(map(CONTENT, messages))
        texts = list(map(str.strip, contents))
        if "tool" in roles or not all(texts) or self._unusual.finds("\0".join(texts)):
            return None
        return Plain(roles, contents, texts)

    def _texts(self, conversation: Conversation, arguments: list) -> tuple[list[Kind], list[str]] | None:
        messages = conversation.messages
        said = "\0".join([text for m in messages for text in (m["content"], m.get("reasoning_content")) if text])
        has_tags = self._unusual.finds(said)
        if (has_tags and self._spelled.finds(said)) or self._spelled_in_json.finds(_data_of(conversation)):
            return None

        kinds: list[Kind] = []
        texts: list[str] = []
        for standing, message in zip(_standings(tuple(map(ROLE, messages))), messages, strict=True):
            first, content, calls = len(texts), message["content"], message.get("tool_calls", ())
            reasoning = self._add(thought, texts, has_tags) if (thought := message.get("reasoning_content")) else ()
            pattern = self._add(content, texts, has_tags) if content else ()
            if self._escapes_results and message["role"] == "tool" and type(content) is str:
                texts[first:] = [encode_basestring(text)[1:-1] for text in texts[first:]]
            for call in calls:
                texts.append(call["function"]["name"].strip())
                arguments.append(call["function"]["arguments"])
            if len(texts) == first:  # nothing would show where this message stands
                return None
            kinds += _kinds(standing, reasoning, pattern, len(calls))
        return kinds, texts

    def _add(self, text: str, texts: list[str], may_have_tags: bool) -> Pattern:
        if not may_have_tags and (bare := text.strip()):
            texts.append(bare)
            return ONE_TEXT
        parts = [part.strip() for part in self._around_tags.split(text)]  # every second one is a tag
        texts += filter(None, parts[::2])
        return tuple(part if index % 2 else bool(part) for index, part in enumerate(parts))


def _data_of(conversation: Conversation) -> str:
    """The tools, calls, names and ids, which may stand in the gaps."""
    others = [m for m in conversation.messages if len(m) > 2]
    data = [(m.get("tool_calls"), m.get("name"), m.get("tool_call_id")) for m in others]
    return _as_json([conversation.tools, data]).decode()


@lru_cache(1024)
def _standings(roles: tuple[str, ...]) -> list[Standing]:
    first_question = roles.index("user") if "user" in roles else 1
    last = last_answer(roles)
    return [
        (role, roles[:index] if index <= first_question else None, index == last) for index, role in enumerate(roles)
    ]


@lru_cache(1024)
def _plain_kinds(roles: tuple[str, ...]) -> list[Kind]:
    return [_kinds(standing, (), ONE_TEXT, 0)[0] for standing in _standings(roles)]


@lru_cache(4096)
def _kinds(standing: Standing, reasoning: Pattern, content: Pattern, calls: int) -> list[Kind]:
    """Of the texts of one message."""
    role, opening, _ = standing
    is_opening = opening is not None and "assistant" not in (*opening, role)
    first_name = (reasoning + content).count(True)
    last = first_name + calls - 1
    return [
        Kind(
            role, index >= first_name, index == last, role == "assistant" and index < min(first_name, last), is_opening
        )
        for index in range(last + 1)
    ]
