"""`check`'s rules for tokens/. First, how every rule reads a column and says that it is broken."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.audit.samples import digests, field_digests, record_ends
from packer.errors import PackerError, record_at
from packer.model import NO_LOSS, Json
from packer.store.images import IMAGE_SPANS, ImageStore, read_vision, spans_in
from packer.store.manifest import MANIFEST, verify
from packer.store.shards import own_column
from packer.store.tokens import LEFT_OUT, REJECTED, TokensFolder


class Broken(Exception):
    """A rule does not hold. Later rules rely on it, so they are not tried."""

    def __init__(self, file: Path, rule: str, detail: str) -> None:
        self.failure = {"file": str(file), "rule": rule, "detail": detail}


@contextmanager
def checking(file: Path, rule: str) -> Iterator[None]:
    """An error of the block breaks the rule."""
    try:
        yield
    except PackerError as error:
        detail = " ".join(error.args).removeprefix(f"{file}: ").strip()
        raise Broken(file, rule, detail.replace(f"{file.parent}: holds ", "the output folder holds ")) from None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise Broken(file, "format", f"does not have the columns and values of its kind ({error!r}).") from None


def require(holds: object, detail: str) -> None:
    if not holds:
        raise PackerError(detail)


class Lists:
    """A column with a list of numbers, or of pairs of them, in each line."""

    def __init__(self, column: pa.ListArray) -> None:
        require(column.null_count == 0, "has a list that is null.")
        offsets = np.from_dlpack(column.offsets)
        if pa.types.is_fixed_size_list(column.type.value_type):
            values = np.from_dlpack(column.values.values).reshape(-1, 2)
        else:
            values = np.from_dlpack(column.values)
        self.values: np.ndarray = values[offsets[0] : offsets[-1]]
        self.offsets = offsets - offsets[0]
        self.sizes = np.diff(offsets)

    def __getitem__(self, line: int) -> np.ndarray:
        return self.values[self.offsets[line] : self.offsets[line + 1]]


def check_unlisted_files(folder: Path, manifest: Json) -> None:
    """A glob in a training script would read them."""
    if unlisted := set(folder.glob("*.arrow")) - {folder / file["name"] for file in manifest["files"]}:
        raise Broken(min(unlisted), "listed_files", "is not in the manifest. Remove it.")


class Samples(NamedTuple):
    """What shards must hold. Each array has an entry for each sample."""

    lengths: np.ndarray
    trained: np.ndarray  # tokens
    weights: np.ndarray  # the sum of its tokens' weights
    digests: dict[str, np.ndarray]  # by the shard's column


def check_tokens(tokens: TokensFolder) -> tuple[Samples, Json]:
    """Also returns the figures of the records and of the loss, counted anew."""
    check_unlisted_files(tokens.path, tokens.manifest)
    with checking(tokens.root / "tokenizer", "checksum"):
        _ = tokens.tokenizer_path
    with checking(tokens.root / REJECTED, "checksum"):
        reasons = Counter(entry["reason"] for entry in tokens.rejected())
    for index, file in enumerate(tokens.files):
        with checking(tokens.path / file["name"], "checksum"):
            tokens.verify(index)
    for file in tokens.image_files:
        with checking(tokens.path / file["name"], "checksum"):
            verify(tokens.path, file)

    counts, by_file, records = tokens.manifest["counts"], [], reasons.total()
    images = ImageStore.of(tokens.path, tokens.image_files)
    for index, file in enumerate(tokens.files):
        with checking(path := tokens.path / file["name"], "samples"):
            batch = tokens.batch(index)
            by_file.append(_true_samples(batch, file, tokens))
            if not file.get("copy"):
                is_one_each = counts["samples"] == counts["kept"]
                records += batch.num_rows if is_one_each else int(record_ends(batch, tokens.task).sum())
        if IMAGE_SPANS in batch.schema.names:
            with checking(path, "images"):
                _require_images(batch, images, tokens)
        if tokens.task == "dpo":
            with checking(path, "pairs"):
                _require_pairs(batch)
        if tokens.task == "kto":
            with checking(path, "labels"):
                labels = batch.column("label")
                require(labels.type == pa.bool_() and not labels.null_count, "holds a label that is not true or false.")

    with checking(tokens.path / MANIFEST, "records"):
        detail = f"says {counts['records']:,} records were read, but {records:,} are kept or rejected."
        require(records == counts["records"], detail)
    _check_copies(tokens, by_file)
    if tokens.manifest.get("part") == "train":
        with checking(tokens.path / MANIFEST, "sources"):
            _require_sources(tokens, by_file)
            records += sum(source["held_out"] for source in tokens.manifest["sources"].values())

    lengths, trained, weights, hashes = zip(*by_file, strict=True)
    by_column = {name: np.concatenate([its[name] for its in hashes]) for name in hashes[0]}
    samples = Samples(np.concatenate(lengths), np.concatenate(trained), np.concatenate(weights), by_column)
    rejected = sum(count for reason, count in reasons.items() if reason not in LEFT_OUT)
    return samples, {
        "records": records,
        "rejected": rejected,
        "rejected_percent": 100 * rejected / records,
        "trained_percent": 100 * int(samples.trained.sum()) / int(samples.lengths.sum()),
    }


def _true_samples(batch: pa.RecordBatch, file: Json, tokens: TokensFolder) -> Samples:
    ids, spans = Lists(batch.column("input_ids")), Lists(batch.column("no_loss_spans"))
    require(ids.sizes.max() <= tokens.manifest["settings"]["max_length"], "holds a sample longer than --max-length.")
    firsts, has_loss = ids.offsets[:-1], ~_in_spans(ids, spans)
    has_loss[firsts] = False  # nothing predicts a sample's first token
    trained = np.add.reduceat(has_loss, firsts, dtype=np.int32).astype(np.int64)
    require(ids.sizes.min() > 0 and trained.min() > 0, "holds a sample with no trained token.")
    by_column = {
        "input_ids": digests(ids.values, firsts, ids.sizes),
        "labels": digests(np.where(has_loss, ids.values, NO_LOSS), firsts, ids.sizes),
        **{name: field_digests(batch.column(name).to_pylist()) for name in tokens.kept},
        own_column("sources", tokens.kept): _source_digests(batch, file),
    }
    if tokens.image_files:
        by_column[IMAGE_SPANS] = field_digests(spans_in(batch).to_pylist())
    sums = trained
    if tokens.is_weighted:
        weights = _weights(batch, ids) * has_loss
        by_column[own_column("loss_weights", tokens.kept)] = digests(weights, firsts, ids.sizes)
        sums = np.add.reduceat(weights, firsts, dtype=np.float64)
    elif "span_weights" in batch.schema.names:
        require(not Lists(batch.column("span_weights")).sizes.any(), "holds weights that packer does not see.")
    return Samples(ids.sizes.astype(np.int64), trained, sums, by_column)


def _source_digests(batch: pa.RecordBatch, file: Json) -> np.ndarray:
    """Of the recipe's source, or outside a build of the name of the data file."""
    paths = batch.column("source").dictionary_encode()
    names = [file.get("source") or PurePath(path).name for path in paths.dictionary.to_pylist()]
    return field_digests(names)[np.from_dlpack(paths.indices).astype(np.intp)]


def _weights(batch: pa.RecordBatch, ids: Lists) -> np.ndarray:
    """Of each token, if it has loss."""
    spans, given = Lists(batch.column("weighted_spans")), Lists(batch.column("span_weights"))
    are_sound = np.array_equal(spans.sizes, given.sizes) and (np.isfinite(given.values) & (given.values > 0)).all()
    require(are_sound, "does not have a weight above 0 for each weighted span.")
    weights, is_weighted = np.ones(len(ids.values), np.float32), _in_spans(ids, spans)
    weights[is_weighted] = given.values.repeat(np.diff(spans.values).ravel())
    return weights


def _in_spans(ids: Lists, spans: Lists) -> np.ndarray:
    """Whether each token lies in a span."""
    starts, ends = spans.values.T
    are_inside = (starts >= 0) & (starts < ends) & (ends <= ids.sizes.repeat(spans.sizes))
    edges = spans.values + ids.offsets[:-1].repeat(spans.sizes)[:, None]
    stretches = np.diff(edges.ravel(), prepend=0, append=len(ids.values))
    require(are_inside.all() and stretches.min() >= 0, "holds spans that are out of order or outside their sample.")
    return (np.arange(len(stretches)) % 2 == 1).repeat(stretches)


def _require_images(batch: pa.RecordBatch, images: ImageStore, tokens: TokensFolder) -> None:
    """Each image is stored, and has its tokens, with no loss. No image token stands anywhere else."""
    ids, vision = Lists(batch.column("input_ids")), read_vision(tokens.tokenizer_path)
    is_image = ids.values == (vision.token_id if vision else -1)
    is_masked = _in_spans(ids, Lists(batch.column("no_loss_spans")))
    for first, spans in zip(ids.offsets.tolist(), spans_in(batch).to_pylist(), strict=False):
        for span in spans:
            its = slice(first + span["start"], first + span["end"])
            require(span["key"] in images, f"names the image {span['key']}, which is not stored.")
            require(is_image[its].sum() == span["tokens"], "holds an image that lacks some of its tokens.")
            require(is_masked[its].all(), "holds an image with loss.")
            is_image[its] = False
    require(not is_image.any(), "holds an image token where no image stands.")


def _require_pairs(batch: pa.RecordBatch) -> None:
    chosen = batch.column("chosen").to_pylist()
    require(chosen == [True, False] * (len(chosen) // 2), "does not hold a chosen and then a rejected sample in turn.")
    ids, spans = Lists(batch.column("input_ids")), Lists(batch.column("no_loss_spans"))
    places = [record_at(**row) for row in batch.select(["source", "line"]).to_pylist()]
    for first in range(0, batch.num_rows, 2):
        second, pair = first + 1, f"the pair from {places[first]}"
        require(places[first] == places[second], f"{pair} has its rejected sample from {places[second]}.")
        have_prompts = all(len(spans[line]) and spans[line][0, 0] == 0 for line in (first, second))
        require(have_prompts, f"{pair} has loss from its first token on, and so no prompt.")
        are_alike = np.array_equal(ids[first][: spans[first][0, 1]], ids[second][: spans[second][0, 1]])
        require(are_alike, f"the samples of {pair} differ in their prompt or in where loss starts.")
        require(not np.array_equal(ids[first], ids[second]), f"the samples of {pair} are equal.")


def _require_sources(tokens: TokensFolder, by_file: list[Samples]) -> None:
    for name, stated in tokens.manifest["sources"].items():
        trained = [its.trained for file, its in zip(tokens.files, by_file, strict=True) if file["source"] == name]
        found = sum(map(len, trained)), sum(map(np.sum, trained))
        detail = f"miscounts the samples or the trained tokens of the source {name}."
        require(found == (stated["samples"], stated["trained_tokens"]), detail)


def _check_copies(tokens: TokensFolder, by_file: list[Samples]) -> None:
    """A copy is not counted among the records, so it must hold nothing that the copy before it lacks."""
    repeated = {file.get("source") for file in tokens.files if file.get("copy")}
    unused: dict[tuple[str, int], Counter] = defaultdict(Counter)
    for index, (file, its) in enumerate(zip(tokens.files, by_file, strict=True)):
        if file.get("source") not in repeated:
            continue
        with checking(tokens.path / file["name"], "copies"):
            source, copy, lines = file["source"], file["copy"], np.from_dlpack(tokens.batch(index).column("line"))
            samples = Counter((its.digests["input_ids"] + its.digests["labels"] + lines.astype(np.uint64)).tolist())
            unused[source, copy].update(samples)
            if copy:
                is_known = all(unused[source, copy - 1][sample] >= count for sample, count in samples.items())
                require(is_known, f"is copy {copy} of {source}, but holds a sample that copy {copy - 1} does not.")
                unused[source, copy - 1].subtract(samples)
