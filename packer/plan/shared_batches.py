"""--share-prefixes with --batch-size. Within a step, samples with a common start come together."""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

import numpy as np

from packer.arrays import offsets_of, positions_in, stable_order, sums_by
from packer.plan.batches import arrange_batches
from packer.plan.inputs import Items, Layout
from packer.plan.prefixes import before_in
from packer.plan.sharing import Sharing, level_shared
from packer.plan.splitting import split_steps
from packer.plan.swaps import Board, level

_RECUTS = 4


def shared_batches(drawn: Items, step_sizes: np.ndarray) -> Layout | None:
    """Step s has the next `step_sizes[s]` items. None if a step cannot be cut into rows."""
    sharing, settings, dp = Sharing(drawn), drawn.settings, drawn.settings.dp
    # One split heeds only the costs, and the other only what starts alike. Each step goes on from its better one.
    by_cost, by_place = np.empty((2, len(drawn)), np.int64)
    by_cost[sharing.drawn] = split_steps(sharing.alone[1, sharing.drawn], step_sizes, drawn.max_items, settings)
    if settings.method == "best":
        by_cost = level(Board(sharing.alone[1], by_cost, drawn.max_items), dp)
    items, steps = sharing.items, by_cost // dp
    by_place[stable_order(steps)] = positions_in(step_sizes) * dp // step_sizes.repeat(step_sizes)
    by_place += steps * dp
    is_better = _is_lighter(sharing.loads(by_place)[1], sharing.loads(by_cost)[1], dp)
    parts = level_shared(sharing, np.where(is_better[steps], by_place, by_cost))
    if settings.max_tokens is None:
        return items.laid_out(sharing.seats(sharing.loads(parts)[1])[parts])

    singles = Sharing(replace(items.apart(), settings=replace(settings, batch_size=None)))
    owners = np.arange(len(items)).repeat(items.sizes // items.data.width)
    if not (cut := _cut(singles, parts[owners])):  # a rank needs more rows than another has samples
        return arrange_batches(drawn, step_sizes)
    # The cuts repeat prefixes, on some ranks more than on others. So level again, and keep each step's best.
    rows, costs = cut
    other_parts, other_costs = parts, costs
    for turn in range(_RECUTS):
        other_parts = level_shared(sharing, other_parts, other_costs - sharing.loads(other_parts)[1], seed=1 + turn)
        other_rows, other_costs = _cut(singles, other_parts[owners]) or (rows, costs)
        is_better = _is_lighter(other_costs, costs, dp)
        parts = np.where(is_better[steps], other_parts, parts)
        rows = np.where(is_better[steps][owners], other_rows, rows)
        costs = np.where(is_better.repeat(dp), other_costs, costs)
    return singles.items.laid_out(sharing.seats(costs)[parts[owners]], rows)


def _is_lighter(costs: np.ndarray, others: np.ndarray, dp: int) -> np.ndarray:
    """For each step, whether the heaviest of these parts is lighter than the heaviest of the others."""
    return costs.reshape(-1, dp).max(axis=1) < others.reshape(-1, dp).max(axis=1)


def _cut(singles: Sharing, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The row of each sample in its part, and the cost of each part. A cut falls where little is shared."""
    dp, max_tokens = singles.settings.dp, singles.settings.max_tokens
    assert max_tokens
    order, sizes = stable_order(parts), np.bincount(parts)
    saved, starts_row = singles.saved(before_in(parts)[order], order)[0], np.zeros(len(order), bool)
    sums, shared = offsets_of(singles.alone[0, order] - saved).tolist(), saved.tolist()
    for start, end in pairwise(offsets_of(sizes).tolist()):
        starts_row[start] = True
        while (full := bisect_right(sums, sums[start] + max_tokens - shared[start]) - 1) < end:
            start = min(range(full, (start + full) // 2, -1), key=shared.__getitem__)
            starts_row[start] = True
    counts = sums_by(parts[order], starts_row, len(sizes)).reshape(-1, dp).max(axis=1).repeat(dp)
    if (counts > sizes).any():
        return None
    # A rank that needs fewer rows than another cuts again.
    starts_row[np.lexsort([saved, ~starts_row, parts[order]])] = positions_in(sizes) < counts.repeat(sizes)
    rows = np.empty_like(parts)
    rows[order], first_rows = starts_row.cumsum() - 1, offsets_of(counts)[:-1]
    return rows - first_rows[parts], np.add.reduceat(singles.loads(rows)[1], first_rows)
