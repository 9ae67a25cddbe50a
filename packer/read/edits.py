"""The changes that flags make to a record: --strip, --system and --train-on dialogue."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packer.model import Conversation, Json, MessageWeights, MossConversation, WeightedText
from packer.read.moss import strip_moss
from packer.tags import is_result, thought_end


def _block(tag: str) -> str:
    """From a tag to its closing one. The search stops at the next opening tag, so that it takes linear time."""
    return rf"<{tag}>(?!\s*</{tag}>)(?:(?!<{tag}>).)*?</{tag}>\s*"


TOOL_MARKUP = {
    "system": re.compile(_block("tools"), re.DOTALL),
    "user": re.compile(_block("tool_response"), re.DOTALL),
    "assistant": re.compile("|".join(map(_block, ("tool_call", "function_call", "tool_response"))), re.DOTALL),
}


@dataclass(slots=True)
class Entry:
    """A message with its weights, which must move with it."""

    message: Json
    muted: bool
    weights: MessageWeights | None
    weighted_text: list[WeightedText]

    def cut_thought(self) -> bool:
        text = self.message["content"] or ""
        # Beside a field of reasoning, a closing tag alone is a stray one.
        end = 0 if self.message.get("reasoning_content") and not text.lstrip().startswith("<") else thought_end(text)
        return self._cut([(0, len(text) - len(text[end:].lstrip()))] if end else [])

    def cut_tools(self) -> bool:
        matches = TOOL_MARKUP[self.message["role"]].finditer(self.message["content"] or "")
        return self._cut([match.span() for match in matches])

    def _cut(self, cuts: list[tuple[int, int]]) -> bool:
        """Take these ranges out of the text, and say whether there were any."""
        if not cuts:
            return False
        text = self.message["content"]
        starts, ends = [0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(text)]
        rest = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
        rest = rest.rstrip() if cuts[-1][1] == len(text) else rest

        def moved(position: int) -> int:
            return min(position - sum(min(end, position) - start for start, end in cuts if start < position), len(rest))

        parts = [WeightedText(moved(start), moved(end), weight) for start, end, weight in self.weighted_text]
        self.weighted_text = [part for part in parts if part.start < part.end]
        self.message = {**self.message, "content": rest}
        return True

    def drop(self, key: str) -> bool:
        if key not in self.message:
            return False
        self.message = dict(self.message)
        return bool(self.message.pop(key))

    def append(self, later: "Entry") -> None:
        """Join two answers, or two questions, that only a call and its result had parted."""
        text = self.message["content"] + "\n\n" if self.message["content"] and later.message["content"] else ""
        text = text or self.message["content"]
        for start, end, weight in later.weighted_text:
            self.weighted_text.append(WeightedText(start + len(text), end + len(text), weight))
        thoughts = [entry.message.get("reasoning_content") for entry in (self, later)]
        self.message = {**self.message, "content": text + later.message["content"]}
        if any(thoughts):
            self.message["reasoning_content"] = "\n\n".join(filter(None, thoughts))


def edited(
    content: Conversation | MossConversation, strip: Sequence[str], system: str | None, findings: set[str]
) -> Conversation | MossConversation:
    if strip and isinstance(content, Conversation):
        content = _strip_conversation(content, strip, findings)
    elif strip and isinstance(content, MossConversation):
        content = strip_moss(content, strip, findings)
    if system:
        _add_system(content, system, findings)
    return content


def loses_last_answer(content: Conversation | MossConversation, strip: Sequence[str]) -> bool:
    if isinstance(content, MossConversation):  # its reply always stays
        return False
    answers = [message for message in content.messages if message["role"] == "assistant"]
    return bool(answers) and not _strip_conversation(Conversation(answers[-1:]), strip, set()).messages


def results_in_questions(conversation: Conversation) -> set[int]:
    messages = conversation.messages
    return {index for index, message in enumerate(messages) if message["role"] == "user" and is_result(messages, index)}


def _strip_conversation(conversation: Conversation, kinds: Sequence[str], findings: set[str]) -> Conversation:
    entries: list[Entry] = []
    follows_a_gap = False  # whether a call or a result stood after the last entry
    weights, weighted_text = conversation.weights or {}, conversation.weighted_text or {}
    for index, message in enumerate(conversation.messages):
        entry = Entry(message, index in conversation.muted, weights.get(index), list(weighted_text.get(index, ())))
        role = message["role"]
        lost_reasoning = lost_tools = False
        if "reasoning" in kinds and role == "assistant":
            lost_reasoning = entry.cut_thought() | entry.drop("reasoning_content")
        if "tools" in kinds:
            lost_tools = role == "tool" or entry.drop("tool_calls") | entry.cut_tools()
        if lost_reasoning:
            findings.add("changed:reasoning_stripped")
        if lost_tools:
            findings.add("changed:tools_stripped")
            entry.message = {**entry.message, "content": "" if role == "tool" else entry.message["content"] or ""}

        holds_something = any(entry.message.get(key) for key in ("content", "reasoning_content", "tool_calls"))
        if (lost_reasoning or lost_tools) and not holds_something:
            follows_a_gap |= lost_tools
            continue
        earlier = entries[-1] if entries and follows_a_gap else None
        may_join = earlier and role in ("user", "assistant") and earlier.message["role"] == role
        if earlier and may_join and (earlier.muted, earlier.weights) == (entry.muted, entry.weights):
            earlier.append(entry)
        else:
            entries.append(entry)
        follows_a_gap = lost_tools

    if "tools" in kinds:
        findings.discard("odd:result_without_call")
        if conversation.tools:
            findings.add("changed:tools_stripped")
    return replace(
        conversation,
        messages=[entry.message for entry in entries],
        tools=None if "tools" in kinds else conversation.tools,
        muted={index for index, entry in enumerate(entries) if entry.muted},
        weights={index: it.weights for index, it in enumerate(entries) if it.weights} or None,
        weighted_text={index: it.weighted_text for index, it in enumerate(entries) if it.weighted_text} or None,
    )


def _add_system(content: Conversation | MossConversation, text: str, findings: set[str]) -> None:
    """An empty system message counts as none."""
    if isinstance(content, MossConversation):
        if content.instruction:
            return
        content.instruction = text.removesuffix("\n") + "\n"
    elif any(message["role"] == "system" and message["content"] for message in content.messages):
        return
    elif content.messages and content.messages[0]["role"] == "system":
        content.messages[0] = {"role": "system", "content": text}
    else:
        content.messages.insert(0, {"role": "system", "content": text})
        content.muted = {index + 1 for index in content.muted}
        content.weights = content.weights and {index + 1: its for index, its in content.weights.items()}
        content.weighted_text = content.weighted_text and {at + 1: its for at, its in content.weighted_text.items()}
    findings.add("changed:system_added")
