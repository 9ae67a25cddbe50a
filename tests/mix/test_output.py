"""The two parts as folders, the cache, and faults on the way."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

import packer
from packer import PackerError
from packer.cli import output
from packer.cli.app import app
from packer.mix import write
from packer.mix.cache import fetch, store
from packer.read import chunks
from packer.store import staging
from packer.store.manifest import read_manifest, write_manifest
from packer.tokenizing import chunk
from tests.mix.support import built, chats, write_recipe
from tests.support import SAMPLES, assistant, chat, contents, user, write_jsonl

SOURCES = {"a": {"data": chats(30), "share": 0.5, "repeat": 2}, "b": {"data": chats(90, 1), "share": 0.5}}
KEYS = {"validation": 0.2, "drop": ["near_duplicate"], "balance": {"dp": 2, "max_tokens": 1024}}


def reused(result):
    return [name for name, source in result["sources"].items() if source["reused"]]


def test_the_sample_recipe_builds_with_no_warning_and_every_command_works_on_its_parts(tmp_path):
    out = tmp_path / "out"
    command = ["build", str(SAMPLES / "recipe.yaml"), "--out", str(out), "--workers", "1"]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 0 and "warning" not in done.stderr
    assert "moss limits the size" in done.stdout and " 40.0% " in done.stdout and "contaminated" in done.stdout
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout) == packer.build(command[1], out=out)

    for part in (out / "train", out / "validation"):
        assert packer.stats(part)["samples"] == read_manifest(part / "tokens")["counts"]["samples"]
        assert packer.inspect(part, rank=1, step=0)["samples"]
        assert packer.report(part, out=part / "report.html")["samples_shown"]
        assert packer.export(part, to="hf", out=part / "hf.parquet")["rows"]
        assert packer.balance(part, dp=2, max_tokens=4096) and packer.check(part)["ok"]
    assert [entry["reason"] for entry in packer.inspect(out / "train", line="chat.jsonl:37")["rejected"]] == [
        "contaminated"
    ]

    assert not packer.build(command[1], out=out, workers=1)["up_to_date"]
    assert (out / "train/report.html").exists() and read_manifest(out / "train/shards")["settings"]["dp"] == 4


def test_the_bytes_depend_on_no_place_no_cache_and_no_number_of_workers(tmp_path, cache, monkeypatch):
    built(tmp_path / "here", SOURCES, **KEYS)
    expected = contents(tmp_path / "here/out")
    assert not [name for name, data in expected.items() if str(tmp_path.parent).encode() in data]
    manifest = json.loads(expected["train/tokens/manifest.json"])
    assert manifest["recipe"]["sources"]["a"] == {"path": "a.jsonl", "share": 0.5, "repeat": 2}
    assert manifest["sources"]["a"]["fingerprint"] != manifest["sources"]["b"]["fingerprint"]

    assert reused(built(tmp_path / "there", SOURCES, **KEYS)) == ["a", "b"]
    assert contents(tmp_path / "there/out") == expected

    shutil.rmtree(cache)
    monkeypatch.chdir(tmp_path / "there")
    packer.build("recipe.yaml", workers=2)
    assert contents(tmp_path / "there/packed") == expected


def test_only_a_source_whose_content_or_settings_changed_is_tokenized_again(tmp_path):
    a, b = chats(10), chats(10, 1)
    assert reused(built(tmp_path, {"a": a, "b": b})) == []
    shared = {"a": {"data": a, "share": 0.2, "limit": 9}, "b": {"data": b, "share": 0.8, "repeat": 2}}
    assert reused(built(tmp_path, shared, seed=3, drop="near_duplicate", balance={"dp": 2})) == ["a", "b"]
    assert reused(built(tmp_path, {"c": chats(5, 2), "a": a, "renamed": {"path": "b.jsonl"}})) == ["a", "renamed"]
    assert reused(built(tmp_path, {"a": a, "b": {"data": b, "system": "Hi."}})) == ["a"]
    assert reused(built(tmp_path, {"a": a, "b": b}, max_length=1000)) == []

    before = (tmp_path / "a.jsonl").stat()
    write_jsonl(tmp_path / "a.jsonl", a[::-1])
    os.utime(tmp_path / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and the same time
    assert reused(built(tmp_path, {"a": {}, "b": b}, max_length=1000)) == ["b"]


def test_other_shares_judge_nothing_again(tmp_path, monkeypatch):
    keys = {"drop": "near_duplicate", "validation": 0.2, "decontaminate": "test.jsonl"}
    write_jsonl(tmp_path / "test.jsonl", chats(1))
    built(tmp_path, {"a": {"data": chats(20), "share": 0.5}, "b": {"data": chats(20, 1), "share": 0.5}}, **keys)
    for slow in ("records.near_duplicates", "records.held_out", "contamination.TestQuestions"):
        monkeypatch.setattr(f"packer.mix.{slow}", None)
    result = built(tmp_path, {"a": {"share": 0.2}, "b": {"share": 0.8}}, **keys)
    assert not result["up_to_date"] and result["sources"]["a"]["share"] < 0.3


def test_other_shares_write_only_the_files_of_tokens_that_change_or_are_damaged(tmp_path, monkeypatch):
    built(tmp_path, SOURCES, **KEYS)
    changed = SOURCES | {"b": SOURCES["b"] | {"share": 0.3}}
    built(tmp_path / "fresh", changed, **KEYS)
    (tmp_path / "out/validation/tokens/00000000.arrow").write_bytes(b"x")
    written, samples_of = [], write._samples_of
    monkeypatch.setattr(write, "_samples_of", lambda *task: written.append(task[0].source.name) or samples_of(*task))
    built(tmp_path, changed, **KEYS)
    assert written == ["b", "a"] and contents(tmp_path / "out") == contents(tmp_path / "fresh/out")


@pytest.mark.exhaustive
def test_no_cached_judgement_outlives_what_it_read(tmp_path, monkeypatch):
    """Each recipe differs from an earlier one in one thing that near duplicates or the split depend on."""
    text = " ".join(f"word{number}" for number in range(60))
    alike = [chat(user(text), assistant("Go on. " * 30)), chat(user(f"{text} {text[:40]}"), assistant("Go on. " * 9))]
    alike.append(chat(user(f"{text} too"), assistant("Go on. " * 8)))
    a, b = ([it | {"group": n // 2} for n, it in enumerate(its)] for its in (alike + chats(19), chats(20, 1)))
    keys = {"drop": ["near_duplicate"], "validation": 0.3, "keep": ["group"]}
    recipes = [
        ({"a": a, "b": b}, {}),
        ({"b": b, "a": a}, {}),
        ({"a": a[::-1], "b": b}, {}),
        ({"a": a, "b": b}, {"drop": ["repetition", "near_duplicate"]}),
        ({"a": a, "b": b}, {"balance": {"group_by": "group"}}),
        ({"a": a, "b": b}, {"validation": 0.5}),
        ({"a": a, "b": b}, {"validation": {"share": 0.3, "seed": 1}}),
    ]
    for sources, change in recipes:
        built(tmp_path / "cached", sources, **keys | change)
        with monkeypatch.context() as patch:
            patch.setattr("packer.mix.cache.array", lambda question, scratch, compute: compute())
            shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
            built(tmp_path / "fresh", sources, **keys | change)
        assert contents(tmp_path / "cached/out") == contents(tmp_path / "fresh/out"), change


def test_a_rebuild_writes_nothing_unless_the_input_or_the_output_changed(tmp_path):
    sources = {"a": chats(20), "b": chats(20)}
    keys = {"decontaminate": "test.jsonl", "drop": "duplicate", "validation": 0.3}
    write_jsonl(tmp_path / "test.jsonl", [{"question": "Is this asked in the data?"}])
    built(tmp_path, sources, **keys)
    out, expected = tmp_path / "out", contents(tmp_path / "out")
    inodes = {path: path.stat().st_ino for path in out.rglob("*")}
    assert built(tmp_path, sources, **keys)["up_to_date"]
    assert {path: path.stat().st_ino for path in out.rglob("*")} == inodes

    for damage in (
        lambda: (out / "train/shards/rank-00000.arrow").write_bytes(b"x"),
        lambda: (out / "validation/rejected.jsonl").unlink(),
        lambda: shutil.rmtree(out / "validation"),
    ):
        damage()
        assert not built(tmp_path, sources, **keys)["up_to_date"] and contents(out) == expected

    assert built(tmp_path, dict(reversed(sources.items())), **keys)["sources"]["a"]["dropped"] == {"duplicate": 20}
    write_jsonl(tmp_path / "test.jsonl", chats(1))
    result = built(tmp_path, sources, **keys)
    assert result["sources"]["a"]["dropped"] == {"contaminated": 1} and reused(result) == ["a", "b"]


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, cache):
    built(tmp_path / "first", SOURCES, **KEYS)
    for path in set(cache.glob("*/*")) - set(cache.glob("*/*.json*")):
        path.write_bytes(path.read_bytes()[:-9] + b"\1" * 9)
    assert reused(built(tmp_path / "second", SOURCES, **KEYS)) == []
    assert reused(built(tmp_path / "third", SOURCES, **KEYS)) == ["a", "b"]
    shutil.rmtree(cache)
    cache.write_text("in the way")
    built(tmp_path / "fourth", SOURCES, **KEYS)
    cache.unlink()
    assert contents(tmp_path / "first/out") == contents(tmp_path / "second/out") == contents(tmp_path / "fourth/out")


def test_a_build_needs_nothing_more_of_the_cache_once_it_has_a_source(tmp_path, cache):
    built(tmp_path, SOURCES, **KEYS)

    def clear(doing, _):
        shutil.rmtree(cache, ignore_errors=True)

    assert reused(packer.build(tmp_path / "recipe.yaml", out=tmp_path / "again", workers=1, progress=clear)) == [
        "a",
        "b",
    ]
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


def entry(folder, data):
    folder.mkdir()
    (folder / "data").write_bytes(data)
    return folder


def test_the_cache_keeps_to_its_size_and_loses_first_what_was_used_longest_ago(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE_GB", "0.000035")
    for time, key in enumerate("abc"):
        store(key, entry(tmp_path / key, bytes(10_000)), {})
        os.utime(cache / key, (time, time))
    assert fetch("a", tmp_path / "used")
    store("d", entry(tmp_path / "d", bytes(10_000)), {})
    store("e", entry(tmp_path / "e", bytes(40_000)), {})
    assert sorted(path.name for path in cache.iterdir()) == ["a", "c", "d"]


def test_builds_that_share_a_small_cache_get_an_entry_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKER_CACHE_GB", "0.000025")

    def use(number):
        key, folder = "abc"[number % 7 % 3], tmp_path / str(number)
        if not (is_hit := fetch(key, folder) is not None):
            store(key, entry(folder, key.encode() * 10_000), {})
        assert (folder / "data").read_bytes() == key.encode() * 10_000
        return is_hit

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(use, range(200))) == {True, False}


def test_a_stopped_build_leaves_earlier_output_whole_and_resumes(tmp_path, monkeypatch):
    built(tmp_path, {"a": chats(5)})
    before = contents(tmp_path / "out")
    (tmp_path / "b").mkdir()
    for number in range(4):
        write_jsonl(tmp_path / "b" / f"{number}.jsonl", chats(5, number + 1))
    recipe, done, samples_of = write_recipe(tmp_path, {"a": chats(5), "b": {"path": "b"}}), [], chunk.samples_of
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(chunk, "samples_of", lambda *task: done.append(1) or samples_of(*task))

    for stage in ("tokenizing b: 10 records", "checking train"):

        def stop(doing, _, stage=stage):
            if doing == stage:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            packer.build(recipe, out=tmp_path / "out", workers=1, progress=stop)
        assert {name: data for name, data in contents(tmp_path / "out").items() if "-work" not in name} == before
    assert packer.build(recipe, out=tmp_path / "out", workers=1)["train"]["samples"] == 25
    assert len(done) == 4 and sorted(path.name for path in (tmp_path / "out").iterdir()) == ["train"]


@pytest.mark.parametrize("renames", [0, 3, 8, 15])
def test_a_build_that_dies_while_it_publishes_never_shows_parts_of_two_builds(renames, tmp_path, monkeypatch):
    built(tmp_path / "new", SOURCES, **KEYS, seed=1)
    built(tmp_path, SOURCES, **KEYS)
    left = iter(range(renames))

    def dying(rename):
        def perhaps(path, target):
            if next(left, None) is None:
                raise SystemExit
            return rename(path, target)

        return perhaps

    swap_in = staging.Stage._swap_in

    def swap_in_and_die(stage):
        with monkeypatch.context() as patch:
            if stage.root.name == "out":
                patch.setattr(Path, "rename", dying(Path.rename))
                patch.setattr(Path, "replace", dying(Path.replace))
            swap_in(stage)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(staging.Stage, "_swap_in", swap_in_and_die)
        built(tmp_path, SOURCES, **KEYS, seed=1)
    assert packer.stats(tmp_path / "out/validation")["samples"]
    assert contents(tmp_path / "out") == contents(tmp_path / "new/out")


def test_a_first_build_that_dies_while_it_publishes_is_exported_with_both_parts(tmp_path):
    built(tmp_path, SOURCES, **KEYS)
    (new := tmp_path / "out/.packer-work/ready/new").mkdir(parents=True)
    (tmp_path / "out/validation").rename(new / "validation")
    packer.export(tmp_path / "out", to="jsonl", out=tmp_path / "lines")
    assert sorted(path.name for path in (tmp_path / "lines").iterdir()) == ["manifest.json", "train", "validation"]


def test_a_validation_part_goes_when_the_recipe_no_longer_has_one(tmp_path):
    built(tmp_path, SOURCES, **KEYS)
    built(tmp_path, SOURCES)
    assert not (tmp_path / "out/validation").exists()
    built(tmp_path, SOURCES, **KEYS)
    (tmp_path / "out/validation/tokens/notes.txt").write_text("mine")
    built(tmp_path, SOURCES)
    assert contents(tmp_path / "out/validation") == {"tokens/notes.txt": b"mine"}
    assert built(tmp_path, SOURCES, seed=1)["ok"]


@pytest.mark.parametrize("name", ["train", "train/shards/mine.txt", "train/rejected.jsonl"])
def test_a_file_of_the_users_is_never_replaced(name, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(PackerError, match="is in the way"):
        built(tmp_path, SOURCES)
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_a_folder_never_holds_both_a_build_and_the_output_of_tokenize(tmp_path):
    out, data = tmp_path / "out", write_jsonl(tmp_path / "data.jsonl", chats(4))
    packer.tokenize(data, out=out / "train")  # the first release allowed this beside the next
    packer.tokenize(data, out=out)
    with pytest.raises(PackerError, match="holds the output of `packer tokenize`"):
        built(tmp_path, {"a": chats(4)})
    shutil.rmtree(out / "tokens")
    assert built(tmp_path, {"a": chats(4)})["ok"]
    with pytest.raises(PackerError, match="holds the parts of a build"):
        packer.tokenize(data, out=out)
    shutil.rmtree(out / "train")
    assert packer.tokenize(data, out=out)["kept"] == 4


def test_a_second_build_into_the_same_folder_is_refused(tmp_path):
    with staging.staging(tmp_path / "out", "build"), pytest.raises(PackerError, match="another packer run"):
        built(tmp_path, SOURCES)


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        ("records", lambda manifest: manifest["files"][1].update(copy=0)),
        ("copies", lambda manifest: manifest["files"][1].update(copy=2)),
        ("copies", lambda manifest: manifest["files"][1].update(source="b")),
        ("sources", lambda manifest: manifest["sources"]["a"].update(trained_tokens=1)),
    ],
)
def test_check_finds_a_mixture_that_is_not_what_its_manifest_says(rule, edit, tmp_path):
    built(tmp_path, SOURCES)
    manifest = read_manifest(tmp_path / "out/train/tokens")
    edit(manifest)
    write_manifest(tmp_path / "out/train/tokens", "tokens", manifest)
    assert rule in [failure["rule"] for failure in packer.check(tmp_path / "out/train")["failures"]]


def test_progress_is_plain_lines_when_piped(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "SECONDS_A_LINE", 0)
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path, {"a": chats(5)})
    lines = CliRunner().invoke(app, ["build", "recipe.yaml"]).stderr.splitlines()
    assert lines[0] == "tokenizing a: 5 records (100%)" and lines[-1] == "checking train"
    assert "\n5 records (100%)\n" in CliRunner().invoke(app, ["tokenize", "a.jsonl", "--out", "a"]).stderr


def test_the_plan_of_a_resumed_run_is_replaced_only_by_a_recipe_that_resumes_it(tmp_path):
    sources, train = {"a": chats(40)}, tmp_path / "out/train"
    built(tmp_path, sources, balance={"dp": 2, "batch_size": 2})
    packer.balance(train, dp=4, batch_size=1, from_step=3)
    resumed = contents(tmp_path / "out")
    with pytest.raises(PackerError, match="holds the rest of a run, from step 3"):
        built(tmp_path, sources, balance={"dp": 2, "batch_size": 2})
    assert contents(tmp_path / "out") == resumed

    built(tmp_path, sources, balance={"dp": 4, "from_step": 3})
    assert (train / "shards/rank-00003.arrow").read_bytes() == resumed["train/shards/rank-00003.arrow"]
    shutil.rmtree(train / "shards")
    assert built(tmp_path, sources)["train"]["samples"] == 40
