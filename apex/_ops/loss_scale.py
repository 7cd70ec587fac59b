"""One update of a dynamic loss scale: a single launch, where torch's operators take a dozen."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, op

_kernel = op.kernel(
    "update_loss_scale(Tensor overflow, Tensor(a!) scale, Tensor(b!) clean_updates, Tensor(c!) skip, float factor,"
    " float least, float greatest, float window) -> ()"
)


class Schedule(NamedTuple):
    factor: float
    least: float  # above zero
    greatest: float
    window: float  # clean updates before the scale grows


def update(schedule: Schedule, overflow: Tensor, scale: Tensor, clean_updates: Tensor) -> Tensor:
    """Changes the last two in place, for CUDA graphs. Returns the reduced scale after an overflow, and else zero."""
    if overflow.dtype == torch.int32 and backend.why_not_kernels(scale, overflow) is None:
        skip = torch.empty_like(scale)
        _kernel(overflow, scale, clean_updates, skip, *schedule)
        return skip
    overflowed = overflow.to(scale.device).reshape(()) != 0
    grows = clean_updates.add_(1).masked_fill_(overflowed, 0) >= schedule.window
    clean_updates.masked_fill_(grows, 0)
    larger = (scale * schedule.factor).clamp_(max=schedule.greatest)
    smaller = (scale / schedule.factor).clamp_(min=schedule.least)
    torch.where(overflowed, smaller, torch.where(grows, larger, scale), out=scale)
    return scale * overflowed
