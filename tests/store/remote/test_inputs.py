"""Inputs behind URLs. The tests against S3 are in tests/extras."""

import base64
import gzip
import json
import sys

import datasets
import fsspec
import pytest

import packer
from packer import PackerError
from packer.cli.app import run
from packer.read.chunks import read_chunks, records_of
from packer.read.portions import Reading
from packer.read.sources import find_sources
from packer.urls import shown
from tests.read.files.support import parquet
from tests.store.remote.support import Proxy, laid_out, put, serving
from tests.support import SAMPLES, contents, read_samples, rollout

CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: x/*.parquet}\n---\n"
TREE = {
    "plain/http_log.jsonl": '{"n": 1}\n{"n": 2}\n',
    "plain/a b+中%41.jsonl.gz": gzip.compress(b'{"n": 3}'),
    "plain/odd[1].jsonl": '{"n": 4}',
    "plain/deep/er/c.parquet": parquet([{"n": 5}]),
    "plain/test.jsonl": '{"n": 6}',
    "plain/scores.csv": "a,b\n1,2\n",
    "plain/faq.csv": "prompt,completion\nq,a\n",
    "plain/notes.txt": "text",
    "plain/.hidden/d.jsonl": '{"n": 7}',
    "card/README.md": CARD,
    "card/x/one.parquet": parquet([{"n": 8}]),
    "card/other.jsonl": '{"n": 9}',
    "out/mine.jsonl": '{"n": 10}',
    "out/rejected.jsonl": '{"n": 11}',
    "out/tokens/manifest.json": "{}",
    "empty/notes.txt": "text",
}
NAMES = [
    *("plain", "plain/test.jsonl", "plain/odd[1].jsonl", "plain/*.jsonl", "plain/**/*.parquet", "*/deep"),
    *("pl*/**", "card", "out", "out/*.jsonl", "empty", "plain/faq.csv plain plain/test.jsonl"),
]


def outcome(top, names, scratch, **part):
    """The records and the warnings, or the error, with `top` left out of every name."""
    try:
        sources, warnings = find_sources([f"{top}/{name}" for name in names.split()], scratch, **part)
        chunks = read_chunks(sources, Reading(warnings=warnings), True)
        records = [(record.source, record.line, record.value) for chunk in chunks for record in records_of(chunk)]
    except PackerError as error:
        return str(error).replace(f"{top}/", "")
    return json.dumps([records, warnings]).replace(f"{top}/", "")


@pytest.mark.parametrize("split", [None, "test"])
@pytest.mark.parametrize("names", NAMES)
def test_a_url_gives_what_the_same_local_files_give(names, split, bucket, tmp_path):
    put(bucket, TREE)
    expected = outcome(laid_out(tmp_path / "local", TREE), names, tmp_path, split=split)
    assert outcome(bucket, names, tmp_path, split=split) == expected


def test_a_web_server_gives_files_and_no_folders(web, tmp_path):
    laid_out(web.folder, TREE)
    names = "plain/odd[1].jsonl plain/faq.csv plain/deep/er/c.parquet"
    assert outcome(web.url, names, tmp_path) == outcome(web.folder, names, tmp_path)
    for name in ("plain", "plain/", "plain/*.jsonl"):
        assert outcome(web.url, name, tmp_path).endswith("Name each file by its own URL.")


def test_a_saved_data_set_is_read_by_its_split(bucket, tmp_path):
    splits = {name: datasets.Dataset.from_list([{"split": name}] * 2) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    put(f"{bucket}/set", contents(tmp_path / "set"))
    assert outcome(bucket, "set", tmp_path) == outcome(tmp_path, "set", tmp_path)
    assert outcome(bucket, "set", tmp_path).count('"split": "train"') == 2


def test_a_file_that_is_left_out_is_not_downloaded(bucket, tmp_path):
    put(bucket, TREE)
    outcome(bucket, "plain", tmp_path)
    copies = list(contents(tmp_path).values())
    assert TREE["plain/http_log.jsonl"].encode() in copies and TREE["plain/test.jsonl"].encode() not in copies


def test_the_same_data_gives_the_same_samples(bucket, packed, tmp_path):
    put(bucket, {"moss.jsonl": (SAMPLES / "moss.jsonl").read_bytes()})
    packer.tokenize(f"{bucket}/moss.jsonl", out=tmp_path / "out", workers=1)
    expected = [sample | {"source": f"{bucket}/moss.jsonl"} for sample in read_samples(packed)]
    assert read_samples(tmp_path / "out") == expected
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["rejected.jsonl", "tokenizer", "tokens"]


@pytest.mark.parametrize("name", ["none.jsonl", "none/", "plain/*.tsv"])
def test_a_url_that_leads_nowhere_is_named(name, bucket, web, tmp_path):
    put(bucket, TREE)
    laid_out(web.folder, TREE)
    for top in [bucket] if "*" in name else [bucket, web.url]:
        assert outcome(top, name, tmp_path).startswith(f"{name}: no such file or folder.")


@pytest.mark.parametrize("during", ["a.jsonl", "b.jsonl"])
def test_a_file_that_changes_during_the_run_is_an_error(during, web, tmp_path):
    line = json.dumps(rollout(8)) + "\n"
    laid_out(web.folder, {"a.jsonl": line, "b.jsonl": line})

    def change(request):
        if (request.command, request.path) == ("GET", f"/{during}"):
            laid_out(web.folder, {"a.jsonl": line * 2})

    web.before = change
    with pytest.raises(PackerError, match=f"{web.url}/a.jsonl: the file changed"):
        packer.tokenize([f"{web.url}/a.jsonl", f"{web.url}/b.jsonl"], out=tmp_path / "out", workers=1)
    assert not (tmp_path / "out" / "tokens").exists()


def test_a_download_that_is_cut_short_is_tried_again_or_is_an_error(web, packed):
    laid_out(web.folder, {"a.jsonl": (json.dumps(rollout(8)) + "\n") * 2000})
    before = contents(packed)
    with serving(Proxy(web.server_port)) as proxy:
        proxy.break_after(down=40_000)
        with pytest.raises(PackerError, match=r"a\.jsonl: cannot be downloaded"):
            packer.tokenize(f"{proxy.url}/a.jsonl", out=packed, workers=1, skip_invalid=True)
        assert contents(packed) == before
        proxy.break_after(down=40_000, recovers=True)
        assert packer.tokenize(f"{proxy.url}/a.jsonl", out=packed, workers=1)["kept"] == 2000 and proxy.breaks == 1


def test_credentials_reach_the_server_and_nothing_else(web, tmp_path, capsys):
    laid_out(web.folder, {"a.jsonl": json.dumps(rollout(8)) + "\nnot JSON\n"})
    query = "?X-Amz-Signature=SECRET%2Fb%3D&token=SECRET"
    url, out = web.url.replace("//", "//ann:SECRET@") + "/a.jsonl" + query, str(tmp_path / "out")
    assert run(["tokenize", url, url + "2", "--out", out, "--skip-invalid", "--workers", "1", "--json"]) == 0
    assert [sample["source"] for sample in read_samples(tmp_path / "out")] == [f"{web.url}/a.jsonl"]
    assert ("GET", f"/a.jsonl{query}", "Basic " + base64.b64encode(b"ann:SECRET").decode()) in web.requests
    assert run(["inspect", url, "--json"]) == 0
    assert run(["init", url, "--out", str(tmp_path / "recipe.yaml"), "--json"]) == 0
    assert url in (tmp_path / "recipe.yaml").read_text()
    for command in (
        ["tokenize", url, "--out", out, "--workers", "1"],
        ["tokenize", url.replace("a.jsonl", "none.jsonl"), "--out", out],
        ["tokenize", "s3://KEY:SECRET/SECRET@bucket/a.jsonl", "--out", out],
        ["tokenize", url, "--out", url],
        ["tokenize", url, "--tokenizer", url],
        ["export", out, "--to", "trl", "--out", url],
        ["check", url],
        ["check", out, url],
    ):
        assert run([*command, "--json"]) in (1, 2)
    web.before = lambda _: 403
    assert run(["inspect", url]) == 1
    printed = "".join(capsys.readouterr())
    assert "a.jsonl: cannot be reached (the server answered 403)" in printed
    assert "SECRET" not in printed.replace("AWS_SECRET_ACCESS_KEY", "")
    assert not [
        name for name, content in contents(tmp_path / "out").items() if b"ann:" in content or b"Amz-" in content
    ]


def test_files_that_differ_only_in_their_queries_are_all_read(web, tmp_path):
    laid_out(web.folder, {"get": '{"n": 1}'})
    assert json.loads(outcome(web.url, "get?id=1 get?id=2", tmp_path))[0] == [
        ["get", 1, {"n": 1}],
        ["get#2", 1, {"n": 1}],
    ]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://ann:p@ss@host:8080/a b.csv?sig=x y", "https://host:8080/a b.csv"),
        ("https://TOKEN@host/a?bare", "https://host/a"),
        ("s3://KEY:a/b+c@bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
        ("abfs://box/a.jsonl?sv=1&sig=x", "abfs://box/a.jsonl"),
        ("hf://datasets/team/chats@main/a.jsonl", "hf://datasets/team/chats@main/a.jsonl"),
        ("http://host:80/team@2/a.jsonl", "http://host:80/team@2/a.jsonl"),
    ],
)
def test_a_url_is_shown_without_credentials_and_with_all_else(url, expected):
    assert shown(url) == expected


@pytest.mark.parametrize(
    ("scheme", "module", "advice"), [("s3", "s3fs", r"\.\[s3\]"), ("gs", "gcsfs", "install gcsfs")]
)
def test_a_missing_backend_says_what_to_install(scheme, module, advice, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(ImportError):  # or the next line would reach a real store
        fsspec.get_filesystem_class(scheme)
    with pytest.raises(PackerError, match=advice):
        packer.tokenize(f"{scheme}://bucket/a.jsonl", out=tmp_path / "out")


def test_a_preview_passes_on_the_readers_warnings(tmp_path):
    rows = "prompt,completion\n" + "Où est le café près de l'école ?,Il est à côté du théâtre.\n" * 5
    laid_out(tmp_path, {"train.csv": rows.encode("cp1252"), "test.csv": rows})
    warnings = packer.inspect(tmp_path, chat_template="chatml")["warnings"]
    assert "only the train split was read" in warnings[0] and "UTF-8" in warnings[1]
