"""How an op that chooses by its data can still do so inside one of apex's CUDA graphs."""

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


def may_read(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def is_sure(test: Callable[..., bool], tensor: Tensor, *args: Any) -> bool:
    """`test`'s answer. Under a capture it is False, unless the watched call ran the same test.

    Unlike `guarantees` it leaves the graph in one piece, which checkpointed layers need for their random numbers.
    """
    if current.asks is not None:
        return current.asks(test, tensor, *args)
    return may_read(tensor) and test(tensor, *args)
