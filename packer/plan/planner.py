"""From the lengths of the samples to a plan.

The samples become items (inputs.py), which the seed and the epoch's number shuffle. They are then planned in blocks,
so that only a few numbers are held for each sample. What does not fill a block's last step goes into the next block.
A recipe's phases come one after the other, and each ends as an epoch does.

1. Give each item of a block a step, a rank and a row: in batches.py with --batch-size, and in packing.py with
   --max-tokens alone. With --share-prefixes, costs do not add up: shared_batches.py and shared_rows.py.
2. Hand the parts of each step to the ranks so that the totals are even too (totals.py).
3. Lay the blocks, and then the epochs, end to end.

Two tools serve all of these: splitting.py makes a split, and swaps.py improves one.

For example, the lengths 5 9 2 6 4 4 7 1, in shuffled order, on two ranks with --batch-size 2:

    step 0 has 5 9 2 6, split into 5+6 and 9+2: loads 11 and 11
    step 1 has 4 4 7 1, split into 4+4 and 7+1: loads 8 and 8
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from packer.arrays import offsets_of, padded, ranges_of, stable_order
from packer.errors import PackerError, plural
from packer.model import Plan
from packer.options import Planning
from packer.plan.batches import arrange_batches, draw_batches
from packer.plan.inputs import Epoch, Items, Layout, Samples, gather_items
from packer.plan.measures import costs_of, count_steps, row_loads, saved_costs, shards_of
from packer.plan.packing import pack
from packer.plan.prefixes import folded
from packer.plan.shared_batches import shared_batches
from packer.plan.shared_rows import shared_rows

FIRST_EPOCH = Epoch()
# A block has at least this many items, and this many steps. To plan one takes a few hundred bytes for each item.
BLOCK_ITEMS = 1 << 18
BLOCK_STEPS = 8


def plan_epochs(samples: Samples, settings: Planning, epochs: Sequence[Epoch]) -> tuple[Plan, list[int]]:
    """The plan, and how many of its steps each epoch has."""
    plans = [make_plan(samples, settings, epoch) for epoch in epochs]
    steps = [count_steps(plan) for plan in plans]
    if not any(steps):
        raise PackerError(
            "--drop-last leaves nothing, since the rest of the last epoch does not fill a step.",
            f"End the run here, pass --no-drop-last, or go on to another epoch with --epochs {epochs[-1].number + 2}.",
        )
    return _end_to_end(plans, samples, settings), steps


def make_plan(samples: Samples, settings: Planning, epoch: Epoch = FIRST_EPOCH) -> Plan:
    """Put every sample that the epoch has not yet trained into a row, a rank and a step."""
    if not len(samples.lengths):
        raise PackerError("There are no samples to balance.", "Run `packer tokenize` on data that has some.")
    return _end_to_end(list(_plan_blocks(samples, settings, epoch)), samples, settings)


def _plan_blocks(samples: Samples, settings: Planning, epoch: Epoch) -> Iterator[Plan]:
    items, incomplete = gather_items(samples, settings)
    random = np.random.default_rng([settings.seed, epoch.number] if epoch.number else settings.seed)
    phases, waiting = _shuffled(items, epoch, random), np.zeros(0, np.int64)
    for phase in phases:
        blocks = np.array_split(phase, max(1, len(phase) // _block_size(items)))
        for block in blocks:
            chosen, ends_phase = np.concatenate([waiting, block]), block is blocks[-1]
            some, is_last = items[chosen], ends_phase and phase is phases[-1]
            layout = _lay_out(some, settings.drop_last or not ends_phase, epoch, random)
            if layout is None and not is_last:  # the next phase takes what cannot make a short step
                layout = _lay_out(some, True, epoch, random)
            if layout is None or (is_last and not len(layout.samples) and epoch.is_trained is None):
                raise _no_plan(items, len(phase), epoch)
            waiting = chosen[~np.isin(some.first_samples, layout.samples)]
            dropped = {"last": np.sort(items[waiting].samples), "incomplete_group": incomplete} if is_last else {}
            plan = _listed(layout, settings.dp, dropped, samples.has_pairs)
            yield folded(plan, samples.prefixes) if samples.prefixes else plan


def _shuffled(items: Items, epoch: Epoch, random: np.random.Generator) -> list[np.ndarray]:
    """The items that the epoch has left, phase by phase. All are shuffled, so a resumed run keeps its order."""
    if items.data.prefixes and not items.data.groups:  # the samples of a record stay together
        sizes = np.bincount(items.data.prefixes.families[items.first_samples])
        records = random.permutation(len(sizes))
        order = ranges_of(offsets_of(sizes)[records], sizes[records])
    else:
        order = random.permutation(len(items))
    if epoch.is_trained is not None:
        order = order[~epoch.is_trained[items.first_samples][order]]
    if items.data.phases is None or not len(order):
        return [order]
    phases = items.data.phases[items.first_samples][order]
    return [order[phases == phase] for phase in np.unique(phases)]


def _block_size(items: Items) -> int:
    settings, tokens = items.settings, int(items.data.lengths.sum())
    items_a_part = items.max_items if settings.batch_size else (settings.max_tokens or 0) * len(items) // tokens + 1
    return max(BLOCK_ITEMS, BLOCK_STEPS * settings.dp * items_a_part)


def _lay_out(items: Items, only_full_steps: bool, epoch: Epoch, random: np.random.Generator) -> Layout | None:
    """None if the ranks cannot get the same number of rows."""
    nothing = Layout(*np.zeros((3, 0), np.int64))
    if len(items) < items.settings.dp:
        return nothing if only_full_steps else None
    if items.settings.batch_size is None:
        if items.data.prefixes:
            return shared_rows(items, only_full_steps, random)
        parts = pack(items.lengths, items.costs, items.settings, only_full_steps, random)
        return None if parts is None else items.laid_out(parts)
    for some, step_sizes in draw_batches(items, only_full_steps, epoch.first_dp):
        if not len(some):
            return nothing
        if layout := (shared_batches if items.data.prefixes else arrange_batches)(some, step_sizes):
            return layout
    return None


def _listed(layout: Layout, dp: int, dropped: dict[str, np.ndarray], has_pairs: bool) -> Plan:
    steps, ranks = np.divmod(layout.parts, dp)
    rows_a_step = np.zeros(steps.max(initial=-1) + 1, np.int64)
    np.maximum.at(rows_a_step, steps, layout.rows + 1)
    # Rows are numbered through rank 0's shard, then through rank 1's, and so on.
    rows = ranks * rows_a_step.sum() + offsets_of(rows_a_step)[steps] + layout.rows
    return Plan(
        samples=layout.samples[stable_order(rows)],
        row_sizes=np.bincount(rows).reshape(dp, -1),
        row_steps=np.repeat(np.arange(len(rows_a_step)), rows_a_step),
        dropped={reason: samples for reason, samples in dropped.items() if len(samples)},
        has_pairs=has_pairs,
    )


def _end_to_end(plans: list[Plan], samples: Samples, settings: Planning) -> Plan:
    """A plan's heaviest shard goes to the rank that is lightest so far, so that the spreads do not add up."""
    if len(plans) == 1:
        return plans[0]
    costs = costs_of(padded(samples.lengths, settings.pad_to), settings.cost, settings.hidden_size, samples.image_work)
    totals = np.zeros(settings.dp, np.int64)
    by_rank: list[list[Plan]] = [[] for _ in totals]
    for plan in plans:
        loads = row_loads(plan, costs, saved_costs(plan, settings.cost, settings.hidden_size)).sum(axis=1)
        shards = list(shards_of(plan))
        for rank, shard in zip(np.argsort(totals, kind="stable"), np.argsort(-loads, kind="stable"), strict=True):
            by_rank[rank].append(shards[shard])
            totals[rank] += loads[shard]

    pieces, first_steps = list(chain(*by_rank)), offsets_of([count_steps(plan) for plan in plans])
    reasons = dict.fromkeys(reason for plan in plans for reason in plan.dropped)
    return replace(
        plans[0],
        samples=np.concatenate([piece.samples for piece in pieces]),
        shared=np.concatenate([piece.shared for piece in pieces]) if samples.prefixes else None,
        row_sizes=np.concatenate([piece.row_sizes[0] for piece in pieces], dtype=np.int32).reshape(settings.dp, -1),
        row_steps=np.concatenate([first + plan.row_steps for first, plan in zip(first_steps, plans, strict=False)]),
        dropped={
            reason: np.concatenate([plan.dropped[reason] for plan in plans if reason in plan.dropped])
            for reason in reasons
        },
    )


def _no_plan(items: Items, count: int, epoch: Epoch) -> PackerError:
    """For `count` items that are left to plan."""
    settings, dp = items.settings, items.settings.dp
    items_a_part = settings.batch_size and settings.batch_size // int(items.sizes[0])
    some = plural(count, items.noun)
    if count < dp and epoch.is_trained is None:
        whole = "data" if items.data.phases is None else "last phase"
        return PackerError(
            f"{dp} ranks need at least as many {items.noun}s, and the {whole} has {count}.",
            f"Pass --dp {count} or less, or add data.",
        )
    if settings.drop_last:
        step = f"{dp * items_a_part:,} {items.noun}s" if items_a_part else f"{dp} rows"
        cap = "--batch-size" if items_a_part else "--max-tokens"
        return PackerError(
            f"--drop-last leaves nothing: a full step takes {step}, and {some} do not fill one.",
            f"Leave out --drop-last (with --from-step, pass --no-drop-last), or lower {cap} or --dp.",
        )
    ways_out = []
    if count > dp:  # then the ranks that get one more can put it in a row with another
        ways_out.append("a larger --batch-size, " if items_a_part == 1 else "a larger --max-tokens, ")
    if count > dp * (items_a_part or 1) or epoch.is_trained is not None:
        ways_out.append("--drop-last to leave out what does not fill a step, ")
    if epoch.is_trained is not None:
        some = f"Epoch {epoch.number} has {some} left, which"
    return PackerError(
        f"{some} cannot give {dp} ranks the same number of rows with none empty.",
        f"Pass {''.join(ways_out)}or a --dp that divides {count}.",
    )
