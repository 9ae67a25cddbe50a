"""The chunk function: one chunk of input to one file of tokens/. A process pool or Ray runs it."""

import json
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from packer.encode.encoder import Encoder
from packer.errors import InvalidRecord, OfNoUse, PackerError, record_at
from packer.model import Json, Samples
from packer.read.chunks import Chunk
from packer.store.arrow import view, write_stream
from packer.store.images import IMAGE_SPANS, Inbox, spans_column
from packer.store.kept import merge_types, type_of
from packer.store.manifest import checksum, code_fingerprint, fingerprint
from packer.store.staging import Stage, renamed_to
from packer.store.stops import endings_in
from packer.store.tokenizer import Vocabulary
from packer.store.tokens import Origins, to_batch, trained_counts
from packer.tokenizing.job import Job
from packer.tokenizing.pipeline import Pipeline, Record
from packer.warning_table import Warn

# Loading a tokenizer takes up to seconds, so a worker keeps its last one for later chunks, sources and runs.
_last = threading.local()


def tokenize_chunk(task: tuple[Job, Stage, Chunk]) -> Json:
    """Write the chunk's samples to `stage.saved`, unless an earlier run did, and report on them."""
    job, stage, chunk = task
    key = fingerprint([chunk.fingerprint, job.made_from(), job.fast_refusal, job.replays, code_fingerprint("**/*.py")])
    samples_path, report_path = stage.saved / f"{key}.arrow", stage.saved / f"{key}.json"
    inbox = Inbox(chunk.folders, job.settings.image_folder, stage.saved)
    with suppress(OSError, ValueError, KeyError):
        report = json.loads(report_path.read_bytes())
        is_whole = report.pop("seal") == fingerprint(report) and report["checksum"] in (None, _checksum(samples_path))
        if is_whole and inbox.still_serves(report):
            return {**report, "name": samples_path.name, "reused": True}  # a saved name could lead anywhere

    batch, report = samples_of(job, chunk, stage.saved)
    content = fingerprint([chunk.fingerprint, report["images"]]) if report["images"] else chunk.fingerprint
    report.update(content=content, name=samples_path.name, checksum=None)
    report["bytes"] = chunk.size
    if batch is not None:
        with renamed_to(samples_path, stage.scratch) as path:
            report["checksum"] = write_stream(path, [batch])
        report["endings"] = endings_in(batch, _pipeline_for(job).encoder.vocabulary)
    with renamed_to(report_path, stage.scratch) as path:
        path.write_text(json.dumps({**report, "seal": fingerprint(report)}))
    return {**report, "reused": False}


def samples_of(job: Job, chunk: Chunk, images_to: Path | None = None) -> tuple[pa.RecordBatch | None, Json]:
    pipeline, inbox = _pipeline_for(job), Inbox(chunk.folders, job.settings.image_folder, images_to)
    counts: Counter = Counter()
    records: list[Record] = []
    parts: list[Samples] = []
    for some, samples in pipeline.run(chunk, counts, inbox):
        parts += [samples] if samples else []
        for record in some:
            if isinstance(refusal := record.refusal, InvalidRecord) and not job.settings.skip_invalid:
                _type_changes(records)  # an earlier fault comes first
                raise InvalidInput(f"{record_at(record.source, record.line)}: {refusal.detail}", refusal.way_out)
            records.append(record)
            # Their memory is better used by the next batch, while it is still in the cache.
            record.content, record.drafts = None, []

    kept = [record for record in records if record.samples]
    rejected = [_rejection(record) for record in records if not record.samples]
    counts.update(records=len(records), kept=len(kept), samples=0, trained_tokens=0)
    counts.update(f"rejected:{entry['reason']}" for entry in rejected)
    type_changes = _type_changes(kept) if job.settings.keep or job.settings.task != "sft" else []
    batch = None
    if kept:
        samples = Samples.end_to_end(parts)
        types = type_changes[-1][1] if type_changes else {}
        batch = to_batch(samples, _origins(kept, with_fields=bool(types)), types)
        images = [sample.outline.images for record in kept for sample in record.samples] if inbox.known else []
        if any(images):
            batch = batch.append_column(IMAGE_SPANS, spans_column(samples, images))
            counts["images"] = sum(map(len, images))
        _count(kept, samples, batch, pipeline.encoder.vocabulary, counts)
    lines = [record.line for record in kept] or [0]
    report: Json = {"counts": dict(counts), "rejected": rejected, "types": type_changes}
    report |= {"images": list(dict.fromkeys(image.key for image in inbox.known.values())), "image_files": inbox.outside}
    report["lines"] = [min(lines), max(lines)]
    if not kept and records and isinstance(first := records[0].refusal, InvalidRecord):
        report["way_out"] = first.way_out
    return batch, report


class InvalidInput(PackerError):
    """Its way out still lacks the pointer to --skip-invalid, which names a file that a worker does not know."""


def _pipeline_for(job: Job) -> Pipeline:
    if getattr(_last, "job", None) != repr(job):  # as values, a variable of 1 would equal one of True
        is_fast = not job.fast_refusal
        # No fingerprint covers what a tokenizer's own code does.
        key = (job.tokenizer_fingerprint, is_fast, job.trust_remote_code and job.tokenizer_folder)
        if getattr(_last, "key", None) != key:
            vars(_last).clear()
            _last.encoder = Encoder(job.tokenizer_folder, job.tokenizer_source, job.trust_remote_code, is_fast)
            _last.key = key
        _last.pipeline, _last.job = Pipeline(job, _last.encoder), repr(job)
    return _last.pipeline


def _origins(records: list[Record], with_fields: bool) -> Origins:
    owners = [record for record in records for _ in record.samples]
    samples = [sample for record in records for sample in record.samples]
    return Origins(
        sources=[record.source for record in owners],
        lines=[record.line for record in owners],
        hashes=[record.hash or 0 for record in owners],
        full_lengths=[sample.full_length for sample in samples],
        turns_cut=[sample.turns_cut for sample in samples],
        fields=[fields for record in records for fields in kept_fields(record)] if with_fields else [],
    )


def kept_fields(record: Record) -> list[Json]:
    """For each of its samples."""
    if record.sample_fields:
        return [record.fields | own for own in record.sample_fields]
    return [record.fields] * len(record.samples)


def _rejection(record: Record) -> Json:
    refusal = record.refusal
    assert refusal
    entry: Json = {"source": record.source, "line": record.line, "reason": refusal.reason, "detail": refusal.detail}
    if isinstance(refusal, OfNoUse) and refusal.full_length:
        entry["full_length"] = refusal.full_length
    if record.hash is not None:
        entry["record_hash"] = record.hash
    if record.fields:
        entry["fields"] = record.fields
    return entry


def _type_changes(records: list[Record]) -> list[tuple[str, Json]]:
    """Each record at which the types of the kept fields had to widen, and the types from there on."""
    types: Json = {}
    changes = []
    for record in records:
        for fields in kept_fields(record) if record.samples else []:
            place, before = record_at(record.source, record.line), dict(types)
            merge_types(types, {name: type_of(value) for name, value in fields.items()}, place)
            if types != before:
                changes.append((place, dict(types)))
    return changes


def _count(
    kept: list[Record], samples: Samples, batch: pa.RecordBatch, vocabulary: Vocabulary, counts: Counter
) -> None:
    for (policy, markup), times in Counter((record.train_on, record.markup) for record in kept).items():
        counts.update({f"train_on:{policy}": times, f"markup:{markup}": times})
    counts.update(f"changed:{reason}" for record in kept for reason in record.changes)
    counts.update("changed:empty_thought_masked" for record in kept if _masks_thought(record))
    turns_cut = view(batch.column("turns_cut"))
    counts.update(
        samples=batch.num_rows,
        tokens=len(samples.ids),
        trained_tokens=int(trained_counts(batch).sum()),
        shortened=int(np.count_nonzero(turns_cut)),
        turns_cut=int(turns_cut.sum()),
        tokens_cut=int(view(batch.column("full_length")).sum()) - len(samples.ids),
    )
    if context := vocabulary.facts.context_length:
        counts["over_context"] += int(np.count_nonzero(samples.lengths > context))
    for warning in Warn:
        if times := int(np.count_nonzero(samples.warnings[:, 2] == warning)):
            counts[f"note:{warning.name}"] += times


def _masks_thought(record: Record) -> bool:
    return any(sample.outline.empty_thoughts for sample in record.samples)


def _checksum(path: Path) -> str | None:
    return checksum(path) if path.exists() else None
