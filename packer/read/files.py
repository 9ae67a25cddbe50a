"""The files of an input, wherever they lie: here, behind a URL or on the Hugging Face hub.

Listing them downloads nothing. The hub's own files are read, since `datasets` would change values to fit a table.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from packer.errors import PackerError
from packer.hub import HUB_NAME, data_set_file, data_set_files
from packer.store.remote import Found, Remote
from packer.urls import is_url
from packer.workers import in_parallel

_JSON, _CSV, _TABLE, _WORKBOOK = "jsonl?|ndjson", "csv|tsv", "parquet|arrow|feather", "xls[xmb]?|ods"
_COMPRESSED = "gz|zst|bz2|xz"
_END = rf"(\.({_COMPRESSED}))?(#\d+)?$"  # URLs that look alike are numbered
JSON_NAME = re.compile(rf"\.({_JSON}){_END}", re.IGNORECASE)
CSV_NAME = re.compile(rf"\.({_CSV}){_END}", re.IGNORECASE)
SHEET_NAME = re.compile(rf"\.({_CSV}|{_WORKBOOK}){_END}", re.IGNORECASE)
BUNDLE_NAME = re.compile(rf"\.({_WORKBOOK}|zip){_END}", re.IGNORECASE)  # it may hold splits and subsets
BINARY_NAME = re.compile(rf"\.({_TABLE}|{_WORKBOOK}|{_COMPRESSED}|zip){_END}", re.IGNORECASE)
DATA_NAME = re.compile(rf"\.({_JSON}|{_CSV}|{_TABLE}|{_WORKBOOK}|{_COMPRESSED}){_END}", re.IGNORECASE)
HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/)")
SCRATCH_FOLDER = re.compile(r"(^|/)_[^/]*/")  # such as Spark's _temporary/
# The parts of a query that grant access to a file, as opposed to those that pick one.
SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token|s(ig|e|t|p)",
    re.IGNORECASE,
)


class Part(NamedTuple):
    """--split and --subset."""

    split: str | None = None
    subset: str | None = None


WHOLE = Part()


@dataclass
class Download:
    """A remote file as it was found, and the place for its copy."""

    remote: Remote
    found: Found
    path: Path
    is_done: bool = False

    def fetch(self) -> None:
        if self.is_done:
            return
        self.remote.download(self.path)
        self.require_version(self.remote.find())
        size = self.path.stat().st_size
        if self.found.size and size != self.found.size:
            raise PackerError(
                f"{self.remote}: the download gave {size:,} of its {self.found.size:,} bytes.",
                "Check the connection, and run the command again.",
            )
        self.is_done = True

    def as_source(self, name: str) -> "Source":
        return Source(name, (str(self.path),), downloads=(self,))

    def require_version(self, now: Found | None) -> None:
        if now is None or now.version != self.found.version:
            raise changed(str(self.remote))


@dataclass(frozen=True, slots=True)
class Source:
    """One file, or the files of a data set that `datasets` saved."""

    name: str  # as the user knows it
    paths: tuple[str, ...] = ()  # only a saved data set has several
    stamps: tuple[tuple[int, int] | None, ...] = ()  # the size and time of each, when it was found
    on_hub: tuple[tuple[str, str, str], ...] = ()  # instead of each path: the data set, its commit and the file
    part: Part = WHOLE  # picks from a workbook or a zip file
    downloads: tuple[Download, ...] = ()  # for a URL, these fill `paths`
    is_copy: bool = False  # of a pipe, or of records in memory

    @classmethod
    def local(cls, name: str, path: str | None = None) -> "Source":
        printable = os.fsencode(name).decode(errors="backslashreplace")
        return cls(printable, (path or name,), (_stamp(path or name),), is_copy=path is not None)

    @classmethod
    def joined(cls, name: str, files: list["Source"]) -> "Source":
        return cls(
            name,
            paths=tuple(path for file in files for path in file.paths),
            stamps=tuple(stamp for file in files for stamp in file.stamps),
            on_hub=tuple(place for file in files for place in file.on_hub),
            downloads=tuple(download for file in files for download in file.downloads),
        )

    @property
    def folder(self) -> str | None:
        """Where the user keeps it, if that is on this disk."""
        is_local = self.paths and not (self.downloads or self.is_copy)
        return str(Path(self.paths[0]).absolute().parent) if is_local else None

    def fetch(self) -> list[str]:
        """The local paths, once the files are there."""
        for download in self.downloads:
            download.fetch()
        return [*self.paths, *(data_set_file(*place) for place in self.on_hub)]

    def identity(self) -> object:
        """The same by every route to a file, links of both kinds among them."""
        if self.on_hub or self.downloads:
            return self.on_hub or identity_of(self.downloads[0].remote)
        try:
            status = (path := Path(self.paths[0])).stat()
        except OSError as error:
            way_out = "Check the file, and where it leads if it is a link."
            raise PackerError(f"{path}: {error.strerror}.", way_out) from None
        # Some network file systems give no true inode numbers, so they count only where there are hard links.
        return (status.st_dev, status.st_ino) if status.st_nlink > 1 and status.st_ino else path.resolve()

    def require_unchanged(self) -> None:
        if self.stamps and tuple(map(_stamp, self.paths)) != self.stamps:
            raise changed(self.name) from None


Listing = dict[str, Source]  # by each file's path from the top


def identity_of(remote: Remote) -> tuple:
    """The same for two links to one file, however they are signed."""
    query = parse_qsl(remote.url.partition("?")[2], keep_blank_values=True)
    return unquote(str(remote)), *sorted(pair for pair in query if not SIGNING.fullmatch(pair[0]))


def plain_size(sources: list[Source]) -> int | None:
    """How many bytes the records have, if the files' sizes are likely to tell. No result may depend on it."""
    if any(source.on_hub or any(map(BINARY_NAME.search, [source.name, *source.paths])) for source in sources):
        return None
    sizes = [stamp[0] for source in sources for stamp in source.stamps if stamp]
    return sum(sizes) + sum(download.found.size or 0 for source in sources for download in source.downloads)


@contextmanager
def unchanged(sources: list[Source]) -> Iterator[None]:
    """Fail if a file has changed since it was found. That also explains any fault that was met in it."""
    try:
        yield
    finally:
        for source in sources:
            source.require_unchanged()
    in_parallel(_require_still_the_same, [download for source in sources for download in source.downloads])


def _require_still_the_same(download: Download) -> None:
    """The copy is known to be whole, so a link that has expired since then fails no run."""
    try:
        now = download.remote.find()
    except PackerError:
        return
    download.require_version(now)


def changed(name: str) -> PackerError:
    return PackerError(
        f"{name}: the file changed while packer was reading it.",
        "Run the command again when nothing is writing to the file.",
    )


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def file_or_listing(name: str, scratch: Path, warnings: list[str]) -> Source | tuple[Listing, str]:
    """One file, or else the files below a folder, with the pattern that is to pick from them."""
    if is_url(name):
        return _at_url(name, Path(tempfile.mkdtemp(prefix="url-", dir=scratch)))
    if name == "-" or Path(name).is_fifo() or Path(name).is_char_device():
        # A pipe is copied to disk: Parquet needs to seek, and a run may have to read its input twice.
        path = Path(tempfile.mkdtemp(prefix="input-", dir=scratch), "file")
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
        return Source.local("<stdin>" if name == "-" else name, str(path))
    if Path(name).is_file():
        return Source.local(name)
    top, pattern = (name, "") if Path(name).is_dir() else _split_glob(name)
    if Path(top).is_dir():
        return _local_listing(top, pattern or "**", warnings), pattern
    if HUB_NAME.fullmatch(name) and not DATA_NAME.search(name) and not Path(name).parent.exists():
        commit, paths = data_set_files(name)
        return {path: Source(f"{name}/{path}", on_hub=((name, commit, path),)) for path in paths}, ""
    raise PackerError(f"{name}: no such file or folder.", "Check the name.")


def _at_url(url: str, copies: Path) -> Source | tuple[Listing, str]:
    name, remote = str(Remote(url)), Remote(url).pinned()
    found = remote.find()
    if found and not found.is_folder:
        return Download(remote, found, copies / "file").as_source(name)
    if remote.is_web and (found or "*" in name):
        raise PackerError(f"{name}: a web server gives no list of its files.", "Name each file by its own URL.")
    top, pattern = (remote.url, "") if found or remote.is_web else _split_glob(remote.url)
    folder, shown = Remote(top), name.rstrip("/").removesuffix(pattern).rstrip("/")
    files = {
        path: Download(folder / path, its, copies / str(number)).as_source(f"{shown}/{path}")
        for number, (path, its) in enumerate(_found_below(folder, "", pattern or "**") if found or pattern else ())
    }
    if not files:
        raise PackerError(f"{name}: no such file or folder.", "Check the URL.")
    return files, pattern


def _split_glob(name: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern from there on."""
    top = re.split(r"[*?[]", name)[0]
    top = top if top == name else top[: top.rfind("/") + 1]
    return top, name.removeprefix(top).rstrip("/")


def _local_listing(top: str, pattern: str, warnings: list[str]) -> Listing:
    def fail(error: OSError) -> None:
        raise PackerError(f"{error.filename}: {error.strerror}.", "Check the folder and its permissions.")

    files = {}
    seen = set(Path(top).resolve().parents)  # a link to one of these would lead back here
    for folder, inner, names in os.walk(top or ".", onerror=fail, followlinks=True):
        if (place := Path(folder).resolve()) in seen:
            warnings.append(f"{folder}: was skipped, since it links to a folder that is read already, or to a parent.")
            inner.clear()
            continue
        seen.add(place)
        prefix = f"{os.path.relpath(folder, top or '.')}/".removeprefix("./")
        inner[:] = sorted(name for name in inner if _may_match(prefix + name, pattern))
        for path in (prefix + name for name in names if not Path(folder, name).is_fifo()):
            files[path] = Source.local(os.path.join(top, path))  # noqa: PTH118  # a Path would change its spelling
    return files


def _found_below(folder: Remote, prefix: str, pattern: str) -> Iterator[tuple[str, Found]]:
    """A bucket may hold millions of other files, so a folder that the pattern rules out is not listed."""
    if pattern.startswith("**"):
        yield from folder.files().items()
        return
    for name, found in folder.children().items():
        if not found.is_folder:
            yield prefix + name, found
        elif _may_match(prefix + name, pattern):
            yield from _found_below(folder / name, f"{prefix}{name}/", pattern)


def _may_match(folder: str, pattern: str) -> bool:
    *parents, name = folder.split("/")
    if name.startswith("."):
        return False
    if name in ("tokens", "tokenizer"):  # these show that the files beside them may be packer's
        return True
    for part, wanted in zip([*parents, name], pattern.split("/"), strict=False):
        if wanted == "**" or not fnmatchcase(part, wanted):
            return wanted == "**"
    return True
