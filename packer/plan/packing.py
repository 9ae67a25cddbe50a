"""Draw the steps for --max-tokens alone: pack the items into rows, and the rows into steps. Each row is a part.

1. Fill rows as tightly as can be, and round their number up to a multiple of `dp`.
2. If the items also fit into that many rows, or fewer, when dealt evenly, take those rows instead.
3. Rows of like cost share a step, and the steps are shuffled.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np

from packer.arrays import divide_up, places_in, stable_order, sums_by
from packer.plan.inputs import Items
from packer.plan.measures import fewest_rows
from packer.plan.splitting import longest_first
from packer.plan.swaps import level

# Up to this many items, the slower ways are tried too. With more, lengths repeat enough for subset sum alone.
_FEW_ITEMS = 50_000
# With this many items to a row, dealing them evenly nearly always stays within the cap.
_ITEMS_A_ROW = 8
# Rounded lengths are so coarse that about this many items share each.
_ITEMS_A_LENGTH = 8
_LONGEST_SHARES = (0.005, 0.01, 0.02)
_LEVELLED_ROWS = 1024
# Lengths offered to one subset sum. Any length may close a row, so a few of them reach nearly every sum.
_OFFERS = 32
# A row takes long items without a search, until it has space for only about this many more.
_SEARCHED_ITEMS = 3


def draw_rows(items: Items, only_full_steps: bool, random: np.random.Generator) -> tuple[Items, np.ndarray] | None:
    """The items that are kept, and the part of each. None if too few of them can share a row to fill the last step."""
    assert items.settings.max_tokens
    dp, max_tokens = items.settings.dp, min(items.settings.max_tokens, int(items.lengths.sum()))
    rows = _pack_rows(items.lengths, max_tokens, 1 if only_full_steps else dp, random)
    if rows is None:
        return None
    if left_over := _count(rows) % dp:
        kept = np.flatnonzero(~np.isin(rows, _emptiest_first(rows, items.lengths)[:left_over]))
        items = items[kept]
        _, rows = np.unique(rows[kept], return_inverse=True)  # numbered from 0 again
    if not len(items):
        return items, rows
    return items, _rows_to_parts(_level_emptiest_rows(items.lengths, rows, dp), items.costs, dp, random)


def _pack_rows(lengths: np.ndarray, max_tokens: int, dp: int, random: np.random.Generator) -> np.ndarray | None:
    """The row of each item: few rows, none empty, and a multiple of `dp`. None if there is no such packing."""
    fewest_steps = divide_up(fewest_rows(lengths, max_tokens), dp)
    rows = _tight_rows(lengths, max_tokens, fewest_steps * dp)
    steps = divide_up(_count(rows), dp)

    # Dealt rows are the best: they are even, and each mixes long and short items. Bisect for the fewest that fit.
    has_few_items = len(lengths) <= _FEW_ITEMS
    dealt = None
    while has_few_items and fewest_steps < steps:
        middle = (fewest_steps + steps) // 2
        fewer = _deal(lengths, max_tokens, middle * dp, random)
        if fewer is None:
            fewest_steps = middle + 1
        else:
            dealt, steps = fewer, middle
    if steps * dp > len(lengths):  # too few items to give each of those rows one
        return None
    if dealt is None and (has_few_items or len(lengths) >= _ITEMS_A_ROW * steps * dp):
        dealt = _deal(lengths, max_tokens, steps * dp, random)
    return fill_empty_rows(rows, steps * dp) if dealt is None else dealt


def _tight_rows(lengths: np.ndarray, max_tokens: int, good_enough: int) -> np.ndarray:
    """The packing with the fewest rows of several, which are tried until one has at most `good_enough`."""
    rows = _fill_rows(lengths, max_tokens)
    if len(lengths) <= _FEW_ITEMS and _count(rows) > good_enough:
        # Where lengths seldom repeat, exact sums use up the short items too soon. Rounding makes them repeat.
        grain = min(max_tokens, _ITEMS_A_LENGTH * int(np.ptp(lengths)) // len(lengths) + 1)
        if grain > 1:
            max_grains = max_tokens // grain
            grains = np.minimum(divide_up(lengths, grain), max_grains)
            rows = min(rows, _fill_rows(grains, max_grains), key=_count)
    for share in _LONGEST_SHARES:
        pairs = int(share * len(lengths)) // 2
        if pairs and _count(rows) > good_enough:
            rows = min(rows, _longest_apart(lengths, max_tokens, 2 * pairs), key=_count)
    return rows


def _longest_apart(lengths: np.ndarray, max_tokens: int, count: int) -> np.ndarray:
    """The longest items share rows. That wastes a little space, and spares short items for those of middle length."""
    others, longest = np.split(stable_order(lengths), [-count])
    rows = np.empty(len(lengths), np.int64)
    rows[longest] = _fill_rows(lengths[longest], max_tokens)
    rows[others] = _count(rows[longest]) + _fill_rows(lengths[others], max_tokens)
    return rows


def _deal(lengths: np.ndarray, max_tokens: int, count: int, random: np.random.Generator) -> np.ndarray | None:
    """`count` rows that are as even as can be, if they come out within the cap."""
    # Starting from blurred lengths lets the seed decide which items share a row, even if no two are equally long.
    blurred = lengths + random.integers(lengths // 32 + 1)
    rows = _level_rows(lengths, np.array(longest_first(blurred.tolist(), count, None)), count)
    return rows if sums_by(rows, lengths, count).max() <= max_tokens else None


def fill_empty_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Give each of the new rows up to `count` an item from a row that has several. The last rows are the least full."""
    spare = np.flatnonzero(places_in(rows) > 0)
    new_rows = np.arange(_count(rows), count)
    rows[spare[np.argsort(-rows[spare], kind="stable")][: len(new_rows)]] = new_rows
    return rows


def _level_emptiest_rows(lengths: np.ndarray, rows: np.ndarray, dp: int) -> np.ndarray:
    """Even out the emptiest rows, so that no step sets a full row beside a nearly empty one."""
    emptiest = _emptiest_first(rows, lengths)[: 2 * dp]
    # Those hold what was left over, all of about one length. Rows from all over bring other lengths to swap with.
    from_all_over = np.linspace(0, _count(rows) - 1, max(8 * dp, _LEVELLED_ROWS), dtype=np.int64)
    chosen = np.union1d(emptiest, from_all_over)
    items = np.flatnonzero(np.isin(rows, chosen))
    among_chosen = np.searchsorted(chosen, rows[items])
    rows[items] = chosen[_level_rows(lengths[items], among_chosen, len(chosen))]
    return rows


def _rows_to_parts(rows: np.ndarray, costs: np.ndarray, dp: int, random: np.random.Generator) -> np.ndarray:
    """The part of each item. Rows of like cost share a step, and the steps are shuffled."""
    row_costs = sums_by(rows, costs, _count(rows))
    shuffled = random.permutation(len(row_costs))  # so that the seed breaks ties
    by_cost = shuffled[np.argsort(row_costs[shuffled], kind="stable")]
    row_of_part = random.permutation(by_cost.reshape(-1, dp)).ravel()
    part_of_row = np.argsort(row_of_part, kind="stable")
    return part_of_row[rows]


def _count(rows: np.ndarray) -> int:
    return int(rows.max()) + 1


def _emptiest_first(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.argsort(sums_by(rows, lengths, _count(rows)), kind="stable")


def _level_rows(lengths: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Swap items between all the rows, as if they were the parts of one step."""
    return level(lengths, rows, steps=1, dp=count, max_items=None, cap=None)


def _fill_rows(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """Fill one row after another by subset sum over the lengths left. Items of one length are used in order."""
    stock = _Stock(lengths)
    used: list[int] = []  # the lengths of all rows, end to end
    sizes: list[int] = []
    while stock.lengths:
        row = stock.fullest_row(max_tokens)
        # A row that is good once is good as long as its lengths last, so the work grows with the distinct lengths.
        times = stock.take(row)
        used += row * times
        sizes += [len(row)] * times
    # Sorted by length, the items and the used lengths line up.
    row_of_used = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.empty(len(lengths), np.int64)
    rows[np.argsort(lengths, kind="stable")] = row_of_used[np.argsort(used, kind="stable")]
    return rows


class _Stock:
    """The lengths that are in no row yet.

    A row is found by subset sum, with a set of sums held as the bits of an int. To fill a space of 10:

        sums that can be reached    {0}
        with an item of 6           {0, 6}          sums |= sums << 6
        and one of 3                {0, 3, 6, 9}    sums |= sums << 3

    If an item of 4 is in stock, the sum 6 is one item short of a full row, and the search ends there.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.counts = Counter(lengths.tolist())
        self.lengths = sorted(self.counts)
        self.longest = self.lengths[-1]
        # Bit (longest - length) is set for each length in stock, and for 0, which stands for no item.
        # The bits run backwards so that one shift turns them into the set of (space - length).
        self.bits = sum(1 << (self.longest - length) for length in [0, *self.lengths])

    def take(self, row: list[int]) -> int:
        """Take out as many rows like this one as there are, and return their number."""
        needs = Counter(row)
        times = min(self.counts[length] // need for length, need in needs.items())
        for length, need in needs.items():
            self.counts[length] -= need * times
            if not self.counts[length]:
                del self.lengths[bisect_left(self.lengths, length)]
                self.bits ^= 1 << (self.longest - length)
        return times

    def fullest_row(self, space: int) -> list[int]:
        """The longest item, and others that leave little or no space. Long items go first: short ones fit anywhere."""
        row: list[int] = []
        claimed: dict[int, int] = {}  # how many of each length the row has, or has been offered
        unclaimed_bits = self.bits
        for length in reversed(self.lengths):
            wanted = max(space // length - _SEARCHED_ITEMS, 0 if row else 1)
            copies = min(self.counts[length], wanted)
            row += [length] * copies
            space -= length * copies
            claimed[length] = copies
            if copies < self.counts[length]:
                return row + self._subset_sum(space, claimed, unclaimed_bits)
            unclaimed_bits ^= 1 << (self.longest - length)
        return row

    def _subset_sum(self, space: int, claimed: dict[int, int], unclaimed_bits: int) -> list[int]:
        """Unclaimed lengths that fill `space`, or nearly."""
        # The sums that one more item, or none, brings to exactly `space`.
        closing_sums = (unclaimed_bits << space) >> self.longest
        up_to_space = (1 << (space + 1)) - 1
        sums = 1
        trail = []
        offers = self._offers(space, claimed)
        while not sums & closing_sums:
            length, is_item = next(offers)
            trail.append((length, is_item, sums))
            sums |= (sums << length) & up_to_space
            if is_item and claimed[length] == self.counts[length]:
                closing_sums ^= 1 << (space - length)  # no item of this length is left to close the row

        total = (sums & closing_sums).bit_length() - 1
        chosen = [space - total] if total < space else []
        # An offer is part of the total if the total could not be reached before it.
        for length, is_item, sums_before in reversed(trail):
            if not (sums_before >> total) & 1:
                total -= length
                if is_item:
                    chosen.append(length)
        return chosen

    def _offers(self, space: int, claimed: dict[int, int]) -> Iterator[tuple[int, bool]]:
        """Lengths to add to the sums, and whether each is an item: items, long first, and then ever wider gaps."""
        end = bisect_right(self.lengths, space - self.lengths[0])
        stride = end // _OFFERS + 1
        for at in range(end - 1, -1, -stride):
            length = self.lengths[at]
            unclaimed = self.counts[length] - claimed.get(length, 0)
            for _ in range(min(unclaimed, space // length, _OFFERS)):
                claimed[length] = claimed.get(length, 0) + 1
                yield length, True
        for power in range(space.bit_length()):
            yield 1 << power, False
