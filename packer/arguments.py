"""How an option is declared, and how a caller's value is held against that. The options themselves are in options.py.

    class Balance(Options):
        seed: Annotated[int, Kind(at_least=0)] = option(0, "N", "The seed of the shuffle.")

gives the flag `--seed N` (cli/app.py), the keyword `seed=0` (`takes`), and a recipe's key with its JSON Schema
(mix/schema.py). A value from any of them passes through `plain`. msgspec could check the types, but its errors name
neither the bounds nor the nearest right key.
"""

import copy
import datetime
import inspect
import json
import operator
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from functools import partial, wraps
from itertools import chain, islice
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

from packer.errors import UsageError, wrong_value

Keys = tuple[str | int, ...]  # the way to a value among others
Part = TypeVar("Part", bound="Options")
REQUIRED: Any = MISSING
NOUNS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", dict: "a dict"}
COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
# None stands for a default, but a None where packer should read or write is more likely a slip.
PLACES = ("dir", "path", "out")


@dataclass
class InMemory:
    """Records that a program gave in place of a path."""

    records: Any
    name: str = "<records>"


@dataclass(frozen=True)
class Kind:
    """What a value must be. An annotation gives the type, and Annotated[type, Kind(...)] the rest."""

    noun: str = ""  # for a message, if the type says too little
    check: Callable[[Any], Any] | None = None  # gives the value to keep, or raises a UsageError or a ValueError
    choices: tuple[str, ...] = ()
    at_least: int | None = None
    above: int | None = None
    at_most: int | None = None
    below: int | None = None
    may_be_empty: bool = True
    takes_records: bool = False  # in place of the paths that hold them
    type: Any = None
    parts: tuple = ()  # the annotation of a list's items, or those of a dict's keys and values

    @property
    def bounds(self) -> dict[str, int]:
        bounds = zip(COMPARISONS, (self.at_least, self.above, self.at_most, self.below), strict=True)
        return {words: bound for words, bound in bounds if bound is not None}

    @property
    def is_table(self) -> bool:
        return issubclass(self.type, Options)

    @property
    def wanted(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        noun = self.noun or ("keys with values" if self.is_table else NOUNS.get(self.type, "a list"))
        bounds = " and ".join(f"{words} {bound}" for words, bound in self.bounds.items())
        return f"{noun} {'of ' if bounds.startswith('at') else ''}{bounds}".strip()

    def takes(self, value: Any) -> bool:
        """Whether the value has the right type. A list takes anything, since one item may stand for a list of it."""
        if self.type is list:
            return True
        if self.type is Callable:
            return callable(value)
        return type(value) in {float: (int, float), Path: (str,)}.get(self.type, [dict if self.is_table else self.type])

    def holds(self, number: float) -> bool:
        is_finite = abs(number) <= sys.float_info.max  # which NaN is not
        return is_finite and all(COMPARISONS[words](number, bound) for words, bound in self.bounds.items())


def kinds_of(annotation: Any) -> list[Kind]:
    """One for each side of a union, but for None."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return [kind for part in parts if part is not NoneType for kind in kinds_of(part)]
    if origin is Annotated:
        return [replace(parts[-1], type=kind.type, parts=kind.parts) for kind in kinds_of(parts[0])]
    if origin is Literal:
        return [Kind(type=str, choices=parts)]
    return [Kind(type=origin or annotation, parts=parts)]


class Option(NamedTuple):
    name: str
    annotation: Any
    default: Any
    metavar: str | None
    help: str  # with the default
    flags: str  # such as "--seed", or "--drop-last/--no-drop-last". Empty if it is positional or for Python alone
    is_positional: bool

    @property
    def label(self) -> str:
        return self.flags.partition("/")[0] or self.name


def option(default: Any, metavar: str | None, help: str, flags: str | None = None, is_positional: bool = False) -> Any:
    """Declare a field of `Options`. Unless `flags` says otherwise, max_length is --max-length."""
    if default not in (REQUIRED, None, [], {}) and default is not False:
        help += f" Default: {default}."
    facts = {"default": default, "metavar": metavar, "help": help, "flags": flags, "is_positional": is_positional}
    make_default: Any = MISSING if default is REQUIRED else partial(copy.copy, default)
    return field(default_factory=make_default, metadata=facts)


def argument(default: Any, metavar: str, help: str) -> Any:
    return option(default, metavar, help, flags="", is_positional=True)


@dataclass_transform(kw_only_default=True)
class Options:
    """A group of options. Each subclass is a dataclass, and takes other groups in by inheriting from them."""

    lacks: ClassVar[tuple[str, ...]] = ()  # inherited options that a caller cannot set here
    given: dict[str, Any]  # the checked values of the options that the caller did not leave out

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, eq=False, repr=False)(cls)  # to make these two for each group slows every start

    def __eq__(self: Any, other: Any) -> bool:
        return type(other) is type(self) and asdict(other) == asdict(self)

    def __repr__(self: Any) -> str:
        return f"{type(self).__name__}({asdict(self)})"

    def require_agreement(self) -> None:
        """Raise a UsageError if two options do not go together."""

    @classmethod
    def checked(cls, **arguments: Any) -> Self:
        """From a caller's arguments, or a UsageError. An argument that is None counts as left out."""
        declared, given = options_of(cls), {}
        for name, value in arguments.items():
            option = declared[name]
            if value is not None or option.default is REQUIRED or name in PLACES:
                given[name] = checked(option.label, value, option.annotation)
        options = cls._of(given)
        options.require_agreement()
        return options

    def part(self, group: type[Part]) -> Part:
        """Those of these options that the group has."""
        return group._of({name: self.given[name] for name in options_of(group) if name in self.given})

    @classmethod
    def _of(cls, given: dict[str, Any]) -> Self:
        options = cls(**given)
        options.given = given
        return options


def options_of(group: Any) -> dict[str, Option]:
    """The group's own options first, and then those of each group that it inherits from."""
    declared = {field.name: field for field in fields(group) if field.name not in group.lacks}
    options = {}
    for name in (name for base in group.__mro__ for name in inspect.get_annotations(base) if name in declared):
        option = Option(name, declared[name].type, **declared[name].metadata)
        options[name] = option._replace(flags="--" + name.replace("_", "-")) if option.flags is None else option
    return options


def takes(group: type[Part]) -> Callable[[Callable[[Part], dict[str, Any]]], Callable[..., dict[str, Any]]]:
    """Make a public function, with a keyword for each option, of one that takes the checked options."""
    parameters = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD if option.is_positional else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if option.default is REQUIRED else _as_json(option.default),
        )
        for option in options_of(group).values()
    ]
    signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    helps = [textwrap.fill(f"{o.name}: {o.help}", 100, subsequent_indent="    ") for o in options_of(group).values()]

    def decorate(function: Callable[[Part], dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        @wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def public(*positional: Any, **keywords: Any) -> dict[str, Any]:
            return function(group.checked(**signature.bind(*positional, **keywords).arguments))

        vars(public)["__signature__"] = signature
        public.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *helps])
        return public

    return decorate


def from_words(option: Option, words: list[str]) -> list[str] | dict[str, Any]:
    """The value of a flag that can be repeated. For a dict, each word is NAME=VALUE."""
    kind = kinds_of(option.annotation)[0]
    if kind.type is list:
        return words
    wanted = kinds_of(kind.parts[1])[0].type
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise UsageError(f"{option.label} {word}: has no value.", f"Give {option.metavar}.")
        if wanted is list:
            values[name] = [*values.get(name, []), text]
        else:
            values[name] = _number_or_text(text) if wanted is float else _json_or_text(text)
    return values


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _json_or_text(text: str) -> Any:
    try:
        # As text, Python's `False` would be true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


class Fault(Exception):
    """A wrong value. Its cause lacks a subject, which is a flag, a keyword or a recipe's key."""

    def __init__(self, keys: Keys, cause: str, way_out: str = "") -> None:
        self.keys, self.cause, self.way_out = keys, cause, way_out


class UnknownKey(Fault):
    pass


def checked(label: str, value: Any, annotation: Any) -> Any:
    """An argument from Python or the shell as `plain` gives it, or a UsageError that calls it by this label."""
    # None, 0 and 1 will do for a flag. Text will not, since "false" would count as true.
    if kinds_of(annotation)[0].type is bool and isinstance(value := _as_json(value), int | None):
        return bool(value)
    try:
        return plain(value, annotation)
    except Fault as fault:
        subject = " ".join([label, *(key for key in fault.keys if isinstance(key, str))])
        raise UsageError(f"{subject} {fault.cause}", fault.way_out) from None


def plain(value: Any, annotation: Any, keys: Keys = ()) -> Any:
    """The value as the annotation wants it, or a Fault."""
    if annotation is Any:
        return value
    kinds = kinds_of(annotation)
    if kinds[0].takes_records and isinstance(value := _records_or_paths(value), InMemory):
        return [value]
    value = _as_json(value)
    kind = next((kind for kind in kinds if kind.takes(value)), None)
    if kind is None:
        needs_quotes = kinds[0].type is str and not kinds[0].choices and isinstance(value, int | float)
        cause = wrong_value(value, " or ".join(kind.wanted for kind in kinds))
        raise Fault(keys, cause, "Put it in quotes." if needs_quotes else "")
    if kind.choices and value not in kind.choices:
        raise Fault(keys, wrong_value(value, kind.wanted), _nearest(value, kind.choices))
    if kind.type in (int, float) and not kind.holds(value):
        raise Fault(keys, wrong_value(value, kind.wanted))
    if not (kind.may_be_empty or value):
        raise Fault(keys, "is empty.", "Give it a value.")
    value = _with_plain_parts(value, kind, keys)
    try:
        return kind.check(value) if kind.check else value
    except UsageError as error:
        raise Fault(keys, *error.args) from None
    except (ValueError, LookupError):
        raise Fault(keys, wrong_value(value, kind.wanted)) from None


def _with_plain_parts(value: Any, kind: Kind, keys: Keys) -> Any:
    if kind.is_table:
        return _table(value, kind.type, keys)
    if kind.type is list:
        items = value if isinstance(value, list) else [value]
        return [plain(item, kind.parts[0], (*keys, index)) for index, item in enumerate(items)]
    if kind.type is dict:
        of_key, of_value = kind.parts
        names = kinds_of(of_key)[0]
        for key in value:
            if names.choices and key not in names.choices:
                cause = f"is not a name that packer knows; it must be {names.wanted}."
                raise Fault((*keys, str(key)), cause, _nearest(str(key), names.choices))
        return {key: plain(item, of_value, (*keys, key)) for key, item in value.items()}
    return float(value) if kind.type is float else value


def _table(table: dict[str, Any], group: type[Options], keys: Keys) -> Options:
    options, given = options_of(group), {}
    for key, value in table.items():
        if key not in options:
            way_out = _nearest(str(key), options) or f"The keys are {', '.join(options)}."
            raise UnknownKey((*keys, str(key)), "is not a key that packer knows here.", way_out)
        given[key] = plain(value, options[key].annotation, (*keys, key))
    for key, option in options.items():
        if option.default is REQUIRED and key not in given:
            raise Fault(keys, f"has no `{key}`.", f"Add it. {option.help}")
    return group._of(given)


def _records_or_paths(value: Any) -> Any:
    if hasattr(value, "columns") or hasattr(value, "column_names"):  # a table, even an empty one
        if isinstance(value, Mapping):
            raise UsageError("the data set has several splits.", 'Give one, such as `data["train"]`.')
        return InMemory(value)
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        return value
    items = iter(value)
    first = list(islice(items, 1))
    return InMemory(chain(first, items)) if first and isinstance(first[0], Mapping) else [*first, *items]


def _as_json(value: Any) -> Any:
    """What has one plain meaning, such as a Path, a set or a number of NumPy's, as that JSON value."""
    if hasattr(value, "tolist") and not callable(value):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):  # its order changes from run to run, and the output must not
        return sorted(value, key=str)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else value


def _nearest(name: str, names: Iterable[str]) -> str:
    near = get_close_matches(name.lower(), list(names), 1)
    return f"Did you mean `{near[0]}`?" if near else ""
