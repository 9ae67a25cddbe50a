"""Which rows a pass over the loader gives, in what order, and where a checkpoint goes on.

Shards with several epochs, or with the rest of a run, are read as they lie on disk, and an epoch is a stretch of them.
Shards with one whole epoch can be repeated: each later epoch then runs the same steps in an order of its own.

A position means something only in its own plan, so the state in a checkpoint names the plan.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from packer.arrays import offsets_of
from packer.errors import PackerError, UsageError, plural
from packer.model import Json
from packer.store.shards import BUILD_AGAIN, ShardsFolder, balance_commands


class Position(NamedTuple):
    """The row that comes next. A later position compares as greater."""

    repeat: int  # how often the shards have been gone through before
    step: int
    row: int  # within the step


STATE_TYPES = {"plan": str, "tokens": str, "history": str, "epoch": int | None, "steps": int}
STATE_TYPES |= dict.fromkeys(Position._fields, int)


class Pass:
    """A shard's rows of one epoch, or with None of all epochs, less those before the position `loaded`."""

    def __init__(self, shards: ShardsFolder, rows_by_step: np.ndarray, epoch: int | None, loaded: Position) -> None:
        self._shards, self._rows_by_step, self.epoch = shards, rows_by_step, epoch
        repeat, steps = epoch if epoch and _can_repeat(shards) else 0, steps_of_epoch(shards, epoch)
        self.end = Position(repeat, steps.stop, 0)
        self.start = min(max(Position(repeat, steps.start, 0), loaded), self.end)
        self.is_any_epoch = epoch is None and _can_repeat(shards)  # nothing tells one epoch from the next
        is_one_epoch = epoch is not None or shards.settings["epochs"] == 1
        self.is_whole_epoch = is_one_epoch and self.start.step in shards.epoch_starts and not self.start.row

    def __len__(self) -> int:
        return int(self._rows_by_step[self._steps()].sum()) - self.start.row

    def __iter__(self) -> Iterator[tuple[int, int, Position]]:
        """Each row's index in the shard, its step, and the position that follows it."""
        firsts, (repeat, step, first_row) = offsets_of(self._rows_by_step), self.start
        for index in self._steps():
            count = int(self._rows_by_step[index])
            for row in range(first_row, count):
                following = Position(repeat, step, row + 1) if row + 1 < count else Position(repeat, step + 1, 0)
                yield int(firsts[index]) + row, step, following
            step, first_row = step + 1, 0

    def _steps(self) -> np.ndarray:
        """The index of each in the shard."""
        order, first = np.arange(len(self._rows_by_step)), self._shards.first_step
        if self.start.repeat:
            np.random.default_rng([self._shards.settings["seed"], self.start.repeat]).shuffle(order)
        return order[self.start.step - first : self.end.step - first]


def _can_repeat(shards: ShardsFolder) -> bool:
    return shards.settings["epochs"] == 1 and not (shards.first_step or shards.phase_starts)


def steps_of_epoch(shards: ShardsFolder, epoch: int | None) -> range:
    """None stands for all that the shards hold. An epoch that was over before their first step is empty."""
    if epoch is None or _can_repeat(shards):
        return range(shards.first_step, shards.end_step)
    edges = [max(step, shards.first_step) for step in (*shards.epoch_starts, shards.end_step)]
    if epoch + 1 >= len(edges):
        raise UsageError(
            f"epoch is {epoch}, counting from 0, but the shards were planned for {plural(len(edges) - 1, 'epoch')}.",
            "Loop over `range(dataset.epochs)`. To train on when the run has finished, "
            f"{way_to_extend(shards, epoch + 1)}.",
        )
    return range(edges[epoch], edges[epoch + 1])


def way_to_extend(shards: ShardsFolder, epochs: int) -> str:
    if shards.phase_starts:  # phases run once
        return f"give the recipe more `tokens` and `from_step: {shards.end_step}`, and build it"
    return f"run `{balance_commands(shards.root, [{'dp': shards.dp, 'epochs': epochs, 'from_step': shards.end_step}])}`"


def state_of(shards: ShardsFolder, epoch: int | None, position: Position) -> Json:
    """It is the same on every rank. It is flat, since torch's distributed checkpoints need the same keys each time."""
    return {
        "plan": shards.fingerprint,
        "tokens": shards.manifest["tokens_fingerprint"],
        "history": json.dumps(shards.history),
        "epoch": epoch,
        "steps": shards.end_step,
        **position._asdict(),
    }


def position_in(shards: ShardsFolder, state: Any) -> Position:
    """Where to go on in these shards. Raises if that would train a sample twice or never."""
    types = STATE_TYPES.items()
    if not isinstance(state, Mapping) or not all(isinstance(state.get(key, ...), kind) for key, kind in types):
        raise UsageError(
            "state is not what `ShardDataset.state_dict` returns.",
            "Give the state of a StatefulDataLoader to that loader, and the dataset's own to the dataset.",
        )
    position = Position(*(state[key] for key in Position._fields))
    if state["plan"] == shards.fingerprint:
        return position
    if state["plan"] in shards.continues and (position.repeat, position.step) == (0, shards.first_step):
        return position._replace(row=0)  # a step that was begun has not changed the weights
    has_same_tokens, history = state["tokens"] == shards.manifest["tokens_fingerprint"], json.loads(state["history"])
    # Each epoch of a plan of one is whole by itself, so any other such plan can take over between two.
    if has_same_tokens and _can_repeat(shards) and history[-1]["epochs"] == 1 and position.step in (0, state["steps"]):
        return Position(position.repeat, shards.end_step if position.step else 0, 0)
    if shards.resumed.get("remixed"):
        raise PackerError(
            f"{shards.place}: goes on at step {shards.first_step} with a changed mixture, and this state is of "
            f"another plan, before step {position.step}.",
            f"Load the checkpoint of step {shards.first_step}. To go on from this one: {BUILD_AGAIN}, and then the "
            f"new recipe with `from_step: {position.step}`.",
        )
    if not has_same_tokens:
        raise PackerError(
            f"{shards.place}: was made from other tokens than the shards that this state was saved on.",
            "Name the run's own folder. To train on these shards from their start, load no state into the loader.",
        )
    raise PackerError(
        f"{shards.place}: does not continue the plan that this state was saved on, before step {position.step}. "
        "To go on would train some samples twice and others never.",
        _way_back(shards, history, position, has_ended=position.step == state["steps"]),
    )


def _way_back(shards: ShardsFolder, history: list[Json], position: Position, has_ended: bool) -> str:
    """To shards that go on from a state with this history."""
    if position.repeat:
        return (
            f"The state is from epoch {position.repeat} of shards that hold one epoch, and --from-step cannot follow "
            f"that order. Make those shards again with `{balance_commands(shards.root, history)}`. Once the epoch has "
            "ended, you can change to any shards that were made without --epochs and --from-step."
        )
    present, ran = shards.settings, history[-1]
    rest = {name: present[name] for name in ("dp", "batch_size", "max_tokens", "pad_to")}
    rest["drop_last"] = present["drop_last"] or ran["drop_last"]
    rest["epochs"] = max(present["epochs"], ran["epochs"] + has_ended)  # a run that has ended needs one more
    commands = balance_commands(shards.root, [*history, rest | {"from_step": position.step}])
    return f"Make that plan again, and then plan what it has left: `{commands}`."
