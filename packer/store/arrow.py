"""Arrow streams and NumPy arrays, with no copy in between.

Arrays are built from buffers because `pyarrow.array` and `to_numpy` import pandas, which costs every process 0.4 s.
"""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from packer.arrays import offsets_of
from packer.errors import PackerError
from packer.model import Json
from packer.store.manifest import checksum_of_open, differing_checksum, listed_path


def numbers(values: Sequence[int] | np.ndarray, dtype: type = np.int32) -> pa.Array:
    array: np.ndarray = np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), array.size, [None, pa.py_buffer(array)])


def lists(values: pa.Array, sizes: Sequence[int] | np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(numbers(offsets_of(sizes)), values)


def binaries(values: Sequence[bytes]) -> pa.Array:
    offsets = offsets_of([len(value) for value in values]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.binary(), len(values), buffers)


def texts(values: Iterable[str]) -> pa.Array:
    return binaries([value.encode() for value in values]).view(pa.string())


def view(array: pa.Array) -> np.ndarray:
    """A column of numbers, or of pairs of them, as a read-only NumPy array."""
    if pa.types.is_fixed_size_list(array.type):
        return view(array.values).reshape(-1, 2)[array.offset : array.offset + len(array)]
    dtype = np.float32 if array.type == pa.float32() else str(array.type)  # NumPy's "float" has 64 bits
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset : array.offset + len(array)]


def flat(array: pa.Array) -> np.ndarray:
    """The values of a column of lists, end to end."""
    offsets = view(array.offsets)
    return view(array.values)[offsets[0] : offsets[-1]]


def sizes_of(array: pa.Array) -> np.ndarray:
    return np.diff(view(array.offsets))


class HashingFile(io.BufferedWriter):
    """A new file that keeps its checksum while it is written, which spares reading it again."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.checksum = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return super().write(data)


def write_stream(path: Path, batches: Iterable[pa.RecordBatch]) -> str:
    """Returns the file's checksum."""
    batches = iter(batches)
    first = next(batches)
    with HashingFile(path) as file, pa.ipc.new_stream(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
    return file.checksum.hexdigest()


def map_stream(path: Path, check: Callable[[int], None] = lambda _: None) -> list[pa.RecordBatch]:
    """`check` gets the descriptor of the open file before anything is read."""
    try:
        with pa.memory_map(str(path)) as file:
            check(file.fileno())
            batches = list(pa.ipc.open_stream(file))
        for batch in batches:
            batch.validate()
        if not batches:
            raise OSError("it is empty")
    except (OSError, pa.ArrowException) as error:
        raise PackerError(f"{path}: cannot be read ({error}).", "Restore it, or make the folder again.") from None
    return batches


def map_verified(folder: Path, file: Json, passed: set[tuple] | None = None) -> list[pa.RecordBatch]:
    """Verify and map a file of a manifest through one open, since another run may replace it at any time.

    A checksum takes reading the whole file. So a caller that comes back keeps `passed`, in which the file is noted.
    """
    path = listed_path(folder, file)
    passed = set() if passed is None else passed

    def check(descriptor: int) -> None:
        status = os.fstat(descriptor)
        identity = (file["checksum"], status.st_ino, status.st_size, status.st_ctime_ns)
        if identity not in passed:
            if checksum_of_open(descriptor) != file["checksum"]:
                raise differing_checksum(path)
            passed.add(identity)

    return map_stream(path, check)
