"""What the commands that write something say about it."""

import json
import shlex
from typing import Any

from packer.cli.output import counted, print_table, say, say_wrapped
from packer.errors import plural
from packer.options import WHY_IN_NO_SHARD
from packer.wording import in_keys

RANKS_A_LINE = 8
HEADINGS = ("source", "records", "dropped", "held out", "shortened", "samples", "trained tokens", "share", "repeat", "")


def print_tokenize(result: dict[str, Any]) -> None:
    from packer.tokenizing.summary import keys_with_counts

    reason = result["encoder_reason"]
    encoder = f"transformers (slower, same ids), since {reason}" if reason else "fast"
    if count := result["texts_by_reference"]:
        encoder += f"; transformers encoded {plural(count, 'text')} (slower, same ids)"
    cut = ""
    if result["shortened"]:
        cut = f" ({plural(result['turns_cut'], 'turn')} and {plural(result['tokens_cut'], 'token')} cut)"
    rows = [
        ("read", plural(result["records"], "record")),
        ("kept", f"{result['kept']:,}"),
        ("shortened", f"{result['shortened']:,}{cut}"),
        ("rejected", f"{result['rejected']:,}{counted(result['rejected_by_reason'])}"),
        ("tokens", f"{result['tokens']:,} in {plural(result['samples'], 'sample')}"),
        ("trained", f"{result['trained_percent']:.1f}% (--train-on {', '.join(result['train_on'])})"),
        ("encoder", encoder),
    ]
    if result["images"]:
        rows.insert(5, ("images", f"{result['images']:,}"))
    if changes := result["changed_by_reason"]:
        rows.append(("changed", ", ".join(f"{name.replace('_', ' ')} ({count:,})" for name, count in changes.items())))
    if result["unread_keys"]:
        rows.append(("not read", keys_with_counts(result["unread_keys"])))
    if added := result["added_tokens"]:
        rows.append(("added", f"{' '.join(added)}; the embedding needs {result['embedding_size']:,} rows"))
    if result["chunks_reused"]:
        rows.append(("reused", f"{result['chunks_reused']:,} of {result['chunks']:,} chunks"))
    say(f"Wrote {result['out']}/tokens")
    print_table(rows)
    if result["rejected"]:
        say(f"The rejected records are listed in {result['out']}/rejected.jsonl")
    print_model_needs(result["model_needs"])


def print_balance(result: dict[str, Any]) -> None:
    say(f"Wrote {result['out']}")
    totals, rows = result["rank_tokens"], plan_rows(result)
    if resumed := result["resumed"]:
        trained = f"{plural(resumed['trained_samples'], 'sample')} trained"
        rows.insert(0, ("resumes", f"in epoch {resumed['epoch']}, which has {trained}"))
        if resumed["carried_over"]:
            rows.insert(1, ("as before", resumed["carried_over"]))
    for first in range(0, len(totals), RANKS_A_LINE):
        some = totals[first : first + RANKS_A_LINE]
        rows.append((f"ranks {first}-{first + len(some) - 1}", "  ".join(f"{total:,}" for total in some)))
    print_table(rows)


def plan_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """The figures of a plan, as lines of a table."""
    settings = result["settings"]
    shape = f"{plural(result['rows'], 'row')}, {plural(result['steps'], 'step')} on {plural(settings['dp'], 'rank')}"
    rows = [("samples", f"{result['samples']:,} in {shape}")]
    if settings["epochs"] > 1 or settings["from_step"]:
        first = settings["from_step"] or 0
        last = first + result["steps"] - 1
        rows.append(("steps", f"{first} to {last}, in a run of {plural(settings['epochs'], 'epoch')}"))
    if settings["pad_to"] > 1:
        share = f"{100 * result['padding'] / result['tokens']:.2f}% of all"
        rows.append(("padding", f"{plural(result['padding'], 'token')}, {share}; the figures below count it"))
    if "saved_tokens" in result:
        share = f"{result['saved_percent']:.1f}% of all"
        rows.append(("saved", f"{plural(result['saved_tokens'], 'token')}, {share}; the figures below count the rest"))
    if percent := result.get("would_save_percent"):
        rows.append(("tip", f"--share-prefixes would save about {percent}% of the tokens; see docs/prefixes.md"))
    if work := result.get("image_work"):
        rows.append(("images", f"cost the vision encoder as much as {plural(work, 'token')}; the idle counts that"))
    if result["dropped"]:
        rows.append(("dropped", left_out(result["dropped"])))
    if "fill_percent" in result:
        above = f"{result['rows_above_bound_percent']:.2f}% more rows than the lower bound of {result['fewest_rows']:,}"
        rows.append(("fill", f"{result['fill_percent']:.2f}%; {above}"))
    rows.append(("spread", f"{result['spread']:,} of {result['tokens'] // settings['dp']:,} tokens a rank"))
    for cost, idle in result["idle_percent"].items():
        remark = f"{result['baseline']}: {result['shuffled_idle_percent'][cost]:.1f}%"
        if cost == "flops" and not settings["hidden_size"]:
            remark += "; hidden size assumed, see --hidden-size"
        rows.append((f"idle in {cost}", f"{idle:.3f}% ({remark})"))
    return rows


def left_out(dropped: dict[str, int]) -> str:
    return " and ".join(f"{plural(count, 'sample')} for {WHY_IN_NO_SHARD[why]}" for why, count in dropped.items())


def print_build(result: dict[str, Any]) -> None:
    out, sources = result["out"], result["sources"]
    say(f"{out} is up to date" if result["up_to_date"] else f"Wrote {out}")
    print_table([HEADINGS, *(_row(name, figures) for name, figures in sources.items())])
    for name, figures in sources.items():
        _print_losses(name, figures, out)
    if result["phases"][0]["budget"] or result["train"]["resumed"]:
        _print_phases(result["phases"])
    if name := result["limited_by"]:
        say(f"{name} limits the size of the mixture. Give it more data or a higher repeat to make the mixture larger.")
    if any(figures["dropped"] for figures in sources.values()):
        say(f"The dropped records are listed in {out}/train/rejected.jsonl")
    if reused := [name for name, figures in sources.items() if figures["reused"]]:
        say(f"From the cache in {result['cache']}: {', '.join(reused)}")
    if added := result["added_tokens"]:
        say(f"Added {' '.join(added)}; the embedding needs {result['embedding_size']:,} rows")
    say(f"\n{out}/train: {'passed the check' if result['ok'] else 'FAILED the check'}")
    print_table((label, in_keys(text)) for label, text in plan_rows(result["train"]))
    if result["validation"]:
        say(f"{out}/validation")
        print_table(row for row in plan_rows(result["validation"]) if row[0] in ("samples", "dropped"))
    print_model_needs(result["model_needs"])


def _print_phases(phases: list[dict[str, Any]]) -> None:
    rows: list[tuple] = [("phase", "from step", "trained tokens", *phases[0]["shares"])]
    for number, phase in enumerate(phases, 1):
        if phase["trained_tokens"]:
            shares = (f"{share:.1%}" for share in phase["shares"].values())
            rows.append((number, phase["first_step"], phase["trained_tokens"], *shares))
    print_table(rows)


def _print_losses(name: str, figures: dict[str, Any], out: str) -> None:
    if figures["shortened"]:
        cut = f"{plural(figures['turns_cut'], 'turn')} and {plural(figures['tokens_cut'], 'token')}"
        when = ", counted before any record was left out" if figures["kept"] < figures["records"] else ""
        say(f"{name}: max_length cut {cut} from {plural(figures['shortened'], 'sample')}{when}")
    if changes := figures["changed_by_reason"]:
        say(f"{name}: changed {counted(changes).strip()}")
    for part, counts in figures["in_no_shard"].items():
        say(f"{name}: balance left out {in_keys(left_out(counts))}. See {out}/{part}/shards/manifest.json")


def _row(name: str, figures: dict[str, Any]) -> tuple[object, ...]:
    return (
        name,
        figures["records"],
        sum(figures["dropped"].values()),
        figures["held_out"],
        figures["shortened"],
        figures["samples"],
        figures["trained_tokens"],
        f"{figures['share']:.1%}",
        f"{figures['repeat']:6.2f}",
        counted(figures["dropped"]).strip(),
    )


def print_export(result: dict[str, Any]) -> None:
    say(f"Wrote {plural(result['rows'], 'line' if result['to'] == 'jsonl' else 'row')} to {result['out']}")
    for owner, settings in result["settings"].items():
        say(f"\n{owner}:")
        reads_yaml = owner in ("axolotl", "LLaMA-Factory")
        for name, value in settings.items():
            say(f"  {name}: {json.dumps(value)}" if reads_yaml else f"  {name}={value!r},")
    say("\n" + "\n".join(result["advice"]))


def print_init(result: dict[str, Any]) -> None:
    say(f"Wrote {result['out']} with {plural(len(result['sources']), 'source')}.")
    say(f"Read and edit it, then run `packer build {shlex.quote(result['out'])}`.")


def print_report(result: dict[str, Any]) -> None:
    shown = plural(result["samples_shown"], "sample")
    say(f"Wrote {result['out']} ({result['bytes'] / 1e6:.1f} MB, {shown} in the viewer)")


def print_model_needs(needs: list[str]) -> None:
    if needs:
        say("The model's own config must change:")
    for need in needs:
        say_wrapped(need, bullet="- ")
