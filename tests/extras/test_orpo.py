"""The manual's lines for ORPO and SimPO, against those trainers' own tokenizing of the same pairs."""

import datasets
import pytest
from transformers import AutoTokenizer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

import packer
from tests.extras.dpo_ranks import tiny_model
from tests.pages import BLOCK
from tests.promises.record import RELEASED
from tests.support import ROOT, read_shards, tokenized

PAIRS = [{"prompt": f"Ask {n}", "chosen": "yes " * (n + 1), "rejected": "no" * (3 if n else 600)} for n in range(6)]
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "gradient_checkpointing": False}
QUIET = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("name", "kind"), [("orpo", ORPOTrainer), ("simpo", CPOTrainer)])
def test_the_export_gives_the_losses_of_the_text_in_the_planned_batches(name, kind, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(RELEASED / "tiny")
    tokenizer.pad_token = tokenizer.eos_token
    tokenized(tmp_path, PAIRS, task="dpo", tokenizer=RELEASED / "tiny")
    packer.balance(tmp_path / "packed", dp=1, batch_size=4)
    exported = packer.export(tmp_path / "packed", to="trl", out=tmp_path / "pairs.parquet")
    names = {
        "model": tiny_model(tokenizer, 0),
        "tokenizer": tokenizer,
        "data": datasets.Dataset.from_parquet(exported["out"], cache_dir=str(tmp_path / "cache")),
        "settings": exported["settings"]["DPOConfig"] | SGD | QUIET | {"output_dir": str(tmp_path / "run")},
    }
    (code,) = (text for *_, text in BLOCK.findall((ROOT / "docs/trainers.md").read_text()) if "ORPOTrainer" in text)
    with monkeypatch.context() as restoring:
        for patched in (ORPOTrainer, CPOTrainer):
            restoring.setattr(patched, "tokenize_row", patched.tokenize_row)
        exec(code, names)
    assert max(map(len, names[name].train_dataset["rejected_input_ids"])) > 512

    def as_text(pair):
        question = [{"role": "user", "content": pair["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        return {side: pair[side] + tokenizer.eos_token for side in ("chosen", "rejected")} | {"prompt": prompt}

    order = [number // 2 for row in read_shards(tmp_path / "packed")[0] for number in row["sample_ids"][::2]]
    text = datasets.Dataset.from_list([as_text(PAIRS[number]) for number in order])
    ours, config = losses_of(names[name]), names[name].args
    config.max_length = 2048
    theirs = kind(tiny_model(tokenizer, 0), config, train_dataset=text, processing_class=tokenizer)
    assert ours == pytest.approx(losses_of(theirs), abs=1e-5) and len(set(ours)) == 3
