"""Irregular input against its regular twin, long traces against their template, and split turns."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import packer
from benchmarks.corpus import write_corpus
from benchmarks.process import Line, Run
from benchmarks.tokenizing import FEW, tokenize
from tests import real_tokenizers

CONVERSATIONS = 20_000
TWIN_AIM = 1.5
TRACE_LENGTHS = (400, 2_000)
TRACE_AIM = 5
MAX_LENGTH = 1_000_000  # so that no trace is cut
TWINS = (
    ("ragged white space, Qwen3", "qwen", "tidy", "chat"),
    ("ragged white space, Mistral", "mistral", "tidy", "chat"),
    ("a date for each record, Llama 3.1", "llama3", "one_date", "many_dates"),
)


def measure(folder: Path) -> Iterator[Line]:
    yield from twins(folder)
    yield from split_turns(folder)
    for template in ("gemma4", "gptoss"):
        yield from traces(folder, template)


def twins(folder: Path) -> Iterator[Line]:
    for name, vocabulary, *layouts in TWINS:
        regular, irregular = (_best_run(folder, layout, vocabulary) for layout in layouts)
        ratio = irregular.seconds / regular.seconds
        figure = f"{irregular.seconds:.1f} s against {regular.seconds:.1f} s: {ratio:.2f} times as long"
        yield name, figure, f"{TWIN_AIM}", ratio <= TWIN_AIM


def split_turns(folder: Path) -> Iterator[Line]:
    whole, split = (_best_run(folder, "agent", "qwen", flag) for flag in ("--no-split-turns", "--split-turns"))
    ratio, tokens = split.seconds / whole.seconds, split.json()["tokens"] / whole.json()["tokens"]
    figure = f"{split.seconds:.1f} s against {whole.seconds:.1f} s: {ratio:.2f} times as long"
    yield "agents' runs split into turns, Qwen3", f"{figure}, for {tokens:.2f} times the tokens", "", None


def traces(folder: Path, template: str) -> Iterator[Line]:
    """Both sides run in this process, and packer's time is what it takes beyond a trace of 4 messages."""
    name, path = real_tokenizers.folder_of("every_tag"), real_tokenizers.TEMPLATES / f"{template}.jinja"
    tokenizer = real_tokenizers.load(name)
    tokenizer.chat_template, tokenizer.model_max_length = path.read_text(), MAX_LENGTH

    def seconds(length: int) -> tuple[float, float]:
        data, out = write_corpus(folder, "trace", length), tempfile.mkdtemp(dir=folder)
        record = json.loads(data.read_bytes())
        start = time.process_time()
        packer.tokenize(data, out=out, tokenizer=name, chat_template=str(path), max_length=MAX_LENGTH, workers=1)
        between = time.process_time()
        tokenizer.apply_chat_template(record["messages"], tools=record["tools"])
        return between - start, time.process_time() - between

    seconds(4)  # both sides load and compile
    fixed, _ = seconds(4)
    for length in TRACE_LENGTHS:
        ours, theirs = seconds(length)
        ratio = (ours - fixed) / theirs
        figure = f"{ours - fixed:.2f} s of CPU against apply_chat_template's {theirs:.2f} s: {ratio:.1f} times as long"
        yield f"a trace of {length:,} messages, {template}", figure, f"{TRACE_AIM}", ratio <= TRACE_AIM


def _best_run(folder: Path, layout: str, vocabulary: str, *options: str) -> Run:
    tokenizer = real_tokenizers.folder_of(vocabulary)
    tokenize(write_corpus(folder, layout, FEW), tokenizer)  # so that the tokenizer is cached
    return min(tokenize(write_corpus(folder, layout, CONVERSATIONS), tokenizer, *options) for _ in range(2))
