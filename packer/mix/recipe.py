"""A recipe's file to a Recipe, or to an error that names the line."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from packer.arguments import Fault, InMemory, Keys, Options, UnknownKey, options_of, plain
from packer.errors import PackerError, UsageError
from packer.model import Json
from packer.options import BalanceKeys, Build, Gates, HeldOutKeys, Planning, RecipeKeys, Settings, SourceKeys
from packer.wording import error_in_keys, in_keys

ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
MOST_VALUES = 100_000  # aliases can make a small file endless


@dataclass(frozen=True)
class Ingredient:
    """A source, as the recipe describes it."""

    name: str
    keys: SourceKeys
    settings: Settings  # its own, over the recipe's

    @property
    def repeat(self) -> Fraction:
        return Fraction(str(self.keys.repeat))


class Phase(NamedTuple):
    tokens: int | None  # None stands for as many as there are
    shares: list[Fraction] | None  # of each source. Exact, so that no rounding decides what is picked.


class Recipe:
    """`keys` has every key, checked and with its default. The other attributes say what some of them come to."""

    def __init__(self, given: Path | Json) -> None:
        self.path = Path("<recipe>") if isinstance(given, dict) else given
        self.own_texts = {str(self.path)}  # the user's, which a message may hold
        self._lines: dict[Keys, int] = {}
        self.document: Json = _with_paths(given) if isinstance(given, dict) else self._read()
        with self.errors_in_keys():
            self.keys = keys = self._checked()
            self.settings = self._settings({}, ())
            self.sources = [self._ingredient(name, entry) for name, entry in keys.sources.items()]
            balance = keys.balance or BalanceKeys.checked()
            self._require_agreement(balance)
            self.phases = self._phases()
        if isinstance(given, dict):
            self.document = self._as_written(keys)
        self.seed, self.drop, self.group_by = keys.seed, keys.drop, balance.group_by
        held_out = keys.validation if isinstance(keys.validation, HeldOutKeys) else HeldOutKeys(share=keys.validation)
        self.validation, self.validation_seed = Fraction(str(held_out.share)), held_out.seed
        self.test_sets = [{"path": entry} if isinstance(entry, str) else entry.given for entry in keys.decontaminate]
        self.balance: Json = {"dp": balance.dp} | balance.given
        if balance.from_step is None:  # a resumed run keeps its seed
            self.balance.setdefault("seed", self.seed)
        self.gates = keys.check or Gates()
        self.fail_on = self.gates.fail_on

    def in_keys(self, text: str) -> str:
        return in_keys(text, self.own_texts)

    @contextmanager
    def errors_in_keys(self) -> Iterator[None]:
        try:
            yield
        except PackerError as error:
            raise error_in_keys(error, self.own_texts) from error.__cause__

    def fault(self, keys: Keys, cause: str, way_out: str = "") -> UsageError:
        name = ".".join(key for key in keys if isinstance(key, str))
        return UsageError(f"{self._place(keys)}: {f'`{name}`' if name else 'the recipe'} {cause}", way_out)

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """An error of the block gets the line of these keys."""
        try:
            yield
        except PackerError as error:
            raise type(error)(f"{self._place(keys)}: {error.args[0]}", error.args[1]) from None

    @property
    def folder(self) -> str:
        """What stands before a path of the recipe's, so that it can be opened from the current folder."""
        return "" if self.path.parent == Path() else os.path.join(self.path.parent, "")  # noqa: PTH118

    def beside(self, name: str) -> str:
        """A path of the recipe's, from the current folder. The name of something on the hub stays as it is."""
        if "://" in name or name.startswith(("/", "~")):
            return os.path.expanduser(name)  # noqa: PTH111
        if Path(self.folder + name).exists():
            return self.folder + name
        top = name.partition("/")[0]
        if ON_THE_HUB.fullmatch(name) and not (Path(self.folder + top).exists() or Path(top).exists()):
            return name
        return glob.escape(self.folder) + name

    def _checked(self) -> RecipeKeys:
        try:
            return plain(self.document, RecipeKeys)
        except Fault as fault:
            place = _place_of(fault.keys[-1]) if isinstance(fault, UnknownKey) else None
            raise self.fault(fault.keys, re.sub("^is None", "is empty", fault.cause), place or fault.way_out) from None

    def _settings(self, overrides: Json, keys: Keys) -> Settings:
        # Left to itself, tokenize would give MOSS records a markup of their own.
        with self.at(*keys, "task"):  # some options do not go with it
            return Settings.checked(**{"chat_template": "model"} | self.keys.part(Settings).given | overrides)

    def _ingredient(self, name: str, entry: str | SourceKeys) -> Ingredient:
        keys = SourceKeys.checked(path=entry) if isinstance(entry, str) else entry
        if isinstance(keys.path[0], InMemory):
            keys.path[0].name = f"<{name}>"
        return Ingredient(name, keys, self._settings(keys.part(Settings).given, ("sources", name)))

    def _phases(self) -> list[Phase]:
        keys, own = self.keys, {its.name: its.keys.share for its in self.sources if its.keys.share is not None}
        if not keys.phases:
            return [Phase(int(keys.tokens) if keys.tokens else None, self._shares(own, ("sources",)))]
        return [
            Phase(int(phase.tokens), self._shares(phase.shares or own, ("phases", index, "shares")))
            for index, phase in enumerate(keys.phases)
        ]

    def _shares(self, shares: dict[str, float], keys: Keys) -> list[Fraction] | None:
        names = list(self.keys.sources)
        for name in shares:
            if name not in names:
                raise self.fault((*keys, name), "is not a source.", f"The sources are {', '.join(names)}.")
        if shares and not any(shares.values()):
            raise self.fault(keys, "has no share above 0.", "Give one to a source.")
        return [Fraction(str(shares.get(name, 0))) for name in names] if shares else None

    def _as_written(self, value: Any) -> Any:
        """Checked keys as plain JSON, which a dict from a program need not be."""
        if isinstance(value, Options):
            value = value.given
        if isinstance(value, dict):
            return {key: self._as_written(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_written(item) for item in value]
        if isinstance(value, str):
            self.own_texts.add(value)
        return value.name if isinstance(value, InMemory) else value

    def _require_agreement(self, balance: Planning) -> None:
        """What the schema cannot say, since it takes two keys."""
        if balance.drop_incomplete and not balance.group_by:
            raise self.fault(("balance", "drop_incomplete"), "drops groups, so it needs `group_by`.")
        with self.at("balance"):
            balance.require_agreement()
        if self.keys.tokens and self.keys.phases:
            raise self.fault(("tokens",), "does not go with `phases`, which have their own.", "Leave it out.")
        if (self.keys.tokens or self.keys.phases) and balance.epochs > 1:
            way_out = "Leave it out, and give the sources a `repeat`."
            raise self.fault(("balance", "epochs"), "would train more than the recipe's `tokens`.", way_out)
        readers: dict[int, str] = {}
        for name, entry in self.document["sources"].items():
            data = entry["path"] if isinstance(entry, dict) else entry
            if isinstance(data, Iterator) and (first := readers.setdefault(id(data), name)) != name:
                cause = f"has the same iterator as {first}, which can be read only once."
                raise self.fault(("sources", name), cause, "Make it a list, or give each source its own.")
        with_share = [source.name for source in self.sources if source.keys.share is not None]
        for source in self.sources:
            keys = ("sources", source.name)
            if with_share and source.keys.share is None:
                raise self.fault(keys, f"has no `share`, but {with_share[0]} has.", "Give one to all sources, or none.")
            if (field := balance.group_by) and field not in source.settings.keep:
                cause = f"does not keep `{field}`, which `balance.group_by` names."
                raise self.fault(keys, cause, f"Add `keep: [{field}]` to it.")

    def _place(self, keys: Keys) -> str:
        while keys and keys not in self._lines:
            keys = keys[:-1]
        return f"{self.path}:{self._lines[keys]}" if self._lines else str(self.path)

    def _read(self) -> Any:
        self._lines[()] = 1
        try:
            loader = _Loader(self.path.read_text("utf-8-sig"))
            node = loader.get_single_node()
            return {} if node is None else self._value_of(node, (), loader)
        except UsageError:
            raise
        except OSError as error:
            raise PackerError(f"{self.path}: {error.strerror}.", "Name a recipe; `packer init` writes one.") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = ", ".join(filter(None, (error.context, error.problem)))
            raise UsageError(
                f"{self.path}:{mark.line + 1}: is not valid YAML ({cause}).",
                "Check the indentation and the brackets, and put text that holds `: ` or starts with `*` in quotes.",
            ) from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise UsageError(f"{self.path}: is not a YAML file ({cause}).") from None

    def _value_of(self, node: Any, keys: Keys, loader: "_Loader") -> Any:
        """Plain JSON. The line of each key is noted on the way."""
        if len(self._lines) > MOST_VALUES:
            raise self.fault((), f"holds more than {MOST_VALUES:,} values.", "Name a recipe, and not the data.")
        if isinstance(node, yaml.ScalarNode):
            self.own_texts.add(node.value)
            is_json = node.tag.rpartition(":")[2] in ("null", "bool", "int", "float")
            return loader.construct_object(node) if is_json else node.value
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {(*keys, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._value_of(item, (*keys, index), loader) for index, item in enumerate(node.value)]
        own: Json = {}
        merged: Json = {}
        for key_node, value_node in node.value:
            self.own_texts.add(key := str(key_node.value))
            first_line = self._lines.get((*keys, key))
            self._lines[*keys, key] = key_node.start_mark.line + 1
            if key in own:
                raise self.fault((*keys, key), f"is given twice, first on line {first_line}.", "Remove or rename one.")
            value = self._value_of(value_node, (*keys, key), loader)
            tables = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(table, dict) for table in tables):
                for table in tables:
                    merged = table | merged
            else:
                own[key] = value
        return merged | own


class _Loader(yaml.SafeLoader):
    """As YAML 1.2 and so editors do, it takes 1e-3 for a number."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


def _with_paths(document: Json) -> Json:
    """In a dict, a source may be its records alone."""
    if not isinstance(sources := document.get("sources"), dict):
        return document
    entries = {str(name): its if type(its) is dict else {"path": its} for name, its in sources.items()}
    return document | {"sources": entries}


def _place_of(key: str | int) -> str | None:
    """For a right key in a wrong place."""
    if (option := options_of(Build).get(str(key))) and option.flags:
        return f"Pass {option.flags} to `packer build` instead."
    places = {
        "at the top of the recipe, since it holds for all sources": RecipeKeys,
        "in a source": SourceKeys,
        "under `balance`": Planning,
        "under `check`": Gates,
    }
    return next((f"It belongs {place}." for place, group in places.items() if key in options_of(group)), None)
