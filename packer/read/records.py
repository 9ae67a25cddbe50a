"""A record to its content: a conversation, a pair, plain text or token ids.

Most records are spelled in a usual way: OpenAI's, ShareGPT's, MOSS's or TRL's, or as a prompt with its answer. They
take the shortcut in this file, which gives what the general path gives, ten times as fast. It never refuses a record:
whatever needs an error, a warning or a new mask goes to that path, in layouts.py.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any, cast

import msgspec
import xxhash

from packer.model import Content, Conversation, Json, MossConversation, Preference, Pretokenized
from packer.read.fields import spellings, structure
from packer.read.keys import CHOSEN, LABEL, MEDIA, MESSAGES, REJECTED, ROLE_OF, plain_key
from packer.read.layouts import COMPANIONS, NO_VARIABLES, parse_any
from packer.read.loss import MESSAGE_MASKS
from packer.read.moss import as_messages, usual_moss
from packer.read.preferences import read_labelled, read_pair
from packer.read.tools import OPENING, is_json_object, result_text, unpad, usual_tool
from packer.read.transcript import ReadOptions
from packer.read.unread import has_telling_name, pass_over
from packer.tags import is_empty

NO_OPTIONS = ReadOptions()
# A key with one of these names changes how a record is read, so the shortcut may not leave it unread.
MEANINGFUL = {*MESSAGES, *COMPANIONS, *MESSAGE_MASKS, *CHOSEN, *REJECTED, *LABEL, *MEDIA}
MEANINGFUL |= {"inputids", "masks", "metainstruction"}
KEYS_OF_AN_ANSWER = {"role", "content", "reasoning_content", "tool_calls", "weight"}
TEXT_OR_NULL = (str, type(None))
# The shortcut takes a key or a type for granted wherever the wrong one raises.
OF_ANOTHER_SHAPE = (LookupError, AttributeError, TypeError, msgspec.ValidationError)
# MessagePack has one spelling for each value, where JSON writers differ on floats and escapes. It is faster, too.
_encode = msgspec.msgpack.Encoder(order="deterministic").encode

Keys = tuple[str, ...]


class Unusual(Exception):
    """The record needs the general path."""


def parse_record(
    value: Any, options: ReadOptions = NO_OPTIONS, findings: set[str] | None = None
) -> Content | list[Pretokenized]:
    """`findings` gets what the summary should count of this record: unread keys, changes and oddities."""
    findings = set() if findings is None else findings
    content = read_usual(value, "sft", options, findings) or parse_any(value, options, findings)
    return as_messages(content) if options.is_test_set and isinstance(content, MossConversation) else content


def parse_preference(value: Any, task: str, options: ReadOptions, findings: set[str]) -> Preference:
    read = read_pair if task == "dpo" else read_labelled
    return cast(Preference, read_usual(value, task, options, findings) or parse_any(value, options, findings, read))


def hash_of_record(value: Any) -> int:
    """What makes it the same record in another run: its value, wherever it stands and however it was written.

    63 bits, so that it fits an int64.
    """
    try:
        data = _encode(value)
    except OverflowError:  # an integer of more than 64 bits
        data = json.dumps(value, sort_keys=True, default=repr).encode()
    return xxhash.xxh3_64_intdigest(data) >> 1


def read_usual(record: Any, task: str, options: ReadOptions, findings: set[str]) -> Content | None:
    if type(record) is not dict or options.columns or not (shortcut := _shortcut_for(tuple(record), task)):
        return None
    read, keys, unread = shortcut
    try:
        content = read(record, keys)
    except (Unusual, *OF_ANOTHER_SHAPE):
        return None
    if content is None or (unread and not pass_over(record, unread, content, options, findings)):
        return None
    if type(content) is Conversation and content.tools:
        unpad(content, findings)
    return content


@lru_cache(256)
def _shortcut_for(keys: Keys, task: str) -> tuple[Callable, Keys, Keys] | None:
    """The function, its keys, and those that stay unread. Decided once, since most files have one set of keys."""
    for its_task, read, needed, optional in SHORTCUTS:
        if its_task == task and set(needed).issubset(keys) and len(spellings(keys)) == len(keys):
            unread = tuple(key for key in keys if key not in needed + optional)
            plain = set(map(plain_key, unread))
            # Such a field is only unread beside a list of messages, but may be a part of a prompt or of its answer.
            may_join = read in (_prompt_and_answer, _pair) and ("user" in plain or any(map(has_telling_name, unread)))
            return None if plain & MEANINGFUL or may_join else (read, needed, unread)
    return None


def _conversation(record: Json, keys: Keys) -> Conversation:
    """OpenAI's `messages`, or ShareGPT's `conversations`."""
    messages, muted = _messages(record[keys[0]])
    if len(record) == 1:
        return Conversation(messages, None, muted)
    if _add_system(record, messages):
        muted = {index + 1 for index in muted}
    given, variables = structure(record.get("tools") or []), record.get("chat_template_kwargs")
    tools: list = [usual_tool(tool, keys[0] != "messages") for tool in given]
    if type(given) is not list or None in tools:
        raise Unusual
    for name, value in () if variables is None else variables.items():
        if type(value) not in (str, bool, int) or name in NO_VARIABLES:
            raise Unusual
    return Conversation(messages, tools or None, muted, variables=variables or None)


def _messages(entries: Any) -> tuple[list[Json], set[int]]:
    """As a Conversation holds them, and those with a weight of 0."""
    messages: list[Json] = []
    muted = set()
    waiting: list[Json] = []  # the calls that no result has answered yet, the next one last
    for entry in entries:
        if (role := entry.get("role")) is None:
            entry = _from_sharegpt(entry, messages)
            role = entry["role"]
        content = entry.get("content")
        if len(entry) == 2 and type(content) is str and role in ("user", "assistant", "system"):  # needs no change
            if role == "assistant" and is_empty(content):
                raise Unusual
        elif role == "assistant" and not waiting:
            if entry.get("weight") == 0:
                muted.add(len(messages))
            entry = _answer(entry, content)
            waiting = entry["tool_calls"][::-1] if "tool_calls" in entry else waiting
        elif role == "tool":
            entry = _result(entry, content, waiting.pop())
        else:
            raise Unusual
        messages.append(entry)
    if not messages:
        raise Unusual
    return messages, muted


def _from_sharegpt(entry: Json, earlier: list[Json]) -> Json:
    speaker, value = entry["from"], entry["value"]
    if len(entry) == 2 and speaker != "function_call":
        return {"role": ROLE_OF[speaker], "content": value}
    if len(entry) != 2 or "</tool_call>" in value or earlier[-1]["role"] == "assistant":  # a part of that answer
        raise Unusual
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": structure(value)}]}


def _answer(entry: Json, content: Any) -> Json:
    reasoning, calls = entry.get("reasoning_content"), entry.get("tool_calls")
    if not KEYS_OF_AN_ANSWER.issuperset(entry):
        other, *more = entry.keys() - KEYS_OF_AN_ANSWER
        if more or other not in ("thinking", "reasoning") or reasoning is not None:
            raise Unusual
        reasoning = entry[other]
    if type(content) not in TEXT_OR_NULL or type(reasoning) not in TEXT_OR_NULL or entry.get("weight", 1) not in (0, 1):
        raise Unusual
    message = {"role": "assistant", "content": content}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    elif is_empty(content):
        raise Unusual
    return message


def _call(call: Json) -> Json:
    """A template may print it as JSON, so its keys get one order."""
    function = call["function"]
    name, arguments = function["name"], function["arguments"]
    are_sound = type(arguments) is dict or (type(arguments) is str and is_json_object(arguments))
    if are_sound and len(function) == 2 and call["type"] == "function" and type(name) is str and name.strip():
        if len(call) == 2:
            return {"type": "function", "function": {"name": name, "arguments": arguments}}
        if len(call) == 3 and type(call["id"]) is str:
            return {"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}
    raise Unusual


def _result(entry: Json, content: Any, call: Json) -> Json:
    """Only one that answers this call, and has no tags around it."""
    if type(content) is dict:
        entry = entry | {"content": (content := result_text(content))}
    has_id, has_name = entry.get("tool_call_id") == call.get("id", ""), entry.get("name") == call["function"]["name"]
    if len(entry) != 2 + has_id + has_name or content.lstrip().startswith(OPENING):
        raise Unusual
    return entry


def _add_system(record: Json, messages: list[Json]) -> bool:
    """Returns whether the record has a system text. One in brackets may be a list of parts, held as JSON."""
    if (system := record.get("system")) in (None, ""):
        return False
    if type(system) is not str or system[0] in "[{" or messages[0]["role"] == "system":
        raise Unusual
    messages.insert(0, {"role": "system", "content": system})
    return True


def _prompt_and_answer(record: Json, keys: Keys) -> Conversation:
    prompt, more, answer = record[keys[0]], record.get("input"), record[keys[1]]
    if type(prompt) is not str or type(answer) is not str or not prompt or is_empty(answer):
        raise Unusual
    if prompt.startswith(("[", "{'")) or answer.startswith(("[{", "{'")):  # perhaps messages, held as text
        raise Unusual
    if more not in (None, "", prompt):
        if type(more) is not str:
            raise Unusual
        prompt = f"{prompt}\n\n{more}"
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    _add_system(record, messages)
    return Conversation(messages)


def _pair(record: Json, keys: Keys) -> Preference:
    """Messages that end in a question, and one more for each answer."""
    prompt, _ = _messages(record[keys[0]])
    context = {index for index, message in enumerate(prompt) if message["role"] == "assistant"}
    sides: list = []
    for given in (record["chosen"], record["rejected"]):
        answer, muted = _messages(given if type(given) is list else [given])
        if muted or prompt[-1]["role"] != "user" or [message["role"] for message in answer] != ["assistant"]:
            raise Unusual
        sides.append(Conversation(prompt + answer, None, set(context)))
    return Preference(sides)


PROMPTS_AND_ANSWERS = product(("instruction", "prompt", "question"), ("output", "completion", "response", "answer"))
# Tried in order: the task, the function, the keys that it needs, and those that it reads if they are there.
SHORTCUTS: list[tuple[str, Callable, Keys, Keys]] = [
    ("sft", _conversation, ("messages",), ("system", "tools", "chat_template_kwargs")),
    ("sft", _conversation, ("conversations",), ("system", "tools", "chat_template_kwargs")),
    ("sft", usual_moss, ("meta_instruction", "chat", "num_turns"), ()),
    *(("sft", _prompt_and_answer, keys, ("input", "system")) for keys in PROMPTS_AND_ANSWERS),
    ("dpo", _pair, ("prompt", "chosen", "rejected"), ()),
    ("dpo", _pair, ("conversations", "chosen", "rejected"), ()),
]
