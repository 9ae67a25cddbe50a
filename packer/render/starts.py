"""Where an answer starts: where the text leaves the generation prompt."""

import re

from packer.kinds import Json
from packer.render.dialect import ANSWER, QUESTION, Dialect, probe
from packer.render.markup import Markup
from packer.render.rendering import Rendering, Run, Uncertain
from packer.render.sandbox import Sandbox

NO_DIGITS = str.maketrans("123456789", "000000000")


class Starts:
    def __init__(self, sandbox: Sandbox, dialect: Dialect, markup: Markup, cues: re.Pattern[str]) -> None:
        """`cues` matches the text that the template looks for in messages, such as `/no_think`."""
        self.markup, self.cues = markup, cues
        prompt, bare = (probe(sandbox, dialect, [QUESTION], prompt=asked) for asked in (True, False))
        self.header = prompt[markup.common(bare, prompt) :].lstrip()
        history = probe(sandbox, dialect, [QUESTION, ANSWER, QUESTION, ANSWER]).partition(ANSWER["content"])[0]
        asked, written = (text.partition(QUESTION["content"])[2] for text in (prompt, history))
        shared = markup.common(asked, written)
        # A template that has no generation prompt still has a header, which its users write themselves.
        self.implied = "" if self.header or not written[shared:].strip() else written[shared:]
        self.header = self.header or self.implied.lstrip()
        # The header less what it prefills.
        self.role_header = self.header[: len(self.header) - len(asked) + shared].rstrip()
        # A generation prompt for every message would take quadratic time. Equal markup and cues have equal prompts.
        self.known: dict[tuple, tuple[int, str]] = {}
        self.prefills: tuple[str, ...] = ()  # how a text starts that the generation prompt may reach into

    def cues_before(self, messages: list[Json]) -> list[tuple]:
        """For each message: the cues in all that it answers, and those in the latest question."""
        found: list[tuple] = []
        earlier = latest = frozenset[str]()
        for message in messages:
            found.append((earlier, latest))
            if message["role"] in ("system", "user"):
                latest = frozenset(self.cues.findall(message["content"]))
                earlier |= latest
        return found

    def start(self, rendering: Rendering, run: Run, floor: int, cues: tuple) -> int:
        text, limit = rendering.text, rendering.start_of(run.first)
        floor = max(floor, rendering.end_of(run.first - 1))
        previous = rendering.messages[run.message - 1] if run.message else {}
        gap, calls = text[floor:limit], rendering.messages[run.message].get("tool_calls", [])
        for call_id in filter(None, [previous.get("tool_call_id"), *(call.get("id") for call in calls[:1])]):
            gap = gap.replace(call_id, "0" * len(call_id))
        key = (previous.get("role"), gap.translate(NO_DIGITS), cues, not rendering.marked.tools, run.first == run.after)
        if key not in self.known:
            start, prefill = self._leave_prompt(rendering, run, floor, limit)
            self.known[key] = (limit - start, prefill)
            self.prefills = tuple({*self.prefills, *prefill[:1]})
        distance, prefill = self.known[key]
        own_text = text[limit : rendering.end_of(run.first)] if run.after > run.first else ""
        return limit - distance + self.markup.common(prefill, own_text)

    def _leave_prompt(self, rendering: Rendering, run: Run, floor: int, limit: int) -> tuple[int, str]:
        """Where the markup before a message leaves the prompt, and what the prompt holds past the markup."""
        common, text = self.markup.common, rendering.text[:limit]
        base = rendering.end_of(run.first - 1)
        prompt, bare = (rendering.tail(run.message, run.first - 1, asked) for asked in (True, False))
        if prompt is None or bare is None:
            prompt, closing, header, closes = "", "", self.header, False
        else:
            prompt += self.implied
            header = prompt[common(bare, prompt) :].lstrip()
            closing = prompt.removesuffix(header)
            closes = text.startswith(closing.rstrip(), base)
        # The markup before may differ when it is the last, as a default system message does. Then go by the header.
        found = text.rfind(self.role_header, floor) if self.role_header and header.startswith(self.role_header) else -1
        if found >= 0 and (not closes or common(header, text, found) > common(prompt, text, base) - len(closing)):
            base, prompt = found, header
        elif not closes:
            if not self._goes_on_from_an_answer(rendering, run):
                raise Uncertain
            return floor, ""
        size = common(prompt, text, base)
        return max(floor, base + size), prompt[size:] if base + size == limit else ""

    def _goes_on_from_an_answer(self, rendering: Rendering, run: Run) -> bool:
        """With no other message between, not even an empty one."""
        if not run.message or not run.first:
            return False
        previous = rendering.messages[run.message - 1]
        follows_text = rendering.role(rendering.origin(run.first - 1).message) == "assistant"
        return previous["role"] == "assistant" or (follows_text and bool(previous["content"].strip()))
