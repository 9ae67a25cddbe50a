"""Where in a rendering the model's own text starts and ends, for each assistant message."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from packer.kinds import Json
from packer.render.dialect import QUESTION, Dialect
from packer.render.marks import IN_TOOLS, NAME, SPELLED, Anchor, Marked
from packer.render.markup import Markup
from packer.render.sandbox import Sandbox, TemplateRefused
from packer.render.stops import learn_stops


class Uncertain(Exception):
    """The text of this message cannot be told from the text around it."""


class Answer(NamedTuple):
    start: int
    end: int
    message: int
    stop: str  # the marker that it ends on, if any


class _Run(NamedTuple):
    """Anchors of one message with none of another between them. An empty message has an empty run."""

    message: int
    first: int
    after: int


@dataclass
class Rendering:
    text: str
    messages: list[Json]
    marked: Marked
    anchors: list[Anchor]
    appended: str = ""

    def role_of(self, anchor: int) -> str:
        message = self.marked.origins[self.anchors[anchor].origin].message
        return "system" if message == IN_TOOLS else self.messages[message]["role"]


class AnswerFinder:
    def __init__(self, sandbox: Sandbox, dialect: Dialect, markup: Markup) -> None:
        self.sandbox, self.dialect, self.markup = sandbox, dialect, markup
        self.after_text, self.after_call = learn_stops(sandbox, dialect, markup)
        # Rendering a generation prompt for every message would take quadratic time. Equal markup has equal prompts.
        self.starts: dict[tuple, tuple[int, str]] = {}
        self.prefills: tuple[str, ...] = ()  # how a text starts that the generation prompt may reach into

    def answers(self, rendering: Rendering) -> list[Answer]:
        """In the order of the text. A stop token that the template leaves out is appended to the rendering."""
        answers: list[Answer] = []
        seen = set()
        for run in _runs(rendering):
            floor = answers[-1].end if answers else 0
            # A template may put a message's text after the results of its calls, with no header of its own.
            start = rendering.anchors[run.first].start if run.message in seen else self._start(rendering, run, floor)
            end, stop = self._end(rendering, run, start)
            answers.append(Answer(start, end, run.message, stop))
            seen.add(run.message)
        return answers

    def _start(self, rendering: Rendering, run: _Run, floor: int) -> int:
        text, anchors = rendering.text, rendering.anchors
        floor = max(floor, anchors[run.first - 1].end if run.first else 0)
        limit = anchors[run.first].start if run.first < len(anchors) else len(text)
        previous = rendering.messages[run.message - 1] if run.message else {}
        gap = text[floor:limit].replace(previous.get("tool_call_id", ""), "")
        key = (previous.get("role"), gap, rendering.marked.tools is None, run.first == run.after)
        if key not in self.starts:
            if len(self.starts) > 1000:
                self.starts.clear()
            start, prefill = self._leave_prompt(rendering, run, floor, limit)
            self.starts[key] = (limit - start, prefill)
            self.prefills = tuple({*self.prefills, *prefill[:1]})
        distance, prefill = self.starts[key]
        if run.first == run.after:
            return limit - distance
        return limit - distance + self.markup.common(prefill, text[limit : anchors[run.first].end])

    def _leave_prompt(self, rendering: Rendering, run: _Run, floor: int, limit: int) -> tuple[int, str]:
        """Where the markup before a message leaves the generation prompt, and what the prompt holds past the markup."""
        common, text = self.markup.common, rendering.text[:limit]
        base = rendering.anchors[run.first - 1].end if run.first else 0
        prompt, bare = (self._tail(rendering, run.message, run.first - 1, asked) for asked in (True, False))
        is_known = prompt is not None and bare is not None
        if prompt is None or bare is None:
            prompt, bare = (self.sandbox.render(self.dialect.shape([QUESTION]), None, asked) for asked in (True, False))
        header = prompt[common(bare, prompt) :].lstrip()
        closing = prompt.removesuffix(header)
        closes = is_known and text.startswith(closing.rstrip(), base)
        # The markup before may differ when it is the last, as a default system message does. Then go by the header.
        opener = "".join(self.markup.solid_units(header)[:1])
        found = text.rfind(opener, floor) if opener else -1
        if found >= 0 and (not closes or common(header, text, found) > common(prompt, text, base) - len(closing)):
            base, prompt = found, header
        elif not closes:
            if floor > base or (run.first and rendering.role_of(run.first - 1) == "assistant"):
                return floor, ""
            raise Uncertain(run.message)
        size = common(prompt, text, base)
        return max(floor, base + size), prompt[size:] if base + size == limit else ""

    def _end(self, rendering: Rendering, run: _Run, start: int) -> tuple[int, str]:
        text, anchors = rendering.text, rendering.anchors
        base = anchors[run.after - 1].end if run.after > run.first else start
        limit = anchors[run.after].start if run.after < len(anchors) else len(text)
        in_call = run.after > run.first and rendering.marked.origins[anchors[run.after - 1].origin].kind in (
            NAME,
            SPELLED,
        )
        stops = (self.after_text, self.after_call)[:: -1 if in_call else 1]
        for stop in stops:
            if match := stop.pattern.search(text, base, limit):
                return match.end(), match[0]
        if run.message == len(rendering.messages) - 1 and stops[0].missing:
            rendering.text += stops[0].missing
            rendering.appended = stops[0].missing
            return len(rendering.text), stops[0].missing
        if in_call:
            tail = self._tail(rendering, run.message + 1, run.after - 1, False)
            if tail is None:
                raise Uncertain(run.message)
            base += len(tail[: self.markup.common(tail, text[base:limit])].rstrip())
        return base, ""

    def _tail(self, rendering: Rendering, count: int, anchor: int, prompt: bool) -> str | None:
        """What follows an anchor when only the first `count` messages are rendered."""
        marked = rendering.marked
        if not count:
            return None
        try:
            read = marked.read(self.sandbox.render(self.dialect.shape(marked.messages[:count]), marked.tools, prompt))
        except TemplateRefused:
            return None
        if read is None or anchor < 0:
            return read and read[0]
        text, anchors = read
        ends = [found.end for found in anchors if found.origin == rendering.anchors[anchor].origin]
        return text[ends[-1] :] if ends else None


def _runs(rendering: Rendering) -> Iterator[_Run]:
    owners = [rendering.marked.origins[anchor.origin].message for anchor in rendering.anchors]
    runs, position = [], 0
    for message, group in groupby(owners):
        runs.append(_Run(message, position, position := position + len(list(group))))
    # System text may stand anywhere, so it says nothing of where an empty message stands.
    ordered = [run for run in runs if run.message >= 0 and rendering.messages[run.message]["role"] != "system"]
    messages, anchored = [run.message for run in ordered], set(owners)
    for index in range(len(rendering.messages)):
        if rendering.messages[index]["role"] == "assistant" and index not in anchored:
            following = bisect_left(messages, index)
            position = ordered[following].first if following < len(ordered) else len(owners)
            while position and owners[position - 1] > index:
                position -= 1
            runs.append(_Run(index, position, position))
    runs.sort(key=lambda run: (run.first, run.after, run.message))
    return (run for run in runs if run.message >= 0 and rendering.messages[run.message]["role"] == "assistant")
