"""What the norm modules share."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn


class NormModule(nn.Module):
    """Not a ``torch.nn.LayerNorm``: trainers choose weight decay by that type, so deriving from it changes results."""

    if TYPE_CHECKING:  # TorchScript would hold a None parameter to the annotation
        weight: Tensor

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float, elementwise_affine: bool, parameters: Sequence[str]
    ) -> None:
        super().__init__()
        sizes = [normalized_shape] if isinstance(normalized_shape, numbers.Integral) else normalized_shape
        self.normalized_shape = torch.Size(sizes)  # type: ignore[arg-type]
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        for name in parameters:
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )

    def reset_parameters(self) -> None:
        """Sets the weight to ones and any bias to zeros."""
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
