"""Read files as tokenize does, with no tokenizer."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from packer.read.chunks import read_chunks, records_of
from packer.read.portions import Reading
from packer.read.sources import find_sources


def read_records(*data, split=None, subset=None, **options):
    """The records and the warnings, as one text."""
    sources, warnings = find_sources([str(name) for name in data], Path(), split, subset)
    chunks = read_chunks(sources, Reading(warnings=warnings, **options), True)
    return [record for chunk in chunks for record in records_of(chunk)], "\n".join(warnings)


def read(*data, **options):
    """The values and the warnings."""
    records, warnings = read_records(*data, **options)
    return [record.value for record in records], warnings


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parquet(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, sink, **options)
    return sink.getvalue().to_pybytes()
