"""--batch-size: the shuffled items fill the steps in order, and each step is split between the ranks."""

import numpy as np

from packer.plan.cutting import cut_parts
from packer.plan.items import Items
from packer.plan.methods import split_steps
from packer.plan.settings import Settings
from packer.plan.swaps import Board
from packer.plan.tail import crowded_step
from packer.plan.totals import Leeway, assign_ranks


def batch_items(items: Items, room: int, settings: Settings) -> tuple[np.ndarray, np.ndarray] | None:
    """The part of each item, at most `room` to a part, and each sample's row within its part.

    None if the tail cannot give every rank the same number of rows.
    """
    dp, max_tokens = settings.dp, settings.max_tokens
    sizes = _step_sizes(len(items), dp, room)
    if sizes[-1] < dp:
        return None
    parts = _seated(items, *split_steps(items.costs, sizes, dp, room, settings.method), room, settings)
    if max_tokens is None:
        return parts, np.zeros_like(items.samples)
    cuts = cut_parts(items, parts, dp, max_tokens)
    if cuts is None and (split := _split_for_cutting(items, sizes, room, max_tokens, settings)):
        parts = _seated(items, *split, room, settings)
        cuts = cut_parts(items, parts, dp, max_tokens)
    return None if cuts is None else (parts, cuts)


def _split_for_cutting(
    items: Items, sizes: np.ndarray, room: int, max_tokens: int, settings: Settings
) -> tuple[np.ndarray, np.ndarray] | None:
    """Like `split_steps`, for when a rank of a short step needs more rows than another has samples.

    Ranks with equally many items always have a cut, so every step gets that, but for a last one that cannot.
    """
    dp, steps = settings.dp, len(sizes)
    parts, ceilings, rest = np.zeros(len(items), np.int64), np.zeros(steps, np.int64), np.arange(len(items))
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
    # A swap for the sake of the totals could undo the cut.
    ceilings[-2:] = 0
    return parts, ceilings


def _step_sizes(count: int, dp: int, room: int) -> np.ndarray:
    """Full steps, and a short tail shared over the last two. Only the last may leave a rest when divided by `dp`."""
    sizes = np.full(-(-count // (dp * room)), dp * room)
    if len(sizes) > 1:
        sizes[-2] = ((count - sizes[:-2].sum()) // dp + 1) // 2 * dp
    sizes[-1] = count - sizes[:-1].sum()
    return sizes


def _seated(items: Items, parts: np.ndarray, ceilings: np.ndarray, room: int, settings: Settings) -> np.ndarray:
    limits = np.where(ceilings > 0, items.costs.sum(), 0) if settings.cost == "tokens" else ceilings
    leeway = Leeway(ceilings, limits, settings.token_cost, across_steps=False) if settings.method == "best" else None
    return assign_ranks(Board(items.costs, parts, len(ceilings) * settings.dp, room), settings.dp, leeway)
