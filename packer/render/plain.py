"""Drafts of what has no messages: plain text, and tokens that a record gives. Their spans have the role unknown."""

import numpy as np

from packer.errors import OfNoUse
from packer.model import Draft, GivenIds, Role, TokenizerFacts
from packer.render.spellings import Cutter
from packer.warning_table import Warn

PROMPT, TEXT = 0, 1  # the two spans of a plain text, which also stand for its messages


def text_draft(text: str, prompt: str, facts: TokenizerFacts, cutter: Cutter, markers: tuple[str, ...] | None) -> Draft:
    """With one BOS and one stop token. The text of a pair starts with a `prompt`.

    If the text is in a markup already, `markers` are those that it may end in, and all its markers are tokens.
    """
    if not text.strip():
        raise OfNoUse("nothing_trained", "its text is empty.")
    bos, eos = facts.bos, facts.named_tokens.get("eos_token", "")
    text, endings = bos + text.removeprefix(bos), markers or (eos,)
    written = [(len(bos), len(text.rstrip().removesuffix(eos)))] if markers is None else []
    if not text.rstrip().endswith(endings):
        text += endings[0]
    warnings = [(TEXT, Warn.special_text) for span in written for _ in cutter.special.findall(text, *span)]
    warnings += [] if endings[0] else [(TEXT, Warn.no_stop_token)]
    size = len(bos + prompt.removeprefix(bos)) if prompt else 0
    spans = [(size, Role.unknown, PROMPT), (max(len(text) - size, 0), Role.unknown, TEXT)]
    return Draft.of(cutter.pieces(text, written), spans, warnings=warnings)


def given_draft(ids: np.ndarray, ends: np.ndarray, warnings: list[Warn]) -> Draft:
    """Each span between the `ends` counts as a message."""
    spans = [(size, Role.unknown, number) for number, size in enumerate(np.diff(ends, prepend=0).tolist())]
    return Draft.of([GivenIds(ids)], spans, warnings=[(0, warning) for warning in warnings])
