"""Dense layers whose bias and GELU are fused.

torch.jit and torch.func cannot see through a Function, so each `apply` takes torch's operators unless a kernel runs.
torch.compile can, and goes straight to `forward`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from apex._ops.activation import GELU_TANH, NONE
from apex._ops.dense import DENSE, Spec, run
from apex._torch import tensor_of

_Gradients = tuple[Tensor | None, ...]

_ONE_LAYER, _GELU_BETWEEN = Spec((NONE,)), Spec((GELU_TANH, NONE))


class FusedDenseFunc(torch.autograd.Function):
    """``apply(input, weight, bias)`` is ``input @ weight.T + bias``."""

    @classmethod
    def apply(cls, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if DENSE.why_not(_ONE_LAYER, input, weight, bias):
            return DENSE.portable(_ONE_LAYER, input, weight, bias)
        return super().apply(input, weight, bias)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return DENSE.record(ctx, _ONE_LAYER, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:  # type: ignore[override]
        return tuple(DENSE.gradients(ctx, ctx.needs_input_grad, grad_output))


class DenseNoBiasFunc(torch.autograd.Function):
    """``apply(input, weight)`` is ``input @ weight.T``, which leaves nothing to fuse."""

    @classmethod
    def apply(cls, input: Tensor, weight: Tensor) -> Tensor:
        return DENSE.portable(_ONE_LAYER, input, weight, None)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return DENSE.record(ctx, _ONE_LAYER, input, weight, None)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:  # type: ignore[override]
        return tuple(DENSE.gradients(ctx, (*ctx.needs_input_grad, False), grad_output)[:2])


class FusedDenseGeluDenseFunc(torch.autograd.Function):
    """``apply(input, weight1, bias1, weight2, bias2)`` is two dense layers with the tanh form of GELU between."""

    @classmethod
    def apply(
        cls, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        tensors = (input, weight1, bias1, weight2, bias2)
        if DENSE.why_not(_GELU_BETWEEN, *tensors):
            return DENSE.portable(_GELU_BETWEEN, *tensors)
        return super().apply(*tensors)

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        return DENSE.record(ctx, _GELU_BETWEEN, input, weight1, bias1, weight2, bias2)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> _Gradients:  # type: ignore[override]
        return tuple(DENSE.gradients(ctx, ctx.needs_input_grad, grad_output))


def _add_layer(module: nn.Module, suffix: str, in_features: int, out_features: int, bias: bool) -> None:
    module.register_parameter(f"weight{suffix}", nn.Parameter(torch.empty(out_features, in_features)))
    module.register_parameter(f"bias{suffix}", nn.Parameter(torch.empty(out_features)) if bias else None)


def _reset_like_linear(weight: Tensor, bias: Tensor | None) -> None:
    bound = weight.shape[1] ** -0.5 if weight.shape[1] else 0.0
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)


class FusedDense(nn.Module):
    """``nn.Linear``, with a kernel for the bias's gradient."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        _add_layer(self, "", in_features, out_features, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_like_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return run(_ONE_LAYER, input, tensor_of(self, "weight"), tensor_of(self, "bias"))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class FusedDenseGeluDense(nn.Module):
    """``nn.Linear``, ``nn.GELU(approximate="tanh")`` and ``nn.Linear``."""

    weight1: nn.Parameter
    bias1: nn.Parameter | None
    weight2: nn.Parameter
    bias2: nn.Parameter | None

    def __init__(self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        _add_layer(self, "1", in_features, intermediate_features, bias)
        _add_layer(self, "2", intermediate_features, out_features, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_like_linear(self.weight1, self.bias1)
        _reset_like_linear(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        first = tensor_of(self, "weight1"), tensor_of(self, "bias1")
        return run(_GELU_BETWEEN, input, *first, tensor_of(self, "weight2"), tensor_of(self, "bias2"))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.intermediate_features}, {self.out_features}, bias={self.bias1 is not None}"
