"""How good a plan is. Ranks wait for each other at every step, so even totals are not enough:

    loads    rank 0  rank 1
    step 0        6       8
    step 1       10       6
    total        16      14

Here the spread is 16 - 14 = 2. The steps take 8 + 10 where even ones would take 7 + 8, so the idle is 20%.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from packer.arrays import divide_up, offsets_of, padded, slices_of, sums_by
from packer.errors import PackerError, plural
from packer.model import Json, Plan
from packer.options import MAX_IDLE_PERCENT, MAX_SPREAD_PERCENT, Cost

# Twice a total, with a sign, still fits in 64 bits.
MAX_TOTAL_COST = 2**61
# For the flops that are shown beside the tokens, where nothing gives the model's own.
ASSUMED_HIDDEN_SIZE = 4096


def costs_of(
    lengths: ArrayLike, cost: Cost, hidden_size: int | None, image_work: np.ndarray | None = None
) -> np.ndarray:
    """What each sample costs: its length L, or 6 * H * L + L * L. `image_work` adds to the L that is not squared."""
    if image_work is not None:
        a_token = 1 if cost == "tokens" else 6 * (hidden_size or ASSUMED_HIDDEN_SIZE)
        return costs_of(lengths, cost, hidden_size) + a_token * image_work
    lengths = np.asarray(lengths, np.int64)
    if cost == "tokens":
        return lengths
    hidden_size, squares = hidden_size or ASSUMED_HIDDEN_SIZE, np.einsum("i,i", lengths, lengths, dtype=float)
    if 6 * hidden_size * max(1, int(lengths.sum())) + int(squares) > MAX_TOTAL_COST:
        raise PackerError(
            f"With a hidden size of {hidden_size:,}, the flops of these samples do not fit in 64 bits.",
            "Check --hidden-size.",
        )
    return lengths * (6 * hidden_size + lengths)


def heaviest_parts(parts: np.ndarray, costs: np.ndarray, dp: int) -> np.ndarray:
    """The load of the heaviest part of each step."""
    return sums_by(parts, costs, int(parts.max()) + 1).reshape(-1, dp).max(axis=1)


def count_steps(plan: Plan) -> int:
    return int(plan.row_steps.max(initial=-1)) + 1


def shards_of(plan: Plan) -> Iterator[Plan]:
    """Each rank's rows, as a plan for one rank."""
    for own, sizes in zip(slices_of(plan.row_sizes.sum(axis=1)), plan.row_sizes, strict=True):
        shared = None if plan.shared is None else plan.shared[own]
        yield Plan(plan.samples[own], sizes[None], plan.row_steps, {}, plan.has_pairs, shared)


def phase_starts(plan: Plan, phases: np.ndarray | None, first_step: int) -> list[int]:
    """The first step of each phase. One that has no step starts where the next does."""
    if phases is None:
        return []
    latest = np.zeros(count_steps(plan), np.int64)
    np.maximum.at(latest, plan.parts() // len(plan.row_sizes), phases[plan.samples])
    return (first_step + np.searchsorted(np.maximum.accumulate(latest), np.arange(phases.max() + 1))).tolist()


def saved_costs(plan: Plan, cost: Cost, hidden_size: int | None) -> np.ndarray | None:
    """For each of the plan's samples, the cost of the prefix that it does not compute."""
    return None if plan.shared is None else costs_of(plan.shared, cost, hidden_size)


def row_loads(plan: Plan, costs: np.ndarray, saved: np.ndarray | None = None) -> np.ndarray:
    """The cost of each row, with shape (dp, rows)."""
    loads = np.zeros(plan.row_sizes.shape, np.result_type(costs, np.int64))
    for rank, shard in enumerate(slices_of(plan.row_sizes.sum(axis=1))):
        own = costs[plan.samples[shard]] if saved is None else costs[plan.samples[shard]] - saved[shard]
        np.add.reduceat(own, offsets_of(plan.row_sizes[rank])[:-1], out=loads[rank])
    return loads


def step_loads(plan: Plan, costs: np.ndarray, saved: np.ndarray | None = None) -> np.ndarray:
    """The cost that each rank bears in each step, with shape (steps, dp)."""
    loads, steps = row_loads(plan, costs, saved), count_steps(plan)
    if steps < len(plan.row_steps):
        loads = np.add.reduceat(loads, np.searchsorted(plan.row_steps, np.arange(steps)), axis=1)
    return loads.T


def shuffled_loads(plan: Plan, costs: np.ndarray, seed: int) -> np.ndarray:
    """The loads of a plain shuffle: the same samples, dealt in turn to the same number of steps and ranks."""
    dp, steps = len(plan.row_sizes), count_steps(plan)
    shuffled = _shuffled(plan, costs, seed)
    rounds, rest = divmod(len(shuffled), steps * dp)
    loads = shuffled[: len(shuffled) - rest].reshape(rounds, steps * dp).sum(axis=0)
    loads[:rest] += shuffled[len(shuffled) - rest :]
    return loads.reshape(steps, dp)


def filled_loads(plan: Plan, lengths: np.ndarray, costs: np.ndarray, max_tokens: int, seed: int) -> np.ndarray:
    """The loads of "shuffle, then fill rows": a row ends when the next sample does not fit, and ranks take turns.

    A last step with too few rows for all ranks is left out, as a data loader would, unless it is the only one.
    """
    starts = np.fromiter(_row_starts(offsets_of(_shuffled(plan, lengths, seed)), max_tokens), np.int64)
    rows = np.add.reduceat(_shuffled(plan, costs, seed), starts)
    dp = len(plan.row_sizes)
    steps = max(len(rows) // dp, 1)
    return np.append(rows, np.zeros(dp, np.int64))[: steps * dp].reshape(steps, dp)


def _row_starts(offsets: np.ndarray, max_tokens: int) -> Iterator[int]:
    edges, start = offsets.data, 0  # a memoryview gives plain ints, which bisect compares fast
    while start < len(edges) - 1:
        yield start
        reach = min(len(edges), start + max_tokens + 1)  # a sample has at least one token
        start = bisect_right(edges, edges[start] + max_tokens, start + 2, reach) - 1


def baseline_loads(plan: Plan, lengths: np.ndarray, costs: np.ndarray, settings: Json) -> np.ndarray:
    """What a trainer would do without packer. Where a rank has one row a step, a plain shuffle would break the cap."""
    if settings["batch_size"] is None:
        return filled_loads(plan, lengths, costs, settings["max_tokens"], settings["seed"])
    return shuffled_loads(plan, costs, settings["seed"])


def _shuffled(plan: Plan, values: np.ndarray, seed: int) -> np.ndarray:
    shuffled = _unparted(plan, values)
    np.random.default_rng(seed).shuffle(shuffled)
    return shuffled


def _unparted(plan: Plan, values: np.ndarray) -> np.ndarray:
    """The value of each planned sample, or of each pair, by id, and once for each epoch."""
    if plan.has_pairs:
        firsts = np.sort(plan.samples[::2])
        return values[firsts] + values[firsts + 1]
    return values[np.sort(plan.samples)]


def idle(loads: np.ndarray) -> float:
    """In percent: the sum over steps of the heaviest rank, divided by the sum of the mean rank, minus 1."""
    working = int(loads.sum())
    working_or_waiting = int(loads.max(axis=1).sum()) * loads.shape[1]
    return 100 * (working_or_waiting - working) / working if working else 0.0


def default_max_spread(all_loads: int, dp: int) -> int:
    """What `packer check` allows: a share of the mean rank's total."""
    return all_loads * MAX_SPREAD_PERCENT // (100 * dp)


def fewest_rows(lengths: np.ndarray, max_tokens: int) -> int:
    """A lower bound: the rows must hold every token, and no two samples over half a row can share one."""
    by_tokens = divide_up(int(lengths.sum(dtype=np.int64)), max_tokens)
    by_halves = int((lengths > max_tokens // 2).sum())
    return max(by_tokens, by_halves)


def figures_of(plan: Plan, true_lengths: np.ndarray, settings: Json, image_work: np.ndarray | None = None) -> Json:
    """What balance, check and report say of a plan. `settings` are the shards'. Tokens are those computed."""
    lengths = padded(true_lengths, settings["pad_to"])
    rank_tokens, rows = row_loads(plan, lengths, plan.shared).sum(axis=1), plan.row_sizes.size
    tokens, saved = int(rank_tokens.sum()), 0 if plan.shared is None else int(plan.shared.sum())
    idles, shuffled_idles = {}, {}
    for cost in get_args(Cost):
        costs = costs_of(lengths, cost, settings["hidden_size"], image_work)
        idles[cost] = idle(step_loads(plan, costs, saved_costs(plan, cost, settings["hidden_size"])))
        shuffled_idles[cost] = idle(baseline_loads(plan, lengths, costs, settings))
    figures = {
        "samples": len(plan.samples),
        "dropped": {reason: len(ids) for reason, ids in plan.dropped.items()},
        "tokens": tokens,
        "padding": tokens + saved - int(true_lengths[plan.samples].sum()),
        "steps": count_steps(plan),
        "rows": rows,
        "rank_tokens": rank_tokens.tolist(),
        "spread": int(np.ptp(rank_tokens)),
        "idle_percent": idles,
        "baseline": "shuffle, then fill rows" if settings["batch_size"] is None else "a plain shuffle",
        "shuffled_idle_percent": shuffled_idles,
    }
    if image_work is not None:
        figures["image_work"] = int(image_work[plan.samples].sum())
    if plan.shared is not None:
        figures |= {"saved_tokens": saved, "saved_percent": 100 * saved / (tokens + saved)}
    if max_tokens := settings["max_tokens"]:
        fewest = divide_up(tokens, max_tokens) if saved else fewest_rows(_unparted(plan, lengths), max_tokens)
        figures["fill_percent"] = 100 * tokens / (rows * max_tokens)
        figures["fewest_rows"] = fewest
        figures["rows_above_bound_percent"] = 100 * (rows - fewest) / fewest
    return figures


class Limits(NamedTuple):
    """What `packer check` allows, as the user gave it. None stands for the default."""

    max_spread: int | None = None
    max_idle: float | None = None

    def applied_to(self, figures: Json, settings: Json) -> Json:
        max_spread = self.max_spread
        if max_spread is None and settings["cost"] == "tokens" and "image_work" not in figures:
            max_spread = default_max_spread(figures["tokens"], settings["dp"])
        return {"max_spread": max_spread, "max_idle": MAX_IDLE_PERCENT if self.max_idle is None else self.max_idle}

    def breaches(self, figures: Json, settings: Json) -> dict[str, str]:
        """What is over its limit, by the name of check's rule."""
        limits, cost = self.applied_to(figures, settings), settings["cost"]
        spread, idle = figures["spread"], figures["idle_percent"][cost]
        found = {}
        if limits["max_spread"] is not None and spread > limits["max_spread"]:
            found["max_spread"] = f"the spread is {plural(spread, 'token')}, over {limits['max_spread']:,}"
        if idle > limits["max_idle"]:
            found["max_idle"] = f"the idle in {cost} is {idle:.3g}%, over {limits['max_idle']:g}%"
        return found
