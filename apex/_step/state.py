"""Per-parameter state: its names, dtypes and layout."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import layout, shards
from apex._ops.multi_tensor.table import owns_memory

State = dict[str, Any]

MASTER = "master_param"
REMAINDER = "param_remainder"
HALF_DTYPES = (torch.float16, torch.bfloat16)


def wide_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def check_not_capturing(owner: str, param: Tensor) -> None:
    if is_capturing(param):
        raise RuntimeError(
            f"{owner}: state made during CUDA graph capture would be reset by every replay;"
            " take one step before capturing"
        )


def has_memory(tensor: Tensor) -> bool:
    """Whether its address means anything: not if it is a wrapper, sparse, lazy, on the meta device, or freed."""
    is_plain = owns_memory(type(tensor)) and tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return is_plain and tensor.untyped_storage().data_ptr() != 0


def overlapping(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Two dense tensors that share an element, if there are any."""
    dense = (tensor for tensor in tensors if has_memory(tensor) and layout.is_dense(tensor))
    for first, second in itertools.pairwise(sorted(filter(Tensor.numel, dense), key=Tensor.data_ptr)):
        if first.device == second.device and second.data_ptr() < first.data_ptr() + first.nbytes:
            return first, second
    return None


def placed(saved: Tensor, param: Tensor, least_dtype: torch.dtype | None = None) -> Tensor:
    """A checkpoint's tensor on the parameter's device and in its layout, never narrowed."""
    dtype = saved.dtype if least_dtype is None else torch.promote_types(saved.dtype, least_dtype)
    if type(param) is shards.dtensor_type() and type(saved) is Tensor and saved.shape == param.shape and saved.dim():
        return torch.empty_like(param, dtype=dtype).copy_(shards.placed_like(saved.detach(), param))
    if saved.shape == param.shape and saved.stride() != param.stride() and type(saved) is Tensor:
        return torch.empty_like(param, dtype=dtype).copy_(saved.detach())
    return saved.detach().to(param.device, dtype)


def pooled(owner: str, states: Sequence[State], key: str, device: torch.device) -> Tensor:
    """One vector of which each state's 0-dim `key` is a view, so that a kernel or one torch op reaches them all."""
    scalars = [state[key] for state in states]
    pool = _torch.base_of(scalars[0])
    if pool is not None and pool.shape == (len(scalars),) and pool.device == device:
        addresses = range(pool.data_ptr(), pool.data_ptr() + pool.nbytes, pool.element_size())
        if list(map(Tensor.data_ptr, scalars)) == list(addresses):
            return pool
    check_not_capturing(owner, scalars[0])
    pool = torch.stack([scalar.reshape(()).to(device) for scalar in scalars])
    for index, state in enumerate(states):
        state[key] = pool[index]
    return pool
