"""The drafts of many records, encoded at once. Their spans of characters become spans of tokens.

All is held in flat arrays. A piece is encoded once for the whole batch, so a shared system message costs nothing more,
nor does the start of a conversation that has to be rendered again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from packer.arrays import joined, offsets_of, ranges_of
from packer.encode.encoder import Encoded, Encoder, in_sequence
from packer.model import Draft, LiteralText, Outline, Piece, Samples
from packer.warning_table import ABOUT_TRAINING, Warn


@dataclass(slots=True)
class SampleRef:
    """Where a sample lies in the batch: one of its drafts, or the first spans of one. `gather` makes the samples."""

    outline: Outline
    first_piece: int  # in the batch's arrays
    pieces: int
    first_span: int
    spans: int
    length: int  # in tokens
    full_length: int  # before truncation
    turns_cut: int = 0
    first_trained: int = 0  # the spans before this one have no loss, whatever their weights


class Batch:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._numbers: dict[Piece, int] = {}
        self._encoded: Encoded | None = None
        # Of all the drafts so far, end to end.
        self._piece_numbers = self._piece_starts = self._span_ends = np.zeros(0, np.uint8)
        self._roles, self._weights = np.zeros(0, np.int8), np.zeros(0, np.float32)

    def add(self, drafts: Sequence[Draft]) -> list[SampleRef]:
        piece_lists, outlines, size_lists = zip(*drafts, strict=True)
        span_counts = np.fromiter(map(len, size_lists), np.int64, len(drafts))
        first_spans = offsets_of(span_counts)
        sizes = np.fromiter(chain.from_iterable(size_lists), np.int64, first_spans[-1])
        weights = np.concatenate([outline.weights for outline in outlines])

        pieces = list(chain.from_iterable(piece_lists))
        numbers, encoded = self._encode(pieces)
        piece_counts = np.fromiter(map(len, piece_lists), np.int64, len(drafts))
        token_edges = offsets_of(encoded.token_counts[numbers])
        span_ends = _SpanEnds(encoded.only(numbers), pieces, self._encoder).token_ends(offsets_of(sizes), weights)

        first_pieces = offsets_of(piece_counts)
        first_tokens = token_edges[first_pieces]
        lengths = np.diff(first_tokens).tolist()
        places = (
            first_pieces[:-1] + len(self._piece_numbers),
            piece_counts,
            first_spans[:-1] + len(self._span_ends),
            span_counts,
        )
        self._piece_numbers = np.append(self._piece_numbers, numbers)
        self._piece_starts = np.append(self._piece_starts, token_edges[:-1] - first_tokens[:-1].repeat(piece_counts))
        self._span_ends = np.append(self._span_ends, span_ends - first_tokens[:-1].repeat(span_counts))
        self._roles = np.concatenate([self._roles, *(outline.roles for outline in outlines)])
        self._weights = np.append(self._weights, weights)
        return list(map(SampleRef, outlines, *(values.tolist() for values in places), lengths, lengths))

    def span_ends(self, sample: SampleRef) -> np.ndarray:
        return self._span_ends[sample.first_span : sample.first_span + sample.spans]

    def gather(self, samples: Sequence[SampleRef]) -> Samples:
        assert self._encoded
        table = np.array([(s.first_piece, s.pieces, s.first_span, s.spans, s.length, s.first_trained) for s in samples])
        first_pieces, piece_counts, first_spans, span_counts, lengths, first_trained = table.T
        everyone = np.arange(len(samples))
        places, owners = ranges_of(first_pieces, piece_counts), everyone.repeat(piece_counts)
        is_kept = self._piece_starts[places] < lengths[owners]  # a sample is cut only between pieces
        places, owners = places[is_kept], owners[is_kept]
        pieces = self._encoded.only(self._piece_numbers[places])
        # Joining views of the bytes copies each run of ids with no loop in Python and no array of indexes.
        runs = map(slice, pieces.first_tokens.tolist(), (pieces.first_tokens + pieces.token_counts).tolist())
        ids = np.frombuffer(b"".join(map(pieces.ids.data.__getitem__, runs)), np.int32)

        turn_ends, turn_counts = joined([sample.outline.turn_ends for sample in samples])
        turn_owners = everyone.repeat(turn_counts)
        is_kept = turn_ends < span_counts[turn_owners]
        turn_ends, turn_counts = turn_ends[is_kept], np.bincount(turn_owners[is_kept], minlength=len(samples))

        spans = ranges_of(first_spans, span_counts)
        weights = self._weights[spans]
        weights[spans < (first_spans + first_trained).repeat(span_counts)] = 0

        pairs, warning_counts = joined([sample.outline.warnings for sample in samples])
        warnings = np.column_stack([everyone.repeat(warning_counts), pairs])
        warnings = warnings[warnings[:, 1] < span_counts[warnings[:, 0]]]
        has_loss = weights[offsets_of(span_counts)[warnings[:, 0]] + warnings[:, 1]] > 0
        warnings = warnings[has_loss | (warnings[:, 2] & ABOUT_TRAINING == 0)]
        if changed := [(owner, 0, Warn.text_changed) for owner in owners[pieces.is_changed]]:
            warnings = np.concatenate([warnings, changed])
        span_ends, roles = self._span_ends[spans], self._roles[spans]
        return Samples(ids, lengths, span_ends, roles, weights, span_counts, turn_ends, turn_counts, warnings)

    def _encode(self, pieces: list[Piece]) -> tuple[np.ndarray, Encoded]:
        """The number of each piece among the distinct ones, of which the new ones are encoded."""
        known = len(self._numbers)
        seen = self._numbers
        numbers = np.array([seen.setdefault(piece, len(seen)) for piece in pieces], np.int64)
        if new := list(islice(self._numbers, known, None)):
            encoded = self._encoder.encode(new)
            self._encoded = in_sequence([self._encoded, encoded]) if self._encoded else encoded
        assert self._encoded
        return numbers, self._encoded


class _SpanEnds:
    """Finds the token at which each span ends.

    Positions count characters through the drafts' pieces, laid end to end. The encoder counted through the distinct
    pieces only, so each piece has a `shift` from the one count to the other.
    """

    def __init__(self, encoded: Encoded, pieces: list[Piece], encoder: Encoder) -> None:
        self._encoded, self._pieces, self._vocabulary = encoded, pieces, encoder.vocabulary
        self._character_edges, self._token_edges = offsets_of(encoded.lengths), offsets_of(encoded.token_counts)

    def token_ends(self, edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """How many tokens there are up to the end of each span. Span i runs from `edges[i]` to `edges[i + 1]`."""
        encoded = self._encoded
        piece = np.searchsorted(self._character_edges, edges[1:], "right") - 1
        ends = self._token_edges[piece]
        inner = np.flatnonzero(edges[1:] > self._character_edges[piece])  # the spans that end inside a piece
        piece = piece[inner]
        shift = encoded.first_characters[piece] - self._character_edges[piece]
        token = np.searchsorted(encoded.ends, (edges[inner + 1] + shift).astype(np.int32), "right")
        tokens_before = np.minimum(token - encoded.first_tokens[piece], encoded.token_counts[piece])
        ends[inner] += tokens_before

        # The next token straddles the edge if it starts before it.
        has_next = tokens_before < encoded.token_counts[piece]
        inner, piece, token, shift = inner[has_next], piece[has_next], token[has_next], shift[has_next]
        widths = np.where(encoded.widths[token], encoded.widths[token], self._touched(token))
        token_end = encoded.ends[token] - shift
        straddles = token_end - widths < edges[inner + 1]
        if straddles.any():
            left, piece, token_end = inner[straddles], piece[straddles], token_end[straddles]
            extents = (token_end - widths[straddles], token_end)
            winners = self._winners(left, ends[left], piece, extents, edges, weights)
            ends[left] += winners <= left  # a span ends after the token if it, or an earlier span, got it
        return ends

    def _touched(self, tokens: np.ndarray) -> np.ndarray:
        return self._vocabulary.touched.take(self._encoded.ids[tokens], mode="clip")  # given ids may be unknown ones

    def _winners(
        self,
        left: np.ndarray,
        token: np.ndarray,
        piece: np.ndarray,
        extents: tuple[np.ndarray, np.ndarray],
        edges: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """The span that gets each straddling token: the one with the best claim on it, of all that it touches.

        Masked text other than white space comes first, then trained text, trained white space and masked white space.
        Each token lies across the end of its span in `left`; `extents` are where it starts and ends, in characters.
        """
        span = np.concatenate([left, left + 1])
        tokens, piece, token_start, token_end = (np.tile(values, 2) for values in (token, piece, *extents))
        start = np.maximum(token_start, edges[span]) - self._character_edges[piece]
        end = np.minimum(token_end, edges[span + 1]) - self._character_edges[piece]
        pieces = map(self._pieces.__getitem__, piece.tolist())
        texts = [text.text if type(text) is LiteralText else text for text in pieces]
        shares = map(str.__getitem__, texts, map(slice, start.tolist(), end.tolist()))  # type: ignore[arg-type]
        is_blank = np.fromiter(map(str.isspace, shares), bool, len(span))
        is_trained = weights[span] > 0
        claim = np.where(is_blank, np.where(is_trained, 1, 0), np.where(is_trained, 2, 3))
        claim[start >= end] = -1
        order = np.lexsort((span, -claim, tokens))  # by token, and for each the best claim first
        return span[order[np.searchsorted(tokens[order], token)]]
