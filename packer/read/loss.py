"""The keys with which a record, a message or a part weighs its loss or switches it off. Weights multiply."""

import math
import re
from typing import Any

from packer.errors import InvalidRecord
from packer.options import MAX_WEIGHT
from packer.read.fields import Fields, column_flag, structure
from packer.read.keys import LABEL, WEIGHTS, plain_key
from packer.read.transcript import Fragment, Transcript

ON_OR_OFF = ("loss", "lossmask", "steplossmask", "outputwithloss", "train", "training", "trainable", "masked")
SWITCHES = frozenset((*WEIGHTS, *ON_OR_OFF))
LISTS_OF_WEIGHTS = ("weights", "lossweights")
MESSAGE_MASKS = frozenset((*SWITCHES, *LISTS_OF_WEIGHTS, "lossmasks", "trainmask"))
METADATA = ("metadata", "meta")
ABOUT_LOSS = frozenset((*SWITCHES, *LABEL, *METADATA))
WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def as_number(value: Any) -> float | None:
    """True is 1 and false is 0, also as the text of a table's cell."""
    if isinstance(value, str):
        try:
            return float(WORDS.get(value.strip().lower(), value.replace(",", ".")))
        except ValueError:
            return None
    return value if isinstance(value, int | float) else None


def _weight(name: str, value: Any, path: str, is_certain: bool = True) -> float | None:
    """What the switch of this name multiplies the loss by.

    Where its name may mean something else, as in `loss: 2.3`, a value that does not fit gives None.
    """
    number, is_weight = as_number(value), name in WEIGHTS or name in LISTS_OF_WEIGHTS
    if number is not None and (is_weight or number in (0, 1)):
        require_in_range(number, path)
        return 1 - number if name == "masked" else number
    if is_certain and value not in (None, ""):
        wanted = "it must be a number" if is_weight else "loss is on or off, so it must be 0 or 1"
        raise InvalidRecord("malformed", f"{path} is {value!r:.60}; {wanted}.")
    return None


def require_in_range(weight: float, path: str) -> None:
    if not 0 <= weight <= MAX_WEIGHT:
        raise InvalidRecord("malformed", f"{path} is {weight!s:.60}; a weight must be from 0 to {MAX_WEIGHT:,}.")


def is_applied(path: str, transcript: Transcript) -> bool:
    """Of a weight other than 0 and 1. If it is kept, the user's trainer may apply it, and it must not count twice."""
    is_kept = path in transcript.options.keep and path not in transcript.options.columns.get("weight", ())
    transcript.findings.add("odd:kept_weight" if is_kept else "changed:weighted")
    return not is_kept


def weight_of(fields: Fields, transcript: Transcript) -> float:
    """Of a message, a part or a call. It is 0 if the loss is off."""
    if ABOUT_LOSS.isdisjoint(fields.keys):
        return 1
    given = [_weight(name, fields.get(name), fields.path(name)) for name in fields.keys if name in SWITCHES]
    weights = [weight for weight in given if weight is not None]
    if fields.in_answer and (verdict_of(fields) is False or _is_off_in_metadata(fields)):
        weights = [0]
    if weights:
        transcript.switch(fields.place, all(weights))
    if weights and all(weights) and not fields.in_answer:
        transcript.findings.add("odd:loss_on_prompt")
    if (weight := math.prod(weights)) not in (0, 1):
        transcript.findings.add("changed:weighted")
    return weight


def _is_off_in_metadata(answer: Fields) -> bool:
    """A `loss` of 0.0 there is a measurement."""
    for holder in METADATA:
        metadata = structure(answer.peek(holder))
        for key, value in metadata.items() if isinstance(metadata, dict) else ():
            if (name := plain_key(key)) not in SWITCHES or (name == "loss" and isinstance(value, float)):
                continue
            weight = _weight(name, value, path := f"{answer.path(holder)}.{key}", is_certain=False)
            if weight == 0:
                return True
            if weight not in (None, 1):
                raise _may_be_no_weight(path, value, f"Move it to {answer.place} if it does, or else remove it")
    return False


def _may_be_no_weight(path: str, value: Any, way_out: str) -> InvalidRecord:
    detail = f"{path} is {value}, and packer cannot tell whether that weighs the loss."
    return InvalidRecord("malformed", detail, way_out)


def verdict_of(fields: Fields) -> bool | None:
    """A label other than true and false, or 1 and 0, may be a class or a right answer. It stays unread."""
    if {as_number(fields.peek(name)) for name in LABEL} >= {0, 1}:
        detail = f"{' and '.join(map(fields.path, LABEL))} contradict each other."
        raise InvalidRecord("malformed", detail, "Remove the wrong one")
    label = fields.peek(*LABEL)
    if as_number(label) not in (0, 1) or str(label).strip().lower() in ("yes", "no"):
        return None
    return as_number(fields.get(*LABEL)) == 1


def record_weight(record: Fields, transcript: Transcript) -> float:
    """A record's `weight` may as well be in kilograms. --column weight makes it a `loss_weight`."""
    for name in filter(SWITCHES.__contains__, record.keys):
        path, is_named = record.path(name), name in WEIGHTS and "weight" in transcript.options.columns
        if (weight := _weight(name, record.peek(name), path, is_certain=is_named)) is None:
            continue
        record.get(name)
        if weight not in (0, 1) and name == "weight":
            if path not in transcript.options.keep:
                way_out = f"Pass {column_flag('weight', path)} if it does, or else --keep {path}"
                raise _may_be_no_weight(path, weight, way_out)
            weight = 1
        transcript.switch(record.place, weight if weight in (0, 1) or is_applied(path, transcript) else 1)
    return transcript.switches.get(record.place, 1)


def read_message_masks(record: Fields, count: int, path: str, transcript: Transcript) -> None:
    """A list beside the `count` messages under `path`, with a switch for each."""
    for name in filter(MESSAGE_MASKS.__contains__, record.keys):
        values, key = structure(record.peek(name)), record.path(name)
        if not (isinstance(values, list) and values) or (key in transcript.options.keep and len(values) != count):
            continue
        if len(values) != count:
            detail = f"{key} has {len(values):,} values, but {path} has {count:,} messages."
            raise InvalidRecord("malformed", detail, "Give it one value for each message")
        record.get(name)
        transcript.findings.add("changed:message_mask_applied")
        for index, value in enumerate(values):
            if (weight := _weight(name, value, f"{key}[{index}]")) is not None:
                transcript.switch(f"{path}[{index}]", weight if weight in (0, 1) or is_applied(key, transcript) else 1)


def with_details(texts: list[Fragment], message: Fields, *names: str) -> list[Fragment]:
    """Apply axolotl's `train_detail`: only its ranges with `train` have loss, and a range includes its end."""
    if message.find(*names) is None:
        return texts
    mask = bytearray(sum(len(text) for text, _ in texts))  # 1 for each character with loss
    ranges = [_range_of(detail, len(mask)) for detail in message.children(*names)]
    for trained, start, end in sorted(ranges, reverse=True):  # where two overlap, the one without loss is laid last
        mask[start:end] = bytes([trained]) * (end - start)
    parts, start = [], 0
    for text, weight in texts:
        for run in re.finditer(b"\0+|\1+", mask[start : start + len(text)]):
            parts.append(Fragment(text[run.start() : run.end()], weight * run[0][0]))
        start += len(text)
    return parts or texts


def _range_of(detail: Fields, length: int) -> tuple[bool, int, int]:
    first, last, trained = (as_number(detail.get(name)) for name in ("beginoffset", "endoffset", "train"))
    if first is None or last is None or trained not in (0, 1) or first % 1 or last % 1 or not 0 <= first <= last + 1:
        wanted = "`train`, a `begin_offset`, and an `end_offset` that does not lie before it"
        raise InvalidRecord("malformed", f"{detail.place} must have {wanted}.")
    return bool(trained), int(min(first, length)), int(min(last + 1, length))
