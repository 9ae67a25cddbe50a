"""Preference data against TRL: its preparation, its loss and its trainers."""

import json
import math
import shutil
from types import SimpleNamespace

import datasets
import pytest
import torch
import trl
from transformers import LlamaForSequenceClassification

import packer
from tests.extras.dpo_ranks import arguments_for, tiny_model, train_rank, trainer_losses
from tests.extras.launch import launch, output_of_example
from tests.support import ROOT, assistant, chat, labels_of, load_tokenizer, read_samples, read_shards, tokenized, user

TINY = ROOT / "tests" / "promises" / "released" / "tiny"
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
PAIRS = [
    {"prompt": f"Ask {n}" * (n % 3 + 1), "chosen": "yes " * (n + 1), "rejected": "no" * (20 - n)} for n in range(16)
]


def in_trls_layout(record):
    if "label" in record:
        return {"prompt": record["messages"][:-1], "completion": record["messages"][-1:], "label": record["label"]}
    parts = {"prompt": record["conversations"], "chosen": [record["chosen"]], "rejected": [record["rejected"]]}
    return {name: [{"role": ROLES[m["from"]], "content": m["value"]} for m in part] for name, part in parts.items()}


def prepared_by_trl(task, records, tokenizer):
    """TRL's own method, with a stand-in for the little that it asks of its trainer."""
    trainer = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=False)
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    data = datasets.Dataset.from_list([in_trls_layout(record) for record in records])
    data = data.to_iterable_dataset()  # or each `map` would take seconds to fingerprint the tokenizer
    return getattr(trl, f"{task.upper()}Trainer")._prepare_dataset(trainer, data, tokenizer, arguments, "eval")


@pytest.mark.parametrize("task", ["dpo", "kto"])
@pytest.mark.parametrize(("name", "closing"), [("smol", "\n"), ("qwen", "\n"), ("llama3", "")])
def test_ids_and_prompts_are_those_of_trls_own_preparation(name, closing, task, real_data, tokenizer_named, tmp_path):
    path, tokenizer = real_data / f"{task}_en_demo.json", load_tokenizer(tokenizer_named(name))
    # TRL trains the empty thought that Qwen3's template writes.
    options = {"max_length": 32768, "template_vars": {"enable_thinking": True} if name == "qwen" else {}}
    summary = packer.tokenize(path, out=tmp_path, task=task, tokenizer=tokenizer_named(name), **options)
    assert summary["kept"] == 300
    samples = iter(read_samples(tmp_path))
    untrained = tokenizer.encode(closing, add_special_tokens=False)  # after the stop token; TRL trains it too
    for line in prepared_by_trl(task, json.loads(path.read_text()), tokenizer):
        for column in ("chosen_ids", "rejected_ids") if task == "dpo" else ("completion_ids",):
            sample, answer = next(samples), line[column]
            assert sample["input_ids"] == line["prompt_ids"] + answer and sample.get("label") == line.get("label")
            trained = answer[: len(answer) - len(untrained)]
            assert labels_of(sample) == [-100] * len(line["prompt_ids"]) + trained + [-100] * len(untrained)


def export(folder, to="trl"):
    return packer.export(folder / "packed", to=to, out=folder / "train.parquet")


def test_the_loop_on_packed_rows_has_the_loss_of_dpotrainer_on_padded_ones(tmp_path):
    _, samples = tokenized(tmp_path, PAIRS, task="dpo", tokenizer=TINY)
    in_rows = shutil.copytree(tmp_path / "packed", tmp_path / "in_rows")
    longest = max(len(sample["input_ids"]) for sample in samples)
    assert packer.balance(in_rows, dp=2, batch_size=4, max_tokens=2 * longest)["rows"] == 16
    packer.balance(tmp_path / "packed", dp=2, batch_size=4)
    steps = packer.ShardDataset(tmp_path / "packed", 0, 2, padded=True).steps
    launch(train_rank, tmp_path, export(tmp_path))
    ours, accumulated, theirs = json.loads((tmp_path / "losses.json").read_text())
    assert len(ours) == steps == 4 and max(ours) - min(ours) > 0.1
    assert ours == pytest.approx(theirs, abs=1e-4)  # the later steps agree only if the gradients did
    assert accumulated == pytest.approx(theirs, abs=1e-4)


def test_ktotrainer_trains_from_the_export(tmp_path):
    records = [chat(user(pair["prompt"]), assistant(pair["rejected"]), label=n % 2) for n, pair in enumerate(PAIRS)]
    tokenized(tmp_path, records, task="kto", tokenizer=TINY)
    packer.balance(tmp_path / "packed", dp=1, batch_size=4)
    losses = trainer_losses(export(tmp_path), tmp_path, load_tokenizer(TINY))
    assert len(set(losses)) == 4 and all(map(math.isfinite, losses))
    for row in packer.ShardDataset(tmp_path / "packed", proved_apart=True):
        assert row.fields["label"] == [number % 2 == 1 for number in row.sample_ids]


def reward_trainer(exported, folder):
    tokenizer = load_tokenizer(TINY)
    config = tiny_model(tokenizer, 0).config
    config.num_labels = 1
    model = LlamaForSequenceClassification(config)
    return trl.RewardTrainer(model, processing_class=tokenizer, **arguments_for(exported, folder))


def test_rewardtrainer_gets_every_pair_whole_and_as_it_would_tokenize_them_itself(tmp_path):
    pairs = [*PAIRS[:7], {"prompt": "x" * 1100, "chosen": "yes", "rejected": "no"}]
    _, samples = tokenized(tmp_path, pairs, task="dpo", tokenizer=TINY)
    assert len(samples[-1]["input_ids"]) > trl.RewardConfig.max_length
    packer.balance(tmp_path / "packed", dp=1, batch_size=4, pad_to=8)
    trainer, seen = reward_trainer(export(tmp_path, "trl-reward"), tmp_path), []

    def note(_, __, inputs):
        lines = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        seen.append([ids[mask == 1].tolist() for ids, mask in lines])

    def whole(number):
        pair = pairs[number // 2]
        messages = [user(pair["prompt"]), assistant(pair["rejected" if number % 2 else "chosen"])]
        return load_tokenizer(TINY).apply_chat_template(messages)["input_ids"]

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    before = trainer.model.score.weight.clone()
    trainer.train()
    planned = [row["sample_ids"] for row in read_shards(tmp_path / "packed")[0]]
    assert seen == [[whole(number) for number in row[::2] + row[1::2]] for row in planned]
    assert not torch.equal(trainer.model.score.weight, before)


def test_rewardtrainer_cannot_train_on_the_answers_of_the_dpo_export(tmp_path):
    tokenized(tmp_path, PAIRS[:4], task="dpo", tokenizer=TINY)
    packer.balance(tmp_path / "packed", dp=1, batch_size=4)
    exported = export(tmp_path)
    assert any("RewardTrainer fails" in text and "--to trl-reward" in text for text in exported["advice"])
    trainer = reward_trainer(exported | {"settings": {"RewardConfig": {}}}, tmp_path)
    with pytest.raises((TypeError, ValueError), match="str"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_example_runs(tmp_path):
    tokenized(tmp_path, PAIRS[:8], task="dpo")
    packer.balance(tmp_path / "packed", dp=2, batch_size=4, max_tokens=130)
    first, second = output_of_example("train_dpo.py", tmp_path / "packed").splitlines()
    assert first == f"step 0: loss {math.log(2):.4f}" and second.startswith("step 1")
