"""LayerNorm and RMSNorm as modules, functions and autograd Functions. See docs/reference/normalization.md."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.fx
from torch import Tensor

from apex._ops import norm
from apex._torch import tensor_of
from apex.normalization._base import NormModule

_Sizes = int | Sequence[int]
_Gradients = tuple[Tensor | None, ...]


@torch.fx.wrap
def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: _Sizes,
    eps: float,
    memory_efficient: bool,
    centered: bool,
    mixed: bool = False,
) -> Tensor:
    return norm.normalize(x, weight, bias, normalized_shape, eps, centered, memory_efficient, mixed)


def _forward(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: _Sizes,
    eps: float,
    memory_efficient: bool,
    centered: bool,
    mixed: bool = False,
) -> Tensor:
    shape = norm.checked_shape(x, normalized_shape, weight, bias)
    dtype = norm.result_dtype(x.dtype, weight, mixed)
    return norm.record(ctx, x, weight, bias, shape, eps, centered, memory_efficient, dtype)


class FusedLayerNormFunction(torch.autograd.Function):
    """LayerNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: _Sizes, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _forward(ctx, input, None, None, normalized_shape, eps, memory_efficient, centered=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:
        return norm.gradients(ctx, grad_output)


class FusedLayerNormAffineFunction(torch.autograd.Function):
    """LayerNorm with a weight and a bias."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: _Sizes,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:
        return norm.gradients(ctx, grad_output)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    """LayerNorm whose result has the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: _Sizes,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True)


class FusedRMSNormFunction(torch.autograd.Function):
    """RMSNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: _Sizes, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _forward(ctx, input, None, None, normalized_shape, eps, memory_efficient, centered=False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:
        return norm.gradients(ctx, grad_output)


class FusedRMSNormAffineFunction(torch.autograd.Function):
    """RMSNorm with a weight."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: _Sizes,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, None, normalized_shape, eps, memory_efficient, centered=False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:
        return norm.gradients(ctx, grad_output)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    """RMSNorm whose result has the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: _Sizes,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _forward(ctx, input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True)


def fused_layer_norm(
    input: Tensor, normalized_shape: _Sizes, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """LayerNorm over the trailing `normalized_shape`, without parameters."""
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, centered=True)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: _Sizes,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm over the trailing `normalized_shape`."""
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: _Sizes,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm whose result has the weight's dtype."""
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True)


def fused_rms_norm(
    input: Tensor, normalized_shape: _Sizes, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm over the trailing `normalized_shape`, without parameters."""
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, centered=False)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: _Sizes, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm over the trailing `normalized_shape`."""
    return _normalize(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: _Sizes, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm whose result has the weight's dtype."""
    return _normalize(input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True)


def manual_rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """RMSNorm in ordinary operators. As in T5, the normalized input is rounded to a 16-bit weight's dtype first."""
    shape = norm.checked_shape(input, normalized_shape, weight, None)
    unit = norm.portable(input, None, None, list(shape), eps, centered=False)
    if weight is None:
        return unit.to(input.dtype)
    return weight * (unit.to(weight.dtype) if weight.element_size() == 2 else unit)


class FusedLayerNorm(NormModule):
    """LayerNorm over the trailing `normalized_shape`, with a `weight` and a `bias` unless not `elementwise_affine`.

    With `memory_efficient`, backward works from the output, so the input need not be kept.
    """

    if TYPE_CHECKING:
        bias: Tensor

    def __init__(
        self,
        normalized_shape: _Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, ("weight", "bias"))
        self.memory_efficient = memory_efficient
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return norm.scripted(input, self.weight, self.bias, list(self.normalized_shape), self.eps, True, False)
        weight, bias = tensor_of(self, "weight"), tensor_of(self, "bias")
        return _normalize(input, weight, bias, self.normalized_shape, self.eps, self.memory_efficient, centered=True)


class FusedRMSNorm(NormModule):
    """RMSNorm over the trailing `normalized_shape`, with a `weight` unless not `elementwise_affine`.

    With `memory_efficient`, backward works from the output, so the input need not be kept.
    """

    def __init__(
        self,
        normalized_shape: _Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, ("weight",))
        self.memory_efficient = memory_efficient
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return norm.scripted(input, self.weight, None, list(self.normalized_shape), self.eps, False, False)
        weight = tensor_of(self, "weight")
        return _normalize(input, weight, None, self.normalized_shape, self.eps, self.memory_efficient, centered=False)


def _require_affine(name: str, options: dict[str, Any]) -> None:
    if "elementwise_affine" in options:
        warnings.warn(f"{name} always has parameters; leave out `elementwise_affine`", stacklevel=3)
        if not options["elementwise_affine"]:
            raise RuntimeError(
                f"{name} cannot take elementwise_affine=False; use {name.removeprefix('Mixed')} for that"
            )


class MixedFusedLayerNorm(FusedLayerNorm):
    """A `FusedLayerNorm` whose result has the weight's dtype."""

    def __init__(
        self, normalized_shape: _Sizes, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        _require_affine("MixedFusedLayerNorm", kwargs)
        super().__init__(normalized_shape, eps, memory_efficient=memory_efficient)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return norm.scripted(input, self.weight, self.bias, list(self.normalized_shape), self.eps, True, True)
        weight, bias = tensor_of(self, "weight"), tensor_of(self, "bias")
        return _normalize(
            input, weight, bias, self.normalized_shape, self.eps, self.memory_efficient, centered=True, mixed=True
        )


class MixedFusedRMSNorm(FusedRMSNorm):
    """A `FusedRMSNorm` whose result has the weight's dtype."""

    def __init__(
        self, normalized_shape: _Sizes, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        _require_affine("MixedFusedRMSNorm", kwargs)
        super().__init__(normalized_shape, eps, memory_efficient=memory_efficient)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return norm.scripted(input, self.weight, None, list(self.normalized_shape), self.eps, False, True)
        weight = tensor_of(self, "weight")
        return _normalize(
            input, weight, None, self.normalized_shape, self.eps, self.memory_efficient, centered=False, mixed=True
        )
