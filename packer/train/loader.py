"""One rank's shard as a torch dataset."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from packer.arguments import checked
from packer.arrays import offsets_of
from packer.errors import PackerError, UsageError
from packer.model import Json, PathLike
from packer.options import DEFAULT_FOLDER, Count, Index, LocalPath
from packer.store.arrow import flat
from packer.store.download import RemoteShards
from packer.store.shards import ShardsFolder, balance_commands, rows_by_step
from packer.train.models import UNKNOWN_MODEL, installed, require_apart
from packer.train.order import Order, Position, can_repeat, command_to_extend, position_in, state_of, steps_of_epoch
from packer.train.proof import assert_samples_apart
from packer.train.rows import Row, packed_inputs, padded_inputs, targets_of, torch
from packer.urls import is_url


class _Shared:
    """A few numbers, or none, that a DataLoader's workers and the main process all see."""

    def __init__(self, count: int) -> None:
        self._cells = torch.full((count,), -1, dtype=torch.int64, device="cpu").share_memory_()

    def get(self) -> list[int]:
        return self._cells.tolist() if self._cells[0] >= 0 else []

    def set(self, *numbers: int) -> None:
        self._cells[:] = torch.tensor(numbers, device="cpu")

    def clear(self) -> None:
        self._cells[:] = -1


class ShardDataset(torch.utils.data.IterableDataset):
    """The rows of one rank, in training order. Iterate over it, or over `DataLoader(dataset, batch_size=None)`.

    `dir` may be a URL; then only this rank's shard is downloaded, into a cache.
    `rank` and `world_size` default to the job's. With tensor, pipeline or context parallelism, pass those of the
    data-parallel group. With `padded`, a row is a padded batch with an attention mask, not one packed sequence.
    With `proved_apart`, rows are packed even for a model that packer does not know to keep their samples apart.
    """

    def __init__(
        self,
        dir: PathLike = DEFAULT_FOLDER,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        model: Any = None,
        padded: bool = False,
        proved_apart: bool = False,
    ) -> None:
        self._rank, world_size = _place_in_job(rank, world_size)
        self._padded, proved_apart = checked("padded", padded, bool), checked("proved_apart", proved_apart, bool)
        shards = RemoteShards(str(dir)) if is_url(dir) else ShardsFolder(checked("dir", dir, LocalPath).absolute())
        self._shards = shards
        if world_size != shards.dp:
            raise _other_world_size(shards, world_size)
        if model is None and shards.is_packed and not (padded or proved_apart):
            require_apart(shards, installed("transformers"), "pass padded=True", "proved_apart=True")
            if not shards.architecture():
                warnings.warn(f"{UNKNOWN_MODEL} If that passes, pass proved_apart=True.", stacklevel=2)
        self._batches: list[pa.RecordBatch] | None = shards.batches(self._rank)
        self._batch_starts = offsets_of([batch.num_rows for batch in self._batches])
        self._rows_by_step = rows_by_step(self._batches)
        self._order = Order(shards, self._rows_by_step, repeat=0)

        self._chosen = _Shared(1)  # by set_epoch
        self._loaded = _Shared(3)  # the position of a state; no pass gives a row before it
        self._reading_worker = _Shared(1)  # set while a worker makes the pass
        self._ended = _Shared(1)  # set once a pass that is not one whole epoch has given its last row
        self._reached: Position | None = None  # by the pass that this process is making
        if model is not None and shards.is_packed and not (padded or proved_apart):
            ids = np.arange(24) + 10
            try:
                assert_samples_apart(model, packed_inputs(ids, ids, np.array([8, 8, 8])))
            except PackerError:
                self._padded = True

    @property
    def epochs(self) -> int:
        """The epochs of the run, as `packer balance --epochs` planned them."""
        return self._shards.settings["epochs"]

    @property
    def steps(self) -> int:
        """The optimizer steps of all planned epochs, including those before `--from-step`."""
        return self._shards.end_step

    def set_epoch(self, epoch: int) -> None:
        """Give only this epoch from now on. Until this is called, a pass gives all that the shards hold.

        Shards with one epoch give any later one by running their steps in a new order, the same on every rank.
        """
        epoch = checked("epoch", epoch, Index)
        steps_of_epoch(self._shards, epoch)  # raises if there is no such epoch
        self._chosen.set(epoch)
        self._ended.clear()
        self._forget_progress()

    def state_dict(self, step: int | None = None) -> Json:
        """For a checkpoint: the plan, and how far the rows have been read. One rank's state serves every rank.

        `step` names the step to go on with. Pass `row.step + 1` if your loader reads ahead, as one with workers does.
        """
        order, places = self._pass()
        if step is not None:
            first, end = self._shards.first_step, self._shards.end_step
            if not first <= (step := checked("step", step, Index)) <= end:
                raise UsageError(f"step is {step}; it must be from {first} to {end}. It counts as `row.step` does.")
            position = Position(order.repeat, step, 0)
        elif self._reading_worker.get() and torch.utils.data.get_worker_info() is None:
            raise UsageError(
                "A DataLoader's worker reads ahead, so the dataset cannot tell which rows were trained.",
                "Call state_dict(step=row.step + 1), or use torchdata's StatefulDataLoader and save its state.",
            )
        else:
            position = self._reached or max(order.position_at(places.start), self._loaded_position())
        return state_of(self._shards, self._epoch(), position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where the state was saved. The shards must be the same, or made from them with `--from-step`."""
        if _is_spare_worker():
            return
        self._loaded.set(*position_in(self._shards, state))
        self._ended.clear()
        if self._passes_are_epochs() and state["epoch"] is not None:  # its order is that epoch's
            self._chosen.set(state["epoch"])
        self._forget_progress()

    def __len__(self) -> int:
        _, places = self._pass()
        return len(places)

    def __getitem__(self, index: int) -> Row:
        """`dataset[0]` shows the first row of the next pass, or of the shard if none is left. It changes no state."""
        if index != 0:
            raise UsageError(
                "ShardDataset is not read by index, since it could not tell which rows were trained.",
                "Iterate over it, or over DataLoader(dataset, batch_size=None) with no sampler.",
            )
        order, places = self._pass()
        return self._row(order, places[0] if places else 0)

    def __iter__(self) -> Iterator[Row]:
        if _is_spare_worker():
            return iter(())
        self._forget_progress()
        if torch.utils.data.get_worker_info():
            self._reading_worker.set(0)
        return self._rows(*self._pass())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_batches": None}  # a spawned worker maps the file; pickling would copy it

    def _rows(self, order: Order, places: range) -> Iterator[Row]:
        """It raises at the first row, since an error in `__iter__` would end a persistent worker."""
        if self._ended.get():
            raise _second_pass(self._shards)
        if not places and self._passes_are_epochs():
            raise UsageError(
                "the state is from the end of a pass, and does not tell whether another epoch is to follow.",
                "Call set_epoch before each pass.",
            )
        for place in places:
            row = self._row(order, place)
            self._reached = order.position_at(place + 1)
            if place == places[-1] and not self._is_whole_epoch(order, places):
                self._ended.set(0)
            yield row

    def _is_whole_epoch(self, order: Order, places: range) -> bool:
        start = order.position_at(places.start)
        is_one_epoch = self._epoch() is not None or self._shards.settings["epochs"] == 1
        return is_one_epoch and start.step in self._shards.epoch_starts and not start.row

    def _passes_are_epochs(self) -> bool:
        """Whether nothing tells one epoch from the next."""
        return self._epoch() is None and can_repeat(self._shards)

    def _forget_progress(self) -> None:
        self._reached = None
        self._reading_worker.clear()

    def _epoch(self) -> int | None:
        return next(iter(self._chosen.get()), None)

    def _loaded_position(self) -> Position:
        loaded = self._loaded.get()
        return Position(*loaded) if loaded else Position(0, self._shards.first_step, 0)

    def _pass(self) -> tuple[Order, range]:
        """The order of the rows, and the places in it that the next pass goes through."""
        epoch = self._epoch()
        repeat = epoch if epoch and can_repeat(self._shards) else 0
        if self._order.repeat != repeat:
            self._order = Order(self._shards, self._rows_by_step, repeat)
        steps = steps_of_epoch(self._shards, epoch)
        start = max(Position(repeat, steps.start, 0), self._loaded_position())
        end = self._order.place_of(Position(repeat, steps.stop, 0))
        return self._order, range(min(self._order.place_of(start), end), end)

    def _row(self, order: Order, place: int) -> Row:
        position = order.position_at(place)
        planned_step, number = order.on_disk(position)
        if self._batches is None:
            self._batches = self._shards.batches(self._rank)
        index = np.searchsorted(self._batch_starts, number, "right") - 1
        row = self._batches[index].slice(number - self._batch_starts[index], 1)
        inputs = self._inputs(row)
        labels, lengths = (flat(row.column(name)).astype(np.int64) for name in ("labels", "seq_lengths"))
        weights, true_lengths = (labels != -100).astype(np.float32), self._shards.true_lengths(row)
        return Row(
            inputs=inputs,
            step=position.step,
            ends_step=order.position_at(place + 1).row == 0,
            trained_tokens=self._shards.manifest["trained_tokens_by_step"][planned_step],
            sample_ids=flat(row.column("sample_ids")).tolist(),
            fields={name: row.column(name)[0].as_py() for name in self._shards.kept},
            sources=["unknown"] * len(lengths),
            step_weight=self._shards.manifest["trained_tokens_by_step"][planned_step],
            targets=targets_of(labels, weights, lengths, true_lengths, self._padded),
        )

    def _inputs(self, row: pa.RecordBatch) -> dict[str, Any]:
        ids, labels, lengths = (
            flat(row.column(name)).astype(np.int64) for name in ("input_ids", "labels", "seq_lengths")
        )
        if self._padded:
            return padded_inputs(ids, labels, lengths, self._shards.true_lengths(row), self._shards.manifest["pad_id"])
        inputs = packed_inputs(ids, labels, lengths)
        if not self._shards.is_packed:
            del inputs["seq_idx"]  # no sample has a neighbour, and some models refuse it without their GPU kernels
        return inputs


def _is_spare_worker() -> bool:
    """A row is a slice of a mapped file, so one worker keeps up. Only then is its position that of the whole loader."""
    worker = torch.utils.data.get_worker_info()
    return worker is not None and worker.id > 0


def _place_in_job(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own_rank, processes = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:  # a launcher such as torchrun sets these before there is a process group
        own_rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    world_size = processes if world_size is None else checked("world_size", world_size, Count)
    if rank is None and world_size != processes:
        raise UsageError(
            f"world_size is {world_size}, but this job has {processes}, so its rank does not tell which shard to read.",
            "Pass the data-parallel rank too.",
        )
    rank = own_rank if rank is None else checked("rank", rank, Index)
    if rank >= world_size:
        raise UsageError(f"rank is {rank}; it must be the data-parallel rank, from 0 to {world_size - 1}.")
    return rank, world_size


def _second_pass(shards: ShardsFolder) -> PackerError:
    return PackerError(
        f"{shards.place}: a pass has given all its rows, and they were not one whole epoch. Another pass would train "
        "some samples too often.",
        "Make one pass, or call set_epoch before each. To train on after the planned epochs, run "
        f"`{command_to_extend(shards, shards.settings['epochs'] + 1)}`.",
    )


def _other_world_size(shards: ShardsFolder, world_size: int) -> PackerError:
    resume = balance_commands(shards.root, [{"dp": world_size, "from_step": "K"}])
    ways_out = [
        f"To resume a run that has finished K steps, run `{resume}`.",
        f"To start a new run, run `{shards.command(world_size)}`.",
    ]
    if isinstance(shards, RemoteShards):
        ways_out.append(f"Do either on a local copy and upload it, or build it again with `dp: {world_size}`.")
    if world_size == 1:
        ways_out.append(f"To train on {shards.dp} ranks, start {shards.dp} processes and init_process_group first.")
    else:
        ways_out.append(
            "With tensor, pipeline or context parallelism, pass the data-parallel rank and size to ShardDataset, as "
            "`rank` and `world_size`."
        )
    return PackerError(
        f"{shards.place}: was made for {shards.dp} ranks, but the world size is {world_size}.",
        " ".join(ways_out),
    )
