"""The whole tokenize command against its peers, and against the floor."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.corpus import write_corpus
from benchmarks.process import Line, Run, packer, python
from packer.options import DEFAULT_TOKENIZER
from packer.workers import WORKER_ENV
from tests import real_tokenizers

CONVERSATIONS = 50_000
PEER_SLICE = 5_000  # on all the conversations, a peer would take minutes
FEW = 20  # a run on so few shows what it costs to start
FLOOR_AIM = 1.4
FIRST_RUN_SECONDS = 1


def moss(folder: Path) -> Iterator[Line]:
    yield from _against(folder, "moss", DEFAULT_TOKENIZER, "the plain MOSS loop", "plain_loop")


def chat(folder: Path) -> Iterator[Line]:
    yield from _against_map(folder, "chat", "qwen", "qwen3")


def agent(folder: Path) -> Iterator[Line]:
    yield from _against_map(folder, "agent", "qwen", "qwen3")


def sentencepiece(folder: Path) -> Iterator[Line]:
    yield from _against_map(folder, "chat", "mistral", "mistral")


def tokenize(data: Path, tokenizer: str, *options: str) -> Run:
    """Into a new folder beside the data, so that no run reuses the chunks of another."""
    out, env = data.parent / "packed", os.environ | {"PACKER_CACHE": str(data.parent / "cache")}
    shutil.rmtree(out, ignore_errors=True)
    return packer("tokenize", data, "--out", out, "--tokenizer", tokenizer, *options, env=env)


def _against_map(folder: Path, layout: str, vocabulary: str, template: str) -> Iterator[Line]:
    tokenizer, marked = real_tokenizers.folder_of(vocabulary), real_tokenizers.TEMPLATES / f"{template}_training.jinja"
    yield from _against(folder, layout, tokenizer, f"datasets.map ({template})", "datasets_map", marked)


def _against(folder: Path, layout: str, tokenizer: str, name: str, peer: str, *arguments: Path) -> Iterator[Line]:
    few, part, data = (write_corpus(folder, layout, count) for count in (FEW, PEER_SLICE, CONVERSATIONS))
    start, sliced = (python(["benchmarks.peers", peer, path, tokenizer, *arguments]).seconds for path in (few, part))
    peer_seconds = start + (sliced - start) * (CONVERSATIONS - FEW) / (PEER_SLICE - FEW)
    figure = f"{peer_seconds:.1f} s, from {start:.1f} s on {FEW} conversations and {sliced:.1f} s on {PEER_SLICE:,}"
    yield f"{name}, {data.stat().st_size / 1e6:.0f} MB", figure, "", None

    added, runs, floors = [], [], []
    for _ in range(3):  # in turns, so that a slow minute falls on all alike
        shutil.rmtree(folder / "cache", ignore_errors=True)
        first, second = tokenize(part, tokenizer), tokenize(part, tokenizer)
        added.append(first.seconds - second.seconds)
        runs.append(tokenize(data, tokenizer, "--no-split-turns"))  # the peers keep each conversation whole
        floors.append(_floor(data, folder / "packed" / "tokenizer" / "tokenizer.json"))
    run, floor, first_adds = sorted(runs)[1], median(floors), median(added)
    yield "  packer, median of 3", f"{run}: {peer_seconds / run.seconds:.1f} times as fast", "", None
    yield "  a first run adds", f"{first_adds:.1f} s", f"{FIRST_RUN_SECONDS} s", first_adds <= FIRST_RUN_SECONDS
    over = run.seconds / floor
    yield "  the floor", f"{floor:.1f} s; packer takes {over:.2f} times that", f"{FLOOR_AIM}", over <= FLOOR_AIM


def _floor(data: Path, tokenizer_json: Path) -> float:
    cores = os.cpu_count() or 1
    parts = [["benchmarks.peers", "floor", data, tokenizer_json, part, cores] for part in range(cores)]
    return python(*parts, env=os.environ | WORKER_ENV).seconds
