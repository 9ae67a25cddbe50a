"""One rank's shard as a torch dataset."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from packer.arguments import checked
from packer.errors import PackerError, UsageError
from packer.model import Json, PathLike
from packer.options import DEFAULT_FOLDER, Count, Index, LocalPath
from packer.store.arrow import flat
from packer.store.download import RemoteShards
from packer.store.manifest import MANIFEST, PARTS
from packer.store.remote import Remote
from packer.store.shards import Shard, ShardsFolder, balance_commands
from packer.train.fitting import form_for, form_without_model
from packer.train.layout import Layout, torch
from packer.train.order import Order, Position, can_repeat, position_in, state_of, steps_of_epoch, way_to_extend
from packer.train.rows import Row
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

    `dir` is an output folder or a build. It may be a URL; then only this rank's shard is downloaded, into a cache.
    `rank` and `world_size` default to the job's. With tensor, pipeline or context parallelism, pass those of the
    data-parallel group. With `padded`, a row is a padded batch with an attention mask, not one packed sequence.

    `model` is run a few times, to prove that it keeps the samples of a row apart. If it does not, rows are padded.
    Every process of the job must then make this call. With no `model`, rows are packed only for a model that packer
    knows to keep them apart, or with `proved_apart`.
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
        padded, proved_apart = checked("padded", padded, bool), checked("proved_apart", proved_apart, bool)
        self.shards = shards = _open(dir)
        if world_size != shards.dp:
            raise _other_world_size(shards, world_size)
        if model is None:  # before a download, so that a refusal is quick
            self._form = form_without_model(shards, padded, proved_apart)
        self._pixels = None
        if shards.images:
            from packer.train.pixels import PixelMaker

            self._pixels = PixelMaker(shards, model)
            padded = padded or self._pixels.needs_padding()
        self._shard: Shard | None = shards.shard(self._rank)
        self._rows_by_step = self._shard.rows_by_step
        self._order = Order(shards, self._rows_by_step, repeat=0)

        self._chosen = _Shared(1)  # by set_epoch
        self._loaded = _Shared(3)  # the position of a state; no pass gives a row before it
        self._reading_worker = _Shared(1)  # set while a worker makes the pass
        self._ended = _Shared(1)  # set once a pass that is not one whole epoch has given its last row
        self._reached: Position | None = None  # by the pass that this process is making

        if model is not None:
            self._form = form_for(model, shards, padded)
        elif shards.shares:
            raise PackerError(
                f"{shards.place}: has rows with shared prefixes, which plain attention would run wrongly.",
                "Pass model= to ShardDataset, or balance again without --share-prefixes.",
            )

    @property
    def padded(self) -> bool:
        """Whether rows are padded batches, as asked for or because the model needs that."""
        return self._form.padded

    @property
    def epochs(self) -> int:
        """The epochs of the run, as `packer balance --epochs` planned them."""
        return self.shards.settings["epochs"]

    @property
    def steps(self) -> int:
        """The optimizer steps of all planned epochs, including those before `--from-step`."""
        return self.shards.end_step

    def set_epoch(self, epoch: int) -> None:
        """Give only this epoch from now on. Until this is called, a pass gives all that the shards hold.

        Shards with one epoch give any later one by running their steps in a new order, the same on every rank.
        """
        epoch = checked("epoch", epoch, Index)
        steps_of_epoch(self.shards, epoch)  # raises if there is no such epoch
        self._chosen.set(epoch)
        self._ended.clear()
        self._forget_progress()

    def state_dict(self, step: int | None = None) -> Json:
        """For a checkpoint: the plan, and how far the rows have been read. One rank's state serves every rank.

        `step` names the step to go on with. Pass `row.step + 1` if your loader reads ahead, as one with workers does.
        """
        order, places = self._pass()
        if step is not None:
            first, end = self.shards.first_step, self.shards.end_step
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
        return state_of(self.shards, self._epoch(), position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where the state was saved. The shards must be the same, or made from them with `--from-step`."""
        if _is_spare_worker():
            return
        self._loaded.set(*position_in(self.shards, state))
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
        return {**self.__dict__, "_shard": None}  # a spawned worker maps the file; pickling would copy it

    def _rows(self, order: Order, places: range) -> Iterator[Row]:
        """It raises at the first row, since an error in `__iter__` would end a persistent worker."""
        if self._ended.get():
            raise _second_pass(self.shards)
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
        is_one_epoch = self._epoch() is not None or self.shards.settings["epochs"] == 1
        return is_one_epoch and start.step in self.shards.epoch_starts and not start.row

    def _passes_are_epochs(self) -> bool:
        """Whether nothing tells one epoch from the next."""
        return self._epoch() is None and can_repeat(self.shards)

    def _forget_progress(self) -> None:
        self._reached = None
        self._reading_worker.clear()

    def _epoch(self) -> int | None:
        return next(iter(self._chosen.get()), None)

    def _loaded_position(self) -> Position:
        loaded = self._loaded.get()
        return Position(*loaded) if loaded else Position(0, self.shards.first_step, 0)

    def _pass(self) -> tuple[Order, range]:
        """The order of the rows, and the places in it that the next pass goes through."""
        epoch = self._epoch()
        repeat = epoch if epoch and can_repeat(self.shards) else 0
        if self._order.repeat != repeat:
            self._order = Order(self.shards, self._rows_by_step, repeat)
        steps = steps_of_epoch(self.shards, epoch)
        start = max(Position(repeat, steps.start, 0), self._loaded_position())
        end = self._order.place_of(Position(repeat, steps.stop, 0))
        return self._order, range(min(self._order.place_of(start), end), end)

    def _row(self, order: Order, place: int) -> Row:
        position = order.position_at(place)
        _, number = order.on_disk(position)
        row = self._stored_row(number)
        layout = self._layout(row).with_pixels(self._pixels.for_row(row) if self._pixels else None)
        inputs = layout.inputs()
        if self.shards.is_weighted:
            del inputs["labels"]  # so that a loop which would ignore the weights fails
        return Row(
            inputs=inputs,
            step=position.step,
            ends_step=order.position_at(place + 1).row == 0,
            trained_tokens=int(self.shards.step_trained_tokens(row)[0]),
            sample_ids=flat(row.column("sample_ids")).tolist(),
            fields={name: row.column(name)[0].as_py() for name in self.shards.kept},
            sources=self.shards.sources(row),
            step_weight=float(self.shards.step_weights(row)[0]),
            layout=layout,
        )

    def _stored_row(self, number: int) -> pa.RecordBatch:
        if self._shard is None:
            self._shard = self.shards.shard(self._rank)
        return self._shard.row(number)

    def _layout(self, row: pa.RecordBatch) -> Layout:
        def column(name: str) -> np.ndarray:
            return flat(row.column(name)).astype(np.int64)

        return Layout(
            self._form,
            self.shards.manifest["pad_id"],
            ids=column("input_ids"),
            labels=column("labels"),
            weights=self.shards.loss_weights(row),
            lengths=column("seq_lengths"),
            true_lengths=self.shards.true_lengths(row),
            shared=self.shards.shared_lengths(row).astype(np.int64),
        )


def _open(dir: PathLike) -> ShardsFolder:
    """A build stands for its training part."""
    if is_url(dir):
        remote = Remote(str(dir))
        # A build that is still being uploaded has only the manifest at its top.
        signs = remote / PARTS[0] / "shards" / MANIFEST, remote / MANIFEST
        is_build = not (remote / "shards" / MANIFEST).find() and any(sign.find() for sign in signs)
        return RemoteShards((remote / PARTS[0] if is_build else remote).url)
    root = checked("dir", dir, LocalPath).absolute()
    is_build = not (root / "shards").exists() and (root / PARTS[0] / "shards").exists()
    return ShardsFolder(root / PARTS[0] if is_build else root)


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
        "Make one pass, or call set_epoch before each. To train on after the planned epochs, "
        f"{way_to_extend(shards, shards.settings['epochs'] + 1)}.",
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
