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

    def around(messages: list[Json], *texts: str) -> tuple[str, str]:
        """The markup before and after the texts of one message, in whatever order and case they stand."""
        rendering = probe(sandbox, dialect, messages)
        found = [match for text in texts if (match := re.search(text, rendering, re.IGNORECASE))]
        if not found:
            return "", ""
        after = rendering[max(match.end() for match in found) :]
        return rendering[: found[0].start()], re.split("(?i)probe", after)[0]

    eos = str(sandbox.variables.get("eos_token"))
    header, last = around([QUESTION, ANSWER], ANSWER["content"])
    _, followed = around([QUESTION, ANSWER, QUESTION, ANSWER], ANSWER["content"])
    is_open = not last.strip()
    after_text = _stop(markup, eos, header, last, followed or last, is_open)
    _, last = around([QUESTION, CALL], "probe5value", "probe6name")
    _, followed = around([QUESTION, CALL, RESULT, ANSWER], "probe5value", "probe6name")
    after_call = _stop(markup, eos, header, last, followed or last, is_open)
    return after_text, after_call if after_call.markers and not after_text.pattern.search(last) else after_text


def _stop(markup: Markup, eos: str, header: str, last: str, followed: str, is_open: bool) -> Stop:
    """`last` and `followed` are what comes after the same message when it ends the conversation and when not."""
    size = markup.common(last, followed)
    closing, rest = markup.solid_units(last[:size]), last[size:]
    if is_open:
        markers = [markup.leading_tag(followed[size:])]
    elif not closing:
        markers = [markup.leading_tag(last) or last.strip(), markup.leading_tag(followed)]
    elif eos in closing:
        markers = [eos]
    else:
        # Some templates end on a header whether or not a generation prompt was asked for.
        if len(closing) > 1 and rest.strip() and header.endswith(closing[-1] + rest):
            size = last.rindex(closing.pop(), 0, size)
        markers = ([unit for unit in closing if markup.tag.fullmatch(unit)] or last[:size].split())[-1:]
    markers = list(filter(None, markers))
    return Stop(markers, any_of(markers), markers[0] if is_open and markers else "")
