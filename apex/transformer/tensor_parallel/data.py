"""Shares one rank's batch with its tensor-parallel group."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._device import current_device


def _shapes_or_error(
    keys: list[Any], data: Mapping[Any, Tensor], datatype: torch.dtype
) -> list[torch.Size] | Exception:
    for key in keys:
        if key not in data:
            return KeyError(f"broadcast_data: the first tensor-parallel rank has no {key!r}, only {list(data)}")
        found = data[key].dtype if isinstance(data[key], Tensor) else type(data[key]).__name__
        if found != datatype:
            return AssertionError(f"broadcast_data: {key!r} is {found}, not {datatype}; make one call for each dtype")
    return [data[key].shape for key in keys]


@torch.no_grad()
def broadcast_data(keys: Iterable[Any], data: Mapping[Any, Tensor] | None, datatype: torch.dtype) -> dict[Any, Tensor]:
    """The first rank's tensors under `keys`, on every rank's device. The other ranks may pass None for `data`."""
    group, source = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_tensor_model_parallel_src_rank(),
    )
    keys, data, is_source = list(keys), data or {}, dist.get_rank() == source
    # An error travels in place of the shapes, so that every rank raises it and none is left waiting.
    header: list[Any] = [_shapes_or_error(keys, data, datatype) if is_source else None]
    if group.size() > 1:
        dist.broadcast_object_list(header, source, group)
    (shapes,) = header
    if isinstance(shapes, Exception):
        raise shapes
    lengths = [shape.numel() for shape in shapes]
    flat = torch.empty(sum(lengths), dtype=datatype, device=current_device())
    parts = flat.split(lengths)
    tensors = {key: part.view(shape) for key, part, shape in zip(keys, parts, shapes, strict=True)}
    if is_source:
        for key, tensor in tensors.items():
            tensor.copy_(data[key])
    if group.size() > 1 and flat.numel():
        dist.broadcast(flat.view(torch.uint8), source, group)  # no backend takes every dtype
    return tensors
