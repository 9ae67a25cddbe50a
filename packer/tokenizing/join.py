"""The saved chunks of a run become the files of tokens/.

Small data keeps a file for each chunk, which costs no copy and lets later commands share out the work. Further on, a
file joins ever more chunks, so that 560 GB make about 9,000 files in place of 140,000.
"""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from packer.model import Json
from packer.store.arrow import map_stream, write_stream
from packer.store.disk import link_or_copy
from packer.store.kept import arrow_type
from packer.store.staging import Stage, renamed_to
from packer.workers import Workers

FILE_SHARE = 1 / 128  # the most that a joined file adds to the bytes before it
MAX_FILE_BYTES = 64 << 20  # commands work on a whole file at once


class SavedChunk(NamedTuple):
    path: Path
    checksum: str
    samples: int
    lines: list[int]  # the lowest and the highest
    types: Json  # of its kept fields


class _Task(NamedTuple):
    chunks: list[SavedChunk]
    types: Json  # of the whole run
    path: Path
    scratch: Path


def join_chunks(chunks: list[SavedChunk], types: Json, stage: Stage, workers: Workers) -> list[Json]:
    """Returns the files, for the manifest."""
    stage, files, tasks = stage.anywhere(), [], {}
    for number, some in enumerate(_by_file(chunks)):
        path = stage.new / "tokens" / f"{number:08}.arrow"
        if len(some) == 1 and some[0].types == types:
            link_or_copy(some[0].path, path)
        else:
            tasks[number] = _Task(some, types, path, stage.scratch)
        lines = [line for chunk in some for line in chunk.lines]
        file = {"name": path.name, "checksum": some[0].checksum, "samples": sum(chunk.samples for chunk in some)}
        files.append(file | {"lines": [min(lines), max(lines)]})
    if tasks:
        with closing(workers.run(_write_file, tasks.values())) as checksums:
            for number, its_checksum in zip(tasks, checksums, strict=True):
                files[number]["checksum"] = its_checksum
    return files


def _by_file(chunks: list[SavedChunk]) -> list[list[SavedChunk]]:
    files: list[list[SavedChunk]] = []
    written, space = 0, 0.0
    for chunk in chunks:
        size = chunk.path.stat().st_size
        if size > space:
            files.append([])
            space = min(FILE_SHARE * written, MAX_FILE_BYTES)
        files[-1].append(chunk)
        written += size
        space -= size
    return files


def _write_file(task: _Task) -> str:
    batches = [_widened(chunk, task.types) for chunk in task.chunks]
    with renamed_to(task.path, task.scratch) as path:
        # A chunk with no image lacks their column.
        table = pa.concat_tables([pa.Table.from_batches([batch]) for batch in batches], promote_options="default")
        return write_stream(path, table.combine_chunks().to_batches())


def _widened(chunk: SavedChunk, types: Json) -> pa.RecordBatch:
    """With its kept fields in the types of the whole run."""
    (batch,) = map_stream(chunk.path)
    for name, kind in types.items():
        if chunk.types.get(name) != kind:
            column = pa.array(batch.column(name).to_pylist(), arrow_type(kind))
            batch = batch.set_column(batch.schema.get_field_index(name), name, column)
    return batch
