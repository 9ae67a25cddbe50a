"""The export for each trainer. Each function writes the files, and returns the settings by what takes them."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from packer.arrays import divide_up, offsets_of, padded, positions_in, slices_of, sums_of
from packer.errors import PackerError
from packer.model import NO_LOSS, Json
from packer.store.arrow import flat, lists, numbers, sizes_of
from packer.store.manifest import WITHOUT_KEPT
from packer.store.shards import ShardsFolder, own_column, shard_name
from packer.store.tokens import TokensFolder, batch_labels
from packer.train.job import Job, interleaved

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
NO_CONTEXT_PARALLELISM = (
    "Do not use accelerate's context parallelism (cp_size above 1): it drops the mask that keeps a row's samples apart."
)
LLAMAFACTORY_MULTIPLE = 8  # it pads a row to a multiple of this, but forgets the positions
MEGATRON_LENGTH_MULTIPLE = 128
MEGATRON_ROW_MULTIPLE = 16  # by default, its collator pads a row to a multiple of this

Columns = dict[str, pa.Array]


def for_trainer(job: Job) -> Json:
    """For transformers' Trainer (--to hf), or for TRL's SFTTrainer, which is built on it (--to trl)."""
    settings = job.trainer_settings(1) | {"gradient_accumulation_steps": job.rows_a_step(), "use_cache": False}
    job.advise_on_loading()
    job.advise_on_plan()
    if is_packed := any(shards.is_packed for shards in job.parts.values()):
        job.advice.append(NO_CONTEXT_PARALLELISM)
    if job.to == "hf":
        job.advice.append(COLLATOR if is_packed else PLAIN_COLLATOR)
        _write_rows(job, _with_positions)
        return {"TrainingArguments": settings}
    _write_rows(job, lambda rows, _: {name: rows[name] for name in ("input_ids", "labels", "seq_lengths")})
    # Without padding_free, TRL before 1.20 ignores seq_lengths, and the samples of a row attend to each other.
    settings |= {"max_length": None, "packing": False, "padding_free": True, "shuffle_dataset": False}
    return {"SFTConfig": settings | {"dataset_kwargs": {"skip_prepare_dataset": True}}}


def _write_rows(job: Job, columns_of: Callable[[pa.RecordBatch, ShardsFolder], Columns]) -> None:
    """The columns that a trainer takes, the sources and the kept fields."""

    def batches(shards: ShardsFolder) -> Iterator[pa.RecordBatch]:
        for rows in interleaved(shards):
            sources = lists(pa.array(shards.sources(rows)), sizes_of(rows["sample_ids"]))
            others = {own_column("sources", shards.kept): sources} | {name: rows[name] for name in shards.kept}
            yield pa.record_batch(columns_of(rows, shards) | others)

    job.write_parquet(batches)


def _with_positions(rows: pa.RecordBatch, _: ShardsFolder) -> Columns:
    positions = lists(numbers(positions_in(flat(rows["seq_lengths"]))), sizes_of(rows["input_ids"]))
    return {"input_ids": rows["input_ids"], "labels": rows["labels"], "position_ids": positions}


def for_axolotl(job: Job) -> Json:
    if job.train.first_step:
        raise PackerError(
            f"{job.train.path}: holds the rest of a run, of which axolotl would skip as many steps as it has trained.",
            "Resume it on the export and the number of ranks that it started with.",
        )
    settings = {"plugins": ["packer.train.axolotl.Plugin"]} | _axolotl_data(
        job, lambda part: {"path": job.file(part, job.final_path), "ds_type": "parquet", "split": "train"}
    )
    settings |= {"skip_prepare_dataset": True, "sample_packing": False, "curriculum_sampling": True, "val_set_size": 0}
    settings |= {"micro_batch_size": 1, "gradient_accumulation_steps": job.rows_a_step(), "num_epochs": 1}
    job.advice += ["Install packer beside axolotl, for the plugin.", NO_CONTEXT_PARALLELISM]
    job.advise_on_plan()
    _write_rows(job, _with_positions)
    return {"axolotl": settings}


def _axolotl_data(job: Job, entry: Callable[[str], Json]) -> Json:
    return {"test_datasets" if part == "validation" else "datasets": [entry(part)] for part in job.parts}


def for_llamafactory(job: Job) -> Json:
    """Its collator fails on other columns, so there are no sources or kept fields."""
    settings = _llamafactory_data(job, Path(job.final_path)) | job.trainer_settings(1)
    del settings["train_sampling_strategy"]  # it may run under transformers 4, and has a setting of its own
    settings |= {"gradient_accumulation_steps": job.rows_a_step(), "disable_shuffling": True}
    settings["neat_packing"] = any(shards.is_packed for shards in job.parts.values())
    job.advise_on_plan()
    job.save_to_disk(job.path, lambda shards: map(_numbered, interleaved(shards)))
    job.rows = sum(shards.manifest["counts"]["rows"] for shards in job.parts.values())
    return {"LLaMA-Factory": settings}


def _llamafactory_data(job: Job, path: Path) -> Json:
    """It demands the names of data sets, and then ignores them."""
    evaluation = {"eval_dataset": "unused", "val_size": 0} if "validation" in job.parts else {}
    return {"tokenized_path": str(path), "dataset": "unused", **evaluation}


def _numbered(rows: pa.RecordBatch) -> pa.RecordBatch:
    """The mask numbers a row's samples from 1, and is 0 on the padding at its end."""
    lengths, row_lengths = flat(rows["seq_lengths"]), sizes_of(rows["input_ids"])
    widths = padded(row_lengths, LLAMAFACTORY_MULTIPLE)
    ends = row_lengths.cumsum().repeat(widths - row_lengths)
    columns = {
        "input_ids": np.insert(flat(rows["input_ids"]), ends, 0),
        "labels": np.insert(flat(rows["labels"]), ends, NO_LOSS),
        "position_ids": np.insert(positions_in(lengths), ends, 0),
        "attention_mask": np.insert(1 + positions_in(sizes_of(rows["seq_lengths"])).repeat(lengths), ends, 0),
    }
    return pa.record_batch({name: lists(numbers(values), widths) for name, values in columns.items()})


def for_megatron(job: Job) -> Json:
    """For Megatron-Bridge's offline packing."""
    shards, paths = job.train, [job.file(part, job.final_path) for part in job.parts]
    batches = (batch for part in job.parts.values() for rank in range(part.dp) for batch in part.batches(rank))
    longest = max(int(sizes_of(batch["input_ids"]).max()) for batch in batches)
    # The collator fills a row up with a sequence of padding, which context parallelism must be able to split too.
    multiple = math.lcm(MEGATRON_LENGTH_MULTIPLE, shards.pad_to)
    length, steps = divide_up(longest, multiple) * multiple, shards.end_step - shards.first_step
    training = {"micro_batch_size": 1, "global_batch_size": shards.dp * job.rows_a_step(), "train_iters": steps}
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
    job.advice.append("Pass the PackedSequenceSpecs as GPTSFTDatasetConfig's offline_packing_specs.")
    job.advise_on_plan(
        resume="Load that step's checkpoint as pretrained_checkpoint, and save to a new folder; the optimizer and the "
        "schedule start anew. A resume through `load` would skip as many rows as were trained before."
    )
    pad_id = _eos_id(shards) if shards.pad_to > 1 else 0
    _write_rows(job, lambda rows, part: _megatron_columns(rows, part, pad_id))
    return {
        "TrainingConfig": training,
        "GPTModelProvider": {"seq_length": length, "calculate_per_token_loss": True},
        "DistributedDataParallelConfig": {"average_in_collective": False},
        "GPTSFTDatasetConfig": dataset,
        "PackedSequenceSpecs": packing,
    }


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
    ids, labels, lengths = (flat(rows[name]) for name in ("input_ids", "labels", "seq_lengths"))
    if shards.pad_to > 1:
        is_padding = positions_in(lengths) >= shards.true_lengths(rows).repeat(lengths)
        ids = np.insert(np.where(is_padding, pad_id, ids), lengths.cumsum(), pad_id)
        labels, lengths = np.insert(labels, lengths.cumsum(), NO_LOSS), lengths + 1

    row_sizes = sizes_of(rows["seq_lengths"])
    row_lengths = sums_of(lengths, row_sizes)
    starts_in_row = offsets_of(lengths)[:-1] - offsets_of(row_lengths)[:-1].repeat(row_sizes)
    # A sample's first label is off, so a shift over the whole row gives each sample's last token a 0.
    mask = np.append(labels[1:] != NO_LOSS, False)
    return {
        "input_ids": lists(numbers(ids), row_lengths),
        "seq_start_id": lists(numbers(starts_in_row), row_sizes),
        "loss_mask": lists(numbers(mask, np.int8), row_lengths),
    }


def as_datasets(job: Job) -> Json:
    _require_no_resumed_plan(job.train.root)
    kept, for_trainers = job.train.kept, Path(job.final_path)
    job.save_to_disk(job.path, lambda tokens: _samples(tokens, kept))
    job.rows = sum(map(len, job.parts.values()))
    job.advice.append(
        "These trainers make their own batches and epochs: the masks carry over, and the balance does not. To keep "
        "it, export --to axolotl or --to llamafactory."
    )
    if kept:
        # The trainers' collators take every column for a tensor, and LLaMA-Factory cannot be told to drop one.
        job.save_to_disk(job.path / WITHOUT_KEPT, lambda tokens: _samples(tokens, []))
        job.advice.append(f"They fail on kept fields, so the settings name a copy without {', '.join(kept)}.")
        for_trainers /= WITHOUT_KEPT
    axolotl = _axolotl_data(job, lambda part: {"path": str(for_trainers / part), "type": None})
    axolotl["sequence_len"] = job.train.manifest["settings"]["max_length"]
    # It caches a data set by its path, and would train on an earlier export.
    axolotl["dataset_prepared_path"] = "last_run_prepared/" + "-".join(part.fingerprint for part in job.parts.values())
    return {"axolotl": axolotl, "LLaMA-Factory": _llamafactory_data(job, for_trainers)}


def _require_no_resumed_plan(root: Path) -> None:
    try:
        shards = ShardsFolder(root)
    except PackerError:
        return  # this export needs no shards, so missing or stale ones are no fault
    if shards.first_step:
        raise PackerError(
            f"{shards.path}: holds the rest of a run, and --to datasets would give the trained samples again.",
            f"To resume, export to another format. For a new run, first run `{shards.command(shards.dp)}`.",
        )


def _samples(tokens: TokensFolder, kept: list[str]) -> Iterator[pa.RecordBatch]:
    for batch in tokens.batches():
        lengths = sizes_of(batch["input_ids"])
        columns = {
            "input_ids": batch["input_ids"],
            "attention_mask": lists(numbers(np.ones(lengths.sum()), np.int8), lengths),
            "labels": lists(numbers(batch_labels(batch)), lengths),
        }
        yield pa.record_batch(columns | {name: batch[name] for name in kept})


def as_jsonl(job: Job) -> Json:
    is_weighted = any(shards.is_weighted for shards in job.parts.values())
    for part, shards in job.parts.items():
        (job.path / part).mkdir(exist_ok=True)
        job.rows += shards.manifest["counts"]["samples"]
        for rank in range(shards.dp):
            rows = (batch.slice(index, 1) for batch in shards.batches(rank) for index in range(batch.num_rows))
            with (job.path / part / shard_name(rank)).with_suffix(".jsonl").open("wb") as file:
                for number, row in enumerate(rows):
                    file.writelines(_json_lines(row, number, shards, is_weighted))
    job.advice.append("Each rank reads its own file in order. Lines with one `row` are a micro-batch of their `step`.")
    if is_weighted:
        job.advice.append(
            "Each line has `loss_weights` in place of `labels`. Multiply each token's loss by its weight."
        )
    job.advise_on_plan(resume="Load that step's checkpoint, and skip no lines.")
    return {}


def _json_lines(row: pa.RecordBatch, row_number: int, shards: ShardsFolder, is_weighted: bool) -> Iterator[bytes]:
    """A line for each sample of the row. Weights replace the labels, so that a loop which would ignore them fails."""
    lengths, columns = flat(row["seq_lengths"]), {"input_ids": flat(row["input_ids"])}
    if is_weighted:
        columns[own_column("loss_weights", shards.kept)] = shards.loss_weights(row)
    else:
        columns["labels"] = flat(row["labels"])
    if shards.pad_to > 1:
        columns["attention_mask"] = (positions_in(lengths) < shards.true_lengths(row).repeat(lengths)).astype(np.int8)
    (cells,) = row.select(["sample_ids", "step", *shards.kept]).to_pylist()
    for index, (own, source) in enumerate(zip(slices_of(lengths), shards.sources(row), strict=True)):
        others = {"sample_id": cells["sample_ids"][index], "source": source, "step": cells["step"], "row": row_number}
        others |= {name: cells[name][index] for name in shards.kept}
        # orjson is fast on the ids, but would write a kept NaN as null. So two objects are written, and joined.
        head = orjson.dumps({name: values[own] for name, values in columns.items()}, option=orjson.OPT_SERIALIZE_NUMPY)
        tail = json.dumps(others, separators=(",", ":")).encode()
        yield head.removesuffix(b"}") + b"," + tail.removeprefix(b"{") + b"\n"
