"""One rank's shard as a torch dataset."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from packer.arguments import checked
from packer.errors import PackerError, UsageError
from packer.model import Json, PathLike
from packer.options import DEFAULT_FOLDER, Count, Index
from packer.store.builds import parts_of, place_of, shards_at
from packer.store.shards import Shard, ShardsFolder, balance_commands
from packer.train.layout import Form, torch
from packer.train.models import installed, require_apart
from packer.train.order import Pass, Position, position_in, state_of, steps_of_epoch, way_to_extend
from packer.train.proof import form_for
from packer.train.rows import Row, row_of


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
        self.shards = shards = shards_at(parts_of(place_of("dir", dir))[0])
        if world_size != shards.dp:
            raise _other_world_size(shards, world_size)
        if model is None:
            self._form = _form_without_model(shards, padded, proved_apart)
        else:
            self._form = form_for(model, shards, padded, self._pixel_maker)
        _ = self._shard, self._pixel_maker  # so that what is missing shows before training starts

        self.padded: bool = self._form.padded  # as asked for, or because the model needs that
        self.epochs: int = shards.settings["epochs"]
        self.steps: int = shards.end_step  # of all epochs, including those before --from-step

        self._chosen_epoch = _shared(-1)
        self._loaded = _shared(0, shards.first_step, 0)  # the position of a state; no pass gives a row before it
        self._is_read_ahead = _shared(False)  # while a worker makes the pass
        self._has_ended = _shared(False)  # once a pass that is not one whole epoch has given its last row
        self._reached: Position | None = None  # by the pass that this process is making

    def set_epoch(self, epoch: int) -> None:
        """Give only this epoch from now on. Until this is called, a pass gives all that the shards hold.

        Shards with one epoch give any later one by running their steps in a new order, the same on every rank.
        """
        epoch = checked("epoch", epoch, Index)
        steps_of_epoch(self.shards, epoch)  # raises if there is no such epoch
        self._chosen_epoch[0] = epoch
        self._start_over()

    def state_dict(self, step: int | None = None) -> Json:
        """For a checkpoint: the plan, and how far the rows have been read. One rank's state serves every rank.

        `step` names the step to go on with. Pass `row.step + 1` if your loader reads ahead, as one with workers does.
        """
        rows = self._pass()
        if step is not None:
            first = self.shards.first_step
            if not first <= (step := checked("step", step, Index)) <= self.steps:
                raise UsageError(f"step is {step}; it must be from {first} to {self.steps}, as `row.step` counts.")
            return state_of(self.shards, rows.epoch, Position(rows.start.repeat, step, 0))
        if self._is_read_ahead and torch.utils.data.get_worker_info() is None:
            raise UsageError(
                "A DataLoader's worker reads ahead, so the dataset cannot tell which rows were trained.",
                "Call state_dict(step=row.step + 1), or use torchdata's StatefulDataLoader and save its state.",
            )
        return state_of(self.shards, rows.epoch, self._reached or max(rows.start, Position(*self._loaded.tolist())))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where the state was saved. The shards must be the same, or made from them with `--from-step`."""
        if _is_spare_worker():
            return
        self._loaded.numpy()[:] = position_in(self.shards, state)
        if self._pass().is_any_epoch and state["epoch"] is not None:  # its order is that epoch's
            self._chosen_epoch[0] = state["epoch"]
        self._start_over()

    def __len__(self) -> int:
        return len(self._pass())

    def __getitem__(self, index: int) -> Row:
        """`dataset[0]` shows the first row of the next pass, or of the shard if none is left. It changes no state."""
        if index != 0:
            raise UsageError(
                "ShardDataset is not read by index, since it could not tell which rows were trained.",
                "Iterate over it, or over DataLoader(dataset, batch_size=None) with no sampler.",
            )
        rows = self._pass() or Pass(self.shards, self._shard.rows_by_step, None, Position(0, 0, 0))
        return self._row(*next(iter(rows)))

    def __iter__(self) -> Iterator[Row]:
        if _is_spare_worker():
            return iter(())
        self._reached, self._is_read_ahead[0] = None, torch.utils.data.get_worker_info() is not None
        return self._rows(self._pass())

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker opens the files anew. Pickling would copy them."""
        return {name: value for name, value in vars(self).items() if name not in ("_shard", "_pixel_maker")}

    @cached_property
    def _shard(self) -> Shard:
        return self.shards.shard(self._rank)

    @cached_property
    def _pixel_maker(self) -> Any:
        if not self.shards.images:
            return None
        from packer.train.pixels import PixelMaker  # it needs Pillow

        return PixelMaker(self.shards)

    def _start_over(self) -> None:
        self._reached, self._is_read_ahead[0], self._has_ended[0] = None, False, False

    def _pass(self) -> Pass:
        epoch = int(self._chosen_epoch) if self._chosen_epoch >= 0 else None
        return Pass(self.shards, self._shard.rows_by_step, epoch, Position(*self._loaded.tolist()))

    def _rows(self, rows: Pass) -> Iterator[Row]:
        """It raises at the first row, since an error in `__iter__` would end a persistent worker."""
        if self._has_ended:
            raise PackerError(
                f"{self.shards.place}: a pass has given all its rows, and they were not one whole epoch. Another pass "
                "would train some samples too often.",
                "Make one pass, or call set_epoch before each. To train on after the planned epochs, "
                f"{way_to_extend(self.shards, self.epochs + 1)}.",
            )
        if rows.start == rows.end and rows.is_any_epoch:
            raise UsageError(
                "the state is from the end of a pass, and does not tell whether another epoch is to follow.",
                "Call set_epoch before each pass.",
            )
        for number, step, following in rows:
            row, self._reached = self._row(number, step, following), following
            if following == rows.end and not rows.is_whole_epoch:
                self._has_ended[0] = True
            yield row

    def _row(self, number: int, step: int, following: Position) -> Row:
        stored = self._shard.row(number)
        pixels = self._pixel_maker.for_row(stored) if self._pixel_maker else None
        return row_of(self.shards, stored, self._form, pixels, step, ends_step=following.row == 0)


def _form_without_model(shards: ShardsFolder, padded: bool, proved_apart: bool) -> Form:
    if shards.shares:
        raise PackerError(
            f"{shards.place}: has rows with shared prefixes, which plain attention would run wrongly.",
            "Pass model= to ShardDataset, or balance again without --share-prefixes.",
        )
    if shards.images and not padded:
        raise PackerError(
            f"{shards.place}: has images, and the positions of their tokens depend on the model.",
            "Pass model= to ShardDataset, or padded=True.",
        )
    if shards.is_packed and not (padded or proved_apart):
        unpack = "pass model=, so that the loader tests it, or pass padded=True"
        require_apart(shards, installed("transformers"), unpack, "proved_apart=True")
    is_paligemma = getattr(shards.architecture(), "outer_type", None) == "paligemma"
    return Form(padded, single=not shards.is_packed, causal_types=is_paligemma)


def _shared(*numbers: int) -> torch.Tensor:
    """A DataLoader's workers and the main process all see these."""
    return torch.tensor(numbers, device="cpu").share_memory_()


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


def _other_world_size(shards: ShardsFolder, world_size: int) -> PackerError:
    resume = balance_commands(shards.root, [{"dp": world_size, "from_step": "K"}])
    return PackerError(
        f"{shards.place}: was made for {shards.dp} ranks, but the world size is {world_size}.",
        f"Start {shards.dp} processes. With tensor, pipeline or context parallelism, pass the data-parallel rank and "
        f"size to ShardDataset. Or plan for {world_size}, on a local copy if this is a URL: `{resume}` resumes a run "
        f"that has finished K steps, and `{shards.command(world_size)}` starts a new one.",
    )
