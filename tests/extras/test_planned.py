"""packer.trainers on two real ranks, against one process that runs each sample alone, and against TRL's own."""

import copy
import json
import re
import shutil
import subprocess
import sys
from functools import partial

import fsspec
import pytest
import torch
import transformers
import trl
import yaml

import packer
import packer.trainers
from packer.train.trainers import settings
from tests.extras.launch import launch
from tests.extras.planned_ranks import (
    OTHER_LOSSES,
    SAVED_STEP,
    TASKS,
    TINY,
    WEIGHTS,
    Alone,
    arguments,
    new_model,
    outcome,
    planned_steps,
    train_rank,
    trainer_for,
)
from tests.real_tokenizers import load
from tests.support import assistant, chat, moss, tokenized, user, write_jsonl

COUNTS = {"short": 10, "long": 11}  # an odd number is left for training


def records(task, source, count):
    for n in range(count):
        prompt = f"{source} {n}? " + "so " * (n * 3 % 4)
        good, bad = f"{n} yes" + " and" * (n % 3 + 4 * (source == "long")), "no" * (1 + n * 5 % 7)
        if task == "dpo":
            yield {"prompt": prompt, "chosen": good, "rejected": bad}
        elif task == "kto":
            yield chat(user(prompt), assistant(good if n % 3 else bad), label=bool(n % 3))
        else:
            yield chat(user(prompt), assistant(good))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """For each task, a build with weights whose ranks have unequal rows, and a folder that TRL can train on too."""
    folder = tmp_path_factory.mktemp("planned")
    for task in ("sft", "dpo", "kto"):
        files = [
            write_jsonl(folder / f"{task}-{source}.jsonl", records(task, source, COUNTS[source])) for source in WEIGHTS
        ]
        sources = {name: {"path": f"{task}-{name}.jsonl", "weight": weight} for name, weight in WEIGHTS.items()}
        size = 2 if task == "dpo" else 1
        balance = {"dp": 2, "batch_size": 4 * size, "max_tokens": 120 * size, "pad_to": 2, "epochs": 2}
        recipe = {"tokenizer": str(TINY), "task": task, "sources": sources, "validation": 0.3, "balance": balance}
        (folder / f"{task}.yaml").write_text(yaml.safe_dump(recipe | {"check": {"max_idle": 100}}))
        packer.build(folder / f"{task}.yaml", out=folder / task)
        steps = planned_steps(folder / task / "train").values()
        assert any(len(turns) > 1 and len(first) != len(second) for turns in steps for first, second in turns)
        packer.tokenize(files, out=folder / f"unweighted-{task}", task=task, tokenizer=TINY)
        packer.balance(folder / f"unweighted-{task}", dp=2, batch_size=3 * size, drop_last=True)
    return folder


@pytest.fixture(scope="module")
def outcomes(data):
    exports = {}
    for name in OTHER_LOSSES:
        to = "trl-reward" if name == "RewardTrainer" else "trl"
        folder = data / f"unweighted-{TASKS[name]}"
        exports[name] = packer.export(folder, to=to, out=data / f"{name}.parquet", proved_apart=True)
    launch(train_rank, data, exports)
    first, second = (torch.load(data / f"rank-{rank}.pt") for rank in (0, 1))
    for key in first:
        torch.testing.assert_close(first[key]["end"], second[key]["end"], atol=0, rtol=0)
    return first


def assert_same_weights(found, expected):
    assert max((found["end"][name] - start).abs().max() for name, start in found["start"].items()) > 1e-3
    torch.testing.assert_close(found["end"], expected, atol=2e-5, rtol=1e-4)


def losses_in(log, prefix=""):
    names = [name for name in log if name.startswith(f"{prefix}loss")]
    return {name.removeprefix(prefix): torch.as_tensor(log[name]).item() for name in names}


def test_each_trainer_learns_and_logs_as_from_single_samples(data, outcomes, subtests):
    """One test, since each worker of a parallel run would launch the ranks again."""
    for name, task in TASKS.items():
        steps = planned_steps(data / task / "train")
        for variant in ("plain", "lora", "leaks"):
            with subtests.test(f"{name}, {variant}"):
                found = outcomes[name, variant]
                assert found["padded"] == (variant == "leaks")
                alone = Alone(name, variant, found["start"])
                logs = alone.train(steps.values())
                assert_same_weights(found, alone.model.state_dict())
                for log, expected in zip([log for log in found["logs"] if "loss" in log], logs, strict=True):
                    assert losses_in(log) == pytest.approx(losses_in(expected), abs=1e-4)
                if variant == "plain":
                    check_evaluation(found["logs"], alone, data / task)
        with subtests.test(f"{name}, resumed"):
            assert_same_weights(outcomes[name, "resumed"], outcomes[name, "plain"]["end"])
            losses = [log["loss"] for log in outcomes[name, "plain"]["logs"] if "loss" in log][SAVED_STEP:]
            mean = pytest.approx(sum(losses) / len(losses), abs=1e-4)
            assert outcomes[name, "resumed"]["logs"][-1]["train_loss"] == mean
        with subtests.test(f"{name}, resumed on one rank"):
            check_resume_on_one_rank(name, data, outcomes[name, "plain"]["start"])
    assert all(any(log.get("kl") for log in outcomes["KTOTrainer", run]["logs"]) for run in ("plain", "ours"))
    for name in OTHER_LOSSES:
        with subtests.test(f"{name}, against TRL's"):
            check_against_trl(outcomes[name, "ours"], outcomes[name, "theirs"])


def check_evaluation(logs, alone, build):
    evaluations = [log for log in logs if "eval_loss" in log]
    assert [log["epoch"] for log in evaluations] == [1, 2]
    expected = alone.losses([turn for turns in planned_steps(build / "validation").values() for turn in turns])
    assert losses_in(evaluations[-1], "eval_") == pytest.approx(losses_in(expected), abs=1e-4)


def check_resume_on_one_rank(name, data, start):
    build = shutil.copytree(data / TASKS[name], data / f"rest-{name}")
    steps = planned_steps(build / "train")
    packer.balance(build / "train", dp=1, batch_size=10, max_tokens=400, from_step=SAVED_STEP)
    steps = [*list(steps.values())[:SAVED_STEP], *planned_steps(build / "train").values()]
    trainer = trainer_for(name, build, data / "run")
    found = outcome(trainer, resume_from_checkpoint=str(data / name / f"checkpoint-{SAVED_STEP}"))
    alone = Alone(name, "plain", start)
    alone.train(steps)
    assert_same_weights(found, alone.model.state_dict())
    assert (trainer.state.global_step, trainer.state.epoch) == (len(steps), 2)
    # The validation part is still balanced for two ranks. KTO's divergence is then that of one row.
    turns = [[row] for turns in planned_steps(build / "validation").values() for turn in turns for row in turn]
    assert losses_in(trainer.evaluate(), "eval_") == pytest.approx(losses_in(alone.losses(turns)), abs=1e-4)


def check_against_trl(ours, theirs):
    assert_same_weights(ours, theirs["end"])
    for own, other in zip(ours["logs"][:-1], theirs["logs"][:-1], strict=True):
        assert own.keys() >= other.keys()
        for name in other.keys() & {"loss", "grad_norm", "kl", "rewards/accuracies", "margin"}:
            assert own[name] == pytest.approx(other[name], rel=1e-4, abs=1e-4), name


@pytest.fixture
def small(tmp_path):
    tokenized(tmp_path, records("sft", "short", 6), tokenizer=TINY)
    packer.balance(tmp_path / "packed", dp=1, batch_size=2)
    return tmp_path / "packed"


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_a_role_weighs_its_tokens_and_a_mixture_of_experts_keeps_its_own_loss(name, tmp_path):
    answer = assistant("Soon.", tool_calls=[{"type": "function", "function": {"name": "wait", "arguments": {}}}])
    tokenized(tmp_path, [chat(user("When?"), answer)], tokenizer=TINY, weights={"call": 0.01, "reply": 0.03})
    packer.balance(tmp_path / "packed", dp=1)
    sizes = new_model(name).config.to_diff_dict() | {"num_key_value_heads": 2, "model_type": "mixtral"}
    config = transformers.MixtralConfig(**sizes, output_router_logits=True, router_aux_loss_coef=0.5)
    model, (row,) = transformers.MixtralForCausalLM(config), packer.ShardDataset(tmp_path / "packed")
    ids, weights = row.inputs["input_ids"], row.targets.weights
    output = model(ids)
    losses = torch.nn.functional.cross_entropy(output.logits[0, row.targets.places], row.targets.ids, reduction="none")
    expected = (losses * weights).sum() / weights.sum() + 0.5 * output.aux_loss
    trainer = getattr(packer.trainers, name)(model, arguments(name, tmp_path), train_dataset=tmp_path / "packed")
    assert len(weights.unique()) == 2 and trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("name", TASKS)
def test_rows_with_shared_prefixes_teach_what_the_samples_of_the_unshared_plan_do_alone(name, tmp_path):
    data, out = write_jsonl(tmp_path / "any-long.jsonl", records(TASKS[name], "long", 6)), tmp_path / "packed"
    packer.tokenize(data, out=out, task=TASKS[name], tokenizer=TINY)
    plain, steps = packer.balance(out, dp=1, batch_size=4), planned_steps(out)
    packer.balance(out, dp=1, batch_size=4, share_prefixes=True)
    found = outcome(trainer_for(name, out, tmp_path))
    alone = Alone(name, "plain", found["start"])
    alone.train((planned_steps(out) if name == "KTOTrainer" else steps).values())  # KTO's loss reads a row's order
    assert_same_weights(found, alone.model.state_dict())
    assert found["logs"][-1]["num_tokens"] < plain["tokens"]


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_reward_is_read_where_the_model_reads_it_alone(kind, tmp_path):
    """The samples end in the pad token, which a decoder passes over."""
    tokenizer = load(TINY)
    tokenizer.pad_token = "<|end|>"
    template = tmp_path / "template.jinja"
    template.write_text(tokenizer.chat_template.replace("<|end|>\n", "<|end|>"))
    _, samples = tokenized(tmp_path, records("dpo", "long", 3), task="dpo", tokenizer=TINY, chat_template=template)
    packer.balance(tmp_path / "packed", dp=1, batch_size=6)
    sizes = new_model("RewardTrainer").config.to_diff_dict() | {"num_labels": 1}
    model = transformers.AutoModelForSequenceClassification.from_config(
        transformers.AutoConfig.for_model(**sizes | {"model_type": kind})
    )
    args, folder = arguments("RewardTrainer", tmp_path), str(tmp_path / "packed")
    trainer = packer.trainers.RewardTrainer(model, args, train_dataset=folder, processing_class=tokenizer)
    found = trainer.evaluate(folder)["eval_mean_reward"]
    assert samples[0]["input_ids"][-1] == model.config.pad_token_id
    alone = [model(torch.tensor([sample["input_ids"]])).logits.item() for sample in samples]
    assert found == pytest.approx(sum(alone) / 6, abs=1e-5)


def test_a_build_behind_a_url_brings_its_validation_part_and_its_tokenizer(data, tmp_path):
    fsspec.filesystem("memory").put(str(data / "sft"), f"/{tmp_path.name}", recursive=True)
    remote, local = (trainer_for("Trainer", place, tmp_path) for place in (f"memory://{tmp_path.name}", data / "sft"))
    assert remote.processing_class.get_vocab() == load(TINY).get_vocab()
    assert losses_in(remote.evaluate(), "eval_") == losses_in(local.evaluate(), "eval_") != {}


def test_the_training_part_of_a_build_is_evaluated_only_if_it_is_named(small, tmp_path):
    recipe = {"tokenizer": TINY, "sources": {"own": {"path": [chat(user("Q"), assistant("A"))]}}}
    packer.build(recipe, out=tmp_path / "build")
    trainer = trainer_for("Trainer", small, tmp_path)
    with pytest.raises(packer.PackerError, match="has no validation part"):
        trainer.evaluate(tmp_path / "build")
    assert trainer.evaluate(tmp_path / "build" / "train")["eval_loss/own"] > 0


def test_with_no_settings_a_model_is_trained_from_its_name_for_the_planned_epochs(small, tmp_path):
    new_model("SFTTrainer").save_pretrained(tmp_path / "model")
    args = trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, dataloader_num_workers=2)
    trainer = packer.trainers.SFTTrainer(str(tmp_path / "model"), args, train_dataset=str(small))
    assert trainer.train().global_step == 3 and "loss/data.jsonl" in trainer.state.log_history[-1]
    assert load(tmp_path / "run" / "checkpoint-3").get_vocab() == load(TINY).get_vocab()


@pytest.mark.parametrize(
    ("setting", "agrees", "contradicts"),
    [
        ("num_train_epochs", 1, 3),
        ("per_device_train_batch_size", 2, 4),
        ("gradient_accumulation_steps", 1, 2),
        ("max_steps", 2, 4),
        ("max_length", None, 512),
        ("packing", False, True),
        ("include_for_metrics", [], ["inputs"]),
    ],
)
def test_a_setting_may_agree_with_the_plan_but_not_contradict_it(setting, agrees, contradicts, small, tmp_path):
    with pytest.raises(ValueError, match=re.escape(f"{setting} is {contradicts}")):
        trainer_for("SFTTrainer", small, tmp_path, **{setting: contradicts})
    steps = trainer_for("SFTTrainer", small, tmp_path, **{setting: agrees}).train().global_step
    assert steps == (2 if setting == "max_steps" else 3)


def test_the_saved_model_stops_where_the_samples_do(tmp_path):
    tokenized(tmp_path, [moss(["Hi", "None", "None", "None", "Yo"])], tokenizer=TINY, chat_template="moss")
    packer.balance(tmp_path / "packed", dp=1)
    trainer_for("SFTTrainer", tmp_path / "packed", tmp_path).save_model(tmp_path / "model")
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id
    assert "<eom>" in load(TINY).convert_ids_to_tokens(stops)


def test_a_checkpoint_goes_on_only_in_its_own_plan(small, tmp_path):
    trainer_for("Trainer", small, tmp_path, save_strategy="steps", save_steps=1).train()
    first, second = (str(tmp_path / f"checkpoint-{step}") for step in (1, 2))
    packer.balance(small, dp=1, batch_size=4, from_step=1)
    with pytest.raises(packer.PackerError, match="holds the rest of a run, from step 1"):
        trainer_for("Trainer", small, tmp_path).train()
    with pytest.raises(packer.PackerError, match="does not continue the plan"):
        trainer_for("Trainer", small, tmp_path).train(second)
    assert trainer_for("Trainer", small, tmp_path).train(first).global_step == 2

    state = tmp_path / "checkpoint-1" / "trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"stateful_callbacks": {}}))
    with pytest.raises(packer.PackerError, match="was not saved by packer"):
        trainer_for("Trainer", small, tmp_path).train(first)


def test_another_tokenizer_is_refused_whether_it_is_passed_or_comes_with_the_model(small, tmp_path):
    other = shutil.copytree(TINY, tmp_path / "model")
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(text.replace("<|start|>", "<|begin|>"))
    new_model("Trainer").save_pretrained(other)
    new = partial(packer.trainers.SFTTrainer, str(other), arguments("SFTTrainer", tmp_path), train_dataset=small)
    with pytest.raises(packer.PackerError, match="was not made with the trainer's tokenizer"):
        new(processing_class=load(other))
    with pytest.raises(packer.PackerError, match="was not made with the tokenizer of"):
        new()
    assert new(processing_class=load(small / "tokenizer")).train().global_step == 3


def test_an_embedding_that_is_too_small_is_refused_until_it_is_resized_as_advised(small, tmp_path):
    model = new_model("Trainer", vocab_size=20)
    new = partial(packer.trainers.Trainer, model, arguments("Trainer", tmp_path), train_dataset=small)
    with pytest.raises(packer.PackerError, match="embedding has only 20 rows") as error:
        new()
    exec(re.search(r"model\.resize\S+", str(error.value))[0])
    assert new().train().global_step == 3


def test_data_that_a_loss_cannot_take_is_refused_before_training(small, tmp_path):
    with pytest.raises(packer.PackerError, match=r"Use packer\.trainers\.SFTTrainer or Trainer"):
        trainer_for("DPOTrainer", small, tmp_path)
    tokenized(tmp_path, records("kto", "short", 4), task="kto", tokenizer=TINY)
    packer.balance(small, dp=1, batch_size=1)
    with pytest.raises(packer.PackerError, match="has one sample in each row"):
        trainer_for("KTOTrainer", small, tmp_path)


def test_a_version_that_cannot_be_served_is_named(monkeypatch):
    monkeypatch.setattr(packer.trainers, "installed", {"transformers": (5, 27, 0), "trl": (1, 17, 1)}.get)
    with pytest.raises(packer.PackerError, match=r"needs trl>=1\.20,<2, but 1\.17\.1 is installed"):
        packer.trainers.SFTTrainer  # noqa: B018
    assert issubclass(packer.trainers.Trainer, transformers.Trainer)


def test_the_trainers_are_there_after_a_plain_import_which_needs_no_torch():
    code = "import packer, sys; assert 'SFTTrainer' in packer.trainers.__all__ and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_accumulation_that_the_accelerator_sets_is_refused_too(small, tmp_path):
    config = {"gradient_accumulation_kwargs": {"num_steps": 2}}
    with pytest.raises(ValueError, match="gradient_accumulation_steps is 2"):
        trainer_for("Trainer", small, tmp_path, accelerator_config=config).train()


def test_a_deepspeed_that_loses_gradients_is_refused(small, tmp_path, monkeypatch):
    trainer = trainer_for("Trainer", small, tmp_path)
    trainer.is_deepspeed_enabled = True
    monkeypatch.setattr(settings, "installed", {"deepspeed": (0, 18, 9)}.get)
    with pytest.raises(packer.PackerError, match=r"deepspeed>=0\.19"):
        settings.require_parallelism(trainer)


def test_a_tokenizer_that_is_passed_is_saved_with_the_template_of_the_data(small, tmp_path):
    tokenizer, args = copy.deepcopy(load(TINY)), arguments("Trainer", tmp_path)
    tokenizer.chat_template = "{{ messages }}"
    trainer = packer.trainers.Trainer(new_model("Trainer"), args, train_dataset=small, processing_class=tokenizer)
    trainer.save_model(tmp_path / "model")
    assert load(tmp_path / "model").chat_template == load(small / "tokenizer").chat_template


def test_a_kept_margin_counts_as_in_trl(tmp_path):
    pairs = [pair | {"margin": number, "loss_weight": 1 + number} for number, pair in enumerate(records("dpo", "a", 3))]
    _, samples = tokenized(tmp_path, pairs, task="dpo", tokenizer=TINY, keep=["margin"])
    packer.balance(tmp_path / "packed", dp=1, batch_size=6)
    trainer = trainer_for("RewardTrainer", tmp_path / "packed", tmp_path)
    rewards = torch.cat([trainer.model(torch.tensor([sample["input_ids"]])).logits[0] for sample in samples])
    losses = -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2] - torch.arange(3))
    assert trainer.train().training_loss == pytest.approx((losses * torch.tensor([1, 2, 3])).sum().item() / 6, rel=1e-5)
