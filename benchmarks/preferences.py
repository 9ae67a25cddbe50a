"""Preference pairs beside TRL's DPOTrainer: the time to tokenize, idle at 8 ranks, and the time of a step."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import orjson
import pyarrow.parquet as pq

from benchmarks.corpus import as_chat, moss_records
from benchmarks.process import Line, packer, python
from benchmarks.training import process_group, small_model
from packer.options import DEFAULT_TOKENIZER
from packer.store.tokens import TokensFolder

PAIRS, MAX_LENGTH = 40_000, 4096
PAIRS_A_BATCH, STEPS, VOCABULARY = 4, 12, 2048


def measure(folder: Path) -> Iterator[Line]:
    data, out = _write_pairs(folder / "pairs.jsonl", PAIRS), folder / "packed"
    peer = python(["benchmarks.preferences", "prepare", data]).json()
    runs = []
    for _ in range(4):  # the first may have to cache the tokenizer
        shutil.rmtree(out, ignore_errors=True)
        runs.append(packer("tokenize", data, "--out", out, "--task", "dpo", "--max-length", MAX_LENGTH))
    median = sorted(runs[1:])[1]
    ratio = peer["seconds"] / median.seconds
    what = f"TRL's preparation, {PAIRS:,} pairs, {data.stat().st_size / 1e6:.0f} MB"
    yield what, f"{peer['seconds']:.1f} s, not counting its start", "", None
    yield "  packer, the whole command, median of 3", f"{median}: {ratio:.1f} times as fast", "8 times", ratio >= 8

    figures = packer("balance", out, "--dp", 8, "--max-tokens", 2 * MAX_LENGTH).json()
    idle, fill = figures["idle_percent"]["tokens"], figures["fill_percent"]
    what = f"idle, 8 ranks, --max-tokens {2 * MAX_LENGTH}"
    yield what, f"{idle:.3f}%, with rows {fill:.1f}% full", "under 1%", idle < 1

    lengths = TokensFolder(out).sizes()[0]
    for pairs in (PAIRS_A_BATCH, 8):  # 8 is DPOConfig's default
        padded = _tokens_with_padding(lengths, pairs)
        figure = f"{padded:,}, {padded / lengths.sum():.2f} times packer's {lengths.sum():,}"
        yield f"tokens computed, padded batches of {pairs} pairs", figure, "", None
    yield from _step_times(folder)


def _write_pairs(path: Path, count: int) -> Path:
    """The first one to three turns of a conversation. The rejected answer is the first of the next conversation."""
    conversations = (as_chat(record)["messages"][1:] for record in moss_records(count + 1))
    with path.open("wb") as file:
        for number, (own, other) in enumerate(pairwise(conversations)):
            *prompt, chosen = own[: 2 * (1 + number % 3)]
            file.write(orjson.dumps({"prompt": prompt, "chosen": [chosen], "rejected": [other[1]]}) + b"\n")
    return path


def _tokens_with_padding(lengths: np.ndarray, pairs_a_batch: int) -> int:
    """DPOTrainer pads both samples of every pair to the longest of a shuffled batch."""
    pairs = np.random.default_rng(0).permutation(lengths.reshape(-1, 2))
    batches = np.split(pairs, range(pairs_a_batch, len(pairs), pairs_a_batch))
    return sum(int(batch.max()) * batch.size for batch in batches)


def _step_times(folder: Path) -> Iterator[Line]:
    from transformers import AutoTokenizer

    data, out = _write_pairs(folder / "few.jsonl", 2 * PAIRS_A_BATCH * STEPS), folder / "training"
    # With the whole vocabulary, the head would be most of this small model.
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
    lines = data.read_text().splitlines()
    tokenizer.train_new_from_iterator(lines, VOCABULARY, show_progress=False).save_pretrained(folder / "tokenizer")
    options = ["--task", "dpo", "--tokenizer", folder / "tokenizer", "--max-length", MAX_LENGTH]
    packer("tokenize", data, "--out", out, *options)
    packer("balance", out, "--dp", 2, "--batch-size", 2 * PAIRS_A_BATCH, "--drop-last")
    packer("export", out, "--to", "trl", "--out", out.with_suffix(".parquet"))
    launch = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    seconds = python([*launch, "-m", "benchmarks.preferences", "train", out]).json()
    ratio, loading = seconds["TRL"] / seconds["packer"], 100 * seconds["packer, loading"] / seconds["packer"]
    yield "step time, TRL's DPOTrainer", f"{1000 * seconds['TRL']:.0f} ms", "", None
    figure = f"{1000 * seconds['packer']:.0f} ms: {ratio:.2f} times as fast"
    yield "  packer.trainers.DPOTrainer", figure, "2 times", ratio >= 2
    yield "  loading, of its step", f"{loading:.2f}%", "under 2%", loading < 2


def _prepare_as_trl(data: Path) -> None:
    """DPOTrainer's own method on all cores, with a stand-in for the little that it asks of its trainer."""
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
    arguments = SimpleNamespace(dataset_num_proc=os.cpu_count(), max_length=None)
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        pairs = datasets.Dataset.from_json(str(data), cache_dir=cache)
        DPOTrainer._prepare_dataset(SimpleNamespace(_tokenizer=tokenizer), pairs, tokenizer, arguments, "train")
        print(json.dumps({"seconds": time.perf_counter() - start}))


def _run_rank(out: Path) -> None:
    """Both trainers, with one model and one pass over the same pairs."""
    import datasets
    import torch.distributed as dist
    import trl
    from transformers import AutoTokenizer, PrinterCallback

    from packer import trainers

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    def timed(load, *arguments):
        start = time.perf_counter()
        batches = load(*arguments)
        loads.append((start, time.perf_counter()))
        return batches

    pairs = datasets.Dataset(pq.read_table(out.with_suffix(".parquet")))
    settings = {"use_cpu": True, "bf16": False, "ddp_backend": "gloo", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": PAIRS_A_BATCH, "num_train_epochs": 1, "max_length": None}
    settings |= {"pad_to_multiple_of": None}
    tokenizer, means = AutoTokenizer.from_pretrained(out / "tokenizer"), {}
    for max_steps in (1, -1):  # the first round only warms up
        for name, kind, data in (("TRL", Tokenized, pairs), ("packer", trainers.DPOTrainer, out)):
            args = trl.DPOConfig(str(out.with_name("run")), max_steps=max_steps, **settings)
            models = small_model(VOCABULARY), small_model(VOCABULARY)
            trainer = kind(*models, args, train_dataset=data, processing_class=tokenizer)
            trainer.remove_callback(PrinterCallback)
            trainer.get_batch_samples, loads = partial(timed, trainer.get_batch_samples), []
            trainer.train()
            means[name] = (time.perf_counter() - loads[0][0]) / len(loads)
            means[f"{name}, loading"] = sum(end - start for start, end in loads) / len(loads)
    if dist.get_rank() == 0:
        print(json.dumps(means))


if __name__ == "__main__":
    job, path = sys.argv[1], Path(sys.argv[2])
    if job == "prepare":
        _prepare_as_trl(path)
    else:
        with process_group():
            _run_rank(path)
