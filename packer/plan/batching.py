"""--batch-size: the shuffled items fill the steps in order, and each step is split between the ranks."""

import numpy as np

from packer.plan.items import Items
from packer.plan.methods import split_steps
from packer.plan.settings import Settings
from packer.plan.swaps import Board
from packer.plan.tail import can_cut, crowded_step
from packer.plan.totals import assign_ranks


def step_sizes(count: int, dp: int, room: int) -> np.ndarray:
    """The number of items in each step: full steps, and a short tail shared over the last two."""
    sizes = np.full(-(-count // (dp * room)), dp * room)
    shared = count - int(sizes[:-2].sum())
    sizes[-2:] = [(shared + 1) // 2, shared // 2] if len(sizes) > 1 else shared
    return sizes


def batch_items(items: Items, room: int, settings: Settings) -> np.ndarray | None:
    """The part of each item, with at most `room` items in a part. None if the tail cannot serve every rank."""
    dp, max_tokens = settings.dp, settings.max_tokens
    sizes = step_sizes(len(items), dp, room)
    if sizes[-1] < dp:
        return None
    parts, ceilings = split_steps(items.costs, sizes, dp, room, settings.method)

    def seated() -> np.ndarray:
        board = Board(items.costs, parts, len(sizes) * dp, room)
        return assign_ranks(board, dp, ceilings if settings.method == "best" else None)

    if max_tokens is None or len(items) % (dp * room) == 0:
        return seated()

    # In a short step the ranks may hold different numbers of samples, so it may have no cut.
    tail = slice(int(sizes[:-2].sum()), None)
    if can_cut(items[tail], (even := seated())[tail], dp, max_tokens):
        return even
    ceilings[-2:] = 0
    if can_cut(items[tail], parts[tail], dp, max_tokens):
        return seated()
    rest = np.arange(len(items))
    if len(items) % dp:
        found = crowded_step(items, int(sizes[-2:].sum()), dp, room, max_tokens)
        if found is None:
            return None
        parts[found[0]] = (len(sizes) - 1) * dp + found[1]
        rest = np.delete(rest, found[0])
    # What is left divides by dp: with equally many items on every rank, a step always has a cut.
    first = tail.start if len(sizes) > 1 else 0
    full = np.full(first // (dp * room), dp * room)
    short = [len(rest) - first] if len(items) % dp else step_sizes((len(rest) - first) // dp, 1, room) * dp
    parts[rest[:first]], ceilings[: len(full)] = split_steps(items.costs[rest[:first]], full, dp, room, settings.method)
    for step, size in enumerate(filter(None, short), len(full)):
        some = rest[first : first + size]
        parts[some] = step * dp + split_steps(items.costs[some], np.array([size]), dp, size // dp, settings.method)[0]
        first += size
    return seated()
