"""What `packer check` and `packer stats` say."""

from typing import Any

from packer.cli.output import print_table, say, say_wrapped
from packer.cli.summaries import plan_rows, print_model_needs
from packer.errors import plural, record_at
from packer.options import Check, Stats
from packer.urls import shown
from packer.visible import command_on, visible_line
from packer.warning_table import not_checked_sentences

REJECTED_EXAMPLES = 3  # of each reason


def print_check(result: dict[str, Any], options: Check) -> None:
    # These two keep "passed" from saying too much.
    warnings = f", with {plural(len(result['findings']), 'warning')}" if result.get("findings") else ""
    scope = " (the shards were not checked)" if options.tokens_only else ""
    say(f"{shown(options.dir)}: {'passed' if result['ok'] else 'FAILED'}{warnings}{scope}")
    if "records" in result:
        rejected = ("rejected", f"{result['rejected']:,} of {result['records']:,} records")
        trained = ("trained", f"{result['trained_percent']:.1f}% of the tokens")
        print_table([rejected, trained, *(plan_rows(result) if "spread" in result else [])])
    if "findings" in result:
        say("Warnings:" if result["findings"] else "No warning was found.")
        _print_findings(result, options.dir)
        print_model_needs(result["model_needs"])


def print_stats(result: dict[str, Any], options: Stats) -> None:
    from packer.audit.answers import Answers

    answers = Answers(result, shown(options.dir))
    samples, tokens, verdict = plural(result["samples"], "sample"), plural(result["tokens"], "token"), answers.verdict()
    say(f"{samples}, {tokens}, {result['trained_tokens']:,} of them trained\n\n{verdict.headline}")
    for _, point in verdict.points:
        say_wrapped(point, bullet="- ")
    for key, section in answers.sections.items():
        say(f"\n{section.question}")
        for paragraph in section.paragraphs:
            say_wrapped(paragraph)
        if section.table:
            say()
            print_table(section.table)
        if key == "warnings":
            _print_findings(result, options.dir)
        for reason, examples in result["rejected_examples"].items() if key == "mixture" else ():
            say(f"\n  {reason}: {plural(result['rejected_by_reason'][reason], 'record')}")
            for entry in examples[:REJECTED_EXAMPLES]:
                say_wrapped(f"{record_at(**entry)}: {entry['detail']}", indent=4, bullet="- ")
    for question, answer in answers.other_questions().items():
        say(f"\n{question}")
        say_wrapped(answer)


def _print_findings(result: dict[str, Any], folder: str) -> None:
    for name, warning in result["findings"].items():
        weight = ", serious" if warning["serious"] else ""
        say(f"  {name}{weight}: {plural(warning['samples'], 'sample')}, first at {visible_line(warning['first'])}")
        say_wrapped(warning["meaning"], indent=4)
        say_wrapped(f"Fix: {warning['fix']}", indent=4)
        say(f"    See: {command_on(shown(folder), 'inspect', '--warning', name)}")
    for sentence in not_checked_sentences(result["not_checked"]):
        say_wrapped(sentence)
