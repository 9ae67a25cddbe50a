"""What a command may be given in place of an output folder: the root of a build, here or in a bucket."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from packer.errors import PackerError
from packer.model import Json
from packer.store.disk import cache_folder, explaining_faults, link_or_copy
from packer.store.download import NO_ROOM, make_room, top_of, use
from packer.store.manifest import MANIFEST, PARTS, checksum, fingerprint
from packer.store.remote import Remote
from packer.store.upload import finish_copied_upload, read_top_manifest
from packer.urls import is_url
from packer.workers import in_parallel


def parts_of(root: Path) -> list[Path]:
    """The parts of the build that it holds, the training part first, or else the folder itself."""
    train, validation = (root / part for part in PARTS)
    finish_copied_upload(train)
    if _holds_output(root) or not train.is_dir():
        return [root]
    return [train, validation] if _holds_output(validation) else [train]


def _holds_output(folder: Path) -> bool:
    """Even with no manifest, so that its loss is an error."""
    return any(any((folder / name).glob(files)) for name in ("tokens", "shards") for files in (MANIFEST, "*.arrow"))


def on_disk(name: str, work: Callable[[Path], Json], with_shards: bool = True) -> Json:
    """Run `work` on a folder, or on a copy of what is at a URL. Its result and its errors then name the URL."""
    if not is_url(name):
        return work(Path(name))
    remote, cache = Remote(name.rstrip("/")), cache_folder() / "shards"
    if not (files := listed_files(remote)):
        raise PackerError(f"{remote}: holds no build.", "Name the --out of `packer build`, or a local copy of it.")
    files = [file for file in files if with_shards or not Path(file.name).match("shards/*.arrow")]
    with explaining_faults(cache, NO_ROOM):
        cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="copy-", dir=cache.parent) as copy:
        with explaining_faults(cache, NO_ROOM):
            in_parallel(partial(_copy, cache, Path(copy)), files)
            make_room(cache, 0)

        def renamed(text: str) -> str:
            return text.replace(copy, str(remote))

        try:
            return map_texts(work(Path(copy)), renamed)
        except PackerError as error:
            raise type(error)(*map(renamed, error.args)) from None


class Listed(NamedTuple):
    name: str  # its usual path
    remote: Remote  # elsewhere, while an upload is unfinished
    checksum: str


def listed_files(place: Remote) -> list[Listed]:
    """Of the build, or the part of one, that is there. Empty if there is none."""
    top, part = (place, "") if (place / MANIFEST).find() else top_of(place)
    if not (top / MANIFEST).find():
        return []
    with tempfile.TemporaryDirectory() as scratch:
        (top / MANIFEST).download(Path(scratch, MANIFEST))
        manifest = read_top_manifest(Path(scratch, MANIFEST))
    if not manifest or manifest.get("of", manifest["kind"]) != "build":
        return []
    files = {file.get("to", file["name"]): file for file in manifest["files"]}
    return [
        Listed(name.removeprefix(part), top / file["name"], file["checksum"])
        for name, file in files.items()
        if name.startswith(part) and name != MANIFEST
    ]


def _copy(cache: Path, folder: Path, file: Listed) -> None:
    """The copy shows what the bucket holds now, so the command itself finds a file that is missing or damaged.

    That is why the cache is keyed on the store's version of the file, and not on the checksum that it should have.
    """
    if (found := file.remote.find()) is None:
        return
    to, entry = folder / file.name, cache / fingerprint([str(file.remote), found.version])
    to.parent.mkdir(parents=True, exist_ok=True)
    with use(entry):
        kept = entry / "file"
        if kept.exists() and checksum(kept) == file.checksum:
            link_or_copy(kept, to)
        else:
            file.remote.download(to)
            kept.unlink(missing_ok=True)
            link_or_copy(to, kept)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
