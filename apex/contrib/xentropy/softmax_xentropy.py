"""Fused softmax cross-entropy with label smoothing."""

from typing import Any

import torch
from torch import Tensor

from apex._ops import backend, cross_entropy
from apex._ops.cross_entropy import CROSS_ENTROPY, Spec


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """``apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)`` gives one loss for each row.

    Logits are [N, V] and labels [N]. Rows labelled ``padding_idx``, **class 0 by default**, have zero loss and
    gradient; any other label outside [0, V) gives a NaN loss. Losses are float32 (float64 for float64 logits), so
    ``half_to_float`` has no effect.
    """

    @classmethod
    def apply(
        cls, logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = 0, half_to_float: bool = False
    ) -> Tensor:
        # torch.jit and torch.func cannot see through a Function. torch.compile can, and goes straight to `forward`.
        if backend.on_kernel(logits, labels):
            return super().apply(logits, labels, smoothing, padding_idx, half_to_float)
        cross_entropy.check(logits, labels, smoothing)
        return cross_entropy.portable(Spec(smoothing, padding_idx), logits, labels)

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        cross_entropy.check(logits, labels, smoothing)
        return CROSS_ENTROPY.record(ctx, Spec(smoothing, padding_idx), logits, labels)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *CROSS_ENTROPY.gradients(ctx, (True, False), grad_loss), None, None, None
