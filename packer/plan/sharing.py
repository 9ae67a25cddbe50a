"""What items cost when they share prefixes, and swaps that even out such parts.

A part holds its items in the order of prefixes.py, and each takes its start from the one before it. So an item's cost
depends on its company, which the swaps of swaps.py cannot know.
"""

import numpy as np

from packer.arrays import ranges_of, sums_by, sums_of
from packer.plan.inputs import Items
from packer.plan.measures import costs_of
from packer.plan.prefixes import Tree, before_in
from packer.plan.swaps import Board, rounds
from packer.plan.totals import assign_ranks

_PATIENCE = 8
_OFFERS = 8  # of each part in a round, for each length of a run
_DRAWS = 3  # for each offer
# A round with few pairs costs little, and tries several lengths. That lowers the idle of small plans by a third.
_PAIRS_A_ROUND, _MOST_LENGTHS = 256, 4
_EVEN_ENOUGH = 1.002  # a step's heaviest load, over its mean


class Sharing:
    """Items, numbered in the order of their places.

    Each amount has two lines: the size, and the cost. The size is what a part's cap counts: samples or tokens.
    """

    def __init__(self, drawn: Items) -> None:
        prefixes, self.settings = drawn.data.prefixes, drawn.settings
        assert prefixes
        order = np.argsort(prefixes.places[drawn.first_samples])
        self.items = items = drawn[order]
        self.drawn = np.argsort(order)  # the items in the order of the shuffle
        self.tree = Tree(prefixes, items.samples)
        # The numbers in the tree of each item's first and last sample. The item -1 stays -1.
        self.firsts, self.lasts = np.append(items.starts, -1), np.append(items.sizes.cumsum() - 1, -1)
        within = self.tree.shared_in(np.arange(len(items)).repeat(items.sizes))
        saved = [sums_of(line, items.sizes) for line in self.amounts(within)]
        self.alone = np.stack([items.sizes if self.settings.batch_size else items.lengths, items.costs]) - saved

    def amounts(self, shared: np.ndarray) -> np.ndarray:
        costs = costs_of(shared.ravel(), self.settings.cost, self.settings.hidden_size)
        return np.stack([0 * shared if self.settings.batch_size else shared, costs.reshape(shared.shape)])

    def saved(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return self.amounts(self.tree.shared(self.lasts[before], self.firsts[after]))

    def loads(self, parts: np.ndarray, count: int = 0) -> np.ndarray:
        """Of each part, or of `count` parts. An item whose part is -1 does not count."""
        items = np.flatnonzero(parts >= 0)
        own = self.alone[:, items] - self.saved(np.append(items, -1)[before_in(parts[items])], items)
        return np.stack([sums_by(parts[items], line, count or parts.max() + 1) for line in own])

    def seats(self, costs: np.ndarray) -> np.ndarray:
        """For parts of these costs, the new number of each. Whole parts change seats, so that the totals are even."""
        no_swaps = np.zeros(len(costs) // self.settings.dp, np.int64)
        return assign_ranks(Board(costs, np.arange(len(costs)), 1), self.settings, no_swaps)


def level_shared(sharing: Sharing, parts: np.ndarray, extra: np.ndarray | int = 0, seed: int = 0) -> np.ndarray:
    """Swap items between the parts of each step. `extra` is what each part costs beyond its items."""
    settings, count, random = sharing.settings, int(parts.max()) + 1, np.random.default_rng(seed)
    if len(parts) == count or settings.method != "best":
        return parts
    loads, cap = sharing.loads(parts), settings.batch_size or settings.max_tokens or 0
    loads[1] += extra
    by_step = loads[1].reshape(-1, settings.dp)  # a view, which follows the swaps
    for pairs in rounds(by_step, lambda loads: loads.max(axis=1) > _EVEN_ENOUGH * loads.mean(axis=1), _PATIENCE):
        pairs = pairs[:, loads[1, pairs[0]] > _EVEN_ENOUGH * by_step.mean(axis=1)[pairs[0] // settings.dp]]
        tried = _swapped(sharing, np.where(np.isin(parts, pairs, kind="table"), parts, -1), pairs, loads, cap, random)
        # A swap stands only if the true loads bear it out.
        new = sharing.loads(tried, count)
        new[1] += extra
        sizes, costs = new[:, pairs]
        better = pairs[:, ((costs < loads[1, pairs[0]]) & (sizes > 0) & (sizes <= cap)).all(axis=0)]
        parts = np.where(np.isin(parts, better, kind="table"), tried, parts)
        loads[:, better] = new[:, better]
    return parts


def _swapped(
    sharing: Sharing, parts: np.ndarray, pairs: np.ndarray, loads: np.ndarray, cap: int, random: np.random.Generator
) -> np.ndarray:
    """The parts after the most promising swap of each pair. `pairs` has a line of givers and one of takers.

    Both sides offer runs of neighbours, since one item alone would leave its prefix behind.
    """
    count, sides, items = len(parts), pairs[..., None], np.flatnonzero(parts >= 0)
    keys = np.sort(parts[items] * count + items)
    # The items part by part, and -1 for the places before the first and after the last.
    listed, its_parts = np.append(keys % count, -1), np.append(keys // count, -1)
    starts, ends = np.searchsorted(keys, [sides * count, (sides + 1) * count])
    saved = sharing.saved(np.where(np.roll(its_parts, 1) == its_parts, np.roll(listed, 1), -1), listed)
    sums = (sharing.alone[:, listed] - saved).cumsum(axis=1)
    at, runs = _offers(starts, ends, saved[1], random)
    firsts, lasts = listed[at], listed[at + runs - 1]
    alone = sharing.alone[:, firsts] + sums[:, at + runs - 1] - sums[:, at]

    def saved_in(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What each offer would save in this part, and the places of its two neighbours there."""
        near = np.searchsorted(keys, part * count + [firsts, lasts + 1])
        near[0] -= 1
        before, after = np.where(its_parts[near] == part, listed[near], -1)
        return sharing.saved(before, firsts) + sharing.saved(lasts, after) - sharing.saved(before, after), near

    (saved_here, _), (saved_there, near) = saved_in(sides), saved_in(sides[::-1])
    runs[1, :, 0] = 0  # the taker may give nothing in return
    alone[:, 1, :, 0] = saved_here[:, 1, :, 0] = saved_there[:, 1, :, 0] = 0
    # From here on, the last two axes are the offer that leaves a part, and the offer that joins it.
    joining, gain = alone[:, ::-1, :, None], saved_there[:, ::-1, :, None]
    # If its neighbour is the one that leaves, the newcomer is sure to save only what that one did.
    meets = (near[1, ::-1, :, None] >= at[..., None]) & (near[0, ::-1, :, None] < (at + runs)[..., None])
    gain = np.where(meets, np.minimum(gain, saved_here[..., None]), gain)
    new = (loads[:, sides] - alone + saved_here)[..., None] + joining - gain
    sizes, costs = np.maximum(new[:, 0], new[:, 1].swapaxes(2, 3)).reshape(2, -1, at.shape[2] ** 2)
    best = np.where(sizes <= cap, costs, np.inf).argmin(axis=1)
    chosen = np.arange(2)[:, None], np.arange(len(best)), np.divmod(best, at.shape[2])
    swapped, runs = parts.copy(), runs[chosen].ravel()
    swapped[listed[ranges_of(at[chosen].ravel(), runs)]] = pairs[::-1].repeat(runs)
    return swapped


def _offers(
    starts: np.ndarray, ends: np.ndarray, saved: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts, and its length, with the shape (side, pair, offer). Both sides take the same lengths.

    Of a few lengths at random, and then of a few runs, those win that share least with the items that stay.
    """
    pairs = starts.shape[1]
    lengths = int(np.clip(_PAIRS_A_ROUND // max(1, pairs), 1, _MOST_LENGTHS))
    drawn = np.minimum(random.geometric(1 / 3, (_DRAWS, 1, pairs, lengths)), (ends - starts).min(axis=0))
    runs = np.choose(saved[starts + drawn].sum(axis=1).argmin(axis=0), drawn).repeat(2, axis=0).repeat(_OFFERS, axis=2)
    drawn = random.integers(starts, ends - runs + 1, (_DRAWS, *runs.shape))
    return np.choose((saved[drawn] + saved[drawn + runs]).argmin(axis=0), drawn), runs
