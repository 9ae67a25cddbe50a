"""What builds keep for later builds: folders of files, each named by a fingerprint of all that decided its content.

It needs no lock. An entry appears and goes by one rename, and a build links or copies the files that it uses and then
verifies them. So an entry that is damaged, or that another build removes at that moment, is only a miss.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from packer.errors import PackerError
from packer.model import Json
from packer.store.disk import cache_folder, cache_limit, link_or_copy
from packer.store.manifest import MANIFEST, describe_files, read_manifest, verify, write_manifest

DEFAULT_GIGABYTES = 20
MOST_ENTRIES = 2000  # each build looks at the size of all


class Cache:
    def __init__(self) -> None:
        self.path = cache_folder() / "builds"
        self.most_bytes = cache_limit("PACKER_CACHE_GB", DEFAULT_GIGABYTES)

    def fetch_or_make(self, key: str, folder: Path, make: Callable[[Path], Json]) -> bool:
        """Whether the entry was there. If not, `make` creates the folder and returns its manifest, with `files`."""
        if self.fetch(key, folder):
            return True
        manifest = write_manifest(folder, "entry", make(folder))
        if manifest.get("is_reusable", True):
            self.store(key, folder)
        return False

    def array(self, key: str, scratch: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """What `compute` returns, or returned in an earlier build."""

        def make(folder: Path) -> Json:
            folder.mkdir()
            np.save(folder / "array.npy", compute())
            return {"files": describe_files(folder)}

        folder = scratch / uuid.uuid4().hex
        self.fetch_or_make(key, folder, make)
        return np.load(folder / "array.npy")

    def fetch(self, key: str, folder: Path) -> bool:
        """Make `folder` a copy of the entry, if that is there and whole."""
        entry = self.path / key
        if not entry.is_dir():
            return False
        try:
            _copy(entry, folder)
            for file in read_manifest(folder)["files"]:
                verify(folder, file)
        except (PackerError, OSError):
            shutil.rmtree(folder, ignore_errors=True)
            self._remove(entry)
            return False
        self.touch(key)
        return True

    def touch(self, key: str) -> None:
        """Note that the entry is still of use."""
        with suppress(OSError):
            os.utime(self.path / key)

    def store(self, key: str, folder: Path) -> None:
        """`folder` has a manifest that lists its files. A cache that cannot be written costs only time."""
        passing = self._passing_name()
        with suppress(OSError):
            if (size := _size_of(folder)) <= self.most_bytes:
                self.path.mkdir(parents=True, exist_ok=True)
                self._make_room(size)
                _copy(folder, passing)
                self._remove(self.path / key)
                passing.rename(self.path / key)
        shutil.rmtree(passing, ignore_errors=True)

    def read_note(self, key: str) -> Json | None:
        """A note is an entry with only a manifest."""
        with suppress(PackerError, OSError):
            note = read_manifest(self.path / key)
            self.touch(key)
            return note
        return None

    def write_note(self, key: str, note: Json) -> None:
        with suppress(OSError), tempfile.TemporaryDirectory() as folder:
            write_manifest(Path(folder), "note", {**note, "files": []})
            self.store(key, Path(folder))

    def _make_room(self, size: int) -> None:
        """The entries that were used longest ago go first. So does, in time, what a killed build left half copied."""
        entries = []
        for path in self.path.iterdir():
            with suppress(OSError):
                entries.append((path.stat().st_mtime, _size_of(path), path))
        for count, (_, its_size, path) in enumerate(sorted(entries, reverse=True), 1):
            size += its_size
            if size > self.most_bytes or count >= MOST_ENTRIES:
                self._remove(path)

    def _remove(self, entry: Path) -> None:
        with suppress(OSError):
            shutil.rmtree(entry.rename(self._passing_name()))

    def _passing_name(self) -> Path:
        """For an entry on its way in or out."""
        return self.path / f"passing-{uuid.uuid4().hex}"


def _copy(folder: Path, to: Path) -> None:
    to.mkdir()
    for name in (*(file["name"] for file in read_manifest(folder)["files"]), MANIFEST):
        link_or_copy(folder / name, to / name)


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
