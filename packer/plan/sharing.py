"""What items cost when they share prefixes, and swaps that even out such parts.

A part holds its items in the order of prefixes.py, and each takes its start from the one before it. So an item's cost
depends on its company, which the swaps of swaps.py cannot know.
"""

import numpy as np

from packer.arrays import offsets_of, ranges_of, sums_by, sums_of
from packer.plan.inputs import Items
from packer.plan.measures import costs_of
from packer.plan.prefixes import Tree, before_in
from packer.plan.swaps import opponents

_ROUNDS = 64
_PATIENCE = 12  # rounds in which a step's heaviest part gets no lighter
_OFFERS = 8  # of each part, in a round
_DRAWS = 4  # for each offer
_EVEN_ENOUGH = 1.002  # a step's heaviest load, over its mean


class Sharing:
    """Items, numbered in the order of their places. Each amount has two lines: the tokens, and the cost."""

    def __init__(self, drawn: Items) -> None:
        prefixes, self.settings = drawn.data.prefixes, drawn.settings
        assert prefixes
        order = np.argsort(prefixes.places[drawn.first_samples])
        self.items = items = drawn[order]
        self.drawn = np.argsort(order)  # the items in the order of the shuffle
        samples, sizes = items.data.stored_ids(items.samples), items.sizes * items.data.width
        self.tree = Tree(prefixes, samples)
        # The numbers in the tree of each item's first and last sample. The item -1 stays -1.
        self.firsts, self.lasts = np.append(offsets_of(sizes)[:-1], -1), np.append(sizes.cumsum() - 1, -1)
        within = self.tree.shared(before_in(np.arange(len(sizes)).repeat(sizes)), np.arange(len(samples)))
        saved = [sums_of(line, sizes) for line in self.amounts(within)]
        self.alone = np.stack([items.lengths, items.costs]) - saved

    def amounts(self, shared: np.ndarray) -> np.ndarray:
        costs = costs_of(shared.ravel(), self.settings.cost, self.settings.hidden_size)
        return np.stack([shared, costs.reshape(shared.shape)])

    def saved(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return self.amounts(self.tree.shared(self.lasts[before], self.firsts[after]))

    def loads(self, parts: np.ndarray, count: int, items: np.ndarray | None = None) -> np.ndarray:
        """Of each of `count` parts. With `items`, which ascend, only those count."""
        items = np.arange(len(parts)) if items is None else items
        own = self.alone[:, items] - self.saved(np.append(items, -1)[before_in(parts[items])], items)
        return np.stack([sums_by(parts[items], line, count) for line in own])


def level_shared(sharing: Sharing, parts: np.ndarray, extra: np.ndarray | int = 0, seed: int = 0) -> np.ndarray:
    """Swap items between the parts of each step. A swap stands only if the true loads bear it out.

    `extra` is what each part costs beyond its items.
    """
    settings, random = sharing.settings, np.random.default_rng(seed)
    dp, count = settings.dp, int(parts.max()) + 1
    loads, stalled = sharing.loads(parts, count) + extra, np.zeros(count // dp, np.int64)
    by_step = loads[1].reshape(-1, dp)  # a view, which follows the swaps
    for turn in range(_ROUNDS if len(parts) > count and settings.method == "best" else 0):
        heaviest, enough = by_step.max(axis=1), _EVEN_ENOUGH * by_step.mean(axis=1)
        active = np.flatnonzero((heaviest > enough) & (stalled < _PATIENCE))
        if not len(active):
            break
        heavy_first = np.argsort(-by_step[active], axis=1, kind="stable") + active[:, None] * dp
        pairs = np.stack([heavy_first[:, places].ravel() for places in opponents(dp, turn)])
        pairs = pairs[:, loads[1, pairs[0]] > enough[pairs[0] // dp]]
        items = np.flatnonzero(np.isin(parts, pairs, kind="table"))
        tried = _swapped(sharing, parts, items, pairs, loads, random)
        new = sharing.loads(tried, count, items) + extra
        tokens, costs = new[:, pairs].max(axis=1)
        better = pairs[:, (costs < loads[1, pairs[0]]) & (tokens <= _cap(sharing))]
        parts = np.where(np.isin(parts, better, kind="table"), tried, parts)
        loads[:, better] = new[:, better]
        stalled = np.where(by_step.max(axis=1) < heaviest, 0, stalled + 1)
    return parts


def _cap(sharing: Sharing) -> float:
    """With --batch-size, a part is cut into rows later."""
    return np.inf if sharing.settings.batch_size else sharing.settings.max_tokens or np.inf


def _swapped(
    sharing: Sharing,
    parts: np.ndarray,
    items: np.ndarray,
    pairs: np.ndarray,
    loads: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """The parts after the most promising swap of each pair. `pairs` has a line of givers and one of takers.

    Both sides offer runs of equally many neighbours, since one item alone would leave its prefix behind.
    """
    count, sides = len(parts), pairs[..., None]
    keys = np.sort(parts[items] * count + items)
    # The items part by part, and -1 for the places before the first and after the last.
    listed, its_parts = np.append(keys % count, -1), np.append(keys // count, -1)
    starts, ends = np.searchsorted(keys, [sides * count, (sides + 1) * count])
    saved = sharing.saved(np.where(np.roll(its_parts, 1) == its_parts, np.roll(listed, 1), -1), listed)
    sums = (sharing.alone[:, listed] - saved).cumsum(axis=1)
    # Of a few lengths at random, and then of a few runs, it takes what shares least with the items that stay.
    drawn = np.minimum(random.geometric(1 / 3, (_DRAWS, *starts[0].shape)), (ends - starts).min(axis=0))
    run = np.choose(saved[0, starts + drawn[:, None]].sum(axis=1).argmin(axis=0), drawn)
    drawn = random.integers(starts, ends - run + 1, (_DRAWS, *pairs.shape, _OFFERS))
    at = np.choose((saved[0, drawn] + saved[0, drawn + run]).argmin(axis=0), drawn)
    firsts, lasts = listed[at], listed[at + run - 1]
    alone = sharing.alone[:, firsts] + sums[:, at + run - 1] - sums[:, at]

    def added_to(part: np.ndarray) -> np.ndarray:
        near = np.searchsorted(keys, part * count + [firsts, lasts + 1])
        near[0] -= 1
        before, after = np.where(its_parts[near] == part, listed[near], -1)
        return alone - sharing.saved(before, firsts) - sharing.saved(lasts, after) + sharing.saved(before, after)

    here, there, runs = added_to(sides), added_to(sides[::-1]), np.broadcast_to(run, at.shape).copy()
    if not sharing.settings.batch_size:  # the taker may give nothing in return
        runs[1, :, 0], here[:, 1, :, 0], there[:, 1, :, 0] = 0, 0, 0
    without = loads[:, sides] - here
    givers = without[:, 0, :, :, None] + there[:, 1, :, None, :]
    takers = without[:, 1, :, None, :] + there[:, 0, :, :, None]
    tokens, costs = np.maximum(givers, takers).reshape(2, -1, _OFFERS**2)
    best = np.where(tokens <= _cap(sharing), costs, np.inf).argmin(axis=1)
    chosen = np.arange(2)[:, None], np.arange(len(best)), np.divmod(best, _OFFERS)
    swapped, runs = parts.copy(), runs[chosen].ravel()
    swapped[listed[ranges_of(at[chosen].ravel(), runs)]] = pairs[::-1].repeat(runs)
    return swapped
