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


class Marked:
    """Messages and tools with marks. White space stays outside the marks, since templates trim it."""

    def __init__(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        rendering: str,
        spelled: re.Pattern[str],
        cut_at: dict[str, re.Pattern[str]],
    ) -> None:
        """`cut_at` gives, by role, the tags to leave outside the marks because the template acts on them."""
        # No letters, so that no change of case or JSON escape alters it.
        self.mark = "@8472^"
        number = 8472
        while self.mark in rendering:
            number = number * 7919 + len(rendering)
            self.mark = f"@{number}^"
        self.spelled = spelled
        self.origins: list[Origin] = []
        self.messages = [self._message(index, m, cut_at.get(m["role"])) for index, m in enumerate(messages)]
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

    def _message(self, index: int, message: Json, cut_at: re.Pattern[str] | None) -> Json:
        message = dict(message)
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
        return {**call, "function": function}

    def _wrap(self, index: int, kind: str, text: str) -> str:
        core = text.strip()
        if not core:
            return text
        start, mark = len(text) - len(text.lstrip()), self.mark
        self.origins.append(Origin(index, kind, core))
        return f"{text[:start]}{mark}{len(self.origins) - 1}{mark}{core}{mark}{mark}{text[start + len(core) :]}"

    def _spellings(self, index: int, value: Any) -> Any:
        """In arguments and tools, mark only what could be taken for the template's own markup."""

        def marked(value: Any) -> Any:
            if isinstance(value, str):
                return self.spelled.sub(lambda match: self._wrap(index, SPELLED, match[0]), value)
            if isinstance(value, dict):
                return {marked(key): marked(item) for key, item in value.items()}
            return [marked(item) for item in value] if isinstance(value, list) else value

        return marked(value) if value and self.spelled.search(json.dumps(value, ensure_ascii=False)) else value
