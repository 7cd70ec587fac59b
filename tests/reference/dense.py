"""Dense layers in float64, from their formulas."""

import math

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x * (x > 0),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "gelu": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "exact gelu": lambda x: x / 2 * (-x / math.sqrt(2)).erfc(),
    "silu": lambda x: x / (1 + (-x).exp()),
}


def stack(x, layers, dtype):
    """Each layer is (weight, bias, activation). Outputs are rounded to `dtype`, so that ReLU cuts where ours does."""
    for weight, bias, activation in layers:
        x = ACTIVATIONS[activation](x @ weight.T + (0 if bias is None else bias))
        x = x + (x.to(dtype) - x).detach()
    return x
