"""The figures of `stats` in words, for the terminal and the report alike. Backticks stand around flags and commands."""

from collections import Counter
from typing import NamedTuple

from packer.errors import plural
from packer.model import Json
from packer.options import WHY_IN_NO_SHARD
from packer.plan.measures import ASSUMED_HIDDEN_SIZE
from packer.store.tokens import LEFT_OUT
from packer.visible import command_on
from packer.wording import advice_for

QUESTIONS = {
    "warnings": "What is wrong, and what do I do?",
    "length": "Is {} right?",
    "mixture": "What is in my mixture?",
    "balance": "Is it balanced?",
    "masks": "Is the end of each sample trained?",
}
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
NAMED_SOURCES = 5  # in a sentence
USUAL_RANKS = 8


class Point(NamedTuple):
    question: str  # the key of the question whose answer says more, if one does
    text: str


class Verdict(NamedTuple):
    level: str  # "serious", "look" or "fine"
    headline: str
    points: list[Point]


class Answers:
    def __init__(self, figures: Json, folder: str) -> None:
        """`folder` is how the commands are to name it."""
        self._figures, self._folder = figures, folder
        self._is_pairs = "pairs" in (figures["preferences"] or {})
        limits = {source["max_length"] for source in figures["sources"].values()}
        self.max_length = limits.pop() if len(limits) == 1 else None  # a recipe's sources may each have their own
        self._limit_name = self._worded("--max-length").strip("`")
        self.questions = {key: question.format(self._limit_name) for key, question in QUESTIONS.items()}

    def _worded(self, text: str) -> str:
        return advice_for(self._figures["part"], text)

    def command(self, name: str, *arguments: object) -> str:
        return command_on(self._folder, name, *arguments)

    def verdict(self) -> Verdict:
        figures, balance = self._figures, self._figures["balance"]
        points = [Point("", self._worded(need)) for need in figures["model_needs"]]
        points += self._points_on_samples() + self._points_on_losses()
        uneven = balance["over_limits"] if balance else []
        if uneven:
            points.append(Point("balance", f"The shards are too uneven: {' and '.join(uneven)}."))
        if figures["shards_error"]:
            points.append(Point("balance", "The shards cannot be used as they are."))

        if count := figures["serious_samples"]:
            verb = "has" if count == 1 else "have"
            return Verdict("serious", f"Fix before you train: {self._share(count)} {verb} a serious warning.", points)
        if uneven or figures["shards_error"]:
            return Verdict("serious", "Fix before you train: the shards need to be balanced again.", points)
        if figures["model_needs"]:
            return Verdict("look", "No serious warning was found, but the model's own config must change.", points)
        if points:
            return Verdict("look", "No serious warning was found, but look at this before you train.", points)
        return Verdict("fine", "No problem was found.", points)

    def _points_on_samples(self) -> list[Point]:
        figures = self._figures
        texts = [
            f"`{name}` in {_serious_samples(found)}. {found['meaning']}"
            for name, found in figures["findings"].items()
            if found["serious"]
        ]
        if milder := [f"`{name}` ({it['samples']:,})" for name, it in figures["findings"].items() if not it["serious"]]:
            texts.append(f"Some samples have a mild warning: {', '.join(milder)}.")
        if figures["input_warnings"]:
            texts.append(f"Reading the records gave {plural(len(figures['input_warnings']), 'warning')}.")
        if unchecked := [name for name in figures["not_checked"] if name != "near_duplicate"]:
            texts.append(f"packer could not look for {', '.join(f'`{name}`' for name in unchecked)}.")
        return [Point("warnings", text) for text in texts]

    def _points_on_losses(self) -> list[Point]:
        figures, points = self._figures, []
        if (lost := figures["truncation"]["lost_percent"]) >= NOTABLE_LOSS_PERCENT:
            points.append(Point("length", f"{self._limit()} loses {percent(lost)} of the tokens."))
        if rejected := {why: count for why, count in figures["rejected_by_reason"].items() if why not in LEFT_OUT}:
            records = plural(sum(rejected.values()), "record")
            sentence = f"{records} gave no sample ({_by_reason(rejected)})."
            if on_purpose := figures["rejected"] - sum(rejected.values()):
                sentence += f" The recipe left out {on_purpose:,} more to get the mixture that it asks for."
            points.append(Point("mixture", sentence))
        if sentence := self._in_no_shard():
            points.append(Point("mixture", sentence))
        return points

    def warnings(self) -> list[str]:
        """What goes before the warnings on samples, which have their own words."""
        figures = self._figures
        answer = [f"When the records were read: {warning}" for warning in figures["input_warnings"]]
        if not figures["findings"]:
            answer.append("No sample has any of the warnings that packer looked for.")
        return answer

    def length(self) -> list[str]:
        figures, truncation = self._figures, self._figures["truncation"]
        max_length, lengths = figures["settings"]["max_length"], truncation["full_lengths"]
        losses = []
        if truncation["shortened"]:
            turns, records = plural(truncation["turns_cut"], "turn"), plural(truncation["shortened"], "record")
            losses.append(f"It cut {turns} from {records}.")
        if truncation["too_long"]:
            losses.append(f"It dropped {plural(truncation['too_long'], 'record')} of which nothing fits.")
        if losses:
            lost = f"{percent(truncation['lost_percent'])} of the tokens ({truncation['tokens_lost']:,})"
            answer = [" ".join([f"{self._limit()} loses {lost}.", *losses, self._better_limit()]).strip()]
        else:
            answer = [f"{self._limit()} loses nothing: every record fits."]

        facts = f"Before the cut, the median record has {lengths['median']:,.0f} tokens"
        facts += f" and the longest has {lengths['max']:,}."
        if self._is_pairs:
            facts += " A pair counts as its longer sample, and is kept whole or not at all."
        if "all" in figures["train_on"] and "unknown" in figures["roles"]:
            facts += " Plain text is never cut. It goes on in another sample, and each of those counts as a record."
        if lower := [(name, it) for name, it in figures["sources"].items() if it["max_length"] < max_length]:
            limits = ", ".join(f"{name} ({source['max_length']:,})" for name, source in lower)
            facts += f" The recipe gives some sources a lower limit: {limits}."
        return [*answer, facts]

    def _limit(self) -> str:
        return self._worded(f"`--max-length {self.max_length}`") if self.max_length else "The recipe's `max_length`"

    def _better_limit(self) -> str:
        figures = self._figures
        shares = {int(limit): share for limit, share in figures["truncation"]["whole_percent_at"].items()}
        present = min(source["max_length"] for source in figures["sources"].values())
        higher = [limit for limit, share in shares.items() if limit > present and share >= NEARLY_ALL_PERCENT]
        if not higher:
            return ""
        limit, context = higher[0], figures["context_length"]
        advice = self._worded(f"With `--max-length {limit}`, {percent(shares[limit])} of the records would be whole")
        return advice + (f", but the model's context is {context:,} tokens." if context and limit > context else ".")

    def limit_table(self) -> tuple[list[str], list[list[object]]]:
        shares = self._figures["truncation"]["whole_percent_at"]
        rows: list[list[object]] = [
            [f"{limit} (now)" if int(limit) == self.max_length else limit, percent(share)]
            for limit, share in shares.items()
        ]
        return [self._limit_name, "whole records"], rows

    def mixture(self) -> list[str]:
        figures, sources = self._figures, self._figures["sources"]
        read, held_out = (sum(source[key] for source in sources.values()) for key in ("records", "held_out"))
        kept = f"Of {plural(read, 'record')} from {plural(len(sources), 'source')}, packer kept {figures['kept']:,}"
        if figures["part"] == "validation":
            kept = f"This is the validation part, with the {plural(read, 'record')} that the recipe held out"
        sentences = [kept + (f" and held out {held_out:,} for validation." if held_out else ".")]
        if figures["rejected"]:
            sentences.append(f"It dropped {figures['rejected']:,} ({_by_reason(figures['rejected_by_reason'])}).")
        if changes := figures["changed_by_reason"]:
            counts = ", ".join(f"{count:,} `{reason}`" for reason, count in changes.items())
            sentences.append(f"While it read them, it made these changes: {counts}.")
        if left_out := self._in_no_shard():
            sentences.append(left_out)
        on_the_table = "A source's share is its part of the trained tokens."
        if figures["weighted"]:
            on_the_table += " Its part of the loss also counts their weights."
        if len(sources) > MOST_SOURCES:
            command = self.command("stats", "--json")
            on_the_table += f" The table has the {MOST_SOURCES} largest sources, and `{command}` has them all."
        return [" ".join(sentences), on_the_table]

    def dropped_for(self, reason: str) -> str:
        """How many records, and from which sources."""
        sources = self._figures["sources"]
        counts = Counter({name: it["dropped"][reason] for name, it in sources.items() if reason in it["dropped"]})
        records = plural(counts.total(), "record")
        if len(sources) == 1:
            return records
        if len(counts) == 1:
            return f"{records} from {next(iter(counts))}"
        parts = [f"{count:,} from {name}" for name, count in counts.most_common(NAMED_SOURCES)]
        return f"{records} ({', '.join(parts)}{', and more' if len(counts) > len(parts) else ''})"

    def _in_no_shard(self) -> str:
        if not (dropped := (self._figures["balance"] or {}).get("dropped")):
            return ""
        parts = (
            f"{plural(count, 'sample')} for {self._worded(f'`{WHY_IN_NO_SHARD[why]}`')}"
            for why, count in dropped.items()
        )
        epochs = self._figures["balance"]["settings"]["epochs"]
        return f"`balance` left out {' and '.join(parts)}" + (", summed over the epochs." if epochs > 1 else ".")

    def source_table(self) -> tuple[list[str], list[list[object]]]:
        """The headings and the rows. A column that would hold only zeros is left out, unless it is always asked for."""
        sources = {name: Counter(_numbers_of(source)) for name, source in self._figures["sources"].items()}
        rows = [(name, sources.pop(name)) for name in shown_sources(self._figures)]
        if others := list(sources.values()):
            rows.append((plural(len(others), "other source"), sum(others, Counter())))
        total = sum((counts for _, counts in rows), Counter())
        if len(rows) > 1:
            rows.append(("all", total))
        headings = [name for name in rows[0][1] if (total[name] and name != "weight") or name == "dropped"]
        parts = {"share": "trained tokens"} | ({"of the loss": "weight"} if self._figures["weighted"] else {})
        table = []
        for name, counts in rows:
            shares = (percent(100 * counts[key] / total[key]) for key in parts.values())
            table.append([name, *(counts[heading] for heading in headings), *shares])
        return ["source", *headings, *parts], table

    def balance(self) -> list[str]:
        figures, balance = self._figures, self._figures["balance"]
        if figures["shards_error"]:
            return [f"The shards cannot be used. {figures['shards_error']}"]
        if not balance:
            ranks = min(USUAL_RANKS, figures["samples"] // (2 if self._is_pairs else 1))
            command = self.command("balance", "--dp", ranks)
            return [f"There are no shards yet. To make them for {plural(ranks, 'rank')}, run `{command}`."]

        cost = balance["settings"]["cost"]
        idle = (
            f"The ranks are {balance['idle_percent'][cost]:.2f}% idle in {cost}, against "
            f"{balance['shuffled_idle_percent'][cost]:.2f}% with the baseline ({balance['baseline']})."
        )
        if left_out := balance["baseline_left_out_percent"]:
            idle += f" The baseline leaves out {percent(left_out)} of the {cost}: those rows do not fill a last step."
        answer = [f"Yes. {idle}"]
        if uneven := balance["over_limits"]:
            advice = f"For settings that even it out, run `{self.command('check')}`."
            answer = [f"No. {idle}", f"This plan fails the check, since {' and '.join(uneven)}. {advice}"]
        if "saved_tokens" in balance:
            saved = plural(balance["saved_tokens"], "token")
            answer.append(f"Shared prefixes save {saved}, {balance['saved_percent']:.1f}% of all.")
        return [*answer, self._plan(balance), self._worst_step(balance["worst_step"], cost)]

    def _plan(self, balance: Json) -> str:
        settings, first = balance["settings"], balance["first_step"]
        plan = f"The shards hold {plural(balance['steps'], 'step')} for {plural(settings['dp'], 'rank')}"
        if settings["epochs"] > 1:
            plan += f", in a run of {settings['epochs']:,} epochs"
        return plan + (f". They start at step {first}, and lack what the run had trained before it." if first else ".")

    def _worst_step(self, worst: Json, cost: str) -> str:
        if worst["heaviest"] == worst["lightest"]:
            return "There is no worst step: all ranks have the same work at every step."
        rank, step = worst["heaviest_rank"], worst["step"]
        return (
            f"The worst step is step {step}, which is {worst['idle_percent']:.2f}% idle: rank {rank} has "
            f"{worst['heaviest']:,} {cost}, and the lightest rank has {worst['lightest']:,}. To see its samples, run "
            f"`{self.command('inspect', '--rank', rank, '--step', step)}`."
        )

    def endings(self) -> list[str]:
        figures = self._figures
        special = [ending for ending in figures["endings"] if ending["special"]]
        ordinary = [ending for ending in figures["endings"] if not ending["special"]]
        answer = []
        if special:
            tokens = " and ".join(f"`{ending['token']}` in {self._share(ending['samples'])}" for ending in special)
            answer.append(f"The last trained token is the special token {tokens}.")
        if ordinary:
            share, token = self._share(ordinary[0]["samples"]), ordinary[0]["token"]
            answer.append(f"In {share}, the last trained token is the ordinary text {token!r}.")
        if others := figures["samples"] - sum(ending["samples"] for ending in special + ordinary[:1]):
            answer.append(f"Other tokens end the loss of {self._share(others)}.")
        example = (ordinary or special)[0]["example"]
        return [" ".join(answer), f"To see such a sample, run `{self.command('inspect', '--sample', example)}`."]

    def role_table(self) -> tuple[list[str], list[list[object]]]:
        roles, weight = self._figures["roles"], self._figures["weight"]
        rows: list[list[object]] = [
            [role, its["tokens"], its["trained_tokens"], percent(100 * its["weight"] / weight)]
            for role, its in roles.items()
        ]
        return ["role", "tokens", "trained", "of the loss"], rows

    def other_questions(self) -> list[tuple[str, str]]:
        """Each with its answer."""
        preferences = self._figures["preferences"]
        questions = [_preference_question(preferences)] if preferences else _turn_questions(self._figures)
        return [("What is markup?", MARKUP), *((question, self._worded(answer)) for question, answer in questions)]

    def _share(self, samples: int) -> str:
        return f"{plural(samples, 'sample')} ({percent(100 * samples / self._figures['samples'])})"


def _turn_questions(figures: Json) -> list[tuple[str, str]]:
    """Each with its answer. Pre-tokenized records have neither turns nor roles, and so give none."""
    if not (turns := figures["turns"]):
        return []
    multi, split = turns["multi_turn"], turns["one_a_turn"]
    hidden = f"{turns['hidden_size']:,}" if turns["hidden_size"] else f"{ASSUMED_HIDDEN_SIZE:,} (assumed)"
    tokens, flops = (split[cost] / multi[cost] for cost in ("tokens", "flops"))
    cheaper = (
        f"{'Yes' if tokens > 1 else 'No'}. As {multi['samples']:,} multi-turn samples, the kept turns take "
        f"{multi['tokens']:,} tokens and {multi['flops']:.3g} flops. As {split['samples']:,} samples, one a turn "
        f"(`--split-turns`), they take about {split['tokens']:,} tokens ({tokens:.2f} times) and {split['flops']:.3g} "
        f"flops ({flops:.2f} times). Flops are 6HL + L² for a sample of length L, with H = {hidden}."
    )
    if split["samples"] == multi["samples"]:
        cheaper = "They are the same here: no sample has more than one turn."
    share = figures["user_loss_percent"]
    human = f"{share:.1f}% of the trained tokens. `--train-on assistant` turns that off." if share else "None."
    return [
        ("Is one multi-turn sample cheaper than one sample a turn?", cheaper),
        ("How much of the loss falls on the human's words?", human),
    ]


def _preference_question(figures: Json) -> tuple[str, str]:
    if "labels" in figures:
        shares = (
            f"{figures['label_percent'][label]:.1f}% {label} ({plural(count, 'sample')})"
            for label, count in figures["labels"].items()
        )
        return "What share has each label?", " and ".join(shares) + "."
    return (
        "How often is the chosen answer the longer one?",
        f"In {figures['chosen_longer_percent']:.1f}% of {plural(figures['pairs'], 'pair')}; the rejected one is in "
        f"{figures['rejected_longer_percent']:.1f}%. On average they have {figures['mean_chosen_tokens']:,.0f} and "
        f"{figures['mean_rejected_tokens']:,.0f} trained tokens. If one side is nearly always the longer, a model may "
        "learn length in place of quality.",
    )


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


def _serious_samples(found: Json) -> str:
    samples = plural(found["serious_samples"], "sample")
    if harmless := found["samples"] - found["serious_samples"]:
        return f"{samples} whose answer is preferred, and in {plural(harmless, 'other')} where it does no harm"
    return samples


def _numbers_of(source: Json) -> dict[str, float]:
    return {
        "records read": source["records"],
        "dropped": sum(source["dropped"].values()),
        "held out": source["held_out"],
        "kept": source["kept"],
        "shortened": source["shortened"],
        "samples": source["samples"],
        "in no shard": sum(source["in_no_shard"].values()),
        "trained tokens": source["trained_tokens"],
        "weight": source["weight"],
    }


def _by_reason(counts: dict[str, int]) -> str:
    """For after their sum."""
    if len(counts) == 1:
        return f"`{next(iter(counts))}`"
    return ", ".join(f"{count:,} `{reason}`" for reason, count in counts.items())
