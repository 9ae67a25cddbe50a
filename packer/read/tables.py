"""Parquet and Arrow. The driver passes Arrow's buffers on, and a worker makes Python values of them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packer.errors import InvalidRecord, PackerError
from packer.json_text import parse_embedded
from packer.read.portions import PORTION_BYTES, Portion, RawRecord, Reading, gathered, record_of_row, require_distinct

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
TABLE_MAGIC = (PARQUET, ARROW_FILE, ARROW_STREAM)
ARGUMENTS = ("arguments", "args", "input")  # what the layouts call the arguments of a tool call
RARE_ARGUMENTS = ("params", "kwargs", "tool_input")  # outside `tool_calls`, these are more likely settings

Convert = Callable[[Any], Any]
Classes = dict[str, list[str]]  # the names of each ClassLabel, by its path


def table_portions(paths: list[str], name: str, reading: Reading) -> Iterator[Portion]:
    """The rows are numbered on through all the files."""
    row, parse = 1, partial(_parse_table, reading.keep)
    try:
        for batches in gathered(_cut(chain.from_iterable(map(_batches, paths))), attrgetter("nbytes"), PORTION_BYTES):
            table, sink = pa.Table.from_batches(batches), pa.BufferOutputStream()
            require_distinct(table.schema.names, name)
            if kept := [one.name for one in table.schema if one.name in reading.keep and _holds_bytes(one.type)]:
                raise PackerError(
                    f"{name}: `{kept[0]}`, which --keep names, holds bytes, which packer does not keep.",
                    "Store them as hex or Base64 text, or leave the column out of --keep.",
                )
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            yield Portion(name, row, row + len(table) - 1, sink.getvalue().to_pybytes(), parse)
            row += len(table)
    except (pa.ArrowException, OSError, ValueError) as error:
        detail = f"{name}: is not readable Parquet or Arrow ({str(error).strip().rstrip('.')})."
        raise PackerError(detail, "Download or write it again.") from None


def _batches(path: str) -> Iterator[pa.RecordBatch]:
    # Not memory-mapped: a mapped file that shrinks kills the process.
    with Path(path).open("rb") as file:
        magic = file.peek(4)[:4]
        if magic == PARQUET:
            import pyarrow.parquet as pq

            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            yield from table.iter_batches(batch_size=128, use_threads=False)
            return
        if magic == ARROW_FILE:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and crashes on damaged ones
            yield batch


def _cut(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        step = PORTION_BYTES * len(batch) // max(batch.nbytes, len(batch), 1) + 1
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _parse_table(keep: Sequence[str], portion: Portion) -> Iterator[RawRecord]:
    reader = pa.ipc.open_stream(portion.data)
    classes: Classes = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # `datasets` did not write the table
        classes = dict(_classes(json.loads(reader.schema.metadata[b"huggingface"])["info"]["features"], ""))
    converters = _converters(reader.schema, "", classes)
    converters |= {one.name: _short_float for one in reader.schema if one.type == pa.float32() and one.name not in keep}

    def value_of(row: dict | InvalidRecord) -> dict:
        if isinstance(row, InvalidRecord):
            raise row
        return _converted(row, converters)

    rows = enumerate(chain.from_iterable(map(_rows, reader)), portion.first)
    return (record_of_row(portion.source, line, value_of, row) for line, row in rows)


def _rows(batch: pa.RecordBatch) -> list[dict | InvalidRecord]:
    try:
        return batch.to_pylist()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
        reason = "not_text" if isinstance(error, UnicodeError) else "malformed"
        return [InvalidRecord(reason, f"the row holds a value that cannot be read ({error}).")]


def _classes(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """`datasets` stores a ClassLabel as a number, and its names in the schema."""
    match feature:
        case {"_type": "ClassLabel", "names": names}:
            yield path[1:], names
        case {"_type": str(), "feature": item} | [item]:  # a list, also as older versions write it
            yield from _classes(item, path)
        case dict():
            for key, item in feature.items():
                yield from _classes(item, f"{path}.{key}")


def _converters(fields: Iterable[pa.Field], prefix: str, classes: Classes) -> dict[str, Convert]:
    return {one.name: convert for one in fields if (convert := _converter(one.type, prefix + one.name, classes))}


def _converted(value: dict, converters: dict[str, Convert]) -> dict:
    for key, convert in converters.items():
        if value.get(key) is not None:
            value[key] = convert(value[key])
    return value


def _converter(kind: pa.DataType, path: str, classes: Classes) -> Convert | None:
    """What turns a value of this type, never null, into the value that JSON would hold. None if it is that already."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.json":
            return lambda text: parse_embedded(text, path)
        return str if kind.extension_name == "arrow.uuid" else _converter(kind.storage_type, path, classes)
    if types.is_struct(kind):
        # It gives every object the keys of all others, as nulls. They would show in tools and their calls.
        may_be_null = "content" if not _is_in_call(path) and kind.get_field_index("role") >= 0 else None
        converters = _converters(kind, f"{path}.", classes)
        return lambda value: _converted(
            {key: item for key, item in value.items() if item is not None or key == may_be_null}, converters
        )
    if types.is_map(kind):  # it holds only its own keys, so its nulls are real
        inner = _converter(kind.item_type, path, classes)
        return lambda pairs: {str(key): inner(item) if inner and item is not None else item for key, item in pairs}
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _converter(kind.value_type, path, classes)
    if hasattr(kind, "value_type"):  # a list of any sort
        convert = _converter(kind.value_type, path, classes)
        return convert and (lambda items: [None if item is None else convert(item) for item in items])
    if types.is_integer(kind) and path in classes:
        return partial(_class_name, classes[path])
    if types.is_decimal(kind):
        return lambda number: format(number, "f")
    if types.is_timestamp(kind) and _is_in_call(path):
        # A call is JSON, so this was text until Arrow's JSON reader took it for a timestamp.
        return lambda moment: moment.isoformat().removesuffix("T00:00:00")
    if types.is_temporal(kind):
        return str
    if types.is_float32(kind) and _is_in_call(path):
        return _short_float
    if types.is_float16(kind):
        return float
    is_image = "image" in path.lower() and not _is_in_call(path)
    return partial(_instead_of_bytes, path) if _holds_bytes(kind) and not is_image else None


def _class_name(names: list[str], number: int) -> str | int | None:
    if number == -1:  # no class
        return None
    if number not in range(len(names)):
        raise InvalidRecord("malformed", f"the row holds the class {number}, but the table names only {len(names)}.")
    return number if names[number] == str(number) else names[number]


def _short_float(number: float) -> float:
    """Widened as it is, a float32 of 0.1 would be trained as 0.10000000149011612."""
    return float(str(np.float32(number)))


def _is_in_call(path: str) -> bool:
    """Below `properties` lies the schema of a tool, which may have a parameter called `input`."""
    names = ARGUMENTS + RARE_ARGUMENTS if "tool_calls" in path else ARGUMENTS
    return any(key in names for key in path.partition(".properties.")[0].split(".")[1:])


def _instead_of_bytes(path: str, data: bytes) -> dict:
    if _is_in_call(path):
        raise InvalidRecord("not_text", f"{path} holds bytes; packer reads text only.")
    return {"bytes": len(data)}  # an object, so that it cannot pass for text


def _holds_bytes(kind: pa.DataType) -> bool:
    inner = [kind.field(index).type for index in range(kind.num_fields)]
    return any(map(_holds_bytes, inner)) if inner else "binary" in str(kind)  # of any width, or in a dictionary
