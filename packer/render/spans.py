"""A rendering and its answers to spans: for each run of text, the message that it came from and its role.

<|im_start|>user\\n   Hi     <|im_end|>\\n   <|im_start|>assistant\\n   <think>So</think>   Hello<|im_end|>   \\n
markup               user   markup         markup                    reasoning           reply             markup
PREAMBLE             0      0              1                         1                   1                 1
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter
from os.path import commonprefix
from typing import NamedTuple

from packer.model import BETWEEN, PREAMBLE, Json, Outline, Role
from packer.render.answers import Answer, Markup
from packer.render.losses import names_all
from packer.render.marks import NAME, REASONING, SPELLED, Rendering
from packer.render.syntax import END_OF_THOUGHT
from packer.tags import CALL_TAGS, answers_by_turn, is_result, thought_end
from packer.warning_table import Warn


class Said(NamedTuple):
    """What one message put into the text: a whole answer, or a text of another role."""

    start: int
    end: int
    role: Role
    message: int
    answer: Answer | None = None


class Outliner:
    """Walks the text once from its start, and gives each part its message and its role as it passes."""

    def __init__(self, rendering: Rendering, markup: Markup) -> None:
        self._rendering, self._markup = rendering, markup
        self._position = 0
        self._spans: list[tuple[Role, int]] = []
        self._sizes: list[int] = []
        self._part_weights: list[tuple[int, float]] = []

    def outline(
        self, answers: list[Answer], warnings: list[tuple[int, Warn]], length: int
    ) -> tuple[Outline, list[int]]:
        """`warnings` are by position in the text, and `length` counts a stop marker that was appended."""
        answer_ends = {}
        previous: Said | None = None  # the last that is not part of the preamble
        for said in sorted(self._all_said(answers), key=attrgetter("start", "end", "role", "message")):
            self._add_markup(previous, said)
            if said.answer:
                self._add_answer(said.answer)
                answer_ends[said.message] = len(self._spans) - 1
            else:
                self._add(said.end, said.role, said.message)
            previous = said if previous or said.role != Role.system else None
        self._add(length, Role.markup, previous.message if previous else PREAMBLE)

        ends = list(accumulate(self._sizes))
        by_span = [(min(bisect_right(ends, position), len(ends) - 1), warning) for position, warning in warnings]
        outline = outline_of(self._rendering.conversation.messages, self._spans, answer_ends, by_span)
        outline.part_weights = self._part_weights
        return outline, self._sizes

    def _add(self, end: int, role: Role, message: int) -> None:
        self._spans.append((role, message))
        self._sizes.append(end - self._position)
        self._position = end

    def _all_said(self, answers: list[Answer]) -> Iterator[Said]:
        rendering = self._rendering
        for answer in answers:
            yield Said(answer.start, answer.end, Role.assistant, answer.run.message, answer)
        messages, done = rendering.conversation.messages, 0
        for number, (start, end, _) in enumerate(rendering.anchors):
            origin = rendering.origin(number)
            role = Role[rendering.role(origin.message)]
            if origin.kind == SPELLED or role == Role.assistant or start < done:
                continue
            # Whether marks go around a text's tags depends on the other messages, and its role must not.
            whole = messages[origin.message]["content"].strip()
            first = start - whole.find(origin.text)
            if first >= done and rendering.text.startswith(whole, first):
                start, end = first, first + len(whole)
            done = end
            yield Said(start, end, Role.tool if is_result(messages, origin.message) else role, origin.message)

    def _add_markup(self, previous: Said | None, following: Said) -> None:
        """The markup between two messages closes one and opens the other."""
        if previous is None or self._follows_tools(following):
            self._add(following.start, Role.markup, PREAMBLE)
        elif (middle := self._end_of_closing(previous, following)) is None:
            self._add(following.start, Role.markup, BETWEEN)
        else:
            self._add(middle, Role.markup, previous.message)
            self._add(following.start, Role.markup, following.message)

    def _follows_tools(self, said: Said) -> bool:
        """Some templates list the tools before the last question, not with the system text."""
        tools = self._rendering.conversation.tools
        if not (tools and said.role == Role.user and self._rendering.dialect.tools_come_late):
            return False
        return names_all(tools, self._rendering.text[self._position : said.start])

    def _end_of_closing(self, previous: Said, following: Said) -> int | None:
        text, markup = self._rendering.text, self._markup
        start, end = self._position, following.start
        if following.answer and markup.role_header and (header := text.rfind(markup.role_header, start, end)) >= 0:
            return header
        if not previous.answer:  # an answer already holds its stop marker
            if not (stop := markup.after_text.pattern.search(text, start, end)):
                return None
            start = stop.end()
        return end - len(text[start:end].lstrip())

    def _add_answer(self, answer: Answer) -> None:
        """It is cut where its role changes, and around each part that the record has marked."""
        after_thought = self._end_of_thought(answer)
        first_call = self._start_of_calls(answer, after_thought)
        parts = [(start, min(end, answer.end), weight) for start, end, weight in _marked_parts(self._rendering, answer)]
        edges = {after_thought, first_call, *(edge for part in parts for edge in part[:2])}
        part = 0
        for end in [*sorted(edge for edge in edges if self._position < edge < answer.end), answer.end]:
            while part < len(parts) and parts[part][1] <= self._position:
                part += 1
            if part < len(parts) and parts[part][0] <= self._position:
                self._part_weights.append((len(self._spans), parts[part][2]))
            if self._position < after_thought:
                self._add(end, Role.reasoning, answer.run.message)
            else:
                self._add(end, Role.reply if end <= first_call else Role.call, answer.run.message)

    def _end_of_thought(self, answer: Answer) -> int:
        """Just after the tag that closes it, or the start of an answer that has none."""
        rendering, run = self._rendering, answer.run
        text, message = rendering.text, rendering.conversation.messages[run.message]
        thoughts = [number for number in range(run.first, run.after) if rendering.origin(number).kind == REASONING]
        if thoughts and (message.get(REASONING) or "").strip():
            after = rendering.end_of(thoughts[-1])
            closing = self._markup.tag.search(text, after, min(rendering.start_of(thoughts[-1] + 1), answer.end))
            return closing.end() if closing else after

        content = message["content"] or ""
        own_thought = content[: thought_end(content)]
        if not own_thought:  # the template may have written an empty one
            closing = END_OF_THOUGHT.search(text, answer.start, min(rendering.start_of(run.first), answer.end))
            return closing.end() if closing else answer.start
        if not (closings := len(END_OF_THOUGHT.findall(own_thought))):  # it was cut off
            return answer.end
        ends = [closing.end() for closing in END_OF_THOUGHT.finditer(text, answer.start, answer.end)]
        return ends[closings - 1] if len(ends) >= closings else answer.start

    def _start_of_calls(self, answer: Answer, after_thought: int) -> int:
        """Calls come last, with the markup that leads up to them. The end of an answer that has none."""
        rendering, run = self._rendering, answer.run
        numbers = range(run.first, run.after)
        name = next((number for number in numbers if rendering.origin(number).kind == NAME), None)
        if name is not None:
            return max(after_thought, rendering.end_of(name - 1) if name > run.first else 0)
        opening, closing = CALL_TAGS
        start = rendering.text.find(opening, after_thought, answer.end)
        return start if start >= 0 and rendering.text.find(closing, start, answer.end) >= 0 else answer.end


def outline_of(
    messages: list[Json], spans: list[tuple[Role, int]], answer_ends: dict[int, int], warnings: list[tuple[int, Warn]]
) -> Outline:
    turns = answers_by_turn(messages)
    outline = Outline.of(spans, list(accumulate((answer_ends[turn[-1]] for turn in turns), max)), warnings)
    outline.answer_ends, outline.turns = answer_ends, turns
    return outline


class Copy(NamedTuple):
    """A part of the content, and where the text has it."""

    content_start: int
    content_end: int
    start: int
    end: int


def _marked_parts(rendering: Rendering, answer: Answer) -> list[tuple[int, int, float]]:
    """Where the parts of an answer that the record has marked stand in the text: each one's start, end and weight.

    Marks show where their words went. White space and the tags that the template acts on lie outside the marks, and
    the template may trim them or write its own. So they are looked for beside the words:

        content   <think>Easy.</think>Zinc.             the first 20 characters are marked
        text      <think>\\nEasy.\\n</think>\\n\\nZinc.
        part      <think>\\nEasy.\\n</think>             with the template's white space inside, but not that after it
    """
    ranges = (rendering.conversation.weighted_text or {}).get(answer.run.message)
    if not ranges:
        return []
    content = rendering.conversation.messages[answer.run.message]["content"]
    copies = sorted(_with_white_space(_words_and_tags(rendering, answer, content), content, rendering.text, answer))
    starts, ends = [copy.content_start for copy in copies], [copy.content_end for copy in copies]
    spans: list[tuple[int, int, float]] = []
    for first, after, weight in ranges:
        own: list[tuple[int, int]] = []
        for copy in copies[bisect_right(ends, first) : bisect_left(starts, after)]:
            start = copy.start + max(first - copy.content_start, 0)
            end = copy.end - max(copy.content_end - after, 0)
            if own and not rendering.text[own[-1][1] : start].strip():
                start = own.pop()[0]
            own.append((start, end))
        spans += [(start, end, weight) for start, end in own]
    return sorted(spans)


def _words_and_tags(rendering: Rendering, answer: Answer, content: str) -> Iterator[Copy]:
    content_done, done = 0, answer.start

    def tags_before(content_limit: int, limit: int) -> Iterator[Copy]:
        position = done
        for tag in rendering.marked.tags.finditer(content, content_done, content_limit):
            if (start := rendering.text.find(tag[0], position, limit)) >= 0:
                position = start + len(tag[0])
                yield Copy(*tag.span(), start, position)

    for number in range(answer.run.first, answer.run.after):
        origin, anchor = rendering.origin(number), rendering.anchors[number]
        if origin.place is None:
            continue
        content_start = content.index(origin.text, origin.place)
        yield from tags_before(content_start, anchor.start)
        content_done, done = content_start + len(origin.text), anchor.end
        yield Copy(content_start, content_done, anchor.start, done)
    yield from tags_before(len(content), answer.end)


def _with_white_space(copies: Iterator[Copy], content: str, text: str, answer: Answer) -> Iterator[Copy]:
    """Each copy, and as much of the content's white space on both sides of it as the text has too."""
    content_done, done = 0, answer.start
    for copy in copies:
        before = _shared_space(content[content_done : copy.content_start][::-1], text[done : copy.start][::-1])
        after = _shared_space(content[copy.content_end :], text[copy.end : answer.end])
        content_done, done = copy.content_end + after, copy.end + after
        if before:
            yield Copy(copy.content_start - before, copy.content_start, copy.start - before, copy.start)
        yield copy
        if after:
            yield Copy(copy.content_end, content_done, copy.end, done)


def _shared_space(one: str, other: str) -> int:
    """How many characters of white space both start with."""
    space = one[: len(one) - len(one.lstrip())]
    return len(commonprefix([space, other[: len(space)]]))  # noqa: RUF071 (these are no paths)
