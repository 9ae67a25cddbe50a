"""Find the spellings of tokens in text, and cut text into the pieces that are encoded."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby

from packer.model import LiteralText, Piece, TokenizerFacts

NOTHING = "(?!)"


def any_of(spellings: Iterable[str], captures: bool = False) -> re.Pattern[str]:
    """Matches the longest spelling at a place, as tokenizers do. With `captures`, `split` gives the matches too."""
    ordered = sorted(set(filter(None, spellings)))
    pattern = _as_tree(ordered) if ordered else NOTHING
    return re.compile(f"({pattern})" if captures else pattern)


def _as_tree(ordered: list[str]) -> str:
    """Spellings share their common starts. `re` would otherwise try each of a thousand reserved tokens in turn."""
    shared = os.path.commonprefix(ordered)  # noqa: RUF071 (these are no paths)
    rests = [spelling[len(shared) :] for spelling in ordered if spelling != shared]
    if not rests:
        return re.escape(shared)
    branches = [_as_tree(list(group)) for _, group in groupby(rests, lambda rest: rest[0])]
    may_end_here = "?" if len(rests) < len(ordered) else ""
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){may_end_here}"


class Finder:
    """Tells whether a text holds any of some spellings. `str.find` skips ahead many times faster than `re` does."""

    def __init__(self, spellings: Iterable[str]) -> None:
        by_start = groupby(sorted(filter(None, spellings)), lambda spelling: spelling[0])
        self._patterns = [(start, any_of(group)) for start, group in by_start]

    def finds(self, text: str) -> bool:
        for start, pattern in self._patterns:
            if (position := text.find(start)) >= 0 and pattern.search(text, position):
                return True
        return False


class Cutter:
    """Cuts text at special tokens. A tokenizer splits there anyway, so a cut changes no token."""

    def __init__(self, facts: TokenizerFacts, spelled_is_text: bool) -> None:
        self.special = any_of(facts.special)
        self._cuts_before = frozenset(facts.cuts_before)
        self._spelled_is_text = spelled_is_text

    def first_cut(self, markup: str) -> int | None:
        match = self.special.search(markup)
        return match.start() if match and match[0] in self._cuts_before else None

    def pieces(self, text: str, written: list[tuple[int, int]]) -> list[Piece]:
        """About one piece for each of the sorted spans that the user wrote, so that equal ones are encoded once.

        A token's spelling that touches such a span is no token: all from one true token to the next is a LiteralText.
        """
        ends = [end for _, end in written]
        pieces: list[Piece] = []
        done = after_token = 0  # where the last piece ends, and the last true token
        spans_done = 0  # how many spans end before `done`
        in_literal = False
        for match in self.special.finditer(text):
            span = bisect_right(ends, match.start())
            if self._spelled_is_text and span < len(written) and written[span][0] < match.end():
                in_literal = True
                continue
            if in_literal:
                pieces += [text[done:after_token], LiteralText(text[after_token : match.start()], after_token > 0)]
                done, spans_done, in_literal = match.start(), span, False
            elif span > spans_done and match[0] in self._cuts_before:
                pieces.append(text[done : match.start()])
                done, spans_done = match.start(), span
            after_token = match.end()
        if in_literal:
            return [*pieces, text[done:after_token], LiteralText(text[after_token:], after_token > 0)]
        return [*pieces, text[done:]]
