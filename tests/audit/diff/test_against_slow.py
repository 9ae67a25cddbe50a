"""The counts are those of a slow, obvious comparison that knows the records themselves, and no hash."""

import json
from collections import Counter
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packer
from packer.model import Role
from tests.audit.diff.support import COUNTS, made, template
from tests.promises.record import RELEASED
from tests.support import assistant, chat, labels_of, read_samples, user

# Few enough that records come twice, and that two records give equal samples.
TEXTS = st.sampled_from(["a", "b c", "é\n中", "word " * 12])
TURNS = st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3)
RECORDS = st.builds(
    lambda turns, note: chat(
        *(m for question, answer in turns for m in (user(question), assistant(answer))), note=note
    ),
    TURNS,
    st.booleans(),
)
ALWAYS_KEPT = chat(user("q"), assistant("a"))
TEMPLATES = [template(), template(prompt="assistant"), template(header="{{ m.role }}:\n", prompt="assistant:\n")]
OPTIONS = st.fixed_dictionaries(
    {
        "jinja": st.sampled_from([text.replace("im_", "") for text in TEMPLATES]),
        "max_length": st.sampled_from([2000, 90]),
        "split_turns": st.booleans(),
        "train_on": st.sampled_from(["assistant", "last", "all"]),
    }
)


def samples_of(folder, records):
    """Of each: its record, its ids, its mask, and whether each of its messages has loss."""
    samples = []
    for sample in read_samples(folder):
        mask = [label != -100 for label in labels_of(sample)]
        spans = zip(sample["roles"], pairwise([0, *sample["role_ends"]]), strict=True)
        losses = [any(mask[start:end]) for role, (start, end) in spans if role != Role.markup]
        samples.append((json.dumps(records[sample["line"] - 1]), sample["input_ids"], mask, losses))
    return samples


def slow_counts(old, new):
    counts = Counter()
    for change, width in (("same", 3), ("mask_changed", 2), ("ids_changed", 1)):
        # First those with as many messages.
        for is_strict, sample in product((True, False), list(old)):
            alike = (
                it for it in new if it[:width] == sample[:width] and (len(it[3]) == len(sample[3]) or not is_strict)
            )
            if sample in old and (partner := next(alike, None)):
                old.remove(sample)
                new.remove(partner)
                counts[change] += 1
                counts["mask_changed"] += change == "ids_changed" and partner[3] != sample[3]
    return {key: counts[key] for key in COUNTS} | {"removed": len(old), "added": len(new)}


@pytest.mark.exhaustive
@settings(max_examples=50)
@given(data=st.data(), pool=st.lists(RECORDS, min_size=1, max_size=5), options=OPTIONS, changes=OPTIONS)
def test_the_counts_are_those_of_the_slow_way(data, pool, options, changes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")
    changed = {name: changes[name] for name in data.draw(st.sets(st.sampled_from(list(changes)), max_size=2))}
    sides = []
    for name, its in (("old", options), ("new", options | changed)):
        records = [*data.draw(st.lists(st.sampled_from(pool), min_size=2, max_size=8)), ALWAYS_KEPT]
        sides.append(samples_of(made(folder, name, records, tokenizer=RELEASED / "tiny", **its), records))
    expected = slow_counts(*sides)

    result = packer.diff(folder / "old", folder / "new")
    assert {key: result[key] for key in COUNTS} == expected
    assert result["sources"][str(folder / "data.jsonl")] == expected | {"weights_changed": 0}
    assert result["alike"] == (sum(expected.values()) == expected["same"]) == (not result["examples"])
    assert Counter(it["change"] for it in result["examples"]) == Counter(
        {key: min(expected[key], 3) for key in COUNTS[1:]}
    )
