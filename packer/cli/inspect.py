"""What `packer inspect` says."""

import json
import os
import sys
from itertools import groupby
from typing import Any

from typer import style

from packer.cli.output import print_table, say, times
from packer.errors import plural, record_at
from packer.visible import visible, visible_line

EXCERPT = 48


def print_inspect(result: dict[str, Any]) -> None:
    if not result["samples"]:
        say("No sample matches.")
    for entry in result["rejected"]:
        say(visible_line(f"{record_at(**entry)} was rejected ({entry['reason']}): {entry['detail']}"))
    views = result["samples"]
    if result["task"] == "dpo":
        for chosen, rejected in zip(views[::2], views[1::2], strict=True):
            _print_pair(chosen, rejected)
    else:
        for view in views:
            _print_sample(view, _heading(_name(view), view))


def _name(view: dict[str, Any]) -> str:
    name = "sample" if view["sample"] is None else f"sample {view['sample']}"
    return f"{name} of validation" if view.get("part") == "validation" else name


def _heading(name: str, view: dict[str, Any]) -> str:
    return visible_line(f"=== {name} from {record_at(**view)} ===")


def _print_pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> None:
    edge = next(span["start"] for span in chosen["stretches"] if span["trained"])
    _print_styled(_heading("pair", chosen), bold=True)
    _print_styled(f"--- prompt, {plural(edge, 'token')} ---", bold=True)
    if "tokens" in chosen:
        _print_tokens(chosen["tokens"][:edge])
    else:
        _print_runs([span for span in chosen["stretches"] if span["end"] <= edge])
    say()
    for side, view in (("chosen", chosen), ("rejected", rejected)):
        fields = {name: value for name, value in view["fields"].items() if name != "chosen"}
        _print_sample(view | {"fields": fields}, f"--- {side} {_name(view)} ---", edge)


def _print_sample(view: dict[str, Any], heading: str, first_token: int = 0) -> None:
    _print_styled(heading, bold=True)
    facts = [("tokens", f"{view['length']:,}, of which {view['trained_tokens']:,} are trained")]
    if "rank" in view:
        facts.append(("place", "rank {rank}, step {step}, row {row}, from token {offset:,} of the row".format(**view)))
    if view.get("shared"):
        facts.append(("shares", f"its first {plural(view['shared'], 'token')} with the sample before it in the row"))
    if view.get("epoch"):
        facts.append(("epoch", f"{view['epoch']}, counting from 0"))
    if view.get("padding"):
        facts.append(("padding", f"followed by {plural(view['padding'], 'token')} with no loss"))
    if view["turns_cut"]:
        facts.append(("shortened", f"from {view['full_length']:,} tokens; turns cut: {view['turns_cut']:,}"))
    if view["notes"]:
        facts.append(("warnings", ", ".join(view["notes"])))
    if "repeats" in view:
        facts.append(("repeats", f"sample {view['repeats']}"))
    facts += [(name, f"{json.dumps(value, ensure_ascii=False):.200}") for name, value in view["fields"].items()]
    print_table(facts)
    say()
    if "tokens" in view:
        _print_tokens(view["tokens"][first_token:])
    else:
        _print_text([span for span in view["stretches"] if span["start"] >= first_token])
    say()


def _print_tokens(tokens: list[dict[str, Any]]) -> None:
    rows = [
        (it["position"], f"{it['id']:>6}", it["role"], f"{it['label']:>6}{times(it['weight'])}", _quoted(it["text"]))
        for it in tokens
    ]
    print_table([("position", "id", "role", "label", "text"), *rows])


def _print_text(stretches: list[dict[str, Any]]) -> None:
    """The text, and then a line for each stretch. What is masked has one line, with all of its roles."""
    _print_runs(stretches)
    rows = []
    for (weight, _), group in groupby(stretches, lambda it: (it["weight"], it["trained"] and it["role"])):
        parts = list(group)
        text, loss = "".join(part["text"] for part in parts), f"trained{times(weight)}" if weight else "masked"
        roles = dict.fromkeys(part["role"] for part in parts if part["role"] != "markup") or ["markup"]
        excerpt = text if len(text) <= EXCERPT else f"{text[: EXCERPT // 2]} … {text[-EXCERPT // 2 :]}"
        rows.append((parts[0]["start"], parts[-1]["end"], loss, ", ".join(roles), _quoted(excerpt)))
    say()
    print_table([("start", "end", "loss", "roles", "text"), *rows])


def _print_runs(stretches: list[dict[str, Any]]) -> None:
    """An image has a line of its own."""
    for (trained, _), run in groupby(stretches, lambda it: (it["trained"], it["start"] if "image" in it else None)):
        _print_lines("".join(part["text"] for part in run), trained)


def _print_lines(text: str, trained: bool) -> None:
    # The gutter tells them apart without colour, and no text can pass for it.
    for row in visible(text).replace("\n", "↵\n").removesuffix("\n").split("\n"):
        _print_styled(
            f"{'TRAINED +' if trained else ' masked |'} {row}", fg="cyan" if trained else None, dim=not trained
        )


def _print_styled(line: str, **look: Any) -> None:
    in_colour = (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    print(style(line, **look) if in_colour else line)


def _quoted(text: str) -> str:
    return f'"{text}"' if text else "(part of the next character)"
