"""Where a record's images stand. Each becomes a mark in its message's text, and so moves with that text.

`Conversation.images` has the reference of each mark: the bytes of a file, a path or a URL. Nothing is opened here.
"""

from collections.abc import Sequence
from typing import Any

import xxhash

from packer.errors import InvalidRecord, plural
from packer.model import IMAGE_MARK, Conversation
from packer.read.fields import Fields, structure
from packer.read.keys import MEDIA, plain_key
from packer.read.transcript import Fragment, Transcript

LISTED = ("images", "image")
PLACEHOLDER = "<image>"
NEXT_LISTED = "\ufdd0next\ufdd0"  # for a part that stands for the next of the record's `images`
ENCODED = ("bytes", "data", "base64")  # as bytes, or in Base64
HOLDERS = (*ENCODED, "image", "imageurl", "source", "inlinedata", "filedata", "url", "fileuri", "path")


def mark_for_part(part: Fields, transcript: Transcript) -> str:
    for name in ("mimetype", "detail", *HOLDERS):
        part.get(name)
    if not part.find(*HOLDERS):
        number = transcript.images.get(NEXT_LISTED, 0)
        if (index := part.get("index")) not in (None, number):
            detail = f"{part.place} has the index {index!r}, but image {number} of `images` is next."
            raise InvalidRecord("bad_image", detail, "List the images in the order of their parts, with no index")
        transcript.images[NEXT_LISTED] = number + 1
        return NEXT_LISTED
    return _mark_for(part.value, part.place, transcript)


def _mark_for(value: Any, path: str, transcript: Transcript) -> str:
    while isinstance(value, dict):
        held = {plain_key(key): item for key, item in value.items() if item}
        name = next((name for name in HOLDERS if name in held), "")
        value = held.get(name)
        if name in ENCODED and isinstance(value, str) and not value.startswith("data:"):
            value = f"data:;base64,{value}"
    if not (value and isinstance(value, str | bytes)):
        raise InvalidRecord("bad_image", f"{path} gives no image: neither its bytes, nor a path or a URL.")
    mark = f"\ufdd0{xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else ascii(value).encode())}\ufdd0"
    transcript.images[mark] = value
    return mark


def place_listed(record: Fields, transcript: Transcript) -> None:
    """The record's `images` go, in order, to its parts that name no image, or else to each <image> outside answers."""
    name = next((name for name in LISTED if name in record.keys and record.peek(name)), None)
    if name is None or not (given := structure(record.get(name))):
        return
    if name == "images" and "image" in record.keys and record.peek("image"):
        raise InvalidRecord("bad_image", "it has both `images` and `image`.", "Give all its images under `images`")
    path, listed = record.path(name), given if isinstance(given, list) else [given]
    stand_in = NEXT_LISTED if NEXT_LISTED in transcript.images else PLACEHOLDER
    transcript.images.pop(NEXT_LISTED, None)
    messages = [message for message in transcript.messages if message.role != "assistant"]
    if (count := sum(text.count(stand_in) for message in messages for text, _ in message.texts)) != len(listed):
        detail = f"`{path}` has {plural(len(listed), 'image')}, but the messages have {plural(count, 'placeholder')}."
        raise InvalidRecord("bad_image", detail, f"Put one {PLACEHOLDER} or one image part where each image stands")
    marks = (_mark_for(value, f"{path}[{index}]", transcript) for index, value in enumerate(listed))
    for message in messages:
        for index, (text, weight) in enumerate(message.texts):
            first, *others = text.split(stand_in)
            if others:
                message.texts[index] = Fragment(first + "".join([next(marks) + other for other in others]), weight)


def require_placed(record: Fields, conversations: Sequence[Conversation], transcript: Transcript) -> None:
    """So that no text is trained without the image that it speaks of."""
    refuse_media(record)
    for conversation in (its for its in conversations if its.images):
        if transcript.options.is_test_set:
            raise InvalidRecord("not_text", "it holds an image; packer compares only the text of test questions.")
        for index, message in enumerate(conversation.messages):
            text = f"{message['content']}{message.get('reasoning_content')}"
            if message["role"] == "assistant" and (NEXT_LISTED in text or IMAGE_MARK.search(text)):
                raise InvalidRecord("bad_image", f"messages[{index}] is an answer, and holds an image.")
            if NEXT_LISTED in text:
                raise InvalidRecord("bad_image", f"messages[{index}] has an image part, but `images` has no image.")


def require_no_placeholder(conversation: Conversation) -> None:
    """Of one with no image, under a model for images. Within a line, <image> is more likely SVG's tag."""
    for index, message in enumerate(conversation.messages):
        text = message["content"].strip() if message["role"] == "user" else ""
        if text.startswith(PLACEHOLDER) or text.endswith(PLACEHOLDER) or f"\n{PLACEHOLDER}\n" in text:
            detail = f"messages[{index}] has the placeholder {PLACEHOLDER}, but `images` has no image."
            raise InvalidRecord("bad_image", detail, "Give the image under `images` or `image`")


def refuse_media(fields: Fields) -> None:
    """What is left once the images are placed."""
    for name in MEDIA:
        if name not in fields.keys or not structure(fields.value[key := fields.keys[name]]):
            continue
        if not name.endswith(LISTED):
            raise not_text(fields.prefix + key, name)
        if key not in fields.read:
            detail = f"`{fields.prefix}{key}` holds an image, which packer reads only beside a whole conversation."
            raise InvalidRecord("not_text", detail, "Give it as an image part of its message")


def not_text(path: str, kind: str) -> InvalidRecord:
    kind = next((name for name in ("audio", "video") if name in kind.lower()), repr(kind))
    detail = f"{path} holds {'an' if kind == 'audio' else 'a'} {kind} part; packer reads only text and images."
    return InvalidRecord("not_text", detail, "Remove the record")
