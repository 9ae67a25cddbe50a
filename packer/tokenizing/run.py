"""A run: prepare its job, hand the chunks to the workers, and gather their files and reports into tokens/."""

import datetime
import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from packer.encode.encoder import FastEncoderFailed
from packer.encode.resolve import resolve_tokenizer
from packer.encode.templates import builtin_template, named_templates
from packer.errors import PackerError, record_at
from packer.model import Conversation, Json, MossConversation, TokenizerFacts
from packer.options import Settings
from packer.read.chunks import read_chunks
from packer.read.files import Source, unchanged
from packer.render.quick import ReplayFailed
from packer.store.images import read_vision, write_images
from packer.store.kept import merge_types
from packer.store.manifest import checksum, fingerprint, write_manifest
from packer.store.staging import Stage
from packer.store.stops import Endings, all_endings
from packer.store.tokenizer import read_facts
from packer.store.tokens import REJECTED
from packer.tokenizing.chunk import tokenize_chunk
from packer.tokenizing.job import Job
from packer.tokenizing.join import SavedChunk, join_chunks
from packer.tokenizing.markers import additions_for
from packer.tokenizing.pipeline import parse_chunk
from packer.tokenizing.summary import ModelFit, nothing_kept_way_out, summarize, warnings_of
from packer.workers import Workers

Progress = Callable[[int, float | None], None]


def prepare_job(settings: Settings, sources: list[Source], trust_remote_code: bool, tokenizer_folder: Path) -> Job:
    name, choice = settings.tokenizer, settings.chat_template or "model"
    is_chatml = choice == "chatml" and not Path(choice).is_file()
    # A wrong name is reported before the seconds that a new tokenizer takes.
    named = {} if is_chatml or choice in ("model", "moss") else named_templates(choice)
    tokenizer_fingerprint = resolve_tokenizer(name, trust_remote_code, tokenizer_folder)
    facts = read_facts(tokenizer_folder)
    templates = builtin_template("chatml", facts.bos) if is_chatml else named or facts.templates
    reads_date = any("strftime_now" in source for source in templates.values())
    job = Job(
        settings,
        templates,
        (settings.date or datetime.date.today().isoformat()) if reads_date else None,
        tokenizer_folder.absolute(),
        str(Path(name).absolute()) if Path(name).is_dir() else name,
        tokenizer_fingerprint,
        trust_remote_code,
        facts.fast_refusal,
    )
    return _with_tokens_added(job, facts, _markup_of(sources, settings)) if settings.add_tokens else job


def _with_tokens_added(job: Job, facts: TokenizerFacts, markup: str | None) -> Job:
    templates = job.compiled(facts) if markup == "template" else []
    additions = additions_for(markup == "moss", templates, facts)
    folder = job.tokenizer_folder
    shutil.rmtree(folder)
    tokenizer_fingerprint = resolve_tokenizer(job.settings.tokenizer, job.trust_remote_code, folder, additions)
    return replace(
        job,
        tokenizer_source=str(folder),
        tokenizer_fingerprint=tokenizer_fingerprint,
        fast_refusal=read_facts(folder).fast_refusal,
    )


def _markup_of(sources: list[Source], settings: Settings) -> str | None:
    """Whether the run writes "moss" or by a "template". Unless --chat-template says, its first conversation does."""
    if settings.chat_template or settings.task != "sft":
        return "moss" if settings.chat_template == "moss" else "template"
    for chunk in read_chunks(sources, settings.reading([]), workers_see_files=True):
        for record in parse_chunk(chunk, settings, Counter()):
            if isinstance(record.content, MossConversation | Conversation):
                return "moss" if isinstance(record.content, MossConversation) else "template"
    return None


def write_tokens(
    job: Job, stage: Stage, sources: list[Source], size: int | None, workers: Workers, progress: Progress | None
) -> Json:
    """A fast way that its reference caught out is not trusted with any record, so the run starts again without it."""
    try:
        return _write_tokens(job, stage, sources, size, workers, progress)
    except FastEncoderFailed as failure:
        job = replace(job, fast_refusal=str(failure))
    except ReplayFailed:
        job = replace(job, replays=False)
    return write_tokens(job, stage, sources, size, workers, progress)


def _write_tokens(
    job: Job, stage: Stage, sources: list[Source], size: int | None, workers: Workers, progress: Progress | None
) -> Json:
    folder = stage.new / "tokens"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    facts = read_facts(job.tokenizer_folder)
    fit = ModelFit(job, facts)
    counts: Counter = Counter()
    warnings: list[str] = []
    types: Json = {}
    saved: list[SavedChunk] = []
    endings: list[Endings] = []
    content, first_rejected, way_out = "", "", ""
    reading = job.settings.reading(warnings)
    chunks = read_chunks(sources, reading, workers.ray is None, read_vision(job.tokenizer_folder) is not None)
    tasks = ((job, stage.anywhere(), chunk) for chunk in chunks)
    with (
        unchanged(sources),
        (stage.new / REJECTED).open("w") as rejected,
        closing(workers.run(tokenize_chunk, tasks)) as reports,
    ):
        for report in reports:
            counts.update(report["counts"], chunks=1, chunks_reused=int(report["reused"]), bytes=report["bytes"])
            counts["image_files"] += len(report["image_files"])
            fit.require(counts)
            content = fingerprint([content, report["content"]])
            for place, kinds in report["types"]:
                merge_types(types, kinds, place)
            if not first_rejected:
                way_out = report.get("way_out", "")
            for entry in report["rejected"]:
                rejected.write(json.dumps(entry) + "\n")
                first_rejected = first_rejected or f" The first is {record_at(**entry)}: {entry['detail']}"
            if report["checksum"]:
                endings.append(report["endings"])
                path, its_types = stage.saved.absolute() / report["name"], report["types"][-1][1] if types else {}
                saved.append(
                    SavedChunk(path, report["checksum"], report["counts"]["samples"], report["lines"], its_types)
                )
            if progress:
                progress(counts["records"], min(counts["bytes"] / size, 1) if size else None)

    summary = summarize(counts, job.fast_refusal)
    if not summary["kept"]:
        reasons = "".join(f", {count:,} {reason}" for reason, count in summary["rejected_by_reason"].items())
        cause = f"no record was kept ({summary['records']:,} read{reasons}).{first_rejected}"
        raise PackerError(cause, f"{way_out}." if way_out else nothing_kept_way_out(summary))
    files = join_chunks(saved, types, stage, workers)
    if counts["images"]:
        files += write_images(folder, files, lambda key: (stage.saved / key).read_bytes())
    body = {**job.made_from(), "input_fingerprint": content, "counts": summary}
    body |= {"rejected_checksum": checksum(stage.new / REJECTED), "files": files}
    write_manifest(folder, "tokens", body)
    warnings += fit.warnings(counts) + warnings_of(summary, job.settings.task)
    summary |= {
        "added_tokens": facts.new_tokens,
        "embedding_size": facts.embedding_size,
        "endings": all_endings(endings),
    }
    work = {key: counts[key] for key in ("chunks", "chunks_reused", "images", "image_files")}
    return {"settings": body["settings"], **summary, **work, "warnings": warnings}
