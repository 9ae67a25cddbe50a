"""Conversations to drafts: by replay where every gap of the rendering is known, and else by the full path.

What is remembered here saves time, and must not move a mask. So the full path checks a sample of the replays.
"""

import json
from functools import lru_cache

from packer.errors import InvalidRecord
from packer.model import Conversation, Draft, Json, TokenizerFacts
from packer.options import SpecialText
from packer.render.places import Places, Searcher
from packer.render.replay import Replay
from packer.render.sandbox import MAX_STEPS, Steps
from packer.render.spellings import Cutter
from packer.render.template import Template
from packer.render.written import mentions_in, require_mentions_kept

CHECKED_EVERY = 256
MANY_MESSAGES = 64  # past these, it pays to learn the length of a record before any prompt is rendered
RENDERINGS_A_MESSAGE = 8  # the full path takes no more


class ReplayFailed(Exception):
    """A replay differs from the full path, so the whole run is done again on that."""


class Drafter:
    def __init__(self, template: Template, cutter: Cutter, replays: bool) -> None:
        self.template, self._cutter, self._replays = template, cutter, replays
        self._searcher, self._replay = Searcher(template), Replay(template, cutter)
        self.until_check = 0

    def draft(self, conversation: Conversation, may_be_rough: bool) -> Draft:
        """A rough draft only tells the length, and saves work on a long conversation or one that mentions a tag."""
        template, steps = self.template, Steps()
        mentioned = mentions_in(conversation)
        if mentioned and not may_be_rough:
            require_mentions_kept(conversation, mentioned, template)
        conversation = template.adapt(conversation)
        text, count = template.true_text(conversation, steps), len(conversation.messages)

        rough = may_be_rough and (bool(mentioned) or (template.prompt.reads_details and count > MANY_MESSAGES))
        # Whether a record is within the limit must not depend on the path that it takes.
        is_near_limit = (MAX_STEPS - steps.left) * count * RENDERINGS_A_MESSAGE > MAX_STEPS
        is_unusual = rough or mentioned or is_near_limit or conversation.weighted_text or conversation.documents
        places = self._searcher.places(conversation, text) if self._replays and not is_unusual else None
        if not places or not (keys := self._keys(conversation, text, places)):
            return template.draft(conversation, text, steps, self._cutter, rough).draft

        replayed = self._replay.draft(conversation, text, places, keys)
        self.until_check -= 1
        if replayed and self.until_check > 0:
            return replayed
        try:
            draft, said, appended = template.draft(conversation, text, steps, self._cutter)
        except InvalidRecord:
            if replayed:
                raise ReplayFailed from None
            raise
        if replayed:
            self.until_check = CHECKED_EVERY
        elif said:
            self._replay.learn(places, keys, draft, said, appended)
            replayed = self._replay.draft(conversation, text, places, keys)  # the gaps that were known must hold too
        if replayed and all_of(replayed) != all_of(draft):
            raise ReplayFailed
        return draft

    def _keys(self, conversation: Conversation, text: str, places: Places) -> list | None:
        """For each gap, the kind of text that follows it. Before an answer, also what its prompt can depend on."""
        keys: list = [*places.kinds, None]
        if self.template.prompt.is_fixed:
            return keys
        met: dict[str, bool] = {}  # the roles so far
        message, position, opens_message = 0, 0, True
        for number, kind in enumerate(places.kinds):
            if opens_message and message and kind.role == "assistant":
                keys[number] = (kind, bool(conversation.tools), *met)
                if self.template.prompt.reads_details:
                    prompt = self.template.prompt_for(conversation, message)
                    if not prompt.startswith(text[:position]):
                        return None
                    keys[number] = (kind, prompt[position:])
            met[kind.role] = True
            position += len(places.gaps[number]) + len(places.texts[number])
            message, opens_message = message + kind.ends_message, kind.ends_message
        return keys


def all_of(draft: Draft) -> tuple:
    """What decides the sample: the text, and all that its mask is made from."""
    outline = draft.outline
    spans = (list(draft.sizes), outline.roles.tolist(), outline.messages.tolist())
    answers = (outline.turn_ends.tolist(), outline.answer_ends, outline.lost_reasoning, outline.empty_thoughts)
    return "".join(map(str, draft.pieces)), spans, answers, sorted(outline.warnings.tolist()), len(outline.faults)


class ChatRenderer:
    """Picks the template and the variables that a conversation asks for."""

    def __init__(
        self,
        sources: dict[str, str],
        name: str,
        variables: Json,
        date: str | None,
        facts: TokenizerFacts,
        special_text: SpecialText,
        replays: bool,
    ) -> None:
        cutter = Cutter(facts, spelled_is_text=special_text == "text")

        @lru_cache(64)
        def drafter(source_name: str, own_variables: str) -> Drafter:
            template = Template(sources[source_name], name, variables | json.loads(own_variables), date, facts)
            return Drafter(template, cutter, replays)

        self._drafter = drafter
        self._for_variables = lru_cache(64)(self._choose)
        self._default = drafter("default", "{}")
        self._for_tools = drafter("tool_use", "{}") if "tool_use" in sources else self._default

    def start_chunk(self) -> None:
        """Have the next replay checked, so that every chunk has its sample."""
        self._default.until_check = self._for_tools.until_check = 0

    def drafter_for(self, conversation: Conversation) -> Drafter:
        drafter = self._for_tools if conversation.tools else self._default
        if not conversation.variables:
            return drafter
        return self._for_variables(drafter, json.dumps(conversation.variables))

    def _choose(self, usual: Drafter, as_json: str) -> Drafter:
        """To learn a template takes milliseconds, so records share one that differ only in a date or the like."""
        source_name = "default" if usual is self._default else "tool_use"
        read = {name: value for name, value in json.loads(as_json).items() if name in usual.template.names_read}
        switches = {name: value for name, value in read.items() if usual.template.is_switch(name, value)}
        shared = self._drafter(source_name, json.dumps(switches)) if switches else usual
        if switches == read or shared.template.keeps_markup_with(read):
            return shared
        return self._drafter(source_name, json.dumps(read))
