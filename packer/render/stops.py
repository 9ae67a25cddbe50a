"""What closes an assistant message in a template, learnt from renderings of probe messages."""

import re
from dataclasses import dataclass

from packer.kinds import Json
from packer.render.dialect import ANSWER, CALL, QUESTION, RESULT, Dialect, probe
from packer.render.markup import Markup
from packer.render.sandbox import Sandbox
from packer.render.spellings import any_of


@dataclass(frozen=True)
class Stop:
    markers: list[str]
    pattern: re.Pattern[str]
    missing: str  # the marker to append to a last message, where only the next message's header closes one


def learn_stops(sandbox: Sandbox, dialect: Dialect, markup: Markup) -> tuple[Stop, Stop]:
    """For a message that ends in text, and for one that ends in a call."""

    def around(messages: list[Json], text: str) -> tuple[str, str]:
        before, _, after = probe(sandbox, dialect, messages).partition(text)
        return before, after.partition("probe")[0]

    header, last = around([QUESTION, ANSWER], ANSWER["content"])
    _, followed = around([QUESTION, ANSWER, QUESTION, ANSWER], ANSWER["content"])
    is_open = not last.strip()
    after_text = _stop(markup, header, last, followed or last, is_open)
    _, last = around([QUESTION, CALL], "probe5value")
    _, followed = around([QUESTION, CALL, RESULT, ANSWER], "probe5value")
    after_call = _stop(markup, header, last, followed or last, is_open)
    # Where a last message ends on another stop token than the others, the two have only the call's own end in common.
    stops_alike = markup.leading_tag(last[markup.common(last, followed) :]) in after_text.markers
    return after_text, after_call if after_call.markers and not stops_alike else after_text


def _stop(markup: Markup, header: str, last: str, followed: str, is_open: bool) -> Stop:
    """`last` and `followed` are what comes after the same message when it ends the conversation and when not."""
    size = markup.common(last, followed)
    closing, rest = markup.solid_units(last[:size]), last[size:]
    if is_open:
        markers = [markup.leading_tag(followed[size:])]
    elif not closing:
        markers = [markup.leading_tag(last) or last.strip(), markup.leading_tag(followed)]
    else:
        # Some templates end on a header whether or not a generation prompt was asked for.
        if len(closing) > 1 and rest.strip() and header.endswith(closing[-1] + rest):
            size = last.rindex(closing.pop(), 0, size)
        is_tag = markup.tag.fullmatch(closing[-1])
        markers = [closing[-1] if is_tag else last[:size].split()[-1]]
    markers = list(filter(None, markers))
    return Stop(markers, any_of(markers), markers[0] if is_open and markers else "")
