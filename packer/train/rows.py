"""A row as a model takes it, and the loss that the model has on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import offsets_of, positions_in
from packer.model import NO_LOSS

try:
    import torch
except ImportError:
    raise ImportError(
        'This part of packer needs torch. Install the extra: pip install ".[torch]" in a clone of packer.'
    ) from None


class Targets(NamedTuple):
    """The trained tokens of a row. A place is an index into `input_ids.flatten()`."""

    places: torch.Tensor  # of the token before each, whose logits predict it
    ids: torch.Tensor
    samples: torch.Tensor  # the index of each one's sample in the row
    weights: torch.Tensor
    last_places: torch.Tensor  # of each sample's last token


class TokenLogprobs(NamedTuple):
    """The first four have one entry for each trained token."""

    logprobs: torch.Tensor
    samples: torch.Tensor
    weights: torch.Tensor
    logits: torch.Tensor
    aux_loss: torch.Tensor | float  # of a mixture of experts, times its coefficient

    def losses(self) -> torch.Tensor:
        """Weighted. The auxiliary loss is a mean over the row, so each token bears it."""
        return self.weights * (self.aux_loss - self.logprobs)


class Row(NamedTuple):
    inputs: dict[str, Any]  # for model(**row.inputs)
    step: int  # counts on through a plan with --epochs or --from-step; else from 0 in each epoch
    ends_step: bool
    trained_tokens: int  # of the whole step, over all ranks
    sample_ids: list[int]
    fields: dict[str, list]  # each kept field, one value a sample
    sources: list[str]
    step_weight: float  # of the whole step, over all ranks
    targets: Targets

    def loss(self, model: Any) -> torch.Tensor:
        """The weighted loss of this row, divided by the weight of the whole step on all ranks."""
        return self.token_logprobs(model).losses().sum() / (self.step_weight or 1)

    def logprobs(self, model: Any) -> torch.Tensor:
        """For each sample, the summed log-probability of its trained tokens."""
        tokens = self.token_logprobs(model)
        return tokens.logprobs.new_zeros(len(self.sample_ids)).index_add(0, tokens.samples, tokens.logprobs)

    def token_logprobs(self, model: Any) -> TokenLogprobs:
        logits, output = logits_at(model, self.inputs, self.targets.places)
        targets = Targets(*(tensor.to(logits.device) for tensor in self.targets))
        logprobs = -torch.nn.functional.cross_entropy(logits.float(), targets.ids, reduction="none")
        return TokenLogprobs(logprobs, targets.samples, targets.weights, logits, _aux_loss(model, output))


def run(model: Any, inputs: Mapping[str, Any]) -> Any:
    """The model's output. It gets no labels, with which it would compute a loss of its own."""
    device = next(model.parameters()).device
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    moved.pop("labels", None)
    return model(**moved)


def logits_at(model: Any, inputs: Mapping[str, Any], places: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The logits at these places, which ascend, and the model's whole output."""
    width = inputs["input_ids"].shape[1]
    columns, kept_column = (places % width).unique(return_inverse=True)
    output = run(model, {**inputs, "logits_to_keep": columns})
    logits = output.logits
    if logits.shape[1] != len(columns):  # the model has ignored the request
        return logits[places // width, places % width], output
    if len(logits) == 1:  # this spares a copy of the largest tensor of the step
        return logits.squeeze(0), output
    return logits[places // width, kept_column], output


def config_of(model: Any) -> Any:
    """Of the language model, under any wrapper. A model that is not of transformers may have none."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)


def _aux_loss(model: Any, output: Any) -> torch.Tensor | float:
    if not torch.is_tensor(getattr(output, "aux_loss", None)):
        return 0.0
    return config_of(model).router_aux_loss_coef * output.aux_loss.to(output.logits.device)


def targets_of(
    labels: np.ndarray, weights: np.ndarray, lengths: np.ndarray, true_lengths: np.ndarray, padded: bool
) -> Targets:
    starts = np.arange(len(lengths)) * lengths.max() if padded else offsets_of(lengths)[:-1]
    positions = positions_in(lengths)
    trained = np.flatnonzero((labels != NO_LOSS) & (positions > 0))
    samples = np.arange(len(lengths)).repeat(lengths)[trained]
    places = starts[samples] + positions[trained] - 1
    arrays = places, labels[trained], samples, weights[trained], starts + true_lengths - 1
    return Targets(*map(torch.from_numpy, arrays))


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


def padded_inputs(
    ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray, true_lengths: np.ndarray, pad_id: int
) -> dict[str, Any]:
    """`lengths` count the padding of --pad-to, so the width stays a multiple of it. The mask leaves that out too."""
    positions = np.arange(lengths.max())
    is_given = positions < lengths[:, None]
    inputs = {"input_ids": np.full(is_given.shape, pad_id), "labels": np.full(is_given.shape, NO_LOSS)}
    inputs["input_ids"][is_given], inputs["labels"][is_given] = ids, labels
    # By position, since the pad token may also be the EOS.
    inputs["attention_mask"] = (positions < true_lengths[:, None]).astype(np.int64)
    return {**{name: torch.from_numpy(array) for name, array in inputs.items()}, "use_cache": False}


def __getattr__(name: str) -> Any:
    """Until packer/__init__.py names the proof's new home."""
    if name != "assert_samples_apart":
        raise AttributeError(name)
    from packer.train.proof import assert_samples_apart

    return assert_samples_apart
