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
# The values that agree with any plan.
AGREEING: dict[str, list] = {
    **{name: [False] for name in ("auto_find_batch_size", "shuffle_dataset", "ignore_data_skip", "padding_free")},
    **{name: [False] for name in ("packing", "eval_packing", "assistant_only_loss", "precompute_ref_log_probs")},
    **{name: [None] for name in ("max_length", "chat_template_path", "completion_only_loss")},
    "gradient_accumulation_steps": [1],
    "train_sampling_strategy": ["random", "sequential"],
    "average_tokens_across_devices": [True],
    "label_smoothing_factor": [0],
    "include_for_metrics": [[]],
}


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
    batch_size = shards.settings["batch_size"]
    if batch_size and shards.task == "dpo":
        batch_size //= 2  # TRL counts pairs
    agreeing = AGREEING | {
        "num_train_epochs": [shards.settings["epochs"]],
        "per_device_train_batch_size": [batch_size],
        "per_device_eval_batch_size": [batch_size],
        "dataloader_drop_last": [shards.settings["drop_last"]],
        "pad_to_multiple_of": [None, shards.pad_to],
    }
    for field in fields(args):
        value = getattr(args, field.name)
        # By identity, since an explicit num_train_epochs=3 equals the default and must not be passed over.
        if field.name in agreeing and value is not field.default and value not in agreeing[field.name]:
            raise UsageError(
                f"{field.name} is {value!r}, which contradicts the plan in {shards.place}.",
                "Leave it out. `packer balance` sets the batches, the epochs and the padding, and `packer tokenize` "
                "the length, the template and the masks. For other settings, train on the file of `packer export`.",
            )
    if args.max_steps > shards.end_step:
        raise UsageError(
            f"max_steps is {args.max_steps}, but the plan in {shards.place} ends after {shards.end_step}.",
            "Leave it out. For a longer run, balance with --epochs.",
        )
