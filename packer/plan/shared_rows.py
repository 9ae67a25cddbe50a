"""--share-prefixes with --max-tokens alone. Each step takes the next items of the shuffle, until its rows are full."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from packer.arrays import offsets_of
from packer.plan.inputs import Items, Layout
from packer.plan.packing import fill_empty_rows, pack
from packer.plan.sharing import Sharing, level_shared

# packing.py fills rows better and faster, but only by lengths that add up. It is used unless a step would compute less
# than this share of those lengths.
_NEARLY_ALL = 0.95
# A step is full when so many items for each rank have not fitted. They go first in the next step.
_MISFITS = 8
# To save one token, an item joins a row that is fuller by up to this many.
_PULL = 64
# Rows with equal tokens have unequal flops, and need space for the swaps that even them out.
_FILL_BY_FLOPS = 0.9


def shared_rows(items: Items, only_full_steps: bool, random: np.random.Generator) -> Layout | None:
    """A record's samples move as one, unless that leaves too few items for the ranks."""
    for some in _by_record(items), items:
        sharing = Sharing(some)
        if (parts := _draw_rows(sharing, only_full_steps, random)) is None:
            continue
        if (parts >= 0).any():
            parts = level_shared(sharing, parts)
            parts[parts >= 0] = sharing.seats(sharing.loads(parts)[1])[parts[parts >= 0]]
        return sharing.items.laid_out(parts)
    return None


def _by_record(items: Items) -> Items:
    """A record that does not fit in a row stays in pieces."""
    if items.data.groups or not items.data.prefixes:
        return items
    starts = items.starts[np.diff(items.data.prefixes.families[items.first_samples], prepend=-1) != 0]
    records = Sharing(replace(items, sizes=np.diff(starts, append=len(items.samples))))
    too_long = records.items[records.alone[0] > items.settings.max_tokens]
    starts = np.union1d(starts, items.starts[np.isin(items.first_samples, too_long.samples)])
    return replace(items, sizes=np.diff(starts, append=len(items.samples)))


def _draw_rows(sharing: Sharing, only_full_steps: bool, random: np.random.Generator) -> np.ndarray | None:
    """The part of each item, or -1 if it is left over. None if there are too few to give each row of the end one."""
    settings, tree, drawn = sharing.settings, sharing.tree, sharing.drawn
    assert settings.max_tokens
    # What all items start with is in each row once. Beyond it, lengths add up, at the most.
    root = sharing.amounts(tree.least[0, :-1].min(initial=tree.limits[sharing.firsts[:-1]].min(), keepdims=True))
    (lengths, costs), space = (sharing.alone - root)[:, drawn], settings.max_tokens - int(root[0, 0])
    steps = offsets_of(lengths)[:-1] // min(settings.dp * space, int(lengths.sum()))
    computed = (sharing.loads(steps[np.argsort(drawn)]) - root)[0].sum()
    if computed < _NEARLY_ALL * lengths.sum() and (parts := _fill_steps(sharing, only_full_steps)) is not None:
        return parts
    parts = pack(lengths, costs, replace(settings, max_tokens=space), only_full_steps, random)
    return None if parts is None else parts[np.argsort(drawn)]


def _fill_steps(sharing: Sharing, only_full_steps: bool) -> np.ndarray | None:
    dp, lengths, max_tokens = sharing.settings.dp, sharing.alone[0], sharing.settings.max_tokens
    assert max_tokens
    if sharing.settings.cost == "flops":
        max_tokens = max(int(_FILL_BY_FLOPS * max_tokens), int(lengths.max()))
    added_to = _added_to(sharing)

    def filled(items: list[int], cap: int) -> list[dict[int, int]]:
        waiting, steps = deque(items), []
        while waiting:
            steps.append(_fill_step(waiting, dp, cap, added_to))
        return steps

    steps, parts = filled(sharing.drawn.tolist(), max_tokens), np.full(len(lengths), -1)
    if only_full_steps:
        steps.pop()
    else:
        # The last two steps share what is left. The lowest cap under which they can makes their rows even.
        tail, count = [item for step in steps[-2:] for item in step], len(steps[-2:])
        if len(tail) < count * dp:
            return None
        caps = range(int(lengths[tail].max()), min(max_tokens, int(lengths[tail].sum())))
        if (at := bisect_left(caps, True, key=lambda cap: len(filled(tail, cap)) <= count)) < len(caps):
            steps[-2:] = filled(tail, caps[at])
    for number, step in enumerate(steps):
        parts[list(step)] = [number * dp + row for row in step.values()]
    if steps:
        parts[parts >= 0] = fill_empty_rows(parts[parts >= 0], len(steps) * dp)
    return parts


def _fill_step(waiting: deque[int], dp: int, cap: int, added_to: Callable[[list[int], int], int]) -> dict[int, int]:
    """The row of each item that the step takes. An item tries the emptiest row, and those of its nearest kin."""
    rows: list[list[int]] = [[] for _ in range(dp)]
    loads, row_of, in_order, misfits = [0] * dp, dict[int, int](), list[int](), list[int]()
    overflows = list(range(dp))  # where an item went that would have liked this row
    while waiting and len(misfits) < _MISFITS * dp:
        item = waiting.popleft()
        at = bisect_left(in_order, item)
        liked = [row_of[other] for other in in_order[max(0, at - 1) : at + 1]]
        tried = {loads.index(min(loads)), *liked, *(overflows[row] for row in liked)}
        added = {row: added_to(rows[row], item) for row in tried}
        fitting = [(_PULL * added[row] + loads[row], row) for row in tried if loads[row] + added[row] <= cap]
        if not fitting:
            misfits.append(item)
            continue
        row_of[item] = row = min(fitting)[1]
        for other in liked:
            if added[other] < added[row]:
                overflows[other] = row
        loads[row] += added[row]
        insort(rows[row], item)
        in_order.insert(at, item)
    waiting.extendleft(reversed(misfits))
    return row_of


def _added_to(sharing: Sharing) -> Callable[[list[int], int], int]:
    """The tokens that an item adds to a row. It works on plain ints, since each item's row depends on those before."""
    lengths, firsts, lasts = sharing.alone[0].data, sharing.firsts.data, sharing.lasts.data
    least, limits = [line.data for line in sharing.tree.least], sharing.tree.limits.data

    def shared(before: int, after: int) -> int:  # as Tree.shared
        last, first = lasts[before], firsts[after]
        level = (first - last).bit_length() - 1
        return min(least[level][last], least[level][first - (1 << level)], limits[first])

    def added_to(row: list[int], item: int) -> int:
        at, added = bisect_left(row, item), lengths[item]
        if at > 0:
            added -= shared(row[at - 1], item)
        if at < len(row):
            added -= shared(item, row[at]) - (shared(row[at - 1], row[at]) if at > 0 else 0)
        return added

    return added_to
