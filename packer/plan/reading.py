"""What the planner is told of tokens/: the lengths, the pairs, the groups and the prefixes."""

import json
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from packer.errors import PackerError, plural
from packer.model import Json
from packer.plan.inputs import Groups, Samples
from packer.plan.prefixes import read_prefixes
from packer.store.arrow import view
from packer.store.kept import TASK_FIELDS
from packer.store.tokens import TokensFolder


def read_samples(tokens: TokensFolder, lengths: np.ndarray, settings: Json) -> Samples:
    groups = None if settings["group_by"] is None else _read_groups(tokens, settings["group_by"])
    prefixes = read_prefixes(tokens, groups.ids if groups else None) if settings["share_prefixes"] else None
    return Samples(lengths, groups, tokens.task == "dpo", tokens.describe, tokens.phases(), prefixes, tokens.image_work)


def _read_groups(tokens: TokensFolder, field: str) -> Groups:
    if field not in tokens.kept:
        raise PackerError(
            f"--group-by {field}: {tokens.path} has no such field.", f"Run `packer tokenize` again with --keep {field}."
        )
    if tokens.task == "dpo" and field == TASK_FIELDS["dpo"]:
        raise PackerError(f"--group-by {field} would split every pair.", "Leave it out: pairs always stay together.")
    if count := tokens.manifest["counts"]["changed_by_reason"].get("split_for_reasoning"):
        raise PackerError(
            f"--group-by {field}: tokenize split {plural(count, 'record')} into turns to train all reasoning, and each "
            "turn would count as a member of its group.",
            "Tokenize again with --train-on last, or with --no-split-turns.",
        )
    # A group's number, by its source and copy, and then by its value. It is freed before planning starts.
    numbers: dict[tuple, dict[Hashable, int]] = defaultdict(dict)
    ids, count = np.empty(len(tokens), np.int64), 0
    for sample, (source, copy, value) in enumerate(tokens.group_values(field)):
        ids[sample] = number = numbers[source, copy].setdefault(_key(value), count)
        count += number == count
    lost, sources = np.zeros((2, count), np.int64)
    for entry in tokens.rejected():
        key, known = _key(entry.get("fields", {}).get(field)), numbers[entry.get("recipe_source"), 0]
        if key in known:
            lost[known[key]] += 1
    names = [source for source, _ in numbers]
    for (source, _), known in numbers.items():
        sources[np.fromiter(known.values(), np.int64)] = names.index(source)

    def describe(number: int) -> str:
        value = tokens.sample(int((ids == number).argmax())).column(field)[0].as_py()
        source = names[sources[number]]
        return f"{field}={_key(value)!r:.80}" + (f" of the source {source}" if source else "")

    return Groups(ids, lost, describe, sources)


def require_uncut(tokens: TokensFolder, groups: Groups, planned: np.ndarray) -> None:
    """A member's reward was earned by its whole record, also by the turns that were cut."""
    by_file = [view(batch["full_length"]) * (view(batch["turns_cut"]) > 0) for batch in tokens.batches()]
    uncut = np.concatenate(by_file)  # the length that a shortened sample had, and 0 for the others
    if len(shortened := np.unique(planned[uncut[planned] > 0])):
        first = int(shortened[0])
        raise PackerError(
            f"tokenize shortened {plural(len(shortened), 'sample')}, such as {tokens.describe(first)} in the group "
            f"{groups.describe(int(groups.ids[first]))}. A kept reward describes the whole record, so the group's "
            "advantages would be biased.",
            f"Tokenize again with --max-length {uncut[shortened].max()}, or remove those records and pass "
            "--drop-incomplete.",
        )


def _key(value: Any) -> Hashable:
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value
