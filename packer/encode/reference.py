"""The slow encoder that is always right: transformers' own, with an offset for every token."""

import copy
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packer.encode.pretrained import load_with_transformers
from packer.store.tokenizer import Vocabulary

PROBES = (
    "Hello, world! It's 12345.678 o'clock; we'll SEE'S.",
    "  two spaces,\ta tab,\r\n\n\nand a trailing space ",
    "中文，标点。日本語のテキスト 한국어 русский عربي हिन्दी",
    "👩‍👩‍👧 emoji 🙂🙂 café\u00a0naïve\u2028\u3000",
    "def f(x):\n        return {'a': [x**2]}  # <b>\n",
    "<|Results|>:\nNone\n<eor>\n",
    "Steps:\n\n1. pay  20 or   3,000\n\n\n2²½ x1",
)
# Stands in for the special token before a piece, where a tokenizer treats the start of a text in its own way.
ANY_TOKEN = "\ue000\U000f8472\ue000"
PART_CHARACTERS = 1 << 15  # the reference needs over 100 bytes of memory for each character that it is given at once
END_OF_WORD = re.compile(r"\w(?=\W)")
CUTS_TRIED = 8
CUT_CONTEXT = 128


class Tokens(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # in characters
    widths: np.ndarray


def load_backend(path: Path) -> Any:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(str(path))
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None  # it may trim spaces from the offsets
    return backend


class Reference:
    def __init__(self, folder: Path, vocabulary: Vocabulary, name: str, trust_remote_code: bool) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = (
            load_backend(folder / "tokenizer.json")
            if vocabulary.facts.has_offsets
            else load_with_transformers(name, trust_remote_code)
        )

    def ids(self, text: str) -> list[int]:
        encoded = self.tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids if self.vocabulary.facts.has_offsets else encoded

    def parts(self, text: str) -> Iterator[str]:
        """A long text, cut after words at which the tokens around the cut stay the same."""
        start = 0
        for aim in range(PART_CHARACTERS, len(text) - PART_CHARACTERS, PART_CHARACTERS):
            for match in islice(END_OF_WORD.finditer(text, aim, aim + PART_CHARACTERS // 2), CUTS_TRIED):
                cut = match.end()
                before, after = text[cut - CUT_CONTEXT : cut], text[cut : cut + CUT_CONTEXT]
                if self.ids(before + after) == self.ids(before) + self.ids(after):
                    yield text[start:cut]
                    start = cut
                    break
        yield text[start:]

    def encode(self, text: str, literal: bool, follows_token: bool) -> Tokens:
        """In `literal` text a special token's spelling is not that token."""
        if not self.vocabulary.facts.has_offsets:
            ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal)
            return self._aligned(np.array(ids, np.int32), text)
        lead = ANY_TOKEN if literal and follows_token else ""
        encoding = (self._literal if literal else self.tokenizer).encode(lead + text, add_special_tokens=False)
        skip = 1 if lead else 0  # the lead is one token
        starts, ends = (np.array(encoding.offsets, np.int32).reshape(-1, 2)[skip:] - len(lead)).T
        return _tokens(np.array(encoding.ids[skip:], np.int32), starts, ends)

    def changes(self, ids: np.ndarray, text: str) -> bool:
        """Whether the tokens spell other text, apart from the spaces that a tokenizer puts before words."""
        spelled = self._spelled(ids)
        if spelled == text:
            return False
        spelled, text = (self._around_added.sub(r"\1", side) for side in (spelled, text))
        return spelled.replace(" ", "") != text.replace(" ", "") or spelled.count(" ") < text.count(" ")

    def _spelled(self, ids: np.ndarray) -> str:
        return b"".join(self.vocabulary.spell(ids.tolist())).decode(errors="replace")

    @cached_property
    def _literal(self) -> Any:
        from tokenizers import AddedToken

        backend = copy.copy(self.tokenizer)
        backend.add_tokens([AddedToken(ANY_TOKEN, normalized=False)])
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _around_added(self) -> re.Pattern[str]:
        """An added token with the white space around it, which some tokenizers strip."""
        added = [re.escape(token) for token in self.vocabulary.facts.added if not token.isspace()]
        return re.compile(rf"(?:(?<!\s)\s++)?({'|'.join(added) or '(?!)'})\s*")

    def _aligned(self, ids: np.ndarray, text: str) -> Tokens:
        """Offsets for a tokenizer that gives none: from what the tokens spell, lined up with the text."""
        ends = np.cumsum(self.vocabulary.started[ids])
        starts = ends - self.vocabulary.touched[ids]
        spelled = self._spelled(ids)
        if spelled == text:
            return _tokens(ids, starts, ends)

        from rapidfuzz.distance import Levenshtein

        # For each spelled character, where it starts and ends in the text.
        first, last = np.zeros((2, max(len(spelled), int(ends.max(initial=0))) + 1), np.int32)
        for kind, start, end, text_start, text_end in Levenshtein.opcodes(spelled, text):
            if kind in ("equal", "replace"):
                first[start:end] = np.arange(text_start, text_end)
                last[start:end] = first[start:end] + 1
            elif kind == "delete":
                first[start:end] = last[start:end] = text_start
        return _tokens(ids, first[starts], last[np.maximum(ends - 1, 0)])


def _tokens(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Tokens:
    # An end of 0 would put a token into the piece before.
    ends = np.maximum.accumulate(np.maximum(ends, 1))
    return Tokens(ids, ends, np.maximum(ends - starts, 1))
