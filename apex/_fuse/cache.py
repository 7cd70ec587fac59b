"""Fills transformers' key-value cache without copying.

A model makes a cache even for a training step, and an empty cache concatenates the first keys and values with nothing.
That takes 6% of a fused GPT-2's step on an H100, and 8% of the host's time.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from apex._fuse import guards

_HOME = "transformers.cache_utils"
# A version whose layers mention anything else may keep state that `_Adopter` would not set.
_KNOWN_NAMES = {"keys", "values", "dtype", "device", "is_initialized", "lazy_initialization", "torch", "tensor", "cat"}
_alias = torch.ops.aten._unsafe_view.default


def without_copies(cache: Any) -> Any:
    """What to give an attention module in the cache's place."""
    return _Adopter(cache) if _is_stock(cache, "DynamicCache", "update") and not cache.offloading else cache


class _Adopter:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layers = self._cache.layers
        layer: Any = layers[index] if index < len(layers) else None
        if not _is_stock(layer, "DynamicLayer", "update", "lazy_initialization") or layer.is_initialized:
            return self._cache.update(keys, values, index, *args, **kwargs)
        # Autograd would forbid `reset()` and `detach_()` on what it knew to be views. Nothing else uses their memory.
        keys, values = _alias(keys, keys.shape), _alias(values, values.shape)
        vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
        return keys, values


def _is_stock(value: Any, class_name: str, *methods: str) -> bool:
    """Whether it is of that very class, with none of these methods patched, there or on itself."""
    kind: type = type(value)
    if (kind.__module__, kind.__name__) != (_HOME, class_name):
        return False
    return all(name not in vars(value) and _is_known(getattr(kind, name), class_name) for name in methods)


@functools.lru_cache
def _is_known(method: Any, class_name: str) -> bool:
    return guards.is_stock(method) and (class_name != "DynamicLayer" or set(method.__code__.co_names) <= _KNOWN_NAMES)
