"""A plain DDP loop on packer's shards, with a tiny model on CPU.

packer balance --dp 2 --epochs 2
torchrun --standalone --nproc-per-node 2 examples/train_ddp.py packed
"""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import packer


def train(model: torch.nn.Module, dataset: packer.ShardDataset) -> None:
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for row in dataset:
        with nullcontext() if row.ends_step else model.no_sync():
            loss = row.loss(model)
            (loss * dist.get_world_size()).backward()  # DDP divides by the world size
        if row.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            print(f"rank {dist.get_rank()} step {row.step}: loss {loss.item():.3f}\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, hidden_size=64, intermediate_size=64, num_hidden_layers=1))
    train(model, packer.ShardDataset(sys.argv[1], model=model))
    dist.destroy_process_group()
