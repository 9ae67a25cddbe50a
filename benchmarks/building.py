"""A build with every stage, against tokenize and balance alone; a rebuild; their growth; and decontamination."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from random import Random

import orjson

from benchmarks.corpus import as_chat, moss_records
from benchmarks.process import Line, packer
from packer.options import DEFAULT_TOKENIZER

SOURCES = ("a", "b", "c", "d")
TEST_QUESTIONS = 1000
MOST_MEGABYTES = 3000
RECIPE = f"""
tokenizer: {DEFAULT_TOKENIZER}
sources:
  a: {{path: a.jsonl, share: 0.3, repeat: 2}}
  b: {{path: b.jsonl, share: 0.25}}
  c: {{path: c.jsonl, share: 0.25}}
  d: {{path: d.jsonl, share: 0.2}}
drop: [duplicate, near_duplicate, empty_answer, repetition]
decontaminate: [test.jsonl]
validation: 0.02
balance: {{dp: 8, max_tokens: 8192}}
check: {{fail_on: [no_stop_token]}}
"""
TWIN_RECIPE = f"""
tokenizer: {DEFAULT_TOKENIZER}
sources: {{twin: twin.jsonl}}
balance: {{max_tokens: 8192}}
decontaminate: """
WORDS = [first + second for first in ("re", "un", "pre", "over", "out") for second in map(str, range(20))]


def measure(folder: Path, full: bool, count: int = 200_000) -> Iterator[Line]:
    cache, out, recipe = folder / "cache", folder / "packed", folder / "recipe.yaml"
    env = {**os.environ, "PACKER_CACHE": str(cache)}
    data = [folder / f"{name}.jsonl" for name in SOURCES]
    recipe.write_text(RECIPE)

    def start_over() -> None:
        """But for the tokenizer, which stays cached for both sides."""
        shutil.rmtree(out, ignore_errors=True)
        shutil.rmtree(cache / "builds", ignore_errors=True)

    _write_sources(data, count // 10)
    packer("tokenize", data[0], "--out", out, env=env)
    start_over()
    small = packer("build", recipe, "--out", out, env=env)
    yield f"{count // 10:,} conversations: build", str(small), "", None

    _write_sources(data, count)
    start_over()
    alone = packer("tokenize", *data, "--out", out, env=env).seconds
    alone += packer("balance", out, "--dp", 8, "--max-tokens", 8192, env=env).seconds
    start_over()
    first, again = (packer("build", recipe, "--out", out, env=env) for _ in range(2))
    recipe.write_text(RECIPE.replace("share: 0.3", "share: 0.28").replace("share: 0.2}", "share: 0.22}"))
    remixed = packer("build", recipe, "--out", out, env=env)
    recipe.write_text(RECIPE)
    yield f"{count:,} conversations: tokenize and balance", f"{alone:.1f} s", "", None
    ratio, samples = first.seconds / alone, first.json()["train"]["samples"]
    yield f"  build, {samples:,} samples", f"{first}: {ratio:.1f} times as long", "3 times", ratio <= 3
    share = again.seconds / first.seconds
    yield "  unchanged rebuild", f"{again}: {share:.0%} of the first", "20%", share <= 0.2
    share = remixed.seconds / first.seconds
    yield "  rebuild with other shares", f"{remixed}: {share:.0%} of the first", "10%", share <= 0.1
    growth = first.seconds / small.seconds
    yield "  ten times the input", f"{growth:.1f} times as long", "12 times", growth <= 12

    yield from _shared_instruction(folder, count // 4, env)

    if full:
        start_over()
        _write_sources(data, 5 * count)
        large = packer("build", recipe, "--out", out, env=env)
        yield (
            f"{5 * count:,} conversations: build",
            str(large),
            f"{MOST_MEGABYTES:,} MB",
            large.megabytes < MOST_MEGABYTES,
        )


def _shared_instruction(folder: Path, count: int, env: dict[str, str]) -> Iterator[Line]:
    """Only a build's measuring depends on the test set, so each timed build finds its source in the cache."""
    random, recipe, out = Random(0), folder / "twin.yaml", folder / "packed"

    def words(number: int) -> str:
        return " ".join(random.choices(WORDS, k=number))

    instruction, ending = words(30), words(10)
    twins: dict[str, Callable[[], str]] = {
        "nothing": lambda: words(45),
        "an instruction": lambda: f"{instruction} {words(15)}",
        "all but three words": lambda: f"{words(1)} {instruction} {words(1)} {ending} {words(1)}",
    }
    seconds = {}
    for name, question in twins.items():
        records = ({"prompt": question(), "completion": words(20)} for _ in range(count))
        (folder / "twin.jsonl").write_bytes(b"\n".join(map(orjson.dumps, records)))
        questions = ({"question": question()} for _ in range(count // 10))
        (folder / "twin-test.jsonl").write_bytes(b"\n".join(map(orjson.dumps, questions)))
        for test_sets in ("[]", "[twin-test.jsonl]"):
            recipe.write_text(TWIN_RECIPE + test_sets)
            seconds[name] = packer("build", recipe, "--out", out, env=env).seconds
    regular = seconds.pop("nothing")
    yield f"{count:,} records, {count // 10:,} test questions: decontaminate", f"{regular:.1f} s", "", None
    for name, its in seconds.items():
        yield f"  if all share {name}", f"{its:.1f} s: {its / regular:.2f} times", "1.5 times", its <= 1.5 * regular


def _write_sources(paths: list[Path], count: int) -> None:
    """And a test set. Its questions come from the same text, so most are reversed, or a fifth of it would match."""
    records = map(as_chat, moss_records(TEST_QUESTIONS + count))
    texts = [record["messages"][1]["content"] for record in islice(records, TEST_QUESTIONS)]
    questions = [{"question": text[::-1] if number % 20 else text} for number, text in enumerate(texts)]
    paths[0].with_name("test.jsonl").write_bytes(b"\n".join(map(orjson.dumps, questions)))
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for number, record in enumerate(records):
            files[number % len(files)].write(orjson.dumps(record) + b"\n")
