"""What the user named, as a list of sources.

One rule picks the files of a folder, a glob, a URL and a data set on the hub. That of `datasets` would train on
test.jsonl alone if the other file is sft_data.jsonl, and on split=test/.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from packer.arguments import InMemory
from packer.errors import PackerError, UsageError, plural
from packer.read.chunks import portions_of
from packer.read.files import (
    BUNDLE_NAME,
    DATA_NAME,
    HIDDEN,
    JSON_NAME,
    SCRATCH_FOLDER,
    SHEET_NAME,
    Listing,
    Part,
    Source,
    file_or_listing,
)
from packer.read.memory import spooled
from packer.read.portions import Reading
from packer.read.splits import (
    choose,
    configs_of,
    files_by_card,
    files_by_name,
    glob_expression,
    left_out,
    split_named_in,
)

# What `datasets`, the hub and LLaMA-Factory keep beside the data.
NOT_DATA = re.compile(r"(^|/)(README\.md|(config|state|dataset_infos?|dataset_dict)\.json)$")


def find_sources(
    data: Sequence[str | InMemory], scratch: Path, split: str | None = None, subset: str | None = None
) -> tuple[list[Source], list[str]]:
    """The sources in order, and warnings about what was passed over."""
    part, has_parts = Part(split, subset), False
    sources: list[Source] = []
    warnings: list[str] = []
    for name in data:
        found = spooled(name, scratch) if isinstance(name, InMemory) else file_or_listing(name, scratch, warnings)
        if isinstance(found, Source):
            sources.append(replace(found, part=part))
        else:
            sources += _sources_in(str(name), *found, part, warnings)
        has_parts |= not isinstance(found, Source) or bool(BUNDLE_NAME.search(found.name))
    if part != Part() and not has_parts:
        raise UsageError(
            "--split and --subset pick a part of a folder, a workbook, a zip file or a data set, "
            "but you named only files.",
            "Name the data set's folder, or leave them out.",
        )
    return _each_once(sources, warnings), warnings


def _each_once(sources: list[Source], warnings: list[str]) -> list[Source]:
    """URLs that differ only in their queries, which are never shown, get a number each."""
    first: dict[object, Source] = {}
    uses: Counter = Counter()
    repeats = []
    for source in sources:
        if (identity := source.identity()) in first:
            repeats.append(source.name)
            continue
        uses[source.name] += 1
        is_taken = source.downloads and uses[source.name] > 1
        first[identity] = replace(source, name=f"{source.name}#{uses[source.name]}") if is_taken else source
    if repeats:
        count = plural(len(repeats), "name")
        warnings.append(f"a file that is named twice was read once: packer skipped {count}, such as {repeats[0]}.")
    return list(first.values())


def _sources_in(name: str, files: Listing, pattern: str, part: Part, warnings: list[str]) -> list[Source]:
    """The pattern of a glob keeps the files that it matches, and all within a folder that it matches."""
    paths = sorted((path for path in files if not HIDDEN.search(path)), key=_in_name_order)
    outputs = {match[1] for path in paths if (match := re.fullmatch(r"(|.*/)token(s|izer)/manifest\.json", path))}
    if pattern:
        is_match, is_within = glob_expression(pattern).fullmatch, glob_expression(f"{pattern}/**").fullmatch
        if not (paths := [path for path in paths if is_match(path) or is_within(path)]):
            raise PackerError(f"{name}: no such file or folder.", "Check the name.")
    if any("/_delta_log/" in f"/{path}" for path in paths):
        raise PackerError(f"{name}: holds a Delta table, whose files keep deleted rows.", "Export it as Parquet.")
    own = {path: files[path] for path in paths if not _is_output(path, files, outputs)}
    if sources := _pick(name, own, bool(pattern), part, warnings):
        return sources
    if outputs:
        way_out = "Name the raw data. To inspect the output, name a local folder that has tokens/ in it."
        raise PackerError(f"{name}: holds packer's output, and no raw data.", way_out)
    raise PackerError(f"{name}: holds no JSON, Parquet, Arrow, CSV or Excel file.", "Name the files instead.")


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


def _pick(name: str, files: Listing, is_glob: bool, part: Part, warnings: list[str]) -> list[Source]:
    """A folder is one data set, or holds files and data sets whose paths may name their splits."""
    if configs := configs_of(files.get("README.md")):
        chosen = files_by_card(name, [path for path in files if not NOT_DATA.search(path)], configs, part, warnings)
        _require_every_file(name, chosen, is_glob)
        return [files[path] for path in chosen]
    if "dataset_dict.json" in files or _is_saved("", files):
        return [_saved_data_set(name, files, part, warnings)]
    found: dict[str, list[Source]] = {}
    for path, index in sorted(files.items(), key=lambda item: item[0].count("/")):
        folder, _, file = path.rpartition("/")
        if path in files and (file == "dataset_dict.json" or (file == "README.md" and configs_of(index))):
            found[folder] = _pick(dirname(index.name), _take(files, folder), is_glob, part, warnings)
        elif file == "state.json" and _is_saved(f"{folder}/", files):  # from here on it counts as one file
            files[f"{folder}/.arrow"] = _saved_split(dirname(index.name), _take(files, folder))
    data, inside = _data_among(name, files, is_glob, warnings), Part()
    if all(BUNDLE_NAME.search(path) and not split_named_in(path) for path in data):
        part, inside = Part(subset=part.subset), Part(split=part.split)
    chosen = files_by_name(name, data, part, warnings)
    _require_every_file(name, chosen, is_glob)
    found |= {path: [replace(files[path], part=inside)] for path in chosen}
    return [source for path in sorted(found, key=_in_name_order) for source in found[path]]


def _in_name_order(path: str) -> list[str]:
    return path.split("/")


def _take(files: Listing, folder: str) -> Listing:
    """Move a folder's files into a listing of their own."""
    inside = [path for path in files if path.startswith(f"{folder}/")]
    return {path.removeprefix(f"{folder}/"): files.pop(path) for path in inside}


def _data_among(name: str, files: Listing, is_glob: bool, warnings: list[str]) -> list[str]:
    paths = [path for path in files if not NOT_DATA.search(path)]
    usual = [path for path in paths if not SCRATCH_FOLDER.search(path)]
    data = [path for path in usual if DATA_NAME.search(path)]
    data = data or [path for path in usual if is_glob or path.lower().endswith(".zip")]
    if not all(map(SHEET_NAME.search, data)):  # beside other data, a spreadsheet is often a list of scores
        data = [path for path in data if not SHEET_NAME.search(path) or _has_known_columns(files[path])]
    # Files that differ only in their format are copies. JSON is the one that changes no value.
    by_stem: dict[str, str] = {}
    for path in sorted(data, key=lambda path: (bool(SHEET_NAME.search(path)), not JSON_NAME.search(path))):
        by_stem.setdefault(DATA_NAME.sub("", path), path)
    data = sorted(by_stem.values(), key=_in_name_order)
    if some := left_out(paths, data):
        warnings.append(f"{name}: packer skipped {some} that did not look like data. To read one, name it.")
    return data


def _has_known_columns(source: Source) -> bool:
    for portion in portions_of(source, Reading(encoding="latin-1")):  # known names are ASCII, so no guess is needed
        first = next((record.value for record in portion.parse(portion) if isinstance(record.value, dict)), None)
        return first is None or Reading().count_known(first) > 0
    return False


def _require_every_file(name: str, paths: list[str], is_glob: bool) -> None:
    """A download that broke off leaves some of train-00000-of-00008 and its like."""
    numbered = (re.search(r"-\d{5}-of-(\d{5})", path) for path in paths)
    totals = {int(match[1]) if match else 0 for match in numbered}
    if len(totals) == 1 and len(paths) < max(totals) and not is_glob:
        raise PackerError(
            f"{name}: holds only {len(paths):,} of the {max(totals):,} files of this split.",
            "Download the rest, or name the files that you want.",
        )


def _is_saved(prefix: str, files: Listing) -> bool:
    """Whether `save_to_disk` wrote one split into this folder."""
    arrow_files = (path for path in files if path.startswith(prefix) and path.endswith(".arrow"))
    return f"{prefix}state.json" in files and any(arrow_files)


def _saved_data_set(name: str, files: Listing, part: Part, warnings: list[str]) -> Source:
    if part.subset is not None:
        choose(name, "subset", [], part.subset, warnings)
    if "dataset_dict.json" in files:
        splits = _read_json(name, files, "dataset_dict.json", "splits")
        return _saved_split(name, _take(files, choose(name, "split", splits, part.split, warnings)))
    choose(name, "split", [_read_json(name, files, "state.json", "_split") or "train"], part.split, warnings)
    return _saved_split(name, files)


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
