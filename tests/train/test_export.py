"""What each export holds. tests/extras runs them in their trainers."""

import math
import shutil

import pyarrow.parquet as pq
import pytest

import packer
from packer import PackerError
from tests.mix.support import built, chats
from tests.support import (
    cli,
    contents,
    labels_of,
    read_jsonl,
    read_samples,
    read_shards,
    rollout,
    tokenized,
)
from tests.train.test_models import balanced


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr("packer.plan.writing.BATCH_TOKENS", 400)
    tokenized(tmp_path, [rollout(4 + n * 5 % 23, reward=n / 2 if n else math.inf) for n in range(70)], keep=["reward"])
    packer.balance(tmp_path / "packed", dp=3, max_tokens=50)
    return tmp_path / "packed"


@pytest.mark.parametrize("target", ["trl", "hf", "axolotl", "megatron"])
def test_row_i_is_rank_i_mod_dps_next_row(target, out, tmp_path):
    packer.export(out, to=target, out=tmp_path / "train.parquet")
    rows, shards, samples = pq.read_table(tmp_path / "train.parquet").to_pylist(), read_shards(out), read_samples(out)
    assert len(rows) == sum(map(len, shards))
    for index, row in enumerate(rows):
        planned = shards[index % 3][index // 3]
        lengths, masks = (
            planned["seq_lengths"],
            [[label != -100 for label in labels_of(samples[n])] for n in planned["sample_ids"]],
        )
        own = {
            "trl": {"labels": planned["labels"], "seq_lengths": lengths},
            "hf": {"labels": planned["labels"], "position_ids": [n for length in lengths for n in range(length)]},
            "megatron": {
                "seq_start_id": [sum(lengths[:n]) for n in range(len(lengths))],
                "loss_mask": [int(on) for mask in masks for on in [*mask[1:], 0]],
            },
        }
        own["axolotl"] = own["hf"]
        others = {"sources": ["data.jsonl"] * len(lengths), "reward": planned["reward"]}
        assert row == {"input_ids": planned["input_ids"], **own[target], **others}


def test_llamafactory_gets_the_rows_with_their_samples_numbered_and_padded_to_its_multiple(out, tmp_path):
    import datasets

    exported = packer.export(out, to="llamafactory", out=tmp_path / "rows")
    planned = [row for same_place in zip(*read_shards(out), strict=True) for row in same_place]
    assert exported["rows"] == len(planned)
    for row, own in zip(datasets.load_from_disk(tmp_path / "rows"), planned, strict=True):
        lengths, zeros = own["seq_lengths"], [0] * (-len(own["input_ids"]) % 8)
        assert row == {
            "input_ids": own["input_ids"] + zeros,
            "labels": own["labels"] + [-100] * len(zeros),
            "position_ids": [position for length in lengths for position in range(length)] + zeros,
            "attention_mask": [number for number, length in enumerate(lengths, 1) for _ in range(length)] + zeros,
        }


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral"},
        {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "llava", "text_config": {"model_type": "llama"}},
    ],
)
def test_llamafactory_gets_no_packed_rows_that_its_mask_would_get_wrong(config, tmp_path):
    out = balanced(config, tmp_path)
    with pytest.raises(PackerError, match=r"(?s)full attention in every layer.*--to datasets.*--proved-apart"):
        packer.export(out, to="llamafactory", out=tmp_path / "rows")
    assert packer.export(out, to="llamafactory", out=tmp_path / "rows", proved_apart=True)["rows"] == 1


def test_axolotl_is_refused_the_rest_of_a_run(out, tmp_path):
    packer.balance(out, dp=2, from_step=1)
    with pytest.raises(PackerError, match="axolotl would skip"):
        packer.export(out, to="axolotl", out=tmp_path / "train.parquet")


def test_weights_are_refused_by_every_export_but_the_one_that_the_refusal_names(tmp_path):
    built(tmp_path, {"a": {"data": chats(3), "weight": 0.5}}, validation=0, balance={"dp": 1, "pad_to": 8})
    out, samples = tmp_path / "out/train", read_samples(tmp_path / "out/train")
    for target in ("trl", "hf", "megatron", "axolotl", "llamafactory", "datasets"):
        with pytest.raises(PackerError, match=r"(?s)has loss weights.*--to jsonl"):
            packer.export(out, to=target, out=tmp_path / "train.parquet")
    assert packer.export(out, to="jsonl", out=tmp_path / "lines")["rows"] == 3
    for line in read_jsonl(tmp_path / "lines/rank-00000.jsonl"):
        weights = [0.5 * (label != -100) for label in labels_of(samples[line["sample_id"]])]
        assert line["loss_weights"] == weights + [0] * (-len(weights) % 8) and "labels" not in line


def test_a_kept_field_keeps_its_name_beside_the_sources(tmp_path):
    tokenized(tmp_path, [rollout(5, sources=7)], keep=["sources"])
    packer.balance(tmp_path / "packed", dp=1)
    packer.export(tmp_path / "packed", to="trl", out=tmp_path / "train.parquet")
    (row,) = pq.read_table(tmp_path / "train.parquet").to_pylist()
    assert (row["sources"], row["sources_"]) == ([7], ["data.jsonl"])


@pytest.mark.parametrize("target", ["trl", "hf", "megatron", "axolotl", "llamafactory", "jsonl"])
def test_no_export_takes_rows_with_shared_prefixes(target, out, tmp_path):
    out = shutil.copytree(out, tmp_path / "shared")
    packer.balance(out, dp=2, share_prefixes=True)
    with pytest.raises(PackerError, match="share prefixes"):
        packer.export(out, to=target, out=tmp_path / "train.parquet")


def test_datasets_has_one_sample_a_row_and_says_that_the_balance_is_lost(out, tmp_path):
    import datasets

    assert (
        "the masks carry over, and the balance does not"
        in cli("export", out, "--to", "datasets", "--out", tmp_path / "d").stdout
    )
    assert datasets.load_from_disk(tmp_path / "d").to_list() == [
        {
            "input_ids": s["input_ids"],
            "attention_mask": [1] * len(s["input_ids"]),
            "labels": labels_of(s),
            "reward": s["reward"],
        }
        for s in read_samples(out)
    ]


def test_jsonl_has_one_file_a_rank_and_one_sample_a_line(out, tmp_path):
    packer.export(out, to="jsonl", out=tmp_path / "lines")
    samples = read_samples(out)
    for rank, shard in enumerate(read_shards(out)):
        assert read_jsonl(tmp_path / "lines" / f"rank-{rank:05}.jsonl") == [
            {"input_ids": samples[n]["input_ids"], "labels": labels_of(samples[n]), "reward": samples[n]["reward"]}
            | {"sample_id": n, "source": "data.jsonl", "step": row["step"], "row": index}
            for index, row in enumerate(shard)
            for n in row["sample_ids"]
        ]
    packer.balance(out, dp=2)
    packer.export(out, to="jsonl", out=tmp_path / "lines")
    assert sorted(contents(tmp_path / "lines")) == ["manifest.json", "rank-00000.jsonl", "rank-00001.jsonl"]


def test_a_varying_number_of_rows_a_step_is_refused(out, tmp_path):
    packer.balance(out, dp=2, batch_size=4, max_tokens=30)
    with pytest.raises(PackerError, match=r"(?s)a step has from \d to \d rows.*ShardDataset"):
        packer.export(out, to="trl", out=tmp_path / "train.parquet")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.jsonl", "packed"]


def test_a_validation_part_may_have_any_steps_but_its_samples_are_kept_apart_too(out, tmp_path):
    build = tmp_path / "build"
    packer.balance(shutil.copytree(out, build / "train"), dp=2, batch_size=1)
    packer.balance(shutil.copytree(out, build / "validation"), dp=2, batch_size=4, max_tokens=30)
    assert "DataCollatorWithFlattening" in packer.export(build, to="hf", out=tmp_path / "hf")["advice"][-1]
    assert "  neat_packing: true\n" in cli("export", build, "--to", "llamafactory", "--out", tmp_path / "rows").stdout


@pytest.mark.parametrize("target", ["trl", "datasets", "jsonl"])
@pytest.mark.parametrize(
    "place", ["data.jsonl", "packed", "packed/tokens", "none/../data.jsonl", "none/../packed/tokens"]
)
def test_only_an_earlier_export_is_replaced(target, place, out, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(PackerError, match="is in the way"):
        packer.export(out, to=target, out=tmp_path / place)
    assert contents(tmp_path) == before
    packer.export(out, to=target, out=tmp_path / "own")
    before = contents(tmp_path)
    packer.export(out, to=target, out=tmp_path / "own")
    assert contents(tmp_path) == before


def test_damaged_or_stale_shards_are_not_exported(out, tmp_path):
    with (out / "shards/rank-00002.arrow").open("ab") as file:
        file.write(b"x")
    with pytest.raises(PackerError, match="checksum"):
        packer.export(out, to="trl", out=tmp_path / "train.parquet")
    tokenized(tmp_path, [rollout(5)])
    with pytest.raises(PackerError, match=r"(?s)other tokens.*packer balance .* --dp 3 --max-tokens 50`"):
        packer.export(out, to="trl", out=tmp_path / "train.parquet")


def test_an_export_that_the_user_changed_is_not_replaced(out, tmp_path):
    packer.export(out, to="trl", out=tmp_path / "train.parquet")
    pq.write_table(pq.read_table(tmp_path / "train.parquet").slice(0, 1), tmp_path / "train.parquet")
    packer.export(out, to="jsonl", out=tmp_path / "lines")
    (tmp_path / "lines" / "rank-00000.jsonl").write_text("mine")
    for target, name in (("trl", "train.parquet"), ("jsonl", "lines")):
        with pytest.raises(PackerError, match="is in the way"):
            packer.export(out, to=target, out=tmp_path / name)


@pytest.mark.parametrize("target", ["trl", "hf", "megatron"])
def test_the_settings_cover_the_planned_steps_of_a_long_run_once(target, out, tmp_path):
    def exported_settings(**flags):
        packer.balance(out, max_tokens=50, epochs=3, **flags)
        exported = packer.export(out, to=target, out=tmp_path / "train.parquet")
        rows = [row for same_place in zip(*read_shards(out), strict=True) for row in same_place]
        assert pq.read_table(tmp_path / "train.parquet")["input_ids"].to_pylist() == [row["input_ids"] for row in rows]
        return next(iter(exported["settings"].values())), rows

    whole, rows = exported_settings(dp=3)
    rest, rows_left = exported_settings(dp=2, from_step=5)
    if target == "megatron":
        assert whole["train_iters"] * whole["global_batch_size"] == len(rows)
        assert rest["train_iters"] * rest["global_batch_size"] == len(rows_left)
    else:
        assert (
            whole["num_train_epochs"] == whole["per_device_eval_batch_size"] == 1
            and rest["gradient_accumulation_steps"] == 1
        )
        assert (rest["max_steps"], rest["ignore_data_skip"]) == (rows_left[-1]["step"] + 1, True)


def test_preference_lines_lose_the_padding_and_follow_a_long_run(tmp_path):
    pairs = [{"prompt": f"Ask {n}", "chosen": "yes " * (n + 1), "rejected": "no"} for n in range(9)]
    tokenized(tmp_path, pairs, task="dpo")

    def exported(**flags):
        packer.balance(tmp_path / "packed", **{"dp": 2, "batch_size": 4, "epochs": 2} | flags)
        result = packer.export(tmp_path / "packed", to="trl", out=tmp_path / "train.parquet")
        return sorted(map(str, pq.read_table(tmp_path / "train.parquet").to_pylist())), result["settings"]["DPOConfig"]

    lines, settings = exported()
    assert len(lines) == 18 and settings["num_train_epochs"] == 1
    assert exported(pad_to=16)[0] == lines
    for earlier in {}, {"drop_last": True, "max_tokens": 200}:
        exported(**earlier)
        with pytest.raises(PackerError, match="continues a plan whose steps DPOTrainer does not keep"):
            exported(drop_last=True, from_step=1)
    assert len(exported(drop_last=True)[0]) == 16
    lines, settings = exported(drop_last=True, from_step=1)
    assert len(lines) == 12 and settings["max_steps"] == 4
