"""A shards/ folder behind a URL. Only the manifests are fetched at once, and a shard when it is asked for.

A shard is kept in the cache under its checksum:

    shards/CHECKSUM/shard.arrow
    shards/CHECKSUM/fetching      locked by the one process that downloads, while the others wait
    shards/CHECKSUM/in-use        locked by all that read it, so that it is not removed to make room
"""

import fcntl
import os
import re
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
from packer.store.arrow import map_verified
from packer.store.disk import cache_folder, cache_limit, explaining_faults, flock
from packer.store.images import ImageStore
from packer.store.manifest import MANIFEST, PARTS, checksum, read_manifest, verify
from packer.store.remote import Remote
from packer.store.shards import Shard, ShardsFolder, replaced, shard_name
from packer.store.tokenizer import ARCHITECTURE, Architecture, read_architecture
from packer.store.upload import UNFINISHED, read_top_manifest

DEFAULT_GIGABYTES = 50
NO_ROOM = "Downloads are kept there. Free some disk space, or set PACKER_CACHE to another folder."


class RemoteShards(ShardsFolder):
    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "copy")
            self._moved = _unfinished_upload(self.remote, Path(scratch, MANIFEST))
            for name in (f"shards/{MANIFEST}", f"tokens/{MANIFEST}"):
                if self._file(name).find():
                    self._file(name).download(copy / name)
            if not (copy / "shards").exists():
                raise PackerError(
                    f"{self.remote}: holds no shards/{MANIFEST}.",
                    f"Name a folder that has shards/ in it. For a build, that is {self.remote / 'train'}.",
                )
            try:
                super().__init__(copy)
            except PackerError as error:
                cause = error.args[0].replace(str(copy), str(self.remote).rstrip("/"))
                raise PackerError(cause, "Make the output again, and upload all of it.") from None
        self.place = str(self.remote / "shards")
        self.root = Path("COPY")  # in advice, since only a local copy can be balanced again

    def batches(self, rank: int) -> list[pa.RecordBatch]:
        return self._cached(f"shards/{shard_name(rank)}", self.manifest["files"][rank]["checksum"])

    def image_store(self) -> ImageStore:
        """Any row may need any file, so each machine fetches all."""
        assert self.images
        files = (self._cached(f"tokens/{file['name']}", file["checksum"]) for file in self.images["files"])
        return ImageStore(chain.from_iterable(files), str(self.remote / "tokens"))

    def tokenizer_folder(self, scratch: Path) -> Path:
        """A copy in `scratch`, which is empty if there is none."""
        if (manifest := self._file(f"tokenizer/{MANIFEST}")).find():
            manifest.download(scratch / MANIFEST)
            for file in read_manifest(scratch)["files"]:
                self._file(f"tokenizer/{file['name']}").download(scratch / Path(file["name"]).name)
                verify(scratch, file)
        return scratch

    def _cached(self, name: str, expected: str) -> list[pa.RecordBatch]:
        if not re.fullmatch(r"[0-9a-f]{32}", str(expected)):  # it becomes a path
            raise PackerError(f"{self.remote / 'shards' / MANIFEST}: is damaged.", "Make the output again.")
        entry = cache_folder() / "shards" / expected
        cached = {"name": "shard.arrow", "checksum": expected}
        with explaining_faults(entry, NO_ROOM):
            weakref.finalize(self, use(entry).close)
            with (entry / "fetching").open("a") as turn:
                flock(turn, fcntl.LOCK_EX)  # with no locks a shard may be fetched twice, but never read unverified
                with suppress(PackerError):  # it is not there yet, or damaged
                    return map_verified(entry, cached)
                try:
                    _fetch(self._file(name), entry / cached["name"], expected)
                except PackerError:
                    if self._was_replaced():
                        raise replaced(self.place) from None
                    raise
            return map_verified(entry, cached)

    def shard(self, rank: int) -> Shard:
        """It is verified whole, so that a damaged copy in the cache is fetched again."""
        return Shard.of_batches(self.batches(rank))

    def architecture(self) -> Architecture | None:
        file = self._file(f"tokenizer/{ARCHITECTURE}")
        if self.manifest["architecture"] or not file.find():
            return super().architecture()
        with tempfile.TemporaryDirectory() as scratch:
            file.download(Path(scratch, ARCHITECTURE))
            return read_architecture(Path(scratch))

    def _was_replaced(self) -> bool:
        try:
            return RemoteShards(self.remote.url).fingerprint != self.fingerprint
        except PackerError:  # then the error of the shard itself says more
            return False

    def _file(self, name: str) -> Remote:
        return self._moved.get(name) or self.remote / name


def top_of(place: Remote) -> tuple[Remote, str]:
    """For a part of a build: the build, and the way from there, such as "train/". For anything else: itself and ""."""
    path, mark, query = place.url.partition("?")
    parent, _, name = path.rstrip("/").rpartition("/")
    return (Remote(parent + mark + query), f"{name}/") if name in PARTS and not parent.endswith("/") else (place, "")


def _unfinished_upload(part: Remote, copy: Path) -> dict[str, Remote]:
    """Where the files of a build's part are, if the upload has not yet given them their usual names."""
    top, way = top_of(part)
    if not way:
        return {}
    try:
        (top / MANIFEST).download(copy)
    except PackerError:  # there is none, or this user may read only the part; the checksums still hold
        return {}
    manifest = read_top_manifest(copy)
    if not manifest or manifest["kind"] != UNFINISHED:
        return {}
    files = [file for file in manifest["files"] if file["to"].startswith(way)]
    if not files:
        raise PackerError(f"{part}: is not a part of the latest build.", "Name its train part.")
    return {file["to"].removeprefix(way): top / file["name"] for file in files}


def _fetch(remote: Remote, path: Path, expected: str) -> None:
    if (found := remote.find()) is None:
        raise PackerError(
            f"{remote}: is missing.", "If an upload is under way, start again after it. If not, upload it."
        )
    for broken_off in path.parent.glob("part-*"):
        broken_off.unlink(missing_ok=True)
    make_room(path.parent.parent, found.size or 0)
    part = path.with_name(f"part-{uuid.uuid4().hex}")
    try:
        remote.download(part)
        if checksum(part) != expected:
            raise PackerError(
                f"{remote}: its checksum differs from the manifest's, so it was cut or changed.",
                "If an upload is under way, start again after it. If not, upload it again.",
            )
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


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


def make_room(cache: Path, size: int) -> None:
    """The shards that were used longest ago go first. One that is in use stays, whatever the limit."""
    most_held = cache_limit("PACKER_SHARD_CACHE_GB", DEFAULT_GIGABYTES) - size
    entries = []
    for entry in cache.iterdir():
        with suppress(OSError):
            entries.append((entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir()), entry))
    held = sum(its_size for _, its_size, _ in entries)
    for _, its_size, entry in sorted(entries):
        if held <= most_held:
            break
        with suppress(OSError), (entry / "in-use").open("a+") as file:
            if its_size:
                flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry)
                held -= its_size
