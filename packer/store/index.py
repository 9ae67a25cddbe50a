"""A shard's index, by which it opens without being read. Each batch is verified when a row of it is asked for.

The index is a second Arrow stream behind the rows. Other readers stop at the end of the first, and never see it.

    schema | batch | batch | end of stream | index
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from packer.arrays import offsets_of
from packer.model import Json
from packer.store.arrow import HashingFile, flat, lists, numbers
from packer.store.manifest import differing_checksum

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def write_indexed(path: Path, batches: Iterable[pa.RecordBatch], more: dict[str, np.ndarray]) -> Json:
    """`more` is stored in the index too. Returns the file's checksum and the index's place, for the manifest."""
    batches = iter(batches)
    first = next(batches)
    sizes, checksums, rows = [], [], []
    with HashingFile(path) as file:
        for piece in chain([first.schema, first], batches):
            data = piece.serialize()
            sizes.append(file.write(data))
            checksums.append(xxhash.xxh3_64_intdigest(data))
            rows.append(len(piece))
        file.write(END_OF_STREAM)
        arrays = {"offsets": offsets_of(sizes), "checksums": np.array(checksums, np.uint64)}
        index = _as_stream(arrays | {"batch_starts": offsets_of(rows[1:])} | more)
        place = {"start": file.tell(), "checksum": xxhash.xxh3_128_hexdigest(index)}
        file.write(index)
    return {"checksum": file.checksum.hexdigest(), "index": place}


def _as_stream(arrays: dict[str, np.ndarray]) -> pa.Buffer:
    columns = {name: lists(numbers(array, array.dtype.type), [len(array)]) for name, array in arrays.items()}
    batch, stream = pa.record_batch(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


class Indexed:
    """The file stays mapped, so another run may replace it at any time."""

    def __init__(self, path: Path, place: Json) -> None:
        with pa.memory_map(str(path)) as file:
            self._data = file.read_buffer()
        self._path = path
        index = self._data[place["start"] :]
        if xxhash.xxh3_128_hexdigest(index) != place["checksum"]:
            raise differing_checksum(path)
        batch = pa.ipc.open_stream(index).read_next_batch()
        batch.validate()
        self.arrays = {name: flat(batch.column(name)) for name in batch.schema.names}
        self._schema = pa.ipc.read_schema(self._piece(0))
        self.batch = lru_cache(None)(self._read_batch)

    def _read_batch(self, number: int) -> pa.RecordBatch:
        batch = pa.ipc.read_record_batch(self._piece(number + 1), self._schema)
        batch.validate()
        return batch

    def _piece(self, number: int) -> pa.Buffer:
        start, end = self.arrays["offsets"][number : number + 2].tolist()
        data = self._data[start:end]
        if xxhash.xxh3_64_intdigest(data) != int(self.arrays["checksums"][number]):
            raise differing_checksum(self._path)
        return data
