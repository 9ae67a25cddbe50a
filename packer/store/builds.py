"""What a command may be given in place of an output folder: the root of a build, here or in a bucket."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from packer.arguments import checked
from packer.errors import PackerError
from packer.model import Json
from packer.options import LocalPath
from packer.store.disk import cache_folder, explaining_faults, link_or_copy
from packer.store.download import NO_ROOM, RemoteShards, cache_entry, fetch, listed_files, make_room, use
from packer.store.manifest import MANIFEST, PARTS
from packer.store.remote import Remote
from packer.store.shards import ShardsFolder
from packer.store.staging import finish_publishing
from packer.urls import is_url
from packer.workers import in_parallel

Where = TypeVar("Where", Path, Remote)


def place_of(label: str, given: Any) -> Any:
    """An argument that names a folder or a build, as a Remote or an absolute Path."""
    return Remote(given) if is_url(given) else checked(label, given, LocalPath).absolute()


def shards_at(place: Path | Remote) -> ShardsFolder:
    return RemoteShards(place.url) if isinstance(place, Remote) else ShardsFolder(place)


def parts_of(root: Where) -> list[Where]:
    """The parts of the build that it holds, the training part first, or else the folder itself."""
    train, validation = (root / part for part in PARTS)
    if isinstance(train, Path):
        finish_publishing(train)
    if _holds_output(root) or not (train.is_dir() if isinstance(train, Path) else _holds_output(train)):
        return [root]
    return [train, validation] if _holds_output(validation) else [train]


def _holds_output(folder: Path | Remote) -> bool:
    """On disk even with no manifest, so that its loss is an error. In a bucket even while it is being uploaded."""
    if isinstance(folder, Remote):
        is_there = any((folder / name / MANIFEST).find() for name in ("shards", "tokens"))
        return is_there or f"shards/{MANIFEST}" in (listed_files(folder) or ())
    return any(any((folder / name).glob(files)) for name in ("tokens", "shards") for files in (MANIFEST, "*.arrow"))


def on_disk(name: str, work: Callable[[Path], Json], with_shards: bool = True) -> Json:
    """Run `work` on a folder, or on a copy of what is at a URL. Its result and its errors then name the URL."""
    if not is_url(name):
        return work(Path(name))
    remote, cache = Remote(name.rstrip("/")), cache_folder()
    if not (files := listed_files(remote)):
        raise PackerError(f"{remote}: holds no build.", "Name the --out of `packer build`, or a local copy of it.")
    wanted = [name for name in files if with_shards or not Path(name).match("shards/*.arrow")]
    with explaining_faults(cache, NO_ROOM):
        cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="copy-", dir=cache) as copy:
        with explaining_faults(cache, NO_ROOM):
            in_parallel(lambda name: _copy(*files[name], Path(copy, name)), wanted)
            make_room()
        try:
            return map_texts(work(Path(copy)), lambda text: text.replace(copy, str(remote)))
        except PackerError as error:
            raise type(error)(*(text.replace(copy, str(remote)) for text in error.args)) from None


def _copy(remote: Remote, checksum: str, to: Path) -> None:
    """The copy shows what the bucket holds now, so the command itself finds a file that is missing or damaged.

    That is why the cache is keyed on the store's version of the file, and not on the checksum that it should have.
    """
    if found := remote.find():
        to.parent.mkdir(parents=True, exist_ok=True)
        with use(entry := cache_entry(str(remote), found.version)):
            link_or_copy(fetch(remote, entry, checksum), to)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
