"""Records that a program holds, written to a file. So they are read, numbered and cached as any file is."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from packer.arguments import InMemory
from packer.errors import PackerError, record_at
from packer.read.files import Source
from packer.read.tools import without_nulls

BATCH_ROWS = 1000


def spooled(data: InMemory, scratch: Path) -> Source:
    path, records = Path(tempfile.mkdtemp(prefix="input-", dir=scratch), "file"), data.records
    if hasattr(records, "itertuples"):  # pandas. As Arrow, its objects would get each other's keys and types.
        _write_lines(records.to_dict("records"), path, data.name)
    elif getattr(records, "features", None) and not _has_transform(records):  # datasets
        _write_tables(records.with_format("arrow").iter(BATCH_ROWS), records.features.arrow_schema, path)
    elif hasattr(records, "__arrow_c_stream__"):
        reader = pa.RecordBatchReader.from_stream(records)
        _write_tables(reader, reader.schema, path)
    else:
        _write_lines(records, path, data.name)
    return Source.local(data.name, str(path))


def _has_transform(dataset: Any) -> bool:
    """Its records are then not those of its table."""
    return getattr(dataset, "format", {}).get("type") == "custom"


def _write_tables(tables: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema, path: Path) -> None:
    with pa.ipc.new_stream(str(path), schema) as writer:
        for table in tables:
            writer.write(table)


def _write_lines(records: Iterable, path: Path, name: str) -> None:
    encode = json.JSONEncoder(default=_as_json).encode
    with path.open("w") as file:
        for number, record in enumerate(records, 1):
            try:
                file.write(encode(record) + "\n")
            except (TypeError, ValueError) as error:
                raise PackerError(f"{record_at(name, number)}: {error}.", "Remove it, or make it text.") from None


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Arrow gives pandas its lists as arrays, and pads the objects in them with nulls
        return without_nulls(value.tolist())
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if hasattr(value, "isoformat"):
        return str(value)
    if hasattr(value, "keys"):
        return dict(value)
    if hasattr(value, "getpixel"):  # Pillow's
        from packer.images.files import as_part

        return as_part(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}, which JSON cannot")
