"""Picks the template and the variables that a conversation asks for."""

import json
from collections.abc import Callable
from functools import lru_cache

from packer.model import Conversation, Json
from packer.render.template import Template


class Picker:
    """`make` gives the template of a name, "default" or "tool_use", with some variables of a record's own."""

    def __init__(self, make: Callable[[str, Json], Template], has_one_for_tools: bool) -> None:
        self._made = lru_cache(64)(lambda name, as_json: make(name, json.loads(as_json)))
        self._for_variables = lru_cache(64)(self._choose)
        self.default = self._made("default", "{}")
        self._for_tools = self._made("tool_use", "{}") if has_one_for_tools else self.default

    def start_chunk(self) -> None:
        self.default.start_chunk()
        self._for_tools.start_chunk()

    def of(self, conversation: Conversation) -> Template:
        usual = self._for_tools if conversation.tools else self.default
        return self._for_variables(usual, json.dumps(conversation.variables)) if conversation.variables else usual

    def _choose(self, usual: Template, as_json: str) -> Template:
        """To learn a template takes milliseconds, so records share one that differ only in a date or the like."""
        source = "default" if usual is self.default else "tool_use"
        read = {name: value for name, value in json.loads(as_json).items() if name in usual.names_read}
        switches = {name: value for name, value in read.items() if usual.is_switch(name, value)}
        shared = self._made(source, json.dumps(switches)) if switches else usual
        if switches == read or shared.keeps_markup_with(read):
            return shared
        return self._made(source, json.dumps(read))
