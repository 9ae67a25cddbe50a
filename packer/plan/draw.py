"""Draw the steps: the order of an epoch's items, and with --batch-size how many of them each step takes."""

from collections.abc import Iterator, Sequence

import numpy as np

from packer.arrays import divide_up, ranges_of, stable_order
from packer.plan.inputs import Epoch, Items


def shuffled(items: Items, epoch: Epoch, random: np.random.Generator) -> np.ndarray:
    """The items that the epoch has left. All of it is shuffled, so a resumed run goes on in the order that it had."""
    if items.data.prefixes and not items.data.groups:  # the samples of a record stay together
        sizes = np.bincount(items.data.prefixes.families[items.first_samples])
        records = random.permutation(len(sizes))
        order = ranges_of((sizes.cumsum() - sizes)[records], sizes[records])
    else:
        order = random.permutation(len(items))
    if epoch.is_trained is not None:
        order = order[~epoch.is_trained[items.first_samples][order]]
    if epoch.last_steps:
        order = order[stable_order(_place_in(epoch.last_steps, items)[order])]
    return order


def draw_batches(
    items: Items, only_full_steps: bool, last_steps: Sequence[list[int]]
) -> Iterator[tuple[Items, np.ndarray]]:
    """The items in order, and the size of each step. A later draw is for when the earlier cannot be arranged."""
    assert items.settings.batch_size
    dp, count = items.settings.dp, len(items)
    # --batch-size may be too large for NumPy.
    full_step = dp * min(items.settings.batch_size // items.batch_share, count + 1)
    if only_full_steps:
        yield items[: count - count % full_step], np.full(count // full_step, full_step)
        return

    if last_steps:
        others, *sizes = np.bincount(_place_in(last_steps, items)).tolist()
        tail = [size for size in sizes if size]  # the rest are of other phases
        if not others % full_step and min(tail, default=0) >= dp:
            yield items, np.array([full_step] * (others // full_step) + tail)

    step_sizes = _step_sizes(count, dp, full_step)
    if step_sizes[-1] >= dp:
        yield items, step_sizes
        # Some ranks have one item more in the last step, which has to share a row. The shortest are best at that.
        is_short = np.zeros(count, bool)
        is_short[stable_order(items.lengths)[: 2 * (count % dp)]] = True
        yield items[stable_order(is_short)], step_sizes


def _step_sizes(count: int, dp: int, full_step: int) -> np.ndarray:
    """Full steps, and a short tail shared over the last two. Only the last may leave a rest when divided by `dp`."""
    sizes = np.full(divide_up(count, full_step), full_step)
    if len(sizes) > 1:
        tail_items_a_rank = (count - sizes[:-2].sum()) // dp
        sizes[-2] = divide_up(tail_items_a_rank, 2) * dp
    sizes[-1] = count - sizes[:-1].sum()
    return sizes


def _place_in(last_steps: Sequence[list[int]], items: Items) -> np.ndarray:
    """For each item, which of these steps holds it, from 1; or 0 if none does."""
    places, first_samples = np.zeros(len(items), np.int32), items.first_samples
    for place, samples in enumerate(last_steps, 1):
        places[np.isin(first_samples, samples, kind="table")] = place
    return places
