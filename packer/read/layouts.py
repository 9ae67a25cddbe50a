"""Recognise a record's layout, each record on its own."""

from typing import Any

from packer.errors import InvalidRecord
from packer.kinds import Conversation, Json, MossConversation, Pretokenized
from packer.read.fields import Fields, plain_key, unpacked, wrong_type
from packer.read.messages import MEDIA, REASONING, add_messages, refuse_media
from packer.read.moss import parse_moss
from packer.read.pretokenized import parse_pretokenized

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
PROMPT = ("instruction", "prompt", "question", "query", "input")
ANSWER = ("output", "completion", "response", "answer")
PREFERENCE = ("rejected", "rejectedresponse", "nonpreferredoutput", "chosen")
LABEL = ("label", "ktotag")
WARNING_SIGNS = frozenset((*PREFERENCE, *LABEL, *MEDIA))


def parse_record(value: Any) -> Conversation | MossConversation | Pretokenized:
    record = Fields(value, "")
    if "inputids" in record.keys:
        return parse_pretokenized(record)
    if not record.keys.keys().isdisjoint(WARNING_SIGNS):
        _refuse_if_not_to_imitate(record)
        refuse_media(record)
    if isinstance(record.get("chat"), dict):
        return parse_moss(record)

    conversation = Conversation([], _tools(record))
    if record.find(*MESSAGES):
        add_messages(conversation, record.items(*MESSAGES), record.path(*MESSAGES))
    elif record.find(*PROMPT) and record.find(*ANSWER):
        _add_prompt_and_answer(conversation, record)
    else:
        keys = ", ".join(list(record.keys.values())[:8]) or "none"
        raise InvalidRecord(
            "unknown_layout",
            f"the record's keys ({keys}) match no layout. packer reads messages, conversations, instruction with "
            "output, prompt with completion, MOSS's chat, and input_ids.",
            "Rename the keys",
        )
    _add_system(conversation, record.text("system", "systemprompt"))
    if len(record.keys) > 1:
        conversation.unread.update(key for key in record.unread() if _may_be_lost(key, record.value[key], conversation))
        if any(record.get(name) in (0, False) for name in ("weight", "loss")):
            conversation.muted.update(range(len(conversation.messages)))
    return conversation


def _may_be_lost(key: str, value: Any, conversation: Conversation) -> bool:
    """Most other keys are notes on the record, and many data sets repeat a message's text under one of these."""
    is_repeat = isinstance(value, str) and any(value in (m["content"] or "") for m in conversation.messages)
    return (
        plain_key(key) in (*MESSAGES, *PROMPT, *ANSWER, *REASONING, "context", "history", "functions") and not is_repeat
    )


def _refuse_if_not_to_imitate(record: Fields) -> None:
    key = record.find(*PREFERENCE)
    if key and not isinstance(record.value[key], bool):
        raise InvalidRecord(
            "not_to_imitate",
            f"the record is a preference pair (it has `{key}`); packer prepares answers to imitate.",
            "Rewrite it with the preferred answer alone",
        )
    if (key := record.find(*LABEL)) and str(record.value[key]).lower() == "false":
        raise InvalidRecord("not_to_imitate", f"`{key}: false` marks the answer as one to avoid.", "Remove the record")


def _tools(record: Fields) -> list[Json] | None:
    name = "tools" if record.get("tools") else "functions"
    tools = [unpacked(tool, record.path(name)) for tool in record.items(name)]
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            raise wrong_type(f"{record.path(name)}[{index}]", tool, "an object")
    # ShareGPT and OpenAI's older `functions` list bare functions; templates expect the wrapper.
    if name == "functions" or not record.find("messages"):
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools or None


def _add_prompt_and_answer(conversation: Conversation, record: Fields) -> None:
    messages = conversation.messages
    for index, pair in enumerate(record.items("history")):
        if not isinstance(pair, list) or [type(text) for text in pair] != [str, str]:
            raise wrong_type(f"{record.path('history')}[{index}]", pair, "a pair of texts")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]

    if isinstance(record.get(*PROMPT), list):
        add_messages(conversation, record.items(*PROMPT), record.path(*PROMPT))
        conversation.muted.update(range(len(messages)))  # answers inside a prompt are context
    else:
        main = plain_key(record.find(*PROMPT) or "")
        others = ("input", "question", "query", "context") if main == "instruction" else ("input", "context")
        texts = [record.text(main), *(record.text(name) for name in others if name != main)]
        messages.append({"role": "user", "content": "\n\n".join(dict.fromkeys(filter(None, texts)))})

    if isinstance(record.get(*ANSWER), list):
        add_messages(conversation, record.items(*ANSWER), record.path(*ANSWER))
    else:
        messages.append({"role": "assistant", "content": record.text(*ANSWER)})
        if reasoning := record.text(*REASONING):
            messages[-1]["reasoning_content"] = reasoning


def _add_system(conversation: Conversation, text: str | None) -> None:
    system = {"role": "system", "content": text}
    if text and conversation.messages[:1] != [system]:
        conversation.messages.insert(0, system)
        conversation.muted = {index + 1 for index in conversation.muted}
