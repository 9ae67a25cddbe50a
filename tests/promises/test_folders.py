"""Folders that the release wrote open whole."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import packer
from tests.promises.record import EXPORTS, FOLDERS, RELEASED, balance_command, queries, read_rows, run, tokenize_command
from tests.promises.support import assert_holds, recorded
from tests.support import contents, labels_of, read_samples, read_shards

each_folder = pytest.mark.parametrize("name", FOLDERS)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def succeeds(command):
    outcome = run(command)
    assert outcome["status"] == 0, outcome
    return outcome["result"]


def samples_in(folder):
    """With a role for each token, where reasoning, calls and replies count as `assistant`."""
    samples = read_samples(folder)
    for sample in samples:
        sizes = np.diff([0, *sample.pop("role_ends")])
        sample["roles"] = np.repeat([3 if role > 5 else role for role in sample["roles"]], sizes).tolist()
    return samples


def rows_in(path):
    files = [path] if path.is_file() else sorted([*path.glob("*.arrow"), *path.glob("*.jsonl")])
    return [row for file in files for row in read_rows(file)]


@each_folder
def test_check_stats_and_inspect_say_what_the_release_said_and_change_nothing(name):
    results = recorded("results")
    for query in queries(name):
        if name == "tools":  # the release compared a packed plan with rows that were over the cap
            results[query]["result"].pop("shuffled_idle_percent", None)
        assert_holds(run(query), results[query], query)
    assert contents(Path(name)) == contents(RELEASED / name)


@each_folder
def test_the_report_shows_every_sample(name):
    assert succeeds(f"report {name}")["samples_shown"] == len(read_samples(RELEASED / name))


@each_folder
@pytest.mark.parametrize("target", EXPORTS)
def test_an_export_holds_every_token(name, target):
    succeeds(f"export {name} --to {target} --out {EXPORTS[target]} --proved-apart")
    rows = read_samples(RELEASED / name) if target == "datasets" else rows_in(RELEASED / name / "shards")
    exported = Counter(token for row in rows_in(Path(EXPORTS[target])) for token in row["input_ids"])
    assert exported == Counter(token for row in rows for token in row["input_ids"])


@pytest.mark.parametrize("target", EXPORTS)
def test_an_export_replaces_the_released_one_with_the_same_rows(target):
    out = Path("exports") / EXPORTS[target]
    succeeds(f"export groups --to {target} --out {out} --proved-apart")
    assert_holds(rows_in(out), rows_in(RELEASED / out))


def test_a_report_replaces_the_released_one():
    succeeds("report moss --out exports/report.html")
    assert Path("exports/report.html").read_bytes() != (RELEASED / "exports/report.html").read_bytes()


@each_folder
def test_balancing_again_keeps_every_sample_with_its_labels_and_fields(name):
    succeeds(balance_command(name))
    assert packer.check(name, max_spread=10_000, max_idle=100)["failures"] == []

    packer.balance(name, dp=3, max_tokens=800)
    samples = read_samples(RELEASED / name)
    rows = [row for shard in read_shards(Path(name)) for row in shard]
    assert sorted(number for row in rows for number in row["sample_ids"]) == list(range(len(samples)))
    for row in rows:
        members = [samples[number] for number in row["sample_ids"]]
        assert row["input_ids"] == [token for sample in members for token in sample["input_ids"]]
        assert row["labels"] == [label for sample in members for label in labels_of(sample)]
        assert name != "groups" or row["reward"] == [sample["reward"] for sample in members]


@each_folder
def test_tokenizing_into_the_released_folder_gives_the_same_ids_masks_and_rejections(name):
    succeeds(tokenize_command(name))
    assert_holds(samples_in(Path(name)), samples_in(RELEASED / name))
    assert_holds(read_rows(Path(name, "rejected.jsonl")), read_rows(RELEASED / name / "rejected.jsonl"))


@each_folder
def test_the_tokenizer_in_a_released_folder_can_tokenize_again(name):
    succeeds(f"{tokenize_command(name)} --tokenizer {name}/tokenizer --out again")
    assert_holds(samples_in(Path("again")), samples_in(RELEASED / name))
