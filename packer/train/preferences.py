"""Preference data for TRL's trainers: one Parquet file, with a line for each pair or labelled sample.

For DPOTrainer and KTOTrainer, a line is a prompt with no loss and an answer with loss on every token. The markup after
an answer's last trained token is left out, since no trained token can attend to it. RewardTrainer scores a sample's
last token, so it gets whole samples. None gets the padding of --pad-to.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import divide_up, offsets_of
from packer.errors import PackerError
from packer.model import NO_LOSS, Json
from packer.store.arrow import flat, lists, numbers
from packer.store.kept import TASK_FIELDS
from packer.store.shards import ShardsFolder
from packer.train.parquet import Job, Written, common_settings, interleaved, loading_advice, plan_advice, write_parts

BATCHES_AT_ONCE = 256  # of the trainer's, in one write
SUBCLASS = """\
{name}Trainer tokenizes again, and no setting stops that. Train with this subclass, which takes the ids as they are:

class Tokenized{name}Trainer(trl.{name}Trainer):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset
"""
# RewardTrainer would take the answers of the DPO export for whole samples. Only it reads `margin`, and a text stops it.
NOT_FOR_REWARDS = "These answers lack their prompts. For RewardTrainer, export --to trl-reward."


class _Sample(NamedTuple):
    number: int
    ids: np.ndarray
    labels: np.ndarray
    fields: dict[str, pa.Array]  # each of one value


def write_preferences(job: Job) -> Written:
    shards = job.train
    name = "Reward" if job.to == "trl-reward" else shards.task.upper()
    if not all(_keeps_batches(plan) and plan["drop_last"] for plan in shards.history[:-1]):
        raise PackerError(
            f"{shards.path}: continues a plan whose steps {name}Trainer does not keep, so its checkpoint has trained "
            f"other samples than steps 0 to {shards.first_step - 1} of that plan.",
            "Resume the trainer on the file and the number of ranks that it started with. For a run that can change "
            "them, balance with --batch-size (2 or more) and --drop-last, and without --max-tokens.",
        )
    counts, samples_a_line = shards.manifest["counts"], 2 if shards.task == "dpo" else 1
    keeps_batches = _keeps_batches(shards.settings)
    samples_a_row = shards.settings["batch_size"] if keeps_batches else max(2, counts["samples"] // counts["rows"])
    batch_size = samples_a_row // samples_a_line
    lines = write_parts(job, lambda part: _batches(part, name, batch_size, samples_a_line))

    settings = common_settings(shards, batch_size) | {"max_length": None}
    if shards.first_step:
        settings["max_steps"] = shards.first_step + divide_up(
            counts["samples"], batch_size * samples_a_line * shards.dp
        )
    advice = [] if name == "Reward" else [SUBCLASS.format(name=name)]
    advice += [*loading_advice(job), *plan_advice(shards)]
    if not keeps_batches:
        advice.append(f"{name}Trainer makes batches of one size, so the planned rows and --max-tokens do not hold.")
    if name == "DPO":
        advice.append(f"RewardTrainer fails on this file, with an error about 'str'. {NOT_FOR_REWARDS}")
    advice.append(f"It pads each batch. packer.trainers.{name}Trainer trains on packed rows, and needs no export.")
    return Written(lines, {f"{name}Config": settings}, advice)


def _keeps_batches(plan: Json) -> bool:
    """KTO sets each prompt beside the answer to another of its batch, so it needs two."""
    return plan["max_tokens"] is None and plan["batch_size"] > 1


def _batches(shards: ShardsFolder, trainer: str, batch_size: int, samples_a_line: int) -> Iterator[pa.RecordBatch]:
    samples = (sample for rows in interleaved(shards) for sample in _samples_of(rows, shards))
    while some := list(islice(samples, BATCHES_AT_ONCE * batch_size * samples_a_line)):
        columns = {
            name: lists(numbers(np.concatenate(runs)), [len(run) for run in runs])
            for name, runs in _ids(some, trainer, batch_size, shards.root).items()
        }
        firsts = some[::samples_a_line]
        if trainer == "DPO":
            columns["margin"] = pa.repeat(NOT_FOR_REWARDS, len(firsts))
        for name in firsts[0].fields:
            if name in columns:
                raise PackerError(f"the export has a column `{name}` of its own.", f"Tokenize without --keep {name}.")
            columns[name] = pa.concat_arrays([sample.fields[name] for sample in firsts])
        yield pa.record_batch(columns)


def _samples_of(rows: pa.RecordBatch, shards: ShardsFolder) -> Iterator[_Sample]:
    ids, labels = flat(rows.column("input_ids")), flat(rows.column("labels"))
    starts = offsets_of(flat(rows.column("seq_lengths")))[:-1]
    ends = starts + shards.true_lengths(rows)
    # In a pair's line, the names of the columns tell which answer is the chosen one.
    kept = [name for name in shards.kept if (shards.task, name) != ("dpo", TASK_FIELDS["dpo"])]
    fields = {name: rows.column(name).flatten() for name in kept} | {"source": pa.array(shards.sources(rows))}
    for index, number in enumerate(flat(rows.column("sample_ids")).tolist()):
        own = slice(starts[index], ends[index])
        yield _Sample(number, ids[own], labels[own], {name: values.slice(index, 1) for name, values in fields.items()})


def _ids(samples: list[_Sample], trainer: str, batch_size: int, root: Path) -> dict[str, Sequence[np.ndarray]]:
    if trainer == "Reward":
        whole = [sample.ids for sample in samples]
        return {"chosen_ids": whole[::2], "rejected_ids": whole[1::2]}
    prompts, answers = zip(*(_prompt_and_answer(sample, trainer, root) for sample in samples), strict=True)
    if trainer == "DPO":
        return {"prompt_ids": prompts[::2], "chosen_ids": answers[::2], "rejected_ids": answers[1::2]}
    return {"prompt_ids": prompts, "completion_ids": answers, "KL_completion_ids": _rotated(answers, batch_size)}


def _prompt_and_answer(sample: _Sample, trainer: str, root: Path) -> tuple[np.ndarray, np.ndarray]:
    trained = np.flatnonzero(sample.labels != NO_LOSS)
    start, end = trained[0], trained[-1] + 1
    if len(trained) < end - start:
        raise PackerError(
            f"{root}: sample {sample.number} has tokens with no loss inside its answer, such as a tool's result, and "
            f"{trainer}Trainer puts loss on all that follows the prompt.",
            f"Train with packer.trainers, or remove such records; `packer inspect {root} --sample "
            f"{sample.number}` shows this one.",
        )
    return sample.ids[:start], sample.ids[start:end]


def _rotated(answers: Sequence[np.ndarray], batch_size: int) -> list[np.ndarray]:
    """For KTO's estimate of the KL divergence, each line also gets the answer of the line before it in its batch."""
    batches = (answers[first : first + batch_size] for first in range(0, len(answers), batch_size))
    return [answer for batch in batches for answer in (batch[-1], *batch[:-1])]
