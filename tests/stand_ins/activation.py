"""Each activation and its slope, by its number."""

import torch

from apex._ops.activation import GELU_ERF, GELU_TANH, NONE, RELU, SIGMOID, SILU, portable
from tests.stand_ins.operands import require

_SLOPES = {
    NONE: torch.ones_like,
    RELU: lambda x: (x > 0).double(),
    SIGMOID: lambda x: x.sigmoid() * (-x).sigmoid(),
    GELU_TANH: lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"),
    GELU_ERF: lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x),
    SILU: lambda x: x.sigmoid() * (1 + x * (-x).sigmoid()),
}


def value(activation, x):
    require(activation in _SLOPES, "the number of an activation")
    return portable(x, activation).clone()


def slope(activation, x):
    require(activation in _SLOPES, "the number of an activation")
    return _SLOPES[activation](x)
