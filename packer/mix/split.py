"""Which records are held out. Records that share a question form a family, and a family goes to one part whole.

Not every user message is a question, or "Hi" and "Thanks" would make one family of all records. A message is common
if it stands beside many different ones. A common message is

    a greeting    if it is short, or if a large part of a source has it
    a question    if it is no greeting, and some record opens with it, after any greetings
    a follow-up   otherwise

Every other message is a question, however many records have it.

Messages are the same if they differ only in clauses that many messages have. So these three are one question:

    Why is the sky blue?        Hi! Why is the sky blue?        Answer this: Why is the sky blue? Think step by step.
"""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import xxhash

from packer.arrays import first_alike, offsets_of
from packer.audit.find.texts import FEWEST_WORDS, SPECIAL, Spans, mixed, words_of
from packer.model import Role
from packer.store.images import IMAGE_SPANS, spans_in
from packer.warning_table import TAG

MANY_OTHERS = 8
GREETING_WORDS = 2  # at most; "Who are you?" is a question, and to take a greeting for one leaks nothing
GREETING_ONE_IN = 3  # records of a source
LARGEST_FAMILY = Fraction(1, 10)  # of all records; if a larger one were drawn, the share would be far off

# Where the next speaker of a text with no roles starts: at markup, such as a ChatML header, or at a label.
_SPEAKER = re.compile(
    rb"(?:%b|%b)(?:(user|assistant|model|system)[\n%b])?|\[(/?INST)\]" % (SPECIAL, TAG.pattern, SPECIAL)
    + rb"|(?<!\S)(human|user|question|instruction|q|assistant|answer|response|a|system):",
    re.IGNORECASE,
)
_NOT_ASKING = (b"assistant", b"answer", b"response", b"a", b"model", b"system", b"/inst")
_CLAUSE_END = re.compile(rb"""[.?!:;,]["')*]*\s|\n|""" + "。|？|！|：|；|，".encode())
FIRST_WORDS = range(3, 8)
OPENING_WORDS = 8  # the common start of a pair's whole texts may end in so many words of their answers


class Asked(NamedTuple):
    """The hashes of all samples end to end, in the order in which they are asked."""

    hashes: np.ndarray
    is_short: np.ndarray  # whether it is of so few words that it may be a greeting
    counts: np.ndarray  # how many hashes each sample has

    def by_record(self, firsts: np.ndarray, exact: np.ndarray) -> "Asked":
        """`firsts` has each record's first sample. A record with no user message goes by that one's `exact` hash."""
        counts = np.add.reduceat(self.counts, firsts)
        places = offsets_of(counts)[:-1][counts == 0]
        hashes = np.insert(self.hashes, places, exact[firsts[counts == 0]])
        return Asked(hashes, np.insert(self.is_short, places, False), np.maximum(counts, 1))


class Clauses(NamedTuple):
    """An entry for each clause of each message."""

    clauses: np.ndarray  # the sum of its words' hashes
    messages: np.ndarray  # the hash that its message has in `Asked`


class Questions(NamedTuple):
    """Of each record, in order: its opening question, and at least those that another record has too."""

    records: np.ndarray
    hashes: np.ndarray


def held_out(
    asked: Asked, groups: np.ndarray, sources: np.ndarray, share: Fraction, seed: int, trained: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each record: whether it is held out, whether its family is too large for that, and whether it is too late.

    It is too late for a family that is drawn, but has a record that is `trained` already. `asked` is by record, and has
    a hash for each. Records with the same number in `groups` are one family too.
    """
    questions = questions_of(asked, sources)
    families = families_of(questions, groups)
    too_large = np.bincount(families)[families] > math.ceil(max(share, LARGEST_FAMILY) * len(families))
    openings = questions.hashes[_firsts(questions.records)]
    # A record's lot depends on its own question alone, so other sources and a larger share leave it held out.
    lots = scrambled(openings, f"validation {seed}") / 2.0**64
    for source in np.unique(sources):
        its = sources == source
        lots[its] *= 1 - too_large[its].mean()  # the rest of a source makes up for them
    # Which record draws for a family must not depend on the lots, or large families would be drawn more often.
    lots = lots[_least(families, openings)]
    is_free = ~too_large & ~np.isin(families, families[trained])
    # With few families, chance alone often draws none. The one that a larger share would draw first is taken then.
    least = lots[is_free].min(initial=1) if share * len(lots) >= 1 else 0
    return is_free & (lots <= max(float(share), least)), too_large, ~is_free & ~too_large & (lots <= float(share))


def unwrapped(asked: Asked, clauses: Clauses) -> Asked:
    """Messages with the same clauses of their own all get the least of their hashes."""
    _, once = np.unique(mixed(clauses.clauses) + clauses.messages, return_index=True)
    _, kinds, having = np.unique(clauses.clauses[once], return_inverse=True, return_counts=True)
    own = once[having[kinds] < MANY_OTHERS]
    if not len(own):
        return asked
    messages, owners = np.unique(clauses.messages[own], return_inverse=True)
    own_sums = np.zeros(len(messages), np.uint64)
    np.add.at(own_sums, owners, clauses.clauses[own])
    least = messages[first_alike(own_sums)]
    places = np.minimum(np.searchsorted(messages, asked.hashes), len(messages) - 1)
    return asked._replace(hashes=np.where(messages[places] == asked.hashes, least[places], asked.hashes))


def scrambled(hashes: np.ndarray, salt: str) -> np.ndarray:
    """Other 64-bit hashes for each salt."""
    return mixed(hashes ^ np.uint64(xxhash.xxh3_64_intdigest(salt.encode())))


def questions_of(asked: Asked, sources: np.ndarray) -> Questions:
    """A record with nothing but greetings has the rarest of them for its question."""
    count, records = len(sources), np.arange(len(sources), dtype=np.int32).repeat(asked.counts)
    matters = _matters(asked.hashes, records)
    records, (hashes, kinds) = records[matters], np.unique(asked.hashes[matters], return_inverse=True)
    is_short = np.zeros(len(hashes), bool)
    is_short[kinds[asked.is_short[matters]]] = True
    once = np.sort(np.unique(kinds * count + records, return_index=True)[1])  # split turns repeat their history
    records, kinds = records[once], kinds[once]

    # Records with the same rarest message are one conversation, however often it comes.
    rarest = _least(records, np.bincount(kinds)[kinds])
    pairs = np.unique(kinds * len(hashes) + kinds[rarest])
    is_common = np.bincount(pairs // len(hashes)) >= MANY_OTHERS
    is_greeting = is_short
    for source in np.unique(sources):
        its = sources == source
        having = np.bincount(kinds[its[records]], minlength=len(hashes))
        is_greeting |= (having >= MANY_OTHERS) & (GREETING_ONE_IN * having > its.sum())
    is_greeting &= is_common

    said = np.flatnonzero(~is_greeting[kinds])
    is_question = ~is_common
    is_question[kinds[said[_firsts(records[said])]]] = True
    only_greets = np.bincount(records[said], minlength=count) == 0
    wanted = is_question[kinds] | (only_greets[records] & (rarest == np.arange(len(kinds))))
    return Questions(records[wanted], hashes[kinds[wanted]])


def families_of(questions: Questions, groups: np.ndarray) -> np.ndarray:
    """For each record, the first one that it is joined to by groups and questions, however indirectly."""
    families = first_alike(groups)
    one, other = questions.records, questions.records[first_alike(questions.hashes)]
    while (are_apart := families[one] != families[other]).any():
        one, other = families[one[are_apart]], families[other[are_apart]]
        np.minimum.at(families, np.maximum(one, other), np.minimum(one, other))
        while (families[families] != families).any():
            families = families[families]
    return families


def _matters(hashes: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Most hashes come only once, and so join nothing. Of these a record needs only its first."""
    order = np.argsort(hashes)
    is_repeat = np.diff(hashes[order]) == 0
    matters = np.zeros(len(hashes), bool)
    matters[order[1:][is_repeat]] = matters[order[:-1][is_repeat]] = True
    lone = np.flatnonzero(~matters)
    matters[lone[_firsts(records[lone])]] = True
    return matters


def _firsts(owners: np.ndarray) -> np.ndarray:
    """Where each run of equal owners starts."""
    return np.flatnonzero(np.diff(owners, prepend=-1))


def _least(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each entry, the first entry of its owner that has the least value."""
    order = np.lexsort((values, owners))
    firsts = order[_firsts(owners[order])]
    return firsts[np.searchsorted(owners[firsts], owners)]


def asked_in(spans: Spans) -> tuple[Asked, Clauses]:
    """A message has the hash of its words, which is the same in every layout, and then those of some of its pieces.

    So a question is also known when an instruction stands on a line beside it, or when a text with no roles
    goes on after it or was cut.
    """
    asking, has_role = _asking(spans), (spans.roles == Role.user).tolist()
    said = zip(asking.tolist(), spans.texts(asking), strict=True)
    texts = [(span, *text) for span, whole in said for text in _texts_of(whole, has_role[span])]
    all_words = words_of([text for _, text, _ in texts]).by_owner(len(texts))
    samples, trained = spans.samples.tolist(), spans.trained.tolist()
    hashes, is_short, counts = [], [], [0] * len(spans.batch)
    prompts: dict[int, bytes] = {}  # by hash; the clauses of plain texts would take too much memory
    for (span, text, is_line), words in zip(texts, all_words, strict=True):
        if len(words) < (FEWEST_WORDS if is_line else 1):
            continue
        if not is_line and (has_role[span] or not trained[span]):
            prompts[xxhash.xxh3_64_intdigest(words.data)] = text
        starts = [] if is_line or has_role[span] else _starts(len(words), trained[span])
        for size in (len(words), *starts):
            hashes.append(xxhash.xxh3_64_intdigest(words[:size].data))
            is_short.append(size <= GREETING_WORDS)
            counts[samples[span]] += 1
    asked = Asked(np.array(hashes, np.uint64), np.array(is_short, bool), np.array(counts, np.int32))
    return _with_images(asked, spans) if IMAGE_SPANS in spans.batch.schema.names else asked, _clauses_of(prompts)


def _with_images(asked: Asked, spans: Spans) -> Asked:
    """An image counts as a question. The same words about another first image are another question."""
    by_sample = [[int(span["key"][:16], 16) for span in its] for its in spans_in(spans.batch).to_pylist()]
    firsts = np.array([keys[0] if keys else 0 for keys in by_sample], np.uint64)
    counts = np.array(list(map(len, by_sample)), np.int32)
    places = offsets_of(asked.counts)[:-1].repeat(counts)
    images = np.array([key for keys in by_sample for key in keys], np.uint64)
    hashes = np.insert(asked.hashes + firsts.repeat(asked.counts), places, images)
    return Asked(hashes, np.insert(asked.is_short, places, False), asked.counts + counts)


def _clauses_of(prompts: dict[int, bytes]) -> Clauses:
    by_prompt = [_CLAUSE_END.split(text) for text in prompts.values()]
    messages = np.array(list(prompts), np.uint64).repeat(np.array(list(map(len, by_prompt)), np.int64))
    words = words_of([clause for clauses in by_prompt for clause in clauses])
    starts = _firsts(words.owners)
    return Clauses(np.add.reduceat(words.hashes, starts), messages[words.owners[starts]])


def _asking(spans: Spans) -> np.ndarray:
    """With no roles, what has no loss is a prompt. A sample that starts with loss may hold one too."""
    is_first = np.diff(spans.samples, prepend=-1) != 0
    return np.flatnonzero((spans.roles == Role.user) | ((spans.roles == Role.unknown) & (is_first | ~spans.trained)))


def _texts_of(text: bytes, has_role: bool) -> Iterator[tuple[bytes, bool]]:
    """Each message, and then its first, its last and its longest line. All lines would join too many records."""
    is_one = has_role and SPECIAL not in text.strip()  # a prompt may be in the model's markup
    for message in [text] if is_one else _messages_in(text):
        yield message, False
        if len(lines := message.strip().split(b"\n")) > 1:
            for line in dict.fromkeys((lines[0], lines[-1], max(lines, key=len))):
                label = _SPEAKER.match(line)
                yield line[label.end() if label else 0 :], True


def _messages_in(text: bytes) -> Iterator[bytes]:
    start, speaker = 0, b""
    for match in _SPEAKER.finditer(text + SPECIAL):
        if speaker not in _NOT_ASKING:
            yield text[start : match.start()]
        start, speaker = match.end(), (match[match.lastindex].lower() if match.lastindex else b"")


def _starts(words: int, is_trained: bool) -> list[int]:
    """With no roles, nothing says where a question ends. These numbers of words are tried."""
    sizes = [*FIRST_WORDS, *(2**power for power in range(3, words.bit_length()))]
    if not is_trained:
        sizes += range(max(words - OPENING_WORDS, FIRST_WORDS.stop), words)
    return [size for size in sizes if size < words]
