"""Casts the arguments of a fused op as autocast casts those of torch's own."""

from typing import Any

import torch

from apex._ops import backend


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        eligible = backend.is_on_gpu(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if eligible else value
    if isinstance(value, dict):
        return {key: _cast(item, dtype) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_cast(item, dtype) for item in value]
        # A named tuple takes its fields one by one.
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Returns its arguments; under CUDA autocast, with floating CUDA tensors but float64 in the autocast dtype."""
    if not torch.is_autocast_enabled(backend.GPU):
        return args
    return _cast(args, torch.get_autocast_dtype(backend.GPU))
