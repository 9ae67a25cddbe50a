"""The export of a build's root: each part as its own export would be, under one set of settings."""

import shutil

import datasets
import pyarrow.parquet as pq
import pytest

import packer
from packer import PackerError
from tests.mix.support import built, chats
from tests.store.remote.support import objects
from tests.support import contents, read_jsonl, read_samples, read_shards

PARTS = ("train", "validation")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    sources = {"a": chats(12, topic="t"), "b": chats(12, seed=1, topic="u")}
    built(folder, sources, keep=["topic"], validation=0.17, balance={"dp": 2, "batch_size": 2})
    return folder / "out"


@pytest.mark.parametrize("to", ["trl", "hf", "axolotl", "megatron"])
def test_each_part_is_a_parquet_file_that_the_settings_or_the_advice_name(to, build, tmp_path):
    exported = packer.export(build, to=to, out=tmp_path / "both")
    assert sorted(contents(tmp_path / "both")) == ["manifest.json", "train.parquet", "validation.parquet"]
    assert exported["rows"] == sum(len(shard) for part in PARTS for shard in read_shards(build / part))
    for part in PARTS:
        path = tmp_path / "both" / f"{part}.parquet"
        packer.export(build / part, to=to, out=tmp_path / "alone.parquet")
        assert path.read_bytes() == (tmp_path / "alone.parquet").read_bytes() and str(path) in str(exported)
        table = pq.read_table(path).to_pydict()
        assert table["sources"] == [["a" if topic == "t" else "b" for topic in row] for row in table["topic"]]


@pytest.mark.parametrize("to", ["llamafactory", "datasets", "jsonl"])
def test_each_part_is_a_folder(to, build, tmp_path):
    packer.export(build, to=to, out=tmp_path / "both")
    for part in PARTS:
        packer.export(build / part, to=to, out=tmp_path / "alone")
        if to == "jsonl":
            lines = read_jsonl(tmp_path / "both" / part / "rank-00001.jsonl")
            assert lines == read_jsonl(tmp_path / "alone" / "rank-00001.jsonl") != []
        else:
            rows = datasets.load_from_disk(tmp_path / "both")[part].to_list()
            assert rows == datasets.load_from_disk(tmp_path / "alone").to_list() != []


def test_a_part_that_the_build_has_lost_leaves_the_export_and_a_users_file_stays(build, tmp_path):
    copy, out, url = shutil.copytree(build, tmp_path / "copy"), tmp_path / "both", f"memory://{tmp_path.name}"
    for place in (out, url):
        packer.export(copy, to="datasets", out=place)
    (out / "without-kept/validation/notes.txt").write_text("mine")
    shutil.rmtree(copy / "validation")
    for place in (out, url):
        assert "test_datasets" not in packer.export(copy, to="datasets", out=place)["settings"]["axolotl"]
    assert [name for name in contents(out) if "validation" in name] == ["without-kept/validation/notes.txt"]
    assert objects(url) | {"without-kept/validation/notes.txt": b"mine"} == contents(out)


def test_a_build_is_not_written_under_the_name_of_a_file(build, tmp_path):
    with pytest.raises(PackerError, match="the export of a build is a folder"):
        packer.export(build, to="trl", out=tmp_path / "train.parquet")


def test_both_parts_of_pairs_are_exported(tmp_path):
    questions = [record["messages"][0]["content"] for record in chats(10)]
    pairs = [{"prompt": question, "chosen": "Yes.", "rejected": "No."} for question in questions]
    built(tmp_path, {"votes": pairs}, task="dpo", validation=0.2, balance={"dp": 1, "batch_size": 4})
    packer.export(tmp_path / "out", to="trl", out=tmp_path / "both")
    for part in PARTS:
        sources = pq.read_table(tmp_path / "both" / f"{part}.parquet")["source"].to_pylist()
        assert sources == ["votes"] * (len(read_samples(tmp_path / "out" / part)) // 2) != []
