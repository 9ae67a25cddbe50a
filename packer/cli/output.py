"""Printing. Users' text passes through `visible`, and is never read as markup."""

import io
import json
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from packer.visible import visible, visible_line
from packer.warning_table import CODE

WIDTH = 100
PERCENT = re.compile(r"[<>]?[\d.]+%")
MOST_MARKDOWN = 30_000  # characters; a GitHub comment holds 65,536, and may be for both `diff` and `check`
SECONDS_A_LINE = 5  # of progress, so a short run prints none


def print_json(result: object) -> None:
    print(json.dumps(result, indent=1))


def say(text: str = "") -> None:
    print(visible(text))


def say_wrapped(text: str, indent: int = 2, bullet: str = "") -> None:
    """A paragraph. What stands in backticks stays on one line, so that it can be copied."""
    glued = CODE.sub(lambda code: code[0].replace(" ", "\0"), visible_line(text))
    lines = textwrap.wrap(glued, WIDTH - indent - len(bullet), break_on_hyphens=False, break_long_words=False)
    for number, line in enumerate(lines):
        print(" " * indent + (" " * len(bullet) if number else bullet) + line.replace("\0", " "))


def warn(text: str) -> None:
    print(f"warning: {visible_line(text)}", file=sys.stderr)


def print_error(cause: str, way_out: str, as_json: bool) -> None:
    print("error: " + "\n       ".join(visible_line(line) for line in (cause, way_out) if line), file=sys.stderr)
    if as_json:
        print_json({"error": cause, "way_out": way_out})


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Columns that hold numbers go to the right. The last column is not padded, so it may hold any script."""
    rows = list(rows)
    cells = [[f"{cell:,}" if isinstance(cell, int) else visible_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [
        any(isinstance(cell, int) or PERCENT.fullmatch(str(cell)) for cell in column)
        for column in zip(*rows, strict=True)
    ]
    for row in cells:
        aligned = (
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        )
        print("  " + "  ".join(aligned).rstrip())


def times(weight: float) -> str:
    """What stands after a trained text or token to show its weight. The usual ones need no showing."""
    return "" if weight in (0, 1) else f" x{weight:g}"


def counted(counts: dict[str, int]) -> str:
    return f" ({', '.join(f'{count:,} {name}' for name, count in counts.items())})" if counts else ""


@contextmanager
def appending_markdown(path: Path, heading: str) -> Iterator[None]:
    """What the block prints goes to the file as code, in which GitHub finds no link, image, HTML or mention."""
    with redirect_stdout(io.StringIO()) as printed:
        yield
    text = printed.getvalue()
    if len(text) > MOST_MARKDOWN:
        text = f"{text[:MOST_MARKDOWN]}…\n\nThe rest did not fit. Run the command in a terminal to see it all.\n"
    text = re.sub("(?m)^(?= {0,3}```)", "    ", text)  # so far indented, a line cannot close the block
    with path.open("a", encoding="utf-8") as file:
        file.write(f"### {heading}\n\n```text\n{text}```\n\n")


@contextmanager
def showing_progress() -> Iterator[Callable[[str, float | None], None]]:
    """A bar on a terminal, and plain lines anywhere else.

    Gives a function of what is being done, and the share that is done if that is known.
    """
    if not sys.stderr.isatty():
        yield _plain_lines()
        return
    from rich import progress
    from rich.console import Console

    words = progress.TextColumn("{task.description}", markup=False)
    columns = (words, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)

        def show(doing: str, share: float | None) -> None:
            bar.tasks[0].total = None if share is None else 1  # `update` cannot take a total back
            done = min(share or 0, 0.999)  # a bar that was once full stops its clock
            bar.update(task, description=visible_line(doing), completed=done)

        yield show


def _plain_lines() -> Callable[[str, float | None], None]:
    last = time.monotonic()

    def show(doing: str, share: float | None) -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_A_LINE:
            last = time.monotonic()
            print(visible_line(doing) + ("" if share is None else f" ({share:.0%})"), file=sys.stderr, flush=True)

    return show
