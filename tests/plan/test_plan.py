"""The promises under "Steps, ranks and rows", in every mode. `plan_of` checks the first two on every plan it makes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packer.errors import PackerError, UsageError
from packer.model import Plan
from packer.options import Planning
from packer.plan import planner
from packer.plan.inputs import Epoch, Samples
from packer.plan.measures import costs_of, fewest_rows, idle, shuffled_loads, step_loads
from packer.plan.planner import make_plan

DEFAULTS = Planning(dp=8, batch_size=8, hidden_size=576)
MODES = [{"batch_size": 8}, {"max_tokens": 4096}, {"batch_size": 8, "max_tokens": 4096}]


def chat_lengths(count, seed=0):
    """Like conversations cut at whole turns: many near the limit of 2,048, and the rest spread from 400 up."""
    random = np.random.default_rng(seed)
    return np.where(random.random(count) < 0.4, random.integers(1600, 2049, count), random.integers(400, 1600, count))


def rows_of(plan):
    """For each rank, the sample ids of each of its rows."""
    samples = iter(plan.samples.tolist())
    return [[[next(samples) for _ in range(size)] for size in sizes] for sizes in plan.row_sizes.tolist()]


def parts_of(plan):
    """The sample ids of each (step, rank)."""
    parts = {}
    for rank, rows in enumerate(rows_of(plan)):
        for step, row in zip(plan.row_steps.tolist(), rows, strict=True):
            parts.setdefault((step, rank), []).extend(row)
    return parts


def steps_of(plan):
    steps = [set() for _ in range(plan.row_steps[-1] + 1)]
    for (step, _), samples in parts_of(plan).items():
        steps[step].update(samples)
    return steps


def plan_of(lengths, groups=None, **flags):
    asked = replace(DEFAULTS, **{"batch_size": None, **flags})
    plan = make_plan(Samples(np.array(lengths), groups), asked)

    dropped = [sample for samples in plan.dropped.values() for sample in samples.tolist()]
    assert sorted(plan.samples.tolist() + dropped) == list(range(len(lengths)))
    assert all(len(samples) for samples in plan.dropped.values())
    assert asked.drop_last or "last" not in plan.dropped
    assert plan.row_sizes.shape == (asked.dp, len(plan.row_steps))
    assert plan.row_sizes.min() >= 1
    assert plan.row_steps[0] == 0 and set(np.diff(plan.row_steps).tolist()) <= {0, 1}
    if asked.max_tokens:
        assert max(sum(lengths[n] for n in row) for rows in rows_of(plan) for row in rows) <= asked.max_tokens
    if asked.batch_size:
        for (step, _), samples in parts_of(plan).items():
            may_be_short = step >= plan.row_steps[-1] - 1 and not asked.drop_last
            assert len(samples) <= asked.batch_size if may_be_short else len(samples) == asked.batch_size
    if not (asked.batch_size and asked.max_tokens):
        assert plan.row_steps[-1] == len(plan.row_steps) - 1
    return plan


def spread(loads):
    return np.ptp(loads.sum(axis=0))


def loads_of(lengths, **flags):
    return step_loads(plan_of(lengths, **flags), costs_of(lengths, flags.get("cost", "tokens"), DEFAULTS.hidden_size))


any_flags = st.fixed_dictionaries(
    {
        "dp": st.integers(1, 6),
        "cost": st.sampled_from(["tokens", "flops"]),
        "method": st.sampled_from(["best", "best", "kk", "lpt"]),
        "seed": st.integers(0, 99),
        "drop_last": st.booleans(),
    }
)
any_caps = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(1, 30)}, optional={"max_tokens": st.integers(50, 200)}),
    st.fixed_dictionaries({"max_tokens": st.integers(50, 900)}),
)
any_lengths = st.builds(
    lambda count, low, high, seed: np.random.default_rng(seed).integers(min(low, high), max(low, high) + 1, count),
    st.integers(1, 150),
    st.integers(1, 50),
    st.integers(1, 50),
    st.integers(0, 99),
)


@settings(max_examples=300)
@given(any_lengths, any_flags, any_caps)
def test_a_plan_keeps_the_promises_or_the_error_names_a_flag(lengths, flags, caps):
    try:
        plan = plan_of(lengths, **flags, **caps)
    except PackerError as error:
        assert "--dp" in error.args[1]
        # With --batch-size alone, room for two samples a rank is always enough.
        assert len(lengths) < flags["dp"] or flags["drop_last"] or "max_tokens" in caps or caps["batch_size"] == 1
    else:
        again = plan_of(lengths, **flags, **caps)
        assert rows_of(again) == rows_of(plan)


@given(any_lengths.filter(lambda lengths: len(lengths) >= 6), st.integers(1, 6), st.integers(2, 9))
def test_the_seed_alone_decides_which_samples_share_a_step(lengths, dp, batch_size):
    plans = [plan_of(lengths, dp=dp, batch_size=batch_size, method=method) for method in ("best", "kk", "lpt")]
    other_lengths = plan_of(lengths[::-1], dp=dp, batch_size=batch_size, cost="flops")
    assert all(steps_of(plan) == steps_of(other_lengths) for plan in plans)


@pytest.mark.parametrize("mode", MODES)
def test_another_seed_gives_other_rows_and_length_brings_no_order(mode):
    lengths = np.sort(chat_lengths(4000))
    first, second = (plan_of(lengths, seed=seed, **mode) for seed in (0, 1))
    assert steps_of(first)[0] != steps_of(second)[0]
    means = [lengths[list(step)].mean() for step in steps_of(first)]
    assert abs(np.corrcoef(means, np.arange(len(means)))[0, 1]) < 0.35


def test_the_seed_decides_which_samples_share_a_packed_row():
    first, second = (
        {frozenset(row) for rows in rows_of(plan_of(range(400, 2000, 4), max_tokens=8192, seed=seed)) for row in rows}
        for seed in (0, 1)
    )
    assert len(first & second) < len(first) / 4


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_blocks_change_no_step_of_a_batch_and_their_spreads_do_not_add_up(mode, drop_last, monkeypatch):
    lengths = chat_lengths(3003)
    whole = plan_of(lengths, drop_last=drop_last, **mode)
    monkeypatch.setattr(planner, "BLOCK_ITEMS", 700)
    plan = plan_of(lengths, drop_last=drop_last, **mode)
    blocks = planner._plan_blocks(
        Samples(lengths), replace(DEFAULTS, **{"batch_size": None} | mode, drop_last=drop_last), Epoch()
    )
    spreads = [spread(step_loads(block, lengths)) for block in blocks]
    assert len(spreads) == 4 and spread(step_loads(plan, lengths)) <= max(spreads)
    assert (
        steps_of(plan) == steps_of(whole) if "batch_size" in mode else len(plan.row_steps) <= len(whole.row_steps) + 1
    )


def test_the_rest_of_an_epoch_keeps_its_steps_though_its_blocks_differ(monkeypatch):
    monkeypatch.setattr(planner, "BLOCK_ITEMS", 100)
    lengths = chat_lengths(503)
    steps = steps_of(plan_of(lengths, dp=3, batch_size=4))
    is_trained = np.isin(np.arange(503), list(set().union(*steps[:5])))
    epoch = Epoch(0, is_trained, first_dp=3)
    assert steps_of(make_plan(Samples(lengths), Planning(dp=2, batch_size=6), epoch)) == steps[5:]


def test_a_short_tail_is_shared_over_the_last_two_steps():
    assert [len(step) for step in steps_of(plan_of(chat_lengths(131), batch_size=8))] == [64, 32, 35]


@pytest.mark.parametrize("mode", MODES)
def test_drop_last_leaves_out_less_than_a_step(mode):
    lengths = chat_lengths(1001)
    left_out = plan_of(lengths, drop_last=True, **mode).dropped["last"]
    assert len(left_out) == 1001 % 64 if "batch_size" in mode else lengths[left_out].sum() < 8 * 4096


@pytest.mark.parametrize("cost", ["tokens", "flops"])
def test_best_is_in_no_step_heavier_than_kk_or_lpt_and_far_less_idle(cost):
    lengths = chat_lengths(3000)
    best, kk, lpt = (loads_of(lengths, batch_size=8, method=method, cost=cost) for method in ("best", "kk", "lpt"))
    assert (best.max(axis=1) <= np.minimum(kk.max(axis=1), lpt.max(axis=1))).all()
    assert idle(best) <= idle(kk) / 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_totals_differ_by_at_most_one_token(mode, seed):
    assert spread(loads_of(chat_lengths(986 + seed, seed), seed=seed, **mode)) <= 1


@pytest.mark.parametrize("mode", [*MODES, {"batch_size": 4}, {"max_tokens": 2048}, {"max_tokens": 32768}])
@pytest.mark.parametrize("seed", range(4))
def test_a_small_data_set_passes_the_default_limits_of_check(mode, seed):
    loads = loads_of(chat_lengths(200 + 3 * seed, seed), seed=seed, **mode)
    assert idle(loads) <= 5
    assert spread(loads) <= loads.sum() / 8 / 100


@pytest.mark.parametrize(("max_tokens", "percent"), [(4096, 0.5), (8192, 0.1), (131072, 0)])
def test_packing_comes_close_to_the_lower_bound(max_tokens, percent):
    lengths = chat_lengths(20000)
    bound = fewest_rows(lengths, max_tokens)
    assert plan_of(lengths, max_tokens=max_tokens).row_sizes.size <= bound + max(8, bound * percent / 100)


def test_packing_by_flops_evens_the_flops():
    lengths = chat_lengths(6000)
    flops = costs_of(lengths, "flops", DEFAULTS.hidden_size)
    by_tokens, by_flops = (step_loads(plan_of(lengths, max_tokens=8192, cost=c), flops) for c in ("tokens", "flops"))
    assert idle(by_flops) <= min(0.5, idle(by_tokens))


def test_the_work_of_images_takes_no_row_over_the_cap():
    lengths = chat_lengths(300)
    samples = Samples(lengths, image_work=chat_lengths(300, seed=1))
    assert step_loads(make_plan(samples, Planning(dp=4, max_tokens=8192)), lengths).max() <= 8192


def test_packing_finds_the_only_samples_that_can_share_a_row():
    assert plan_of([100] * 3000 + [30, 30, 40], dp=3001, max_tokens=100).row_sizes.max() == 3


@pytest.mark.parametrize("seed", range(4))
def test_both_caps_fetch_the_only_samples_that_can_share_a_row_into_the_tail(seed):
    plan = plan_of([30, 40, 60, 70] + [100] * 198, dp=4, batch_size=4, max_tokens=100, seed=seed)
    assert sorted(sorted(row) for rows in rows_of(plan) for row in rows if len(row) > 1) == [[0, 3], [1, 2]]


def test_a_large_batch_is_cut_into_about_the_fewest_rows():
    lengths = chat_lengths(1024)
    plan = plan_of(lengths, dp=2, batch_size=128, max_tokens=4096)
    assert len(plan.row_steps) <= np.ceil(step_loads(plan, lengths).max(axis=1) / 4096).sum() + 2


def test_caps_far_beyond_the_data_do_no_harm():
    for caps in {"max_tokens": 10**30}, {"batch_size": 10**30}, {"batch_size": 10**30, "max_tokens": 10**30}:
        assert plan_of(chat_lengths(50), **caps).row_sizes.shape == (8, 1)


@pytest.mark.parametrize(
    ("lengths", "flags", "message"),
    [
        ([5, 90, 99], {"dp": 1, "max_tokens": 80}, r"sample 1 has 90 tokens.*long: 2\.\nRaise --max-tokens to 99"),
        ([5, 5, 5], {"batch_size": 8}, r"8 ranks need .* has 3\.\nPass --dp 3 or less"),
        ([5] * 11, {"batch_size": 1}, r"\nPass a larger --batch-size, --drop-last to"),
        ([5] * 11, {"max_tokens": 9}, r"11 samples cannot give 8 .*\nPass a larger --max-tokens, --drop-last"),
        ([5] * 11, {"batch_size": 2, "max_tokens": 9}, r"\nPass a larger --max-tokens, or a --dp that divides 11"),
        ([5] * 11, {"batch_size": 2, "drop_last": True}, r"--drop-last leaves nothing: a full step takes 16 samples"),
        ([5] * 11, {"max_tokens": 50, "drop_last": True}, r"--drop-last leaves nothing: a full step takes 8 rows"),
        ([5] * 8, {"batch_size": 1, "cost": "flops", "hidden_size": 10**17}, r"64 bits\.\nCheck --hidden-size"),
        ([], {"batch_size": 8}, "no samples"),
    ],
)
def test_an_impossible_plan_is_an_error_that_says_what_helps(lengths, flags, message):
    with pytest.raises(PackerError, match=message):
        plan_of(lengths, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dp": 0}, "--dp is 0"),
        ({"max_tokens": -1}, "--max-tokens is -1"),
        ({"seed": -1}, "--seed is -1"),
        ({"method": "fast"}, "one of best, kk, lpt"),
    ],
)
def test_impossible_settings_are_wrong_usage(flags, message):
    with pytest.raises(UsageError, match=message):
        Planning.checked(**{"dp": 8} | flags)


def test_the_measures_are_those_of_the_design():
    plan = Plan(np.array([0, 1, 2, 3, 4, 5, 6]), np.array([[2, 1, 1], [1, 1, 1]]), np.array([0, 0, 1]), {})
    lengths = np.array([1, 2, 3, 10, 4, 4, 6])
    loads = step_loads(plan, lengths)
    assert loads.tolist() == [[6, 8], [10, 6]]
    assert (idle(loads), spread(loads)) == (20, 2)
    assert costs_of(np.array([100_000], np.int32), "flops", 4096).tolist() == [6 * 4096 * 100_000 + 100_000**2]


@pytest.mark.parametrize("mode", MODES)
def test_a_plain_shuffle_of_the_same_samples_is_far_more_idle(mode):
    lengths = chat_lengths(1000)
    plan = plan_of(lengths, drop_last=True, **mode)
    ours, shuffled = step_loads(plan, lengths), shuffled_loads(plan, lengths, seed=0)
    assert (shuffled.shape, shuffled.sum()) == (ours.shape, ours.sum())
    assert idle(shuffled) > 10 > 1 > idle(ours)


def test_the_library_imports_nothing_heavy():
    code = (
        "import sys, packer; packer.TransferDock, packer.get_seqlen_balanced_partitions;"
        "print(sorted({'torch', 'transformers', 'pyarrow', 'datasets', 'ray'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
