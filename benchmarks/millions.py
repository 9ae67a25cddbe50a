"""The memory of `packer balance`, and the time that the loader takes to open, on many synthetic samples.

The samples are short, since neither depends on their tokens. One file of them is linked into tokens/ many times.
"""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import packer
from benchmarks import process
from benchmarks.process import Line
from packer.store.manifest import read_manifest, write_manifest

SAMPLES = 20_000_000
SAMPLES_A_FILE = 20_000
MOST_BYTES = 80
MODES = ["--dp 8 --max-tokens 96 --cost flops --pad-to 2", "--dp 8 --batch-size 8"]


def measure(folder: Path, samples: int = SAMPLES, modes: list[str] = MODES) -> Iterator[Line]:
    small = _one_file(folder)
    large = repeated(small, folder / "large", samples // SAMPLES_A_FILE)
    for flags in modes:
        shutil.rmtree(large / "shards", ignore_errors=True)
        run = process.packer("balance", large, *flags.split(), "--workers", 2)
        size = 1e6 * run.megabytes / run.json()["samples"]
        figure = f"{run}, {size:.0f} bytes a sample"
        yield f"{samples:,} samples, {flags}", figure, f"at most {MOST_BYTES} bytes", size <= MOST_BYTES

    packer.balance(small, dp=8)
    for out, count in (small, SAMPLES_A_FILE), (large, samples):
        opened, first_row = np.min([_opening_times(out) for _ in range(5)], axis=0)
        figure = f"{1000 * opened:.0f} ms, and {1000 * first_row:.0f} ms up to the first row"
        yield f"The loader opens {count:,} samples", figure, "", None


def _one_file(folder: Path) -> Path:
    lengths = np.random.default_rng(0).lognormal(2.3, 0.6, SAMPLES_A_FILE).clip(2, 48).astype(int).tolist()
    records = ({"input_ids": [9] * length, "loss_mask": [1] * length} for length in lengths)
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    packer.tokenize(folder / "data.jsonl", out=folder / "small", workers=1)
    return folder / "small"


def repeated(small: Path, large: Path, times: int) -> Path:
    shutil.copytree(small, large)
    manifest = read_manifest(large / "tokens")
    for number, file in enumerate(manifest["files"] * (times - 1)):
        manifest["files"].append(file | {"name": f"copy-{number:08}.arrow"})
        (large / "tokens" / manifest["files"][-1]["name"]).hardlink_to(large / "tokens" / file["name"])
    write_manifest(large / "tokens", "tokens", manifest)
    return large


def _opening_times(out: Path) -> tuple[float, float]:
    start = time.process_time()
    dataset = packer.ShardDataset(out, 0, 8, proved_apart=True)
    opened = time.process_time()
    next(iter(dataset))
    return opened - start, time.process_time() - start
