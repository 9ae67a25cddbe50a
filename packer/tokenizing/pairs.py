"""Both samples of a pair get one start of loss.

Each side is rendered and encoded on its own, so their loss need not start at the same token. A token may straddle
the answer's edge in one of them, or only one may take up the generation prompt's `<think>`:

    chosen     assistant  \\n  <think>  \\n  |  Hm  ...
    rejected   assistant  \\n  <think>  |  \\n\\n  </think>  ...

So both get loss from the earlier edge on, or from their first difference if that is earlier still. Only markup may
gain loss in this way. If a message would, the template has rendered two different prompts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from packer.arrays import common_length, slices_of
from packer.errors import OfNoUse
from packer.model import Role, Samples


class _Side(NamedTuple):
    """One sample of a pair."""

    ids: np.ndarray
    spans: slice  # of the batch's spans
    loss_start: int  # in tokens
    loss_end: int  # 0 if no token has loss


def share_prompts(samples: Samples) -> Iterator[tuple[int, OfNoUse]]:
    """In place. Yields each pair that is of no use, by its number."""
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
