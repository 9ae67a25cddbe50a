"""Read the questions of a recipe's test sets, and find which of them a sample's user text holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import ranges_of
from packer.audit.find.texts import FEWEST_WORDS, Spans, Words, words_of
from packer.errors import InvalidRecord, OfNoUse, PackerError
from packer.mix.recipe import Recipe
from packer.mix.sources import Found, Run, find
from packer.model import Conversation, Json, PlainText, Role
from packer.options import Settings
from packer.read.chunks import read_chunks, records_of
from packer.read.fields import ANSWER, LABEL, MEDIA, PREFERENCE, PROMPT, plain_key
from packer.read.records import parse_record
from packer.read.transcript import ReadOptions

GRAM = 8
MANY_QUESTIONS = 3  # what so many have, such as an instruction, is no part of any
QUESTIONS_AT_ONCE = 500
FILTER_BITS = 22
NO_QUESTION = frozenset((*ANSWER, *LABEL, *MEDIA, *PREFERENCE))
JOINED = (*PROMPT, "context")  # the fields that a layout may join into one message


@dataclass
class TestSets:
    texts: list[str]
    places: list[Json]  # the source and the line of each
    warnings: list[str]

    @cached_property
    def questions(self) -> "TestQuestions | None":
        return TestQuestions(self.texts) if self.texts else None


class TestRecord(NamedTuple):
    messages: tuple[str, ...]  # the user's
    fields: dict[str, str]  # by plain key and in order, if the first message joins several
    place: Json


def find_test_set(run: Run, number: int) -> Found:
    keys, entry = ("decontaminate", number), run.recipe.test_sets[number]
    with run.recipe.at(*keys):
        settings = Settings.checked(**{key: value for key, value in entry.items() if key != "path"})
    return find(run, keys, [entry["path"]], settings)


def read_questions(recipe: Recipe, test_sets: list[Found]) -> TestSets:
    texts: list[str] = []
    places: list[Json] = []
    warnings: list[str] = []
    for number, found in enumerate(test_sets):
        records, settings = [], found.settings
        warnings += found.warnings
        columns = {name: paths for name, paths in settings.columns.items() if name in ("messages", "prompt", "text")}
        with recipe.at("decontaminate", number):
            reading = replace(settings, columns=columns).reading(warnings)
            for chunk in read_chunks(found.files, reading, workers_see_files=False):
                for record in records_of(chunk):
                    try:
                        messages = _messages_of(record.value, columns)
                    except (InvalidRecord, OfNoUse) as error:
                        raise PackerError(
                            f"{record.source}:{record.line}: {error.detail}",
                            "Fix the record, or name its question, as in `{path: FILE, columns: {prompt: FIELD}}`.",
                        ) from None
                    place = {"source": record.source, "line": record.line}
                    records.append(TestRecord(messages, _fields_of(record.value, messages[0]), place))
            if not records:
                raise PackerError("the test set holds no record.", "Check that it is not empty.")
        for text, place in _texts_to_find(records):
            texts.append(text)
            places.append(place)
    return TestSets(texts, places, warnings)


def _fields_of(record: Any, message: str) -> dict[str, str]:
    if not isinstance(record, dict):
        return {}
    texts = {plain_key(key): value for key, value in record.items() if value and isinstance(value, str)}
    fields, rest = {}, message + "\n\n"
    while name := next((name for name in JOINED if name in texts and rest.startswith(texts[name] + "\n\n")), None):
        fields[name] = texts.pop(name)
        rest = rest[len(fields[name]) + 2 :]
    return fields if len(fields) > 1 and not rest else {}


def _texts_to_find(records: list[TestRecord]) -> Iterator[tuple[str, Json]]:
    """Each record's first message that is no greeting, and each of its fields that may be the question by itself."""
    joined = {tuple(record.fields.values()) for record in records if record.fields}
    uses = Counter(text for texts in joined for text in texts)
    said = Counter(text for messages in {record.messages for record in records} for text in messages)
    for messages, fields, place in records:
        message = messages[0]
        if len(messages) > 1:
            message = min(messages, key=lambda text: (said[text] >= MANY_QUESTIONS, not _is_long(text)))
        # An opening that other test records share would match any record that has it too.
        first, *others = fields.values() or [""]
        rest = "\n\n".join(others)
        yield rest if uses[first] > 1 and _is_long(rest) else message, place

        own = {name: text for name, text in fields.items() if name != "context"}
        if len(joined) == 1 and len(own) > 1:
            own.pop("instruction", None)  # no other record tells whether it is boilerplate
        for text in own.values():
            if uses[text] == 1 and _is_long(text):
                yield text, place


def _is_long(text: str) -> bool:
    return len(words_of([text.encode(errors="replace")]).hashes) >= FEWEST_WORDS


def _messages_of(record: Any, columns: dict[str, list[str]]) -> tuple[str, ...]:
    """An answer may be missing or of any form, so a plain one is tried in its place."""
    if isinstance(record, InvalidRecord):
        raise record
    content, options = None, ReadOptions(columns, is_test_set=True)
    if isinstance(record, dict) and "text" not in columns:
        with suppress(InvalidRecord, OfNoUse):
            rest = {key: value for key, value in record.items() if plain_key(key) not in NO_QUESTION}
            content = parse_record(rest | {"completion": "-"}, options)
    content = content or parse_record(record, options)
    if isinstance(content, PlainText):
        return (content.text,)
    messages = content.messages if isinstance(content, Conversation) else []
    if asked := tuple(message["content"] for message in messages if message["role"] == "user"):
        return asked
    raise InvalidRecord("malformed", "the record holds no user message to look for.")


class TestQuestions:
    """A text holds a question if it has more than half of that question's own grams.

    Few questions have any one of those, so a search takes no longer for a text that has their instruction.
    """

    __test__ = False  # for pytest, which goes by the name

    def __init__(self, questions: Sequence[str]) -> None:
        own = _own_grams(_words_in(questions), len(questions))
        self._sizes = [size for size, grams in own.items() if len(grams.hashes)]
        distinct = np.concatenate(list(map(_distinct, own.values())))
        distinct = distinct[np.argsort(distinct[:, 0], kind="stable")]
        self._grams, self._questions = distinct[:, 0].copy(), distinct[:, 1].astype(np.int32)
        self._gram_counts = np.bincount(self._questions, minlength=len(questions))
        # Nearly all of a text's grams are in no question, and a table tells that faster than a search.
        self._may_be_known = np.zeros(2**FILTER_BITS, bool)
        self._may_be_known[_slots(self._grams)] = True

    def held_in(self, spans: Spans) -> np.ndarray:
        """As `held_by`, for the user messages of some samples."""
        is_asking = np.isin(spans.roles, (Role.user, Role.unknown)).tolist()
        texts = [text if asks else b"" for text, asks in zip(spans.texts, is_asking, strict=True)]
        return self.held_by(words_of(texts), spans.samples, len(spans.batch))

    def held_by(self, words: Words, samples: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` samples, the position of the question that it holds the most of, or -1.

        The owners of the words are messages, and `samples` has the sample of each.
        """
        held, found = np.full(count, -1, np.int32), []
        for size in self._sizes:
            # Any text may have a few words, so they count only as a whole message.
            among = words if size >= FEWEST_WORDS else words.where(np.bincount(words.owners)[words.owners] == size)
            hashes, messages = among.grams(size)
            found.append(self._known(Words(hashes, samples[messages])))
        if not found:
            return held
        owners, firsts = np.unique(np.concatenate(found), axis=0).T
        ends = np.searchsorted(self._grams, self._grams[firsts], "right")
        for start, end in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), len(owners)]):
            entries = ranges_of(firsts[start:end], ends[start:end] - firsts[start:end])
            questions, shared = np.unique(self._questions[entries], return_counts=True)
            shares = shared / self._gram_counts[questions]
            if shares.max() > 0.5:
                held[owners[start]] = questions[shares.argmax()]
        return held

    def _known(self, grams: Words) -> np.ndarray:
        """A line for each gram that some question has: its owner, and its first place in the index."""
        grams = grams.where(self._may_be_known[_slots(grams.hashes)])
        places = np.minimum(np.searchsorted(self._grams, grams.hashes), len(self._grams) - 1)
        return np.stack([grams.owners, places], 1)[self._grams[places] == grams.hashes]


def _words_in(questions: Sequence[str]) -> Words:
    """A question that comes again has none."""
    firsts: dict[str, int] = {}
    texts = [text if firsts.setdefault(text, number) == number else "" for number, text in enumerate(questions)]
    parts = [words_of([])]
    for first in range(0, len(texts), QUESTIONS_AT_ONCE):
        hashes, owners = words_of([text.encode(errors="replace") for text in texts[first : first + QUESTIONS_AT_ONCE]])
        parts.append(Words(hashes, first + owners))
    return Words(*map(np.concatenate, zip(*parts, strict=True)))


def _own_grams(words: Words, count: int) -> dict[int, Words]:
    """By size: the 8-grams of the words that are a question's own, or its longest run of them if that is shorter."""
    whole = words.grams(GRAM)
    known, uses = np.unique(_distinct(whole)[:, 0], return_counts=True)
    is_own = ~words.covered_by(known[uses >= MANY_QUESTIONS], GRAM)
    sizes = np.zeros(count, np.int64)
    np.maximum.at(sizes, words.owners, np.minimum(words.run_sizes(is_own), GRAM))
    # Where a template leaves only a number or two, the question is known by its rarest 8-grams.
    is_templated = (sizes < FEWEST_WORDS) & np.isin(np.arange(count), whole.owners)
    its_uses, least = uses[np.searchsorted(known, whole.hashes)], np.full(count, count)
    np.minimum.at(least, whole.owners, its_uses)
    rarest = whole.where(is_templated[whole.owners] & (its_uses == least[whole.owners]))
    sizes[is_templated] = 0

    runs, own = words.runs(is_own), {}
    for size in range(1, GRAM + 1):
        hashes, its_runs = Words(words.hashes, runs).where(is_own & (sizes[words.owners] == size)).grams(size)
        own[size] = Words(hashes, words.owners[np.searchsorted(runs, its_runs)])
    return own | {GRAM: Words(*map(np.append, own[GRAM], rarest))}


def _distinct(grams: Words) -> np.ndarray:
    """A line for each gram of each question."""
    return np.unique(np.stack([grams.hashes, grams.owners.astype(np.uint64)], 1), axis=0)


def _slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> (64 - FILTER_BITS)).astype(np.intp)
