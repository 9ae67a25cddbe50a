"""A conversation's spans, put together gap by gap from what the full path made of the same gaps before.

A *joint* is what is known of one gap between two kinds of text: the spans that end in it. A template writes only a
few hundred different gaps, however the conversations differ, once its tools, arguments and ids are set aside:

    gap        ", "arguments": {"city": "Oslo"}}\\n</tool_call><|im_end|>\\n<|im_start|>user\\n<tool_response>\\n
    skeleton   □\\n</tool_call><|im_end|>\\n<|im_start|>□\\n<tool_response>\\n

The text is always the template's own. A conversation with a gap that is not known takes the full path, and teaches it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

from packer.model import Conversation, Draft, Json, Outline, Role
from packer.render.losses import holds_all, names_all
from packer.render.places import Kind, Places, messages_of
from packer.render.spans import outline_of
from packer.render.spellings import any_of
from packer.render.template import Stretch, Template
from packer.tags import ALL_TAGS
from packer.warning_table import Warn

HOLE = "\0"
MOST_JOINTS, MOST_KEPT_SPANS, LONGEST_KEPT_GAP = 20_000, 200_000, 1000


class Form(NamedTuple):
    """What a gap adds to an outline. Messages count from that of the text before it, and spans from its first."""

    following: Kind | None
    spans: tuple[tuple[Role, int], ...]  # a role, and a message or PREAMBLE or BETWEEN
    warnings: tuple[tuple[int, Warn], ...]
    answer_ends: tuple[tuple[int, int, bool, bool], ...]  # message, span, lost its reasoning, has an empty thought
    appended: str  # after the last gap: the stop marker that the template leaves out


class Joint(NamedTuple):
    state: int  # what the next gap is looked up with
    form: int
    ends: Sequence[int]  # of its spans, from the start of the gap
    cut: int | None  # where the next piece starts


class Replay:
    def __init__(self, template: Template) -> None:
        self._template, self._cutter = template, template.cutter
        markup = template.markup
        markers = {*template.spellings, *template.tags, *ALL_TAGS, *markup.tag.findall(template.sandbox.source)}
        self._around_markers = any_of({*markers, markup.role_header, markup.header, markup.no_thinking}, captures=True)
        self._stop = any_of(template.stop_markers)
        self._forget()

    def _forget(self) -> None:
        self._joints: dict[tuple[int, str, Hashable], Joint] = {}
        self._by_skeleton: dict[tuple[int, str, Hashable], Joint] = {}
        self._states: dict[Hashable, int] = {}
        self._form_numbers: dict[Form, int] = {}
        self._forms: list[Form] = []
        self._outlines: dict[tuple[int, ...], Outline] = {}
        self._kept_spans = 0  # of those outlines

    def draft(self, conversation: Conversation, rendering: str, places: Places, keys: list) -> Draft | None:
        """`keys` say for each gap what follows it. None if a gap is not known."""
        known, state, position, done = self._joints.get, -1, 0, 0
        forms: list[int] = []
        ends, pieces = [], []
        before = ""
        for gap, key, text in zip(places.gaps, keys, [*places.texts, ""], strict=True):
            joint = known((state, gap, key))
            if joint is None:
                joint = self._with_data(state, gap, key, places, len(forms))
                is_found_twice = before and rendering.find(before, position - len(before) + 1, position + len(gap)) >= 0
                if joint is None or (is_found_twice and not places.kinds[len(forms) - 1].is_name):
                    return None
            state, form, own_ends, cut = joint
            forms.append(form)
            for end in own_ends:
                ends.append(position + end)
            if cut is not None:
                pieces.append(rendering[done : position + cut])
                done = position + cut
            position += len(gap) + len(text)
            before = text
        pieces.append(rendering[done:] + self._forms[form].appended)

        if not self._shows_data(conversation.tools, places):
            return None
        outline = self._outlines.get(shape := tuple(forms)) or self._outline(shape, conversation.messages)
        return Draft(pieces, outline, list(map(sub, ends, [0, *ends])))

    def _with_data(self, state: int, gap: str, key: Hashable, places: Places, number: int) -> Joint | None:
        """The joint of a gap that differs from a known one only in its holes."""
        skeleton, holes = self._skeleton(gap, places, number)
        if (joint := self._by_skeleton.get((state, skeleton, key))) is None:
            return None
        ends = joint.ends
        for place, size in reversed(holes):
            ends = [end + size - 1 if end > place else end for end in ends]
        return Joint(joint.state, joint.form, ends, self._cutter.first_cut(gap) if number else None)

    def _skeleton(self, gap: str, places: Places, number: int) -> tuple[str, list[tuple[int, int]]]:
        """Also the holes, each with its place in the skeleton and its size in the gap."""
        is_preamble = number < len(places.kinds) and places.kinds[number].is_opening
        parts = [gap] if is_preamble else self._around_markers.split(gap)
        skeleton, holes = "", []
        for index, part in enumerate(parts):
            # Every second part is a marker. A pair of quotes is no hole, since an empty result may lie between them.
            if index % 2 == 0 and (data := part.strip()) not in ("", '""'):
                start = part.index(data[0])
                holes.append((len(skeleton) + start, len(data)))
                part = part[:start] + HOLE + part[start + len(data) :]
            skeleton += part
        return skeleton, holes

    def _shows_data(self, tools: list[Json] | None, places: Places) -> bool:
        """Whether the gaps hold the tools and the arguments. If not, the full path says what is missing."""
        if tools and not (self._template.dialect.shows_tools and names_all(tools, "".join(places.gaps))):
            return False
        after_names = (gap for kind, gap in zip(places.kinds, places.gaps[1:], strict=True) if kind.is_name)
        return all(holds_all(self._stop.split(next(after_names), 1)[0], values) for values in places.arguments)

    def _outline(self, shape: tuple[int, ...], messages: list[Json]) -> Outline:
        spans: list[tuple[Role, int]] = []
        warnings, answer_ends, lost_reasoning, empty_thoughts = [], {}, [], []
        forms = [self._forms[number] for number in shape]
        messages_before = [-1, *messages_of(form.following for form in forms if form.following)]
        for form, message in zip(forms, messages_before, strict=True):
            first = len(spans)
            for role, owner in form.spans:
                spans.append((role, owner if owner < 0 else message + owner))
            for span, warning in form.warnings:
                warnings.append((first + span, warning))
            for owner, span, has_lost_reasoning, has_empty_thought in form.answer_ends:
                answer_ends[message + owner] = first + span
                lost_reasoning += [message + owner] * has_lost_reasoning
                empty_thoughts += [message + owner] * has_empty_thought
        outline = outline_of(messages, spans, answer_ends, warnings)
        outline.lost_reasoning, outline.empty_thoughts = lost_reasoning, empty_thoughts
        if self._kept_spans > MOST_KEPT_SPANS:
            self._outlines, self._kept_spans = {}, 0
        self._kept_spans += len(spans)
        self._outlines[shape] = outline
        return outline

    def learn(self, places: Places, keys: list, draft: Draft, said: list[Stretch], appended: str) -> None:
        """From the full path's draft, if the search found each text where `said` has it."""
        lengths = [
            len(part) for gap, text in zip(places.gaps, [*places.texts, ""], strict=True) for part in (gap, text)
        ]
        edges = list(accumulate(lengths, initial=0))  # gap n runs from edge 2n to edge 2n + 1
        owners = list(messages_of(places.kinds))
        blank_results = sum(role == "tool" for kind in places.kinds if kind.ends_message for role, _ in kind.blanks)
        if not _agree(said, list(map(Stretch, edges[1::2], edges[2::2], owners)), blank_results):
            return
        ends = list(accumulate(draft.sizes))
        edges[-2] += len(appended)
        by_gap = [
            range(bisect_left(ends, start), bisect_right(ends, end))
            for start, end in zip(edges[:-1:2], edges[1::2], strict=True)
        ]
        if sum(map(len, by_gap)) < len(ends):  # a span ends inside a text
            return
        if len(self._joints) + len(self._by_skeleton) > MOST_JOINTS:
            self._forget()

        state = -1
        for number, (gap, key, spans, message) in enumerate(zip(places.gaps, keys, by_gap, [-1, *owners], strict=True)):
            following = places.kinds[number] if number < len(places.kinds) else None
            if (form := _form_of(draft.outline, spans, message, following, "" if following else appended)) is None:
                return
            if form not in self._form_numbers:
                self._form_numbers[form] = len(self._forms)
                self._forms.append(form)
            own_ends = [ends[span] - edges[2 * number] for span in spans]
            cut = self._cutter.first_cut(gap) if number else None
            joint = Joint(self._state_after(state, gap, key, places, number), self._form_numbers[form], own_ends, cut)
            if len(gap) <= LONGEST_KEPT_GAP:
                self._joints.setdefault((state, gap, key), joint)
            skeleton, holes = self._skeleton(gap, places, number)
            with suppress(ValueError):
                in_skeleton = [_in_skeleton(end, holes) for end in own_ends]
                self._by_skeleton.setdefault((state, skeleton, key), joint._replace(ends=in_skeleton))
            state = joint.state

    def _state_after(self, state: int, gap: str, key: Hashable, places: Places, number: int) -> int:
        """How an answer ends, and what is amiss with it, also depends on how it began and on what it follows."""
        memory: Any = key
        if number < len(places.kinds) and places.kinds[number].role == "assistant":
            before = places.kinds[number - 1] if number else None
            earlier = before and (before.role if before.ends_message else state)
            memory = (key, earlier, tuple(self._around_markers.findall(gap)))
        return self._states.setdefault(memory, len(self._states))


def are_same(one: Draft, other: Draft) -> bool:
    """In their text, and in all that their masks are made from."""
    has_same_text = text_of(one) == text_of(other) and list(one.sizes) == list(other.sizes)
    return has_same_text and _facts_of(one.outline) == _facts_of(other.outline)


def text_of(draft: Draft) -> str:
    return "".join(map(str, draft.pieces))


def _facts_of(outline: Outline) -> tuple:
    spans = (outline.roles.tolist(), outline.messages.tolist(), outline.turn_ends.tolist(), outline.answer_ends)
    return spans, sorted(outline.warnings.tolist()), outline.lost_reasoning, outline.empty_thoughts, len(outline.faults)


def _agree(said: list[Stretch], found: list[Stretch], blank_results: int) -> bool:
    """Whether each text was found inside one of its own message, and nothing but blank results was passed over."""
    starts, hit = [start for start, _, _ in said], set()
    for start, end, message in found:
        hit.add(number := bisect_right(starts, start) - 1)
        if number < 0 or end > said[number].end or message != said[number].message:
            return False
    return len(hit) + blank_results == len(said) and blank_results == sum(start == end for start, end, _ in said)


def _form_of(outline: Outline, spans: range, message: int, following: Kind | None, appended: str) -> Form | None:
    """None if a span belongs to an earlier message, as where the template moves a text."""
    roles, owners = outline.roles[spans].tolist(), outline.messages[spans].tolist()
    if any(0 <= owner < message for owner in owners):
        return None
    return Form(
        following,
        tuple((role, owner if owner < 0 else owner - message) for role, owner in zip(roles, owners, strict=True)),
        tuple((span - spans.start, warning) for span, warning in outline.warnings.tolist() if span in spans),
        tuple(
            (owner - message, span - spans.start, owner in outline.lost_reasoning, owner in outline.empty_thoughts)
            for owner in dict.fromkeys(owners)
            if (span := outline.answer_ends.get(owner, -1)) in spans
        ),
        appended,
    )


def _in_skeleton(place: int, holes: list[tuple[int, int]]) -> int:
    for start, size in holes:
        if start < place < start + size:
            raise ValueError("it lies inside a hole")
        if start < place:
            place -= size - 1
    return place
