"""The planner's figures, each beside its target. Speed is CPU time, as a ratio to a peer in the same run."""

import math
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.process import Line
from benchmarks.verl_peer import verl_partitions
from packer import TransferDock, get_seqlen_balanced_partitions
from packer.arrays import padded, sums_by
from packer.model import Plan
from packer.options import Planning
from packer.plan.inputs import Groups, Samples
from packer.plan.measures import costs_of, idle, shuffled_loads, step_loads
from packer.plan.planner import make_plan
from packer.plan.splitting import longest_first

DP = 8
GROUP_SIZE = 4
BASE = Planning(dp=DP, batch_size=8, hidden_size=4096)
MODES: dict[str, dict[str, Any]] = {
    "batches of 8": {"batch_size": 8},
    "batches of 8 by flops": {"batch_size": 8, "cost": "flops"},
    "packed at 4,096": {"max_tokens": 4096},
    "packed at 8,192 by flops": {"max_tokens": 8192, "cost": "flops"},
    "batches of 8 cut at 4,096": {"batch_size": 8, "max_tokens": 4096},
    "batches of 16 in groups of 4": {"batch_size": 16, "grouped": True},
}


def measure(lengths: np.ndarray) -> Iterator[Line]:
    """(What, figure, target, whether it is met), given the lengths of at least 20,000 conversations."""
    lengths = np.asarray(lengths, np.int64)
    yield _idle("Idle on 10,000 samples", lengths[:10_000], share=3, batch_size=8)
    yield _idle("Idle on 5,000 groups of 4", lengths[:20_000], share=1, batch_size=16, grouped=True)
    yield from _packing(lengths[:20_000])
    yield from _padded(lengths[:20_000])
    yield from _partitions(lengths)
    yield from _scaling(lengths)
    yield _even_draws(lengths)
    yield _concurrent_draws(lengths[:2048])


def _plan(lengths: np.ndarray, grouped: bool = False, **flags: Any) -> Plan:
    groups = Groups(np.arange(len(lengths)) // GROUP_SIZE, np.zeros(len(lengths) // GROUP_SIZE, int), str)
    return make_plan(Samples(lengths, groups if grouped else None), replace(BASE, **{"batch_size": None, **flags}))


def _timed(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def _heaviest(lengths: np.ndarray, parts: list[list[int]]) -> int:
    return max(int(lengths[part].sum()) for part in parts)


def _idle(what: str, lengths: np.ndarray, share: int, **flags: Any) -> Line:
    plans = [_plan(lengths, method=method, **flags) for method in ("best", "kk", "lpt")]
    best, kk, lpt = (idle(step_loads(plan, lengths)) for plan in plans)
    shuffled = idle(shuffled_loads(plans[0], lengths, BASE.seed))
    figure = f"{best:.4f}% (Karmarkar-Karp {kk:.3f}%, LPT {lpt:.2f}%, shuffle {shuffled:.1f}%)"
    return what, figure, f"at most {'' if share == 1 else f'1/{share} of '}Karmarkar-Karp's", best <= kk / share


def _best_fit_rows(lengths: list[int], max_tokens: int) -> int:
    """Each sample, longest first, goes into the fullest row that can take it."""
    spaces: list[int] = []
    for length in sorted(lengths, reverse=True):
        at = bisect_left(spaces, length)
        insort(spaces, (spaces.pop(at) if at < len(spaces) else max_tokens) - length)
    return len(spaces)


def _packing(lengths: np.ndarray, pad_to: int = 1) -> Iterator[Line]:
    for max_tokens, percent in (4096, 0.5), (8192, 0.1):
        bound = math.ceil(lengths.sum() / max_tokens)
        over = _plan(lengths, max_tokens=max_tokens, pad_to=pad_to).row_sizes.size - bound
        peer = _best_fit_rows(lengths.tolist(), max_tokens) - bound
        yield (
            f"Rows above the lower bound at {max_tokens:,} tokens",
            f"{over / bound:.2%}, {over} rows (best-fit decreasing {peer / bound:.2%})",
            f"at most {percent}%, or one step",
            over <= max(DP, bound * percent / 100),
        )
    flops = costs_of(lengths, "flops", BASE.hidden_size)
    plans = (_plan(lengths, max_tokens=8192, cost=cost, pad_to=pad_to) for cost in ("flops", "tokens"))
    ours, peer_idle = (idle(step_loads(plan, flops)) for plan in plans)
    yield "Idle in flops, packed at 8,192", f"{ours:.3f}% (by tokens {peer_idle:.2f}%)", "at most 0.5%", ours <= 0.5


def _padded(lengths: np.ndarray) -> Iterator[Line]:
    """All figures count the padding."""
    for pad_to in 16, 128:
        counted = padded(lengths, pad_to)
        for what, figure, target, is_met in _padded_idle(counted[:10_000], pad_to), *_packing(counted, pad_to):
            yield f"{what}, padded to {pad_to}", figure, target, is_met


def _padded_idle(lengths: np.ndarray, pad_to: int) -> Line:
    """A load is a multiple of `pad_to`, so no split has a heaviest rank under the mean rounded up to one."""
    loads = step_loads(_plan(lengths, batch_size=8, pad_to=pad_to), lengths)
    least = 100 * (padded(loads.sum(axis=1), DP * pad_to).sum() / loads.sum() - 1)
    figure = f"{idle(loads):.4f}% (no split of these steps has under {least:.4f}%)"
    return "Idle on 10,000 samples", figure, "at most 0.01 points over that", idle(loads) <= least + 0.01


def _partitions(lengths: np.ndarray) -> Iterator[Line]:
    random, verl = np.random.default_rng(0), verl_partitions()
    margins = []
    for trial in range(600):
        count = int(random.choice([2, 3, 8, 16, 64]))
        some = random.choice(lengths, count * int(random.integers(1, 17)))
        some = costs_of(some, "flops" if trial % 3 == 0 else "tokens", BASE.hidden_size)
        ours, theirs = (split(some.tolist(), count, trial % 2 == 0) for split in (get_seqlen_balanced_partitions, verl))
        margins.append(_heaviest(some, ours) - _heaviest(some, theirs))
    heavier, lighter = sum(margin > 0 for margin in margins), sum(margin < 0 for margin in margins)
    yield "Heaviest part against verl's, 600 inputs", f"{heavier} heavier, {lighter} lighter", "0 heavier", not heavier

    many = random.choice(lengths, 100_000)
    for count, equal_size in (8, True), (8, False), (500, True):
        our_time, ours = _timed(partial(get_seqlen_balanced_partitions, many.tolist(), count, equal_size), 3)
        their_time, theirs = _timed(partial(verl, many.tolist(), count, equal_size), 2)
        yield (
            f"100,000 lengths into {count} parts, equal_size={equal_size}",
            f"{their_time / our_time:.0f} times as fast as verl ({our_time:.3f} s)",
            "at least 5 times, and no heavier",
            their_time >= 5 * our_time and _heaviest(many, ours) <= _heaviest(many, theirs),
        )


def _scaling(lengths: np.ndarray) -> Iterator[Line]:
    million = np.random.default_rng(0).choice(lengths, 1_000_000)
    n_log_n = 4 * math.log(1_000_000) / math.log(250_000)
    for dp in 8, 512:
        for mode, flags in MODES.items():
            quarter, _ = _timed(partial(_plan, million[:250_000], dp=dp, **flags), 1)
            whole, _ = _timed(partial(_plan, million, dp=dp, **flags), 1)
            yield (
                f"A million samples, {dp} ranks, {mode}",
                f"{whole:.1f} s, {whole / quarter:.1f} times the time of a quarter million",
                f"under 20 s, and at most 1.5 times n log n ({n_log_n:.1f})",
                whole < 20 and whole / quarter <= 1.5 * n_log_n,
            )


def _dock(lengths: np.ndarray) -> TransferDock:
    dock = TransferDock(len(lengths) // GROUP_SIZE, GROUP_SIZE, ["actor_train", "ref_log_prob"])
    dock.put_experience({"prompt_length": lengths // 4, "response_length": lengths - lengths // 4}, range(len(lengths)))
    return dock


def _draws(dock: TransferDock, consumer: str, count: int) -> list[list[int]]:
    draws = []
    while got := dock.get_experience(consumer, ["response_length"], count, use_batch_seqlen_balance=True):
        draws.append(got[1])
    return draws


def _even_draws(lengths: np.ndarray) -> Line:
    ours, peer = [], []
    for step in lengths[:12_800].reshape(50, 256):
        ours.append([step[draw].sum() for draw in _draws(_dock(step), "actor_train", 32)])
        groups = step.reshape(-1, GROUP_SIZE).sum(axis=1)
        peer.append(sums_by(np.array(longest_first(groups.tolist(), DP, 32 // GROUP_SIZE)), groups, DP))
    worse = int(((np.max(ours, axis=1) > np.max(peer, axis=1)) | (np.ptp(ours, axis=1) > np.ptp(peer, axis=1))).sum())
    figure = f"idle {idle(np.array(ours)):.3f}% (LPT {idle(np.array(peer)):.2f}%), less even in {worse} of 50 steps"
    return "Eight successive draws from the dock", figure, "at least as even as LPT", not worse


def _concurrent_draws(lengths: np.ndarray) -> Line:
    with ThreadPoolExecutor(16) as pool:
        threads = list(pool.map(partial(_draws, _dock(lengths), count=8), ["actor_train", "ref_log_prob"] * 8))
    once = 0
    for consumer in threads[::2], threads[1::2]:
        once += int((np.bincount([index for draws in consumer for draw in draws for index in draw]) == 1).sum())
    figure = f"{once:,} of {2 * len(lengths):,} handed out exactly once"
    return "Two consumers of 8 threads each", figure, "all", once == 2 * len(lengths)
