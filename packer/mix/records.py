"""The records of all sources as arrays. The workers read each sample's text once, and keep these few numbers of it.

A record is all its samples: a pair, the turns of --split-turns or the parts of a long text. An item is what stays
together through every stage: a record, or under `group_by` the records of one source that share that field's value.

The two slow judgements, near duplicates and the split, are cached under all that they read. Shares are none of that.
"""

import io
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packer.arrays import first_alike, offsets_of, places_in, slices_of, sums_by, sums_of
from packer.audit.find.findings import OF_ONE_SAMPLE, Features, earlier_equal
from packer.audit.find.near import Stored, near_duplicates
from packer.audit.find.texts import mixed, spans_in
from packer.errors import record_at
from packer.mix import cache
from packer.mix.contamination import TestQuestions, TestSets
from packer.mix.sources import Run, Tokenized
from packer.mix.split import Asked, Clauses, asked_in, held_out, unwrapped
from packer.model import Json, Role
from packer.plan.inputs import commonest_size
from packer.store.arrow import flat, map_stream, numbers, sizes_of, view
from packer.store.manifest import fingerprint
from packer.store.tokenizer import last_vocabulary
from packer.store.tokens import trained_counts


class Copy(NamedTuple):
    """The samples of one file of a source that appear for the nth time, counted from 0, in one phase."""

    source: Tokenized
    file: Json
    samples: slice  # all of the file's
    is_chosen: np.ndarray  # for each of those
    number: int
    phase: int


class Records:
    """Those that gave samples, in the recipe's order. An array has an entry for each, where nothing else is said."""

    def __init__(self, run: Run, sources: list[Tokenized], test_sets: TestSets) -> None:
        self._run, self._recipe, self.sources, self.test_sets = run, run.recipe, sources, test_sets
        self._measured = [_measure(run, source, test_sets) for source in sources]
        self.samples, self._lines, self._warnings = map(self.column, ("samples", "line", "warnings"))
        self.tokens, self.trained = self.column("tokens"), self.column("trained")  # of each sample
        self.hashes = self.column("record_hash")
        names, sizes = zip(*(its for _, entry in self._measured for its in entry["names"]), strict=True)
        self._names = np.array(names, object).repeat(sizes)

        counts = np.array([sum(size for _, size in entry["names"]) for _, entry in self._measured])
        self.source, self.by_source = np.arange(len(sources)).repeat(counts), slices_of(counts)
        self.samples_by_source = slices_of(sums_of(self.samples, counts))

        first_of_each = np.arange(len(self))
        if run.recipe.group_by:
            first_of_each = first_alike(mixed(self.column("group")) + self.source.astype(np.uint64))
        # Items are numbered in the order of their first records, which `heads` has.
        self.heads, self.item = np.unique(first_of_each, return_inverse=True)
        self.owner = self.item.repeat(self.samples)  # the item of each sample
        self.item_hashes = np.zeros(len(self.heads), np.uint64)  # of the ids and masks of its samples, in their order
        np.add.at(self.item_hashes, self.owner, mixed(self.column("exact") + places_in(self.owner).astype(np.uint64)))

    def __len__(self) -> int:
        return len(self.samples)

    def column(self, name: str) -> np.ndarray:
        """One of the arrays of `_measure_file`. It grows bit by bit, since joining would take twice the memory."""
        data = io.BytesIO()
        for folder, _ in self._measured:
            with (folder / name).open("rb") as file:
                shutil.copyfileobj(file, data)
        dtype, shape = self._measured[0][1]["types"][name]
        return np.frombuffer(data.getbuffer(), dtype).reshape(-1, *shape)

    def place(self, record: int) -> Json:
        return {"source": self._names[record], "line": int(self._lines[record])}

    def first(self, which: np.ndarray) -> str:
        """The place of the first record that is true."""
        return record_at(**self.place(int(which.argmax())))

    def have(self, warning: str) -> np.ndarray:
        """Whether any of its samples has the warning."""
        return self._warnings[:, OF_ONE_SAMPLE.index(warning)]

    def totals(self, times: np.ndarray, which: slice = slice(None)) -> dict[str, int]:
        """Of these samples, if sample i appears `times[i]` times."""
        tokens, trained = (int(times[which] @ sizes[which]) for sizes in (self.tokens, self.trained))
        return {"samples": int(times[which].sum()), "tokens": tokens, "trained_tokens": trained}

    def greatest(self, values: np.ndarray) -> np.ndarray:
        """For each record, the greatest of the values of its samples."""
        return np.maximum.reduceat(values, offsets_of(self.samples)[:-1])

    def copies(self, ends: np.ndarray) -> Iterator[Copy]:
        """The files of a part's tokens/, if sample i has appeared `ends[phase, i]` times by the end of each phase."""
        for source, its in zip(self.sources, self.samples_by_source, strict=True):
            edges = its.start + offsets_of([file["samples"] for file in source.files])
            for number, phase in np.ndindex(ends[-1, its].max(), len(ends)):
                for file, samples in zip(source.files, map(slice, edges, edges[1:]), strict=True):
                    if (is_chosen := (ends[:, samples] <= number).sum(axis=0) == phase).any():
                        yield Copy(source, file, samples, is_chosen, number, phase)

    def lack_a_member(self) -> np.ndarray:
        """Judged on whole sources, since the few groups that a `limit` or the split leaves may not show their size."""
        # A pair or the turns of a conversation are one member of a group, and each rollout of a record is one.
        is_one = self.column("has_roles") | (self._recipe.settings.task == "dpo")
        sizes = sums_by(self.item, np.where(is_one, 1, self.samples), len(self.heads))[self.item]
        is_head, groups = self.heads[self.item] == np.arange(len(self)), self.column("group")
        lacking = np.zeros(len(self), bool)
        for source, its in zip(self.sources, self.by_source, strict=True):
            lost = _group_hashes(entry.get("fields", {}).get(self._recipe.group_by) for entry in source.rejected())
            lacking[its] = np.isin(groups[its], lost)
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
            found = self._cached(["near duplicates"], self._near_duplicates, among)
        return np.where(found >= 0, self.heads[found], -1)[self.item]

    def split(self, is_trained: np.ndarray) -> np.ndarray:
        """The three arrays of `held_out`."""
        share, seed = self._recipe.validation, self._recipe.validation_seed

        def compute(is_trained: np.ndarray) -> np.ndarray:
            asked, clauses = Asked(*map(self.column, Asked._fields)), Clauses(*map(self.column, Clauses._fields))
            return np.stack(held_out(unwrapped(asked, clauses), self.item, self.source, share, seed, is_trained))

        return self._cached(["split", str(share), seed], compute, is_trained)

    def _cached(self, question: list, compute: Callable[[np.ndarray], np.ndarray], which: np.ndarray) -> np.ndarray:
        """`question` names all else that `compute` reads beside the records. A source's key covers packer's code."""
        records = [source.key for source in self.sources], self._recipe.group_by, xxhash.xxh3_128_hexdigest(which.data)
        return cache.array([question, records], self._run.stage.scratch, lambda: compute(which))

    def _near_duplicates(self, among: np.ndarray) -> np.ndarray:
        """For each item, the earlier one, or -1."""
        paths = [source.path / file["name"] for source in self.sources for file in source.files]
        starts = offsets_of([file["samples"] for source in self.sources for file in source.files])
        vocabulary = last_vocabulary(self._run.job.tokenizer_folder, self._run.job.tokenizer_fingerprint)
        stored, owners = Stored(starts, lambda index: map_stream(paths[index])[0], vocabulary), self.owner
        signatures, bands = self.column("signatures"), self.column("bands")
        samples = near_duplicates(signatures, bands, owners, among.repeat(self.samples), stored)
        is_alike = np.bincount(owners[samples < 0], minlength=len(self.heads)) == 0
        return np.where(is_alike, owners[samples[offsets_of(self.samples)[self.heads]]], -1)


class _Task(NamedTuple):
    path: Path
    tokenizer: tuple[Path, str]  # its folder and its fingerprint
    signed: bool
    questions: TestQuestions | None
    group_by: str | None


def _measure(run: Run, source: Tokenized, test_sets: TestSets) -> tuple[Path, Json]:
    """A folder with the bytes of each array, and its manifest. It is cached apart: a new test set tokenizes nothing."""
    recipe, folder = run.recipe, source.path.with_suffix(".measured")
    signed = "near_duplicate" in recipe.keys.drop + recipe.gates.fail_on
    key = fingerprint([source.key, signed, test_sets.texts, recipe.group_by])
    if entry := cache.fetch(key, folder):
        return folder, entry
    folder.mkdir()
    tokenizer, questions = (run.job.tokenizer_folder, run.job.tokenizer_fingerprint), test_sets.questions
    tasks = [_Task(source.path / file["name"], tokenizer, signed, questions, recipe.group_by) for file in source.files]
    entry = {"names": [], "types": {}}
    with closing(run.pool.run(_measure_file, tasks)) as results:
        for count, (names, arrays) in enumerate(results, 1):
            entry["names"] += names
            for name, array in arrays.items():
                entry["types"][name] = array.dtype.str, array.shape[1:]
                with (folder / name).open("ab") as file:
                    file.write(array.tobytes())
            run.progress(f"measuring {source.name}", count / len(tasks))
    cache.store(key, folder, entry)
    return folder, entry


def _measure_file(task: _Task) -> tuple[list[tuple[str, int]], dict[str, np.ndarray]]:
    """The name of each data file with its number of records, and the arrays."""
    (batch,) = map_stream(task.path)
    parts = list(spans_in(batch, last_vocabulary(*task.tokenizer)))
    features = Features.joined(Features.of(spans, signed=task.signed) for spans in parts)
    firsts = np.flatnonzero(np.append(True, features.record[1:] != features.record[:-1]))  # no record spans two files
    all_asked, all_clauses = zip(*map(asked_in, parts), strict=True)
    asked = Asked(*map(np.concatenate, zip(*all_asked, strict=True))).by_record(firsts, features.exact)
    clauses = Clauses(*map(np.concatenate, zip(*all_clauses, strict=True)))
    held = np.full(len(batch), -1, np.int32)
    if task.questions:
        held = np.concatenate([task.questions.held_in(spans) for spans in parts])
    roles, names = batch.column("roles"), batch.column("source").take(numbers(firsts)).to_pylist()
    groups = batch.column(task.group_by).take(numbers(firsts)).to_pylist() if task.group_by else []
    return [(name, len(list(run))) for name, run in groupby(names)], {
        **asked._asdict(),
        **clauses._asdict(),
        # For each sample.
        **{name: getattr(features, name) for name in ("exact", "signatures", "bands")},
        "tokens": sizes_of(batch.column("input_ids")).astype(np.int64),
        "trained": trained_counts(batch).astype(np.int64),
        # For each record.
        **{name: view(batch.column(name))[firsts] for name in ("line", "record_hash")},
        "samples": np.diff(firsts, append=len(batch)),
        "has_roles": sums_of(flat(roles) == Role.unknown, sizes_of(roles))[firsts] == 0,
        "warnings": np.logical_or.reduceat(features.warnings, firsts),
        "test_question": np.maximum.reduceat(held, firsts),
        "group": _group_hashes(groups),
    }


def _group_hashes(values: Iterable[Any]) -> np.ndarray:
    """A rejected record may hold 1 where the column holds 1.0."""
    plain = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
    texts = (json.dumps(value, sort_keys=True).encode() for value in plain)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)
