"""All that a worker needs to turn a chunk into samples."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from packer.choices import SpecialText, TrainOn
from packer.encode.resolve import resolve_tokenizer
from packer.encode.vocabulary import read_facts
from packer.errors import PackerError, UsageError, require_choice, whole_number
from packer.folder.manifest import fingerprint
from packer.kinds import Json
from packer.tokens.kept import require_free_names

SET_BY_PACKER = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Settings:
    """What decides the bytes of tokens/, beside the content of the input, the tokenizer and the template."""

    tokenizer: str
    max_length: int
    chat_template: str | None
    train_on: TrainOn | None
    split_turns: bool
    keep: Sequence[str]
    skip_invalid: bool
    special_text: SpecialText | None
    template_vars: Mapping[str, Any]
    date: str | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_length", whole_number("--max-length", self.max_length, 1))
        if self.train_on is not None:
            require_choice("--train-on", self.train_on, get_args(TrainOn))
        if self.special_text is not None:
            require_choice("--special-text", self.special_text, get_args(SpecialText))
        require_free_names(self.keep)
        for name in self.template_vars:
            if name in SET_BY_PACKER or not name.isidentifier():
                raise UsageError(f"--template-var {name}: is no variable that can be set.", "Give NAME=VALUE.")
        try:
            json.dumps(dict(self.template_vars))
            datetime.date.fromisoformat(self.date or "2000-01-01")
        except (TypeError, ValueError) as error:
            raise UsageError(f"--date must be YYYY-MM-DD and each --template-var a JSON value ({error}).") from None


@dataclass(frozen=True)
class Job:
    settings: Settings
    templates: dict[str, str]
    date: str | None  # set if a template reads it
    tokenizer_folder: Path
    tokenizer_source: str
    tokenizer_fingerprint: str
    trust_remote_code: bool
    fast_refusal: str | None

    def made_from(self) -> Json:
        return {
            "settings": {**asdict(self.settings), "date": self.date},
            "tokenizer_fingerprint": self.tokenizer_fingerprint,
            "template_fingerprint": fingerprint(self.templates),
        }

    @property
    def template_name(self) -> str:
        own = self.settings.chat_template in (None, "model", "moss")
        return self.settings.tokenizer if own else str(self.settings.chat_template)


def prepare_job(settings: Settings, trust_remote_code: bool, tokenizer_folder: Path) -> Job:
    name = settings.tokenizer
    own_template = _template_file(settings.chat_template)
    tokenizer_fingerprint = resolve_tokenizer(name, trust_remote_code, tokenizer_folder)
    facts = read_facts(tokenizer_folder)
    templates = facts.templates if own_template is None else {"default": own_template}
    reads_date = any("strftime_now" in source for source in templates.values())
    return Job(
        settings,
        templates,
        (settings.date or datetime.date.today().isoformat()) if reads_date else None,
        tokenizer_folder.absolute(),
        str(Path(name).absolute()) if Path(name).is_dir() else name,
        tokenizer_fingerprint,
        trust_remote_code,
        facts.fast_refusal,
    )


def _template_file(name: str | None) -> str | None:
    if name is None or name in ("model", "moss"):
        return None
    try:
        return Path(name).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PackerError(
            f"--chat-template {name}: cannot be read ({getattr(error, 'strerror', error)}).",
            "Give `model`, `moss` or a Jinja file in UTF-8.",
        ) from None
