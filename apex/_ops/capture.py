"""Whether a CUDA graph is being captured, and how an op that chooses by its data can still do so in one of apex's."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Capture(threading.local):
    #: While apex captures a graph: whether `test(*args)` holds, and will be checked before every replay.
    guarantees: Callable[..., bool] | None = None
    #: While apex watches or captures a call: what stands in for `test(*args)` in `is_sure`.
    asks: Callable[..., bool] | None = None


current = _Capture()


def is_capturing(where: Tensor | torch.device | None = None) -> bool:
    """False for a tensor or a device that is not CUDA's. It never starts CUDA for the sake of the question."""
    if where is None:
        is_cuda = torch.cuda.is_initialized()
    else:
        is_cuda = where.type == "cuda" if isinstance(where, torch.device) else where.is_cuda
    return is_cuda and torch.cuda.is_current_stream_capturing()


def may_read(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def is_sure(test: Callable[..., bool], tensor: Tensor, *args: Any) -> bool:
    """`test`'s answer. Under a capture it is False, unless the watched call ran the same test.

    Unlike `guarantees` it leaves the graph in one piece, which checkpointed layers need for their random numbers.
    """
    if current.asks is not None:
        return current.asks(test, tensor, *args)
    return may_read(tensor) and test(tensor, *args)
