"""How an op that chooses by its data can still do so inside one of apex's CUDA graphs."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Capture(threading.local):
    #: While apex captures a graph: whether `test(*args)` holds, and will be checked before every replay.
    guarantees: Callable[..., bool] | None = None


current = _Capture()


def may_read(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def is_sure(test: Callable[..., bool], tensor: Tensor, *args: Any) -> bool:
    """`test`'s answer. Under a capture it is False, unless every replay will be sure of it."""
    if may_read(tensor):
        return test(tensor, *args)
    return current.guarantees is not None and current.guarantees(test, tensor, *args)
