"""The data loaders that a trainer gets. To the trainer, a batch is a whole step and the plan is one pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainerCallback

from packer.arrays import divide_up
from packer.errors import PackerError
from packer.train.loader import ShardDataset
from packer.train.rows import Row
from packer.train.trainers.folder import Folder

STATE = "packer"  # the key of the loader's state, among those of the callbacks in trainer_state.json
Open = Callable[[Folder, int, int], ShardDataset]  # the rows of one rank of so many, fitted to the trainer's model


def _rows_from(step: int, dataset: ShardDataset, args: Any) -> Iterator[Row]:
    dataset.load_state_dict(dataset.state_dict(step=step))
    # With a generator of its own, the loader draws nothing from the one that a checkpoint restores.
    options = {"num_workers": min(args.dataloader_num_workers, 1), "generator": torch.Generator()}
    return iter(torch.utils.data.DataLoader(dataset, batch_size=None, **options))


class Steps(TrainerCallback):
    """The training steps. As a callback, it keeps the loader's state in the trainer's, and marks the epochs."""

    def __init__(self, trainer: Any, folder: Folder, open_rows: Open) -> None:
        self.dataset, self._trainer, self._open = folder, trainer, open_rows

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
        return self._open(self.dataset, self._trainer.args.process_index, self._trainer.args.world_size)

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

    def __init__(self, args: Any, folder: Folder, open_rows: Open) -> None:
        self.dataset, self._args, self._open = folder, args, open_rows

    def __len__(self) -> int:
        shards = self.dataset.shards
        return shards.manifest["counts"]["rows"] // shards.dp * divide_up(shards.dp, self._args.world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        shards, ranks = self.dataset.shards, self._args.world_size
        for shard in range(self._args.process_index, divide_up(shards.dp, ranks) * ranks, ranks):
            # A rank with no shard left runs one again, since under FSDP the others need it in each forward pass.
            dataset = self._open(self.dataset, shard % shards.dp, shards.dp)
            for row in _rows_from(shards.first_step, dataset, self._args):
                yield {"row": row, "counts": shard < shards.dp}
