"""What stored samples say: the text of each span, spelled from its ids with no tokenizer, and the words of a text.

A word is a run of letters and digits, or one Chinese or Japanese character. Case and punctuation do not count:

    "Don't STOP, 42!"  ->  dont  stop  42
    "用Python写"        ->  用  python  写

Every hash is arithmetic modulo 2**64 with fixed constants, so it is the same on any machine.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple
from unicodedata import normalize
from unicodedata import ucd_3_2_0 as unicode  # the one version that every Python has

import numpy as np
import pyarrow as pa

from packer.arrays import offsets_of, slices_of
from packer.model import ANSWER_ROLES, NO_LOSS, Role
from packer.store.arrow import binaries, flat, sizes_of
from packer.store.tokenizer import Vocabulary, spelled_end_to_end
from packer.store.tokens import batch_labels
from packer.warning_table import CLOSE_THOUGHT, OPEN_THOUGHT, TAG

TOKENS_AT_ONCE = 300_000  # so that the arrays stay in the processor's cache; 100,000 take a quarter longer
IS_ANSWER = np.isin(np.arange(len(Role)), ANSWER_ROLES)  # by role
SPECIAL = b"\f"  # how a special token is spelled: as white space that texts hardly use
_THOUGHT_TOKEN = re.compile(r"[<\[](/?)[^\s<>\[\]/]*(?:think|thought|reason)[^\s<>\[\]/]*[>\]]", re.IGNORECASE)

BASE = 0x9E3779B97F4A7C15
BREAK, LETTER, WHOLE_WORD = range(3)  # what a character is to a word
FEWEST_WORDS = 4  # that say enough to tell one text from others
_SPLIT_CONTRACTION = re.compile(r" '(?=[a-z]{1,2}\b)")  # "What 's", as some corpora have it

# Ranges of code points: kana, ideographs and half-width kana; and the symbols and emoji of later Unicode versions.
_WHOLE_WORDS = [(0x3005, 0x3008), (0x3041, 0x30FB), (0x30FC, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00)]
_WHOLE_WORDS += [(0xFF66, 0xFFA0), (0x20000, 0x40000)]
_SYMBOLS = [(0x2000, 0x2070), (0x20A0, 0x20D0), (0x2190, 0x2C00), (0x2E00, 0x2E80), (0xE000, 0xF900), (0xFE00, 0xFE20)]
_SYMBOLS += [(0x1F000, 0x20000), (0xE0000, 0x110000)]
# All that has a case, or is punctuation, lies in these.
_MIXED = [(0, 0x2190), (0x2E00, 0x3400), (0xFB00, 0x10000)]


class Spans(NamedTuple):
    """What was said in a batch, in order: all spans but markup and system text."""

    batch: pa.RecordBatch
    labels: np.ndarray  # of its samples, end to end
    text: bytes  # UTF-8, of all spans end to end; a tool's result is left out, since nothing reads it
    edges: np.ndarray  # of the spans in the text
    # The rest has an entry for each span.
    samples: np.ndarray  # the row of the batch
    roles: np.ndarray
    trained: np.ndarray  # whether any of its tokens has loss

    def texts(self, which: np.ndarray | slice = slice(None)) -> list[bytes]:
        text, bounds = self.text, zip(self.edges[:-1][which].tolist(), self.edges[1:][which].tolist(), strict=True)
        return [text[start:end] for start, end in bounds]


def spans_in(batch: pa.RecordBatch, vocabulary: Vocabulary, questions: bool = True) -> Iterator[Spans]:
    """A few samples at a time. Pass the same `vocabulary` object each time: a table is built for each new one.

    Without `questions`, the user's texts are empty.
    """
    at_once = TOKENS_AT_ONCE if questions else 4 * TOKENS_AT_ONCE  # the search for warnings makes no large arrays
    part_of_each = offsets_of(sizes_of(batch.column("input_ids")))[:-1] // at_once
    firsts = np.flatnonzero(np.diff(part_of_each, prepend=-1)).tolist()
    for start, end in pairwise([*firsts, batch.num_rows]):
        yield _spans_of(batch.slice(start, end - start), vocabulary, questions)


def _spans_of(batch: pa.RecordBatch, vocabulary: Vocabulary, questions: bool) -> Spans:
    """A sample with no roles is cut where its loss starts and stops, which tells its prompts from its answers."""
    sample_starts = offsets_of(sizes_of(batch.column("input_ids")))
    role_ends = flat(batch.column("role_ends")) + sample_starts[:-1].repeat(sizes_of(batch.column("roles")))
    stored_roles = flat(batch.column("roles"))
    # An answer is one span here, since a thought may be left open and a loop may run on into the reply.
    is_answer = IS_ANSWER[stored_roles]
    goes_on = is_answer & np.append(is_answer[1:], False)
    goes_on[sizes_of(batch.column("roles")).cumsum() - 1] = False
    role_ends, stored_roles = role_ends[~goes_on], np.where(is_answer, Role.assistant, stored_roles)[~goes_on]
    labels = batch_labels(batch)
    has_loss = labels != NO_LOSS

    ends, roles = role_ends, stored_roles
    if (stored_roles == Role.unknown).any():
        changes = np.flatnonzero(has_loss[1:] != has_loss[:-1]) + 1
        changes = changes[stored_roles[np.searchsorted(role_ends, changes, "right")] == Role.unknown]
        after_first_tokens = sample_starts + 1  # a first token never has loss, so a change there says nothing
        ends = np.union1d(role_ends, np.setdiff1d(changes, after_first_tokens))
        roles = stored_roles[np.searchsorted(role_ends, np.append(0, ends[:-1]), "right")]
    starts = np.append(0, ends[:-1])
    trained = np.logical_or.reduceat(has_loss, starts)

    is_spelled = (roles == Role.assistant) | (roles == Role.unknown) | (questions & (roles == Role.user))
    ids = flat(batch.column("input_ids"))[is_spelled.repeat(ends - starts)]
    text, byte_at = spelled_end_to_end(_pieces(vocabulary), ids)

    said = (roles != Role.markup) & (roles != Role.system)
    edges = byte_at[offsets_of(((ends - starts) * is_spelled)[said])]
    samples = np.searchsorted(sample_starts, starts[said], "right") - 1
    return Spans(batch, labels, text, edges, samples, roles[said], trained[said])


@lru_cache(2)
def _pieces(vocabulary: Vocabulary) -> pa.Array:
    """Each token's bytes, and last those of an unknown id. Special tokens are all alike, but for a thought's tags."""
    spellings = {token.encode(): SPECIAL for token in vocabulary.facts.special}
    for token in vocabulary.facts.added:
        if tag := _THOUGHT_TOKEN.fullmatch(token):
            spellings[token.encode()] = CLOSE_THOUGHT if tag[1] else OPEN_THOUGHT
    return binaries([*(spellings.get(piece, piece) for piece in vocabulary.pieces), "\ufffd".encode()])


class Words(NamedTuple):
    """The words, or the n-grams, of several texts, laid end to end."""

    hashes: np.ndarray
    owners: np.ndarray  # the text or the sample that each belongs to, in rising order

    def where(self, wanted: np.ndarray) -> "Words":
        return Words(self.hashes[wanted], self.owners[wanted])

    def grams(self, size: int) -> "Words":
        """Each run of `size` words that have one owner."""
        count = max(len(self.hashes) - size + 1, 0)
        hashes = self.hashes[:count].copy()
        for place in range(1, size):
            hashes *= BASE
            hashes += self.hashes[place : place + count]
        return Words(hashes, self.owners[:count]).where(self.owners[:count] == self.owners[size - 1 :])

    def hashes_at(self, starts: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
        """A hash of the words from each start on, in the same time whatever their number. It is not that of `grams`."""
        powers, inverse_powers = _powers(len(self.hashes).bit_length())
        sums = np.append(np.uint64(0), np.cumsum(self.hashes * powers[: len(self.hashes)]))
        return (sums[starts + sizes] - sums[starts]) * inverse_powers[starts]

    def by_owner(self, count: int) -> list[np.ndarray]:
        """The hashes of each of `count` owners."""
        return [self.hashes[its] for its in slices_of(np.bincount(self.owners, minlength=count))]

    def covered_by(self, grams: np.ndarray, size: int) -> np.ndarray:
        """Whether each word lies in one of these grams, which are sorted."""
        hashes = self.grams(size).hashes
        is_known = np.searchsorted(grams, hashes, "right") > np.searchsorted(grams, hashes)
        ends = self.owners[size - 1 :]
        starts = np.flatnonzero(self.owners[: len(ends)] == ends)[is_known]
        is_covered = np.zeros(len(self.hashes), bool)
        is_covered[starts[:, None] + np.arange(size)] = True
        return is_covered

    def runs(self, wanted: np.ndarray) -> np.ndarray:
        """For each word, the number of its run. A run has one owner, and all of it is wanted or none."""
        return np.cumsum(np.diff(2 * self.owners + wanted, prepend=-1) != 0)

    def run_sizes(self, wanted: np.ndarray) -> np.ndarray:
        """For each word, how many wanted words stand on end with it, or 0."""
        runs = self.runs(wanted)
        return np.bincount(runs)[runs] * wanted


def words_of(texts: Sequence[bytes]) -> Words:
    """A word's hash is a polynomial of its characters. One running sum over all the texts gives them all."""
    joined = b"\0".join([b"", *(text.replace(b"\0", b" ") for text in texts)])
    # An accent may be a character of its own, and some tokenizers compose it.
    decoded = normalize("NFC", TAG.sub(b" ", joined).decode(errors="replace")).replace("ß", "ss")
    decoded = _SPLIT_CONTRACTION.sub("", decoded.replace("\u2019", "'")).replace("'", "")
    characters = np.frombuffer(decoded.encode("utf-32-le"), "<u4").astype(np.intp)
    value_of, kind_of = _tables()
    kinds = kind_of.take(characters)
    starts_word = (kinds[1:] == WHOLE_WORD) | ((kinds[1:] == LETTER) & (kinds[:-1] != LETTER))
    starts = np.flatnonzero(starts_word) + 1

    powers, inverse_powers = _powers(len(characters).bit_length())
    terms = value_of.take(characters) * powers[: len(characters)]
    sums = np.cumsum(terms, out=terms)
    # A break has the value 0, so a word may be summed up to the start of the next.
    hashes = np.diff(sums.take(starts - 1), append=sums[-1:]) * inverse_powers.take(starts)

    first_words = np.searchsorted(starts, np.flatnonzero(characters == 0))
    counts = np.diff(first_words, append=len(starts))
    return Words(mixed(hashes), np.arange(len(texts)).repeat(counts))


def mixed(values: np.ndarray) -> np.ndarray:
    """Other 64-bit numbers, one for one, in which each bit depends on all the bits of the value."""
    values = (values ^ (values >> 32)) * 0xD6E8FEB86659FD93
    values = (values ^ (values >> 32)) * 0xD6E8FEB86659FD93
    return values ^ (values >> 32)


@cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """2**bits powers of BASE, and as many of its inverse."""
    return np.full(2**bits, BASE, np.uint64).cumprod(), np.full(2**bits, pow(BASE, -1, 2**64), np.uint64).cumprod()


@cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """By code point: that of the folded character, or 0 for a break; and its kind."""
    values = np.arange(0x110000, dtype=np.uint32)
    kinds = np.full(0x110000, LETTER, np.uint8)
    for start, end in _MIXED:
        values[start:end] = [_folded(chr(point)) for point in range(start, end)]
    for start, end in _SYMBOLS:
        values[start:end] = 0
    for start, end in _WHOLE_WORDS:
        kinds[start:end] = WHOLE_WORD
    kinds[values == 0] = BREAK
    return values, kinds


def _folded(character: str) -> int:
    category = unicode.category(character)
    if category == "Cn":  # added to Unicode later
        return ord(character)
    if category[0] not in "LMN":
        return 0
    folded = unicode.normalize("NFKC", character).casefold()  # NFKC makes a full-width letter a plain one
    return ord(folded if len(folded) == 1 else character)
