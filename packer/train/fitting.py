"""Which form of row the loader gives: the fastest that the model is proved, or known, to run rightly."""

import logging
from typing import Any

from packer.errors import PackerError
from packer.store.shards import ShardsFolder
from packer.train import attention
from packer.train.layout import Form, torch
from packer.train.models import installed, require_apart
from packer.train.proof import flaw_in_rows, flaw_in_samples, require_module, undisturbed
from packer.train.rows import WITHOUT_SHARING, config_of

PASS_THE_MODEL = "pass model=, so that the loader tests it, or pass padded=True"


def form_without_model(shards: ShardsFolder, padded: bool, proved_apart: bool) -> Form:
    if shards.images and not padded:
        raise PackerError(
            f"{shards.place}: has images, and the positions of their tokens depend on the model.",
            "Pass model= to ShardDataset, or padded=True.",
        )
    architecture = shards.architecture()
    if shards.is_packed and not (padded or proved_apart):
        require_apart(shards, installed("transformers"), PASS_THE_MODEL, "proved_apart=True")
    is_paligemma = architecture is not None and architecture.outer_type == "paligemma"
    return Form(padded, single=not shards.is_packed, causal_types=is_paligemma)


def form_for(model: Any, shards: ShardsFolder, padded: bool) -> Form:
    """Every rank runs the same forward passes, as FSDP needs, and goes on only by what all have found."""
    require_module(model)
    config, shares = config_of(model), shards.shares
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    is_paligemma = config is not None and config_of(model, whole=True).model_type == "paligemma"
    form = Form(padded, single=not shards.is_packed, for_images="mrope_section" in rope, causal_types=is_paligemma)
    if shares and padded:
        raise PackerError(f"{shards.place}: has rows with shared prefixes, which cannot be padded.", WITHOUT_SHARING)

    with undisturbed(model) as bare:
        if flaw := _on_any_rank(shards, flaw_in_samples(bare, form)):
            raise PackerError(f"the model's loss would be wrong: {flaw}.", "Pass a working causal language model.")
        if form.padded or form.single:
            return form
        # Flash attention needs no help with ordinary rows. Under sdpa, transformers would build a mask over the row.
        if shares or getattr(config, "_attn_implementation", None) == "sdpa":
            by_paths = form._replace(by_paths=True)
            flaw = attention.obstacle(config) or _on_any_rank(shards, flaw_in_rows(bare, by_paths, shares))
            if not flaw:
                return by_paths
        if shares:
            raise PackerError(
                f"{shards.place}: has rows with shared prefixes, which the model cannot run: {flaw}.", WITHOUT_SHARING
            )
        if flaw := _on_any_rank(shards, flaw_in_rows(bare, form, shares)):
            logging.getLogger("packer").warning(
                "packer gives this model padded batches, since in a packed row %s.", flaw
            )
        return form._replace(padded=bool(flaw))


def _on_any_rank(shards: ShardsFolder, flaw: str | None) -> str | None:
    """Before DDP has copied them, the ranks may have other weights."""
    if shards.dp == 1 or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return flaw
    flaws = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(flaws, flaw)
    return next(filter(None, flaws), None)
