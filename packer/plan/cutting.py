"""Both caps: cut each rank's samples of a step into rows, as few as possible and equally many on every rank."""

from itertools import pairwise

import numpy as np

from packer.plan.fill import best_fit
from packer.plan.items import Items
from packer.plan.layout import heaviest_parts, spread_out, stable_order, sums_by
from packer.plan.methods import deal_evenly
from packer.plan.search import EASY, search_rows
from packer.plan.starts import longest_first


def cut_parts(items: Items, parts: np.ndarray, dp: int, max_tokens: int) -> np.ndarray | None:
    """Each sample's row within its part. None if some rank needs more rows than another of its step has samples."""
    parts = parts.repeat(items.sizes)
    order = stable_order(parts)
    lengths, parts, sizes = items.sample_lengths[order], parts[order], np.bincount(parts)
    max_tokens = min(max_tokens, int(lengths.sum()))
    by_tokens = -(-sums_by(parts, lengths, len(sizes)) // max_tokens)
    by_halves = np.bincount(parts, lengths > max_tokens // 2).astype(np.int64)
    least = np.maximum(by_tokens, by_halves).reshape(-1, dp).max(axis=1).tolist()

    bounds = [0, *sizes.cumsum().tolist()]
    rows = np.empty_like(parts)
    for part, (start, end) in enumerate(pairwise(bounds)):
        rows[start:end], least[part // dp] = _cut(lengths[start:end].tolist(), least[part // dp], max_tokens)
    used = _squeeze(lengths, rows, sizes, np.array(least), max_tokens)

    counts = used.reshape(-1, dp).max(axis=1).repeat(dp)
    if (counts > sizes).any():
        return None
    for part in np.flatnonzero(used < counts).tolist():
        some, count = slice(bounds[part], bounds[part + 1]), int(counts[part])
        rows[some] = _greedy(lengths[some].tolist(), count, max_tokens) or spread_out(rows[some], count)
    rows[order] = rows.copy()
    return rows


def _cut(lengths: list[int], least: int, max_tokens: int) -> tuple[list[int], int]:
    """A cut for a step that needs `least` rows or more, and that bound, raised if a search shows it too low."""
    while True:
        rows = _greedy(lengths, least, max_tokens)
        if rows or len(lengths) > EASY:
            return rows or best_fit(lengths, max_tokens), least
        if rows := search_rows(lengths, least, max_tokens, len(lengths)):
            return rows, least
        least += 1


def _greedy(lengths: list[int], count: int, max_tokens: int) -> list[int] | None:
    """Even rows, if they are within the cap."""
    rows = longest_first(lengths, count, None)
    loads = [0] * count
    for row, length in zip(rows, lengths, strict=True):
        loads[row] += length
    return rows if max(loads) <= max_tokens else None


def _squeeze(
    lengths: np.ndarray, rows: np.ndarray, sizes: np.ndarray, least: np.ndarray, max_tokens: int
) -> np.ndarray:
    """Bisect each step's number of rows down towards `least`, mending `rows`. Returns the rows that each part uses."""
    dp = len(sizes) // len(least)
    used = np.maximum.reduceat(rows, sizes.cumsum() - sizes) + 1
    while ((most := used.reshape(-1, dp).max(axis=1)) > least).any():
        targets = np.where(most > least, (most + least) // 2, most).repeat(dp)
        for count in np.unique(targets[used > targets]).tolist():
            tried = (used > count) & (targets == count)
            samples = np.flatnonzero(tried.repeat(sizes))
            dealt = deal_evenly(lengths[samples], sizes[tried], count)
            fits = heaviest_parts(dealt, lengths[samples], int(tried.sum()), count) <= max_tokens
            kept = fits.repeat(sizes[tried])
            rows[samples[kept]] = dealt[kept] % count
            used[np.flatnonzero(tried)[fits]] = count
            least[np.flatnonzero(tried)[~fits] // dp] = count + 1
    return used
