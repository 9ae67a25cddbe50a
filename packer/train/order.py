"""Which rows a pass over the loader gives, in what order, and where a checkpoint goes on.

Shards with several epochs, or with the rest of a run, are read as they lie on disk, and an epoch is a stretch of them.
Shards with one whole epoch can be repeated: each later epoch then runs the same steps in an order of its own.

A position means something only in its own plan, so the state in a checkpoint names the plan.
"""

import json
from collections.abc import Mapping
from functools import cached_property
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


# Of the values of a state.
_TYPES = {
    "plan": str,
    "tokens": str,
    "history": str,
    "epoch": int | None,
    **dict.fromkeys(("steps", *Position._fields), int),
}


class Order:
    """All the rows of a shard, in the order of one repeat. A row's place is its index in that order."""

    def __init__(self, shards: ShardsFolder, rows_by_step: np.ndarray, repeat: int) -> None:
        self.repeat, self._first_step = repeat, shards.first_step
        self._seed, self._rows_by_step = shards.settings["seed"], rows_by_step

    # These grow with the plan, so they wait until a row is asked for.
    @cached_property
    def _planned(self) -> np.ndarray:
        count = len(self._rows_by_step)
        return np.random.default_rng([self._seed, self.repeat]).permutation(count) if self.repeat else np.arange(count)

    @cached_property
    def _starts(self) -> np.ndarray:
        return offsets_of(self._rows_by_step[self._planned])

    @cached_property
    def _starts_on_disk(self) -> np.ndarray:
        return offsets_of(self._rows_by_step)

    def position_at(self, place: int) -> Position:
        index = int(np.searchsorted(self._starts, place, "right")) - 1
        return Position(self.repeat, self._first_step + index, place - int(self._starts[index]))

    def place_of(self, position: Position) -> int:
        """The first place that is not before `position`."""
        if position.repeat != self.repeat:
            return 0 if position.repeat < self.repeat else int(self._starts[-1])
        return int(self._starts[position.step - self._first_step]) + position.row

    def on_disk(self, position: Position) -> tuple[int, int]:
        """The step as the shard numbers it, and the row's index in the shard."""
        planned = int(self._planned[position.step - self._first_step])
        return self._first_step + planned, int(self._starts_on_disk[planned]) + position.row


def can_repeat(shards: ShardsFolder) -> bool:
    return shards.settings["epochs"] == 1 and not (shards.first_step or shards.phase_starts)


def steps_of_epoch(shards: ShardsFolder, epoch: int | None) -> range:
    """None stands for all that the shards hold. An epoch that was over before their first step is empty."""
    if epoch is None or can_repeat(shards):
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
    if not isinstance(state, Mapping) or not all(isinstance(state.get(key, ...), _TYPES[key]) for key in _TYPES):
        raise UsageError(
            "state is not what `ShardDataset.state_dict` returns.",
            "Give the state of a StatefulDataLoader to that loader, and the dataset's own to the dataset.",
        )
    position = Position(*(state[key] for key in Position._fields))
    if state["plan"] == shards.fingerprint:
        return position
    if state["plan"] in shards.continues and (position.repeat, position.step) == (0, shards.first_step):
        return position._replace(row=0)  # a step that was begun has not changed the weights
    if _is_between_repeats(shards, state):
        return Position(position.repeat, shards.end_step if position.step else 0, 0)
    raise _refusal(shards, state, position)


def _is_between_repeats(shards: ShardsFolder, state: Mapping[str, Any]) -> bool:
    """Each epoch of a plan of one is whole by itself, so any other such plan can take over between two."""
    if state["tokens"] != shards.manifest["tokens_fingerprint"] or state["step"] not in (0, state["steps"]):
        return False
    return can_repeat(shards) and json.loads(state["history"])[-1]["epochs"] == 1


def _refusal(shards: ShardsFolder, state: Mapping[str, Any], position: Position) -> PackerError:
    if shards.resumed.get("remixed"):
        return PackerError(
            f"{shards.place}: goes on at step {shards.first_step} with a changed mixture, and this state is of "
            f"another plan, before step {position.step}.",
            f"Load the checkpoint of step {shards.first_step}. To go on from this one: {BUILD_AGAIN}, and then the "
            f"new recipe with `from_step: {position.step}`.",
        )
    if state["tokens"] != shards.manifest["tokens_fingerprint"]:
        return PackerError(
            f"{shards.place}: was made from other tokens than the shards that this state was saved on.",
            "Name the run's own folder. To train on these shards from their start, load no state into the loader.",
        )
    cause = (
        f"{shards.place}: does not continue the plan that this state was saved on, before step {position.step}. "
        "To go on would train some samples twice and others never."
    )
    history, has_ended = json.loads(state["history"]), position.step == state["steps"]
    if position.repeat:
        finish = "" if has_ended else " and finish the epoch on them"
        return PackerError(
            cause,
            f"The state is from epoch {position.repeat} of shards that hold one epoch, and --from-step cannot follow "
            f"that order. Make those shards again with `{balance_commands(shards.root, history)}`{finish}. Between "
            "two epochs you can change to any shards that were made without --epochs and --from-step.",
        )
    present, ran = shards.settings, history[-1]
    rest = {name: present[name] for name in ("dp", "batch_size", "max_tokens", "pad_to")}
    rest["drop_last"] = present["drop_last"] or ran["drop_last"]
    rest["epochs"] = max(present["epochs"], ran["epochs"] + has_ended)  # a run that has ended needs one more
    commands = balance_commands(shards.root, [*history, rest | {"from_step": position.step}])
    return PackerError(cause, f"Make that plan again, and then plan what it has left: `{commands}`.")
