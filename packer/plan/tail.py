"""Both caps: rearrange a tail in which some rank would need more rows than another has samples."""

from collections.abc import Iterator

import numpy as np

from packer.plan.cutting import cut_parts
from packer.plan.items import Items
from packer.plan.layout import sums_by
from packer.plan.search import bundles
from packer.plan.swaps import Cap, level


def crowded_step(
    items: Items, tail: list[int], dp: int, room: int, max_tokens: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Items for a last step that leaves a multiple of `dp` to the others, and the rank of each; None if none is found.

    `tail` holds the sizes of the last two steps. The few items over a multiple of `dp` are bundled to share rows, and
    the shortest are best at that. They come from as late a step as can be, so that the shuffle stands.
    """
    share = tail[-1] // dp
    # If the step before is filled up, the last has room for larger bundles.
    least = max(1, sum(tail) // dp - room) if len(tail) > 1 else share
    attempts = (tail[-1], share), (sum(tail), share), (sum(tail), least), (len(items), share), (len(items), least)
    for reach, each in dict.fromkeys(attempts):
        shortest = len(items) - reach + np.argsort(items.lengths[-reach:], kind="stable")
        for chosen, bundle_of in _bundled(items, shortest, each, dp, room, max_tokens):
            step = items[chosen]
            ranks = np.arange(each * dp) % dp
            sizes = Cap(np.bincount(bundle_of), room)
            for candidate in level(sums_by(bundle_of, step.costs, each * dp), ranks, 1, dp, each, sizes), ranks:
                if cut_parts(step, candidate[bundle_of], dp, max_tokens) is not None:
                    return chosen, candidate[bundle_of]
    return None


def _bundled(
    items: Items, shortest: np.ndarray, each: int, dp: int, room: int, max_tokens: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Choices of items that make `each * dp` bundles, most of one item, and the bundle of each item."""
    over = len(items) % dp
    size = int(items.sizes[0])
    # In a group's place a bundle gets as many rows as the group has samples, and what the rank's other groups spare.
    tokens = max_tokens * size * (each if size > 1 else 1)
    for shared in bundles(items.lengths[shortest[: 2 * over]].tolist(), over, tokens, room - each + 1):
        count = max(shared) + 1
        latest = np.sort(shortest[len(shared) :])[::-1][: each * dp - count]
        # Bundle b goes to rank b % dp, so the crowded ranks come first and get the shortest of the rest.
        places = np.arange(count, each * dp)
        others = latest[np.argsort(items.lengths[latest], kind="stable")]
        yield (
            np.concatenate([shortest[: len(shared)], others]),
            np.concatenate([shared, places[np.argsort(places % dp, kind="stable")]]),
        )
