"""The loader keeps the release's promises."""

import json

import pytest
from torch.utils.data import DataLoader

import packer
from tests.promises.record import FOLDERS, FORMAT_2, FORMAT_2_FOLDERS, RELEASED, loaded, rows_of
from tests.promises.support import assert_holds, recorded


@pytest.mark.parametrize("name", FOLDERS)
def test_a_released_folder_gives_the_same_rows_in_every_epoch(name):
    assert_holds(loaded(RELEASED / name), recorded("loaded")[name])


def rows_in_format_2(name):
    return json.loads((FORMAT_2 / "read.json").read_bytes())[name]["rows"]


@pytest.mark.parametrize("name", FORMAT_2_FOLDERS)
def test_a_folder_of_format_2_gives_the_rows_that_its_release_gave(name):
    assert rows_of(packer.ShardDataset(FORMAT_2 / name, 1, 2, proved_apart=True)) == rows_in_format_2(name)


@pytest.mark.parametrize("name", ["moss", "resumed"])
def test_a_state_that_the_release_saved_goes_on_with_its_step(name):
    dataset = packer.ShardDataset(FORMAT_2 / name, 1, 2, proved_apart=True)
    dataset.load_state_dict(json.loads((FORMAT_2 / "states.json").read_bytes())[name])
    assert rows_of(dataset) == [row for row in rows_in_format_2(name) if row["step"] >= 1] != []


def through_a_loader(**options):
    return lambda dataset: DataLoader(dataset, batch_size=None, **options)


WAYS = {
    "no workers": through_a_loader(),
    "two workers": through_a_loader(num_workers=2),
    "persistent workers": through_a_loader(num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_each_released_way_to_read_gives_the_released_rows(name, way):
    dataset = packer.ShardDataset(RELEASED / name, 1, 2, proved_apart=True)
    rows = WAYS[way](dataset)
    packed = [(row["step"], row["sample_ids"]) for row in recorded("loaded")[name] if "position_ids" in row["inputs"]]
    released = {0: packed[: len(packed) // 2], 3: packed[len(packed) // 2 :]}
    assert [(row.step, row.sample_ids) for row in rows] == released[0]
    assert dataset.steps == released[0][-1][0] + 1

    for epoch in 3, 0:
        dataset.set_epoch(epoch)
        assert len(rows) == len(released[epoch])
        for _ in range(2):  # a pass uses nothing up
            assert [(row.step, row.sample_ids) for row in rows] == released[epoch]
