"""The policy: which tokens have loss. `weighed` gives each span its weight, and a mask is a weight of 0.

    span                     assistant, last    dialogue    all
    reasoning, call, reply          1              1         1
    unknown                         1              1         1
    user, markup                    0              1         1
    system, tool, PREAMBLE          0              0         1

What a record switches off has the weight 0 under any choice. fit.py decides which turns a sample trains.
The weights of a message and a part multiply these. Those of a role and a record follow in `weigh_samples`.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from packer.arrays import common_length, slices_of
from packer.errors import OfNoUse
from packer.model import ANSWER_ROLES, BETWEEN, PREAMBLE, Draft, MessageWeights, Outline, Role, Samples
from packer.options import TrainOn

TRAINED_ROLES: dict[str, tuple[Role, ...]] = {
    "assistant": (*ANSWER_ROLES, Role.unknown),
    "last": (*ANSWER_ROLES, Role.unknown),
    "dialogue": (*ANSWER_ROLES, Role.unknown, Role.user, Role.markup),
    "all": tuple(Role),
}
ROLE_WEIGHTS = {name: np.isin(list(Role), roles).astype(np.float32) for name, roles in TRAINED_ROLES.items()}


def weighed(
    draft: Draft, train_on: TrainOn, muted: Set[int], weights: Mapping[int, MessageWeights] | None = None
) -> Draft:
    """`muted` are the messages whose loss the record switches off, and `weights` those that it weighs."""
    outline = _with_weights(draft.outline, train_on, frozenset(muted))
    if weights:
        spans = zip(outline.messages.tolist(), outline.roles.tolist(), strict=True)
        factors = [_factor(weights[message], role) if message in weights else 1 for message, role in spans]
        outline = replace(outline, weights=outline.weights * np.array(factors, np.float32))
    return Draft(draft.pieces, outline, draft.sizes)


def _factor(weights: MessageWeights, role: Role) -> float:
    return weights.whole * {Role.reasoning: weights.reasoning, Role.call: weights.calls}.get(role, 1)


def weigh_samples(samples: Samples, by_sample: list[float], by_role: Mapping[str, float]) -> None:
    """In place, and after fitting, so that it holds for every sample that a record gives."""
    factors = np.array([by_role.get(role.name, 1) for role in Role], np.float32)[samples.roles]
    samples.weights[:] *= factors * np.array(by_sample, np.float32).repeat(samples.span_counts)


@lru_cache(1024)  # records of one shape share their outline
def _with_weights(outline: Outline, train_on: TrainOn, muted: frozenset[int]) -> Outline:
    weights = ROLE_WEIGHTS[train_on][outline.roles]
    if train_on != "all":
        weights[outline.messages == PREAMBLE] = 0
    if muted:
        is_muted = np.isin(outline.messages, list(muted))
        has_muted_neighbour = np.roll(is_muted, 1) | np.roll(is_muted, -1)
        weights[is_muted | (has_muted_neighbour & (outline.messages == BETWEEN))] = 0
    for span, weight in outline.part_weights:
        weights[span] *= weight

    # What is amiss with an answer that has no loss teaches the model nothing.
    for message, fault in outline.faults:
        if message not in muted:
            raise fault.with_traceback(None)
    lost_reasoning = [message for message in outline.lost_reasoning if message not in muted]
    empty_thoughts = [message for message in outline.empty_thoughts if message not in muted]
    return replace(outline, weights=weights, lost_reasoning=lost_reasoning, empty_thoughts=empty_thoughts)


class _Side(NamedTuple):
    """One sample of a pair."""

    ids: np.ndarray
    spans: slice  # of the batch's spans
    loss_start: int  # in tokens
    loss_end: int  # 0 if no token has loss


def share_prompts(samples: Samples) -> Iterator[tuple[int, OfNoUse]]:
    """Give each pair of `samples` one start of loss, in place. Yields each pair that is of no use, by its number.

    Each side is rendered and encoded on its own, so their loss need not start at the same token. A token may straddle
    the answer's edge in one of them, or only one may take up the generation prompt's `<think>`:

        chosen     assistant  \\n  <think>  \\n  |  Hm  ...
        rejected   assistant  \\n  <think>  |  \\n\\n  </think>  ...

    So both get loss from the earlier edge on, or from their first difference if that is earlier still. Only markup may
    gain loss in this way. If a message would, the template has rendered two different prompts.
    """
    sides = _sides_of(samples)
    for pair, (chosen, rejected) in enumerate(zip(sides[::2], sides[1::2], strict=True)):
        try:
            edge = _end_of_prompt(chosen, rejected)
            for side in (chosen, rejected):
                if side.loss_start != edge:
                    _start_loss_at(edge, side, samples)
        except OfNoUse as refusal:
            yield pair, refusal


def _sides_of(samples: Samples) -> list[_Side]:
    starts, ends, firsts = samples.span_starts(), samples.span_ends, samples.first_spans()
    has_loss = (samples.weights > 0) & (starts < ends)
    loss_starts = np.minimum.reduceat(np.where(has_loss, starts, samples.lengths.max()), firsts)
    loss_ends = np.maximum.reduceat(np.where(has_loss, ends, 0), firsts)
    ids = [samples.ids[own] for own in slices_of(samples.lengths)]
    spans = slices_of(samples.span_counts)
    return list(map(_Side, ids, spans, loss_starts.tolist(), loss_ends.tolist()))


def _end_of_prompt(chosen: _Side, rejected: _Side) -> int:
    if not (chosen.loss_end and rejected.loss_end):
        raise OfNoUse("nothing_trained", "no token has loss in one of its samples.")
    common = common_length(chosen.ids, rejected.ids)
    if max(chosen.loss_end, rejected.loss_end) <= common:
        raise OfNoUse("same_answers", "its chosen and its rejected answer have the same tokens.")
    edge = min(common, chosen.loss_start, rejected.loss_start)
    if not edge:
        raise OfNoUse("prompts_differ", "its two samples have no prompt tokens in common.")
    return edge


def _start_loss_at(edge: int, side: _Side, samples: Samples) -> None:
    """The spans before the first with loss now end at `edge` at the latest, so that one takes their last tokens."""
    ends, roles = samples.span_ends[side.spans], samples.roles[side.spans]
    gives_tokens = (ends > edge) & (ends <= side.loss_start)
    is_filled = np.diff(ends, prepend=0) > 0
    if not np.isin(roles[gives_tokens & is_filled], (Role.markup, Role.unknown)).all():
        raise OfNoUse(
            "prompts_differ",
            f"its two samples differ at token {edge:,}, before the loss of both starts. Either the template renders "
            "the prompt differently for each answer, or an answer opens with a part that has no loss.",
        )
    ends[gives_tokens] = edge
