"""A source's weight, from the recipe to the shards, and what the commands show of it."""

from collections import Counter

import pytest

import packer
from packer.errors import UsageError
from tests.mix.support import built, chats, write_recipe
from tests.support import cli, read_shards

BALANCE = {"dp": 2, "batch_size": 2, "pad_to": 8}


def sources(weight):
    return {"a": {"data": chats(6, 1), "weight": weight, "repeat": 2}, "b": chats(8, 2)}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """One recipe with the weights 1 and 0.25."""
    plain, weighted = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("weighted")
    built(plain, sources(1), balance=BALANCE)
    result = built(weighted, sources(0.25), balance=BALANCE)
    return plain / "out" / "train", weighted / "out" / "train", result


def test_the_shards_hold_the_weight_of_each_token_and_of_each_whole_step(builds):
    plain, weighted, _ = builds
    rows, by_step = [row for shard in read_shards(weighted) for row in shard], Counter()
    for row in rows:
        sources = [name for name, length in zip(row["sources"], row["seq_lengths"], strict=True) for _ in range(length)]
        tokens = zip(sources, row["labels"], strict=True)
        assert row["loss_weights"] == [{"a": 0.25, "b": 1}[name] * (label != -100) for name, label in tokens]
        by_step[row["step"]] += sum(row.pop("loss_weights"))
    assert [row.pop("step_weight") for row in rows] == [by_step[row["step"]] for row in rows]
    assert Counter(name for row in rows for name in row["sources"]) == {"a": 12, "b": 8}
    assert rows == [row for shard in read_shards(plain) for row in shard]


def test_another_weight_tokenizes_nothing_again(builds):
    assert all(source["reused"] for source in builds[2]["sources"].values())


def test_stats_and_the_report_give_each_sources_part_of_the_loss(builds, tmp_path):
    plain, weighted, _ = builds
    a, b = packer.stats(weighted)["sources"].values()
    assert (a["weight"], b["weight"]) == (a["trained_tokens"] / 4, b["trained_tokens"])
    row = next(line for line in cli("stats", weighted).stdout.splitlines() if line.startswith("  a  "))
    assert row.endswith(f" {100 * a['weight'] / (a['weight'] + b['weight']):.1f}%")
    assert "part of the loss" not in cli("stats", plain).stdout
    packer.report(weighted, out=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('data-weight="0.25"') == 6


def test_inspect_shows_the_weight(builds):
    assert "trained x0.25" in cli("inspect", builds[1]).stdout
    (sample,) = packer.inspect(builds[1], tokens=True)["samples"]
    assert all(token["weight"] == 0.25 * (token["label"] != -100) for token in sample["tokens"])


def test_diff_counts_the_samples_whose_weights_changed(builds):
    result = packer.diff(*builds[:2])
    assert (result["alike"], result["weights_changed"], result["same"], result["mask_changed"]) == (False, 12, 8, 0)
    assert "new TRAINED x0.25 +" in cli("diff", *builds[:2], status=1).stdout


@pytest.mark.parametrize("change", [{"system": "Be brief."}, {"train_on": "all"}])
@pytest.mark.parametrize(("weight", "count"), [(0.25, 0), (0.5, 12), (1, 12)])
def test_other_ids_or_another_mask_hide_no_weight_from_the_gate(change, weight, count, builds, tmp_path):
    built(tmp_path, sources(weight), **change)
    result = packer.diff(builds[1], tmp_path / "out", fail_on=["weights_changed"])
    assert (result["same"], result["weights_changed"], result["ok"]) == (0, count, not count)


@pytest.mark.parametrize("weight", [0, -1, float("inf"), float("nan")])
def test_a_sources_weight_is_a_number_above_0(weight, tmp_path):
    with pytest.raises(UsageError, match=r"recipe.yaml:\d+: `sources.a.weight`"):
        packer.build(write_recipe(tmp_path, sources(weight)), out=tmp_path / "out")
