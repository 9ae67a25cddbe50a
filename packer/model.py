"""What the stages hand each other, from a record to a row of a shard.

    record -> Conversation -> Draft -> Samples -> Plan
            read          render    encode     plan

A sample is ids and spans. A span has a length, a role, a weight and, while it is text, the message that it came from.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import offsets_of
from packer.errors import InvalidRecord
from packer.warning_table import Warn

Json = dict[str, Any]
PathLike = str | os.PathLike[str]

NO_LOSS = -100
IMAGE_MARK = re.compile("(\ufdd0[0-9a-f]{32}\ufdd0)")  # stands for an image in a message's text
AS_GIVEN = "as given"  # in place of a choice of --train-on, for a record that brings its own mask


class Role(IntEnum):
    """Who wrote a span. The numbers are stored in tokens/."""

    markup = 0
    system = 1
    user = 2
    assistant = 3  # a whole answer; stored only before format 3, in place of reasoning, call and reply
    tool = 4
    unknown = 5  # plain text, and tokens that a record gave
    reasoning = 6
    call = 7
    reply = 8
    image = 9  # with its markup


ANSWER_ROLES = (Role.assistant, Role.reasoning, Role.call, Role.reply)
# In place of a span's message.
PREAMBLE = -1  # markup that goes with the system text: all before the first question, and the list of tools
BETWEEN = -2  # markup that closes one message and opens the next, with no telling where the one ends


class JsonText(str):
    """A tool's result that the record gave as an object. A template's `tojson` does not encode it a second time."""

    __slots__ = ()


class MessageWeights(NamedTuple):
    """The weights of an answer's reasoning and of its calls come on top of that of the whole."""

    whole: float = 1
    reasoning: float = 1
    calls: float = 1


class WeightedText(NamedTuple):
    """The characters [start, end) of an answer's content."""

    start: int
    end: int
    weight: float


class Image(NamedTuple):
    key: str  # a hash of its file
    width: int
    height: int
    tokens: int  # those that its features replace
    work: int  # of the vision encoder, in tokens of the language model
    text: str  # what the processor puts in its place


@dataclass(slots=True, kw_only=True)
class OfRecord:
    weight: float = 1  # of all its samples


@dataclass(slots=True)
class Conversation(OfRecord):
    """Messages in the form that chat templates take. Content is text; only beside a call may it be None."""

    messages: list[Json]
    tools: list[Json] | None = None
    muted: set[int] = field(default_factory=set)  # messages with `weight: 0` or `loss: false`
    weighted_text: dict[int, list[WeightedText]] | None = None  # by answer: the parts whose weight is not 1
    variables: Json | None = None  # for the template, over those of --template-var
    documents: list[Json] | None = None
    weights: dict[int, MessageWeights] | None = None  # by message; none is 0
    images: Json | None = None  # by mark: its reference, and once that is read its Image


@dataclass(slots=True)
class MossConversation(OfRecord):
    instruction: str
    turns: list[Sequence[str]]  # the fields of MOSS_FIELDS, marked up; "" where the turn lacks one
    turns_left_out: int = 0
    muted: set[int] = field(default_factory=set)  # fields, counted through all turns
    weights: dict[int, MessageWeights] | None = None  # by field


class MossField(NamedTuple):
    key: str
    header: str
    marker: str
    role: Role


MOSS_FIELDS = (
    MossField("Human", "<|Human|>:", "<eoh>", Role.user),
    MossField("Inner Thoughts", "<|Inner Thoughts|>:", "<eot>", Role.reasoning),
    MossField("Commands", "<|Commands|>:", "<eoc>", Role.call),
    MossField("Tool Responses", "<|Results|>:", "<eor>", Role.tool),
    MossField("MOSS", "<|MOSS|>:", "<eom>", Role.reply),
)


def body_of(text: str, field: MossField) -> tuple[int, int, int]:
    """Where the body starts and ends, and where the marker ends. Header and marker may be missing."""
    start = text.index(field.header) + len(field.header) if text.lstrip().startswith(field.header) else 0
    end = max(start, len(text.rstrip()))
    if text.endswith(field.marker, start, end):
        return start, end - len(field.marker), end
    return start, len(text), len(text)


def body_text(text: str, field: MossField) -> str:
    start, end, _ = body_of(text, field)
    return text[start:end]


@dataclass(slots=True)
class Pretokenized(OfRecord):
    ids: np.ndarray
    weights: np.ndarray  # of each token


@dataclass(slots=True)
class PlainText(OfRecord):
    text: str


@dataclass(slots=True)
class Preference(OfRecord):
    """A chosen and a rejected side, or one side with its label. Each side holds the prompt too, with no loss."""

    sides: list[Conversation | PlainText]
    label: bool | None = None
    plain_prompt: str = ""  # the common start of two plain texts


Content = Conversation | MossConversation | Pretokenized | PlainText | Preference


@dataclass(eq=False)
class Outline:
    """The spans of a draft. Conversations of one shape share an outline, so that they cost no work for each span."""

    roles: np.ndarray
    messages: np.ndarray
    weights: np.ndarray  # all 0 until the policy gives them
    turn_ends: np.ndarray  # the last span of each answered turn
    warnings: np.ndarray  # a line for each: a span, and the warning about it
    answer_ends: dict[int, int] = field(default_factory=dict)  # the last span of each assistant message
    turns: Sequence[list[int]] = ()  # the assistant messages of each turn that has any
    part_weights: Sequence[tuple[int, float]] = ()  # each span that holds `weighted_text`, and its weight
    lost_reasoning: Sequence[int] = ()  # the answers whose reasoning the template dropped, in order
    empty_thoughts: Sequence[int] = ()  # the answers whose empty thought is markup
    faults: Sequence[tuple[int, InvalidRecord]] = ()  # answers that must not be trained as they are rendered
    images: Sequence[Image] = ()  # one for each span of that role
    is_rough: bool = False  # good for measuring only: what takes further renderings to judge was left out

    @classmethod
    def of(
        cls, spans: Sequence[tuple[Role, int]], turn_ends: Sequence[int], warnings: Sequence[tuple[int, Warn]]
    ) -> "Outline":
        """Each span is its role and its message."""
        roles, messages = zip(*spans, strict=True)
        return cls(
            np.frombuffer(bytes(roles), np.int8),
            np.array(messages, np.int64),
            np.zeros(len(spans), np.float32),
            np.array(turn_ends, np.int64),
            np.array(warnings, np.int64).reshape(-1, 2),
        )


class LiteralText(NamedTuple):
    """A piece in which the spelling of a special token is only text."""

    text: str
    follows_token: bool  # some tokenizers treat the start of a text in their own way


class GivenIds:
    """A piece that is already encoded. Each of its tokens counts as one character."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids


Piece = str | LiteralText | GivenIds


class Draft(NamedTuple):
    """A sample while it is still text."""

    pieces: Sequence[Piece]  # each is encoded on its own; the spans cover them end to end
    outline: Outline
    sizes: Sequence[int]  # of the spans, in characters; a span may be empty

    @classmethod
    def of(
        cls,
        pieces: Sequence[Piece],
        spans: Sequence[tuple[int, Role, int]],
        turn_ends: Sequence[int] = (),
        warnings: Sequence[tuple[int, Warn]] = (),
    ) -> "Draft":
        """Each span is its size, its role and its message."""
        return cls(pieces, Outline.of([span[1:] for span in spans], turn_ends, warnings), [span[0] for span in spans])


class Samples(NamedTuple):
    """Samples laid end to end in flat arrays, on their way from the encoder to the file."""

    ids: np.ndarray
    lengths: np.ndarray
    span_ends: np.ndarray  # in tokens, from the start of the sample
    roles: np.ndarray
    weights: np.ndarray
    span_counts: np.ndarray
    turn_ends: np.ndarray  # the last span of each turn, counted from the sample's first
    turn_counts: np.ndarray
    warnings: np.ndarray  # a line for each: the sample, its span, and the warning

    @classmethod
    def end_to_end(cls, parts: list["Samples"]) -> "Samples":
        samples = cls(*map(np.concatenate, zip(*parts, strict=True)))
        first_samples = offsets_of([len(part.lengths) for part in parts])[:-1]
        samples.warnings[:, 0] += first_samples.repeat([len(part.warnings) for part in parts])
        return samples

    def first_spans(self) -> np.ndarray:
        return offsets_of(self.span_counts)[:-1]

    def span_starts(self) -> np.ndarray:
        starts = np.roll(self.span_ends, 1)
        starts[self.first_spans()] = 0
        return starts

    def have_loss(self) -> np.ndarray:
        """For each sample. Nothing predicts its first token, so that one does not count."""
        has_tokens = self.span_ends > np.maximum(self.span_starts(), 1)
        return np.logical_or.reduceat(has_tokens & (self.weights > 0), self.first_spans())


@dataclass(frozen=True)
class TokenizerFacts:
    """All that packer needs to know of a tokenizer without loading it."""

    templates: dict[str, str]  # chat templates by name
    named_tokens: dict[str, str]  # bos_token and the like, which templates read
    special: list[str]
    added: list[str]  # the special ones too
    bos: str  # what the tokenizer puts before a text, if anything
    pad_id: int
    hidden_size: int | None
    has_offsets: bool
    fast_refusal: str | None  # why the fast encoder cannot be used
    composes: bool  # whether it normalizes text to NFC
    stops_generation: list[str]  # tokens and texts, by the model's own config
    context_length: int | None
    new_tokens: list[str]  # those that --add-tokens added
    embedding_size: int | None  # the highest id, plus one
    is_sentencepiece: bool  # which decides the fast encoder
    cuts_before: list[str]  # special tokens before which a cut changes no token


@dataclass(frozen=True)
class Plan:
    """Which samples make up each row of each rank."""

    samples: np.ndarray
    """Sample ids: rank 0's rows in order, then rank 1's, and so on."""
    row_sizes: np.ndarray
    """Shape (dp, rows): the number of samples in each row."""
    row_steps: np.ndarray
    """Shape (rows,): the step of each row, the same on every rank."""
    dropped: dict[str, np.ndarray]
    """The ids of the samples left out, by reason: "last" or "incomplete_group". No entry is empty."""
    has_pairs: bool = False
    """Whether samples 2i and 2i + 1 are a pair, and so stand side by side in one row."""
    shared: np.ndarray | None = None
    """With --share-prefixes, how many tokens each of `samples` takes from the one before it."""

    def parts(self) -> np.ndarray:
        """The part of each of `samples`."""
        dp = len(self.row_sizes)
        return (self.row_steps * dp + np.arange(dp)[:, None]).ravel().repeat(self.row_sizes.ravel())
