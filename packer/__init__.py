"""Tokenize chat data with exact loss masks and write balanced shards. See docs/library.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from packer.errors import PackerError

if TYPE_CHECKING:
    from packer.gate.run import check
    from packer.load.dataset import ShardDataset
    from packer.plan.dock import TransferDock
    from packer.plan.partition import get_seqlen_balanced_partitions
    from packer.shards.run import balance
    from packer.tokens.run import tokenize

__version__ = "0.1.0"
__all__ = [
    "PackerError",
    "ShardDataset",
    "TransferDock",
    "balance",
    "check",
    "get_seqlen_balanced_partitions",
    "tokenize",
]

# Each name is imported on first use, so that the planner needs no pyarrow and the commands no torch.
_HOMES = {
    "ShardDataset": "packer.load.dataset",
    "TransferDock": "packer.plan.dock",
    "balance": "packer.shards.run",
    "check": "packer.gate.run",
    "get_seqlen_balanced_partitions": "packer.plan.partition",
    "tokenize": "packer.tokens.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'packer' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
