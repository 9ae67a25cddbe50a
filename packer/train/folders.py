"""The exports that are folders: --to datasets and jsonl, with a sample on each line, and llamafactory, with a row."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from packer.arrays import offsets_of, padded, positions_in, ranges_of
from packer.errors import PackerError
from packer.model import NO_LOSS, Json
from packer.store.arrow import flat, lists, numbers, sizes_of, write_stream
from packer.store.manifest import WITHOUT_KEPT
from packer.store.shards import ShardsFolder, own_column, shard_name
from packer.store.tokens import TokensFolder, batch_labels
from packer.train.parquet import Job, Written, common_settings, interleaved, plan_advice, rows_a_step

DATA_FILE = "data-00000-of-00001.arrow"
NO_FORMAT: Json = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None, "_output_all_columns": False}
LLAMAFACTORY_MULTIPLE = 8  # it pads a row to a multiple of this, but forgets the positions


def write_datasets(job: Job) -> Written:
    _require_no_resumed_plan(job.train.root)
    kept, for_trainers = job.train.kept, Path(job.final_path)
    _save_to_disk(job, job.path, lambda tokens: _samples(tokens, kept))
    advice = [
        "These trainers make their own batches: the masks carry over, and the balance does not. To keep it, export "
        "--to axolotl or --to llamafactory.",
        "The folder holds each sample once and unpadded, whatever `packer balance` planned. Set the trainer's epochs.",
    ]
    if kept:
        # The trainers' collators take every column for a tensor, and LLaMA-Factory cannot be told to drop one.
        _save_to_disk(job, job.path / WITHOUT_KEPT, lambda tokens: _samples(tokens, []))
        for_trainers /= WITHOUT_KEPT
        advice.append(f"Their collators fail on kept fields, so the settings name a copy without {', '.join(kept)}.")
    axolotl = {
        **job.for_axolotl(lambda part: {"path": str(for_trainers / part), "type": None}),
        "sequence_len": job.train.manifest["settings"]["max_length"],
        # It caches a data set by its path, and would train on an earlier export.
        "dataset_prepared_path": "last_run_prepared/" + "-".join(part.fingerprint for part in job.parts.values()),
    }
    settings = {"axolotl": axolotl, "LLaMA-Factory": _llamafactory_data(job, for_trainers)}
    return Written(sum(map(len, job.parts.values())), settings, advice)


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
        lengths = sizes_of(batch.column("input_ids"))
        columns = {
            "input_ids": batch.column("input_ids"),
            "attention_mask": lists(numbers(np.ones(lengths.sum()), np.int8), lengths),
            "labels": lists(numbers(batch_labels(batch)), lengths),
        }
        yield pa.record_batch(columns | {name: batch.column(name) for name in kept})


def _save_to_disk(job: Job, folder: Path, batches_of: Callable[..., Iterator[pa.RecordBatch]]) -> None:
    """`datasets` would also name the types of the columns, in words that its versions before 4 refuse."""
    for name, part in job.parts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        write_stream(folder / name / DATA_FILE, batches_of(part))
        state = {"_data_files": [{"filename": DATA_FILE}], "_fingerprint": part.fingerprint, "_split": None}
        (folder / name / "state.json").write_text(json.dumps(state | NO_FORMAT))
        (folder / name / "dataset_info.json").write_text("{}")
    if job.is_build:
        (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(job.parts)}))


def _llamafactory_data(job: Job, path: Path) -> Json:
    """It demands the names of data sets, and then ignores them."""
    evaluation = {"eval_dataset": "unused", "val_size": 0} if "validation" in job.parts else {}
    return {"tokenized_path": str(path), "dataset": "unused", **evaluation}


def write_for_llamafactory(job: Job) -> Written:
    shards = job.train
    settings = _llamafactory_data(job, Path(job.final_path)) | common_settings(shards, 1)
    del settings["train_sampling_strategy"]  # it may run under transformers 4, and has a setting of its own
    settings |= {"gradient_accumulation_steps": rows_a_step(job), "disable_shuffling": True}
    settings["neat_packing"] = any(part.is_packed for part in job.parts.values())
    _save_to_disk(job, job.path, lambda part: map(_numbered, interleaved(part)))
    advice = [*plan_advice(shards), "Its collator fails on other columns, so there are no sources or kept fields."]
    return Written(
        sum(part.manifest["counts"]["rows"] for part in job.parts.values()), {"LLaMA-Factory": settings}, advice
    )


def _numbered(rows: pa.RecordBatch) -> pa.RecordBatch:
    """The mask numbers a row's samples from 1, and is 0 on the padding at its end."""
    lengths, row_lengths = flat(rows.column("seq_lengths")), sizes_of(rows.column("input_ids"))
    widths = padded(row_lengths, LLAMAFACTORY_MULTIPLE)
    places = ranges_of(offsets_of(widths)[:-1], row_lengths)

    def column(values: np.ndarray, filler: int = 0) -> pa.Array:
        filled = np.full(widths.sum(), filler)
        filled[places] = values
        return lists(numbers(filled), widths)

    columns = {
        "input_ids": column(flat(rows.column("input_ids"))),
        "labels": column(flat(rows.column("labels")), NO_LOSS),
        "position_ids": column(positions_in(lengths)),
        "attention_mask": column(1 + positions_in(sizes_of(rows.column("seq_lengths"))).repeat(lengths)),
    }
    return pa.record_batch(columns)


def write_jsonl(job: Job) -> Written:
    count, is_weighted = 0, any(shards.is_weighted for shards in job.parts.values())
    for part, shards in job.parts.items():
        (job.path / part).mkdir(exist_ok=True)
        for rank in range(shards.dp):
            rows = (batch.slice(index, 1) for batch in shards.batches(rank) for index in range(batch.num_rows))
            with (job.path / part / shard_name(rank)).with_suffix(".jsonl").open("wb") as file:
                for number, row in enumerate(rows):
                    lines = _json_lines(row, number, shards, is_weighted)
                    file.writelines(lines)
                    count += len(lines)
    return Written(count, {}, _jsonl_advice(job.train, is_weighted))


def _json_lines(row: pa.RecordBatch, row_number: int, shards: ShardsFolder, is_weighted: bool) -> list[bytes]:
    """A line for each sample of the row. Weights replace the labels, so that a loop which would ignore them fails."""
    lengths = flat(row.column("seq_lengths"))
    columns = {"input_ids": flat(row.column("input_ids"))}
    if is_weighted:
        columns[own_column("loss_weights", shards.kept)] = shards.loss_weights(row)
    else:
        columns["labels"] = flat(row.column("labels"))
    if shards.pad_to > 1:
        columns["attention_mask"] = (positions_in(lengths) < shards.true_lengths(row).repeat(lengths)).astype(np.int8)
    (cells,) = row.select(["sample_ids", "step", *shards.kept]).to_pylist()
    lines, starts = [], offsets_of(lengths)
    for index, source in enumerate(shards.sources(row)):
        tokens = {name: values[starts[index] : starts[index + 1]] for name, values in columns.items()}
        others = {"sample_id": cells["sample_ids"][index], "source": source, "step": cells["step"], "row": row_number}
        others |= {name: cells[name][index] for name in shards.kept}
        # orjson is fast on the ids, but would write a kept NaN as null. So two objects are written, and joined.
        head = orjson.dumps(tokens, option=orjson.OPT_SERIALIZE_NUMPY).removesuffix(b"}")
        tail = json.dumps(others, separators=(",", ":")).removeprefix("{").encode()
        lines.append(head + b"," + tail + b"\n")
    return lines


def _jsonl_advice(shards: ShardsFolder, is_weighted: bool) -> list[str]:
    advice = [
        f"Each of {shards.dp} ranks reads its own file in order, with no shuffle and no distributed sampler.",
        "Lines with one `row` are a micro-batch, and lines with one `step` an optimizer step. Nothing is shifted.",
    ]
    if is_weighted:
        advice.append("Weights stand in place of `labels`. Divide a step's weighted loss by their sum on all ranks.")
    if shards.pad_to > 1:
        advice.append(f"Samples are padded to a multiple of {shards.pad_to}, with no loss and `attention_mask` 0.")
    if shards.settings["epochs"] > 1:
        starts = ", ".join(map(str, shards.epoch_starts))
        advice.append(f"Read the files once: they hold the epochs end to end, which start at steps {starts}.")
    if shards.first_step:
        advice.append(f"The files continue a run at step {shards.first_step}. Load its checkpoint, and skip no lines.")
    return advice
