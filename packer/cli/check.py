"""What `packer check` says, in a terminal and as Markdown."""

from typing import Any

from packer.cli import markdown
from packer.cli.output import print_table, say, say_wrapped
from packer.cli.summaries import plan_rows, print_model_needs
from packer.errors import plural
from packer.options import Check
from packer.urls import shown
from packer.visible import command_on, visible_line
from packer.warning_table import not_checked_sentences

MOST_FAILURES = 20  # in Markdown, which has to fit a comment


def print_check(result: dict[str, Any], options: Check) -> None:
    say(f"{shown(options.dir)}: {'passed' if result['ok'] else 'FAILED'}{_scope(result, options.tokens_only)}")
    if "records" in result:
        print_table(
            [
                ("rejected", f"{result['rejected']:,} of {result['records']:,} records"),
                ("trained", f"{result['trained_percent']:.1f}% of the tokens"),
                *(plan_rows(result) if "spread" in result else []),
            ]
        )
    if "findings" in result:
        say("Warnings:" if result["findings"] else "No warning was found.")
        print_findings(result["findings"], result["not_checked"], options.dir)
        print_model_needs(result["model_needs"])


def print_findings(found: dict[str, Any], not_checked: dict[str, Any], folder: str) -> None:
    """The arguments are what `Audit.found` and `Audit.not_checked` return."""
    for name, warning in found.items():
        weight = ", serious" if warning["serious"] else ""
        say(f"  {name}{weight}: {plural(warning['samples'], 'sample')}, first at {visible_line(warning['first'])}")
        say_wrapped(warning["meaning"], indent=4)
        say_wrapped(f"Fix: {warning['fix']}", indent=4)
        say(f"    See: {command_on(shown(folder), 'inspect', '--warning', name)}")
    for sentence in not_checked_sentences(not_checked):
        say_wrapped(sentence)


def _scope(result: dict[str, Any], tokens_only: bool) -> str:
    """What keeps "passed" from saying too much."""
    warnings = f", with {plural(len(result['findings']), 'warning')}" if result.get("findings") else ""
    return warnings + (" (the shards were not checked)" if tokens_only else "")


def check_as_markdown(result: dict[str, Any], options: Check) -> list[str]:
    """For the summary of a GitHub job, or a comment on a pull request."""
    blocks = [f"### packer check {'passed' if result['ok'] else 'failed'}{_scope(result, options.tokens_only)}"]
    if failures := result["failures"]:
        rows = [
            (markdown.code(failure["file"]), markdown.escaped(failure["rule"]), markdown.escaped(failure["detail"]))
            for failure in failures[:MOST_FAILURES]
        ]
        blocks.append(markdown.table([("File", "Rule", "Cause"), *rows]))
        if len(failures) > MOST_FAILURES:
            blocks.append(f"The log has {plural(len(failures) - MOST_FAILURES, 'more failure')}.")
    if "findings" in result:
        blocks += [_warnings_table(result["findings"]), *not_checked_sentences(result["not_checked"])]
        blocks += result["model_needs"]
    if figures := _figures(result):
        blocks.append(markdown.table([("Figure", "Value"), *figures]))
    return blocks


def _warnings_table(found: dict[str, Any]) -> str:
    """The meanings and the fixes are packer's own Markdown."""
    rows = [
        (
            f"`{name}`{' (serious)' if warning['serious'] else ''}",
            warning["samples"],
            markdown.code(warning["first"]),
            f"{warning['meaning']} {warning['fix']}".replace("|", "\\|"),
        )
        for name, warning in found.items()
    ]
    return markdown.table([("Warning", "Samples", "First", "What to do"), *rows]) if rows else "No warning was found."


def _figures(result: dict[str, Any]) -> list[tuple[str, object]]:
    figures: list[tuple[str, object]] = []
    if "records" in result:
        figures += [
            ("Records", result["records"]),
            ("Rejected", f"{result['rejected']:,} ({result['rejected_percent']:.2f}%)"),
            ("Trained tokens", f"{result['trained_percent']:.1f}%"),
        ]
    if "spread" in result:
        figures += [
            ("Samples", result["samples"]),
            ("Ranks", result["settings"]["dp"]),
            ("Steps", result["steps"]),
            ("Spread", f"{result['spread']:,} tokens"),
            *((f"Idle in {cost}", f"{idle:.3f}%") for cost, idle in result["idle_percent"].items()),
        ]
    return figures
