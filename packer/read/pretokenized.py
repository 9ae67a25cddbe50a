"""Records that already hold token ids."""

import numpy as np

from packer.errors import InvalidRecord
from packer.kinds import NO_LOSS, Pretokenized
from packer.read.fields import Fields


def parse_pretokenized(record: Fields) -> Pretokenized:
    ids = _integers(record, "inputids", None)
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise InvalidRecord("malformed", "input_ids holds a number that is no token id.")
    if record.find("attentionmask") and not _integers(record, "attentionmask", len(ids)).all():
        raise InvalidRecord("malformed", "attention_mask has zeros, so input_ids is padded.", "Remove the padding")
    masks = []
    if record.find("labels"):
        labels = _integers(record, "labels", len(ids))
        masks.append(labels != NO_LOSS)
        if (wrong := np.flatnonzero(masks[0] & (labels != ids))).size:
            raise InvalidRecord(
                "malformed", f"labels[{wrong[0]}] is neither input_ids[{wrong[0]}] nor -100.", "Give labels unshifted"
            )
    if record.find("lossmask"):
        mask = _integers(record, "lossmask", len(ids))
        if ((mask != 0) & (mask != 1)).any():
            raise InvalidRecord("malformed", "loss_mask holds a value other than 0 and 1.")
        masks.append(mask == 1)
    if not masks:
        raise InvalidRecord("malformed", "input_ids comes with neither labels nor loss_mask.")
    if (masks[0][1:] != masks[-1][1:]).any():
        raise InvalidRecord("malformed", "labels and loss_mask disagree on which tokens have loss.")
    return Pretokenized(ids.astype(np.int32), masks[0])


def _integers(record: Fields, name: str, length: int | None) -> np.ndarray:
    values = record.items(name)
    allowed = {int, bool, float} if name.endswith("mask") else {int}
    array = np.array(values) if set(map(type, values)) <= allowed else None
    if array is None or array.dtype == object:
        raise InvalidRecord("malformed", f"{record.path(name)} must be a flat list of whole numbers.")
    if length is not None and len(array) != length:
        raise InvalidRecord("malformed", f"{record.path(name)} has {len(array)} values, but input_ids has {length}.")
    return array
