"""The families and the split, against slow and obvious versions."""

from collections import Counter
from fractions import Fraction
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from packer.mix import split
from packer.mix.split import Asked

MANY = 3
SHORT = 3  # the messages below it
RECORDS = st.lists(
    st.tuples(st.lists(st.integers(0, 7) | st.integers(0, 40), min_size=1, max_size=4), st.integers(0, 1)),
    min_size=1,
    max_size=25,
)


def asked_by(records):
    hashes = np.array([message for messages in records for message in messages], np.uint64)
    return Asked(hashes, hashes < SHORT, np.array(list(map(len, records))))


def slow_questions(records, sources):
    having = Counter(message for messages in records for message in set(messages))

    def rarest(messages):
        return min(messages, key=having.get)

    def is_common(message):
        return len({rarest(messages) for messages in records if message in messages}) >= MANY

    def is_greeting(message):
        by_source = Counter(source for its, source in zip(records, sources, strict=True) if message in its)
        is_everywhere = any(count >= MANY and 3 * count > sources.count(its) for its, count in by_source.items())
        return is_common(message) and (message < SHORT or is_everywhere)

    openings = {next((message for message in messages if not is_greeting(message)), None) for messages in records}
    return [
        {message for message in messages if message in openings or not is_common(message)} or {rarest(messages)}
        for messages in records
    ]


def slow_families(questions, groups):
    families = list(range(len(groups)))
    for one in range(len(groups)):
        for other in range(one):
            if groups[one] == groups[other] or questions[one] & questions[other]:
                first, second = sorted((families[one], families[other]))
                families = [first if family == second else family for family in families]
    return families


@given(RECORDS, st.fractions(0, 1, max_denominator=10), st.data())
def test_no_question_and_no_group_is_in_both_parts(drawn, share, data):
    records, sources = map(list, zip(*drawn, strict=True))
    groups = np.array([data.draw(st.sampled_from([number, number, 0, 1])) for number in range(len(records))])
    questions, asked = slow_questions(records, sources), asked_by(records)
    with patch.object(split, "MANY_OTHERS", MANY):
        found = split.questions_of(asked, np.array(sources))
        is_held, *_ = split.held_out(asked, groups, np.array(sources), share, 0, np.zeros(0, int))
    openings = [
        next(message for message in its if message in asks) for its, asks in zip(records, questions, strict=True)
    ]
    assert [found.hashes[found.records == number][0] for number in range(len(records))] == openings
    families = slow_families(questions, groups)
    assert split.families_of(found, groups).tolist() == families
    assert is_held.tolist() == is_held[families].tolist()


def held(records, share):
    numbers = np.arange(len(records))
    return split.held_out(asked_by(records), numbers, 0 * numbers, Fraction(share), 0, numbers[:0])[0]


def test_a_share_of_a_record_or_more_holds_out_a_family_however_few_there_are():
    for first in range(100, 500, 20):
        records = [[first + number // 10] for number in range(200)]
        none, small, large = (held(records, share) for share in ("0.000001", "0.005", "0.2"))
        assert not none.any() and 10 <= small.sum() <= 20 and large[small].all()


def test_the_share_is_met_whatever_the_size_of_the_families_and_a_larger_one_only_adds():
    chains = [[number + 100, number + 101 if number % 5 < 4 else 50] for number in range(20_000)]
    small, large = held(chains, "0.02"), held(chains, "0.1")
    assert 300 < small.sum() < 500 and 1750 < large.sum() < 2250 and large[small].all()
    assert (large.reshape(-1, 5) == large[::5, None]).all()


def test_the_split_never_changes():
    """Or a new release would move samples between the parts."""
    assert np.flatnonzero(held([[number] for number in range(40)], "0.1")).tolist() == [1, 20]
