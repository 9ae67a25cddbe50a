"""One chat template, and the full path from a conversation to its draft. `Template.draft` takes these steps:

    true_text   Jinja renders the conversation
    _anchored   a second rendering, with marks, shows where each message's text went (marks.py)
    Answers     the generation prompts and stop markers show what the model has to write (answers.py)
    Outliner    each run of text gets its message and its role (spans.py)

On the way, what the template dropped is an error, or is counted (losses.py). Nothing here remembers another record.
"""

import re
import string
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from packer.errors import InvalidRecord, PackerError
from packer.model import Conversation, Draft, Json, TokenizerFacts
from packer.options import SpecialText
from packer.render.answers import TAG, Answer, Answers, Markup, Uncertain
from packer.render.dialect import ANSWER, CALL, QUESTION, RESULT, learn_dialect
from packer.render.losses import (
    ANOTHER,
    faults_of,
    mentions_in,
    not_rendered,
    require_arguments,
    require_mentions_kept,
    require_whole,
    way_out,
)
from packer.render.marks import NAME, REASONING, SPELLED, Anchor, Marked, Rendering, Way, up_to, ways_to_mark
from packer.render.prompt import prompt_inputs
from packer.render.sandbox import Steps, TemplateRefused, compiled
from packer.render.spans import Outliner
from packer.render.spellings import Cutter, any_of
from packer.render.syntax import END_OF_THOUGHT, THOUGHT, closing_tag, names_read, tags_acted_on
from packer.warning_table import Warn

PROBES = ([QUESTION, CALL, RESULT, ANSWER, QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION, ANSWER])
MANY_MESSAGES = 64


class Stretch(NamedTuple):
    """Where a message's text stands in the rendering."""

    start: int
    end: int
    message: int


class Finding(NamedTuple):
    draft: Draft
    said: list[Stretch]  # empty unless the markup alone decided the draft, so that it holds for other words too
    appended: str  # the stop marker that the template left out


class Template:
    def __init__(
        self,
        source: str,
        name: str,
        variables: Json,
        date: str | None,
        facts: TokenizerFacts,
        special_text: SpecialText,
    ) -> None:
        self.name = name
        self.cutter = Cutter(facts, spelled_is_text=special_text == "text")
        self.sandbox = compiled(source, name)
        tree = self.sandbox.parse(source)
        self.names_read = names_read(tree)
        self.unread_variables = sorted(variables.keys() - self.names_read)
        self.prompt = prompt_inputs(tree)
        clock = {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}
        try:
            self.dialect = learn_dialect(self.sandbox, {**clock, **facts.named_tokens, **variables})
            self.markup = Markup(self.dialect, facts.added)
        except InvalidRecord as error:  # a limit that the probes trip would be tripped by every record
            raise PackerError(error.detail, f"{ANOTHER}.") from None
        self.stop_markers = list(dict.fromkeys(self.markup.after_text.markers + self.markup.after_call.markers))
        # What a text can hold that would move a mask: the spelling of a token, and a tag that matters to the template.
        self.spellings = {*facts.special, *self.stop_markers}
        thoughts = {tag for opening in THOUGHT.findall(source) for tag in (opening, closing_tag(opening))}
        self.tags = (tags_acted_on(tree) | thoughts) - set(self.stop_markers)
        self.any_tag, self._any_spelling = any_of(self.tags), any_of(self.spellings)
        self.added = frozenset(facts.added)
        # What an answer's own text may end in, where the record has written its stop marker.
        closings = (*self.stop_markers, facts.named_tokens.get("eos_token", ""))
        self.endings = tuple(marker for marker in closings if marker in self.added or re.fullmatch(TAG, marker))
        self.last_characters = {*string.whitespace, *(ending[-1] for ending in self.endings)}  # quicker to look for

    def draft(self, conversation: Conversation, may_be_rough: bool = False) -> Draft:
        """A rough draft only tells the length, and saves work on a long conversation or one that mentions a tag."""
        mentioned = mentions_in(conversation)
        if mentioned and not may_be_rough:
            require_mentions_kept(conversation, mentioned, self.render, self.name)
        rough = may_be_rough and (bool(mentioned) or self.has_slow_prompts(conversation))
        adapted, steps = self.adapt(conversation), Steps()
        return self.examine(adapted, self.true_text(adapted, steps), steps, rough).draft

    def adapt(self, conversation: Conversation) -> Conversation:
        """Calls and tools get the form that this template takes. Most conversations pass unchanged."""
        messages, tools = self.dialect.adapt(conversation.messages), conversation.tools
        if tools and self.dialect.wraps_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        if messages is conversation.messages and tools is conversation.tools:
            return conversation
        return replace(conversation, messages=messages, tools=tools)

    def true_text(self, conversation: Conversation, steps: Steps) -> str:
        """What Jinja makes of an adapted conversation. `steps` counts its work."""
        try:
            return self.dialect.render(conversation, steps)
        except TemplateRefused as error:
            has_tools = conversation.tools or any("tool_calls" in message for message in conversation.messages)
            advice = way_out("tools") if has_tools else ANOTHER
            raise not_rendered(self.name, f"refuses the record ({error})", advice) from None

    def examine(self, conversation: Conversation, text: str, steps: Steps, rough: bool = False) -> Finding:
        """Of an adapted conversation and its true text."""
        rendering = self._anchored(conversation, text, steps)
        lost_reasoning = require_whole(rendering, self.any_tag)
        if conversation.documents and "documents" not in self.names_read:
            raise not_rendered(
                self.name,
                "drops the record's documents",
                "Name a template that reads them, such as --chat-template chatml",
            )
        try:
            answers = Answers(rendering, self.markup, self.prompt, rough)
        except Uncertain:
            raise not_rendered(
                self.name, "writes no header before one of the answers, so packer cannot tell where that answer starts"
            ) from None

        if not rough:
            require_arguments(rendering, answers.found)
        text = rendering.text + answers.appended
        written = [(start, end) for start, end, _ in rendering.anchors]
        changed = rendering.changed()
        warnings = [(anchor.start, Warn.text_changed) for anchor in changed]
        for start, end in written:
            warnings += [(start, Warn.special_text)] * len(self.cutter.special.findall(text, start, end))
        if answers.appended:
            warnings.append((len(text) - 1, Warn.stop_token_added))
        last_of_each_message = {answer.run.message: answer for answer in answers.found}
        for answer in last_of_each_message.values():
            found = self._warnings_on(answer, rendering, answer.run.message in lost_reasoning)
            warnings += [(max(answer.start, answer.end - 1), warning) for warning in found]
        outline, sizes = Outliner(rendering, self.markup).outline(answers.found, warnings, len(text))
        outline.lost_reasoning, outline.empty_thoughts = sorted(lost_reasoning), answers.empty_thoughts
        outline.faults, outline.is_rough = list(faults_of(rendering)), rough
        draft = Draft(self.cutter.pieces(text, written), outline, sizes)

        origins = [rendering.origin(number) for number in range(len(written))]
        has_odd_text = bool(changed) or any(origin.kind == SPELLED for origin in origins)
        if has_odd_text or outline.faults or any(map(self._starts_with_word, answers.prefills_left)):
            return Finding(draft, [], answers.appended)
        said = [Stretch(*span, origin.message) for span, origin in zip(written, origins, strict=True)]
        return Finding(draft, said, answers.appended)

    def _starts_with_word(self, text: str) -> bool:
        return bool(text[:1].strip()) and not (self.any_tag.match(text) or self._any_spelling.match(text))

    def _anchored(self, conversation: Conversation, text: str, steps: Steps) -> Rendering:
        """By the first way to mark it that leaves every text as it was, or else by the first that holds at all."""
        fallback = None
        for way in ways_to_mark(conversation.messages, self.any_tag):
            marked = Marked(conversation, text, self.any_tag, self._any_spelling, way)
            try:
                read = marked.read(self.dialect.render(marked.conversation, steps))
            except TemplateRefused:
                continue
            if read is None or read[0] != text:
                continue
            anchors = list(self._without_echoes(read[1], marked, conversation.messages))
            rendering = Rendering(text, conversation, marked, anchors, self.dialect, steps)
            if not rendering.changed():
                return rendering
            fallback = fallback or rendering
        if fallback:
            return fallback
        marked = Marked(conversation, text, self.any_tag, self._any_spelling, Way())
        if found := marked.searched(text):
            return Rendering(text, conversation, marked, found, self.dialect, steps)
        raise not_rendered(self.name, "rewrites the record's text, so packer cannot tell which message it came from")

    def _without_echoes(self, anchors: list[Anchor], marked: Marked, messages: list[Json]) -> Iterator[Anchor]:
        """A call's name, repeated in the header of its result, is markup. A repeated answer has no one place."""
        seen = set()
        for anchor in anchors:
            origin = marked.origins[anchor.origin]
            if anchor.origin in seen and origin.kind == NAME:
                continue
            if anchor.origin in seen and origin.kind != SPELLED and messages[origin.message]["role"] == "assistant":
                raise not_rendered(self.name, f"renders the text of messages[{origin.message}] twice")
            seen.add(anchor.origin)
            yield anchor

    def _after_thought(self, answer: Json) -> str:
        """Only the template's own tags count. Some replies end in a stray one."""
        text = answer["content"]
        ends = [match.end() for match in self.any_tag.finditer(text) if END_OF_THOUGHT.fullmatch(match[0])]
        return text[ends[0] :] if ends and not answer.get(REASONING) else text

    def _warnings_on(self, answer: Answer, rendering: Rendering, lost_reasoning: bool) -> Iterator[Warn]:
        index = answer.run.message
        message = rendering.conversation.messages[index]
        if lost_reasoning:
            yield Warn.reasoning_dropped
        if answer.stop not in self.added:
            yield Warn.no_stop_token
        if "tool_calls" not in message and not self._after_thought(message).strip():
            yield Warn.empty_answer
        if not lost_reasoning and _lacks_thought(answer, rendering):
            yield Warn.no_thought

    def render(self, conversation: Conversation) -> str:
        """The text of `apply_chat_template`."""
        return self.true_text(self.adapt(conversation), Steps())

    def prompt_for(self, conversation: Conversation, answer: int) -> str:
        """Or nothing, if the template refuses to end there."""
        try:
            return self.dialect.render(up_to(conversation, answer), Steps(), prompt=True)
        except TemplateRefused:
            return ""

    def has_slow_prompts(self, conversation: Conversation) -> bool:
        """If each has to be rendered, that takes quadratic time."""
        return self.prompt.reads_details and len(conversation.messages) > MANY_MESSAGES

    def start_chunk(self) -> None:
        """For quick.py, which overrides `draft` with quicker ways to the same result."""

    def is_switch(self, name: str, value: Any) -> bool:
        """Whether a record's variable is of a kind that changes what is learnt here."""
        return isinstance(value, bool | None) or name in self.prompt.names or name.endswith("_token")

    def keeps_markup_with(self, variables: Json) -> bool:
        """Whether these variables change nothing after the first question."""
        probe, expected = self._probe
        try:
            text = self.dialect.render(replace(probe, variables=variables), Steps())
        except TemplateRefused:
            return False
        return bool(expected) and text.endswith(expected)

    @cached_property
    def _probe(self) -> tuple[Conversation, str]:
        messages = next(filter(self.dialect.probe, PROBES), [])
        after_question = self.dialect.probe(messages).partition(QUESTION["content"])[2]
        return self.adapt(Conversation(messages)), after_question


def _lacks_thought(answer: Answer, rendering: Rendering) -> bool:
    """Whether the generation prompt opens a thought, and the answer has none."""
    opened = THOUGHT.findall(answer.header)
    if not opened or not answer.header.rstrip().endswith(opened[-1]):
        return False
    if (rendering.conversation.messages[answer.run.message].get(REASONING) or "").strip():
        return False
    anchors = range(answer.run.first, answer.run.after)
    calls = (rendering.start_of(anchor) for anchor in anchors if rendering.origin(anchor).kind == NAME)
    before_calls = rendering.text[answer.start : next(calls, answer.end)]
    thought, closed, _ = before_calls.partition(closing_tag(opened[-1]))
    return not (closed and thought.strip())
