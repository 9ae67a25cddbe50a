"""The changes that flags make to a record: --strip, --system and --train-on dialogue."""

import re
from collections.abc import Sequence
from dataclasses import replace

from packer.errors import InvalidRecord
from packer.model import Conversation, Json, MossConversation
from packer.read.moss import strip_moss
from packer.tags import is_result, thought_end

# From a tag to its closing one. The search stops at the next opening tag, so that it takes linear time.
BLOCK = r"<({})>(?!\s*</\1>)(?:(?!<\1>).)*?</\1>\s*"
TOOL_TAGS = {"system": "tools", "user": "tool_response", "assistant": "tool_call|function_call|tool_response"}
TOOL_MARKUP = {role: re.compile(BLOCK.format(tags), re.DOTALL) for role, tags in TOOL_TAGS.items()}


def edited(
    content: Conversation | MossConversation, strip: Sequence[str], system: str | None, findings: set[str]
) -> Conversation | MossConversation:
    """An empty system message counts as none."""
    if isinstance(content, MossConversation):
        content = strip_moss(content, strip, findings) if strip else content
        if system and not content.instruction:
            findings.add("changed:system_added")
            content.instruction = system.removesuffix("\n") + "\n"
        return content
    content = _stripped(content, strip, findings) if strip else content
    messages = content.messages
    if not system or any(message["role"] == "system" and message["content"] for message in messages):
        return content
    findings.add("changed:system_added")
    has_empty_one = bool(messages) and messages[0]["role"] == "system"
    messages = [{"role": "system", "content": system}, *messages[has_empty_one:]]
    return _with_messages(content, dict(enumerate(messages, 0 if has_empty_one else -1)))


def loses_last_answer(content: Conversation | MossConversation, strip: Sequence[str]) -> bool:
    if isinstance(content, MossConversation):  # its reply always stays
        return False
    answers = [message for message in content.messages if message["role"] == "assistant"]
    return bool(answers) and not _stripped(Conversation(answers[-1:]), strip, set()).messages


def results_in_questions(conversation: Conversation) -> set[int]:
    messages = conversation.messages
    return {index for index, message in enumerate(messages) if message["role"] == "user" and is_result(messages, index)}


def _stripped(conversation: Conversation, kinds: Sequence[str], findings: set[str]) -> Conversation:
    kept: dict[int, Json] = {}  # by the index that each had
    follows_a_gap = False  # whether a call or a result stood after the last one kept
    for index, given in enumerate(conversation.messages):
        unreasoned = _without_reasoning(given) if "reasoning" in kinds else given
        message = _without_tools(unreasoned) if "tools" in kinds else unreasoned
        if unreasoned is not given:
            findings.add("changed:reasoning_stripped")
        if lost_tools := message is not unreasoned:
            findings.add("changed:tools_stripped")
        if message is not given and not any(map(message.get, ("content", "reasoning_content", "tool_calls"))):
            follows_a_gap |= lost_tools
            continue
        place = index
        if follows_a_gap and kept and _are_alike(conversation, last := next(reversed(kept)), index):
            place, message = last, _joined(kept[last], message)
        if index in (conversation.weighted_text or ()) and (place != index or message["content"] != given["content"]):
            detail = f"--strip would move the text of messages[{index}], whose parts differ in their loss."
            raise InvalidRecord("malformed", detail, "Give that message one switch, or strip the data itself")
        kept[place], follows_a_gap = message, lost_tools
    conversation = _with_messages(conversation, kept)
    if "tools" in kinds:
        findings.discard("odd:result_without_call")
        if conversation.tools:
            findings.add("changed:tools_stripped")
        conversation.tools = None
    return conversation


def _without_reasoning(message: Json) -> Json:
    """The message itself, if it has none."""
    if message["role"] != "assistant":
        return message
    text, thought = message["content"] or "", message.get("reasoning_content")
    # Beside a field of reasoning, a closing tag alone is a stray one.
    end = 0 if thought and not text.lstrip().startswith("<") else thought_end(text)
    if not (end or thought):
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": text[end:].lstrip()} if end else rest


def _without_tools(message: Json) -> Json:
    """The message itself, if it has none."""
    if message["role"] == "tool":
        return {"role": "tool", "content": ""}
    texts = TOOL_MARKUP[message["role"]].split(message["content"] or "")[::2]
    if len(texts) == 1 and "tool_calls" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "".join(texts) if texts[-1] else "".join(texts).rstrip()}


def _are_alike(conversation: Conversation, one: int, other: int) -> bool:
    """Whether these are two answers, or two questions, with the same loss."""
    messages, muted, weights = conversation.messages, conversation.muted, conversation.weights or {}
    has_same_loss = (one in muted, weights.get(one)) == (other in muted, weights.get(other))
    return has_same_loss and messages[one]["role"] == messages[other]["role"] != "system"


def _joined(earlier: Json, later: Json) -> Json:
    keys = ("content", "reasoning_content")
    texts = {key: "\n\n".join(filter(None, (earlier.get(key), later.get(key)))) for key in keys}
    return earlier | {key: text for key, text in texts.items() if text}


def _with_messages(conversation: Conversation, messages: dict[int, Json]) -> Conversation:
    """Each message is given by the index that it had, so that its loss moves with it."""
    moved = {old: new for new, old in enumerate(messages)}
    weights, parts = conversation.weights or {}, conversation.weighted_text or {}
    return replace(
        conversation,
        messages=list(messages.values()),
        muted={moved[old] for old in conversation.muted if old in moved},
        weights={moved[old]: its for old, its in weights.items() if old in moved} or None,
        weighted_text={moved[old]: its for old, its in parts.items() if old in moved} or None,
    )
