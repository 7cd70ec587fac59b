"""The sigmoid focal loss of object detection."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.focal_loss import FOCAL_LOSS, Spec, check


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
        spec = Spec(num_real_classes, alpha, gamma, label_smoothing)
        tensors = (cls_output, cls_targets_at_level, num_positives_sum)
        if not FOCAL_LOSS.why_not(spec, *tensors):
            return super().apply(*tensors, *spec)
        check(spec, *tensors)
        return FOCAL_LOSS.portable(spec, *tensors)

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
        spec = Spec(num_real_classes, alpha, gamma, label_smoothing)
        check(spec, *tensors)
        return FOCAL_LOSS.record(ctx, spec, *tensors)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *FOCAL_LOSS.gradients(ctx, (True, False, False), grad_loss), None, None, None, None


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
    spec = Spec(num_real_classes, alpha, gamma, label_smoothing)
    check(spec, cls_output, cls_targets_at_level, num_positive_sum)
    return FOCAL_LOSS(spec, cls_output, cls_targets_at_level, num_positive_sum)
