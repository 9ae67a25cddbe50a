"""Arrange steps that have been drawn: give each item a rank, and each sample a row.

With both caps, each part is cut into rows, as few as possible and equally many on every rank of a step. With
--max-tokens 10, a rank that has 7 6 3 2 needs two rows, 7+2 and 6+3. If another rank of the step has 6 6 6 1, it needs
three. Then the first gets three too: 7, 6 and 3+2.
"""

import numpy as np

from packer.arrays import divide_up, ranges_of, slices_of, stable_order, sums_by
from packer.plan.inputs import Items, Layout
from packer.plan.measures import heaviest_parts, token_cost
from packer.plan.splitting import Split, deal_evenly, split_steps
from packer.plan.swaps import Board, Cap, level
from packer.plan.totals import Leeway, assign_ranks


def arrange_rows(items: Items, parts: np.ndarray) -> Layout:
    """For --max-tokens alone, where the draw has made each part one row."""
    settings, count = items.settings, int(parts.max()) + 1
    assert settings.max_tokens
    dp, steps, max_tokens = settings.dp, count // settings.dp, min(settings.max_tokens, int(items.lengths.sum()))
    # By tokens, a swap that raises no step's heaviest row keeps the cap by itself.
    cap = None if settings.cost == "tokens" else Cap(items.lengths, max_tokens)
    leeway = None
    if settings.method == "best":
        parts = level(items.costs, parts, steps, dp, None, cap)
        heaviest = heaviest_parts(parts, items.costs, steps, dp)
        to_pass = np.full_like(heaviest, max_tokens) if settings.cost == "tokens" else heaviest
        half_a_percent_more = heaviest + heaviest // 200 + 1
        leeway = Leeway(np.minimum(to_pass, half_a_percent_more), to_pass, token_cost(settings), across_steps=True)
    parts = assign_ranks(Board(items.costs, parts, count, None, cap), dp, leeway)
    return Layout(items, parts, np.zeros_like(items.samples))


def arrange_batches(items: Items, step_sizes: np.ndarray) -> Layout | None:
    """For --batch-size: step s has the next `step_sizes[s]` items. None if a step cannot be cut into rows."""
    settings, dp = items.settings, items.settings.dp
    assert settings.batch_size
    max_items = min(settings.batch_size // items.batch_share, len(items))
    split = split_steps(items.costs, step_sizes, dp, max_items, settings.method)
    if layout := _seated_and_cut(items, split, max_items):
        return layout
    # In a short step, a rank may need more rows than another has samples.
    for step, own in list(enumerate(slices_of(step_sizes)))[-2:]:
        split.parts[own] = step * dp + _split_by_count(items[own], max_items)
        split.ceilings[step] = 0  # a swap for the sake of the totals could undo that
    return _seated_and_cut(items, split, max_items)


def _split_by_count(items: Items, max_items: int) -> np.ndarray:
    """Equally many items for each rank of one step. Where that leaves a rest, two short ones count as one."""
    dp, extra = items.settings.dp, len(items) % items.settings.dp
    bundles = np.empty(len(items), np.int64)
    bundles[stable_order(items.lengths)] = [*range(extra), *reversed(range(extra)), *range(extra, len(items) - extra)]
    costs = sums_by(bundles, items.costs, len(items) - extra)
    in_turn = np.arange(len(costs)) % dp
    return level(costs, in_turn, 1, dp, len(costs) // dp, Cap(np.bincount(bundles), max_items))[bundles]


def _seated_and_cut(items: Items, split: Split, max_items: int) -> Layout | None:
    settings = items.settings
    leeway = None
    if settings.method == "best":
        # `packer check` limits the spread only of a plan by tokens. To pass, it may raise any step that can change.
        unlimited = np.where(split.ceilings > 0, items.costs.sum(), 0)
        to_pass = unlimited if settings.cost == "tokens" else split.ceilings
        leeway = Leeway(split.ceilings, to_pass, token_cost(settings), across_steps=False)
    board = Board(items.costs, split.parts, len(split.ceilings) * settings.dp, max_items)
    parts = assign_ranks(board, settings.dp, leeway)
    if settings.max_tokens is None:
        return Layout(items, parts, np.zeros_like(items.samples))
    rows = _cut(items.sample_lengths, parts.repeat(items.sizes), settings.dp, settings.max_tokens)
    return None if rows is None else Layout(items, parts, rows)


def _cut(lengths: np.ndarray, parts: np.ndarray, dp: int, max_tokens: int) -> np.ndarray | None:
    """Each sample's row within its part. A step starts at its lower bound, and gets more rows until all parts fit."""
    max_tokens = min(max_tokens, int(lengths.sum()))
    by_part, sizes = stable_order(parts), np.bincount(parts)
    starts = sizes.cumsum() - sizes
    by_tokens = divide_up(sums_by(parts, lengths, len(sizes)), max_tokens)
    by_halves = np.bincount(parts[lengths > max_tokens // 2], minlength=len(sizes))
    counts = np.maximum(by_tokens, by_halves).reshape(-1, dp).max(axis=1)
    most = sizes.reshape(-1, dp).min(axis=1)  # no row may be empty
    rows, is_cut = np.zeros_like(parts), np.zeros(len(counts), bool)
    while not is_cut.all():
        if (counts > most).any():
            return None
        count = int(counts[~is_cut].min())
        steps = np.flatnonzero(~is_cut & (counts == count))
        tried = ranges_of(steps * dp, np.full(len(steps), dp))
        samples = by_part[ranges_of(starts[tried], sizes[tried])]
        dealt = deal_evenly(lengths[samples], sizes[tried], count, max_tokens)
        rows[samples] = dealt % count
        is_cut[steps] = heaviest_parts(dealt, lengths[samples], len(steps), dp * count) <= max_tokens
        failed = steps[~is_cut[steps]]
        counts[failed] += np.clip(most[failed] - count, 1, 1 + count // 128)  # larger strides, where rows are many
    return rows
