"""What the readers of all formats share: the portions that they make, and a file as text.

The driver cuts a source into portions, which hold whole records. A worker parses a portion into its records.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from packer.errors import InvalidRecord, PackerError
from packer.json_text import MAX_RECORD_BYTES, TOO_LARGE, too_large
from packer.read.keys import ANSWER, CHOSEN, MESSAGES, PROMPT, REJECTED, SYSTEM, TOOLS, plain_key

PORTION_BYTES = BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 1 << 16
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
UNPACKERS: dict[bytes, Callable] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d1AY&SY": bz2.open,
    # A frame, or pzstd's skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.CompressedInputStream, compression="zstd"),
}
KNOWN_NAMES = {*MESSAGES, *SYSTEM, *PROMPT, *ANSWER, *TOOLS, *CHOSEN, *REJECTED}
KNOWN_NAMES |= {"text", "inputids", "problem", "solution"}

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reading:
    """What the readers need to know of the run, and where they leave their warnings."""

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    keep: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)
    encoding: str | None = None
    skip_invalid: bool = True

    def count_known(self, names: Iterable[str]) -> int:
        """How many of these are names that a layout or --column reads."""
        paths = [path for paths in self.columns.values() for path in paths]
        known = KNOWN_NAMES.union(plain_key(name) for path in paths for name in (path, path.partition(".")[0]))
        return len(known.intersection(plain_key(name.strip()) for name in names if len(name) < 200))


class RawRecord(NamedTuple):
    """A record as its file has it, before its layout is known."""

    source: str
    line: int
    size: int  # in bytes
    value: Any  # as JSON would give it, or the InvalidRecord that says why there is none


class Portion(NamedTuple):
    """Whole records of one source, from line or row `first` to `last`, still unparsed."""

    source: str
    first: int
    last: int
    data: bytes
    parse: Callable[["Portion"], Iterator[RawRecord]]
    offset: int | None = None  # where the file holds these very bytes, if it does


def record_of_row(source: str, line: int, value_of: Callable[[Any], dict], row: Any) -> RawRecord:
    """A row has no text of its own, so it is measured as compact JSON."""
    try:
        value = value_of(row)
        size = len(msgspec.json.encode(value))
    except UnicodeError:
        refusal = InvalidRecord("not_text", "the row holds bytes that are not text.", "Save the file as UTF-8")
        return RawRecord(source, line, 0, refusal)
    except InvalidRecord as refusal:
        return RawRecord(source, line, 0, refusal.with_traceback(None))
    return RawRecord(source, line, size, too_large() if size > MAX_RECORD_BYTES else value)


def require_distinct(columns: list[str], place: str) -> None:
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise PackerError(f"{place}: has more than one column called `{twice[0]:.60}`.", "Give each its own name.")


def gathered(items: Iterable[Item], size_of: Callable[[Item], int], size: int) -> Iterator[list[Item]]:
    """In lists that each just reach this size, but for the last."""
    held: list[Item] = []
    total = 0
    for item in items:
        held.append(item)
        total += size_of(item)
        if total >= size:
            yield held
            held, total = [], 0
    if held:
        yield held


class TextFile(NamedTuple):
    """It may be compressed. Each method starts again from the beginning."""

    name: str
    open: Callable[[], Any]

    def blocks(self, encoding: str | None = None) -> Iterator[bytes]:
        """As they are, or else from this encoding to UTF-8, with \\n for each line end."""
        with self._opened(encoding, newline=None) as file:
            while block := file.read(BLOCK_BYTES):
                yield block.encode(errors="surrogatepass") if encoding else block

    def lines(self, encoding: str) -> Iterator[str]:
        with self._opened(encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_BYTES), ""), 1):
                if len(line) == MAX_RECORD_BYTES:
                    raise PackerError(f"{self.name}:{number}: {TOO_LARGE}", "Shorten or remove the row.")
                yield line.removesuffix("\x1a")  # DOS marks the end of a file so

    @contextmanager
    def _opened(self, encoding: str | None, newline: str | None) -> Iterator[Any]:
        # What is no character passes as a surrogate, to be reported with its line.
        errors = "surrogatepass" if re.match("utf-(16|32)", encoding or "") else "surrogateescape"
        try:
            with self.open() as packed:
                unpackers = [unpack for magic, unpack in UNPACKERS.items() if re.match(magic, packed.peek(10))]
                file = unpackers[0](packed) if unpackers else packed
                yield io.TextIOWrapper(file, encoding, errors, newline) if encoding else file
        except (*DAMAGED, UnicodeError) as error:
            way_out = "Download or write it again."
            raise PackerError(f"{self.name}: is cut short or damaged ({error}).", way_out) from None


def encoding_of(file: TextFile, reading: Reading, may_guess: bool) -> str:
    """Unicode is always read as such, so that --encoding cannot spoil one file of a run for the sake of another."""
    encoding = json.detect_encoding(next(file.blocks(), b""))
    if encoding != "utf-8" or not (may_guess or reading.encoding):
        return encoding
    # Lines of plain ASCII would only blur the guess.
    lines = (line for block in file.blocks() for line in block.splitlines(keepends=True) if not line.isascii())
    first_lines: list[bytes] = next(gathered(lines, len, SAMPLE_BYTES), [])
    sample = b"".join(first_lines)
    valid = sample.decode(errors="ignore")
    faults = len(sample) - len(valid.encode())
    # Text in a code page is seldom valid UTF-8 by chance. If most of it is, the rest is damage to report by row.
    if 2 * faults <= len(re.findall(r"[^\0-\x7f]", valid)):
        return encoding
    if reading.encoding:
        return codecs.lookup(reading.encoding).name
    import chardet

    # The new name of this option is not in chardet 6. It gives cp1252 for Latin-1, and the like.
    guess = chardet.detect(sample, should_rename_legacy=True)["encoding"]
    if guess is None or faults == 1:  # one byte is a letter in nearly every code page
        way_out = "Name it, as with --encoding cp1252, or save the file as UTF-8."
        raise PackerError(f"{file.name}: is not UTF-8, and packer cannot tell its encoding.", way_out)
    example = sample.splitlines()[0].decode(guess, "replace")[:80]
    reading.warnings.append(
        f"{file.name}: is not UTF-8, and was read as {guess}, which gives {example!r}. --encoding names another."
    )
    return codecs.lookup(guess).name
