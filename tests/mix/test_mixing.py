from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from packer.mix.choose import Supply, largest_mixture, seeded_order

HASHES = np.arange(10_000, dtype=np.uint64)
REPEATS = st.fractions(Fraction(1, 10), 4, max_denominator=10)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), REPEATS, st.fractions(0, 1))
def test_cutting_down_takes_in_turn_each_item_that_still_fits(tokens, repeat, part):
    tokens = np.array(tokens)
    supply = Supply(repeat, np.arange(len(tokens)), tokens, 0 * tokens)
    most = supply.most
    room = target = int(part * int(most @ tokens))
    expected = [0] * len(tokens)
    for round in range(4):
        for item, size in enumerate(tokens):
            if most[item] > round and size <= room:
                expected[item] += 1
                room -= size
        if min(expected) <= round:
            break
    assert supply.take(target).tolist() == expected


@given(st.lists(st.tuples(st.integers(1, 10**12), REPEATS), min_size=1, max_size=5))
def test_the_largest_mixture_uses_up_one_source_and_overdraws_none(sources):
    most, shares = zip(*sources, strict=True)
    targets, limiting = largest_mixture(most, shares)
    assert targets[limiting] == most[limiting] and all(map(int.__le__, targets, most))
    for target, share in zip(targets, shares, strict=True):
        assert 0 <= share * most[limiting] / shares[limiting] - target < 1


def test_a_new_item_leaves_the_others_in_their_order():
    order = seeded_order(HASHES, 0)
    assert (order[order > 0] - 1).tolist() == seeded_order(HASHES[1:], 0).tolist()


def test_twins_are_not_picked_together():
    first_half = seeded_order((HASHES % 2) << 32, 0)[:5000]
    assert 2300 < (first_half % 2).sum() < 2700


def test_the_picks_never_change():
    """Or a new release would train on other samples."""
    assert seeded_order(HASHES[:6], 0).tolist() == [0, 1, 5, 3, 2, 4]
