"""Prints a line for each overflow once the device has got that far, so that the host never waits to learn of one."""

import atexit
import os
from collections import deque

import torch
from torch import Tensor

from apex.amp._amp_state import _amp_state

# Per update: the end of the copy, the scaler's number, and its reduced scale, or zero without an overflow.
_in_flight: deque[tuple[torch.cuda.Event, int, Tensor]] = deque()


def record(loss_id: int, reduced: Tensor) -> None:
    if _amp_state.verbosity <= 0:
        return
    if not reduced.is_cuda:
        _report(loss_id, reduced)
    elif not torch.cuda.is_current_stream_capturing():
        flush()
        copy = reduced.to("cpu", non_blocking=True)
        _in_flight.append((torch.cuda.current_stream(reduced.device).record_event(), loss_id, copy))


def flush(wait: bool = False) -> None:
    while _in_flight and (wait or _in_flight[0][0].query()):
        event, loss_id, reduced = _in_flight.popleft()
        if wait:
            event.synchronize()
        _report(loss_id, reduced)


def _report(loss_id: int, reduced: Tensor) -> None:
    if scale := reduced.item():  # scripts search their logs for these very words
        print(f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scale}")


atexit.register(flush, wait=True)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: atexit.unregister(flush))  # a child cannot use its parent's CUDA
