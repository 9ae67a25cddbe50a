"""From the lengths of the samples to a plan.

The samples become items (inputs.py), which the seed and the epoch's number shuffle. They are then planned in blocks,
so that only a few numbers are held for each sample. What does not fill a block's last step goes into the next block.
A recipe's phases come one after the other, and each ends as an epoch does.

1. Draw the steps: decide which items share one. With --batch-size they fill the steps in order (draw.py), and with
   --max-tokens alone they are packed into rows (packing.py).
2. Arrange each step: split it evenly between the ranks, and cut each part into rows (arrange.py).
3. Hand the parts of each step to the ranks so that the totals are even too (totals.py).
4. Lay the blocks, and then the epochs, end to end.

Two tools serve all of these: splitting.py makes a split, and swaps.py improves one. With --share-prefixes, costs do
not add up, and folding.py leads 1 to 3.

For example, the lengths 5 9 2 6 4 4 7 1, in shuffled order, on two ranks with --batch-size 2:

    step 0 has 5 9 2 6, split into 5+6 and 9+2: loads 11 and 11
    step 1 has 4 4 7 1, split into 4+4 and 7+1: loads 8 and 8
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from packer.arrays import offsets_of, padded, slices_of, stable_order
from packer.errors import PackerError, plural
from packer.model import Plan
from packer.options import Planning
from packer.plan.arrange import arrange_batches, arrange_rows
from packer.plan.draw import draw_batches, shuffled
from packer.plan.folding import folded, shared_batches, shared_rows
from packer.plan.inputs import Epoch, Items, Layout, Samples, gather_items
from packer.plan.measures import costs_of, count_steps, row_loads, saved_costs
from packer.plan.packing import draw_rows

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
    order = shuffled(items, epoch, random)
    phases, waiting = _by_phase(items, order), order[:0]
    for phase in phases:
        blocks = np.array_split(phase, max(1, len(phase) // _block_size(items)))
        for block in blocks:
            chosen, ends_phase = np.concatenate([waiting, block]), block is blocks[-1]
            some, is_last = items[chosen], ends_phase and phase is phases[-1]
            layout = _lay_out(some, settings.drop_last or not ends_phase, epoch, random)
            if layout is None and not is_last:  # the next phase takes what cannot make a short step
                layout = _lay_out(some, True, epoch, random)
            if layout is None or (is_last and not len(layout.items) and epoch.is_trained is None):
                raise _no_plan(items, len(phase), epoch)
            waiting = chosen[~np.isin(some.first_samples, samples.width * layout.items.samples)]
            dropped = {"last": np.sort(items[waiting].samples), "incomplete_group": incomplete} if is_last else {}
            plan = _listed(layout, dropped)
            yield folded(plan, samples.prefixes) if samples.prefixes else plan


def _by_phase(items: Items, order: np.ndarray) -> list[np.ndarray]:
    if items.data.phases is None or not len(order):
        return [order]
    phases = items.data.phases[items.first_samples][order]
    return [order[phases == phase] for phase in np.unique(phases)]


def _block_size(items: Items) -> int:
    settings, lengths = items.settings, items.data.lengths
    if settings.batch_size:
        items_a_part = settings.batch_size // items.batch_share
    else:
        assert settings.max_tokens
        items_a_part = settings.max_tokens * len(items) // int(lengths.sum()) + 1
    return max(BLOCK_ITEMS, BLOCK_STEPS * settings.dp * items_a_part)


def _lay_out(items: Items, only_full_steps: bool, epoch: Epoch, random: np.random.Generator) -> Layout | None:
    """None if the ranks cannot get the same number of rows."""
    nothing = Layout(items[:0], np.zeros(0, np.int64), np.zeros(0, np.int64))
    if len(items) < items.settings.dp:
        return nothing if only_full_steps else None
    if items.settings.batch_size is None:
        if items.data.prefixes:
            return shared_rows(items, only_full_steps, random)
        if (drawn := draw_rows(items, only_full_steps, random)) is None:
            return None
        return arrange_rows(*drawn) if len(drawn[0]) else nothing
    for some, step_sizes in draw_batches(items, only_full_steps, epoch.last_steps):
        if not len(some):
            return nothing
        if layout := (shared_batches if items.data.prefixes else arrange_batches)(some, step_sizes):
            return layout
    return None


def _listed(layout: Layout, dropped: dict[str, np.ndarray]) -> Plan:
    items, parts, rows_in_part = layout
    dp, width = items.settings.dp, items.data.width
    steps, ranks = np.divmod(parts.repeat(items.sizes), dp)
    rows_a_step = np.zeros(steps.max(initial=-1) + 1, np.int64)
    np.maximum.at(rows_a_step, steps, rows_in_part + 1)
    # Rows are numbered through rank 0's shard, then through rank 1's, and so on.
    rows = ranks * rows_a_step.sum() + offsets_of(rows_a_step)[steps] + rows_in_part
    return Plan(
        samples=items.data.stored_ids(items.samples[stable_order(rows)]),
        row_sizes=width * np.bincount(rows).reshape(dp, -1),
        row_steps=np.repeat(np.arange(len(rows_a_step)), rows_a_step),
        dropped={reason: items.data.stored_ids(samples) for reason, samples in dropped.items() if len(samples)},
        has_pairs=items.data.has_pairs,
    )


def _end_to_end(plans: list[Plan], samples: Samples, settings: Planning) -> Plan:
    """A plan's heaviest shard goes to the rank that is lightest so far, so that the spreads do not add up."""
    if len(plans) == 1:
        return plans[0]
    costs = costs_of(padded(samples.lengths, settings.pad_to), settings.cost, settings.hidden_size, samples.image_work)
    totals = np.zeros(settings.dp, np.int64)
    by_rank: list[list[tuple[Plan, slice]]] = [[] for _ in totals]
    row_sizes, row_steps, steps = [], [], 0
    for plan in plans:
        loads = row_loads(plan, costs, saved_costs(plan, settings.cost, settings.hidden_size)).sum(axis=1)
        shard_of_rank = np.empty_like(totals)
        shard_of_rank[np.argsort(totals, kind="stable")] = np.argsort(-loads, kind="stable")
        totals += loads[shard_of_rank]
        shards = slices_of(plan.row_sizes.sum(axis=1))
        for rank, shard in enumerate(shard_of_rank):
            by_rank[rank].append((plan, shards[shard]))
        row_sizes.append(plan.row_sizes[shard_of_rank].astype(np.int32))
        row_steps.append(plan.row_steps + steps)
        steps += count_steps(plan)

    pieces = [piece for shard in by_rank for piece in shard]
    shared = [plan.shared[own] for plan, own in pieces if plan.shared is not None]
    reasons = dict.fromkeys(reason for plan in plans for reason in plan.dropped)
    return replace(
        plans[0],
        samples=np.concatenate([plan.samples[own] for plan, own in pieces]),
        shared=np.concatenate(shared) if shared else None,
        row_sizes=np.concatenate(row_sizes, axis=1),
        row_steps=np.concatenate(row_steps),
        dropped={
            reason: np.concatenate([plan.dropped[reason] for plan in plans if reason in plan.dropped])
            for reason in reasons
        },
    )


def _no_plan(items: Items, count: int, epoch: Epoch) -> PackerError:
    """For `count` items that are left to plan."""
    settings, dp = items.settings, items.settings.dp
    items_a_part = settings.batch_size and settings.batch_size // items.batch_share
    some = plural(count, items.noun.removesuffix("s"))
    if count < dp and epoch.is_trained is None:
        whole = "data" if items.data.phases is None else "last phase"
        return PackerError(
            f"{dp} ranks need at least as many {items.noun}, and the {whole} has {count}.",
            f"Pass --dp {count} or less, or add data.",
        )
    if settings.drop_last:
        step = f"{dp * items_a_part:,} {items.noun}" if items_a_part else f"{dp} rows"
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
