"""In a CUDA graph, products that nothing waits for run on a branch of their own.

A weight's gradient of a small model leaves multiprocessors idle, as do the kernels around it. Side by side they fill
each other's gaps. Outside a graph the events that order the two streams would cost the host more than that gains.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from apex._ops import wide_product

#: The second stream of each stream that apex captures on.
STREAMS: dict[torch.cuda.Stream, torch.cuda.Stream] = {}
# Multiply-adds, or about 100 microseconds on an H100. A longer product fills the card by itself.
_MOST_WORK = 1 << 35


class _Branch(threading.local):
    stream: torch.cuda.Stream | None = None
    #: What it reads, whose memory the main stream must not use again before the two have joined.
    operands: list[Tensor]


_branch = _Branch()


def is_possible(x: Tensor) -> bool:
    return bool(STREAMS) and x.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def branch() -> Iterator[None]:
    """Until this ends, nothing may read a `product`'s result or change its operands."""
    main = torch.cuda.current_stream()
    _branch.stream, _branch.operands = STREAMS.get(main), []
    try:
        yield
    finally:
        if _branch.operands:
            main.wait_stream(STREAMS[main])
        _branch.stream, _branch.operands = None, []


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """ab in `dtype`, on any open branch."""
    stream = _branch.stream
    if stream is None or a.numel() * b.shape[1] >= _MOST_WORK or not wide_product.is_written_directly(a, dtype):
        return wide_product.product(a, b, dtype)
    result = a.new_empty(a.shape[0], b.shape[1], dtype=dtype)  # from the main stream's memory
    stream.wait_stream(torch.cuda.current_stream())
    _branch.operands += (a, b)
    with torch.cuda.stream(stream):
        wide_product.add_product(result, a, b, beta=0)
    return result
