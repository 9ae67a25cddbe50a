"""Uploads, broken at every request. The tests against S3 are in tests/extras."""

import itertools
import json
import os
import time

import datasets
import pytest
import xxhash

import packer
from packer import PackerError
from packer.store.builds import parts_of
from packer.store.disk import cache_folder
from packer.store.download import RemoteShards
from packer.store.manifest import write_manifest
from packer.store.remote import Remote
from packer.store.upload import uploading
from tests.promises.record import RELEASED
from tests.store.remote.support import laid_out, objects, put, two_parts, upload_build
from tests.support import contents, read_shards, rollout, tokenized


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return two_parts(folder / "old", dp=3), two_parts(folder / "new", dp=2, seed=1)


@pytest.fixture
def writes(monkeypatch):
    """Logs each request that changes the store, and fails all after the first `allowed`."""

    class Writes(list):
        allowed = float("inf")

    log = Writes()
    for method in (Remote.upload, Remote.copy_from, Remote.remove):

        def write(remote, *arguments, real=method):
            log.append((real.__name__, remote.url))
            if len(log) > log.allowed:
                raise PackerError("broken.")
            real(remote, *arguments)

        monkeypatch.setattr(Remote, method.__name__, write)
    monkeypatch.setattr("packer.workers.THREADS", 1)
    return log


def listed(there):
    """The output that the top manifest lists, by its usual names."""
    files = json.loads(there["manifest.json"])["files"]
    assert all(xxhash.xxh3_128_hexdigest(there[file["name"]]) == file["checksum"] for file in files)
    return without_manifest({file.get("to", file["name"]): there[file["name"]] for file in files})


def without_manifest(files):
    return {name: content for name, content in files.items() if name != "manifest.json" and name[0] != "."}


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_first", [True, False])
def test_wherever_an_upload_breaks_one_whole_build_is_there(is_first, builds, writes, bucket, tmp_path):
    old, new = builds
    seen = []
    for allowed in itertools.count():
        url, writes.allowed = f"{bucket}/{allowed}", float("inf")
        if not is_first:
            upload_build(url, old)
        writes.allowed = len(writes) + allowed
        try:
            upload_build(url, new)
            break
        except PackerError:
            there = objects(url)
        if "manifest.json" in there:
            whole = listed(there)
            seen.append([old, new].index(whole))
            (copy := tmp_path / f"link-{allowed}").symlink_to(laid_out(tmp_path / str(allowed), there))
            assert parts_of(Remote(url)) == [Remote(url) / "train", Remote(url) / "validation"]
            for part in ("validation", "train"):
                assert packer.check(copy / part)["ok"]
                rows = [row for batch in RemoteShards(f"{url}/{part}").batches(1) for row in batch.to_pylist()]
                assert rows == read_shards(copy / part)[1]
            assert without_manifest(contents(copy)) == whole
        else:
            assert is_first and not without_manifest(there)
        writes.allowed = float("inf")
        upload_build(url, new)
        assert objects(url).keys() == {*new, "manifest.json"} and listed(objects(url)) == new
    assert seen == sorted(seen) and set(seen) == ({1} if is_first else {0, 1})


def test_another_build_replaces_one_that_broke_midway(builds, writes, bucket):
    old, new = builds
    upload_build(f"{bucket}/count", new)
    writes.allowed = len(writes) + [name for name, _ in writes].index("copy_from") + 3
    with pytest.raises(PackerError, match="may not have their usual names yet"):
        upload_build(f"{bucket}/out", new)
    writes.allowed = float("inf")
    upload_build(f"{bucket}/out", old)
    assert without_manifest(objects(f"{bucket}/out")) == old


def test_nothing_is_uploaded_twice(builds, writes, bucket):
    writes.allowed = 7
    with pytest.raises(PackerError, match=r"Any earlier output .* is whole"):
        upload_build(bucket, builds[0])
    writes.allowed = float("inf")
    del writes[7:]
    for _ in range(2):
        upload_build(bucket, builds[0])
    uploads = [url for name, url in writes if name == "upload" and not url.endswith("probe")]
    assert len(uploads) == len(set(uploads)) > 7


def test_a_part_that_is_no_longer_built_goes_and_the_users_objects_stay(builds, bucket):
    upload_build(bucket, builds[0])
    mine = {"notes.txt": b"a", "train/report.html": b"b", "validation/shards/mine": b"c"}
    put(bucket, mine)
    train = {name: content for name, content in builds[1].items() if name.startswith("train/")}
    upload_build(bucket, train)
    assert without_manifest(objects(bucket)) == train | mine


@pytest.mark.parametrize(
    ("is_first", "name"),
    [
        *[(True, name) for name in ("manifest.json", "train/data.jsonl")],
        *[(False, name) for name in ("manifest.json", "train/rejected.jsonl", "train/shards/rank-00002.arrow")],
    ],
)
def test_an_object_of_the_users_is_never_replaced(is_first, name, builds, bucket):
    if not is_first:
        upload_build(bucket, builds[1])
    put(bucket, {name: "mine"})
    before = objects(bucket)
    with pytest.raises(PackerError, match=f"{name}: is in the way"):
        upload_build(bucket, builds[0])
    assert objects(bucket) == before


def test_a_run_gives_way_to_one_that_published_meanwhile(builds, bucket):
    upload_build(f"{bucket}/other", builds[0])
    with pytest.raises(PackerError, match="changed during this run"), uploading(f"{bucket}/out", "build") as local:
        laid_out(local, builds[1])
        put(f"{bucket}/out", objects(f"{bucket}/other"))
    assert listed(objects(f"{bucket}/out")) == builds[0]


@pytest.mark.parametrize("name", ["../outside", "other/file"])
def test_a_copied_manifest_cannot_remove_a_file_outside_the_parts(name, builds, tmp_path):
    copy = laid_out(tmp_path / "copy", builds[0] | {name: "mine"})
    write_manifest(copy, "upload", {"of": "build", "obsolete": [name], "files": []})
    try:
        packer.check(copy / "train")
    except PackerError as error:
        assert "names a file that no build writes" in str(error)
    assert (copy / name).read_text() == "mine"


@pytest.mark.parametrize("to", ["trl", "hf", "megatron", "jsonl", "datasets"])
def test_an_export_to_a_url_has_the_bytes_of_a_local_one(to, builds, bucket, tmp_path):
    name, uploads = "out" if to in ("jsonl", "datasets") else "out.parquet", set(cache_folder().glob("uploads/*"))
    for number, files in enumerate(builds):
        part = laid_out(tmp_path / str(number), files) / "train"
        local = packer.export(part, to=to, out=tmp_path / "local" / name, proved_apart=True)
        result = packer.export(part, to=to, out=f"{bucket}/{name}", proved_apart=True)
        assert objects(bucket) == contents(tmp_path / "local")
        assert (result["out"], result["rows"]) == (f"{bucket}/{name}", local["rows"])
        assert "uploads" not in json.dumps(result)
    assert set(cache_folder().glob("uploads/*")) == uploads
    if to == "datasets":
        assert len(datasets.load_from_disk(laid_out(tmp_path / "copy", objects(bucket)) / name)) == 12


def test_the_copy_without_kept_fields_is_uploaded_replaced_and_removed(bucket, tmp_path):
    for count, keep in ((3, ["topic"]), (5, ["topic"]), (4, [])):
        tokenized(tmp_path, [rollout(4 + n, topic="t") for n in range(count)], keep=keep)
        packer.export(tmp_path / "packed", to="datasets", out=tmp_path / "local" / "out")
        packer.export(tmp_path / "packed", to="datasets", out=f"{bucket}/out")
        assert objects(bucket) == contents(tmp_path / "local")
        assert ("out/without-kept/state.json" in objects(bucket)) == bool(keep)


@pytest.mark.parametrize(
    ("to", "name"), [("trl", "mine"), ("trl", "folder"), ("jsonl", "mine"), ("jsonl", "folder"), ("jsonl", "build")]
)
def test_an_export_replaces_only_an_export(to, name, builds, bucket, tmp_path):
    put(bucket, {"mine": "a", "folder/mine": "b"})
    upload_build(f"{bucket}/build", builds[0])
    before = objects(bucket)
    with pytest.raises(PackerError, match=f"^{bucket}/{name}.*: is in the way"):
        packer.export(laid_out(tmp_path, builds[0]) / "train", to=to, out=f"{bucket}/{name}")
    assert objects(bucket) == before


def test_the_folder_of_a_build_that_was_given_up_goes_after_a_week(builds, bucket):
    folders = [laid_out(cache_folder() / "uploads" / name, {"output/a": "a"}) for name in ("old", "recent")]
    os.utime(folders[0], (time.time() - 8 * 24 * 3600,) * 2)
    upload_build(bucket, builds[0])
    assert [folder.exists() for folder in folders] == [False, True]


def test_the_shard_cache_keeps_to_its_limit_but_keeps_what_is_in_use(builds, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE", str(tmp_path))
    monkeypatch.setenv("PACKER_SHARD_CACHE_GB", "0")
    upload_build(bucket, builds[0])
    in_use = RemoteShards(f"{bucket}/train")
    in_use.batches(0)
    for rank in (1, 2):
        RemoteShards(f"{bucket}/train").batches(rank)
    kept = {path.read_bytes() for path in tmp_path.glob("shards/*/file")}
    assert kept == {builds[0][f"train/shards/rank-0000{rank}.arrow"] for rank in (0, 2)}


def test_the_shard_cache_makes_room_before_a_download(builds, bucket, tmp_path, monkeypatch):
    size = max(len(builds[0][f"train/shards/rank-0000{rank}.arrow"]) for rank in (0, 1))
    monkeypatch.setenv("PACKER_CACHE", str(tmp_path))
    monkeypatch.setenv("PACKER_SHARD_CACHE_GB", str((size + 1) / 1e9))
    upload_build(bucket, builds[0])
    RemoteShards(f"{bucket}/train").batches(0)
    shards, held, download = RemoteShards(f"{bucket}/train"), [], Remote.download
    monkeypatch.setattr(Remote, "download", lambda *its: held.extend(tmp_path.glob("shards/*/file")) or download(*its))
    assert shards.batches(1) and held == []


def test_a_damaged_shard_is_refused_in_the_store_and_fetched_again_in_the_cache(builds, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE", str(tmp_path))
    upload_build(bucket, builds[0])
    shards = RemoteShards(f"{bucket}/train")
    expected = [batch.to_pylist() for batch in shards.batches(0)]
    (cached,) = tmp_path.glob("shards/*/file")
    cached.write_bytes(b"damaged")
    assert [batch.to_pylist() for batch in shards.batches(0)] == expected
    put(bucket, {"train/shards/rank-00001.arrow": builds[0]["train/shards/rank-00002.arrow"]})
    with pytest.raises(PackerError, match=r"rank-00001\.arrow: its checksum differs"):
        shards.batches(1)
    put(bucket, {"train/tokens/manifest.json": builds[1]["train/tokens/manifest.json"]})
    with pytest.raises(PackerError, match=f"^{bucket}/train/shards: was made from other tokens"):
        RemoteShards(f"{bucket}/train")
    with pytest.raises(PackerError, match=f"For a build, that is {bucket}/train"):
        RemoteShards(bucket)


def test_a_folder_that_was_copied_up_loads_from_a_store_and_from_the_web(builds, bucket, web):
    put(bucket, builds[0])
    expected = read_shards(laid_out(web.folder, builds[0]) / "train")[2]
    web.before = lambda request: None if request.path.endswith("?sig=1") else 403
    for url in (f"{bucket}/train/", f"{web.url}/train?sig=1"):
        assert [row for batch in RemoteShards(url).batches(2) for row in batch.to_pylist()] == expected


def test_an_older_folder_in_a_store_gives_rows_with_no_sources(bucket):
    put(bucket, contents(RELEASED / "moss"))
    shards = RemoteShards(bucket)
    assert set(shards.sources(shards.batches(0)[0])) == {"unknown"}


@pytest.mark.parametrize("part", ["", "/train"])
def test_uploaded_output_is_not_taken_for_raw_data(part, builds, bucket, tmp_path):
    upload_build(bucket, builds[0])
    with pytest.raises(PackerError, match="holds packer's output, and no raw data"):
        packer.tokenize(bucket + part, out=tmp_path / "out")
