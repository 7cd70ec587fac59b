"""Decides when an eager call is so small that torch's own operators, which cost the host less, are the quicker.

The choice rests on sizes and never on a clock or on grad mode, so that a call always gives the same bits.
docs/reference/back-ends.md states the rule.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from apex import _native, _torch

always_kernels = os.environ.get("APEX_ALWAYS_KERNELS", "0") not in ("", "0")


class _Thread(threading.local):
    #: Inside `as_if_captured`, the backward pass that it was entered in, or -1.
    entered_in: int | None = None


_thread = _Thread()


@contextlib.contextmanager
def as_if_captured() -> Iterator[None]:
    """Calls choose as they do in a CUDA graph, and so give the bits that its replay would."""
    before, _thread.entered_in = _thread.entered_in, _torch.current_backward_id()
    try:
        yield
    finally:
        _thread.entered_in = before


def takes_torch(x: Tensor, load: float) -> bool:
    """For an eager call on x's GPU, whose `load` is the number of multiprocessors that it keeps ahead of the host."""
    if always_kernels or load >= _multiprocessors(x.get_device()):
        return False
    entered_in = _thread.entered_in
    if entered_in is None and not (x.is_cuda and is_current_stream_capturing()):
        return True
    # A recomputation cannot tell what its forward pass was inside of, and must save the same tensors.
    is_recomputing = _torch.current_backward_id() not in (-1, entered_in)
    return is_recomputing or _torch.current_checkpoint() is not None


@functools.cache
def _multiprocessors(index: int) -> int:
    """Asking for the kernels loads them ahead of any capture, and reports a faulty library whatever the size."""
    if index < 0:  # the tests' stand-in for a GPU
        return 1
    device = torch.device("cuda", index)
    return torch.cuda.get_device_properties(device).multi_processor_count if _native.serves(device) else 0
