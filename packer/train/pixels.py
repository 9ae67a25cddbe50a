"""The pixels of a row's images, and what else a model needs with them. They are made where the row is: in a worker."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packer.arrays import slices_of
from packer.errors import PackerError
from packer.images.files import blank, decoded
from packer.images.processor import Processor
from packer.store.images import IMAGE_SPANS, read_vision
from packer.store.shards import ShardsFolder
from packer.train.layout import Form, Layout, torch
from packer.train.rows import config_of, shield_vision_encoder

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
BLANK_SIZE = (112, 28)  # narrow, so that a processor which cuts images into tiles makes few


@dataclass(frozen=True, eq=False)
class Pixels:
    tensors: dict[str, torch.Tensor]  # for all the images of a row, in their order
    token_id: int
    token_types: list[str]  # the inputs that tell the model which tokens are an image's
    blank_ids: np.ndarray  # of the image that stands in, if the row has none of its own

    def inputs(self, layout: Layout, text: dict[str, Any]) -> dict[str, Any]:
        is_image, merge_size = text["input_ids"] == self.token_id, layout.form.merge_size
        inputs = self.tensors | dict.fromkeys(self.token_types, is_image.long())
        if merge_size and not layout.form.padded:  # given a padded batch, the model finds them itself
            grids, positions = iter(self.tensors["image_grid_thw"].tolist()), text["position_ids"].clone()
            for own, shared in zip(slices_of(layout.lengths), layout.shared.tolist(), strict=True):
                positions[1:, 0, own] = shared + grid_positions(is_image[0, own].numpy(), grids, merge_size)
            inputs["position_ids"] = positions
        return inputs


def grid_positions(is_image: np.ndarray, grids: Any, merge_size: int) -> torch.Tensor:
    """The time, row and column of each token of a sample. Text counts on from the greatest position before it."""
    parts, position = [], 0
    for run in np.split(is_image, np.flatnonzero(np.diff(is_image)) + 1):
        if run[0]:
            times, rows, columns = next(grids)
            parts.append(position + np.indices((times, rows // merge_size, columns // merge_size)).reshape(3, -1))
        else:
            parts.append(position + np.tile(np.arange(len(run)), (3, 1)))
        position = parts[-1].max() + 1
    return torch.from_numpy(np.hstack(parts))


class PixelMaker:
    def __init__(self, shards: ShardsFolder) -> None:
        assert shards.images
        self._shards, self._store = shards, shards.image_store()
        with tempfile.TemporaryDirectory() as scratch:
            folder = shards.tokenizer_folder(Path(scratch))
            if (vision := read_vision(folder)) is None:
                raise PackerError(f"{shards.place}: has images, and needs tokenizer/ beside it.", "Copy that too.")
            self._processor, self._token_id = Processor(folder, vision, shards.images["options"]), vision.token_id
        self._blank = self._processor([blank(*BLANK_SIZE)])
        self._token_types = [name for name in TOKEN_TYPES if name in self._blank]

    def fitted(self, form: Form, model: Any) -> Form:
        """The model must take these images, and agree on the positions of their tokens."""
        config, token_id = config_of(model, whole=True), self._token_id
        if not hasattr(config, "vision_config") or getattr(config, "image_token_id", None) != token_id:
            raise PackerError(
                f"{self._shards.place}: has images, and the model has no vision encoder, or another image token than "
                f"id {token_id}.",
                "Load the model that the data was tokenized for, with AutoModelForImageTextToText.",
            )
        shield_vision_encoder(model)  # for a loop that calls the model itself
        if (owner := next((its for its in model.modules() if hasattr(its, "get_rope_index")), None)) is None:
            # Types that are not for positions let an image's tokens see each other, as in Gemma 3. In a packed row,
            # transformers then looks up each token's type in the first sample. No proof on text shows that.
            return form._replace(padded=form.padded or bool(self._token_types))
        merge_size = config.vision_config.spatial_merge_size
        made = self._processor([blank(*BLANK_SIZE)], f"a{self._processor.placeholder}b c")
        ids, grids = torch.as_tensor(made["input_ids"]), torch.as_tensor(made["image_grid_thw"])
        own, _ = owner.get_rope_index(ids, mm_token_type_ids=(ids == token_id).int(), image_grid_thw=grids)
        if not own[:, 0].equal(grid_positions((ids[0] == token_id).numpy(), iter(grids.tolist()), merge_size)):
            raise PackerError("the model gives the tokens of an image positions that packer does not know.")
        return form._replace(merge_size=merge_size)

    def for_row(self, row: pa.RecordBatch) -> Pixels | None:
        spans, images = [], []
        for sample, its_spans in zip(row["sample_ids"][0].as_py(), row[IMAGE_SPANS][0].as_py(), strict=True):
            spans += its_spans
            images += [self._decoded(span["key"], sample) for span in its_spans]
        if not spans:
            # Under FSDP and DDP, the other ranks would wait for this one to run its vision encoder.
            return self._pixels(self._blank, self._blank["input_ids"][0]) if self._shards.dp > 1 else None
        made = self._processor(images)
        count, expected = (made["input_ids"] == self._token_id).sum(), sum(span["tokens"] for span in spans)
        if count != expected or [image.size for image in images] != [(it["width"], it["height"]) for it in spans]:
            raise PackerError(
                f"{self._shards.place}: the processor now makes {count:,} tokens of a row's images, or turns them, "
                f"and it has {expected:,}.",
                "Tokenize again, for this model and with the transformers that trains.",
            )
        return self._pixels(made, made["input_ids"][0, :0])

    def _decoded(self, key: str, sample: int) -> Any:
        data = self._store[key]
        try:
            return decoded(data)
        except Exception as error:  # each format raises its own
            raise PackerError(
                f"{self._shards.place}: the image {key[:8]} is damaged within ({error}).",
                f"`packer inspect --sample {sample}` names its record. Fix or remove that, and tokenize again.",
            ) from None

    def _pixels(self, made: dict[str, Any], blank_ids: np.ndarray) -> Pixels:
        names = made.keys() - {"input_ids", "attention_mask", *TOKEN_TYPES}
        tensors = {name: torch.as_tensor(made[name]) for name in sorted(names)}
        return Pixels(tensors, self._token_id, self._token_types, blank_ids)
