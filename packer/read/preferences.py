"""Records of preference data: a prompt with a chosen and a rejected answer, or a conversation with a label.

Each answer becomes a whole conversation in which the prompt's own answers are muted. A pair's prompt is one of:

    given      `prompt`, `messages` and the like, or OpenAI's `input`; the two fields hold only answers
    implied    the two fields hold whole conversations, whole records or whole texts, and it is their common start
    replaced   ms-swift: the record is the chosen conversation, and the rejected answer replaces what follows its last
               user message or tool result
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from packer.errors import InvalidRecord, OfNoUse
from packer.model import Conversation, Json, PlainText, Preference
from packer.read.fields import OF_OBJECTS, Fields, keys_of, structure
from packer.read.images import refuse_media
from packer.read.keys import ASKING, CHOSEN, LABEL, MESSAGES, PROMPT, REJECTED, ROLE, ROLE_OF, plain_key
from packer.read.layouts import add_companions, add_conversation, add_prompt, add_tools, conversation_of
from packer.read.loss import record_weight, verdict_of
from packer.read.messages import add_messages, are_turns, as_message_list, holds_conversation
from packer.read.moss import as_messages, read_moss
from packer.read.transcript import Transcript, after_last, without_answer
from packer.read.unknown import missing_prompt, possible_prompts
from packer.read.verdicts import label_of
from packer.tags import is_result

BEFORE_A_REPLY = (*ASKING, "tool")
ONE_PAIR_EACH = "Write a record for each pair of one chosen and one rejected answer"
NAME_BOTH = "Name them with --column prompt=FIELD --column completion=FIELD"


def read_labelled(record: Fields, transcript: Transcript) -> Preference:
    verdict_of(record)  # refuses two labels that disagree
    if (given := record.get(*LABEL)) is None:
        way_out = "Pass --task dpo" if record.find(*REJECTED) else "Name its field with --column label=FIELD"
        raise _lacking(record, "--task kto needs a `label` or a `kto_tag`", way_out)
    if (label := label_of(given)) is None:
        detail = f"{record.path(*LABEL)} is {given!r:.60}; it must be true or false, 1 or 0, or good or bad."
        raise InvalidRecord("malformed", detail)
    transcript.is_to_avoid = not label
    if moss := read_moss(record, transcript):
        side = as_messages(moss)
    elif add_conversation(record, transcript):
        add_companions(record, transcript)
        side = conversation_of(transcript)
    else:
        raise _lacking(record, "--task kto needs a prompt and its answer", NAME_BOTH)
    roles = ["tool" if is_result(side.messages, index) else one["role"] for index, one in enumerate(side.messages)]
    _mute_prompt(side, after_last(roles, ASKING), "it")
    return Preference([side], label=label)


def read_pair(record: Fields, transcript: Transcript) -> Preference:
    if not record.find(*REJECTED):
        way_out = "Pass --task kto" if record.find(*LABEL) else "Name it with --column rejected=FIELD"
        raise _lacking(record, "--task dpo needs a rejected answer", way_out)
    answers, are_records = _listed_answers(record), _are_records(record)
    is_implied = are_records or any(map(_is_whole, answers.values()))
    # OpenAI keeps the prompt and the tools in an object of their own.
    request = structure(record.peek("input"))
    owner = record.child("input") if isinstance(request, dict) and "messages" in request else record
    if not (is_implied or owner.find(*MESSAGES, *PROMPT)):
        if any(answers.values()):
            raise missing_prompt(record)
        return _plain_pair(record, transcript.options.keep)
    sides = []
    for names in (CHOSEN, REJECTED):
        own = Transcript(transcript.options, transcript.findings, switches=transcript.switches)
        own.is_to_avoid = names is REJECTED
        add_tools(owner, own)
        if are_records:
            _add_record(record, names, owner, own)
        else:
            _add_side(record, names, answers, owner, own)
        add_companions(owner, own)
        sides.append(conversation_of(own))
    start = 0  # a given prompt is muted already
    if is_implied:
        start = _start_of_difference(sides[0].messages, sides[1].messages)
        for keys in (MESSAGES, PROMPT):  # many data sets hold the prompt or the chosen side a second time
            if isinstance(repeat := structure(record.peek(*keys)), list) and repeat == answers[CHOSEN][: len(repeat)]:
                record.get(*keys)
    elif not record.find(*CHOSEN):
        start = after_last([message["role"] for message in sides[0].messages], BEFORE_A_REPLY)
    for side, whose in zip(sides, ("its chosen side", "its rejected side"), strict=True):
        _mute_prompt(side, start, whose)
        _require_one_answer(side, whose)
    return Preference([*sides])


def _lacking(record: Fields, what: str, way_out: str) -> InvalidRecord:
    return InvalidRecord("unknown_layout", f"{what}, and the record's keys are {keys_of(record)}.", way_out)


def _listed_answers(record: Fields) -> dict[tuple[str, ...], list]:
    """The entries under CHOSEN and under REJECTED. An answer that is text, or missing, has none."""
    values = {names: record.peek(*names) for names in (CHOSEN, REJECTED)}
    parsed = {names: as_message_list(structure(value)) for names, value in values.items() if isinstance(value, str)}
    # A table holds messages as text. But if only one answer is JSON that looks so, the model wrote it.
    for names, messages in parsed.items():
        if messages and (all(parsed.values()) or values[names].startswith(OF_OBJECTS)):
            values[names] = messages
    # Beside plain text, a list of texts is a table's cell with several answers.
    if are_turns(several := structure(values[REJECTED])) and isinstance(structure(values[CHOSEN]), str):
        values[REJECTED] = several
    listed = {names: [value] if isinstance(value, dict) else value for names, value in values.items()}
    return {names: value if isinstance(value, list) else [] for names, value in listed.items()}


def _are_records(record: Fields) -> bool:
    """Whether each side is a record of its own. After a prompt that it does not repeat, it is the model's JSON."""
    sides = [structure(record.peek(*names)) for names in (CHOSEN, REJECTED)]
    if any(map(holds_conversation, sides)):
        return all(isinstance(side, dict | list) for side in sides)
    if not all(isinstance(side, dict) and not _role_of(side) for side in sides):
        return False
    prompt = record.peek(*MESSAGES, *PROMPT)
    return prompt is None or all(Fields(side).peek(*PROMPT) == prompt for side in sides)


def _is_whole(entries: list) -> bool:
    """Whether these are a conversation from its start, and not only an answer."""
    return bool(entries) and _role_of(entries[0]) in ASKING


def _role_of(entry: Any) -> str | None:
    if isinstance(entry, list):  # a question and its answer
        return "user"
    return ROLE_OF.get(plain_key(str(Fields(entry).peek(*ROLE)))) if isinstance(entry, dict) else None


def _add_record(record: Fields, names: tuple[str, ...], owner: Fields, into: Transcript) -> None:
    side = record.child(*names)
    if (listed := as_message_list(side.peek(*MESSAGES))) and not _is_whole(listed):
        _add_given_prompt(record, owner, into)
    weight = record_weight(side, into)
    if not add_conversation(side, into):
        detail = f"`{side.place}` is a record whose keys ({keys_of(side)}) match no layout."
        raise InvalidRecord("unknown_layout", detail, "Name its prompt and both answers with --column NAME=PATH")
    add_companions(side, into)
    refuse_media(side)
    for message in into.messages:
        message.weight *= weight


def _add_side(record: Fields, names: tuple[str, ...], answers: dict, owner: Fields, into: Transcript) -> None:
    """The prompt and one answer."""
    listed = answers[names]
    if _is_whole(listed):
        earlier = as_message_list(record.peek(*PROMPT))
        # It may open with the question that the prompt's messages lead up to, and so not repeat them.
        if earlier and earlier[0] != listed[0] and _role_of(earlier[-1]) != "user" and _role_of(listed[0]) == "user":
            add_messages(record.items(*PROMPT), record.path(*PROMPT), record, into)
    elif record.find(*CHOSEN):
        _add_given_prompt(record, owner, into)
        if into.messages and into.messages[-1].role == "assistant":
            _add_answer(record, CHOSEN, answers[CHOSEN], chosen := Transcript(into.options, into.findings))
            into.messages = without_answer(into.messages, chosen.messages)
    elif not add_conversation(owner, into):
        raise _lacking(record, "--task dpo needs a chosen answer", "Name it with --column chosen=FIELD")
    elif names is CHOSEN:
        return
    else:
        del into.messages[after_last([message.role for message in into.messages], BEFORE_A_REPLY) :]
    _add_answer(record, names, listed, into)


def _add_given_prompt(record: Fields, owner: Fields, into: Transcript) -> None:
    if owner.peek(*MESSAGES):
        add_messages(owner.items(*MESSAGES), owner.path(*MESSAGES), owner, into)
    elif owner.find(*PROMPT):
        add_prompt(owner, into)
    else:
        raise missing_prompt(record)
    into.mute_all()


def _add_answer(record: Fields, names: tuple[str, ...], listed: list, into: Transcript) -> None:
    path = record.path(*names)
    if are_turns(listed) or (listed and isinstance(listed[0], list) and as_message_list(listed[0])):
        raise InvalidRecord("malformed", f"{path} is a list of several answers.", ONE_PAIR_EACH)
    if record.get(*names) == [] or listed:
        add_messages(listed, path, record, into)
    else:
        into.add_text("assistant", record.text_or_number(into.findings, *names), path)


def _start_of_difference(chosen: list[Json], rejected: list[Json]) -> int:
    """The first message of the two answers. Where only the results of a call differ, that call opens them."""
    start = 0
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant":
            start = index
        if one != other and (one["role"] in ASKING or other["role"] in ASKING):
            detail = f"the two sides first differ in message {index + 1}, which is not an answer."
            raise InvalidRecord("malformed", detail, "Give both sides the same prompt")
        if one != other:
            break
        if one["role"] in ASKING:  # an answer before a shared question is part of the prompt
            start = index + 1
    return start


def _mute_prompt(side: Conversation, start: int, whose: str) -> None:
    """Mute the answers before message `start`. No other role has loss, and with none muted it renders sooner."""
    answers = {index for index, message in enumerate(side.messages) if message["role"] == "assistant"}
    if not (trained := {index for index in answers - side.muted if index >= start}):
        raise OfNoUse("nothing_trained", f"{whose} has no answer with loss after the prompt.")
    side.muted = answers - trained
    parts = (part for index in trained for part in (side.weighted_text or {}).get(index, ()))
    if trained.intersection(side.weights or ()) or any(part.weight for part in parts):
        detail = f"{whose} has a weight on an answer, but a preference is judged as a whole."
        raise InvalidRecord("malformed", detail, "Give the whole record a `loss_weight` in its place")


def _require_one_answer(side: Conversation, whose: str) -> None:
    """Only a text and then a call may follow each other as parts of one answer."""
    for index, (one, other) in enumerate(pairwise(side.messages)):
        are_answers = one["role"] == other["role"] == "assistant" and side.muted.isdisjoint((index, index + 1))
        if are_answers and ("tool_calls" in one or "tool_calls" not in other):
            raise InvalidRecord("malformed", f"{whose} holds several answers in a row.", ONE_PAIR_EACH)


def _plain_pair(record: Fields, keep: Sequence[str]) -> Preference:
    """Two whole texts. As in TRL, a space before their first difference belongs to the answers."""
    chosen, rejected = record.required_text(*CHOSEN), record.required_text(*REJECTED)
    # How many characters they share, by binary search.
    common = bisect_left(range(len(chosen)), True, key=lambda last: not rejected.startswith(chosen[: last + 1]))
    prompt = chosen[:common].removesuffix(" ")
    record.read.update(key for key in keep if prompt and key in record.value)
    if not prompt or possible_prompts(record, prompt):
        raise missing_prompt(record, prompt)
    return Preference([PlainText(chosen), PlainText(rejected)], plain_prompt=prompt)
