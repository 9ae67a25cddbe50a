"""MOSS records: how they are read and stripped, and how they become messages and are made of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import msgspec

from packer.errors import InvalidRecord
from packer.model import MOSS_FIELDS, Conversation, Json, MossConversation, body_text
from packer.read.fields import Fields, unpacked
from packer.read.keys import plain_key
from packer.read.loss import as_number
from packer.read.transcript import Transcript

KEYS = [field.key for field in MOSS_FIELDS]
TURNS = tuple(f"turn_{number}" for number in range(1, 101))
PLAIN_KEYS = [plain_key(key) for key in KEYS]
EMPTY_REPLY = re.compile(r"\s*(?:<\|MOSS\|>:\s*)?(?:<eom>\s*)?").fullmatch
NONE = re.compile(r"(None\.?)?")
COMMAND = re.compile(r"(\w+)\((.*)\)\.?", re.DOTALL)
# Commands are parted by commas or newlines that stand outside quotes and brackets.
ONE_COMMAND = re.compile(r'\s*(None\b|\w+\(".*?"\)|\w+\([^"]*?\))\.?\s*?(?:[,\n](?=\s*(?:\w+\(|None\b))|$)', re.DOTALL)
MOSS_KEYS = {"reasoning": ("Inner Thoughts",), "tools": ("Commands", "Tool Responses")}
# The lines of meta_instruction that switch each on.
MOSS_ABILITIES = {
    "reasoning": re.compile(r"^(- Inner thoughts): enabled.*$", re.MULTILINE),
    "tools": re.compile(r"^(- (?!Inner thoughts)[^:\n]+): enabled.*$", re.MULTILINE),
}
MOSS_CITATION = re.compile(r"<sup>(?:<\|\d+\|>[, ]*)+</sup>| ?<\|\d+\|>")


class Turn(msgspec.Struct, forbid_unknown_fields=True, rename={field.role.name: field.key for field in MOSS_FIELDS}):
    user: str
    reasoning: str
    call: str
    tool: str
    reply: str


class Published(msgspec.Struct):
    meta_instruction: str
    chat: dict[str, Turn]


def usual_moss(record: Json, keys: tuple[str, ...]) -> MossConversation | None:
    """For the shortcut: spelled exactly as the published records are, and with no empty reply."""
    given = msgspec.convert(record, Published)
    turns = [turn for turn in map(given.chat.get, TURNS[: len(given.chat)]) if turn and not EMPTY_REPLY(turn.reply)]
    if len(turns) != len(given.chat) or str(record["num_turns"]) != str(len(turns)):
        return None
    return MossConversation(given.meta_instruction, list(map(msgspec.structs.astuple, turns)))


def read_moss(record: Fields, transcript: Transcript) -> MossConversation | None:
    given = record.peek("chat")
    if not (isinstance(given, dict) or (isinstance(given, str) and given.startswith("{"))):
        return None
    if (instruction := record.text("metainstruction")) is None:
        raise record.missing("meta_instruction")
    chat = Fields(unpacked(record.get("chat"), path := record.path("chat")), path)
    for plain, key in chat.keys.items():
        if not (plain.startswith("turn") and plain[4:].isdecimal()):
            raise InvalidRecord("malformed", f"{chat.prefix}{key} is not a turn; turns are turn_1, turn_2 and so on.")
    count = as_number(record.get("numturns")) if record.find("numturns") else len(chat.keys)
    if count is None or count < 0 or count % 1:
        raise InvalidRecord("malformed", f"num_turns is {record.get('numturns')!r}; it must be a whole number.")
    turns = [_texts(chat, number) for number in range(1, int(count) + 1)]
    empty = {len(KEYS) * number - 1 for number, turn in enumerate(turns, 1) if EMPTY_REPLY(turn[-1])}
    if muted := set() if transcript.is_to_avoid else empty:
        transcript.findings.add("changed:empty_answer_muted")
    return MossConversation(instruction, turns, len(chat.keys) - len(turns), muted)


def _texts(chat: Fields, number: int) -> Sequence[str]:
    if not chat.find(name := f"turn{number}"):
        raise chat.missing(f"turn_{number}")
    turn = Fields(chat.get(name), chat.path(name))
    texts = [turn.text(key) for key in PLAIN_KEYS]
    if turn.unread():
        raise InvalidRecord("malformed", f"{turn.prefix}{turn.unread()[0]} is none of the fields {', '.join(KEYS)}.")
    if texts[0] is None or texts[-1] is None:
        raise turn.missing("Human" if texts[0] is None else "MOSS")
    return tuple(text or "" for text in texts)


def strip_moss(record: MossConversation, kinds: Sequence[str], findings: set[str]) -> MossConversation:
    """Write the record as the published ones without plugins are: the fields say None, and the instruction disabled."""
    instruction, turns = record.instruction, [list(turn) for turn in record.turns]
    for kind in kinds:
        instruction, changes = MOSS_ABILITIES[kind].subn(r"\1: disabled.", instruction)
        for turn in turns:
            for index, field in enumerate(MOSS_FIELDS):
                if field.key in MOSS_KEYS[kind] and body_text(turn[index], field).strip() not in ("", "None"):
                    turn[index] = f"{field.header} None{field.marker}\n"
                    changes += 1
            if kind == "tools":  # the reply's footnotes point into the results
                turn[-1], citations = MOSS_CITATION.subn("", turn[-1])
                changes += citations
        if changes:
            findings.add(f"changed:{kind}_stripped")
    return replace(record, instruction=instruction, turns=[tuple(turn) for turn in turns])


def as_messages(record: MossConversation) -> Conversation:
    messages = [{"role": "system", "content": record.instruction}] if record.instruction else []
    muted = set()
    for number, turn in enumerate(record.turns, 1):
        human, thoughts, commands, results, reply = (
            body_text(text, field).strip() for text, field in zip(turn, MOSS_FIELDS, strict=True)
        )
        calls = [command for command in _commands(commands) if not NONE.fullmatch(command)]
        answers: list[Json] = []
        if calls:
            answers.append({"role": "assistant", "content": "", "tool_calls": [_call(call) for call in calls]})
        if not NONE.fullmatch(results):
            answers += [{"role": "tool", "content": result} for result in _one_a_call(results, calls)]
        answers.append({"role": "assistant", "content": reply})
        if not NONE.fullmatch(thoughts):
            answers[0 if calls else -1]["reasoning_content"] = thoughts
        messages += [{"role": "user", "content": human}, *answers]
        if number * len(MOSS_FIELDS) - 1 in record.muted:
            muted.add(len(messages) - 1)
    return Conversation(messages, muted=muted)


def as_moss(conversation: Conversation) -> MossConversation:
    messages = conversation.messages
    has_system = bool(messages) and messages[0]["role"] == "system"
    rest = messages[has_system:]
    alternates = [message["role"] for message in rest] == ["user", "assistant"] * (len(rest) // 2)
    has_more = conversation.tools or conversation.documents or conversation.weighted_text
    if not alternates or has_more or any("tool_calls" in message for message in rest):
        raise InvalidRecord(
            "not_rendered",
            "MOSS markup holds only a system message and pairs of question and answer; it has no place for the "
            "record's tools, documents, other messages or masks and weights within an answer.",
            "Use --chat-template model",
        )
    turns: list[Sequence[str]] = []
    for user, answer in zip(rest[::2], rest[1::2], strict=True):
        reply = answer["content"].removesuffix(MOSS_FIELDS[-1].marker)
        bodies = (user["content"], answer.get("reasoning_content") or "None", "None", "None", reply)
        turns.append([f"{f.header} {body}{f.marker}\n" for f, body in zip(MOSS_FIELDS, bodies, strict=True)])
    instruction = messages[0]["content"].removesuffix("\n") + "\n" if has_system else ""
    # A question is the first field of its turn, and an answer the other four.
    owners = [index + has_system for question in range(0, len(rest), 2) for index in (question, *[question + 1] * 4)]
    muted = {number for number, index in enumerate(owners) if index in conversation.muted}
    weights = conversation.weights or {}
    by_field = {number: weights[index] for number, index in enumerate(owners) if index in weights}
    return MossConversation(instruction, turns, muted=muted, weights=by_field)


def _commands(text: str) -> list[str]:
    """What cannot be parted stays one command."""
    commands, position = [], 0
    while match := ONE_COMMAND.match(text, position):
        commands.append(match[1])
        position = match.end()
    return [*commands, text[position:].strip()]


def _call(command: str) -> Json:
    match = COMMAND.fullmatch(command)
    name, text = match.groups() if match else ("command", command)
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1]
    return {"type": "function", "function": {"name": name, "arguments": {"text": text}}}


def _one_a_call(results: str, calls: list[str]) -> list[str]:
    """Each result starts by echoing its command. Where they do not, they stay one message."""
    starts = [0]
    for call in calls[1:]:
        starts.append(results.find(f"{call} =>", starts[-1] + 1))
        if starts[-1] < 0:
            return [results]
    return [results[start:end].strip() for start, end in pairwise([*starts, len(results)])]
