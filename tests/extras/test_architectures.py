"""Packed equals alone, or packer refuses to pack: a model or two of each kind, on each route."""

import shutil
from contextlib import nullcontext

import pytest
import torch

import packer
from tests.extras.architectures import FOR_IMAGES, stand_in_kernels, tiny, tiny_config
from tests.extras.ranks import trainer_for
from tests.promises.record import RELEASED
from tests.support import labels_of, read_samples, rollout, tokenized

APART = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "olmo2", "gpt2", "qwen3_vl"]
APART += ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32"]
WITH_KERNELS = ["lfm2", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"]
WITH_KERNELS += ["bamba", "falcon_h1", "granitemoehybrid", "nemotron_h"]
LEAKING = ["bloom", "mpt", "qwen2_vl", "qwen2_5_vl", "mamba", "falcon_mamba", "rwkv", "xlstm"]
LEAKING += ["jamba", "minimax", "recurrent_gemma", "deepseek_v4"]
RECORDS = [rollout(length) for length in (7, 15, 14)]


def folder_for(config, folder):
    model_folder = shutil.copytree(RELEASED / "tiny", folder / "model")
    config.save_pretrained(model_folder)
    tokenized(folder, RECORDS, tokenizer=model_folder)
    return folder / "packed"


def loss_alone(model, out):
    """The mean over the trained tokens, from tokens/, which has no padding."""
    samples = read_samples(out)
    logits = [model(torch.tensor([sample["input_ids"]]), use_cache=False).logits[0, :-1] for sample in samples]
    targets = [label for sample in samples for label in labels_of(sample)[1:]]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(targets))


def verdict(model, batch, loss_of, expected):
    try:
        is_equal = torch.isclose(loss_of(dict(batch)), expected, rtol=1e-5)
    except ValueError as error:
        assert "can't keep packed sequences apart" in str(error)
        with pytest.raises(packer.PackerError, match="refuses the packed row"):
            packer.assert_samples_apart(model, batch)
        with stand_in_kernels(model):
            return f"{verdict(model, batch, loss_of, expected)} with kernels"
    if is_equal:
        packer.assert_samples_apart(model, batch)
        return "apart"
    with pytest.raises(packer.PackerError, match="does not keep packed samples apart"):
        packer.assert_samples_apart(model, batch)
    return "leaks"


def verdict_of_row(model, inputs, expected):
    return verdict(model, inputs, lambda inputs: model(**inputs).loss, expected)


def verdict_of_export(model, exported, out, expected):
    trainer = trainer_for(model, exported, out)
    (batch,) = trainer.get_train_dataloader()
    # The loss is that of the batch as it is, and the proof gets it as the export says.
    return verdict(model, batch | {"use_cache": False}, lambda _: trainer.compute_loss(model, dict(batch)), expected)


@pytest.mark.parametrize("model_type", APART + WITH_KERNELS)
@pytest.mark.filterwarnings("error:This row holds only one sample")
@torch.no_grad()
def test_a_model_that_gets_packed_rows_keeps_their_samples_apart_on_each_route(model_type, tmp_path):
    out, model = folder_for(tiny_config(model_type), tmp_path), tiny(model_type)
    expected, wanted = loss_alone(model, out), "apart" if model_type in APART else "apart with kernels"
    packer.balance(out, dp=1, max_tokens=64, pad_to=7)  # one sample gets padding, and two get none
    assert verdict_of_row(model, packer.ShardDataset(out)[0].inputs, expected) == wanted
    for target in ("trl", "hf"):
        exported = packer.export(out, to=target, out=tmp_path / f"{target}.parquet")
        assert verdict_of_export(tiny(model_type), exported, tmp_path, expected) == wanted, target
    torch.testing.assert_close(model(**packer.ShardDataset(out, padded=True)[0].inputs).loss, expected)
    with stand_in_kernels(model) if model_type in WITH_KERNELS else nullcontext():
        fitted = packer.ShardDataset(out, model=model)
        torch.testing.assert_close(fitted[0].loss(model), expected)
    assert not fitted.padded


@pytest.mark.parametrize("model_type", LEAKING)
@torch.no_grad()
def test_a_model_that_leaks_is_refused_and_each_way_out_gives_the_loss_of_the_samples_alone(model_type, tmp_path):
    out, model = folder_for(tiny_config(model_type), tmp_path), tiny(model_type)
    expected = loss_alone(model, out)
    packer.balance(out, dp=1, max_tokens=64, pad_to=4)
    assert verdict_of_row(model, packer.ShardDataset(out, proved_apart=True)[0].inputs, expected) == "leaks"

    with pytest.raises(packer.PackerError, match=f"(?s){model_type} models are not known .* pass padded=True"):
        packer.ShardDataset(out)
    torch.testing.assert_close(model(**packer.ShardDataset(out, padded=True)[0].inputs).loss, expected)
    fitted = packer.ShardDataset(out, model=model)
    torch.testing.assert_close(fitted[0].loss(model), expected)
    assert fitted.padded == (model_type not in FOR_IMAGES)

    with pytest.raises(packer.PackerError, match="balance with --batch-size 1 and export --to hf"):
        packer.export(out, to="trl", out=tmp_path / "train.parquet")
    assert_single_samples_give(expected, model, out)


def assert_single_samples_give(expected, model, out):
    packer.balance(out, dp=1, batch_size=1)
    trainer = trainer_for(model, packer.export(out, to="hf", out=out.parent / "train.parquet"), out.parent)
    total = sum(sum(record["loss_mask"]) for record in RECORDS)
    losses = [
        trainer.compute_loss(model, batch) * (batch["labels"] != -100).sum() for batch in trainer.get_train_dataloader()
    ]
    torch.testing.assert_close(sum(losses) / total, expected)


@pytest.mark.parametrize(
    ("model_type", "transformers_version", "torch_version", "upgrade"),
    [
        ("llama", "4.53.0", "2.13.0+cpu", "transformers 4.53.1"),
        ("llama", "4.53.1", "2.13.0+cpu", None),
        ("llama", "4.57.1", "2.4.0+cu121", "torch 2.6"),
        ("llama", "4.57.1", "2.6.0a0+df5bbc0", None),
        ("llama", "5.0.0", "2.4.0+cu121", None),
        ("qwen3_next", "5.10.4", "2.13.0", "transformers 5.20"),
    ],
)
def test_the_loader_refuses_versions_that_leak(
    model_type, transformers_version, torch_version, upgrade, tmp_path, monkeypatch
):
    out = folder_for(tiny_config(model_type), tmp_path)
    packer.balance(out, dp=1, max_tokens=64)
    installed = {"transformers": transformers_version, "torch": torch_version}
    monkeypatch.setattr("packer.train.models.version", installed.get)
    if upgrade:
        with pytest.raises(packer.PackerError, match=f"Upgrade to {upgrade}, or pass model="):
            packer.ShardDataset(out)
        assert "attention_mask" in packer.ShardDataset(out, padded=True)[0].inputs
        installed.update([upgrade.split()])
    assert "position_ids" in packer.ShardDataset(out)[0].inputs


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next", "qwen3_5_text", "bamba", "deepseek_v32"])
@torch.no_grad()
def test_position_ids_alone_leak_so_the_printed_collator_is_needed(model_type, tmp_path):
    out, model = folder_for(tiny_config(model_type), tmp_path), tiny(model_type)
    packer.balance(out, dp=1, max_tokens=64)
    inputs = packer.ShardDataset(out)[0].inputs
    with stand_in_kernels(model), pytest.raises(packer.PackerError, match="2 of the row's 3"):
        packer.assert_samples_apart(model, {name: inputs[name] for name in ("input_ids", "position_ids", "use_cache")})


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next"])
@torch.no_grad()
def test_an_export_of_single_samples_needs_no_kernels(model_type, tmp_path):
    out, model = folder_for(tiny_config(model_type), tmp_path), tiny(model_type)
    assert_single_samples_give(loss_alone(model, out), model, out)


@torch.no_grad()
def test_a_plan_of_single_samples_needs_no_convolution_kernel(tmp_path):
    out, model = folder_for(tiny_config("lfm2"), tmp_path), tiny("lfm2")
    packer.balance(out, dp=1, batch_size=1)
    total = sum(sum(record["loss_mask"]) for record in RECORDS)
    loss = sum(model(**row.inputs, num_items_in_batch=total).loss for row in packer.ShardDataset(out))
    torch.testing.assert_close(loss, loss_alone(model, out))
