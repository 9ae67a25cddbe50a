"""Content that is a list of parts: OpenAI's, Anthropic's, Gemini's, Bedrock's and Harmony's."""

from typing import Any

from packer.errors import InvalidRecord
from packer.read.fields import Fields, wrong_type
from packer.read.images import mark_for_part, not_text
from packer.read.keys import CALL_ID, MEDIA, plain_key
from packer.read.loss import weight_of
from packer.read.tools import call_of, function_of, read_call, read_calls, result_text
from packer.read.transcript import Fragment, Message, Transcript

TEXT = ("text", "value", "content")
# A part's kind is its `type`. Gemini's and Bedrock's parts have none, and hold their matter under the kind's name.
TEXT_KINDS = (*TEXT, "inputtext", "outputtext", "refusal", "summarytext", "reasoningtext")
THOUGHT_KINDS = ("reasoning", "thinking", "reasoningcontent", "redactedthinking")
CALL_KINDS = ("toolcall", "tooluse", "functioncall", "servertooluse", "mcptooluse")
RESULT_KINDS = ("toolresult", "functionresponse", "codeexecutionresult")
IMAGE_KINDS = ("image", "imageurl", "inputimage")
FILE_KINDS = ("inlinedata", "filedata")
OTHER_KINDS = ("executablecode", "json", "guardcontent", "citationscontent")
KINDS_AS_KEYS = (*TEXT, *THOUGHT_KINDS, *CALL_KINDS, *RESULT_KINDS, *FILE_KINDS, *OTHER_KINDS)
KEYS_OF_A_PART = {"type", *TEXT, "cache_control", "annotations", "source", "url", "path", "data", "mimeType"}
KEYS_OF_A_PART |= {"image_url", "detail"}


def split_parts(message: Message, parts: list, path: str, owner: Fields, transcript: Transcript) -> list[Message]:
    """Fill the message. A tool's result among the parts is a message of its own, and so is what follows it."""
    messages = [message]
    for index, value in enumerate(parts):
        if isinstance(value, str):
            messages[-1].texts.append(Fragment(value))
            continue
        part = Fields(value, f"{path}[{index}]", owner)
        kind = plain_key(part.text("type") or part.find(*KINDS_AS_KEYS) or next(iter(part.keys), "empty"))
        if kind in RESULT_KINDS or kind.endswith("toolresult"):
            result = read_result(part.child(kind) if part.find(kind) else part, transcript)
            result.weight = weight_of(part, transcript)
            messages += [result, Message(message.role, message.path)]
        else:
            _add_part(messages[-1], part, kind, path, transcript)
    if len(messages) > 1:
        messages = [one for one in messages if one.texts or one.thoughts or one.calls]
    for one in messages:
        one.texts = one.texts or [Fragment("")]
    return messages


def _add_part(message: Message, part: Fields, kind: str, path: str, transcript: Transcript) -> None:
    weight = weight_of(part, transcript)
    if kind in TEXT_KINDS:
        fragments = message.thoughts if part.get("thought") is True else message.texts
        fragments.append(Fragment(part.text_or_number(transcript.findings, *TEXT, "refusal"), weight))
    elif kind in THOUGHT_KINDS:
        message.thoughts += [Fragment(text, weight * own) for text, own in _thoughts(part, kind, transcript)]
    elif kind in CALL_KINDS and part.peek("value", kind):
        calls = read_calls(part.get("value", kind), part.path("value", kind), part, transcript)
        message.calls += [Fragment(call, weight * own) for call, own in calls]
    elif kind in CALL_KINDS:
        message.calls.append(Fragment(read_call(part, transcript), weight))
    elif kind == "executablecode":
        code = part.child(kind)
        arguments = {"language": code.text("language") or "PYTHON", "code": code.required_text("code")}
        message.calls.append(Fragment(call_of("code_execution", arguments, code.get("id")), weight))
    elif kind == "json":
        message.texts.append(Fragment(result_text(part.get("json")), weight))
    elif kind == "guardcontent":
        message.texts.append(Fragment(part.child(kind).child("text").required_text("text"), weight))
    elif kind == "citationscontent":
        cited = text_fragments(part.child(kind), transcript, "content")
        message.texts += [Fragment(text, weight * own) for text, own in cited]
    elif kind in ("systemcontent", "developercontent"):
        _add_harmony_header(message, part, transcript)
    elif kind in IMAGE_KINDS or kind in FILE_KINDS:
        media_type = Fields(part.peek(kind) or {}).get("mimetype") if kind in FILE_KINDS else "image/"
        if not str(media_type).startswith("image/"):
            raise not_text(path, str(media_type or "file"))
        message.texts.append(Fragment(mark_for_part(part, transcript), weight))
    elif kind != "cachepoint":
        raise not_text(path, part.text("type") or part.find(kind) or kind)


def _thoughts(part: Fields, kind: str, transcript: Transcript) -> list[Fragment]:
    for name in (kind, "reasoningtext"):  # Bedrock nests them
        part = part.child(name) if isinstance(part.peek(name), dict) else part
    if part.find(*TEXT, kind):
        return text_fragments(part, transcript, *TEXT, kind)
    if not part.get("redactedcontent", "data"):
        raise part.missing("text")
    transcript.findings.add("changed:encrypted_reasoning_dropped")
    return []


def _add_harmony_header(message: Message, part: Fields, transcript: Transcript) -> None:
    """gpt-oss's template writes the system header itself, from these two variables."""
    if identity := part.text("modelidentity"):
        transcript.variables["model_identity"] = identity
    if effort := part.text("reasoningeffort"):
        transcript.variables["reasoning_effort"] = effort.lower()
    if instructions := part.text("instructions"):
        message.texts.append(Fragment(instructions))
    functions = part.child("tools").child("functions")
    functions.get("name")
    transcript.tools += [function_of(tool) for tool in functions.children("tools")]


def text_fragments(owner: Fields, transcript: Transcript, *names: str) -> list[Fragment]:
    """A field that is text, or a list of text parts."""
    if (value := owner.get(*names)) is None or isinstance(value, str):
        return [] if value is None else [Fragment(value)]
    path = owner.path(*names)
    if not isinstance(value, list):
        raise wrong_type(path, value, "text")
    message = Message("", path)
    if split_parts(message, value, path, owner, transcript) != [message] or message.thoughts or message.calls:
        raise InvalidRecord("malformed", f"{path} must hold text only.")
    return message.texts


def read_result(fields: Fields, transcript: Transcript) -> Message:
    """A tool's result that is a part, or an item of OpenAI's Responses."""
    fields.in_answer = False
    result = Message("tool", fields.place, name=fields.text("name", "toolname"), call_id=fields.id_text(*CALL_ID))
    names = ("content", "output", "response", "result")
    value = fields.get(*names)
    if fields.find("response") and isinstance(value, dict) and value.keys() == {"output"}:
        result.texts = [Fragment(result_text(value["output"]))]  # Gemini takes only objects, and wraps other values so
    elif are_parts(value) or (isinstance(value, list) and all(map(_is_bedrock_block, value))):
        result.texts = text_fragments(fields, transcript, *names)
    else:
        result.texts = [Fragment("" if value is None else result_text(value))]
    result.texts += text_fragments(fields, transcript, "parts")  # Gemini's images
    # No template has a place for failure, so only success counts as read.
    for name in ("iserror", "status", "outcome"):
        if fields.peek(name) in (False, "success", "completed", "OUTCOME_OK"):
            fields.get(name)
    return result


def _is_bedrock_block(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in ("text", "json", "document", *MEDIA)


def are_parts(content: Any) -> bool:
    """Of a tool's result, which may also be plain JSON, even with a key `type`."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(value: Any) -> bool:
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    bare = kind.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    is_content = bare in ("text", *MEDIA) and value.keys() <= {*KEYS_OF_A_PART, kind, bare}
    return is_content or plain_key(kind) == "toolresult"
