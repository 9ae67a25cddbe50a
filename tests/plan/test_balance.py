"""The shards on disk. The planner's own promises are tested on lengths alone."""

import json
import shutil

import numpy as np
import pytest

import packer
from packer import PackerError
from tests.support import SAMPLES, cli, cli_json, contents, labels_of, read_samples, read_shards, rollout, tokenized


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": 4096},
        {"batch_size": 8, "max_tokens": 3000},
        {"cost": "flops"},
        {"method": "kk"},
        {"method": "lpt"},
    ],
)
def test_rows_hold_every_sample_once_with_its_labels(options, packed, monkeypatch):
    monkeypatch.setattr("packer.plan.writing.BATCH_TOKENS", 30_000)
    summary = packer.balance(packed, dp=3, **options)
    samples, shards = read_samples(packed), read_shards(packed)
    rows = [row for shard in shards for row in shard]
    assert sorted(number for row in rows for number in row["sample_ids"]) == list(range(len(samples)))
    for row in rows:
        members = [samples[number] for number in row["sample_ids"]]
        assert row["input_ids"] == [token for sample in members for token in sample["input_ids"]]
        assert row["labels"] == [label for sample in members for label in labels_of(sample)]
        assert row["seq_lengths"] == [len(sample["input_ids"]) for sample in members]
    assert len({tuple(row["step"] for row in shard) for shard in shards}) == 1
    assert summary["rank_tokens"] == [sum(len(row["input_ids"]) for row in shard) for shard in shards]
    steps = [
        [sum(len(r["input_ids"]) for r in shard if r["step"] == step) for shard in shards]
        for step in range(summary["steps"])
    ]
    idle = sum(map(max, steps)) / (sum(map(sum, steps)) / 3) - 1
    assert summary["idle_percent"]["tokens"] == pytest.approx(100 * idle)
    assert packer.check(packed, max_spread=None if "method" not in options else 10**6)["failures"] == []


@pytest.mark.parametrize("caps", [{}, {"max_tokens": 4096}, {"batch_size": 8, "max_tokens": 3000, "cost": "flops"}])
def test_padding_follows_each_sample_has_no_loss_and_counts_in_the_caps(caps, packed):
    summary = packer.balance(packed, dp=3, pad_to=48, **caps)
    samples, rows = read_samples(packed), [row for shard in read_shards(packed) for row in shard]
    pad_id = json.loads((packed / "shards/manifest.json").read_text())["pad_id"]
    for row in rows:
        ids, labels, lengths = [], [], []
        for sample in (samples[number] for number in row["sample_ids"]):
            padding = -len(sample["input_ids"]) % 48
            ids += sample["input_ids"] + [pad_id] * padding
            labels += labels_of(sample) + [-100] * padding
            lengths.append(len(sample["input_ids"]) + padding)
        assert (row["input_ids"], row["labels"], row["seq_lengths"]) == (ids, labels, lengths)
        assert row["true_lengths"] == [len(samples[number]["input_ids"]) for number in row["sample_ids"]]
        assert len(ids) <= caps.get("max_tokens", len(ids))
    assert summary["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert summary["padding"] == summary["tokens"] - sum(len(sample["input_ids"]) for sample in samples)
    assert packer.check(packed)["failures"] == []


def test_a_kept_field_called_true_lengths_is_refused_only_with_padding(tmp_path):
    tokenized(tmp_path, [rollout(9, true_lengths="a"), rollout(9, true_lengths="b")], keep=["true_lengths"])
    out = tmp_path / "packed"
    packer.balance(out, dp=1)
    with pytest.raises(PackerError, match="has a kept field of that name"):
        packer.balance(out, dp=1, pad_to=4)
    assert sorted(read_shards(out)[0][0]["true_lengths"]) == ["a", "b"]
    assert packer.check(out)["ok"]


def test_datasets_maps_a_shard(packed):
    import datasets

    assert datasets.Dataset.from_file(str(packed / "shards/rank-00000.arrow"))[0] == read_shards(packed)[0][0]


def test_a_rerun_leaves_no_old_shard_and_spares_the_users_files(packed):
    (packed / "shards" / "notes.txt").write_text("mine")
    packer.balance(packed, dp=2)
    assert sorted(contents(packed / "shards")) == ["manifest.json", "notes.txt", "rank-00000.arrow", "rank-00001.arrow"]
    assert sorted(path.name for path in packed.iterdir()) == ["rejected.jsonl", "shards", "tokenizer", "tokens"]


def test_the_bytes_do_not_depend_on_the_workers(packed):
    before = contents(packed)
    packer.balance(packed, dp=4, workers=2)
    assert contents(packed) == before


def test_a_refused_plan_names_the_sample_and_leaves_the_old_shards(packed):
    before = contents(packed)
    with pytest.raises(
        PackerError, match=r"sample \d+ \(.*moss\.jsonl:\d+\) has [\d,]+ tokens, more than --max-tokens 500"
    ):
        packer.balance(packed, dp=2, max_tokens=500)
    assert contents(packed) == before


def test_drop_last_is_counted_and_passes_the_check(packed):
    summary = packer.balance(packed, dp=5, drop_last=True)
    assert (summary["samples"], summary["dropped"]) == (240, {"last": 16})
    assert packer.check(packed)["ok"]


def test_flops_take_the_hidden_size_from_the_config_or_ask_for_it(packed, tokenizer_named, tmp_path):
    assert packer.balance(packed, dp=2, cost="flops")["settings"]["hidden_size"] == 576
    tokenized(tmp_path, [rollout(9), rollout(7)], tokenizer=tokenizer_named("gpt2_moss"))
    with pytest.raises(PackerError, match="Pass --hidden-size"):
        packer.balance(packed, dp=2, cost="flops")
    assert packer.balance(packed, dp=2, cost="flops", hidden_size=64)["settings"]["hidden_size"] == 64


def test_the_command_prints_what_the_function_returns(packed):
    assert cli_json("balance", packed, "--dp", 2, "--max-tokens", 8192) == packer.balance(packed, dp=2, max_tokens=8192)
    assert cli_json("check", packed) == packer.check(packed)
    text = cli("balance", packed, "--dp", 2, "--max-tokens", 8192).stdout
    assert all(
        words in text for words in ("ranks 0-1", "spread", "then fill rows", "fill", "lower bound", "idle in flops")
    )


def test_a_folder_that_packer_did_not_write_is_left_alone(packed):
    shutil.rmtree(packed / "shards")
    (packed / "shards").mkdir()
    (packed / "shards" / "rank-00000.arrow").write_text("mine")
    with pytest.raises(PackerError, match="is in the way"):
        packer.balance(packed, dp=2)
    assert contents(packed / "shards") == {"rank-00000.arrow": b"mine"}


def test_numpy_integers_are_taken_and_other_types_refused(packed):
    assert packer.balance(packed, dp=np.int64(2), max_tokens=np.int32(4096)) == packer.balance(
        packed, dp=2, max_tokens=4096
    )
    for wrong in ({"dp": 2.0}, {"dp": "2"}, {"dp": 2, "seed": "0"}):
        with pytest.raises(ValueError, match="must be a whole number"):
            packer.balance(packed, **wrong)


def test_new_tokens_warn_of_the_old_shards(packed):
    assert "run `packer balance` again" in packer.tokenize(SAMPLES / "chat.jsonl", out=packed)["warnings"][-1]
