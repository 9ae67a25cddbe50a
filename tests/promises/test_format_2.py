"""Folders of format 2 open whole. tests/extras/test_promises.py has the loader's part."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import packer
from packer.store.download import RemoteShards
from packer.store.tokens import TokensFolder, batch_labels
from tests.promises.record import FORMAT_2, FORMAT_2_EXPORTS, FORMAT_2_FOLDERS, RELEASED, digest, read_rows
from tests.promises.test_folders import rows_in
from tests.store.remote.support import objects, put, upload_build
from tests.support import contents, labels_of, read_samples, read_shards

AS_READ = json.loads((FORMAT_2 / "read.json").read_bytes())
LOOSE = {"max_spread": 10_000, "max_idle": 100, "max_rejected": 100}

each_folder = pytest.mark.parametrize("name", FORMAT_2_FOLDERS)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "format_2"))


@each_folder
def test_the_ids_and_labels_are_those_that_the_release_read(name):
    batches = list(TokensFolder(Path(name)).batches())
    ids = [token for batch in batches for token in batch.column("input_ids").flatten().to_pylist()]
    labels = [label for batch in batches for label in batch_labels(batch).tolist()]
    assert (digest(ids), digest(labels)) == (AS_READ[name]["ids"], AS_READ[name]["labels"])


@each_folder
def test_every_audit_sees_every_sample_and_changes_nothing(name):
    samples = read_samples(Path(name))
    assert packer.check(name, **LOOSE)["failures"] == []
    figures = packer.stats(name)
    assert figures["trained_tokens"] == sum(label != -100 for sample in samples for label in labels_of(sample))
    assert figures["roles"]["assistant"]["trained_tokens"] > 0
    assert len(packer.inspect(name, limit=len(samples))["samples"]) == len(samples)
    distinct = {tuple(sample["input_ids"]) for sample in samples}  # a copy shows once
    assert packer.report(name, out="report.html")["samples_shown"] == len(distinct)
    assert packer.diff(name, FORMAT_2 / name)["alike"]
    assert contents(Path(name)) == contents(FORMAT_2 / name)


def test_diff_finds_the_records_again_in_the_formats_before_and_after():
    options = {"tokenizer": RELEASED / "tiny", "max_length": 300, "skip_invalid": True}
    lines = (RELEASED / "moss.jsonl").read_text().splitlines(keepends=True)
    Path("moss.jsonl").write_text("".join(reversed(lines)))
    packer.tokenize("moss.jsonl", out="today", **options)
    assert packer.diff("moss", "today")["alike"] and packer.diff(RELEASED / "moss", "moss")["alike"]


def test_a_kept_field_called_record_hash_is_not_taken_for_the_hash():
    tokens = TokensFolder(Path("mixture/train"))
    sample = read_samples(tokens.root)[-1]
    assert sample["record_hash"] == "mine" and isinstance(sample[tokens.hash_column], int)


def test_the_stops_are_those_of_a_new_folder():
    new = packer.tokenize(RELEASED / "moss.jsonl", out="today", tokenizer="moss/tokenizer", skip_invalid=True)
    assert packer.stats("moss")["generation_config"] == new["generation_config"] != {}
    assert packer.stats("pairs")["model_needs"] == []
    assert "needs a longer context than its 256" in packer.stats("mixture/train")["model_needs"][0]


@each_folder
def test_balancing_again_keeps_every_sample_with_its_labels(name):
    packer.balance(name, dp=2, max_tokens=800)
    assert packer.check(name, **LOOSE)["failures"] == []
    samples = read_samples(Path(name))
    rows = [row for shard in read_shards(Path(name)) for row in shard]
    assert sorted(number for row in rows for number in row["sample_ids"]) == list(range(len(samples)))
    for row in rows:
        assert row["labels"] == [label for number in row["sample_ids"] for label in labels_of(samples[number])]


def test_a_resumed_plan_is_resumed_again():
    def from_step_2():
        rows = [row for shard in read_shards(Path("resumed")) for row in shard if row["step"] >= 2]
        return Counter(number for row in rows for number in row["sample_ids"])

    before = from_step_2()
    packer.balance("resumed", dp=1, batch_size=4, from_step=2)
    assert from_step_2() == before and packer.check("resumed", **LOOSE)["ok"]


def trained_in(rows):
    return [label for row in rows for label in row["labels"] if label != -100]


@pytest.mark.parametrize("name", ["moss", "mixture/train", "mixture/validation"])
def test_an_export_holds_the_rows(name):
    packer.export(name, to="jsonl", out="lines")
    for rank, rows in enumerate(read_shards(Path(name))):
        exported = read_rows(Path(f"lines/rank-{rank:05}.jsonl"))
        assert trained_in(exported) == trained_in(rows) != []


def test_the_pairs_are_exported():
    assert packer.export("pairs", to="trl", out="pairs.parquet")["rows"] == len(read_rows(Path("pairs.parquet"))) == 8


@pytest.mark.parametrize(("folder", "target", "name"), FORMAT_2_EXPORTS)
def test_an_export_replaces_the_released_one_with_the_same_ids(folder, target, name):
    packer.export(folder, to=target, out=f"exports/{name}", proved_apart=True)
    now, released = (rows_in(top / "exports" / name) for top in (Path(), FORMAT_2))
    assert [row["input_ids"] for row in now] == [row["input_ids"] for row in released] != []


def test_an_uploaded_build_is_read_and_replaced_in_its_bucket(tmp_path):
    url = f"memory://{tmp_path.name}"
    put(url, contents(Path("mixture")))
    rows = [row for batch in RemoteShards(f"{url}/train").batches(1) for row in batch.to_pylist()]
    assert rows == read_shards(Path("mixture/train"))[1]
    new = {f"train/{name}": content for name, content in contents(Path("pairs")).items()}
    upload_build(url, new)
    assert objects(url).keys() == {*new, "manifest.json"}
