"""Which models get packed rows. tests/extras/test_architectures.py holds it against the models themselves."""

import json
import shutil

import pytest

import packer
from packer import PackerError
from packer.store.download import RemoteShards
from packer.store.manifest import read_manifest, write_manifest
from tests.promises.record import RELEASED
from tests.store.remote.support import put
from tests.support import cli, contents, rollout, tokenized

PACKED = ["trl", "hf", "megatron"]
UNKNOWN = "no config.json that tells whether your model keeps them apart"


def balanced(config, folder):
    model = shutil.copytree(RELEASED / "tiny", folder / "model")
    if config:
        (model / "config.json").write_text(json.dumps(config))
    tokenized(folder, [rollout(5), rollout(7)], tokenizer=model)
    packer.balance(folder / "packed", dp=1, batch_size=2)
    return folder / "packed"


def export(out, target="trl", **options):
    return packer.export(out, to=target, out=out.parent / "train.parquet", **options)


@pytest.fixture(autouse=True)
def versions(monkeypatch):
    installed = {"transformers": "5.27.0"}
    monkeypatch.setattr("packer.train.models.version", installed.get)
    return installed


@pytest.mark.parametrize(
    ("config", "refused"),
    [
        ({"model_type": "llama"}, []),
        ({"model_type": "falcon", "alibi": False}, []),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, []),
        ({"model_type": "qwen3_next", "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128}, ["megatron"]),
        ({"model_type": "falcon", "alibi": True}, PACKED),
        ({"model_type": "bloom"}, PACKED),
        ({"model_type": "qwen2_vl"}, PACKED),
        ({"model_type": "qwen2_5_vl", "text_config": {"model_type": "qwen2_5_vl_text"}}, PACKED),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, PACKED),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, PACKED),
        ({"model_type": "of_next_year"}, PACKED),
    ],
)
def test_only_a_model_that_is_known_to_keep_samples_apart_gets_packed_rows(config, refused, tmp_path):
    out = balanced(config, tmp_path)
    for target in refused:
        with pytest.raises(PackerError, match=f"{config['model_type']} models are not known to keep them apart"):
            export(out, target)
        assert not (tmp_path / "train.parquet").exists()
    for target in PACKED:
        assert export(out, target, proved_apart=target in refused)["warnings"] == []
    packer.balance(out, dp=1, batch_size=1)
    assert [export(out, target)["rows"] for target in PACKED] == [2, 2, 2]


def test_the_version_that_the_model_needs_is_demanded_and_printed(versions, tmp_path):
    out = balanced({"model_type": "gpt_oss"}, tmp_path)
    versions["transformers"] = "5.20.0"
    with pytest.raises(PackerError, match=r"under transformers 5\.20\.0\. .*\nUpgrade to transformers 5\.27, or"):
        export(out)
    versions["transformers"] = "5.27.0.dev0"
    assert "Train with transformers 5.27 or later." in export(out)["advice"]


def test_the_trainers_own_environment_must_have_the_transformers_that_takes_the_settings(versions, tmp_path):
    versions["transformers"] = "4.47.0"
    assert "Train with transformers 5.2 or later." in export(balanced({"model_type": "llama"}, tmp_path))["advice"]


def test_shards_that_were_copied_alone_still_know_their_model(tmp_path):
    shutil.copytree(balanced({"model_type": "bloom"}, tmp_path) / "shards", tmp_path / "copy" / "shards")
    with pytest.raises(PackerError, match="bloom models"):
        export(tmp_path / "copy")


def test_older_shards_learn_their_model_from_the_tokenizer(tmp_path):
    out = balanced({"model_type": "bloom"}, tmp_path)
    older = {key: value for key, value in read_manifest(out / "shards").items() if key != "architecture"}
    write_manifest(out / "shards", "shards", older | {"format_version": 2})
    with pytest.raises(PackerError, match="bloom models"):
        export(out)
    put(url := f"memory://{tmp_path.name}", contents(out))
    assert RemoteShards(url).architecture().model_type == "bloom"


@pytest.mark.parametrize("config", [None, {"hidden_size": 8}])
def test_a_folder_that_names_no_model_does_not_pass_for_safe(config, tmp_path):
    for out in balanced(config, tmp_path), shutil.copytree(RELEASED / "moss", tmp_path / "format 1"):
        for target in (*PACKED, "axolotl", "llamafactory"):
            with pytest.raises(PackerError, match=UNKNOWN):
                packer.export(out, to=target, out=tmp_path / "refused.parquet")
        assert export(out, proved_apart=True)["rows"]


def test_the_flag_that_the_command_names_lets_the_export_through(tmp_path):
    command = ["export", balanced({"model_type": "new"}, tmp_path), "--to", "trl", "--out", tmp_path / "x.parquet"]
    assert "pass --proved-apart." in cli(*command, status=1).stderr
    assert "Wrote 1 row" in cli(*command, "--proved-apart").stdout
