"""Joins tensors into one flat tensor, and splits it again."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor in row-major order, one after another. For a single contiguous tensor this is a view."""
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat`, shaped like `tensors`."""
    needed = sum(tensor.numel() for tensor in tensors)
    if flat.dim() != 1 or flat.numel() < needed:
        raise RuntimeError(f"unflatten: flat has shape {tuple(flat.shape)}; pass a 1-D tensor of {needed} elements")
    views, start = [], 0
    for tensor in tensors:
        views.append(flat.narrow(0, start, tensor.numel()).view(tensor.shape))
        start += tensor.numel()
    return views
