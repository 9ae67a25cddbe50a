"""The shards/ folder: how its rows are made from tokens/, and how a finished one is read.

A shard is one rank's rows in training order. A row is samples laid end to end, here samples 5 and 2:

    sample_ids   [5, 2]
    seq_lengths  [3, 2]
    input_ids    [   7,    8, 9,    4, 6]
    labels       [-100, -100, 9, -100, 6]
    loss_weights [   0,    0, 1,    0, 2]    only if some weight is neither 0 nor 1

With --pad-to 2 and the pad id 0, the same row is:

    seq_lengths  [4, 2]
    true_lengths [3, 2]
    input_ids    [   7,    8, 9,    0,    4, 6]
    labels       [-100, -100, 9, -100, -100, 6]

With --share-prefixes, a row of the samples 7 8 9 and 7 8 4 6 is:

    shared_lengths [0, 2]
    seq_lengths    [3, 2]
    input_ids      [7, 8, 9,   4, 6]
"""

import base64
import shlex
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arguments import REQUIRED, options_of
from packer.arrays import offsets_of, padded, ranges_of, sums_of
from packer.errors import PackerError
from packer.model import NO_LOSS, Json, Plan
from packer.options import Planning
from packer.store.arrow import flat, lists, map_verified, numbers, sizes_of, texts, view
from packer.store.images import IMAGE_SPANS, ImageStore, spans_in
from packer.store.index import Indexed
from packer.store.manifest import fingerprint, listed_path, read_manifest, seal_of
from packer.store.staging import finished_folder
from packer.store.tokenizer import Architecture
from packer.store.tokens import TokensFolder, labels_of, weights_of

MAPPED_FILES = 30_000  # Linux allows a process 65,530 mappings
GATHERED: dict[str, np.dtype] = {  # the columns of tokens/ that make a row's tokens, with the type of an entry
    "input_ids": np.dtype("i4"),
    "no_loss_spans": np.dtype("(2,)i4"),
    "weighted_spans": np.dtype("(2,)i4"),
    "span_weights": np.dtype("f4"),
}
TRUE_LENGTHS = "true_lengths"
SHARED_LENGTHS = "shared_lengths"
STEP_TRAINED_TOKENS = "step_trained_tokens"
# What a new run has for a flag that the user leaves out. A flag that is not listed has None.
DEFAULT_SETTINGS: Json = {
    name: option.default for name, option in options_of(Planning).items() if option.default not in (None, REQUIRED)
}
CAPS = ("batch_size", "max_tokens")
# `packer balance` alone cannot bring back a plan of a run whose mixture has changed.
BUILD_AGAIN = "In a new folder, build the recipes that the run had before that step, in their order"
NOT_RESUMED: Json = {"epoch": 0, "trained_samples": "", "trained_tokens": 0, "continues": [], "earlier_settings": []}


def shard_name(rank: int) -> str:
    return f"rank-{rank:05}.arrow"


def own_column(name: str, kept: list[str]) -> str:
    """Data often has a field `sources` or `loss_weights`. If it is kept, packer's own column gives way."""
    return own_column(f"{name}_", kept) if name in kept else name


class _TokensFile:
    """One file of tokens/, with a quick way to each of its samples."""

    def __init__(self, tokens: TokensFolder, index: int) -> None:
        self.batch = batch = tokens.batch(index, verified=False)
        self._paths = paths = batch.column("source")
        self._only_source = tokens.files[index].get("source")
        if not self._only_source and paths[0] == paths[-1]:
            self._only_source = self.source(0)
        # Arrow's own memory, since a copy would grow with the samples. A memoryview is quicker to slice than an array.
        columns = {name: batch.column(name) for name in GATHERED if name in batch.schema.names}
        self._lists = {name: (view(its.values).data, view(its.offsets).data) for name, its in columns.items()}

    def list_at(self, name: str, line: int) -> memoryview:
        values, offsets = self._lists[name]
        return values[offsets[line] : offsets[line + 1]]

    def ids(self, line: int) -> np.ndarray:
        return np.frombuffer(self.list_at("input_ids", line), np.int32)

    def source(self, line: int) -> str:
        """The recipe's source, or outside a build the name of the data file."""
        return self._only_source or PurePath(self._paths[line].as_py()).name


Places = list[tuple[_TokensFile, int]]  # the file of each sample, and its line there


class SampleReader:
    """Samples in any order. The caller has verified tokens/, and holds the lock that keeps other runs out."""

    def __init__(self, tokens: TokensFolder) -> None:
        self._starts = tokens.starts
        self._file = lru_cache(MAPPED_FILES)(lambda index: _TokensFile(tokens, index))

    def places(self, samples: np.ndarray) -> Places:
        indexes = np.searchsorted(self._starts, samples, "right") - 1
        return list(zip(map(self._file, indexes.tolist()), (samples - self._starts[indexes]).tolist(), strict=True))

    def ids(self, samples: np.ndarray) -> list[np.ndarray]:
        return [file.ids(line) for file, line in self.places(samples)]


def _gathered(places: Places, name: str) -> tuple[np.ndarray, np.ndarray]:
    """These samples' lists in a column, end to end, and the size of each."""
    runs = [file.list_at(name, line) for file, line in places]
    return np.frombuffer(b"".join(runs), GATHERED[name]), np.fromiter(map(len, runs), np.int64)


class RowMaker:
    """Gathers samples into rows."""

    def __init__(self, tokens: TokensFolder, pad_to: int, pad_id: int) -> None:
        self.tokens, self.pad_to, self.pad_id = tokens, pad_to, pad_id
        self._reader = SampleReader(tokens)

    def rows(
        self,
        samples: np.ndarray,
        row_sizes: np.ndarray,
        steps: np.ndarray,
        step_weights: np.ndarray | None = None,
        shared: np.ndarray | None = None,
    ) -> pa.RecordBatch:
        """Row i holds the next `row_sizes[i]` of `samples`, and belongs to `steps[i]`, which weighs `step_weights[i]`.

        Tokens with no weights but 0 and 1 need no `step_weights`. Each sample leaves out its first `shared` tokens.
        """
        places = self._reader.places(samples)
        ids, whole_lengths = _gathered(places, "input_ids")
        labels = labels_of(ids, whole_lengths, *_gathered(places, "no_loss_spans"))
        lengths = whole_lengths if shared is None else whole_lengths - shared
        seq_lengths = padded(lengths, self.pad_to)
        own = slice(None) if shared is None else ranges_of(offsets_of(whole_lengths)[:-1] + shared, lengths)

        def by_token(values: np.ndarray, filler: int) -> pa.Array:
            values = _pad(values[own], lengths, seq_lengths, filler) if self.pad_to > 1 else values[own]
            return lists(numbers(values, values.dtype.type), sums_of(seq_lengths, row_sizes))

        kept = self.tokens.kept
        columns = {
            "input_ids": by_token(ids, self.pad_id),
            "labels": by_token(labels, NO_LOSS),
            "seq_lengths": lists(numbers(seq_lengths), row_sizes),
            "sample_ids": lists(numbers(samples, np.int64), row_sizes),
            "step": numbers(steps, np.int64),
            own_column("sources", kept): lists(texts(file.source(line) for file, line in places), row_sizes),
        }
        if step_weights is not None:
            span_weights, _ = _gathered(places, "span_weights")
            weights = weights_of(labels, whole_lengths, *_gathered(places, "weighted_spans"), span_weights)
            columns[own_column("loss_weights", kept)] = by_token(weights, 0)
            columns[own_column("step_weight", kept)] = numbers(step_weights, np.float64)
        if shared is not None:
            columns[own_column(SHARED_LENGTHS, kept)] = lists(numbers(shared), row_sizes)
        if self.pad_to > 1:
            columns[TRUE_LENGTHS] = lists(numbers(lengths), row_sizes)
        if self.tokens.image_files:
            spans = pa.concat_arrays([spans_in(file.batch.slice(line, 1)) for file, line in places])
            columns[IMAGE_SPANS] = lists(spans, row_sizes)
        for name in kept:
            values = pa.concat_arrays([file.batch.column(name).slice(line, 1) for file, line in places])
            columns[name] = lists(values, row_sizes)
        return pa.record_batch(columns)


def _pad(values: np.ndarray, lengths: np.ndarray, padded_lengths: np.ndarray, filler: int) -> np.ndarray:
    """Each sample's values, and then the filler up to its padded length."""
    starts = offsets_of(padded_lengths)
    result = np.full(starts[-1], filler, values.dtype)
    result[ranges_of(starts[:-1], lengths)] = values
    return result


class Shard(NamedTuple):
    """One rank's rows, to be read in any order."""

    batch: Callable[[int], pa.RecordBatch]
    batch_starts: np.ndarray
    rows_by_step: np.ndarray

    @classmethod
    def of_batches(cls, batches: list[pa.RecordBatch]) -> "Shard":
        return cls(batches.__getitem__, offsets_of([batch.num_rows for batch in batches]), rows_by_step(batches))

    def row(self, number: int) -> pa.RecordBatch:
        index = int(np.searchsorted(self.batch_starts, number, "right")) - 1
        return self.batch(index).slice(number - self.batch_starts[index], 1)


class ShardsFolder:
    """It needs no tokens/ beside it, but refuses one that it was not made from."""

    def __init__(self, root: Path) -> None:
        self.root = root
        if not (root / "shards").exists():
            TokensFolder(root)  # if that is missing too, its error says where to start
        self.path = finished_folder(root, "shards", "balance", f"packer balance {root} --dp N")
        self.place = str(self.path)  # for messages
        self.manifest = read_manifest(self.path)
        self.settings: Json = self.manifest["settings"]
        self.pad_to: int = self.settings["pad_to"]
        self.shares: bool = self.settings["share_prefixes"]
        # Steps are numbered from the start of the run, which --from-step leaves behind.
        self.first_step: int = self.settings["from_step"] or 0
        self.end_step: int = self.first_step + self.manifest["counts"]["steps"]
        self.epoch_starts: list[int] = self.manifest["epoch_starts"]
        self.phase_starts: list[int] = self.manifest["phase_starts"]  # empty unless a recipe gave several
        self.resumed: Json = self.manifest["resumed"] or NOT_RESUMED
        self.first_epoch: int = self.resumed["epoch"]
        self.fingerprint = fingerprint([self.settings["seed"], *(file["checksum"] for file in self.manifest["files"])])
        self.continues: list[str] = self.resumed["continues"]  # the plans that ran up to the first step
        self.history: list[Json] = [*self.resumed["earlier_settings"], self.settings]  # of each plan of the run
        self.kept: list[str] = self.manifest["kept_fields"]
        self.task: str = self.manifest["task"]
        self.is_weighted: bool = self.manifest.get("weighted", False)  # whether some weight is neither 0 nor 1
        self.images: Json | None = self.manifest.get("images")  # their files in tokens/, and the processor's options
        self.dp = len(self.manifest["files"])
        self.is_packed: bool = self.manifest["counts"]["samples"] > self.manifest["counts"]["rows"]
        self._passed: set[tuple] = set()
        # The manifest of tokens/ grows with the data, so it is read now only if it has changed.
        if seal_of(root / "tokens") != self.manifest.get("tokens_seal"):
            _ = self.tokens

    @cached_property
    def tokens(self) -> TokensFolder | None:
        tokens = TokensFolder(self.root) if (self.root / "tokens").exists() else None
        if tokens is not None and tokens.fingerprint != self.manifest["tokens_fingerprint"]:
            raise PackerError(
                f"{self.path}: was made from other tokens than those now in {tokens.path}.",
                f"Run `{self.command(self.dp)}`.",
            )
        return tokens

    def architecture(self) -> Architecture | None:
        """Of the model whose tokenizer made the ids."""
        if stored := self.manifest["architecture"]:
            return Architecture(**stored)
        return self.tokens.architecture if self.tokens and self.tokens.has_tokenizer else None

    def image_store(self) -> ImageStore:
        assert self.images
        return ImageStore.of(self.root / "tokens", self.images["files"])

    def tokenizer_folder(self, _scratch: Path) -> Path:
        """It is missing if the shards were copied alone."""
        return self.tokens.tokenizer_path if self.tokens and self.tokens.has_tokenizer else self.root / "tokenizer"

    def command(self, dp: int) -> str:
        """What makes shards like these for a new run on `dp` ranks."""
        return balance_commands(self.root, [self.settings | {"dp": dp, "from_step": None}])

    def batches(self, rank: int) -> list[pa.RecordBatch]:
        """All of a shard, which is verified whole."""
        try:
            return map_verified(self.path, self.manifest["files"][rank], self._passed)
        except PackerError:
            self._require_not_replaced()
            raise

    def shard(self, rank: int) -> Shard:
        """It reads, and verifies, only the rows that are asked for. Before format 3, a shard had no index."""
        if "index" not in self.manifest["files"][rank]:
            return Shard.of_batches(self.batches(rank))
        indexed = self._indexed(rank)
        return Shard(indexed.batch, indexed.arrays["batch_starts"], indexed.arrays["rows_by_step"])

    def _indexed(self, rank: int) -> Indexed:
        file = self.manifest["files"][rank]
        try:
            return Indexed(listed_path(self.path, file), file["index"])
        except PackerError:
            self._require_not_replaced()
            raise

    def _require_not_replaced(self) -> None:
        if read_manifest(self.path)["files"] != self.manifest["files"]:
            raise replaced(self.place) from None

    def trained_before(self, count: int) -> np.ndarray:
        """Of each of the `count` samples, whether it was trained in the first epoch before the first step."""
        if "trained_samples" in self.resumed:  # as in format 2
            bits = np.frombuffer(base64.b64decode(self.resumed["trained_samples"]), np.uint8)
        else:
            bits = self._indexed(0).arrays["trained_samples"]
        return np.unpackbits(bits, count=count).view(bool) if len(bits) else np.zeros(count, bool)

    def true_lengths(self, rows: pa.RecordBatch) -> np.ndarray:
        """The length of each sample of these rows, without its padding."""
        return flat(rows.column(TRUE_LENGTHS if self.pad_to > 1 else "seq_lengths"))

    def shared_lengths(self, rows: pa.RecordBatch) -> np.ndarray:
        """How many tokens each sample of these rows takes from the one before it."""
        return flat(rows.column(own_column(SHARED_LENGTHS, self.kept))) if self.shares else 0 * self.true_lengths(rows)

    def loss_weights(self, rows: pa.RecordBatch) -> np.ndarray:
        """The weight of each token of these rows, in line with their labels."""
        if self.is_weighted:
            return flat(rows.column(own_column("loss_weights", self.kept)))
        return (flat(rows.column("labels")) != NO_LOSS).astype(np.float32)

    def step_weights(self, rows: pa.RecordBatch) -> np.ndarray:
        """For each of these rows, the sum of the weights in its whole step on all ranks."""
        if self.is_weighted:
            return view(rows.column(own_column("step_weight", self.kept)))
        return self.step_trained_tokens(rows).astype(np.float64)

    def step_trained_tokens(self, rows: pa.RecordBatch) -> np.ndarray:
        """For each of these rows, the trained tokens of its whole step on all ranks."""
        if (name := own_column(STEP_TRAINED_TOKENS, self.kept)) in rows.schema.names:
            return view(rows.column(name))
        by_step = self.manifest["trained_tokens_by_step"]  # before format 3
        return np.array([by_step[step] for step in view(rows.column("step"))])

    def sources(self, rows: pa.RecordBatch) -> list[str]:
        """The source of each sample of these rows. Before format 3, only tokens/ knew it."""
        if (name := own_column("sources", self.kept)) in rows.schema.names:
            return [source for row in rows.column(name).to_pylist() for source in row]
        samples = flat(rows.column("sample_ids")).tolist()
        if self.tokens is None:
            return ["unknown"] * len(samples)
        return [self.tokens.source_of(sample) for sample in samples]

    def plan(self) -> Plan:
        """As the files have it, but with its steps counted from 0. The files must agree on the steps."""
        samples, sizes, shared = [], [], list[np.ndarray]()
        for rank in range(self.dp):
            batches = self.batches(rank)
            samples.append(np.concatenate([flat(batch.column("sample_ids")) for batch in batches]))
            sizes.append(np.concatenate([sizes_of(batch.column("sample_ids")) for batch in batches]))
            shared += map(self.shared_lengths, batches) if self.shares else []
        dropped = {reason: np.array(ids, np.int64) for reason, ids in self.manifest["dropped"].items()}
        steps = steps_of(batches) - self.first_step
        taken = np.concatenate(shared) if shared else None
        return Plan(np.concatenate(samples), np.stack(sizes), steps, dropped, self.task == "dpo", taken)


def replaced(place: str) -> PackerError:
    return PackerError(
        f"{place}: was replaced by other shards while this job was running. Nothing is damaged.",
        "Start the job again from its last checkpoint; `load_state_dict` tells whether the new shards go on from "
        "there. To prepare another run beside a running one, use a folder of its own.",
    )


def balance_commands(root: Path, history: list[Json], present: Json = DEFAULT_SETTINGS) -> str:
    """The command line that makes these plans, one after the other. `present` holds the settings of today's shards."""
    commands = []
    for before, settings in zip([present, *history], history, strict=False):
        # With --from-step, a flag that is left out keeps its value, so `--seed 0` may be worth saying.
        unsaid = DEFAULT_SETTINGS if settings.get("from_step") is None else before
        commands.append(shlex.join(["packer", "balance", str(root), *flags_of(settings, unsaid)]))
    return " && ".join(commands)


def flags_of(settings: Json, unsaid: Json = DEFAULT_SETTINGS) -> list[str]:
    """The flags for these settings, less those that would change nothing. `unsaid` is what holds without a flag."""
    words = []
    for name, value in settings.items():
        if value is None or (name in DEFAULT_SETTINGS and value == unsaid[name]):
            continue
        if name == "hidden_size" and settings.get("cost") == "tokens":
            continue
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", str(value)]
    return words


def rows_by_step(batches: list[pa.RecordBatch]) -> np.ndarray:
    """How many rows a shard has in each of its steps."""
    steps = steps_of(batches)
    return np.bincount(steps - steps[0])


def steps_of(batches: list[pa.RecordBatch]) -> np.ndarray:
    return np.concatenate([view(batch.column("step")) for batch in batches])
