"""The figures of `stats` in words, for the terminal and the report alike. Backticks stand around flags and commands."""

from collections import Counter
from typing import NamedTuple

from packer.errors import plural
from packer.model import Json
from packer.options import WHY_IN_NO_SHARD
from packer.store.tokens import LEFT_OUT
from packer.visible import command_on
from packer.wording import advice_for

IDLE = (
    "At every step, all ranks wait for the heaviest one. Idle is that waiting time as a share of the working time: "
    "the sum over steps of the heaviest rank, divided by the sum of the mean rank, minus 1."
)
MARKUP = (
    "Markup is all that the chat template writes around the messages: headers, markers, any system text of its own, "
    "and the definitions of the tools."
)
NOTABLE_LOSS_PERCENT = 5
NEARLY_ALL_PERCENT = 99
MOST_SOURCES = 30  # with a row each; a folder may have a file for each conversation
USUAL_RANKS = 8


class Verdict(NamedTuple):
    level: str  # "serious", "look" or "fine"
    headline: str
    points: list[tuple[str, str]]  # each with the key of the section that says more, if one does


class Section(NamedTuple):
    question: str
    paragraphs: list[str]
    table: list[list[object]]  # its first row has the headings


class Answers:
    def __init__(self, figures: Json, folder: str) -> None:
        """`folder` is how the commands are to name it."""
        self._figures, self._folder = figures, folder
        self._is_pairs = figures["settings"]["task"] == "dpo"
        limits = {source["max_length"] for source in figures["sources"].values()}
        self.max_length = limits.pop() if len(limits) == 1 else None  # a recipe's sources may each have their own
        self._limit = self._worded(f"`--max-length {self.max_length}`") if self.max_length else "`max_length`"
        self.sections = {
            "warnings": self._warnings(),
            "length": self._length(),
            "mixture": self._mixture(),
            "balance": Section("Is it balanced?", self._balance(), []),
            "masks": self._masks(),
        }

    def _worded(self, text: str) -> str:
        return advice_for(self._figures["part"], text)

    def command(self, name: str, *arguments: object) -> str:
        return command_on(self._folder, name, *arguments)

    def _share(self, samples: int) -> str:
        return f"{plural(samples, 'sample')} ({percent(100 * samples / self._figures['samples'])})"

    def verdict(self) -> Verdict:
        figures = self._figures
        points = [("", self._worded(need)) for need in figures["model_needs"]]
        for name, found in figures["findings"].items():
            samples = plural(found["serious_samples"] or found["samples"], "sample")
            points.append(
                ("warnings", f"`{name}` in {samples}. {found['meaning'] if found['serious'] else 'It is mild.'}")
            )
        if figures["input_warnings"]:
            points.append(
                ("warnings", f"Reading the records gave {plural(len(figures['input_warnings']), 'warning')}.")
            )
        if unchecked := [f"`{name}`" for name in figures["not_checked"] if name != "near_duplicate"]:
            points.append(("warnings", f"packer could not look for {', '.join(unchecked)}."))
        if (lost := figures["truncation"]["lost_percent"]) >= NOTABLE_LOSS_PERCENT:
            points.append(("length", f"{self._limit} loses {percent(lost)} of the tokens."))
        if figures["rejected_by_reason"].keys() - LEFT_OUT:
            points.append(("mixture", self._dropped()))
        points += [("mixture", sentence) for sentence in self._in_no_shard()]
        if bad_shards := figures["shards_error"] or (figures["balance"] or {}).get("over_limits"):
            points.append(("balance", "The shards need to be balanced again."))

        if count := figures["serious_samples"]:
            verb = "has" if count == 1 else "have"
            return Verdict("serious", f"Fix before you train: {self._share(count)} {verb} a serious warning.", points)
        if bad_shards:
            return Verdict("serious", "Fix before you train: the shards would fail the check.", points)
        if points:
            return Verdict("look", "No serious warning was found, but look at this before you train.", points)
        return Verdict("fine", "No problem was found.", points)

    def _warnings(self) -> Section:
        """What goes before the warnings on samples, which have their own words."""
        answer = [f"When the records were read: {warning}" for warning in self._figures["input_warnings"]]
        if not self._figures["findings"]:
            answer.append("No sample has any of the warnings that packer looked for.")
        return Section("What is wrong, and what do I do?", answer, [])

    def _length(self) -> Section:
        figures, cut = self._figures, self._figures["truncation"]
        limits = {name: source["max_length"] for name, source in figures["sources"].items()}
        shares = {int(limit): share for limit, share in cut["whole_percent_at"].items()}
        answer = f"{self._limit} loses nothing: every record fits."
        if cut["tokens_lost"]:
            answer = f"{self._limit} loses {percent(cut['lost_percent'])} of the tokens ({cut['tokens_lost']:,})."
        if cut["shortened"]:
            answer += f" It cut {plural(cut['turns_cut'], 'turn')} from {plural(cut['shortened'], 'record')}."
        if cut["too_long"]:
            answer += f" It dropped {plural(cut['too_long'], 'record')} of which nothing fits."
        lowest, context = min(limits.values()), figures["context_length"]
        better = next((limit for limit, share in shares.items() if limit > lowest and share >= NEARLY_ALL_PERCENT), 0)
        if cut["tokens_lost"] and better:
            answer += self._worded(f" With `--max-length {better}`, {percent(shares[better])} of the records would fit")
            answer += f", but the model's context is {context:,} tokens." if context and better > context else "."

        facts = "Before the cut, the median record has {median:,.0f} tokens and the longest has {max:,}."
        if self._is_pairs:
            facts += " A pair counts as its longer sample, and is kept whole or not at all."
        if "all" in figures["train_on"] and "unknown" in figures["roles"]:
            facts += " Plain text is never cut. It goes on in another sample, and each of those counts as a record."
        facts = facts.format(**cut["full_lengths"])
        if lower := [f"{name} ({limit:,})" for name, limit in limits.items() if limit < max(limits.values())]:
            facts += f" The recipe gives some sources a lower limit: {', '.join(lower)}."
        name = self._worded("--max-length").strip("`")
        rows: list[list[object]] = [
            [f"{limit} (now)" if limit == self.max_length else str(limit), percent(share)]
            for limit, share in shares.items()
        ]
        return Section(f"Is {name} right?", [answer, facts], [[name, "whole records"], *rows])

    def _mixture(self) -> Section:
        figures, sources = self._figures, self._figures["sources"]
        read, held_out = (sum(source[key] for source in sources.values()) for key in ("records", "held_out"))
        kept = f"Of {plural(read, 'record')} from {plural(len(sources), 'source')}, packer kept {figures['kept']:,}"
        if figures["part"] == "validation":
            kept = f"This is the validation part, with the {plural(read, 'record')} that the recipe held out"
        sentences = [kept + (f" and held out {held_out:,} for validation." if held_out else ".")]
        if figures["rejected"]:
            sentences.append(self._dropped())
        if changes := figures["changed_by_reason"]:
            sentences.append(f"Reading made these changes: {_by_reason(changes)}.")
        on_the_table = "A source's share is its part of the trained tokens."
        if figures["weighted"]:
            on_the_table += " Its part of the loss also counts their weights."
        if len(sources) > MOST_SOURCES:
            on_the_table += f" `{self.command('stats', '--json')}` has all the sources."
        paragraphs = [" ".join(sentences + self._in_no_shard()), on_the_table]
        return Section("What is in my mixture?", paragraphs, _source_table(figures))

    def _dropped(self) -> str:
        records, reasons = plural(self._figures["rejected"], "record"), self._figures["rejected_by_reason"]
        return f"{records} gave no sample: {_by_reason(reasons)}."

    def _in_no_shard(self) -> list[str]:
        if not (balance := self._figures["balance"]):
            return []
        when = ", summed over the epochs" if balance["settings"]["epochs"] > 1 else ""
        return [
            f"`balance` left out {plural(count, 'sample')} for {self._worded(f'`{WHY_IN_NO_SHARD[why]}`')}{when}."
            for why, count in balance["dropped"].items()
        ]

    def _balance(self) -> list[str]:
        figures, balance = self._figures, self._figures["balance"]
        if figures["shards_error"]:
            return [f"The shards cannot be used. {figures['shards_error']}"]
        if not balance:
            ranks = min(USUAL_RANKS, figures["samples"] // (2 if self._is_pairs else 1))
            command = self.command("balance", "--dp", ranks)
            return [f"There are no shards yet. To make them for {plural(ranks, 'rank')}, run `{command}`."]

        settings, worst, cost = balance["settings"], balance["worst_step"], balance["settings"]["cost"]
        answer = [
            f"{'No' if balance['over_limits'] else 'Yes'}. The ranks are {balance['idle_percent'][cost]:.2f}% idle in "
            f"{cost}, against {balance['shuffled_idle_percent'][cost]:.2f}% with the baseline ({balance['baseline']})."
        ]
        if left_out := balance["baseline_left_out_percent"]:
            answer[0] += f" The baseline leaves out {percent(left_out)} of the {cost}, which fill no last step."
        if uneven := " and ".join(balance["over_limits"]):
            answer.append(
                f"This plan fails the check, since {uneven}. For better settings, run `{self.command('check')}`."
            )
        if "saved_tokens" in balance:
            answer.append(
                "Shared prefixes save {saved_tokens:,} tokens, {saved_percent:.1f}% of all.".format(**balance)
            )
        answer.append(
            f"The shards hold {plural(balance['steps'], 'step')} for {plural(settings['dp'], 'rank')}, from step "
            f"{balance['first_step']} of a run of {plural(settings['epochs'], 'epoch')}."
        )
        if worst["heaviest"] > worst["lightest"]:
            rank, step = worst["heaviest_rank"], worst["step"]
            answer.append(
                f"The worst step is step {step}, which is {worst['idle_percent']:.2f}% idle: rank {rank} has "
                f"{worst['heaviest']:,} {cost}, and the lightest rank has {worst['lightest']:,}. To see its samples, "
                f"run `{self.command('inspect', '--rank', rank, '--step', step)}`."
            )
        return [*answer, IDLE]

    def _masks(self) -> Section:
        figures, endings = self._figures, self._figures["endings"]
        kinds = {True: "special token", False: "ordinary text"}
        tokens = (f"the {kinds[it['special']]} {it['token']!r} in {self._share(it['samples'])}" for it in endings)
        example = min(endings, key=lambda ending: ending["special"])["example"]  # of ordinary text, if there is one
        answer = [
            f"The last trained token is {', and '.join(tokens)}.",
            f"To see such a sample, run `{self.command('inspect', '--sample', example)}`.",
        ]
        rows: list[list[object]] = [
            [role, its["tokens"], its["trained_tokens"], percent(100 * its["weight"] / figures["weight"])]
            for role, its in figures["roles"].items()
        ]
        return Section(
            "Is the end of each sample trained?", answer, [["role", "tokens", "trained", "of the loss"], *rows]
        )

    def other_questions(self) -> dict[str, str]:
        """Each with its answer. Pre-tokenized records have neither turns nor roles."""
        figures, answers = self._figures, {"What is markup?": MARKUP}
        if preferences := figures["preferences"]:
            answers |= _on_preferences(preferences)
        if turns := figures["turns"]:
            share = figures["user_loss_percent"]
            human = f"{share:.1f}% of the trained tokens. `--train-on assistant` turns that off." if share else "None."
            answers["Is one multi-turn sample cheaper than one sample a turn?"] = self._worded(_on_turns(turns))
            answers["How much of the loss falls on the human's words?"] = self._worded(human)
        return answers


def _on_turns(turns: Json) -> str:
    multi, split = turns["multi_turn"], turns["one_a_turn"]
    if split["samples"] == multi["samples"]:
        return "They are the same here: no sample has more than one turn."
    tokens, flops = (split[cost] / multi[cost] for cost in ("tokens", "flops"))
    return (
        f"{'Yes' if tokens > 1 else 'No'}. As {multi['samples']:,} multi-turn samples, the kept turns take "
        f"{multi['tokens']:,} tokens. As {split['samples']:,} samples, one a turn (`--split-turns`), they take about "
        f"{tokens:.2f} times the tokens and {flops:.2f} times the flops."
    )


def _on_preferences(figures: Json) -> dict[str, str]:
    if "labels" in figures:
        shares = (
            f"{figures['label_percent'][label]:.1f}% {label} ({plural(count, 'sample')})"
            for label, count in figures["labels"].items()
        )
        return {"What share has each label?": " and ".join(shares) + "."}
    answer = (
        "In {chosen_longer_percent:.1f}% of {pairs:,} pairs; the rejected one is in {rejected_longer_percent:.1f}%. On "
        "average they have {mean_chosen_tokens:,.0f} and {mean_rejected_tokens:,.0f} trained tokens. If one side is "
        "nearly always the longer, a model may learn length in place of quality."
    )
    return {"How often is the chosen answer the longer one?": answer.format(**figures)}


def _source_table(figures: Json) -> list[list[object]]:
    """A column that would hold only zeros is left out, but for the dropped records."""
    sources = {name: _numbers_of(source) for name, source in figures["sources"].items()}
    rows = [(name, sources.pop(name)) for name in shown_sources(figures)]
    if sources:
        rows.append((plural(len(sources), "other source"), sum(sources.values(), Counter())))
    total: Counter = sum((counts for _, counts in rows), Counter())
    if len(rows) > 1:
        rows.append(("all", total))
    headings = [name for name in rows[0][1] if (total[name] and name != "weight") or name == "dropped"]
    parts = {"share": "trained tokens"} | ({"of the loss": "weight"} if figures["weighted"] else {})
    table: list[list[object]] = [["source", *headings, *parts]]
    for name, counts in rows:
        shares = (percent(100 * counts[key] / total[key]) for key in parts.values())
        table.append([name, *(counts[heading] for heading in headings), *shares])
    return table


def _numbers_of(source: Json) -> Counter:
    numbers = {"records read": source["records"]}
    for key in "dropped", "held_out", "kept", "shortened", "samples", "in_no_shard", "trained_tokens", "weight":
        numbers[key.replace("_", " ")] = sum(source[key].values()) if isinstance(source[key], dict) else source[key]
    return Counter(numbers)


def shown_sources(figures: Json) -> list[str]:
    """Those that have a row of their own: all in their order, or else the largest."""
    sources = figures["sources"]
    if len(sources) <= MOST_SOURCES:
        return list(sources)
    return sorted(sources, key=lambda name: -sources[name]["trained_tokens"])[:MOST_SOURCES]


def percent(value: float) -> str:
    """Rounding never turns some into none, or most into all."""
    if value in (0, 100):
        return f"{value:.0f}%"
    return "<0.1%" if value < 0.1 else ">99.9%" if value > 99.9 else f"{value:.1f}%"


def _by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} `{reason}`" for reason, count in counts.items())
