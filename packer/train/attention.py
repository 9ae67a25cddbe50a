"""Attention in which each sample's own tokens attend to its path, with no mask over the whole row.

It is registered with transformers under the name of the attention that it wraps, and acts only on a call that brings
a row's paths. So nothing in the model changes: it generates and saves as before, and its copies run such rows too.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from packer.train.layout import PATHS, Paths, torch

BLOCK = 256  # queries; on a CPU, 192 to 768 were about as fast
PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def obstacle(config: Any) -> str | None:
    """Why a model with this config cannot attend by paths, as far as that shows without running it."""
    import transformers  # a loader with no model has no need of it

    if config is None or not hasattr(transformers, "AttentionInterface"):
        return "it has no AttentionInterface, which came with transformers 4.51"
    if others := set(getattr(config, "layer_types", None) or ()) - PLAIN_LAYERS:
        return f"it has layers of the kind {min(others)}"
    if config._attn_implementation != "sdpa" and "flash" not in str(config._attn_implementation):
        return f"its attn_implementation is {config._attn_implementation}, and not sdpa or flash attention"
    return None


def register(config: Any) -> None:
    from transformers import AttentionInterface

    name = config._attn_implementation
    present = AttentionInterface()[name]
    if not isinstance(present, _ByPaths):
        AttentionInterface.register(name, _ByPaths(present, is_flash=name != "sdpa"))


class _ByPaths:
    def __init__(self, wrapped: Callable, is_flash: bool) -> None:
        self._wrapped, self._is_flash = wrapped, is_flash
        self._uncompiled = torch.compiler.disable(self._attend)  # each row has other lengths to compile for

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if PATHS not in options:
            return self._wrapped(*arguments, **options)
        return self._uncompiled(options.pop(PATHS), *arguments, **options)

    def _attend(
        self, paths: Paths, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        """Query, key and value have the shape (1, heads, tokens, size), and the result (1, tokens, heads, size)."""
        _require_plain(module, query, attention_mask, options)
        if paths.shares:
            places = _all_places(paths, key.device)
            # By token and not by head, which is how they lie in memory.
            key, value = (each.transpose(1, 2).index_select(1, places).transpose(1, 2) for each in (key, value))
        if self._is_flash:
            # One varlen call, by the row's cu_seq_lens. It lines up each sample's last query with its last key.
            return self._wrapped(module, query, key, value, None, **options)

        sizes, outputs = [len(path) for path in paths.places], []
        parts = _split(query, paths.lengths), _split(key, sizes), _split(value, sizes)
        for own_query, own_key, own_value in zip(*parts, strict=True):
            for block in _blocks(paths, own_query, own_key, own_value, options.get("sliding_window")):
                outputs.append(self._wrapped(module, *block, **options)[0])
        return torch.cat(outputs, 1), None


def _require_plain(module: Any, query: torch.Tensor, mask: Any, options: dict[str, Any]) -> None:
    """What a model says only in its mask would be lost, and may not show on a row as short as the proof's."""
    if mask is not None and mask.shape != (1, query.shape[2], 1, 1):
        raise NotImplementedError("its attention makes a mask of its own")
    config = getattr(module, "config", None)
    may_slide = "sliding_attention" in (getattr(config, "layer_types", None) or PLAIN_LAYERS)
    if may_slide and getattr(config, "sliding_window", None) and "sliding_window" not in options:
        raise NotImplementedError("it does not tell its attention the sliding window")


def _all_places(paths: Paths, device: torch.device) -> torch.Tensor:
    if (device,) not in paths.tensors:
        paths.tensors[device,] = torch.from_numpy(np.concatenate(paths.places)).to(device)
    return paths.tensors[device,]


def _split(states: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """With slices, each sample would get a gradient of the whole row's size."""
    return [part.transpose(1, 2) for part in states.transpose(1, 2).split(sizes, 1)]


def _blocks(paths: Paths, query: Any, key: Any, value: Any, window: int | None) -> Iterator[tuple]:
    """One sample's query, key, value and mask. Under a mask sdpa skips nothing, so a block gets only what it sees."""
    end = key.shape[2] - query.shape[2]
    window = window or key.shape[2]
    if end == 0 and window >= key.shape[2]:
        yield query, key, value, None
        return
    for block in query.split(BLOCK, 2):
        start, end = max(0, end - window + 1), end + block.shape[2]
        yield block, key[:, :, start:end], value[:, :, start:end], _mask(paths, block, end - start, window)


def _mask(paths: Paths, query: torch.Tensor, keys: int, window: int) -> torch.Tensor:
    """The last query is the last key. It is additive, or sdpa would keep a converted copy for each layer."""
    queries = query.shape[2]
    name = queries, keys, min(window, keys), query.dtype, query.device
    if name not in paths.tensors:
        is_seen = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - window + 1)
        paths.tensors[name] = query.new_full((1, 1, queries, keys), -torch.inf).masked_fill(is_seen, 0)
    return paths.tensors[name]
