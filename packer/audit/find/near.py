"""Near duplicates: MinHash picks the pairs that are worth comparing, and a bitmap of their 5-grams compares them.

For MinHash, a sample's grams are hashed into bins, and each bin keeps its greatest hash. Three bins make a band, and
samples that agree in a whole band are compared.

For the signature, each gram sets one of 4,096 bits. The bits that are set tell how many different grams a sample has,
and those set in either of two samples tell how many they have together. The difference is what they share.

All samples are first compared whole. Where a match lies in a crowd of records that are all alike, they may only share
an instruction. So the crowds are read again, and compared without the text that is common in them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.audit.find.texts import BASE, Words, spans_in, words_of
from packer.model import Role
from packer.store.arrow import numbers
from packer.store.images import image_hashes
from packer.store.tokenizer import Vocabulary

GRAM = 5
LEAST_PERCENT = 80
BANDS = 40
BINS_A_BAND = 3
BITS = 4096
PAIRS_AT_ONCE = 4096
CROWD = 8  # records
PASSAGE = 8  # words on end; the edits of a near copy are shorter
SAMPLES_AT_ONCE = 512
COLUMNS = ["input_ids", "no_loss_spans", "roles", "role_ends"]

# How many grams it takes, on average, to set so many bits. Some fall on a bit that is already set.
GRAMS_FOR = np.array([round(-BITS * math.log1p(-min(bits, BITS - 1) / BITS)) for bits in range(BITS + 1)])
# Past this, at about 12,000 grams, the bands are the better guide. Two texts at 80% agree in 12 of them on average.
MOST_BITS = BITS * 95 // 100
LEAST_BANDS = 11
# The bits that are set in each 16-bit number. NumPy 1 has no `bitwise_count`.
BITS_SET = np.unpackbits(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(axis=1, dtype=np.uint8)


class Stored(NamedTuple):
    """The files of the samples."""

    starts: np.ndarray  # the number of each one's first sample
    batch: Callable[[int], pa.RecordBatch]
    vocabulary: Vocabulary


def sign(grams: Words, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The signatures of `count` owners, and the key of each of their bands, which is 0 if the band is empty."""
    bins = BANDS * BINS_A_BAND
    upper, lower = (grams.hashes >> 32).view(np.int64), grams.hashes.astype(np.uint32)
    bits = np.zeros(count * BITS, bool)
    bits[grams.owners * BITS + (upper & (BITS - 1))] = True

    greatest = np.zeros(count * bins, np.uint32)
    bin_of_gram = (upper * bins) >> 32  # scales 32 bits down to the number of bins
    np.maximum.at(greatest, grams.owners * bins + bin_of_gram, lower)
    keys = np.zeros(count * BANDS, np.uint64)
    for place in range(BINS_A_BAND):
        keys = (keys + greatest[place::BINS_A_BAND]) * BASE
    return np.packbits(bits).view(np.uint64).reshape(count, -1), (keys >> 32).astype(np.uint32).reshape(count, -1)


def near_duplicates(
    signatures: np.ndarray, bands: np.ndarray, records: np.ndarray, among: np.ndarray, stored: Stored
) -> np.ndarray:
    """As `earlier_alike`. The signatures and bands of the crowds are overwritten, since a copy would be large."""
    found = earlier_alike(signatures, bands, records, among)
    crowded, examples = _crowds(bands, records, among, found >= 0)
    if not len(crowded):
        return found
    common = np.unique(np.concatenate([_common_grams(stored, some) for some in _slabs(examples)]))
    for some in _slabs(crowded):
        for samples, words, is_answer in _read(stored, some):
            signatures[samples], bands[samples] = sign(_own_grams(words, is_answer, common), len(samples))
    in_doubt = crowded[found[crowded] >= 0]
    found[in_doubt] = earlier_alike(signatures, bands, records, among)[in_doubt]
    return found


def earlier_alike(signatures: np.ndarray, bands: np.ndarray, records: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each sample, an earlier one of another record that has most of its grams, or -1.

    Of the samples that share a band, each is compared with only the first and the one before it. So the work is linear
    however many are alike, and any two still get a chance in each band.
    """
    found = np.full(len(signatures), -1, np.int64)
    for keys in bands.T:
        samples, key_starts = _buckets(keys, among)
        record_starts = _run_starts(records[samples])
        has_earlier = record_starts > key_starts
        later = samples[has_earlier]
        first, previous = samples[key_starts[has_earlier]], samples[record_starts[has_earlier] - 1]
        for earlier, is_new in ((first, True), (previous, previous != first)):
            wanted = np.flatnonzero(is_new & (found[later] < 0) & (records[later] != records[earlier]))
            for start in range(0, len(wanted), PAIRS_AT_ONCE):
                pairs = wanted[start : start + PAIRS_AT_ONCE]
                pairs = pairs[_shares_enough(later[pairs], earlier[pairs], signatures, bands)]
                found[later[pairs]] = earlier[pairs]
    return found


def _buckets(keys: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The samples in the order of their keys in one band, and for each where those with its key start."""
    samples = np.flatnonzero(among & (keys != 0))
    # Sorting a key and its sample as one number is several times faster than a stable argsort.
    entries = np.sort(keys[samples].astype(np.uint64) << 32 | samples.astype(np.uint64))
    return (entries & 0xFFFFFFFF).astype(np.int64), _run_starts(entries >> 32)


def _run_starts(values: np.ndarray) -> np.ndarray:
    """For each value, where its run of equal values starts."""
    starts = np.arange(len(values))
    starts[1:][values[1:] == values[:-1]] = 0
    return np.maximum.accumulate(starts)


def _shares_enough(later: np.ndarray, earlier: np.ndarray, signatures: np.ndarray, bands: np.ndarray) -> np.ndarray:
    own, other = signatures[later], signatures[earlier]
    own_bits, other_bits, both_bits = map(_bits_set, (own, other, own | other))
    shared = GRAMS_FOR[own_bits] + GRAMS_FOR[other_bits] - GRAMS_FOR[both_bits]
    is_enough = 100 * shared >= LEAST_PERCENT * GRAMS_FOR[own_bits]
    too_full = both_bits > MOST_BITS
    is_enough[too_full] = (bands[later[too_full]] == bands[earlier[too_full]]).sum(axis=1) >= LEAST_BANDS
    return is_enough


def _bits_set(signatures: np.ndarray) -> np.ndarray:
    return BITS_SET.take(signatures.view(np.uint16)).sum(axis=1, dtype=np.uint16)


def _crowds(
    bands: np.ndarray, records: np.ndarray, among: np.ndarray, is_match: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The samples that share a band with a match and with many records, and the first few of each such crowd."""
    is_crowded, rows = np.zeros(len(bands), bool), []
    for keys in bands.T:
        samples, key_starts = _buckets(keys, among & np.isin(keys, keys[is_match]))
        is_first = key_starts == np.arange(len(samples))
        is_new = is_first | (np.diff(records[samples], prepend=records[:1]) != 0)
        starts = np.flatnonzero(is_first[is_new])
        is_crowd = np.diff(starts, append=is_new.sum()) >= CROWD
        is_crowded[samples[is_crowd[is_first.cumsum() - 1]]] = True
        rows.append(samples[is_new][starts[is_crowd, None] + np.arange(CROWD)])
    # The examples of a crowd stay close together, so that they are counted together.
    examples = np.unique(np.concatenate(rows), axis=0).ravel()
    return np.flatnonzero(is_crowded), examples[np.sort(np.unique(examples, return_index=True)[1])]


def _common_grams(stored: Stored, examples: np.ndarray) -> np.ndarray:
    """Those that half a crowd has. Exact copies count once."""
    texts = {}
    for samples, words, _ in _read(stored, np.sort(examples)):
        for grams in map(np.unique, words.grams(GRAM).by_owner(len(samples))):
            texts[int(grams.sum())] = grams
    grams, counts = np.unique(np.concatenate(list(texts.values())), return_counts=True)
    return grams[counts >= CROWD // 2]


def _own_grams(words: Words, is_answer: np.ndarray, common: np.ndarray) -> Words:
    """A sample with no passage of its own keeps its answers, or many copies of one record would have nothing left."""
    is_own = ~words.covered_by(common, GRAM)
    has_passage = np.isin(words.owners, words.owners[words.run_sizes(is_own) >= PASSAGE])
    grams = words.where(is_own | (is_answer & ~has_passage)).grams(GRAM)
    # If too little is left, only the same text is a match. It becomes one gram.
    whole = words.where(~np.isin(words.owners, grams.owners)).grams(GRAM)
    owners, starts = np.unique(whole.owners, return_index=True)
    return Words(np.append(grams.hashes, np.add.reduceat(whole.hashes, starts)), np.append(grams.owners, owners))


def _slabs(samples: np.ndarray) -> list[np.ndarray]:
    return np.array_split(samples, len(samples) // SAMPLES_AT_ONCE + 1)


def _read(stored: Stored, samples: np.ndarray) -> Iterator[tuple[np.ndarray, Words, np.ndarray]]:
    """These samples, which rise, a few at a time: their numbers, their words, and whether each is of an answer."""
    files = np.searchsorted(stored.starts, samples, "right") - 1
    taken = [
        stored.batch(index).take(numbers(samples[files == index] - stored.starts[index]))
        for index in np.unique(files).tolist()
    ]
    images = np.concatenate(list(map(image_hashes, taken)))
    (batch,) = pa.Table.from_batches([its.select(COLUMNS) for its in taken]).combine_chunks().to_batches()
    for spans in spans_in(batch, stored.vocabulary):
        hashes, owners = words_of(spans.texts())
        hashes += images[spans.samples[owners]]
        is_answer = spans.trained & (spans.roles != Role.user)
        yield samples[: len(spans.batch)], Words(hashes, spans.samples[owners]), is_answer[owners]
        samples, images = samples[len(spans.batch) :], images[len(spans.batch) :]
