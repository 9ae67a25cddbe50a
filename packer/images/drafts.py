"""A conversation's images are read, and each takes its place in the draft, as a span of its own with no loss."""

import re
from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import xxhash

from packer.errors import plural
from packer.images.files import bad_image, bytes_of, is_inline, size_of
from packer.images.processor import Processor
from packer.model import IMAGE_MARK, Conversation, Draft, Image, LiteralText, Piece, Role
from packer.options import Settings
from packer.render.dialect import ANSWER
from packer.render.losses import not_rendered
from packer.render.sandbox import Steps, TemplateRefused
from packer.render.template import Template
from packer.store.images import Inbox, Vision


class Images:
    def __init__(self, tokenizer_folder: Path, vision: Vision, settings: Settings) -> None:
        self._processor, self._settings = Processor(tokenizer_folder, vision, settings.image_options), settings
        self._processor.require_learnable()
        self._markup_under = lru_cache(64)(self._markup)

    def read(self, conversation: Conversation, source: str, inbox: Inbox) -> None:
        """Put the image itself in the place of each reference."""
        assert conversation.images
        for mark in dict.fromkeys(_marks_in(conversation)):
            reference = conversation.images[mark]
            if (source, mark) not in inbox.known:
                folder = None if is_inline(reference) else inbox.folder_for(source, reference)
                data = bytes_of(reference, folder, self._settings.fetch_images)
                inbox.known[source, mark] = self._image(data, reference)
                inbox.keep(inbox.known[source, mark].key, data)
            conversation.images[mark] = inbox.known[source, mark]

    def _image(self, data: bytes, reference: str | bytes) -> Image:
        width, height = size_of(data, reference)
        try:
            text, tokens, patches = self._processor.expansion(width, height)
        except (ValueError, ZeroDivisionError) as error:
            raise bad_image(
                reference, f"has {width} x {height} pixels, which the processor refuses ({error})"
            ) from None
        work = round(patches * self._processor.vision.patch_work)
        return Image(xxhash.xxh3_128_hexdigest(data), width, height, tokens, work, text)

    def expanded(self, draft: Draft, conversation: Conversation, template: Template) -> Draft:
        assert conversation.images
        images: list[Image] = [conversation.images[mark] for mark in _marks_in(conversation)]
        pattern, placeholder = self._markup_under(template), self._processor.placeholder
        pieces: list[Piece] = []
        places: list[tuple[int, int]] = []  # in the text as it is, with the template's markup for an image
        position, waiting = 0, iter(images)
        # Texts are joined, since an expansion may start with white space that makes one token with what is before it.
        for is_text, run in groupby(draft.pieces, lambda piece: type(piece) is str):
            for piece in ["".join(run)] if is_text else run:  # type: ignore[arg-type]
                text = piece.text if isinstance(piece, LiteralText) else str(piece)
                found = [(position + it.start(), position + it.end()) for it in pattern.finditer(text)] * is_text
                places, position = places + found, position + len(text)
                if found and len(places) <= len(images):
                    piece = re.sub(re.escape(placeholder), lambda _: next(waiting).text, text)
                pieces.append(piece)
        if len(places) != len(images):
            raise not_rendered(
                template.name, f"writes {plural(len(places), 'placeholder')} for {plural(len(images), 'image')}"
            )
        return _with_spans(draft, pieces, places, images, len(placeholder))

    def _markup(self, template: Template) -> re.Pattern[str]:
        """Finds a placeholder, with what the template writes on each side of it."""
        mark, placeholder = f"\ufdd0{0:032}\ufdd0", self._processor.placeholder
        probe = Conversation([{"role": "user", "content": f"probeA{mark}probeB"}, ANSWER], images={mark: None})
        try:
            around = re.search(f"probeA(.*){re.escape(placeholder)}(.*)probeB", template.dialect.render(probe, Steps()))
        except TemplateRefused:
            around = None
        before, after = (re.escape(text.strip()) for text in (around.groups() if around else ("", "")))
        return re.compile(f"(?:{before})?{re.escape(placeholder)}(?:{after})?")


def _marks_in(conversation: Conversation) -> list[str]:
    found = (mark for message in conversation.messages for mark in IMAGE_MARK.findall(message["content"] or ""))
    return [mark for mark in found if mark in (conversation.images or ())]


def _with_spans(
    draft: Draft, pieces: list[Piece], places: list[tuple[int, int]], images: list[Image], size: int
) -> Draft:
    """Each place, which holds a placeholder of this `size`, is cut out of the span in which it lies."""
    outline, ends = draft.outline, list(accumulate(draft.sizes))
    owners = np.array([bisect_left(ends, start + 1) for start, _ in places], np.int64)
    parts = 1 + 2 * np.bincount(owners, minlength=len(ends))  # of each span
    last_parts = parts.cumsum() - 1
    own_spans = owners + 2 * np.arange(len(owners)) + 1
    edges = np.insert(ends, owners.repeat(2), np.array(places, np.int64).ravel())
    sizes = np.diff(np.maximum.accumulate(edges), prepend=0)
    sizes[own_spans] += np.array([len(image.text) - size for image in images], np.int64)
    roles, weights, warnings = outline.roles.repeat(parts), outline.weights.repeat(parts), outline.warnings.copy()
    roles[own_spans], weights[own_spans], warnings[:, 0] = Role.image, 0, last_parts[warnings[:, 0]]
    outline = replace(
        outline,
        roles=roles,
        messages=outline.messages.repeat(parts),
        weights=weights,
        turn_ends=last_parts[outline.turn_ends],
        warnings=warnings,
        answer_ends={message: int(last_parts[span]) for message, span in outline.answer_ends.items()},
        images=images,
    )
    return Draft(pieces, outline, sizes.tolist())
