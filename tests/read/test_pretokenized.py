"""Records that hold token ids: their masks, packed rows, and groups of rollouts."""

import json

import pytest

import packer
from packer.errors import InvalidRecord
from tests.read.layouts import read
from tests.support import mask_of, read_shards, tokenized

IDS = [11, 12, 13, 14, 15]
GROUP = {"tokens": [IDS[:3], IDS[3:]], "masks": [[-100, -100, 13], [-100, 15]], "scores": [1.0, -1.0]}
TWO_SAMPLES = [([11, 12, 13], [0, 0, 1]), ([14, 15], [0, 1])]


def samples_of(record):
    content, _ = read(record)
    return [(one.ids.tolist(), one.weights.tolist()) for one in (content if isinstance(content, list) else [content])]


@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 1, 0, 1]},
        {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1]},
        {"labels": IDS, "completion_mask": [0, 0, 1, 0, 1]},
        {"labels": IDS, "loss_weights": [0, 0, 1.0, 0, 1.0]},
        {"masks": [-100, -100, 1, -100, 1]},
        {"loss_mask": json.dumps([0, 0, 1, 0, 1]), "position_ids": [0, 1, 2, 3, 4], "weight": 1},
    ],
)
def test_a_token_has_loss_only_if_every_mask_gives_it_some(masks):
    assert samples_of({"input_ids": IDS, **masks}) == [(IDS, [0, 0, 1, 0, 1])]
    assert read({"input_ids": IDS, **masks})[1] == set()


@pytest.mark.parametrize(
    "borders", [{"seq_lengths": [3, 2]}, {"position_ids": [0, 1, 2, 0, 1]}, {"attention_mask": [1, 1, 1, 2, 2]}]
)
def test_a_packed_row_gives_its_samples_back(borders):
    assert samples_of({"input_ids": IDS, "loss_mask": [0, 0, 1, 0, 1], **borders}) == TWO_SAMPLES


def test_a_group_gives_one_sample_for_each_rollout():
    assert samples_of(GROUP | {"messages": [["x"], ["y"]]}) == TWO_SAMPLES
    assert samples_of({key: json.dumps(value) for key, value in GROUP.items()}) == TWO_SAMPLES


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"input_ids": IDS, "labels": IDS, "seq_lengths": [3, 3]}, "add up to the row's 5 tokens"),
        ({"input_ids": IDS, "labels": IDS, "seq_lengths": [6, -1]}, "add up to the row's 5 tokens"),
        ({"input_ids": IDS, "labels": IDS, "seq_start_id": [0, 3]}, "may be shifted"),
        (GROUP | {"masks": [[-100, -100, 13]]}, "masks has 1 values, but tokens has 2"),
        (GROUP | {"masks": [[-100, -100, 13], [15, -100]]}, "in rollout 1, masks[0] is neither tokens[0] nor -100"),
    ],
)
def test_borders_and_masks_that_do_not_fit_are_refused(record, words):
    with pytest.raises(InvalidRecord) as caught:
        read(record)
    assert words in caught.value.detail


def test_each_rollout_of_a_group_keeps_its_own_score_and_the_group_stays_together(tmp_path):
    groups = [GROUP | {"scores": [number, -0.5], "env": "math"} for number in range(4)]
    summary, samples = tokenized(tmp_path, groups, keep=["scores", "env", "group"])
    assert (summary["records"], summary["samples"]) == (4, 8)
    assert [(sample["input_ids"], mask_of(sample)) for sample in samples] == TWO_SAMPLES * 4
    assert [sample["scores"] for sample in samples] == [0, -0.5, 1, -0.5, 2, -0.5, 3, -0.5]
    assert {sample["env"] for sample in samples} == {"math"}
    packer.balance(tmp_path / "packed", dp=2, batch_size=2, group_by="group")
    steps = {
        (number // 2, row["step"])
        for rank in read_shards(tmp_path / "packed")
        for row in rank
        for number in row["sample_ids"]
    }
    assert len(steps) == 4 and len({step for _, step in steps}) == 2


def test_a_kept_list_with_a_value_for_each_token_is_cut_with_its_row(tmp_path):
    row = {"input_ids": IDS, "loss_mask": [0, 0, 1, 0, 1], "seq_lengths": [3, 2], "logprobs": [0.1, 0.2, 0.3, 0.4, 0.5]}
    _, samples = tokenized(tmp_path, [row], keep="logprobs")
    assert [sample["logprobs"] for sample in samples] == [[0.1, 0.2, 0.3], [0.4, 0.5]]
