"""Which message wrote which text of a rendering.

Each text is put between two marks, and the messages are rendered again. If that rendering, less its marks, equals the
true one, then the marks changed nothing and show where each text went.
"""

import json
import re
from typing import Any, NamedTuple

from packer.kinds import Json

TEXT, REASONING, NAME, SPELLED = "content", "reasoning_content", "name", "spelled"
IN_TOOLS = -1


class Origin(NamedTuple):
    message: int
    kind: str
    text: str


class Anchor(NamedTuple):
    start: int
    end: int
    origin: int  # index into Marked.origins


class Way(NamedTuple):
    """One way to set the marks. Which of them a template is blind to depends on what it does with the text."""

    cut_at: dict[str, re.Pattern[str]]  # by role, the tags to leave outside the marks
    empty: bool = False  # whether an empty question or result gets marks
    alike: bool = False  # whether equal questions get equal marks


class Marked:
    """Messages and tools with marks. White space stays outside the marks, since templates trim it."""

    def __init__(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        rendering: str,
        spelled: re.Pattern[str],
        way: Way,
    ) -> None:
        # No letters, so that no change of case or JSON escape alters it.
        self.mark = "@8472^"
        number = 8472
        while self.mark in rendering:
            number = number * 7919 + len(rendering)
            self.mark = f"@{number}^"
        self.spelled = spelled
        self.origins: list[Origin] = []
        self.messages: list[Json] = []
        questions: dict[str, Json] = {}
        for index, message in enumerate(messages):
            if way.alike and message["role"] == "user":
                key = repr(message)
                self.messages.append(
                    questions.get(key) or questions.setdefault(key, self._message(index, message, way))
                )
            else:
                self.messages.append(self._message(index, message, way))
        self.tools = self._spellings(IN_TOOLS, tools)

    def read(self, marked_rendering: str) -> tuple[str, list[Anchor]] | None:
        """The text without marks and where the marks stood, or None if the template parted a pair."""
        parts = marked_rendering.split(self.mark)
        if len(parts) % 4 != 1:
            return None
        anchors, position = [], 0
        for index in range(0, len(parts) - 1, 4):
            before, number, text, closing = parts[index : index + 4]
            if closing or not number.isdecimal() or int(number) >= len(self.origins):
                return None
            start = position + len(before)
            position = start + len(text)
            anchors.append(Anchor(start, position, int(number)))
        return "".join(parts[::2]), anchors

    def _message(self, index: int, message: Json, way: Way) -> Json:
        message, cut_at = dict(message), way.cut_at.get(message["role"])
        for key in message.keys() & {"name", "tool_call_id"}:
            message[key] = self._spellings(index, message[key])
        if way.empty and message["role"] in ("user", "tool") and not message["content"].strip():
            return {**message, "content": self._pair(index, TEXT, "") + message["content"]}
        for kind in (REASONING, TEXT):
            if message.get(kind):
                parts = re.split(f"({cut_at.pattern})", message[kind]) if cut_at else [message[kind]]
                for n in range(0, len(parts), 2):
                    # Templates part an answer at a tag to tell its reasoning from its reply.
                    is_reasoning = message["role"] == "assistant" and n + 1 < len(parts)
                    parts[n] = self._wrap(index, REASONING if is_reasoning else kind, parts[n])
                message[kind] = "".join(parts)
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return message

    def _call(self, index: int, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        function = {"name": self._wrap(index, NAME, name), "arguments": self._spellings(index, arguments)}
        return {**call, "function": function} | ({"id": self._spellings(index, call["id"])} if "id" in call else {})

    def _wrap(self, index: int, kind: str, text: str) -> str:
        core = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        return text[:start] + self._pair(index, kind, core) + text[start + len(core) :]

    def _pair(self, index: int, kind: str, core: str) -> str:
        self.origins.append(Origin(index, kind, core))
        return f"{self.mark}{len(self.origins) - 1}{self.mark}{core}{self.mark}{self.mark}"

    def _spellings(self, index: int, value: Any) -> Any:
        """In names, arguments and tools, mark only what could be taken for the template's own markup."""

        def marked(value: Any) -> Any:
            if isinstance(value, str):
                return self.spelled.sub(lambda match: self._wrap(index, SPELLED, match[0]), value)
            if isinstance(value, dict):
                return {marked(key): marked(item) for key, item in value.items()}
            return [marked(item) for item in value] if isinstance(value, list) else value

        return marked(value) if value and self.spelled.search(json.dumps(value, ensure_ascii=False)) else value
