"""The buffer between the stages of a GRPO step.

The dock is a table with a line for each experience, which is one response to one prompt. Stages fill in its columns
as they finish. A consumer, such as the reward model, draws lines whose columns are ready and that it has not had:

    index  response  reward    a draw of 2 that asks for "response" and "reward"
    0      ready     ready     gets 0 and 1, the first prompt's group;
    1      ready     ready
    2      ready               the next one gets None, until this reward is put
    3      ready     ready
"""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from packer.arguments import checked
from packer.errors import wrong_argument
from packer.options import Count, Index
from packer.rl.partition import as_lengths, get_seqlen_balanced_partitions

_LENGTH_COLUMNS = dict.fromkeys(
    ["ref_log_prob", "actor_log_prob", "reward_scores", "actor_train"], ("prompt_length", "response_length")
)


class _Consumer:
    """What one consumer has had. Each has its own random stream, so that none affects another."""

    def __init__(self, name: str, size: int, seed: int) -> None:
        self.had = np.zeros(size, bool)
        self.random = np.random.default_rng([seed, *name.encode()])
        # The rest of the last balanced split. Splitting what is left afresh could come out less even.
        self.parts: list[np.ndarray] = []

    def has_split_of(self, usable: np.ndarray, count: int) -> bool:
        """Whether the parts that are left hold just the usable lines, `count` experiences each."""
        width = usable.shape[1]
        if not self.parts or self.parts[0].shape != (count // width, width):
            return False
        return np.array_equal(np.sort(np.concatenate(self.parts), axis=0), usable)


class TransferDock:
    """Holds the experiences of one step, column by column, and hands each to every consumer once.

    Index i belongs to prompt i // n_samples_per_prompt. `length_columns` maps a consumer to the columns whose sum is
    an experience's length in its balanced draws. Safe under threads; `ray.remote(TransferDock)` makes it an actor.
    """

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        consumers: Iterable[str],
        *,
        length_columns: Mapping[str, Sequence[str]] | None = None,
        seed: int = 0,
    ) -> None:
        self._group_size = checked("n_samples_per_prompt", n_samples_per_prompt, Count)
        self._size = checked("prompts_num", prompts_num, Count) * self._group_size
        seed = checked("seed", seed, Index)
        self._consumers = {name: _Consumer(name, self._size, seed) for name in _names("consumers", consumers)}
        given = {} if length_columns is None else checked("length_columns", length_columns, dict[str, Any])
        self._length_columns = {
            name: _names(f"length_columns[{name!r}]", columns) for name, columns in (_LENGTH_COLUMNS | given).items()
        }
        self._columns: dict[str, dict[int, Any]] = {}
        self._lock = threading.Lock()

    def put_experience(self, data: Mapping[str, Iterable[Any]], indexes: Iterable[int]) -> None:
        """Store one value of each column for each index. A value that is already there is replaced."""
        places = as_lengths("indexes", indexes).tolist()
        if max(places, default=0) >= self._size:
            raise ValueError(f"Index {max(places)} is out of range: the dock holds {self._size} experiences.")
        if len(set(places)) < len(places):
            raise ValueError("indexes names an experience twice.")
        try:  # a dict, or anything like one, such as a TensorDict
            columns = {column: list(values) for column, values in data.items()}
        except (AttributeError, TypeError):
            raise wrong_argument("data", data, "a mapping from names to lists") from None
        for column, values in columns.items():
            if len(values) != len(places):
                raise ValueError(f"Column {column!r} has {len(values)} values for {len(places)} indexes.")
        with self._lock:
            for column, values in columns.items():
                self._columns.setdefault(column, {}).update(zip(places, values, strict=True))
            for name, consumer in self._consumers.items():
                if not columns.keys().isdisjoint(self._length_columns.get(name, ())):
                    consumer.parts = []

    def get_experience(
        self,
        consumer: str,
        columns: Sequence[str],
        count: int,
        *,
        get_n_samples: bool = True,
        use_batch_seqlen_balance: bool = False,
        target_seq_len: float | None = None,
    ) -> tuple[dict[str, list[Any]], list[int]] | None:
        """`count` experiences whose `columns` are ready and that `consumer` has not had, or None if there are fewer.

        Returns the values by column, and their indexes in ascending order. `get_n_samples` hands out whole groups
        only. With `use_batch_seqlen_balance`, and if `count` divides the number usable, they are split into even parts
        and one is returned. Otherwise the draw is random, and leans towards `target_seq_len` by at most 2 to 1.
        """
        state, columns, count = self._consumer(consumer), _names("columns", columns), checked("count", count, Count)
        width = self._group_size if checked("get_n_samples", get_n_samples, bool) else 1
        is_balanced = checked("use_batch_seqlen_balance", use_batch_seqlen_balance, bool)
        if count % width:
            raise ValueError(
                f"count is {count}, which is not a multiple of n_samples_per_prompt ({width}). "
                "Ask for whole groups, or pass get_n_samples=False."
            )
        if count > self._size:
            raise ValueError(f"count is {count}, but the dock holds only {self._size} experiences.")
        target = None if target_seq_len is None else checked("target_seq_len", _unwrapped(target_seq_len), float)
        if is_balanced and consumer not in self._length_columns:
            raise ValueError(f"A balanced draw needs the lengths of {consumer!r}: name its columns in length_columns.")

        with self._lock:
            # One line for each thing that can be drawn: a group, or a single experience.
            lines = np.arange(self._size).reshape(-1, width)
            is_usable = self._ready(columns) & ~state.had
            usable = lines[is_usable[lines].all(axis=1)]
            if usable.size < count:
                return None
            if is_balanced and usable.size % count == 0:
                drawn = self._balanced(state, usable, count, self._length_columns[consumer])
            else:
                drawn = self._random(state, usable, count, columns, target)
            indexes = sorted(drawn.ravel().tolist())
            state.had[indexes] = True
            return {column: [self._columns[column][index] for index in indexes] for column in columns}, indexes

    def all_consumed(self, consumer: str) -> bool:
        """Whether `consumer` has had every experience."""
        with self._lock:
            return bool(self._consumer(consumer).had.all())

    def clear(self) -> None:
        """Forget all values and who has had them, for the next step. The random streams go on."""
        with self._lock:
            self._columns = {}
            for consumer in self._consumers.values():
                consumer.had[:] = False
                consumer.parts = []

    def _consumer(self, name: str) -> _Consumer:
        if not isinstance(name, str) or name not in self._consumers:
            raise ValueError(f"{name!r} is not a consumer of this dock; these are: {', '.join(self._consumers)}.")
        return self._consumers[name]

    def _ready(self, columns: list[str]) -> np.ndarray:
        held = np.zeros(self._size, np.int64)
        for column in columns:
            held[list(self._columns.get(column, ()))] += 1
        return held == len(columns)

    def _balanced(self, state: _Consumer, usable: np.ndarray, count: int, columns: list[str]) -> np.ndarray:
        if not state.has_split_of(usable, count):
            lengths = sum(self._lengths(column, usable.ravel().tolist()) for column in columns)
            line_lengths = np.reshape(lengths, usable.shape).sum(axis=1)
            parts = get_seqlen_balanced_partitions(line_lengths, usable.size // count, equal_size=True)
            state.parts = [usable[part] for part in parts]
        return state.parts.pop(0)

    def _lengths(self, column: str, indexes: list[int]) -> np.ndarray:
        values = self._columns.get(column, {})
        if missing := [index for index in indexes if index not in values]:
            raise ValueError(
                f"A balanced draw needs column {column!r}, which index {missing[0]} lacks. "
                "Put it with the other columns, or ask for it too, so that the draw waits for it."
            )
        return as_lengths(column, [_unwrapped(values[index]) for index in indexes])

    def _random(
        self, state: _Consumer, usable: np.ndarray, count: int, columns: list[str], target: float | None
    ) -> np.ndarray:
        chances = None
        if target is not None:
            sizes = [sum(_size(self._columns[column][index]) for column in columns) for index in usable.ravel()]
            # A group counts as the mean of its members, so the target is the length of one experience either way.
            distances = np.abs(np.reshape(sizes, usable.shape).mean(axis=1) - target)
            closeness = 1 / (distances + 0.001)
            weights = 1 / (1 + np.exp(-closeness))  # from 1 on the target down to a half far from it
            chances = weights / weights.sum()
        return usable[state.random.choice(len(usable), count // usable.shape[1], replace=False, p=chances)]


def _unwrapped(length: Any) -> Any:
    """Trainers often keep a length as a tensor or a list of one number."""
    plain = length.tolist() if hasattr(length, "tolist") else length
    return plain[0] if isinstance(plain, list | tuple) and len(plain) == 1 else plain


def _size(value: Any) -> int:
    """The number of elements in a tensor, an array or a nested list; anything else counts as one."""
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    if not isinstance(value, list | tuple):
        return 1
    return len(value) if value and isinstance(value[0], int | float) else sum(map(_size, value))


def _names(argument: str, names: Iterable[str]) -> list[str]:
    listed = [] if isinstance(names, str) else checked(argument, names, list[str])
    if not listed:
        raise wrong_argument(argument, names, "a list of one or more names")
    return listed
