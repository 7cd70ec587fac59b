"""Fills transformers' key-value cache without copying.

A model makes a cache even for a training step, and an empty cache concatenates the first keys and values with nothing.
That takes 6% of a fused GPT-2's step on an H100, and 8% of the host's time.
"""

import functools
from typing import Any

from torch import Tensor

from apex._fuse import guards

_HOME = "transformers.cache_utils"
# A version whose layers mention anything else may keep state that `_Adopter` would not set.
_KNOWN_NAMES = {"keys", "values", "dtype", "device", "is_initialized", "lazy_initialization", "torch", "tensor", "cat"}


def without_copies(cache: Any) -> Any:
    """What to give an attention module in the cache's place."""
    kind: type = type(cache)
    return _Adopter(cache) if _is_plain_cache(kind) and not cache.offloading else cache


class _Adopter:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layers = self._cache.layers
        layer: Any = layers[index] if index < len(layers) else None
        kind: type = type(layer)
        if not _is_plain_layer(kind) or layer.is_initialized:
            return self._cache.update(keys, values, index, *args, **kwargs)
        vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
        return keys, values


@functools.lru_cache
def _is_plain_cache(kind: Any) -> bool:
    return guards.name_of(kind) == f"{_HOME}.DynamicCache" and guards.is_stock(kind.update)


@functools.lru_cache
def _is_plain_layer(kind: Any) -> bool:
    if guards.name_of(kind) != f"{_HOME}.DynamicLayer":
        return False
    methods = (kind.update, kind.lazy_initialization)
    return all(guards.is_stock(method) and _KNOWN_NAMES.issuperset(method.__code__.co_names) for method in methods)
