"""Tokenize chat data with exact loss masks and write balanced shards. See docs/library.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packer.audit.check import check as check
    from packer.audit.diff import diff as diff
    from packer.audit.inspect import inspect as inspect
    from packer.audit.report import report as report
    from packer.audit.stats import stats as stats
    from packer.errors import PackerError as PackerError
    from packer.mix import build as build
    from packer.mix.init import init as init
    from packer.plan.balance import balance as balance
    from packer.rl.dock import TransferDock as TransferDock
    from packer.rl.partition import get_seqlen_balanced_partitions as get_seqlen_balanced_partitions
    from packer.tokenizing import tokenize as tokenize
    from packer.train.export import export as export
    from packer.train.loader import ShardDataset as ShardDataset
    from packer.train.proof import assert_samples_apart as assert_samples_apart

__version__ = "0.1.0"

# Each name is imported on first use, so that the planner needs no pyarrow and the commands no torch.
_HOMES = {
    "PackerError": "packer.errors",
    "ShardDataset": "packer.train.loader",
    "TransferDock": "packer.rl.dock",
    "assert_samples_apart": "packer.train.proof",
    "balance": "packer.plan.balance",
    "build": "packer.mix",
    "check": "packer.audit.check",
    "diff": "packer.audit.diff",
    "export": "packer.train.export",
    "get_seqlen_balanced_partitions": "packer.rl.partition",
    "init": "packer.mix.init",
    "inspect": "packer.audit.inspect",
    "report": "packer.audit.report",
    "stats": "packer.audit.stats",
    "tokenize": "packer.tokenizing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "trainers":
        return import_module("packer.trainers")
    if name not in _HOMES:
        raise AttributeError(f"module 'packer' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
