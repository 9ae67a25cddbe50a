"""manifest.json, and how it tells packer's files from the user's, since packer replaces only its own.

In a folder, packer's files are those that the manifest lists, each with its checksum. A lone file, such as a report,
has no manifest. It carries a seal near its end instead: a checksum of the rest of the file.
"""

import json
import mmap
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from packer import __version__
from packer.errors import PackerError
from packer.model import Json
from packer.store.disk import inside, require_no_link
from packer.store.upgrade import upgraded

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
PARTS = ("train", "validation")  # the output folders that a build publishes at once
WITHOUT_KEPT = "without-kept"
# Those that decide which bytes a record becomes.
LIBRARIES = {
    *("fastokens", "gigatoken", "sentencepiece", "tiktoken", "tokenizers", "transformers"),
    *("jinja2", "msgspec", "numpy", "pyarrow", "rapidfuzz"),
}
SEAL_PREFIX = "packer-seal:"
SEAL_DIGITS = 32
BLANK_SEAL = SEAL_PREFIX + "0" * SEAL_DIGITS


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of_open(file.fileno())


def checksum_of_open(descriptor: int) -> str:
    digest, offset = xxhash.xxh3_128(), 0
    while block := os.pread(descriptor, 1 << 18, offset):
        digest.update(block)
        offset += len(block)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@cache
def code_fingerprint(*patterns: str) -> str:
    """Of these source files of packer, and of the versions of Python and the libraries.

    What is kept for reuse is keyed on it, so that it outlives no change of code.
    """
    package = Path(__file__).parent.parent
    sources = [checksum(path) for pattern in patterns for path in sorted(package.glob(pattern))]
    return fingerprint([sources, sys.version_info[:2], _installed_libraries()])


def _installed_libraries() -> list[str]:
    """Names such as numpy-2.3.1.dist-info. Importing importlib.metadata would cost every worker 20 ms."""
    found: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            found.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))  # noqa: PTH208
    return sorted(name for name in found if name.partition("-")[0].lower() in LIBRARIES)


def write_manifest(folder: Path, kind: str, body: Json) -> Json:
    """`body["files"]` must list every other file of the folder: packer will only ever delete those."""
    manifest = {"format_version": FORMAT_VERSION, "packer_version": __version__, "kind": kind, **body}
    (folder / MANIFEST).write_text(json.dumps({**manifest, "seal": fingerprint(manifest)}, indent=1) + "\n")
    return manifest


def seal_of(folder: Path) -> str:
    """The seal that ends its manifest, with none of the rest read. Empty if there is no manifest."""
    with suppress(OSError), inside(folder, MANIFEST).open("rb") as file:
        file.seek(-SEAL_DIGITS - len('"\n}\n'), os.SEEK_END)
        return file.read(SEAL_DIGITS).decode(errors="replace")
    return ""


def describe_files(folder: Path) -> list[Json]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return [{"name": path.relative_to(folder).as_posix(), "checksum": checksum(path)} for path in paths]


def read_manifest(folder: Path, sealed: bool = True) -> Json:
    """An edited manifest is refused, unless it is read only to tell which files are packer's."""
    require_no_link(folder)
    path, way_out = inside(folder, MANIFEST), f"Restore it, or remove {folder} and make it again."
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise PackerError(
                f"{path}: has format version {manifest['format_version']}; this packer reads up to {FORMAT_VERSION}.",
                "Upgrade packer.",
            )
        if manifest.pop("seal") != fingerprint(manifest) and sealed:
            raise ValueError("it was edited")
        if not all(file["checksum"] for file in manifest["files"]):
            raise ValueError("it lists a file with no checksum")
        names = {name for file in manifest["files"] for name in (file["name"], file.get("to", file["name"]))}
        if not all(map(_stays_inside, [*names, *manifest.get("obsolete", ())])):
            raise ValueError("it lists a file outside its folder")
        if manifest["format_version"] < FORMAT_VERSION:
            manifest = upgraded(manifest["kind"], manifest)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise PackerError(f"{path}: is missing.", way_out) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PackerError(f"{path}: is damaged ({error}).", way_out) from None
    if sealed:
        _require_no_links(folder, {name.partition("/")[0] for name in names})
    return manifest


def _stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def _require_no_links(folder: Path, listed: set[str]) -> None:
    """Among the files that packer may open: those listed, and those that it knows by name, such as facts.json."""
    with os.scandir(folder) as entries:
        for entry in entries:
            may_be_opened = entry.name in listed or entry.name.endswith((".arrow", ".json"))
            if may_be_opened and not entry.is_file(follow_symlinks=False):
                require_no_link(folder / entry.name)


def listed_path(folder: Path, file: Json) -> Path:
    if not (path := inside(folder, file["name"])).is_file():
        raise PackerError(f"{path}: is missing.", "Restore it, or make the folder again.")
    return path


def verify(folder: Path, file: Json) -> None:
    """Raise unless a file that the manifest lists is there, unchanged.

    By the time its name is opened again, another run may have replaced it. To read a file, verify the open one.
    """
    if checksum(path := listed_path(folder, file)) != file["checksum"]:
        raise differing_checksum(path)


def differing_checksum(place: object) -> PackerError:
    return PackerError(
        f"{place}: its checksum differs from the manifest's, so the file was cut short, changed or replaced.",
        "If another run has just written there, try again. If not, restore the file or make the folder again.",
    )


def in_the_way(path: object) -> PackerError:
    return PackerError(
        f"{path}: is in the way. packer replaces only what it wrote itself and finds unchanged.",
        "Move it away, or write elsewhere.",
    )


def foreign_files(folder: Path) -> list[Path]:
    """What the user has put into a folder of packer's. Raises if the folder itself is not packer's."""
    if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
        raise in_the_way(folder)
    if not folder.exists() or not any(folder.iterdir()):
        return []
    try:
        manifest = read_manifest(folder, sealed=False)
    except PackerError:
        raise in_the_way(folder) from None
    ours = {folder / MANIFEST, *(folder / file["name"] for file in manifest["files"])}
    subfolders = (*PARTS, WITHOUT_KEPT) if manifest["kind"] == "export" else ()
    foreign, unseen = [], list(folder.iterdir())
    while unseen:
        path = unseen.pop()
        if path.name in subfolders and path.is_dir() and not path.is_symlink():
            unseen += path.iterdir()
        elif path not in ours or path.is_symlink() or not path.is_file():
            foreign.append(path)
    return foreign


def seal(path: Path) -> None:
    """Fill in the blank seal that the file was written with."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        digits, checksum = _find_seal(data)
        data[digits] = checksum


def require_sealed_or_free(path: Path) -> None:
    if os.path.lexists(path) and not is_sealed(path):
        raise in_the_way(path)


def is_sealed(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        digits, checksum = _find_seal(data)
        return data[digits] == checksum


def _find_seal(data: mmap.mmap) -> tuple[slice, bytes]:
    """Where the seal's digits are, and the checksum of all the rest."""
    start = data.rfind(SEAL_PREFIX.encode()) + len(SEAL_PREFIX)
    end = start + SEAL_DIGITS
    with memoryview(data) as view:
        checksum = xxhash.xxh3_128(view[:start])
        checksum.update(view[end:])
    return slice(start, end), checksum.hexdigest().encode()
