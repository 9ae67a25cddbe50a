"""--batch-size: the shuffled items fill the steps in order, and each step is split between the ranks."""

import numpy as np

from packer.plan.items import Items
from packer.plan.methods import split_steps
from packer.plan.settings import Settings
from packer.plan.swaps import Board
from packer.plan.tail import can_cut, crowded_step
from packer.plan.totals import Leeway, assign_ranks


def batch_items(items: Items, room: int, settings: Settings) -> np.ndarray | None:
    """The part of each item, with at most `room` items in a part. None if the tail cannot serve every rank."""
    dp, max_tokens = settings.dp, settings.max_tokens
    sizes = _step_sizes(len(items), dp, room)
    if sizes[-1] < dp:
        return None
    parts, ceilings = split_steps(items.costs, sizes, dp, room, settings.method)
    parts = _seated(items, parts, room, ceilings, settings)
    tail = slice(int(sizes[:-2].sum()), None)
    if max_tokens is None or can_cut(items[tail], parts[tail], dp, max_tokens):
        return parts

    # Some rank of a short step needs more rows than another has samples. Equal counts always have a cut.
    rest = np.arange(len(items))
    steps = len(sizes)
    if len(items) % dp:
        found = crowded_step(items, sizes[-2:].tolist(), dp, room, max_tokens)
        if found is None:
            return None
        chosen, ranks = found
        parts[chosen] = (steps - 1) * dp + ranks
        rest = np.delete(rest, chosen)
        sizes = np.diff(np.minimum(np.arange(steps) * dp * room, len(rest)))
    bounds = np.append(0, sizes.cumsum())
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero(sizes == size)
        some = rest[bounds[alike[0]] : bounds[alike[-1] + 1]]
        split, ceilings[alike] = split_steps(items.costs[some], sizes[alike], dp, size // dp, settings.method)
        parts[some] = alike[0] * dp + split
    ceilings[-2:] = 0
    return _seated(items, parts, room, ceilings, settings)


def _step_sizes(count: int, dp: int, room: int) -> np.ndarray:
    """Full steps, and a short tail shared over the last two. Only the last may leave a rest when divided by `dp`."""
    sizes = np.full(-(-count // (dp * room)), dp * room)
    if len(sizes) > 1:
        sizes[-2] = ((count - sizes[:-2].sum()) // dp + 1) // 2 * dp
    sizes[-1] = count - sizes[:-1].sum()
    return sizes


def _seated(items: Items, parts: np.ndarray, room: int, ceilings: np.ndarray, settings: Settings) -> np.ndarray:
    limits = np.where(ceilings > 0, items.costs.sum(), 0) if settings.cost == "tokens" else ceilings
    leeway = Leeway(ceilings, limits, settings.token_cost, across_steps=False) if settings.method == "best" else None
    return assign_ranks(Board(items.costs, parts, len(ceilings) * settings.dp, room), settings.dp, leeway)
