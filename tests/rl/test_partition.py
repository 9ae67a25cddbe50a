"""get_seqlen_balanced_partitions, and the two classic methods against slow, obvious versions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import verl_peer
from packer import get_seqlen_balanced_partitions
from packer.plan.splitting import karmarkar_karp, longest_first
from packer.plan.swaps import nearest
from tests.plan.test_plan import chat_lengths
from tests.plan.test_plan_exact import lightest_split

needs_verl = pytest.mark.skipif(not verl_peer.SOURCE.exists(), reason="verl's wheel is not in build/wheels")


@st.composite
def problems(draw):
    """Lengths, a number of parts and equal_size. Narrow ranges make ties, and wide ones overflow a sort key."""
    longest = draw(st.sampled_from([3, 30, 2048, 2**55]))
    lengths = draw(st.lists(st.integers(0, longest), min_size=1, max_size=60))
    return lengths, draw(st.integers(1, min(9, len(lengths)))), draw(st.booleans())


def as_lists(parts, count):
    return [[item for item, part in enumerate(parts) if part == number] for number in range(count)]


def heaviest(lengths, parts):
    return max(sum(lengths[item] for item in part) for part in parts)


def plain_longest_first(lengths, count, max_items):
    parts = [[] for _ in range(count)]
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        not_full = [part for part in parts if len(part) != max_items]
        min(not_full, key=lambda part: (bool(part), heaviest(lengths, [part]))).append(item)
    return [sorted(part) for part in parts]


@settings(max_examples=300)
@given(problems())
def test_parts_are_sorted_non_empty_and_hold_every_index_once(problem):
    lengths, count, equal_size = problem
    parts = get_seqlen_balanced_partitions(*problem)
    assert len(parts) == count
    assert all(part and part == sorted(part) for part in parts)
    assert sorted(item for part in parts for item in part) == list(range(len(lengths)))
    assert not equal_size or np.ptp([len(part) for part in parts]) <= 1
    if not equal_size or len(lengths) % count == 0:
        max_items = len(lengths) // count if equal_size else None
        assert heaviest(lengths, parts) <= heaviest(lengths, plain_longest_first(lengths, count, max_items))


@given(problems())
def test_lpt_is_the_plain_greedy_rule(problem):
    lengths, count, equal_size = problem
    max_items = -(-len(lengths) // count) if equal_size else None
    assert as_lists(longest_first(lengths, count, max_items), count) == plain_longest_first(lengths, count, max_items)


@needs_verl
@settings(max_examples=300)
@given(problems())
def test_kk_gives_the_parts_of_verl_and_the_default_is_never_heavier(problem):
    lengths, count, equal_size = problem
    lengths = lengths[len(lengths) % count if equal_size else 0 :]
    theirs = verl_peer.verl_partitions()(lengths, count, equal_size)
    assert sorted(as_lists(karmarkar_karp(lengths, count, equal_size), count)) == sorted(theirs)
    assert heaviest(lengths, get_seqlen_balanced_partitions(lengths, count, equal_size)) <= heaviest(lengths, theirs)


@given(st.lists(st.integers(1, 2000), min_size=8, max_size=8), st.sampled_from([2, 4]), st.booleans())
def test_a_few_lengths_are_split_within_a_few_percent_of_the_best(lengths, count, equal_size):
    parts = get_seqlen_balanced_partitions(lengths, count, equal_size)
    assert heaviest(lengths, parts) <= 1.05 * lightest_split(lengths, count, 8 // count if equal_size else 8)


@pytest.mark.parametrize(("count", "equal_size"), [(8, True), (8, False), (512, True), (77, True)])
def test_a_long_list_is_split_to_within_one_token(count, equal_size):
    lengths = chat_lengths(20480)
    assert np.ptp([lengths[part].sum() for part in get_seqlen_balanced_partitions(lengths, count, equal_size)]) <= 1


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(-99, 99)), min_size=1, max_size=20))
def test_nearest_finds_the_closest_pair(columns):
    ours, theirs = np.array(columns).T
    (i,), (j,) = nearest(ours[None], theirs[None])
    assert abs(ours[i] - theirs[j]) == np.abs(ours[:, None] - theirs).min()


@pytest.mark.parametrize("kind", [tuple, iter, np.array, np.uint8, np.float32, lambda ns: list(np.array(ns))])
def test_any_sequence_of_whole_numbers_gives_plain_ints(kind):
    parts = get_seqlen_balanced_partitions(kind([200, 100, 250, 50]), np.int64(2), equal_size=True)
    assert sorted(parts) == [[0, 1], [2, 3]]
    assert {type(item) for part in parts for item in part} == {int}


@pytest.mark.parametrize(
    ("lengths", "count", "message"),
    [
        ([1, 2], 3, "k_partitions is 3, but seqlen_list has 2 lengths"),
        ([], 1, "seqlen_list has 0 lengths"),
        ([1, 2], 0, "k_partitions is 0"),
        ([1, 2], 1.5, "k_partitions is 1.5"),
        ([1, -2], 1, r"seqlen_list\[1\] is -2"),
        ([1, 2.5], 1, r"seqlen_list\[1\] is 2.5"),
        ([float("nan")], 1, r"seqlen_list\[0\] is nan"),
        ([2**61, 2**61], 1, "adds up to more than"),
        ([[1], [2]], 1, "flat sequence"),
        (["1"], 1, "flat sequence"),
        (None, 1, "flat sequence"),
    ],
)
def test_bad_arguments_are_named(lengths, count, message):
    with pytest.raises(ValueError, match=message):
        get_seqlen_balanced_partitions(lengths, count, False)
