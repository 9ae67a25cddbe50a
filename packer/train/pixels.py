"""The pixels of a row's images, and what else a model needs with them. They are made where the row is: in a worker."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packer.arrays import slices_of
from packer.errors import PackerError
from packer.images.files import blank, decoded
from packer.images.processor import Processor
from packer.store.images import IMAGE_SPANS, ImageStore, read_vision
from packer.store.shards import ShardsFolder
from packer.train.layout import Layout, torch
from packer.train.rows import config_of, shield_vision_encoder

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
BLANK_SIZE = (112, 28)  # narrow, so that a processor which cuts images into tiles makes few
TOKENIZE_AGAIN = "Tokenize again, for this model and with the transformers that trains."


@dataclass(frozen=True, eq=False)
class Pixels:
    tensors: dict[str, torch.Tensor]  # for all the images of a row, in their order
    token_id: int
    token_types: list[str]  # the inputs that tell the model which tokens are an image's
    merge_size: int | None  # set if the tokens of an image have positions in a grid
    blank_ids: np.ndarray  # of the image that stands in, if the row has none of its own

    def inputs(self, layout: Layout, text: dict[str, Any]) -> dict[str, Any]:
        is_image = text["input_ids"] == self.token_id
        inputs = self.tensors | dict.fromkeys(self.token_types, is_image.long())
        if self.merge_size and not layout.form.padded:  # given a padded batch, the model finds them itself
            grids, positions = iter(self.tensors["image_grid_thw"].tolist()), text["position_ids"].clone()
            for own, shared in zip(slices_of(layout.lengths), layout.shared.tolist(), strict=True):
                positions[1:, 0, own] = shared + grid_positions(is_image[0, own].numpy(), grids, self.merge_size)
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
    def __init__(self, shards: ShardsFolder, model: Any) -> None:
        self._shards, self._merge_size = shards, None
        _ = self._store, self._processor  # so that what is missing shows before training starts
        if model is not None:
            self._fit(model)

    def __getstate__(self) -> dict[str, Any]:
        return {"_shards": self._shards, "_merge_size": self._merge_size}  # a spawned worker opens the rest anew

    def for_row(self, row: pa.RecordBatch) -> Pixels | None:
        spans = [span for sample in row.column(IMAGE_SPANS)[0].as_py() for span in sample]
        if not spans:
            # Under FSDP and DDP, the other ranks would wait for this one to run its vision encoder.
            return self._pixels(self._blank, self._blank["input_ids"][0]) if self._shards.dp > 1 else None
        images = [self._decoded(span["key"], row) for span in spans]
        made = self._processor(images)
        count, expected = (
            (made["input_ids"] == self._processor.vision.token_id).sum(),
            sum(it["tokens"] for it in spans),
        )
        if count != expected or [image.size for image in images] != [(it["width"], it["height"]) for it in spans]:
            cause = (
                f"the processor now makes {count:,} tokens of a row's images, or turns them, and it has {expected:,}"
            )
            raise PackerError(f"{self._shards.place}: {cause}.", TOKENIZE_AGAIN)
        return self._pixels(made, made["input_ids"][0, :0])

    def _decoded(self, key: str, row: pa.RecordBatch) -> Any:
        data = self._store[key]
        try:
            return decoded(data)
        except Exception as error:  # each format raises its own
            samples = zip(row.column("sample_ids")[0].as_py(), row.column(IMAGE_SPANS)[0].as_py(), strict=True)
            sample = next(sample for sample, spans in samples if any(span["key"] == key for span in spans))
            raise PackerError(
                f"{self._shards.place}: the image {key[:8]} is damaged within ({error}).",
                f"`packer inspect --sample {sample}` names its record. Fix or remove that, and tokenize again.",
            ) from None

    def _pixels(self, made: dict[str, Any], blank_ids: np.ndarray) -> Pixels:
        names = made.keys() - {"input_ids", "attention_mask", *TOKEN_TYPES}
        tensors = {name: torch.as_tensor(made[name]) for name in sorted(names)}
        token_types = [name for name in TOKEN_TYPES if name in made]
        return Pixels(tensors, self._processor.vision.token_id, token_types, self._merge_size, blank_ids)

    def _fit(self, model: Any) -> None:
        """The model must take these images, and agree on the positions of their tokens."""
        config, token_id, place = config_of(model, whole=True), self._processor.vision.token_id, self._shards.place
        if not hasattr(config, "vision_config") or getattr(config, "image_token_id", None) != token_id:
            raise PackerError(
                f"{place}: has images, and the model has no vision encoder, or another image token than id {token_id}.",
                "Load the model that the data was tokenized for, with AutoModelForImageTextToText.",
            )
        shield_vision_encoder(model)  # for a loop that calls the model itself
        if (owner := next((its for its in model.modules() if hasattr(its, "get_rope_index")), None)) is None:
            return
        self._merge_size = config.vision_config.spatial_merge_size
        made = self._processor([blank(*BLANK_SIZE)], f"a{self._processor.placeholder}b c")
        ids, grids = torch.as_tensor(made["input_ids"]), torch.as_tensor(made["image_grid_thw"])
        own, _ = owner.get_rope_index(ids, mm_token_type_ids=(ids == token_id).int(), image_grid_thw=grids)
        if not own[:, 0].equal(grid_positions((ids[0] == token_id).numpy(), iter(grids.tolist()), self._merge_size)):
            raise PackerError("the model gives the tokens of an image positions that packer does not know.")

    def needs_padding(self) -> bool:
        """Unless the types are for positions, they let an image's tokens see each other, as in Gemma 3.

        In a packed row, transformers then looks up each token's type in the first sample. No proof on text shows that.
        """
        return not self._merge_size and any(name in self._blank for name in TOKEN_TYPES)

    @cached_property
    def _blank(self) -> dict[str, Any]:
        return self._processor([blank(*BLANK_SIZE)])

    @cached_property
    def _store(self) -> ImageStore:
        return self._shards.image_store()

    @cached_property
    def _processor(self) -> Processor:
        with tempfile.TemporaryDirectory() as scratch:
            folder = self._shards.tokenizer_folder(Path(scratch))
            if (vision := read_vision(folder)) is None:
                raise PackerError(
                    f"{self._shards.place}: has images, and needs tokenizer/ beside it.", "Copy that too."
                )
            assert self._shards.images
            return Processor(folder, vision, self._shards.images["options"])
