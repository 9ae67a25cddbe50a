"""What `packer diff` says."""

import json
from typing import Any

from packer import options
from packer.cli.output import print_table, say, times
from packer.errors import plural, record_at
from packer.visible import visible_line

KINDS = {name: name.replace("_", " ") for name in ("same", *options.CHANGES)}
TOTALS = {"samples": "samples", "tokens": "tokens", "trained_tokens": "trained tokens", "rejected": "rejected records"}
BY_LINE = (
    "Samples are matched by file and line, since an earlier packer wrote a folder. So a record that moved counts as "
    "changed. To match by content, run `packer tokenize` again for that folder."
)
MOST_ROWS = 25
LONGEST_VALUE = 50
LONGEST_LINE = 160


def print_diff(result: dict[str, Any]) -> None:
    counts = ", ".join(f"{result[key]:,} {words}" for key, words in KINDS.items() if result[key])
    verdict = f"are alike ({result['same']:,} compared)." if result["alike"] else f"differ ({counts})."
    if result["fail_on"]:
        verdict += f" That {'passes' if result['ok'] else 'fails'} the gate on {', '.join(result['fail_on'])}."
    say(f"{visible_line(result['old'])} -> {visible_line(result['new'])}: the samples {verdict}")
    if rows := [(_short(row["name"]), *_values(row["old"], row["new"])) for row in result["differences"]]:
        _print_some(("setting", "old", "new"), rows)
    else:
        say("\nThe settings, the tokenizer and the template are the same.")
    if lines := [(_short(line, LONGEST_LINE),) for line in result["template_diff"]]:
        _print_some(("the template's changed lines",), lines)
    if result["matched_by"] == "line":
        say(f"\n{BY_LINE}")

    kinds = [kind for kind in KINDS if result[kind] or kind != "weights_changed"]
    by_changes = sorted(result["sources"].items(), key=lambda item: item[1]["same"] - sum(item[1].values()))
    sources = [(_short(name, from_end=True), *(its[kind] for kind in kinds)) for name, its in by_changes]
    _print_some(("source", *(KINDS[kind] for kind in kinds)), sources)
    if not result["alike"]:
        totals = {TOTALS.get(name, f"samples with {name}"): its for name, its in result["totals"].items()}
        totals |= {f"rejected as {reason}": its for reason, its in result["rejected_by_reason"].items()}
        _print_some(("total", "old", "new"), [(name, its["old"], its["new"]) for name, its in totals.items()])
    for example in result["examples"]:
        _print_example(example)


def _print_some(headings: tuple, rows: list[Any]) -> None:
    say()
    print_table([headings, *rows[:MOST_ROWS]])
    if len(rows) > MOST_ROWS:
        say(f"  and {plural(len(rows) - MOST_ROWS, 'more row')}, in --json")


def _values(old: Any, new: Any) -> list[str]:
    """Long values that open alike are shown from shortly before their first difference."""
    texts = ["not set" if value is None else json.dumps(value, ensure_ascii=False) for value in (old, new)]
    start = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0) - LONGEST_VALUE // 2
    return [_short("…" + text[start:] if start > 0 else text) for text in texts]


def _print_example(example: dict[str, Any]) -> None:
    """Where the samples are, and then each passage as it was and as it is."""
    say(f"\nAn example ({KINDS[example['change']]}):")
    sides = {side: example[side] for side in ("old", "new") if example[side]}
    for side, sample in sides.items():
        place = f"{_short(record_at(**sample), from_end=True)}, sample {sample['sample']}"
        part = f" of {sample['part']}" if sample["part"] else ""
        say(f"  {side}: {place}{part}, with loss on {', '.join(sample['trained_roles'])}")
    passages = list(zip(*(sample["passages"] for sample in sides.values()), strict=True))
    if not passages:
        say("  Both read the same, and differ only in their tokens. `packer inspect --tokens` lists those.")
    for both in passages:
        say()
        for side, spans in zip(sides, both, strict=True):
            for span in spans:
                gutter = f"TRAINED{times(span['weight'])} +" if span["trained"] else " masked |"
                say(f"  {side} {gutter} " + visible_line(span["text"].replace("\n", "↵")))


def _short(text: str, longest: int = LONGEST_VALUE, from_end: bool = False) -> str:
    """On one line. The names of files differ at their end."""
    text = visible_line(text)
    if len(text) <= longest:
        return text
    return "…" + text[-longest:] if from_end else text[:longest] + "…"
