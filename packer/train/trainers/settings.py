"""The settings of a trainer that the plan has decided already. Each may keep its default, or agree with the plan."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from packer.errors import PackerError, UsageError
from packer.store.shards import ShardsFolder
from packer.train.models import installed

NEEDS_EXPORT = "If you need it, give the trainer of transformers or TRL the file of `packer export`."
# Each wants the whole logits, or makes batches of its own.
UNSERVED_ARGUMENTS = ("data_collator", "formatting_func", "compute_loss_func", "compute_metrics", "model_init")


def require_served(arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of the trainer's constructor."""
    for name in UNSERVED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise UsageError(f"packer's trainers take no {name}.", f"Leave it out. {NEEDS_EXPORT}")


def require_parallelism(trainer: Any) -> None:
    if trainer.args.n_gpu > 1 or trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UsageError(
            "packer's trainers need one process for each shard, with one device each.",
            "Start them with torchrun. For tensor or context parallelism, use packer.ShardDataset.",
        )
    if trainer.is_deepspeed_enabled and installed("deepspeed") < (0, 19):
        raise PackerError(
            "packer's trainers need deepspeed>=0.19. Older ones can lose the gradients of all but a step's last row.",
            'Run `pip install "deepspeed>=0.19"`.',
        )


def require_agreement(args: Any, shards: ShardsFolder) -> None:
    if args is None:
        return
    decided = _decided(shards)
    for field in fields(args):
        value = getattr(args, field.name)
        # By identity, since an explicit num_train_epochs=3 equals the default and must not be passed over.
        if field.name in decided and value is not field.default:
            agreeing, way_out = decided[field.name]
            if value not in agreeing:
                raise UsageError(
                    f"{field.name} is {value!r}, which contradicts the plan in {shards.place}.",
                    f"Leave it out. {way_out}",
                )
    if args.max_steps > shards.end_step:
        raise UsageError(
            f"max_steps is {args.max_steps}, but the plan in {shards.place} ends after {shards.end_step}.",
            "Leave it out. For a longer run, balance with --epochs.",
        )


def _decided(shards: ShardsFolder) -> dict[str, tuple[list, str]]:
    """For each setting, the values that agree with the plan, and the way to what the user may have wanted."""
    batch_size = shards.settings["batch_size"]
    if batch_size and shards.task == "dpo":
        batch_size //= 2  # TRL counts pairs
    for_batches = "To set the size of a step or a row, balance with --batch-size or --max-tokens."
    for_masks = "To choose what has loss, tokenize with --train-on."
    for_order = "The rows are shuffled and packed already."
    return {
        "num_train_epochs": ([shards.settings["epochs"]], "To set the epochs, balance with --epochs."),
        "per_device_train_batch_size": ([batch_size], for_batches),
        "per_device_eval_batch_size": ([batch_size], for_batches),
        "gradient_accumulation_steps": ([1], for_batches),
        "auto_find_batch_size": ([False], for_batches),
        "train_sampling_strategy": (["random", "sequential"], for_order),
        "shuffle_dataset": ([False], for_order),
        "packing": ([False], for_order),
        "eval_packing": ([False], for_order),
        "padding_free": ([False], for_order),
        "dataloader_drop_last": ([shards.settings["drop_last"]], "To drop a short step, balance with --drop-last."),
        "pad_to_multiple_of": ([None, shards.pad_to], "To pad the samples, balance with --pad-to."),
        "ignore_data_skip": ([False], "A resumed run goes on at its checkpoint's step."),
        "max_length": ([None], "To limit the samples, tokenize with --max-length."),
        "chat_template_path": ([None], "For another template, tokenize with --chat-template."),
        "assistant_only_loss": ([False], for_masks),
        "completion_only_loss": ([None], for_masks),
        "average_tokens_across_devices": ([True], "The loss is a mean over the whole step on all ranks."),
        "label_smoothing_factor": ([0], NEEDS_EXPORT),
        "include_for_metrics": ([[]], NEEDS_EXPORT),
        "precompute_ref_log_probs": ([False], NEEDS_EXPORT),
    }
