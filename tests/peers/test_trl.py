"""The oldest TRL that the docs name trains from `--to trl` with the printed settings. tests/extras has the newest."""

import pytest

from tests.peers.rig import LEARNING_RATE, printed_settings, train
from tests.support import cli

SCRIPT = """
import warnings

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

import packer

config = SFTConfig(
    output_dir="run", use_cpu=True, bf16=False, save_strategy="no", report_to="none",
    optim="sgd", learning_rate={rate}, lr_scheduler_type="constant", max_grad_norm=0,
{settings})
data = load_dataset("parquet", data_files="train.parquet", split="train")
trainer = SFTTrainer("model", config, train_dataset=data)
with warnings.catch_warnings():
    warnings.filterwarnings("error", module="__main__")  # such as that the proof found nothing to check
    {proof}
trainer.train()
"""
PROOF = 'packer.assert_samples_apart(trainer.model, next(iter(trainer.get_train_dataloader())) | {"use_cache": False})'


def trained(folder, settings, proof=PROOF):
    (folder / "script.py").write_text(SCRIPT.format(rate=LEARNING_RATE, settings=settings, proof=proof))
    return train(folder, "script")


def printed(folder, *flags):
    cli("balance", "--dp", 1, "--max-tokens", 256, *flags, cwd=folder)
    return printed_settings(folder, "SFTConfig", "trl", "train.parquet")


@pytest.mark.parametrize("flags", [[], ["--pad-to", 16, "--epochs", 2]])
def test_it_sees_the_planned_rows_and_learns_as_from_each_sample_alone(flags, folder):
    run = trained(folder, printed(folder, *flags))
    run.assert_ran_the_plan()
    run.assert_equals_each_sample_alone()


def test_without_padding_free_the_samples_see_each_other(folder):
    run = trained(folder, printed(folder).replace("padding_free=True,\n", ""), proof="pass")
    run.assert_trained_each_sample_once()
    losses, _ = run.alone()
    assert abs(run.losses()[0] - losses[0]) > 0.01
