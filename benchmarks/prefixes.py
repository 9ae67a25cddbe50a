"""--share-prefixes: the time of an epoch with it and without, and what it adds to `packer balance`."""

import json
import random
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import packer
from benchmarks import process
from benchmarks.corpus import seed_file
from benchmarks.millions import repeated
from benchmarks.process import Line
from packer.model import Json
from packer.options import DEFAULT_TOKENIZER

EPOCH_SAMPLES, MAX_TOKENS = 16, 1024
GROUPS = "groups of 8"
SAMPLES, PART_SAMPLES = 1_000_000, 20_000
SAMPLES_A_RECORD = {"pairs": 2, "split turns": 4, GROUPS: 8, "one list of tools": 1}


def measure(folder: Path) -> Iterator[Line]:
    yield from epochs(folder)
    yield from planning(folder)


def epochs(folder: Path, samples: int = EPOCH_SAMPLES) -> Iterator[Line]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TOKENIZER, dtype=torch.float32).train()
    for kind in SAMPLES_A_RECORD:
        out = _tokenized(folder, kind, samples)
        caps: Json = {"max_tokens": MAX_TOKENS} | ({"group_by": "group", "batch_size": 8} if kind == GROUPS else {})
        ways = []
        for shares in False, True:
            packer.balance(out, dp=1, share_prefixes=shares, **caps)
            ways.append(list(packer.ShardDataset(out, model=model)))
        ways[1][0].loss(model).backward()  # to warm up
        # The ways take turns, so that a slow spell of the machine falls on both.
        turns = sorted(((at + 0.5) / len(rows), way, at) for way, rows in enumerate(ways) for at in range(len(rows)))
        seconds = [0.0, 0.0]
        for _, way, at in turns:
            start = time.perf_counter()
            ways[way][at].loss(model).backward()
            seconds[way] += time.perf_counter() - start
        plain, shared = (sum(len(row.layout.ids) for row in rows) for rows in ways)
        kept = (1 - seconds[1] / seconds[0]) / (1 - shared / plain)
        figure = f"from {plain:,} to {shared:,} tokens, from {seconds[0]:.1f} to {seconds[1]:.1f} s: {kept:.0%}"
        yield f"an epoch of {kind}", figure, "the time saved is 85% of the tokens saved", kept >= 0.85


def planning(folder: Path, samples: int = SAMPLES) -> Iterator[Line]:
    """A million samples are one part's files, linked many times."""
    for kind, caps in ("pairs", "--max-tokens 8192"), ("split turns", "--batch-size 32"):
        large = repeated(_tokenized(folder, kind, PART_SAMPLES), folder / "large", samples // PART_SAMPLES)
        flags = ["balance", large, "--dp", 8, *caps.split(), "--workers", 1]
        plain, shared = process.packer(*flags), process.packer(*flags, "--share-prefixes")
        what, idle = f"{shared.json()['samples']:,} samples of {kind}, {caps}", shared.json()["idle_percent"]["tokens"]
        yield what, f"from {plain} to {shared}", "at most 3 times as long", shared.seconds <= 3 * plain.seconds
        yield what, f"{idle:.2f}% idle", "under 0.5%", idle < 0.5
        shutil.rmtree(large)


def _tokenized(folder: Path, kind: str, samples: int) -> Path:
    words = [word for word in seed_file().read_text().split() if word.isascii() and word.isalpha()]
    draw = random.Random(0)

    def says(role: str, usual: int) -> Json:
        return {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(usual // 2, usual * 3 // 2)))}

    records, tools = list[Json](), says("system", 120)
    for number in range(samples // SAMPLES_A_RECORD[kind]):
        start = [says("system", 8), says("user", 60)]
        if kind == "pairs":
            records.append({"prompt": start, "chosen": [says("assistant", 40)], "rejected": [says("assistant", 40)]})
        elif kind == "split turns":
            records.append({"messages": [start[0], *(says(role, 20) for role in ["user", "assistant"] * 4)]})
        elif kind == GROUPS:
            records += [{"messages": [*start, says("assistant", 40)], "group": number} for _ in range(8)]
        else:
            records.append({"messages": [tools, says("user", 12), says("assistant", 12)]})
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    options: Json = {"task": "dpo"} if kind == "pairs" else {"keep": ["group"]} if kind == GROUPS else {}
    packer.tokenize(folder / "data.jsonl", out=folder / "small", split_turns=kind == "split turns", **options)
    return folder / "small"
