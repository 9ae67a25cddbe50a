"""Images on disk. A sample names its images in the column `image_spans`, by the hash of their bytes.

The bytes lie in tokens/images-N.arrow, each distinct image once. A file of samples with no image may lack the column.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from packer.errors import PackerError
from packer.model import Image, Json, Role, Samples
from packer.store.arrow import binaries, lists, map_stream, numbers, sizes_of, texts, view, write_stream
from packer.store.manifest import checksum, differing_checksum, listed_path
from packer.store.staging import renamed_to

IMAGE_SPANS = "image_spans"
NUMBERS = ("start", "end", "width", "height", "tokens", "work")
SPANS_TYPE = pa.list_(pa.struct([("key", pa.string()), *((name, pa.int32()) for name in NUMBERS)]))
VISION = "vision.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
FILE_BYTES = 256 << 20
BATCH_BYTES = 4 << 20


class Vision(NamedTuple):
    """What config.json tells of a model for images."""

    token_id: int  # which an image's features replace
    patch_values: int  # how many of the processor's numbers make one patch
    patch_work: float  # of the vision encoder on one patch, in tokens of the language model


def read_vision(folder: Path) -> Vision | None:
    """From tokenizer/. None for a model that reads only text."""
    return Vision(**json.loads((folder / VISION).read_bytes())) if (folder / VISION).exists() else None


class Inbox:
    """The images of one chunk. Until all chunks are done, each lies in `path` as a file of its own."""

    def __init__(self, folders: Mapping[str, str], image_folder: str | None, path: Path | None) -> None:
        """`folders` has the folder of each data file. With no `path`, nothing is kept."""
        self._folders = {source: Path(image_folder or folder).resolve() for source, folder in folders.items()}
        self._other_folder, self._path = Path(image_folder).resolve() if image_folder else None, path
        self.known: dict[tuple[str, str], Image] = {}  # by source and mark
        self.outside: list[tuple[str, str, list[int] | None]] = []  # each path or URL, with its source and its stamp

    def folder_for(self, source: str, reference: str) -> Path | None:
        self.outside.append((source, reference, self._stamp(source, reference)))
        return self._folders.get(source, self._other_folder)

    def keep(self, key: str, data: bytes) -> None:
        if self._path and not self._holds(key):
            with renamed_to(self._path / key, self._path) as path:
                path.write_bytes(data)

    def still_serves(self, report: Json) -> bool:
        """Whether the images of a saved chunk are whole, and their files unchanged."""
        are_unchanged = all(self._stamp(source, name) == stamp for source, name, stamp in report["image_files"])
        return are_unchanged and all(map(self._holds, report["images"]))

    def _holds(self, key: str) -> bool:
        return bool(self._path and (self._path / key).is_file() and checksum(self._path / key) == key)

    def _stamp(self, source: str, reference: str) -> list[int] | None:
        with suppress(OSError, ValueError):
            if folder := self._folders.get(source, self._other_folder):
                status = (folder / reference.removeprefix("file://")).stat()
                return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return None


def spans_column(samples: Samples, images: list[Sequence[Image]]) -> pa.Array:
    """`images` has those of each sample."""
    is_image, in_order = samples.roles == Role.image, [image for its in images for image in its]
    keys = texts(image.key for image in in_order)
    columns = [samples.span_starts()[is_image], samples.span_ends[is_image]]
    columns += [[getattr(image, name) for image in in_order] for name in NUMBERS[2:]]
    spans = pa.StructArray.from_arrays([keys, *map(numbers, columns)], ["key", *NUMBERS])
    return lists(spans, list(map(len, images)))


def spans_in(batch: pa.RecordBatch) -> pa.Array:
    """The column, with an empty list for a sample with no image."""
    if IMAGE_SPANS not in batch.schema.names:
        return lists(pa.nulls(0, SPANS_TYPE.value_type), np.zeros(len(batch), int))
    column = batch.column(IMAGE_SPANS)
    offsets = view(column.offsets)
    return lists(column.values[offsets[0] : offsets[-1]], np.diff(offsets))


def _reduced(batch: pa.RecordBatch, name: str, start: np.ndarray, operation: np.ufunc) -> np.ndarray:
    if IMAGE_SPANS not in batch.schema.names:
        return start
    spans, result = spans_in(batch), start.astype(np.int64)
    operation.at(result, np.arange(len(batch)).repeat(sizes_of(spans)), view(spans.values.field(name)))
    return result


def work_of(batch: pa.RecordBatch) -> np.ndarray:
    """For each sample, the vision encoder's work, in tokens of the language model."""
    return _reduced(batch, "work", np.zeros(len(batch), np.int64), np.add)


def first_image_starts(batch: pa.RecordBatch) -> np.ndarray:
    """For each sample, where its first image starts, or else its length."""
    return _reduced(batch, "start", sizes_of(batch.column("input_ids")), np.minimum)


def image_hashes(batch: pa.RecordBatch) -> np.ndarray:
    """For each sample, a hash of its images in their order. It is 0 for a sample with none."""
    hashes = np.zeros(len(batch), np.uint64)
    if IMAGE_SPANS in batch.schema.names:
        for line, spans in enumerate(spans_in(batch).to_pylist()):
            hashes[line] = xxhash.xxh3_64_intdigest("".join(span["key"] for span in spans).encode()) if spans else 0
    return hashes


def write_images(folder: Path, samples: list[Json], read: Callable[[str], bytes]) -> list[Json]:
    """The images that these files of `folder` name. Returns the new files, for the manifest."""
    columns = (spans_in(map_stream(folder / file["name"])[0]) for file in samples)
    waiting = deque(dict.fromkeys(key for column in columns for key in column.values.field("key").to_pylist()))

    def batches_of_a_file() -> Iterator[pa.RecordBatch]:
        written = 0
        while waiting and written < FILE_BYTES:
            images, start = {}, written
            while waiting and written < min(start + BATCH_BYTES, FILE_BYTES):
                key = waiting.popleft()
                images[key] = read(key)
                written += len(images[key])
            yield pa.record_batch({"key": texts(images), "bytes": binaries(list(images.values()))})

    files: list[Json] = []
    while waiting:
        name, before = f"images-{len(files):05}.arrow", len(waiting)
        its_checksum = write_stream(folder / name, batches_of_a_file())
        files.append({"name": name, "images": before - len(waiting), "checksum": its_checksum})
    return files


class ImageStore:
    """The bytes of each image by its key, which is their checksum too."""

    def __init__(self, batches: Iterable[pa.RecordBatch], place: str) -> None:
        self._place = place
        self._lines: dict[str, tuple[pa.Array, int]] = {}
        for batch in batches:
            column = batch.column("bytes")
            self._lines.update((key, (column, line)) for line, key in enumerate(batch.column("key").to_pylist()))

    @classmethod
    def of(cls, folder: Path, files: list[Json]) -> "ImageStore":
        return cls((batch for file in files for batch in map_stream(listed_path(folder, file))), str(folder))

    def __contains__(self, key: str) -> bool:
        return key in self._lines

    def __getitem__(self, key: str) -> bytes:
        if key not in self:
            raise PackerError(f"{self._place}: lacks the image {key}.", "Restore it, or make the folder again.")
        column, line = self._lines[key]
        if xxhash.xxh3_128_hexdigest(data := column[line].as_py()) != key:
            raise differing_checksum(Path(self._place, "images-*.arrow"))
        return data
