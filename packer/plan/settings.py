"""What the user asks of a plan."""

from dataclasses import dataclass
from typing import get_args

from packer.choices import Cost, Method
from packer.errors import UsageError, optional_number, require_choice, whole_number


@dataclass(frozen=True)
class Settings:
    """The flags of `packer balance` that shape a plan."""

    dp: int
    batch_size: int | None
    max_tokens: int | None
    cost: Cost
    hidden_size: int
    method: Method
    seed: int
    drop_last: bool
    drop_incomplete: bool

    @property
    def token_cost(self) -> int:
        """The cost of a sample of one token."""
        return 1 if self.cost == "tokens" else 6 * self.hidden_size + 1

    def __post_init__(self) -> None:
        for name in ("dp", "batch_size", "max_tokens", "hidden_size", "seed"):
            number = optional_number if name in ("batch_size", "max_tokens") else whole_number
            value = number(f"--{name.replace('_', '-')}", getattr(self, name), 0 if name == "seed" else 1)
            object.__setattr__(self, name, value)
        require_choice("--cost", self.cost, get_args(Cost))
        require_choice("--method", self.method, get_args(Method))
        if self.batch_size is None and self.max_tokens is None:
            raise UsageError("Nothing limits the size of a step.", "Pass --batch-size, --max-tokens or both.")
