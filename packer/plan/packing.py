"""--max-tokens alone: pack the items into rows, and the rows into steps."""

import numpy as np

from packer.plan.fill import fill_rows
from packer.plan.layout import places_in, sums_by
from packer.plan.measures import fewest_rows
from packer.plan.search import SEARCHABLE, bundles, search_rows
from packer.plan.starts import longest_first
from packer.plan.swaps import level

# Dealing all items afresh is tried when they are few, or small enough for it to succeed.
_FEW_ITEMS = 5000
_ITEMS_A_ROW = 8
_LEVELLED_ROWS = 1024


def pack_rows(lengths: np.ndarray, max_tokens: int, dp: int) -> np.ndarray | None:
    """The row of each item: few rows, none empty, and a multiple of `dp`. None if there is no such packing."""
    rows = fill_rows(lengths, max_tokens)
    count = -(-(int(rows.max()) + 1) // dp) * dp
    if count - dp >= fewest_rows(lengths, max_tokens):
        fewer = _squeeze(lengths, max_tokens, count - dp, needed=count > len(lengths))
        if fewer is not None:
            rows, count = fewer, count - dp
    if count > len(lengths):
        return None
    if len(lengths) <= _FEW_ITEMS or len(lengths) >= _ITEMS_A_ROW * count:
        dealt = _deal(lengths, max_tokens, count)
        if dealt is not None:
            return dealt
    return _level_last_rows(lengths, spread_out(rows, count), dp)


def spread_out(rows: np.ndarray, count: int) -> np.ndarray:
    """Give each empty one of `count` rows an item from a row that has several."""
    empty = np.flatnonzero(np.bincount(rows, minlength=count) == 0)
    rows = rows.copy()
    # The last rows are the least full.
    spare = np.flatnonzero(places_in(rows) > 0)
    rows[spare[np.argsort(-rows[spare], kind="stable")[: len(empty)]]] = empty
    return rows


def rows_to_parts(rows: np.ndarray, costs: np.ndarray, dp: int, random: np.random.Generator) -> np.ndarray:
    """The part of each item. Rows of like cost share a step, and the steps are shuffled."""
    count = int(rows.max()) + 1
    shuffled = random.permutation(count)
    by_cost = shuffled[np.argsort(sums_by(rows, costs, count)[shuffled], kind="stable")]
    return np.argsort(random.permutation(by_cost.reshape(-1, dp)).ravel(), kind="stable")[rows]


def _deal(lengths: np.ndarray, max_tokens: int, count: int) -> np.ndarray | None:
    """`count` even rows that each mix long and short items, if these come out within the cap."""
    rows = level(lengths, np.array(longest_first(lengths.tolist(), count, None)), 1, count, None, None)
    return rows if sums_by(rows, lengths, count).max() <= max_tokens else None


def _squeeze(lengths: np.ndarray, max_tokens: int, count: int, needed: bool) -> np.ndarray | None:
    """Try harder for `count` rows, where that is cheap or the plan depends on it."""
    if len(lengths) <= SEARCHABLE and (found := search_rows(lengths.tolist(), count, max_tokens, len(lengths))):
        return np.array(found)
    if needed:
        order = np.argsort(lengths, kind="stable")
        for shared in bundles(lengths[order].tolist(), len(lengths) - count, max_tokens, len(lengths)):
            rows = np.empty_like(order)
            rows[order] = [*shared, *range(max(shared) + 1, count)]
            return rows
    return _deal(lengths, max_tokens, count) if len(lengths) <= _FEW_ITEMS else None


def _level_last_rows(lengths: np.ndarray, rows: np.ndarray, dp: int) -> np.ndarray:
    """Even out the emptiest rows, so that no step sets a full row beside a nearly empty one."""
    count = int(rows.max()) + 1
    emptiest = np.argsort(sums_by(rows, lengths, count), kind="stable")[: 2 * dp]
    # The last rows hold what was left over, all of about one length. Rows from all over bring lengths to swap with.
    last = np.union1d(emptiest, np.linspace(0, count - 1, max(8 * dp, _LEVELLED_ROWS), dtype=np.int64))
    items = np.flatnonzero(np.isin(rows, last))
    rows[items] = last[level(lengths[items], np.searchsorted(last, rows[items]), 1, len(last), None, None)]
    return rows
