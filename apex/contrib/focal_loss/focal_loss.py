"""The sigmoid focal loss of object detection."""

from typing import Any

import torch
from torch import Tensor

from apex._ops import focal_loss as ops


class FocalLoss(torch.autograd.Function):
    """``apply`` is `focal_loss`."""

    @classmethod
    def apply(
        cls,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positives_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        # torch.jit and torch.func cannot see through a Function. torch.compile can, and goes straight to `forward`.
        problem = ops.Problem(
            cls_output, cls_targets_at_level, num_positives_sum, num_real_classes, alpha, gamma, label_smoothing
        )
        if ops.on_kernel(problem):
            return super().apply(*problem)
        ops.check(problem)
        return ops.portable_forward(problem)

    @staticmethod
    def forward(
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positives_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        tensors = (cls_output, cls_targets_at_level, num_positives_sum)
        ctx.numbers = (num_real_classes, alpha, gamma, label_smoothing)
        problem = ops.Problem(*tensors, *ctx.numbers)
        ops.check(problem)
        ctx.save_for_backward(*tensors)
        return ops.forward(problem)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ops.backward(ops.Problem(*ctx.saved_tensors, *ctx.numbers), grad_loss), *[None] * 6


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The focal loss of logits [..., C] and class ids [...], summed and divided by ``num_positive_sum``.

    Target -2 drops its row, and any other negative target is background. Classes from ``num_real_classes`` on are
    padding. The result is a float32 scalar (float64 for float64 logits).
    """
    return FocalLoss.apply(
        cls_output, cls_targets_at_level, num_positive_sum, num_real_classes, alpha, gamma, label_smoothing
    )
