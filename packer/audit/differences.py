"""What `diff` shows beside its counts: how the settings differ, how the templates do, and how two samples do."""

import difflib
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash
from rapidfuzz.distance import Levenshtein

from packer.audit.samples import Spelled
from packer.model import Json
from packer.store.manifest import fingerprint, read_manifest
from packer.store.tokenizer import PIECES
from packer.store.tokens import TokensFolder

MARKS = ("bos_token", "eos_token", "pad_token")
WORD = re.compile(r"\w{1,12}|\W")
CONTEXT = 16  # words on each side of a difference
MOST_PASSAGES = 2


def setting_differences(old: TokensFolder, new: TokensFolder) -> list[Json]:
    """Each has a `name`, and its `old` and `new` value. A value that is too large to show is given by a hash."""
    before, after = _made_with(old, new), _made_with(new, old)
    return [
        {"name": name, "old": before.get(name), "new": after.get(name)}
        for name in before | after
        if fingerprint(before.get(name)) != fingerprint(after.get(name))  # unlike Python, a template tells 1 from true
    ]


def _made_with(tokens: TokensFolder, other: TokensFolder) -> Json:
    """A recipe, or the settings of the shards, count only if the other folder has them too."""
    manifest, recipe = tokens.manifest, tokens.manifest.get("recipe", {})
    # A path is given as the recipe has it, so that two checkouts of one recipe do not differ.
    paths = {name: recipe[name] for name in ("tokenizer", "chat_template") if recipe.get(name)}
    settings = manifest["settings"] | paths
    if recipe and "recipe" in other.manifest:
        settings |= {key: value for key, value in recipe.items() if key not in settings}
    elif (tokens.root / "shards").is_dir() and (other.root / "shards").is_dir():
        settings["balance"] = read_manifest(tokens.root / "shards")["settings"]

    # The tokenizer counts by its content too, since a model's name can stay while its files change.
    facts, added_in_other = tokens.vocabulary.facts, set(other.vocabulary.facts.added)
    checksums = {file["name"]: file["checksum"][:8] for file in read_manifest(tokens.tokenizer_path)["files"]}
    return {
        **dict(_flattened("", settings)),
        "vocabulary": f"{len(tokens.vocabulary):,} tokens, hash {checksums[PIECES]}",
        "added tokens that the other lacks": [token for token in facts.added if token not in added_in_other],
        **{name: facts.named_tokens.get(name) for name in MARKS},
        "tokenizer.json": _hash_of_json(tokens.tokenizer_path / "tokenizer.json"),
        "template": f"hash {manifest['template_fingerprint'][:8]}",
    }


def _hash_of_json(path: Path) -> str | None:
    """Without its indentation, which earlier releases kept."""
    if not path.exists():
        return None
    return f"hash {xxhash.xxh3_64_hexdigest(msgspec.json.format(path.read_bytes(), indent=-1)):.8}"


def _flattened(prefix: str, values: Json) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", value


def template_lines(old: TokensFolder, new: TokensFolder) -> list[str]:
    """The lines that were taken out of the template, after "- ", and those put in, after "+ "."""
    before, after = _lines_of_template(old), _lines_of_template(new)
    if before is None or after is None:
        return []
    lines = list(difflib.unified_diff(before, after, n=0))[2:]  # the first two name the files
    return [f"{line[0]} {line[1:]}" for line in lines if not line.startswith("@")]


def _lines_of_template(tokens: TokensFolder) -> list[str] | None:
    """None if the folder has only its hash. Many templates are one long line, so each tag starts a line here."""
    templates = tokens.manifest["templates"] or tokens.vocabulary.facts.templates
    if fingerprint(templates) != tokens.manifest["template_fingerprint"]:
        return None
    text = "\n".join(template.removesuffix("\n") for template in templates.values())  # Jinja drops that newline too
    return [line or "↵" for line in re.split(r"\n|(?<=\S)(?=\{[{%])", text)]


class _Word(NamedTuple):
    text: str
    weight: float


def example_of(old: tuple[TokensFolder, int] | None, new: tuple[TokensFolder, int] | None) -> Json:
    """The first passages in which two samples differ, in text or in loss. A lone sample shows where its loss starts.

    Samples are compared as text, so that two tokenizers can be. If only the ids differ, there is no passage.
    """
    about: Json = {"old": None, "new": None}
    words = []
    for side, found in (("old", old), ("new", new)):
        if found:
            about[side], its_words = _read(*found)
            words.append(its_words)
    if old and new:
        places = _differing(*words)[:MOST_PASSAGES]
    else:
        first = next((at for at, word in enumerate(words[0]) if word.weight), 0)
        places = [[(max(first - CONTEXT, 0), first + CONTEXT)]]
    for index, sample in enumerate(filter(None, about.values())):
        sample["passages"] = [_passage(words[index], *place[index]) for place in places]
    return about


def _read(tokens: TokensFolder, number: int) -> tuple[Json, list[_Word]]:
    sample = tokens.sample(number)
    spelled = Spelled(sample, tokens.vocabulary)
    stretches = spelled.stretches()
    about = {
        "source": sample.column("source")[0].as_py(),
        "line": sample.column("line")[0].as_py(),
        "sample": number,
        "part": tokens.manifest.get("part"),
        "trained_roles": list(dict.fromkeys(stretch["role"] for stretch in stretches if stretch["trained"])),
    }
    runs = groupby(stretches, lambda stretch: stretch["weight"])
    texts = [("".join(stretch["text"] for stretch in run), weight) for weight, run in runs]
    return about, [_Word(word, weight) for text, weight in texts for word in WORD.findall(text)]


def _differing(old: list[_Word], new: list[_Word]) -> list[list[tuple[int, int]]]:
    """Each place is a range of the old words and one of the new. Places that would share their context are one."""
    places: list[list[tuple[int, int]]] = []
    # With the hint, the time grows with the length times the differences, and not with the square of the length.
    for edit in Levenshtein.opcodes(old, new, score_hint=64):
        if edit.tag == "equal":
            continue
        old_start, new_start = edit.src_start, edit.dest_start
        if places and old_start - places[-1][0][1] <= CONTEXT:
            (old_start, _), (new_start, _) = places.pop()
        places.append([(old_start, edit.src_end), (new_start, edit.dest_end)])
    return places


def _passage(words: list[_Word], start: int, end: int) -> list[Json]:
    """These words with some before and after, as spans. An ellipsis stands where the sample goes on."""
    start, end = max(start - CONTEXT, 0), min(end, start + 4 * CONTEXT) + CONTEXT
    spans: list[Json] = [
        {"text": "".join(word.text for word in run), "trained": weight > 0, "weight": weight}
        for weight, run in groupby(words[start:end], lambda word: word.weight)
    ]
    if start > 0:
        spans[0]["text"] = "…" + spans[0]["text"]
    if end < len(words):
        spans[-1]["text"] += "…"
    return spans
