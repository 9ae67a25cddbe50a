"""Spans of tokens, against a slow and obvious version."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packer.encode.batch import Batch
from packer.encode.encoder import Encoder
from packer.encode.resolve import resolve_tokenizer
from packer.model import Draft, Role
from tests.support import load_tokenizer

BITS = [
    "a",
    "the",
    "ing",
    " ",
    "  ",
    "\n",
    ".",
    "<",
    ">",
    "中",
    "龘",
    "🙂",
    "e\u0301",
    "\x04",
    "12",
    "</s>",
    "▁",
    "<think>",
    "</think>",
]
texts = st.lists(st.sampled_from(BITS), max_size=5).map("".join)


@pytest.fixture(scope="module")
def encoder_of(tokenizer_named, tmp_path_factory):
    @cache
    def make(vocabulary):
        folder = tmp_path_factory.mktemp("encoder") / "tokenizer"
        resolve_tokenizer(tokenizer_named(vocabulary), False, folder)
        return Encoder(folder, "", False, fast=True)

    return make


def slow_mask(tokenizer, pieces):
    """The design's rule, token by token, from transformers' offsets."""
    ids, mask = [], []
    for piece in pieces:
        characters = [(character, trained) for text, trained in piece for character in text]
        backend = tokenizer.backend_tokenizer
        backend.post_processor = None
        encoding = backend.encode("".join(text for text, _ in piece), add_special_tokens=False)
        ids += encoding.ids
        for start, end in encoding.offsets:
            covered = characters[start:end]
            blocked = any(not trained and not character.isspace() for character, trained in covered)
            mask.append(not blocked and any(trained for _, trained in covered))
    return ids, mask


LLAMA_2 = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("llama2_legacy", "llama2_always")]


@pytest.mark.parametrize("vocabulary", ["smol", "qwen", "mistral", *LLAMA_2])
@settings(max_examples=150)
@given(
    st.lists(
        st.lists(st.lists(st.tuples(texts, st.booleans()), min_size=1, max_size=4), min_size=1, max_size=3),
        min_size=1,
        max_size=3,
    )
)
def test_masks_follow_the_rule_for_straddling_tokens(vocabulary, encoder_of, tokenizer_named, samples):
    drafts = []
    for pieces in samples:
        spans = [span for piece in pieces for span in piece]
        texts = ["".join(text for text, _ in piece) for piece in pieces]
        drafts.append(Draft.of(texts, [(len(text), Role.unknown, 0) for text, _ in spans]))
        drafts[-1].outline.weights[:] = [trained for _, trained in spans]
    tokenizer = load_tokenizer(tokenizer_named(vocabulary) + "/")  # a copy of its own, since slow_mask changes it
    batch = Batch(encoder_of(vocabulary))
    for pieces, added in zip(samples, batch.add(drafts), strict=True):
        sample = batch.gather([added])
        spans = zip([0, *sample.span_ends], sample.span_ends, sample.weights, strict=False)
        mask = [bool(code) for start, end, code in spans for _ in range(start, end)]
        assert (sample.ids.tolist(), mask) == slow_mask(tokenizer, pieces)
