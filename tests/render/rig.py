"""Drafts of conversations under any template, with no encoder."""

import datetime
from itertools import accumulate, groupby

from packer.errors import InvalidRecord
from packer.model import LiteralText
from packer.render.picker import Picker
from packer.render.quick import QuickTemplate
from packer.render.template import Template
from packer.tokenizing.policy import weighed


def renderer_for(source, facts, replays=True):
    today = datetime.date.today().isoformat()
    make = QuickTemplate if replays else Template
    return Picker(lambda _, variables: make(source, "the test", variables, today, facts, "text"), False)


def draft_of(renderer, conversation, train_on="assistant"):
    """Or the reason why it is refused."""
    try:
        draft = renderer.of(conversation).draft(conversation)
        return weighed(draft, train_on, conversation.muted)
    except InvalidRecord as refusal:
        return refusal.detail


def text_of(draft):
    return "".join(piece.text if isinstance(piece, LiteralText) else piece for piece in draft.pieces)


def spans_of(draft):
    """Each span's text, weight, role and message."""
    text, ends = text_of(draft), list(accumulate(draft.sizes))
    assert ends[-1] == len(text)
    texts = [text[end - size : end] for end, size in zip(ends, draft.sizes, strict=True)]
    return list(zip(texts, draft.outline.weights, draft.outline.roles, draft.outline.messages, strict=True))


def trained_of(draft):
    runs = groupby((span for span in spans_of(draft) if span[0]), lambda span: span[1])
    return ["".join(span[0] for span in run) for trained, run in runs if trained]


def all_of(draft):
    """What decides the sample, to compare drafts by."""
    if isinstance(draft, str):
        return draft
    outline = draft.outline
    thoughts = (outline.lost_reasoning, outline.empty_thoughts)
    return spans_of(draft), outline.turn_ends.tolist(), sorted(outline.warnings.tolist()), thoughts
