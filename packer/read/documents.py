"""A JSON array, a wrapper around one, or indented objects one after another, streamed as one record a line.

The driver only finds where each record ends, with the scanner of the json module. ijson would refuse NaN, and turn half
of an emoji into a question mark. The bytes are held as Latin-1, which costs nothing to decode and leaves the brackets,
quotes and commas where they are.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from packer.errors import PackerError, record_at
from packer.json_text import MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE, cause_of
from packer.read.keys import ANSWER, MESSAGES, ROLE, ROLE_OF, plain_key
from packer.read.portions import BLOCK_BYTES, Reading
from packer.read.splits import SPLIT_WORDS

SPACE = re.compile(r"[ \t\r\n]*")
# Only the extent of a record is wanted here, so numbers stay text and none is too long to convert.
SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)
WRAPPERS = {"data", "dataset", "records", "examples", "instances", "samples", "rows", "items", "entries", *SPLIT_WORDS}


def document_lines(head: bytes, blocks: Callable[[], Iterator[bytes]], name: str, reading: Reading) -> Iterator | None:
    """Lines of JSON, of which line N is the document's record N. None if the file is JSON Lines already."""
    if key := _wrapper_key(_Reader(blocks(), name), reading):
        return _wrapped_records(_Reader(blocks(), name), key)
    text = head.lstrip().decode("latin-1")
    line, line_end, _ = text.partition("\n")
    goes_on = line_end and line.startswith(("{", "[")) and line.rstrip().endswith(("{", "[", ",", ":"))
    is_array = re.match(r'\[\s*([\[{"]|\]\s*\Z)', text) and not _is_message(_Reader(blocks(), name).first_item())
    return _records(_Reader(blocks(), name)) if goes_on or is_array else None


def _records(reader: "_Reader") -> Iterator[bytes]:
    while first := reader.peek():
        if first == "[" and not _is_message(reader.first_item()):
            yield from reader.records()
        else:
            yield reader.record()


def _wrapped_records(reader: "_Reader", wanted: str) -> Iterator[bytes]:
    for key in reader.members():
        if key == wanted:
            yield from reader.records()
        else:
            reader.take()


def _wrapper_key(reader: "_Reader", reading: Reading) -> str | None:
    """The key of the records, if the whole file is one object with nothing else that a layout reads."""
    lists, others = [], []
    if reader.peek() != "{":
        return None
    try:
        for key in reader.members():
            if reader.peek() == "[" and _are_records(key, reader.first_item(), reading):
                lists.append(key)
                for _ in reader.records():
                    pass
            elif reading.count_known([key]):
                return None
            else:
                others.append(key)
                reader.take()
    except PackerError:
        if reader.count > 1:
            raise
        return None  # it may be one broken line among sound ones
    if not lists or reader.peek():
        return None
    if len(lists) > 1:
        detail = f"{reader.name}: holds several lists of records ({', '.join(lists)})."
        raise PackerError(detail, "Save each in a file of its own.")
    if others:
        reading.warnings.append(f"{reader.name}: only `{lists[0]}` was read, not {', '.join(others[:10])}.")
    return lists[0]


def _are_records(key: str, first: Any, reading: Reading) -> bool:
    """Under another key, questions and answers may be the turns of one record, or need a text that is beside them."""
    if isinstance(first, list):
        return bool(first) and _is_message(first[0]) and not reading.count_known([key])
    if not isinstance(first, dict) or _is_message(first):
        return False
    has_messages = any(plain_key(name) in MESSAGES for name in first)
    return has_messages or (key.lower() in WRAPPERS and not reading.count_known([key]))


def _is_message(value: Any) -> bool:
    """As opposed to a record, which may also have a column called `role`."""
    item = {plain_key(key): part for key, part in value.items()} if isinstance(value, dict) else {}
    roles = [plain_key(str(item[key])) for key in item.keys() & {*ROLE, "author"}]
    if not roles or item.keys() & {*MESSAGES, *ANSWER}:
        return False
    return bool(item.keys() & {"content", "value", "parts"} or ROLE_OF.keys() & roles)


class _Reader:
    def __init__(self, blocks: Iterator[bytes], name: str) -> None:
        self.blocks, self.name = blocks, name
        self.text, self.position = "", 0
        self.lines_before = self.count = 0  # the count is of the records so far

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.position = SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def items(self, closing: str) -> Iterator[None]:
        """Stop before each item of the array or object that starts here, for the caller to read it."""
        self.peek()
        self.position += 1
        while self.peek() != closing:
            yield
            if self.peek() == ",":
                self.position += 1
            elif self.peek() != closing:
                raise self._error("a comma or the closing bracket is missing before this record", self.position)
        self.position += 1

    def members(self) -> Iterator[str]:
        """Give each key of the object that starts here, and stop before its value."""
        for _ in self.items("}"):
            key = str(SCANNER.decode(self.take().decode(errors="replace")))
            if self.peek() != ":":
                raise self._error("a colon is missing", self.position)
            self.position += 1
            yield key

    def first_item(self) -> Any:
        """Of the array that starts here, if it has a sound one."""
        with suppress(PackerError):
            self.peek()
            return self._scan(1)[0]
        return None

    def take(self) -> bytes:
        """The text of the value that starts here."""
        end = self._scan(0)[1]
        text, self.position = self.text[self.position : end], end
        return text.encode("latin-1")

    def record(self) -> bytes:
        line = self.take().replace(b"\n", b" ") + b"\n"
        self.count += 1
        return line

    def records(self) -> Iterator[bytes]:
        return (self.record() for _ in self.items("]"))

    def _scan(self, ahead: int) -> tuple[Any, int]:
        """The first value that starts at least so far ahead of the position, and its end."""
        while True:
            start = SPACE.match(self.text, self.position + ahead).end()  # type: ignore[union-attr]
            try:
                value, end = SCANNER.raw_decode(self.text, start)
                if end < len(self.text) - 2 or not self._read_more():  # a number may go on
                    return value, end
            except RecursionError:
                raise self._error(TOO_DEEP.rstrip("."), self.position) from None
            except json.JSONDecodeError as error:
                if len(self.text) - self.position > MAX_RECORD_BYTES:
                    raise self._error(TOO_LARGE.rstrip("."), self.position) from None
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (may_go_on and self._read_more()):
                    raise self._error(f"is not valid JSON: {cause_of(error)}", error.pos) from None

    def _read_more(self) -> bool:
        """Double what is held, so that a long record is scanned in linear time."""
        held = len(self.text) - self.position
        if more := b"".join(islice(self.blocks, 1 + held // BLOCK_BYTES)):
            self.lines_before += self.text.count("\n", 0, self.position)
            self.text, self.position = self.text[self.position :] + more.decode("latin-1"), 0
        return bool(more)

    def _error(self, cause: str, position: int) -> PackerError:
        line = self.lines_before + self.text.count("\n", 0, position) + 1
        return PackerError(
            f"{record_at(self.name, self.count + 1)}: {cause} (line {line:,} of the file).",
            "Fix the file. --skip-invalid can skip broken JSON only in JSON Lines, where each line is a record.",
        )
