"""Read the questions of a recipe's test sets, and find which of them a sample's user text holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import first_alike, offsets_of, ranges_of
from packer.audit.find.texts import FEWEST_WORDS, Spans, Words, mixed, words_of
from packer.errors import InvalidRecord, OfNoUse, PackerError, record_at
from packer.mix.recipe import Recipe
from packer.mix.sources import Found
from packer.model import Conversation, Json, PlainText, Role
from packer.read.chunks import read_chunks, records_of
from packer.read.keys import ANSWER, LABEL, MEDIA, PREFERENCE, PROMPT, plain_key
from packer.read.records import parse_record
from packer.read.transcript import ReadOptions

GRAM = 8
MANY_QUESTIONS = 3  # what so many have, such as an instruction, is no part of any
QUESTIONS_AT_ONCE = 500
FILTER_BITS = 22
NO_QUESTION = frozenset((*ANSWER, *LABEL, *MEDIA, *PREFERENCE))
JOINED = (*PROMPT, "context")  # the fields that a layout may join into one message


class TestRecord(NamedTuple):
    messages: tuple[str, ...]  # the user's
    fields: dict[str, str]  # by plain key and in order, if the first message joins several
    place: Json


class TestSets:
    """The texts to look for, and the file and the line of each."""

    def __init__(self, recipe: Recipe, test_sets: list[Found]) -> None:
        self.texts: list[str] = []
        self.places: list[Json] = []
        self.warnings = [warning for found in test_sets for warning in found.warnings]
        for number, found in enumerate(test_sets):
            with recipe.at("decontaminate", number):
                if not (records := list(self._read(found))):
                    raise PackerError("the test set holds no record.", "Check that it is not empty.")
            for text, place in _texts_to_find(records):
                self.texts.append(text)
                self.places.append(place)

    @cached_property
    def questions(self) -> "TestQuestions | None":
        return TestQuestions(self.texts) if self.texts else None

    def _read(self, found: Found) -> Iterator[TestRecord]:
        columns = {name: its for name, its in found.settings.columns.items() if name in ("messages", "prompt", "text")}
        reading = replace(found.settings, columns=columns).reading(self.warnings)
        for chunk in read_chunks(found.files, reading, workers_see_files=False):
            for source, line, _, value in records_of(chunk):
                try:
                    messages = _messages_of(value, columns)
                except (InvalidRecord, OfNoUse) as error:
                    way_out = "Fix the record, or name its question, as in `{path: FILE, columns: {prompt: FIELD}}`."
                    raise PackerError(f"{record_at(source, line)}: {error.detail}", way_out) from None
                yield TestRecord(messages, _fields_of(value, messages[0]), {"source": source, "line": line})


def _fields_of(record: Any, message: str) -> dict[str, str]:
    texts = {plain_key(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    fields, rest = {}, message + "\n\n"
    while name := next((name for name in JOINED if texts.get(name) and rest.startswith(f"{texts[name]}\n\n")), None):
        fields[name] = str(texts.pop(name))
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

    Few questions have any one of those, so a search takes no longer for a text that has their instruction. Grams differ
    in size. The first words of each tell which sizes are worth trying at a place in a text.
    """

    __test__ = False  # for pytest, which goes by the name

    def __init__(self, questions: Sequence[str]) -> None:
        words = _words_in(questions)
        starts, sizes = _own_grams(words, len(questions))
        grams, owners = _distinct(words.hashes_at(starts, sizes), words.owners[starts])
        self._gram_counts = np.bincount(owners, minlength=len(questions))
        # Of questions that have the same grams, the first stands for all.
        sums = np.zeros(len(questions), np.uint64)
        np.add.at(sums, owners, grams)
        is_first = first_alike(sums)[owners] == owners
        self._grams, self._questions = grams[is_first], owners[is_first]

        is_long = sizes >= FEWEST_WORDS
        self._openings, self._sizes = _distinct(words.hashes_at(starts[is_long], FEWEST_WORDS), sizes[is_long])
        # Nearly all places of a text open no gram, and a table tells that faster than a search.
        self._may_open = np.zeros(2**FILTER_BITS, bool)
        self._may_open[_slots(self._openings)] = True

    def held_in(self, spans: Spans) -> np.ndarray:
        """As `held_by`, for the user messages of some samples."""
        is_asking = np.isin(spans.roles, (Role.user, Role.unknown))
        return self.held_by(words_of(spans.texts(is_asking)), spans.samples[is_asking], len(spans.batch))

    def held_by(self, words: Words, samples: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` samples, the position of the question that it holds the most of, or -1.

        The owners of the words are messages, and `samples` has the sample of each.
        """
        starts, sizes = self._worth_trying(words)
        grams, owners = _distinct(words.hashes_at(starts, sizes), samples[words.owners[starts]])
        found, entries = _matches(grams, self._grams)
        pairs, shared = np.unique(owners[found] * len(self._gram_counts) + self._questions[entries], return_counts=True)
        owners, questions = np.divmod(pairs, len(self._gram_counts))
        shares = shared / self._gram_counts[questions]
        best_first = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares > 0.5)]
        holders, firsts = np.unique(owners[best_first], return_index=True)
        held = np.full(count, -1, np.int32)
        held[holders] = questions[best_first[firsts]]
        return held

    def _worth_trying(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the sizes of the grams that may be a question's."""
        openings = words.hashes_at(np.arange(len(words.hashes) - FEWEST_WORDS + 1), FEWEST_WORDS)
        places = np.flatnonzero(self._may_open[_slots(openings)])
        found, entries = _matches(openings[places], self._openings)
        starts, sizes = places[found], self._sizes[entries]
        lengths = np.bincount(words.owners)
        edges = offsets_of(lengths)
        fits = starts + sizes <= edges[words.owners[starts] + 1]
        # Any text may have a few words, so they count only as a whole message.
        short = np.flatnonzero((lengths > 0) & (lengths < FEWEST_WORDS))
        return np.append(starts[fits], edges[short]), np.append(sizes[fits], lengths[short])


def _words_in(questions: Sequence[str]) -> Words:
    """A question that comes again has none."""
    firsts: dict[str, int] = {}
    texts = [text if firsts.setdefault(text, number) == number else "" for number, text in enumerate(questions)]
    parts = [words_of([])]
    for first in range(0, len(texts), QUESTIONS_AT_ONCE):
        hashes, owners = words_of([text.encode(errors="replace") for text in texts[first : first + QUESTIONS_AT_ONCE]])
        parts.append(Words(hashes, first + owners))
    return Words(*map(np.concatenate, zip(*parts, strict=True)))


def _own_grams(words: Words, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Their starts and sizes: the 8-grams of a question's own words, or its longest run of them if that is shorter."""
    grams = words.grams(GRAM)
    known, uses = np.unique(_distinct(*grams)[0], return_counts=True)
    is_own = ~words.covered_by(known[uses >= MANY_QUESTIONS], GRAM)
    runs = words.runs(is_own)
    left_in_run = (np.searchsorted(runs, runs, "right") - np.arange(len(runs))) * is_own
    longest = np.zeros(count, np.int64)
    np.maximum.at(longest, words.owners, np.minimum(left_in_run, GRAM))

    lengths = np.bincount(words.owners, minlength=count)
    is_templated = (longest < FEWEST_WORDS) & (lengths >= GRAM)
    starts = np.flatnonzero(is_own & (left_in_run >= longest[words.owners]) & ~is_templated[words.owners])
    all_starts, all_sizes = [starts], [longest[words.owners[starts]]]
    all_uses = Words(uses[np.searchsorted(known, grams.hashes)], grams.owners).by_owner(count)
    for question, first in zip(np.flatnonzero(is_templated), offsets_of(lengths)[:-1][is_templated], strict=True):
        starts, size = _around_the_slots(all_uses[question])
        all_starts.append(first + starts)
        all_sizes.append(np.full(len(starts), size))
    return np.concatenate(all_starts), np.concatenate(all_sizes)


def _around_the_slots(uses: np.ndarray) -> tuple[np.ndarray, int]:
    """Where a template leaves only a few words, a gram has to hold them all, since many questions share each one.

    `uses` says how many questions have each 8-gram. Returns the starts of the grams, and their size.
    """
    varying = np.flatnonzero(uses < uses.max())
    first, last = varying[[0, -1]] if len(varying) else (0, len(uses) - 1)
    # The first 8-gram that varies ends in a slot, and the last starts in one, unless the question ends there.
    start = first + GRAM - 1 if first else 0
    end = last + 1 if last < len(uses) - 1 else last + GRAM
    size = max(end - start, GRAM)
    return np.arange(max(end - size, first), min(start, last) + 1), size


def _distinct(hashes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair once, in the order of the hashes."""
    _, once = np.unique(mixed(hashes) + numbers.astype(np.uint64), return_index=True)
    once = once[np.argsort(hashes[once])]
    return hashes[once], numbers[once]


def _matches(wanted: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two positions of each pair of equal hashes. `known` is sorted."""
    firsts = np.searchsorted(known, wanted)
    counts = np.searchsorted(known, wanted, "right") - firsts
    return np.arange(len(wanted)).repeat(counts), ranges_of(firsts, counts)


def _slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> (64 - FILTER_BITS)).astype(np.intp)
