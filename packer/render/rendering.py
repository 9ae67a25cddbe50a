"""A rendering, with the places of the messages' texts in it."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from packer.kinds import Json
from packer.render.dialect import Dialect
from packer.render.marks import IN_TOOLS, NAME, Anchor, Marked, Origin
from packer.render.sandbox import Sandbox, TemplateRefused


class Uncertain(Exception):
    """An answer cannot be told from the text around it."""


class Run(NamedTuple):
    """Anchors of one message with none of another between them. An empty message may have an empty run."""

    message: int
    first: int
    after: int


@dataclass
class Rendering:
    text: str
    messages: list[Json]
    marked: Marked
    anchors: list[Anchor]
    sandbox: Sandbox
    dialect: Dialect
    appended: str = ""

    def origin(self, anchor: int) -> Origin:
        return self.marked.origins[self.anchors[anchor].origin]

    def role(self, message: int) -> str:
        return "system" if message == IN_TOOLS else self.messages[message]["role"]

    def start_of(self, anchor: int) -> int:
        return self.anchors[anchor].start if anchor < len(self.anchors) else len(self.text)

    def end_of(self, anchor: int) -> int:
        return self.anchors[anchor].end if anchor >= 0 else 0

    def tail(self, count: int, anchor: int, prompt: bool) -> str | None:
        """What follows an anchor when only the first `count` messages are rendered, if that can be told."""
        messages = self.dialect.shape(self.marked.messages[:count])
        try:
            read = self.marked.read(self.sandbox.render(messages, self.marked.tools, prompt)) if count else None
        except TemplateRefused:
            return None
        if read is None or anchor < 0:
            return read and read[0]
        text, anchors = read
        ends = [found.end for found in anchors if found.origin == self.anchors[anchor].origin]
        return text[ends[0 if self.origin(anchor).kind == NAME else -1] :] if ends else None

    def answer_runs(self) -> list[Run]:
        owners = [self.marked.origins[anchor.origin].message for anchor in self.anchors]
        runs, position = [], 0
        for message, group in groupby(owners):
            runs.append(Run(message, position, position := position + len(list(group))))
        # System text may stand anywhere, so it says nothing of where an empty message stands.
        ordered = [run for run in runs if self.role(run.message) != "system"]
        messages, anchored = [run.message for run in ordered], set(owners)
        for index in range(len(self.messages)):
            if self.role(index) == "assistant" and index not in anchored:
                following = bisect_left(messages, index)
                position = ordered[following].first if following < len(ordered) else len(owners)
                while position and owners[position - 1] > index:
                    position -= 1
                runs.append(Run(index, position, position))
        runs.sort(key=lambda run: (run.first, run.after, run.message))
        return [run for run in runs if self.role(run.message) == "assistant"]
