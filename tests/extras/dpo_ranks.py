"""On each rank: the example's DPO loop and then DPOTrainer, on the same pairs. Writes the loss of each step."""

import json

import datasets
import torch
import torch.distributed as dist
import trl
from transformers import LlamaConfig, LlamaForCausalLM

import packer
from examples.train_dpo import train
from tests.extras.ranks import run_printed
from tests.real_tokenizers import load


def tiny_model(tokenizer, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes))


def arguments_for(exported, folder):
    """The printed settings with plain SGD, and the data."""
    ((config, settings),) = exported["settings"].items()
    settings = settings | {"output_dir": str(folder / "run"), "use_cpu": True, "bf16": False, "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"save_strategy": "no", "report_to": "none", "gradient_checkpointing": False}
    settings |= {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    data = datasets.load_dataset("parquet", data_files=exported["out"], split="train", cache_dir=str(folder / "cache"))
    return {"args": getattr(trl, config)(**settings), "train_dataset": data}


def trainer_losses(exported, folder, tokenizer):
    """Trains as the export says, with the very class that it prints."""
    (config,) = exported["settings"]
    printed = run_printed(exported, "class Tokenized", trl=trl)[f"Tokenized{config[:3]}Trainer"]
    models = {"model": tiny_model(tokenizer, 0), "ref_model": tiny_model(tokenizer, 1)}
    trainer = printed(**models, processing_class=tokenizer, **arguments_for(exported, folder))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train_rank(folder, exported):
    tokenizer = load(folder / "packed" / "tokenizer")
    dist.init_process_group("gloo")
    ours = []
    for name in "packed", "in_rows":
        model = tiny_model(tokenizer, 0)
        ours.append(list(train(model, tiny_model(tokenizer, 1), packer.ShardDataset(folder / name, model=model))))
    theirs = trainer_losses(exported, folder, tokenizer)
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps([*ours, theirs]))
    dist.barrier()
    dist.destroy_process_group()
