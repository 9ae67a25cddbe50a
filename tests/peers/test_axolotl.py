"""axolotl trains from `--to axolotl` and `--to datasets` with the printed settings."""

import pytest

from tests.peers.rig import LEARNING_RATE, TrainerFailed, build, printed_settings, tokenize, train

# What a user chooses, and packer does not print.
CHOICES = f"""
base_model: model
output_dir: run
optimizer: sgd
learning_rate: {LEARNING_RATE}
lr_scheduler: constant
warmup_steps: 0
max_grad_norm: 1.0e+9
bf16: false
save_strategy: "no"
dataset_num_proc: 1
"""
PADDED = "num_epochs: 1\nmicro_batch_size: 2\ngradient_accumulation_steps: 2\n"
PACKED = "num_epochs: 1\nmicro_batch_size: 1\nsample_packing: true\nattn_implementation: sdpa\n"
EVALUATING = "eval_strategy: epoch\n"
TWO_RANKS = "ddp_backend: gloo\n"


def trained(folder, settings, ranks=1):
    (folder / "config.yml").write_text(CHOICES + settings)
    module = "axolotl.cli.train" if ranks == 1 else "tests.peers.axolotl_on_cpu"
    return train(folder, module, "config.yml", ranks=ranks)


def test_each_of_two_ranks_sees_its_planned_rows_and_learns_as_from_each_sample_alone(folder):
    build(folder)
    run = trained(folder, printed_settings(folder, "axolotl", "axolotl", "rows") + EVALUATING + TWO_RANKS, ranks=2)
    run.assert_ran_the_plan()
    run.assert_equals_each_sample_alone()
    run.assert_evaluated_the_validation_part()


@pytest.fixture
def printed(folder):
    return printed_settings(folder, "axolotl", "datasets", "tokenized")


def test_it_learns_as_from_each_sample_alone(folder):
    build(folder)
    run = trained(folder, printed_settings(folder, "axolotl", "datasets", "tokenized") + PADDED + EVALUATING)
    run.assert_evaluated_the_validation_part()
    run.assert_trained_each_sample_once()
    run.assert_equals_each_sample_alone()


def test_its_own_packing_keeps_the_samples_apart(folder, printed):
    run = trained(folder, printed + PACKED)
    assert max(map(len, run.rows())) > 1
    run.assert_trained_each_sample_once()
    run.assert_equals_each_sample_alone()


def test_it_fails_on_the_folder_that_has_the_kept_fields(folder, printed):
    with pytest.raises(TrainerFailed, match="collators"):
        trained(folder, printed.replace("/without-kept", "") + PACKED)


def test_the_settings_of_a_new_export_pass_by_its_cache_of_the_old_one(folder, printed):
    trained(folder, printed + PADDED)
    tokenize(folder, 9)
    again = printed_settings(folder, "axolotl", "datasets", "tokenized")
    trained(folder, again + PADDED).assert_trained_each_sample_once()
