"""The activations of dense layers and of gates, numbered as in csrc/core/activation.h."""

from torch import Tensor
from torch.nn import functional

NONE, RELU, SIGMOID, GELU_TANH, GELU_ERF, SILU = range(6)

#: A dense layer's backward reads the output for these, and for the others the product without its bias.
KEEPS_OUTPUT = (RELU, SIGMOID)


def portable(x: Tensor, kind: int) -> Tensor:
    if kind in (GELU_TANH, GELU_ERF):
        return functional.gelu(x, approximate="tanh" if kind == GELU_TANH else "none")
    if kind == SILU:
        return functional.silu(x)
    return x.relu() if kind == RELU else x.sigmoid() if kind == SIGMOID else x
