"""What `packer stats` says."""

import math
from typing import Any

from packer.cli.check import print_findings
from packer.cli.output import print_table, say, say_wrapped
from packer.errors import plural, record_at
from packer.options import Stats
from packer.urls import shown

BAR = 40
REJECTED_EXAMPLES = 3  # of each reason


def print_stats(result: dict[str, Any], options: Stats) -> None:
    from packer.audit.answers import IDLE, Answers

    answers = Answers(result, shown(options.dir))
    samples, tokens = plural(result["samples"], "sample"), plural(result["tokens"], "token")
    say(f"{samples}, {tokens}, {result['trained_tokens']:,} of them trained")
    verdict = answers.verdict()
    say(f"\n{verdict.headline}")
    for point in verdict.points:
        say_wrapped(point.text, bullet="- ")

    _print_answer(answers.questions["warnings"], answers.warnings())
    print_findings(result["findings"], result["not_checked"], options.dir)
    _print_answer(answers.questions["length"], answers.length())
    _print_histogram(result["truncation"]["full_lengths"]["histogram"])
    _print_shares(*answers.limit_table())
    _print_answer(answers.questions["mixture"], answers.mixture())
    _print_shares(*answers.source_table())
    for reason, examples in result["rejected_examples"].items():
        say()
        say_wrapped(f"{reason}: {answers.dropped_for(reason)}")
        for entry in examples[:REJECTED_EXAMPLES]:
            say_wrapped(f"{record_at(**entry)}: {entry['detail']}", indent=4, bullet="- ")
    _print_answer(answers.questions["balance"], answers.balance() + ([IDLE] if result["balance"] else []))
    _print_answer(answers.questions["masks"], answers.endings())
    _print_shares(*answers.role_table())
    for question, answer in answers.other_questions():
        _print_answer(question, [answer])


def _print_answer(question: str, paragraphs: list[str]) -> None:
    say(f"\n{question}")
    for paragraph in paragraphs:
        say_wrapped(paragraph)


def _print_shares(headings: list[str], rows: list[list[object]]) -> None:
    """The last column is a share."""
    say()
    print_table([headings, *([*row[:-1], f"{row[-1]:>6}"] for row in rows)])


def _print_histogram(histogram: list[dict[str, int]]) -> None:
    tallest = max(bar["records"] for bar in histogram)
    rows: list[Any] = [("tokens", "records", "# whole, x cut or too long")]
    for bar in histogram:
        whole, cut = (math.ceil(BAR * count / tallest) for count in (bar["records"] - bar["cut"], bar["cut"]))
        rows.append(("{from:,} to {to:,}".format(**bar), bar["records"], "#" * whole + "x" * cut))
    say()
    print_table(rows)
