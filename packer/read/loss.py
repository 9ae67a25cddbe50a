"""The keys with which a record, a message or a part weighs its loss, switches it off, or passes a verdict.

A score, such as `rating: 1` or `reward: 0`, is no verdict.
"""

import math
import re
from functools import lru_cache
from itertools import groupby
from typing import Any

from packer.errors import InvalidRecord
from packer.options import MAX_WEIGHT
from packer.read.fields import LABEL, WEIGHTS, Fields, column_flags, plain_key, structure
from packer.read.transcript import Fragment, Transcript

SWITCHES = frozenset(
    (*WEIGHTS, "loss", "lossmask", "steplossmask", "outputwithloss", "train", "training", "trainable", "masked")
)
MESSAGE_WEIGHTS = ("weights", "lossweights")
MESSAGE_MASKS = frozenset((*SWITCHES, *MESSAGE_WEIGHTS, "lossmasks", "trainmask"))
METADATA = ("metadata", "meta")
VERDICTS = frozenset((*LABEL, *METADATA))
WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# In a lower-case key. A constraint and a glossary are no switches.
LIKE_A_SWITCH = re.compile(r"(?<!cons)(?<!res)train|(?<!g)loss|mask|weight")
# Each is a value of a label, and the last word of a name such as `is_correct`.
GOOD = {"good", "correct", "desirable", "accepted", "approved", "chosen", "preferred", "passed", "success"}
GOOD |= {"successful", "valid", "verified", "resolved", "helpful", "safe", "positive", "liked", "thumbsup", "solved"}
BAD = {"bad", "incorrect", "wrong", "undesirable", "rejected", "failed", "fail", "invalid", "poor", "unhelpful"}
BAD |= {"unsafe", "hallucinated", "negative", "disliked", "dislike", "thumbsdown"}
VERDICT_OF = {word: word in GOOD for word in GOOD | BAD} | {"pos": True, "neg": False}
# The last words of names that switch loss on, and off.
ON = {"train", "training", "trainable", "loss", "weight", "keep", "include", "use"}
OFF = {"mask", "masked", "skip", "ignore", "ignored", "exclude", "excluded"}
LABELS = {"label", "labels", "tag", "verdict", "rating", "ratings", "feedback", "quality", "status", "judgment"}
LABELS |= {"judgement", "judge", "grade", "outcome", "vote", "preference", "evaluation", "correctness"}
NOT_OF_THE_ANSWER = {"n", "num", "count", "prompt", "question", "input", "attention", "special"}
# A switch's name has no other words, unlike `tool_use`, `molecular_weight` or `in_gsm8k_train`.
THE_ANSWER = {"answer", "response", "reply", "completion", "output", "assistant", "sample", "example", "record", "row"}
THE_ANSWER |= {"message", "turn", "step", "this", "on"}
ASKS = {"is", "should"}
IN_A_SWITCH = {*ON, *OFF, *THE_ANSWER, *ASKS, "do", "dont", "no", "not", "be", "to", "for", "in", "from", "with", "has"}
IN_A_SWITCH |= {"used", "compute", "calculate", "calc", "apply", "enable", "need", "chosen", "rejected", "sft", "ok"}
WORD = re.compile(r"[Tt]humbs[_ ]?[A-Za-z]+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def as_number(value: Any) -> float | None:
    """True is 1 and false is 0, also as the text of a table's cell."""
    if isinstance(value, str):
        try:
            return float(WORDS.get(value.strip().lower(), value.replace(",", ".")))
        except ValueError:
            return None
    return value if isinstance(value, int | float) else None


def weight_of(fields: Fields, transcript: Transcript) -> float:
    """Of a message, a part or a call. It is 0 if the loss is off."""
    is_ruled_out = fields.in_answer and fields.has_any(VERDICTS) and _is_ruled_out(fields)
    if not (is_ruled_out or fields.has_any(SWITCHES)):
        return 1
    weights: list[float] = [0] if is_ruled_out else []
    for name in filter(SWITCHES.__contains__, fields.keys):
        was_counted = fields.find(name) in fields.read  # one object may be a call and also a part or a message
        if (value := fields.get(name)) not in (None, "") and not is_ruled_out:
            weight = _required_weight(name, value, fields.path(name))
            weights.append(bool(weight) if was_counted else weight)
    if weights:
        transcript.switch(fields.place, all(weights))
    if weights and all(weights) and not fields.in_answer:
        transcript.findings.add("odd:loss_on_prompt")
    return transcript.counted(math.prod(weights))


def _is_ruled_out(answer: Fields) -> bool:
    """By its label, or by a switch in its metadata."""
    return verdict_of(answer) is False or any(_holds_switch_off(answer, name) for name in METADATA)


def _holds_switch_off(answer: Fields, name: str) -> bool:
    """A `loss` of 0.0 in metadata is a measurement."""
    if not isinstance(value := structure(answer.peek(name)), dict):
        return False
    keys = {plain_key(key): item for key, item in value.items()}
    if isinstance(keys.get("loss"), float):
        del keys["loss"]
    weights = {key: _weight(key, keys[key], f"{answer.path(name)}.{key}") for key in SWITCHES.intersection(keys)}
    for key, weight in weights.items():
        if weight not in (None, 0, 1):
            detail = f"{answer.path(name)}.{key} is {weight:g}, and packer cannot tell whether that weighs the loss."
            raise InvalidRecord("malformed", detail, f"Move it to {answer.place} if it does, or else remove it")
    return 0 in weights.values()


def require_labels_agree(fields: Fields) -> None:
    if {as_number(fields.peek(name)) for name in LABEL} >= {0, 1}:
        detail = f"{' and '.join(map(fields.path, LABEL))} contradict each other."
        raise InvalidRecord("malformed", detail, "Remove the wrong one")


def verdict_of(fields: Fields) -> bool | None:
    """A label other than true and false, or 1 and 0, may be a class or a right answer. It stays unread."""
    require_labels_agree(fields)
    label = fields.peek(*LABEL)
    if as_number(label) not in (0, 1) or str(label).strip().lower() in ("yes", "no"):
        return None
    return as_number(fields.get(*LABEL)) == 1


def record_weight(record: Fields, transcript: Transcript) -> float:
    """A record's column may have a switch's name and mean something else, as `loss: 2.3` does. That stays unread."""
    for name in filter(SWITCHES.__contains__, record.keys):
        value, path = record.peek(name), record.path(name)
        is_named = name in WEIGHTS and value != "" and "weight" in transcript.options.columns
        weight = _required_weight(name, value, path) if is_named else _weight(name, value, path)
        if weight is None:
            continue
        record.get(name)
        if weight not in (0, 1) and name == "weight":
            _require_kept(weight, path, transcript)
            weight = 1
        elif weight not in (0, 1) and is_left_to_trainer(path, transcript):
            weight = 1
        transcript.switch(record.place, weight)
    return transcript.switches.get(record.place, 1)


def _require_kept(weight: float, path: str, transcript: Transcript) -> None:
    """A record's `weight` may as well be in kilograms. --column weight would have made it a `loss_weight`."""
    if path not in transcript.options.keep:
        detail = f"{path} is {weight:g}, and packer cannot tell whether that weighs the loss."
        way_out = f"Pass {column_flags(('weight', path))} if it does. If it means something else, pass --keep {path}"
        raise InvalidRecord("malformed", detail, way_out)


def is_left_to_trainer(path: str, transcript: Transcript) -> bool:
    """Of a weight other than 0 and 1. If it is kept, the user's trainer may apply it, and it must not count twice."""
    is_kept = path in transcript.options.keep and path not in transcript.options.columns.get("weight", ())
    if is_kept:
        transcript.findings.add("odd:kept_weight")
    return is_kept


def read_message_masks(record: Fields, count: int, path: str, transcript: Transcript) -> None:
    """A list beside the `count` messages under `path`, with a switch for each."""
    for name in filter(MESSAGE_MASKS.__contains__, record.keys):
        values, key = structure(record.peek(name)), record.path(name)
        is_kept = key in transcript.options.keep
        if not (isinstance(values, list) and values) or (is_kept and len(values) != count):
            continue
        if len(values) != count:
            detail = f"{key} has {len(values):,} values, but {path} has {count:,} messages."
            raise InvalidRecord("malformed", detail, "Give it one value for each message")
        record.get(name)
        transcript.findings.add("changed:message_mask_applied")
        for index, value in enumerate(values):
            if value is not None:
                weight = _required_weight(name, value, f"{key}[{index}]")
                is_left = weight not in (0, 1) and is_left_to_trainer(key, transcript)
                transcript.switch(f"{path}[{index}]", 1 if is_left else weight)


def require_in_range(weight: float, path: str) -> None:
    if not 0 <= weight <= MAX_WEIGHT:
        raise InvalidRecord("malformed", f"{path} is {weight!s:.60}; a weight must be from 0 to {MAX_WEIGHT:,}.")


def _weight(name: str, value: Any, path: str) -> float | None:
    """What this value multiplies the loss by. None if it is no value for this switch."""
    if (number := as_number(value)) is None:
        return None
    if name in WEIGHTS or name in MESSAGE_WEIGHTS:
        require_in_range(number, path)
    elif number not in (0, 1):
        return None
    return 1 - number if name == "masked" else number


def _required_weight(name: str, value: Any, path: str) -> float:
    if (weight := _weight(name, value, path)) is None:
        is_weight = name in WEIGHTS or name in MESSAGE_WEIGHTS
        wanted = "it must be a number" if is_weight else "loss is on or off, so it must be 0 or 1"
        raise InvalidRecord("malformed", f"{path} is {value!r:.60}; {wanted}.")
    return weight


def with_details(fragments: list[Fragment], message: Fields, *names: str) -> list[Fragment]:
    """Apply axolotl's `train_detail`: only its ranges with `train` have loss, and a range includes its end."""
    if message.find(*names) is None:
        return fragments
    text = "".join(fragment.value for fragment in fragments)
    mask = bytearray(len(text))  # 1 for each character with loss
    ranges = [_range_of(detail, len(text)) for detail in message.children(*names)]
    for trained, start, end in sorted(ranges, reverse=True):  # where two overlap, the one without loss is laid last
        mask[start:end] = bytes([trained]) * (end - start)
    parts, start = [], 0
    for value, weight in fragments:
        for run in re.finditer(b"\0+|\1+", mask[start : start + len(value)]):
            parts.append(Fragment(value[run.start() : run.end()], weight * run[0][0]))
        start += len(value)
    runs = groupby(parts, lambda part: part.weight)
    return [Fragment("".join(part.value for part in run), weight) for weight, run in runs] or fragments


def _range_of(detail: Fields, length: int) -> tuple[bool, int, int]:
    first, last = as_number(detail.get("beginoffset")), as_number(detail.get("endoffset"))
    trained = _weight("train", detail.get("train"), detail.path("train"))
    if first is None or last is None or trained is None or first % 1 or last % 1 or not 0 <= first <= last + 1:
        wanted = "`train`, a `begin_offset`, and an `end_offset` that does not lie before it"
        raise InvalidRecord("malformed", f"{detail.place} must have {wanted}.")
    return bool(trained), int(min(first, length)), int(min(last + 1, length))


def label_of(value: Any) -> bool | None:
    """True and false, 1 and 0, or a word such as good or bad."""
    if (number := as_number(value)) is not None:
        return number == 1 if number in (0, 1) else None
    word = re.sub(r"[\s_-]", "", value.lower()) if isinstance(value, str) and len(value) < 20 else ""
    return VERDICT_OF.get(word)


@lru_cache(1024)
def kind_of(key: str) -> tuple[str, int] | None:
    """A name's kind, which is "switch", "verdict" or "label", and the number that speaks against the answer."""
    words = [re.sub("[_ ]", "", word.lower()) for word in WORD.findall(key)]
    # As in `train_on_response` and `is_correct_answer`. But `correct_answer` holds an answer.
    while words[1:] and words[-1] in THE_ANSWER and (ASKS | ON | OFF).intersection(words):
        words.pop()
    if not words or NOT_OF_THE_ANSWER.intersection(words):
        return None
    *before, last = words
    if last in ("masks", "weights") or (last == "mask" and before not in ([], ["is"], ["should"])):
        return "switch", 0  # as in `response_mask`, where 1 is trained
    if last in ON | OFF and IN_A_SWITCH.issuperset(before):
        return "switch", int((last in OFF) != bool({"no", "not", "dont", *OFF}.intersection(before)))
    if last in GOOD | BAD:
        return "verdict", int((last in BAD) != ("not" in before))
    return ("label", 0) if last in LABELS or words[0] == "correctness" else None


def speaks_against(key: str, value: Any) -> bool:
    """Whether the field says that the answer, or a part of it, is bad or masked."""
    if (found := kind_of(key)) is None:
        return False
    kind, against = found
    if kind == "label":
        if isinstance(value, list):  # one for each step
            steps = {_verdict_on_step(item) for item in value}
            return len(value) > 1 and "label" in key.lower() and False in steps and None not in steps
        if isinstance(value, bool) or (number := as_number(value)) is None or str(value).isalpha():
            return label_of(value) is False
        return number < 0 and key.lower() in ("label", "kto_tag", "verdict")
    if isinstance(value, list):  # one for each message or token. Either way round, a 0 in a mask leaves something out.
        if key.lower().endswith("weights"):
            return any(as_number(item) not in (1, None) for item in value)
        return all(item in (0, 1) for item in value) and (0 if kind == "switch" else against) in value
    if key.lower() in ("chosen", "rejected") and not isinstance(value, bool):  # an answer of a pair
        return False
    return as_number(value) == against and not (isinstance(value, float) and "loss" in key.lower())


def _verdict_on_step(label: Any) -> bool | None:
    """None for what is no verdict, such as the number of a class."""
    if isinstance(label, int | float) and label <= 1:
        return label == 1
    return label == "+" if label in ("+", "-") else label_of(label)
