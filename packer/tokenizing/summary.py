"""What the counts of a run mean: the summary that users read, and a refusal if the samples do not fit the model."""

from collections import Counter
from functools import cached_property, partial

from packer.errors import PackerError, plural
from packer.model import Json, TokenizerFacts
from packer.options import DEFAULT_MAX_LENGTH
from packer.render.template import Template
from packer.tokenizing.job import Job
from packer.tokenizing.markers import markers_of
from packer.warning_table import WARNINGS, fix_for

TOTALS = ("records", "kept", "shortened", "samples", "tokens", "trained_tokens", "turns_cut", "tokens_cut")
MOST_KEYS = 40  # in one printed line
# For turns that were left out: the sentence that their count goes into.
LEFT_OUT = {
    "turns_past_num_turns": "packer left out {} past num_turns.",
    "turns_without_loss": "{} had no loss and gave no sample.",
}
# What is odd about some records of the input. Each follows "N records have".
ODDITIES = {
    "float": "a float that is taken as text, so 1.50 is trained as 1.5. To keep its spelling, store it as text.",
    "result_without_call": "a tool result whose id matches no earlier call.",
    "loss_on_prompt": "a switch that turns loss on outside an answer. Only --train-on decides that.",
    "kept_weight": "a weight that --keep leaves to your trainer. To have packer apply it, do not keep it.",
}


def summarize(counts: Counter, fast_refusal: str | None) -> Json:
    by = partial(counts_by_name, counts)
    if absent := [path for path in by("absent:") if not counts[f"present:{path}"]]:
        raise PackerError(f"no record has `{absent[0]}`, which --column names.", "Check its spelling, or leave it out.")
    return {
        **{key: counts[key] for key in TOTALS},
        "rejected": sum(by("rejected:").values()),
        "rejected_by_reason": by("rejected:"),
        **{key: counts[key] for key in LEFT_OUT},
        "trained_percent": 100 * counts["trained_tokens"] / max(counts["tokens"], 1),
        "train_on": by("train_on:"),
        "markup": by("markup:"),
        "notes": by("note:"),
        "unread_keys": by("unread:"),
        "changed_by_reason": by("changed:"),
        "input_warnings": input_warnings(counts),
        "encoder": "reference" if fast_refusal else "fast",
        "encoder_reason": fast_refusal,
        "texts_by_reference": counts["texts_by_reference"],
    }


def input_warnings(counts: Counter) -> list[str]:
    """What reading the records found that may make the samples wrong."""
    warnings = []
    if suspects := counts_by_name(counts, "suspect:"):
        flags = " or ".join(counts_by_name(counts, "advice:")) or "--column NAME=FIELD"
        way_out = f"If the samples need one, pass {flags}, or rename it to a key that packer knows."
        warnings.append(f"records hold keys that packer did not read: {keys_with_counts(suspects)}. {way_out}")
    if unused := counts_by_name(counts, "not_in_template:"):
        warnings.append(
            f"the chat template never reads what records give as {keys_with_counts(unused)}. "
            "If the samples need it, name a template that does with --chat-template."
        )
    for path, count in counts_by_name(counts, "absent:").items():
        warnings.append(f"{_records_have(count)} no `{path}`, which --column names.")
    for name, count in counts_by_name(counts, "odd:").items():
        warnings.append(f"{_records_have(count)} {ODDITIES[name]}")
    return warnings


def keys_with_counts(counts: dict[str, int]) -> str:
    """The most frequent first. Quotes keep a build from rewording a key that looks like a flag."""
    named = [
        f"{repr(key) if '--' in key else key} ({count:,})" for key, count in Counter(counts).most_common(MOST_KEYS)
    ]
    more = len(counts) - len(named)
    return ", ".join(named) + (f" and {more:,} more, which --json lists" if more else "")


def _records_have(count: int) -> str:
    return "1 record has" if count == 1 else f"{count:,} records have"


def counts_by_name(counts: Counter, kind: str) -> dict[str, int]:
    """Those whose keys start with `kind`, such as "unread:", by the rest of the key."""
    return {key.removeprefix(kind): counts[key] for key in sorted(counts) if key.startswith(kind)}


def warning_on(name: str, count: int) -> str:
    """How a warning on samples starts. Its fix follows."""
    return f"{name} in {plural(count, WARNINGS[name].counted)}. {WARNINGS[name].meaning}"


def warnings_of(summary: Json, task: str) -> list[str]:
    """`ModelFit` has those that are about the model, a missing stop token among them."""
    notes = summary["notes"].items()
    warnings = [f"{warning_on(name, count)} {fix_for(name, task)}" for name, count in notes if name != "no_stop_token"]
    warnings += summary["input_warnings"]
    return warnings + [
        sentence.format(plural(summary[key], "turn")) for key, sentence in LEFT_OUT.items() if summary[key]
    ]


def nothing_kept_way_out(summary: Json) -> str:
    if not summary["records"]:
        return "Check that the input is not empty."
    if "nothing_fits" in summary["rejected_by_reason"]:
        return "Raise --max-length."
    return "Fix the records, or change the options that leave nothing of them to train."


class ModelFit:
    """Only the records show what a run asks of the model, so `require` takes the counts after each chunk."""

    def __init__(self, job: Job, facts: TokenizerFacts) -> None:
        self._job, self._facts = job, facts

    @cached_property
    def _templates(self) -> list[Template]:
        return self._job.compiled(self._facts)

    def require(self, counts: Counter) -> None:
        job, facts = self._job, self._facts
        if counts["markup:moss"] and counts["markup:template"]:
            raise PackerError(
                "the input mixes MOSS records with other conversations, and each kind would get a markup of its own.",
                "Render all alike with --chat-template model --strip reasoning --strip tools, or with --chat-template "
                "chatml --add-tokens, which drops nothing.",
            )
        if counts["markup:template"]:
            self._require_template(counts)
        if counts["markup:none"] and counts["note:no_stop_token"] and "eos_token" not in facts.named_tokens:
            raise PackerError(
                f"plain text ends in the EOS, and {job.settings.tokenizer} has none, so the model would never stop.",
                "Name a tokenizer that has an `eos_token` with --tokenizer.",
            )
        # Whoever names a limit past the context means to extend that, and is told what the model needs. So is one
        # who names a tokenizer with no model's config, since its own limit is often not the model's.
        if counts["over_context"] and facts.hidden_size and job.settings.max_length == DEFAULT_MAX_LENGTH:
            raise PackerError(
                f"samples are longer than the {facts.context_length:,} tokens that {job.settings.tokenizer} can read.",
                f"Pass --max-length {facts.context_length}.",
            )

    def _require_template(self, counts: Counter) -> None:
        job = self._job
        for name in job.settings.template_vars:
            if all(name in template.unread_variables for template in self._templates):
                raise PackerError(
                    f"--template-var {name}: the chat template of {job.template_name} never reads it.",
                    "Check the spelling against the template, or leave it out.",
                )
        if not counts["note:no_stop_token"]:
            return
        markers = [marker for template in self._templates for marker in template.stop_markers]
        lacking = [marker for marker in markers if marker not in self._facts.added]
        if lacking and any(lacking[0] in markers_of(template) for template in self._templates):
            raise PackerError(
                f"the chat template ends an answer with {lacking[0]}, which is not a token of "
                f"{job.settings.tokenizer}, so the model would not learn to stop.",
                "Pass --add-tokens to add it.",
            )
        if lacking or not markers:
            raise PackerError(
                f"the chat template of {job.template_name} writes no stop token after an answer, so the model would "
                "not learn to stop.",
                "Have it write {{ eos_token }} there, or pass --chat-template chatml --add-tokens.",
            )

    def warnings(self, counts: Counter) -> list[str]:
        job, warnings = self._job, []
        if count := counts["note:no_stop_token"]:
            warnings.append(f"{warning_on('no_stop_token', count)} {fix_for('no_stop_token', job.settings.task)}")
        if job.settings.template_vars and not counts["markup:template"]:
            warnings.append("--template-var has no effect, since no record went through a chat template. Leave it out.")
        if job.settings.weights and not (counts["markup:template"] or counts["markup:moss"]):
            warnings.append("--weight has no effect, since plain text and token ids have no roles. Leave it out.")
        return warnings
