"""The data set and the data loaders that a trainer gets. To it, a batch is a whole step and the plan is one pass."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import AutoTokenizer, TrainerCallback
from transformers.utils import cached_file

from packer.arrays import divide_up
from packer.errors import PackerError
from packer.store.arrow import flat
from packer.store.builds import shards_at
from packer.store.manifest import MANIFEST
from packer.store.remote import Remote
from packer.store.tokenizer import GENERATION_CONFIG
from packer.train.loader import ShardDataset
from packer.train.rows import Row

TRAINERS = {"sft": "SFTTrainer or Trainer", "dpo": "DPOTrainer or RewardTrainer", "kto": "KTOTrainer"}
STATE = "packer"  # the key of the loader's state, among those of the callbacks in trainer_state.json


class Folder:
    """An output folder or a part of a build, and what a tokenizer and a model need to fit it."""

    def __init__(self, place: Path | Remote, task: str) -> None:
        self.place, self.shards = place, shards_at(place)
        self.dir = place.url if isinstance(place, Remote) else place
        if self.shards.task != task:
            raise PackerError(
                f"{place}: was tokenized with --task {self.shards.task}, and this trainer needs --task {task}.",
                f"Use packer.trainers.{TRAINERS[self.shards.task]}, or tokenize again.",
            )
        with tempfile.TemporaryDirectory() as scratch:
            files = self.shards.tokenizer_folder(Path(scratch))
            # The shards may have been copied alone.
            self.tokenizer = AutoTokenizer.from_pretrained(files) if (files / MANIFEST).exists() else None
            generation = files / GENERATION_CONFIG
            config = json.loads(generation.read_bytes()) if generation.exists() else {}
        self._vocabulary = self.tokenizer.get_vocab() if self.tokenizer else {}
        self.stops = {name: config[name] for name in ("eos_token_id", "stop_strings") if name in config}

    def __len__(self) -> int:
        return self.shards.manifest["counts"]["samples"]

    def require_tokenizer(self, given: Any) -> None:
        """`given` may have more tokens, such as one for padding."""
        ids = getattr(given, "tokenizer", given).get_vocab()
        for token, number in self._vocabulary.items():
            if ids.get(token) != number:
                raise PackerError(
                    f"{self.place}: was not made with the trainer's tokenizer. In the data, {token!r} is id {number}.",
                    "Leave processing_class out, or tokenize again with --tokenizer set to the model.",
                )

    def require_models_tokenizer(self, model: str) -> None:
        """The model's may have fewer tokens, as after --add-tokens. A model that came with none cannot be checked."""
        tokens = {}
        with suppress(OSError, ValueError):
            if model and cached_file(model, "tokenizer_config.json"):
                tokens = {number: token for token, number in AutoTokenizer.from_pretrained(model).get_vocab().items()}
        for token, number in self._vocabulary.items():
            if tokens.get(number, token) != token:
                raise PackerError(
                    f"{self.place}: was not made with the tokenizer of {model}. The id {number} is {token!r} in the "
                    f"data, and {tokens[number]!r} to the model.",
                    f"Tokenize again with --tokenizer {model}. To teach the model the data's tokenizer, pass that one "
                    "as processing_class.",
                )

    def require_embedding(self, model: Any, rank: int) -> None:
        # PEFT may have wrapped the embedding, and its weights may be sharded.
        modules = model.get_input_embeddings().modules()
        size = next(module.num_embeddings for module in modules if hasattr(module, "num_embeddings"))
        if 0 < len(self._vocabulary) <= size:
            return
        # Some tokenizers have ids that their own model lacks, so only the data can tell. Each rank reads its own shard.
        own = max(int(flat(rows["input_ids"]).max()) for rows in self.shards.batches(rank % self.shards.dp))
        if (greatest := max(gather_object([own]))) >= size:
            needed = max(greatest + 1, len(self._vocabulary))
            raise PackerError(
                f"{self.place}: has the id {greatest}, but the model's embedding has only {size} rows.",
                f"If the data has tokens from --add-tokens, call model.resize_token_embeddings({needed}) first.",
            )


def _rows_from(step: int, dataset: ShardDataset, args: Any) -> Iterator[Row]:
    dataset.load_state_dict(dataset.state_dict(step=step))
    # With a generator of its own, the loader draws nothing from the one that a checkpoint restores.
    options = {"num_workers": min(args.dataloader_num_workers, 1), "generator": torch.Generator()}
    return iter(torch.utils.data.DataLoader(dataset, batch_size=None, **options))


class Steps(TrainerCallback):
    """The training steps. As a callback, it keeps the loader's state in the trainer's, and marks the epochs."""

    def __init__(self, trainer: Any, folder: Folder) -> None:
        self.dataset, self._trainer = folder, trainer

    def __len__(self) -> int:
        return self.dataset.shards.end_step

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = max(self._trainer.state.global_step, self.dataset.shards.first_step)
        rows = []
        for row in _rows_from(step, self._rows(), self._trainer.args):
            rows.append(row)
            if row.ends_step:
                # The trainer counts its tokens and flops by `input_ids`.
                yield {"rows": rows, "input_ids": torch.cat([row.inputs["input_ids"].flatten() for row in rows])}
                rows = []

    def _rows(self) -> ShardDataset:
        return self._trainer.rows_of(self.dataset, self._trainer.args.process_index, self._trainer.args.world_size)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        shards, saved = self.dataset.shards, state.stateful_callbacks.get(STATE)
        rows = self._rows()
        if saved:
            rows.load_state_dict(saved)  # it raises unless these shards go on from there
            if rows.state_dict()["step"] != state.global_step:
                raise PackerError(
                    f"{shards.place}: is not the plan of this checkpoint, which has ended.",
                    "To train on, load the checkpoint as the model and start a new run.",
                )
        elif state.global_step:
            raise PackerError(
                "the checkpoint was not saved by packer.trainers, so it does not tell which samples were trained.",
                "Resume with the trainer that saved it, or load it as the model and start a new run.",
            )
        elif shards.first_step:
            raise PackerError(
                f"{shards.place}: holds the rest of a run, from step {shards.first_step}.",
                f"Call train(resume_from_checkpoint=...) with that step's checkpoint. For a new run, run "
                f"`{shards.command(shards.dp)}`.",
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, shards = state.global_step, self.dataset.shards
        state.stateful_callbacks[STATE] = self._rows().state_dict(step=step)
        edges = [*shards.epoch_starts, shards.end_step]
        epoch = sum(edge < step for edge in edges) - 1
        state.epoch = epoch + (step - edges[epoch]) / (edges[epoch + 1] - edges[epoch])
        if step in shards.epoch_starts and not control.should_training_stop:  # the trainer itself ends the last epoch
            self._trainer.callback_handler.on_epoch_end(args, state, control)
            self._trainer.callback_handler.on_epoch_begin(args, state, control)


class Evaluation:
    """Each row once, however many ranks the folder was balanced for."""

    def __init__(self, trainer: Any, folder: Folder) -> None:
        self.dataset, self._trainer, self._args = folder, trainer, trainer.args

    def __len__(self) -> int:
        shards = self.dataset.shards
        return shards.manifest["counts"]["rows"] // shards.dp * divide_up(shards.dp, self._args.world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        shards, ranks = self.dataset.shards, self._args.world_size
        for shard in range(self._args.process_index, divide_up(shards.dp, ranks) * ranks, ranks):
            # A rank with no shard left runs one again, since under FSDP the others need it in each forward pass.
            dataset = self._trainer.rows_of(self.dataset, shard % shards.dp, shards.dp)
            for row in _rows_from(shards.first_step, dataset, self._args):
                yield {"row": row, "counts": shard < shards.dp}
