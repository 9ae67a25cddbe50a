"""The form in which a template takes messages, learnt by trying each form on it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from packer.errors import InvalidRecord
from packer.json_text import parse_embedded
from packer.model import IMAGE_MARK, Conversation, Json
from packer.render.sandbox import Sandbox, Steps, TemplateRefused

# Each text of a probe starts with a word of its own. A rendering that holds the word shows that text, whatever it adds.
OF_SYSTEM, OF_QUESTION, OF_ANSWER, OF_RESULT, OF_KEY, OF_VALUE, OF_NAME, OF_TOOL, OF_THOUGHT, OF_CALL_TEXT = (
    f"probe{number}" for number in range(10)
)
SYSTEM = {"role": "system", "content": f"{OF_SYSTEM}system"}
QUESTION = {"role": "user", "content": f"{OF_QUESTION}question"}
ANSWER = {"role": "assistant", "content": f"{OF_ANSWER}answer"}
RESULT = {"role": "tool", "content": f"{OF_RESULT}result"}
CALL_NAME, CALL_VALUE = f"{OF_NAME}name", f"{OF_VALUE}value"
ARGUMENTS = {f"{OF_KEY}key": CALL_VALUE}
FUNCTION = {"type": "function", "function": {"name": CALL_NAME, "arguments": ARGUMENTS}}
CALL: Json = {"role": "assistant", "content": "", "tool_calls": [FUNCTION]}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
BARE_TOOL = {"name": f"{OF_TOOL}tool", "description": "A tool.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": BARE_TOOL}]
# The strictest form of a call's id that a published template asks for.
STRICT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Dialect:
    sandbox: Sandbox
    variables: Json
    in_parts: frozenset[str] = frozenset()  # the roles whose content must be a list of parts
    arguments: type | None = None  # dict or str, if only one of them comes out right
    null_content: bool = False  # whether a call with no text needs None for it
    omits_content: bool = False  # whether the key can go where the record has none, as it does in transformers
    needs_ids: bool = False
    needs_strict_ids: bool = False
    reasoning_key: str | None = None
    needs_thought_apart: bool = False  # whether a <think> block in an answer's text is no thought to it
    shows_tools: bool = False
    wraps_tools: bool = False  # whether a tool must stand under the key "function"
    tools_come_late: bool = False  # before the last question, and not with the system text
    shows_call_text: bool = False
    escapes_results: bool = False  # whether it writes a tool's result as a JSON string

    def adapt(self, messages: list[Json]) -> list[Json]:
        """The same messages, with their calls changed where the template needs it."""
        if self.arguments:
            messages = [self._with_arguments(message) if "tool_calls" in message else message for message in messages]
        if self.needs_strict_ids:
            messages = _with_strict_ids(messages)
        return _with_ids(messages) if self.needs_ids else messages

    def render(self, conversation: Conversation, steps: Steps, prompt: bool = False) -> str:
        """The messages have been through `adapt`."""
        inputs = {"documents": None, **self.variables, **(conversation.variables or {})}
        if conversation.documents:
            inputs["documents"] = conversation.documents
        # A role and a text need no other form.
        messages = [m if len(m) == 2 and not self.in_parts else self._in_form(m) for m in conversation.messages]
        if conversation.images:
            messages = [_with_image_parts(message, conversation.images) for message in messages]
        inputs.update(messages=messages, tools=conversation.tools, add_generation_prompt=prompt)
        return self.sandbox.render(inputs, steps)

    def probe(self, messages: list[Json], tools: list[Json] | None = None, prompt: bool = False) -> str:
        """The rendering, or nothing if the template refuses the messages even after a system message."""
        for opening in ([], [SYSTEM]):
            with suppress(TemplateRefused):
                return self.render(Conversation(self.adapt(opening + messages), tools), Steps(), prompt)
        return ""

    def shows(self, messages: list[Json], *texts: str) -> bool:
        text = self.probe(messages)
        prints_parts_raw = "'type': 'text'" in text  # as Python spells them, so the template did not understand them
        encodes_json_twice = '\\"probe' in text
        return all(wanted in text for wanted in texts) and not prints_parts_raw and not encodes_json_twice

    def _in_form(self, message: Json) -> Json:
        message = dict(message)
        if self.reasoning_key and message.get("reasoning_content"):
            message[self.reasoning_key] = message.pop("reasoning_content")
        if self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.omits_content and message["content"] is None:
            del message["content"]
        else:
            text = message["content"] or ""
            message["content"] = [{"type": "text", "text": text}] if message["role"] in self.in_parts else text
        return message

    def _with_arguments(self, message: Json) -> Json:
        calls = []
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if self.arguments is str and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            elif self.arguments is dict and isinstance(arguments, str):
                arguments = parse_embedded(arguments, f"the text of the arguments of {name}")
                if not isinstance(arguments, dict):
                    raise InvalidRecord("malformed", f"the arguments of {name} are not a JSON object.")
            calls.append({**call, "function": {"name": name, "arguments": arguments}})
        return {**message, "tool_calls": calls}


def _with_image_parts(message: Json, images: Json) -> Json:
    content = message.get("content")
    texts = IMAGE_MARK.split(content[0]["text"] if isinstance(content, list) else content or "")
    parts = [{"type": "image"} if text in images else {"type": "text", "text": text} for text in texts if text]
    return {**message, "content": parts} if len(texts) > 1 else message


def learn_dialect(sandbox: Sandbox, variables: Json) -> Dialect:
    """Each step keeps the first form in which the template shows the probe's texts, or else changes nothing."""
    dialect = Dialect(sandbox, variables)
    dialect = _first(_either_form(dialect, "user", "assistant"), [QUESTION, ANSWER], OF_QUESTION, OF_ANSWER) or dialect
    dialect = _first(_either_form(dialect, "system"), [SYSTEM, QUESTION, ANSWER], OF_SYSTEM) or dialect
    dialect = _learn_calls(dialect)
    for answer in (CALL, ANSWER):
        keys = [replace(dialect, reasoning_key=key) for key in ("reasoning_content", "thinking", "reasoning")]
        with_thought = {**answer, "reasoning_content": f"{OF_THOUGHT}thought"}
        dialect = _first(keys, [QUESTION, with_thought], OF_THOUGHT) or dialect
    dialect = replace(dialect, needs_thought_apart=_needs_thought_apart(dialect))
    openings = ([QUESTION, ANSWER], [SYSTEM, QUESTION, ANSWER], [QUESTION])
    shows_tools, shows_bare_tools = (
        any(OF_TOOL in dialect.probe(messages, tools) for messages in openings) for tools in (TOOLS, [BARE_TOOL])
    )
    after_an_answer = dialect.probe([QUESTION, ANSWER, QUESTION, ANSWER], TOOLS).partition(ANSWER["content"])[2]
    return replace(
        dialect, shows_tools=shows_tools, wraps_tools=not shows_bare_tools, tools_come_late=OF_TOOL in after_an_answer
    )


def _needs_thought_apart(dialect: Dialect) -> bool:
    """Qwen3.8 writes an empty thought before such a block, and gpt-oss has other markup for thoughts."""
    thought = f"{OF_THOUGHT}thought"
    apart = dialect.probe([QUESTION, {**ANSWER, "reasoning_content": thought}])
    inline = dialect.probe([QUESTION, {**ANSWER, "content": f"<think>{thought}</think>{ANSWER['content']}"}])
    return thought in apart and "".join(apart.split()) != "".join(inline.split())


def _learn_calls(dialect: Dialect) -> Dialect:
    forms = [
        replace(form, needs_ids=needs_ids, null_content=null_content, arguments=kind)
        for needs_ids, null_content, kind in product((False, True), (False, True), (dict, str))
        for form in _either_form(dialect, "tool")
    ]
    called, call_texts = [QUESTION, CALL], (OF_NAME, OF_VALUE)
    with_result = _first(forms, [*called, RESULT, ANSWER], *call_texts, OF_RESULT)
    form = with_result or _first(forms, called, *call_texts)
    if form is None:
        return dialect

    # Arguments stay as the record has them if the template renders both an object and JSON text well.
    as_object, as_text = (replace(form, arguments=kind) for kind in (dict, str))
    if as_text.shows(called, *call_texts):
        takes_objects = as_object.shows(called, *call_texts) and str(ARGUMENTS) not in as_object.probe(called)
        form = replace(form, arguments=None if takes_objects else str)
    answered = [RESULT, ANSWER] if with_result else []
    with_long_id = {**CALL, "tool_calls": [{"id": "call_of-any_length", **FUNCTION}]}
    without_text: list[Json] = [QUESTION, {**CALL, "content": None}, *answered]
    return replace(
        form,
        needs_strict_ids=not form.shows([QUESTION, with_long_id, *answered], *call_texts),
        omits_content=replace(form, omits_content=True).shows(without_text, *call_texts),
        shows_call_text=form.shows([QUESTION, {**CALL, "content": f"{OF_CALL_TEXT}text"}], OF_CALL_TEXT),
        escapes_results=f"{OF_RESULT}\\n" in form.probe([*called, {**RESULT, "content": f"{OF_RESULT}\nmore"}, ANSWER]),
    )


def _first(candidates: list[Dialect], messages: list[Json], *texts: str) -> Dialect | None:
    return next((candidate for candidate in candidates if candidate.shows(messages, *texts)), None)


def _either_form(dialect: Dialect, *roles: str) -> list[Dialect]:
    return [dialect, replace(dialect, in_parts=dialect.in_parts | set(roles))]


def _new_id(message: int, call: int) -> str:
    return f"c{message:05}{call:03}"


def has_loose_ids(messages: list[Json]) -> bool:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return any("id" in call and not STRICT_ID.fullmatch(call["id"]) for call in calls)


def _with_strict_ids(messages: list[Json]) -> list[Json]:
    """Rewrite each id that has another form, in its call and in its result."""
    rewritten = []
    new_ids: dict[str, str] = {}
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = []
            for number, call in enumerate(message["tool_calls"]):
                if "id" in call and not STRICT_ID.fullmatch(call["id"]):
                    new_ids[call["id"]] = _new_id(index, number)
                    call = {**call, "id": new_ids[call["id"]]}
                calls.append(call)
            message = {**message, "tool_calls": calls}
        elif message.get("tool_call_id") in new_ids:
            message = {**message, "tool_call_id": new_ids[message["tool_call_id"]]}
        rewritten.append(message)
    return rewritten


def _with_ids(messages: list[Json]) -> list[Json]:
    """Give each call an id, and each result that lacks them the id and name of the call that is next in line."""
    linked = []
    waiting: dict[str, str] = {}
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": _new_id(index, number), **call} for number, call in enumerate(message["tool_calls"])]
            waiting = {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            call_id = message.get("tool_call_id")
            call_id = call_id if call_id in waiting else next(iter(waiting))
            message = {"name": waiting.pop(call_id), **message, "tool_call_id": call_id}
        linked.append(message)
    return linked
