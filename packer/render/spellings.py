"""Find special tokens' spellings in text, and keep those that users wrote from becoming tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

NOTHING = "(?!)"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest spelling at a place, as tokenizers do."""
    ordered = sorted(set(filter(None, spellings)), key=lambda spelling: (-len(spelling), spelling))
    return re.compile("|".join(map(re.escape, ordered)) or NOTHING)


def split_around_spelled(
    text: str, special: re.Pattern[str], written: list[tuple[int, int]]
) -> tuple[list[str], list[int]]:
    """Pieces of `text`, and which of them hold a spelling that touches one of the sorted `written` spans.

    Such a piece runs from one true special token to the next. The tokenizer splits there anyway, so the cut
    changes no other token.
    """
    ends = [end for _, end in written]
    cuts, plain = [0], []
    after_token, is_open = 0, False
    for match in special.finditer(text):
        span = bisect_right(ends, match.start())
        if span < len(written) and written[span][0] < match.end():
            if not is_open:
                plain.append(len(cuts))
                cuts.append(after_token)
            is_open = True
            continue
        if is_open:
            cuts.append(match.start())
        after_token, is_open = match.end(), False
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])], plain
