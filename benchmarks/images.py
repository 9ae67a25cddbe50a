"""Records with images: tokenize and balance, against the model's processor alone. Both run on one core."""

import io
import random
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.process import Line, packer
from tests.support import assistant, chat, user, write_jsonl
from tests.vision import SMOLVLM, text

RECORDS = 10_000
PROCESSED = 100  # the processor would take most of an hour for all
QUESTION, ANSWER = "What does it show?", assistant("An ellipse of one colour, on a ground of another.")


def measure(folder: Path, count: int = RECORDS) -> Iterator[Line]:
    rng = random.Random(0)
    drawn = [_drawn(rng) for _ in range(min(count, 2000))]
    records = []
    for number in range(10 * count):
        # Bytes after a JPEG's end make it another file, at no cost of drawing.
        (folder / f"{number}.jpg").write_bytes(drawn[number % len(drawn)] + b"%d" % number)
        records.append(chat(user(f"<image>{QUESTION}"), ANSWER, image=f"{number}.jpg"))

    def prepare(some: list[dict]) -> tuple[float, float]:
        data, out = write_jsonl(folder / "data.jsonl", some), folder / f"packed-{len(some)}"
        runs = [packer("tokenize", data, "--out", out, "--tokenizer", SMOLVLM, "--workers", 1)]
        runs.append(packer("balance", out, "--dp", 8, "--max-tokens", 8192, "--workers", 1))
        return sum(run.seconds for run in runs), max(run.megabytes for run in runs)

    (seconds, megabytes), (more_seconds, more_megabytes) = prepare(records[:count]), prepare(records)
    theirs = _processor_seconds([folder / f"{number}.jpg" for number in range(min(count, PROCESSED))]) * count
    ratio, growth = theirs / seconds, more_megabytes / megabytes
    yield f"SmolVLM's processor, {count:,} images", f"{theirs:,.0f} s, from the first {PROCESSED}", "", None
    yield "  packer", f"{seconds:.1f} s, {megabytes:,.0f} MB: {ratio:.0f} times as fast", "20 times", ratio >= 20
    yield "  ten times the input", f"{more_seconds:.1f} s, {more_megabytes:,.0f} MB", "flat memory", growth < 1.25


def _drawn(rng: random.Random) -> bytes:
    width, height = rng.randint(200, 1000), rng.randint(200, 1000)
    image, file = Image.new("RGB", (width, height), rng.randrange(1 << 24)), io.BytesIO()
    ImageDraw.Draw(image).ellipse((20, 20, width - 20, height - 20), fill=rng.randrange(1 << 24))
    image.save(file, "JPEG")
    return file.getvalue()


def _processor_seconds(paths: list[Path]) -> float:
    """For one record."""
    from transformers import AutoProcessor

    processor, start = AutoProcessor.from_pretrained(SMOLVLM), time.process_time()
    for path in paths:
        messages = [user([{"type": "image", "path": str(path)}, text(QUESTION)]), assistant([text(ANSWER["content"])])]
        processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="np")
    return (time.process_time() - start) / len(paths)
