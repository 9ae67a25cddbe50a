"""The trainer settings that keep an export's order and masks."""

from pathlib import Path

from packer.kinds import Json


def parquet_settings(target: str, path: Path, dp: int, rows_a_step: int, longest_row: int) -> tuple[Json, list[str]]:
    """Settings by the class that takes them, and advice."""
    ranks = f"Train on exactly {dp} data-parallel ranks."
    if target == "megatron":
        settings = {
            "TrainingConfig": {"micro_batch_size": 1, "global_batch_size": dp * rows_a_step},
            "the dataset's config": {
                "seq_length": longest_row,
                "dataloader_type": "single",
                "max_train_samples": None,
                "enable_offline_packing": True,
                "dataset_kwargs": {"answer_only_loss": True},
            },
            "PackedSequenceSpecs": {"packed_sequence_size": longest_row, "packed_train_data_path": str(path)},
        }
        return settings, [ranks, "loss_mask is already shifted within each sample; do not shift it again."]
    arguments = {
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": rows_a_step,
        "use_cache": False,
    }
    advice = [
        ranks,
        f'Load it with load_dataset("parquet", data_files={str(path)!r}, split="train"), and do not shuffle it.',
    ]
    if target == "hf":
        return {"TrainingArguments": arguments}, [*advice, "Give the Trainer no data collator and no processing_class."]
    arguments |= {"max_length": None, "packing": False, "shuffle_dataset": False}
    return {"SFTConfig": arguments | {"dataset_kwargs": {"skip_prepare_dataset": True}}}, advice


def datasets_settings(path: Path, max_length: int) -> tuple[Json, list[str]]:
    settings = {
        "axolotl": {"datasets": [{"path": str(path), "type": None}], "sequence_len": max_length},
        "LLaMA-Factory": {"tokenized_path": str(path), "cutoff_len": max_length},
    }
    return settings, ["These trainers make their own batches: the masks carry over, and the balance does not."]


def jsonl_advice(dp: int) -> list[str]:
    return [
        f"Each of {dp} ranks reads its own file in order, with no shuffle and no distributed sampler.",
        "Lines with one `row` are a micro-batch, and lines with one `step` an optimizer step. Labels are not shifted.",
    ]
