"""--add-tokens: which markers of a markup the tokenizer lacks."""

import re
from contextlib import suppress

from packer.encode.describe import Additions
from packer.errors import InvalidRecord
from packer.model import MOSS_FIELDS, Conversation, TokenizerFacts
from packer.render.dialect import ANSWER, CALL, QUESTION, RESULT, SYSTEM, TOOLS
from packer.render.template import Template

# <|im_start|>, the same with full-width bars, and the one-sided <|turn> and <turn|>.
BARRED = re.compile(r"<[|｜][^<>|｜\s]+[|｜]?>|<[^<>|｜\s]+[|｜]>")
CAPITALS = re.compile(r"\[/?[A-Z_]{3,}\]")
# A thought's tags stay text: decoding drops special tokens, and servers look for these in the decoded answer.
TAG = re.compile(r"(?<!<)<(?!/?think)/?\w+>|\[/?\w+\]")

THOUGHT = {"reasoning_content": "I know this."}
PLAIN = [Conversation([*opening, QUESTION, ANSWER, QUESTION, ANSWER]) for opening in ([], [SYSTEM])]
RICH = [
    Conversation([QUESTION, ANSWER | THOUGHT]),
    Conversation([QUESTION, CALL | THOUGHT], TOOLS),
    Conversation([QUESTION, CALL, RESULT, ANSWER], TOOLS),
    Conversation([QUESTION, {**CALL, "tool_calls": CALL["tool_calls"] * 2}, RESULT, RESULT, ANSWER], TOOLS),
]


def additions_for(has_moss: bool, templates: list[Template], facts: TokenizerFacts) -> Additions:
    """`templates` are those that the run renders with, the default first."""
    markers, stop = [], None
    if has_moss:
        markers, stop = [field.marker for field in MOSS_FIELDS], MOSS_FIELDS[-1].marker
    elif templates:
        markers = [marker for template in templates for marker in markers_of(template)]
        stop = stop_token_of(templates[0], facts)
    return Additions([marker for marker in dict.fromkeys(markers) if marker not in facts.added], stop)


def markers_of(template: Template) -> list[str]:
    """What a template writes to frame messages, as opposed to tags such as <tool_call> that are part of their text.

    A template that writes any marker with a bar writes all so. In the others, the tags around plain messages count,
    and names in capitals and square brackets.
    """
    plain, rich = renderings(template, PLAIN), renderings(template, RICH)
    markers = BARRED.findall(plain + rich)
    of_the_tokenizer = {template.dialect.variables.get(name) for name in ("bos_token", "eos_token")}
    if set(BARRED.findall(plain)) <= of_the_tokenizer:
        markers += TAG.findall(plain) + CAPITALS.findall(rich)
    return markers + [marker for marker in template.stop_markers if TAG.fullmatch(marker)]


def stop_token_of(template: Template, facts: TokenizerFacts) -> str | None:
    """What ends an answer of text, if it is a token or can become one. An ending such as `###` cannot."""
    stop = next(iter(template.stop_markers), None)
    return stop if stop in facts.added or stop in markers_of(template) else None


def renderings(template: Template, conversations: list[Conversation]) -> str:
    """Of those that the template takes, end to end."""
    text = ""
    for conversation in conversations:
        with suppress(InvalidRecord):
            text += template.render(conversation)
    return text
