"""packer.tokenize: drive the chunk function and publish its files."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from packer.choices import DEFAULT_FOLDER, DEFAULT_MAX_LENGTH, DEFAULT_TOKENIZER, SpecialText, TrainOn
from packer.encode.encoder import FastEncoderFailed
from packer.encode.vocabulary import read_facts
from packer.errors import PackerError, UsageError, require_at_least
from packer.folder.arrow import map_stream, write_stream
from packer.folder.manifest import checksum, fingerprint, read_manifest, write_manifest
from packer.folder.staging import Stage, foreign_files, in_the_way, renamed_to, staging
from packer.kinds import Json, PathLike
from packer.read.chunks import read_chunks
from packer.read.sources import Source, find_sources, plain_size
from packer.tokens.chunk import InvalidInput, tokenize_chunk
from packer.tokens.folder import REJECTED
from packer.tokens.job import Job, Settings, prepare_job
from packer.tokens.kept import arrow_type, merge_types
from packer.tokens.summary import nothing_kept_way_out, summarize, warnings_of
from packer.workers import run_tasks

Progress = Callable[[int, float | None], None]


def tokenize(
    data: PathLike | Iterable[PathLike],
    *,
    out: PathLike = DEFAULT_FOLDER,
    tokenizer: PathLike = DEFAULT_TOKENIZER,
    max_length: int = DEFAULT_MAX_LENGTH,
    chat_template: PathLike | None = None,
    train_on: TrainOn | None = None,
    split_turns: bool = False,
    keep: Sequence[str] = (),
    skip_invalid: bool = False,
    special_text: SpecialText | None = None,
    template_vars: Mapping[str, Any] | None = None,
    date: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Json:
    """Do what `packer tokenize` does, and return what its `--json` prints.

    `progress` is called after each chunk with the records read, and the share of the input if that is known.
    """
    names = [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]
    if not names:
        raise UsageError("no input is named.")
    require_at_least(1, workers=workers)
    settings = Settings(
        os.fspath(tokenizer),
        max_length,
        None if chat_template is None else os.fspath(chat_template),
        train_on,
        split_turns,
        [keep] if isinstance(keep, str) else list(dict.fromkeys(keep)),
        skip_invalid,
        special_text,
        dict(template_vars or {}),
        date,
    )
    root = Path(out)
    with staging(root, "tokenize") as stage:
        _require_ours(root)
        sources, warnings = find_sources(names, stage.scratch, root.resolve())
        job = prepare_job(settings, trust_remote_code, stage.new / "tokenizer")
        try:
            try:
                summary = _write(job, stage, sources, workers, ray, progress)
            except FastEncoderFailed as failure:
                summary = _write(replace(job, fast_refusal=str(failure)), stage, sources, workers, ray, progress)
        except InvalidInput as error:
            cause, way_out = error.args
            way_out += f", or pass --skip-invalid to list it in {root / REJECTED} and go on."
            raise PackerError(cause, way_out) from None
        _require_ours(root)
        stage.publish()
    return {"out": str(root), **summary, "warnings": warnings + summary["warnings"]}


def _write(
    job: Job, stage: Stage, sources: list[Source], workers: int | None, ray: str | None, progress: Progress | None
) -> Json:
    folder = stage.new / "tokens"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    counts: Counter = Counter()
    warnings: list[str] = []
    types: Json = {}
    files: list[Json] = []
    file_types, content, first_rejected = [], "", ""
    size = plain_size(sources)
    tasks = ((job, stage.anywhere(), chunk) for chunk in read_chunks(sources, job.settings.skip_invalid, warnings))
    with (
        (stage.new / REJECTED).open("w") as rejected,
        closing(run_tasks(tokenize_chunk, tasks, workers, ray)) as reports,
    ):
        for report in reports:
            counts.update(report["counts"], chunks=1, chunks_reused=int(report["reused"]), bytes=report["bytes"])
            content = fingerprint([content, report["content"]])
            for place, kinds in report["types"]:
                merge_types(types, kinds, place)
            for entry in report["rejected"]:
                rejected.write(json.dumps(entry) + "\n")
                first_rejected = first_rejected or " The first is {source}:{line}: {detail}".format(**entry)
            if report["checksum"]:
                name = f"{len(files):08}.arrow"
                _link(stage.saved / report["name"], folder / name)
                samples = report["counts"]["samples"]
                files.append(
                    {"name": name, "checksum": report["checksum"], "samples": samples, "lines": report["lines"]}
                )
                file_types.append(report["types"][-1][1] if types else {})
            if progress:
                progress(counts["records"], min(counts["bytes"] / size, 1) if size else None)

    summary = summarize(counts, job.fast_refusal)
    if not summary["kept"]:
        reasons = "".join(f", {count:,} {reason}" for reason, count in summary["rejected_by_reason"].items())
        raise PackerError(
            f"no record was kept ({summary['records']:,} read{reasons}).{first_rejected}", nothing_kept_way_out(summary)
        )
    for file, kinds in zip(files, file_types, strict=True):
        if kinds != types:
            file["checksum"] = _widen(folder / file["name"], types, stage)
    body = {**job.made_from(), "input_fingerprint": content, "counts": summary}
    body |= {"rejected_checksum": checksum(stage.new / REJECTED), "files": files}
    write_manifest(folder, "tokens", body)
    warnings += warnings_of(summary, read_facts(job.tokenizer_folder).has_eom)
    chunks = {key: counts[key] for key in ("chunks", "chunks_reused")}
    return {"settings": body["settings"], **summary, **chunks, "warnings": warnings}


def _link(saved: Path, path: Path) -> None:
    try:
        path.hardlink_to(saved)
    except OSError:  # some network file systems have no links
        shutil.copyfile(saved, path)


def _widen(path: Path, types: Json, stage: Stage) -> str:
    """Give a file's kept fields the types of the whole run, and return its new checksum."""
    import pyarrow as pa

    (batch,) = map_stream(path)
    for name, kind in types.items():
        column = pa.array(batch.column(name).to_pylist(), arrow_type(kind))
        batch = batch.set_column(batch.schema.get_field_index(name), name, column)
    with renamed_to(path, stage.scratch) as new:
        write_stream(new, [batch])
    return checksum(path)


def _require_ours(root: Path) -> None:
    for name in ("tokens", "tokenizer"):
        foreign_files(root / name)
    path = root / REJECTED
    if os.path.lexists(path):
        manifest = read_manifest(root / "tokens") if (root / "tokens" / "manifest.json").exists() else {}
        if not path.is_file() or checksum(path) != manifest.get("rejected_checksum"):
            raise in_the_way(path)
