"""What `packer diff` says, in a terminal and as Markdown."""

import json
from collections.abc import Iterator
from typing import Any

from packer import options
from packer.cli import markdown
from packer.cli.output import print_table, say
from packer.errors import plural, record_at
from packer.visible import times, visible_line

KINDS = {name: name.replace("_", " ") for name in ("same", *options.CHANGES)}
TOTALS = {"samples": "samples", "tokens": "tokens", "trained_tokens": "trained tokens", "rejected": "rejected records"}
TOTALS |= {"weight": "sum of weights"}
BY_LINE = (
    "Samples are matched by file and line, since an earlier packer wrote a folder. So a record that moved counts as "
    "changed. To match by content, run `packer tokenize` again for that folder."
)
SAME_TEXT = "Both read the same, and differ only in their tokens. `packer inspect --tokens` lists those."
MOST_ROWS = 25
LONGEST_VALUE = 50
LONGEST_LINE = 160
MOST_MARKDOWN_BYTES = 50_000  # a GitHub comment holds 65,536 characters, and `check` may add to it


def print_diff(result: dict[str, Any]) -> None:
    say(f"{visible_line(result['old'])} -> {visible_line(result['new'])}: {_verdict(result)}")
    for sentence, rows, lines in _sections(result):
        say(f"\n{sentence}" if sentence else "")
        print_table(rows)
        for line in lines:
            say(f"  {line}".rstrip())


def diff_as_markdown(result: dict[str, Any]) -> list[str]:
    blocks = [f"### packer diff: {_verdict(result)}"]
    for sentence, rows, lines in _sections(result):
        cells = [[markdown.code(cell) if isinstance(cell, str) else cell for cell in row] for row in rows[1:]]
        body = markdown.table([rows[0], *cells]) if rows else markdown.fenced(lines, "diff") if lines else ""
        if len("".join([*blocks, body]).encode()) > MOST_MARKDOWN_BYTES:
            return [*blocks, "The rest did not fit. Run `packer diff` in a terminal to see it all."]
        blocks += filter(None, [sentence, body])
    return blocks


def _sections(result: dict[str, Any]) -> Iterator[tuple[str, list[tuple], list[str]]]:
    """Each has a sentence of packer's, and then a table or some lines. All three may be empty."""
    if result["differences"]:
        yield "", [("setting", "old", "new"), *_difference_rows(result)], []
    else:
        yield "The settings, the tokenizer and the template are the same.", [], []
    if lines := [_short(line, LONGEST_LINE) for line in result["template_diff"]]:
        if len(lines) > MOST_ROWS:
            lines[MOST_ROWS:] = [f"  and {plural(len(lines) - MOST_ROWS, 'more line')}, in --json"]
        yield "The template changed:", [], lines
    if result["matched_by"] == "line":
        yield BY_LINE, [], []
    yield "", _source_table(result), []
    if not result["alike"]:
        totals = {TOTALS.get(name, f"samples with {name}"): its for name, its in result["totals"].items()}
        totals |= {f"rejected as {reason}": its for reason, its in result["rejected_by_reason"].items()}
        yield "", [("total", "old", "new"), *((name, its["old"], its["new"]) for name, its in totals.items())], []
    for example in result["examples"]:
        yield f"An example ({KINDS[example['change']]}):", [], _example_lines(example)


def _verdict(result: dict[str, Any]) -> str:
    if result["alike"]:
        return f"the samples are alike ({result['same']:,} compared)."
    counts = (f"{result[key]:,} {words}" for key, words in KINDS.items() if result[key])
    gate = f" That {'passes' if result['ok'] else 'fails'} the gate on {', '.join(result['fail_on'])}."
    return f"the samples differ ({', '.join(counts)}).{gate if result['fail_on'] else ''}"


def _difference_rows(result: dict[str, Any]) -> list[tuple[str, str, str]]:
    rows = [(_short(row["name"]), *_values(row["old"], row["new"])) for row in result["differences"]]
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS:] = [(f"{len(rows) - MOST_ROWS:,} more, in --json", "…", "…")]
    return rows


def _values(old: Any, new: Any) -> tuple[str, str]:
    """Long values that open alike are shown from shortly before their first difference."""
    before, after = ("not set" if value is None else json.dumps(value, ensure_ascii=False) for value in (old, new))
    alike = next((index for index, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), 0)
    if alike > LONGEST_VALUE // 2 and max(len(before), len(after)) > LONGEST_VALUE:
        before, after = ("…" + text[alike - LONGEST_VALUE // 4 :] for text in (before, after))
    return _short(before), _short(after)


def _source_table(result: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The sources with the most changes come first."""
    kinds = [kind for kind in KINDS if result[kind] or kind != "weights_changed"]
    by_changes = sorted(result["sources"].items(), key=lambda item: item[1]["same"] - sum(item[1].values()))
    rows = [(_short(name, from_end=True), *(counts[kind] for kind in kinds)) for name, counts in by_changes]
    if len(rows) > MOST_ROWS:
        rest = rows[MOST_ROWS:]
        rows[MOST_ROWS:] = [(plural(len(rest), "more source"), *map(sum, list(zip(*rest, strict=True))[1:]))]
    if len(rows) > 1:
        rows.append(("all", *(result[kind] for kind in kinds)))
    return [("source", *(KINDS[kind] for kind in kinds)), *rows]


def _example_lines(example: dict[str, Any]) -> list[str]:
    """Where the samples are, and then each passage as it was and as it is."""
    sides = {side: example[side] for side in ("old", "new") if example[side]}
    lines = []
    for side, sample in sides.items():
        place = f"{_short(record_at(sample['source'], sample['line']), from_end=True)}, sample {sample['sample']}"
        part = f" of {sample['part']}" if sample["part"] else ""
        lines.append(f"{side}: {place}{part}, with loss on {', '.join(sample['trained_roles'])}")
    passages = list(zip(*(sample["passages"] for sample in sides.values()), strict=True))
    for both in passages:
        lines.append("")
        for side, spans in zip(sides, both, strict=True):
            for span in spans:
                gutter = f"TRAINED{times(span['weight'])} +" if span["trained"] else " masked |"
                lines.append(f"{side} {gutter} " + visible_line(span["text"].replace("\n", "↵")))
    return lines if passages else [*lines, SAME_TEXT]


def _short(text: str, longest: int = LONGEST_VALUE, from_end: bool = False) -> str:
    """On one line. The names of files differ at their end."""
    text = visible_line(text)
    if len(text) <= longest:
        return text
    return "…" + text[-longest:] if from_end else text[:longest] + "…"
