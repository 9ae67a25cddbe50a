"""The draft of a plain chat with no rendering: its texts are put between the gaps that its roles always have.

That holds if the template does not look at the texts, which watcher.py finds out. All that it can then do to a text
is to strip each end, of all white space or of its newlines. Probes show which, and in what span the rest lies.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, compress, count, pairwise, product
from operator import is_not, itemgetter
from typing import NamedTuple

from packer.model import Draft
from packer.render.replay import are_same, text_of
from packer.render.spellings import Cutter
from packer.render.watcher import MARK

STRIPS = (None, "\n", "")
# The first tells the three apart. Each may also be how a generation prompt ends, which would move an answer's start.
SPACES = ("\n\n\n\u2003", "  \n", "\t")
UNPROBED = re.compile(r"\n*[^\S\n \t]")  # a prompt may end in other white space too, so such a text is rendered


class Ends(NamedTuple):
    """What becomes of the white space before a text and after it."""

    left_strip: str | None
    left_span: int
    right_strip: str | None
    right_span: int


def stand_ins(count: int) -> list[str]:
    """No way to escape a text leaves this ending as it is."""
    return [f'{MARK}{number}"\ue000' for number in range(count)]


class Mould:
    """For conversations with the same roles. `tidy` is the draft of one whose contents are these `texts`."""

    def __init__(
        self, tidy: Draft, texts: list[str], draft_of: Callable[[list[str]], Draft | None], cutter: Cutter
    ) -> None:
        self._outline, self._texts, self._draft_of = tidy.outline, texts, draft_of
        self._gaps, starts = _gaps_in(tidy, texts)
        ends = list(accumulate(tidy.sizes))
        self._text_spans = [bisect_right(ends, start) for start in starts]
        self._sizes = list(tidy.sizes)
        for span, text in zip(self._text_spans, texts, strict=True):
            self._sizes[span] -= len(text)
        # Each gap is two parts, between which a piece may end, and a text follows it.
        cuts = [None, *map(cutter.first_cut, self._gaps[1:])]
        self._parts = [part for gap, cut in zip(self._gaps, cuts, strict=True) for part in _halves(gap, cut)]
        firsts = [3 * number + 1 for number, cut in enumerate(cuts) if cut is not None]
        self._pieces_of = itemgetter(*(slice(*ends) for ends in pairwise([0, *firsts, None])), slice(0))

    def draft(self, contents: list[str], texts: list[str]) -> Draft | None:
        """`texts` are the contents, stripped."""
        # `strip` gives the same object if it strips nothing.
        ragged = list(compress(count(), map(is_not, contents, texts)))
        if ragged and (not self._ends or any(UNPROBED.match(contents[index]) for index in ragged)):
            return None
        return self._filled(contents, texts, ragged, self._ends if ragged else [])

    def _filled(self, contents: list[str], texts: list[str], ragged: list[int], ends: list[Ends]) -> Draft:
        parts, sizes = self._parts.copy(), self._sizes.copy()
        parts[2:-1:3] = texts
        for span, text in zip(self._text_spans, texts, strict=True):
            sizes[span] += len(text)
        for index in ragged:
            left_strip, left_span, right_strip, right_span = ends[index]
            shown = parts[3 * index + 2] = contents[index].lstrip(left_strip).rstrip(right_strip)
            before = shown.index(texts[index][0])
            sizes[left_span] += before
            sizes[right_span] += len(shown) - before - len(texts[index])
        return Draft(list(map("".join, self._pieces_of(parts)[:-1])), self._outline, sizes)

    @cached_property
    def _ends(self) -> list[Ends]:
        """For each text. Empty unless they give the true draft of every probe."""
        texts = self._texts
        ends: list[Ends] = []
        for space in SPACES:
            contents = [space + text + space[::-1] for text in texts]
            if not (probe := self._draft_of(contents)):
                return []
            ends = ends or self._ends_in(probe, space)
            if not (ends and are_same(self._filled(contents, texts, list(range(len(texts))), ends), probe)):
                return []
        return ends

    def _ends_in(self, probe: Draft, space: str) -> list[Ends]:
        gaps, starts = _gaps_in(probe, self._texts)
        strips = []  # at each gap: of the text before it, and of the one after it
        for number, (gap, tidy) in enumerate(zip(gaps, self._gaps, strict=True)):
            after, before = space[::-1] * (number > 0), space * (number < len(starts))
            found = [it for it in product(STRIPS, STRIPS) if after.rstrip(it[0]) + tidy + before.lstrip(it[1]) == gap]
            if not found:
                return []
            strips.append(found[0])
        span_ends = list(accumulate(probe.sizes))[:-1]
        ends = []
        for start, text, (left, right) in zip(starts, self._texts, pairwise(strips), strict=True):
            left_span, right_span = bisect_right(span_ends, start - 1), bisect_right(span_ends, start + len(text))
            ends.append(Ends(left[1], left_span, right[0], right_span))
        return ends


def _gaps_in(draft: Draft, texts: list[str]) -> tuple[list[str], list[int]]:
    """The gaps around the texts, and where each text starts."""
    whole = text_of(draft)
    starts = list(map(whole.index, texts))
    ends = [start + len(text) for start, text in zip(starts, texts, strict=True)]
    return [whole[end:start] for end, start in zip([0, *ends], [*starts, None], strict=True)], starts


def _halves(gap: str, cut: int | None) -> tuple[str, str, str]:
    return (gap, "", "") if cut is None else (gap[:cut], gap[cut:], "")
