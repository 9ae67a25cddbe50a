"""Which files hold the split and the subset that are asked for, by the conventions of the Hugging Face hub.

Their paths tell, unless the data set has a card: YAML at the top of its README.md, which lists them.
"""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path, PurePosixPath

from packer.errors import PackerError, plural
from packer.read.files import BUNDLE_NAME, DATA_NAME, Part, Source

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# As in testset, valData or MathTestSet, but not in latestdata.
JOINED = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({'|'.join(SPLIT_WORDS)})(?:data|set|split)+s?)(?![a-z])"
)
SHARD = re.compile(r"(\w[\w.]*)-\d{5}-of-\d{5}.*")


def split_named_in(path: str) -> str | None:
    """As in train/a.json, split=test/0.parquet, gsm8k_test.jsonl or data/sft-00000-of-00002.parquet."""
    *folders, name = path.split("/")
    shard = SHARD.fullmatch(name)
    if shard and (folders == ["data"] or shard[1].split("_")[0] in SPLIT_WORDS):
        return shard[1]
    found = None
    for text in (*folders, name):
        words = re.split(r"[-._= \d]", JOINED.sub(r" \1 ", text).lower())
        named = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
        # A folder called train_test_split names neither, and train_data/test.jsonl is not to be trained on.
        if len(named) == 1 and found in (None, "train"):
            found = named.pop()
    return found


def choose(
    name: str, kind: str, names: Iterable[str], wanted: str | None, warnings: list[str], default: str = "train"
) -> str:
    """The split or the subset that is wanted, or else the only one, or else the default."""
    names = list(dict.fromkeys(names))
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted is None and default in names:
        others = ", ".join(one for one in names if one != default)
        warnings.append(f"{name}: only the {default} {kind} was read, not {others}. --{kind} picks another.")
    wanted = default if wanted is None else wanted
    if wanted in names:
        return wanted
    if kind == "split" and SPLIT_WORDS.get(wanted) in names:  # dev.jsonl is the validation split
        return SPLIT_WORDS[wanted]
    if not names:
        raise PackerError(f"{name}: has no {kind}s, so none is called {wanted}.", f"Leave out --{kind}.")
    raise PackerError(f"{name}: has no {wanted} {kind}, only {', '.join(names)}.", f"Pick one with --{kind}.")


def left_out(files: list[str], kept: Iterable[str]) -> str:
    """For a warning: "2 files (such as a.txt)". Empty if all are kept."""
    others = sorted(set(files).difference(kept))
    return f"{plural(len(others), 'file')} (such as {others[0]})" if others else ""


def files_by_name(name: str, files: list[str], part: Part, warnings: list[str]) -> list[str]:
    """With no card, a subset is a subfolder. A file whose path names no split counts as training data."""
    if part.subset is not None and files:
        folder = choose(name, "subset", [file.split("/")[0] for file in files if "/" in file], part.subset, warnings)
        files = [file for file in files if file.startswith(f"{folder}/")]
    if not files:
        return []
    named = {file: split_named_in(file) for file in files}
    splits = {file: split or "train" for file, split in named.items()}
    split = choose(name, "split", splits.values(), part.split, [])
    chosen = [file for file in files if splits[file] == split]
    unnamed = [file for file in chosen if not named[file]]
    if unnamed and "train" in named.values():
        if part.split is not None:
            kept = [file for file in chosen if named[file]]
            warnings.append(f"{name}: packer skipped {left_out(chosen, kept)} of no split.")
            return kept
        if chosen != files:  # all.jsonl beside train.jsonl and test.jsonl holds the test records
            raise PackerError(
                f"{name}: has splits, and {unnamed[0]} is in none of them, so it may hold records of any.",
                "Pass --split train to leave it out, or name what you want to read.",
            )
    if part.split is None and chosen != files:
        others = ", ".join(other for other in dict.fromkeys(splits.values()) if other != split)
        warnings.append(
            f"{name}: only the train split was read, not {others}, which leaves out {left_out(files, chosen)}. "
            "To read another, name only this input and pass --split."
        )
    return chosen


def configs_of(card: Source | None) -> list[dict]:
    """One for each subset. Empty if no card declares any."""
    text = Path(card.fetch()[0]).read_bytes().decode("utf-8-sig", "replace") if card else ""
    header = re.match(r"\s*---\s*\n(.*?\n)---", text, re.DOTALL)
    if not card or not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return []
    import yaml

    try:
        # BaseLoader leaves every value text, so that a subset may be called 2024 or no.
        configs = yaml.load(header[1], yaml.BaseLoader)["configs"]
        return [config | {"patterns": _patterns_by_split(config)} for config in configs]
    except (yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise PackerError(f"{card.name}: its configs cannot be read ({cause}).", "Name the files.") from None


def files_by_card(name: str, files: list[str], configs: list[dict], part: Part, warnings: list[str]) -> list[str]:
    files = [file for file in files if DATA_NAME.search(file) or BUNDLE_NAME.search(file)]
    patterns = {pattern for config in configs for split in config["patterns"].values() for pattern in split}
    matches = {pattern: list(filter(glob_expression(pattern).fullmatch, files)) for pattern in patterns}
    if some := left_out(files, chain(*matches.values())):
        warnings.append(f"{name}: packer skipped {some} that README.md does not list.")
    subsets = {str(config.get("config_name", "default")): config for config in configs}
    marked = (subset for subset, config in subsets.items() if str(config.get("default")).lower() == "true")
    config = subsets[choose(name, "subset", subsets, part.subset, warnings, next(marked, "default"))]
    if "data_files" not in config:  # the paths name the splits
        (pattern,) = config["patterns"]["train"]
        folder = pattern.removesuffix("**")
        inside = [file.removeprefix(folder) for file in matches[pattern]]
        return [folder + file for file in files_by_name(name, inside, Part(part.split), warnings)]
    split = choose(name, "split", config["patterns"], part.split, warnings)
    if missing := [pattern for pattern in config["patterns"][split] if not matches[pattern]]:
        raise PackerError(
            f"{name}: README.md lists {missing[0]} for the {split} split, but no data file matches it.",
            "Download those files, or name the files to read.",
        )
    return list(dict.fromkeys(file for pattern in config["patterns"][split] for file in matches[pattern]))


def _patterns_by_split(config: dict) -> dict[str, list[str]]:
    folder, data_files = PurePosixPath(config.get("data_dir", "")), config.get("data_files", "**")
    if isinstance(data_files, dict):
        paths = data_files
    elif data_files and all(isinstance(entry, dict) for entry in data_files):
        paths = {entry["split"]: entry["path"] for entry in data_files}
    else:
        paths = {"train": data_files}
    lists = {split: [path] if isinstance(path, str) else path for split, path in paths.items()}
    return {split: [str(folder / path) for path in lists[split]] for split in lists}


def glob_expression(pattern: str) -> re.Pattern:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(re.sub(r"(?<=[^/*])\*\*+|\*\*+(?=[^/])", "*", pattern)))
