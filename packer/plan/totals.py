"""Even out the ranks' totals over all steps."""

from typing import NamedTuple

import numpy as np

from packer.choices import MAX_IDLE_PERCENT, MAX_SPREAD_PERCENT
from packer.plan.measures import idle
from packer.plan.swaps import Board, nearest, opponents

_ROUNDS = 400
_PATIENCE = 32
# Parts looked at in one round.
_TRIALS = 2048


class Leeway(NamedTuple):
    """How heavy swaps may make a part of each step, for the sake of the totals. 0 keeps a step's parts as they are."""

    to_equalize: np.ndarray
    """If that brings the totals to within `token_cost` of each other."""
    to_pass: np.ndarray
    """If the plan would otherwise fail `packer check`, and then passes."""
    token_cost: int
    across_steps: bool


def assign_ranks(board: Board, dp: int, leeway: Leeway | None) -> np.ndarray:
    """The part of each item, with the parts of every step seated so that the totals are even.

    With `leeway`, items are swapped too. Even steps come first: a step's heaviest load rises only as `leeway` says.
    """
    loads = board.loads.reshape(-1, dp)
    seats = _seat(loads)

    def seated() -> np.ndarray:
        return np.argsort(seats.ravel(), kind="stable")[board.parts()]

    if leeway is None or len(seats) == 1:
        return seated()
    heaviest = loads.max(axis=1)
    left = _even_out(board, seats, np.minimum(leeway.to_equalize, heaviest), leeway.across_steps, leeway.token_cost)
    parts = seated()
    passing = max(leeway.token_cost, int(loads.sum()) * MAX_SPREAD_PERCENT // (100 * dp))
    # A plan that is within the limit on idle stays within it.
    most_idle = MAX_IDLE_PERCENT if idle(loads) <= MAX_IDLE_PERCENT else np.inf
    aims = (leeway.to_equalize, leeway.token_cost, most_idle), (leeway.to_pass, passing, MAX_IDLE_PERCENT)
    for ceilings, goal, allowed in aims:
        # Small rises first, until they would be ample.
        rise = max(1, (left - goal) // (4 * len(seats)))
        while left > goal:
            reached = _even_out(board, seats, np.minimum(ceilings, heaviest + rise), leeway.across_steps, goal)
            if reached <= goal and idle(loads) <= allowed:
                return seated()
            if reached <= goal or rise > 2 * left or (ceilings <= heaviest + rise).all():
                break
            rise *= 4
    return parts


def _seat(loads: np.ndarray) -> np.ndarray:
    """Which part each rank runs in each step. The most uneven steps go first, heaviest part to lightest rank."""
    steps, dp = loads.shape
    heavy_first = np.argsort(-loads, axis=1, kind="stable") + np.arange(steps)[:, None] * dp
    sorted_loads = loads.ravel()[heavy_first]
    ranges = np.ptp(loads, axis=1)
    seats = heavy_first.copy()
    totals = np.zeros(dp, np.int64)
    for step in np.argsort(-ranges, kind="stable")[: np.count_nonzero(ranges)].tolist():
        ranks = totals.argsort(kind="stable")
        seats[step][ranks] = heavy_first[step]
        totals[ranks] += sorted_loads[step]
    return seats


def _even_out(board: Board, seats: np.ndarray, ceilings: np.ndarray, across_steps: bool, goal: int) -> int:
    """Bring the spread down to `goal`, in place, with no part rising over its step's ceiling. Returns the spread."""
    steps, dp = seats.shape
    random = np.random.default_rng(0)
    totals = board.loads[seats].sum(axis=0)
    count = min(steps, max(16, _TRIALS // dp))
    # In a long plan, few steps have room under their ceiling, and a random draw would miss them.
    roomiest = np.argsort(board.loads[seats].min(axis=1) - ceilings, kind="stable")[: 2 * count]
    closest, stalled = np.inf, 0
    for turn in range(_ROUNDS):
        if np.ptp(totals) <= goal or stalled == min(_PATIENCE, steps * dp):
            break
        order = np.argsort(-totals, kind="stable")
        heavy, light = (order[places] for places in opponents(dp, turn // 2))
        gaps = totals[heavy] - totals[light]
        some = random.choice(roomiest if random.random() < 0.5 else steps, count, replace=False)
        if turn % 2:
            sources = random.choice(steps, count, replace=False) if across_steps and turn % 4 == 3 else some
            moved = _trade_items(board, seats[sources][:, heavy].T, seats[some][:, light].T, ceilings[some], gaps)
        else:
            moved = _trade_parts(board.loads, seats, some, heavy, light, gaps)
        totals[heavy] -= moved
        totals[light] += moved
        distance = np.abs(totals - totals.sum() // dp).sum()
        closest, stalled = (distance, 0) if distance < 0.99 * closest else (closest, stalled + 1)
    return int(np.ptp(totals))


def _trade_parts(
    loads: np.ndarray, seats: np.ndarray, some: np.ndarray, heavy: np.ndarray, light: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """Let each pair of ranks change seats in up to two of `some` steps. Returns the cost that each pair moved."""
    differences = (loads[seats[some][:, heavy]] - loads[seats[some][:, light]]).T
    half = (len(some) + 1) // 2
    # One step from each half; the zeros that pad a half stand for no step.
    options = np.zeros((len(gaps), 2, half + 1), np.int64)
    options[:, 0, :half], options[:, 1, : len(some) - half] = differences[:, :half], differences[:, half:]
    i, j = nearest(2 * options[:, 0], gaps[:, None] - 2 * options[:, 1])
    moved = options[np.arange(len(gaps)), 0, i] + options[np.arange(len(gaps)), 1, j]
    # A trade that only mirrors the gap is taken too: it opens other trades.
    useful = (moved >= 0) & (moved <= gaps)
    for picked, real in (i, i < half), (half + j, half + j < len(some)):
        pairs = useful & real
        ours, theirs = (some[picked[pairs]], heavy[pairs]), (some[picked[pairs]], light[pairs])
        seats[ours], seats[theirs] = seats[theirs], seats[ours]
    return moved * useful


def _trade_items(
    board: Board, givers: np.ndarray, takers: np.ndarray, ceilings: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """Swap items in the steps (columns) of each pair of ranks (lines). Returns the cost that each pair moved."""
    most = np.minimum(gaps[:, None], ceilings - board.loads[takers])
    swaps = board.find(givers.ravel(), takers.ravel(), most.ravel())
    moved = swaps.moved.reshape(most.shape)
    # As many swaps as stay within half the gap, or else the one that comes closest to it.
    chosen = (moved > 0) & (2 * moved.cumsum(axis=1) <= gaps[:, None])
    closest = np.where(moved > 0, np.abs(2 * moved - gaps[:, None]), gaps[:, None] + 1).argmin(axis=1)
    alone = np.flatnonzero(~chosen.any(axis=1))
    chosen[alone, closest[alone]] = moved[alone, closest[alone]] > 0
    board.apply(swaps, chosen.ravel())
    return (moved * chosen).sum(axis=1)
