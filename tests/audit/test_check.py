"""The gate fails on each kind of damage, also where the manifest was made to agree."""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest

import packer
import packer.audit.check
from packer import arrays
from packer.plan import measures, reading
from packer.store import shards, tokens
from packer.store.manifest import FORMAT_VERSION, checksum, write_manifest
from tests.support import SAMPLES, assistant, chat, cli, rollout, tokenized, user

SHARD = "shards/rank-00001.arrow"


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    del manifest["seal"]
    write_manifest(folder, manifest["kind"], manifest)


def reseal(folder):
    edit_manifest(folder, lambda m: [file.update(checksum=checksum(folder / file["name"])) for file in m["files"]])


def rewrite(path, change):
    table = pa.ipc.open_stream(path.read_bytes()).read_all()
    rows = table.to_pylist()
    change(rows)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(pa.Table.from_pylist(rows, table.schema))
    reseal(path.parent)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def copy_a_rank(out):
    shutil.copy(out / "shards/rank-00000.arrow", out / SHARD)


def train_a_masked_token(rows):
    rows[0]["labels"][1] = rows[0]["input_ids"][1]


def drop_without_the_flag(out):
    def forget(rows):
        row = rows[0]
        size = row["seq_lengths"].pop()
        del row["input_ids"][-size:], row["labels"][-size:]
        number, _ = row["sample_ids"].pop(), row["sources"].pop()
        edit_manifest(out / "shards", lambda m: m["dropped"].update(last=[number]))

    rewrite(out / SHARD, forget)


DAMAGE = {
    "a missing shard": (lambda out: (out / SHARD).unlink(), SHARD, "checksum"),
    "a cut shard": (lambda out: (out / SHARD).write_bytes((out / SHARD).read_bytes()[:-100]), SHARD, "checksum"),
    "a flipped bit": (lambda out: flip_a_bit(out / SHARD), SHARD, "checksum"),
    "a flipped bit in tokens": (lambda out: flip_a_bit(out / "tokens/00000000.arrow"), "00000000.arrow", "checksum"),
    "a copied rank": (copy_a_rank, SHARD, "checksum"),
    "a copied rank, resealed": (lambda out: (copy_a_rank(out), reseal(out / "shards")), SHARD, "every_sample_once"),
    "a stray shard": (
        lambda out: shutil.copy(out / SHARD, out / "shards/rank-00009.arrow"),
        "00009.arrow",
        "listed_files",
    ),
    "a wrong label": (lambda out: rewrite(out / SHARD, train_a_masked_token), SHARD, "rows"),
    "a lost row": (lambda out: rewrite(out / SHARD, list.pop), SHARD, "equal_rows"),
    "a lost sample": (drop_without_the_flag, "shards", "every_sample_once"),
    "a broken cap": (
        lambda out: edit_manifest(out / "shards", lambda m: m["settings"].update(batch_size=7)),
        "0.arrow",
        "caps",
    ),
    "a wrong count": (
        lambda out: rewrite(out / SHARD, lambda rows: rows[0].update(step_trained_tokens=1)),
        "manifest.json",
        "trained_tokens",
    ),
    "a lost index": (lambda out: rewrite(out / SHARD, len), "manifest.json", "format"),
    "a lost record": (
        lambda out: edit_manifest(out / "tokens", lambda m: m["counts"].update(records=999)),
        "manifest.json",
        "records",
    ),
    "a span past the end": (
        lambda out: rewrite(out / "tokens/00000000.arrow", lambda rows: rows[0]["no_loss_spans"].append([5000, 5001])),
        "00000000.arrow",
        "samples",
    ),
    "a shard that is no Arrow": (
        lambda out: ((out / SHARD).write_text("x"), reseal(out / "shards")),
        SHARD,
        "checksum",
    ),
    "other tokens": (lambda out: packer.tokenize(SAMPLES / "chat.jsonl", out=out), "shards", "made_from_tokens"),
    "an edited manifest": (
        lambda out: (out / "tokens/manifest.json").write_text(
            (out / "tokens/manifest.json").read_text().replace("keep", "k")
        ),
        "tokens",
        "finished",
    ),
    "no shards": (lambda out: shutil.rmtree(out / "shards"), "shards", "finished"),
    "a newer format": (
        lambda out: edit_manifest(out / "tokens", lambda m: m.update(format_version=FORMAT_VERSION + 1)),
        "tokens",
        "finished",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_fails_with_its_file_and_rule(name, packed):
    damage, file, rule = DAMAGE[name]
    damage(packed)
    result = packer.check(packed)
    assert not result["ok"]
    assert result["failures"][0]["file"].endswith(file) and result["failures"][0]["rule"] == rule, result["failures"]


def with_column(name, change):
    """A fault in one column of the rows that RowMaker gives."""

    def fault(real, *arguments):
        batch = real(*arguments)
        column = pa.array([change(cell) for cell in batch[name].to_pylist()], batch[name].type)
        return batch.set_column(batch.schema.get_field_index(name), name, column)

    return shards.RowMaker, "rows", fault


def with_list(column, change):
    """A fault in what the writer reads of each sample in one column of tokens/."""

    def fault(real, file, name, line):
        return change(real(file, name, line)) if name == column else real(file, name, line)

    return shards._TokensFile, "list_at", fault


def each_alone(real, folder, field):
    zeros = np.zeros(len(folder), int)
    return real(folder, field)._replace(ids=np.arange(len(folder)), lost=zeros, sources=zeros)


# What holds the piece, its name, a wrong version that is given the real one, and the rule that must fail.
WRONG_WRITERS = {
    "labels that mask nothing": (tokens, "labels_of", lambda real, ids, *rest: ids, "rows"),
    "a lost span": (*with_list("no_loss_spans", lambda spans: spans[:-1]), "rows"),
    "a misread column": (*with_list("input_ids", lambda ids: (np.asarray(ids) - 1).data), "rows"),
    "reversed ids": (*with_column("input_ids", lambda ids: ids[::-1]), "rows"),
    "a trained first token": (*with_column("labels", lambda labels: [7, *labels[1:]]), "rows"),
    "swapped lengths": (*with_column("seq_lengths", lambda lengths: lengths[::-1]), "rows"),
    "swapped fields": (*with_column("reward", lambda rewards: rewards[::-1]), "rows"),
    "another source": (*with_column("sources", lambda names: ["other", *names[1:]]), "rows"),
    "misplaced row ends": (arrays, "sums_of", lambda real, *arguments: real(*arguments)[::-1], "rows"),
    "one trained token too many": (tokens, "trained_counts", lambda real, batch: real(batch) + 1, "trained_tokens"),
    "counts of other steps": (measures, "step_loads", lambda real, *both: real(*both)[::-1], "trained_tokens"),
    "ignored groups": (reading, "_read_groups", each_alone, "groups"),
}


@pytest.mark.parametrize("name", WRONG_WRITERS)
def test_a_fault_in_any_piece_of_the_writer_fails_the_check(name, tmp_path, monkeypatch):
    owner, attribute, fault, rule = WRONG_WRITERS[name]
    out = tmp_path / "packed"
    tokenized(tmp_path, [rollout(6 + n, reward=n, prompt=n % 12) for n in range(24)], keep=["reward", "prompt"])
    real = getattr(owner, attribute)
    # Wherever it was imported, and for the check too: a check that shared the piece would agree with it.
    modules = [module for module_name, module in sys.modules.items() if module_name.startswith("packer.")]
    for holder in [owner, *modules]:
        if getattr(holder, attribute, None) is real:
            monkeypatch.setattr(holder, attribute, lambda *arguments: fault(real, *arguments))
    packer.balance(out, dp=2, batch_size=4, group_by="prompt")
    failures = packer.check(out)["failures"]  # the search for warnings may stumble on the piece too
    assert {failure["rule"] for failure in failures if "/shards" in failure["file"]} == {rule}


def weigh_the_last_tokens(rows):
    for row in rows:
        row.update(weighted_spans=[[len(row["input_ids"]) - 2, len(row["input_ids"])]], span_weights=[0.5])


def set_last(column, value):
    return lambda rows: rows[0].update({column: [*rows[0][column][:-1], value]})


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda rows: rows[0]["loss_weights"].sort(), "rows"),
        (lambda rows: rows[0].update(step_weight=rows[0]["step_weight"] + 0.5), "trained_tokens"),
        *((set_last(column, 1), "rows") for column in ("input_ids", "labels", "loss_weights", "true_lengths")),
    ],
)
def test_wrong_weights_or_padding_fail_the_check(change, rule, tmp_path):
    out = tmp_path / "packed"
    tokenized(tmp_path, [rollout(6 + n % 2) for n in range(8)])
    rewrite(out / "tokens/00000000.arrow", weigh_the_last_tokens)
    packer.balance(out, dp=2, batch_size=2, pad_to=4)
    assert packer.check(out)["ok"]
    rewrite(out / SHARD, change)
    assert packer.check(out)["failures"][0]["rule"] == rule


def test_intact_but_uneven_shards_fail_with_no_flags(tmp_path):
    tokenized(tmp_path, [rollout(length) for length in (10, 10, 10, 200)])
    packer.balance(tmp_path / "packed", dp=2, batch_size=2)
    errors = cli("check", status=1, cwd=tmp_path).stderr
    assert "packed/shards: [max_spread] the spread is 190 tokens" in errors and "[max_idle]" in errors
    assert "passed" in cli("check", "--max-spread", 190, "--max-idle", 83, cwd=tmp_path).stdout


def test_the_manifests_figures_are_not_trusted(packed):
    edit_manifest(packed / "shards", lambda m: m["counts"].update(spread=10**9))
    assert packer.check(packed)["spread"] <= 1


def test_parted_groups_fail(tmp_path):
    tokenized(tmp_path, [rollout(10, g=n % 2) for n in range(16)], keep=["g"])
    packer.balance(tmp_path / "packed", dp=2)
    edit_manifest(tmp_path / "packed/shards", lambda m: m["settings"].update(group_by="g"))
    assert [failure["rule"] for failure in packer.check(tmp_path / "packed")["failures"]] == ["groups"]


def test_limits_on_rejected_records_and_trained_tokens_with_a_markdown_summary(tmp_path):
    tokenized(tmp_path, [chat(user("Q"), assistant("A"))] * 3 + [chat(user("Q"))])
    packer.balance(tmp_path / "packed", dp=1)
    assert packer.check(tmp_path / "packed", max_rejected=25, min_trained=1)["ok"]
    (tmp_path / "job.md").write_text("earlier step\n")
    cli("check", "--max-rejected", 24, "--min-trained", 50, "--markdown", "job.md", status=1, cwd=tmp_path)
    page = (tmp_path / "job.md").read_text()
    assert page.startswith("earlier step\n### packer check\n\n```text\npacked: FAILED")
    assert "25.00% of records are rejected" in page and "[min_trained]" in page and "spread          0 of" in page
