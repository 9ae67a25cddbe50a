"""Encode many pieces with a fast encoder, under the eye of the reference.

A fast encoder gives no offsets. But the vocabulary tells how many characters start in each token, so a running sum
gives them, as long as the tokens hold every character once. A piece whose sum is not its length goes to the reference.
"""

import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import offsets_of
from packer.encode.reference import PART_CHARACTERS, PROBES, Reference, Tokens
from packer.model import GivenIds, LiteralText, Piece, TokenizerFacts
from packer.store.tokenizer import Vocabulary

CHECKED_SHARE = 1 / 1000  # the reference is some 60 times slower, so this adds a sixteenth to the cost of encoding
NO_TOKENS = Tokens(*np.zeros((3, 0), np.int32))
PARTS_TRIED = 16  # into which a refused batch is cut, again and again, to find the text at fault
NFC_STEP = re.compile(r'"normalizer":\s*{\s*"type":\s*"NFC"\s*}')

# The ids of some texts end to end, and how many each text has.
Ids = tuple[np.ndarray, np.ndarray]


class Encoded(NamedTuple):
    """Pieces, each with a run of the tokens. The runs may stand in any order."""

    ids: np.ndarray
    ends: np.ndarray  # of each token, in characters, counted on through all the runs
    widths: np.ndarray  # of each token, in characters; 0 where the vocabulary tells it
    first_tokens: np.ndarray  # this and the rest are for each piece
    token_counts: np.ndarray
    first_characters: np.ndarray
    lengths: np.ndarray
    is_changed: np.ndarray  # whether its tokens spell another text

    def only(self, pieces: np.ndarray) -> "Encoded":
        """These pieces, in this order. The tokens stay where they are."""
        of_pieces = (self.first_tokens, self.token_counts, self.first_characters, self.lengths, self.is_changed)
        return Encoded(self.ids, self.ends, self.widths, *(values[pieces] for values in of_pieces))


def in_sequence(parts: Iterable[Encoded]) -> Encoded:
    """The pieces of all parts, with their tokens and characters counted on."""
    shifted, tokens, characters = [], 0, 0
    for part in parts:
        ends = part.ends + np.int32(characters) if characters else part.ends
        firsts, starts = part.first_tokens + tokens, part.first_characters + characters
        shifted.append(part._replace(ends=ends, first_tokens=firsts, first_characters=starts))
        tokens += len(ends)
        if len(ends):
            characters = int(ends[-1])
    return Encoded(*map(np.concatenate, zip(*shifted, strict=True)))


class FastEncoderFailed(Exception):
    """It cannot be trusted with this tokenizer, so the whole run is done again with the reference."""


class FastEncoder:
    """It gives ids and no offsets, and is trusted only while it agrees with the reference."""

    def __init__(self, tokenizer_json: Path, facts: TokenizerFacts) -> None:
        # fastokens is the faster one, but it cannot load SentencePiece.
        self.name = "gigatoken" if facts.is_sentencepiece else "fastokens"
        try:
            if facts.is_sentencepiece:
                import gigatoken

                self._tokenizer = gigatoken.Tokenizer.from_json(tokenizer_json.read_bytes())
                self._encode = self._with_gigatoken
            else:
                import fastokens

                self._tokenizer = fastokens.Tokenizer.from_json_str(_without_nfc(tokenizer_json, facts))
                self._tokenizer.no_truncation()
                self._encode = self._with_fastokens
        except (ValueError, RuntimeError) as error:
            raise FastEncoderFailed(f"{self.name} cannot load the tokenizer ({error})") from None

    def encode(self, texts: list[str]) -> Ids:
        """A text that the encoder refuses gets no ids."""
        try:
            return self._encode(texts)
        except ValueError:
            if len(texts) == 1:
                return np.zeros(0, np.int32), np.zeros(1, np.int64)
        step = math.ceil(len(texts) / PARTS_TRIED)
        parts = [self.encode(texts[start : start + step]) for start in range(0, len(texts), step)]
        ids, counts = zip(*parts, strict=True)
        return np.concatenate(ids), np.concatenate(counts)

    def _with_fastokens(self, texts: list[str]) -> Ids:
        ids, offsets = self._tokenizer.encode_batch_flat(texts)
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))

    def _with_gigatoken(self, texts: list[str]) -> Ids:
        # Its batch method is no faster, and imports awkward, which takes a quarter of a second.
        ids = list(map(self._tokenizer.backend.encode, texts))
        return np.concatenate(ids).view(np.int32), np.fromiter(map(len, ids), np.int64, len(ids))


def _without_nfc(tokenizer_json: Path, facts: TokenizerFacts) -> str:
    """A text that is not in NFC goes to the reference, so the step would only cost time: an eighth, for Qwen."""
    source = tokenizer_json.read_text(encoding="utf-8")
    # The step is also applied to the added tokens.
    if facts.composes and all(unicodedata.is_normalized("NFC", token) for token in facts.added):
        return NFC_STEP.sub('"normalizer": null', source, count=1)
    return source


class Encoder:
    def __init__(self, folder: Path, name: str, trust_remote_code: bool, fast: bool) -> None:
        self.vocabulary = vocabulary = Vocabulary(folder)
        self._reference = Reference(folder, vocabulary, name, trust_remote_code)
        self._fast = FastEncoder(folder / "tokenizer.json", vocabulary.facts) if fast else None
        self._special_starts = {token[:2] for token in vocabulary.facts.special}
        self.handed_over = 0  # texts that the fast encoder could not take
        self._to_check = np.inf  # characters that the reference is behind its share
        if self._fast:
            self._is_added = np.zeros(len(vocabulary), bool)
            ids, counts = self._fast.encode(["", *vocabulary.facts.added])
            first_tokens = offsets_of(counts)[:-1]
            self._is_added[ids[first_tokens[counts == 1]]] = True
            # Until the first chunk starts, the reference checks every text, so these test the fast encoder.
            self.encode([*PROBES, *(f"a {token} b{token}\n" for token in vocabulary.facts.special[:8])])

    def start_chunk(self) -> None:
        self.handed_over, self._to_check = 0, 0.0

    def encode(self, pieces: list[Piece]) -> Encoded:
        if not self._fast:
            return in_sequence(map(self._slowly, pieces))
        are_all_text = set(map(type, pieces)) == {str}
        texts: Any = pieces if are_all_text else [piece if type(piece) is str else "" for piece in pieces]
        encoded, is_sound = self._quickly(self._fast, texts)
        self.handed_over += int((~is_sound).sum())
        if not are_all_text:
            is_sound &= [type(piece) is str for piece in pieces]
        if is_sound.all():
            return encoded
        # The other pieces are encoded again and put at the end, and their places lead there.
        others = np.flatnonzero(~is_sound)
        places = np.arange(len(pieces))
        places[others] = len(pieces) + np.arange(len(others))
        return in_sequence([encoded, *(self._slowly(pieces[index]) for index in others.tolist())]).only(places)

    def _quickly(self, fast: FastEncoder, texts: list[str]) -> tuple[Encoded, np.ndarray]:
        """Also tells for which texts the result holds."""
        facts = self.vocabulary.facts
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        is_sound = np.ones(len(texts), bool)
        # These change a text, and may keep its length.
        if facts.composes:
            is_sound &= [unicodedata.is_normalized("NFC", text) for text in texts]
        if facts.is_sentencepiece:
            is_sound &= ["▁" not in text for text in texts]

        ids, counts = fast.encode(texts)
        offsets = offsets_of(counts)
        edges = np.zeros(len(ids) + 1, np.int32)  # token i holds the characters from edges[i] to edges[i + 1]
        np.cumsum(self.vocabulary.started.take(ids, out=edges[1:], mode="clip"), out=edges[1:])
        widths = np.zeros(len(ids), np.int32)
        surplus = np.diff(edges[offsets]) - lengths  # for each text, the characters that only its tokens have
        if (surplus > 0).any():
            spaces = self._added_spaces(texts, ids, offsets, surplus)
            surplus -= np.diff(np.searchsorted(spaces, offsets))
            edges_between_spaces = np.diff([0, *(spaces + 1), len(edges)])
            spaces_before_edge = np.arange(len(spaces) + 1, dtype=np.int32).repeat(edges_between_spaces)
            edges -= spaces_before_edge
            widths[spaces] = np.maximum(self.vocabulary.touched[ids[spaces]] - 1, 1)
            # As in the reference, an added space that is a token by itself belongs to the next character.
            lone_spaces = spaces[edges[spaces + 1] == edges[spaces]]
            edges[lone_spaces + 1] += 1
        is_sound &= surplus == 0

        self._to_check += lengths.sum() * CHECKED_SHARE
        if self._to_check > 0:
            self._check(fast, texts, ids, offsets, np.flatnonzero(is_sound))
        first_characters, is_changed = edges[offsets[1:]] - lengths, np.zeros(len(texts), bool)
        return Encoded(ids, edges[1:], widths, offsets[:-1], counts, first_characters, lengths, is_changed), is_sound

    def _added_spaces(self, texts: list[str], ids: np.ndarray, offsets: np.ndarray, surplus: np.ndarray) -> np.ndarray:
        """The tokens that start with a space which the text lacks. `surplus` says how many each text must have.

        SentencePiece spells `Hi</s>Go` as `▁Hi </s> Go`, or with some settings as `▁Hi </s> ▁Go`. So it is either each
        token with a space that opens the text or follows an added token, or the first alone.
        """
        opens = np.append(False, self._is_added.take(ids))
        opens[offsets] = True
        candidates = np.flatnonzero(opens[:-1])
        candidates = candidates[self.vocabulary.starts_with_space[ids[candidates]]]
        owners = np.searchsorted(offsets, candidates, "right") - 1
        all_added = np.bincount(owners, minlength=len(texts)) == surplus
        first_added = (surplus == 1) & [not text.startswith(" ") for text in texts]
        return candidates[all_added[owners] | (first_added[owners] & (candidates == offsets[owners]))]

    def _check(
        self, fast: FastEncoder, texts: list[str], ids: np.ndarray, offsets: np.ndarray, sound: np.ndarray
    ) -> None:
        """Have the reference encode texts, picked at random, until it has had its share."""
        for index in np.random.default_rng(len(ids)).permutation(sound):
            if self._to_check <= 0:
                return
            text, found = texts[index], ids[offsets[index] : offsets[index + 1]]
            if len(text) > PART_CHARACTERS:
                text = text[:PART_CHARACTERS]
                found, _ = fast.encode([text])
            if found.tolist() != self._reference.ids(text):
                raise FastEncoderFailed(f"{fast.name} and transformers disagree on a text that starts {text[:40]!r}")
            self._to_check -= len(text)

    def _slowly(self, piece: Piece) -> Encoded:
        if isinstance(piece, GivenIds):
            length = len(piece.ids)
            ends = np.arange(1, length + 1, dtype=np.int32)
            return _one_piece(Tokens(piece.ids, ends, np.ones(length, np.int32)), length, False)
        text, follows_token = piece if isinstance(piece, LiteralText) else (piece, False)
        parts = list(self._reference.parts(text))
        if len(parts) > 1:
            return self._in_parts(parts, piece)
        tokens = self._reference.encode(text, isinstance(piece, LiteralText), follows_token) if text else NO_TOKENS
        return _one_piece(tokens, len(text), self._reference.changes(tokens.ids, text))

    def _in_parts(self, parts: list[str], whole: str | LiteralText) -> Encoded:
        """So that one odd character sends only a small part of a long text to the reference."""
        handed_over, tokens, length, is_changed = self.handed_over, [], 0, False
        for part in parts:
            piece: Piece = part
            if isinstance(whole, LiteralText) and (not length or any(start in part for start in self._special_starts)):
                piece = LiteralText(part, whole.follows_token and not length)
            encoded = self.encode([piece])
            run = slice(encoded.first_tokens[0], encoded.first_tokens[0] + encoded.token_counts[0])
            ends = encoded.ends[run] + np.int32(length - encoded.first_characters[0])
            tokens.append((encoded.ids[run], ends, encoded.widths[run]))
            length, is_changed = length + len(part), is_changed or encoded.is_changed[0]
        self.handed_over = handed_over  # it is still one text
        return _one_piece(Tokens(*map(np.concatenate, zip(*tokens, strict=True))), length, is_changed)


def _one_piece(tokens: Tokens, length: int, is_changed: bool) -> Encoded:
    zero, count = np.array([0]), np.array([len(tokens.ids)])
    return Encoded(*tokens, zero, count, zero, np.array([length]), np.array([is_changed]))
