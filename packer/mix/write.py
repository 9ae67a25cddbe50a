"""Write a part of the output: its tokens/ and its rejected.jsonl.

Each file of tokens/ holds samples of one source, and the manifest names it. Records that appear again stand in files
of their own, whose `copy` counts up from 0, and so do those of a later `phase`. So a sample needs no column that a kept
field could clash with.
"""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import offsets_of
from packer.errors import PackerError
from packer.mix.choose import Fates
from packer.mix.recipe import Recipe
from packer.mix.records import Records
from packer.mix.sources import Found, Run, Tokenized, with_urls_shown
from packer.model import Json
from packer.store.arrow import map_stream, numbers, view, write_stream
from packer.store.images import IMAGE_SPANS, SPANS_TYPE, ImageStore, spans_in, write_images
from packer.store.manifest import checksum, fingerprint, write_manifest
from packer.store.staging import renamed_to
from packer.store.tokens import REJECTED
from packer.tokenizing.job import Job
from packer.tokenizing.serving import prepare_for_serving
from packer.workers import Workers

TOKENS_WORTH_A_POOL = 20_000_000
SUMMED = ("train_on", "changed_by_reason")  # over the whole of each source that a part uses
ONE_TYPE = "Give the field one type in all sources, or leave it out of `keep` in one."


class _Task(NamedTuple):
    source: str
    origin: Path
    chosen: np.ndarray  # for each of its samples
    copy: int
    phase: int
    schema: pa.Schema
    path: Path
    scratch: Path


def made_from(recipe: Recipe, sources: list[Tokenized], test_sets: list[Found]) -> Json:
    return {
        "input_fingerprint": fingerprint([source.found.fingerprint for source in sources]),
        "recipe": with_urls_shown(recipe.document),
        "test_fingerprints": [its.fingerprint for its in test_sets],
    }


def manifest_body(job: Job, sources: list[Tokenized], figures: Json) -> Json:
    """Its `settings` are the recipe's own, widened so that they hold for the samples of every source."""
    all_settings = [source.found.settings for source in sources]
    body, splits = job.made_from(), {settings.split_turns for settings in all_settings}
    body["settings"] |= {
        "max_length": max(settings.max_length for settings in all_settings),
        "split_turns": max(splits, key=(False, None, True).index),
        "keep": list(dict.fromkeys(name for settings in all_settings for name in settings.keep)),
    }
    return body | {
        "sources": {
            its.name: {"fingerprint": its.found.fingerprint, "settings": its.summary["settings"], **figures[its.name]}
            for its in sources
        },
    }


def write_part(run: Run, job: Job, part: str, fates: Fates, body: Json) -> Json:
    """Returns what the model's config needs after training on this part."""
    run.progress(f"writing {part}", None)
    folder, records = run.stage.new / part, fates.records
    # The validation part has no rejected record, since only what is left can be held out.
    times, gone = (fates.times, fates.entries()) if part == "train" else (fates.held_out, ())
    ends = fates.ends if part == "train" else times.repeat(records.samples).astype(np.int16)[None]
    shutil.copytree(job.tokenizer_folder, folder / "tokenizer")
    reasons: Counter = Counter()
    with (folder / REJECTED).open("w") as file:
        for entry in gone:
            reasons[entry["reason"]] += 1
            file.write(json.dumps(entry | {"detail": run.recipe.in_keys(entry["detail"])}) + "\n")
    files = _write_samples(run, folder.absolute() / "tokens", records, ends)
    if stored := [batch for source in records.sources for batch in source.image_batches()]:
        files += write_images(folder / "tokens", files, ImageStore(stored, str(folder)).__getitem__)

    kept = int(np.count_nonzero(times))
    used = [source for source, its in zip(records.sources, records.by_source, strict=True) if times[its].any()]
    counts = {
        "records": kept + reasons.total(),
        "kept": kept,
        **records.totals(ends[-1]),
        "rejected": reasons.total(),
        "rejected_by_reason": dict(sorted(reasons.items())),
        **{key: dict(sum((Counter(source.summary[key]) for source in used), Counter())) for key in SUMMED},
        "input_warnings": [
            run.recipe.in_keys(f"{source.name}: {text}") for source in used for text in source.summary["input_warnings"]
        ],
    }
    body = body | {"part": part, "counts": counts, "rejected_checksum": checksum(folder / REJECTED), "files": files}
    write_manifest(folder / "tokens", "tokens", body)
    return prepare_for_serving(folder, job)


def _write_samples(run: Run, folder: Path, records: Records, ends: np.ndarray) -> list[Json]:
    """Returns the files, for the manifest."""
    folder.mkdir()
    schema, scratch = _shared_schema(records.sources), run.stage.scratch.absolute()
    tasks: list[_Task] = []
    for source, _, copy, phase, is_chosen in _layers(records, ends):
        by_file = np.split(is_chosen, offsets_of([file["samples"] for file in source.files])[1:-1])
        for file, chosen in zip(source.files, by_file, strict=True):
            if chosen.any():
                origin, path = source.path / file["name"], folder / f"{len(tasks):08}.arrow"
                tasks.append(_Task(source.name, origin, chosen, copy, phase, schema, path, scratch))
    pool = run.pool if run.pool.ray or ends[-1] @ records.tokens >= TOKENS_WORTH_A_POOL else Workers(1, None)
    with closing(pool.run(_write_file, tasks)) as files:
        return list(files)


def _layers(records: Records, ends: np.ndarray) -> Iterator[tuple[Tokenized, slice, int, int, np.ndarray]]:
    """In the order of tokens/: a source, its samples, a copy, a phase, and which of the samples these have."""
    for source, its in zip(records.sources, records.samples_by_source, strict=True):
        for copy in range(ends[-1, its].max()):
            phases = (ends[:, its] <= copy).sum(axis=0)
            for phase in range(len(ends)):
                yield source, its, copy, phase, phases == phase


def trained_already(fates: Fates) -> np.ndarray:
    """For each sample of the training part, whether the run has trained it. Those are its first copies."""
    layers = _layers(fates.records, fates.ends)
    return np.concatenate([fates.begun.done[its][is_chosen] > copy for _, its, copy, _, is_chosen in layers])


def _shared_schema(sources: list[Tokenized]) -> pa.Schema:
    """Every field that any source keeps, in a type that holds the values of all."""
    has_images = any(source.summary["images"] for source in sources)
    schema = pa.schema([(IMAGE_SPANS, SPANS_TYPE)] if has_images else [])
    for source in sources:
        (batch,) = map_stream(source.path / source.files[0]["name"])
        try:
            schema = pa.unify_schemas([schema, batch.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise PackerError(
                f"{source.name} keeps a field in another type than an earlier source ({error}).", ONE_TYPE
            ) from None
    return schema


def _write_file(task: _Task) -> Json:
    (batch,) = map_stream(task.origin)
    if not task.chosen.all():
        batch = batch.take(numbers(np.flatnonzero(task.chosen)))
    if batch.schema != task.schema:
        batch = pa.record_batch([_column(batch, field) for field in task.schema], task.schema)
    with renamed_to(task.path, task.scratch) as path:
        write_stream(path, [batch])
        its_checksum = checksum(path)
    lines = view(batch.column("line"))
    file = {"name": task.path.name, "checksum": its_checksum, "samples": batch.num_rows}
    file["lines"] = [int(lines.min()), int(lines.max())]
    return file | {"source": task.source, "copy": task.copy, "phase": task.phase}


def _column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name == IMAGE_SPANS:
        return spans_in(batch)
    if field.name not in batch.schema.names:
        return pa.nulls(batch.num_rows, field.type)
    try:
        return batch.column(field.name).cast(field.type)
    except pa.ArrowException as error:
        raise PackerError(
            f"{batch.column('source')[0]}: `{field.name}` does not fit the type that other sources give it ({error}).",
            ONE_TYPE,
        ) from None
