"""Conversations to drafts, through the model's chat template."""

from bisect import bisect_right
from itertools import accumulate

from packer.choices import SpecialText, TrainOn
from packer.kinds import (
    ASSISTANT,
    MARKUP,
    ROLES,
    SYSTEM,
    TOOL,
    USER,
    Conversation,
    Draft,
    Json,
    Note,
    TokenizerFacts,
)
from packer.render.answers import Answer
from packer.render.marks import SPELLED
from packer.render.policy import code_of
from packer.render.rendering import Rendering
from packer.render.sandbox import Sandbox
from packer.render.skeleton import Skeleton, shape_of, skeleton_of
from packer.render.spellings import any_of, split_around_spelled
from packer.render.template import Template, names_all


class ChatRenderer:
    def __init__(
        self, sandboxes: dict[str, Sandbox], facts: TokenizerFacts, train_on: TrainOn, special_text: SpecialText
    ) -> None:
        self.templates = {name: Template(sandbox, facts.special, facts.added) for name, sandbox in sandboxes.items()}
        self.special = any_of(facts.special)
        self.added = set(facts.added)
        self.train_on = train_on
        self.special_text = special_text
        self.skeletons: dict[tuple, Skeleton | None] = {}

    def draft(self, conversation: Conversation, count: int) -> tuple[Draft, dict[int, int]]:
        """The first `count` messages, and how many stretches there are up to the end of each assistant message."""
        tools = conversation.tools
        template = self.templates.get("tool_use" if tools else "default") or self.templates["default"]
        messages = template.dialect.adapt(conversation.messages[:count])
        text = template.render(messages, tools)
        shape = None if tools or conversation.muted else shape_of(messages, template.unusual, template.starts.prefills)
        if shape and (skeleton := self.skeletons.get(shape[0])) and (draft := skeleton.fill(text, shape[1])):
            return draft, skeleton.answer_ends

        rendering, answers, notes = template.attribute(text, messages, tools)
        draft, answer_ends = self._draft(rendering, answers, notes, conversation)
        # Asked again, since attribution may just have learnt of a prefill.
        if (
            shape
            and not self.skeletons.get(shape[0])
            and shape_of(messages, template.unusual, template.starts.prefills)
        ):
            self.skeletons[shape[0]] = skeleton_of(rendering, shape[1], draft, answer_ends)
        return draft, answer_ends

    def start_chunk(self) -> None:
        """Forget what other chunks taught, so that no output depends on which worker had which chunks."""
        self.skeletons.clear()
        for template in self.templates.values():
            template.starts.known.clear()

    def _draft(
        self, rendering: Rendering, answers: list[Answer], notes: list[tuple[int, Note]], conversation: Conversation
    ) -> tuple[Draft, dict[int, int]]:
        text = rendering.text
        sizes, codes, answer_ends = self._stretches(rendering, answers, conversation)

        for answer in {answer.message: answer for answer in answers}.values():
            if answer.stop not in self.added:
                notes.append((answer.end - 1, Note.no_stop_token))
        if rendering.appended:
            notes.append((len(text) - 1, Note.stop_token_added))
        written = [(start, end) for start, end, _ in rendering.anchors]
        pieces, plain = split_around_spelled(text, self.special, written)
        if plain:
            for start, end in written:
                notes += [(start, Note.special_text)] * len(self.special.findall(text, start, end))
        if self.special_text == "token":
            pieces, plain = [text], []

        ends = list(accumulate(sizes))
        turn_ends = list(accumulate((answer_ends[turn[-1]] for turn in answers_by_turn(rendering.messages)), max))
        notes = [(bisect_right(ends, position), note) for position, note in notes]
        return Draft(pieces, sizes, codes, turn_ends, notes, plain), answer_ends

    def _stretches(
        self, rendering: Rendering, answers: list[Answer], conversation: Conversation
    ) -> tuple[list[int], list[int], dict[int, int]]:
        spans = [(answer.start, answer.end, ASSISTANT, answer.message) for answer in answers]
        for start, end, origin in rendering.anchors:
            index, kind, _ = rendering.marked.origins[origin]
            if kind != SPELLED and (role := ROLES.index(rendering.messages[index]["role"])) != ASSISTANT:
                spans.append((start, end, role, index))
        sizes: list[int] = []
        codes: list[int] = []
        answer_ends = {}
        position, in_preamble = 0, True
        for start, end, role, index in sorted(spans):
            # The markup before the first question holds the template's own system text; the tools may come later.
            tools = conversation.tools if self.train_on == "dialogue" and role == USER else None
            is_system = in_preamble or bool(tools and names_all(tools, rendering.text[position:start]))
            is_context = index in conversation.muted or role in (SYSTEM, TOOL)
            sizes += (start - position, end - start)
            codes += (code_of(MARKUP, self.train_on, is_system), code_of(role, self.train_on, is_context))
            position, in_preamble = end, in_preamble and role == SYSTEM
            if role == ASSISTANT:
                answer_ends[index] = len(sizes)
        sizes.append(len(rendering.text) - position)
        codes.append(code_of(MARKUP, self.train_on, in_preamble))
        return sizes, codes, answer_ends


def answers_by_turn(messages: list[Json]) -> list[list[int]]:
    """The assistant messages of each turn that has any."""
    turns: list[list[int]] = [[]]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            turns[-1].append(index)
        elif message["role"] == "user" and turns[-1]:
            turns.append([])
    return [turn for turn in turns if turn]
