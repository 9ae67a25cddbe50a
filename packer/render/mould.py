"""The draft of a plain chat with no rendering: its texts are put between the gaps that its roles always have.

That holds if the template does not look at the texts, which watcher.py finds out. White space at a text's ends can
then change only the gap beside it, so each gap is remembered for each white space that was met there.
"""

from itertools import accumulate, compress, count, pairwise
from operator import is_not, itemgetter
from typing import NamedTuple

from packer.model import Draft
from packer.render.places import Plain
from packer.render.replay import facts_of
from packer.render.spellings import Cutter

MOST_SPACE = 16  # characters beside a gap that is remembered
MOST_RAGGED = 512  # such gaps in a mould

Spaces = tuple[int, str, str]  # the number of a gap, the white space that ends the text before, and that of the next


class Gap(NamedTuple):
    closing: str  # its part that ends a piece
    opening: str
    sizes: dict[int, int]  # how much of it lies in each span


class Mould:
    """For conversations with the same roles, made from the draft of one that has no white space at its texts' ends."""

    def __init__(self, draft: Draft, texts: list[str], gaps: list[str], cutter: Cutter) -> None:
        self._outline, self._cutter = draft.outline, cutter
        self._tidy, self._text_spans = self._measured(draft, texts, gaps)
        self._ragged: dict[Spaces, Gap] = {}  # with their sizes less those of the tidy ones
        self._sizes = list(draft.sizes)
        for span, text in zip(self._text_spans, texts, strict=True):
            self._sizes[span] -= len(text)
        # Each gap is two parts, and a text follows it.
        self._parts = [part for gap in self._tidy for part in (gap.closing, gap.opening, "")]
        cuts = [3 * number + 1 for number, gap in enumerate(self._tidy) if gap.opening]
        self._pieces_of = itemgetter(*(slice(*ends) for ends in pairwise([0, *cuts, None])), slice(0))

    def draft(self, plain: Plain) -> Draft | None:
        """None if some white space is new."""
        parts, sizes = self._parts.copy(), self._sizes.copy()
        parts[2:-1:3] = plain.texts
        for span, text in zip(self._text_spans, plain.texts, strict=True):
            sizes[span] += len(text)
        for spaces in _spaces_in(plain):
            if (gap := self._ragged.get(spaces)) is None:
                return None
            place = 3 * spaces[0]
            parts[place], parts[place + 1], more = gap
            for span, size in more.items():
                sizes[span] += size
        return Draft(list(map("".join, self._pieces_of(parts)[:-1])), self._outline, sizes)

    def learn(self, plain: Plain, gaps: list[str], draft: Draft) -> None:
        if draft.outline is not self._outline and facts_of(draft.outline) != facts_of(self._outline):
            return
        if len(self._ragged) > MOST_RAGGED:
            self._ragged.clear()
        measured, text_spans = self._measured(draft, plain.texts, gaps)
        for spaces in _spaces_in(plain):
            number, before, after = spaces
            gap, tidy = measured[number], self._tidy[number]
            is_alike = text_spans == self._text_spans and bool(gap.opening) == bool(tidy.opening)
            if is_alike and len(before + after) <= MOST_SPACE:
                more = {span: gap.sizes.get(span, 0) - tidy.sizes.get(span, 0) for span in gap.sizes | tidy.sizes}
                self._ragged[spaces] = gap._replace(sizes={span: size for span, size in more.items() if size})

    def _measured(self, draft: Draft, texts: list[str], gaps: list[str]) -> tuple[list[Gap], list[int]]:
        """The gaps, and the span of each text."""
        ends = list(accumulate(draft.sizes))
        appended = "".join(map(str, draft.pieces))[sum(map(len, texts + gaps)) :]
        measured, text_spans, position, span = [], [], 0, 0
        for number, gap in enumerate([*gaps[:-1], gaps[-1] + appended]):
            sizes, gap_end = {}, position + len(gap)
            while span < len(ends):
                sizes[span] = min(ends[span], gap_end) - position
                position += sizes[span]
                if ends[span] > gap_end:
                    break
                span += 1
            cut = self._cutter.first_cut(gap) if number else None
            measured.append(Gap(gap, "", sizes) if cut is None else Gap(gap[:cut], gap[cut:], sizes))
            if number < len(texts):
                text_spans.append(span)
                position += len(texts[number])
        return measured, text_spans


def _spaces_in(plain: Plain) -> list[Spaces]:
    """For each gap that has any beside it."""
    contents, texts = plain.contents, plain.texts
    found: list[Spaces] = []
    for index in compress(count(), map(is_not, contents, texts)):  # `strip` gives the same object if it strips nothing
        content, text = contents[index], texts[index]
        if start := content.index(text[0]):
            before = found.pop()[1] if found and found[-1][0] == index else ""
            found.append((index, before, content[:start]))
        if after := content[start + len(text) :]:
            found.append((index + 1, after, ""))
    return found
