"""The records of all sources, and the items that they form, as arrays.

A record is all its samples: a pair, the turns of --split-turns or the parts of a long text. An item is what stays
together through every stage: a record, or under `group_by` the records of one source that share that field's value.

The two slow judgements, near duplicates and the split, are cached under all that they read. Shares are none of that.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from packer.arrays import first_alike, offsets_of, places_in, slices_of, sums_by
from packer.audit.find.findings import OF_ONE_SAMPLE, earlier_equal
from packer.audit.find.near import Stored, near_duplicates
from packer.audit.find.texts import mixed
from packer.errors import record_at
from packer.mix.cache import Cache
from packer.mix.measure import group_hashes
from packer.mix.sources import Run, Tokenized
from packer.mix.split import Asked, Clauses, held_out, unwrapped
from packer.model import Json
from packer.plan.inputs import commonest_size
from packer.store.arrow import map_stream
from packer.store.manifest import fingerprint
from packer.store.tokenizer import last_vocabulary
from packer.tokenizing.job import Job

LARGE = ("signatures", "bands", *Asked._fields, *Clauses._fields)  # so they are loaded only while they are needed


class Records:
    """Those that gave samples, in the recipe's order. An array has an entry for each, where nothing else is said."""

    def __init__(self, run: Run, job: Job, sources: list[Tokenized], measured: list[Path]) -> None:
        self._recipe, self._scratch, self._measured, self.sources = run.recipe, run.stage.scratch, measured, sources
        self._vocabulary = last_vocabulary(job.tokenizer_folder, job.tokenizer_fingerprint)
        files = list(map(_load, measured))
        self._columns = columns = {name: np.concatenate([file[name] for file in files]) for name in files[0]}
        self.samples = columns["samples"]
        self.tokens, self.trained = columns["tokens"], columns["trained"]  # of each sample
        self.hashes, self.test_questions = columns["record_hash"], columns["test_question"]

        self._files = [source.path / file["name"] for source in sources for file in source.files]
        self._starts = offsets_of([file["samples"] for source in sources for file in source.files])
        sizes = np.array([source.summary["samples"] for source in sources])
        counts = np.diff(np.searchsorted(self.samples.cumsum(), sizes.cumsum(), "right"), prepend=0)
        self.by_source, self.samples_by_source = slices_of(counts), slices_of(sizes)
        self.source = np.arange(len(sources)).repeat(counts)

        first_of_each = np.arange(len(self))
        if run.recipe.group_by:
            first_of_each = first_alike(mixed(columns["group"]) + self.source.astype(np.uint64))
        # Items are numbered in the order of their first records, which `heads` has.
        self.heads, self.item = np.unique(first_of_each, return_inverse=True)
        self.owner = self.item.repeat(self.samples)  # the item of each sample

    def __len__(self) -> int:
        return len(self.samples)

    def place(self, record: int) -> Json:
        return {"source": self._columns["name"][record], "line": int(self._columns["line"][record])}

    def first(self, which: np.ndarray) -> str:
        """The place of the first record that is true."""
        return record_at(**self.place(int(which.argmax())))

    def have(self, warning: str) -> np.ndarray:
        """Whether any of its samples has the warning."""
        return self._columns["warnings"][:, OF_ONE_SAMPLE.index(warning)]

    def totals(self, times: np.ndarray, which: slice = slice(None)) -> dict[str, int]:
        """Of these samples, if sample i appears `times[i]` times."""
        tokens, trained = (int(times[which] @ sizes[which]) for sizes in (self.tokens, self.trained))
        return {"samples": int(times[which].sum()), "tokens": tokens, "trained_tokens": trained}

    def greatest(self, values: np.ndarray) -> np.ndarray:
        """For each record, the greatest of the values of its samples."""
        return np.maximum.reduceat(values, offsets_of(self.samples)[:-1])

    def with_their_groups(self, which: np.ndarray) -> np.ndarray:
        return (self.item_sums(which) > 0)[self.item]

    def item_sums(self, values: np.ndarray) -> np.ndarray:
        """For each item, the sum of the values of its records."""
        return sums_by(self.item, values.astype(np.int64), len(self.heads))

    @cached_property
    def item_hashes(self) -> np.ndarray:
        """For each item, a hash of the ids and masks of its samples, in their order."""
        hashes, owners = np.zeros(len(self.heads), np.uint64), self.owner
        np.add.at(hashes, owners, mixed(self._columns["exact"] + places_in(owners).astype(np.uint64)))
        return hashes

    def lack_a_member(self) -> np.ndarray:
        """Judged on whole sources, since the few groups that a `limit` or the split leaves may not show their size."""
        # A pair or the turns of a conversation are one member of a group, and each rollout of a record is one.
        is_one = self._columns["has_roles"] | (self._recipe.settings.task == "dpo")
        sizes = self.item_sums(np.where(is_one, 1, self.samples))[self.item]
        is_head = self.heads[self.item] == np.arange(len(self))
        lacking = np.zeros(len(self), bool)
        for source, its in zip(self.sources, self.by_source, strict=True):
            lost = group_hashes(entry.get("fields", {}).get(self._recipe.group_by) for entry in source.rejected())
            lacking[its] = np.isin(self._columns["group"][its], lost)
            if len(intact := sizes[its][is_head[its] & ~lacking[its]]):
                lacking[its] |= sizes[its] < commonest_size(intact)
        return lacking

    def earlier(self, warning: str, among: np.ndarray) -> np.ndarray:
        """The first record of the item that its own is a `duplicate` or a `near_duplicate` of, or -1.

        Only those `among` are compared. All samples of an item have to be such, and never of one another: a pair's two
        samples are much alike.
        """
        if warning == "duplicate":
            found = earlier_equal(self.item_hashes, among[self.heads])
        else:
            question = ["near duplicates", xxhash.xxh3_128_hexdigest(among.tobytes())]
            found = self._cached(question, lambda: self._near_duplicates(among))
        return np.where(found >= 0, self.heads[found], -1)[self.item]

    def split(self, trained: np.ndarray) -> np.ndarray:
        """The two arrays of `held_out`."""
        share, seed = self._recipe.validation, self._recipe.validation_seed

        def compute() -> np.ndarray:
            asked, clauses = Asked(*map(self._large, Asked._fields)), Clauses(*map(self._large, Clauses._fields))
            return np.stack(held_out(unwrapped(asked, clauses), self.item, self.source, share, seed, trained))

        return self._cached(["split", str(share), seed, xxhash.xxh3_128_hexdigest(trained.tobytes())], compute)

    def _cached(self, question: list, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """`question` names all that `compute` reads beside the records. A source's key covers packer's code too."""
        key = fingerprint([question, [source.key for source in self.sources], self._recipe.group_by])
        return Cache().array(key, self._scratch, compute)

    def _near_duplicates(self, among: np.ndarray) -> np.ndarray:
        """For each item, the earlier one, or -1."""
        owners = self.owner
        stored = Stored(self._starts, lambda index: map_stream(self._files[index])[0], self._vocabulary)
        signatures, bands = self._large("signatures"), self._large("bands")
        samples = near_duplicates(signatures, bands, owners, among.repeat(self.samples), stored)
        is_alike = np.bincount(owners[samples < 0], minlength=len(self.heads)) == 0
        return np.where(is_alike, owners[samples[offsets_of(self.samples)[self.heads]]], -1)

    def _large(self, name: str) -> np.ndarray:
        """It grows file by file, since joining would take twice the memory."""
        data = bytearray()
        for path in self._measured:
            with np.load(path) as arrays:
                part = arrays[name]
            data += part.tobytes()
        return np.frombuffer(data, part.dtype).reshape(-1, *part.shape[1:])


def _load(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        columns = {name: arrays[name] for name in arrays if name not in LARGE}
    columns["name"] = columns.pop("names").astype(object)[columns["name"]]
    return columns
