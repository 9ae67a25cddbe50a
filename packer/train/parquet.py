"""The exports that keep the balance: --to trl, hf, axolotl and megatron. Each part is a Parquet file of its rows.

These trainers deal row i to rank i mod dp. So the shards are interleaved: rank 0's first row, rank 1's first row,
rank 0's second row, and so on. That holds only if the trainer does not shuffle, cut or pack the rows, so each export
comes with the settings that see to it.
"""

import glob
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packer.arrays import divide_up, offsets_of, positions_in, sums_of
from packer.errors import PackerError, plural
from packer.model import NO_LOSS, Json
from packer.options import Target
from packer.store.arrow import flat, lists, numbers, sizes_of
from packer.store.manifest import BLANK_SEAL, FORMAT_VERSION, seal
from packer.store.shards import ShardsFolder, own_column, rows_by_step
from packer.train.models import HAS_SAMPLING_STRATEGY, apart_since, dotted

# No column can do this: the default collator would give `seq_idx` and `cu_seq_lens` the wrong dtype and shape.
# The setting `use_cache` does not reach the text model inside one for images, and with a cache the samples leak.
COLLATOR = """\
Give the Trainer this function as data_collator. It tells every kind of layer where a row's samples end:

def collate(rows):
    samples = []
    for row in rows:
        starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
        for start, end in zip(starts, [*starts[1:], None]):
            samples.append({"input_ids": row["input_ids"][start:end], "labels": row["labels"][start:end]})
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return flatten(samples) | {"use_cache": False}
"""
# The default collators fail on a kept `label`, and the tokenizer's may pad.
PLAIN_COLLATOR = """\
Give the Trainer this function as data_collator:

def collate(rows):
    return transformers.default_data_collator([{"input_ids": r["input_ids"], "labels": r["labels"]} for r in rows])
"""
PROOF = (
    "Before you train, prove that your model keeps the samples of a row apart: "
    'packer.assert_samples_apart(trainer.model, next(iter(trainer.get_train_dataloader())) | {"use_cache": False})'
)
NO_CONTEXT_PARALLELISM = (
    "Do not use accelerate's context parallelism (cp_size above 1): it drops the mask that keeps a row's samples apart."
)
MEGATRON_LENGTH_MULTIPLE = 128
MEGATRON_ROW_MULTIPLE = 16  # by default, its collator pads a row to a multiple of this

Columns = dict[str, pa.Array]


@dataclass
class Job:
    to: Target
    parts: dict[str, Any]  # a build's by name, or one folder under "". Tokens for --to datasets, and else shards.
    path: Path  # to write to
    final_path: str  # where the trainer will find it

    def __post_init__(self) -> None:
        self.is_build = "" not in self.parts
        self.train = self.parts["train" if self.is_build else ""]  # the settings follow its plan

    def file(self, part: str, top: Path | str) -> str:
        return f"{top}/{part}.parquet" if self.is_build else str(top)

    def for_axolotl(self, entry: Callable[[str], Json]) -> Json:
        return {"test_datasets" if part == "validation" else "datasets": [entry(part)] for part in self.parts}


@dataclass
class Written:
    rows: int
    settings: Json  # by the class or the program that takes them
    advice: list[str]


def write_for_trainer(job: Job) -> Written:
    """For transformers' Trainer (--to hf), or for TRL's SFTTrainer, which is built on it (--to trl)."""
    settings = common_settings(job.train, 1) | {"gradient_accumulation_steps": rows_a_step(job), "use_cache": False}
    advice = [*loading_advice(job), *plan_advice(job.train)]
    is_packed = any(shards.is_packed for shards in job.parts.values())
    if is_packed:
        advice += [NO_CONTEXT_PARALLELISM, PROOF]
    if job.to == "hf":
        advice.append(COLLATOR if is_packed else PLAIN_COLLATOR)
        return Written(_write_rows(job, _with_positions), {"TrainingArguments": settings}, advice)
    # Without padding_free, TRL before 1.20 ignores seq_lengths, and the samples of a row attend to each other.
    settings |= {"max_length": None, "packing": False, "padding_free": True, "shuffle_dataset": False}
    settings |= {"dataset_kwargs": {"skip_prepare_dataset": True}}
    rows = _write_rows(job, lambda rows, _: {name: rows[name] for name in ("input_ids", "labels", "seq_lengths")})
    return Written(rows, {"SFTConfig": settings}, advice)


def write_for_axolotl(job: Job) -> Written:
    shards = job.train
    if shards.first_step:
        raise PackerError(
            f"{shards.path}: holds the rest of a run, of which axolotl would skip as many steps as it has trained.",
            "Resume it on the export and the number of ranks that it started with.",
        )
    settings = {
        "plugins": ["packer.train.axolotl.Plugin"],
        **job.for_axolotl(
            lambda part: {"path": job.file(part, job.final_path), "ds_type": "parquet", "split": "train"}
        ),
        **{"skip_prepare_dataset": True, "sample_packing": False, "curriculum_sampling": True, "val_set_size": 0},
        **{"micro_batch_size": 1, "gradient_accumulation_steps": rows_a_step(job), "num_epochs": 1},
    }
    advice = ["Install packer beside axolotl, for the plugin.", *plan_advice(shards), NO_CONTEXT_PARALLELISM]
    return Written(_write_rows(job, _with_positions), {"axolotl": settings}, advice)


def common_settings(shards: ShardsFolder, batch_size: int) -> Json:
    """They make a Trainer run a file once, in order."""
    settings = {
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "num_train_epochs": 1,
    }
    if shards.first_step:
        # The checkpoint brings the count of steps. Without ignore_data_skip, that many would be skipped in this file.
        settings |= {"max_steps": shards.end_step, "ignore_data_skip": True}
    return settings


def loading_advice(job: Job) -> list[str]:
    needed = max(HAS_SAMPLING_STRATEGY, apart_since(job.train.architecture()) or ())
    advice = [f"Train with transformers {dotted(needed)} or later."]
    for part in job.parts:
        load = f'load_dataset("parquet", data_files={glob.escape(job.file(part, job.final_path))!r}, split="train")'
        advice.append(f"Load {'eval' if part == 'validation' else 'train'}_dataset with {load}, and do not shuffle it.")
    return advice


def plan_advice(shards: ShardsFolder) -> list[str]:
    length = f"The export holds {plural(shards.settings['epochs'], 'epoch')}. For more, balance with --epochs."
    if first := shards.first_step:
        length = (
            f"The export starts at step {first}. Set resume_from_checkpoint to the checkpoint of global_step {first}, "
            "and to no other. To resume from a later one, balance --from-step and export again."
        )
    return [f"Train on exactly {shards.dp} data-parallel ranks.", length]


def _with_positions(rows: pa.RecordBatch, _: ShardsFolder) -> Columns:
    positions = lists(numbers(positions_in(flat(rows.column("seq_lengths")))), sizes_of(rows.column("input_ids")))
    return {"input_ids": rows.column("input_ids"), "labels": rows.column("labels"), "position_ids": positions}


def write_for_megatron(job: Job) -> Written:
    """For Megatron-Bridge's offline packing."""
    shards, settings = job.train, _megatron_settings(job)
    advice = [
        "Pass the PackedSequenceSpecs as GPTSFTDatasetConfig's offline_packing_specs.",
        f"Train on exactly {shards.dp} data-parallel ranks.",
        "train_iters is one pass over the file, and there can be no second. For more epochs, balance with --epochs.",
        "loss_mask is already shifted within each sample; do not shift it again.",
        f"For context parallelism, --pad-to (now {shards.pad_to}) must be a multiple of 2 x context_parallel_size, and "
        "with sequence parallelism also of context_parallel_size x tensor_model_parallel_size.",
    ]
    if shards.first_step:
        advice.append(
            f"The file starts at step {shards.first_step}. Load that step's checkpoint as pretrained_checkpoint, and "
            "save to a new folder. A resume through `load` would skip as many rows of this file as were trained "
            "before. So the optimizer's state and the learning rate's schedule start anew."
        )
    pad_id = _eos_id(shards) if shards.pad_to > 1 else 0
    return Written(_write_rows(job, lambda rows, part: _megatron_columns(rows, part, pad_id)), settings, advice)


def _eos_id(shards: ShardsFolder) -> int:
    """Or the pad id, if the tokenizer is not at hand or has no EOS token."""
    if shards.tokens and shards.tokens.has_tokenizer:
        vocabulary = shards.tokens.vocabulary
        eos = vocabulary.facts.named_tokens.get("eos_token", "").encode()
        if eos and eos in vocabulary.pieces:
            return vocabulary.pieces.index(eos)
    return shards.manifest["pad_id"]


def _megatron_columns(rows: pa.RecordBatch, shards: ShardsFolder, pad_id: int) -> Columns:
    """Its collator drops each sample's last token from the inputs, and the first from the labels.

    `pad_seq_to_mult` demands that what is left be a multiple, so under --pad-to a stored sample has one more token than
    its planned length. It takes the EOS tokens with no loss at a sample's end for padding. With --pad-to 4 and EOS 2:

        in the shard   input_ids  [7, 8, 9, 0]
        in the export  input_ids  [7, 8, 9, 2, 2]
                       loss_mask  [0, 1, 0, 0, 0]    1 where the next token has loss
    """
    ids, labels, lengths = (flat(rows.column(name)) for name in ("input_ids", "labels", "seq_lengths"))
    if shards.pad_to > 1:
        is_padding = positions_in(lengths) >= shards.true_lengths(rows).repeat(lengths)
        ends = offsets_of(lengths)[1:]
        ids = np.insert(np.where(is_padding, pad_id, ids), ends, pad_id)
        labels = np.insert(labels, ends, NO_LOSS)
        lengths = lengths + 1

    row_sizes = sizes_of(rows.column("seq_lengths"))
    row_lengths = sums_of(lengths, row_sizes)
    starts_in_row = offsets_of(lengths)[:-1] - offsets_of(row_lengths)[:-1].repeat(row_sizes)
    # A sample's first label is off, so a shift over the whole row gives each sample's last token a 0.
    mask = np.append(labels[1:] != NO_LOSS, False)
    return {
        "input_ids": lists(numbers(ids), row_lengths),
        "seq_start_id": lists(numbers(starts_in_row), row_sizes),
        "loss_mask": lists(numbers(mask, np.int8), row_lengths),
    }


def _megatron_settings(job: Job) -> Json:
    shards, paths = job.train, [job.file(part, job.final_path) for part in job.parts]
    batches = (batch for part in job.parts.values() for rank in range(part.dp) for batch in part.batches(rank))
    longest = max(int(sizes_of(batch.column("input_ids")).max()) for batch in batches)
    # The collator fills a row up with a sequence of padding, which context parallelism must be able to split too.
    multiple = math.lcm(MEGATRON_LENGTH_MULTIPLE, shards.pad_to)
    length = divide_up(longest, multiple) * multiple
    dataset: Json = {
        "dataset_root": str(Path(paths[0]).parent),
        "hf_dataset": None,
        "seq_length": length,
        "dataloader_type": "single",
        "max_train_samples": None,
        "do_validation": "validation" in job.parts,
        "do_test": False,
        "enable_offline_packing": True,
    }
    packing: Json = {"packed_sequence_size": length}
    packing |= zip(("packed_train_data_path", "packed_val_data_path"), paths, strict=False)
    if shards.pad_to > 1:
        dataset["dataset_kwargs"] = {"pad_seq_length_to_mult": math.lcm(MEGATRON_ROW_MULTIPLE, shards.pad_to)}
        packing["pad_seq_to_mult"] = shards.pad_to
    return {
        "TrainingConfig": {
            "micro_batch_size": 1,
            "global_batch_size": shards.dp * rows_a_step(job),
            "train_iters": shards.end_step - shards.first_step,
        },
        "GPTModelProvider": {"seq_length": length, "calculate_per_token_loss": True},
        "DistributedDataParallelConfig": {"average_in_collective": False},
        "GPTSFTDatasetConfig": dataset,
        "PackedSequenceSpecs": packing,
    }


def rows_a_step(job: Job) -> int:
    counts = rows_by_step(job.train.batches(0))
    if counts.min() != counts.max():
        raise PackerError(
            f"{job.train.path}: a step has from {counts.min()} to {counts.max()} rows on each rank, and the {job.to} "
            "trainer runs the same number in every step.",
            "Balance with only one of --batch-size and --max-tokens, or train with packer.trainers or "
            "packer.ShardDataset.",
        )
    return int(counts[0])


def _write_rows(job: Job, columns_of: Callable[[pa.RecordBatch, ShardsFolder], Columns]) -> int:
    """Write the columns that a trainer takes, the sources and the kept fields."""

    def batches(shards: ShardsFolder) -> Iterator[pa.RecordBatch]:
        for rows in interleaved(shards):
            sources = lists(pa.array(shards.sources(rows)), sizes_of(rows.column("sample_ids")))
            others = {own_column("sources", shards.kept): sources} | {name: rows.column(name) for name in shards.kept}
            yield pa.record_batch(columns_of(rows, shards) | others)

    return write_parts(job, batches)


def write_parts(job: Job, batches_of: Callable[[ShardsFolder], Iterator[pa.RecordBatch]]) -> int:
    """Returns the number of lines."""
    lines = 0
    for part, shards in job.parts.items():
        path, batches = Path(job.file(part, job.path)), batches_of(shards)
        first = next(batches)
        with pq.ParquetWriter(path, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
                lines += batch.num_rows
            writer.add_key_value_metadata({"packer_format_version": str(FORMAT_VERSION), "packer": BLANK_SEAL})
        seal(path)
    return lines


def interleaved(shards: ShardsFolder) -> Iterator[pa.RecordBatch]:
    for batches in zip(*(shards.batches(rank) for rank in range(shards.dp)), strict=True):
        count = batches[0].num_rows
        block = max(1, count // shards.dp)  # so that what is held is about one batch
        for first in range(0, count, block):
            rows = range(first, min(first + block, count))
            yield pa.concat_batches([batch.slice(row, 1) for row in rows for batch in batches])
