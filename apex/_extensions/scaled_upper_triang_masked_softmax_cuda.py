"""Single passes of causal softmax(scale · x) over square matrices, on any device."""

from torch import Tensor

from apex._ops import softmax


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax.forward(input, None, scale_factor, causal=True)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax.backward(output_grads, softmax_results, scale_factor, causal=True)
