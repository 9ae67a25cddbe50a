"""packer.diff: what changed in the training data between two output folders.

Each folder is read once, for a few hashes a sample, and those give the counts. Only the examples are spelled.
"""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arguments import takes
from packer.arrays import offsets_of, positions_in
from packer.audit.differences import example_of, setting_differences, template_lines
from packer.audit.find.texts import mixed
from packer.audit.samples import digests, field_digests, is_preferred, span_starts
from packer.model import ANSWER_ROLES, NO_LOSS, Json, Role
from packer.options import CHANGES, Diff
from packer.store.arrow import flat, map_verified, sizes_of, view
from packer.store.builds import on_disk, parts_of
from packer.store.images import image_hashes
from packer.store.tokens import TokensFolder, batch_labels, batch_weights, has_weights
from packer.warning_table import Warn
from packer.workers import Workers

TOKENS_WORTH_A_POOL = 100_000_000  # about a second of work
EXAMPLES = 3  # of each kind of change
NONE = -1  # in place of the old side of an added sample, and the new side of a removed one


@takes(Diff)
def diff(options: Diff) -> Json:
    """Do what `packer diff` does, and return what its `--json` prints.

    Folders that differ have `"alike": False`. They have `"ok": False` too, unless `fail_on` names only other kinds.
    """

    def compared_with(old: Path) -> Json:
        return on_disk(options.new, lambda new: _diff(old, new, options), with_shards=False)

    return on_disk(options.old, compared_with, with_shards=False)


def _diff(old: Path, new: Path, options: Diff) -> Json:
    old_parts, new_parts = ([TokensFolder(part) for part in parts_of(root)] for root in (old, new))
    by_content = all(part.hash_column for part in old_parts + new_parts)
    is_large = sum(part.manifest["counts"]["tokens"] for part in old_parts + new_parts) >= TOKENS_WORTH_A_POOL
    with Workers(options.workers if is_large else 1, None) as pool:
        before, after = _Side(old_parts, by_content, pool), _Side(new_parts, by_content, pool)

    not_sought = old_parts[0].warnings_not_sought + new_parts[0].warnings_not_sought
    warnings = _changed(before.warnings(not_sought), after.warnings(not_sought))
    changes = _match(before.samples, after.samples)
    counts = {name: len(pairs) for name, pairs in changes.items()}
    return {
        "ok": not any(counts[kind] for kind in options.fail_on or CHANGES),
        "fail_on": options.fail_on,
        "alike": len(before.samples.ids) == len(after.samples.ids) == counts["same"],
        "old": str(old),
        "new": str(new),
        "differences": setting_differences(old_parts[0], new_parts[0]),
        "template_diff": template_lines(old_parts[0], new_parts[0]),
        "matched_by": "content" if by_content else "line",
        **counts,
        "sources": _by_source(before, after, changes),
        "totals": _beside(before.sizes, after.sizes) | warnings,
        "rejected_by_reason": _changed(before.rejected, after.rejected),
        "examples": [
            {"change": name, **example_of(before.find(old_number), after.find(new_number))}
            for name, pairs in changes.items()
            if name != "same"
            for old_number, new_number in pairs[np.linspace(0, len(pairs) - 1, min(len(pairs), EXAMPLES), dtype=int)]
        ],
    }


class _Hashes(NamedTuple):
    """Each array has an entry for each sample."""

    record: np.ndarray  # of its record's content (or else its place), its part of a build, and its side of a preference
    source: np.ndarray  # of its source's name
    ids: np.ndarray  # and its images
    mask: np.ndarray
    weights: np.ndarray  # 0 if it has none but 0 and 1
    weight_runs: np.ndarray  # of the same without their lengths
    messages: np.ndarray  # of which messages have loss
    turns: np.ndarray  # a count
    notes: np.ndarray  # the warnings that tokenize stored


class _File(NamedTuple):
    folder: Path
    entry: Json  # in the manifest
    part: int
    hash_column: str | None
    task: str


class _Side:
    """One of the two folders. Its samples are numbered on through the parts of a build."""

    def __init__(self, parts: list[TokensFolder], by_content: bool, pool: Workers) -> None:
        self._parts = parts
        files = (
            _File(part.path.absolute(), entry, number, part.hash_column if by_content else None, part.task)
            for number, part in enumerate(parts)
            for entry in part.files
        )
        with closing(pool.run(_hash_file, files)) as results:
            by_file, names = zip(*results, strict=True)
        self.samples = _Hashes(*map(np.concatenate, zip(*by_file, strict=True)))
        self.source_names = {source: name for its in names for source, name in its.items()}
        counts = [part.manifest["counts"] for part in parts]
        self.sizes = {
            key: sum(its[key] for its in counts) for key in ("samples", "tokens", "trained_tokens", "rejected")
        }
        self.rejected = counts[0]["rejected_by_reason"]  # a validation part rejects nothing

    def find(self, number: int) -> tuple[TokensFolder, int] | None:
        """The part that holds this sample, and its id there."""
        if number == NONE:
            return None
        first = self._parts[0]
        return (first, int(number)) if number < len(first) else (self._parts[1], int(number) - len(first))

    def warnings(self, not_sought: list[str]) -> dict[str, int]:
        known = (warning for warning in Warn if warning.name not in not_sought)
        return {str(warning.name): int(np.count_nonzero(self.samples.notes & warning.value)) for warning in known}


def _hash_file(file: _File) -> tuple[_Hashes, dict[int, str]]:
    """Also returns the names of the file's sources, by their hash."""
    (batch,) = map_verified(file.folder, file.entry)
    paths = batch.column("source").dictionary_encode()
    # In a recipe, a source is a name for any number of files.
    names = [file.entry.get("source", path) for path in paths.dictionary.to_pylist()]
    lines = view(batch.column("line")).astype(np.uint64)
    place = field_digests(paths.dictionary.to_pylist())[view(paths.indices)] ^ lines
    content = view(batch.column(file.hash_column)).astype(np.uint64) if file.hash_column else place
    lengths, has_loss = sizes_of(batch.column("input_ids")), batch_labels(batch) != NO_LOSS
    weights, weight_runs = _hashes_of_weights(batch, lengths, has_loss)
    hashes = _Hashes(
        record=mixed(content) + (2 * file.part + is_preferred(batch, file.task)).astype(np.uint64),
        source=field_digests(names)[view(paths.indices)],
        ids=_hash_of_each(flat(batch.column("input_ids")), lengths) + image_hashes(batch),
        mask=_hash_of_each(has_loss, lengths),
        weights=weights,
        weight_runs=weight_runs,
        messages=_hash_of_messages(batch, has_loss),
        turns=sizes_of(batch.column("turn_ends")),
        notes=view(batch.column("notes")).copy(),  # a view would keep the whole file mapped
    )
    return hashes, dict(zip(field_digests(names).tolist(), names, strict=True))


def _hashes_of_weights(batch: pa.RecordBatch, lengths: np.ndarray, has_loss: np.ndarray) -> np.ndarray:
    """Two lines: of each token's weight, and of the weight of each run of trained tokens, which other ids keep."""
    if not has_weights(batch):
        return np.zeros((2, batch.num_rows), np.uint64)
    weights = batch_weights(batch)
    runs = _hash_of_runs(weights[has_loss], np.arange(batch.num_rows).repeat(lengths)[has_loss], batch.num_rows)
    return np.stack([_hash_of_each(weights, lengths), runs]) * (sizes_of(batch.column("span_weights")) > 0)


def _hash_of_messages(batch: pa.RecordBatch, has_loss: np.ndarray) -> np.ndarray:
    """For each sample, of who speaks in each message and whether with loss.

    No tokenizer and no template changes it: markup and masked system text are left out, and an answer is one message.
    """
    roles, is_trained = flat(batch.column("roles")), np.logical_or.reduceat(has_loss, span_starts(batch))
    samples = np.arange(batch.num_rows).repeat(sizes_of(batch.column("roles")))
    codes = 2 * np.where(np.isin(roles, ANSWER_ROLES), Role.reply, roles) + is_trained
    is_message = (roles != Role.markup) & (is_trained | (roles != Role.system))
    return _hash_of_runs(codes[is_message], samples[is_message], batch.num_rows)


def _hash_of_runs(values: np.ndarray, samples: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` samples, of its values without those that repeat the one before."""
    starts_run = (np.diff(samples, prepend=-1) != 0) | (np.diff(values, prepend=-1) != 0)
    return _hash_of_each(values[starts_run], np.bincount(samples[starts_run], minlength=count))


def _hash_of_each(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return digests(values, offsets_of(sizes)[:-1], sizes)


def _match(old: _Hashes, new: _Hashes) -> dict[str, np.ndarray]:
    """For each kind of change, a line for each old sample and the new one that it became.

    Only samples of one record can match. A record may have several: it gives one a turn, it stands in the data twice,
    or a recipe repeats it. So they are matched in rounds, the most alike first. What is left was added or removed.
    """
    old_left, new_left = np.arange(len(old.ids)), np.arange(len(new.ids))

    def take(*rounds: tuple[str, ...]) -> np.ndarray:
        nonlocal old_left, new_left
        taken = []
        # Among equal candidates, the source decides who is left over, and so under which source it is counted.
        for columns in (("record", *alike, *near) for alike in rounds for near in (["source"], [])):
            keys = _keys(old, columns, old_left), _keys(new, columns, new_left)
            _, in_old, in_new = np.intersect1d(*keys, assume_unique=True, return_indices=True)
            taken.append(np.column_stack([old_left[in_old], new_left[in_new]]))
            old_left, new_left = np.delete(old_left, in_old), np.delete(new_left, in_new)
        pairs = np.concatenate(taken)
        return pairs[np.argsort(pairs[:, 1])]

    def differing(column: str, pairs: np.ndarray) -> np.ndarray:
        return pairs[getattr(old, column)[pairs[:, 0]] != getattr(new, column)[pairs[:, 1]]]

    same, only_weights, only_mask = take(("ids", "mask", "weights")), take(("ids", "mask")), take(("ids",))
    ids_changed = take(("turns",), ())
    # One kind of change must not hide another from a gate, so a sample may count under several.
    return {
        "same": same,
        "ids_changed": ids_changed,
        "mask_changed": np.vstack([only_mask, differing("messages", ids_changed)]),
        "weights_changed": np.vstack([only_weights, differing("weight_runs", np.vstack([only_mask, ids_changed]))]),
        "added": np.column_stack([np.full_like(new_left, NONE), new_left]),
        "removed": np.column_stack([old_left, np.full_like(old_left, NONE)]),
    }


def _keys(samples: _Hashes, columns: tuple[str, ...], numbers: np.ndarray) -> np.ndarray:
    """One hash of the named columns. Equal ones are numbered, so that the second of a kind meets the other's second."""
    keys = np.zeros(len(numbers), np.uint64)
    for name in columns:
        keys = mixed(keys + getattr(samples, name)[numbers].astype(np.uint64))
    order, (_, counts) = np.argsort(keys, kind="stable"), np.unique(keys, return_counts=True)
    keys[order] += positions_in(counts).astype(np.uint64)
    return keys


def _by_source(old: _Side, new: _Side, changes: dict[str, np.ndarray]) -> Json:
    """A sample counts under its source in NEW, unless it was removed."""
    names = new.source_names | old.source_names
    by_source = {name: dict.fromkeys(changes, 0) for name in names.values()}
    for name, pairs in changes.items():
        sources = old.samples.source[pairs[:, 0]] if name == "removed" else new.samples.source[pairs[:, 1]]
        for source, count in zip(*np.unique(sources, return_counts=True), strict=True):
            by_source[names[int(source)]][name] = int(count)
    return {name: counts for name, counts in by_source.items() if any(counts.values())}


def _beside(old: dict[str, int], new: dict[str, int]) -> Json:
    return {name: {"old": old.get(name, 0), "new": new.get(name, 0)} for name in old | new}


def _changed(old: dict[str, int], new: dict[str, int]) -> Json:
    return {name: counts for name, counts in _beside(old, new).items() if counts["old"] != counts["new"]}
