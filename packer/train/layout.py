"""How the samples of a row become a model's inputs.

A sample may take its start from the sample before it. Its path is then that start and its own tokens. Here are the
samples 7 8 9, 7 8 4 and 7 5:

    ids       [7, 8, 9,   4,   5]
    lengths   [3, 1, 1]
    shared    [0, 2, 1]
    positions [0, 1, 2,   2,   1]
    paths     [0, 1, 2], [0, 1, 3], [0, 4]    as places: indexes into `input_ids.flatten()`
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packer.arrays import joined, offsets_of, positions_in, ranges_of, slices_of
from packer.errors import PackerError
from packer.model import NO_LOSS

try:
    import torch
except ImportError:
    raise ImportError(
        'This part of packer needs torch. Install the extra: pip install ".[torch]" in a clone of packer.'
    ) from None

if TYPE_CHECKING:
    from packer.train.pixels import Pixels

PATHS = "packer_paths"  # the input that the model hands on to its attention


class Form(NamedTuple):
    """What a model needs of its inputs. By default they are one packed sequence."""

    padded: bool = False
    single: bool = False  # no row has several samples, and some models refuse `seq_idx` without their GPU kernels
    by_paths: bool = False  # with packer's attention
    for_images: bool = False  # Qwen2-VL and its kin have three more positions for a token, which in text equal its own
    causal_types: bool = False  # PaliGemma lets a token see later ones, unless its type says otherwise
    merge_size: int | None = None  # set if the tokens of an image have positions in a grid


class Targets(NamedTuple):
    """The trained tokens of a row."""

    places: torch.Tensor  # of the token before each, whose logits predict it
    ids: torch.Tensor
    samples: torch.Tensor  # the index of each one's sample in the row
    weights: torch.Tensor
    last_places: torch.Tensor  # of each sample's last token


class Paths:
    """No tuple and no dataclass, since DataLoader, DDP and FSDP would take those apart."""

    def __init__(self, lengths: np.ndarray, shared: np.ndarray) -> None:
        self.lengths: list[int] = lengths.tolist()
        self.shares = bool(shared.any())
        self.places: list[np.ndarray] = []
        path = np.zeros(0, np.int64)
        for own, count in zip(slices_of(lengths), shared, strict=True):
            path = np.concatenate([path[:count], np.arange(own.start, own.stop)])
            self.places.append(path)
        self.tensors: dict[tuple, torch.Tensor] = {}  # what one layer's attention keeps for the next


@dataclass(frozen=True, eq=False)
class Layout:
    form: Form
    pad_id: int
    ids: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray  # of each sample's own tokens, with the padding of --pad-to
    true_lengths: np.ndarray
    shared: np.ndarray
    pixels: "Pixels | None" = None

    def inputs(self) -> dict[str, Any]:
        inputs = self._padded_inputs() if self.form.padded else packed_inputs(self.ids, self.labels, self.lengths)
        if self.form.by_paths:
            inputs |= self._path_inputs()
        if self.shared.any() or self.form.single:
            inputs.pop("seq_idx", None)  # a convolution would take it for the start of each sample
        if self.form.for_images and not self.form.padded:
            inputs["position_ids"] = inputs["position_ids"].repeat(4, 1, 1)
        if self.form.causal_types:
            inputs["token_type_ids"] = torch.ones_like(inputs["input_ids"])
        return inputs | self.pixels.inputs(self, inputs) if self.pixels else inputs

    def with_pixels(self, pixels: "Pixels | None") -> "Layout":
        """The tokens of a blank image are padding at the end of the last sample, which no token before them sees."""
        if pixels is None:
            return self
        count, lengths = len(pixels.blank_ids), self.lengths.copy()
        lengths[-1] += count
        ids, labels = np.append(self.ids, pixels.blank_ids), np.append(self.labels, np.full(count, NO_LOSS))
        weights = np.append(self.weights, np.zeros(count, np.float32))
        return replace(self, ids=ids, labels=labels, weights=weights, lengths=lengths, pixels=pixels)

    @cached_property
    def targets(self) -> Targets:
        count, width = len(self.lengths), self.lengths.max()
        starts = np.arange(count) * width if self.form.padded else offsets_of(self.lengths)[:-1]
        indexes = positions_in(self.lengths)
        trained = np.flatnonzero((self.labels != NO_LOSS) & (indexes > 0))
        samples = np.arange(count).repeat(self.lengths)[trained]
        places = starts[samples] + indexes[trained] - 1
        arrays = places, self.labels[trained], samples, self.weights[trained], starts + self.true_lengths - 1
        return Targets(*map(torch.from_numpy, arrays))

    def with_answers_rotated(self) -> "Layout":
        """Each prompt with the answer of the sample before it. An answer starts at the first trained token."""
        prompts, answers = [], []
        for path, length in zip(Paths(self.lengths, self.shared).places, self.lengths, strict=True):
            own = path[-length:]
            trained = own[self.labels[own] != NO_LOSS]
            prompts.append(path[path < trained[0]])
            answers.append(np.arange(trained[0], trained[-1] + 1))
        parts = [part for index, prompt in enumerate(prompts) for part in (prompt, answers[index - 1])]
        places, sizes = joined(parts)
        # A shared token has the label of the sample that owns it.
        is_answer = (np.arange(len(parts)) % 2 == 1).repeat(sizes)
        labels, weights = np.where(is_answer, self.labels[places], NO_LOSS), self.weights[places] * is_answer
        lengths = sizes[::2] + sizes[1::2]
        if self.pixels and self.pixels.token_id in self.ids[places[is_answer]]:
            raise PackerError("an answer holds a tool's image, so it cannot follow another sample's prompt.")
        rotated = Layout(self.form, self.pad_id, self.ids[places], labels, weights, lengths, lengths, 0 * lengths)
        return rotated.with_pixels(self.pixels)

    def _padded_inputs(self) -> dict[str, Any]:
        """The width stays a multiple of --pad-to. The mask leaves that padding out too."""
        positions = np.arange(self.lengths.max())
        is_given = positions < self.lengths[:, None]
        inputs = {"input_ids": np.full(is_given.shape, self.pad_id), "labels": np.full(is_given.shape, NO_LOSS)}
        inputs["input_ids"][is_given], inputs["labels"][is_given] = self.ids, self.labels
        # By position, since the pad token may also be the EOS.
        inputs["attention_mask"] = (positions < self.true_lengths[:, None]).astype(np.int64)
        return {**{name: torch.from_numpy(array) for name, array in inputs.items()}, "use_cache": False}

    def _path_inputs(self) -> dict[str, Any]:
        whole_lengths = self.shared + self.lengths
        return {
            PATHS: Paths(self.lengths, self.shared),
            "position_ids": torch.from_numpy(ranges_of(self.shared, self.lengths))[None],
            "cu_seq_lens_k": torch.from_numpy(offsets_of(whole_lengths).astype(np.int32)),
            "max_length_k": int(whole_lengths.max()),
            # Given a 4D mask, transformers builds none. Any attention but packer's fails on this shape, while the
            # auxiliary loss of a mixture of experts finds in it the entry for each token that it looks for.
            "attention_mask": torch.ones(1, len(self.ids), 1, 1, dtype=torch.bool),
        }


def packed_inputs(ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray) -> dict[str, Any]:
    """Each kind of layer has its own way to learn where a sample ends, so the row says it in three ways.

    Attention reads `position_ids`, flash and linear attention `cu_seq_lens`, and convolutions and Mamba `seq_idx`.
    The padding of --pad-to counts as the end of its sample: it has no loss, and no token before it can see it.
    """
    boundaries = torch.from_numpy(offsets_of(lengths).astype(np.int32))
    sample_of_token = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    return {
        "input_ids": torch.from_numpy(ids)[None],
        "labels": torch.from_numpy(labels)[None],
        "position_ids": torch.from_numpy(positions_in(lengths))[None],
        "seq_idx": torch.from_numpy(sample_of_token)[None],
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
        # With a cache, transformers lets the samples of a row attend to each other, and gives no warning.
        "use_cache": False,
    }
