"""A conversation while it is read: every layout adds its messages here, and one form comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from packer.errors import InvalidRecord
from packer.model import Conversation, Json, MessageWeights, WeightedText
from packer.read.fields import ASKING, Fields
from packer.tags import is_empty


@dataclass(frozen=True)
class ReadOptions:
    """The flags that reading a record depends on."""

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    keep: Sequence[str] = ()
    strip: Sequence[str] = ()
    is_test_set: bool = False  # only its question counts, so no other field adds to it or makes the record invalid


class Fragment(NamedTuple):
    """A text, a thought or a call of a message. Each has its own weight, which is 0 if its loss is off."""

    value: Any
    weight: float = 1


WEIGHT = attrgetter("weight")


@dataclass(slots=True)
class Message:
    role: str
    path: str
    texts: list[Fragment] = field(default_factory=list)
    thoughts: list[Fragment] = field(default_factory=list)
    calls: list[Fragment] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None
    weight: float = 1
    # Some layouts give the thought, the text and each call of one answer as entries of their own.
    is_unfinished: bool = False  # a thought or a commentary, so the next entry goes on with the answer
    is_lone_call: bool = False

    def text(self) -> str:
        # Joining would turn a JsonText into plain text.
        return self.texts[0].value if len(self.texts) == 1 else "".join([fragment.value for fragment in self.texts])

    def in_form(self) -> Json:
        """As a Conversation holds it."""
        message: Json = {"role": self.role, "content": None if self.calls and not self.texts else self.text()}
        if self.thoughts and self.role == "assistant":
            message["reasoning_content"] = "".join([fragment.value for fragment in self.thoughts])
        if self.calls:
            message["tool_calls"] = [fragment.value for fragment in self.calls]
        if self.name is not None:
            message["name"] = self.name
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message

    def absorb(self, later: "Message") -> None:
        """Join the next entry of the same answer. The weight of its last entry is that of the whole answer."""
        if later.weight and self.weight != later.weight:
            for fragments in (self.texts, self.thoughts, self.calls):
                fragments[:] = [Fragment(value, own * self.weight / later.weight) for value, own in fragments]
        self.weight = later.weight
        if self.text() and later.text():
            self.texts.append(Fragment("\n\n", self.texts[-1].weight))
        if self.thoughts and later.thoughts:
            self.thoughts.append(Fragment("\n\n", self.thoughts[-1].weight))
        self.thoughts += later.thoughts
        self.texts += later.texts
        self.calls += later.calls
        self.name = self.name or later.name
        self.is_unfinished = later.is_unfinished


@dataclass(slots=True)
class Transcript:
    options: ReadOptions
    findings: set[str]  # what the summary counts of this record, such as "changed:results_reordered"
    messages: list[Message] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    documents: list[Json] = field(default_factory=list)
    images: Json = field(default_factory=dict)  # the reference of each mark
    switches: dict[str, float] = field(default_factory=dict)  # by place: 0 if loss is explicitly off, more if on
    is_to_avoid: bool = False  # whether the answer is a rejected one, or is labelled false

    def add(self, message: Message) -> None:
        if message.role != "assistant" and (message.calls or any(fragment.value for fragment in message.thoughts)):
            raise InvalidRecord(
                "malformed", f"{message.path} is a {message.role} message, but holds reasoning or a tool call."
            )
        message.weight *= self.switches.get(message.path, 1)
        if not (self.messages and _is_one_answer(earlier := self.messages[-1], message)):
            self.messages.append(message)
            return
        if earlier.weight and not message.weight:
            self.findings.add("changed:whole_answer_muted")
        if earlier.text() and message.text():
            self.findings.add("changed:commentary_joined")
        earlier.absorb(message)

    def add_text(self, role: str, text: str, path: str) -> Message:
        self.messages.append(message := Message(role, path, [Fragment(text)], weight=self.switches.get(path, 1)))
        return message

    def switch(self, place: str, weight: float) -> None:
        self.switches[place] = self.counted(weight) * self.switches.get(place, 1)

    def counted(self, weight: float) -> float:
        """The summary tells how many records have a weight of their own."""
        if weight not in (0, 1):
            self.findings.add("changed:weighted")
        return weight

    def is_on(self, fields: Fields) -> bool:
        """Whether nothing has switched off the loss of this record, message or part."""
        return not self.switches or self.switches.get(fields.place, 1) > 0

    def weigh_all(self, weight: float) -> None:
        for message in self.messages:
            message.weight *= weight
            self.switch(message.path, weight)

    def conversation(self) -> Conversation:
        conversation = Conversation([message.in_form() for message in self.messages], self.tools or None)
        conversation.variables = self.variables or None
        conversation.documents = self.documents or None
        conversation.images = self.images or None
        weights, weighted_text = {}, {}
        for index, message in enumerate(self.messages):
            if not message.weight:
                conversation.muted.add(index)
            elif message.role == "assistant" and self._teaches_silence(message):
                conversation.muted.add(index)
                self.findings.add("changed:empty_answer_muted")
            elif message.weight != 1 or not {1}.issuperset(
                map(WEIGHT, message.texts + message.thoughts + message.calls)
            ):
                own, ranges = self._weights_of(message)
                if not own.whole:
                    conversation.muted.add(index)
                elif own != MessageWeights():
                    weights[index] = own
                if ranges:
                    weighted_text[index] = ranges
        conversation.weights, conversation.weighted_text = weights or None, weighted_text or None
        return conversation

    def _teaches_silence(self, answer: Message) -> bool:
        if answer.calls or self.is_to_avoid or not is_empty(answer.text()):
            return False
        return not (self.switches.get(answer.path) or self.switches.get(""))  # the record's place is ""

    def _weights_of(self, message: Message) -> tuple[MessageWeights, list[WeightedText]]:
        """Its own, and those of its text. A weight that all its parts have is that of the whole, with its markup."""
        thoughts = [] if "reasoning" in self.options.strip else message.thoughts
        calls = [] if "tools" in self.options.strip else message.calls
        weights = {weight for value, weight in chain(message.texts, thoughts, calls) if value}
        if len(weights) <= 1 or (message.role != "assistant" and 0 in weights):
            lowest = min(weights or map(WEIGHT, message.texts + message.thoughts + message.calls), default=1)
            return MessageWeights(message.weight * lowest), []
        if message.role != "assistant":
            detail = f"the parts of {message.path} differ in their weights, which only those of an answer can."
            raise InvalidRecord("malformed", detail, "Give the weight to the whole message")
        ranges, start = [], 0
        for text, weight in message.texts:
            if text and weight != 1:
                ranges.append(WeightedText(start, start + len(text), weight))
            start += len(text)
        beside_text = _one_weight(thoughts, "reasoning", message.path), _one_weight(calls, "tools", message.path)
        return MessageWeights(message.weight, *beside_text), ranges


def _one_weight(fragments: list[Fragment], kind: str, path: str) -> float:
    """Of an answer's thoughts or of its calls. The template writes these, so packer cannot tell them apart."""
    weights, what = {weight for value, weight in fragments if value}, "a call" if kind == "tools" else kind
    if 0 in weights:
        raise InvalidRecord(
            "malformed",
            f"{path} switches loss off for {what} but not for the rest of the answer; packer can do so only for text, "
            "or for a whole answer.",
            f"Take it out with --strip {kind}",
        )
    if len(weights) > 1:
        parts = "calls" if kind == "tools" else "thoughts"
        raise InvalidRecord("malformed", f"the {parts} of {path} differ in their weights.", "Give them all one weight")
    return max(weights, default=1)


def _is_one_answer(earlier: Message, later: Message) -> bool:
    if earlier.role != "assistant" or later.role != "assistant":
        return False
    if earlier.is_unfinished:
        return True
    is_bare_call = later.is_lone_call and not later.thoughts and later.name is None and later.call_id is None
    return is_bare_call and (earlier.weight > 0 or not later.weight)


def without_answer(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Some data sets keep the whole conversation beside its last answer, or beside a pair of answers."""
    asked = max((index + 1 for index, message in enumerate(answer) if message.role in ASKING), default=0)
    reply = _gists(answer[asked:])
    return prompt[: -len(reply)] if reply and _gists(prompt[-len(reply) :]) == reply else prompt


def without_repeats(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The field of the answer may hold the conversation from its start. What the prompt has of it stays context."""
    prompt = without_answer(prompt, answer)
    if not (prompt and answer and answer[0].role in ASKING):
        return prompt + answer
    if len(prompt) == 1 and _gists(prompt)[0] in _gists(answer):  # one of its questions, by itself
        return answer
    opening = answer[:1] if answer[0].role == "system" != prompt[0].role else []
    before, after = _gists(prompt), _gists(answer[len(opening) :])
    for count in range(min(len(before), len(after)), 0, -1):
        if before[-count] == after[0] and before[-count:] == after[:count]:
            return opening + prompt + answer[len(opening) + count :]
    return prompt + answer


def _gists(messages: list[Message]) -> list[tuple]:
    """A copy may lack the reasoning, the name or the ids, and may be trimmed."""
    return [
        (message.role, message.text().strip(), [call.value["function"] for call in message.calls])
        for message in messages
    ]
