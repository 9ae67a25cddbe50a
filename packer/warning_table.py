"""Every warning on samples: its name, its meaning, its fix and, if it shows in the tokens, its test.

A new warning that shows in the tokens is one entry of WARNINGS, with `in_answer` or `in_sample`. One that only tokenize
can see is a member of Warn, and a line that raises it where the conversation is rendered.
"""

import re
from collections.abc import Callable, Iterator
from enum import IntFlag
from functools import lru_cache
from typing import Any, Literal, NamedTuple

LOW_LOSS_PERCENT = 1
# In these words and in the answers of `stats`, a flag or a command stands in backticks.
CODE = re.compile("`([^`]+)`")
IF_PREFERRED = (
    "Remove the record if this answer is the chosen one, or is labelled true. Any other teaches the opposite, and may "
    "stay."
)

# A test gets an answer as UTF-8. Whatever the model's own tags for a thought are, they are spelled like these.
OPEN_THOUGHT, CLOSE_THOUGHT = b"<think>", b"</think>"
# Markup that stands in a message's span as plain text, where the tokenizer has no special token for it.
TAG = re.compile(rb"<(?:eo[hmtcr]|/?think|/?tool_call|\|\w{1,30}\|)>")

# Sizes are in bytes of UTF-8, in which English and Chinese say about as much.
SHORTEST_LOOP = 150
LONG_LOOP = 1000
PROBE = 24
PROBE_EVERY = SHORTEST_LOOP * 3 // 4 - PROBE  # so that the first probe inside a loop comes again inside it
PERIODS_TRIED = 8

_ANGLE, _TICK = b"<`"  # one byte is found many times faster than a tag or a fence
# A fence starts its line, or ends it with the name of a language. `re` is many times faster with a literal start.
_BACKTICKS = re.compile(rb"````*")
_STARTING_FENCE = re.compile(rb"[ \t\f>]*(````*)[^`]*$")
_ENDING_FENCE = re.compile(rb"(````*)\w+\s*$")
_DATA = re.compile(
    rb"""
      [\s-]\| | \|[\s-] | \t                  # a table's row
    | [;{})>]\s*\n                            # a line of code
    | ",\s*" | [}\]], | (?:null|true|false),  # JSON
    | ^(?=\D*\d)[^A-Za-z\x80-\xff]*$          # only numbers
    """,
    re.VERBOSE,
)
_LETTER = re.compile(r"[^\W\d_]")
_STARTS_WITH_TEXT = re.compile(rb"\s*[^\s<\xc2\xe2\xe3]")  # those bytes may start a wider space


def is_empty(answer: bytes) -> bool:
    """Whether only markup and white space follow its thought."""
    end = answer.find(CLOSE_THOUGHT, answer.find(_ANGLE))
    reply = answer if end < 0 else answer[end + len(CLOSE_THOUGHT) :]
    return not _STARTS_WITH_TEXT.match(reply) and not TAG.sub(b"", reply).decode(errors="replace").strip()


def is_unclosed(answer: bytes) -> bool:
    return (_TICK in answer and leaves_fence_open(answer)) or leaves_thought_open(answer)


def leaves_thought_open(answer: bytes) -> bool:
    """A tag in the middle of a line is taken for a mention of it."""
    start = answer.rfind(OPEN_THOUGHT, answer.find(_ANGLE))
    if start < 0 or answer.find(CLOSE_THOUGHT, start) >= 0:
        return False
    return not answer[:start].rpartition(b"\n")[2].rpartition(CLOSE_THOUGHT)[2].strip()


def leaves_fence_open(answer: bytes) -> bool:
    """Fences are often written loosely, so both a count of them and a reading by lines have to say so."""
    if len(_BACKTICKS.findall(answer)) % 2 == 0:
        return False
    open_fence = b""
    for line in [TAG.sub(b"", line) for line in answer.splitlines() if _TICK in line and b"```" in line]:
        fence = _STARTING_FENCE.match(line) or _ENDING_FENCE.search(line)
        if fence and len(fence[1]) >= len(open_fence):
            open_fence = b"" if open_fence else fence[1]
    return bool(open_fence)


def has_loop(answer: bytes) -> bool:
    """Code, tables and rules repeat themselves by right, so they count only if the answer never gets out of them."""
    if len(answer) < SHORTEST_LOOP:
        return False
    for start, end, period in repeats_in(answer):
        twice = answer[start : start + 2 * period]
        runs_to_the_end = len(TAG.sub(b"", answer[end:]).strip()) <= period and b"```" not in answer[end:]
        in_fence = answer.count(b"```", 0, start) % 2 == 1
        if (in_fence or _DATA.search(twice)) and b"```" not in twice:
            if runs_to_the_end and end - start >= LONG_LOOP:
                return True
        elif runs_to_the_end or _LETTER.search(twice.decode(errors="ignore")):
            return True
    return False


def repeats_in(text: bytes) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of each run in which one text stands 4 times on end, or 3 times if the run is long.

    A short probe is taken here and there. If it comes again soon, the distance is tried as a period.
    """
    done = 0
    for place, end_of_probe, limit in _probes((len(text) - SHORTEST_LOOP) // PROBE_EVERY + 1):
        probe = text[place:end_of_probe]
        again = text.find(probe, place + 1, limit)
        if again < 0 or place < done:
            continue
        for _ in range(PERIODS_TRIED):
            period, unit = again - place, text[place:again]
            if text.startswith(unit, again) or text.endswith(unit, 0, place):
                start, end = _run_around(text, place, period)
                if end - start >= max(SHORTEST_LOOP, 4 * period) or end - start >= max(LONG_LOOP, 3 * period):
                    yield start, end, period
                    done = end
                    break
            if (again := text.find(probe, again + 1, limit)) < 0:
                break


@lru_cache(256)
def _probes(count: int) -> list[tuple[int, int, int]]:
    """Where each probe starts and ends, and up to where it is looked for.

    A longer period makes a longer run, which takes fewer probes to hit. So every 2nd probe looks twice as far, every
    4th 4 times as far, and so on.
    """
    probes = []
    for number in range(1, count + 1):
        place, lowest_bit = number * PROBE_EVERY, number & -number
        probes.append((place, place + PROBE, place + lowest_bit * PROBE_EVERY + 2 * PROBE))
    return probes


def _run_around(text: bytes, place: int, period: int) -> tuple[int, int]:
    """How far, on both sides of `place`, the text repeats itself with this period."""
    start, end, unit = place, place, text[place : place + period]
    while text.startswith(unit, end):
        end += period
    while end < len(text) and text[end] == text[end - period]:
        end += 1
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return start, end


class Entry(NamedTuple):
    meaning: str
    fix: str
    is_serious: bool = False  # whether training on such samples teaches the model something wrong
    preference_fix: str | None = None  # for --task dpo and kto, where `fix` would be wrong
    in_answer: Callable[[bytes], bool] | None = None  # a test of each trained answer
    # "whole" leaves out plain text, which may be cut anywhere, and "last" also the answers that do not end a turn.
    among: Literal["all", "whole", "last"] = "all"
    in_sample: Callable[[Any, Any], Any] | None = None  # a test of arrays: the samples' tokens and trained tokens
    needs_text: bool = False  # whether it is found only in rendering, which packer never does for given ids
    needs_loss: bool = False  # whether tokenize stores it only for an answer that has loss
    counted: str = "answer"  # what the summary of tokenize counts


class Warn(IntFlag):
    """The warnings that tokenize stores. Each is a bit of the column `notes`, so its number never changes."""

    entry: Entry

    def __new__(cls, bit: int, entry: Any = None) -> "Warn":
        warning = int.__new__(cls, bit)
        warning._value_, warning.entry = bit, entry
        return warning

    # fmt: off
    special_text = 1, Entry(
        "The data's own text spells a special token.",
        "Take the spelling out of the data. If it belongs there, `--special-text text` keeps it as plain text, and "
        "`--special-text token` makes it the token.",
        counted="place",
        needs_text=True,
    )
    reasoning_dropped = 2, Entry(
        "The chat template leaves out the reasoning of a trained answer, so that reasoning is not trained.",
        "Leave out `--no-split-turns`. Or pass `--chat-template chatml --add-tokens`, which keeps all reasoning.",
        preference_fix="To keep it, pass `--chat-template chatml --add-tokens`.",
        needs_text=True,
        needs_loss=True,
    )
    no_stop_token = 4, Entry(
        "An answer does not end in a stop token, so the model will not learn to stop.",
        "In MOSS data, end each reply with `<eom>`. If an older release made the folder, tokenize the data again.",
        is_serious=True,
        needs_text=True,
        needs_loss=True,
    )
    stop_token_added = 8, Entry(
        "The chat template writes no stop token after the last answer, so packer added one.",
        "Nothing needs to be done: the added token is trained, so the model learns to stop.",
        needs_text=True,
    )
    text_changed = 16, Entry(
        "The template or the tokenizer changed some text: it was normalized, or a character is not in the vocabulary.",
        "Compare the sample with its record. If the text was only normalized, save the data in Unicode's form NFC. "
        "If something was lost, name a tokenizer or a template that keeps it.",
        counted="text",
        needs_text=True,
    )
    unknown_ids = 32, Entry(
        "A pre-tokenized record holds ids that the tokenizer does not have.",
        "Name the tokenizer that made the ids with `--tokenizer`.",
        is_serious=True,
        counted="sample",
    )
    empty_answer = 64, Entry(
        "A trained answer is empty or lies wholly inside a thought, which teaches the model to say nothing.",
        "Close the thought before the reply, or write the reply. Else take away the answer's weight, or remove the "
        "record. A recipe removes it with `drop: [empty_answer]`.",
        is_serious=True,
        preference_fix=IF_PREFERRED,
        in_answer=is_empty,
        among="last",
        needs_loss=True,
    )
    no_thought = 128, Entry(
        "The template's prompt opens a thought, but a trained answer has no reasoning or never closes it.",
        "Add the reasoning, or use a template that opens no thought. If you set `--template-var enable_thinking=true`, "
        "leave that out.",
        is_serious=True,
        needs_text=True,
        needs_loss=True,
    )
    # fmt: on


WARNINGS = {name: warning.entry for name, warning in Warn.__members__.items()} | {
    "repetition": Entry(
        "A trained answer repeats one text over and over, which teaches the model to loop.",
        "Cut the loop, or remove the record. A recipe removes it with `drop: [repetition]`.",
        is_serious=True,
        preference_fix=IF_PREFERRED,
        in_answer=has_loop,
    ),
    "unclosed": Entry(
        "A trained answer leaves a thought or a code fence open, as an answer that was cut off does.",
        "Finish the answer, or remove the record. A recipe removes it with `drop: [unclosed]`.",
        is_serious=True,
        preference_fix=IF_PREFERRED,
        in_answer=is_unclosed,
        among="whole",
    ),
    "low_loss": Entry(
        f"Under {LOW_LOSS_PERCENT}% of the sample's tokens are trained, so it costs much and teaches little.",
        "See that the right text is trained. If it is, keep the sample or remove the record. A recipe removes it with "
        "`drop: [low_loss]`.",
        in_sample=lambda tokens, trained: 100 * trained < LOW_LOSS_PERCENT * tokens,
    ),
    "duplicate": Entry(
        "The sample has the ids and the mask of an earlier one, so that text is trained more than once.",
        "Remove the later records. A recipe does so with `drop: [duplicate]`, if all the samples of the record, or of "
        "its group, have the warning.",
    ),
    "near_duplicate": Entry(
        "The sample shares at least 80% of its runs of five words with an earlier one.",
        "Remove the later records. A recipe does so with `drop: [near_duplicate]`, if all the samples of the record, "
        "or of its group, have the warning.",
    ),
}
COMPARING = ("duplicate", "near_duplicate")  # they show only beside other samples
NEED_THE_TEXT = [name for name, entry in WARNINGS.items() if entry.needs_text]
ABOUT_TRAINING = sum(warning for warning in Warn if warning.entry.needs_loss)


def fix_for(name: str, task: str) -> str:
    entry = WARNINGS[name]
    return entry.fix if task == "sft" else entry.preference_fix or entry.fix


def not_checked_sentences(not_checked: dict[str, Any]) -> list[str]:
    """One for each cause in what `Audit.not_checked` returns."""
    names: dict[tuple[bool, str], list[str]] = {}
    for name, cause in not_checked.items():
        names.setdefault((cause["partly"], cause["why"]), []).append(name)
    return [
        f"Not checked{' in some samples' if partly else ''}: {', '.join(its)}. {why}"
        for (partly, why), its in names.items()
    ]
