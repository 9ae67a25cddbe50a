"""--max-tokens alone: pack the items into rows, and the rows into steps."""

import numpy as np

from packer.plan.fill import best_fit, fill_rows
from packer.plan.layout import spread_out, stable_order, sums_by
from packer.plan.measures import fewest_rows
from packer.plan.search import SEARCHABLE, bundles, search_rows
from packer.plan.starts import longest_first
from packer.plan.swaps import level

# Up to this many items, the slower ways are tried too. With more, lengths repeat enough for subset sum alone.
_FEW_ITEMS = 50_000
# With this many items to a row, dealing them evenly nearly always stays within the cap.
_ITEMS_A_ROW = 8
_LONGEST_SHARES = (0.005, 0.01, 0.02)
_LEVELLED_ROWS = 1024


def pack_rows(lengths: np.ndarray, max_tokens: int, dp: int, random: np.random.Generator) -> np.ndarray | None:
    """The row of each item: few rows, none empty, and a multiple of `dp`. None if there is no such packing."""
    few = len(lengths) <= _FEW_ITEMS
    least = -(-fewest_rows(lengths, max_tokens) // dp)
    rows = fill_rows(lengths, max_tokens)
    if few and rows.max() >= least * dp:
        # Where lengths seldom repeat, exact sums use up the short items too soon. Rounding makes them repeat.
        grain = min(max_tokens, 8 * int(np.ptp(lengths)) // len(lengths) + 1)
        rounded = fill_rows(np.minimum(-(-lengths // grain), max_tokens // grain), max_tokens // grain)
        rows = min(rows, rounded, np.array(best_fit(lengths.tolist(), max_tokens)), key=np.max)
    for share in _LONGEST_SHARES:
        if rows.max() >= least * dp and (count := int(share * len(lengths)) // 2 * 2):
            rows = min(rows, _longest_apart(lengths, max_tokens, count), key=np.max)
    steps = int(rows.max()) // dp + 1
    if steps * dp > len(lengths):
        steps -= 1
        shared = _share_rows(lengths, max_tokens, steps * dp)
        if shared is None:
            return None
        rows = shared

    # Dealt rows are the best: they are even, and each mixes long and short items. Bisect for the fewest that fit.
    dealt = None
    while few and least < steps:
        middle = (least + steps) // 2
        fewer = _deal(lengths, max_tokens, middle * dp, random)
        if fewer is None:
            least = middle + 1
        else:
            dealt, steps = fewer, middle
    if dealt is None and (few or len(lengths) >= _ITEMS_A_ROW * steps * dp):
        dealt = _deal(lengths, max_tokens, steps * dp, random)
    return _level_last_rows(lengths, spread_out(rows, steps * dp), dp) if dealt is None else dealt


def rows_to_parts(rows: np.ndarray, costs: np.ndarray, dp: int, random: np.random.Generator) -> np.ndarray:
    """The part of each item. Rows of like cost share a step, and the steps are shuffled."""
    count = int(rows.max()) + 1
    shuffled = random.permutation(count)
    by_cost = shuffled[np.argsort(sums_by(rows, costs, count)[shuffled], kind="stable")]
    return np.argsort(random.permutation(by_cost.reshape(-1, dp)).ravel(), kind="stable")[rows]


def _longest_apart(lengths: np.ndarray, max_tokens: int, count: int) -> np.ndarray:
    """The longest items share rows. That wastes a little room, and spares short items for those of middle length."""
    order = stable_order(lengths)
    rows = np.empty_like(order)
    rows[order[-count:]] = longest = fill_rows(lengths[order[-count:]], max_tokens)
    rows[order[:-count]] = fill_rows(lengths[order[:-count]], max_tokens) + longest.max() + 1
    return rows


def _deal(lengths: np.ndarray, max_tokens: int, count: int, random: np.random.Generator) -> np.ndarray | None:
    """`count` rows that are as even as can be, if they come out within the cap."""
    # Starting from blurred lengths lets the seed decide which items share a row, even if no two are equally long.
    blurred = lengths + random.integers(lengths // 32 + 1)
    rows = level(lengths, np.array(longest_first(blurred.tolist(), count, None)), 1, count, None, None)
    if sums_by(rows, lengths, count).max() <= max_tokens:
        return rows
    if len(lengths) <= SEARCHABLE and (found := search_rows(lengths.tolist(), count, max_tokens, len(lengths))):
        return level(lengths, spread_out(np.array(found), count), 1, count, None, None)
    return None


def _share_rows(lengths: np.ndarray, max_tokens: int, count: int) -> np.ndarray | None:
    """`count` rows for a few more items than that: the shortest share, and each of the others has a row to itself."""
    order = np.argsort(lengths, kind="stable")
    shared = next(bundles(lengths[order].tolist(), len(lengths) - count, max_tokens, len(lengths)), None)
    if shared is None:
        return None
    rows = np.empty_like(order)
    rows[order] = [*shared, *range(max(shared) + 1, count)]
    return rows


def _level_last_rows(lengths: np.ndarray, rows: np.ndarray, dp: int) -> np.ndarray:
    """Even out the emptiest rows, so that no step sets a full row beside a nearly empty one."""
    count = int(rows.max()) + 1
    emptiest = np.argsort(sums_by(rows, lengths, count), kind="stable")[: 2 * dp]
    # The last rows hold what was left over, all of about one length. Rows from all over bring lengths to swap with.
    last = np.union1d(emptiest, np.linspace(0, count - 1, max(8 * dp, _LEVELLED_ROWS), dtype=np.int64))
    items = np.flatnonzero(np.isin(rows, last))
    rows[items] = last[level(lengths[items], np.searchsorted(last, rows[items]), 1, len(last), None, None)]
    return rows
