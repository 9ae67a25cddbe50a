"""packer.inspect: samples as text, from an output folder or from raw data."""

import tempfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa

from packer.arguments import takes
from packer.arrays import offsets_of
from packer.audit.dropped import holds, search_dropped
from packer.audit.find.findings import earlier_samples, features_of
from packer.audit.samples import Spelled, samples_together, with_partners
from packer.errors import PackerError, UsageError, plural
from packer.model import Json
from packer.options import Inspect, Settings
from packer.read.chunks import chunk_of, portions_of
from packer.read.files import DATA_NAME, Source
from packer.read.portions import RawRecord, Reading
from packer.read.sources import find_sources
from packer.store.arrow import binaries, flat, sizes_of, view
from packer.store.builds import on_disk, parts_of
from packer.store.download import listed_files
from packer.store.kept import kept_names
from packer.store.manifest import PARTS
from packer.store.remote import Remote
from packer.store.shards import ShardsFolder
from packer.store.staging import WORK
from packer.store.tokenizer import Vocabulary, spelled_end_to_end
from packer.store.tokens import TokensFolder, spans_of
from packer.urls import is_url, without_credentials
from packer.warning_table import COMPARING, Warn

MOST_REJECTED = 5  # after which a preview stops


@takes(Inspect)
def inspect(options: Inspect) -> Json:
    """Do what `packer inspect` does, and return what its `--json` prints.

    `path` is an output folder, or raw data to preview with the options of `tokenize`. Nothing is written.
    """
    name, query, settings = options.path, options.part(Query), options.part(Settings)
    has_options = "tokenizer" in options.given or settings != Settings()
    if is_raw_data(name, has_options):
        result = _preview(replace(settings, skip_invalid=True), query)
    elif has_options:
        raise UsageError(f"{name} is already tokenized, so tokenize's options change nothing.", "Name the raw data.")
    else:
        result = on_disk(name, lambda root: _stored(root, query), with_shards=query.rank is not None)
    if result["samples"] or result["rejected"] or query.filters:
        return result
    raise PackerError(
        f"the input has no record at line {query.line}." if query.line else "the input has no such sample.",
        "Lines count from 1, and so do the records of a JSON array or a Parquet file. In a CSV file or a "
        "workbook, the header has a line too. To look in both parts of a build, name its root.",
    )


def is_raw_data(name: str, has_options: bool) -> bool:
    """A name that is not on disk and has no suffix is a missing output folder, unless tokenize's options are given."""
    if is_url(name):
        return bool(has_options or DATA_NAME.search(without_credentials(name)) or not listed_files(Remote(name)))
    path = Path(name)
    if any((path / part).exists() for part in ("tokens", "shards", WORK, f"{PARTS[0]}/tokens")):
        return False
    return has_options or name == "-" or bool(path.suffix) or path.exists()


class Query(Inspect):
    """The options, and what follows from them."""

    @property
    def line_number(self) -> int:
        return int(str(self.line).rpartition(":")[2]) if self.line else 0

    @property
    def filters(self) -> bool:
        return bool(self.search or self.shortened or self.warnings or self.warning)

    @property
    def most(self) -> int | None:
        """How many samples, or pairs, to show."""
        if self.limit is None and self.line is None and self.rank is None:
            return 5 if self.filters else 1
        return self.limit

    def names(self, source: str, in_recipe: str | None = None) -> bool:
        """Whether --line's file, if it has one, is the end of this source's path, or its name in the recipe."""
        name = str(self.line or "").rpartition(":")[0]
        parts = PurePath(name).parts
        return not parts or name == in_recipe or PurePath(source).parts[-len(parts) :] == parts


class _Finder:
    """Finds the samples that pass the query's filters, and shows them."""

    def __init__(
        self, query: Query, vocabulary: Vocabulary, kept: list[str], earlier: np.ndarray | None = None
    ) -> None:
        """Under a --warning that compares samples, `earlier` has the sample that each one repeats, or -1."""
        self._query, self._vocabulary, self._kept, self._earlier = query, vocabulary, kept, earlier
        self._pieces = binaries([*vocabulary.pieces, b"\xff"]) if query.search else None

    def matches(self, batch: pa.RecordBatch, first: int, in_recipe: str | None = None) -> list[int]:
        """Their ids. `first` is that of the batch's first sample."""
        query = self._query
        wanted = np.ones(batch.num_rows, bool)
        if query.line:
            wanted &= view(batch.column("line")) == query.line_number
        if query.shortened:
            wanted &= view(batch.column("turns_cut")) > 0
        if query.warnings:
            wanted &= view(batch.column("notes")) > 0
        if query.warning and wanted.any():
            wanted &= self._have_the_warning(query.warning, batch, first)
        rows = np.flatnonzero(wanted).tolist()
        if query.line:
            rows = [row for row in rows if query.names(batch.column("source")[row].as_py(), in_recipe)]
        if query.search and rows:
            column = batch.column("input_ids")
            text, byte_at = spelled_end_to_end(self._pieces, flat(column))
            starts, needle = byte_at[offsets_of(sizes_of(column))], query.search.encode(errors="surrogateescape")
            rows = [row for row in rows if text.find(needle, starts[row], starts[row + 1]) >= 0]
        return [first + row for row in rows]

    def _have_the_warning(self, name: str, batch: pa.RecordBatch, first: int) -> np.ndarray:
        if self._earlier is None:
            return features_of(batch, self._vocabulary).has(name)
        return self._earlier[first : first + batch.num_rows] >= 0

    def view(self, sample: pa.RecordBatch, number: int) -> Json:
        spelled = Spelled(sample, self._vocabulary)
        (row,) = sample.select(["source", "line", "full_length", "turns_cut", "notes", *self._kept]).to_pylist()
        shown = {
            "sample": number,
            **{name: row[name] for name in ("source", "line", "full_length", "turns_cut")},
            "length": len(spelled.ids),
            "trained_tokens": int(spelled.trained.sum()),
            "notes": [note.name for note in Warn(row["notes"])],
            "fields": {name: row[name] for name in self._kept},
            "no_loss_spans": spans_of(sample)[0].tolist(),
            "stretches": spelled.stretches(),
        }
        # A sample that is shown for its partner's sake may lack the warning that was asked for.
        name = self._query.warning
        if name and name not in shown["notes"] and self._have_the_warning(name, sample, number):
            shown["notes"].append(name)
            shown |= {} if self._earlier is None else {"repeats": int(self._earlier[number])}
        if self._query.tokens:
            shown["tokens"] = spelled.tokens()
        return shown


def _stored(root: Path, query: Query) -> Json:
    """In a build, an id, a rank and a step are the training part's. All else is sought in both parts."""
    parts = [TokensFolder(part) for part in parts_of(root)]
    tokens, rejected, warnings = parts[0], [], []
    samples: list[Json] = []
    most = query.most and query.most * samples_together(tokens.task)
    for part in parts if query.sample is None and query.rank is None else parts[:1]:
        if not most or len(samples) < most:
            samples += _samples_in(part, query, most and most - len(samples))
    if query.line:
        on_that_line = (entry for entry in tokens.rejected() if entry["line"] == query.line_number)
        rejected = [entry for entry in on_that_line if query.names(entry["source"], entry.get("recipe_source"))]
    elif query.search and not samples:
        rejected, missed = search_dropped(tokens, query.search)
        if missed and not rejected:
            warnings.append(
                f"the search left out {plural(missed, 'dropped record')}. It reads them from the data files, so run it "
                "where those have the names that rejected.jsonl gives, or name a data file in place of the folder."
            )
    return {"task": tokens.task, "samples": samples, "rejected": rejected[: query.most], "warnings": warnings}


def _samples_in(tokens: TokensFolder, query: Query, most: int | None) -> list[Json]:
    earlier = earlier_samples(tokens, query.warning) if query.warning in COMPARING else None
    finder = _Finder(query, tokens.vocabulary, tokens.kept, earlier)

    places: dict[int, Json] = {}  # the samples that the query names, if it does
    if query.sample is not None:
        if query.sample >= len(tokens):
            raise PackerError(f"{tokens.path}: has no sample {query.sample}.", f"Give one from 0 to {len(tokens) - 1}.")
        places = {query.sample: {}}
    elif query.rank is not None and query.step is not None:
        places = dict(_places_in_step(ShardsFolder(tokens.root), query.rank, query.step))
    batches = (
        ((tokens.sample(number), number, None) for number in places) if places else _files_to_search(tokens, query)
    )
    found = (number for batch in batches for number in finder.matches(*batch))
    matches = islice(found, most and min(most, len(tokens)))
    part = {"part": tokens.manifest["part"]} if "part" in tokens.manifest else {}
    return [
        finder.view(tokens.sample(number), number) | part | places.get(number, {})
        for number in with_partners(matches, tokens.task)[:most]
    ]


def _files_to_search(tokens: TokensFolder, query: Query) -> Iterator[tuple[pa.RecordBatch, int, str | None]]:
    """Each with the id of its first sample, and its source in the recipe."""
    for index, file in enumerate(tokens.files):
        if not query.line or file["lines"][0] <= query.line_number <= file["lines"][1]:
            # Only a file that is shown from, or searched for a warning, is worth reading whole for its checksum.
            yield tokens.batch(index, verified=bool(query.warning)), int(tokens.starts[index]), file.get("source")


def _places_in_step(shards: ShardsFolder, rank: int, step: int) -> Iterator[tuple[int, Json]]:
    """Each sample of one rank in one step, and where it stands."""
    if rank >= shards.dp or not shards.first_step <= step < shards.end_step:
        raise PackerError(
            f"{shards.path}: has no rank {rank} with a step {step}.",
            f"Give a rank from 0 to {shards.dp - 1} and a step from {shards.first_step} to {shards.end_step - 1}.",
        )
    common = {"rank": rank, "step": step, "epoch": bisect_right(shards.epoch_starts, step) - 1}
    shard, nth = shards.shard(rank), step - shards.first_step
    for index in range(*offsets_of(shard.rows_by_step)[nth : nth + 2]):
        row = shard.row(index)
        lengths, shared = flat(row.column("seq_lengths")), shards.shared_lengths(row).tolist()
        offsets, paddings = offsets_of(lengths).tolist(), (lengths - shards.true_lengths(row)).tolist()
        for at, number in enumerate(flat(row.column("sample_ids")).tolist()):
            yield number, common | {"row": index, "offset": offsets[at], "padding": paddings[at], "shared": shared[at]}


def _preview(settings: Settings, query: Query) -> Json:
    if query.rank is not None:
        raise UsageError("--rank and --step need shards.", "Run `packer tokenize` and `packer balance` first.")
    if query.warning in COMPARING:
        raise UsageError(
            f"--warning {query.warning} compares all samples, and a preview tokenizes only a few.",
            "Run `packer tokenize` first, and inspect its output.",
        )
    # Only a preview needs the templates and the encoders, which are slow to import.
    from packer.tokenizing.chunk import samples_of
    from packer.tokenizing.run import prepare_job
    from packer.tokenizing.summary import input_warnings

    samples: list[Json] = []
    rejected: list[Json] = []
    first_rejected: list[Json] = []  # to show if no record gives a sample
    counts: Counter = Counter()
    most = query.most and query.most * samples_together(settings.task)
    with tempfile.TemporaryDirectory() as scratch:
        sources, warnings = find_sources([query.path], Path(scratch), settings.split, settings.subset)
        job = prepare_job(settings, sources, query.trust_remote_code, Path(scratch) / "tokenizer")
        job = replace(job, fast_refusal="a preview encodes too little to gain by it")
        finder = _Finder(query, Vocabulary(job.tokenizer_folder), kept_names([], settings.task))
        for source, records in _few_records(sources, settings.reading(warnings), query):
            batch, report = samples_of(job, chunk_of(records, source))
            first_rejected += report["rejected"][: MOST_REJECTED - len(first_rejected)]
            if query.sample is None and not query.filters:
                rejected += report["rejected"]
            elif query.search:
                lines = {(record.source, record.line) for record in records if holds(record, query.search)}
                rejected += [entry for entry in report["rejected"] if (entry["source"], entry["line"]) in lines]
            if batch is not None:
                first = counts["samples"]
                matches = [number for number in finder.matches(batch, first) if query.sample in (None, number)]
                for number in with_partners(matches, settings.task):
                    shown = finder.view(batch.slice(number - first, 1), number)
                    samples.append(shown | {"sample": None} if query.line else shown)  # earlier lines were not read
            counts.update(report["counts"])
            if most and (len(samples) >= most or len(rejected) >= MOST_REJECTED):
                break
    warnings += input_warnings(counts)
    if not rejected and not counts["samples"]:
        rejected = first_rejected
    return {"task": settings.task, "samples": samples[:most], "rejected": rejected, "warnings": warnings}


def _few_records(sources: list[Source], reading: Reading, query: Query) -> Iterator[tuple[Source, list[RawRecord]]]:
    """So that a preview tokenizes only as much as it takes."""
    for source in sources:
        portions = (portion for portion in portions_of(source, reading) if query.names(portion.source))
        if query.line:
            portions = (portion for portion in portions if portion.last >= query.line_number)
        records = (record for portion in portions for record in portion.parse(portion))
        if query.line:
            record = next((record for record in records if record.line >= query.line_number), None)
            records = (found for found in [record] if found and found.line == query.line_number)
        size = 100 if query.filters or query.sample else 1
        while some := list(islice(records, size)):
            yield source, some
