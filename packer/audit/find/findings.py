"""Which stored samples have which warning.

`Features` is what a worker keeps of the samples of one file, small enough to hold for millions of them. `Audit` gathers
those of a folder, and compares them.
"""

from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from packer.arrays import first_alike, slices_of
from packer.audit.find import near
from packer.audit.find.texts import Spans, Words, mixed, spans_in, words_of
from packer.audit.samples import is_preferred
from packer.model import AS_GIVEN, Json, Role
from packer.store.arrow import flat, map_verified, sizes_of, view
from packer.store.images import image_hashes
from packer.store.tokenizer import Vocabulary, last_vocabulary
from packer.store.tokens import TokensFolder, trained_counts
from packer.warning_table import COMPARING, IF_PREFERRED, NEED_THE_TEXT, WARNINGS, Warn, fix_for
from packer.wording import advice_for
from packer.workers import Workers

OF_ONE_SAMPLE = [name for name in WARNINGS if name not in COMPARING]
EXAMPLES = 5
TOKENS_WORTH_A_POOL = 30_000_000  # about a second of work
PRETOKENIZED = (
    "Pre-tokenized records have no text and no turns to compare the ids with. To check these, tokenize the "
    "conversations themselves."
)
NOT_SOUGHT = (
    "An earlier release of packer wrote this folder and did not look for it. Tokenize the data again to check it."
)
NOT_ASKED = "It is slow to find, so it takes `--near-duplicates`, or for `check` the gate `--fail-on near_duplicate`."


class Audit:
    """Reads every sample once."""

    def __init__(self, tokens: TokensFolder, *, near_duplicates: bool = False, workers: int | None = None) -> None:
        self._tokens = tokens
        features = features_in(tokens, signed=near_duplicates, workers=workers)
        # For the warnings that compare samples: the earlier sample that each one repeats, or -1.
        self.earlier = {"duplicate": features.earlier("duplicate", tokens)}
        if near_duplicates:
            self.earlier["near_duplicate"] = features.earlier("near_duplicate", tokens)
        # For each warning that was looked for: whether each sample has it.
        self.has = {name: features.has(name) for name in OF_ONE_SAMPLE}
        self.has |= {name: earlier >= 0 for name, earlier in self.earlier.items()}

    def count(self, name: str) -> Json:
        """How many samples have this warning, and the ids of the first few."""
        numbers = np.flatnonzero(self.has[name])
        return {"samples": len(numbers), "examples": numbers[:EXAMPLES].tolist()}

    def is_serious(self, name: str) -> np.ndarray:
        """Whether each sample has this warning and would teach the model something wrong by it."""
        if WARNINGS[name].preference_fix == IF_PREFERRED:
            return self.has[name] & self._is_preferred
        return self.has[name] & WARNINGS[name].is_serious

    @cached_property
    def _is_preferred(self) -> np.ndarray:
        """Of preference data, the model learns to avoid the other samples."""
        tokens = self._tokens
        if tokens.task == "sft":
            return np.ones(len(tokens), bool)
        return np.concatenate([is_preferred(batch, tokens.task) for batch in tokens.batches()])

    def found(self) -> dict[str, Json]:
        """The warnings that some sample has, the serious ones first."""
        found = {}
        serious = {name: int(self.is_serious(name).sum()) for name in self.has}
        for name in sorted(self.has, key=lambda name: not serious[name]):
            if (count := self.count(name))["samples"]:
                found[name] = count | {
                    "first": self._tokens.record_of(count["examples"][0]),
                    "serious": serious[name] > 0,
                    "serious_samples": serious[name],
                    "meaning": WARNINGS[name].meaning,
                    "fix": advice_for(self._tokens.manifest.get("part"), fix_for(name, self._tokens.task)),
                }
        return found

    def not_checked(self) -> dict[str, Json]:
        """The warnings whose count says nothing, or with `partly` says nothing of some samples, and why."""
        policies = set(self._tokens.manifest["counts"]["train_on"])
        has_ids, has_text = AS_GIVEN in policies, bool(policies - {AS_GIVEN})
        unchecked = {}
        if has_ids:
            unchecked = {name: {"why": PRETOKENIZED, "partly": has_text} for name in NEED_THE_TEXT}
        if has_text:
            unchecked |= {name: {"why": NOT_SOUGHT, "partly": False} for name in self._tokens.warnings_not_sought}
        if "near_duplicate" not in self.has:
            unchecked["near_duplicate"] = {"why": NOT_ASKED, "partly": False}
        return unchecked


class Features(NamedTuple):
    """Each array has a line for each sample, which is empty if it was not asked for. About 700 bytes a sample."""

    warnings: np.ndarray  # a column for each of OF_ONE_SAMPLE
    record: np.ndarray  # a hash of the source and the line
    exact: np.ndarray  # a hash of the ids, the mask and the images
    signatures: np.ndarray
    bands: np.ndarray

    @classmethod
    def of(cls, spans: Spans, *, warnings: bool = True, signed: bool = False) -> "Features":
        batch, not_asked = spans.batch, np.zeros((len(spans.batch), 0), bool)
        signatures = bands = not_asked
        images = image_hashes(batch)
        if signed:
            hashes, owners = words_of(spans.texts())
            hashes += images[spans.samples[owners]]  # beside other images, no word is the same
            signatures, bands = near.sign(Words(hashes, spans.samples[owners]).grams(near.GRAM), len(batch))
        places = zip(batch.column("source").to_pylist(), view(batch.column("line")).tolist(), strict=True)
        records = [xxhash.xxh3_64_intdigest(source.encode(), line) for source, line in places]
        ids = flat(batch.column("input_ids"))
        exact = [
            xxhash.xxh3_64_intdigest(spans.labels[its].data, xxhash.xxh3_64_intdigest(ids[its].data))
            for its in slices_of(sizes_of(batch.column("input_ids")))
        ]
        found = _warnings_in(spans) if warnings else not_asked
        return cls(found, np.array(records, np.uint64), np.array(exact, np.uint64) + images, signatures, bands)

    @classmethod
    def joined(cls, parts: Iterable["Features"]) -> "Features":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def has(self, warning: str) -> np.ndarray:
        return self.warnings[:, OF_ONE_SAMPLE.index(warning)]

    def earlier(self, warning: str, tokens: TokensFolder) -> np.ndarray:
        """For each sample, the earlier one of which it is a `duplicate` or a `near_duplicate`, or -1.

        A pair has either warning only as a whole, and a recipe's repeat of a record has neither.
        """
        contents, has_pairs = self.exact, tokens.task == "dpo"
        if has_pairs:  # the hash covers the sample, its partner and its side
            chosen, rejected = contents.reshape(-1, 2).T
            contents = ((mixed(chosen) + rejected)[:, None] + np.arange(2, dtype=np.uint64)).ravel()
        numbers = np.arange(len(contents))
        is_original = first_alike(mixed(contents) + self.record) == numbers
        if warning == "duplicate":
            return earlier_equal(contents, is_original)
        stored = near.Stored(tokens.starts, tokens.batch, tokens.vocabulary)
        found = near.near_duplicates(self.signatures, self.bands, self.record, is_original, stored)
        if has_pairs:
            pairs = found.reshape(-1, 2)
            pairs[(pairs < 0).any(axis=1)] = -1
        return found


def earlier_equal(hashes: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each hash, the first that equals it, or -1 if it is the first. Only those `among` are compared."""
    numbers, found = np.flatnonzero(among), np.full(len(hashes), -1)
    firsts = numbers[first_alike(hashes[numbers])]
    found[numbers] = np.where(firsts < numbers, firsts, -1)
    return found


def earlier_samples(tokens: TokensFolder, warning: str, workers: int | None = None) -> np.ndarray:
    """The same as `Audit.earlier[warning]`, without the work for all other warnings."""
    features = features_in(tokens, warnings=False, signed=warning == "near_duplicate", workers=workers)
    return features.earlier(warning, tokens)


def features_of(batch: pa.RecordBatch, vocabulary: Vocabulary, warnings: bool = True, signed: bool = False) -> Features:
    parts = spans_in(batch, vocabulary, questions=signed)
    return Features.joined(Features.of(spans, warnings=warnings, signed=signed) for spans in parts)


def features_in(tokens: TokensFolder, *, workers: int | None = None, **wanted: bool) -> Features:
    tokenizer = tokens.tokenizer_path.absolute(), tokens.manifest["tokenizer_fingerprint"]
    tasks = ((tokens.path.absolute(), file, tokens.passed[file["name"]], tokenizer, wanted) for file in tokens.files)
    is_large = tokens.manifest["counts"]["tokens"] >= TOKENS_WORTH_A_POOL
    with Workers(workers if is_large else 1, None) as pool, closing(pool.run(_features_of_file, tasks)) as parts:
        return Features.joined(parts)


def _features_of_file(task: tuple[Path, Json, set[tuple], tuple[Path, str], dict[str, bool]]) -> Features:
    folder, file, passed, tokenizer, wanted = task
    (batch,) = map_verified(folder, file, passed)
    features = features_of(batch, last_vocabulary(*tokenizer), **wanted)
    # A line that two sources of a recipe read is two records, and no repeat.
    source = xxhash.xxh3_64_intdigest(file.get("source", "").encode())
    return features._replace(record=features.record ^ np.uint64(source))


def _warnings_in(spans: Spans) -> np.ndarray:
    """A sample has a warning if tokenize stored it, or if the warning's own test finds it."""
    batch, answers = spans.batch, _answers_in(spans)
    sizes = sizes_of(batch.column("input_ids")).astype(np.int64), trained_counts(batch)
    stored, texts, found = view(batch.column("notes")), spans.texts(answers["all"]), {}
    for name in OF_ONE_SAMPLE:
        entry = WARNINGS[name]
        found[name] = stored & Warn.__members__.get(name, 0) != 0
        if entry.in_sample:
            found[name] |= entry.in_sample(*sizes)
        if entry.in_answer:
            is_tested = answers[entry.among][answers["all"]]
            fails = np.fromiter(map(entry.in_answer, compress(texts, is_tested.tolist())), bool)
            found[name][spans.samples[answers[entry.among]][fails]] = True
    found["repetition"] &= ~found["unknown_ids"]  # such ids are all spelled alike
    return np.stack(list(found.values()), axis=1)


def _answers_in(spans: Spans) -> dict[str, np.ndarray]:
    """For each choice of `Entry.among`, whether each span is such a trained answer."""
    roles, samples = spans.roles, spans.samples
    is_answer = spans.trained & np.isin(roles, (Role.assistant, Role.unknown))
    # A sample that is one span with no role is plain text, which may have been cut anywhere.
    is_whole = is_answer & ~((roles == Role.unknown) & (np.bincount(samples)[samples] == 1))
    # Markup may part a thought or a call from the reply, and those may well be empty.
    turn_goes_on = np.append(np.isin(roles[1:], (Role.assistant, Role.tool)) & (samples[1:] == samples[:-1]), False)
    # With no roles, several trained spans may be the parts of one answer.
    may_be_a_part = (roles == Role.unknown) & (np.bincount(samples, spans.trained)[samples] > 1)
    return {"all": is_answer, "whole": is_whole, "last": is_whole & ~turn_goes_on & ~may_be_a_part}
