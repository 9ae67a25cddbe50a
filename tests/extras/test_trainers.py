"""Two real ranks under torchrun, against one process that runs each sample alone."""

import json
import subprocess
import sys
from itertools import accumulate, groupby

import pytest
import torch

import packer
from tests.extras.ranks import tiny_model
from tests.support import ROOT, SAMPLES, cli_json, labels_of, read_samples, read_shards

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
]


def torchrun(*arguments):
    done = subprocess.run([*TORCHRUN, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def trained_one_by_one(out):
    model, samples, rows = tiny_model(), read_samples(out), [row for shard in read_shards(out) for row in shard]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(rows[-1]["step"] + 1):
        members = [samples[number] for row in rows if row["step"] == step for number in row["sample_ids"]]
        count = sum(label != -100 for sample in members for label in labels_of(sample))
        for sample in members:
            ids, labels = torch.tensor([sample["input_ids"]]), torch.tensor([labels_of(sample)])
            model(ids, labels=labels, num_items_in_batch=count).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("target", "caps"),
    [
        ("loop", None),
        ("trl", {"max_tokens": 60}),
        ("trl", {"batch_size": 6, "max_tokens": 70}),
        ("hf", {"batch_size": 4}),
    ],
)
def test_each_rank_sees_its_planned_rows_and_learns_as_from_single_samples(target, caps, short, tmp_path):
    if caps:
        packer.balance(short, dp=2, **caps)
        exported = cli_json("export", short, "--to", target, "--out", tmp_path / "train.parquet")
        (tmp_path / "settings.json").write_text(json.dumps(exported["settings"]))
    torchrun("-m", "tests.extras.ranks", target, tmp_path)
    expected = trained_one_by_one(short)
    for rank, shard in enumerate(read_shards(short)):
        rows, steps, weights = torch.load(tmp_path / f"rank-{rank}.pt")
        assert rows == [row["input_ids"] for row in shard]
        assert steps == list(accumulate(len(list(group)) for _, group in groupby(row["step"] for row in shard)))
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


def test_the_example_runs(tmp_path):
    (tmp_path / "few.jsonl").write_text("".join((SAMPLES / "rollouts.jsonl").read_text().splitlines(True)[:16]))
    packer.tokenize(tmp_path / "few.jsonl", out=tmp_path / "packed")
    packer.balance(tmp_path / "packed", dp=2, batch_size=4)
    output = torchrun("examples/train_ddp.py", tmp_path / "packed")
    assert "rank 0 epoch 0 step 1" in output and "rank 1 epoch 0 step 1" in output
