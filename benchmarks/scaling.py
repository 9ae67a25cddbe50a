"""Time and memory of the whole path as the input grows."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.process import Line, packer

MOST_MEGABYTES = 1500


def measure(folder: Path, full: bool) -> Iterator[Line]:
    out, totals = folder / "packed", {}
    packer("tokenize", write_corpus(folder, "moss", 10), "--out", out)  # so that the tokenizer is cached
    for count in (20_000, 200_000, 1_000_000)[: 3 if full else 2]:
        data = write_corpus(folder, "moss", count)
        size = data.stat().st_size
        runs = {"tokenize": packer("tokenize", data, "--out", out, "--workers", 2)}
        data.unlink()
        runs["balance"] = packer("balance", out, "--dp", 8, "--workers", 2)
        runs["check"] = packer("check", out, "--workers", 2)
        yield f"{count:,} conversations, {size / 1e6:,.0f} MB: tokenize", str(runs["tokenize"]), "", None
        for name, share in ("balance", 1), ("check", 0.25 if count >= 200_000 else 1):
            is_met = runs[name].seconds <= share * runs["tokenize"].seconds
            yield f"  {name}", str(runs[name]), f"at most {share:.0%} of tokenize's time", is_met
        seconds, megabytes = sum(run.seconds for run in runs.values()), max(run.megabytes for run in runs.values())
        totals[count] = seconds, megabytes
        yield (
            "  all three",
            f"{seconds:.1f} s, {megabytes:,.0f} MB",
            f"{MOST_MEGABYTES:,} MB",
            megabytes < MOST_MEGABYTES,
        )
        if count == 1_000_000:
            yield "  inspect --sample", str(packer("inspect", out, "--sample", 900_000)), "", None
            yield "  inspect --line", str(packer("inspect", out, "--line", 900_000)), "", None
            report = packer("report", out, "--out", folder / "report.html")
            megabytes = report.json()["bytes"] / 1e6
            yield "  report", f"{report}; a page of {megabytes:.1f} MB", "5 MB", megabytes < 5
        shutil.rmtree(out)
    time, memory = (large / small for small, large in zip(totals[20_000], totals[200_000], strict=True))
    yield "time, from 20,000 to 200,000", f"{time:.1f} times", "12 times", time <= 12
    yield "memory, from 20,000 to 200,000", f"{memory:.2f} times", "1.5 times", memory <= 1.5
