"""A record to its content: a conversation, a pair, plain text or token ids.

Most records are spelled in a usual way: OpenAI's, ShareGPT's, MOSS's or TRL's, or as a prompt with its answer. They
take the shortcut in this file, which gives what the general path gives, several times faster. It never refuses a
record. Whatever needs an error, a warning or a new mask goes to the general path, in layouts.py and preferences.py.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any, cast

import msgspec
import xxhash

from packer.model import Content, Conversation, Json, MossConversation, Preference, Pretokenized
from packer.read.fields import CHOSEN, LABEL, MEDIA, MESSAGES, REJECTED, plain_key, spellings, structure
from packer.read.layouts import COMPANIONS, parse_any
from packer.read.loss import MESSAGE_MASKS
from packer.read.moss import as_messages, usual_moss
from packer.read.preferences import parse_any_preference
from packer.read.tools import OPENING, is_json_object, result_text, unpad, usual_tool
from packer.read.transcript import ReadOptions
from packer.read.unread import has_telling_name, pass_over
from packer.tags import is_empty

NO_OPTIONS = ReadOptions()
# A key with one of these names changes how a record is read, so the shortcut may not pass over it.
# They are spelled as `plain_key` gives them: in lower case, with no `_`.
MEANINGFUL = {*MESSAGES, *COMPANIONS, *MESSAGE_MASKS, *CHOSEN, *REJECTED, *LABEL, *MEDIA}
MEANINGFUL |= {"inputids", "masks", "metainstruction"}
PLAIN_ROLES = ("user", "assistant", "system")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {role: role for role in PLAIN_ROLES}
KEYS_OF_AN_ANSWER = {"role", "content", "reasoning_content", "tool_calls", "weight"}
NO_VARIABLES = {"messages", "tools", "documents", "addgenerationprompt"}
TEXT_OR_NULL = (str, type(None))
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
    usual = read_usual(value, task, options, findings)
    return usual if isinstance(usual, Preference) else parse_any_preference(value, task, options, findings)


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
    except Unusual:
        return None
    if unread:
        messages = content.messages if type(content) is Conversation else []
        if type(content) is Preference:
            messages = [message for side in content.sides for message in cast(Conversation, side).messages]
        may_lack_answer = messages and messages[-1]["role"] != "assistant"
        if content is None or may_lack_answer or not pass_over(record, unread, messages, options, findings):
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
    muted: set[int] = set()
    messages = _messages(record[keys[0]], muted)
    if len(record) == 1:  # no system text and no tools
        return Conversation(messages, None, muted)
    if _add_system(record, messages):
        muted = {index + 1 for index in muted}
    if type(given := structure(record.get("tools") or [])) is not list:
        raise Unusual
    tools = [usual_tool(tool, wraps_bare=keys[0] != "messages") if type(tool) is dict else None for tool in given]
    if None in tools:
        raise Unusual
    variables = record.get("chat_template_kwargs")
    if variables is not None and not (type(variables) is dict and all(map(_is_variable, variables.items()))):
        raise Unusual
    return Conversation(messages, cast(list[Json], tools) or None, muted, variables=variables or None)


def _is_variable(item: tuple[str, Any]) -> bool:
    name, value = item
    return type(value) in (str, bool, int) and plain_key(name) not in NO_VARIABLES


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
    prompt, sides = record[keys[0]], []
    if type(prompt) is not list:
        raise Unusual
    for answer in (record["chosen"], record["rejected"]):
        muted: set[int] = set()
        messages = _messages(prompt + (answer if type(answer) is list else [answer]), muted)
        roles = [message["role"] for message in messages]
        if muted or not prompt or roles[len(prompt) - 1 :] != ["user", "assistant"]:
            raise Unusual
        sides.append(Conversation(messages, None, {n for n in range(len(prompt)) if roles[n] == "assistant"}))
    return Preference([*sides])


def _add_system(record: Json, messages: list[Json]) -> bool:
    """Returns whether the record has a system text. One in brackets may be a list of parts, held as JSON."""
    if (system := record.get("system")) in (None, ""):
        return False
    if type(system) is not str or system[0] in "[{" or messages[0]["role"] == "system":
        raise Unusual
    messages.insert(0, {"role": "system", "content": system})
    return True


def _messages(entries: Any, muted: set[int]) -> list[Json]:
    """As a Conversation holds them. `muted` gets those with a weight of 0."""
    if type(entries) is not list or not entries:
        raise Unusual
    messages: list[Json] = []
    waiting: list[Json] = []  # the calls that no result has answered yet
    for entry in entries:
        if type(entry) is not dict:
            raise Unusual
        role, content = entry.get("role"), entry.get("content")
        if role is None and len(entry) == 2 and type(speaker := entry.get("from")) is str:  # ShareGPT
            role, content = SHAREGPT_ROLES.get(speaker), entry.get("value")
            if speaker == "function_call" and not waiting:
                messages.append(_call_in_text(content, messages))
                waiting = messages[-1]["tool_calls"][:]
                continue
            entry = {"role": role, "content": content}
        if len(entry) == 2 and type(content) is str and role in PLAIN_ROLES:
            if role == "assistant" and is_empty(content):
                raise Unusual
            messages.append(entry)
        elif role == "assistant" and not waiting:
            if entry.get("weight") == 0:
                muted.add(len(messages))
            messages.append(answer := _answer(entry, content))
            waiting = answer["tool_calls"][::-1] if "tool_calls" in answer else waiting
        elif role == "tool" and waiting:
            messages.append(_result(entry, content, waiting.pop()))
        else:
            raise Unusual
    return messages


def _call_in_text(text: Any, earlier: list[Json]) -> Json:
    """ShareGPT's. After an answer it would be a part of that answer."""
    if type(text) is not str or "</tool_call>" in text or not earlier or earlier[-1]["role"] == "assistant":
        raise Unusual
    call = {"type": "function", "function": _function(structure(text))}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _answer(entry: Json, content: Any) -> Json:
    reasoning, calls = entry.get("reasoning_content"), entry.get("tool_calls")
    are_texts = type(content) in TEXT_OR_NULL and type(reasoning) in TEXT_OR_NULL
    if not (are_texts and KEYS_OF_AN_ANSWER.issuperset(entry) and entry.get("weight", 1) in (0, 1)):
        raise Unusual
    message = {"role": "assistant", "content": content}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls and type(calls) is list:
        message["tool_calls"] = [_call(call) for call in calls]
    elif calls or is_empty(content or ""):
        raise Unusual
    return message


def _call(call: Any) -> Json:
    """A template may print it as JSON, so its keys get one order."""
    if type(call) is dict and call.get("type") == "function":
        if len(call) == 2:
            return {"type": "function", "function": _function(call.get("function"))}
        if len(call) == 3 and type(call.get("id")) is str:
            return {"id": call["id"], "type": "function", "function": _function(call.get("function"))}
    raise Unusual


def _function(function: Any) -> Json:
    if type(function) is dict and len(function) == 2:
        name, arguments = function.get("name"), function.get("arguments")
        are_sound = type(arguments) is dict or (type(arguments) is str and is_json_object(arguments))
        if are_sound and type(name) is str and name.strip():
            return {"name": name, "arguments": arguments}
    raise Unusual


def _result(entry: Json, content: Any, call: Json) -> Json:
    """Only a result that answers this call, the next in line."""
    content = result_text(content) if type(content) is dict else content
    message = {"role": "tool", "content": content}
    if entry.get("name") == call["function"]["name"]:
        message["name"] = entry["name"]
    if "id" in call and entry.get("tool_call_id") == call["id"]:
        message["tool_call_id"] = call["id"]
    if not isinstance(content, str) or OPENING in content or len(message) != len(entry):
        raise Unusual
    return message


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
