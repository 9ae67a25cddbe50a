"""Sources to chunks in the driver, and a chunk to its records in a worker.

A chunk is the unit of work, and is cut the same way whatever the number of workers. JSON Lines goes through
`read_chunks`, `portions_of` and `_line_portions`, and then through `records_of` and `_parse_lines`.
"""

import codecs
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from packer.errors import InvalidRecord, PackerError, record_at
from packer.json_text import MAX_RECORD_BYTES, TOO_LARGE, parse_json, too_large
from packer.read.documents import document_lines
from packer.read.files import CSV_NAME, HIDDEN, JSON_NAME, SCRATCH_FOLDER, Source, changed
from packer.read.portions import (
    DAMAGED,
    PORTION_BYTES,
    UNPACKERS,
    Portion,
    RawRecord,
    Reading,
    TextFile,
    encoding_of,
    gathered,
)
from packer.read.sheets import csv_portions, dialect_and_header, workbook_portions
from packer.read.splits import files_by_name, left_out
from packer.read.tables import TABLE_MAGIC, table_portions

CHUNK_BYTES = 4 << 20
JSON_START = re.compile(rb'\s*(\{|\[\s*[\[\]{"])')  # as opposed to a title such as [Draft]
ZIP, OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Chunk(NamedTuple):
    portions: list[Portion]
    fingerprint: str  # of the records, with their sources and lines
    size: int  # in bytes
    folders: dict[str, str]  # of each source that is a local file; the paths of images start there


def read_chunks(
    sources: Iterable[Source], reading: Reading, workers_see_files: bool, reads_images: bool = False
) -> Iterator[Chunk]:
    portions: list[Portion] = []
    folders: dict[str, str] = {}
    content, size = xxhash.xxh3_128(), 0
    for source in sources:
        for portion in portions_of(source, reading):
            data, digest = portion.data, xxhash.xxh3_128_digest(portion.data)
            content.update(ascii((portion.source, portion.first, digest)).encode())
            size += len(data)
            if source.folder:
                folders[portion.source] = source.folder
            if workers_see_files and portion.offset is not None and source.paths:
                parse = partial(_parse_from_file, Path(source.paths[0]).absolute(), len(data), digest)
                portion = portion._replace(data=b"", parse=parse)
            portions.append(portion)
            # A short path stands for a file to read and for a thousand tokens.
            if size >= CHUNK_BYTES or (reads_images and size > PORTION_BYTES // 2 and b"image" in data):
                yield Chunk(portions, content.hexdigest(), size, folders)
                portions, content, size, folders = [], xxhash.xxh3_128(), 0, {}
        source.require_unchanged()
    if portions:
        yield Chunk(portions, content.hexdigest(), size, folders)


def records_of(chunk: Chunk) -> Iterator[RawRecord]:
    return chain.from_iterable(portion.parse(portion) for portion in chunk.portions)


def chunk_of(records: list[RawRecord], source: Source | None = None) -> Chunk:
    """Records that are parsed already, as a chunk for this process. It has no fingerprint, so it cannot be saved."""
    portion = Portion(records[0].source, records[0].line, records[-1].line, b"", lambda _: iter(records))
    folders = {record.source: source.folder for record in records} if source and source.folder else {}
    return Chunk([portion], "", sum(record.size for record in records), folders)


def portions_of(source: Source, reading: Reading) -> Iterator[Portion]:
    paths = source.fetch()
    try:
        with Path(paths[0]).open("rb") as file:
            start = file.read(10)
    except OSError as error:
        raise PackerError(f"{source.name}: {error.strerror}.", "Check the file and its permissions.") from None
    if start.startswith(TABLE_MAGIC):
        return table_portions(paths, source.name, reading)
    if start.startswith(OLD_EXCEL):
        return workbook_portions(paths[0], source.name, source.part, reading)
    if start.startswith(ZIP):
        return _zip_portions(paths[0], source, reading)
    is_packed = any(re.match(magic, start) for magic in UNPACKERS)
    return _text_portions(TextFile(source.name, partial(Path(paths[0]).open, "rb")), is_packed, reading)


def _zip_portions(path: str, source: Source, reading: Reading) -> Iterator[Portion]:
    """A workbook is a zip file too."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if not (HIDDEN.search(name) or name.endswith("/")))
            if {"[Content_Types].xml", "content.xml"}.intersection(names):
                yield from workbook_portions(path, source.name, source.part, reading)
                return
            texts = [name for name in names if JSON_NAME.search(name) or CSV_NAME.search(name)]
            if not (data := [name for name in texts if not SCRATCH_FOLDER.search(name)]):
                raise PackerError(f"{source.name}: is a zip archive with no JSON or CSV file.", "Unpack it.")
            if some := left_out(names, data):
                reading.warnings.append(f"{source.name}: packer skipped {some} in it. To read one, unpack it.")
            for name in files_by_name(source.name, data, source.part, reading.warnings):
                yield from _text_portions(TextFile(f"{source.name}/{name}", partial(archive.open, name)), True, reading)
    except (*DAMAGED, RuntimeError, ValueError) as error:  # a password or an unknown method is a RuntimeError
        raise PackerError(f"{source.name}: cannot be unpacked ({error}).", "Download or write it again.") from None


def _text_portions(file: TextFile, is_packed: bool, reading: Reading) -> Iterator[Portion]:
    head = next(file.blocks(), b"").rstrip()
    if head[257:262] == b"ustar" or head.startswith((*TABLE_MAGIC, ZIP, OLD_EXCEL)):
        raise PackerError(f"{file.name}: is a tar archive, or a compressed table or workbook.", "Unpack it.")
    encoding = encoding_of(file, reading, may_guess=False)
    is_converted = not encoding.startswith("utf-8") or (b"\r" in head and b"\n" not in head)

    def blocks() -> Iterator[bytes]:
        found = file.blocks(encoding if is_converted else None)
        return chain([next(found, b"").removeprefix(codecs.BOM_UTF8)], found)

    head = next(blocks())
    # In doubt it is JSON, whose faults are all reported; nearly any text would pass for CSV.
    is_json = JSON_START.match(head) or JSON_NAME.search(file.name)
    if not is_json and (CSV_NAME.search(file.name) or reading.count_known(dialect_and_header(head, reading)[1])):
        return csv_portions(file, reading)
    if lines := document_lines(head, blocks, file.name, reading):
        # Each portion has a cost of its own, and small ones let a preview start early.
        return _line_portions(map(b"".join, gathered(lines, len, PORTION_BYTES // 16)), file.name, None, reading)
    offset = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
    return _line_portions(blocks(), file.name, None if is_packed or is_converted else offset, reading)


def _line_portions(blocks: Iterator[bytes], name: str, offset: int | None, reading: Reading) -> Iterator[Portion]:
    """Cut JSON Lines at newlines. `offset` is where the file holds the first block, if it holds these very bytes."""
    line = 1
    for data in _whole_lines(blocks):
        if data is None:
            if not reading.skip_invalid:  # the line may go on for gigabytes, so do not wait for a worker to say so
                way_out = "Shorten or remove the record, or pass --skip-invalid."
                raise PackerError(f"{record_at(name, line)}: {TOO_LARGE}", way_out)
            yield Portion(name, line, line, b"", _refuse_line)
            line, offset = line + 1, None
            continue
        newlines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # 6 times as fast as bytes.count
        if newlines < len(data) and not data.isspace():
            yield Portion(name, line, line + newlines - data.endswith(b"\n"), data, _parse_lines, offset)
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


def _parse_from_file(path: Path, size: int, digest: bytes, portion: Portion) -> Iterator[RawRecord]:
    """For a worker to read the bytes itself costs a twentieth of sending them through a pipe."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(portion.offset or 0)
        portion = portion._replace(data=file.read(size))
    if xxhash.xxh3_128_digest(portion.data) != digest:
        raise changed(portion.source)
    return _parse_lines(portion)


def _parse_lines(portion: Portion) -> Iterator[RawRecord]:
    for line, text in enumerate(io.BytesIO(portion.data), portion.first):  # several times as fast as split
        if not text.isspace():
            try:
                value = parse_json(text)
            except InvalidRecord as refusal:
                value = refusal.with_traceback(None)
            yield RawRecord(portion.source, line, len(text), value)


def _refuse_line(portion: Portion) -> Iterator[RawRecord]:
    yield RawRecord(portion.source, portion.first, 0, too_large())
