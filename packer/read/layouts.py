"""The general path: a record in any layout to its content. Each record's layout is recognised on its own.

The record is wrapped in `Fields`, which notes each key that is read. The layouts are tried in order, and the first that
knows the record adds its messages to a `Transcript`, which gives the conversation. Last, unread.py judges the keys that
nothing read.

To add a layout, write a function and list it in one of the two tables at the end of this file. If its records also
have the keys of a usual one, add the key that tells them apart to MEANINGFUL in records.py.
"""

from collections.abc import Callable
from typing import Any

from packer.errors import InvalidRecord, OfNoUse
from packer.model import Content, Conversation, PlainText, Preference, Pretokenized
from packer.read.columns import apply_columns, with_options
from packer.read.fields import OF_OBJECTS, Fields, column_flag, structure
from packer.read.images import place_listed, require_placed
from packer.read.keys import ANSWER, CHOSEN, CONTENT, LABEL, MESSAGES, PREFERENCE, PROMPT, REASONING, SYSTEM, TOOLS
from packer.read.loss import read_message_masks, record_weight, verdict_of
from packer.read.messages import add_messages, add_turns, are_turns, as_message_list, holds_conversation
from packer.read.moss import read_moss
from packer.read.parts import text_fragments
from packer.read.pretokenized import has_ids, read_ids, read_tokens
from packer.read.tools import read_calls, read_tools, require_sound_arguments, tidy_results, with_json_schema
from packer.read.transcript import Fragment, Message, ReadOptions, Transcript, without_repeats
from packer.read.unknown import refuse_raw_chat, refuse_single_message, require_one_conversation, unknown_layout
from packer.read.unread import MODES_OF_REASONING, conversations_in, finish
from packer.read.verdicts import speaks_against

VARIABLES = "chattemplatekwargs"
NO_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")  # among those, since packer sets them
KEYS_OF_A_SYSTEM_PART = {"type", "text", "cache_control", "cachePoint"}
# The keys that are read beside the messages or the prompt.
COMPANIONS = frozenset((*SYSTEM, *TOOLS, VARIABLES, "documents"))
WARNING_SIGNS = frozenset((*PREFERENCE, *LABEL))

Layout = Callable[[Fields, Transcript], Content | list[Pretokenized] | None]


def _read_to_imitate(record: Fields, transcript: Transcript) -> Content | list[Pretokenized]:
    if not WARNING_SIGNS.isdisjoint(record.keys):
        _refuse_if_to_avoid(record, transcript.options)
        _refuse_if_preference(record, transcript.options)
    for layout in LAYOUTS:
        if (content := layout(record, transcript)) is not None:
            return content
    raise unknown_layout(record, set(transcript.options.columns))


def parse_any(value: Any, options: ReadOptions, findings: set[str], read: Callable = _read_to_imitate) -> Any:
    """`read` is the task's reader, and gives the content."""
    if isinstance(value, list):
        require_one_conversation(value)
        value = {"messages": value}
    record, transcript = Fields(value), Transcript(options, findings)
    if options.columns:
        apply_columns(record, transcript)
    weight = record_weight(record, transcript)
    content = read(record, transcript)
    conversations = conversations_in(content)
    require_placed(record, conversations, transcript)
    if not weight and not isinstance(content, Conversation):  # whose messages are each muted already
        raise OfNoUse("nothing_trained", "the record switches its loss off.")
    for sample in content if isinstance(content, list) else [content]:
        sample.weight *= weight or 1
    if not options.is_test_set:
        finish(record, conversations, transcript, has_label=isinstance(content, Preference))
    return content


def add_tools(record: Fields, transcript: Transcript) -> None:
    """Before the messages, which may bring more."""
    if not COMPANIONS.isdisjoint(record.keys):
        transcript.tools = read_tools(record, wraps_bare=not record.find("messages")) or transcript.tools


def add_conversation(record: Fields, transcript: Transcript) -> bool:
    """False if the record is in no layout of conversations."""
    add_tools(record, transcript)
    return any(layout(record, transcript) for layout in CONVERSATION_LAYOUTS)


def add_companions(record: Fields, transcript: Transcript) -> None:
    """What stands beside the messages, once those are added."""
    if not COMPANIONS.isdisjoint(record.keys):
        _add_system(record, transcript)
        _add_variables(record, transcript)
        _add_documents(record, transcript)
    place_listed(record, transcript)


def conversation_of(transcript: Transcript) -> Conversation:
    tidy_results(transcript)
    require_sound_arguments(transcript)
    return transcript.conversation()


def _chat(record: Fields, transcript: Transcript) -> Conversation | PlainText | None:
    if not add_conversation(record, transcript):
        return None
    add_companions(record, transcript)
    if transcript.switches.get("") == 0:
        transcript.mute_all()
    conversation = conversation_of(transcript)
    # xtuner writes plain text as one pair of turns with an empty input.
    match record.peek("conversation"), conversation.messages:
        case [{"input": ""}], [{"content": ""}, {"content": text}] if not conversation.muted:
            return PlainText(text, weight=conversation.weights[1].whole if conversation.weights else 1)
    return conversation


def _plain_text(record: Fields, transcript: Transcript) -> PlainText | None:
    is_named = "text" in transcript.options.columns
    if not is_named:
        refuse_single_message(record)
    # Beside half of a conversation, `text` is more likely its other half.
    if not isinstance(record.peek("text"), str) or record.peek(*PROMPT) or record.peek(*ANSWER):
        return None
    text, path = record.required_text("text"), record.path("text")
    if not is_named and (as_message_list(text) or holds_conversation(text)):
        flag = column_flag("messages", f"{path}.messages" if holds_conversation(text) else path)
        detail = f"`{path}` holds a list of messages, and no plain text."
        raise InvalidRecord("unknown_layout", detail, f"Pass {flag}", flag)
    return PlainText(text)


def _list_of_messages(record: Fields, transcript: Transcript) -> bool:
    """OpenAI's, ShareGPT's, Anthropic's and most others. messages.py knows how each of them writes a message."""
    if (key := record.find(*MESSAGES)) is None or (record.value[key] == "" and record.find(*PROMPT)):
        return False
    options = transcript.options
    refuse_raw_chat(path := record.path(*MESSAGES), record.value[key])
    entries = record.items(*MESSAGES)
    read_message_masks(record, len(entries), path, transcript)
    if are_turns(entries):
        add_turns(entries, path, transcript)
    else:
        add_messages(entries, path, record, transcript)
    lacks_answer = transcript.messages and transcript.messages[-1].role != "assistant" and not options.is_test_set
    if "completion" in options.columns:
        transcript.mute_all()
        _add_answer(record, transcript, question_key=None)
    elif lacks_answer and record.peek(*ANSWER) not in (None, "") and (key := record.path(*ANSWER)) not in options.keep:
        # The field may be their answer, or only a key to check an answer by.
        way_out = f"If that is the answer, pass {column_flag('completion', key)}. If not, pass --keep {key}"
        detail = f"`{path}` ends without an answer, and `{key}` stands beside it."
        raise InvalidRecord("unknown_layout", detail, way_out)
    if "reasoning" in options.columns:
        _add_reasoning(record, transcript)
    return True


def _prompt_and_answer(record: Fields, transcript: Transcript) -> bool:
    if record.find(*PROMPT) is None or record.find(*ANSWER) is None:
        return False
    _add_answer(record, transcript, question_key=add_prompt(record, transcript))
    _add_reasoning(record, transcript)
    return True


def _xlam(record: Fields, transcript: Transcript) -> bool:
    """A query, and calls under `answers`. Sets of questions use that key for texts."""
    if "answers" not in record.keys or not isinstance(answers := structure(record.peek("answers")), list):
        return False
    are_calls = all(isinstance(call, dict) and ("name" in call or "function" in call) for call in answers)
    if not (are_calls and record.find(*PROMPT) and (answers or record.find("tools"))):
        return False
    add_prompt(record, transcript)
    answer = transcript.add_text("assistant", "", path := record.path("answers"))
    answer.calls = read_calls(record.get("answers"), path, record, transcript)
    transcript.tools = [with_json_schema(tool) for tool in transcript.tools]
    _add_reasoning(record, transcript)
    return True


def _responses_request(record: Fields, transcript: Transcript) -> bool:
    """Of OpenAI's Responses, with the answers in its `input`."""
    if items := "input" in record.keys and as_message_list(record.peek("input")):
        record.get("input")
        add_messages(items, record.path("input"), record, transcript)
    return bool(items)


def add_prompt(record: Fields, transcript: Transcript) -> str | None:
    """Returns its key if the prompt is one question, and None if it is a list of messages."""
    if record.find("history"):
        add_messages(record.items("history"), record.path("history"), record, transcript)
    prompt, path = record.get(*PROMPT), record.path(*PROMPT)
    messages = prompt if isinstance(prompt, list) else as_message_list(prompt)
    is_finished = messages and _is_json_text(prompt) and "assistant" in messages[-1].values()
    if is_finished and not as_message_list(record.peek(*ANSWER, *CHOSEN)):
        messages = None  # a finished conversation, quoted for the model to judge
    if messages is not None:
        add_messages(messages, path, record, transcript)
        transcript.mute_all()  # answers inside a prompt are context
        return None
    key = record.find(*PROMPT)
    main = next(name for name in PROMPT if record.keys.get(name) == key)
    others = ("input", "question", "query", "context") if main == "instruction" else ("input", "context")
    texts = [record.text_or_number(transcript.findings, name) for name in (main, *others) if name in record.keys]
    question = "\n\n".join(dict.fromkeys(filter(None, texts)))
    if not transcript.options.is_test_set:
        question = with_options(question, record, transcript)
    transcript.add_text("user", question, path)
    return key


def _add_answer(record: Fields, transcript: Transcript, question_key: str | None) -> None:
    answer, path = record.get(*ANSWER), record.path(*ANSWER)
    messages = answer if isinstance(answer, list) else as_message_list(answer)
    if messages and question_key and _is_json_text(answer):
        # After a plain question, it is more likely the JSON that the model is to write.
        is_responses = question_key == record.find("input") and all("type" in item for item in messages)
        messages = messages if is_responses else None
    start = len(transcript.messages)
    if messages is not None:
        add_messages(messages, path, record, transcript)
    else:
        transcript.add_text("assistant", record.text_or_number(transcript.findings, *ANSWER), path)
    if messages or not question_key:
        transcript.messages = without_repeats(transcript.messages[:start], transcript.messages[start:])


def _is_json_text(value: Any) -> bool:
    """Of messages. JSON may be meant as the text itself, but a repr is always a table's doing."""
    return isinstance(value, str) and not value.startswith(OF_OBJECTS)


def _add_reasoning(record: Fields, transcript: Transcript) -> None:
    """A column of reasoning belongs to the last answer. Responses has settings under the same name."""
    if isinstance(settings := structure(record.peek("reasoning")), dict) and "effort" in settings:
        if effort := record.child("reasoning").text("effort"):
            transcript.variables["reasoning_effort"] = effort
        return
    text, is_named = record.peek(*REASONING), "reasoning" in transcript.options.columns
    if not isinstance(text, str) or (text.lower() in MODES_OF_REASONING and not is_named):
        return
    answer = next((message for message in reversed(transcript.messages) if message.role == "assistant"), None)
    if answer is None or answer.thoughts:
        record.read -= {record.find(*REASONING)}  # --column has marked it as read
    elif record.get(*REASONING):
        answer.thoughts = [Fragment(text)]


def _add_system(record: Fields, transcript: Transcript) -> None:
    """Text, Anthropic's and Bedrock's list of parts, or Gemini's object with `parts`."""
    if (key := record.find(*SYSTEM)) is None:
        return
    if isinstance(record.value[key], str) and _are_system_parts(parts := structure(record.value[key])):
        record.value = {**record.value, key: parts}
    owner, names = record, SYSTEM
    while isinstance(owner.peek(*names), dict):
        owner, names = owner.child(*names), CONTENT
        owner.get("role")
    system = Message("system", record.prefix + key, text_fragments(owner, transcript, *names))
    if system.text() and [message.in_form() for message in transcript.messages[:1]] != [system.in_form()]:
        transcript.messages.insert(0, system)


def _are_system_parts(value: Any) -> bool:
    """A table holds the parts as JSON text, but a system prompt may itself be written in JSON."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if not (isinstance(parts, list) and parts):
        return False
    return all(isinstance(part, dict) and part and part.keys() <= KEYS_OF_A_SYSTEM_PART for part in parts)


def _add_variables(record: Fields, transcript: Transcript) -> None:
    if not record.peek(VARIABLES):
        return
    variables = record.child(VARIABLES)
    if not transcript.tools and variables.peek("tools"):
        transcript.tools = read_tools(variables, wraps_bare=False)
    _add_documents(variables, transcript)
    for name in variables.filled:
        if name not in NO_VARIABLES:
            transcript.variables[name] = variables.value[name]
            variables.read.add(name)


def _add_documents(owner: Fields, transcript: Transcript) -> None:
    """A list of objects or of texts. Anything else under this common name stays unread."""
    documents = structure(owner.peek("documents"))
    if isinstance(documents, list) and all(isinstance(document, dict | str) for document in documents):
        owner.get("documents")
        transcript.documents += [{"text": one} if isinstance(one, str) else one for one in documents]


def _refuse_if_preference(record: Fields, options: ReadOptions) -> None:
    named = options.columns.keys()
    names_the_answer = named & {"messages", "completion", "text"} and not named & {"chosen", "rejected"}
    if not (names_the_answer or has_ids(record) or isinstance(record.peek(*PREFERENCE), bool | None)):
        detail = f"the record is a preference pair (it has `{record.find(*PREFERENCE)}`), and --task is sft."
        raise InvalidRecord("not_to_imitate", detail, "Pass --task dpo, or rewrite it with the preferred answer alone")


def _refuse_if_to_avoid(record: Fields, options: ReadOptions) -> None:
    label, key = record.peek(*LABEL), record.path(*LABEL)
    is_plain_text = record.find("text") and not record.find(*MESSAGES, *PROMPT, *ANSWER, "inputids", "tokens")
    if is_plain_text and key in options.keep:
        return
    if verdict_of(record) is False or ("label" in options.columns and speaks_against("label", label)):
        way_out = f"If it is a class, pass --keep {key}" if is_plain_text else "Pass --task kto"
        detail = f"`{key}: {str(label).lower()}` marks the answer as one to avoid."
        raise InvalidRecord("not_to_imitate", detail, f"{way_out}, or remove the record")


# Each adds the record's messages to the transcript, or returns False if the record is in another layout.
CONVERSATION_LAYOUTS = [_list_of_messages, _prompt_and_answer, _xlam, _responses_request]
# Each gives the record's content, or None if the record is in another layout.
LAYOUTS: list[Layout] = [read_ids, read_moss, _chat, read_tokens, _plain_text]
