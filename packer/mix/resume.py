"""`from_step` in a recipe: what the run in --out has trained, in terms of the samples that the recipe gives now.

The new tokens/ holds the trained samples too, and the plan passes over them. So a later change knows the whole run.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from packer.arrays import offsets_of, places_in
from packer.audit.find.texts import mixed
from packer.audit.samples import digests
from packer.errors import PackerError
from packer.mix.recipe import Recipe
from packer.mix.records import Copy, Records
from packer.mix.sources import Run
from packer.model import Json
from packer.plan.resume import Past
from packer.store.arrow import flat, map_stream, sizes_of, view
from packer.store.manifest import MANIFEST
from packer.store.tokens import TokensFolder, batch_labels


class Begun(NamedTuple):
    """A run in progress. Each array has an entry for each sample of the recipe's sources."""

    done: np.ndarray  # how often it was trained
    picked: np.ndarray | None  # if the recipe's mixture is unchanged: for each phase, its appearances by the end of it


def past_of(recipe: Recipe, part: Path) -> Past | None:
    if (step := recipe.balance.get("from_step")) is None:
        return None
    with recipe.at("balance", "from_step"):
        if not (part / "shards" / MANIFEST).exists():
            raise PackerError(
                "`from_step` needs the shards that the run trained on, and --out has none.",
                "Name the folder of that run's build. If it is in a bucket, build on a local copy and upload that.",
            )
        past = Past(TokensFolder(part), step)
        if recipe.group_by != past.shards.settings["group_by"]:
            raise PackerError(
                "the run has other groups than the recipe, so some would be half trained.",
                "Keep its `group_by` and `drop_incomplete`, or take out `from_step` and write elsewhere.",
            )
    return past


def begun_in(past: Past | None, recipe: Recipe, records: Records, made_from: Json) -> Begun:
    """`made_from` has the keys of the new manifest that say what decides the mixture."""
    if past is None:
        return Begun(np.zeros(len(records.owner), np.int16), None)
    tokens = TokensFolder(past.shards.root)
    new = [(its.name, 0, map_stream(its.path / file["name"])[0]) for its in records.sources for file in its.files]
    old = ((file["source"], file["copy"], batch) for file, batch in zip(tokens.files, tokens.batches(), strict=True))
    keys, old_keys = _keys(new), _keys(old)
    order = np.argsort(keys)
    samples = order.take(np.searchsorted(keys, old_keys, sorter=order), mode="clip")  # the new id of each old one
    is_found = keys[samples] == old_keys

    def times(which: np.ndarray) -> np.ndarray:
        return np.bincount(samples[which], minlength=len(keys)).astype(np.int16)

    if is_found.all() and _mixture_of(tokens.manifest) == _mixture_of(made_from):
        phases = np.zeros(len(tokens)) if (stated := tokens.phases()) is None else stated
        picked = np.stack([times(phases <= phase) for phase in range(len(recipe.phases))])
        return Begun(times(past.is_trained), picked)

    is_trained = _trained_before_change(past, recipe)
    if len(lost := np.flatnonzero(is_trained & ~is_found)):
        raise recipe.fault(
            ("sources", tokens.source_of(int(lost[0]))),
            f"no longer gives {tokens.describe(int(lost[0]))}, which the run has trained.",
            "Keep the tokenizer, the `date`, and each source's name, options and lines as they were; new lines may "
            "follow. To train no more of a source, give it `share: 0`.",
        )
    return Begun(times(is_trained), None)


def remix_if_changed(past: Past, run: Run, begun: Begun, copies: Iterable[Copy]) -> None:
    """Tell the plan which of the new tokens/ the run has trained. Those are the first copies of each sample."""
    is_same = TokensFolder(run.stage.new / "train").fingerprint == past.shards.manifest["tokens_fingerprint"]
    if begun.picked is None or not is_same:
        _trained_before_change(past, run.recipe)
        past.remix(np.concatenate([begun.done[copy.samples][copy.is_chosen] > copy.number for copy in copies]))


def _trained_before_change(past: Past, recipe: Recipe) -> np.ndarray:
    if max(past.shards.settings["epochs"], recipe.balance.get("epochs", 1)) > 1:
        raise recipe.fault(
            ("balance", "from_step"),
            "cannot change the mixture of a run with several `epochs`.",
            "Go on with the run's own recipe. For a run that can change, give its sources a `repeat` in their place.",
        )
    return past.trained_in_run()


def _mixture_of(manifest: Json) -> list:
    keys = {key: value for key, value in manifest["recipe"].items() if key not in ("balance", "check")}
    return [keys, manifest["input_fingerprint"], manifest["test_fingerprints"]]


def _keys(files: Iterable[tuple[str, int, pa.RecordBatch]]) -> np.ndarray:
    """For each sample, a hash of its source, file, line, ids and mask. Each file comes with its source and copy."""
    by_file, copies = [], []
    for source, copy, batch in files:
        ids, names = batch.column("input_ids"), batch.column("source").dictionary_encode()
        hashes = [xxhash.xxh3_64_intdigest(f"{source}/{name}".encode()) for name in names.dictionary.to_pylist()]
        keys = np.array(hashes, np.uint64)[view(names.indices)] + view(batch.column("line")).astype(np.uint64)
        for values in flat(ids), batch_labels(batch):
            keys = mixed(keys) + digests(values, offsets_of(sizes_of(ids))[:-1], sizes_of(ids))
        by_file.append(mixed(keys))
        copies.append(np.full(len(keys), copy, np.uint64))
    keys = np.concatenate(by_file)
    # One record may hold the same rollout twice.
    return keys + places_in(np.unique(keys + np.concatenate(copies), return_inverse=True)[1]).astype(np.uint64)
