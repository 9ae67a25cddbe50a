"""Folders that a release wrote have no columns for sources and weights, and give them all the same."""

from collections import Counter
from pathlib import PurePath

import pytest

from packer.store.shards import ShardsFolder
from tests.promises.record import FOLDERS, RELEASED
from tests.support import read_samples


@pytest.mark.parametrize("name", FOLDERS)
def test_a_source_is_the_data_files_name_and_a_steps_weight_its_trained_tokens(name):
    shards, samples = ShardsFolder(RELEASED / name), read_samples(RELEASED / name)
    trained, stated = Counter(), {}
    for rows in (rows for rank in range(shards.dp) for rows in shards.batches(rank)):
        numbers = rows["sample_ids"].flatten().to_pylist()
        assert shards.sources(rows) == [PurePath(samples[number]["source"]).name for number in numbers]
        for row, weight in zip(rows.to_pylist(), shards.step_weights(rows), strict=True):
            trained[row["step"]] += sum(label != -100 for label in row["labels"])
            stated[row["step"]] = weight
    assert stated == trained
