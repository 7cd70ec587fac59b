"""A multi-layer perceptron whose biases and activations are fused."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._ops import dense
from apex._ops.activation import NONE, RELU, SIGMOID
from apex._ops.dense import DENSE
from apex._torch import tensor_of

_ACTIVATIONS = {"none": NONE, "relu": RELU, "sigmoid": SIGMOID}


def _spec(activation: int, count: int) -> dense.Spec:
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(f"the MLP's activation is {activation!r}; use 0 (none), 1 (relu) or 2 (sigmoid)")
    return dense.Spec((activation,) * count)


def _arguments(bias: int, activation: int, input: Tensor, *parameters: Tensor) -> tuple[Any, ...]:
    """The spec and the tensors, as `DENSE` takes them."""
    if not parameters or (bias and len(parameters) % 2):
        expected = "the weights and then as many biases" if bias else "at least one weight"
        raise RuntimeError(f"after its input the MLP takes {expected}, not {len(parameters)} tensors")
    count = len(parameters) // 2 if bias else len(parameters)
    layers = [tensor for i in range(count) for tensor in (parameters[i], parameters[count + i] if bias else None)]
    return _spec(activation, count), input, *layers


class MlpFunction(torch.autograd.Function):
    """``apply(bias, activation, input, *weights, *biases)``, where ``bias`` says whether there are any biases."""

    @classmethod
    def apply(cls, bias: int, activation: int, input: Tensor, *parameters: Tensor) -> Tensor:
        # torch.jit and torch.func cannot see through a Function. torch.compile can, and goes straight to `forward`.
        arguments = _arguments(bias, activation, input, *parameters)
        if DENSE.why_not(*arguments):
            return DENSE.portable(*arguments)
        return super().apply(bias, activation, input, *parameters)

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        arguments = _arguments(bias, activation, *args)
        ctx.has_biases, ctx.count = bool(bias), len(arguments[0].activations)
        return DENSE.record(ctx, *arguments)

    @staticmethod
    def backward(ctx: Any, grad_o: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wants_input, *wants = ctx.needs_input_grad[2:]
        wanted = [wants_input]
        for i in range(ctx.count):
            wanted += [wants[i], ctx.has_biases and wants[ctx.count + i]]
        grads = DENSE.gradients(ctx, wanted, grad_o)
        return None, None, grads[0], *grads[1::2], *(grads[2::2] if ctx.has_biases else ())


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """`MlpFunction.apply`, in the autocast dtype where there is one."""
    return dense.run(*_arguments(bias, activation, *args))


class MLP(nn.Module):
    """Dense layers between the widths in ``mlp_sizes``. The activation follows each of them, **the last included**."""

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise TypeError(f"MLP: activation is {activation!r}; use 'none', 'relu' or 'sigmoid'")
        if len(mlp_sizes) < 2:
            raise ValueError(f"MLP: mlp_sizes is {mlp_sizes}; list the input's width and then each layer's")
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = 1 if bias else 0
        self.activation = _ACTIVATIONS[activation]
        for index, (in_features, out_features) in enumerate(itertools.pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(out_features, in_features)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(out_features)))
        self.reset_parameters()

    # Looked up at each use: `to_empty`, FSDP and DataParallel all replace a module's parameters.
    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers if self.bias else 0)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / max(sum(weight.shape), 1)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / max(len(bias), 1)))

    def forward(self, input: Tensor) -> Tensor:
        layers: list[Tensor | None] = []
        for index in range(self.num_layers):
            layers += tensor_of(self, f"weight_{index}"), tensor_of(self, f"bias_{index}") if self.bias else None
        return dense.run(_spec(self.activation, self.num_layers), input, *layers)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={list(_ACTIVATIONS)[self.activation]!r}"
