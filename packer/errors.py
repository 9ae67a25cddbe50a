"""The ways in which a run fails."""

import re
from pathlib import Path

from packer.urls import without_credentials

# Files whose records go by the number that an editor or a spreadsheet shows beside them.
HAS_LINES = re.compile(r"\.(jsonl|ndjson|txt|csv|tsv|xls[xmb]?|ods)\b(?!.*\.(json|parquet|arrow)\b)", re.IGNORECASE)


class PackerError(Exception):
    """Bad data or a fault that the user can fix. The message gives the cause, then the way out."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(without_credentials(cause), without_credentials(way_out))

    def __str__(self) -> str:
        return "\n".join(filter(None, self.args))


class UsageError(PackerError, ValueError):
    """An argument that cannot be right, whatever the data."""


class InvalidRecord(Exception):
    """One record cannot be used. The chunk function adds its file and line."""

    def __init__(
        self, reason: str, detail: str, way_out: str = "Fix or remove the record", columns: str | None = None
    ) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.way_out = way_out
        self.columns = columns  # the --column flags that `detail` advises, for `packer init` to try


class OfNoUse(Exception):
    """A valid record that gives no sample."""

    def __init__(self, reason: str, detail: str, full_length: int | None = None) -> None:
        self.reason = reason
        self.detail = detail
        self.full_length = full_length


def plural(count: int, noun: str) -> str:
    """For a message: "1 sample", "2,048 samples"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def record_at(source: str, line: int, **_: object) -> str:
    """For a message: "chat.jsonl:244", but "chat.json, record 244", since that is not on line 244."""
    return f"{source}:{line}" if HAS_LINES.search(source) else f"{source}, record {line}"


def wrong_value(value: object, wanted: str) -> str:
    """The rest of a sentence that starts with an argument's name."""
    return f"is {without_credentials(repr(value)):.80}; it must be {wanted}."


def wrong_argument(name: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{name} {wrong_value(value, wanted)}")


def require_no_url(name: str, path: str | Path) -> None:
    """As a path, s3://bucket/x would be a local folder called `s3:`. pathlib has left only one of the slashes."""
    if url := re.match(r"([a-z][a-z0-9+.:-]*):/+(.*)", str(path), re.IGNORECASE):
        raise UsageError(
            f"{name} {url[1]}://{url[2]} looks like a URL, but must be a path on a file system.".lstrip(),
            "Name a local or mounted path, and copy the files to or from there. A URL, given as text, works only for "
            "an input, for a build that is only read, and for --out of `packer export` and `packer build`.",
        )
