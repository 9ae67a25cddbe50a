"""Preference data for TRL's trainers: one Parquet file, with a line for each pair or labelled sample.

For DPOTrainer and KTOTrainer, a line is a prompt with no loss and an answer with loss on every token. The markup after
an answer's last trained token is left out, since no trained token can attend to it. RewardTrainer scores a sample's
last token, so it gets whole samples. None gets the padding of --pad-to.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from packer.arrays import divide_up, offsets_of, ranges_of
from packer.errors import PackerError
from packer.model import NO_LOSS, Json
from packer.store.arrow import flat, lists, numbers
from packer.store.kept import TASK_FIELDS
from packer.store.shards import ShardsFolder
from packer.train.job import Job, interleaved

SUBCLASS = """\
{name}Trainer tokenizes again, and no setting stops that. Train with this subclass, which takes the ids as they are:

class Tokenized{name}Trainer(trl.{name}Trainer):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset
"""
# RewardTrainer would take the answers of the DPO export for whole samples. Only it reads `margin`, and a text stops it.
NOT_FOR_REWARDS = "These answers lack their prompts. For RewardTrainer, export --to trl-reward."


def for_preferences(job: Job) -> Json:
    shards = job.train
    name = "Reward" if job.to == "trl-reward" else shards.task.upper()
    if not all(_keeps_batches(plan) and plan["drop_last"] for plan in shards.history[:-1]):
        raise PackerError(
            f"{shards.path}: continues a plan whose steps {name}Trainer does not keep, so its checkpoint has trained "
            f"other samples than steps 0 to {shards.first_step - 1} of that plan.",
            "Resume the trainer on the file and the number of ranks that it started with. For a run that can change "
            "them, balance with --batch-size (2 or more) and --drop-last, and without --max-tokens.",
        )
    samples, samples_a_line = shards.manifest["counts"]["samples"], 2 if shards.task == "dpo" else 1
    samples_a_row = shards.settings["batch_size"]
    if not _keeps_batches(shards.settings):
        samples_a_row = max(2, samples // shards.manifest["counts"]["rows"])
        job.advice.append(f"{name}Trainer makes batches of one size, so the planned rows and --max-tokens do not hold.")
    batch_size = samples_a_row // samples_a_line
    settings = job.trainer_settings(batch_size) | {"max_length": None}
    if shards.first_step:
        settings["max_steps"] = shards.first_step + divide_up(samples, batch_size * samples_a_line * shards.dp)

    def lines_of(part: ShardsFolder) -> Iterator[pa.RecordBatch]:
        lines = (_lines(rows, part, name, samples_a_line) for rows in interleaved(part))
        return _with_answers_rotated(lines, batch_size) if name == "KTO" else lines

    job.write_parquet(lines_of)
    job.advise_on_loading()
    job.advise_on_plan()
    if name == "DPO":
        job.advice.append(f"RewardTrainer fails on this file, with an error about 'str'. {NOT_FOR_REWARDS}")
    if name != "Reward":
        job.advice.append(SUBCLASS.format(name=name))
    return {f"{name}Config": settings}


def _keeps_batches(plan: Json) -> bool:
    """KTO sets each prompt beside the answer to another of its batch, so it needs two."""
    return plan["max_tokens"] is None and plan["batch_size"] > 1


def _lines(rows: pa.RecordBatch, shards: ShardsFolder, trainer: str, samples_a_line: int) -> pa.RecordBatch:
    ids, offsets = flat(rows["input_ids"]), offsets_of(flat(rows["seq_lengths"]))

    def ids_between(starts: np.ndarray, ends: np.ndarray) -> pa.Array:
        return lists(numbers(ids[ranges_of(starts, ends - starts)]), ends - starts)

    if trainer == "Reward":
        whole = ids_between(offsets[:-1], offsets[:-1] + shards.true_lengths(rows))
        columns = {"chosen_ids": whole[::2], "rejected_ids": whole[1::2]}
    else:
        starts, ends = _answers(rows, offsets, shards, trainer)
        prompts, answers = ids_between(offsets[:-1], starts), ids_between(starts, ends)
        if trainer == "KTO":
            columns = {"prompt_ids": prompts, "completion_ids": answers, "KL_completion_ids": answers}
        else:
            columns = {"prompt_ids": prompts[::2], "chosen_ids": answers[::2], "rejected_ids": answers[1::2]}
            columns["margin"] = pa.repeat(NOT_FOR_REWARDS, len(starts) // 2)
    # In a pair's line, the names of the columns tell which answer is the chosen one.
    kept = [name for name in shards.kept if (shards.task, name) != ("dpo", TASK_FIELDS["dpo"])]
    if name := next((name for name in kept if name in columns), None):
        raise PackerError(f"the export has a column `{name}` of its own.", f"Tokenize without --keep {name}.")
    fields = {name: rows[name].flatten() for name in kept} | {"source": pa.array(shards.sources(rows))}
    return pa.record_batch(columns | {name: values[::samples_a_line] for name, values in fields.items()})


def _answers(rows: pa.RecordBatch, offsets: np.ndarray, shards: ShardsFolder, trainer: str) -> tuple[np.ndarray, ...]:
    """Where the trained tokens of each sample start and end."""
    trained = np.flatnonzero(flat(rows["labels"]) != NO_LOSS)
    edges = np.searchsorted(trained, offsets)
    starts, ends = trained[edges[:-1]], trained[edges[1:] - 1] + 1
    if len(with_gaps := flat(rows["sample_ids"])[np.diff(edges) != ends - starts]):
        raise PackerError(
            f"{shards.root}: sample {with_gaps[0]} has tokens with no loss inside its answer, such as a tool's result, "
            f"and {trainer}Trainer puts loss on all that follows the prompt.",
            f"Train with packer.trainers, or remove such records; `packer inspect {shards.root} --sample "
            f"{with_gaps[0]}` shows this one.",
        )
    return starts, ends


def _with_answers_rotated(parts: Iterator[pa.RecordBatch], batch_size: int) -> Iterator[pa.RecordBatch]:
    """For KTO's estimate of the KL divergence, each line also gets the answer of the line before it in its batch."""

    def rotated(lines: pa.RecordBatch) -> pa.RecordBatch:
        before = np.arange(len(lines)) - 1
        before[::batch_size] = np.minimum(before[::batch_size] + batch_size, len(lines) - 1)
        return lines.set_column(2, "KL_completion_ids", lines["completion_ids"].take(numbers(before)))

    waiting = next(parts)
    for part in parts:
        if whole := len(waiting) - len(waiting) % batch_size:
            yield rotated(waiting[:whole])
        waiting = pa.concat_batches([waiting[whole:], part])
    yield rotated(waiting)
