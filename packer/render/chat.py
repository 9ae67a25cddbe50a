"""Conversations to drafts, in the quickest of three ways that give the same draft:

    mould.py      a plain chat, under a template that does not look at its texts: Jinja does not run
    replay.py     Jinja gives the text, and every gap of markup in it is known
    template.py   the full path, from which the other two learn

What is remembered saves time, and must not move a mask. So the full path checks a sample of the other drafts.
"""

import json
from bisect import bisect_left
from dataclasses import replace
from functools import cached_property, lru_cache

from packer.errors import InvalidRecord
from packer.model import Conversation, Draft, Json, TokenizerFacts
from packer.options import SpecialText
from packer.render.dialect import Dialect
from packer.render.mould import Mould
from packer.render.places import EMPTY_SYSTEM, ROLE, Places, Plain, Searcher, messages_of
from packer.render.replay import Replay, facts_of
from packer.render.sandbox import Steps, TemplateRefused
from packer.render.spellings import Cutter
from packer.render.template import Template
from packer.render.watcher import MARK, Watcher
from packer.render.written import mentions_in, require_mentions_kept

CHECKED_EVERY = 256
MOST_MOULDS = 256  # to make one takes as long as several replays, so past that none is made until the next chunk
MANY_MESSAGES = 64  # a longer conversation seldom has the roles of another, and its prompts take long to render
RENDERINGS_A_MESSAGE = 8  # the full path takes no more


class ReplayFailed(Exception):
    """A quick draft differs from the full path, so the whole run is done again on that."""


class Drafter:
    def __init__(self, template: Template, cutter: Cutter, replays: bool) -> None:
        self.template, self._cutter, self._replays = template, cutter, replays
        self._searcher, self._replay = Searcher(template), Replay(template, cutter)
        self._moulds: dict[tuple[bool, tuple[str, ...]], Mould | None] = {}
        self._until_check = 0

    def start_chunk(self) -> None:
        """Have the next quick draft checked, so that every chunk has its sample."""
        self._until_check = 0
        if len(self._moulds) == MOST_MOULDS:
            self._moulds.clear()

    def draft(self, conversation: Conversation, may_be_rough: bool) -> Draft:
        """A rough draft only tells the length, and saves work on a long conversation or one that mentions a tag."""
        plain = self._searcher.plain(conversation) if self._replays else None
        mould = self._mould_for(plain) if plain and not self._changes_a_variable(conversation) else None
        if plain and mould and (draft := mould.draft(plain)):
            self._check_some(draft, conversation)
            return draft
        draft, places = self._rendered(conversation, may_be_rough)
        if plain and mould and places:
            mould.learn(plain, places.gaps, draft)
        return draft

    def _rendered(self, conversation: Conversation, may_be_rough: bool) -> tuple[Draft, Places | None]:
        """With its places, if it can be replayed."""
        template, steps = self.template, Steps()
        mentioned = mentions_in(conversation)
        if mentioned and not may_be_rough:
            require_mentions_kept(conversation, mentioned, template)
        adapted = template.adapt(conversation)
        text, count = template.true_text(adapted, steps), len(adapted.messages)

        rough = may_be_rough and (bool(mentioned) or (template.prompt.reads_details and count > MANY_MESSAGES))
        # Whether a record is within the limit must not depend on the way that it takes.
        is_near_limit = not steps.can_be_spent(count * RENDERINGS_A_MESSAGE)
        may_replay = self._replays and not (rough or mentioned or is_near_limit)
        places = self._searcher.places(adapted, text) if may_replay else None
        if not places or not (keys := self._keys(adapted, text, places)):
            return template.draft(adapted, text, steps, self._cutter, rough).draft, None
        if replayed := self._replay.draft(adapted, text, places, keys):
            self._check_some(replayed, conversation)
            return replayed, places

        draft, said, appended = template.draft(adapted, text, steps, self._cutter)
        if said:
            self._replay.learn(places, keys, draft, said, appended)
        if replayed := self._replay.draft(adapted, text, places, keys):
            _require_same(replayed, draft)  # the gaps that were known must hold here too
        return draft, places if replayed else None

    def _check_some(self, draft: Draft, conversation: Conversation) -> None:
        self._until_check -= 1
        if self._until_check > 0:
            return
        self._until_check = CHECKED_EVERY
        template, adapted, steps = self.template, self.template.adapt(conversation), Steps()
        try:
            _require_same(draft, template.draft(adapted, template.true_text(adapted, steps), steps, self._cutter).draft)
        except InvalidRecord:
            raise ReplayFailed from None

    def _changes_a_variable(self, conversation: Conversation) -> bool:
        """A switch, such as `enable_thinking`, has a drafter of its own, to which it is no change."""
        if not conversation.variables:
            return False
        own, read = self.template.dialect.variables, self.template.names_read & conversation.variables.keys()
        return any(name not in own or own[name] is not conversation.variables[name] for name in read)

    def _mould_for(self, plain: Plain) -> Mould | None:
        key = (plain.has_empty_system, plain.roles)
        if key not in self._moulds and len(self._moulds) < MOST_MOULDS and len(plain.roles) <= MANY_MESSAGES:
            self._moulds[key] = None if self.template.prompt.reads_details else self._make_mould(*key)
        return self._moulds.get(key)

    def _make_mould(self, has_empty_system: bool, roles: tuple[str, ...]) -> Mould | None:
        # No way to escape a text leaves this ending as it is.
        texts = [f'{MARK}{number}"\ue000' for number in range(len(roles))]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        stand_in = Conversation([EMPTY_SYSTEM, *messages] if has_empty_system else messages)
        try:
            self._watched.render(stand_in, Steps())
            draft, places = self._rendered(stand_in, may_be_rough=False)
        except (TemplateRefused, InvalidRecord):
            return None
        return places and Mould(draft, texts, places.gaps, self._cutter)

    @cached_property
    def _watched(self) -> Dialect:
        template = self.template
        return replace(template.dialect, sandbox=Watcher(template.sandbox.source, template.name, template.tags))

    def _keys(self, conversation: Conversation, text: str, places: Places) -> list | None:
        """For each gap, the kind of text that follows it. Before an answer, also what its prompt can depend on."""
        keys: list = [*places.kinds, None]
        if self.template.prompt.is_fixed:
            return keys
        roles = list(map(ROLE, conversation.messages))
        in_order = tuple(dict.fromkeys(roles))
        first_places = list(map(roles.index, in_order))
        position, before = 0, 0
        for number, (kind, message) in enumerate(zip(places.kinds, messages_of(places.kinds), strict=True)):
            if message > before and kind.role == "assistant":
                keys[number] = (kind, bool(conversation.tools), in_order[: bisect_left(first_places, message)])
                if self.template.prompt.reads_details:
                    prompt = self.template.prompt_for(conversation, message)
                    if not prompt.startswith(text[:position]):
                        return None
                    keys[number] = (kind, prompt[position:])
            position += len(places.gaps[number]) + len(places.texts[number])
            before = message
        return keys


def _require_same(quick: Draft, full: Draft) -> None:
    """The text, and all that its mask is made from."""
    one, other = (("".join(map(str, it.pieces)), list(it.sizes), facts_of(it.outline)) for it in (quick, full))
    if one != other:
        raise ReplayFailed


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
        for drafter in (self._default, self._for_tools):
            drafter.start_chunk()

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
