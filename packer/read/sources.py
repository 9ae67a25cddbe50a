"""What the user named, as a list of sources."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packer.errors import PackerError

DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|gz|zst)$", re.IGNORECASE)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True, slots=True)
class Source:
    name: str  # as the user knows it
    path: str | None  # a file, a `datasets` folder, or None for a data set on the hub


def find_sources(data: Sequence[str], scratch: Path, out: Path | None) -> tuple[list[Source], list[str]]:
    """The sources in order, and warnings about what was passed over."""
    sources: list[Source] = []
    passed_over: list[str] = []
    for name in data:
        if name == "-" or Path(name).is_fifo() or Path(name).is_char_device():
            sources.append(_spool(name, scratch / f"input-{len(sources)}"))
            continue
        paths = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if out and paths != [name]:
            paths = [path for path in paths if not _is_output(Path(path), out)]
        if not paths:
            if not HUB_NAME.fullmatch(name) or DATA_NAME.search(name) or Path(name).parent.exists():
                raise PackerError(f"{name}: no such file or folder.", "Check the name.")
            sources.append(Source(name, None))
        found: dict[str, None] = {}  # `**` matches both a folder and its files
        for path in paths:
            found.update(dict.fromkeys(_walk(path, out, passed_over) if Path(path).is_dir() else [path]))
        if paths and not found:
            raise PackerError(f"{name}: holds no .json, .jsonl, .parquet, .gz or .zst file.", "Name the files instead.")
        sources += [Source(os.fsencode(path).decode(errors="backslashreplace"), path) for path in found]
    if passed_over:
        return sources, [f"{len(passed_over):,} files with no data suffix were not read, such as {passed_over[0]}."]
    return sources, []


def plain_size(sources: list[Source]) -> int | None:
    """How many bytes the records have, if the files' sizes are likely to tell. No result may depend on it."""
    paths = [Path(source.path or ".") for source in sources]
    if any(path.suffix.lower() in (".gz", ".zst", ".parquet") or not path.is_file() for path in paths):
        return None
    return sum(path.stat().st_size for path in paths)


def _is_output(path: Path, out: Path) -> bool:
    path = path.resolve()
    return path == out or any(
        path.is_relative_to(out / name) for name in ("tokens", "tokenizer", "shards", "rejected.jsonl")
    )


def _walk(folder: str, out: Path | None, passed_over: list[str]) -> list[str]:
    path = Path(folder)
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [folder]
    files: list[str] = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            (files if DATA_NAME.search(entry.name) else passed_over).append(entry.path)
        elif not (Path(entry) / "tokens" / "manifest.json").exists() and Path(entry).resolve() != out:
            files += _walk(entry.path, out, passed_over)
    return files


def _spool(name: str, path: Path) -> Source:
    """Copy a pipe to disk: Parquet needs to seek, and a run may have to read its input twice."""
    with path.open("wb") as copy:
        if name == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with Path(name).open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return Source("<stdin>" if name == "-" else name, str(path))
