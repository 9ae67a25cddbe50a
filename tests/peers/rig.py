"""A trainer's run in a process of its own, and the run that it must equal: each sample alone."""

import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.support import ROOT, assistant, chat, cli, labels_of, read_samples, read_shards, user, write_jsonl

LEARNING_RATE = 0.1
PADS = (0, 2)  # <|endoftext|> and <|im_end|>, with which no sample starts
NO_TELEMETRY = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}
KEPT = ["topic", "reward", "tags", "label"]  # `label` is one that transformers' Trainer does not remove
RECIPE = f"""
tokenizer: model
keep: {KEPT}
validation: 0.2
sources: {{counting: {{path: data.jsonl}}}}
balance: {{dp: 2, max_tokens: 256}}
"""


def conversation(number):
    turns = [
        (user(f"Count to {number + turn}."), assistant(" ".join(map(str, range(number + turn))))) for turn in (1, 2)
    ]
    messages = [message for turn in turns[: 1 + number % 2] for message in turn]
    return chat(*messages, topic=f"topic {number}", reward=number / 2, tags=["a"] * (1 + number % 3), label="good")


def tokenize(folder, count):
    write_jsonl(folder / "data.jsonl", map(conversation, range(count)))
    keep = [argument for name in KEPT for argument in ("--keep", name)]
    cli("tokenize", "data.jsonl", "--tokenizer", "model", "--max-length", 192, *keep, cwd=folder)


def build(folder):
    """A build for two ranks, in place of the tokenized folder."""
    shutil.rmtree(folder / "packed")
    write_jsonl(folder / "data.jsonl", map(conversation, range(24)))
    (folder / "recipe.yaml").write_text(RECIPE)
    cli("build", "recipe.yaml", "--out", "packed", cwd=folder)


def printed_settings(folder, owner, to, out):
    """Export, and return the lines under `owner:` as a user would copy them."""
    output = cli("export", "--to", to, "--out", out, cwd=folder).stdout
    return textwrap.dedent(re.search(rf"^{owner}:\n((?:  .*\n)+)", output, re.MULTILINE)[1])


class TrainerFailed(Exception):
    pass


def train(folder, module, *arguments, ranks=1):
    environment = os.environ | NO_TELEMETRY
    environment |= {"PYTHONPATH": str(ROOT), "HF_HOME": str(folder / "hf"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.peers.watch", module, *arguments]
    with (folder / "log.txt").open("w") as log:
        wait_for(
            [
                subprocess.Popen(command, cwd=folder, env=environment | own, stdout=log, stderr=log)
                for own in (environments_of(ranks) if ranks > 1 else [{}])
            ],
            folder / "log.txt",
        )
    assert not (folder / "contacts.txt").exists(), (folder / "contacts.txt").read_text()
    return Run(folder, [torch.load(folder / f"seen-{rank}.pt") for rank in range(ranks)])


def environments_of(ranks):
    """What torchrun would set."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "ACCELERATE_USE_CPU": "true"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def wait_for(processes, log):
    """If one rank fails, the others would wait for it."""
    deadline = time.monotonic() + 1200
    try:
        while (statuses := {process.poll() for process in processes}) != {0}:
            if any(statuses) or time.monotonic() > deadline:
                raise TrainerFailed(log.read_text()[-6000:])
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()


@dataclass
class Run:
    folder: Path
    ranks: list  # of each: the batches of its `steps` and those `evaluated`, and its `weights`

    def __post_init__(self):
        out = self.folder / "packed"
        self.parts = [out / "train", out / "validation"] if (out / "train").exists() else [out]
        self.samples = [(s["input_ids"], labels_of(s)) for part in self.parts for s in read_samples(part)]
        self.trained_count = len(read_samples(self.parts[0]))
        by_step = zip(*(rank["steps"] for rank in self.ranks), strict=True)
        self.steps = [[batch for own in step for batch in own] for step in by_step]

    def samples_in(self, row):
        """Fails unless the row is whole samples with packer's ids and labels, and then padding without loss."""
        (ids, labels), numbers = row, []
        while any(label != -100 for label in labels):
            starts = [n for n, sample in enumerate(self.samples) if ids[: len(sample[0])] == sample[0]]
            assert starts, f"no sample starts with {ids}"
            own_ids, own_labels = self.samples[starts[0]]
            assert labels[1 : len(own_ids)] == own_labels[1:] and labels[0] == -100
            numbers.append(starts[0])
            rest = ids[len(own_ids) :], labels[len(own_ids) :]
            ids, labels = without_padding(*rest)
        return numbers

    def rows(self, rank=0):
        """The sample ids of each row, in the order of training."""
        return [self.samples_in(row) for step in self.ranks[rank]["steps"] for batch in step for row in batch["rows"]]

    def losses(self):
        return [sum(batch["loss"] for batch in step) for step in self.steps]

    def alone(self):
        """The losses and the final weights of the same steps, with each sample run alone."""
        model = LlamaForCausalLM.from_pretrained(self.folder / "model")
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE), []
        for step in self.steps:
            members = [self.samples[n] for batch in step for row in batch["rows"] for n in self.samples_in(row)]
            count = sum(label != -100 for _, labels in members for label in labels)
            loss = sum(summed_loss(model, ids, labels) for ids, labels in members) / count
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, model.state_dict()

    def assert_equals_each_sample_alone(self):
        losses, weights = self.alone()
        assert len(losses) >= 3
        assert self.losses() == pytest.approx(losses, abs=1e-4)
        for rank in self.ranks:
            torch.testing.assert_close(rank["weights"], weights, atol=1e-4, rtol=1e-3)

    def assert_ran_the_plan(self):
        planned = [[row["sample_ids"] for row in shard] for shard in read_shards(self.parts[0])]
        assert [self.rows(rank) for rank in range(len(self.ranks))] == planned
        assert len(self.steps) == read_shards(self.parts[0])[0][-1]["step"] + 1
        assert max(map(len, self.rows())) > 1

    def assert_evaluated_the_validation_part(self):
        rows = [row for rank in self.ranks for batch in rank["evaluated"] for row in batch["rows"]]
        numbers = {number for row in rows for number in self.samples_in(row)}
        assert numbers == set(range(self.trained_count, len(self.samples))) != set()

    def assert_trained_each_sample_once(self):
        assert sorted(number for row in self.rows() for number in row) == list(range(self.trained_count))


def without_padding(ids, labels):
    """What follows the padding at the start."""
    start = next((index for index, token in enumerate(ids) if token not in PADS), len(ids))
    assert set(labels[:start]) <= {-100}
    return ids[start:], labels[start:]


def summed_loss(model, ids, labels):
    logits = model(torch.tensor([ids])).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(labels[1:]), reduction="sum")
