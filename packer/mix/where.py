"""A source's `where`. It reads the records once more, so the cached samples serve any field and any threshold."""

import math
from contextlib import closing, suppress
from typing import Any

import numpy as np

from packer.errors import InvalidRecord, PackerError, record_at
from packer.mix import cache
from packer.mix.sources import Run, Tokenized
from packer.options import Bounds
from packer.read.chunks import Chunk, read_chunks, records_of
from packer.read.columns import look_up
from packer.read.fields import EMPTY, Fields
from packer.read.portions import RawRecord
from packer.read.records import hash_of_record

Wanted = tuple[float, float] | list  # the least and the greatest number, or the values
# As YAML reads them, so that `language: no` finds Norwegian, and `reviewed: true` a sheet's "Yes".
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def passing(run: Run, source: Tokenized, given: dict[str, Bounds | list]) -> np.ndarray:
    """The hashes of the source's records that meet every condition."""
    where = {field: its if isinstance(its, list) else _ends_of(its) for field, its in given.items()}

    def compute() -> np.ndarray:
        run.progress(f"filtering {source.name}", None)
        chunks = read_chunks(source.found.files, source.found.settings.reading([]), run.pool.ray is None)
        with closing(run.pool.run(_filter_chunk, ((chunk, where) for chunk in chunks))) as results:
            hashes, present = zip(*results, strict=True)
        if absent := sorted(set(where).difference(*present)):
            raise PackerError(
                f"no record of {source.name} has the field `{absent[0]}`, which `where` names.",
                "Check its name. A field within another has a dotted path, such as `meta.score`.",
            )
        return np.concatenate(hashes)

    with run.recipe.at("sources", source.name, "where"):
        return cache.array(["where", source.key, repr(where)], run.stage.scratch, compute)


def _ends_of(bounds: Bounds) -> Wanted:
    return _meant(bounds.given.get("min", -math.inf)), _meant(bounds.given.get("max", math.inf))


def _filter_chunk(task: tuple[Chunk, dict[str, Wanted]]) -> tuple[np.ndarray, set[str]]:
    """Also returns the fields that some record has."""
    chunk, where = task
    hashes, present = [], set[str]()
    for record in records_of(chunk):
        with suppress(InvalidRecord):  # it is no object
            fields = Fields(record.value)
            values = {field: value for field in where if (value := look_up(fields, field, {})) not in EMPTY}
            present.update(values)
            if len(values) == len(where) and all(_meets(values[field], where[field], field, record) for field in where):
                hashes.append(hash_of_record(record.value))
    return np.array(hashes, np.int64), present


def _meets(value: Any, wanted: Wanted, field: str, record: RawRecord) -> bool:
    if isinstance(value, list):
        return any(_meets(one, wanted, field, record) for one in value if one not in EMPTY)
    if isinstance(wanted, list):
        return value in wanted or _meant(value) in wanted
    if not isinstance(number := _meant(value), int | float):
        raise PackerError(
            f"{record_at(record.source, record.line)}: `{field}` is {value!r:.60}, and `min` and `max` need a number.",
            "Correct or empty the field, or list the values that you want in place of `min` and `max`.",
        )
    return wanted[0] <= number <= wanted[1]


def _meant(value: Any) -> Any:
    """In a CSV file or a workbook, every value is text. In a column of float32, 0.7 is 0.699999988."""
    if isinstance(value, float) and value % 1 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    if not isinstance(value, str):
        return value
    for number in int, float:
        with suppress(ValueError):
            return _meant(number(value))
    return BOOLEANS.get(value.lower(), value)
