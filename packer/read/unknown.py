"""Records in no known layout. The error says what one seems to be, and lists the fields that could be read.

It advises --column only where the fields' names leave no doubt, since `packer init` follows that advice.
"""

import re
from typing import Any

from packer.errors import InvalidRecord
from packer.read.columns import LIKE_OPTIONS
from packer.read.fields import Fields, column_flag, keys_of, wrong_type
from packer.read.keys import ANSWER, CONTENT, MESSAGES, PROMPT, ROLE, ROLE_OF, plain_key
from packer.read.messages import are_turns, as_message_list
from packer.read.unread import is_prose, within

# The names that leave no doubt, at the top of a record or in its metadata.
COLUMN_OF = {
    **dict.fromkeys(("q", "question", "problem", "prompt", "instruction", "query", "input", "问题"), "prompt"),
    **dict.fromkeys((*ANSWER, "a", "resp", "reply", "solution", "gold", "best", "答案", "回答"), "completion"),
    **dict.fromkeys((*MESSAGES, "data", "turns", "utterances"), "messages"),
    "content": "text",
}
IN_METADATA = re.compile(r"^meta(data)?\.")
LIKE_A_PROMPT = re.compile(r"\bq\b|quest|prompt|instruct|problem|query|input|human|\bsrc|frage|pregunta|问")
LIKE_A_REMARK = re.compile(r"(^|[._ ])(id|type|source|category|tag|model|lang|language|url|date)s?$")
RAW_CHAT = re.compile(r"\s*(SYSTEM|USER): ")
CONVERSATION_IDS = ("conversationid", "convid", "dialogid", "dialogueid", "chatid", "threadid", "messagetreeid")
GATHER = 'Gather the messages of each conversation, in order, into one record: {"messages": [...]}'


def refuse_single_message(record: Fields) -> None:
    """Its text must not pass for a document, nor its role for a prompt."""
    role = record.peek(*ROLE, "author", "sender")
    if isinstance(role, str) and plain_key(role) in ROLE_OF and record.find(*CONTENT, "utterance"):
        detail = f"the record is a single message, of role {role}; a record must hold a whole conversation."
        raise InvalidRecord("unknown_layout", detail, GATHER)


def require_one_conversation(entries: list) -> None:
    """Of a record that is a list. Whole records, or a table with a message in each row, must not pass for turns."""
    if entries and isinstance(entries[0], list):
        return
    if not (entries and isinstance(entries[0], dict) and Fields(entries[0]).find(*ROLE, "parts", "type")):
        raise wrong_type("the record", entries, "an object or a list of messages")
    key = Fields(entries[0]).find(*CONVERSATION_IDS)
    if len(ids := {str(entry[key]) for entry in entries if isinstance(entry, dict) and key in entry}) > 1:
        detail = f"the list holds single messages of {len(ids):,} conversations, by their `{key}`."
        raise InvalidRecord("unknown_layout", detail, GATHER)


def refuse_raw_chat(path: str, value: Any) -> None:
    if isinstance(value, str) and RAW_CHAT.match(value) and "ASSISTANT: " in value:
        detail = f"`{path}` is a whole chat in one text, with USER: and ASSISTANT:, as in Glaive's raw data."
        raise InvalidRecord("unknown_layout", detail, "Use a copy of the data in ShareGPT's layout, or cut it into one")


def unknown_layout(record: Fields, named: set[str]) -> InvalidRecord:
    """`named` are the names that --column has given already."""
    has_steps = record.find("completions", "steps") or isinstance(record.peek("label"), dict)
    if (has_steps and record.find("labels", "label")) or " ки" in str(record.peek("input")):  # Math-Shepherd's mark
        detail = "the record is step-wise reward data: it labels each step of an answer as right or wrong."
        way_out = "Keep the records whose steps are all right, and join the steps of each into one `completion`"
        return InvalidRecord("not_to_imitate", detail, way_out)
    for key, value in record.value.items():
        refuse_raw_chat(key, value)
        if value is None and plain_key(key) in ANSWER and record.find(*PROMPT):
            return InvalidRecord("malformed", f"`{key}` is null or NaN, so the record has no answer.")
    lacking = sorted({"prompt", "completion"} - named)
    wanted = [lacking, ["messages"], ["text"]] if len(lacking) == 2 else [lacking]
    detail = f"the record's keys ({keys_of(record)}) match no layout."
    way_out = "Name what to read with --column NAME=FIELD, where NAME is prompt, completion, messages or text. "
    return _with_advice(detail, way_out + "Give each sample a record of its own", _candidates(record), wanted)


def possible_prompts(record: Fields, common_start: str) -> dict[str, Any]:
    """The unread fields that may be the question of a pair, if the common start of its answers lacks their text."""
    return {
        path: value
        for path, value in _candidates(record).items()
        if (LIKE_A_PROMPT.search(path.lower()) or _is_content(path, value))
        and not re.search("chosen|rejected|preferred", path.lower())
        and str(value).strip() not in common_start
    }


def missing_prompt(record: Fields, common_start: str = "") -> InvalidRecord:
    detail = f"none of the pair's keys ({keys_of(record)}) is a prompt that packer knows."
    way_out = "Name it with --column prompt=FIELD"
    if common_start:
        way_out += ". If each answer holds its question, pass --keep for the other fields"
    candidates = possible_prompts(record, common_start)
    return _with_advice(detail, way_out, candidates, [["prompt"]] if len(candidates) == 1 else [])


def _candidates(record: Fields) -> dict[str, Any]:
    """The unread texts and lists, by their paths as --column takes them."""
    return {
        path: value
        for fields, key in record.all_unread()
        for path, _, value in within(fields.prefix + key, key, fields.value[key])
        if isinstance(value, str | list) and value and (is_prose(str(value)) or not LIKE_A_REMARK.search(path.lower()))
    }


def _with_advice(detail: str, way_out: str, candidates: dict[str, Any], wanted: list[list[str]]) -> InvalidRecord:
    """The columns must be one of the sorted lists that are `wanted`, and may leave no content over."""
    columns = {path: _column_for(path, value) for path, value in candidates.items()}
    is_all_read = all(name or not _is_content(path, candidates[path]) for path, name in columns.items())
    if is_all_read and sorted(filter(None, columns.values())) in wanted:
        flags = " ".join(column_flag(name, path) for path, name in columns.items() if name)
        return InvalidRecord("unknown_layout", f"{detail} Try {flags} if that is what the fields hold.", way_out, flags)
    if candidates:
        detail += f" The candidates are {', '.join(list(candidates)[:12])}."
    return InvalidRecord("unknown_layout", detail, way_out)


def _column_for(path: str, value: Any) -> str | None:
    name = COLUMN_OF.get(IN_METADATA.sub("", plain_key(path)))
    if not name and LIKE_A_PROMPT.search(path.lower().rpartition(".")[2]):
        name = "prompt"
    if name != "messages":
        return name if isinstance(value, str) else None
    messages = as_message_list(value) or []
    is_finished = len(messages) > 1 and not any(one in ("user", "human") for one in messages[-1].values())
    return name if is_finished or are_turns(value) else None


def _is_content(path: str, value: Any) -> bool:
    is_option = any(LIKE_OPTIONS.fullmatch(plain_key(step)) for step in path.split("."))
    return is_option or (is_prose(value) if isinstance(value, str) else isinstance(value[0], str | list | dict))
