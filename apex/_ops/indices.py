"""Checks on tensors of indices, labels and lengths. The kernels assert the same ranges on the device."""

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend

_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_integers(op: str, device: torch.device, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise RuntimeError(f"{op}: {name} is {found}; pass an int32 or int64 tensor")
        if tensor.device != device:
            raise RuntimeError(f"{op}: {name} is on {tensor.device}; move it to {device}")


def require(holds: Tensor, values: Tensor, rule: str) -> None:
    """Fails unless `holds` is true for each of `values`. An accelerator asserts, so that the host never waits."""
    if holds.is_cpu and backend.takes_function(holds) and not torch.compiler.is_compiling():
        if not holds.all():
            place = (~holds).nonzero()[0].tolist()
            raise RuntimeError(f"{rule}, but entry {place} is {values[tuple(place)].item()}")
    else:
        # The assert has no batching rule, so it looks at all of vmap's batch at once.
        if not torch.compiler.is_compiling():
            holds = torch.func.debug_unwrap(holds)
        _torch.assert_async(holds.all(), rule)
