"""LayerNorm over rows of as many elements as the weight has, with a result of the weight's dtype."""

from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from apex._ops import norm
from apex._torch import is_tracing, tensor_of


def _row_shape(x: Tensor, gamma: Tensor, beta: Tensor | None) -> tuple[int, ...]:
    """The trailing dimensions of x that make one row."""
    if torch.jit.is_tracing():  # sizes are tensors there; the portable form's operators check them
        return tuple(gamma.shape)
    if beta is not None and beta.shape != gamma.shape:
        raise RuntimeError(f"apex: the bias's shape {tuple(beta.shape)} must equal the weight's {tuple(gamma.shape)}")
    width = 1
    for dims in range(1, x.dim() + 1):
        width *= x.shape[-dims]
        if width == gamma.numel():
            return tuple(x.shape[-dims:])
    raise RuntimeError(
        f"apex: the input's shape {tuple(x.shape)} must end in as many elements as the weight's {tuple(gamma.shape)}"
    )


class FastLayerNormFN(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        dtype = norm.result_dtype(x.dtype, gamma, mixed=True)
        return norm.record(ctx, x, gamma, beta, _row_shape(x, gamma, beta), epsilon, True, memory_efficient, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return norm.gradients(ctx, dy)


@torch.fx.wrap
def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    shape: tuple[int, ...] = weight.shape
    if is_tracing() or len(shape) != 1 or x.shape[-1:] != shape:
        shape = _row_shape(x, weight, bias)
        weight, bias = weight.reshape(shape), None if bias is None else bias.reshape(shape)
    return norm.normalize(x, weight, bias, shape, epsilon, True, memory_efficient, mixed=True)


class FastLayerNorm(nn.Module):
    """The same layer as `apex.normalization.MixedFusedLayerNorm`, at any `hidden_size`; its eps is `epsilon`."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.bias = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weight to ones and the bias to zeros."""
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return norm.scripted(x, self.weight, self.bias, list(self.weight.shape), self.epsilon, True, True)
        return _fast_layer_norm(
            x, tensor_of(self, "weight"), tensor_of(self, "bias"), self.epsilon, self.memory_efficient
        )
