"""The keys that no layout has read.

Every one is counted. One that shows the sample to be wrong makes the record invalid, and one that may belong in the
sample gets a warning.
"""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from packer.errors import InvalidRecord
from packer.model import Content, Conversation, Json, Preference
from packer.read.columns import LIKE_OPTIONS, look_up
from packer.read.fields import EMPTY, Fields, column_flag, structure
from packer.read.keys import ANSWER, MEDIA, MESSAGES, PROMPT, SYSTEM, TOOLS, plain_key
from packer.read.tools import function_in, read_tools, tools_in, unpad
from packer.read.transcript import ReadOptions, Transcript
from packer.read.verdicts import kind_of, speaks_against

MOST_LEVELS = 3  # of objects within an unread field that are looked into
INDEX = re.compile(r"\[\d+\]")
# A constraint and a glossary are no switches.
LIKE_A_SWITCH = re.compile(r"(?<!cons)(?<!res)train|(?<!g)loss|mask|weight", re.IGNORECASE)
LIKE_REASONING = re.compile(r"(cot|reasoning|reasoningcontent|thinking|thoughts?|rationale)$")
LIKE_TOOLS = re.compile("^tool|tools$|functions$")
# What a column such as Nemotron's `reasoning` holds in place of a thought.
MODES_OF_REASONING = {"on", "off", "true", "false", "yes", "no", "none", "auto", "minimal", "low", "medium", "high"}
PART_OF_A_SAMPLE = {*MESSAGES, *SYSTEM, *PROMPT, *ANSWER, *TOOLS, *MEDIA, "history", "documents", "toolcalls"}
PART_OF_A_SAMPLE |= {"iserror", "reasoningeffort", "cuseqlens"}
PART_OF_A_SAMPLE -= {"user", "toolconfig"}  # as a rule an id, and Gemini's settings
RENAME = "Rename it to `train` if true means trained, or to `masked` if true means not trained"
AS_MASK = "Call it `loss_mask`, beside `messages` or `input_ids`, with 1 for each that is trained and else 0"


def conversations_in(content: object) -> list[Conversation]:
    if isinstance(content, Preference):
        return [side for side in content.sides if isinstance(side, Conversation)]
    return [content] if isinstance(content, Conversation) else []


def finish(record: Fields, conversations: list[Conversation], transcript: Transcript, has_label: bool) -> None:
    """Give the conversations their tools, if an unread field holds them, and judge the fields that are left.

    With `has_label`, the task knows already which answers are good, so only a mask can speak against one.
    """
    messages = [message for conversation in conversations for message in conversation.messages]
    unread, has_tools = record.all_unread(), any(conversation.tools for conversation in conversations)
    if unread and messages and not has_tools and (tools := _stray_tools(unread, messages)):
        transcript.findings.add("changed:tools_found")
        for conversation in conversations:
            conversation.tools = tools
        unread, has_tools = record.all_unread(), True
    if has_tools or any("tool_calls" in message for message in messages):
        is_printed_table = any(isinstance(value, str) and "dtype=object)" in value for value in record.value.values())
        for conversation in conversations:
            unpad(conversation, transcript.findings, is_printed_table)
    for fields, key in unread:
        if fields.in_answer and LIKE_A_SWITCH.search(key):
            detail = f"{fields.prefix}{key} looks as if it switched loss off, but packer does not know that key."
            raise InvalidRecord("malformed", detail, f"{RENAME}, or remove it")
        column = re.split(r"[.\[]", fields.place)[0] or key
        if column in transcript.options.keep:
            continue
        is_about_answers = fields.in_answer or "[" not in fields.place  # and not a question, a result or a tool
        if is_about_answers and transcript.switches.get(fields.place, 1):
            _refuse_verdicts(fields, key, column, messages, has_label)
        read = [{name: fields.value[name] for name in fields.read}] if fields.place else messages
        _count(INDEX.sub("[]", fields.prefix) + key, key, fields.value[key], read, transcript.findings)


def pass_over(record: Json, keys: Sequence[str], content: Content, options: ReadOptions, findings: set[str]) -> bool:
    """For the shortcut: count these unread keys. False if one of them needs the general path."""
    messages = [message for conversation in conversations_in(content) for message in conversation.messages]
    if messages and messages[-1]["role"] != "assistant":  # one of them may be the answer
        return False
    for key in keys:
        value = record[key]
        may_tell = kind_of(key)[0] or type(value) in (dict, list) or (type(value) is str and value[:1] in "[{")
        if may_tell and any(speaks_against(name, one) or tools_in(one) for _, name, one in within(key, key, value)):
            return False
    for key in keys:
        if (value := record[key]) not in EMPTY and value == value and key not in options.keep:
            _count(key, key, value, messages, findings)
    return True


def within(path: str, key: str, value: Any, levels: int = MOST_LEVELS) -> Iterator[tuple[str, str, Any]]:
    """A field and those of the objects in it, each as its path, its key and its value."""
    value = structure(value)
    yield path, key, value
    if levels and isinstance(value, dict):
        for name, item in value.items():
            yield from within(f"{path}.{name}", name, item, levels - 1)


def _refuse_verdicts(fields: Fields, key: str, column: str, messages: list[Json], has_label: bool) -> None:
    for path, name, value in within(fields.prefix + key, key, fields.value[key]):
        kind, against = kind_of(name)
        if (has_label and kind != "switch") or not speaks_against(name, value):
            continue
        answer = (messages[-1]["content"] or "") if messages else ""
        if kind == "label" and answer.strip(" \n.").lower() == str(value).lower():  # a class, which the answer names
            continue
        reason, says, way_out = "not_to_imitate", "says that the answer is bad", "Remove the record"
        if kind == "switch":
            reason, says = "malformed", "looks as if it switched loss off"
            way_out = AS_MASK if isinstance(value, list) else RENAME
        elif isinstance(value, list):
            says = "judges each step, as step-wise reward data does"
        elif not (against or fields.in_answer or value == -1):
            way_out = f"Pass --task kto {column_flag('label', path)} to learn from the verdict"
        is_ours = column in ("labels", "loss_mask")  # packer's own names are not kept
        way_out += f". If it means something else, {'remove it' if is_ours else f'pass --keep {shlex.quote(column)}'}"
        raise InvalidRecord(reason, f"`{path}` is {json.dumps(value, ensure_ascii=False):.40}, which {says}.", way_out)


def _stray_tools(unread: list[tuple[Fields, str]], messages: list[Json]) -> list[Json] | None:
    """Definitions of tools in an unread field, if its name or a call shows that they belong to the conversation."""
    has_calls = any("tool_calls" in message for message in messages)
    found: list[tuple[Fields, str, list[Json]]] = []
    for fields, key in unread:
        for path, name, value in within(key, key, fields.value[key]):
            is_inside = bool(found) and found[-1][0] is fields and path.startswith(f"{found[-1][1]}.")
            if not is_inside and (has_calls or LIKE_TOOLS.search(plain_key(name))) and (tools := tools_in(value)):
                found.append((fields, path, tools))
    if not found:
        return None
    if any(tools != found[0][2] for _, _, tools in found):
        paths = [fields.prefix + path for fields, path, _ in found]
        way_out = "Name the right one, with " + " or ".join(column_flag("tools", path) for path in paths)
        raise InvalidRecord("malformed", f"{' and '.join(paths)} hold different tools.", way_out)
    fields, path, tools = found[0]
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    if all(json.dumps(function_in(tool)["name"]) in system for tool in tools):  # it defines them already
        return None
    look_up(fields, path, {})
    return read_tools(Fields({"tools": tools}), wraps_bare=True)


def _count(path: str, key: str, value: Any, read: list[Json], findings: set[str]) -> None:
    """`read` are the objects whose texts this value may only repeat."""
    findings.add("unread:" + path)
    if has_telling_name(key):
        if not (isinstance(value, str) and (_is_repeat(value, read) or value.lower() in MODES_OF_REASONING)):
            findings.add("suspect:" + path)
            if "[" not in path and isinstance(value, str) and LIKE_REASONING.search(plain_key(key)):
                findings.add("advice:" + column_flag("reasoning", path))
    elif _holds_prose(value, read):
        findings.add("suspect:" + path)


@lru_cache(1024)
def has_telling_name(key: str) -> bool:
    plain = plain_key(key)
    matches = (LIKE_OPTIONS.fullmatch(plain), LIKE_REASONING.search(plain), LIKE_A_SWITCH.search(key))
    return plain in PART_OF_A_SAMPLE or any(matches)


def is_prose(text: str) -> bool:
    """Ids, names, dates and labels have few words."""
    return len(text) > 11 and (text.count(" ") > 3 or not text.isascii())


def _holds_prose(value: Any, read: list[Json]) -> bool:
    """A list's first items speak for the rest."""
    if isinstance(value, str):
        return is_prose(value) and not _is_repeat(value, read)
    if isinstance(value, dict):
        return any(_holds_prose(item, read) for item in value.values())
    return isinstance(value, list) and any(_holds_prose(item, read) for item in value[:2])


def _is_repeat(text: str, read: list[Json]) -> bool:
    """Many data sets hold a message's text a second time, such as a `prompt` beside `messages`."""
    return any(isinstance(item, str) and text in item for entry in read for item in entry.values())
