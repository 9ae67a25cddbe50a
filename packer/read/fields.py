"""Take typed fields from a record, under any of their usual spellings, and remember which were taken.

A table holds a list or an object as text: as JSON, or as Python and NumPy print it, which is how pandas and `datasets`
write a CSV file. `structure` reads both.
"""

import ast
import json
import re
import shlex
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from packer.errors import InvalidRecord
from packer.json_text import parse_embedded
from packer.model import Json
from packer.read.keys import KEYS_OF_COLUMN, plain_key

JSON_TYPES = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
EMPTY: tuple = (None, "", [], {})
MAY_BE_MISSING = frozenset((type(None), float))

START_OF_A_REPR = re.compile(r"[\[ ]*(?:\{?'|array\()")
OF_OBJECTS = ("[{'", "{'")  # how the repr of a message, or of a list of them, starts
QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
TOKEN = re.compile(
    rf"""
      (?P<dtype>,\s*dtype=[\w'<>|]+)
    | (?P<call>(?:array|np\.\w+)\()
    | (?P<value>{QUOTED}|[\w.+-]+)
    | \S
    """,
    re.VERBOSE | re.DOTALL,
)


@lru_cache(1024)
def spellings(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_key(key): key for key in keys}


class Fields:
    """An object whose keys match in any letter case, with or without `_`. A null or a NaN counts as missing.

    The methods take plain keys, as `plain_key` gives them.
    """

    __slots__ = ("filled", "has_twins", "in_answer", "keys", "opened", "place", "prefix", "read", "value")

    def __init__(self, value: Any, place: str = "", parent: "Fields | None" = None) -> None:
        if not isinstance(value, dict):
            raise wrong_type(place or "the record", value, "an object")
        self.place = place  # in its record, as in `messages[2]`
        self.prefix = f"{place}." if place else ""
        self.value: Json = value
        self.filled = tuple(value)
        if not MAY_BE_MISSING.isdisjoint(map(type, value.values())):
            self.value = {key: item if item == item else None for key, item in value.items()}  # pandas writes NaN
            self.filled = tuple(key for key, item in self.value.items() if item is not None)
        self.keys = spellings(self.filled)  # shared, so never changed in place
        self.has_twins = len(self.keys) < len(self.filled)  # two spellings of one key
        self.read: set[str] = set()
        self.in_answer: bool = parent.in_answer if parent else False
        # Every object of the record that was looked into, so that no unread key can be missed.
        self.opened: list[Fields] = parent.opened if parent else []
        self.opened.append(self)

    def find(self, *names: str) -> str | None:
        """The record's own spelling of the first of `names` that it has. Empty text comes last."""
        if self.keys.keys().isdisjoint(names):  # the common answer, with no loop in Python
            return None
        found = None
        for name in names:
            if name in self.keys:
                if self.has_twins:
                    self._require_one_spelling(name)
                if self.value[key := self.keys[name]] != "":
                    return key
                found = found or key
        return found

    def peek(self, *names: str) -> Any:
        """The value, which still counts as unread."""
        key = self.find(*names)
        return None if key is None else self.value[key]

    def get(self, *names: str) -> Any:
        """The value, which now counts as read. Some callers want only that."""
        if (key := self.find(*names)) is None:
            return None
        self.read.add(key)
        return self.value[key]

    def path(self, *names: str) -> str:
        """For a message. Below the top of the record it is no key of `value`: that is what `find` gives."""
        return self.prefix + (self.find(*names) or names[0])

    def text(self, *names: str) -> str | None:
        value = self.get(*names)
        if value is not None and not isinstance(value, str):
            raise wrong_type(self.path(*names), value, "text")
        return value

    def required_text(self, *names: str) -> str:
        if (text := self.text(*names)) is None:
            raise self.missing(*names)
        return text

    def id_text(self, *names: str) -> str | None:
        """A name or an id, which may be a number."""
        return None if (value := self.get(*names)) is None else str(value)

    def text_or_number(self, findings: set[str], *names: str) -> str:
        value = self.get(*names)
        return as_text(value, findings) if isinstance(value, (str, int, float)) else self.required_text(*names)

    def items(self, *names: str) -> list:
        """A list, which tables and ShareGPT files may hold as text."""
        value = self.get(*names)
        if isinstance(value, str):
            value = from_text(value, self.path(*names)) if value.strip() else None
        if value is not None and not isinstance(value, list):
            raise wrong_type(self.path(*names), value, "a list")
        return value or []

    def child(self, *names: str) -> "Fields":
        """The object under one of `names`; an empty one if there is none."""
        return self.open(self.get(*names) or {}, self.path(*names))

    def children(self, *names: str) -> list["Fields"]:
        path = self.path(*names)
        return [self.open(item, f"{path}[{index}]") for index, item in enumerate(self.items(*names))]

    def open(self, value: Any, place: str) -> "Fields":
        return Fields(unpacked(value, place), place, self)

    def unread(self) -> list[str]:
        """The keys that hold something and that nothing has asked for."""
        if len(self.read) == len(self.value):
            return []
        return [key for key, item in self.value.items() if key not in self.read and item not in EMPTY]

    def all_unread(self) -> list[tuple["Fields", str]]:
        """Of the whole record, each with its object."""
        return [(fields, key) for fields in self.opened for key in fields.unread()]

    def missing(self, *names: str) -> InvalidRecord:
        return InvalidRecord("malformed", f"{self.path(*names)} is missing.")

    def _require_one_spelling(self, name: str) -> None:
        twins = [key for key in self.filled if plain_key(key) == name]
        if len(twins) < 2:
            return
        columns = [column for column, names in KEYS_OF_COLUMN.items() if name in names and not self.prefix]
        flags = " or ".join(column_flag(column, key) for column in columns for key in twins)
        way_out = f"Name the one to read, with {flags}" if flags else "Remove or rename one of them"
        raise InvalidRecord("malformed", f"{self.prefix}{twins[0]} and {twins[1]} are the same key.", way_out)


def from_text(text: str, path: str) -> Any:
    """A list or an object that is held as text."""
    return parse_embedded(_repr_as_json(text) or text, path)


def structure(value: Any) -> Any:
    """The list or the object that a text spells, if it does. Else the value as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(InvalidRecord):
            return from_text(value, "")
    return value


def unpacked(value: Any, path: str) -> Any:
    """An object, which tables may hold as text."""
    return from_text(value, path) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _repr_as_json(text: str) -> str | None:
    """None if the text is no repr, or not a whole one: NumPy prints `...` for the middle of a long array."""
    if not START_OF_A_REPR.match(text):
        return None
    source, follows_a_value = [], False
    for match in TOKEN.finditer(text):
        kind, token = match.lastgroup, match[0]
        if kind is None and token in "'\"":  # never closed
            return None
        if kind == "dtype":
            continue
        if follows_a_value and (kind or token in "[{"):  # NumPy puts no commas between items
            source.append(",")
        source.append("(" if kind == "call" else "None" if token == "nan" else token)
        follows_a_value = kind == "value" or token in ")]}"
    try:
        return json.dumps(ast.literal_eval("".join(source)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def is_cut_off(text: str) -> bool:
    """Whether the list or the object that opens the text, in JSON or as a repr, is never closed."""
    depth = 0
    for sign in (match[0] for match in TOKEN.finditer(text) if not match.lastgroup):
        depth += (sign in "[{") - (sign in "]}")
        if not depth or sign in "'\"":  # a quote by itself is one that is never closed
            break
    return depth > 0


def as_text(value: Any, findings: set[str]) -> str:
    """How a float was spelled is lost by now. People write 0.00001, where Python writes 1e-05."""
    if isinstance(value, float):
        findings.add("odd:float")
        if 1e-21 < abs(value) < 1e21:
            return format(Decimal(repr(value)), "f")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def column_flag(name: str, path: str) -> str:
    return f"--column {shlex.quote(f'{name}={path}')}"


def wrong_type(path: str, value: Any, wanted: str) -> InvalidRecord:
    return InvalidRecord("malformed", f"{path} is {JSON_TYPES.get(type(value), 'a number')}; it must be {wanted}.")


def keys_of(record: Fields) -> str:
    keys = list(record.value)
    return (", ".join(keys[:12]) or "none") + (" and more" if len(keys) > 12 else "")
