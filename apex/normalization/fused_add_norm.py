"""Norms that add a residual in the same pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.fx
from torch import Tensor

from apex._ops import norm
from apex.normalization._base import NormModule


@torch.fx.wrap
def fused_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Returns the LayerNorm of ``input + residual``, and that sum."""
    return norm.add_and_normalize(input, residual, weight, bias, normalized_shape, eps, centered=True)


@torch.fx.wrap
def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, normalized_shape: int | Sequence[int], eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of ``input + residual``, and that sum."""
    return norm.add_and_normalize(input, residual, weight, None, normalized_shape, eps, centered=False)


class FusedAddLayerNorm(NormModule):
    """`fused_add_layer_norm` with the parameters, and so the checkpoints, of a `FusedLayerNorm`."""

    if TYPE_CHECKING:
        bias: Tensor

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, ("weight", "bias"))
        self.reset_parameters()

    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if torch.jit.is_scripting():
            total = input + residual
            return norm.scripted(
                total, self.weight, self.bias, list(self.normalized_shape), self.eps, True, False
            ), total
        return fused_add_layer_norm(input, residual, self.weight, self.bias, self.normalized_shape, self.eps)


class FusedAddRMSNorm(NormModule):
    """`fused_add_rms_norm` with the parameters, and so the checkpoints, of a `FusedRMSNorm`."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, ("weight",))
        self.reset_parameters()

    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if torch.jit.is_scripting():
            total = input + residual
            return norm.scripted(total, self.weight, None, list(self.normalized_shape), self.eps, False, False), total
        return fused_add_rms_norm(input, residual, self.weight, self.normalized_shape, self.eps)
