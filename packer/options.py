"""Every option, declared once: its type, default, help and check. arguments.py says what is made of a declaration.

To add an option, add a field to one of these groups and read it where it is used. `packer --help` imports this file,
so it imports nothing heavy.
"""

import datetime
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from packer.arguments import REQUIRED, Kind, Options, argument, option
from packer.errors import UsageError, require_no_url
from packer.urls import is_url
from packer.warning_table import WARNINGS

if TYPE_CHECKING:
    from packer.read.portions import Reading

TrainOn = Literal["dialogue", "assistant", "last", "all"]
Task = Literal["sft", "dpo", "kto"]
SpecialText = Literal["text", "token"]
Strip = Literal["reasoning", "tools"]
Cost = Literal["tokens", "flops"]
Method = Literal["best", "kk", "lpt"]
Target = Literal["trl", "trl-reward", "hf", "megatron", "axolotl", "llamafactory", "datasets", "jsonl"]

# For each reason under `dropped` in a plan, the flag that allowed it.
WHY_IN_NO_SHARD = {"last": "--drop-last", "incomplete_group": "--drop-incomplete"}

COLUMNS = (
    *("messages", "system", "prompt", "reasoning", "completion", "tools", "text"),
    *("chosen", "rejected", "label", "weight"),
)
DEFAULT_FOLDER = "packed"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_LENGTH = 2048
DEFAULT_BATCH_SIZE = 8
MAX_REPEAT = 1000
MAX_WEIGHT = 1_000_000  # weights multiply, and their product must fit a float32
# The default limits of `packer check`. The spread's is a share of the mean rank's total.
MAX_IDLE_PERCENT = 5
MAX_SPREAD_PERCENT = 1


# The kinds of values. What a check raises follows the option's name in a sentence.


def _local(path: str) -> str:
    if "\0" in path:
        raise ValueError
    require_no_url("", path)
    return path


def _utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("holds bytes that are not UTF-8.") from None
    return text


def _encoding(name: str) -> str:
    "a".encode(name)
    return name


def _line(line: int | str) -> int | str:
    number = str(line).rpartition(":")[2]
    if not (number.isdecimal() and int(number)):
        raise UsageError(f"is {str(line)!r}; it must be N or FILE:N, counting from 1.")
    return line


def _each_once(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _budget(text: str) -> int:
    if not (given := re.fullmatch(r"([\d_.]+) ?([kMB])", text)):
        raise ValueError
    return max(1, round(float(given[1]) * {"k": 1e3, "M": 1e6, "B": 1e9}[given[2]]))


def _kept_fields(names: list[str]) -> list[str]:
    from packer.store.kept import TAKEN

    for name in names:
        if name in TAKEN:
            raise UsageError(f"{name}: packer writes a column of that name.", "Rename the field in the data.")
    return _each_once(names)


def _template_vars(variables: dict) -> dict[str, Any]:
    for name in variables:
        if (
            not isinstance(name, str)
            or not name.isidentifier()
            or name in ("messages", "tools", "add_generation_prompt")
        ):
            raise UsageError(f"{name}: is not a variable that can be set.", "Give --template-var NAME=VALUE.")
    return _as_json(variables)


def _as_json(values: dict) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(values))
    except (TypeError, ValueError) as error:
        raise UsageError(f"has a wrong value; each must be a JSON value ({error}).") from None


def _columns(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    columns = {name: _each_once(fields) for name, fields in columns.items()}
    for name, fields in columns.items():
        if not (fields and all(fields)):
            raise UsageError(f"{name}: names no field.", f"Give --column {name}=FIELD.")
        if len(fields) > 1 and name in ("messages", "tools", "label"):
            raise UsageError(f"{name}: names {len(fields)} fields, but only texts can be joined.")
    if "text" in columns and len(columns) > 1:
        raise UsageError("text: plain text cannot be combined with another column.", "Give it alone, or leave it out.")
    return columns


CHANGES = ("ids_changed", "mask_changed", "weights_changed", "added", "removed")
Count = Annotated[int, Kind(at_least=1)]
Index = Annotated[int, Kind(at_least=0)]
Percent = Annotated[float, Kind(at_least=0)]
Text = Annotated[str, Kind(check=_utf8)]
Name = Annotated[str, Kind(check=_utf8, may_be_empty=False)]
LocalPath = Annotated[Path, Kind("a path", lambda path: Path(_local(path)), may_be_empty=False)]
Place = Annotated[str, Kind("a path or a URL", lambda name: name if is_url(name) else _local(name), may_be_empty=False)]
Inputs = Annotated[list[Place], Kind(may_be_empty=False)]
Data = Annotated[list[Place], Kind(may_be_empty=False, takes_records=True)]
# It stays text, since a Path would turn "./model" into the name of a model on the hub.
ModelName = Annotated[str, Kind("a path, or a name on the hub", _local, may_be_empty=False)]
Day = Annotated[str, Kind("a date, as YYYY-MM-DD", lambda day: datetime.date.fromisoformat(day).isoformat())]
ColumnName = Annotated[str, Kind(choices=COLUMNS)]
WeighedRole = Annotated[str, Kind(choices=("reasoning", "call", "reply"))]
Weight = Annotated[float, Kind(at_least=0, at_most=MAX_WEIGHT)]
WarningName = Annotated[str, Kind(choices=tuple(WARNINGS))]
WarningNames = Annotated[list[WarningName], Kind(check=_each_once)]
Progress = Annotated[Callable[..., None], Kind("a function")]


# Groups that several commands share, or a command and a recipe.


class OnFolder(Options):
    dir: Place = argument(
        DEFAULT_FOLDER, "DIR|URL", "The output folder of `packer tokenize`, a build, or a part of one."
    )


class OnCores(Options):
    workers: Count | None = option(None, "N", "The number of processes. Default: one for each core.")


class OnCluster(OnCores):
    ray: Name | None = option(
        None, "ADDRESS", "Run on the Ray cluster at this address. `local` starts one on this machine."
    )


class Trusting(Options):
    trust_remote_code: bool = option(False, None, "Let the tokenizer run its own code.")


class ForModel(Options):
    tokenizer: ModelName = option(
        DEFAULT_TOKENIZER, "NAME|DIR", "Your model: its name on the Hugging Face hub, or its folder."
    )


class InputSettings(Options):
    """Which records an input gives."""

    columns: Annotated[dict[ColumnName, list[Text]], Kind(check=_columns)] = option(
        {},
        "NAME=FIELD",
        f"Read your FIELD as NAME, such as prompt=question. NAME is one of {', '.join(COLUMNS)}. FIELD "
        "may be a dotted path. Several fields for one text are joined.",
        flags="--column",
    )
    split: Name | None = option(None, "NAME", "The split of a data set to read. Default: the only one, or train.")
    subset: Name | None = option(None, "NAME", "The subset to read, if a data set has several.")
    encoding: Annotated[str, Kind("the name of an encoding, such as utf-8 or cp1250", _encoding)] | None = option(
        None, "NAME", "The encoding of the text files, such as cp1250. Default: detect it."
    )


class SourceSettings(InputSettings):
    """What each source of a recipe may set for itself."""

    max_length: Count = option(
        DEFAULT_MAX_LENGTH, "TOKENS", "The most tokens in a sample. A longer conversation loses its last turns."
    )
    train_on: TrainOn | None = option(
        None,
        None,
        "Which tokens have loss: all but system text and tool results (dialogue), the answers (assistant), the last "
        "answer (last), or all. Default: assistant, but dialogue in MOSS markup.",
    )
    weights: dict[WeighedRole, Weight] = option(
        {}, "ROLE=W", "Multiply the loss of reasoning, call or reply by W, such as reasoning=0.5.", flags="--weight"
    )
    split_turns: bool | None = option(
        None,
        None,
        "Make a sample for each turn, with loss on that turn only. Default: split a record if the template would drop "
        "the reasoning of its earlier turns.",
        flags="--split-turns/--no-split-turns",
    )
    keep: Annotated[list[Name], Kind(check=_kept_fields)] = option(
        [], "FIELD", "Carry this field of each record into the output, such as a reward."
    )
    skip_invalid: bool = option(False, None, "List invalid records in rejected.jsonl and go on.")
    special_text: SpecialText | None = option(
        None,
        None,
        "If a message spells a special token, such as <|im_end|>, encode it as plain text or as that token. Default: "
        "text, unless it is markup: in MOSS records, in a prompt that has the model's markup already, or at the end "
        "of an answer.",
    )
    template_vars: Annotated[dict[Any, Any], Kind(check=_template_vars)] = option(
        {},
        "NAME=VALUE",
        "Set a variable of the chat template, such as enable_thinking=false. VALUE is JSON or plain text.",
        flags="--template-var",
    )
    system: Text | None = option(None, "TEXT", "Add this system message to each conversation that has none.")
    strip: Annotated[list[Strip], Kind(check=lambda parts: sorted(set(parts)))] = option(
        [], "reasoning|tools", "Take out reasoning, or tools with their calls and results."
    )
    image_folder: Annotated[str, Kind("a path", _local, may_be_empty=False)] | None = option(
        None, "DIR", "Where the paths of images start. None may leave it. Default: the data file's folder."
    )
    fetch_images: bool = option(False, None, "Download the images that records give as URLs.")


class SharedSettings(Options):
    """What holds for all sources of a recipe, as the tokenizer does."""

    chat_template: ModelName | None = option(
        None,
        "model|chatml|moss|FILE",
        "How messages become text: model (the model's own template), chatml, moss, a template file, or another "
        "model's name or folder. Default: model, but moss for MOSS records outside a recipe.",
    )
    task: Task = option(
        "sft",
        None,
        "What a record holds: answers to imitate (sft), a chosen and a rejected answer (dpo), or an answer labelled "
        "good or bad (kto).",
    )
    add_tokens: bool = option(
        False,
        None,
        "Add special tokens, such as <|im_end|>, that the chat template uses and the tokenizer lacks. A base model "
        "needs this.",
    )
    date: Day | None = option(None, "YYYY-MM-DD", "The date for a chat template that writes one. Default: today.")
    image_options: Annotated[dict[Any, Any], Kind(check=_as_json)] = option(
        {},
        "NAME=VALUE",
        "Set an option of the model's image processor, such as max_pixels=401408. VALUE is JSON or plain text.",
        flags="--image-option",
    )


class Settings(ForModel, SharedSettings, SourceSettings):
    """What decides the bytes of tokens/, beside the content of the input, the tokenizer and the template.

    Every value is plain JSON, since the manifest stores them.
    """

    def require_agreement(self) -> None:
        if self.task == "sft":
            return
        unread = ("text", "reasoning", "label") if self.task == "dpo" else ("text", "chosen", "rejected")
        conflicts = {
            "--split-turns": (self.split_turns, "which keeps each record whole"),
            f"--train-on {self.train_on}": (self.train_on not in (None, "assistant"), "which trains only the answer"),
            "--weight": (self.weights, "which judges an answer as a whole"),
            "--chat-template moss": (self.chat_template == "moss", "which needs a chat template"),
            "--keep chosen": (self.task == "dpo" and "chosen" in self.keep, "which writes a column of that name"),
            **{f"--column {name}": (name in self.columns, "which reads no such column") for name in unread},
        }
        for flag, (is_given, reason) in conflicts.items():
            if is_given:
                raise UsageError(f"{flag} does not go with --task {self.task}, {reason}.", f"Leave out {flag}.")

    @property
    def needs_last_answer(self) -> bool:
        """A kept field, such as a reward, is then about that answer and no other."""
        return self.train_on == "last" and bool(self.keep) and not self.split_turns

    def reading(self, warnings: list[str]) -> "Reading":
        from packer.read.portions import Reading

        return Reading(self.columns, self.keep, warnings, self.encoding, self.skip_invalid)


class Planning(Options):
    """What shapes a plan. The manifest of the shards stores these."""

    dp: Count = option(REQUIRED, "N", "The number of data-parallel ranks. Each gets one shard.")
    batch_size: Count | None = option(
        None, "N", f"Samples for each rank in a step. Default: {DEFAULT_BATCH_SIZE}, unless --max-tokens is given."
    )
    max_tokens: Count | None = option(
        None, "TOKENS", "Pack samples into rows of at most this many tokens. A row is one micro-batch."
    )
    cost: Cost = option(
        "tokens", None, "What to make even between the ranks. flops also counts the attention of long samples."
    )
    hidden_size: Count | None = option(
        None, "N", "The model's hidden size, for --cost flops. Default: from its config."
    )
    share_prefixes: bool = option(
        False,
        None,
        "Compute once what the samples of a row start with. The rows then need packer.trainers or "
        "ShardDataset(model=...).",
        flags="--share-prefixes/--no-share-prefixes",
    )
    method: Method = option(
        "best", None, "How a step is split between the ranks. kk and lpt are classic methods to compare with."
    )
    seed: Index = option(0, "N", "The seed of the shuffle, which decides what shares a step.")
    drop_last: bool = option(
        False,
        None,
        "Leave out the samples that do not fill the last step of an epoch.",
        flags="--drop-last/--no-drop-last",
    )
    drop_incomplete: bool = option(
        False,
        None,
        "With --group-by: leave out the groups that lack a member.",
        flags="--drop-incomplete/--no-drop-incomplete",
    )
    # Far above what parallelism needs. A slip of the finger would fill the disk with padding.
    pad_to: Annotated[int, Kind(at_least=1, at_most=65_536)] = option(
        1, "TOKENS", "Pad each sample to a multiple of this many tokens, for context parallelism."
    )
    group_by: Name | None = option(None, "FIELD", "Keep samples that share this kept field on one rank in one step.")
    # The shards hold each epoch.
    epochs: Annotated[int, Kind(at_least=1, at_most=1000)] = option(
        1, "N", "Plan this many epochs, each shuffled and packed anew."
    )
    from_step: Index | None = option(
        None,
        "STEPS",
        "Resume a run that has finished this many steps: plan only what the present shards had left. Options that you "
        "leave out keep their present values.",
    )

    def __post_init__(self) -> None:
        if self.batch_size is None and self.max_tokens is None:
            self.batch_size = DEFAULT_BATCH_SIZE

    def require_agreement(self) -> None:
        if self.max_tokens is not None and self.pad_to > self.max_tokens:
            raise UsageError(f"--pad-to {self.pad_to} makes every sample longer than --max-tokens {self.max_tokens}.")
        if self.share_prefixes and self.pad_to > 1:
            raise UsageError(
                f"--pad-to {self.pad_to} is for context parallelism, which cannot run the rows of --share-prefixes.",
                "Pass --pad-to 1 or --no-share-prefixes.",
            )
        if self.drop_incomplete and self.group_by is None and self.from_step is None:
            raise UsageError("--drop-incomplete drops groups, so it needs --group-by.")


class Gates(Options):
    """What fails a check, beside a broken rule."""

    fail_on: WarningNames = option(
        [],
        "NAME",
        f"Fail if a sample has this warning, or if it could not be checked. The names are {', '.join(WARNINGS)}.",
    )
    max_spread: Index | None = option(
        None,
        "TOKENS",
        "Fail if the heaviest rank leads the lightest by more tokens than this. "
        f"Default: {MAX_SPREAD_PERCENT}% of the mean rank's total, for plans by tokens.",
    )
    max_idle: Percent = option(MAX_IDLE_PERCENT, "PERCENT", "Fail if ranks wait for each other over this percentage.")
    max_rejected: Percent | None = option(None, "PERCENT", "Fail if over this percentage of the records was rejected.")
    min_trained: Percent | None = option(None, "PERCENT", "Fail if under this percentage of the tokens has loss.")


class Selection(Options):
    """Which samples `inspect` shows."""

    sample: Index | None = option(None, "ID", "Show the sample with this id. Ids start at 0.")
    line: Annotated[str | int, Kind(check=_line)] | None = option(
        None, "[FILE:]N", "Show what became of this line or record. FILE may be the name of a recipe's source."
    )
    rank: Index | None = option(None, "R", "Show what this rank trains in the step of --step.")
    step: Index | None = option(None, "S", "The step to show, with --rank. Steps start at 0.")
    search: str | None = option(None, "TEXT", "Show the samples that hold this exact text.")
    shortened: bool = option(False, None, "Show only samples that lost turns.")
    warnings: bool = option(False, None, "Show only samples with a warning from tokenize.")
    warning: WarningName | None = option(
        None, "NAME", "Show only samples with this warning, as `packer stats` names it."
    )
    limit: Count | None = option(None, "N", "Show at most this many samples. Default: 1, or 5 with a filter.")

    def require_agreement(self) -> None:
        super().require_agreement()
        if (self.rank is None) != (self.step is None):
            raise UsageError("--rank and --step go together.")
        if sum(choice is not None for choice in (self.sample, self.line, self.rank)) > 1:
            raise UsageError("give only one of --sample, --line and --rank with --step.")


# The commands. A docstring is the command's help.


class Tokenize(Settings, OnCluster, Trusting):
    """Turn chat data into token ids with exact loss masks.

    Example: packer tokenize data.jsonl --tokenizer Qwen/Qwen3-0.6B --max-length 4096
    """

    data: Data = argument(
        REQUIRED, "DATA", "Files, folders, globs, URLs, data sets on the hub, or - for standard input."
    )
    out: LocalPath = option(Path(DEFAULT_FOLDER), "DIR", "The output folder.")
    progress: Progress | None = option(
        None, None, "Called after each chunk with the records read, and the share of the input if known.", flags=""
    )


class Balance(Planning, OnCluster):
    """Write one shard for each rank, so that all ranks have the same work at every step.

    Example: packer balance --dp 8 --max-tokens 8192 --cost flops
    """

    dir: LocalPath = argument(Path(DEFAULT_FOLDER), "DIR", "An output folder. A build stands for its training part.")


class Check(Gates, OnFolder, OnCores):
    """Verify the tokens and the shards, and list the warnings.

    The exit status is 0 if the check passes, and 1 if it fails. A warning fails it only if --fail-on names it.

    Example: packer check --fail-on no_stop_token --max-rejected 1
    """

    tokens_only: bool = option(False, None, "Skip the shards, so that the check can run before `packer balance`.")

    def require_agreement(self) -> None:
        for name, flag in (("max_spread", "--max-spread"), ("max_idle", "--max-idle")):
            if self.tokens_only and name in self.given:
                cause = f"{flag} is a limit on the shards, which --tokens-only skips."
                raise UsageError(cause, "Leave out one of the two.")


class Inspect(Selection, Settings, Trusting):
    """Show samples as text, with what is trained and what is masked.

    Raw data is previewed with tokenize's options, and nothing is written.

    Example: packer inspect data.jsonl --tokenizer Qwen/Qwen3-0.6B --line 3
    """

    lacks: ClassVar = ("keep", "skip_invalid")
    path: Place = argument(DEFAULT_FOLDER, "DIR|DATA", "An output folder, a build, or raw data to preview.")
    tokens: bool = option(False, None, "List each token: position, id, role, label and text.")


class Stats(OnFolder, OnCores):
    """Say what is wrong with a folder, what --max-length cost, what each source gave, and how even the shards are.

    Example: packer stats packed
    """

    near_duplicates: bool = option(False, None, "Also look for near duplicates, which is slower.")


class Report(Stats):
    """Write what `stats` says as one HTML page, with charts and with samples that show their masks.

    Example: packer report packed --out report.html
    """

    out: LocalPath = option(Path("report.html"), "FILE", "The HTML file to write.")


class Diff(OnCores):
    """Show what changed in the training data between two output folders.

    The exit status is 0 if they hold the same samples, 1 if they do not, and 2 on an error.

    Example: packer diff before after --markdown comment.md
    """

    old: Place = argument(REQUIRED, "OLD", "The output folder of `packer tokenize`, a build, or the URL of a build.")
    new: Place = argument(REQUIRED, "NEW", "The output folder to compare with it.")
    fail_on: list[Annotated[str, Kind(choices=CHANGES)]] = option(
        [], "KIND", f"Exit with 1 only for this kind of change. The kinds are {', '.join(CHANGES)}."
    )


class Export(OnFolder):
    """Write the data for a trainer, and print the settings to train with.

    Example: packer export --to trl --out train.parquet
    """

    to: Target = option(REQUIRED, None, "The trainer or format to write for.")
    out: Place = option(
        REQUIRED,
        "PATH|URL",
        "Where to write: a folder for a build, llamafactory, datasets or jsonl, and else a Parquet file.",
    )
    proved_apart: bool = option(
        False, None, "Write packed rows for any model: you have tested that it keeps samples apart."
    )


class Init(ForModel, InputSettings):
    """Write a first recipe for your data.

    It reads the first records of each input, and writes a commented file for `packer build`.

    Example: packer init chat.jsonl faq.csv --tokenizer Qwen/Qwen3-0.6B
    """

    lacks: ClassVar = ("columns",)
    data: Inputs = argument(REQUIRED, "DATA", "Files, folders, globs or data sets. Each becomes one source.")
    out: LocalPath = option(Path("recipe.yaml"), "FILE", "The recipe to write.")


class Build(OnCluster, Trusting):
    """Tokenize, clean, mix, balance and check the sources of a recipe. Exits with 1 if the check fails.

    Example: packer build recipe.yaml --out packed
    """

    recipe: LocalPath | dict[Any, Any] = argument(REQUIRED, "RECIPE", "A YAML file, as `packer init` writes one.")
    out: Place = option(DEFAULT_FOLDER, "DIR|URL", "The folder for train/ and validation/.")
    progress: Progress | None = option(
        None, None, "Called with what is being done, and the share of it that is done if known.", flags=""
    )


# The keys of a recipe.

HeldOut = Annotated[float, Kind(at_least=0, below=1)]
Share = Annotated[float, Kind(at_least=0)]
Budget = Annotated[float, Kind(at_least=1)] | Annotated[str, Kind("a number with k, M or B, such as 200M", _budget)]
PATH_HELP = "A file, folder, glob, URL or data set on the hub. A path is relative to the recipe."


class Bounds(Options):
    min: float | None = option(None, None, "The least value that passes.")
    max: float | None = option(None, None, "The greatest value that passes.")


class SourceKeys(SourceSettings):
    path: Data = option(REQUIRED, None, PATH_HELP)
    where: dict[Name, Bounds | list[str | bool | int | float]] = option(
        {}, None, "Use only the records in which each of these fields has this value, one of these, or one in bounds."
    )
    share: Share | None = option(None, None, "Its part of the trained tokens. If one source has it, all must.")
    repeat: Annotated[float, Kind(above=0, at_most=MAX_REPEAT)] = option(
        1, None, "How often its samples appear; with shares or a budget, at most."
    )
    limit: Count | None = option(None, None, "Train on at most this many of its records, picked by the seed.")
    weight: Annotated[float, Kind(above=0, at_most=MAX_WEIGHT)] = option(
        1, None, "Multiply the loss of all its samples by this. Shares still count tokens."
    )


class HeldOutKeys(Options):
    share: HeldOut = option(REQUIRED, None, "The share of the records to hold out.")
    seed: Index = option(0, None, "Decides the split.")


class DecontaminateKeys(InputSettings):
    path: Place = option(REQUIRED, None, PATH_HELP)


class BalanceKeys(Planning):
    dp: Count = option(1, None, "The number of data-parallel ranks.")


class PhaseKeys(Options):
    tokens: Budget = option(REQUIRED, None, "Its trained tokens, as a number or with k, M or B.")
    shares: dict[str, Share] | None = option(
        None, None, "By source, in place of their own. A source that is not named has no part in the phase."
    )


class RecipeKeys(Settings):
    tokenizer: ModelName = option(REQUIRED, None, "A model on the hub, or a folder.")
    seed: Index = option(0, None, "Decides what limit, repeat and the shares pick, and the shuffle of `balance`.")
    sources: Annotated[dict[str, Place | SourceKeys], Kind(may_be_empty=False)] = option(
        REQUIRED, None, "The inputs, by name. Of duplicates, the first in this order stays."
    )
    tokens: Budget | None = option(None, None, "The trained tokens of the run, as a number or with k, M or B.")
    phases: Annotated[list[PhaseKeys], Kind(may_be_empty=False)] | None = option(
        None, None, "In place of `tokens`: parts of the run, one after the other, each with its own shares."
    )
    drop: WarningNames = option([], None, "Drop the records whose samples have this warning.")
    decontaminate: list[Place | DecontaminateKeys] = option(
        [], None, "Test sets. A record that holds one of their questions is dropped."
    )
    validation: HeldOut | HeldOutKeys = option(0, None, "The share of the records to hold out.")
    balance: BalanceKeys | None = option(None, None, "The options of `packer balance`.")
    check: Gates | None = option(None, None, "The options of `packer check`, for the training part.")
