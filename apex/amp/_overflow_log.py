"""Prints a line for each overflow once the device has got that far, so that the host never waits to learn of one."""

import atexit
import ctypes
import os
from collections import deque

import torch
from torch import Tensor

from apex.amp._amp_state import _amp_state

_PENDING = -1.0  # which no scale is


class _Slot:
    """Pinned memory for one number. Watching it for the copy's arrival costs the host far less than an event does."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty((), dtype=torch.float32, device="cpu", pin_memory=True)
        self.number = ctypes.c_float.from_address(self.tensor.data_ptr())


# Per update: where its reduced scale arrives, the device that sends it, and the scaler's number.
_in_flight: deque[tuple[_Slot, torch.device, int]] = deque()
_free: list[_Slot] = []


def record(loss_id: int, reduced: Tensor) -> None:
    """`reduced` is the scale after an overflow, or else zero."""
    if _amp_state.verbosity <= 0:
        return
    if not reduced.is_cuda:
        _report(loss_id, reduced.item())
    elif not torch.cuda.is_current_stream_capturing():
        flush()
        slot = _free.pop() if _free else _Slot()
        slot.number.value = _PENDING
        slot.tensor.copy_(reduced, non_blocking=True)
        _in_flight.append((slot, reduced.device, loss_id))


def flush(wait: bool = False) -> None:
    while _in_flight and (wait or _in_flight[0][0].number.value != _PENDING):
        slot, device, loss_id = _in_flight.popleft()
        if slot.number.value == _PENDING:
            torch.cuda.synchronize(device)
        _report(loss_id, slot.number.value)
        _free.append(slot)


def _report(loss_id: int, reduced: float) -> None:
    if reduced:  # scripts search their logs for these very words
        print(f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {reduced}")


def _forget() -> None:
    """A child cannot use its parent's CUDA, nor its pinned memory."""
    _inherited.extend([*(slot for slot, _, _ in _in_flight), *_free])
    _in_flight.clear()
    _free.clear()


_inherited: list[_Slot] = []  # freeing them would call CUDA
atexit.register(flush, wait=True)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
