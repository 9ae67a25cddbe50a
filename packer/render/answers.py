"""Where in a rendering the model's own text starts and ends, for each assistant message.

An answer starts where the text leaves the generation prompt for the messages before it, and ends after the first stop
marker that follows its text:

    prompt   ...Hi<|im_end|>\\n<|im_start|>assistant\\n
    text     ...Hi<|im_end|>\\n<|im_start|>assistant\\n<think></think>Hello<|im_end|>\\n
    answer                                           <think></think>Hello<|im_end|>
"""

from bisect import bisect_left
from itertools import groupby
from typing import NamedTuple

from packer.render.marks import NAME, SPELLED, Rendering
from packer.render.markup import Markup
from packer.render.prompt import PromptInputs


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
