"""What the commands of this folder read from a stored sample: its text, its roles, and its side of a preference."""

import codecs
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from packer.arrays import offsets_of
from packer.model import NO_LOSS, Json, Role
from packer.store.arrow import flat, sizes_of, view
from packer.store.images import spans_in
from packer.store.kept import TASK_FIELDS
from packer.store.tokenizer import Vocabulary
from packer.store.tokens import batch_labels, batch_weights, ends_record


class Spelled:
    """One sample as text. Each attribute has an entry for each token."""

    def __init__(self, sample: pa.RecordBatch, vocabulary: Vocabulary) -> None:
        self.ids = flat(sample.column("input_ids"))
        self.labels = batch_labels(sample)
        self.trained = self.labels != NO_LOSS
        self.weights = batch_weights(sample)
        self.roles = flat(sample.column("roles")).repeat(np.diff(flat(sample.column("role_ends")), prepend=0))
        self.pieces = vocabulary.spell(self.ids.tolist())
        self.images: dict[int, Json] = {span["start"]: span for span in spans_in(sample)[0].as_py()}  # by start

    def texts(self, edges: Iterable[int]) -> list[str]:
        """Between these positions. A character that is split over tokens goes with the token that completes it."""
        decoder, count = codecs.getincrementaldecoder("utf-8")("replace"), len(self.ids)
        return [decoder.decode(b"".join(self.pieces[start:end]), final=end == count) for start, end in pairwise(edges)]

    def weight(self, position: int) -> float:
        """As it was given: 0.1, and not what a float32 makes of that."""
        return float(str(self.weights[position]))

    def starts(self, *looks: np.ndarray) -> np.ndarray:
        """Whether each token differs from the one before it in role, in weight or in one of `looks`.

        An image is never parted.
        """
        changes = [values[1:] != values[:-1] for values in (self.roles, self.weights, *looks)]
        starts = np.append(True, np.any(changes, axis=0))
        for start, image in self.images.items():
            starts[start : image["end"]] = np.arange(start, image["end"]) == start
        return starts

    def stretches(self, *looks: np.ndarray) -> list[Json]:
        """The runs of tokens between the starts."""
        edges = [*np.flatnonzero(self.starts(*looks)).tolist(), len(self.ids)]
        return [
            {
                "start": start,
                "end": end,
                "role": Role(self.roles[start]).name,
                "trained": bool(self.trained[start]),
                "weight": self.weight(start),
                **(_as_stretch(self.images[start]) if start in self.images else {"text": text}),
            }
            for (start, end), text in zip(pairwise(edges), self.texts(edges), strict=True)
        ]

    def tokens(self) -> list[Json]:
        return [
            {
                "position": position,
                "id": int(self.ids[position]),
                "text": text,
                "role": Role(self.roles[position]).name,
                "label": int(self.labels[position]),
                "weight": self.weight(position),
            }
            for position, text in enumerate(self.texts(range(len(self.ids) + 1)))
        ]


def _as_stretch(image: Json) -> Json:
    """The start of its hash tells it from others of its size."""
    text = "[image {key:.8}, {width} x {height}, {count:,} tokens]".format(**image, count=image["end"] - image["start"])
    return {"text": text, "image": image["key"]}


def digests(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A hash of each of these stretches of the values."""
    data, bounds = values.data, zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(data[start:end]) for start, end in bounds], np.uint64)


def field_digests(values: list) -> np.ndarray:
    """A hash of each value, of whatever type. Unlike in Arrow, NaN equals itself."""
    return np.array([xxhash.xxh3_64_intdigest(repr(value).encode()) for value in values], np.uint64)


def span_starts(batch: pa.RecordBatch) -> np.ndarray:
    """Where each entry of the column `roles` starts, in the samples laid end to end."""
    sample_starts = offsets_of(sizes_of(batch.column("input_ids")))[:-1]
    ends = flat(batch.column("role_ends")) + sample_starts.repeat(sizes_of(batch.column("roles")))
    return np.append(0, ends[:-1])


def samples_together(task: str) -> int:
    """The samples 2i and 2i + 1 of --task dpo are a pair, which is counted and shown as one."""
    return 2 if task == "dpo" else 1


def with_partners(numbers: Iterable[int], task: str) -> list[int]:
    """Each of these samples once, and both samples of a pair."""
    size = samples_together(task)
    return list(dict.fromkeys(number - number % size + side for number in numbers for side in range(size)))


def record_ends(batch: pa.RecordBatch, task: str) -> np.ndarray:
    """Whether each sample is the last of its record."""
    return np.arange(batch.num_rows) % 2 == 1 if task == "dpo" else ends_record(batch)


def is_preferred(batch: pa.RecordBatch, task: str) -> np.ndarray:
    """False for the rejected sample of a pair, and for one that is labelled false."""
    if task not in TASK_FIELDS:
        return np.ones(batch.num_rows, bool)
    return view(batch.column(TASK_FIELDS[task]).cast(pa.int8())) == 1
