"""packer.init: look at the first records of some data, and write a recipe to start from."""

import json
import os
import re
import shlex
import tempfile
from collections import Counter
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import yaml

from packer.arguments import takes
from packer.errors import InvalidRecord, PackerError, UsageError, plural, record_at
from packer.mix.recipe import with_urls_shown
from packer.mix.schema import SCHEMA_FILE
from packer.model import Conversation, Json, Preference
from packer.options import DEFAULT_MAX_LENGTH, DEFAULT_TOKENIZER, Init, InputSettings, Settings
from packer.plan.advice import WORTH_SAYING_PERCENT
from packer.read.chunks import chunk_of, portions_of
from packer.read.files import Source
from packer.read.sources import find_sources
from packer.tokenizing.pipeline import Record, parse_chunk
from packer.tokenizing.summary import counts_by_name
from packer.urls import shown, without_credentials
from packer.visible import visible_line
from packer.wording import error_in_keys, in_keys

RECORDS_LOOKED_AT = 200
MOST_KEYS = 10
DROP = {
    "sft": "# Records with these warnings are dropped. You can add others, such as near_duplicate or unclosed.\ndrop: "
    "[duplicate, repetition]",
    "dpo": "# Pairs with these warnings are dropped, even if only the rejected answer has the warning.\ndrop: "
    "[duplicate]",
    "kto": "# Records with these warnings are dropped, whatever their label.\ndrop: []",
}
NO_PLACE = "the default model's template has no place for the tools or the reasoning in this data"
TEMPLATE = f"\n# ChatML, since {NO_PLACE}.\n# With a model whose template has, take this out.\nchat_template: chatml"
RECIPE = """\
# yaml-language-server: $schema={schema}
# Build it with: packer build {name}
tokenizer: {tokenizer}  # your model, on the hub or in a folder{template}
max_length: {max_length}  # in tokens; a longer conversation loses its last turns{task}
seed: 0

# Paths are relative to this file. A source may also have
#   share: 0.3      its part of the trained tokens; if one source has it, all must
#   repeat: 2       how often its samples appear; with shares, this is an upper bound
#   limit: 50000    at most this many of its records, picked by the seed
# and options of `packer tokenize`, such as system, strip, train_on or keep.
sources:
{sources}

{drop}
# Test sets whose questions must not be trained on.
decontaminate: []
validation: 0.02  # the share of the records to hold out
balance:
  dp: 1  # your number of data-parallel ranks
  max_tokens: {max_tokens}  # the most tokens in one micro-batch; or give batch_size
  share_prefixes: {shares}  # compute once what samples start with; such shards cannot be exported
check:
  fail_on: []  # warnings that no trained record may have, such as unclosed
"""


class Look(NamedTuple):
    """The first records of a source, as some options read them."""

    options: Json
    records: list[Record]
    invalid: list[tuple[Record, InvalidRecord]]
    chats: list[Conversation]
    unread: list[str]  # keys


@takes(Init)
def init(options: Init) -> Json:
    """Do what `packer init` does, and return what its `--json` prints."""
    names, path = options.data, options.out
    if "-" in names:
        raise UsageError("a recipe needs the names of files, folders or data sets.")
    part = options.part(InputSettings).given
    if os.path.lexists(path):
        raise PackerError(f"{path}: exists already, and packer never overwrites a recipe.", "Name another with --out.")

    warnings: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        all_files = []
        for name in names:
            files, its = find_sources([name], Path(tempfile.mkdtemp(dir=scratch)), options.split, options.subset)
            all_files.append(files)
            warnings += map(in_keys, its)
        task = _task_of(all_files, part)
        looks = [_best_look(files, part, task) for files in all_files]

    sources: Json = {}
    lines = []
    for name, look in zip(names, looks, strict=True):
        key = _free_name(shown(name), sources)
        sources[key] = {"path": _from(path.parent, name), **look.options}
        lines.append(f"  {_yaml(key)}:")
        if unread := look.unread:
            keys = ", ".join(unread[:MOST_KEYS]) + (" and more" if unread[MOST_KEYS:] else "")
            lines.append(f"    # Keys that are not read: {visible_line(keys)}.")
        lines += [f"    {option}: {_yaml(value)}" for option, value in sources[key].items()]
        if look.invalid:
            fault = _first_fault(look)
            lines += [f"    # {visible_line(fault)}", "    # skip_invalid: true"]
            warnings.append(f"{name}: {fault}")
        elif "columns" in look.options:
            warnings.append(f"{name}: packer guessed which fields to read. Check its `columns` in {path}.")
    needs_chatml = options.tokenizer == DEFAULT_TOKENIZER and any(map(_has_tools_or_reasoning, looks))
    if needs_chatml:
        warnings.append(f"{NO_PLACE}, so {path} has `chat_template: chatml`. Take it out if your model's has.")
    text = RECIPE.format(
        schema=SCHEMA_FILE.as_uri(),
        name=visible_line(shlex.quote(path.name)),
        tokenizer=_yaml(_from(path.parent, options.tokenizer, is_model=True)),
        template=TEMPLATE if needs_chatml else "",
        max_length=DEFAULT_MAX_LENGTH,
        task="" if task == "sft" else f"\ntask: {task}",
        sources="\n".join(lines),
        drop=DROP[task],
        max_tokens=4 * DEFAULT_MAX_LENGTH,
        shares=_yaml(task == "dpo" or any(map(_starts_alike, looks))),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise PackerError(f"{path}: {error.strerror}.", "Name another place with --out.") from None
    return {"out": str(path), "sources": with_urls_shown(sources), "warnings": list(map(without_credentials, warnings))}


def _look(files: list[Source], options: Json, task: str) -> Look:
    settings = Settings.checked(**options, task=task, chat_template="model")
    portions = chain.from_iterable(portions_of(file, settings.reading([])) for file in files)
    raw = list(islice((record for portion in portions for record in portion.parse(portion)), RECORDS_LOOKED_AT))
    if not raw:
        raise PackerError(f"{files[0].name}: holds no record.", "Leave it out.")
    counts: Counter = Counter()
    records = list(parse_chunk(chunk_of(raw), settings, counts))
    invalid = [(record, record.refusal) for record in records if isinstance(record.refusal, InvalidRecord)]
    contents = [its.content.sides[0] if isinstance(its.content, Preference) else its.content for its in records]
    chats = [content for content in contents if isinstance(content, Conversation)]
    return Look(options, records, invalid, chats, list(counts_by_name(counts, "unread:")))


def _task_of(all_files: list[list[Source]], part: Json) -> str:
    """A recipe has one task. It is sft, unless that refuses records as preferences and another task reads more."""
    faults = [fault for files in all_files for _, fault in _look(files, part, "sft").invalid]
    if not any(fault.reason == "not_to_imitate" for fault in faults):
        return "sft"
    return min(DROP, key=lambda task: sum(len(_best_look(files, part, task).invalid) for files in all_files))


def _best_look(files: list[Source], part: Json, task: str) -> Look:
    """With the columns that a fault advises, if they leave fewer records invalid."""
    plain = _look(files, part, task)
    flags = plain.invalid[0][1].columns if plain.invalid else None
    if not flags:
        return plain
    columns = dict(assignment.split("=", 1) for assignment in shlex.split(flags)[1::2])
    guessed = _look(files, part | {"columns": columns}, task)
    return guessed if len(guessed.invalid) < len(plain.invalid) else plain


def _has_tools_or_reasoning(look: Look) -> bool:
    keys = {key for chat in look.chats for message in chat.messages for key in message}
    return any(chat.tools for chat in look.chats) or bool(keys & {"tool_calls", "reasoning_content"})


def _starts_alike(look: Look) -> bool:
    """Whether enough of the text is a start that another record has too, such as a system text or a list of tools."""
    texts = sorted(str(chat.tools or "") + "".join(it["content"] or "" for it in chat.messages) for chat in look.chats)
    common = sum(len(os.path.commonprefix(two)) for two in pairwise(texts))  # noqa: RUF071
    return 100 * common > WORTH_SAYING_PERCENT * sum(map(len, texts))


def _first_fault(look: Look) -> str:
    record, fault = look.invalid[0]
    count = f"{len(look.invalid):,} of the first {plural(len(look.records), 'record')}"
    cause, way_out = error_in_keys(PackerError(fault.detail, fault.way_out)).args
    place = record_at(record.source, record.line)
    return f"{count} cannot be read, such as {place}: {cause} {way_out}, or give the source `skip_invalid: true`."


def _free_name(data: str, taken: Json) -> str:
    words = re.findall(r"(?:^|/)([\w-]+)", data.partition("?")[0])  # how each part of the path starts
    stem = words[-1] if words else "data"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _from(folder: Path, name: str, is_model: bool = False) -> str:
    """The name as a recipe in that folder has to give it."""
    is_local = Path(name).exists() or (not is_model and "://" not in name and re.search(r"[*?[]", name))
    return os.path.relpath(Path(name).absolute(), folder.resolve()) if is_local else name


def _yaml(value: object) -> str:
    """On one line, and in quotes only if it needs them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    is_plain = (
        isinstance(value, str) and re.fullmatch(r"(?!\d)[\w./][\w./-]*", value) and yaml.safe_load(value) == value
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)
