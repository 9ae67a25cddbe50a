"""The commands, made from their options, and how their errors are printed.

A command imports the library only when it runs.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import packer
from packer import options
from packer.arguments import REQUIRED, Option, Options, from_words, kinds_of, option, options_of
from packer.cli import failure_status, summaries
from packer.cli.audits import print_check, print_stats
from packer.cli.diff import print_diff
from packer.cli.inspect import print_inspect
from packer.cli.output import appending_markdown, print_error, print_json, say_wrapped, showing_progress, warn
from packer.errors import PackerError, UsageError, plural
from packer.urls import without_credentials

# The base of the parser's errors is click's ClickException up to typer 0.25, and TyperException after it.
ParserError: Any = next(base for base in reversed(typer.BadParameter.__mro__) if hasattr(base, "format_message"))

# Each command, and what prints its result, given that and the options.
COMMANDS: dict[type[Options], Callable[[Any, Any], None]] = {
    options.Tokenize: lambda result, _: summaries.print_tokenize(result),
    options.Balance: lambda result, _: summaries.print_balance(result),
    options.Check: print_check,
    options.Inspect: lambda result, _: print_inspect(result),
    options.Stats: print_stats,
    options.Report: lambda result, _: summaries.print_report(result),
    options.Diff: lambda result, _: print_diff(result),
    options.Export: lambda result, _: summaries.print_export(result),
    options.Init: lambda result, _: summaries.print_init(result),
    options.Build: lambda result, _: summaries.print_build(result),
}
HAVE_MARKDOWN = (options.Check, options.Diff)


class Printing(Options):
    """The flags that the library lacks."""

    markdown: str | None = option(None, "FILE", "Append the result to this file, as Markdown for a pull request.")
    json: bool = option(False, None, "Print the result as one JSON document.")


app = typer.Typer(
    rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Tokenize chat data with exact loss masks, and write one balanced shard for each data-parallel rank.

    Example: packer tokenize data.jsonl && packer balance --dp 8 && packer check
    """
    if version or context.invoked_subcommand is None:
        print(f"packer {packer.__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


def run(arguments: list[str]) -> int:
    """Run a command, print its error if it has one, and return the exit status."""
    try:
        return app(arguments, prog_name="packer", standalone_mode=False) or 0
    except PackerError as error:
        cause, way_out = error.args
        status = 2 if isinstance(error, UsageError) else failure_status(arguments)
    except ParserError as error:
        command = error.ctx.command_path if getattr(error, "ctx", None) else "packer"
        cause, way_out, status = without_credentials(error.format_message()), f"See `{command} --help`.", 2
    except BrokenPipeError:
        raise
    except OSError as error:
        cause, way_out = f"{error.filename or 'a file'}: {error.strerror or error}.", "Check the path."
        status = failure_status(arguments)
    print_error(cause, way_out, "--json" in arguments)
    return status


def _add(command: type[Options]) -> None:
    declared = {name: option for name, option in options_of(command).items() if option.flags or option.is_positional}
    printing = [option for name, option in options_of(Printing).items() if name == "json" or command in HAVE_MARKDOWN]

    def callback(**parsed: Any) -> None:
        given = {
            name: from_words(option, parsed[name]) if _repeats(option) else parsed[name]
            for name, option in declared.items()
            if parsed[name] not in (None, [], ())
        }
        _run(command, given, Printing(markdown=parsed.get("markdown"), json=parsed["json"]))

    vars(callback)["__signature__"] = inspect.Signature([*map(_parameter, [*declared.values(), *printing])])
    text = inspect.getdoc(command) or ""
    # Left to itself, the parser would cut the summary off with "...".
    app.command(command.__name__.lower(), help=text, short_help=text.partition("\n\n")[0])(callback)


def _repeats(option: Option) -> bool:
    return kinds_of(option.annotation)[0].type in (list, dict)


def _parameter(option: Option) -> inspect.Parameter:
    """The parser gives None for whatever is left out, and leaves most of the checking to the option's kind."""
    kind = kinds_of(option.annotation)[0]
    parsed_as: Any = list[str] if _repeats(option) else kind.type if kind.type in (bool, int, float) else str
    if kind.choices and not option.metavar:
        parsed_as = Literal[kind.choices]
    default = ... if option.default is REQUIRED else None
    if option.is_positional:
        facts = typer.Argument(default, metavar=option.metavar, help=option.help, show_default=False)
    else:
        text = option.help + (" Can be repeated." if _repeats(option) else "")
        facts = typer.Option(default, option.flags, metavar=option.metavar, help=text, show_default=False)
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=facts, annotation=parsed_as)


def _run(command: type[Options], given: dict[str, Any], printing: Printing) -> None:
    asked = command.checked(**given)
    if _uses_default_tokenizer(asked):
        notice = f"Using the default tokenizer, {options.DEFAULT_TOKENIZER}; name your model's with --tokenizer."
        print(notice, file=sys.stderr)
    with showing_progress() if "progress" in options_of(command) else nullcontext() as show:
        if show and command is options.Tokenize:
            given["progress"] = lambda records, share: show(plural(records, "record"), share)
        elif show:
            given["progress"] = show
        result = getattr(packer, command.__name__.lower())(**given)

    for warning in result.get("warnings", ()):
        warn(warning)
    failures = ["{file}: [{rule}] {detail}".format(**failure) for failure in result.get("failures", ())]
    for failure in failures:
        print_error(failure, "", as_json=False)
    if printing.markdown:
        with appending_markdown(Path(printing.markdown), f"packer {command.__name__.lower()}"):
            COMMANDS[command](result, asked)
            for failure in failures:
                say_wrapped(failure, indent=0, bullet="error: ")
    if printing.json:
        print_json(result)
    else:
        COMMANDS[command](result, asked)
    raise typer.Exit(0 if result.get("ok", True) else 1)


def _uses_default_tokenizer(asked: Options) -> bool:
    if not isinstance(asked, options.ForModel) or "tokenizer" in asked.given:
        return False
    if isinstance(asked, options.Inspect):
        from packer.audit.inspect import is_raw_data

        return is_raw_data(asked.path, has_options=False)
    return True


for command in COMMANDS:
    _add(command)
