"""Loss scalers for loops that look for overflow and unscale by themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex.amp import _gradients
from apex.amp._properties import positive


class LossScaler:
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        positive("the loss scale", scale)
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A fixed scale stays as it is."""

    def scale_gradient(self, module: Any, grad_in: Iterable[Tensor | None], grad_out: Any) -> tuple[Tensor | None, ...]:
        """A module's backward hook that scales the gradients of its inputs."""
        return tuple(None if grad is None else grad * float(self.cur_scale) for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * float(self.cur_scale)).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """Falls by `scale_factor` at an overflow, to 1 at least, and rises by it every `scale_window` steps after that."""

    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        super().__init__(init_scale)
        positive("scale_factor", scale_factor)
        positive("scale_window", scale_window)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any gradient holds an inf or NaN."""
        grads = [param.grad for param in params if param.grad is not None]
        if not grads:
            return False
        flag = torch.zeros(1, dtype=torch.int32, device=grads[0].device)
        _gradients.check(list(filter(_gradients.is_regular, grads)), flag)
        for grad in grads:
            if not _gradients.is_regular(grad):
                _gradients.check_any(grad, flag)
        return bool(flag)

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1
