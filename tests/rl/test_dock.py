"""TransferDock."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packer import TransferDock
from tests.plan.test_plan import chat_lengths
from tests.rl.test_partition import heaviest, plain_longest_first


def full_dock(lengths, group_size=1, **options):
    dock = TransferDock(len(lengths) // group_size, group_size, ["actor_train", "judge"], **options)
    columns = {"id": range(len(lengths)), "prompt_length": [7] * len(lengths), "response_length": lengths}
    dock.put_experience(columns, range(len(lengths)))
    return dock


def drain(dock, consumer, count, **options):
    return [indexes for _, indexes in iter(lambda: dock.get_experience(consumer, ["id"], count, **options), None)]


puts = st.tuples(st.sampled_from("xy"), st.sets(st.integers(0, 7)))
gets = st.tuples(st.sampled_from("ab"), st.sampled_from(["x", "y", "xy"]), st.sampled_from([2, 4]), st.booleans())


@given(st.lists(puts | gets, min_size=10, max_size=30), st.booleans())
def test_a_consumer_gets_what_is_ready_and_new_to_it_or_none(calls, balanced):
    dock = TransferDock(4, 2, ["a", "b"], length_columns={"a": ["length"], "b": ["length"]})
    dock.put_experience({"length": [5, 1, 9, 3, 3, 8, 2, 7]}, range(8))
    ready, had = {"x": set(), "y": set()}, {"a": set(), "b": set()}
    for call in calls:
        if len(call) == 2:
            column, indexes = call
            dock.put_experience({column: [f"{column}{index}" for index in indexes]}, indexes)
            ready[column] |= indexes
            continue
        consumer, columns, count, by_groups = call
        usable = set.intersection(*(ready[column] for column in columns)) - had[consumer]
        usable = {index for index in usable if not by_groups or index ^ 1 in usable}
        got = dock.get_experience(
            consumer, list(columns), count, get_n_samples=by_groups, use_batch_seqlen_balance=balanced
        )
        assert (got is None) == (len(usable) < count)
        if got:
            data, indexes = got
            assert len(set(indexes) & usable) == len(indexes) == count
            assert not by_groups or all(index ^ 1 in indexes for index in indexes)
            assert data == {column: [f"{column}{index}" for index in indexes] for column in columns}
            had[consumer] |= set(indexes)
        assert dock.all_consumed(consumer) == (len(had[consumer]) == 8)


@pytest.mark.parametrize("group_size", [1, 4])
@pytest.mark.parametrize("seed", range(5))
def test_eight_balanced_draws_are_at_least_as_even_as_lpt(group_size, seed):
    lengths = chat_lengths(128, seed)
    draws = drain(full_dock(lengths, group_size), "actor_train", 16, use_batch_seqlen_balance=True)
    sums = lengths.reshape(-1, group_size).sum(axis=1)
    assert len(draws) == 8
    assert heaviest(lengths, draws) <= heaviest(sums, plain_longest_first(sums, 8, 16 // group_size))


def test_a_balanced_draw_uses_the_named_columns_as_they_are_now():
    dock = full_dock([1] * 6, length_columns={"judge": ["cost"]})
    dock.put_experience({"cost": [np.array([n]) for n in (1, 2, 3, 4, 5, 6)]}, range(6))
    _, first = dock.get_experience("judge", ["id"], 2, use_batch_seqlen_balance=True)
    assert sum(first) == 5
    left = sorted(set(range(6)) - set(first))
    dock.put_experience({"cost": [[1], [9], [4], [6]]}, left)
    assert sorted(drain(dock, "judge", 2, use_batch_seqlen_balance=True)) == [left[:2], left[2:]]


def test_draws_follow_the_seed_and_not_the_other_consumers():
    alone, crowded, other = (full_dock([1] * 32, seed=seed) for seed in (0, 0, 1))
    drain(crowded, "actor_train", 4)
    assert drain(alone, "judge", 4) == drain(crowded, "judge", 4) != drain(other, "judge", 4)


def test_a_target_length_is_favoured_two_to_one():
    dock, hits = TransferDock(2, 1, ["judge"]), 0
    for _ in range(1500):
        dock.clear()
        dock.put_experience({"ids": [np.zeros((2, 4)), [0] * 900], "reward": [0.5, 1.0]}, [0, 1])
        hits += dock.get_experience("judge", ["ids", "reward"], 1, target_seq_len=9)[1] == [0]
    assert hits / 1500 == pytest.approx(2 / 3, abs=0.04)


def test_clear_forgets_the_values_and_who_had_them():
    dock = full_dock([1, 2])
    drain(dock, "judge", 2)
    dock.clear()
    assert not dock.all_consumed("judge")
    assert dock.get_experience("judge", ["id"], 2) is None
    dock.put_experience({"id": "ab"}, [1, 0])
    assert dock.get_experience("judge", ["id"], 2) == ({"id": ["b", "a"]}, [0, 1])


@pytest.mark.parametrize("balanced", [False, True])
def test_concurrent_consumers_get_every_experience_exactly_once(balanced):
    dock = TransferDock(128, 2, ["actor_train", "ref_log_prob"])

    def produce(start):
        for index in range(start, 256, 2):
            dock.put_experience({"id": [index], "prompt_length": [index], "response_length": [1]}, [index])

    def consume(consumer):
        got = []
        while not dock.all_consumed(consumer):
            got += [index for draw in drain(dock, consumer, 8, use_batch_seqlen_balance=balanced) for index in draw]
        return got

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(consume, ["actor_train", "ref_log_prob"] * 3)
            list(pool.map(produce, [0, 1]))
            results = list(results)
    finally:
        sys.setswitchinterval(interval)
    for consumer in results[::2], results[1::2]:
        assert sorted(index for got in consumer for index in got) == list(range(256))


def test_the_class_and_its_results_can_be_pickled_for_an_actor():
    result = full_dock(np.array([3, 4])).get_experience("judge", ["id"], 2)
    assert pickle.loads(pickle.dumps((TransferDock, result))) == (TransferDock, ({"id": [0, 1]}, [0, 1]))
    assert {type(index) for index in result[1]} == {int}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dock: TransferDock(0, 2, ["a"]), "prompts_num is 0"),
        (lambda dock: TransferDock(2, 2, "abc"), "consumers is 'abc'; it must be a list"),
        (lambda dock: TransferDock(2, 2, ["a"], seed=-1), "seed is -1"),
        (lambda dock: dock.put_experience({"id": [9]}, [4]), "Index 4 is out of range"),
        (lambda dock: dock.put_experience({"id": [9]}, [-1]), r"indexes\[0\] is -1"),
        (lambda dock: dock.put_experience({"id": [9, 9]}, [1, 1]), "twice"),
        (lambda dock: dock.put_experience({"id": [9], "x": []}, [1]), "Column 'x' has 0 values for 1 indexes"),
        (lambda dock: dock.put_experience([9], [1]), r"data is \[9\]; it must be a mapping"),
        (lambda dock: dock.put_experience({"id": 9}, [1]), "it must be a mapping from names to lists"),
        (lambda dock: dock.put_experience({"id": [9]}, 1), "indexes must be a flat sequence"),
        (lambda dock: dock.all_consumed(["judge"]), "is not a consumer"),
        (lambda dock: dock.get_experience("judge", None, 2), "columns is None"),
        (lambda dock: dock.get_experience("judge", ["id"], 2, get_n_samples="no"), "must be True or False"),
        (lambda dock: dock.get_experience("judge", ["id"], 2, target_seq_len="9"), "target_seq_len is '9'"),
        (lambda dock: TransferDock(1, 1, None), "consumers is None"),
        (lambda dock: TransferDock(1, 1, ["judge"], length_columns=["id"]), "length_columns is"),
        (lambda dock: TransferDock(1, 1, ["judge"], length_columns={"judge": 3}), r"length_columns\['judge'\] is 3"),
        (lambda dock: TransferDock(1, 1, ["judge"], seed=None), "seed is None"),
        (lambda dock: dock.all_consumed("jugde"), "these are: actor_train, judge"),
        (lambda dock: dock.get_experience("judge", "id", 2), "columns is 'id'"),
        (lambda dock: dock.get_experience("judge", ["id"], 3), r"not a multiple of n_samples_per_prompt \(2\)"),
        (lambda dock: dock.get_experience("judge", ["id"], 6), "holds only 4"),
        (lambda dock: dock.get_experience("judge", ["id"], 2, target_seq_len=float("nan")), "target_seq_len is nan"),
        (lambda dock: dock.get_experience("judge", ["id"], 2, use_batch_seqlen_balance=True), "length_columns"),
        (lambda dock: dock.get_experience("actor_train", ["id"], 2, use_batch_seqlen_balance=True), "index 0 lacks"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, message):
    dock = full_dock([1] * 4, 2, length_columns={"actor_train": ["absent"]})
    with pytest.raises(ValueError, match=message):
        call(dock)
    for consumer in "actor_train", "judge":
        assert dock.get_experience(consumer, ["id"], 4) == ({"id": [0, 1, 2, 3]}, [0, 1, 2, 3])
