"""Run a trainer's own entry point, and write down what it does to its model.

python -m tests.peers.watch MODULE ARGUMENT...
"""

import os
import runpy
import socket
import sys
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

steps, batches, evaluated, models = [], [], [], []


def refuse_the_network(event, arguments):
    """In a file, since a library may swallow the error, or try from a forked process."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        with Path("contacts.txt").open("a") as file:
            print(event, arguments, file=file)
        raise OSError("the network is off in this test")


def note_batch(module, _, inputs, output):
    if type(module).__name__ == "LlamaForCausalLM" and "labels" in inputs:
        models[:] = [module]
        rows = zip(inputs["input_ids"].tolist(), inputs["labels"].tolist(), strict=True)
        (batches if module.training else evaluated).append({"rows": list(rows), "loss": output.loss.item()})


def note_step(*_):
    steps.append(batches.copy())
    batches.clear()


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    register_module_forward_hook(note_batch, with_kwargs=True)
    register_optimizer_step_post_hook(note_step)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    seen = {"steps": steps, "evaluated": evaluated, "weights": models[0].state_dict()}
    torch.save(seen, f"seen-{os.environ.get('RANK', 0)}.pt")
