"""A conversation while it is read: every layout adds its messages here, and one form comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packer.errors import InvalidRecord
from packer.model import Conversation, Json, MessageWeights, WeightedText
from packer.read.keys import ASKING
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
        return self.texts[0].value if len(self.texts) == 1 else "".join([text for text, _ in self.texts])

    def in_form(self) -> Json:
        """As a Conversation holds it."""
        message: Json = {"role": self.role, "content": None if self.calls and not self.texts else self.text()}
        if self.thoughts and self.role == "assistant":
            message["reasoning_content"] = "".join([thought for thought, _ in self.thoughts])
        if self.calls:
            message["tool_calls"] = [call for call, _ in self.calls]
        if self.name is not None:
            message["name"] = self.name
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message

    def goes_on_in(self, later: "Message") -> bool:
        """Whether the two entries are one answer."""
        if self.role != "assistant" or later.role != "assistant":
            return False
        is_bare_call = later.is_lone_call and not later.thoughts and later.name is None and later.call_id is None
        return self.is_unfinished or (is_bare_call and (self.weight > 0 or not later.weight))

    def absorb(self, later: "Message", findings: set[str]) -> None:
        """Join the next entry of the same answer. The weight of its last entry is that of the whole answer."""
        if later.weight and self.weight != later.weight:
            for fragments in (self.texts, self.thoughts, self.calls):
                fragments[:] = [Fragment(value, own * self.weight / later.weight) for value, own in fragments]
        if self.weight and not later.weight:
            findings.add("changed:whole_answer_muted")
        if later.text() and self.text():
            self.texts.append(Fragment("\n\n", self.texts[-1].weight))
            findings.add("changed:commentary_joined")
        if self.thoughts and later.thoughts:
            self.thoughts.append(Fragment("\n\n", self.thoughts[-1].weight))
        self.thoughts += later.thoughts
        self.texts += later.texts
        self.calls += later.calls
        self.name, self.weight, self.is_unfinished = self.name or later.name, later.weight, later.is_unfinished


@dataclass(slots=True)
class Transcript:
    options: ReadOptions
    findings: set[str]  # what the summary counts of this record, such as "changed:results_reordered"
    messages: list[Message] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    documents: list[Json] = field(default_factory=list)
    images: Json = field(default_factory=dict)  # the reference of each mark
    # By place, which is "" for the whole record: 0 if loss is explicitly off, and more if it is on.
    switches: dict[str, float] = field(default_factory=dict)
    is_to_avoid: bool = False  # whether the answer is a rejected one, or is labelled false

    def add(self, message: Message) -> None:
        if message.role != "assistant" and (message.calls or any(thought for thought, _ in message.thoughts)):
            detail = f"{message.path} is a {message.role} message, but holds reasoning or a tool call."
            raise InvalidRecord("malformed", detail)
        message.weight *= self.switches.get(message.path, 1)
        if self.messages and self.messages[-1].goes_on_in(message):
            self.messages[-1].absorb(message, self.findings)
        else:
            self.messages.append(message)

    def add_text(self, role: str, text: str, path: str) -> Message:
        self.messages.append(message := Message(role, path, [Fragment(text)], weight=self.switches.get(path, 1)))
        return message

    def switch(self, place: str, weight: float) -> None:
        self.switches[place] = weight * self.switches.get(place, 1)

    def mute_all(self) -> None:
        for message in self.messages:
            message.weight = self.switches[message.path] = 0

    def conversation(self) -> Conversation:
        muted, weights, weighted_text = set(), {}, {}
        for index, message in enumerate(self.messages):
            if not message.weight:
                muted.add(index)
            elif message.role == "assistant" and self._teaches_silence(message):
                muted.add(index)
                self.findings.add("changed:empty_answer_muted")
            elif {message.weight, *[own for _, own in message.texts + message.thoughts + message.calls]} != {1}:
                own, ranges = _weights_of(message, self.options.strip)
                if not own.whole:
                    muted.add(index)
                elif own != MessageWeights():
                    weights[index] = own
                if ranges:
                    weighted_text[index] = ranges
        conversation = Conversation([message.in_form() for message in self.messages], self.tools or None, muted)
        conversation.variables, conversation.documents = self.variables or None, self.documents or None
        conversation.weights, conversation.weighted_text = weights or None, weighted_text or None
        conversation.images = self.images or None
        return conversation

    def _teaches_silence(self, answer: Message) -> bool:
        if answer.calls or self.is_to_avoid or not is_empty(answer.text()):
            return False
        return not (self.switches.get(answer.path) or self.switches.get(""))


def _weights_of(message: Message, strip: Sequence[str]) -> tuple[MessageWeights, list[WeightedText]]:
    """Its own, and those of its text. A weight that all its parts have is that of the whole, with its markup."""
    parts = {"text": message.texts, "reasoning": message.thoughts, "tools": message.calls}
    by_kind = {kind: {weight for value, weight in its if value and kind not in strip} for kind, its in parts.items()}
    weights = set().union(*by_kind.values())
    if len(weights) <= 1 or (message.role != "assistant" and 0 in weights):
        lowest = min(weights or [weight for its in parts.values() for _, weight in its], default=1)
        return MessageWeights(message.weight * lowest), []
    if message.role != "assistant":
        detail = f"the parts of {message.path} differ in their weights, which only those of an answer can."
        raise InvalidRecord("malformed", detail, "Give the weight to the whole message")
    for kind, what in (("reasoning", "thoughts"), ("tools", "calls")):  # the template writes each kind as one stretch
        if 0 in by_kind[kind] or len(by_kind[kind]) > 1:
            detail = f"the {what} of {message.path} differ in their weights, or have no loss though its text has."
            raise InvalidRecord("malformed", detail, f"Give them one weight above 0, or pass --strip {kind}")
    ranges, start = [], 0
    for text, weight in message.texts:
        if text and weight != 1:
            ranges.append(WeightedText(start, start + len(text), weight))
        start += len(text)
    own = MessageWeights(message.weight, max(by_kind["reasoning"], default=1), max(by_kind["tools"], default=1))
    return own, ranges


def without_answer(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Some data sets keep the whole conversation beside its last answer, or beside a pair of answers."""
    reply = _gists(answer[after_last([message.role for message in answer], ASKING) :])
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


def after_last(roles: list[str], wanted: tuple[str, ...]) -> int:
    return max((index + 1 for index, role in enumerate(roles) if role in wanted), default=0)


def _gists(messages: list[Message]) -> list[tuple]:
    """A copy may lack the reasoning, the name or the ids, and may be trimmed."""
    return [(one.role, one.text().strip(), [call["function"] for call, _ in one.calls]) for one in messages]
