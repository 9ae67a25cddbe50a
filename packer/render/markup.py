"""Compare a template's markup in whole units, so that `<think>` and `<tool_call>` have nothing in common."""

import re
from collections.abc import Iterable

from packer.render.spellings import any_of

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class Markup:
    def __init__(self, added_tokens: Iterable[str]) -> None:
        tokens = any_of(token for token in added_tokens if not token.isspace() and not re.fullmatch(TAG, token))
        self.tag = re.compile(f"{TAG}|{tokens.pattern}")
        self.unit = re.compile(rf"{self.tag.pattern}|\w+|.", re.DOTALL)

    def common(self, prefix: str, text: str, start: int = 0) -> int:
        """How many characters of `prefix` the text has at `start`."""
        if text.startswith(prefix, start):
            return len(prefix)
        size = 0
        for ours, theirs in zip(self.unit.finditer(prefix), self.unit.finditer(text, start), strict=False):
            if ours[0] != theirs[0]:
                break
            size = ours.end()
        return size

    def solid_units(self, text: str) -> list[str]:
        return [unit for unit in self.unit.findall(text) if not unit.isspace()]

    def leading_tag(self, text: str) -> str:
        match = self.tag.match(text.lstrip())
        return match[0] if match else ""
