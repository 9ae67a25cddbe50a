"""A recipe's file to a Recipe, or to an error that names the line."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from packer.arguments import Fault, InMemory, Keys, UnknownKey, options_of, plain
from packer.errors import PackerError, UsageError
from packer.model import Json
from packer.options import (
    BalanceKeys,
    Build,
    DecontaminateKeys,
    Gates,
    HeldOutKeys,
    Planning,
    RecipeKeys,
    Settings,
    SourceKeys,
)
from packer.store.builds import map_texts
from packer.urls import is_url, shown

ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
MOST_VALUES = 100_000  # aliases can make a small file endless
PLACES = {  # for a right key in a wrong place
    RecipeKeys: "at the top of the recipe, since it holds for all sources",
    SourceKeys: "in a source",
    Planning: "under `balance`",
    Gates: "under `check`",
    Build: "among the flags of `packer build`",
}


class Input(NamedTuple):
    """The data of a source or a test set, and how to read it."""

    keys: Keys  # where the recipe names it
    paths: Sequence[str | InMemory]
    settings: Settings


class Phase(NamedTuple):
    tokens: int | None  # None stands for as many as there are
    shares: list[Fraction] | None  # of each source. Exact, so that no rounding decides what is picked.


class Recipe:
    """`keys` has every key, checked and with its default. The other attributes say what some of them come to."""

    def __init__(self, given: Path | Json) -> None:
        self.path = Path("<recipe>") if isinstance(given, dict) else given
        # What stands before a path of the recipe's, so that it can be opened from the current folder.
        self.folder = "" if self.path.parent == Path() else f"{self.path.parent}/"
        self._lines: dict[Keys, int] = {}
        self.document: Json = _with_paths(given) if isinstance(given, dict) else self._read()
        self.keys = keys = self._checked()
        self.settings = self._settings({}, ())
        self.sources = {
            name: SourceKeys.checked(path=its) if isinstance(its, str) else its for name, its in keys.sources.items()
        }
        self.inputs = [self._input(name, source) for name, source in self.sources.items()]
        self.test_sets = [self._test_set(number, entry) for number, entry in enumerate(keys.decontaminate)]
        balance = keys.balance or BalanceKeys.checked()
        self._require_agreement(balance)
        self.phases = self._phases()
        if isinstance(given, dict):  # it may hold more than JSON
            self.document = json.loads(
                json.dumps(keys, default=lambda its: its.name if isinstance(its, InMemory) else its.given)
            )
        held_out = keys.validation if isinstance(keys.validation, HeldOutKeys) else HeldOutKeys(share=keys.validation)
        self.validation, self.validation_seed = Fraction(str(held_out.share)), held_out.seed
        self.gates, self.group_by = keys.check or Gates(), balance.group_by
        self.balance: Json = {"dp": balance.dp} | balance.given
        if balance.from_step is None:  # a resumed run keeps its seed
            self.balance.setdefault("seed", keys.seed)

    def fault(self, keys: Keys, cause: str, way_out: str = "") -> UsageError:
        name = ".".join(key for key in keys if isinstance(key, str))
        return UsageError(f"{self._place(keys)}: {f'`{name}`' if name else 'the recipe'} {cause}", way_out)

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """An error of the block gets the line of these keys."""
        try:
            yield
        except PackerError as error:
            raise type(error)(f"{self._place(keys)}: {error.args[0]}", error.args[1]) from error.__cause__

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
            key = fault.keys[-1] if isinstance(fault, UnknownKey) else None
            places = (f"It belongs {place}." for group, place in PLACES.items() if key in options_of(group))
            way_out = next(places, fault.way_out)
            raise self.fault(fault.keys, re.sub("^is None", "is empty", fault.cause), way_out) from None

    def _settings(self, overrides: Json, keys: Keys) -> Settings:
        # Left to itself, tokenize would give MOSS records a markup of their own.
        with self.at(*keys, "task"):  # some options do not go with it
            return Settings.checked(**{"chat_template": "model"} | self.keys.part(Settings).given | overrides)

    def _input(self, name: str, source: SourceKeys) -> Input:
        if isinstance(source.path[0], InMemory):
            source.path[0].name = f"<{name}>"
        keys = ("sources", name)
        return Input((*keys, "path"), source.path, self._settings(source.part(Settings).given, keys))

    def _test_set(self, number: int, entry: str | DecontaminateKeys) -> Input:
        entry = DecontaminateKeys.checked(path=entry) if isinstance(entry, str) else entry
        return Input(("decontaminate", number), [entry.path], entry.part(Settings))

    def _phases(self) -> list[Phase]:
        keys, own = self.keys, {name: its.share for name, its in self.sources.items() if its.share is not None}
        if own and (name := next((name for name in self.sources if name not in own), None)):
            cause = f"has no `share`, but {next(iter(own))} has."
            raise self.fault(("sources", name), cause, "Give one to all sources, or none.")
        if not keys.phases:
            return [Phase(int(keys.tokens) if keys.tokens else None, self._shares(own, ("sources",)))]
        return [
            Phase(int(phase.tokens), self._shares(phase.shares or own, ("phases", index, "shares")))
            for index, phase in enumerate(keys.phases)
        ]

    def _shares(self, shares: dict[str, float], keys: Keys) -> list[Fraction] | None:
        for name in shares:
            if name not in self.sources:
                raise self.fault((*keys, name), "is not a source.", f"The sources are {', '.join(self.sources)}.")
        if shares and not any(shares.values()):
            raise self.fault(keys, "has no share above 0.", "Give one to a source.")
        return [Fraction(str(shares.get(name, 0))) for name in self.sources] if shares else None

    def _require_agreement(self, balance: Planning) -> None:
        """What the schema cannot say, since it takes two keys."""
        with self.at("balance"):
            balance.require_agreement()
        if self.keys.tokens and self.keys.phases:
            raise self.fault(("tokens",), "does not go with `phases`, which have their own.", "Leave it out.")
        if (self.keys.tokens or self.keys.phases) and balance.epochs > 1:
            way_out = "Leave it out, and give the sources a `repeat`."
            raise self.fault(("balance", "epochs"), "would train more than the recipe's `tokens`.", way_out)
        readers: dict[int, str] = {}
        for (name, entry), its in zip(self.document["sources"].items(), self.inputs, strict=True):
            data = entry["path"] if isinstance(entry, dict) else entry
            if isinstance(data, Iterator) and (first := readers.setdefault(id(data), name)) != name:
                cause = f"has the same iterator as {first}, which can be read only once."
                raise self.fault(("sources", name), cause, "Make it a list, or give each source its own.")
            if (field := balance.group_by) and field not in its.settings.keep:
                cause = f"does not keep `{field}`, which `balance.group_by` names."
                raise self.fault(("sources", name), cause, f"Add `keep: [{field}]` to it.")

    def _place(self, keys: Keys) -> str:
        while keys and keys not in self._lines:
            keys = keys[:-1]
        return f"{self.path}:{self._lines[keys]}" if self._lines else str(self.path)

    def _read(self) -> Any:
        self._lines[()] = 1
        try:
            node = yaml.compose(self.path.read_text("utf-8-sig"), _Loader)
            return {} if node is None else self._value_of(node, ())
        except UsageError:
            raise
        except OSError as error:
            raise PackerError(f"{self.path}: {error.strerror}.", "Name a recipe; `packer init` writes one.") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
            raise UsageError(
                f"{self.path}:{mark.line + 1 if mark else 1}: is not valid YAML ({' '.join(str(cause).split())}).",
                "Check the indentation and the brackets, and put text that holds `: ` or starts with `*` in quotes.",
            ) from None

    def _value_of(self, node: yaml.Node, keys: Keys) -> Any:
        """Plain JSON. The line of each key is noted on the way."""
        if len(self._lines) > MOST_VALUES:
            raise self.fault((), f"holds more than {MOST_VALUES:,} values.", "Name a recipe, and not the data.")
        if isinstance(node, yaml.ScalarNode):
            is_json = node.tag.rpartition(":")[2] in ("null", "bool", "int", "float")
            return _Loader("").construct_object(node) if is_json else node.value
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {(*keys, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._value_of(item, (*keys, index)) for index, item in enumerate(node.value)]
        table: Json = {}
        for key_node, value_node in node.value:
            key = str(key_node.value)
            first_line = self._lines.get((*keys, key))
            self._lines[*keys, key] = key_node.start_mark.line + 1
            if key in table:
                raise self.fault((*keys, key), f"is given twice, first on line {first_line}.", "Remove or rename one.")
            table[key] = self._value_of(value_node, (*keys, key))
        merged = table.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise ValueError("`<<` needs keys with values")
            table = other | table
        return table


class _Loader(yaml.SafeLoader):
    """As YAML 1.2 and so editors do, it takes 1e-3 for a number."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


def with_urls_shown(document: Any) -> Any:
    """A recipe with no credential left in it."""
    return map_texts(document, lambda text: shown(text) if is_url(text) else text)


def _with_paths(document: Json) -> Json:
    """In a dict, a source may be its records alone."""
    if not isinstance(sources := document.get("sources"), dict):
        return document
    entries = {str(name): its if type(its) is dict else {"path": its} for name, its in sources.items()}
    return document | {"sources": entries}
