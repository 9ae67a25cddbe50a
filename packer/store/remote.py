"""A file or a folder behind a URL. All of packer's requests to a store go through here, and from here to fsspec.

A backend's own error text may quote keys and signed URLs, so none of it is passed on: only a status, a code or the
name of the error's class.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from packer.errors import PackerError, UsageError
from packer.urls import shown

INSTALL = {
    **dict.fromkeys(("s3", "s3a"), 'Install the extra: pip install ".[s3]" in a clone of packer, or pip install s3fs.'),
    **dict.fromkeys(("gs", "gcs"), "Install it: pip install gcsfs."),
    **dict.fromkeys(("az", "abfs", "abfss"), "Install it: pip install adlfs."),
}
# What the backends call a value that changes with the content, and what they call the time of writing.
TAG_KEYS = ("ETag", "etag", "blob_id")
TIME_KEYS = ("LastModified", "Last-Modified", "mtime", "last_modified", "created")
AT_A_COMMIT = re.compile(r"hf://[^@]*@[0-9a-f]{40}(/|$)")
DOWNLOAD_TRIES = 3
URL_CHARACTERS = "%/:?#[]@!$&'()*+,;=~"
SILENT_SECONDS = 120


class Found(NamedTuple):
    is_folder: bool
    size: int | None = None
    tag: str | None = None
    time: Any = None

    @property
    def version(self) -> tuple:
        return self.size, self.tag or self.time


@dataclass(frozen=True)
class Remote:
    url: str = field(repr=False)  # it may hold credentials

    def __post_init__(self) -> None:
        if "::" in self.url.partition("://")[0]:
            raise UsageError(f"{self}: packer does not support a chain of URLs.", "Give the last URL alone.")
        if self.scheme in ("s3", "s3a", "gs", "gcs", "hf") and self.url != str(self):
            raise UsageError(
                f"{self}: a URL of this kind cannot hold credentials or a query.",
                "Give credentials as you do for the store's own tools, such as in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY.",
            )

    def __str__(self) -> str:
        return shown(self.url)

    def __truediv__(self, name: str) -> "Remote":
        path, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        return Remote(f"{path.rstrip('/')}/{name}{mark}{query}")

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    def pinned(self) -> "Remote":
        """On the hub, at the present commit. Then nothing can change, and the hub need not be asked for each file."""
        if self.scheme == "hf" and not self.url.startswith("hf://buckets/"):
            from huggingface_hub import HfApi

            with self._asking("reached") as (system, path), _unless_missing():
                place = system.resolve_path(path)
                commit = HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
                kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
                return Remote(f"hf://{kind}{place.repo_id}@{commit}/{place.path_in_repo}")
        return self

    def find(self) -> Found | None:
        """What is there now, if anything."""
        with self._asking("reached") as (system, path), _unless_missing():
            info = system.info(path)
            is_index = info.get("mimetype") == "text/html" and info["url"].endswith("/")
            # Some tools mark a folder with an empty object of its name.
            is_marker = not self.is_web and info["type"] == "file" and not info["size"] and self.children()
            return Found(True) if is_index or is_marker else _found(info)
        return None

    def children(self) -> dict[str, Found]:
        """The files and folders right inside this folder, by name."""
        with self._asking("listed") as (system, path), _unless_missing():
            return _by_name(system.ls(path, detail=True), path)
        return {}

    def files(self) -> dict[str, Found]:
        """All the files below this folder, by their paths from it."""
        with self._asking("listed") as (system, path), _unless_missing():
            return _by_name(system.find(path, detail=True).values(), path)
        return {}

    def download(self, to: Path) -> Path:
        """One that breaks after it has begun is tried again. s3fs does that itself only for small files."""
        to.parent.mkdir(parents=True, exist_ok=True)
        for tries_left in reversed(range(DOWNLOAD_TRIES)):
            to.unlink(missing_ok=True)
            try:
                with self._asking("downloaded") as (system, path):
                    system.get_file(path, str(to))
                break
            except PackerError:
                if not (tries_left and to.exists()):
                    raise
        return to

    def upload(self, file: Path) -> None:
        """An object store shows the file whole or not at all."""
        with self._asking("uploaded") as (system, path):
            system.put_file(str(file), path)

    def copy_from(self, other: "Remote") -> None:
        """Inside the store, so no data passes through here."""
        with self._asking("written") as (system, path):
            system.cp_file(system._strip_protocol(other.url), path)

    def remove(self) -> None:
        with self._asking("removed") as (system, path), _unless_missing():
            system.rm_file(path)

    @contextmanager
    def _asking(self, done: str) -> Iterator[tuple[Any, str]]:
        """The backend and its path for this URL. A failure in the block says that the URL "cannot be `done`"."""
        import fsspec

        try:
            backend = fsspec.get_filesystem_class(self.scheme)
        except ValueError:
            raise UsageError(f"{self}: fsspec knows no URLs that start with {self.scheme}://.") from None
        except ImportError as error:
            way_out = INSTALL.get(self.scheme) or f"{str(error).rstrip('.')}."
            raise PackerError(f"{self}: the backend for {self.scheme}:// is not installed.", way_out) from None
        try:
            if self.is_web:
                yield backend(**_web_options()), quote(self.url, safe=URL_CHARACTERS)
            else:
                system, path = fsspec.core.url_to_fs(f"{self.scheme}://{self.url.partition('://')[2]}")
                if not AT_A_COMMIT.match(self.url):
                    system.invalidate_cache()  # a remembered listing would hide a change
                yield system, path
        except PackerError:
            raise
        except Exception as error:  # each backend has errors of its own
            raise PackerError(
                f"{self}: cannot be {done} ({_kind_of(error)}).",
                "Check the URL, the credentials and the connection, and run the command again.",
            ) from None


def _web_options() -> dict[str, Any]:
    import aiohttp

    # By default aiohttp ends any download after five minutes, and ignores HTTPS_PROXY.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    return {
        "client_kwargs": {"timeout": timeout, "trust_env": True},
        "headers": {"Accept-Encoding": "identity"},  # so that the size is known
        "encoded": True,  # a signature holds only for the URL as it was spelled
    }


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Leave the block with no error if the file is missing.

    fsspec reports any failure of a web server as a missing file, with the true cause behind it. That cause is raised.
    """
    try:
        yield
    except FileNotFoundError as error:
        is_from_web = str(error).lower().startswith("http")
        if is_from_web and error.__cause__ and getattr(error.__cause__, "status", None) != 404:
            raise error.__cause__ from None


def _found(info: dict) -> Found:
    if info["type"] == "directory":
        return Found(True)
    tag = next(filter(None, map(info.get, TAG_KEYS)), None)
    time = next(filter(None, map(info.get, TIME_KEYS)), None)
    if isinstance(time, datetime):  # a backend may give one form in a listing and another for one file
        time = time.timestamp()
    return Found(False, info["size"], tag and tag.strip('"'), time)


def _by_name(infos: Iterable[dict], folder: str) -> dict[str, Found]:
    """An empty object that has the name of a folder, with or without a slash, only marks that folder."""
    prefix = folder.rstrip("/") + "/"
    inside = [(info["name"].removeprefix(prefix), _found(info)) for info in infos if info["name"].startswith(prefix)]
    folders = {name.rstrip("/"): found for name, found in inside if found.is_folder and name}
    marked = {name[: slash.start()] for name, _ in inside for slash in re.finditer("/", name)}
    files = {name: found for name, found in inside if name and not name.endswith("/")}
    return {name: found for name, found in files.items() if found.size or name not in marked} | folders


def _kind_of(error: BaseException) -> str:
    for cause in filter(None, (error, error.__cause__)):
        response: Any = getattr(cause, "response", None)
        code = getattr(cause, "status", None) or getattr(response, "status_code", None)
        with suppress(KeyError, TypeError):
            code = response["Error"]["Code"]  # botocore's
        if code and re.fullmatch(r"\d{3}|[A-Za-z.]+", str(code)):
            return f"the server answered {code}"
    if isinstance(error, FileNotFoundError):
        return "it is not there"
    if isinstance(error, OSError) and error.errno and error.errno > 1:
        return os.strerror(error.errno)
    return type(error).__name__
