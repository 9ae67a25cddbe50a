"""Both caps: cut each rank's samples of a step into rows, as few as possible and equally many on every rank."""

import numpy as np

from packer.plan.fill import fill_rows
from packer.plan.packing import spread_out
from packer.plan.search import SEARCHABLE, search_rows
from packer.plan.starts import longest_first


def cut_step(ranks: list[list[int]], max_tokens: int) -> list[list[int]] | None:
    """The row of each sample of each rank, given their lengths. None if a rank has fewer samples than rows."""
    half = max_tokens // 2
    count = max(max(-(-sum(lengths) // max_tokens), sum(n > half for n in lengths)) for lengths in ranks)
    cuts = []
    for lengths in ranks:
        cuts.append(_cut(lengths, count, max_tokens))
        count = max(count, max(cuts[-1]) + 1)
    if count > min(map(len, ranks)):
        return None
    return [
        rows if len(set(rows)) == count else _deal(lengths, count, max_tokens) or _spread(rows, count)
        for lengths, rows in zip(ranks, cuts, strict=True)
    ]


def _cut(lengths: list[int], count: int, max_tokens: int) -> list[int]:
    """A cut into at most `count` rows if one is found, or else into as few more as can be."""
    while len(lengths) <= SEARCHABLE // 2:
        if rows := _deal(lengths, count, max_tokens) or search_rows(lengths, count, max_tokens, len(lengths)):
            return rows
        count += 1
    if rows := _deal(lengths, count, max_tokens):
        return rows
    filled: list[int] = fill_rows(np.array(lengths), max_tokens).tolist()
    if max(filled) >= count and len(lengths) <= SEARCHABLE:
        return search_rows(lengths, max(filled), max_tokens, len(lengths)) or filled
    return filled


def _deal(lengths: list[int], count: int, max_tokens: int) -> list[int] | None:
    """Even rows, if they are within the cap."""
    rows = longest_first(lengths, count, None)
    loads = [0] * count
    for row, length in zip(rows, lengths, strict=True):
        loads[row] += length
    return rows if max(loads) <= max_tokens else None


def _spread(rows: list[int], count: int) -> list[int]:
    return spread_out(np.array(rows), count).tolist()


def cut_parts(lengths: np.ndarray, parts: np.ndarray, dp: int, max_tokens: int) -> np.ndarray | None:
    """Each sample's row within its part. None if some step has no cut."""
    order = np.argsort(parts, kind="stable")
    bounds = [0, *np.bincount(parts).cumsum().tolist()]
    ordered = lengths[order].tolist()
    found: list[int] = []
    for first in range(0, len(bounds) - 1, dp):
        cuts = cut_step([ordered[bounds[part] : bounds[part + 1]] for part in range(first, first + dp)], max_tokens)
        if cuts is None:
            return None
        for cut in cuts:
            found += cut
    rows = np.empty_like(order)
    rows[order] = found
    return rows
