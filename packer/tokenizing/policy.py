"""The policy: which tokens have loss. `weighed` gives each span its weight, and a mask is a weight of 0.

    --train-on               assistant, last    dialogue    all
    reasoning, call, reply          1              1         1
    unknown                         1              1         1
    user, markup                    0              1         1
    system, tool, PREAMBLE          0              0         1

What a record switches off has the weight 0 under any choice. fit.py decides which turns a sample trains.
The weights of a message and a part multiply these. Those of a role and a record follow in `weigh_samples`.
"""

from collections.abc import Mapping, Set
from dataclasses import replace
from functools import lru_cache

import numpy as np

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
