"""Search the records that gave no sample. The output has none of their text, so it is read from the data files."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packer.errors import InvalidRecord, PackerError
from packer.model import Json
from packer.read.chunks import portions_of
from packer.read.files import Source
from packer.read.portions import RawRecord, Reading
from packer.read.records import hash_of_record
from packer.store.tokens import TokensFolder


def search_dropped(tokens: TokensFolder, text: str) -> tuple[list[Json], int]:
    """The entries of rejected.jsonl whose record holds the text, and how many records were not found as they were."""
    by_file: dict[str, dict[int, Json]] = defaultdict(dict)
    for entry in tokens.rejected():
        by_file[entry["source"]][entry["line"]] = entry
    found, reading = [], Reading(encoding=tokens.manifest["settings"]["encoding"])
    for name, entries in by_file.items():
        for record in _records_in(name, reading):
            if record.line in entries and entries[record.line].get("record_hash") == hash_of_record(record.value):
                entry = entries.pop(record.line)
                if holds(record, text):
                    found.append(entry)
    return found, sum(map(len, by_file.values()))


def holds(record: RawRecord, text: str) -> bool:
    return json.dumps(text, ensure_ascii=False)[1:-1] in json.dumps(record.value, ensure_ascii=False, default=str)


def _records_in(name: str, reading: Reading) -> Iterator[RawRecord]:
    """Those that can be read, if a file of that name is here."""
    with suppress(PackerError):
        for portion in portions_of(Source.local(name), reading) if Path(name).is_file() else ():
            yield from (record for record in portion.parse(portion) if not isinstance(record.value, InvalidRecord))
