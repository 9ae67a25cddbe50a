"""What builds keep for later builds: folders of files, each named by a fingerprint of all that decided its content.

It needs no lock. An entry appears and goes by one rename, and a build links or copies the files that it uses and then
verifies them. So an entry that is damaged, or that another build removes at that moment, is only a miss.
"""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from packer.errors import PackerError
from packer.model import Json
from packer.store.disk import cache_folder, cache_limit, link_or_copy
from packer.store.manifest import describe_files, fingerprint, read_manifest, verify, write_manifest
from packer.workers import in_parallel

DEFAULT_GIGABYTES = 20
MOST_ENTRIES = 2000  # each build looks at the size of all


def home() -> Path:
    return cache_folder() / "builds"


def fetch(key: str, folder: Path) -> Json | None:
    """If the entry is there and whole, make `folder` a copy of it and return its manifest."""
    try:
        _copy(home() / key, folder)
        manifest = read_manifest(folder)
        in_parallel(partial(verify, folder), manifest["files"])
    except (PackerError, OSError):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    with suppress(OSError):
        os.utime(home() / key)
    return manifest


def store(key: str, folder: Path, body: Json) -> None:
    """Keep the files of `folder`, with `body` in their manifest. A cache that cannot be written costs only time."""
    most_bytes, passing = cache_limit("PACKER_CACHE_GB", DEFAULT_GIGABYTES), _passing_name()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder, "entry", body if "files" in body else body | {"files": describe_files(folder)})
        if (size := _size_of(folder)) <= most_bytes:
            home().mkdir(parents=True, exist_ok=True)
            _remove(home() / key)
            _shrink_to(most_bytes - size)
            _copy(folder, passing)
            passing.rename(home() / key)
    shutil.rmtree(passing, ignore_errors=True)


def array(question: list, scratch: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """What `compute` returns, or returned in an earlier build. `question` names all that it reads."""
    key, folder = fingerprint(question), scratch / uuid.uuid4().hex
    if not fetch(key, folder):
        folder.mkdir()
        np.save(folder / "array.npy", compute())
        store(key, folder, {})
    return np.load(folder / "array.npy")


def _shrink_to(room: int) -> None:
    """The entries that were used longest ago go first. So does, in time, what a killed build left half copied."""
    entries = []
    for path in home().iterdir():
        with suppress(OSError):
            entries.append((path.stat().st_mtime, _size_of(path), path))
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        room -= size
        if room < 0 or count >= MOST_ENTRIES:
            _remove(path)


def _remove(entry: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(entry.rename(_passing_name()))


def _passing_name() -> Path:
    """For an entry on its way in or out."""
    return home() / f"passing-{uuid.uuid4().hex}"


def _copy(folder: Path, to: Path) -> None:
    to.mkdir()
    for path in folder.iterdir():
        link_or_copy(path, to / path.name)


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
