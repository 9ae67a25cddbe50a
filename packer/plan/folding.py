"""--share-prefixes: draw and arrange the steps by what is computed, and say what each sample takes in its row.

A step is still drawn from the shuffle. Only within it do samples with a common start come together.
"""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from packer.arrays import offsets_of, positions_in, stable_order, sums_by
from packer.model import Plan
from packer.options import Planning
from packer.plan.arrange import arrange_batches, arrange_rows
from packer.plan.filling import fill_steps
from packer.plan.inputs import Items, Layout, Samples
from packer.plan.measures import token_cost
from packer.plan.packing import draw_rows
from packer.plan.prefixes import Prefixes, Tree, before_in
from packer.plan.sharing import Sharing, level_shared
from packer.plan.splitting import split_steps
from packer.plan.swaps import Board
from packer.plan.totals import Leeway, assign_ranks

# packing.py fills rows better and faster than filling.py, but only by lengths that add up. It is used unless a step
# would compute less than this share of those lengths.
_NEARLY_ALL = 0.95
_RECUTS = 4


def folded(plan: Plan, prefixes: Prefixes) -> Plan:
    """Each row in the order of the places, with what each sample takes from the one before it."""
    if not len(plan.samples):
        return replace(plan, shared=np.zeros(0, np.int32))
    by_place = np.argsort(prefixes.places[plan.samples])
    samples, rows = plan.samples[by_place], np.arange(plan.row_sizes.size).repeat(plan.row_sizes.ravel())[by_place]
    shared, by_row = Tree(prefixes, samples).shared(before_in(rows), np.arange(len(rows))), stable_order(rows)
    return replace(plan, samples=samples[by_row], shared=shared[by_row])


def shared_rows(items: Items, only_full_steps: bool, random: np.random.Generator) -> Layout | None:
    """For --max-tokens alone. A record's samples move as one, unless that leaves too few items for the ranks."""
    for some in (_by_record(items), items):
        sharing = Sharing(some)
        if (parts := _draw_rows(sharing, only_full_steps, random)) is None:
            continue
        if (parts < 0).all():
            return Layout(items[:0], parts[:0], parts[:0])
        if (parts < 0).any():
            sharing, parts = Sharing(sharing.items[parts >= 0]), parts[parts >= 0]
        parts = level_shared(sharing, parts)
        parts = _seats(sharing.loads(parts, parts.max() + 1), sharing.settings)[parts]
        return Layout(sharing.items, parts, np.zeros_like(sharing.items.samples))
    return None


def _by_record(items: Items) -> Items:
    """A record that does not fit in a row stays in pieces."""
    if items.data.groups or not items.data.prefixes:
        return items
    firsts = np.flatnonzero(np.diff(items.data.prefixes.families[items.first_samples], prepend=-1))
    records = Sharing(replace(items, sizes=np.diff(firsts, append=len(items))))
    is_first = (records.alone[0] > items.settings.max_tokens).repeat(records.items.sizes)
    is_first[offsets_of(records.items.sizes)[:-1]] = True
    starts = np.flatnonzero(np.isin(items.samples, records.items.samples[is_first]))
    return replace(items, sizes=np.diff(starts, append=len(items)))


def _draw_rows(sharing: Sharing, only_full_steps: bool, random: np.random.Generator) -> np.ndarray | None:
    """The part of each item, or -1 if it is left over."""
    settings, tree, drawn = sharing.settings, sharing.tree, sharing.drawn
    assert settings.max_tokens
    # What all items start with is in each row once. Beyond it, lengths add up, at the most.
    root = sharing.amounts(tree.least[0, :-1].min(initial=tree.limits[sharing.firsts[:-1]].min(), keepdims=True))
    (lengths, costs), space = sharing.alone - root, settings.max_tokens - int(root[0, 0])
    steps = np.empty_like(drawn)
    steps[drawn] = offsets_of(lengths[drawn])[:-1] // min(settings.dp * space, int(lengths.sum()))
    count = steps.max() + 1
    computed = sharing.loads(steps, count)[0].sum() - count * root[0, 0]
    if computed < _NEARLY_ALL * lengths.sum() and (parts := fill_steps(sharing, only_full_steps)) is not None:
        return parts

    plain = Items(drawn, np.ones_like(drawn), Samples(lengths, costs=costs), replace(settings, max_tokens=space))
    if (rows := draw_rows(plain, only_full_steps, random)) is None:
        return None
    parts = np.full(len(drawn), -1)
    if len(rows[0]):
        layout = arrange_rows(*rows)
        parts[layout.items.samples] = layout.parts
    return parts


def shared_batches(items: Items, step_sizes: np.ndarray) -> Layout | None:
    """For --batch-size: step s has the next `step_sizes[s]` items. None if a step cannot be cut into rows."""
    sharing, settings, count = Sharing(items), items.settings, len(step_sizes) * items.settings.dp
    assert settings.batch_size
    dp, max_items = settings.dp, min(settings.batch_size // items.batch_share, len(items))
    # One split heeds only the costs, and the other only what starts alike. Each step goes on from its better one.
    by_cost, by_place = np.empty((2, len(items)), np.int64)
    by_cost[sharing.drawn] = split_steps(sharing.alone[1, sharing.drawn], step_sizes, dp, max_items, settings.method)[0]
    steps = by_cost // dp
    by_place[stable_order(steps)] = positions_in(step_sizes) * dp // step_sizes.repeat(step_sizes)
    by_place += steps * dp
    is_better = _heaviest(sharing.loads(by_place, count), dp) < _heaviest(sharing.loads(by_cost, count), dp)
    parts = level_shared(sharing, np.where(is_better[steps], by_place, by_cost))
    loads = sharing.loads(parts, count)
    if settings.max_tokens is None:
        return Layout(sharing.items, _seats(loads, settings)[parts], np.zeros_like(items.samples))

    singles, sizes = Sharing(replace(sharing.items, sizes=np.ones_like(items.samples))), sharing.items.sizes
    if not (cut := _cut(singles, parts.repeat(sizes))):  # a rank needs more rows than another has samples
        return arrange_batches(items, step_sizes)
    # The cuts repeat prefixes, on some ranks more than on others. So level again, and keep what is better.
    for turn in range(_RECUTS):
        other_parts = level_shared(sharing, parts, cut.loads - sharing.loads(parts, count), seed=1 + turn)
        if other := _cut(singles, other_parts.repeat(sizes)):
            is_better = _heaviest(other.loads, dp) < _heaviest(cut.loads, dp)
            parts = np.where(is_better[steps], other_parts, parts)
            cut = _cut(singles, parts.repeat(sizes)) or cut
    return Layout(sharing.items, _seats(cut.loads, settings)[parts], cut.rows)


def _heaviest(loads: np.ndarray, dp: int) -> np.ndarray:
    return loads[1].reshape(-1, dp).max(axis=1)


def _seats(loads: np.ndarray, settings: Planning) -> np.ndarray:
    """Each part's new number. Whole parts change seats, so that the ranks' totals are even."""
    count = loads.shape[1]
    no_swaps = np.zeros(count // settings.dp, np.int64)
    leeway = Leeway(no_swaps, no_swaps, token_cost(settings), across_steps=False)
    return assign_ranks(Board(loads[1], np.arange(count), count, 1), settings.dp, leeway)


class _Cut(NamedTuple):
    rows: np.ndarray  # of each sample, within its part
    loads: np.ndarray  # of each part


def _cut(singles: Sharing, parts: np.ndarray) -> _Cut | None:
    """Cut each part into rows. A cut repeats a prefix, so it falls where little is shared."""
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
    return _Cut(rows - first_rows[parts], np.add.reduceat(singles.loads(rows, counts.sum()), first_rows, axis=1))
