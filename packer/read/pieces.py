"""What the readers of all formats share: the pieces that they make, and a file as text.

The driver cuts a source into pieces, which hold whole records. A worker parses a piece into its records.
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
from packer.json_text import MAX_RECORD_BYTES, too_large
from packer.read.keys import ANSWER, CHOSEN, MESSAGES, PROMPT, REJECTED, SYSTEM, TOOLS, plain_key

PIECE_BYTES = BLOCK_BYTES = 1 << 20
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

    skip_invalid: bool = True
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    keep: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)
    encoding: str | None = None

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


class Piece(NamedTuple):
    """Whole records of one source, from line or row `first` to `last`, still unparsed."""

    source: str
    first: int
    last: int
    data: bytes
    parse: Callable[["Piece"], Iterator[RawRecord]]
    offset: int | None = None  # where the file holds these very bytes, if it does


def record_of_row(source: str, line: int, row: Any) -> RawRecord:
    """A row has no text of its own, so it is measured as compact JSON."""
    if isinstance(row, InvalidRecord):
        return RawRecord(source, line, 0, row)
    text = msgspec.json.encode(row)
    value = too_large() if len(text) > MAX_RECORD_BYTES else row
    return RawRecord(source, line, len(text), value)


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


@dataclass
class Stream:
    """Each method starts again from the beginning."""

    name: str
    open: Callable[[], Any]

    def blocks(self, start: int = 0) -> Iterator[bytes]:
        with self._unpacked() as file:
            file.read(start)
            while block := file.read(BLOCK_BYTES):
                yield block

    @contextmanager
    def text(self, encoding: str, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        """What is no character passes as a surrogate, to be reported with its line."""
        errors = "surrogatepass" if re.match("utf-(16|32)", encoding) else "surrogateescape"
        with self._unpacked() as file:
            try:
                yield io.TextIOWrapper(file, encoding, errors, newline)
            except UnicodeError as error:
                raise PackerError(f"{self.name}: is not valid {encoding} ({error}).", "Save it as UTF-8.") from None

    def as_utf8(self, encoding: str) -> Iterator[bytes]:
        with self.text(encoding) as text:
            while block := text.read(BLOCK_BYTES):
                yield block.encode(errors="surrogatepass")

    def is_plain(self) -> bool:
        """Whether `blocks` gives the bytes of a file on disk as they lie there."""
        with self._unpacked() as file:
            return isinstance(file, io.BufferedReader)

    @contextmanager
    def _unpacked(self) -> Iterator[Any]:
        try:
            with self.open() as file:
                start = file.peek(10)
                unpack = next((unpack for magic, unpack in UNPACKERS.items() if re.match(magic, start)), None)
                yield unpack(file) if unpack else file
        except DAMAGED as error:
            raise PackerError(
                f"{self.name}: is cut short or damaged ({error}).", "Download or write it again."
            ) from None


def encoding_of(stream: Stream, reading: Reading, may_guess: bool) -> str:
    """Unicode is always read as such, so that --encoding cannot spoil one file of a run for the sake of another."""
    encoding = json.detect_encoding(next(stream.blocks(), b""))
    if encoding != "utf-8" or not (may_guess or reading.encoding):
        return encoding
    sample = _lines_beyond_ascii(stream)
    as_utf8 = sample.decode(errors="replace")
    faults = as_utf8.count("\ufffd") - sample.count("\ufffd".encode())
    # Text in a code page is seldom valid UTF-8 by chance. If most of it is, the rest is damage to report by row.
    if 2 * faults <= len(re.findall(r"[^\0-\x7f\ufffd]", as_utf8)):
        return encoding
    if reading.encoding:
        return codecs.lookup(reading.encoding).name
    import chardet

    # The new name of this option is not in chardet 6. It gives cp1252 for Latin-1, and the like.
    guess = chardet.detect(sample, should_rename_legacy=True)["encoding"]
    if guess is None or faults == 1:  # one byte is a letter in nearly every code page
        raise PackerError(
            f"{stream.name}: is not UTF-8, and packer cannot tell its encoding.",
            "Name it, as with --encoding cp1252, or save the file as UTF-8.",
        )
    example = sample.splitlines()[0].decode(guess, "replace")[:80]
    reading.warnings.append(
        f"{stream.name}: is not UTF-8, and was read as {guess}, which gives {example!r}. --encoding names another."
    )
    return codecs.lookup(guess).name


def _lines_beyond_ascii(stream: Stream) -> bytes:
    """The first of them, wherever they stand. Plain lines would only blur the guess."""
    sample = bytearray()
    with stream.text("latin-1") as text:
        while len(sample) < SAMPLE_BYTES and (line := text.readline(BLOCK_BYTES)):
            if not line.isascii():
                sample += line.encode("latin-1")
    return bytes(sample)
