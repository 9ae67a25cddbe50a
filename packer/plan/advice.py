"""What to do about a plan that repeats its prefixes, or is over the limits on spread or idle.

No rule of thumb says what evens out a plan: 162 samples of one length on 8 ranks stay uneven at any batch size. So
the advice comes from planning again with other flags, and names only a command whose plan is within the limits.
"""

import math
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from packer.arrays import common_length
from packer.errors import PackerError, plural
from packer.model import Json, Plan
from packer.options import Planning
from packer.plan.inputs import Epoch, Items, Samples, gather_items
from packer.plan.measures import Limits, figures_of
from packer.plan.planner import plan_epochs
from packer.plan.prefixes import ends_family, limits_of
from packer.plan.resume import Past
from packer.store.shards import SampleReader, balance_commands
from packer.store.tokens import TokensFolder

# Other plans are tried until this many samples have been planned in all, which takes a few seconds at most.
TRIED_SAMPLES = 200_000
FEWEST_TRIES = 3
WILL_FAIL = "`packer check` will fail this plan"
# The saving is estimated on so many rows, and on at most so many samples of each.
ROWS_LOOKED_AT, SAMPLES_LOOKED_AT = 32, 32
WORTH_SAYING_PERCENT = 15


def would_save(plan: Plan, tokens: TokensFolder) -> int | None:
    """About what percentage of the tokens --share-prefixes would save, if it is worth saying."""
    sizes, reader, saved, total = plan.row_sizes.ravel(), SampleReader(tokens), 0, 0
    if sizes.max() == 1:
        return None
    rows = np.random.default_rng(0).choice(len(sizes), min(len(sizes), ROWS_LOOKED_AT), replace=False)
    for start, size in zip(sizes.cumsum()[rows] - sizes[rows], sizes[rows], strict=True):
        firsts = []  # of their records
        for file, line in reader.places(plan.samples[start : start + min(size, SAMPLES_LOOKED_AT)]):
            ids, limit = file.ids(line), int(limits_of(file.batch.slice(line, 1))[0])
            total += len(ids)
            if line and not ends_family(file.batch.slice(line - 1, 2), tokens.task)[0]:
                saved += min(limit, common_length(file.ids(line - 1), ids))
            else:
                firsts.append((ids, limit))
        firsts.sort(key=lambda first: first[0].tobytes())
        saved += sum(min(limit, common_length(before, ids)) for (before, _), (ids, limit) in pairwise(firsts))
    return round(100 * saved / total) if 100 * saved > WORTH_SAYING_PERCENT * total else None


def advice(tokens: TokensFolder, samples: Samples, settings: Json, figures: Json, limits: Limits) -> str:
    """The way out for the present shards, which have these settings and figures."""
    past = None if settings["from_step"] is None else Past(tokens, settings["from_step"])
    items, _ = gather_items(samples, Planning.checked(**settings))
    if past and past.epoch + 1 == settings["epochs"]:
        items = items[~past.is_trained[items.first_samples]]
    tries = iter(range(max(FEWEST_TRIES, TRIED_SAMPLES // figures["samples"])))

    def first_that_passes(changes: Iterator[Json]) -> list[str]:
        for change, _ in zip(changes, tries, strict=False):
            other: Json = settings | {"method": "best"} | change
            epochs = past.epochs_left(other) if past else [Epoch(number) for number in range(other["epochs"])]
            try:
                plan, _ = plan_epochs(samples, Planning.checked(**other), epochs)
            except PackerError:
                continue
            if not limits.breaches(figures_of(plan, samples.lengths, other, samples.image_work), other):
                left_out = len(plan.dropped.get("last", ()))
                price = f" (which leaves out {plural(left_out, 'sample')})" if left_out else ""
                return [f"`{balance_commands(tokens.root, [other], settings)}`{price}"]
        return []

    commands = first_that_passes(_larger_steps(items, settings, figures))
    if not commands:  # to give up samples or ranks is the last resort, and which is better only the user knows
        commands = first_that_passes(_without_a_tail(items, settings))
        commands += first_that_passes(_fewer_ranks(items, settings["dp"]))

    way_out = f"To get a plan that passes, run {' or '.join(commands)}."
    if not commands:
        way_out = (
            "None of the other flags that packer tried gives a plan that passes. If a few long samples are the cause, "
            f"tokenize with a smaller --max-length; the longest has {samples.lengths.max():,} tokens."
        )
    idle_rounded_up = math.floor(10 * figures["idle_percent"][settings["cost"]] + 1) / 10
    flags = {"max_spread": f"--max-spread {figures['spread']}", "max_idle": f"--max-idle {idle_rounded_up}"}
    accepting = " ".join(flags[rule] for rule in limits.breaches(figures, settings))
    return f"{way_out} To accept this plan, pass `{accepting}` to `packer check`."


def _larger_steps(items: Items, settings: Json, figures: Json) -> Iterator[Json]:
    if settings["method"] != "best":
        yield {}
    cap = "batch_size" if settings["batch_size"] else "max_tokens"
    if figures["steps"] > 1:
        for factor in 2, 4, 8:
            yield {cap: factor * settings[cap]}
    if cap == "batch_size":
        # Packing can set many short samples against one long one, which equal batches cannot.
        usual_part = figures["tokens"] // (figures["steps"] * settings["dp"])
        yield {"batch_size": None, "max_tokens": settings["max_tokens"] or max(usual_part, int(items.lengths.max()))}


def _without_a_tail(items: Items, settings: Json) -> Iterator[Json]:
    dp, batch_size = settings["dp"], settings["batch_size"]
    if batch_size is None:
        yield {"drop_last": True}
        return
    # Of the batch sizes up to the present one, those that leave out the least.
    counts = range(min(items.max_items, len(items) // dp), 0, -1)
    for count in sorted(counts, key=lambda count: len(items) % (dp * count))[:3]:
        yield {"batch_size": count * int(items.sizes[0]), "drop_last": True}


def _fewer_ranks(items: Items, dp: int) -> Iterator[Json]:
    divisors = (ranks for ranks in range(dp - 1, 1, -1) if len(items) % ranks == 0)
    return ({"dp": ranks} for ranks in sorted({*islice(divisors, 2), dp // 2, dp // 4}, reverse=True) if ranks > 1)
