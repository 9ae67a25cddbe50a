"""What the exports have in common: the files that they write, and the settings that keep the plan.

Trainers deal row i to rank i mod dp. So the shards are interleaved: rank 0's first row, rank 1's first row, rank 0's
second row, and so on. That holds only if the trainer does not shuffle, cut or pack the rows, so each export comes with
the settings that see to it.
"""

import glob
import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from packer.errors import PackerError, plural
from packer.model import Json
from packer.options import Target
from packer.store.arrow import write_stream
from packer.store.manifest import BLANK_SEAL, FORMAT_VERSION, seal
from packer.store.shards import ShardsFolder, rows_by_step
from packer.train.models import HAS_SAMPLING_STRATEGY, apart_since, dotted

DATA_FILE = "data-00000-of-00001.arrow"
NO_FORMAT: Json = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None, "_output_all_columns": False}
RESUME = "Resume from that step's checkpoint only. For a later one, balance --from-step and export again."
BatchesOf = Callable[[Any], Iterator[pa.RecordBatch]]  # a part


class Job:
    """`parts` are a build's by name, or one folder under "": its tokens for --to datasets, and else its shards.

    It writes to `path`, and the trainer will find that at `final_path`.
    """

    def __init__(self, to: Target, parts: dict[str, Any], path: Path, final_path: str) -> None:
        self.to, self.parts, self.path, self.final_path = to, parts, path, final_path
        self.is_build = "" not in parts
        self.train = next(iter(parts.values()))  # the settings follow its plan
        self.rows = 0  # that were written
        self.advice: list[str] = []

    def file(self, part: str, top: Path | str) -> str:
        return f"{top}/{part}.parquet" if self.is_build else str(top)

    def write_parquet(self, batches_of: BatchesOf) -> None:
        for name, part in self.parts.items():
            path, batches = Path(self.file(name, self.path)), batches_of(part)
            first = next(batches)
            with pq.ParquetWriter(path, first.schema) as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
                    self.rows += len(batch)
                writer.add_key_value_metadata({"packer_format_version": str(FORMAT_VERSION), "packer": BLANK_SEAL})
            seal(path)

    def save_to_disk(self, folder: Path, batches_of: BatchesOf) -> None:
        """`datasets` would also name the types of the columns, in words that its versions before 4 refuse."""
        for name, part in self.parts.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            write_stream(folder / name / DATA_FILE, batches_of(part))
            state = {"_data_files": [{"filename": DATA_FILE}], "_fingerprint": part.fingerprint, "_split": None}
            (folder / name / "state.json").write_text(json.dumps(state | NO_FORMAT))
            (folder / name / "dataset_info.json").write_text("{}")
        if self.is_build:
            (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(self.parts)}))

    def trainer_settings(self, batch_size: int) -> Json:
        """They make a Trainer run a file once, in order."""
        settings = {
            "train_sampling_strategy": "sequential",
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": batch_size,
            "num_train_epochs": 1,
        }
        if self.train.first_step:
            # The checkpoint brings the count of steps. Without ignore_data_skip, that many would be skipped again.
            settings |= {"max_steps": self.train.end_step, "ignore_data_skip": True}
        return settings

    def rows_a_step(self) -> int:
        counts = rows_by_step(self.train.batches(0))
        if counts.min() != counts.max():
            raise PackerError(
                f"{self.train.path}: a step has from {counts.min()} to {counts.max()} rows on each rank, and the "
                f"{self.to} trainer runs the same number in every step.",
                "Balance with only one of --batch-size and --max-tokens, or train with packer.trainers or "
                "packer.ShardDataset.",
            )
        return int(counts[0])

    def advise_on_loading(self) -> None:
        needed = max(HAS_SAMPLING_STRATEGY, apart_since(self.train.architecture()) or ())
        self.advice.append(f"Train with transformers {dotted(needed)} or later.")
        for part in self.parts:
            name, file = "eval" if part == "validation" else "train", glob.escape(self.file(part, self.final_path))
            load = f'load_dataset("parquet", data_files={file!r}, split="train")'
            self.advice.append(f"Load {name}_dataset with {load}, and do not shuffle it.")

    def advise_on_plan(self, resume: str = RESUME) -> None:
        epochs = plural(self.train.settings["epochs"], "epoch")
        self.advice.append(f"Train on exactly {plural(self.train.dp, 'data-parallel rank')}, in one pass.")
        if self.train.first_step:
            self.advice.append(f"The export starts at step {self.train.first_step}. {resume}")
        else:
            self.advice.append(f"The export holds {epochs}. For more, balance with --epochs.")


def interleaved(shards: ShardsFolder) -> Iterator[pa.RecordBatch]:
    for batches in zip(*(shards.batches(rank) for rank in range(shards.dp)), strict=True):
        count = batches[0].num_rows
        block = max(1, count // shards.dp)  # so that what is held is about one batch
        for first in range(0, count, block):
            rows = range(first, min(first + block, count))
            yield pa.concat_batches([batch.slice(row, 1) for row in rows for batch in batches])
