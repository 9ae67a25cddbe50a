"""Folders, globs, links, splits, the hub, and input that changes."""

import json
import os
import pickle
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import xxhash

import packer
from packer import PackerError
from packer.read import chunks
from packer.read.files import Source
from packer.read.portions import Reading
from tests.read.files.support import parquet, read, read_records, written
from tests.support import assistant, chat, contents, user, write_jsonl

CARD = """---
license: mit
configs:
- config_name: main
  default: true
  data_files:
  - split: train
    path: [main/a.jsonl, main/b*]
  - split: holdout
    path: main/c.jsonl
- config_name: 2024
  data_dir: old
---
# Chats
"""
CARD_FILES = ["main/a.jsonl", "main/b1.jsonl", "main/c.jsonl", "old/train.jsonl", "old/test.jsonl"]


def folder_of(root, names):
    """Each file holds its own name."""
    for name in names:
        written(root / name, json.dumps({"file": name}))
    return root


def files_read(*data, **options):
    values, warnings = read(*data, **options)
    return [value["file"] for value in values], warnings


def test_data_beside_earlier_output_is_read_and_the_output_is_not(tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    path = write_jsonl(tmp_path / "data/a/x.jsonl", [chat(user("Q"), assistant("A")), {}])
    packer.tokenize(path, out=tmp_path / "data/a", skip_invalid=True)
    for data in (tmp_path / "data", tmp_path / "data/a", f"{tmp_path}/data/**/*.json*", f"{tmp_path}/data/**"):
        assert read(data) == ([chat(user("Q"), assistant("A")), {}], "")
    assert packer.tokenize(tmp_path / "data", out=tmp_path / "data/a", skip_invalid=True)["records"] == 2


def test_an_export_is_not_read_back_and_a_folder_called_shards_is(tmp_path):
    (tmp_path / "shards").mkdir()
    write_jsonl(tmp_path / "shards/x.jsonl", [chat(user("Q"), assistant("A"))] * 2)
    packer.tokenize(tmp_path, out=tmp_path)
    assert len(read(tmp_path)[0]) == 2
    packer.tokenize(tmp_path, out=(out := tmp_path / "out"))
    packer.balance(out, dp=1)
    packer.export(out, to="trl", out=out / "a.parquet")
    packer.export(out, to="jsonl", out=out / "lines")
    assert len(read(tmp_path)[0]) == len(read(f"{tmp_path}/**/*.[jp]*")[0]) == 2


@pytest.mark.parametrize("again", ["in/a.jsonl", "in/../in/a.jsonl", "in", "in/*.jsonl", "soft.jsonl", "hard.jsonl"])
def test_a_file_named_twice_is_read_once_with_a_warning(again, tmp_path):
    path = folder_of(tmp_path / "in", ["a.jsonl"]) / "a.jsonl"
    (tmp_path / "soft.jsonl").symlink_to(path)
    if again == "hard.jsonl":
        (tmp_path / again).hardlink_to(path)
    files, warnings = files_read(path, f"{tmp_path}/{again}")
    assert files == ["a.jsonl"] and "named twice was read once" in warnings


@pytest.mark.parametrize("pattern", ["in", "in/**", "in/**/*.jsonl", "in/**/*"])
def test_loops_of_links_end_and_other_links_are_followed(pattern, tmp_path):
    root = folder_of(tmp_path, ["in/a.jsonl", "in/b/b.jsonl", "far/c.jsonl", "beside.jsonl"]) / "in"
    for link, target in {"b/back": root, "b/self": root / "b", "b/up": tmp_path, "c": tmp_path / "far"}.items():
        (root / link).symlink_to(target)
    assert files_read(f"{tmp_path}/{pattern}")[0] == ["in/a.jsonl", "in/b/b.jsonl", "far/c.jsonl"]


def test_a_link_to_nowhere_is_an_error(tmp_path):
    (folder_of(tmp_path, ["a.jsonl"]) / "b.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(PackerError, match=r"b\.jsonl: No such file"):
        read(tmp_path)


def test_a_spreadsheet_beside_other_data_is_read_if_it_has_a_known_column(tmp_path):
    folder_of(tmp_path, ["a.jsonl"])
    for name, text in {"a.csv": "file,prompt\ncopy,Q", "b.csv": "file,prompt\nb,Q", "c.csv": "file,loss\nc,1"}.items():
        written(tmp_path / name, text)
    files, warnings = files_read(tmp_path)
    assert files == ["a.jsonl", "b"] and "skipped 2 files" in warnings


CHANGES = {
    "shrinks": lambda path: os.truncate(path, path.stat().st_size // 2),
    "is cut inside a record": lambda path: os.truncate(path, path.stat().st_size - 9),
    "grows": lambda path: path.write_text(path.read_text() * 2),
    "is rewritten": lambda path: path.write_text(path.read_text().replace("A", "B")),
    "is removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("changed", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_input_that_changes_during_the_run_is_an_error(change, changed, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [chat(user("Q"), assistant("A"))] * 2) for n in range(4)]
    os.utime(paths[changed], (0, 0))

    def progress(records, _):
        if records == 2:
            CHANGES[change](paths[changed])

    with pytest.raises(PackerError, match=rf"{changed}\.jsonl: the file changed"):
        packer.tokenize(paths, out=tmp_path / "out", workers=1, progress=progress)
    assert not (tmp_path / "out/tokens").exists()


def test_a_worker_reads_the_bytes_that_the_driver_saw_or_is_sent_them(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "x" * 5000}])
    (local,), (remote,) = (chunks.read_chunks([Source.local(str(path))], Reading(), sees) for sees in (True, False))
    assert local[1:] == remote[1:] and len(pickle.dumps(local)) < 1000
    path.write_text(path.read_text().replace("x", "y"))
    with pytest.raises(PackerError, match="the file changed"):
        list(chunks.records_of(local))
    path.unlink()
    assert next(chunks.records_of(pickle.loads(pickle.dumps(remote)))).value == {"a": "x" * 5000}


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["train.jsonl"], ["test.jsonl", "dev.jsonl"]),
        (["chats.jsonl", "contest.jsonl"], ["gsm8k_test.jsonl"]),
        (["sft_data.jsonl"], ["test.jsonl"]),
        (["split=train/part-0.json"], ["split=test/part-0.json"]),
        (["train/0.json", "train/1.json"], ["test/0.json"]),
        (["train_test_split/Train-1.jsonl"], ["train_test_split/Test-1.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl"]),
    ],
)
def test_a_folder_a_glob_and_the_hub_give_one_split(train, others, tmp_path, hub):
    root = folder_of(tmp_path / "in", train + others)
    hub |= contents(root)
    for data in (root, f"{root}/**/*.json*", "team/chats"):
        files, warnings = files_read(data)
        assert files == train and "only the train split was read" in warnings
        assert files_read(data, split="test") == (others[:1], "")


def test_a_file_beside_the_splits_is_not_taken_for_training_data(tmp_path):
    assert files_read(folder_of(tmp_path, ["all.jsonl", "train.jsonl"]))[0] == ["all.jsonl", "train.jsonl"]
    with pytest.raises(PackerError, match=r"all\.jsonl is in none of them.*\nPass --split train"):
        read(folder_of(tmp_path, ["test.jsonl"]))
    files, warnings = files_read(tmp_path, split="train")
    assert files == ["train.jsonl"] and "skipped 1 file (such as all.jsonl) of no split" in warnings


def test_unfinished_parts_and_copies_in_another_format_are_not_read(tmp_path, hub):
    root = folder_of(tmp_path / "in", ["_a.jsonl", "_temporary/0/part-1.json", "part-0.json"])
    written(root / "part-0.parquet", parquet([{"file": "copy"}]))
    hub |= contents(root)
    for data in (root, f"{root}/*", "team/chats"):
        files, warnings = files_read(data)
        assert files == ["_a.jsonl", "part-0.json"] and "skipped 2 files" in warnings
    assert files_read(root / "_temporary")[0] == ["_temporary/0/part-1.json"]
    with pytest.raises(PackerError, match="Delta table"):
        read(folder_of(root, ["_delta_log/0.json"]))


def test_a_glob_reads_files_of_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, ["part-0", "part-1", "other"]))
    assert [record.source for record in read_records("part-*")[0]] == ["part-0", "part-1"]
    with pytest.raises(PackerError, match=r"^none\*: no such file"):
        read("none*")


def test_a_test_file_never_passes_for_training_data_by_its_folder(tmp_path):
    names = ["one/train_data/test.jsonl", "one/train_data/train.jsonl", "two/test/a.jsonl", "two/train/b.jsonl"]
    files, warnings = files_read(folder_of(tmp_path, names) / "one")
    assert files == names[1:2] and "not test" in warnings
    assert files_read(tmp_path / "one", split="test") == (names[:1], "")
    assert files_read(f"{tmp_path}/two/*/*.jsonl")[0] == names[3:]


def test_with_no_train_split_the_user_picks(tmp_path):
    names = ["data/test_sft-00000-of-00001.jsonl", "data/train_sft-00000-of-00001.jsonl"]
    with pytest.raises(PackerError, match=r"no train split, only test_sft, train_sft.\nPick one with --split"):
        read(folder_of(tmp_path, names))
    assert files_read(tmp_path, split="train_sft") == (names[1:], "")
    with pytest.raises(PackerError, match="named only files"):
        read(tmp_path / names[0], split="train")


def test_the_advice_to_pick_another_split_of_a_zip_file_works(tmp_path):
    with zipfile.ZipFile(tmp_path / "chats.zip", "w") as archive:
        for name in ("en/train", "en/test", "zh/test"):
            archive.writestr(f"{name}.jsonl", json.dumps({"text": name}))
    values, warnings = read(tmp_path / "chats.zip")
    assert values == [{"text": "en/train"}] and "pass --split" in warnings
    assert read(tmp_path / "chats.zip", split="test")[0] == [{"text": "en/test"}, {"text": "zh/test"}]
    assert read(tmp_path / "chats.zip", split="test", subset="zh")[0] == [{"text": "zh/test"}]


def test_a_card_declares_the_subsets_and_splits(tmp_path):
    root = folder_of(tmp_path / "chats", [*CARD_FILES, "added.jsonl"])
    written(root / "README.md", CARD)
    for named in (root, tmp_path):
        files, warnings = files_read(named)
        assert files == CARD_FILES[:2] and "not 2024" in warnings and "not holdout" in warnings
        assert "(such as added.jsonl) that README.md does not list" in warnings
    assert files_read(root, subset="main", split="holdout")[0] == ["main/c.jsonl"]
    assert files_read(root, subset="2024")[0] == ["old/train.jsonl"]
    written(root / "README.md", CARD.replace("default: true", ""))
    with pytest.raises(PackerError, match=r"only main, 2024.\nPick one with --subset"):
        read(root)


def test_a_download_that_broke_off_is_an_error(tmp_path):
    written(tmp_path / "README.md", "---\nconfigs:\n- data_files: data/*\n---\n")
    with pytest.raises(PackerError, match="no data file matches"):
        read(tmp_path)
    with pytest.raises(PackerError, match="only 1 of the 3 files"):
        read(folder_of(tmp_path, ["data/train-00001-of-00003.jsonl"]))
    with pytest.raises(PackerError, match="only 1 of the 3 files"):
        read(tmp_path / "data")
    assert len(read(f"{tmp_path}/data/*")[0]) == 1


def test_a_saved_data_set_gives_one_split_with_its_rows_numbered_on(tmp_path):
    import datasets

    rows = {split: [{"file": f"{split} {n}"} for n in range(4)] for split in ("train", "test")}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows[split]) for split in rows})
    saved.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    written(tmp_path / "train/cache-1.arrow", next(tmp_path.glob("test/*.arrow")).read_bytes())
    values, warnings = read(tmp_path)
    assert values == rows["train"] and "not test" in warnings
    assert read(tmp_path, split="test") == read(tmp_path / "test") == (rows["test"], "")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of the data set team/chats, served on loopback."""
    from huggingface_hub import constants

    files, commit = {}, "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            # `siblings` is cut short for a large repository, and the tree comes in pages.
            info = {"id": "team/chats", "sha": commit, "siblings": [{"rfilename": name} for name in list(files)[:1]]}
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            is_first_page = "/tree/" in path and "cursor" not in self.path
            pages = {f"/datasets/team/chats/resolve/{commit}/{name}": body for name, body in files.items()}
            pages["/api/datasets/team/chats"] = json.dumps(info).encode()
            page = tree[:1] if is_first_page else tree[1:]
            pages[f"/api/datasets/team/chats/tree/{commit}"] = json.dumps(page).encode()
            body = pages.get(path, b"")
            self.send_response(200 if body else 404)
            if is_first_page:
                self.send_header("Link", f'<{endpoint}{path}?cursor=1>; rel="next"')
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", xxhash.xxh3_128_hexdigest(body))
            self.send_header("Content-Length", str(len(body)))
            if not body:
                self.send_header("X-Error-Code", "GatedRepo" if "gated" in path else "RepoNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Before 1.0, this module has a copy of its own.
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield files
        server.shutdown()


def test_a_data_set_on_the_hub_keeps_every_value(hub):
    rows = [{"call": {"n": "42", "day": "2024-01-02", "limit": None}}, {"call": {"n": 42, "scale": 1}}]
    hub["train.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows).encode()
    hub |= {"test.jsonl": b'{"file": "test"}', "scores.csv": b"a,b\n1,2", ".gitattributes": b"*"}
    values, warnings = read("team/chats")
    assert repr(values) == repr(rows) and "not test" in warnings and "scores.csv" in warnings
    assert files_read("team/chats", split="test")[0] == ["test"]


def test_the_advice_to_pick_a_split_holds_for_a_zip_file_on_the_hub(hub, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for split in ("train", "test"):
            archive.writestr(f"{split}.jsonl", json.dumps({"file": split}))
    hub["all.zip"] = (tmp_path / "all.zip").read_bytes()
    files, warnings = files_read("team/chats")
    assert files == ["train"] and "pass --split" in warnings
    assert files_read("team/chats", split="test") == (["test"], "")


def test_offline_the_cache_gives_the_same_records_or_an_error(hub, tmp_path, monkeypatch):
    hub |= contents(folder_of(tmp_path / "in", ["a.jsonl", "b.jsonl", "test.jsonl"]))
    expected = read("team/chats")
    hub.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read("team/chats") == expected
    next(tmp_path.glob("hub/*/snapshots/*/b.jsonl")).unlink()
    with pytest.raises(PackerError, match=r"^team/chats: "):
        read("team/chats")


def test_offline_what_another_tool_downloaded_is_read(hub, tmp_path, monkeypatch):
    cached = tmp_path / "hub/datasets--team--chats"
    written(cached / "refs/main", "a" * 40)
    folder_of(cached / "snapshots" / ("a" * 40), ["data/train.jsonl", "data/test.jsonl"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert files_read("team/chats")[0] == ["data/train.jsonl"]


def test_a_card_on_the_hub_is_followed(hub):
    hub |= {name: parquet([{"file": name}]) for name in CARD_FILES} | {"README.md": CARD.encode()}
    assert files_read("team/chats")[0] == CARD_FILES[:2]
    assert files_read("team/chats", subset="2024", split="test") == (["old/test.jsonl"], "")


@pytest.mark.parametrize(
    ("name", "words"), [("team/other", "neither on this disk nor on the hub"), ("team/gated", "licence")]
)
def test_a_data_set_out_of_reach_says_why(name, words, hub):
    with pytest.raises(PackerError, match=words):
        read(name)
