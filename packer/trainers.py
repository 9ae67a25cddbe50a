"""The trainers of transformers and TRL, on the planned rows of an output folder or a build. See docs/trainers.md."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError
from typing import TYPE_CHECKING, Any

from packer.errors import PackerError
from packer.train.models import dotted, installed

if TYPE_CHECKING:
    from packer.train.trainers.of_trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer
    from packer.train.trainers.planned import Trainer

__all__ = ["DPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer", "Trainer"]

# The first version that was tested, and the next major one. The subclasses lean on methods that older ones lack.
SERVED = {"transformers": ((5, 27), (6,)), "trl": ((1, 20), (2,))}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'packer.trainers' has no attribute {name!r}")
    _require("transformers")
    if name == "Trainer":  # it needs no TRL
        return import_module("packer.train.trainers.planned").Trainer
    _require("trl")
    return getattr(import_module("packer.train.trainers.of_trl"), name)


def _require(package: str) -> None:
    first, end = SERVED[package]
    try:
        if first <= installed(package) < end:
            return
        found = dotted(installed(package))
    except PackageNotFoundError:
        found = "none"
    wanted = f"{package}>={dotted(first)},<{dotted(end)}"
    raise PackerError(
        f"packer.trainers needs {wanted}, but {found} is installed.",
        f'Run `pip install "{wanted}"`. To keep your versions, train on the file of `packer export`.',
    )
