"""LLaMA-Factory trains from `--to llamafactory` and `--to datasets` with the printed settings."""

import pytest
import torch
from llamafactory.data.collator import prepare_4d_attention_mask
from transformers import AutoConfig, AutoModelForCausalLM

from packer.train.export import FULL_ATTENTION
from tests.peers.rig import LEARNING_RATE, TrainerFailed, build, printed_settings, train

# What a user chooses, and packer does not print.
CHOICES = f"""
model_name_or_path: model
output_dir: run
stage: sft
do_train: true
finetuning_type: full
optim: sgd
learning_rate: {LEARNING_RATE}
lr_scheduler_type: constant
max_grad_norm: 0
save_strategy: "no"
report_to: none
"""
PADDED = "num_train_epochs: 1\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 2\n"
EVALUATING = "do_eval: true\n"
TWO_RANKS = "use_cpu: true\nddp_backend: gloo\n"


def trained(folder, settings, ranks=1):
    (folder / "config.yaml").write_text(CHOICES + settings)
    return train(folder, "llamafactory.cli", "train", "config.yaml", ranks=ranks)


def printed(folder, to):
    return printed_settings(folder, "LLaMA-Factory", to, "tokenized")


def test_each_of_two_ranks_sees_its_planned_rows_and_learns_as_from_each_sample_alone(folder):
    build(folder)
    run = trained(folder, printed(folder, "llamafactory") + EVALUATING + TWO_RANKS, ranks=2)
    run.assert_ran_the_plan()
    run.assert_equals_each_sample_alone()
    run.assert_evaluated_the_validation_part()


@pytest.mark.parametrize("model_type", [*FULL_ATTENTION, "mistral"])
@torch.no_grad()
def test_its_mask_is_right_for_the_models_that_get_packed_rows_and_undoes_a_sliding_window(model_type):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16, "pad_token_id": 0}
    sizes |= {"sliding_window": 2} if model_type == "mistral" else {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, initializer_range=0.3, **sizes)).eval()
    ids, positions = torch.arange(1, 11)[None], torch.arange(5).repeat(2)[None]
    mask = prepare_4d_attention_mask(torch.tensor([[1] * 5 + [2] * 5]), torch.float32)
    packed = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    alone = model(ids.view(2, 5)).logits.view(packed.shape)
    assert torch.allclose(packed, alone, atol=1e-4) == (model_type in FULL_ATTENTION)


def test_it_learns_as_from_each_sample_alone(folder):
    build(folder)
    run = trained(folder, printed(folder, "datasets") + PADDED + EVALUATING)
    run.assert_trained_each_sample_once()
    run.assert_equals_each_sample_alone()
    run.assert_evaluated_the_validation_part()


def test_it_fails_on_the_folder_that_has_the_kept_fields(folder):
    with pytest.raises(TrainerFailed, match="collator"):
        trained(folder, printed(folder, "datasets").replace("/without-kept", "") + PADDED)
