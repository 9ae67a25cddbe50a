"""Against moto's S3 server on loopback, through a proxy that can break the connection."""

import itertools
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import fsspec
import pytest
import s3fs
from moto.server import create_backend_app
from torch.utils.data import DataLoader
from werkzeug.serving import make_server

import packer
from packer import PackerError
from tests.mix.support import chats, write_recipe
from tests.store.remote.support import TINY, Proxy, laid_out, objects, put, serving, two_parts, upload_build
from tests.store.remote.test_inputs import NAMES, TREE, outcome
from tests.support import assistant, chat, contents, read_samples, read_shards, rollout, user

NUMBERS = itertools.count()
KEY, SECRET = "DUMMYKEYID", "dummy/secret"


@pytest.fixture(scope="module")
def server():
    moto = create_backend_app("s3")

    def logged(request, respond):
        requests.append((request["REQUEST_METHOD"], request["PATH_INFO"]))
        return moto(request, respond)

    requests = []
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    with serving(make_server("127.0.0.1", 0, logged, threaded=True)) as s3, serving(Proxy(s3.server_port)) as proxy:
        proxy.requests = requests
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
                patch.delenv(name)
            for name, value in {
                "AWS_ENDPOINT_URL": proxy.url,
                "FSSPEC_S3_ENDPOINT_URL": proxy.url,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "AWS_MAX_ATTEMPTS": "1",
                "no_proxy": "127.0.0.1",
            }.items():
                patch.setenv(name, value)
            patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.url})
            patch.setattr(s3fs.S3FileSystem, "retries", 2)
            proxy.client = boto3.client("s3", endpoint_url=proxy.url)
            yield proxy


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE", str(tmp_path / "cache"))
    server.break_after()
    name = f"bucket-{next(NUMBERS)}"
    server.client.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return two_parts(folder / "old", dp=3), two_parts(folder / "new", dp=2, seed=1)


def downloads(server, name):
    return [path.rpartition("/")[2] for method, path in server.requests if method == "GET" and name in path]


def test_s3_gives_what_the_same_local_files_give(bucket, server, tmp_path):
    put(bucket, TREE)
    for marker in ("plain/", "plain/deep/", "plain/deep/er", "card", "out/"):  # as consoles and Hadoop make folders
        server.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=marker)
    laid_out(tmp_path / "local", TREE)
    for names in (*NAMES, "plain/?ttp_log.jsonl", "*t/*.jsonl"):
        assert outcome(bucket, names, tmp_path) == outcome(tmp_path / "local", names, tmp_path), names
    assert outcome(bucket, "plain/te", tmp_path).startswith("plain/te: no such file or folder.")


def test_a_build_is_checked_in_its_bucket_and_downloaded_once(bucket, server, tmp_path):
    recipe = write_recipe(tmp_path, {"a": chats(20)}, validation=0.2)
    assert packer.build(recipe, out=f"{bucket}/mix", workers=1)["ok"]
    server.requests.clear()
    assert packer.check(f"{bucket}/mix")["ok"] and packer.inspect(f"{bucket}/mix", line="a:3")["samples"]
    assert downloads(server, "train/tokens/0") == ["00000000.arrow"]


def test_a_broken_download_goes_on_if_it_can_and_is_an_error_if_not(bucket, server, tmp_path):
    put(bucket, {"a.jsonl": "".join(json.dumps(rollout(8 + n % 9)) + "\n" for n in range(3000))})
    options = {"out": tmp_path / "out", "tokenizer": TINY, "workers": 1, "skip_invalid": True}
    server.break_after(down=150_000, recovers=True)
    assert packer.tokenize(f"{bucket}/a.jsonl", **options)["kept"] == 3000 and server.breaks == 1
    assert [len(sample["input_ids"]) for sample in read_samples(tmp_path / "out")] == [8 + n % 9 for n in range(3000)]
    before = contents(tmp_path / "out")
    server.break_after(down=150_000)
    with pytest.raises(PackerError, match=r"a\.jsonl: cannot be downloaded"):
        packer.tokenize(f"{bucket}/a.jsonl", **options)
    assert contents(tmp_path / "out") == before


def test_a_broken_upload_leaves_the_earlier_build_and_a_rerun_ends_it(builds, bucket, server):
    upload_build(f"{bucket}/out", builds[0])
    before = objects(bucket)
    server.break_after()
    upload_build(f"{bucket}/out", builds[0])  # sends no file, so this counts the requests that come before one
    server.break_after(up=server.passed["up"] + 2_000)
    with pytest.raises(PackerError, match=r"(?s)cannot be uploaded.*earlier output .* is whole"):
        upload_build(f"{bucket}/out", builds[1])
    server.break_after()
    assert {name: content for name, content in objects(bucket).items() if ".packer-upload" not in name} == before
    upload_build(f"{bucket}/out", builds[1])
    after = objects(f"{bucket}/out")
    assert after.pop("manifest.json") and after == builds[1]


def test_a_broken_upload_of_one_file_leaves_the_earlier_one(builds, bucket, server, tmp_path):
    old, new = (laid_out(tmp_path / str(number), files) / "train" for number, files in enumerate(builds))
    packer.export(old, to="trl", out=f"{bucket}/t.parquet", proved_apart=True)
    before = objects(bucket)
    server.break_after()
    packer.export(old, to="trl", out=f"{bucket}/t.parquet", proved_apart=True)
    server.break_after(up=server.passed["up"] - 500)
    with pytest.raises(PackerError, match="cannot be uploaded"):
        packer.export(new, to="trl", out=f"{bucket}/t.parquet", proved_apart=True)
    server.break_after()
    assert objects(bucket) == before


def test_a_missing_bucket_is_named_before_the_work(bucket):
    with pytest.raises(PackerError, match="the server answered NoSuchBucket"):
        packer.export("no-folder", to="jsonl", out=f"{bucket}-not/out")


def test_a_backends_own_words_are_not_passed_on(bucket, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(f"The key {KEY} with the secret {SECRET} is wrong")

    monkeypatch.setattr(type(fsspec.filesystem("s3")), "_call_s3", refuse)
    with pytest.raises(PackerError, match="PermissionError") as error:
        packer.inspect(f"{bucket}/a.jsonl")
    assert KEY not in str(error.value) and error.value.__suppress_context__


def test_a_build_from_s3_to_s3_is_the_local_one_and_moves_no_file_twice(bucket, server, tmp_path):
    def lines(name, count):
        return "".join(
            json.dumps(chat(user(f"what is {name} number {n} ?"), assistant(f"it is {n}"))) + "\n" for n in range(count)
        )

    put(bucket, {"a/1.jsonl": lines("a", 30), "b.jsonl": lines("b", 30), "test.jsonl": lines("a", 1)})
    name = bucket.removeprefix("s3://")
    signed = server.client.generate_presigned_url("get_object", {"Bucket": name, "Key": "b.jsonl"})
    recipe = {"tokenizer": str(TINY), "sources": {"a": f"{bucket}/a", "b": signed}, "validation": 0.3}
    recipe |= {"decontaminate": [f"{bucket}/test.jsonl"], "balance": {"dp": 2}}
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    result = packer.build(path, out=f"{bucket}/out/", workers=1)
    assert (result["out"], result["ok"]) == (f"{bucket}/out", True) and result["sources"]["a"]["dropped"]
    there = objects(f"{bucket}/out")
    assert KEY in signed and not [name for name, content in there.items() if KEY.encode() in content]
    assert KEY not in json.dumps(result) and not list(tmp_path.glob("cache/uploads/*"))

    server.requests.clear()
    packer.build(path, out=tmp_path / "local", workers=1)
    packer.build(path, out=f"{bucket}/out", workers=1)
    assert downloads(server, "/1.jsonl") == []
    assert all(path.endswith("probe") for method, path in server.requests if method == "PUT")
    assert there.keys() - {"manifest.json"} == contents(tmp_path / "local").keys()
    assert contents(tmp_path / "local").items() <= there.items()

    copy = laid_out(tmp_path / "copy", there) / "train"
    assert packer.check(copy)["ok"] and packer.inspect(copy)["samples"] and packer.stats(copy)
    packer.balance(copy, dp=3, workers=1)
    assert packer.export(copy, to="jsonl", out=tmp_path / "lines")["rows"] == len(read_samples(copy))

    put(bucket, {"a/1.jsonl": lines("c", 30)})  # of the same size
    sources = packer.build(path, out=f"{bucket}/out", workers=1)["sources"]
    assert (sources["a"]["reused"], sources["b"]["reused"]) == (False, True)


def test_each_rank_fetches_only_its_own_shard_and_only_once(builds, bucket, server, tmp_path):
    upload_build(f"{bucket}/out", builds[0])
    url, local = f"{bucket}/out/train", laid_out(tmp_path / "local", builds[0]) / "train"
    server.requests.clear()
    with pytest.raises(PackerError, match=f"^{url}/shards: was made for 3 ranks"):
        packer.ShardDataset(url, 0, 2)
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda rank: packer.ShardDataset(url, rank, 3, proved_apart=True), [1, 1, 1, 2]))
    expected = [row.inputs["input_ids"].tolist() for row in packer.ShardDataset(local, 1, 3, proved_apart=True)]
    loader = DataLoader(datasets[0], batch_size=None, num_workers=2, multiprocessing_context="fork")
    for rows in (datasets[1], loader, pickle.loads(pickle.dumps(datasets[2]))):  # a spawned worker gets a pickle
        assert [row.inputs["input_ids"].tolist() for row in rows] == expected
    assert sorted(downloads(server, ".arrow")) == ["rank-00001.arrow", "rank-00002.arrow"]


def test_a_shard_whose_download_broke_is_not_kept(builds, bucket, server, tmp_path):
    upload_build(f"{bucket}/out", builds[0])
    server.break_after()
    packer.ShardDataset(f"{bucket}/out/train", 1, 3, proved_apart=True)
    server.break_after(down=server.passed["down"] - 500)
    with pytest.raises(PackerError, match=r"rank-00000\.arrow: cannot be downloaded"):
        packer.ShardDataset(f"{bucket}/out/train", 0, 3, proved_apart=True)
    assert len([path for path in tmp_path.glob("cache/shards/*/*") if path.stat().st_size]) == 1
    server.break_after()
    expected = read_shards(laid_out(tmp_path / "local", builds[0]) / "train")[0]
    rows = packer.ShardDataset(f"{bucket}/out/train", 0, 3, proved_apart=True)
    assert [row.sample_ids for row in rows] == [row["sample_ids"] for row in expected]


def test_shards_replaced_under_a_job_are_not_called_damaged(builds, bucket, tmp_path):
    upload_build(f"{bucket}/out", builds[0])
    in_a_spawned_worker = pickle.loads(
        pickle.dumps(packer.ShardDataset(f"{bucket}/out/train", 1, 3, proved_apart=True))
    )
    upload_build(f"{bucket}/out", builds[1])
    shutil.rmtree(tmp_path / "cache/shards")
    with pytest.raises(PackerError, match="train/shards: was replaced by other shards"):
        next(iter(in_a_spawned_worker))


def test_loading_from_s3_reaches_no_tokenizer_code(builds, bucket):
    upload_build(f"{bucket}/out", builds[0])
    dataset = f"packer.ShardDataset('{bucket}/out', 0, 3, proved_apart=True)"
    code = f"import sys, packer; {dataset}[0]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "s3fs" in modules and not {"transformers", "tokenizers", "packer.encode", "packer.read"} & set(modules)
