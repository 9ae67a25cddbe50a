"""Every stage words its messages in flags. Here they become the keys of a recipe, on their way out of a build:

    Pass --chat-template chatml --strip tools.     Set `chat_template: chatml` and `strip: [tools]`.
    Raise --max-tokens to 900.                     Raise `balance.max_tokens` to 900.

The user's own text is left alone: what stands in quotes. A cause has more of it than advice does: in backticks, in
parentheses, and listed after "are".
"""

import json
import re
import shlex
from typing import Any

from packer.arguments import Option, from_words, kinds_of, options_of
from packer.errors import PackerError
from packer.options import Gates, Planning, Settings

SECTIONS = {"": Settings, "balance": Planning, "check": Gates}
OPTIONS = {
    flag: (section, option)
    for section, group in SECTIONS.items()
    for option in options_of(group).values()
    for flag in option.flags.split("/")
}
END = r"(?=[.,:;)]*(?:\s|$))"
WORD = rf"(?:'[^']*'(?:\"'\"'[^']*')*|(?!--)[^\s'`]+?){END}"  # as a shell reads one


def _pattern(flag: str, option: Option) -> str:
    """The flag, with the next word if that is its value."""
    kind = kinds_of(option.annotation)[0]
    item = kinds_of(kind.parts[0])[0] if kind.type is list else kind
    if item.type is bool:
        return flag + END
    if item.choices:
        value = f"(?:{'|'.join(item.choices)}){END}"
    elif item.type in (int, float):
        value = rf"(?:0|[1-9]\d*)(?:\.\d+)?{END}"
    elif item.type is dict:
        value = rf"(?=[^=]{{1,30}}=)(?='|\w+=){WORD}"
    else:  # any word could be a name, so it is one only if its clause ends there
        value = rf"(?<!which {flag} )(?<!the {flag} )(?!and |or ){WORD}(?=[.,:;)]|$| --| (?:and|or|to|does) )"
    return f"{flag}{END}(?: {value})?"


FLAG = "|".join(_pattern(flag, option) for flag, (_, option) in OPTIONS.items())
FLAGS = f"(?:{FLAG})(?: (?:{FLAG}))*"
QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'(?!\w)|"(?:[^"\\]|\\.)*\""""
IN_A_CAUSE = r"`[^`]*`|\([^()]*\)| are .*?(?=\.\s|$)"
IN_FLAGS = rf"(?P<verb>\b(?:[Pp]ass|run) )?(?:`(?P<code>[^`]*)`(?: to `packer check`)?|(?<![^\s(])(?P<flags>{FLAGS}))"


def error_in_keys(error: PackerError) -> PackerError:
    cause, way_out = error.args
    return type(error)(_reworded(cause, f"{QUOTED}|{IN_A_CAUSE}"), _reworded(way_out, QUOTED))


def in_keys(text: str) -> str:
    """For a text, such as a warning, that has a cause in its first sentence and then advice."""
    if "--" not in text:  # a build asks this of each rejected record
        return text
    ends = (part.end() for part in re.finditer(rf"{QUOTED}|`[^`]*`|(?P<end>\. )", text) if part["end"])
    end = next(ends, len(text))
    return _reworded(text[:end], f"{QUOTED}|{IN_A_CAUSE}") + _reworded(text[end:], QUOTED)


def advice_for(part: str | None, text: str) -> str:
    """packer's own words on an output folder. The user who made a `part` of a build wrote keys."""
    return _reworded(text, QUOTED) if part else text


def _reworded(text: str, left_alone: str) -> str:
    def reworded(part: re.Match) -> str:
        keys = _as_keys(part["flags"]) if part["flags"] else part["code"] and _code_as_keys(part["code"])
        return {None: "", "Pass ": "Set "}.get(part["verb"], "set ") + keys if keys else part[0]

    return re.sub(f"{left_alone}|{IN_FLAGS}", reworded, text) if "--" in text else text


def _code_as_keys(code: str) -> str | None:
    if command := re.fullmatch(rf"packer balance {WORD} (?P<flags>{FLAGS})", code):
        values = {option.name: value for _, option, value in _values(command["flags"])}
        return f"`balance: {_yaml(values)}`"
    return _as_keys(code) if re.fullmatch(FLAGS, code) else None


def _as_keys(flags: str) -> str:
    keys = []
    for section, option, value in _values(flags):
        if value is None:
            keys.append(f"`{section}.{option.name}`" if section else f"`{option.name}`")
        else:
            keys.append(f"`{option.name}: {_yaml(value)}`" + (f" under `{section}`" if section else ""))
    return " and ".join(keys)


def _values(flags: str) -> list[tuple[str, Option, Any]]:
    """The section, the option and the value of each of these flags. The value is None if the message gives none."""
    words: dict[str, list[str]] = {}
    for given in re.findall(FLAG, flags):
        flag, _, value = given.partition(" ")
        words.setdefault(flag, []).extend(shlex.split(value) if value.startswith("'") else value.split())
    values = []
    for flag, its in words.items():
        section, option = OPTIONS[flag]
        kind = kinds_of(option.annotation)[0]
        if kind.type is bool:
            value = flag == option.label
        elif kind.type in (list, dict):
            value = from_words(option, its) or None
        else:
            value = (json.loads(its[-1]) if kind.type in (int, float) else its[-1]) if its else None
        values.append((section, option, value))
    return values


def _yaml(value: Any) -> str:
    """On one line."""
    import yaml  # only here, since `packer check` and its workers seldom need it

    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=10**9)[1:-2]
