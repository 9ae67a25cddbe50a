"""Where in a rendering the model's own text starts and ends, for each assistant message.

An answer starts where the text leaves the generation prompt for the messages before it, and ends after the first stop
marker that follows its text:

    prompt   ...Hi<|im_end|>\\n<|im_start|>assistant\\n
    text     ...Hi<|im_end|>\\n<|im_start|>assistant\\n<think></think>Hello<|im_end|>\\n
    answer                                           <think></think>Hello<|im_end|>

`Answers` finds these places. It goes by the template's `Markup`, which is learnt once by rendering probe messages.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from packer.model import Json
from packer.render.dialect import ANSWER, CALL, CALL_NAME, CALL_VALUE, QUESTION, RESULT, SYSTEM, Dialect
from packer.render.marks import NAME, SPELLED, Rendering
from packer.render.prompt import PromptInputs
from packer.render.spellings import NOTHING, any_of

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class Stop(NamedTuple):
    """What closes an answer."""

    markers: list[str]
    pattern: re.Pattern[str]
    missing: str  # the marker to append to a last answer, where only the next message's header closes one


class Markup:
    """For a template whose generation prompt opens a thought:

    header        <|im_start|>assistant\\n<think>\\n    all that the prompt adds
    role_header   <|im_start|>assistant               the start of that, which earlier answers have too
    implied       nothing, unless the template has no prompt; then the header that its answers have
    after_text    <|im_end|>                          and `after_call`, for an answer that ends in a call
    seam          <|im_end|>\\n<|im_start|>assistant\\n  what parts a question from its answer, as a pattern
    no_thinking   the header with `enable_thinking` off, if that differs and the user has not set the variable

    It is compared in whole units (a tag, a word or one other character), so `<think>` and `<tool_call>` share nothing.
    """

    def __init__(self, dialect: Dialect, added_tokens: Iterable[str]) -> None:
        self._dialect = dialect
        tokens = any_of(token for token in added_tokens if not token.isspace() and not re.fullmatch(TAG, token))
        self.tag = re.compile(f"{TAG}|{tokens.pattern}")
        self._unit = re.compile(rf"{self.tag.pattern}|\w+|.", re.DOTALL)
        self._learn_header()
        self._learn_stops()
        self._learn_openings()
        self.no_thinking = self._header_for_not_thinking()

    def opens(self, text: str) -> bool:
        """Whether a text starts as a conversation in this markup does, and has an answer's header."""
        return bool(self._opening.match(text.lstrip()) and self.seam.search(text))

    def common(self, prefix: str, text: str) -> int:
        """How many characters of `prefix` the text starts with, in whole units."""
        if text.startswith(prefix):
            return len(prefix)
        size = 0
        for ours, theirs in zip(self._unit.finditer(prefix), self._unit.finditer(text), strict=False):
            if ours[0] != theirs[0]:
                break
            size = ours.end()
        return size

    def added_by(self, prompt: str, bare: str) -> str:
        """The header that a rendering with the generation prompt has over one without."""
        return prompt[self.common(bare, prompt) :].lstrip()

    def _learn_header(self) -> None:
        prompt, bare = (self._dialect.probe([QUESTION], prompt=asked) for asked in (True, False))
        history = self._dialect.probe([QUESTION, ANSWER, QUESTION, ANSWER]).partition(ANSWER["content"])[0]
        asked, written = (text.partition(QUESTION["content"])[2] for text in (prompt, history))
        shared = self.common(asked, written)
        header = self.added_by(prompt, bare)
        # A template that has no generation prompt may still have a header, which its users write themselves.
        self.implied = "" if header or not written[shared:].strip() else written[shared:]
        self.header = header or self.implied.lstrip()
        prefilled = len(asked) - shared
        self.role_header = self.header[: len(self.header) - prefilled].rstrip()
        seam = (asked[:shared] + self.implied).strip()
        units = [re.escape(unit) for unit in self._unit.findall(seam) if not unit.isspace()]
        self.seam = re.compile(r"\s*".join(units) + r"\n*" if self.tag.search(seam) else NOTHING)

    def _learn_openings(self) -> None:
        probes = [self._dialect.probe(messages) for messages in ([QUESTION], [SYSTEM, QUESTION])]
        before = "".join(text.partition(QUESTION["content"])[0] for text in probes)
        bos = str(self._dialect.variables.get("bos_token") or "")
        self.bos = bos if probes[0].startswith(bos) else ""
        self._opening = any_of([bos, *before.split()[:1], *self.tag.findall(before)])

    def _header_for_not_thinking(self) -> str:
        if "enable_thinking" in self._dialect.variables:
            return ""
        dialect = replace(self._dialect, variables=self._dialect.variables | {"enable_thinking": False})
        header = self.added_by(*(dialect.probe([QUESTION], prompt=asked) for asked in (True, False)))
        return "" if self.header.startswith(header) else header

    def _learn_stops(self) -> None:
        header, last = self._around([QUESTION, ANSWER], ANSWER["content"])
        _, followed = self._around([QUESTION, ANSWER, QUESTION, ANSWER], ANSWER["content"])
        is_open = not last.strip()
        self.after_text = self._stop(header, last, followed or last, is_open)

        _, last = self._around([QUESTION, CALL], CALL_VALUE, CALL_NAME)
        _, followed = self._around([QUESTION, CALL, RESULT, ANSWER], CALL_VALUE, CALL_NAME)
        after_call = self._stop(header, last, followed or last, is_open)
        has_own_stop = after_call.markers and not self.after_text.pattern.search(last)
        self.after_call = after_call if has_own_stop else self.after_text

    def _around(self, messages: list[Json], *texts: str) -> tuple[str, str]:
        """The markup before and after the texts of one message, in whatever order and case they stand."""
        rendering = self._dialect.probe(messages)
        found = [match for text in texts if (match := re.search(text, rendering, re.IGNORECASE))]
        if not found:
            return "", ""
        after = rendering[max(match.end() for match in found) :]
        return rendering[: found[0].start()], re.split("(?i)probe", after)[0]

    def _stop(self, header: str, last: str, followed: str, is_open: bool) -> Stop:
        """`last` and `followed` are what comes after the same answer when it ends the conversation and when not.

        A template `is_open` if it writes nothing after a last answer, so that only the next header closes one.
        """
        eos = str(self._dialect.variables.get("eos_token"))
        size = self.common(last, followed)
        closing = [unit for unit in self._unit.findall(last[:size]) if not unit.isspace()]
        if is_open:
            markers = [self._leading_tag(followed[size:])]
        elif not closing:
            markers = [self._leading_tag(last) or last.strip(), self._leading_tag(followed)]
        elif eos in closing:
            markers = [eos]
        else:
            # Some templates end on a header whether or not a generation prompt was asked for.
            rest = last[size:]
            if len(closing) > 1 and rest.strip() and header.endswith(closing[-1] + rest):
                size = last.rindex(closing.pop(), 0, size)
            tags = [unit for unit in closing if self.tag.fullmatch(unit)]
            markers = (tags or last[:size].split())[-1:]
        markers = list(filter(None, markers))
        return Stop(markers, any_of(markers), markers[0] if is_open and markers else "")

    def _leading_tag(self, text: str) -> str:
        match = self.tag.match(text.lstrip())
        return match[0] if match else ""


class Uncertain(Exception):
    """An answer cannot be told from the text around it."""


class Run(NamedTuple):
    """Anchors of one message with none of another between them. An empty message has an empty run."""

    message: int
    first: int  # this and `after` count anchors, not characters
    after: int


class Answer(NamedTuple):
    start: int
    end: int
    run: Run
    stop: str  # the marker that it ends on, if any
    header: str  # how its generation prompt ends


class Prompt(NamedTuple):
    """The end of a generation prompt, and where in the text to lay it."""

    place: int
    text: str
    header: str


class Answers:
    """The answers of one rendering, in the order of the text.

    `appended` is a last stop marker that the template leaves out. With `rough`, an answer starts at its first text.
    """

    def __init__(self, rendering: Rendering, markup: Markup, inputs: PromptInputs, rough: bool) -> None:
        self._rendering, self._markup, self._inputs = rendering, markup, inputs
        self._known: dict[tuple[str, int, str], Prompt] = {}
        self.prefills_left: list[str] = []  # of prompts that reach into an answer's own text: where they stop matching
        self.appended = ""
        self.empty_thoughts: list[int] = []
        self.found: list[Answer] = []
        roles = [message["role"] for message in rendering.conversation.messages]
        self._first_question = roles.index("user") if "user" in roles else len(roles)
        self._first_of_each_role = [roles.index(role) for role in set(roles)]
        seen = set()
        for run in _answer_runs(rendering):
            # A template may put a message's text after the results of its calls, with no header.
            needs_no_prompt = rough or run.message in seen
            start, header = (rendering.start_of(run.first), "") if needs_no_prompt else self._start(run)
            end, stop = self._end(run, start)
            self.found.append(Answer(start, end, run, stop, header))
            seen.add(run.message)

    def _start(self, run: Run) -> tuple[int, str]:
        """It lies between `floor`, where the text before it ends, and `limit`, where its own first text stands."""
        rendering = self._rendering
        limit = rendering.start_of(run.first)
        floor = max(rendering.end_of(run.first - 1), self.found[-1].end if self.found else 0)
        prompt = self._prompt(run, floor, limit)
        size = self._markup.common(prompt.text, rendering.text[prompt.place : limit])
        start, prefill = prompt.place + size, prompt.text[size:]
        if start == limit and prefill and run.after > run.first:  # the prompt may reach into the message's own text
            own_text = rendering.text[limit : rendering.end_of(run.first)]
            size = self._markup.common(prefill, own_text)
            start += size
            self.prefills_left.append(prefill[size:])
        if (end := self._end_of_empty_thought(floor, limit)) > start:
            self.empty_thoughts.append(run.message)
            return end, self._markup.no_thinking
        return max(floor, start), prompt.header

    def _end_of_empty_thought(self, floor: int, limit: int) -> int:
        """The prompt for not thinking fills it in. Trained, it would teach the model not to think when asked to."""
        header = self._markup.no_thinking
        found = self._rendering.text.rfind(header, floor, limit) if header else -1
        return found + len(header) if found >= 0 else 0

    def _prompt(self, run: Run, floor: int, limit: int) -> Prompt:
        text, markup = self._rendering.text, self._markup
        # If the generation prompt is the same for every record, it need not be rendered: its header shows the place.
        if self._inputs.is_fixed and markup.role_header and text.count(markup.role_header, floor, limit) == 1:
            return Prompt(text.find(markup.role_header, floor), markup.header, markup.header)
        if self._inputs.reads_details or run.message <= self._first_question:
            return self._rendered_prompt(run, floor, limit)

        # A prompt is a rendering of all the messages before it, so to render each would take quadratic time. An answer
        # after the same role and the same markup takes the same prompt. Before the first tag may stand a result's id.
        base = self._rendering.end_of(run.first - 1)
        first = tag.start() if (tag := markup.tag.search(text, base, limit)) else base
        roles_met = sum(index < run.message for index in self._first_of_each_role)
        key = (self._rendering.role(run.message - 1), roles_met, text[first:limit])
        if key in self._known:
            return self._known[key]._replace(place=first + self._known[key].place)
        prompt = self._rendered_prompt(run, floor, limit)
        if prompt.text.startswith(passed := text[prompt.place : first]):
            self._known[key] = Prompt(prompt.place + len(passed) - first, prompt.text[len(passed) :], prompt.header)
        return prompt

    def _rendered_prompt(self, run: Run, floor: int, limit: int) -> Prompt:
        """A prompt ends in the closing of the message before the answer, and then a header."""
        rendering, markup = self._rendering, self._markup
        base = rendering.end_of(run.first - 1)
        between = rendering.text[base:limit]
        is_greeting = run.message < self._first_question and not self.found
        asked = rendering.tail(run.message, run.first - 1, prompt=True)
        prompt = (asked or "") + markup.implied
        if asked is not None and between.startswith(prompt) and not is_greeting:
            return Prompt(base, prompt, prompt)

        bare = rendering.tail(run.message, run.first - 1, prompt=False)
        if asked is None or bare is None:
            header, closes, header_shown = markup.header, False, 0
        else:
            header = markup.added_by(prompt, bare)
            closing = prompt.removesuffix(header)
            header_shown = markup.common(prompt, between) - len(closing)
            # With no question before it and no header, a greeting could as well be more of the system text.
            closes = between.startswith(closing.rstrip()) and (header_shown > 0 or not is_greeting)

        # The closing may differ when its message is the last. Then go by the header alone.
        has_role_header = markup.role_header and header.startswith(markup.role_header)
        found = rendering.text.rfind(markup.role_header, floor, limit) if has_role_header else -1
        if found >= 0 and (not closes or markup.common(header, rendering.text[found:limit]) > header_shown):
            return Prompt(found, header, header)
        if closes:
            return Prompt(base, prompt, header)
        if self._goes_on_from_an_answer(run):
            return Prompt(floor, "", "")
        raise Uncertain

    def _goes_on_from_an_answer(self, run: Run) -> bool:
        """With no other message between them in the text, not even an empty one."""
        if not self.found or self.found[-1].run.after != run.first or self.found[-1].run.message > run.message:
            return False
        previous = self._rendering.conversation.messages[run.message - 1]
        return previous["role"] == "assistant" or bool(previous["content"].strip())

    def _end(self, run: Run, start: int) -> tuple[int, str]:
        rendering, markup = self._rendering, self._markup
        has_text = run.after > run.first
        base = rendering.end_of(run.after - 1) if has_text else start
        limit = rendering.start_of(run.after)
        in_call = has_text and rendering.origin(run.after - 1).kind in (NAME, SPELLED)
        own, other = (markup.after_call, markup.after_text) if in_call else (markup.after_text, markup.after_call)
        for stop in (own, other):
            if match := stop.pattern.search(rendering.text, base, limit):
                return match.end(), match[0]
        if own.missing and run.message == len(rendering.conversation.messages) - 1:
            self.appended = own.missing
            return len(rendering.text) + len(own.missing), own.missing
        if not in_call:
            return base, ""
        # The arguments have no marks, so with no stop marker only the call's own rendering shows where they end.
        tail = rendering.tail(run.message + 1, run.after - 1, prompt=False)
        if tail is None:
            raise Uncertain
        shared = tail[: markup.common(tail, rendering.text[base:limit])]
        return base + len(shared.rstrip()), ""


def _answer_runs(rendering: Rendering) -> list[Run]:
    owners = [rendering.marked.origins[anchor.origin].message for anchor in rendering.anchors]
    runs, position = [], 0
    for message, group in groupby(owners):
        size = len(list(group))
        runs.append(Run(message, position, position + size))
        position += size

    # An empty answer stands before the next message. System text may stand anywhere, so it says nothing of that.
    ordered = [run for run in runs if rendering.role(run.message) != "system"]
    messages, anchored = [run.message for run in ordered], set(owners)
    for index in range(len(rendering.conversation.messages)):
        if rendering.role(index) == "assistant" and index not in anchored:
            following = bisect_left(messages, index)
            position = ordered[following].first if following < len(ordered) else len(owners)
            while position and owners[position - 1] > index:
                position -= 1
            runs.append(Run(index, position, position))
    runs.sort(key=lambda run: (run.first, run.after, run.message))
    return [run for run in runs if rendering.role(run.message) == "assistant"]
