"""What the user named, as a list of sources.

One rule picks the files of a folder, a glob, a URL and a data set on the hub. That of `datasets` would train on
test.jsonl alone if the other file is sft_data.jsonl, and on split=test/.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from packer.arguments import InMemory
from packer.errors import PackerError, UsageError, plural
from packer.read.chunks import pieces_of
from packer.read.files import (
    BUNDLE_NAME,
    DATA_NAME,
    HIDDEN,
    SCRATCH_FOLDER,
    SHEET_NAME,
    Listing,
    Part,
    Source,
    file_or_listing,
)
from packer.read.memory import spooled
from packer.read.pieces import Reading
from packer.read.splits import choose, configs_of, files_by_card, files_by_name, glob_expression, split_named_in

# What `datasets`, the hub and LLaMA-Factory keep beside the data.
NOT_DATA = re.compile(r"(^|/)(README\.md|(config|state|dataset_infos?|dataset_dict)\.json)$")


def find_sources(
    data: Sequence[str | InMemory], scratch: Path, split: str | None = None, subset: str | None = None
) -> tuple[list[Source], list[str]]:
    """The sources in order, and warnings about what was passed over."""
    part = Part(split, subset)
    sources: list[Source] = []
    warnings: list[str] = []
    passed_over: list[str] = []
    has_parts = False
    for name in data:
        if isinstance(name, InMemory):
            sources.append(spooled(name, scratch))
            continue
        found = file_or_listing(name, scratch, warnings)
        if isinstance(found, Source):
            sources.append(replace(found, part=part))
            has_parts |= bool(BUNDLE_NAME.search(found.name))
        else:
            files, pattern = found
            sources += _Picker(part, pattern, warnings, passed_over).sources(name, files)
            has_parts = True
    if part != Part() and not has_parts:
        raise UsageError(
            "--split and --subset pick a part of a folder, a workbook, a zip file or a data set, "
            "but you named only files.",
            "Name the data set's folder, or leave them out.",
        )
    sources = _each_once(sources, warnings)
    named = {source.name for source in sources}
    if skipped := [path for path in dict.fromkeys(passed_over) if path not in named]:
        warnings.append(
            f"packer skipped {plural(len(skipped), 'file')} that did not look like data, such as {skipped[0]}. "
            "To read one, name it."
        )
    return sources, list(dict.fromkeys(warnings))


def _each_once(sources: list[Source], warnings: list[str]) -> list[Source]:
    """URLs that differ only in their queries, which are never shown, get a number each."""
    first: dict[object, Source] = {}
    uses: Counter = Counter()
    repeats = []
    for source in sources:
        if earlier := first.get(identity := source.identity()):
            repeats.append(source.name if source.name == earlier.name else f"{source.name}, which is {earlier.name}")
            continue
        uses[source.name] += 1
        is_taken = source.downloads and uses[source.name] > 1
        first[identity] = replace(source, name=f"{source.name}#{uses[source.name]}") if is_taken else source
    if repeats:
        more = f" The same goes for {plural(len(repeats) - 1, 'more name')}." if repeats[1:] else ""
        warnings.append(f"a file that is named twice was read once: {repeats[0]}.{more}")
    return list(first.values())


@dataclass
class _Picker:
    """Picks the sources from a listing, and notes what it leaves out."""

    part: Part
    pattern: str  # of a glob. It keeps the files that it matches, and all within a folder that it matches.
    warnings: list[str]
    passed_over: list[str]

    def sources(self, name: str, files: Listing) -> list[Source]:
        paths = sorted((path for path in files if not HIDDEN.search(path)), key=lambda path: path.split("/"))
        outputs = {match[1] for path in paths if (match := re.fullmatch(r"(|.*/)token(s|izer)/manifest\.json", path))}
        if self.pattern:
            is_match = glob_expression(self.pattern).fullmatch
            paths = [path for path in paths if any(map(is_match, [path, *_parents(path)]))]
        if any("/_delta_log/" in f"/{path}" for path in paths):
            raise PackerError(f"{name}: holds a Delta table, whose files keep deleted rows.", "Export it as Parquet.")
        own = {path: files[path] for path in paths if not _is_output(path, files, outputs)}
        if sources := self._sources(name, own):
            return sources
        if len(own) < len(paths):
            raise PackerError(
                f"{name}: holds packer's output, and no raw data.",
                "Name the raw data. To inspect the output, name a local folder that has tokens/ in it.",
            )
        if self.pattern and not paths:
            raise PackerError(f"{name}: no such file or folder.", "Check the name.")
        raise PackerError(f"{name}: holds no JSON, Parquet, Arrow, CSV or Excel file.", "Name the files instead.")

    def _sources(self, name: str, files: Listing) -> list[Source]:
        """A folder is one data set, or holds files and data sets whose paths may name their splits."""
        if "README.md" in files and (configs := configs_of(files["README.md"])):
            data = [path for path in files if not NOT_DATA.search(path)]
            return self._whole(name, files, files_by_card(name, data, configs, self.part, self.warnings))
        if "dataset_dict.json" in files or _is_saved("", files):
            return [self._saved_data_set(name, files)]
        files, nested = dict(files), {}
        for folder in dict.fromkeys(folder for path in files for folder in _parents(path)):
            card = files.get(f"{folder}/README.md")
            if index := files.get(f"{folder}/dataset_dict.json") or (card and configs_of(card) and card):
                nested[folder] = self._sources(dirname(index.name), _take(files, folder))  # it picks its own split
            elif _is_saved(f"{folder}/", files):  # from here on it counts as one file
                shown = dirname(files[f"{folder}/state.json"].name)
                files[f"{folder}/.arrow"] = _saved_split(shown, _take(files, folder))
        data = self._data_among(files)
        part, inside = self.part, Part()
        if all(BUNDLE_NAME.search(path) and not split_named_in(path) for path in data):
            part, inside = Part(subset=part.subset), Part(split=part.split)
        chosen = files_by_name(name, data, part, self.warnings)
        self._whole(name, files, chosen)
        found = nested | {path: [replace(files[path], part=inside)] for path in chosen}
        return [source for path in sorted(found, key=lambda path: path.split("/")) for source in found[path]]

    def _data_among(self, files: Listing) -> list[str]:
        paths = [path for path in files if not NOT_DATA.search(path)]
        usual = [path for path in paths if not SCRATCH_FOLDER.search(path)]
        data = [path for path in usual if DATA_NAME.search(path)]
        data = data or [path for path in usual if self.pattern or path.lower().endswith(".zip")]
        if not all(map(SHEET_NAME.search, data)):  # beside other data, a spreadsheet is often a list of scores
            data = [path for path in data if not SHEET_NAME.search(path) or _has_known_columns(files[path])]
        # Files that differ only in their format are copies. JSON is the one that changes no value.
        by_stem: dict[str, str] = {}
        for path in sorted(data, key=lambda path: (bool(SHEET_NAME.search(path)), "json" not in path.lower()[-10:])):
            by_stem.setdefault(DATA_NAME.sub("", path), path)
        kept = set(by_stem.values())
        self.passed_over += [files[path].name for path in paths if path not in kept]
        return [path for path in data if path in kept]

    def _whole(self, name: str, files: Listing, chosen: list[str]) -> list[Source]:
        """A download that broke off leaves some of train-00000-of-00008 and its like."""
        numbered = (re.search(r"-\d{5}-of-(\d{5})", path) for path in chosen)
        totals = {int(match[1]) if match else 0 for match in numbered}
        if len(totals) == 1 and len(chosen) < max(totals) and not self.pattern:
            raise PackerError(
                f"{name}: holds only {len(chosen):,} of the {max(totals):,} files of this split.",
                "Download the rest, or name the files that you want.",
            )
        return [files[path] for path in chosen]

    def _saved_data_set(self, name: str, files: Listing) -> Source:
        if self.part.subset is not None:
            choose(name, "subset", [], self.part.subset, self.warnings)
        if "dataset_dict.json" in files:
            splits = _read_json(name, files, "dataset_dict.json", "splits")
            return _saved_split(name, _take(files, choose(name, "split", splits, self.part.split, self.warnings)))
        choose(name, "split", [_read_json(name, files, "state.json", "_split") or "train"], self.part.split, [])
        return _saved_split(name, files)


def _parents(path: str) -> list[str]:
    """From the top down."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _take(files: Listing, folder: str) -> Listing:
    """Move a folder's files into a listing of their own."""
    inside = [path for path in files if path.startswith(f"{folder}/")]
    return {path.removeprefix(f"{folder}/"): files.pop(path) for path in inside}


def _is_output(path: str, files: Listing, outputs: set[str]) -> bool:
    """Only what packer wrote into one of these folders, exports too: the user's own files may lie beside it."""
    for folder in outputs:
        if path == folder.removesuffix("train/") + "manifest.json":  # an uploaded build has one above its parts
            return True
        first = path.removeprefix(folder).partition("/")[0]
        if path.startswith(folder) and (first == "rejected.jsonl" or f"{folder}{first}/manifest.json" in files):
            return True
        if path == folder + first and path.endswith(".parquet"):
            import pyarrow.parquet as pq

            with suppress(OSError, ValueError):
                return b"packer_format_version" in (pq.read_metadata(files[path].fetch()[0]).metadata or {})
    return False


def _has_known_columns(source: Source) -> bool:
    for piece in pieces_of(source, Reading(encoding="latin-1")):  # known names are ASCII, so no guess is needed
        first = next((record.value for record in piece.parse(piece) if isinstance(record.value, dict)), None)
        return first is None or Reading().count_known(first) > 0
    return False


def _is_saved(prefix: str, files: Listing) -> bool:
    """Whether `save_to_disk` wrote one split into this folder."""
    arrow_files = (path for path in files if path.startswith(prefix) and path.endswith(".arrow"))
    return f"{prefix}state.json" in files and any(arrow_files)


def _saved_split(name: str, files: Listing) -> Source:
    """state.json lists the files. Others beside them are the caches of `Dataset.map`."""
    try:
        listed = _read_json(name, files, "state.json", "_data_files")
        return Source.joined(name, [files[basename(file["filename"])] for file in listed or [{}]])
    except (KeyError, TypeError):
        raise PackerError(f"{name}: lacks a file that its state.json lists.", "Save the data set again.") from None


def _read_json(name: str, files: Listing, path: str, key: str) -> Any:
    try:
        return json.loads(Path(files[path].fetch()[0]).read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PackerError(f"{name}: {path} is missing or damaged ({error}).", "Save the data set again.") from None
