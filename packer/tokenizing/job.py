"""All that a worker needs to turn a chunk into samples."""

from dataclasses import asdict, dataclass
from pathlib import Path

from packer.encode.templates import Templates
from packer.model import Json, TokenizerFacts
from packer.options import Settings
from packer.render.quick import QuickTemplate
from packer.render.template import Template
from packer.store.manifest import fingerprint


@dataclass(frozen=True)
class Job:
    settings: Settings
    templates: Templates
    date: str | None  # set if a template reads it
    tokenizer_folder: Path
    tokenizer_source: str
    tokenizer_fingerprint: str
    trust_remote_code: bool
    fast_refusal: str | None
    replays: bool = True

    def made_from(self) -> Json:
        return {
            "settings": {**asdict(self.settings), "date": self.date},
            "tokenizer_fingerprint": self.tokenizer_fingerprint,
            "template_fingerprint": fingerprint(self.templates),
            "templates": self.templates,  # for `packer diff`
        }

    @property
    def template_name(self) -> str:
        own = self.settings.chat_template in (None, "model", "moss")
        return self.settings.tokenizer if own else str(self.settings.chat_template)

    def template(self, name: str, variables: Json, facts: TokenizerFacts) -> Template:
        """`variables` are a record's own."""
        make, settings = QuickTemplate if self.replays else Template, self.settings
        variables, special_text = settings.template_vars | variables, settings.special_text or "text"
        return make(self.templates[name], self.template_name, variables, self.date, facts, special_text)

    def compiled(self, facts: TokenizerFacts) -> list[Template]:
        """The default template, then the one for tools if there is one."""
        return [self.template(name, {}, facts) for name in ("default", "tool_use") if name in self.templates]
