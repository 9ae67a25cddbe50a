"""For --batch-size: the items fill the steps in order, and each step is split between the ranks.

With both caps, each part is cut into rows, as few as possible and equally many on every rank of a step. With
--max-tokens 10, a rank that has 7 6 3 2 needs two rows, 7+2 and 6+3. If another rank of the step has 6 6 6 1, it needs
three. Then the first gets three too: 7, 6 and 3+2.
"""

from collections.abc import Iterator

import numpy as np

from packer.arrays import divide_up, offsets_of, ranges_of, slices_of, stable_order, sums_by
from packer.plan.inputs import Items, Layout
from packer.plan.measures import heaviest_parts
from packer.plan.splitting import longest_first, split_each, split_steps
from packer.plan.swaps import Board, Cap, level
from packer.plan.totals import assign_ranks


def draw_batches(items: Items, only_full_steps: bool, first_dp: int | None) -> Iterator[tuple[Items, np.ndarray]]:
    """The items in order, and the size of each step. A later draw is for when the earlier cannot be arranged."""
    dp, count = items.settings.dp, len(items)
    full_step = dp * items.max_items
    if only_full_steps:
        yield items[: count - count % full_step], np.full(count // full_step, full_step)
        return
    for ranks in dict.fromkeys([first_dp or dp, dp]):
        # The last two steps share a short tail. Only the last may leave a rest when divided by the ranks.
        sizes = np.full(divide_up(count, full_step), full_step)
        if len(sizes) > 1:
            sizes[-2] = divide_up((count - sizes[:-2].sum()) // ranks, 2) * ranks
        sizes[-1] = count - sizes[:-1].sum()
        if sizes.min() >= dp:
            yield items, sizes
    if sizes.min() >= dp:
        # Some ranks have one item more in the last step, which has to share a row. The shortest are best at that.
        is_short = np.zeros(count, bool)
        is_short[stable_order(items.lengths)[: 2 * (count % dp)]] = True
        yield items[stable_order(is_short)], sizes


def arrange_batches(items: Items, step_sizes: np.ndarray) -> Layout | None:
    """Step s has the next `step_sizes[s]` items. None if a step cannot be cut into rows."""
    settings, dp = items.settings, items.settings.dp
    parts = split_steps(items.costs, step_sizes, items.max_items, settings)
    ceilings = heaviest_parts(parts, items.costs, dp)  # so that no step ends up heavier than with kk or lpt
    if settings.method == "best":
        parts = level(Board(items.costs, parts, items.max_items), dp)
    if layout := _cut(items, assign_ranks(Board(items.costs, parts, items.max_items), settings, ceilings)):
        return layout
    # In a short step, a rank may need more rows than another has samples.
    for step, own in list(enumerate(slices_of(step_sizes)))[-2:]:
        parts[own] = step * dp + _split_by_count(items[own], items.max_items)
        ceilings[step] = 0  # a swap for the sake of the totals could undo that
    return _cut(items, assign_ranks(Board(items.costs, parts, items.max_items), settings, ceilings))


def _split_by_count(items: Items, max_items: int) -> np.ndarray:
    """Equally many items for each rank of one step. Where that leaves a rest, two short ones count as one."""
    dp, extra = items.settings.dp, len(items) % items.settings.dp
    bundles = np.empty(len(items), np.int64)
    bundles[stable_order(items.lengths)] = [*range(extra), *reversed(range(extra)), *range(extra, len(items) - extra)]
    costs = sums_by(bundles, items.costs, len(items) - extra)
    board = Board(costs, np.arange(len(costs)) % dp, len(costs) // dp, Cap(np.bincount(bundles), max_items))
    return level(board, dp)[bundles]


def _cut(items: Items, parts: np.ndarray) -> Layout | None:
    """Cut the parts into rows. A step starts at its lower bound, and gets more rows until all its parts fit."""
    if items.settings.max_tokens is None:
        return items.laid_out(parts)
    max_tokens = min(items.settings.max_tokens, int(items.lengths.sum()))
    items, parts = items.apart(), parts.repeat(items.sizes // items.data.width)
    dp, lengths = items.settings.dp, items.lengths
    by_part, sizes = stable_order(parts), np.bincount(parts)
    starts = offsets_of(sizes)
    by_tokens = divide_up(sums_by(parts, lengths, len(sizes)), max_tokens)
    by_halves = sums_by(parts, lengths > max_tokens // 2, len(sizes))
    counts = np.maximum(by_tokens, by_halves).reshape(-1, dp).max(axis=1)
    most = sizes.reshape(-1, dp).min(axis=1)  # no row may be empty
    rows, is_cut = np.zeros_like(parts), np.zeros(len(counts), bool)
    while not is_cut.all():
        if (counts > most).any():
            return None
        count = int(counts[~is_cut].min())
        steps = np.flatnonzero(~is_cut & (counts == count))
        tried = ranges_of(steps * dp, np.full(len(steps), dp))
        some = by_part[ranges_of(starts[tried], sizes[tried])]
        dealt = split_each(lengths[some], sizes[tried], count, longest_first)
        dealt = level(Board(lengths[some], dealt), count, light_enough=max_tokens)
        rows[some] = dealt % count
        is_cut[steps] = heaviest_parts(dealt, lengths[some], dp * count) <= max_tokens
        failed = steps[~is_cut[steps]]
        counts[failed] += np.clip(most[failed] - count, 1, 1 + count // 128)  # larger strides, where rows are many
    return items.laid_out(parts, rows)
