"""Records of preference data: a prompt with a chosen and a rejected answer, or a conversation with a label.

Each answer becomes a whole conversation in which the prompt's own answers are muted. A pair's prompt is one of:

    given      `prompt`, `messages` and the like, or OpenAI's `input`; the two fields hold only answers
    implied    the two fields hold whole conversations, whole records or whole texts, and it is their common start
    replaced   ms-swift: the record is the chosen conversation, and the rejected answer replaces what follows its last
               user message or tool result
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from packer.errors import InvalidRecord, OfNoUse
from packer.model import Conversation, Json, PlainText, Preference
from packer.read.columns import apply_columns
from packer.read.edits import results_in_questions
from packer.read.fields import (
    ASKING,
    CHOSEN,
    LABEL,
    MESSAGES,
    OF_OBJECTS,
    PROMPT,
    REJECTED,
    ROLE,
    ROLE_OF,
    Fields,
    keys_of,
    plain_key,
    structure,
)
from packer.read.images import refuse_media, require_placed
from packer.read.layouts import add_conversation, add_prompt, read_chat
from packer.read.loss import label_of, record_weight, require_labels_agree
from packer.read.messages import add_messages, are_turns, as_message_list, holds_conversation
from packer.read.moss import as_messages, read_moss
from packer.read.transcript import Message, ReadOptions, Transcript, without_answer
from packer.read.unread import finish, missing_prompt, possible_prompts

BEFORE_A_REPLY = (*ASKING, "tool")
ONE_PAIR_EACH = "Write a record for each pair of one chosen and one rejected answer"


def parse_any_preference(value: Any, task: str, options: ReadOptions, findings: set[str]) -> Preference:
    """The general path, which reads every layout."""
    record, transcript = Fields(value), Transcript(options, findings)
    if options.columns:
        apply_columns(record, transcript)
    weight = record_weight(record, transcript)
    preference = _read_pair(record, transcript) if task == "dpo" else _read_labelled(record, transcript)
    preference.weight = weight
    if not weight:
        raise OfNoUse("nothing_trained", "the record switches its loss off.")
    conversations = [side for side in preference.sides if isinstance(side, Conversation)]
    require_placed(record, conversations, transcript)
    finish(record, conversations, transcript, has_label=True)
    return preference


def _read_labelled(record: Fields, transcript: Transcript) -> Preference:
    require_labels_agree(record)
    if (given := record.get(*LABEL)) is None:
        way_out = "Pass --task dpo" if record.find(*REJECTED) else "Name its field with --column label=FIELD"
        detail = f"--task kto needs a `label` or a `kto_tag`, and the record's keys are {keys_of(record)}."
        raise InvalidRecord("unknown_layout", detail, way_out)
    if (label := label_of(given)) is None:
        detail = f"{record.path(*LABEL)} is {given!r:.60}; it must be true or false, 1 or 0, or good or bad."
        raise InvalidRecord("malformed", detail)
    transcript.is_to_avoid = not label
    moss = read_moss(record, transcript)
    if (conversation := as_messages(moss) if moss else read_chat(record, transcript)) is None:
        detail = f"--task kto needs a prompt and its answer, and the record's keys are {keys_of(record)}."
        raise InvalidRecord("unknown_layout", detail, "Name them with --column prompt=FIELD --column completion=FIELD")
    results = results_in_questions(conversation)
    roles = ["tool" if index in results else message["role"] for index, message in enumerate(conversation.messages)]
    return Preference([_with_prompt(conversation, _after_last(roles, ASKING), "it")], label=label)


def _read_pair(record: Fields, transcript: Transcript) -> Preference:
    if not record.find(*REJECTED):
        way_out = "Pass --task kto" if record.find(*LABEL) else "Name it with --column rejected=FIELD"
        detail = f"--task dpo needs a rejected answer, and the record's keys are {keys_of(record)}."
        raise InvalidRecord("unknown_layout", detail, way_out)
    chosen, rejected = _listed_answers(record)
    are_records = _are_records(record)
    is_implied = are_records or _is_whole(rejected) or _is_whole(chosen)
    # OpenAI keeps the prompt and the tools in an object of their own.
    request = structure(record.peek("input"))
    owner = record.child("input") if isinstance(request, dict) and "messages" in request else record
    if not (is_implied or owner.find(*MESSAGES, *PROMPT)):
        return _plain_pair(record, chosen or rejected, transcript.options.keep)

    sides = []
    for names, listed in ((CHOSEN, chosen), (REJECTED, rejected)):
        own = Transcript(transcript.options, transcript.findings, switches=transcript.switches)
        own.is_to_avoid = names is REJECTED
        add = partial(_add_record, record, names) if are_records else partial(_add_side, record, names, listed)
        side = read_chat(owner, own, add=add)
        if side is None:
            detail = f"--task dpo needs a chosen answer, and the record's keys are {keys_of(record)}."
            raise InvalidRecord("unknown_layout", detail, "Name it with --column chosen=FIELD")
        sides.append(side)
    start = 0  # a given prompt is muted already
    if is_implied:
        start = _start_of_difference(sides[0].messages, sides[1].messages)
        _pass_over_repeats(record, chosen or [])
    elif not record.find(*CHOSEN):
        start = _after_last([message["role"] for message in sides[0].messages], BEFORE_A_REPLY)
    whose = ("its chosen side", "its rejected side")
    for side, name in zip(sides, whose, strict=True):
        _require_one_answer(_with_prompt(side, start, name), name)
    return Preference([*sides])


def _are_records(record: Fields) -> bool:
    """Whether each side is a record of its own. After a prompt that it does not repeat, it is the model's JSON."""
    sides = [structure(record.peek(*names)) for names in (CHOSEN, REJECTED)]
    if any(map(holds_conversation, sides)):
        return all(isinstance(side, dict | list) for side in sides)
    if not all(isinstance(side, dict) and not _role_of(side) for side in sides):
        return False
    prompt = record.peek(*MESSAGES, *PROMPT)
    return prompt is None or all(Fields(side).peek(*PROMPT) == prompt for side in sides)


def _add_record(record: Fields, names: tuple[str, ...], owner: Fields, into: Transcript) -> bool:
    side = record.child(*names)
    if (listed := as_message_list(side.peek(*MESSAGES))) and not _is_whole(listed):
        _add_given_prompt(record, owner, into)
    if read_chat(side, into, record_weight(side, into)) is None:
        detail = f"`{side.place}` is a record whose keys ({keys_of(side)}) match no layout."
        raise InvalidRecord("unknown_layout", detail, "Name its prompt and both answers with --column NAME=PATH")
    refuse_media(side)
    return True


def _require_one_answer(side: Conversation, whose: str) -> None:
    """Only a text and then a call may follow each other as parts of one answer."""
    for index, (one, other) in enumerate(pairwise(side.messages)):
        are_answers = one["role"] == other["role"] == "assistant" and side.muted.isdisjoint((index, index + 1))
        if are_answers and ("tool_calls" in one or "tool_calls" not in other):
            raise InvalidRecord("malformed", f"{whose} holds several answers in a row.", ONE_PAIR_EACH)


def _listed_answers(record: Fields) -> list[list | None]:
    """The chosen and the rejected messages; None for an answer that is text, or missing."""
    values = [record.peek(*names) for names in (CHOSEN, REJECTED)]
    # A table holds messages as text. But if only one answer is JSON that looks so, the model wrote it.
    parsed = [as_message_list(structure(value)) if isinstance(value, str) else value for value in values]
    are_both = all(messages or value is None for messages, value in zip(parsed, values, strict=True))
    for side, (messages, value) in enumerate(zip(parsed, values, strict=True)):
        if messages and isinstance(value, str) and (are_both or value.startswith(OF_OBJECTS)):
            values[side] = messages
    values = [[value] if isinstance(value, dict) else value for value in values]
    # Beside plain text, a list of texts is a table's cell with several answers.
    if are_turns(texts := structure(values[1])) and isinstance(structure(values[0]), str):
        values[1] = texts
    return [value if isinstance(value, list) else None for value in values]


def _is_whole(entries: list | None) -> bool:
    """Whether these are a conversation from its start, and not only an answer."""
    return bool(entries and _role_of(entries[0]) in ASKING)


def _role_of(entry: Any) -> str | None:
    if isinstance(entry, list):  # a question and its answer
        return "user"
    return ROLE_OF.get(plain_key(str(Fields(entry).peek(*ROLE)))) if isinstance(entry, dict) else None


def _goes_on_from_the_prompt(record: Fields, entries: list) -> bool:
    """Whether these open with the question that the prompt's messages lead up to, and so do not repeat them."""
    earlier = as_message_list(record.peek(*PROMPT))
    if not earlier or earlier[0] == entries[0]:
        return False
    return _role_of(earlier[-1]) != "user" and _role_of(entries[0]) == "user"


def _add_side(record: Fields, names: tuple[str, ...], listed: list | None, owner: Fields, into: Transcript) -> bool:
    """The prompt and one answer. False if the record has no chosen answer."""
    path = record.path(*names)
    if listed and _is_whole(listed):
        if _goes_on_from_the_prompt(record, listed):
            add_messages(record.items(*PROMPT), record.path(*PROMPT), record, into)
    elif record.find(*CHOSEN):
        _add_given_prompt(record, owner, into)
    elif add_conversation(owner, into):
        if names is CHOSEN:
            return True
        del into.messages[_after_last([message.role for message in into.messages], BEFORE_A_REPLY) :]
    else:
        return False
    if listed is None:
        into.add_text("assistant", record.text_or_number(into.findings, *names), path)
    elif are_turns(listed) or (listed and isinstance(listed[0], list) and as_message_list(listed[0])):
        raise InvalidRecord("malformed", f"{path} is a list of several answers.", ONE_PAIR_EACH)
    else:
        record.get(*names)
        add_messages(listed, path, record, into)
    return True


def _add_given_prompt(record: Fields, owner: Fields, into: Transcript) -> None:
    if owner.peek(*MESSAGES):
        add_messages(owner.items(*MESSAGES), owner.path(*MESSAGES), owner, into)
    elif owner.find(*PROMPT):
        add_prompt(owner, into)
    else:
        raise missing_prompt(record)
    if into.messages and into.messages[-1].role == "assistant":
        into.messages = without_answer(into.messages, _chosen_messages(record, into))
    into.weigh_all(0)


def _chosen_messages(record: Fields, beside: Transcript) -> list[Message]:
    chosen, path = Transcript(beside.options, beside.findings), record.path(*CHOSEN)
    if listed := _listed_answers(record)[0]:
        add_messages(listed, path, record, chosen)
    elif isinstance(text := record.peek(*CHOSEN), str):
        chosen.add_text("assistant", text, path)
    return chosen.messages


def _after_last(roles: list[str], wanted: tuple[str, ...]) -> int:
    return max((index + 1 for index, role in enumerate(roles) if role in wanted), default=0)


def _start_of_difference(chosen: list[Json], rejected: list[Json]) -> int:
    """The first message of the two answers. Where only the results of a call differ, that call opens them."""
    start = 0
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant":
            start = index
        if one == other:
            if one["role"] in ASKING:  # an answer before a shared question is part of the prompt
                start = index + 1
            continue
        if one["role"] in ASKING or other["role"] in ASKING:
            raise InvalidRecord(
                "malformed",
                f"the chosen and the rejected conversation first differ in message {index + 1}, which is not an "
                "answer. Both sides of a pair must have the same prompt.",
            )
        break
    return start


def _pass_over_repeats(record: Fields, chosen: list) -> None:
    """Beside whole conversations, many data sets hold the prompt or the chosen one a second time."""
    for names in (MESSAGES, PROMPT):
        repeat = structure(record.peek(*names))
        if isinstance(repeat, list) and repeat == chosen[: len(repeat)]:
            record.get(*names)


def _with_prompt(conversation: Conversation, start: int, whose: str) -> Conversation:
    """Mute the answers before message `start`. No other role has loss, and with none muted it renders sooner."""
    answers = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    conversation.muted = {index for index in answers if index < start or index in conversation.muted}
    if len(conversation.muted) == len(answers):
        raise OfNoUse("nothing_trained", f"{whose} has no answer with loss after the prompt.")
    trained = set(answers) - conversation.muted
    parts = (part for index in trained for part in (conversation.weighted_text or {}).get(index, ()))
    if trained.intersection(conversation.weights or ()) or any(part.weight for part in parts):
        detail = f"{whose} has a weight on an answer, but a preference is judged as a whole."
        raise InvalidRecord("malformed", detail, "Give the whole record a `loss_weight` in its place")
    return conversation


def _plain_pair(record: Fields, listed: list | None, keep: Sequence[str]) -> Preference:
    """Two whole texts. As in TRL, a space before their first difference belongs to the answers."""
    if listed is not None:
        raise missing_prompt(record)
    chosen, rejected = record.required_text(*CHOSEN), record.required_text(*REJECTED)
    # How many characters they share, by binary search.
    common = bisect_left(range(len(chosen)), True, key=lambda last: not rejected.startswith(chosen[: last + 1]))
    prompt = chosen[:common].removesuffix(" ")
    record.read.update(key for key in keep if prompt and key in record.value)
    if not prompt or possible_prompts(record, prompt):
        raise missing_prompt(record, prompt)
    return Preference([PlainText(chosen), PlainText(rejected)], plain_prompt=prompt)
