"""The whole tokenize command against its peers, and against the floor."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.process import Line, Run, packer, python
from packer.choices import DEFAULT_TOKENIZER
from packer.workers import ONE_THREAD
from tests import real_tokenizers

CONVERSATIONS = 50_000


def moss(folder: Path) -> Iterator[Line]:
    data = write_corpus(folder, "moss", CONVERSATIONS)
    peer = python(["benchmarks.peers", "plain_loop", data, DEFAULT_TOKENIZER])
    yield from _against("the plain MOSS loop", peer, data, DEFAULT_TOKENIZER, 20, 40)


def chat(folder: Path) -> Iterator[Line]:
    data = write_corpus(folder, "chat", CONVERSATIONS)
    real_tokenizers.qwen().save_pretrained(folder / "qwen")
    for name, tokenizer in (("smollm2", DEFAULT_TOKENIZER), ("qwen3", folder / "qwen")):
        marked = real_tokenizers.TEMPLATES / f"{name}_training.jinja"
        peer = python(["benchmarks.peers", "datasets_map", data, tokenizer, marked])
        yield from _against(f"datasets.map ({name})", peer, data, tokenizer, 10, 20)


def _against(name: str, peer: Run, data: Path, tokenizer: object, must: int, aim: int) -> Iterator[Line]:
    out, cores = data.parent / "packed", os.cpu_count() or 1
    shutil.rmtree(data.parent / "cache", ignore_errors=True)
    env = {**os.environ, "PACKER_CACHE": str(data.parent / "cache")}
    runs = []
    for _ in range(4):
        runs.append(packer("tokenize", data, "--out", out, "--tokenizer", tokenizer, env=env))
        encoder = shutil.copy(out / "tokenizer" / "tokenizer.json", data.parent)
        shutil.rmtree(out)
    first, median = runs[0], sorted(runs[1:])[1]
    parts = [["benchmarks.peers", "floor", data, encoder, part, cores] for part in range(cores)]
    floor = python(*parts, env=os.environ | ONE_THREAD)
    ratio = peer.seconds / median.seconds
    yield f"{name}, {data.stat().st_size / 1e6:.0f} MB", str(peer), "", None
    yield "  packer, median of 3", f"{median}: {ratio:.1f} times as fast", f"{must} times", ratio >= must
    yield "  the same, against the aim", f"{ratio:.1f} times", f"{aim} times", ratio >= aim
    yield "  packer, tokenizer not yet cached", f"{first}: {peer.seconds / first.seconds:.1f} times as fast", "", None
    yield (
        "  the floor",
        f"{floor.seconds:.1f} s; packer takes {median.seconds / floor.seconds:.1f} times that",
        "",
        None,
    )
