"""Fields that `--keep` carries along, and their types."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from packer.errors import InvalidRecord, PackerError
from packer.model import Json

# Every column of tokens/, shards/ and the exports.
TAKEN = frozenset(
    (
        *("input_ids", "no_loss_spans", "source", "line", "role_ends", "roles", "turn_ends", "notes", "full_length"),
        *("turns_cut", "labels", "seq_lengths", "sample_ids", "sample_id", "step", "row", "attention_mask"),
        *("position_ids", "loss_mask", "seq_start_id", "record_hash", "weighted_spans", "span_weights"),
        "image_spans",
    )
)
# The boolean column that a --task adds. From there on it is a kept field like any other.
TASK_FIELDS = {"dpo": "chosen", "kto": "label"}
NAMES = {bool: "boolean", int: "integer", float: "number", str: "text"}
ARROW = {None: pa.null(), "boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64(), "text": pa.string()}
EXACT = 2**53  # a float holds every integer up to this

# A type is None (not known yet), a name, a list of one type, or an object of types.
Type = Any


class TypeChanged(Exception):
    pass


def kept_names(keep: Sequence[str], task: str) -> list[str]:
    return list(dict.fromkeys([*keep, TASK_FIELDS[task]] if task in TASK_FIELDS else keep))


def kept_values(record: Any, names: Sequence[str]) -> Json:
    return {name: record[name] for name in names if record.get(name) is not None} if isinstance(record, dict) else {}


def require_all(values: Json, names: Sequence[str]) -> None:
    for name in names:
        if name not in values:
            raise InvalidRecord("malformed", f"`{name}`, which --keep names, is missing or null.")
        type_of(values[name])


def type_of(value: Any) -> Type:
    if isinstance(value, dict):
        if not value:
            raise InvalidRecord(
                "malformed", "a field that --keep names holds an empty object, which cannot be stored in a column."
            )
        return {key: type_of(item) for key, item in value.items()}
    if isinstance(value, list):
        if set(map(type, value)) == {float}:
            return ["number"]
        inner = None
        for item in value:
            try:
                inner = merged(inner, type_of(item))
            except TypeChanged:
                raise InvalidRecord("malformed", "a field that --keep names holds a list of mixed types.") from None
        return [inner]
    if type(value) is int and abs(value) > EXACT:
        if not -(2**63) <= value < 2**63:
            raise InvalidRecord("malformed", "a field that --keep names holds an integer of more than 64 bits.")
        return "large integer"
    return NAMES.get(type(value))


def merged(known: Type, new: Type) -> Type:
    """The type that holds the values of both unchanged. A reward of 1 beside one of 0.5 is a number."""
    if known == new or known is None or new is None:
        return known or new
    if isinstance(known, list) and isinstance(new, list):
        return [merged(known[0], new[0])]
    if isinstance(known, dict) and isinstance(new, dict) and known.keys() == new.keys():
        return {key: merged(known[key], new[key]) for key in known}
    for wider in ("number", "large integer"):
        if (known, new) in ((wider, "integer"), ("integer", wider)):
            return wider
    raise TypeChanged


def merge_types(known: Json, new: Json, place: str) -> None:
    for name, kind in new.items():
        try:
            known[name] = merged(known.get(name), kind)
        except TypeChanged:
            raise PackerError(
                f"{place}: the type of `{name}` is {_words(kind)}, but in earlier records it is {_words(known[name])}.",
                "Give the field one type in all records, or leave it out of --keep.",
            ) from None


def arrow_type(kind: Type) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({key: arrow_type(kind[key]) for key in sorted(kind)})
    return ARROW[kind and kind.removeprefix("large ")]


def _words(kind: Type) -> str:
    if isinstance(kind, list):
        return f"list of {_words(kind[0])}"
    if isinstance(kind, dict):
        return "object of " + ", ".join(f"{key} ({_words(item)})" for key, item in kind.items())
    return kind or "null"
