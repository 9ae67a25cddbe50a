"""Even out the ranks' totals over all steps.

It makes no difference to a step which rank runs which of its parts, so that comes first. Two steps have the loads
9 7 and 8 6. In that order the totals are 17 and 13; if the ranks change seats in the second step, both are 15.
What seating leaves is closed by swapping items, which may make a step a little less even.

`seats[step, rank]` is the part that the rank runs in that step.
"""

import numpy as np

from packer.options import MAX_IDLE_PERCENT, Planning
from packer.plan.measures import costs_of, default_max_spread, idle
from packer.plan.swaps import Board, opponents

_ROUNDS = 400
_PATIENCE = 32
_PARTS_A_ROUND = 2048
_FEWEST_STEPS_A_ROUND = 16


def assign_ranks(board: Board, settings: Planning, ceilings: np.ndarray) -> np.ndarray:
    """The part of each item, with the parts of every step seated so that the totals are even.

    Even steps come first. A part may rise to its step's ceiling only if the totals then come out equal, and over it
    only if the plan would otherwise fail `packer check`. A ceiling of 0 keeps a step's parts as they are.
    """
    loads = board.loads.reshape(-1, settings.dp)  # a view, which follows the swaps
    seats, one_token = _first_seats(loads), int(costs_of([settings.pad_to], settings.cost, settings.hidden_size)[0])

    def seated() -> np.ndarray:
        return np.argsort(seats.ravel())[board.parts()]

    if settings.method != "best" or len(seats) == 1:
        return seated()
    is_packed, everything = settings.batch_size is None, int(loads.sum())
    spread = _even_out(board, seats, np.minimum(ceilings, loads.max(axis=1)), one_token, is_packed)
    with_no_rise = seated()
    aims = [(ceilings, one_token, MAX_IDLE_PERCENT if idle(loads) <= MAX_IDLE_PERCENT else np.inf)]
    if settings.cost == "tokens":  # the check limits no other spread
        highest = min(settings.max_tokens or everything, everything) if is_packed else everything
        passing = max(one_token, default_max_spread(everything, settings.dp))
        aims.append((np.where(ceilings, highest, 0), passing, MAX_IDLE_PERCENT))
    for risen, goal, max_idle in aims:
        if spread > goal and _even_out(board, seats, risen, goal, is_packed) <= goal and idle(loads) <= max_idle:
            return seated()
    return with_no_rise


def _first_seats(loads: np.ndarray) -> np.ndarray:
    """The most uneven steps go first, and each gives its heaviest part to the rank that is lightest so far."""
    steps, dp = loads.shape
    seats = np.argsort(-loads, axis=1, kind="stable") + np.arange(steps)[:, None] * dp
    sorted_loads, ranges, totals = loads.ravel()[seats], np.ptp(loads, axis=1), np.zeros(dp, np.int64)
    for step in np.argsort(-ranges, kind="stable")[: np.count_nonzero(ranges)].tolist():
        light_first = totals.argsort(kind="stable")
        seats[step][light_first] = seats[step].copy()
        totals[light_first] += sorted_loads[step]
    return seats


def _even_out(board: Board, seats: np.ndarray, ceilings: np.ndarray, goal: int, across_steps: bool) -> int:
    """Bring the spread down to `goal`, in place, with no part rising over its step's ceiling. Returns the spread.

    In each round, heavy ranks are paired with light ones. Each pair trades in a few steps: by turns seats, one item
    and two. With `across_steps`, some items come from another step.
    """
    (steps, dp), loads, random = seats.shape, board.loads, np.random.default_rng(0)
    totals = loads[seats].sum(axis=0)
    steps_a_round = min(steps, max(_FEWEST_STEPS_A_ROUND, _PARTS_A_ROUND // dp))
    # In a long plan, few steps have a part far under their ceiling, and a draw from all would miss them.
    slackest = np.argsort(loads[seats].min(axis=1) - ceilings, kind="stable")[: 2 * steps_a_round]
    closest, stalled = np.inf, 0
    for turn in range(_ROUNDS):
        if np.ptp(totals) <= goal or stalled == min(_PATIENCE, steps * dp):
            break
        ranks = np.argsort(-totals, kind="stable")[opponents(dp, random.choice([0, turn]))]
        drawn = random.choice(slackest if turn % 2 else steps, (steps_a_round, 1), replace=False)
        gaps, pairs = totals[ranks[0]] - totals[ranks[1]], seats[drawn, ranks[:, None]]
        moved = loads[pairs[0]] - loads[pairs[1]]  # for each step (line) and pair of ranks (column)
        if size := turn % 3:
            if across_steps and turn % 4 == 3:
                pairs[0] = np.roll(pairs[0], 1, axis=0)
            most = np.minimum(gaps, 2 * (ceilings[drawn] - loads[pairs[1]]) - 1)
            slots, moved = board.find(pairs.reshape(2, -1), most.ravel(), size)
            moved = moved.reshape(most.shape)
            moved *= loads[pairs[1]] + moved <= ceilings[drawn]
        is_made = _closing(moved, gaps)
        if size:
            board.swap(slots[:, is_made.ravel()])
        else:
            seats[drawn, ranks[:, None]] = np.where(is_made, pairs[::-1], pairs)
        totals[ranks] += np.outer([-1, 1], (moved * is_made).sum(axis=0))

        distance = np.abs(totals - totals.sum() // dp).sum()
        closest, stalled = (distance, 0) if distance < 0.99 * closest else (closest, stalled + 1)
    return int(np.ptp(totals))


def _closing(moved: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Of each pair's trades, as many as stay within half its gap, or else the one that comes closest to that."""
    is_useful = (moved > 0) & (moved <= gaps)  # one that only mirrors the gap opens other trades
    is_made = is_useful & (2 * (moved * is_useful).cumsum(axis=0) <= gaps)
    closest = np.where(is_useful, np.abs(2 * moved - gaps), gaps + 1).argmin(axis=0), np.arange(len(gaps))
    is_made[closest] |= is_useful[closest] & ~is_made.any(axis=0)
    return is_made
