"""The entries of a list of messages: messages with a role, items of OpenAI's Responses, and pairs of turns."""

import re
from typing import Any

from packer.errors import InvalidRecord
from packer.read.fields import Fields, as_text, is_cut_off, structure, wrong_type
from packer.read.images import refuse_media
from packer.read.keys import ANSWER, CALL, CONTENT, MESSAGES, PROMPT, REASONING, ROLE, ROLE_OF, plain_key
from packer.read.loss import SWITCHES, weight_of, with_details
from packer.read.parts import are_parts, read_result, split_parts, text_fragments
from packer.read.tools import add_calls_in_text, call_of, read_call, read_calls, read_tools, result_text
from packer.read.transcript import Fragment, Message, Transcript

CALLS = ("toolcalls", "functioncall", "functioncalls")
BASIC_KEYS = {*ROLE, *CONTENT, *SWITCHES}
CALL_ITEMS = ("function_call", "custom_tool_call", "mcp_call")
RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
ITEMS = ("reasoning", *CALL_ITEMS, *RESULT_ITEMS)
START_OF_MESSAGES = re.compile(r"""\[\{['"](?:(?:role|from)['"]: ?['"](?P<role>\w+)|content['"]:)""")
BUILT_IN_TOOLS = ("browser", "python", "container")  # Harmony's


def add_messages(values: list, path: str, owner: Fields, transcript: Transcript) -> None:
    for index, value in enumerate(values):
        place = f"{path}[{index}]"
        if isinstance(value, list):
            if [type(text) for text in value] != [str, str]:
                raise wrong_type(place, value, "a message or a pair of texts")
            transcript.add_text("user", value[0], place)
            transcript.add_text("assistant", value[1], place)
            continue
        entry = owner.open(value, place)
        has_author = "author" in entry.keys and not entry.find(*ROLE) and isinstance(entry.peek("author"), dict)
        author = entry.child("author") if has_author else entry  # Harmony's and ChatGPT's holds the role and the name
        if (role := author.text(*ROLE)) is None and entry.peek("type") in ITEMS:
            _add_item(entry, transcript)
        elif role is None and entry.find(*PROMPT) and entry.find(*ANSWER):
            _add_pair(entry, transcript)
        else:
            _add_message(entry, author, _role(author, role), transcript)


def are_turns(value: Any) -> bool:
    """Whether this is a list of bare texts, as in UltraChat. A table may also hold each message as JSON text."""
    if not (isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)):
        return False
    return not value[0].lstrip().startswith("{")


def add_turns(texts: list[str], path: str, transcript: Transcript) -> None:
    if len(texts) % 2:
        detail = f"{path} holds {len(texts):,} texts with no roles, which do not pair up as questions and answers."
        raise InvalidRecord("malformed", detail, "Give each a role, or remove the one that has no partner")
    for index, text in enumerate(texts):
        transcript.add_text("assistant" if index % 2 else "user", text, f"{path}[{index}]")


def as_message_list(value: Any) -> list | None:
    """The value as a list of messages, if that is plainly what it holds. A table holds one as text."""
    if isinstance(value, str):
        if not value.startswith(("[{", "{'")):
            return None
        if isinstance(value := structure(value), str):
            _require_no_broken_list(value)
    entries = value if isinstance(value, list) else [value]
    return entries if entries and all(map(_is_message, entries)) else None


def _require_no_broken_list(text: str) -> None:
    """Of a text that does not parse. One that goes on after the list only quotes it."""
    start = START_OF_MESSAGES.match(text)
    is_cut = start and (not start["role"] or plain_key(start["role"]) in ROLE_OF) and is_cut_off(text)
    if is_cut or (text.startswith("[{'") and text.endswith("}]") and "'role': '" in text):
        detail = f"the text {text[:40]!r} starts as a list of messages, but is cut off or has a gap."
        raise InvalidRecord("malformed", detail, "Save the data as JSON Lines, since Excel and NumPy cut long cells")


def holds_conversation(value: Any) -> bool:
    """Whether this is a whole record with messages, as an object or as text."""
    if not isinstance(record := structure(value), dict):
        return False
    return any(plain_key(key) in MESSAGES and as_message_list(item) for key, item in record.items())


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    entry = {plain_key(key): item for key, item in value.items()}
    has_role = any(plain_key(str(entry.get(name))) in ROLE_OF for name in ROLE)
    return (has_role and not entry.keys().isdisjoint((*CONTENT, *CALLS))) or entry.get("type") in ITEMS


def _role(entry: Fields, spelling: str | None) -> str:
    kind = entry.peek("type") if "type" in entry.keys else None
    if kind == "message":
        entry.get("type")
    elif spelling is None and isinstance(kind, str):
        if kind not in ROLE_OF:
            raise InvalidRecord("not_text", f"{entry.place} is a {kind!r} item, which no template has a place for.")
        spelling = entry.get("type")  # LangChain's role
    if spelling is None and not entry.find("parts"):
        raise entry.missing("role")
    if (role := ROLE_OF.get(plain_key("user" if spelling is None else spelling))) is None:  # Gemini's default
        detail = f"{entry.path(*ROLE)} is {spelling!r}, which is not a role that packer knows."
        raise InvalidRecord("unknown_role", detail, "Rename it to system, user, assistant or tool")
    return role


def _add_message(entry: Fields, author: Fields, role: str, transcript: Transcript) -> None:
    # Few messages have more than a role, a content and a switch, and looking for each other key takes time.
    has_more = not BASIC_KEYS.issuperset(entry.keys)
    entry.in_answer = role in ("assistant", CALL)
    first = Message("assistant" if entry.in_answer else role, entry.place)
    if has_more:
        refuse_media(entry)
        thoughts = text_fragments(entry, transcript, *REASONING)
        first.thoughts = with_details(thoughts, entry, "reasoningtraindetail", "reasoningtrainingdetail")
        first.name, first.call_id = author.id_text("name"), entry.id_text("toolcallid")
    carried = len(transcript.tools) + len(transcript.variables)
    messages = _with_content(first, role, entry, transcript)
    last = messages[-1]
    if has_more:
        _add_calls(last, entry, transcript)
        last.texts = with_details(last.texts, entry, "traindetail", "trainingdetail")
    if not (last.texts or last.calls or last.thoughts or any(plain_key(key) in CONTENT for key in entry.value)):
        raise entry.missing(*CONTENT)
    if has_more and entry.find("channel", "recipient"):
        _apply_channel(last, entry, transcript)
    if has_more and role == "system":
        _add_system_tools(last, entry, transcript)
    weight = weight_of(entry, transcript)
    if role == "system" and not last.text() and len(transcript.tools) + len(transcript.variables) > carried:
        return  # it was only there to carry tools or variables
    for message in messages:
        message.weight *= weight
        transcript.add(message)


def _with_content(message: Message, role: str, entry: Fields, transcript: Transcript) -> list[Message]:
    content = entry.get(*CONTENT, "refusal")
    if isinstance(content, str) and role != CALL:
        message.texts = [Fragment(content)]
        return [message]
    key = entry.find(*CONTENT, "refusal") or "content"
    path = entry.prefix + key
    if role == CALL:
        message.texts, message.is_lone_call = [Fragment("")], True
        add_calls_in_text(message, content, path, entry, transcript)
    elif content is None:
        pass
    elif key == entry.keys.get("parts") and isinstance(content, dict | list):  # Gemini takes one part with no list
        return split_parts(message, content if isinstance(content, list) else [content], path, entry, transcript)
    elif role == "tool" and not are_parts(content):
        message.texts = [Fragment(result_text(content))]
    elif isinstance(content, int | float):  # `datasets` reads the text "42" as JSON
        message.texts = [Fragment(as_text(content, transcript.findings))]
    elif isinstance(content, list):
        return split_parts(message, content, path, entry, transcript)
    else:
        raise wrong_type(path, content, "text or a list of parts")
    return [message]


def _add_calls(message: Message, entry: Fields, transcript: Transcript) -> None:
    for name in CALLS:
        if value := entry.get(name):
            known = [call["function"] for call, _ in message.calls]  # some exports give one call under two keys
            calls = read_calls(value, entry.path(name), entry, transcript)
            message.calls += [call for call in calls if call.value["function"] not in known]


def _apply_channel(message: Message, entry: Fields, transcript: Transcript) -> None:
    """Harmony: a message to a recipient is a call, and one on the analysis channel is a thought."""
    channel = entry.get("channel") if entry.peek("channel") in ("analysis", "commentary", "final") else None
    if message.role == "tool":
        entry.get("recipient")
        message.name = message.name and message.name.removeprefix("functions.")
    if message.role != "assistant":
        return
    recipient = entry.text("recipient")
    if recipient and recipient not in ("all", "user") and not message.calls:
        entry.get("contenttype")
        if recipient.partition(".")[0] in BUILT_IN_TOOLS and "tools" not in transcript.options.strip:
            detail = f"{entry.place} calls Harmony's built-in {recipient}, which a template would write as a function."
            raise InvalidRecord("not_rendered", detail, "Pass --strip tools, or write it as a call to a function")
        call = call_of(recipient.removeprefix("functions."), message.text(), None)
        message.calls = [Fragment(call, min((weight for _, weight in message.texts), default=1))]
        message.texts, message.is_lone_call = [Fragment("")], True
    elif channel in ("analysis", "commentary"):
        message.is_unfinished = not message.calls
        if channel == "analysis":
            message.thoughts, message.texts = message.thoughts + message.texts, []


def _add_system_tools(message: Message, entry: Fields, transcript: Transcript) -> None:
    try:
        tools = read_tools(entry, wraps_bare=True)
    except InvalidRecord:  # some data sets list them in prose
        entry.read -= {entry.find("tools"), entry.find("functions")}
        return
    if tools and message.text() and isinstance(entry.peek("functions"), str):
        message.texts.append(Fragment(" "))  # OLMo 3's data, whose template writes a space before `functions`
    known = transcript.tools
    transcript.tools = known + [tool for tool in tools if tool not in known and tool["function"] not in known]


def _add_item(item: Fields, transcript: Transcript) -> None:
    kind = item.get("type")
    item.in_answer = kind not in RESULT_ITEMS
    if kind in RESULT_ITEMS:
        messages = [read_result(item, transcript)]
    elif kind in CALL_ITEMS:
        calls = [Fragment(read_call(item, transcript))]
        messages = [Message("assistant", item.place, [Fragment("")], calls=calls, is_lone_call=True)]
        if item.find("output"):  # an MCP call holds its own result
            messages.append(read_result(item, transcript))
    else:  # the summary stands in where the provider withholds the reasoning itself
        fragments = text_fragments(item, transcript, "content" if item.peek("content") else "summary")
        messages = [Message("assistant", item.place, [], [one], is_unfinished=True) for one in fragments if one.value]
        if item.get("encryptedcontent") and not messages:
            transcript.findings.add("changed:encrypted_reasoning_dropped")
    weight = weight_of(item, transcript)
    for message in messages:
        message.weight = weight
        transcript.add(message)


def _add_pair(pair: Fields, transcript: Transcript) -> None:
    """Firefly's human and assistant, or xtuner's system, input and output."""
    pair.in_answer = True
    if system := pair.text("system"):
        transcript.add_text("system", system, pair.place)
    transcript.add_text("user", pair.text_or_number(transcript.findings, *PROMPT), pair.place)
    answer = transcript.add_text("assistant", pair.text_or_number(transcript.findings, *ANSWER), pair.place)
    answer.thoughts = text_fragments(pair, transcript, *REASONING)
    answer.weight *= weight_of(pair, transcript)
