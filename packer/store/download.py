"""Output behind a URL.

A file is fetched when it is asked for, and kept in the cache:

    shards/KEY/file
    shards/KEY/fetching    locked by the one process that downloads, while the others wait
    shards/KEY/in-use      locked by all that read it, so that it is not removed to make room
"""

import fcntl
import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa

from packer.errors import PackerError
from packer.model import Json
from packer.store.arrow import map_verified
from packer.store.disk import cache_folder, cache_limit, explaining_faults, flock
from packer.store.images import ImageStore
from packer.store.manifest import MANIFEST, PARTS, checksum, fingerprint, read_manifest, verify
from packer.store.remote import Remote
from packer.store.shards import Shard, ShardsFolder, replaced, shard_name
from packer.store.tokenizer import ARCHITECTURE, Architecture, read_architecture
from packer.store.upload import top_manifest

DEFAULT_GIGABYTES = 50
NO_ROOM = "Downloads are kept there. Free some disk space, or set PACKER_CACHE to another folder."


def listed_files(place: Remote) -> dict[str, tuple[Remote, str]] | None:
    """Of the uploaded build, or the part of one, that is there. None if there is no build.

    For each file's usual name: where it is, which is elsewhere while an upload is unfinished, and its checksum.
    """
    path, mark, query = place.url.partition("?")
    parent, _, name = path.rstrip("/").rpartition("/")
    is_part = name in PARTS and not parent.endswith("/") and not (place / MANIFEST).find()
    top, way = (Remote(parent + mark + query), f"{name}/") if is_part else (place, "")
    if not (top / MANIFEST).find():
        return None
    with tempfile.TemporaryDirectory() as scratch:
        (top / MANIFEST).download(Path(scratch, MANIFEST))
        if not (manifest := top_manifest(Path(scratch), "build")):
            return None
    files = [file for file in manifest["files"] if file["to"].startswith(way) and file["to"] != MANIFEST]
    return {file["to"].removeprefix(way): (top / file["name"], file["checksum"]) for file in files}


class RemoteShards(ShardsFolder):
    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        try:
            self._listed = listed_files(self.remote)
        except PackerError:  # this user may read only the part; the checksums still hold
            self._listed = None
        with tempfile.TemporaryDirectory() as scratch:
            if self._listed == {} or not self._download(f"shards/{MANIFEST}", Path(scratch)):
                raise PackerError(
                    f"{self.remote}: holds no shards/{MANIFEST}.",
                    f"Name a folder that has shards/ in it. For a build, that is {self.remote / 'train'}.",
                )
            self._download(f"tokens/{MANIFEST}", Path(scratch))
            try:
                super().__init__(Path(scratch))
                _ = self.tokens  # while their manifest is there
            except PackerError as error:
                raise _renamed(error, Path(scratch), self.remote) from None
        if self.tokens is not None and "recipe" not in self.tokens.manifest:
            self.tokens = None  # only its manifest was fetched, and only a build's tells the source of each sample
        self.place = str(self.remote / "shards")
        self.root = Path("COPY")  # in advice, since only a local copy can be balanced again

    def batches(self, rank: int) -> list[pa.RecordBatch]:
        return self._mapped(f"shards/{shard_name(rank)}", self.manifest["files"][rank])

    def shard(self, rank: int) -> Shard:
        """It is verified whole, so that a damaged copy in the cache is fetched again."""
        return Shard.of_batches(self.batches(rank))

    def image_store(self) -> ImageStore:
        """Any row may need any file, so each machine fetches all."""
        assert self.images
        files = (self._mapped(f"tokens/{file['name']}", file) for file in self.images["files"])
        return ImageStore(chain.from_iterable(files), str(self.remote / "tokens"))

    def tokenizer_folder(self, scratch: Path) -> Path:
        """A copy in `scratch`. It is missing if the shards were uploaded alone."""
        if self._download(f"tokenizer/{MANIFEST}", scratch):
            for file in read_manifest(scratch / "tokenizer")["files"]:
                self._download(f"tokenizer/{file['name']}", scratch)
                verify(scratch / "tokenizer", file)
        return scratch / "tokenizer"

    def architecture(self) -> Architecture | None:
        if self.manifest["architecture"]:
            return super().architecture()
        with tempfile.TemporaryDirectory() as scratch:
            self._download(f"tokenizer/{ARCHITECTURE}", Path(scratch))
            return read_architecture(Path(scratch, "tokenizer"))

    def _file(self, name: str) -> Remote:
        return self._listed[name][0] if self._listed and name in self._listed else self.remote / name

    def _download(self, name: str, folder: Path) -> bool:
        """Whether it is there."""
        return bool(self._file(name).find() and self._file(name).download(folder / name))

    def _mapped(self, name: str, file: Json) -> list[pa.RecordBatch]:
        entry, cached = cache_entry(file["checksum"]), file | {"name": "file"}
        with explaining_faults(entry, NO_ROOM):
            weakref.finalize(self, use(entry).close)
            with suppress(PackerError):  # it is not there yet, or damaged
                return map_verified(entry, cached)
            try:
                if found := self._file(name).find():
                    make_room(found.size or 0)
                fetch(self._file(name), entry, file["checksum"])
                return map_verified(entry, cached)
            except PackerError as error:
                if self._was_replaced():
                    raise replaced(self.place) from None
                raise _renamed(error, entry / "file", self._file(name)) from None

    def _was_replaced(self) -> bool:
        try:
            return RemoteShards(self.remote.url).fingerprint != self.fingerprint
        except PackerError:  # then the error of the shard itself says more
            return False


def _renamed(error: PackerError, copy: Path, remote: Remote) -> PackerError:
    cause = error.args[0].replace(str(copy), str(remote).rstrip("/"))
    return PackerError(cause, "Check the connection, and wait for an upload that is under way. Else upload it again.")


def cache_entry(*key: object) -> Path:
    return cache_folder() / "shards" / fingerprint(key)


def use(entry: Path) -> IO[str]:
    """The entry stays in the cache while this file is open."""
    while True:
        entry.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # it was removed just now
            file = (entry / "in-use").open("a+")
            flock(file, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_nlink:
                os.utime(entry)
                return file
            file.close()


def fetch(remote: Remote, entry: Path, expected: str) -> Path:
    """The file of an entry that is in use. It is downloaded unless it has the expected checksum, and not verified."""
    path, part = entry / "file", entry / f"part-{uuid.uuid4().hex}"
    with (entry / "fetching").open("a") as turn:
        flock(turn, fcntl.LOCK_EX)  # with no locks a file may be fetched twice
        if path.exists() and checksum(path) == expected:
            return path
        for broken_off in entry.glob("part-*"):
            broken_off.unlink(missing_ok=True)
        try:
            return remote.download(part).replace(path)
        finally:
            part.unlink(missing_ok=True)


def make_room(size: int = 0) -> None:
    """The files that were used longest ago go first. One that is in use stays, whatever the limit."""
    entries = []
    for entry in cache_folder().glob("shards/*"):
        with suppress(OSError):
            entries.append((entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir()), entry))
    excess = size + sum(entry[1] for entry in entries) - cache_limit("PACKER_SHARD_CACHE_GB", DEFAULT_GIGABYTES)
    for _, its_size, entry in sorted(entries):
        if excess > 0 and its_size:
            with suppress(OSError), (entry / "in-use").open("a+") as file:
                flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry)
                excess -= its_size
