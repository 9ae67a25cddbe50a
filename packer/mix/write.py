"""Write a part of the output: its tokens/ and its rejected.jsonl.

Each file of tokens/ holds samples of one source, and the manifest names it. Records that appear again stand in files
of their own, whose `copy` counts up from 0, and so do those of a later `phase`. So a sample needs no column that a kept
field could clash with, and other shares leave most files as they are. Those are linked from the earlier output.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import xxhash

from packer.errors import PackerError
from packer.mix.choose import Fates
from packer.mix.recipe import Recipe, with_urls_shown
from packer.mix.records import Copy
from packer.mix.sources import Found, Run, Tokenized
from packer.model import Json
from packer.store.arrow import map_stream, numbers, view, write_stream
from packer.store.disk import link_or_copy
from packer.store.images import IMAGE_SPANS, SPANS_TYPE, ImageStore, spans_in, write_images
from packer.store.manifest import checksum, fingerprint, read_manifest, verify, write_manifest
from packer.store.staging import renamed_to
from packer.store.tokens import REJECTED, times_weight
from packer.tokenizing.serving import prepare_for_serving
from packer.wording import in_keys
from packer.workers import in_parallel

SUMMED = ("train_on", "changed_by_reason")  # over the whole of each source that a part uses


def made_from(recipe: Recipe, sources: list[Found], test_sets: list[Found]) -> Json:
    return {
        "input_fingerprint": fingerprint([its.fingerprint for its in sources]),
        "recipe": with_urls_shown(recipe.document),
        "test_fingerprints": [its.fingerprint for its in test_sets],
    }


def manifest_body(run: Run, sources: list[Tokenized], figures: Json) -> Json:
    """Its `settings` are the recipe's own, widened so that they hold for the samples of every source."""
    body, all_settings = run.job.made_from(), [source.found.settings for source in sources]
    body["settings"] |= {
        "max_length": max(settings.max_length for settings in all_settings),
        "split_turns": max((settings.split_turns for settings in all_settings), key=(False, None, True).index),
        "keep": list(dict.fromkeys(name for settings in all_settings for name in settings.keep)),
    }
    body["sources"] = {
        its.name: {"fingerprint": its.found.fingerprint, "settings": its.summary["settings"], **figures[its.name]}
        for its in sources
    }
    return body


def write_part(run: Run, part: str, fates: Fates, body: Json) -> Json:
    """Returns what the model's config needs after training on this part."""
    run.progress(f"writing {part}", None)
    folder, records = run.stage.new / part, fates.records
    # The validation part has no rejected record, since only what is left can be held out.
    times, gone = (fates.times, fates.entries()) if part == "train" else (fates.held_out, ())
    ends = fates.ends if part == "train" else times.repeat(records.samples).astype(np.int16)[None]
    shutil.copytree(run.job.tokenizer_folder, folder / "tokenizer")
    reasons: Counter = Counter()
    with (folder / REJECTED).open("w") as file:
        for entry in gone:
            reasons[entry["reason"]] += 1
            file.write(json.dumps(entry) + "\n")
    files = _write_samples(run, part, records.copies(ends), _shared_schema(records.sources))
    if stored := [path for source in records.sources for path in source.path.glob("images-*")]:
        images = ImageStore((batch for path in stored for batch in map_stream(path)), str(folder))
        files += write_images(folder / "tokens", files, images.__getitem__)

    kept = int(np.count_nonzero(times))
    used = [source for source, its in zip(records.sources, records.by_source, strict=True) if times[its].any()]
    counts = {
        "records": kept + reasons.total(),
        "kept": kept,
        **records.totals(ends[-1]),
        "rejected": reasons.total(),
        "rejected_by_reason": dict(sorted(reasons.items())),
        **{key: dict(sum((Counter(source.summary[key]) for source in used), Counter())) for key in SUMMED},
        "input_warnings": [f"{its.name}: {in_keys(text)}" for its in used for text in its.summary["input_warnings"]],
    }
    body = body | {"part": part, "counts": counts, "rejected_checksum": checksum(folder / REJECTED), "files": files}
    write_manifest(folder / "tokens", "tokens", body)
    return prepare_for_serving(folder, run.job)


def _write_samples(run: Run, part: str, copies: Iterator[Copy], schema: pa.Schema) -> list[Json]:
    """Returns the files, for the manifest. Threads will do, since Arrow and xxhash do the work."""
    folder, published = run.stage.new / part / "tokens", run.stage.root / part / "tokens"
    folder.mkdir()
    earlier: dict[str, Json] = {}
    with suppress(PackerError):
        earlier = {file.get("made_from"): file for file in read_manifest(published)["files"]}

    def write(task: tuple[int, Copy]) -> Json:
        number, copy = task
        path, weight = folder / f"{number:08}.arrow", float(run.recipe.sources[copy.source.name].weight)
        key = fingerprint([copy.file["checksum"], xxhash.xxh3_128_hexdigest(copy.is_chosen.data), weight, str(schema)])
        try:
            file = earlier[key]
            verify(published, file)
            link_or_copy(published / file["name"], path)
        except (KeyError, PackerError):  # it is new, or damaged
            batch = _samples_of(copy, weight, schema)
            with renamed_to(path, run.stage.scratch) as temporary:
                file = {"checksum": write_stream(temporary, [batch]), "samples": len(batch)}
            lines = view(batch.column("line"))
            file["lines"] = [int(lines.min()), int(lines.max())]
        place = {"source": copy.source.name, "copy": copy.number, "phase": copy.phase, "made_from": key}
        return {"name": path.name} | {name: file[name] for name in ("checksum", "samples", "lines")} | place

    # Each thread keeps about 15 MB of Arrow's for good.
    return in_parallel(write, enumerate(copies), run.pool.count or os.cpu_count() or 1)


def _samples_of(copy: Copy, weight: float, schema: pa.Schema) -> pa.RecordBatch:
    (batch,) = map_stream(copy.source.path / copy.file["name"])
    batch = batch.take(numbers(np.flatnonzero(copy.is_chosen)))
    if weight != 1:
        batch = times_weight(batch, weight)
    if batch.schema == schema:
        return batch
    columns = {field.name: pa.nulls(len(batch), field.type) for field in schema}
    columns |= dict(zip(batch.schema.names, batch.columns, strict=True)) | {IMAGE_SPANS: spans_in(batch)}
    try:
        return pa.record_batch([columns[field.name].cast(field.type) for field in schema], schema)
    except pa.ArrowException as error:
        raise _other_type(copy.source, error) from None


def _shared_schema(sources: list[Tokenized]) -> pa.Schema:
    """Every field that any source keeps, in a type that holds the values of all."""
    has_images = any(source.summary["images"] for source in sources)
    schema = pa.schema([(IMAGE_SPANS, SPANS_TYPE)] if has_images else [])
    for source in sources:
        (batch,) = map_stream(source.path / source.files[0]["name"])
        try:
            schema = pa.unify_schemas([schema, batch.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise _other_type(source, error) from None
    return schema


def _other_type(source: Tokenized, error: Exception) -> PackerError:
    return PackerError(
        f"{source.name} keeps a field in another type than other sources ({error}).",
        "Give the field one type in all sources, or leave it out of `keep` in one.",
    )
