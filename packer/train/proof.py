"""The proof that a model keeps the samples of a packed row apart.

The row runs as it is, and then each sample runs alone. A sample that sees another gets other logits.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from packer.errors import PackerError, UsageError, wrong_argument
from packer.train.rows import Row, torch

# How far a sample's logits may move by rounding alone, as a share of their size. The manual has the measurements.
TOLERANCE_IN_BFLOAT16 = 0.1
TOLERANCE_IN_FLOAT16 = 0.02
TOLERANCE_IN_FLOAT32 = 1e-4

ONE_SAMPLE = (
    "This row holds only one sample, so nothing was checked. Pass a row with several. If this row should have several, "
    "the collator has dropped their boundaries and they see each other: use the settings that the export printed."
)
WAY_OUT = (
    "Pass the model all of the row's inputs, and upgrade transformers. If it has convolution, linear-attention or "
    "Mamba layers, run it on a GPU with their kernels installed. Or do not pack: use ShardDataset(padded=True), or "
    "balance with --batch-size 1 and export --to hf."
)


def assert_samples_apart(model: Any, row: Row | Mapping[str, Any]) -> None:
    """Raise a PackerError unless `model` gives each sample of `row` the logits that it gives the sample alone.

    `row` is a row of ShardDataset, or a batch of a trainer's data loader. The model is left as it was found.
    Under FSDP or another wrapper that shards the model, every rank must make this call with the same row.
    """
    if not isinstance(model, torch.nn.Module) or next(model.parameters(), None) is None:
        raise wrong_argument("model", model, "a language model, as a torch.nn.Module")
    inputs = row.inputs if isinstance(row, Row) else row
    if not isinstance(inputs, Mapping) or not torch.is_tensor(inputs.get("input_ids")) or inputs["input_ids"].ndim != 2:
        raise wrong_argument("row", row, "a row of ShardDataset, or a batch with a 2D tensor `input_ids`")
    if len(inputs["input_ids"]) > 1:
        if inputs.get("position_ids") is not None:
            raise wrong_argument("row", row, "one packed row, not a batch of several")
        return  # a padded batch: each sample has a line of its own

    samples = _samples_of(inputs)
    if len(samples) == 1:
        warnings.warn(ONE_SAMPLE, stacklevel=2)
        return
    model = _without_ddp(model)
    with torch.no_grad(), _without_dropout(model):
        differences, tolerance = _compare(model, inputs, samples)

    if differences.isnan().any():
        raise PackerError(
            "the model's logits hold NaN, so the packed samples cannot be compared with the samples alone.",
            "Look for NaN in the weights, or run the model in a wider dtype.",
        )
    if differing := int((differences > tolerance).sum()):
        raise PackerError(
            f"the model does not keep packed samples apart: {differing} of the row's {len(samples)} get other logits "
            f"than alone, by up to {differences.max():.2%}, and rounding explains at most {tolerance:.2%}.",
            WAY_OUT,
        )


def _samples_of(inputs: Mapping[str, Any]) -> list[range]:
    """Where each sample lies in the row."""
    length, starts = inputs["input_ids"].shape[1], {0}
    # Either is enough, so that a row which has lost the other is caught, and not taken for one long sample.
    if inputs.get("position_ids") is not None:
        starts.update(torch.where(inputs["position_ids"][0] == 0)[0].tolist())
    if inputs.get("cu_seq_lens_q") is not None:
        starts.update(inputs["cu_seq_lens_q"].flatten().tolist())
    return [range(start, end) for start, end in pairwise(sorted({*starts, length}))]


def _without_ddp(model: Any) -> Any:
    """DDP may wait for the other ranks in each forward pass, and their rows have other numbers of samples."""
    # torch.compile keeps the module that it wraps as `_orig_mod`. Going past it also spares a compilation a length.
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _without_ddp(model.module)
    return model


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    # eval() and train() would lose a mix of modes, and some modules override them to merge weights or swap kernels.
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _compare(model: Any, inputs: Mapping[str, Any], samples: list[range]) -> tuple[Any, float]:
    """How far each sample's logits in the row are from its logits alone, and how far they may be."""
    places = [_places_in(len(sample)) for sample in samples]
    alone = []
    for sample, own_places in zip(samples, places, strict=True):
        ids = inputs["input_ids"][:, sample.start : sample.stop]
        alone.append(_logits(model, {"input_ids": ids, "use_cache": False}, own_places))

    places_in_row = [sample[place] for sample, own_places in zip(samples, places, strict=True) for place in own_places]
    try:
        packed = _logits(model, {name: value for name, value in inputs.items() if name != "labels"}, places_in_row)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise PackerError(f"the model runs each sample alone, but refuses the packed row: {error}", WAY_OUT) from error

    pairs = zip(packed.split([len(own_places) for own_places in places]), alone, strict=True)
    return torch.stack([_difference(*pair) for pair in pairs]), _tolerance(model, packed)


def _places_in(length: int) -> list[int]:
    """0, 1, 2, 4, 8 and so on: most are near the start, where a neighbour weighs most."""
    return [0, *(2**power for power in range((length - 1).bit_length()))]


def _logits(model: Any, inputs: Mapping[str, Any], places: list[int]) -> Any:
    device = next(model.parameters()).device
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    # All the logits of a long row would not fit in memory. A model that ignores the request returns them anyway.
    output = model(**inputs | {"logits_to_keep": torch.tensor(places, device=device)})
    if getattr(output, "logits", None) is None or output.logits.ndim != 3:
        raise UsageError(
            f"model is a {type(model).__name__}, whose output has no `logits` for each token.",
            "Pass the model with its language head, as AutoModelForCausalLM loads it.",
        )
    logits = output.logits[0]
    return logits if len(logits) == len(places) else logits[places]


def _difference(packed: Any, alone: Any) -> Any:
    # A constant added to all logits of a token changes no probability, so it must not count towards their size.
    packed, alone = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (packed, alone))
    return (packed - alone).norm() / alone.norm().clamp(min=torch.finfo().tiny)


def _tolerance(model: Any, logits: Any) -> float:
    """By the coarsest numbers that the model computes in."""

    def computes_in(dtype: Any) -> bool:
        # Under autocast the weights are float32, and a wrapper may have widened the logits. Their values still show it.
        has_weights_in = any(parameter.dtype == dtype for parameter in model.parameters())
        return has_weights_in or torch.equal(logits.to(dtype).to(logits.dtype), logits)

    if computes_in(torch.bfloat16):
        return TOLERANCE_IN_BFLOAT16
    # A GPU may multiply float32 as TF32, which has the precision of float16.
    if computes_in(torch.float16) or logits.device.type != "cpu":
        return TOLERANCE_IN_FLOAT16
    return TOLERANCE_IN_FLOAT32
