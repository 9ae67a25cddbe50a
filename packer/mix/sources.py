"""Find a recipe's sources, and get the samples of each: from the cache, or by tokenizing it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packer.errors import PackerError, plural
from packer.mix import cache
from packer.mix.recipe import Input, Recipe
from packer.model import Json
from packer.options import Settings
from packer.read.files import Download, Source, identity_of, plain_size
from packer.read.sources import find_sources
from packer.store.manifest import checksum, code_fingerprint, fingerprint, read_manifest
from packer.store.staging import Stage
from packer.store.tokens import REJECTED
from packer.tokenizing.chunk import InvalidInput
from packer.tokenizing.job import Job
from packer.tokenizing.run import prepare_job, write_tokens
from packer.wording import in_keys
from packer.workers import Workers, in_parallel


class Run(NamedTuple):
    """What every stage of a build works with."""

    recipe: Recipe
    job: Job  # one tokenizer and one markup for all sources
    stage: Stage
    pool: Workers
    progress: Callable[[str, float | None], None]


@dataclass(frozen=True)
class Found:
    """The files of a source or a test set. They have the names that the recipe gives them, wherever that lies."""

    files: list[Source]
    settings: Settings
    warnings: list[str]
    scratch: Path

    @cached_property
    def fingerprint(self) -> str:
        """Of their names and their content."""
        local = [path for file in self.files if not file.downloads for path in file.paths]
        checksums = dict(zip(local, in_parallel(checksum, map(Path, local)), strict=True))
        if downloads := [download for file in self.files for download in file.downloads]:
            checksums |= _checksums_of(downloads, self.scratch)
        content = [file.on_hub or [checksums[path] for path in file.paths] for file in self.files]
        return fingerprint([[file.name for file in self.files], content])

    def key(self, job: Job) -> str:
        """Of all that decides its samples."""
        made_from = replace(job, settings=self.settings).made_from()
        return fingerprint([self.fingerprint, made_from, code_fingerprint("**/*.py")])


class Tokenized(NamedTuple):
    """The samples of a source, with no weight of its own: the files of a tokens/ folder, and rejected.jsonl."""

    name: str
    found: Found
    key: str
    path: Path
    files: list[Json]  # those of samples
    summary: Json  # as tokenize gives it
    reused: bool

    def rejected(self) -> Iterator[Json]:
        with (self.path / REJECTED).open("rb") as file:
            yield from map(json.loads, file)


def find(recipe: Recipe, wanted: Input, scratch: Path) -> Found:
    folder, settings = scratch / fingerprint(wanted.keys), wanted.settings
    folder.mkdir()
    places = [recipe.beside(path) if isinstance(path, str) else path for path in wanted.paths]
    paths = [path for path in wanted.paths if isinstance(path, str)]
    with recipe.at(*wanted.keys):
        files, warnings = find_sources(places, folder, settings.split, settings.subset)
    named_in_full = tuple(path.partition("*")[0] for path in paths if path.startswith("/"))
    for index, file in enumerate(files):
        if not (file.on_hub or file.downloads or file.name.startswith(named_in_full)):
            name = file.name.removeprefix(recipe.folder)
            if any(path.startswith("~") for path in paths):
                name = name.replace(str(Path.home()), "~", 1)
            files[index] = replace(file, name=name)
    return Found(files, settings, warnings, scratch)


def _checksums_of(downloads: list[Download], scratch: Path) -> dict[str, str]:
    """By path. The files are downloaded for it only if a URL or an ETag is new, or if one has no ETag to go by."""

    def compute() -> np.ndarray:
        in_parallel(Download.fetch, downloads)
        return np.array([checksum(its.path) for its in downloads])

    # A weak ETag may stay when the bytes change, and so may a time that counts whole seconds.
    has_tags = all(its.found.tag and not str(its.found.tag).startswith("W/") for its in downloads)
    versions = [(identity_of(its.remote), its.found.version) for its in downloads]
    checksums = cache.array(["checksums", versions], scratch, compute) if has_tags else compute()
    return dict(zip((str(its.path) for its in downloads), checksums.tolist(), strict=True))


def shared_job(recipe: Recipe, trust_remote_code: bool, tokenizer_folder: Path) -> Job:
    template = recipe.settings.chat_template or "model"
    if template not in ("model", "moss", "chatml"):
        template = recipe.beside(template)
    settings = replace(recipe.settings, tokenizer=recipe.beside(recipe.settings.tokenizer), chat_template=template)
    try:
        job = prepare_job(settings, [], trust_remote_code, tokenizer_folder)
    except PackerError as error:
        with recipe.at("chat_template" if error.args[0].startswith("--chat-template") else "tokenizer"):
            raise
    return replace(job, settings=recipe.settings)


def tokenize_source(run: Run, name: str, found: Found) -> Tokenized:
    key, folder = found.key(run.job), run.stage.scratch.absolute() / fingerprint(["samples", name])
    entry = cache.fetch(key, folder)
    is_reused = entry is not None
    if entry is None:
        with run.recipe.at("sources", name):
            entry = _tokenize(run, name, found, folder)
        # No key covers an image that has a file of its own, and to compare those takes as long as to tokenize.
        if entry["summary"]["image_files"]:
            key = fingerprint([key, entry["files"]])
        else:
            cache.store(key, folder, entry)
    files = [file for file in entry["files"] if "samples" in file]
    return Tokenized(name, found, key, folder, files, entry["summary"], is_reused)


def _tokenize(run: Run, name: str, found: Found, folder: Path) -> Json:
    def progress(records: int, share: float | None) -> None:
        run.progress(f"tokenizing {name}: {plural(records, 'record')}", share)

    image_folder = found.settings.image_folder and run.recipe.beside(found.settings.image_folder)
    job = replace(run.job, settings=replace(found.settings, image_folder=image_folder))
    try:
        summary = write_tokens(job, run.stage, found.files, plain_size(found.files), run.pool, progress)
    except InvalidInput as error:
        way_out = f"{error.args[1]}, or give the source `skip_invalid: true` to list it in {REJECTED} and go on."
        raise PackerError(error.args[0], way_out) from None
    summary["settings"]["image_folder"] = found.settings.image_folder
    (run.stage.new / "tokens").rename(folder)
    # Rewording takes most of a millisecond for a record, so the cache keeps the result.
    with (run.stage.new / REJECTED).open("rb") as lines, (folder / REJECTED).open("w") as file:
        file.writelines(json.dumps(its | {"detail": in_keys(its["detail"])}) + "\n" for its in map(json.loads, lines))
    (run.stage.new / REJECTED).unlink()
    rejected = {"name": REJECTED, "checksum": checksum(folder / REJECTED)}
    return {"summary": summary, "files": [*read_manifest(folder)["files"], rejected]}
