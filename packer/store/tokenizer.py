"""The bytes that each token stands for. They give offsets with no help from the encoder, and text with no tokenizer."""

import json
import re
from collections.abc import Callable
from dataclasses import fields
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import offsets_of
from packer.model import TokenizerFacts
from packer.store.arrow import binaries, map_stream, numbers, write_stream
from packer.store.upgrade import upgraded

PIECES = "pieces.arrow"
FACTS = "facts.json"
ARCHITECTURE = "architecture.json"
GENERATION_CONFIG = "generation_config.json"

# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_OF |= {byte: byte for byte in _PRINTABLE}  # a character that is missing makes `translate` slow
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Architecture(NamedTuple):
    """What a model's config.json tells about whether the model can keep packed samples apart."""

    model_type: str
    layer_types: list[str]  # each kind once; empty if the config shows nothing but plain attention
    outer_type: str | None = None  # of a model that wraps the text model, such as one for images


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self.facts = read_facts(folder)
        self._column = map_stream(folder / PIECES)[0].column(0)
        _, offset_bytes, data = self._column.buffers()
        offsets = np.frombuffer(offset_bytes, np.int32, len(self._column) + 1)
        goes_on = np.append(np.frombuffer(data, np.uint8) & 0xC0 == 0x80, False)
        # Characters that start in each token, and characters that it has a part of.
        self.started = np.diff(offsets_of(~goes_on)[offsets]).astype(np.int32)
        self.touched = self.started + goes_on[offsets[:-1]]
        self.starts_with_space = np.append(np.frombuffer(data, np.uint8), 0)[offsets[:-1]] == ord(" ")

    def __len__(self) -> int:
        return len(self._column)

    @cached_property
    def pieces(self) -> list[bytes]:
        return self._column.to_pylist()

    def piece(self, number: int) -> bytes:
        """For a few tokens, this spares making all of `pieces`."""
        return self._column[number].as_py()

    def id_of(self, token: str) -> int:
        """The last of that spelling, since an added token comes after an ordinary one."""
        return len(self) - 1 - self.pieces[::-1].index(token.encode())

    def spell(self, ids: list[int]) -> list[bytes]:
        pieces = self.pieces
        return [pieces[number] if number < len(pieces) else b"<id %d>" % number for number in ids]


@lru_cache(1)
def last_vocabulary(folder: Path, _fingerprint: str) -> Vocabulary:
    """A worker keeps it from task to task. A later run may put another tokenizer into the same folder."""
    return Vocabulary(folder)


def spelled_end_to_end(pieces: pa.Array, ids: np.ndarray) -> tuple[bytes, np.ndarray]:
    """The text of many ids, and the edges of their tokens in it. The last of `pieces` stands for any unknown id."""
    _, offsets, text = pieces.take(numbers(np.minimum(ids, len(pieces) - 1))).buffers()
    return bytes(text or b""), np.frombuffer(offsets, np.int32, len(ids) + 1)


def read_facts(folder: Path) -> TokenizerFacts:
    stored = upgraded("facts", json.loads((folder / FACTS).read_bytes()))
    return TokenizerFacts(**{field.name: stored[field.name] for field in fields(TokenizerFacts)})


def read_architecture(folder: Path) -> Architecture | None:
    """None if the tokenizer came without a config.json."""
    path = folder / ARCHITECTURE
    return Architecture(**json.loads(path.read_bytes())) if path.exists() else None


def write_pieces(folder: Path, ids: dict[str, int], added: dict[int, str], encode: Callable[[str], list[int]]) -> None:
    tokens = [""] * (max(*ids.values(), *added) + 1)
    for token, number in ids.items():
        tokens[number] = token
    probe = "the unbelievable packer, on a café table\n中文"

    def likeness(spelling: Callable[[str], bytes]) -> float:
        spelled = b"".join(spelling(tokens[number]) for number in encode(probe))
        return SequenceMatcher(None, spelled, probe.encode()).ratio()

    spelling = max((_sentence_piece, _byte_level, _word_piece, _word_end), key=likeness)
    pieces = [added[number].encode() if number in added else spelling(token) for number, token in enumerate(tokens)]
    write_stream(folder / PIECES, [pa.record_batch({"piece": binaries(pieces)})])


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode(errors="replace")


def _sentence_piece(token: str) -> bytes:
    match = _ONE_BYTE.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace("▁", " ").encode(errors="replace")


def _word_piece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else " " + token).encode(errors="replace")


def _word_end(token: str) -> bytes:
    return token.replace("</w>", " ").encode(errors="replace")
