"""An output folder may come from anyone: no name in it leads outside it, and no code in it is run."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import packer
from packer import PackerError
from packer.store.manifest import checksum, fingerprint
from tests.promises.record import RELEASED, run
from tests.support import contents

TOKENIZE = "tokenize groups.jsonl --out groups --tokenizer tiny --workers 1"
READERS = ["check groups", "stats groups", "inspect groups --rank 0 --step 0", "inspect groups --line 1"]
READERS += ["report groups", "export groups --to trl --out t.parquet --proved-apart"]
COMMANDS = [*READERS, "balance groups --dp 2", TOKENIZE]


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    """Beside the output folder `groups` lies a folder of the user's. No test may change it."""
    for name in ("groups", "tiny"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    shutil.copy(RELEASED / "groups.jsonl", tmp_path)
    for name in ("notes", "new/tokens/notes", "saved/notes", "tokenize/new/notes", "balance/new/notes"):
        write(tmp_path / "outside" / name, "mine")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path / "outside")
    yield tmp_path / "outside"
    assert contents(tmp_path / "outside") == before


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def reseal(path, **changes):
    content = json.loads(Path(path).read_bytes()) | changes
    del content["seal"]
    write(path, json.dumps({**content, "seal": fingerprint(content)}))


def refusal(command):
    outcome = run(command)
    assert outcome["status"] == 1, (command, outcome)
    return json.dumps(outcome["result"])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_stopped_run_moves_only_packers_names_into_place(command):
    for name in ("train.py", "train/notes"):
        write(f"groups/{name}", "mine")
        write(f"groups/.packer-work/ready/new/{name}", "theirs")
    assert run(command)["status"] == 0
    assert {Path("groups", name).read_text() for name in ("train.py", "train/notes")} == {"mine"}


def test_what_a_release_was_moving_into_place_is_moved():
    expected = run("stats groups")
    write("groups/.packer-work/journal.json", json.dumps({"job": "tokenize", "names": ["tokens"]}))
    write("groups/.packer-work/balance/new/shards/half", "of a run that was killed earlier")
    Path("groups/.packer-work/tokenize/new").mkdir(parents=True)
    Path("groups/tokens").rename("groups/.packer-work/tokenize/new/tokens")
    assert run("stats groups") == expected and expected["status"] == 0
    assert not Path("groups/shards/half").exists()


def test_a_stopped_export_moves_only_that_export_into_place():
    write(".t.parquet.packer-work/ready/new/groups.jsonl", "theirs")
    assert run("export groups --to trl --out t.parquet --proved-apart")["status"] == 0
    assert Path("groups.jsonl").read_bytes() == (RELEASED / "groups.jsonl").read_bytes()


@pytest.mark.parametrize("has_stopped", [False, True])
@pytest.mark.parametrize(
    "name",
    ["", "lock", "claim", "JOB"] + [f"JOB/{name}" for name in ("new", "new/tokens", "saved", "saved/a", "old-tokens")],
)
def test_a_link_in_the_work_folder_is_refused_and_removing_it_helps(name, has_stopped, outside):
    link = Path("groups/.packer-work", name.replace("JOB", "ready" if has_stopped else "tokenize"))
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(outside / "absent" if name == "lock" else outside)
    if has_stopped and name:
        Path("groups/.packer-work/ready/new").mkdir(parents=True, exist_ok=True)
        assert "is a link" in refusal("stats groups")
    assert "is a link" in refusal(TOKENIZE)
    link.unlink()
    assert run(TOKENIZE)["status"] == 0


@pytest.mark.parametrize("link", ["tokens", "train"])
def test_a_stopped_run_moves_no_file_through_a_link(link, outside):
    ready = Path("groups/.packer-work/ready")
    (ready / "new").mkdir(parents=True)
    Path("groups/tokens").rename(ready / "old-tokens")
    write(ready / "old-tokens/notes", "theirs")
    if link == "train":
        write(ready / "new/train/rejected.jsonl", "theirs")
    Path("groups", link).symlink_to(outside)
    assert "is a link" in refusal("check groups")


@pytest.mark.parametrize("name", [str(path.relative_to(RELEASED)) for path in sorted(RELEASED.glob("groups/**/*"))])
def test_no_part_of_the_output_is_read_or_replaced_through_a_link(name, tmp_path):
    moved = tmp_path / "moved" / "part"
    moved.parent.mkdir()
    Path(name).rename(moved)
    Path(name).symlink_to(moved)
    before = contents(moved.parent)
    for command in ("check groups", "report groups"):
        assert f"{name}: is a link" in refusal(command) or "follows no link" in refusal(command)
    shutil.copytree("groups", "copy")  # as `cp -rL` does
    assert packer.check("copy")["ok"]
    for command in COMMANDS:
        run(command)
    assert contents(moved.parent) == before


@pytest.mark.parametrize("name", ["tokens/manifest.json", "shards/rank-00000.arrow", ".packer-work/ready/new"])
def test_a_pipe_is_refused_and_not_waited_for(name):
    path = Path("groups", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    assert "is neither a file nor a folder" in refusal("check groups")


@pytest.mark.parametrize("folder", ["tokens", "shards", "tokenizer"])
@pytest.mark.parametrize("name", ["../../outside/notes", "OUTSIDE", "..", ""])
def test_a_manifest_lists_no_file_outside_its_folder(folder, name, outside):
    name = name.replace("OUTSIDE", str(outside / "notes"))
    reseal(f"groups/{folder}/manifest.json", files=[{"name": name, "checksum": checksum(outside / "notes")}])
    assert "lists a file outside its folder" in refusal("check groups")
    assert "is in the way" in refusal("balance groups --dp 2" if folder == "shards" else TOKENIZE)


def test_a_saved_chunk_cannot_name_another_file(outside):
    def interrupt(*_):
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        packer.tokenize("groups.jsonl", out="groups", tokenizer="tiny", progress=interrupt)
    (report,) = Path("groups").glob(".packer-work/tokenize/saved/*.json")
    reseal(report, name=str(outside / "notes"))
    assert packer.tokenize("groups.jsonl", out="groups", tokenizer="tiny")["chunks_reused"] == 1
    assert b"mine" not in contents(Path("groups")).values()


def test_code_that_a_tokenizer_folder_names_is_not_run(outside):
    folder = Path("groups/tokenizer")
    write(folder / "own.py", f"open({str(outside / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write(folder / "tokenizer_config.json", json.dumps(config))
    files = [{"name": path.name, "checksum": checksum(path)} for path in folder.iterdir() if path.stem != "manifest"]
    reseal(folder / "manifest.json", files=files)
    manifest = json.loads((folder / "manifest.json").read_bytes())
    del manifest["seal"]
    reseal("groups/tokens/manifest.json", tokenizer_fingerprint=fingerprint(manifest))
    for command in READERS:
        assert run(command)["status"] == 0, command
    assert "--trust-remote-code" in refusal("tokenize groups.jsonl --tokenizer groups/tokenizer")


@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://bucket", "https://example.invalid/x", "simplecache::s3://b/x"])
def test_a_url_is_no_output_folder(url, tmp_path):
    before = set(tmp_path.rglob("*"))
    for command in (f"{TOKENIZE} --out", "report groups --out", "balance --dp 2"):
        outcome = run(f"{command} {url}")
        assert outcome["status"] == 2 and f"{url} looks like a URL" in outcome["result"]["error"], (command, outcome)
    with pytest.raises(PackerError, match="looks like a URL"):
        packer.tokenize("groups.jsonl", out=Path(url), tokenizer="tiny")
    assert set(tmp_path.rglob("*")) == before
