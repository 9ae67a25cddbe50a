"""verl's partitioner as a peer, run from its wheel. The module imports torch, so only two functions are loaded."""

import ast
import heapq
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).parents[1] / "build/wheels/verl/utils/seqlen_balancing.py"
_ENTRY = "get_seqlen_balanced_partitions"


@cache
def verl_partitions() -> Callable[[list[int], int, bool], list[list[int]]]:
    """verl's own `get_seqlen_balanced_partitions`."""
    module = ast.parse(SOURCE.read_text(encoding="utf-8"))
    module.body = [node for node in module.body if getattr(node, "name", "") in (_ENTRY, "karmarkar_karp")]
    names: dict[str, Any] = {"heapq": heapq}
    exec(compile(module, str(SOURCE), "exec"), names)
    return names[_ENTRY]
