"""A model's processor, and the text that it puts in an image's place. That depends on the image's size alone.

It is learnt by running the processor on a blank image, which takes a thousand times as long as reading a header. So
sizes share what was learnt, as far as the processor can tell without pixels that they are alike.
"""

import json
import os
import re
import warnings
from bisect import bisect_left
from collections import defaultdict
from copy import deepcopy
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from packer.errors import PackerError
from packer.images.files import blank
from packer.model import Json
from packer.store.images import PROCESSOR_FILES, Vision

QUICK: Json = {"do_rescale": False, "do_normalize": False, "resample": 0}  # these change no size
PROBED_SIZES = ((1400, 350), (350, 1400), (900, 900))


class Expansion(NamedTuple):
    text: str
    tokens: int  # those that the image's features replace
    patches: int  # which the vision encoder works on


class Processor:
    def __init__(self, folder: Path, vision: Vision, options: Json) -> None:
        self.vision, self._options = vision, options
        self._processor = processor = _load(folder, deepcopy(options))  # Qwen's would change them
        known = processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(options.keys() - known.keys()):
            raise PackerError(f"--image-option {unknown[0]}: is unknown.", f"The processor takes {', '.join(known)}.")
        self.placeholder = str(processor.image_token)  # what the chat template writes
        self._by_count: dict[int, Expansion] = {}
        self._by_grid: dict[tuple, list[tuple[float, Expansion]]] = defaultdict(list)
        self.expansion = lru_cache(1 << 16)(self._expansion)

    def __call__(self, images: list[Image.Image], text: str = "", **more: Any) -> dict[str, Any]:
        """All that the model gets for one sample with these images, as NumPy arrays."""
        text, options = text or self.placeholder * len(images), self._options | more
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about max_pixels, for each image
            return dict(self._processor([images], [text], add_special_tokens=False, return_tensors="np", **options))

    def _expansion(self, width: int, height: int) -> Expansion:
        if self._is_one_run:
            if (count := self._count(width, height)) not in self._by_count:
                self._by_count[count] = self._learnt(width, height)
            return self._by_count[count]
        grid_of = getattr(self._processor.image_processor, "get_number_of_image_patches", None)
        if not (grid_of and isinstance(grid := grid_of(height, width, dict(self._options)), tuple)):
            return self._learnt(width, height)
        # Near its edges the grid can be off by a tile. So a shape must lie between two that agree.
        learnt, shape = self._by_grid[grid], width / height
        place = bisect_left(learnt, (shape,))
        if place < len(learnt) and (learnt[place][0] == shape or (place and learnt[place - 1][1] == learnt[place][1])):
            return learnt[place][1]
        learnt.insert(place, (shape, self._learnt(width, height)))
        return learnt[place][1]

    @cached_property
    def _is_one_run(self) -> bool:
        """Whether an expansion is so many image tokens on end, in markup that tells nothing of the shape."""
        token, markups = self._processor.tokenizer.decode([self.vision.token_id]), set()
        for size in PROBED_SIZES:
            expansion = self._learnt(*size)
            if token * expansion.tokens not in expansion.text or self._count(*size) != expansion.tokens:
                return False
            markups.add(re.sub(f"(?:{re.escape(token)})+", token, expansion.text))
        return len(markups) == 1

    def _count(self, width: int, height: int) -> int:
        counter = getattr(self._processor, "_get_num_multimodal_tokens", None)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return counter([(height, width)], **self._options).num_image_tokens[0] if counter else 0

    def _learnt(self, width: int, height: int) -> Expansion:
        inputs = self([blank(width, height)], **QUICK)
        ids = inputs["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, ids.count(self.vision.token_id), inputs["pixel_values"].size // self.vision.patch_values)

    def require_learnable(self) -> None:
        """The processor must do no more to a text than replace each placeholder, whatever stands beside it."""
        text = f"a{self.placeholder * 2}\nb"
        try:
            expansion = self._learnt(*PROBED_SIZES[0])
            ids = self([blank(*PROBED_SIZES[0])] * 2, text, **QUICK)["input_ids"][0].tolist()
        except Exception as error:  # each processor raises its own
            raise PackerError(f"the model's processor fails ({error}).", "Check each --image-option.") from None
        expanded = text.replace(self.placeholder, expansion.text)
        if not expansion.tokens or ids != self._processor.tokenizer.encode(expanded, add_special_tokens=False):
            raise PackerError(
                "the model's processor gives an image other tokens in each context, so packer cannot learn them.",
                "Remove the records with images.",
            )


def _load(folder: Path, options: Json) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    paths = (folder / name for name in (*PROCESSOR_FILES, "tokenizer_config.json"))
    names = [json.loads(path.read_bytes()).get("processor_class") for path in paths if path.exists()]
    try:
        whole = getattr(transformers, next(filter(None, names), "processor_class"))

        class ForImages(whole):  # type: ignore[misc,valid-type]
            """Its part for video would need torchvision."""

            @classmethod
            def get_attributes(cls) -> list[str]:
                return [name for name in whole.get_attributes() if name != "video_processor"]

        processor = ForImages.from_pretrained(folder, **options)
        _ = processor.image_token, processor.image_processor.valid_kwargs
    except Exception as error:  # each processor raises its own
        raise PackerError(
            f"the model's processor cannot be loaded ({str(error).strip().partition(chr(10))[0]}).",
            "Upgrade transformers, and check each --image-option. packer runs no processor from a model's own code.",
        ) from None
    return processor
