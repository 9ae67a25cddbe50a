"""The tools of every maker, their calls and their results, in OpenAI's form, which chat templates take."""

import json
import re
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from packer.errors import InvalidRecord
from packer.model import Conversation, Json, JsonText
from packer.read.fields import EMPTY, QUOTED, Fields, from_text, structure, unpacked, wrong_type
from packer.read.keys import CALL_ID, plain_key
from packer.read.loss import SWITCHES, weight_of
from packer.read.transcript import Fragment, Message, Transcript

SCHEMA = ("inputschema", "parametersjsonschema", "parameters")
# xLAM writes Python's types.
JSON_TYPE_OF = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
JSON_TYPE_OF |= dict.fromkeys(("list", "tuple", "set"), "array")
ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs", "toolinput")
# Keys that providers put on a call, and that never hold its arguments.
BESIDE_A_CALL = {"index", "status", "output", "caller", "cachecontrol", "thoughtsignature", "serverlabel", "servername"}
BESIDE_A_CALL |= {*SWITCHES, "label"}
OPENING, CLOSING = "<tool_response>", "</tool_response>"
BETWEEN_RESULTS = re.compile(rf"{CLOSING}\s*{OPENING}")
BETWEEN_CALLS = re.compile(r"</tool_call>\s*<tool_call>")
# OLMo 3 writes a line for each call, such as tide(port="Hull"). A text is matched too, so that no key is found in it.
CALL_AS_CODE = re.compile(r"([\w.-]+)\((.*)\)")
KEY_IN_CODE = re.compile(rf"{QUOTED}|(?<![\w$.-])([\w$.-]+)\s*=")
_skim_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # checks the values without building them
NEVER_PADDED = {str, int, bool}
MAY_BE_PADDED = re.compile(rb"null|\.0\b").search
_encode = msgspec.json.Encoder().encode  # several times quicker than a walk in Python. NaN becomes null.


def read_tools(owner: Fields, wraps_bare: bool) -> list[Json]:
    """The tools of a record or a system message."""
    if owner.find("toolconfig") and not owner.peek("tools"):  # Bedrock; Gemini's key of this name holds no tools
        owner = owner.child("toolconfig")
    name = "tools" if owner.get("tools") else "functions"
    path, tools = owner.path(name), []
    for index, item in enumerate(owner.items(name)):
        usual = usual_tool(tool := unpacked(item, path), wraps_bare or name == "functions")
        tools += [usual] if usual else _converted(owner.open(tool, f"{path}[{index}]"))
    return tools


def usual_tool(tool: Any, wraps_bare: bool) -> Json | None:
    """A tool in OpenAI's form, or a bare function. None for any other.

    Beside `messages`, a bare function goes to the template as it stands, as in transformers.
    """
    if type(tool) is not dict:
        return None
    if "function" in tool:
        return tool
    if "name" not in tool or "input_schema" in tool or "inputSchema" in tool:
        return None
    if not wraps_bare:
        return tool
    return None if "type" in tool else {"type": "function", "function": tool}


def function_in(tool: Json) -> Json:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def tools_in(value: Any) -> list[Json]:
    """The definitions that this holds, if nothing else: one alone, a list of them, or an object of them by name."""
    if isinstance(value, dict):
        if _is_definition(value):
            return [value]
        is_by_name = all(isinstance(item, dict) and function_in(item).get("name") == key for key, item in value.items())
        value = list(value.values()) if is_by_name else None
    if not (isinstance(value, list) and value and isinstance(structure(value[0]), dict)):
        return []
    tools = list(map(structure, value))
    have_names = all(isinstance(tool, dict) and "name" in function_in(tool) for tool in tools)
    return tools if have_names and any(map(_is_definition, tools)) else []  # one with no arguments may lack a schema


def _is_definition(tool: Json) -> bool:
    """A call has a name too, and may have `parameters`, but no schema."""
    function = function_in(tool)
    schema = structure(function.get("parameters") or function.get("input_schema") or function.get("inputSchema"))
    has_schema = isinstance(schema, dict) and ("properties" in schema or "description" in function)
    is_wrapped = "description" in function and "function" in tool
    return isinstance(function.get("name"), str) and (has_schema or is_wrapped)


def _converted(tool: Fields) -> list[Json]:
    """A tool that the provider runs itself, such as a web search, has no definition. Its keys stay unread."""
    if tool.find("functiondeclarations"):
        return [function_of(declaration) for declaration in tool.children("functiondeclarations")]
    if tool.find("toolspec"):
        return [function_of(tool.child("toolspec"))]
    if tool.find("name"):
        tool.get("type")
        return [function_of(tool)]
    return []


def function_of(tool: Fields) -> Json:
    function: Json = {"name": tool.required_text("name")}
    if (description := tool.text("description")) is not None:
        function["description"] = description
    if (schema := unpacked(tool.get(*SCHEMA), tool.path(*SCHEMA))) is not None:
        if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock
            schema = unpacked(schema["json"], tool.path(*SCHEMA))
        function["parameters"] = _with_lower_case_types(schema)
    if (strict := tool.get("strict")) is not None:
        function["strict"] = strict
    return {"type": "function", "function": function}


def _with_lower_case_types(schema: Any) -> Any:
    """Gemini writes OBJECT and STRING."""
    if not isinstance(schema, dict):
        return list(map(_with_lower_case_types, schema)) if isinstance(schema, list) else schema
    schema = schema | {key: _with_lower_case_types(schema[key]) for key in schema.keys() & {"items", "anyOf", "any_of"}}
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _with_lower_case_types(item) for name, item in schema["properties"].items()}
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
    return schema


def with_json_schema(tool: Json) -> Json:
    """xLAM lists the parameters with no schema around them, so a template that walks a schema would find none."""
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(parameters := function.get("parameters"), dict):
        return tool
    if not all(isinstance(item, dict) and isinstance(item.get("type"), str) for item in parameters.values()):
        return tool
    properties, required = {}, []
    for name, item in parameters.items():
        words = re.findall(r"\w+", item["type"].lower())
        kinds = [JSON_TYPE_OF[word] for word in words if word in JSON_TYPE_OF] or [item["type"]]
        properties[name] = {**item, "type": kinds[0]}
        if kinds[0] == "array" and len(kinds) > 1:
            properties[name]["items"] = {"type": kinds[1]}
        if "optional" not in words and "default" not in item:
            required.append(name)
    schema = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": {**function, "parameters": schema}}


def read_calls(value: Any, path: str, owner: Fields, transcript: Transcript) -> list[Fragment]:
    """One call or a list of them, also as text."""
    if isinstance(value, str):
        is_code = CALL_AS_CODE.match(value.lstrip())
        value = [_call_in_code(line, path) for line in value.strip().split("\n")] if is_code else from_text(value, path)
    if isinstance(value, list):
        calls = [owner.open(item, f"{path}[{index}]") for index, item in enumerate(value)]
    else:
        calls = [owner.open(value, path)]
    return [Fragment(read_call(call, transcript), weight_of(call, transcript)) for call in calls]


def _call_in_code(line: str, path: str) -> Json:
    if call := CALL_AS_CODE.fullmatch(line.strip()):
        for key in ('"{}":', "'{}':"):  # the values are spelled as in JSON, or as in Python
            members = KEY_IN_CODE.sub(lambda match, key=key: key.format(match[1]) if match[1] else match[0], call[2])
            if isinstance(arguments := structure(f"{{{members}}}"), dict):
                return {"name": call[1], "arguments": arguments}
    raise InvalidRecord("malformed", f"{path} holds {line!r:.60}, which is no call of the form name(key=value).")


def read_call(outer: Fields, transcript: Transcript) -> Json:
    is_custom = outer.get("type") in ("custom", "custom_tool_call")  # OpenAI's tools that take free text
    function = outer.child("function", "custom") if outer.find("function", "custom") else outer
    name = function.text("name", "toolname")
    if not name or name.isspace():
        raise function.missing("name")
    holder = outer if outer.peek(*ARGUMENTS) and function.peek(*ARGUMENTS) in EMPTY else function
    arguments = holder.get(*ARGUMENTS)
    if not isinstance(arguments, dict | str | None):
        raise wrong_type(holder.path(*ARGUMENTS), arguments, "an object or JSON text")
    if is_custom and isinstance(arguments, str):
        arguments = {"input": arguments}
    call = call_of(name, arguments, outer.get(*CALL_ID))
    if arguments in (None, "") and "tools" not in transcript.options.strip:
        for fields in (function, outer):
            if key := next((key for key in fields.unread() if plain_key(key) not in BESIDE_A_CALL), None):
                detail = f"the call to {name} has no arguments, and packer does not know {fields.prefix}{key}."
                raise InvalidRecord("malformed", detail, "Put the arguments under `arguments`, or remove that key")
    return call


def call_of(name: str, arguments: Json | str | None, call_id: Any) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return call if call_id is None else {"id": str(call_id), **call}


def require_sound_arguments(transcript: Transcript) -> None:
    """A broken call may stand as context, or as an answer to avoid."""
    if transcript.is_to_avoid or "tools" in transcript.options.strip:
        return
    for message in transcript.messages:
        for call, weight in message.calls if message.weight else []:
            arguments = call["function"]["arguments"]
            if weight and isinstance(arguments, str) and not is_json_object(arguments):
                detail = f"the arguments of a call in {message.path} are not a JSON object: {arguments!r:.60}."
                raise InvalidRecord("malformed", detail, "Mend them, or give that message `weight: 0`")


def is_json_object(text: str) -> bool:
    try:
        _skim_object(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def add_calls_in_text(message: Message, value: Any, path: str, owner: Fields, transcript: Transcript) -> None:
    """The text of ShareGPT's function_call. LLaMA-Factory lets a thought come first, and tags stand around a call."""
    values = [value]
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("<think>") and "</think>" in text:
            thought, _, text = text.removeprefix("<think>").partition("</think>")
            message.thoughts.append(Fragment(thought.strip()))
        values = BETWEEN_CALLS.split(text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    for item in values:
        message.calls += read_calls(item, path, owner, transcript)


def result_text(value: Any) -> str:
    return value if isinstance(value, str) else JsonText(json.dumps(value, ensure_ascii=False))


def tidy_results(transcript: Transcript) -> None:
    """Take results out of their tags, and put them in the order of their calls: most templates show no ids."""
    if not any(message.role == "tool" for message in transcript.messages):
        return
    messages: list[Message] = []
    calls: list[Json] = []
    for is_result, run in groupby(transcript.messages, lambda message: message.role == "tool"):
        if is_result:
            results = [bare for result in run for bare in _unwrapped(result, transcript)]
            messages += _in_order(results, calls, transcript)
        else:
            messages += (others := list(run))
            calls = [call for message in others for call, _ in message.calls] or calls
    transcript.messages = messages


def _unwrapped(result: Message, transcript: Transcript) -> list[Message]:
    text = result.text().strip()
    if not (text.startswith(OPENING) and text.endswith(CLOSING)):
        return [result]
    transcript.findings.add("changed:results_unwrapped")
    texts = BETWEEN_RESULTS.split(text.removeprefix(OPENING).removesuffix(CLOSING))
    if len(texts) > 1:  # one id and one name cannot be those of all
        result = replace(result, name=None, call_id=None)
    weight = min(fragment.weight for fragment in result.texts)
    return [replace(result, texts=[Fragment(text.strip(), weight)]) for text in texts]


def _in_order(results: list[Message], calls: list[Json], transcript: Transcript) -> list[Message]:
    """By id, or by the function's name where the ids are missing or do not tell the calls apart."""
    ids = {call["id"]: position for position, call in enumerate(calls) if "id" in call}
    names = {call["function"]["name"]: position for position, call in enumerate(calls)}
    if ids and any(result.call_id is not None and result.call_id not in ids for result in results):
        transcript.findings.add("odd:result_without_call")
    for positions, key_of in ((ids, attrgetter("call_id")), (names, attrgetter("name"))):
        if len(positions) == len(calls) and all(key_of(result) in positions for result in results):
            ordered = sorted(results, key=lambda result: positions[key_of(result)])
            if ordered != results:
                transcript.findings.add("changed:results_reordered")
            return ordered
    return results


def unpad(conversation: Conversation, findings: set[str], is_printed_table: bool = False) -> None:
    """Undo what a table does: it gives each object the keys of all others, as nulls, and makes 2 a 2.0.

    So {"port": "Hull", "days": 2.0, "isbn": null} becomes {"port": "Hull", "days": 2}, if the tool takes a port and
    whole days. The calls are changed in place. In a table that NumPy printed, every null is padding, as in Parquet.
    """
    tools = conversation.tools or []
    # A table pads nearly every tool, so the first two speak for the rest.
    if (is_printed_table or any(map(_has_null_property, tools[:2]))) and without_nulls(tools) != tools:
        conversation.tools = tools = without_nulls(tools)
        findings.add("changed:tools_unpadded")
    calls = [call["function"] for one in conversation.messages if "tool_calls" in one for call in one["tool_calls"]]
    for call in calls:
        given = call["arguments"]
        is_flat = type(given) is dict and NEVER_PADDED.issuperset(map(type, given.values()))
        if is_flat or not MAY_BE_PADDED(_encode(given)):
            continue
        arguments = structure(given)
        fitted = _fitted(without_nulls(arguments) if is_printed_table else arguments, _schema_of(call["name"], tools))
        if _encode(fitted) != _encode(arguments):  # as values, 2.0 would equal 2
            call["arguments"] = fitted if arguments is given else json.dumps(fitted, ensure_ascii=False)
            findings.add("changed:arguments_unpadded")


def _has_null_property(tool: dict) -> bool:
    """No schema has that by itself."""
    schema = function_in(tool).get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return isinstance(properties, dict) and None in properties.values()


def _schema_of(name: str, tools: list) -> Any:
    for function in map(function_in, tools):
        if function.get("name") == name:
            return function.get("parameters") or {"properties": {}}
    return None


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _fitted(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, float) and value.is_integer() and _allows(schema, "integer") and not _allows(schema, "number"):
        return int(value)
    if isinstance(value, list):
        return [_fitted(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict)):
        return value
    nulls = {key for key, item in value.items() if item is None or item != item}
    # A null under a key that the schema lacks shows padding, so those that it forbids are padding too.
    is_padded = not nulls <= properties.keys()
    padding = {key for key in nulls if is_padded and not _allows(properties.get(key), "null")}
    return {key: _fitted(item, properties.get(key)) for key, item in value.items() if key not in padding}


def _allows(schema: Any, kind: str) -> bool:
    """`type` is a name or a list of them, and pydantic writes `anyOf`."""
    return isinstance(schema, dict) and repr(kind) in str([schema.get("type"), schema.get("anyOf")])
