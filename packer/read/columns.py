"""Fields that no layout names: those that --column reads, and the passage and the options of a question."""

import re
from string import ascii_uppercase
from typing import Any

from packer.errors import InvalidRecord
from packer.read.fields import EMPTY, Fields, as_text, column_flag, keys_of, spellings, structure
from packer.read.keys import ANSWER, KEYS_OF_COLUMN, MESSAGES, PROMPT, plain_key
from packer.read.messages import as_message_list, holds_conversation
from packer.read.transcript import Transcript

OTHER_LAYOUTS = ("inputids", "tokens", "metainstruction")
# For some names of --column, more keys that the field takes the place of.
RIVALS = {
    "messages": OTHER_LAYOUTS,
    "prompt": ("context", *MESSAGES, *OTHER_LAYOUTS),
    "completion": OTHER_LAYOUTS,
    "text": (*MESSAGES, *PROMPT, *ANSWER, *OTHER_LAYOUTS),
}
REQUIRED = ("messages", "prompt", "completion", "text", "chosen", "rejected")
TEXTS = ("system", "prompt", "reasoning", "completion", "text")
LETTERS = tuple(ascii_uppercase)
ALL_OPTIONS = ("options", "choices", "endings")
ONE_OPTION = re.compile(r"[a-e]|(op|option|choice)[a-e\d]")
LIKE_OPTIONS = re.compile("|".join((*ALL_OPTIONS, "option", "choice", "passage", "context", ONE_OPTION.pattern)))


def apply_columns(record: Fields, transcript: Transcript) -> None:
    """Make the record's fields appear under the keys that the layouts read."""
    columns, findings = transcript.options.columns, transcript.findings
    passed_over: dict[str, set[int]] = {}
    found = {name: {path: look_up(record, path, passed_over) for path in paths} for name, paths in columns.items()}
    for place, items in passed_over.items():
        if items and place.partition(".")[0] not in transcript.options.keep:
            findings.update((f"unread:{place}[]", f"suspect:{place}[]"))
    hidden = {key for name in columns for key in (*KEYS_OF_COLUMN[name], *RIVALS.get(name, ()))}
    record.filled = tuple(key for key in record.filled if plain_key(key) not in hidden and key not in record.read)
    keys, values = dict(spellings(record.filled)), dict(record.value)
    for name, fields in found.items():
        present = {path: value for path, value in fields.items() if value is not None}
        if not present and name in REQUIRED:
            detail = f"`{columns[name][0]}`, which --column {name} names, is missing or null."
            raise InvalidRecord("malformed", f"{detail} The record's keys are {keys_of(record)}.")
        if name not in REQUIRED or len(fields) > 1:
            findings.update(("present:" if path in present else "absent:") + path for path in fields)
        if not present:
            continue
        key, value = " + ".join(present), next(iter(present.values()))
        if name == "completion" and holds_conversation(value):
            way_out = f"Pass {column_flag('messages', f'{key}.messages')} in its place"
            raise InvalidRecord("malformed", f"`{key}` holds a whole record, and not only an answer.", way_out)
        if len(present) > 1 or (name in TEXTS and not (name in ("prompt", "completion") and as_message_list(value))):
            written = as_text if name in ("completion", "chosen", "rejected") else _as_lines  # an answer stays JSON
            value = "\n\n".join(filter(None, (written(item, findings) for item in present.values())))
        if key in keys.values():  # one field under two names
            key = f"{key} (as {name})"
        keys[KEYS_OF_COLUMN[name][0]], values[key] = key, value
        record.read.add(key)
    record.keys, record.value = keys, values


def look_up(record: Fields, path: str, passed_over: dict[str, set[int]]) -> Any:
    """A key that itself holds dots comes before a path. `passed_over` gets the items of each list that no path took."""
    steps = [path] if plain_key(path) in record.keys else path.split(".")
    value: Any = record
    for count, step in enumerate(steps):
        place = record.prefix + ".".join(steps[:count])
        if isinstance(value := structure(value), dict):
            known = [fields for fields in record.opened if fields.place == place]
            value = known[0] if known else record.open(value, place)
        if isinstance(value, Fields) and step in value.value:
            value.read.add(step)
            value = value.value[step]
        elif isinstance(value, Fields):
            value = value.get(plain_key(step))
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            filled = {index for index, item in enumerate(value) if item not in EMPTY}
            passed_over.setdefault(place, filled).discard(int(step) % len(value))
            value = value[int(step)]
        else:
            return None
    return value


def _as_lines(value: Any, findings: set[str]) -> str:
    """Plain values in a list or an object, such as a question's options, get a line each."""
    value = _by_label(value)
    if isinstance(value, dict) and _are_plain(value.values()):
        return "\n".join(f"{label}. {_as_option(item, findings)}" for label, item in value.items())
    if isinstance(value, list) and _are_plain(value):
        return "\n".join(_as_option(item, findings) for item in value)
    return as_text(value, findings)


def _as_option(value: str | float, findings: set[str]) -> str:
    return str(value) if isinstance(value, bool) else as_text(value, findings)


def _are_plain(values: Any) -> bool:
    return all(isinstance(value, str | int | float) for value in values)


def _by_label(options: Any) -> Any:
    """ARC and others keep the labels of a question's options beside their texts."""
    match options:
        case {"label": list(labels), "text": list(texts)} if len(options) == 2 and len(labels) == len(texts):
            return dict(zip(map(str, labels), texts, strict=True))
        case [_, _, *_] if all(isinstance(one, dict) and one.keys() == {"label", "text"} for one in options):
            return {str(one["label"]): one["text"] for one in options}
    return options


def with_options(question: str, record: Fields, transcript: Transcript) -> str:
    """Followed by its passage and its options, unless it holds them already."""
    unread = {plain_key(key): key for key in record.unread() if key not in transcript.options.keep}
    columns = [name for name in unread if ONE_OPTION.fullmatch(name)]
    groups = [[name] for name in ("passage", *ALL_OPTIONS) if name in unread] + [columns] * (len(columns) > 1)
    for names in groups:
        value = {name[-1].upper(): record.peek(name) for name in names} if names[1:] else structure(record.peek(*names))
        texts, answer = _texts_of(value := _by_label(value)), str(record.peek(*ANSWER)).strip()
        lacks_letters = names != ["passage"] and answer in LETTERS and not re.search(rf"\b{answer}\b", question)
        if not texts or (all(text in question for text in texts) and not lacks_letters):
            continue
        if isinstance(value, list) and answer not in texts and len(value) <= len(LETTERS):
            if answer.isdecimal():
                detail = f"the answer is {answer}, and packer cannot tell if it counts `{names[0]}` from 0 or from 1."
                raise InvalidRecord("malformed", detail, "Give the letter or the text of the option in its place")
            value = dict(zip(LETTERS, value, strict=False))
        question += "\n\n" + _as_lines(value, transcript.findings)
        record.read.update(unread[name] for name in names)
        transcript.findings.add("changed:passage_added" if names == ["passage"] else "changed:options_added")
    return question


def _texts_of(value: Any) -> list[str]:
    """Empty if these are no options, such as an API's `choices` or Ollama's settings."""
    if isinstance(value, dict) and all(len(label) < 4 for label in value):
        value = list(value.values())
    if isinstance(value, list) and len(value) > 1 and _are_plain(value):
        return list(map(str, value))
    return [value] if isinstance(value, str) else []
