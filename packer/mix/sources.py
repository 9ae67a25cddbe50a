"""Find a recipe's sources, and get the samples of each: from the cache, or by tokenizing it."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from packer.arguments import InMemory, Keys
from packer.errors import PackerError, plural
from packer.mix.cache import Cache
from packer.mix.recipe import Recipe
from packer.model import Json
from packer.options import Settings
from packer.read.files import Download, Source, identity_of, plain_size
from packer.read.sources import find_sources
from packer.store.arrow import map_stream, write_stream
from packer.store.builds import map_texts
from packer.store.manifest import checksum, code_fingerprint, fingerprint, read_manifest
from packer.store.staging import Stage, renamed_to
from packer.store.tokens import REJECTED, times_weight
from packer.tokenizing.chunk import InvalidInput
from packer.tokenizing.job import Job
from packer.tokenizing.run import prepare_job, write_tokens
from packer.urls import is_url, shown
from packer.workers import Workers, in_parallel

Progress = Callable[[str, float | None], None]


class Run(NamedTuple):
    """What every stage of a build works with."""

    recipe: Recipe
    stage: Stage
    pool: Workers
    progress: Progress


@dataclass(frozen=True)
class Found:
    """The files of a source or a test set. They have the names that the recipe gives them, wherever that lies."""

    files: list[Source]
    settings: Settings
    warnings: list[str]

    @cached_property
    def fingerprint(self) -> str:
        checksums = _checksums_of(self.files)
        content = [file.on_hub or [checksums[path] for path in file.paths] for file in self.files]
        return fingerprint([[file.name for file in self.files], content])


@dataclass(frozen=True)
class Tokenized:
    """The samples of a source: the files of a tokens/ folder, with rejected.jsonl among them."""

    name: str
    found: Found
    key: str  # of all but the source's weight
    path: Path
    files: list[Json]  # those of samples
    summary: Json  # as tokenize gives it
    reused: bool

    def image_batches(self) -> Iterator[pa.RecordBatch]:
        for file in read_manifest(self.path)["files"]:
            yield from map_stream(self.path / file["name"]) if "images" in file else ()

    def rejected(self) -> Iterator[Json]:
        with (self.path / REJECTED).open("rb") as file:
            yield from map(json.loads, file)


def find(run: Run, keys: Keys, paths: Sequence[str | InMemory], settings: Settings) -> Found:
    recipe, scratch = run.recipe, run.stage.scratch / fingerprint(keys)
    scratch.mkdir()
    places = [recipe.beside(path) if isinstance(path, str) else path for path in paths]
    paths = [path for path in paths if isinstance(path, str)]
    with recipe.at(*keys):
        files, warnings = find_sources(places, scratch, settings.split, settings.subset)
    named_in_full = tuple(path.partition("*")[0] for path in paths if path.startswith("/"))
    for index, file in enumerate(files):
        if not (file.on_hub or file.downloads or file.name.startswith(named_in_full)):
            name = file.name.removeprefix(recipe.folder)
            if any(path.startswith("~") for path in paths):
                name = name.replace(str(Path.home()), "~", 1)
            files[index] = replace(file, name=name)
    run.recipe.own_texts.update(file.name for file in files)
    return Found(files, settings, warnings)


def shared_job(recipe: Recipe, trust_remote_code: bool, tokenizer_folder: Path) -> Job:
    """One tokenizer and one markup for all sources."""
    template = recipe.settings.chat_template or "model"
    if template not in ("model", "moss", "chatml"):
        template = recipe.beside(template)
    tokenizer = recipe.beside(recipe.settings.tokenizer)
    settings = replace(recipe.settings, tokenizer=tokenizer, chat_template=template)
    try:
        job = prepare_job(settings, [], trust_remote_code, tokenizer_folder)
    except PackerError as error:
        with recipe.at("chat_template" if error.args[0].startswith("--chat-template") else "tokenizer"):
            raise
    return replace(job, settings=recipe.settings)


def cache_key(job: Job, found: Found) -> str:
    made_from = replace(job, settings=found.settings).made_from()
    return fingerprint([found.fingerprint, made_from, code_fingerprint("**/*.py")])


def tokenize_source(run: Run, job: Job, name: str, found: Found) -> Tokenized:
    def progress(records: int, share: float | None) -> None:
        run.progress(f"tokenizing {name}: {plural(records, 'record')}", share)

    def make(folder: Path) -> Json:
        image_folder = found.settings.image_folder and run.recipe.beside(found.settings.image_folder)
        its_job = replace(job, settings=replace(found.settings, image_folder=image_folder))
        size = plain_size(found.files)
        try:
            summary = write_tokens(its_job, run.stage, found.files, size, run.pool, progress)
        except InvalidInput as error:
            way_out = f"{error.args[1]}, or give the source `skip_invalid: true` to list it in {REJECTED} and go on."
            raise PackerError(error.args[0], way_out) from None
        shutil.move(run.stage.new / "tokens", folder)
        shutil.move(run.stage.new / REJECTED, folder)
        manifest = read_manifest(folder)
        files = [*manifest["files"], {"name": REJECTED, "checksum": manifest["rejected_checksum"]}]
        summary["settings"]["image_folder"] = found.settings.image_folder
        # No key covers an image that has a file of its own, and to compare those takes as long as to tokenize.
        return {"summary": summary, "files": files, "is_reusable": not summary["image_files"]}

    folder = run.stage.scratch.absolute() / fingerprint(["samples", name])
    key = cache_key(job, found)
    with run.recipe.at("sources", name):
        reused = Cache().fetch_or_make(key, folder, make)
    manifest = read_manifest(folder)
    files = [file for file in manifest["files"] if "samples" in file]
    if not manifest["is_reusable"]:
        key = fingerprint([key, manifest["files"]])
    weight = next(its.keys.weight for its in run.recipe.sources if its.name == name)
    if weight != 1:
        files = [_weighed_file(folder, file, weight, run.stage.scratch) for file in files]
    return Tokenized(name, found, key, folder, files, manifest["summary"], reused)


def _weighed_file(folder: Path, file: Json, weight: float, scratch: Path) -> Json:
    """It replaces the build's copy. The cache keeps the samples without the weight, so that they serve any other."""
    (batch,) = map_stream(folder / file["name"])
    with renamed_to(folder / file["name"], scratch) as path:
        write_stream(path, [times_weight(batch, weight)])
        return file | {"checksum": checksum(path)}


def with_urls_shown(document: Any) -> Any:
    """A recipe with no credential left in it."""
    return map_texts(document, lambda text: shown(text) if is_url(text) else text)


def _checksums_of(files: list[Source]) -> dict[str, str]:
    """By path. A remote file is downloaded for it only if its URL and ETag are new, or if it has no ETag to go by."""
    checksums = {path: checksum(Path(path)) for file in files if not file.downloads for path in file.paths}
    downloads = [download for file in files for download in file.downloads]
    if not downloads:
        return checksums
    cache, key = Cache(), fingerprint(["checksums", [identity_of(download.remote) for download in downloads]])
    known = (cache.read_note(key) or {}).get("by_version", {})

    def checksum_of(download: Download) -> str:
        if _has_strong_tag(download) and _version(download) in known:
            return known[_version(download)]
        download.fetch()
        return checksum(download.path)

    found = list(zip(downloads, in_parallel(checksum_of, downloads), strict=True))
    by_version = {_version(download): digest for download, digest in found if _has_strong_tag(download)}
    if by_version != known:
        cache.write_note(key, {"by_version": by_version})
    return checksums | {str(download.path): digest for download, digest in found}


def _has_strong_tag(download: Download) -> bool:
    """A weak ETag may stay when the bytes change, and so may a time that counts whole seconds."""
    return bool(download.found.tag) and not str(download.found.tag).startswith("W/")


def _version(download: Download) -> str:
    return fingerprint([identity_of(download.remote), download.found.version])
