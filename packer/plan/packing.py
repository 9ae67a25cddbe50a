"""For --max-tokens alone: pack the items into rows, and the rows into steps. Each row is a part.

1. Fill rows as tightly as can be, and round their number up to a multiple of `dp`.
2. If the items also fit into that many rows, or fewer, when dealt evenly, take those rows instead.
3. Rows of like cost share a step, and the steps are shuffled.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import cache

import numpy as np

from packer.arrays import divide_up, places_in, stable_order, sums_by
from packer.options import Planning
from packer.plan.measures import fewest_rows, heaviest_parts
from packer.plan.splitting import longest_first
from packer.plan.swaps import Board, Cap, level
from packer.plan.totals import assign_ranks

# Dealing is slow, so it is tried only on this few items, or if a row has this many, when it nearly always fits.
_FEW_ITEMS = 50_000
_ITEMS_A_ROW = 8
_TIGHT_ENOUGH = 1.001  # rows, over their lower bound, if there are more items
_LONGEST_SHARES = (0.005, 0.01, 0.015, 0.02)
_LEVELLED_ROWS = 1024
_OFFERS = 16  # the lengths that are tried as a row's last but one


def pack(
    lengths: np.ndarray, costs: np.ndarray, settings: Planning, only_full_steps: bool, random: np.random.Generator
) -> np.ndarray | None:
    """The part of each item, or -1 if it is left over. None if too few can share a row to fill the last step."""
    assert settings.max_tokens
    dp, max_tokens = settings.dp, min(settings.max_tokens, int(lengths.sum()))
    rows = _pack_rows(lengths, max_tokens, 1 if only_full_steps else dp, random)
    if rows is None:
        return None
    kept = ~np.isin(rows, _lightest_first(rows, lengths)[: _count(rows) % dp])
    parts = np.full(len(rows), -1)
    if kept.any():
        lengths, costs = lengths[kept], costs[kept]
        rows = _level_emptiest_rows(lengths, np.unique(rows[kept], return_inverse=True)[1], dp)
        rows = random.permutation(_count(rows))[rows]  # so that the seed breaks ties
        row_of_part = random.permutation(_lightest_first(rows, costs).reshape(-1, dp)).ravel()
        board = Board(costs, np.argsort(row_of_part)[rows], cap=Cap(lengths, max_tokens))
        heaviest = heaviest_parts(level(board, dp) if settings.method == "best" else board.parts(), costs, dp)
        ceilings = np.maximum(heaviest, np.minimum(heaviest + heaviest // 200 + 1, max_tokens))
        parts[kept] = assign_ranks(board, settings, ceilings)
    return parts


def _pack_rows(lengths: np.ndarray, max_tokens: int, dp: int, random: np.random.Generator) -> np.ndarray | None:
    """The row of each item: few rows, none empty, and a multiple of `dp`. None if there is no such packing."""
    fewest = divide_up(fewest_rows(lengths, max_tokens), dp) * dp
    rows, has_few = _fill_rows(lengths, max_tokens), len(lengths) <= _FEW_ITEMS
    for share in _LONGEST_SHARES:
        if (pairs := int(share * len(lengths)) // 2) and _count(rows) > fewest * (1 if has_few else _TIGHT_ENOUGH):
            rows = min(rows, _longest_apart(lengths, max_tokens, 2 * pairs), key=_count)
    most = divide_up(_count(rows), dp) * dp

    @cache
    def dealt(count: int) -> np.ndarray:
        # Starting from blurred lengths lets the seed decide which items share a row, even if no two are equally long.
        blurred = lengths + random.integers(lengths // 32 + 1)
        return level(Board(lengths, np.array(longest_first(blurred.tolist(), count))), count)

    def fits(count: int) -> bool:
        return sums_by(dealt(count), lengths, count).max() <= max_tokens

    # Dealt rows are the best: they are even, and each mixes long and short items. Bisect for the fewest that fit.
    counts = range(fewest if has_few else most, min(most, len(lengths)) + 1, dp)
    if counts and (has_few or len(lengths) >= _ITEMS_A_ROW * most) and fits(counts[-1]):
        return dealt(counts[bisect_left(counts, True, key=fits)])
    return fill_empty_rows(rows, most) if most <= len(lengths) else None


def fill_empty_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Give each of the new rows up to `count` an item from a row that has several. The last rows are the least full."""
    spare = np.flatnonzero(places_in(rows) > 0)
    new_rows = np.arange(_count(rows), count)
    rows[spare[np.argsort(-rows[spare], kind="stable")][: len(new_rows)]] = new_rows
    return rows


def _level_emptiest_rows(lengths: np.ndarray, rows: np.ndarray, dp: int) -> np.ndarray:
    """Even out the emptiest rows, so that no step sets a full row beside a nearly empty one."""
    # Those hold what was left over, all of about one length. Rows from all over bring other lengths to swap with.
    from_all_over = np.linspace(0, _count(rows) - 1, max(8 * dp, _LEVELLED_ROWS), dtype=np.int64)
    chosen = np.union1d(_lightest_first(rows, lengths)[: 2 * dp], from_all_over)
    items = np.flatnonzero(np.isin(rows, chosen))
    rows[items] = chosen[level(Board(lengths[items], np.searchsorted(chosen, rows[items])), len(chosen))]
    return rows


def _count(rows: np.ndarray) -> int:
    return int(rows.max()) + 1


def _lightest_first(rows: np.ndarray, costs: np.ndarray) -> np.ndarray:
    return np.argsort(sums_by(rows, costs, _count(rows)), kind="stable")


def _longest_apart(lengths: np.ndarray, max_tokens: int, count: int) -> np.ndarray:
    """The longest items share rows. That wastes a little space, and spares short items for those of middle length."""
    others, longest = np.split(stable_order(lengths), [-count])
    rows = np.empty(len(lengths), np.int64)
    rows[longest] = _fill_rows(lengths[longest], max_tokens)
    rows[others] = _count(rows[longest]) + _fill_rows(lengths[others], max_tokens)
    return rows


def _fill_rows(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """Fill one row after another from the lengths that are left. Items of one length are used in order."""
    counts = Counter(lengths.tolist())
    stock, used, sizes = sorted(counts), list[int](), list[int]()  # `used` has the lengths of all rows, end to end

    def take(length: int, times: int) -> None:
        counts[length] -= times
        if times and not counts[length]:
            del stock[bisect_left(stock, length)]

    while stock:
        row, space = list[int](), max_tokens
        while stock and stock[0] <= space:
            row.append(_next_length(stock, counts, space) if row else stock[-1])
            take(row[-1], 1)
            space -= row[-1]
        # A row that is good once is good as long as its lengths last, so the work grows with the distinct lengths.
        needs = Counter(row)
        again = min(counts[length] // need for length, need in needs.items())
        for length, need in needs.items():
            take(length, need * again)
        used += row * (1 + again)
        sizes += [len(row)] * (1 + again)
    # Sorted by length, the items and the used lengths line up.
    rows = np.empty(len(lengths), np.int64)
    rows[stable_order(lengths)] = np.arange(len(sizes)).repeat(sizes)[stable_order(np.array(used))]
    return rows


def _next_length(stock: list[int], counts: Counter[int], space: int) -> int:
    """The longest that fits, since short ones fit anywhere. Near the end of a row, one of the two that fill it best."""
    best = filled = stock[bisect_right(stock, space) - 1]
    if space <= 2 * stock[-1]:
        offers = range(bisect_left(stock, space // 2), bisect_right(stock, space - stock[0]))
        for at in offers[:: -1 - len(offers) // _OFFERS]:
            if filled == space:
                break
            other = bisect_right(stock, space - stock[at]) - 1
            if stock[at] + stock[other] > filled and (other != at or counts[stock[at]] > 1):
                best, filled = stock[at], stock[at] + stock[other]
    return best
