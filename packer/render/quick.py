"""A template that remembers. It takes the quickest of three ways that give the same draft:

    mould.py      a plain chat, under a template that does not look at its texts: Jinja does not run
    replay.py     Jinja gives the text, and every gap of markup in it is known
    template.py   the full path, from which the other two learn

What is remembered saves time, and must not move a mask. So the full path checks a sample of the other drafts.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

from packer.errors import InvalidRecord
from packer.model import Conversation, Draft
from packer.render.dialect import Dialect
from packer.render.losses import mentions_in
from packer.render.mould import Mould, stand_ins
from packer.render.places import EMPTY_SYSTEM, ROLE, Places, Plain, Searcher, messages_of
from packer.render.replay import Replay, are_same
from packer.render.sandbox import Steps, TemplateRefused
from packer.render.template import MANY_MESSAGES, Template
from packer.render.watcher import Watcher

CHECKED_EVERY = 256
MOST_MOULDS = 256  # to make one takes as long as several replays, so past that none is made until the next chunk
RENDERINGS_A_MESSAGE = 8  # the full path takes no more

Shape = tuple[bool, tuple[str, ...]]  # whether an empty system message comes first, and the roles of the others


class ReplayFailed(Exception):
    """A quick draft differs from the full path, so the whole run is done again on that."""


class QuickTemplate(Template):
    _until_check = 0

    def start_chunk(self) -> None:
        """Have the next quick draft checked, so that every chunk has its sample."""
        self._until_check = 0
        if len(self._moulds) == MOST_MOULDS:
            self._moulds.clear()

    def draft(self, conversation: Conversation, may_be_rough: bool = False) -> Draft:
        plain = self._searcher.plain(conversation)
        mould = self._mould_for(plain) if plain and not self._changes_a_variable(conversation) else None
        if plain and mould and (draft := mould.draft(plain.contents, plain.texts)):
            return self._checked(draft, conversation)
        if self.has_slow_prompts(conversation) or (not plain and mentions_in(conversation)):
            return super().draft(conversation, may_be_rough)
        return self._rendered(conversation, plain)[0]

    def _rendered(self, conversation: Conversation, plain: Plain | None) -> tuple[Draft, bool]:
        """Also whether it can be replayed."""
        adapted, steps = self.adapt(conversation), Steps()
        text = self.true_text(adapted, steps)
        # Whether a record is within the limit must not depend on the way that it takes.
        is_within_limit = steps.can_be_spent(len(adapted.messages) * RENDERINGS_A_MESSAGE)
        places = self._searcher.places(adapted, text, plain) if is_within_limit else None
        if not places or not (keys := self._keys(adapted, text, places)):
            return self.examine(adapted, text, steps).draft, False
        if replayed := self._replay.draft(adapted, text, places, keys):
            return self._checked(replayed, conversation), True

        draft, said, appended = self.examine(adapted, text, steps)
        if said:
            self._replay.learn(places, keys, draft, said, appended)
        replayed = self._replay.draft(adapted, text, places, keys)
        if replayed and not are_same(replayed, draft):  # the gaps that were known must hold here too
            raise ReplayFailed
        return draft, bool(replayed)

    def _checked(self, draft: Draft, conversation: Conversation) -> Draft:
        self._until_check -= 1
        if self._until_check > 0:
            return draft
        self._until_check = CHECKED_EVERY
        try:
            if are_same(draft, super().draft(conversation)):
                return draft
        except InvalidRecord:
            pass
        raise ReplayFailed

    def _changes_a_variable(self, conversation: Conversation) -> bool:
        """A switch, such as `enable_thinking`, has a template of its own, to which it is no change."""
        if not conversation.variables:
            return False
        own, read = self.dialect.variables, self.names_read & conversation.variables.keys()
        return any(name not in own or own[name] is not conversation.variables[name] for name in read)

    def _mould_for(self, plain: Plain) -> Mould | None:
        shape = (plain.has_empty_system, plain.roles)
        if mould := self._moulds.get(shape):
            return mould
        # A longer conversation seldom has the roles of another.
        if shape not in self._moulds and len(self._moulds) < MOST_MOULDS and len(plain.roles) <= MANY_MESSAGES:
            self._moulds[shape] = mould = None if self.prompt.reads_details else self._make_mould(*shape)
        return mould

    def _make_mould(self, has_empty_system: bool, roles: tuple[str, ...]) -> Mould | None:
        def chat(contents: list[str]) -> Conversation:
            messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
            return Conversation([EMPTY_SYSTEM, *messages] if has_empty_system else messages)

        def draft_of(contents: list[str]) -> Draft | None:
            """Only one that can be replayed holds for other words too."""
            try:
                self._watched.render(chat(contents), Steps())
                draft, can_be_replayed = self._rendered(chat(contents), None)
            except (TemplateRefused, InvalidRecord):
                return None
            return draft if can_be_replayed else None

        texts = stand_ins(len(roles))
        tidy = draft_of(texts)
        return Mould(tidy, texts, draft_of, self.cutter) if tidy else None

    def _keys(self, conversation: Conversation, text: str, places: Places) -> list | None:
        """For each gap, the kind of text that follows it. Before an answer, also what its prompt can depend on."""
        keys: list = [*places.kinds, None]
        if self.prompt.is_fixed:
            return keys
        roles = list(map(ROLE, conversation.messages))
        in_order = tuple(dict.fromkeys(roles))
        first_places = list(map(roles.index, in_order))
        position, before = 0, 0
        for number, (kind, message) in enumerate(zip(places.kinds, messages_of(places.kinds), strict=True)):
            if message > before and kind.role == "assistant":
                keys[number] = (kind, bool(conversation.tools), in_order[: bisect_left(first_places, message)])
                if self.prompt.reads_details:
                    prompt = self.prompt_for(conversation, message)
                    if not prompt.startswith(text[:position]):
                        return None
                    keys[number] = (kind, prompt[position:])
            position += len(places.gaps[number]) + len(places.texts[number])
            before = message
        return keys

    @cached_property
    def _moulds(self) -> dict[Shape, Mould | None]:
        return {}

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(self)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self)

    @cached_property
    def _watched(self) -> Dialect:
        return replace(self.dialect, sandbox=Watcher(self.sandbox.source, self.name, self.tags))
