"""The draft of one plain conversation, reused for others of the same shape.

A conversation is still rendered. Only if that rendering is the skeleton's markup with its own texts in the same
places does it take the skeleton's stretches, which spares the marked rendering and the search for answers.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter

from packer.kinds import Draft, Json, Note
from packer.render.rendering import Rendering

ROLE, CONTENT = itemgetter("role"), itemgetter("content")


def shape_of(
    messages: list[Json], unusual: re.Pattern[str], prefills: tuple[str, ...]
) -> tuple[tuple, list[str]] | None:
    """The roles with the white space around each text, and the texts; None if anything else could move a mask."""
    if set(map(len, messages)) != {2}:
        return None
    contents = list(map(CONTENT, messages))
    texts = list(map(str.strip, contents))
    if not all(texts) or any(map(unusual.search, texts)) or (prefills and any(t.startswith(prefills) for t in texts)):
        return None
    if texts == contents:
        return tuple(map(ROLE, messages)), texts
    return tuple((m["role"], *m["content"].split(text, 1)) for m, text in zip(messages, texts, strict=True)), texts


@dataclass(frozen=True)
class Skeleton:
    parts: list[str]  # markup at the even places; the odd ones are for the texts
    appended: str
    sizes: list[int]  # less the texts
    stretches: list[int]  # that hold each message's text
    codes: list[int]
    turn_ends: list[int]
    notes: list[tuple[int, Note]]
    answer_ends: dict[int, int]

    def fill(self, rendering: str, texts: list[str]) -> Draft | None:
        parts, sizes = self.parts.copy(), self.sizes.copy()
        parts[1::2] = texts
        if "".join(parts) != rendering:
            return None
        for stretch, text in zip(self.stretches, texts, strict=True):
            sizes[stretch] += len(text)
        return Draft([rendering + self.appended], sizes, self.codes, self.turn_ends, self.notes.copy())


def skeleton_of(rendering: Rendering, texts: list[str], draft: Draft, answer_ends: dict[int, int]) -> Skeleton | None:
    """None unless each text stands in the rendering once, unchanged and in order."""
    text, origins = rendering.text, rendering.marked.origins
    if [(origins[origin].message, text[start:end]) for start, end, origin in rendering.anchors] != list(
        enumerate(texts)
    ):
        return None
    parts, position = [], 0
    for start, end, _ in rendering.anchors:
        parts += [text[position:start], ""]
        position = end
    parts.append(text[position : len(text) - len(rendering.appended)])
    ends, sizes = list(accumulate(draft.sizes)), draft.sizes.copy()
    stretches = [bisect_right(ends, anchor.start) for anchor in rendering.anchors]
    for stretch, own in zip(stretches, texts, strict=True):
        sizes[stretch] -= len(own)
    notes = draft.notes.copy()  # encoding adds to the draft's own
    return Skeleton(parts, rendering.appended, sizes, stretches, draft.codes, draft.turn_ends, notes, answer_ends)
