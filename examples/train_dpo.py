"""A plain DPO loop on packer's packed rows, with a tiny model on CPU. It takes no loss weights.

packer tokenize pairs.jsonl --task dpo
packer balance --dp 2 --max-tokens 4096
torchrun --standalone --nproc-per-node 2 examples/train_dpo.py packed
"""

import copy
import sys
from collections.abc import Iterator
from itertools import groupby

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import packer

BETA = 0.1


def train(model: torch.nn.Module, reference: torch.nn.Module, dataset: packer.ShardDataset) -> Iterator[float]:
    """Yields each step's loss: the mean over the pairs of all ranks."""
    model, reference = torch.nn.parallel.DistributedDataParallel(model), reference.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _, step in groupby(dataset, lambda row: row.step):
        rows = list(step)
        pairs, total = torch.tensor(sum(len(row.sample_ids) // 2 for row in rows)), torch.zeros(())
        dist.all_reduce(pairs)
        for row in rows:
            rewards = BETA * (row.logprobs(model) - row.logprobs(reference))
            is_chosen = torch.tensor(row.fields["chosen"])
            loss = -torch.nn.functional.logsigmoid(rewards[is_chosen] - rewards[~is_chosen]).sum() / pairs
            (loss * dist.get_world_size()).backward()  # DDP divides by the world size
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        yield total.item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # so that every rank has the same reference
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, hidden_size=64, intermediate_size=64, num_hidden_layers=1))
    dataset = packer.ShardDataset(sys.argv[1], model=model)
    for number, mean_loss in enumerate(train(model, copy.deepcopy(model), dataset)):
        if dist.get_rank() == 0:
            print(f"step {number}: loss {mean_loss:.4f}")
    dist.destroy_process_group()
