"""The proof that a model gives each sample of a row what it gives the sample alone, and the form that it allows.

Rounding differs between a row and a sample alone, and in bfloat16 it can hide a faint leak. So the loader also runs
one row twice, with other tokens in some samples. The rest are then rounded as before, and must not move at all.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from packer.errors import PackerError, wrong_argument
from packer.model import NO_LOSS
from packer.store.shards import ShardsFolder
from packer.train import attention
from packer.train.layout import PATHS, Form, Layout, Paths, torch
from packer.train.rows import WITHOUT_SHARING, Row, config_of, logits_at, logits_of, run

# How far a sample's logits may move by rounding alone, as a share of their size. On SmolLM2-135M, rounding moved them
# by at most 1.0%, 0.14% and 0.0001%, and a leak by at least 70%.
TOLERANCE_IN_BFLOAT16 = 0.1
TOLERANCE_IN_FLOAT16 = 0.02
TOLERANCE_IN_FLOAT32 = 1e-4

# The loader's row. No path of an odd sample, counting from 0, has a token of an even one.
LENGTHS = np.array([7, 11, 5, 9, 6, 10, 31])
SHARED = np.array([0, 0, 6, 4, 9, 7, 0])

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
    inputs = row.inputs if isinstance(row, Row) else row
    if not isinstance(inputs, Mapping) or not torch.is_tensor(inputs.get("input_ids")) or inputs["input_ids"].ndim != 2:
        raise wrong_argument("row", row, "a row of ShardDataset, or a batch with a 2D tensor `input_ids`")
    with _undisturbed(model) as bare:
        if len(inputs["input_ids"]) > 1:  # in a padded batch, each sample has a line of its own
            if inputs.get("position_ids") is not None:
                raise wrong_argument("row", row, "one packed row, not a batch of several")
        elif len(_paths_of(inputs).places) == 1:
            warnings.warn(ONE_SAMPLE, stacklevel=2)
        elif flaw := _differs_from_alone(bare, inputs):
            raise PackerError(f"the model does not keep packed samples apart: {flaw}.", WAY_OUT)


def form_for(model: Any, shards: ShardsFolder, padded: bool, pixel_maker: Any) -> Form:
    """The fastest form of row that the model runs rightly.

    Every rank runs the same forward passes, as FSDP needs, and goes on only by what all have found.
    """
    with _undisturbed(model) as bare:
        config, shares = config_of(model), shards.shares
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        is_paligemma = getattr(config_of(model, whole=True), "model_type", None) == "paligemma"
        form = Form(padded, single=not shards.is_packed, for_images="mrope_section" in rope, causal_types=is_paligemma)
        if pixel_maker:
            form = pixel_maker.fitted(form, model)
        if flaw := _on_any_rank(shards, _flaw_in_samples(bare, form)):
            raise PackerError(f"the model's loss would be wrong: {flaw}.", "Pass a working causal language model.")

        # Flash attention needs no help with ordinary rows. Under sdpa, transformers would build a mask over the row.
        is_packed, by_paths = not (form.padded or form.single), form._replace(by_paths=True)
        if is_packed and (shares or getattr(config, "_attn_implementation", None) == "sdpa"):
            flaw = attention.obstacle(config) or _on_any_rank(shards, _flaw_in_rows(bare, by_paths, shares))
            if not flaw:
                return by_paths
        if shares and (flaw or form.padded):
            cause = f"which the model cannot run: {flaw}" if flaw else "which cannot be padded"
            raise PackerError(f"{shards.place}: has rows with shared prefixes, {cause}.", WITHOUT_SHARING)
        if is_packed and (flaw := _on_any_rank(shards, _flaw_in_rows(bare, form, shares))):
            logging.getLogger("packer").warning("packer gives padded batches, since in a packed row %s.", flaw)
            return form._replace(padded=True)
        return form


def _on_any_rank(shards: ShardsFolder, flaw: str | None) -> str | None:
    """Before DDP has copied them, the ranks may have other weights."""
    if shards.dp == 1 or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return flaw
    flaws = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(flaws, flaw)
    return next(filter(None, flaws), None)


def _flaw_in_rows(model: Any, form: Form, shares: bool) -> str | None:
    """Why the model cannot have rows of this form. The passes that it runs do not depend on the weights."""
    ids, others = _random_ids(model)
    samples = np.arange(len(LENGTHS)).repeat(LENGTHS)
    is_last, is_watched = samples == samples[-1], samples % 2 == 1

    def inputs(is_changed: np.ndarray | bool) -> dict[str, Any]:
        return _inputs(form, np.where(is_changed, others, ids), LENGTHS, SHARED * shares)

    try:
        flaw = _differs_from_alone(model, inputs(False))
    except PackerError as error:
        return error.args[0].rstrip(".")
    places = torch.from_numpy(np.flatnonzero(is_watched))
    # No sample can see the last one. But its tokens change the batch of each expert, and with that the rounding.
    before, after, rounded = (
        _outputs(model, inputs(is_changed), places).split(LENGTHS[1::2].tolist())
        for is_changed in (False, ~is_watched & ~is_last, is_last)
    )
    if _differences(after, before).median() > 4 * _differences(rounded, before).max() + 1e-5:
        return "the logits of a sample change with the tokens of another"
    return flaw


def _flaw_in_samples(model: Any, form: Form) -> str | None:
    """Why the model's loss would be wrong even on one sample alone."""
    ids, others = (each[:16] for each in _random_ids(model))
    lengths, outputs = np.array([16]), []
    for end in ids[8:], others[8:]:
        inputs = _inputs(form._replace(padded=True), np.concatenate([ids[:8], end]), lengths, 0 * lengths)
        outputs.append(_outputs(model, inputs, None))
    if len(outputs[0]) != len(ids):
        return "it adds tokens of its own to a sample, as prompt tuning does"
    if outputs[0].isnan().any():
        return "its logits hold NaN"
    if _differences([outputs[0][:8]], [outputs[1][:8]]) > _tolerance(model, outputs[0]):
        return "it lets a token see those after it"
    return None


@contextmanager
def _undisturbed(model: Any) -> Iterator[Any]:
    """Gives the model to run with no dropout and no gradient, and then puts back its modes and the random state."""
    if not isinstance(model, torch.nn.Module) or next(model.parameters(), None) is None:
        raise wrong_argument("model", model, "a language model, as a torch.nn.Module")
    if (device := next(model.parameters()).device).type == "meta":
        raise PackerError("the model is on the meta device, so it cannot be run.", "Load its weights first.")
    # eval() and train() would lose a mix of modes, and some modules override them to merge weights or swap kernels.
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield _without_ddp(model)
    finally:
        for module, mode in modes.items():
            module.training = mode
            # FSDP 2 leaves its root whole until a backward pass, and an optimizer would get those parameters.
            if hasattr(module, "reshard"):
                module.reshard()


def _without_ddp(model: Any) -> Any:
    """DDP may wait for the other ranks in each forward pass, and their rows have other numbers of samples."""
    # torch.compile keeps the module that it wraps as `_orig_mod`. Going past it also spares a compilation a length.
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _without_ddp(model.module)
    return model


def _random_ids(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """For the loader's row, and others to change it. Special and unused tokens lie at the ends of a vocabulary."""
    size = getattr(config_of(model), "vocab_size", 256)
    ids, others = np.random.default_rng(0).integers(size // 8, size // 2, (2, int(LENGTHS.sum())))
    return ids, others


def _inputs(form: Form, ids: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> dict[str, Any]:
    return Layout(form, 0, ids, np.full_like(ids, NO_LOSS), np.zeros(len(ids)), lengths, lengths, shared).inputs()


def _paths_of(inputs: Mapping[str, Any]) -> Paths:
    if PATHS in inputs:
        return inputs[PATHS]
    length = inputs["input_ids"].shape[1]
    edges = {0, length}
    # Either is enough, so that a row which has lost the other is caught, and not taken for one long sample.
    if inputs.get("position_ids") is not None:
        edges.update(torch.where(inputs["position_ids"].flatten()[:length] == 0)[0].tolist())
    if inputs.get("cu_seq_lens_q") is not None:
        edges.update(inputs["cu_seq_lens_q"].flatten().tolist())
    lengths = np.diff(sorted(edges))
    return Paths(lengths, 0 * lengths)


def _differs_from_alone(model: Any, inputs: Mapping[str, Any]) -> str | None:
    paths, alone, places = _paths_of(inputs), [], []
    for path, length in zip(paths.places, paths.lengths, strict=True):
        # 0, 1, 2, 4, 8 and so on of its own tokens: most are near the start, where a neighbour weighs most.
        positions = len(path) - length + np.array([0, *(2**power for power in range((length - 1).bit_length()))])
        own = {name: inputs[name][:, path] for name in ("input_ids", "token_type_ids") if name in inputs}
        alone.append(_outputs(model, own | {"use_cache": False}, torch.from_numpy(positions)))
        places.extend(path[positions])
    try:
        packed = _outputs(model, inputs, torch.tensor(places))
    except Exception as error:  # of any kind, since models meet these inputs with code that does not expect them
        if hasattr(model, "reset_iter_state"):  # FSDP 2 is in the middle of a forward pass
            model.reset_iter_state()
        raise PackerError(f"the model runs each sample alone, but refuses the packed row: {error}", WAY_OUT) from error

    differences, tolerance = _differences(packed.split(list(map(len, alone))), alone), _tolerance(model, packed)
    if differences.isnan().any():
        return "its logits hold NaN"
    if differing := int((differences > tolerance).sum()):
        return (
            f"{differing} of the row's {len(alone)} get other logits than alone, by up to {differences.max():.2%}, "
            f"and rounding explains at most {tolerance:.2%}"
        )
    return None


def _outputs(model: Any, inputs: Mapping[str, Any], places: torch.Tensor | None) -> torch.Tensor:
    """The logits at these places or at all, or what the score head of a reward model would get there."""
    head = next((module for name, module in model.named_modules() if name.split(".")[-1] == "score"), None)
    if head is not None:
        states: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, arguments: states.append(arguments[0][0])):
            run(model, inputs)
        return states[0] if places is None else states[0][places]
    if places is not None:
        return logits_at(model, inputs, places)[0]
    return logits_of(model, run(model, inputs))[0]


def _differences(samples: Any, others: Any) -> torch.Tensor:
    """How far each sample's logits are from the others, as a share of their size."""
    differences = []
    for pair in zip(samples, others, strict=True):
        # A constant added to all logits of a token changes no probability, so it must not count towards their size.
        logits, other = (each.float() - each.float().mean(-1, keepdim=True) for each in pair)
        differences.append((logits - other).norm() / other.norm().clamp(min=torch.finfo().tiny))
    return torch.stack(differences)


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
