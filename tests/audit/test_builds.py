"""Each command on the root of a build, here and in a bucket."""

import json
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packer
from packer.errors import PackerError, record_at
from packer.store.remote import Remote
from tests.mix.support import chats, write_recipe
from tests.support import assistant, chat, cli, contents, read_jsonl, read_samples, user, write_jsonl

URL = "memory://team/audited"
LONG = chat(user('An "okapi"\n' * 200), assistant("No."))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    (folder / "b.json").write_text(json.dumps([*chats(2, 1), LONG, chat(user("Hi"), assistant("A <|im_end|> b"))]))
    sources = {"first": chats(20), "second": {"path": "b.json"}}
    gates = {"max_idle": 500, "max_spread": 10**5}
    recipe = write_recipe(folder, sources, max_length=300, validation=0.2, balance={"dp": 4}, check=gates)
    for out in (folder / "out", URL):
        assert packer.build(recipe, out=out, workers=1)["ok"]
    yield folder
    fsspec.filesystem("memory").rm(URL, recursive=True)


@pytest.fixture(autouse=True)
def beside_the_recipe(made, monkeypatch):
    monkeypatch.chdir(made)


@pytest.mark.parametrize("command", [packer.check, packer.stats, packer.inspect])
def test_a_build_stands_for_its_training_part_wherever_it_lies(command):
    results = [command(name) for name in ("out/train", "out", URL, f"{URL}/train/")]
    assert all(result == results[0] for result in results) and results[0].get("ok", True)


def test_a_bucket_is_compared_reported_and_exported(tmp_path):
    result = packer.diff(URL, "out")
    assert (result["alike"], result["same"], result["old"]) == (True, 23, URL)
    packer.report(URL, out=tmp_path / "report.html")
    assert f"packer inspect {URL} " in (tmp_path / "report.html").read_text().replace("<wbr>", "")
    for name, folder in (("a", URL), ("b", "out")):
        packer.export(folder, to="jsonl", out=tmp_path / name)
    here, there = (list(contents(tmp_path / name).values()) for name in "ab")
    assert here == there and (tmp_path / "a/validation").is_dir()
    assert packer.inspect(URL, rank=1, step=0) == packer.inspect("out", rank=1, step=0)
    with pytest.raises(PackerError, match=f"{URL}/train/tokens: has no sample 99"):
        packer.inspect(URL, sample=99)
    with pytest.raises(PackerError, match="memory://team/none: holds no build"):
        packer.stats("memory://team/none")


def test_only_what_changed_is_downloaded_again_and_check_sees_it(monkeypatch):
    assert packer.check(URL)["ok"]
    downloaded, download = [], Remote.download
    monkeypatch.setattr(Remote, "download", lambda file, to: downloaded.append(file.url) or download(file, to))
    store, name = fsspec.filesystem("memory"), f"{URL}/validation/shards/rank-00000.arrow"
    whole = store.cat(name)
    store.pipe(name, whole[:-1])
    failures = packer.check(URL)["failures"]
    store.pipe(name, whole)
    assert [(failure["file"], failure["rule"]) for failure in failures] == [(name, "checksum")]
    assert downloaded == [f"{URL}/manifest.json", name]


def test_check_has_the_gates_of_the_recipe_unless_others_are_given():
    assert packer.check("out")["limits"] == {"max_idle": 500, "max_spread": 10**5}
    (failure,) = packer.check("out", max_idle=0)["failures"]
    assert failure["rule"] == "max_idle" and "--" not in failure["detail"]


def test_balance_plans_the_training_part(tmp_path):
    out = shutil.copytree("out", tmp_path / "out")
    packer.balance(out, dp=1)
    assert packer.check(out)["settings"]["dp"] == 1


def test_a_line_is_found_in_either_part_by_its_file_or_its_source(made):
    for part in ("train", "validation"):
        sample = read_samples(made / "out" / part)[0]
        for name in ("first", "first.jsonl"):
            (shown,) = packer.inspect("out", line=f"{name}:{sample['line']}")["samples"]
            assert (shown["part"], shown["sample"]) == (part, 0)
    assert "sample 0 of validation" in cli("inspect", "out", "--line", f"first:{sample['line']}").stdout
    assert "b.json, record 3 was rejected (nothing_fits)" in cli("inspect", "out", "--line", "second:3").stdout


def test_a_search_that_matches_only_a_dropped_record_says_so(made, tmp_path, monkeypatch):
    for arguments in (["out"], ["b.json", "--max-length", 300]):
        printed = cli("inspect", *arguments, "--search", 'An "okapi"\nAn').stdout
        assert printed.startswith("No sample matches.\nb.json, record 3 was rejected (nothing_fits)")
    result = packer.inspect("out", search="zebra")
    assert result["samples"] == result["rejected"] == result["warnings"] == []

    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.json").write_text(json.dumps([chat(user("Another okapi"))] * 3))
    result = packer.inspect(made / "out", search="okapi")
    assert not result["rejected"] and "left out 1 dropped record" in result["warnings"][0]


def test_a_build_is_described_in_the_keys_of_its_recipe(made, tmp_path):
    packer.report("out", out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text().partition("</style>")[2]
    for text in (cli("stats", "out").stdout, page):
        assert "max_length: 300" in text and "special_text: token" in text
        assert "--max-length" not in text and "--special-text" not in text
    (entry,) = read_jsonl(made / "out/train/rejected.jsonl")
    assert entry["detail"].endswith("over `max_length: 300`.")


def test_a_record_that_has_no_line_is_called_a_record(tmp_path):
    records = chats(2) + chats(1)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    write_jsonl(tmp_path / "a.jsonl", records)
    for name, place in (("a.parquet", ", record 3"), ("a.json", ", record 3"), ("a.jsonl", ":3")):
        packer.tokenize(tmp_path / name, out=tmp_path / "packed", workers=1)
        assert f"first at {tmp_path / name}{place}\n" in cli("stats", tmp_path / "packed").stdout
    for name in ("a.CSV", "a.xlsx#Sheet", "a.zip/b.jsonl", "a.jsonl.gz#2"):
        assert record_at(name, 7) == f"{name}:7"
    for name in ("saved_data_set", "a.jsonl.zip/b.json"):
        assert record_at(name, 7) == f"{name}, record 7"
