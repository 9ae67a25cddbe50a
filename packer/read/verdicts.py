"""Whether a field that nothing has read says that the answer is bad or masked.

A score, such as `rating: 1` or `reward: 0`, is no verdict.
"""

import re
from functools import lru_cache
from typing import Any

from packer.read.loss import as_number

# Each is a value of a label, and the last word of a name such as `is_correct`.
GOOD = {"good", "correct", "desirable", "accepted", "approved", "chosen", "preferred", "passed", "success"}
GOOD |= {"successful", "valid", "verified", "resolved", "helpful", "safe", "positive", "liked", "thumbsup", "solved"}
BAD = {"bad", "incorrect", "wrong", "undesirable", "rejected", "failed", "fail", "invalid", "poor", "unhelpful"}
BAD |= {"unsafe", "hallucinated", "negative", "disliked", "dislike", "thumbsdown"}
VERDICT_OF = {word: word in GOOD for word in GOOD | BAD} | {"pos": True, "neg": False}
# The last words of names that switch loss on, that switch it off, and that hold a label.
ON = {"train", "training", "trainable", "loss", "weight", "keep", "include", "use"}
OFF = {"mask", "masked", "skip", "ignore", "ignored", "exclude", "excluded"}
LABELS = {"label", "labels", "tag", "verdict", "rating", "ratings", "feedback", "quality", "status", "judgment"}
LABELS |= {"judgement", "judge", "grade", "outcome", "vote", "preference", "evaluation", "correctness"}
NOT_OF_THE_ANSWER = {"n", "num", "count", "prompt", "question", "input", "attention", "special"}
THE_ANSWER = {"answer", "response", "reply", "completion", "output", "assistant", "sample", "example", "record", "row"}
THE_ANSWER |= {"message", "turn", "step", "this", "on"}
ASKS = {"is", "should"}
# A switch's name has no other words, unlike `tool_use`, `molecular_weight` or `in_gsm8k_train`.
IN_A_SWITCH = {*ON, *OFF, *THE_ANSWER, *ASKS, "do", "dont", "no", "not", "be", "to", "for", "in", "from", "with", "has"}
IN_A_SWITCH |= {"used", "compute", "calculate", "calc", "apply", "enable", "need", "chosen", "rejected", "sft", "ok"}
WORD = re.compile(r"[Tt]humbs[_ ]?[A-Za-z]+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def label_of(value: Any) -> bool | None:
    """True and false, 1 and 0, or a word such as good or bad."""
    if (number := as_number(value)) is not None:
        return number == 1 if number in (0, 1) else None
    word = re.sub(r"[\s_-]", "", value.lower()) if isinstance(value, str) and len(value) < 20 else ""
    return VERDICT_OF.get(word)


@lru_cache(1024)
def kind_of(key: str) -> tuple[str | None, int]:
    """Whether this names a "switch", a "verdict" or a "label", and the number that speaks against the answer."""
    words = [re.sub("[_ ]", "", word.lower()) for word in WORD.findall(key)]
    # As in `train_on_response` and `is_correct_answer`. But `correct_answer` holds an answer.
    while words[1:] and words[-1] in THE_ANSWER and (ASKS | ON | OFF).intersection(words):
        words.pop()
    if not words or NOT_OF_THE_ANSWER.intersection(words):
        return None, 0
    *before, last = words
    if last in ("masks", "weights") or (last == "mask" and before not in ([], ["is"], ["should"])):
        return "switch", 0  # as in `response_mask`, where 1 is trained
    if last in ON | OFF and IN_A_SWITCH.issuperset(before):
        return "switch", int((last in OFF) != bool({"no", "not", "dont", *OFF}.intersection(before)))
    if last in GOOD | BAD:
        return "verdict", int((last in BAD) != ("not" in before))
    return "label" if last in LABELS or words[0] == "correctness" else None, 0


def speaks_against(key: str, value: Any) -> bool:
    """Whether the field says that the answer, or a part of it, is bad or masked."""
    kind, against = kind_of(key)
    key = key.lower()
    if kind is None or (key in ("chosen", "rejected") and not isinstance(value, bool | list)):  # an answer of a pair
        return False
    if kind == "label" and isinstance(value, list):  # one for each step
        steps = set(map(_verdict_on_step, value))
        return len(value) > 1 and "label" in key and False in steps and None not in steps
    if kind == "label":
        if (number := as_number(value)) is None or str(value).isalpha():
            return label_of(value) is False
        return number < 0 and key in ("label", "kto_tag", "verdict")
    if isinstance(value, list):  # one for each message or token. Either way round, a 0 in a mask leaves something out.
        if key.endswith("weights"):
            return any(as_number(item) not in (1, None) for item in value)
        return all(item in (0, 1) for item in value) and (0 if kind == "switch" else against) in value
    return as_number(value) == against and not (isinstance(value, float) and "loss" in key)


def _verdict_on_step(label: Any) -> bool | None:
    """None for what is no verdict, such as the number of a class."""
    if isinstance(label, int | float) and label <= 1:
        return label == 1
    return label == "+" if label in ("+", "-") else label_of(label)
