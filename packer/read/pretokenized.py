"""Records that already hold token ids: one sample, a packed row, or a group of rollouts."""

from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from packer.errors import InvalidRecord
from packer.model import NO_LOSS, Pretokenized
from packer.read.fields import Fields, structure, wrong_type
from packer.read.loss import is_applied, require_in_range
from packer.read.transcript import Transcript

IDS = ("inputids", "tokens")
MASKS = ("labels", "lossmask", "completionmask", "assistantmasks", "masks")
TOKEN_WEIGHTS = ("weights", "weight", "lossweights", "lossweight")


def has_ids(record: Fields) -> bool:
    return "inputids" in record.keys or ("tokens" in record.keys and "masks" in record.keys)


def read_ids(record: Fields, transcript: Transcript) -> Pretokenized | list[Pretokenized] | None:
    return _samples(record, transcript) if has_ids(record) else None


def read_tokens(record: Fields, transcript: Transcript) -> Pretokenized | list[Pretokenized] | None:
    """Beside a conversation, `tokens` may be only their number, so this layout is tried later."""
    return _samples(record, transcript) if record.find("tokens") and record.find(*MASKS) else None


def _samples(record: Fields, transcript: Transcript) -> Pretokenized | list[Pretokenized]:
    values, path = record.items(*IDS), record.path(*IDS)
    if _is_nested(values):
        return _group(record, values, transcript)
    ids = _numbers(values, path, {int})
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise InvalidRecord("malformed", f"{path} holds a number that cannot be a token id.")
    weights, edges = _weights(record, ids, transcript), _edges(record, ids)
    ids = ids.astype(np.int32)
    if edges is None:
        return Pretokenized(ids, weights)
    return [Pretokenized(ids[start:end], weights[start:end]) for start, end in pairwise(edges)]


def _group(record: Fields, rollouts: list, transcript: Transcript) -> list[Pretokenized]:
    """Each list of the record has one entry a rollout, as Atropos writes them."""
    path = record.path(*IDS)
    names = [name for name in (*MASKS, "attentionmask") if record.find(name)]
    names += [name for name in TOKEN_WEIGHTS if _is_nested(structure(record.peek(name)))]
    columns = {path: rollouts} | {record.path(name): record.items(name) for name in names}
    for key, column in columns.items():
        if len(column) != len(rollouts):
            raise InvalidRecord("malformed", f"{key} has {len(column)} values, but {path} has {len(rollouts)}.")
    samples = []
    for index, rollout in enumerate(rollouts):
        if not isinstance(rollout, list) or _is_nested(rollout):
            raise wrong_type(f"{path}[{index}]", rollout, "a flat list of whole numbers")
        try:
            sample = _samples(Fields({key: column[index] for key, column in columns.items()}), transcript)
        except InvalidRecord as error:
            raise InvalidRecord(error.reason, f"in rollout {index}, {error.detail}", error.way_out) from None
        samples += sample if isinstance(sample, list) else [sample]
    return samples


def _weights(record: Fields, ids: np.ndarray, transcript: Transcript) -> np.ndarray:
    """A token has loss if every mask gives it some, as in TRL. Weights multiply."""
    masks = {name: _mask(record, name, ids) for name in MASKS if name in record.keys and record.peek(name) != ""}
    if "labels" in masks and "lossmask" in masks and (masks["labels"][1:] != masks["lossmask"][1:]).any():
        raise InvalidRecord("malformed", "labels and loss_mask disagree on which tokens have loss.")
    for name in TOKEN_WEIGHTS:
        if not _has_one_a_token(record, name, ids):
            continue
        weights = _per_token(record, name, ids)
        if not _is_binary(weights):
            for place in (weights.argmin(), weights.argmax()):  # both find a NaN
                require_in_range(weights[place], f"{record.path(name)}[{place}]")
            weights = weights if is_applied(record.path(name), transcript) else weights != 0
        masks[name] = weights
    if not masks:
        raise InvalidRecord("malformed", f"{record.path(*IDS)} comes with neither labels nor loss_mask.")
    return reduce(np.multiply, masks.values())


def _mask(record: Fields, name: str, ids: np.ndarray) -> np.ndarray:
    values, path = _per_token(record, name, ids), record.path(name)
    if name == "labels" or (name == "masks" and not _is_binary(values)):
        trained = values != NO_LOSS
        if name == "masks" and (values[trained] == 1).all():
            return trained
        if (wrong := np.flatnonzero(trained & (values != ids))).size:
            detail = f"{path}[{wrong[0]}] is neither {record.path(*IDS)}[{wrong[0]}] nor -100."
            raise InvalidRecord("malformed", detail, f"Give {path} unshifted")
        return trained
    if not _is_binary(values):
        raise InvalidRecord("malformed", f"{path} holds a value other than 0 and 1.")
    return values == 1


def _edges(record: Fields, ids: np.ndarray) -> list[int] | None:
    """Where the samples of a packed row start, and where the last one ends. None if the row is one sample."""
    if record.peek("seqstartid"):
        detail = f"{record.path('seqstartid')} marks a row packed for Megatron, whose loss_mask may be shifted by one."
        raise InvalidRecord("malformed", detail, "Give seq_lengths in its place, with a mask that is not shifted")
    starts = np.empty(0, int)
    if record.find("attentionmask"):
        numbers = _per_token(record, "attentionmask", ids)
        if not numbers.all():
            raise InvalidRecord("malformed", "attention_mask has zeros, so input_ids is padded.", "Remove the padding")
        starts = np.flatnonzero(np.diff(numbers)) + 1  # axolotl and LLaMA-Factory number the samples in it
    if _has_one_a_token(record, "positionids", ids):
        starts = np.union1d(starts, np.flatnonzero(_per_token(record, "positionids", ids)[1:] == 0) + 1)
    if record.peek("seqlengths"):
        lengths = _numbers(record.items("seqlengths"), record.path("seqlengths"), {int})
        if not len(lengths) or lengths.min() < 1 or sum(lengths.tolist()) != len(ids):
            detail = f"{record.path('seqlengths')} must be lengths that add up to the row's {len(ids):,} tokens."
            raise InvalidRecord("malformed", detail)
        return [0, *lengths.cumsum().tolist()]
    return [0, *starts.tolist(), len(ids)] if len(starts) else None


def _has_one_a_token(record: Fields, name: str, ids: np.ndarray) -> bool:
    value = structure(record.peek(name)) if name in record.keys else None
    return isinstance(value, list) and len(value) == len(ids) and not _is_nested(value)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _per_token(record: Fields, name: str, ids: np.ndarray) -> np.ndarray:
    path = record.path(name)
    array = _numbers(record.items(name), path, {int} if name == "labels" else {int, bool, float})
    if len(array) != len(ids):
        raise InvalidRecord("malformed", f"{path} has {len(array)} values, but {record.path(*IDS)} has {len(ids)}.")
    return array


def _numbers(values: list[Any], path: str, allowed: set[type]) -> np.ndarray:
    array = np.array(values) if set(map(type, values)) <= allowed else None
    if array is None or array.dtype == object:
        raise InvalidRecord("malformed", f"{path} must be a flat list of whole numbers.")
    return array
