"""Sources to chunks in the driver, and a chunk to its records in a worker.

A chunk is the unit of work, and is cut the same way whatever the number of workers. JSON Lines goes through
`read_chunks`, `pieces_of` and `line_pieces`, and then through `records_of` and `parse_lines`.
"""

import codecs
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from packer.errors import InvalidRecord, PackerError, plural, record_at
from packer.json_text import MAX_RECORD_BYTES, TOO_LARGE, parse_json, too_large
from packer.read.documents import document_lines
from packer.read.files import CSV_NAME, HIDDEN, JSON_NAME, SCRATCH_FOLDER, Source, changed
from packer.read.pieces import DAMAGED, PIECE_BYTES, Piece, RawRecord, Reading, Stream, encoding_of, gathered
from packer.read.sheets import csv_pieces, dialect_and_header, workbook_pieces
from packer.read.splits import files_by_name
from packer.read.tables import TABLE_MAGIC, table_pieces

CHUNK_BYTES = 4 << 20
JSON_START = re.compile(rb'\s*(\{|\[\s*[\[\]{"])')  # as opposed to a title such as [Draft]
ZIP, OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class InFile(NamedTuple):
    """A piece whose bytes the worker reads for itself. That costs a twentieth of sending them through a pipe."""

    piece: Piece  # with no data
    path: Path
    size: int
    digest: bytes

    def load(self) -> Piece:
        try:
            with self.path.open("rb") as file:
                file.seek(self.piece.offset or 0)
                data = file.read(self.size)
        except FileNotFoundError:
            data = b""
        if xxhash.xxh3_128_digest(data) != self.digest:
            raise changed(self.piece.source)
        return self.piece._replace(data=data)


class Chunk(NamedTuple):
    pieces: list[Piece | InFile]
    fingerprint: str  # of the records, with their sources and lines
    size: int  # in bytes
    folders: dict[str, str]  # of each source that is a local file; the paths of images start there


def read_chunks(
    sources: Iterable[Source], reading: Reading, workers_see_files: bool, reads_images: bool = False
) -> Iterator[Chunk]:
    pieces: list[Piece | InFile] = []
    folders: dict[str, str] = {}
    content, size = xxhash.xxh3_128(), 0
    for source in sources:
        for piece in pieces_of(source, reading):
            digest = xxhash.xxh3_128_digest(piece.data)
            content.update(ascii((piece.source, piece.first, digest)).encode())
            size += len(piece.data)
            folders |= folders_of(piece.source, source)
            if workers_see_files and piece.offset is not None and source.paths:
                pieces.append(
                    InFile(piece._replace(data=b""), Path(source.paths[0]).absolute(), len(piece.data), digest)
                )
            else:
                pieces.append(piece)
            # A short path stands for a file to read and for a thousand tokens.
            if size >= CHUNK_BYTES or (reads_images and size > PIECE_BYTES // 2 and b"image" in piece.data):
                yield Chunk(pieces, content.hexdigest(), size, folders)
                pieces, content, size, folders = [], xxhash.xxh3_128(), 0, {}
        source.require_unchanged()
    if pieces:
        yield Chunk(pieces, content.hexdigest(), size, folders)


def folders_of(name: str, source: Source) -> dict[str, str]:
    """`name` is that of the source, or of a file inside it."""
    has_folder = source.paths and not (source.downloads or source.is_copy)
    return {name: str(Path(source.paths[0]).absolute().parent)} if has_folder else {}


def records_of(chunk: Chunk) -> Iterator[RawRecord]:
    for part in chunk.pieces:
        piece = part.load() if isinstance(part, InFile) else part
        yield from piece.parse(piece)


def chunk_of(records: list[RawRecord], source: Source | None = None) -> Chunk:
    """Records that are parsed already, as a chunk for this process. It has no fingerprint, so it cannot be saved."""
    piece = Piece(records[0].source, records[0].line, records[-1].line, b"", lambda _: iter(records))
    folders = {name: path for its in records if source for name, path in folders_of(its.source, source).items()}
    return Chunk([piece], "", sum(record.size for record in records), folders)


def pieces_of(source: Source, reading: Reading) -> Iterator[Piece]:
    paths = source.fetch()
    try:
        with Path(paths[0]).open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise PackerError(f"{source.name}: {error.strerror}.", "Check the file and its permissions.") from None
    if magic in TABLE_MAGIC:
        yield from table_pieces(paths, source.name, reading)
    elif magic == OLD_EXCEL:
        yield from workbook_pieces(paths[0], source.name, source.part, reading)
    elif magic == ZIP:
        yield from _zip_pieces(paths[0], source, reading)
    else:
        yield from _text_pieces(Stream(source.name, partial(Path(paths[0]).open, "rb")), reading)


def _zip_pieces(path: str, source: Source, reading: Reading) -> Iterator[Piece]:
    """A workbook is a zip file too."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if not (HIDDEN.search(name) or name.endswith("/")))
            if {"[Content_Types].xml", "content.xml"}.intersection(names):
                yield from workbook_pieces(path, source.name, source.part, reading)
                return
            texts = [name for name in names if JSON_NAME.search(name) or CSV_NAME.search(name)]
            if not (data := [name for name in texts if not SCRATCH_FOLDER.search(name)]):
                raise PackerError(f"{source.name}: is a zip archive with no JSON or CSV file.", "Unpack it.")
            if others := sorted(set(names).difference(data)):
                reading.warnings.append(
                    f"{source.name}: packer skipped {plural(len(others), 'file')} in it, such as {others[0]}. To read "
                    "one, unpack it."
                )
            for name in files_by_name(source.name, data, source.part, reading.warnings):
                yield from _text_pieces(Stream(f"{source.name}/{name}", partial(archive.open, name)), reading)
    except (*DAMAGED, RuntimeError, ValueError) as error:  # a password or an unknown method is a RuntimeError
        raise PackerError(f"{source.name}: cannot be unpacked ({error}).", "Download or write it again.") from None


def _text_pieces(stream: Stream, reading: Reading) -> Iterator[Piece]:
    head = next(stream.blocks(), b"")
    if head[257:262] == b"ustar" or head[:4] in (*TABLE_MAGIC, ZIP, OLD_EXCEL):
        raise PackerError(f"{stream.name}: is a tar archive, or a compressed table or workbook.", "Unpack it.")
    encoding = encoding_of(stream, reading, may_guess=False)
    start = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
    blocks, offset = partial(stream.blocks, start), start if stream.is_plain() else None
    has_lone_returns = b"\n" not in head.rstrip() and b"\r" in head.rstrip()
    if not encoding.startswith("utf-8") or has_lone_returns:
        blocks, offset = partial(stream.as_utf8, encoding), None
    head = next(blocks(), b"")
    # In doubt it is JSON, whose faults are all reported; nearly any text would pass for CSV.
    is_json = JSON_START.match(head) or JSON_NAME.search(stream.name)
    if not is_json and (CSV_NAME.search(stream.name) or reading.count_known(dialect_and_header(head, reading)[1])):
        return csv_pieces(stream, reading)
    if lines := document_lines(head, blocks, stream.name, reading):
        # Each piece has a cost of its own, and small ones let a preview start early.
        return line_pieces(map(b"".join, gathered(lines, len, PIECE_BYTES // 16)), stream.name, None, reading)
    return line_pieces(blocks(), stream.name, offset, reading)


def line_pieces(blocks: Iterator[bytes], name: str, offset: int | None, reading: Reading) -> Iterator[Piece]:
    """Cut JSON Lines at newlines. `offset` is where the file holds the first block, if it holds these very bytes."""
    line = 1
    for data in _whole_lines(blocks):
        if data is None:
            if not reading.skip_invalid:  # the line may go on for gigabytes, so do not wait for a worker to say so
                way_out = "Shorten or remove the record, or pass --skip-invalid."
                raise PackerError(f"{record_at(name, line)}: {TOO_LARGE}", way_out)
            yield Piece(name, line, line, b"", _refuse_line)
            line, offset = line + 1, None
            continue
        newlines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # 6 times as fast as bytes.count
        if newlines < len(data) and not data.isspace():
            yield Piece(name, line, line + newlines - data.endswith(b"\n"), data, parse_lines, offset)
        line += newlines
        offset = None if offset is None else offset + len(data)


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes | None]:
    """Runs of whole lines. None stands for one line that is too large to hold."""
    held: list[bytes] = []  # the start of a line whose end is still to come
    is_refused = False  # whether that line is
    for block in blocks:
        if is_refused:
            _, newline, block = block.partition(b"\n")
            is_refused = not newline
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*held, memoryview(block)[:end]])
            held = []
        held.append(block[end:])
        if sum(map(len, held)) > MAX_RECORD_BYTES:
            yield None
            held, is_refused = [], True
    yield b"".join(held)


def parse_lines(piece: Piece) -> Iterator[RawRecord]:
    for line, text in enumerate(io.BytesIO(piece.data), piece.first):  # several times as fast as split
        if not text.isspace():
            try:
                value = parse_json(text)
            except InvalidRecord as refusal:
                value = refusal.with_traceback(None)
            yield RawRecord(piece.source, line, len(text), value)


def _refuse_line(piece: Piece) -> Iterator[RawRecord]:
    yield RawRecord(piece.source, piece.first, 0, too_large())
