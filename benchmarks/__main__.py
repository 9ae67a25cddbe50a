"""make bench, or: python -m benchmarks [SECTION...] [--full]"""

import argparse
import compileall
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import packer
from benchmarks import (
    building,
    cliffs,
    diffing,
    duplicates,
    images,
    millions,
    planning,
    preferences,
    prefixes,
    scaling,
    tokenizing,
    training,
)
from benchmarks.corpus import seed_file, write_corpus
from benchmarks.process import Line
from packer.store.tokens import TokensFolder


def plan(folder: Path) -> Iterator[Line]:
    packer.tokenize(write_corpus(folder, "moss", 20_500), out=folder / "lengths")  # a few are rejected
    yield from planning.measure(TokensFolder(folder / "lengths").sizes()[0])


def main() -> None:
    sections = {
        "moss": tokenizing.moss,
        "chat": tokenizing.chat,
        "agent": tokenizing.agent,
        "sentencepiece": tokenizing.sentencepiece,
        "cliffs": cliffs.measure,
        "plan": plan,
        "millions": millions.measure,
        "train": training.measure,
        "real": training.real_run,
        "duplicates": duplicates.measure,
        "pairs": preferences.measure,
        "prefixes": prefixes.measure,
        "images": images.measure,
        "diff": diffing.measure,
        "build": lambda folder: building.measure(folder, arguments.full),
        "scale": lambda folder: scaling.measure(folder, arguments.full),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}; default: all")
    parser.add_argument("--full", action="store_true", help="also run a million conversations (25 GB of disk)")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    compileall.compile_dir(Path(packer.__file__).parent, quiet=1)  # as pip does when it installs a package
    print(f"{os.cpu_count()} cores; text spliced from {seed_file().name}")
    for name in arguments.sections or sections:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for what, figure, target, met in sections[name](Path(folder)):
                verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
                print(f"{what}: {figure}{verdict}", flush=True)


if __name__ == "__main__":
    main()
