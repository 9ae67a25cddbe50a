"""A row of the loader, and the loss that a model has on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.checkpoint import checkpoint

from packer.errors import PackerError, UsageError
from packer.store.arrow import flat
from packer.store.shards import ShardsFolder
from packer.train import attention
from packer.train.layout import PATHS, Form, Layout, Targets, torch

AUX_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")  # most models, JetMoE, DBRX
TOKENS_AT_ONCE = 512  # whose logits are in float32: 300 MB with a vocabulary of 150,000
BOUNDS = (PATHS, "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
WITHOUT_SHARING = "Balance again without --share-prefixes."


class Row(NamedTuple):
    inputs: dict[str, Any]  # for model(**row.inputs)
    step: int  # counts on through a plan with --epochs or --from-step; else from 0 in each epoch
    ends_step: bool
    trained_tokens: int  # of the whole step, over all ranks
    sample_ids: list[int]
    fields: dict[str, list]  # each kept field, one value a sample
    sources: list[str]
    step_weight: float  # of the whole step, over all ranks
    layout: Layout

    @property
    def targets(self) -> Targets:
        return self.layout.targets

    def loss(self, model: Any) -> torch.Tensor:
        """The weighted loss of this row, divided by the weight of the whole step on all ranks."""
        return self.token_losses(model).sum() / (self.step_weight or 1)

    def logprobs(self, model: Any) -> torch.Tensor:
        """For each sample, the summed log-probability of its trained tokens."""
        if "labels" not in self.inputs:
            raise UsageError(
                "the data has loss weights, which logprobs would ignore.",
                "Train with row.loss or packer.trainers, or make the data again without weights.",
            )
        logprobs, _ = self._token_logprobs(model)
        return logprobs.new_zeros(len(self.sample_ids)).index_add(0, self.targets.samples.to(logprobs.device), logprobs)

    def token_losses(self, model: Any) -> torch.Tensor:
        """Weighted. The auxiliary loss of a mixture of experts is a mean over the row, so each token bears it."""
        logprobs, output = self._token_logprobs(model)
        return self.targets.weights.to(logprobs.device) * (_aux_loss(model, output) - logprobs)

    def _token_logprobs(self, model: Any) -> tuple[torch.Tensor, Any]:
        """Of each trained token, and the model's whole output."""
        logits, output = logits_at(model, self.inputs, self.targets.places)
        # The backward pass computes each part again, so that no float32 copy of all the logits is kept for it.
        parts = zip(logits.split(TOKENS_AT_ONCE), self.targets.ids.to(logits.device).split(TOKENS_AT_ONCE), strict=True)
        return torch.cat([checkpoint(_logprobs, *part, use_reentrant=False) for part in parts]), output

    def with_answers_rotated(self) -> "Row":
        layout = self.layout.with_answers_rotated()
        return self._replace(inputs=layout.inputs(), layout=layout)


def row_of(shards: ShardsFolder, stored: pa.RecordBatch, form: Form, pixels: Any, step: int, ends_step: bool) -> Row:
    ids, labels, lengths = (flat(stored[name]).astype(np.int64) for name in ("input_ids", "labels", "seq_lengths"))
    weights, shared = shards.loss_weights(stored), shards.shared_lengths(stored).astype(np.int64)
    layout = Layout(form, shards.manifest["pad_id"], ids, labels, weights, lengths, shards.true_lengths(stored), shared)
    layout = layout.with_pixels(pixels)
    inputs = layout.inputs()
    if shards.is_weighted:
        del inputs["labels"]  # so that a loop which would ignore the weights fails
    return Row(
        inputs=inputs,
        step=step,
        ends_step=ends_step,
        trained_tokens=int(shards.step_trained_tokens(stored)[0]),
        sample_ids=flat(stored["sample_ids"]).tolist(),
        fields={name: stored[name][0].as_py() for name in shards.kept},
        sources=shards.sources(stored),
        step_weight=float(shards.step_weights(stored)[0]),
        layout=layout,
    )


def _logprobs(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), ids, reduction="none")


def run(model: Any, inputs: Mapping[str, Any]) -> Any:
    """The model's output. It gets no labels, with which it would compute a loss of its own."""
    device = next(model.parameters()).device
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    moved.pop("labels", None)
    if PATHS in moved:  # this may be another model than the loader saw, such as a reference
        config = config_of(model)
        if not (obstacle := attention.obstacle(config)):
            attention.register(config)
        elif moved[PATHS].shares:
            raise PackerError(f"the model cannot run a row with shared prefixes: {obstacle}.", WITHOUT_SHARING)
        else:
            del moved[PATHS], moved["attention_mask"]
    if "pixel_values" in moved:
        shield_vision_encoder(model)
    return model(**moved)


def shield_vision_encoder(model: Any) -> None:
    """A model hands its inputs on to that encoder, whose attention would take the samples' bounds for its own."""
    kind = type(config_of(model, whole=True).vision_config)
    encoder = next(module for module in model.modules() if type(getattr(module, "config", None)) is kind)
    if _without_bounds not in encoder._forward_pre_hooks.values():
        encoder.register_forward_pre_hook(_without_bounds, with_kwargs=True)


def _without_bounds(_encoder: Any, arguments: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return arguments, {name: value for name, value in named.items() if name not in BOUNDS}


def logits_at(model: Any, inputs: Mapping[str, Any], places: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The logits at these places, which ascend, and the model's whole output."""
    width = inputs["input_ids"].shape[1]
    columns, kept_column = (places % width).unique(return_inverse=True)
    output = run(model, {**inputs, "logits_to_keep": columns})
    logits = logits_of(model, output)
    if logits.shape[1] != len(columns):  # the model has ignored the request
        return logits[places // width, places % width], output
    if len(logits) == 1:  # this spares a copy of the largest tensor of the step
        return logits.squeeze(0), output
    return logits[places // width, kept_column], output


def logits_of(model: Any, output: Any) -> torch.Tensor:
    if getattr(output, "logits", None) is None or output.logits.ndim != 3:
        raise UsageError(
            f"model is a {type(model).__name__}, whose output has no `logits` for each token.",
            "Pass the model with its language head, as AutoModelForCausalLM loads it.",
        )
    return output.logits


def config_of(model: Any, whole: bool = False) -> Any:
    """Of the language model or the whole one, under any wrapper. None if the model is not of transformers."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "get_text_config"):
            return module.config if whole else module.config.get_text_config()
    return None


def _aux_loss(model: Any, output: Any) -> torch.Tensor | float:
    """Times its coefficient. A mixture of experts has one if its config has `output_router_logits`."""
    if not torch.is_tensor(getattr(output, "aux_loss", None)):
        return 0.0
    config = config_of(model)
    settings = vars(config) | vars(getattr(config, "ffn_config", config))
    coefficient = next(settings[name] for name in AUX_COEFFICIENTS if name in settings)
    return coefficient * output.aux_loss.to(output.logits.device)
