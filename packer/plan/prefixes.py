"""How many tokens any two samples have in common at their start, from a few numbers for each sample.

The samples are put in an order in which those with a common start are neighbours, and each is compared with the one
before it. Two samples then have at least as much in common as any two neighbours between them:

    sample   7 8 9 4   7 8 9 5   7 8 6   7 3
    common             3         2       1      so the first and the third have min(3, 2) = 2 in common

That holds in any order. Hashes only find a good one, so a collision costs some of the saving, and no row is wrong.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import common_length, offsets_of, stable_order
from packer.model import Plan
from packer.store.arrow import flat, sizes_of
from packer.store.images import first_image_starts
from packer.store.shards import SampleReader
from packer.store.tokens import TokensFolder, ends_record, spans_of

# The lengths at which a prefix is hashed. Starts that part between two of them may get mixed up in the order.
EDGES = np.geomspace(16, 1 << 17, 40).astype(np.int32)
COMPARED_AT_ONCE = 1 << 14


class Prefixes(NamedTuple):
    families: np.ndarray
    """Each sample's group, or else its record. The samples of a family are neighbours, in the order of their ids."""
    limits: np.ndarray
    """The most tokens that each sample may take from another."""
    places: np.ndarray
    """Where each sample stands in the order."""
    common: np.ndarray
    """For each place, the tokens in common with the place before it."""

    def from_neighbour(self, samples: np.ndarray) -> np.ndarray:
        """What each of these samples can take from the one before it in the order."""
        return np.minimum(self.common[self.places[samples]], self.limits[samples])


def read_prefixes(tokens: TokensFolder, groups: np.ndarray | None) -> Prefixes:
    families = groups
    if families is None:
        families = offsets_of(np.concatenate([ends_family(batch, tokens.task) for batch in tokens.batches()]))[:-1]
    is_first = np.zeros(len(tokens), bool)
    is_first[np.unique(families, return_index=True)[1]] = True

    limits, keys = [], []
    for batch, firsts in zip(tokens.batches(), np.split(is_first, tokens.starts[1:-1]), strict=True):
        limits.append(limits_of(batch))
        keys.append(_keys(batch, limits[-1], firsts))
    place_of_family = np.empty(families.max() + 1, np.int64)
    place_of_family[families[is_first][np.argsort(np.concatenate(keys), kind="stable")]] = np.arange(is_first.sum())
    order = stable_order(place_of_family[families])

    reader, common = SampleReader(tokens), np.zeros(len(order), np.int32)
    for start in range(1, len(order), COMPARED_AT_ONCE):
        ids = reader.ids(order[start - 1 : start + COMPARED_AT_ONCE])
        common[start : start + COMPARED_AT_ONCE] = [common_length(*two) for two in pairwise(ids)]
    return Prefixes(families, np.concatenate(limits), np.argsort(order), common)


def ends_family(batch: pa.RecordBatch, task: str) -> np.ndarray:
    """KTO takes a sample's neighbour for an answer to another prompt, so it must not be from the same record."""
    return np.ones(batch.num_rows, bool) if task == "kto" else ends_record(batch)


def limits_of(batch: pa.RecordBatch) -> np.ndarray:
    """A sample owns every token that it trains, and the token before the first of them. It owns its images too."""
    spans, counts = spans_of(batch)
    starts, ends = spans[offsets_of(counts)[:-1][counts > 0]].T
    limits = np.zeros(batch.num_rows, np.int32)
    limits[counts > 0] = np.where(starts <= 1, ends - 1, 0)  # the first token is never trained
    return np.minimum(limits, first_image_starts(batch)).astype(np.int32)


def _keys(batch: pa.RecordBatch, limits: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted sample, the hashes of its prefixes as one string. A hash is a sum over each two adjacent ids."""
    ids = flat(batch.column("input_ids")).astype(np.uint16)
    sums = np.zeros_like(ids)
    np.cumsum((ids[1:] * np.uint16(40_503)) ^ ids[:-1], dtype=np.uint16, out=sums[1:])
    starts = offsets_of(sizes_of(batch.column("input_ids")))[:-1][wanted, None]
    hashes = sums[starts + np.minimum(EDGES, limits[wanted, None])] - sums[starts]
    return hashes.view(f"S{2 * len(EDGES)}").ravel()


class Tree:
    """Some samples, numbered in the order of their places, and what each can take from any earlier one."""

    def __init__(self, prefixes: Prefixes, samples: np.ndarray) -> None:
        places, self.limits = prefixes.places[samples], prefixes.limits[samples]
        # `least[level, i]` is what the samples from i to i + 2 ** level all have in common.
        self.least = least = np.zeros((len(samples).bit_length(), len(samples)), np.int32)
        least[0, :-1] = np.minimum.reduceat(prefixes.common[: places[-1] + 1], places[:-1] + 1)
        for level in range(1, len(least)):
            half = 1 << (level - 1)
            np.minimum(least[level - 1, :-half], least[level - 1, half:], out=least[level, :-half])

    def shared(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """On either side, -1 stands for no sample."""
        are_both = (before >= 0) & (after >= 0)
        level = np.frexp(np.where(are_both, after - before, 1))[1] - 1
        least, line = self.least.ravel(), level * len(self.limits)
        common = np.minimum(least[line + before], least[line + after * are_both - (1 << level)])
        return np.minimum(common, self.limits[after]) * are_both

    def shared_in(self, parts: np.ndarray) -> np.ndarray:
        """What each sample takes from the one before it in its part."""
        return self.shared(before_in(parts), np.arange(len(parts)))


def folded(plan: Plan, prefixes: Prefixes) -> Plan:
    """Each row in the order of the places, with what each sample takes from the one before it."""
    if not len(plan.samples):
        return replace(plan, shared=np.zeros(0, np.int32))
    by_place = np.argsort(prefixes.places[plan.samples])
    samples, rows = plan.samples[by_place], np.arange(plan.row_sizes.size).repeat(plan.row_sizes.ravel())[by_place]
    by_row = stable_order(rows)
    return replace(plan, samples=samples[by_row], shared=Tree(prefixes, samples).shared_in(rows)[by_row])


def before_in(parts: np.ndarray) -> np.ndarray:
    """For each entry, the last one before it that is in the same part, or -1."""
    order, before = stable_order(parts), np.full(len(parts), -1)
    before[order[1:]] = np.where(np.diff(parts[order]) == 0, order[:-1], -1)
    return before
