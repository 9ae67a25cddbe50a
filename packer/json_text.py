"""One line of JSON to its value, exactly as Python's json module would read it, and the limits on one record."""

import codecs
import json
from gc import get_referents
from typing import Any

import msgspec

from packer.errors import InvalidRecord

MAX_RECORD_BYTES = 32 << 20
MAX_DEPTH = 100
TOO_LARGE = f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB, which is packer's limit."
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep, which is packer's limit."

# Unlike orjson, msgspec keeps integers of any size, so its result needs no search for rounded ones.
_decode = msgspec.json.Decoder().decode


def too_large() -> InvalidRecord:
    return InvalidRecord("too_large", TOO_LARGE, "Shorten or remove the record")


def parse_json(data: bytes) -> Any:
    if len(data) > MAX_RECORD_BYTES:
        raise too_large()
    try:
        value = _decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _parse_slowly(data)  # NaN and Infinity, or a better message
    _require_depth(value)
    return value


def parse_embedded(text: str, path: str) -> Any:
    """JSON that a record holds as a string."""
    try:
        return parse_json(text.encode())
    except InvalidRecord as error:
        raise InvalidRecord(error.reason, f"{path}: {error.detail}") from None


def _parse_slowly(data: bytes) -> Any:
    try:
        # Files that were joined with `cat` have a BOM on inner lines.
        value = json.loads(data.removeprefix(codecs.BOM_UTF8).decode().removesuffix("\n"))
        _require_depth(value)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        detail = f"byte {error.start + 1} (0x{data[error.start]:02x}) is not UTF-8."
        raise InvalidRecord("not_text", detail, "Save the file as UTF-8") from None
    except UnicodeEncodeError as error:
        place = error.object[max(error.start - 30, 0) : error.start + 1]
        raise InvalidRecord("not_text", f"holds half of a character, such as a cut emoji, in {place!r}.") from None
    except json.JSONDecodeError as error:
        raise InvalidRecord("malformed", f"is not valid JSON ({cause_of(error)}: column {error.colno}).") from None
    except ValueError:
        raise InvalidRecord("too_large", "holds an integer with more digits than Python reads.") from None
    except RecursionError:
        raise InvalidRecord("too_large", TOO_DEEP) from None
    return value


def cause_of(error: json.JSONDecodeError) -> str:
    """What Python expected, and what stands there instead."""
    found = error.doc[error.pos : error.pos + 12]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"


def _require_depth(value: Any) -> None:
    level, depth = [value], 0
    while level := get_referents(*level):  # the items of all its lists and objects, with no loop in Python
        depth += 1
        if depth == MAX_DEPTH and any(isinstance(item, dict | list) for item in level):
            raise InvalidRecord("too_large", TOO_DEEP)
