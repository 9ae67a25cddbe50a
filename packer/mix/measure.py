"""The workers read each sample's text once, and keep a few numbers of it. All later stages decide from those."""

import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packer.arrays import sums_of
from packer.audit.find.findings import Features
from packer.audit.find.texts import spans_in
from packer.mix.cache import Cache
from packer.mix.contamination import TestQuestions, TestSets
from packer.mix.sources import Run, Tokenized
from packer.mix.split import Asked, Clauses, asked_in
from packer.model import Json, Role
from packer.store.arrow import flat, map_stream, numbers, sizes_of, view
from packer.store.manifest import checksum, fingerprint
from packer.store.staging import renamed_to
from packer.store.tokenizer import last_vocabulary
from packer.store.tokens import trained_counts
from packer.tokenizing.job import Job


class _Task(NamedTuple):
    samples: Path
    path: Path
    tokenizer: tuple[Path, str]  # its folder and its fingerprint
    signed: bool
    questions: TestQuestions | None
    group_by: str | None


def measure(run: Run, job: Job, source: Tokenized, test_sets: TestSets) -> list[Path]:
    """For each of the source's files, a file of arrays. They are cached apart, so a new test set tokenizes nothing."""
    recipe, folder = run.recipe, source.path.with_name(f"{source.path.name}-measured")
    signed = "near_duplicate" in recipe.drop + recipe.fail_on
    tokenizer = job.tokenizer_folder, job.tokenizer_fingerprint
    paths = {source.path / file["name"]: folder / f"{file['name']}.npz" for file in source.files}

    def make(folder: Path) -> Json:
        folder.mkdir()
        files = []
        tasks = [_Task(*both, tokenizer, signed, test_sets.questions, recipe.group_by) for both in paths.items()]
        with closing(run.pool.run(_measure_file, tasks)) as results:
            for file in results:
                files.append(file)
                run.progress(f"measuring {source.name}", len(files) / len(tasks))
        return {"files": files}

    Cache().fetch_or_make(fingerprint([source.key, signed, test_sets.texts, recipe.group_by]), folder, make)
    return list(paths.values())


def _measure_file(task: _Task) -> Json:
    (batch,) = map_stream(task.samples)
    parts = list(spans_in(batch, last_vocabulary(*task.tokenizer)))
    features = Features.joined(Features.of(spans, signed=task.signed) for spans in parts)
    firsts = np.flatnonzero(np.append(True, features.record[1:] != features.record[:-1]))  # no record spans two files
    all_asked, all_clauses = zip(*map(asked_in, parts), strict=True)
    asked = Asked(*map(np.concatenate, zip(*all_asked, strict=True))).by_record(firsts, features.exact)
    clauses = Clauses(*map(np.concatenate, zip(*all_clauses, strict=True)))
    held = np.full(len(batch), -1, np.int32)
    if task.questions:
        held = np.concatenate([task.questions.held_in(spans) for spans in parts])
    roles, names = batch.column("roles"), batch.column("source").dictionary_encode()
    groups = batch.column(task.group_by).take(numbers(firsts)).to_pylist() if task.group_by else []
    arrays: Json = {
        "names": np.array(names.dictionary.to_pylist()),
        **asked._asdict(),
        **clauses._asdict(),
        # For each sample.
        **{name: getattr(features, name) for name in ("exact", "signatures", "bands")},
        "tokens": sizes_of(batch.column("input_ids")).astype(np.int64),
        "trained": trained_counts(batch).astype(np.int64),
        # For each record.
        "name": view(names.indices)[firsts],
        "line": view(batch.column("line"))[firsts],
        "record_hash": view(batch.column("record_hash"))[firsts],
        "samples": np.diff(firsts, append=len(batch)),
        "has_roles": sums_of(flat(roles) == Role.unknown, sizes_of(roles))[firsts] == 0,
        "warnings": np.logical_or.reduceat(features.warnings, firsts),
        "test_question": np.maximum.reduceat(held, firsts),
        "group": group_hashes(groups),
    }
    with renamed_to(task.path, task.path.parent.parent) as path, path.open("wb") as file:
        np.savez(file, **arrays)
    return {"name": task.path.name, "checksum": checksum(task.path)}


def group_hashes(values: Iterable[Any]) -> np.ndarray:
    """A rejected record may hold 1 where the column holds 1.0."""
    plain = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
    return np.array(
        [xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True).encode()) for value in plain], np.uint64
    )
