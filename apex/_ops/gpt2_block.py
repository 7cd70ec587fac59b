"""All of a GPT-2 block but its attention, as two autograd nodes:

    qkv = norm₁(x)·W + b                                                             before the attention
    s = x + dropout(attended·W + b);   y = s + dropout(gelu(norm₂(s)·W + b)·W + b)   after it

At GPT-2's sizes the host takes longer to issue a step than the GPU to run it, so the aim is few nodes and launches.
One launch casts every weight, GEMMs write the weights' gradients in fp32, and the norms take in the residual sums.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, dense, norm, norm_rows, wide_product

_dropout_backward = torch.ops.aten.native_dropout_backward.default


class Settings(NamedTuple):
    dtype: torch.dtype  # of the GEMMs' operands
    eps: tuple[float, float]
    dropouts: tuple[float, float]
    kernel: bool


def block(
    x: Tensor, norms: Sequence[Tensor], layers: Sequence[Tensor], settings: Settings, attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """`norms` and `layers` list the weight and the bias of each in turn. A layer's weight is [in, out]."""
    operands = _converted(layers, settings.dtype)
    qkv, rows = _BeforeAttention.apply(x.flatten(0, -2), *norms[:2], *layers[:2], operands[:2], settings)
    attended = attend(qkv.view(*x.shape[:-1], qkv.shape[1])).flatten(0, -2).to(settings.dtype)
    return _AfterAttention.apply(attended, rows, *norms[2:], *layers[2:], operands[2:], settings).view(x.shape)


def _converted(parameters: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if all(parameter.dtype == dtype for parameter in parameters):
        return parameters
    copies = [torch.empty_like(parameter, dtype=dtype) for parameter in parameters]
    with torch.no_grad():
        torch._foreach_copy_(copies, list(parameters))
    return copies


class _BeforeAttention(torch.autograd.Function):
    """It returns x too, so that the norm's backward kernel adds the gradient that comes by the residual path."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        *parameters, (weight, bias), ctx.settings = arguments
        normed, _, stats = _normalize(x, None, parameters[:2], 0, ctx.settings)
        ctx.save_for_backward(x, *parameters, weight, normed, stats)
        return torch.addmm(bias, normed, weight), x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, *parameters, weight, normed, stats = ctx.saved_tensors
        settings, wanted = ctx.settings, ctx.needs_input_grad

        def portable(x: Tensor, *parameters: Tensor) -> Tensor:
            return _portable_layer(_portable_norm(x, parameters[:2], 0, settings), *parameters[2:])

        with dense.without_autocast(x):
            if not backend.backward_on_kernel(grad):
                dx, *others = backend.portable_gradients(portable, (x, *parameters), grad)
                return None if dx is None else dx + grad_residual, *others, None, None
            grad, *of_layer = _layer_backward(grad, normed, weight, parameters[2:], wanted[3:5])
            dx, _, *of_norm = _norm_backward(grad, grad_residual, x, stats, parameters[:2], wanted[1:3], 0, settings)
        return dx, *of_norm, *of_layer, None, None


class _AfterAttention(torch.autograd.Function):
    """Its parameters are those of the norm, of the attention's projection, and of the layers up and down."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, x: Tensor, *arguments: Any) -> Tensor:
        *parameters, (out, out_bias, up, up_bias, down, down_bias), ctx.settings = arguments
        branch, first_mask = _dropout(torch.addmm(out_bias, attended, out), ctx.settings.dropouts[0])
        normed, total, stats = _normalize(x, branch, parameters[:2], 1, ctx.settings)
        hidden, product = dense.layer_forward(normed, dense.Layer(up.t(), up_bias, dense.GELU))
        branch, second_mask = _dropout(torch.addmm(down_bias, hidden, down), ctx.settings.dropouts[1])
        values = (total, stats, normed, product, hidden, first_mask, second_mask)
        ctx.save_for_backward(attended, x, *parameters, out, up, up_bias, down, *values)
        return total + branch

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        attended, x, *parameters, out, up, up_bias, down = saved[:-7]
        total, stats, normed, product, hidden, first_mask, second_mask = saved[-7:]
        settings, wanted = ctx.settings, ctx.needs_input_grad[2:]
        first_rate, second_rate = settings.dropouts

        def portable(attended: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
            total = x + _masked(_portable_layer(attended, *parameters[2:4]), first_mask, first_rate)
            hidden = _portable_layer(_portable_norm(total, parameters[:2], 1, settings), *parameters[4:6])
            branch = _portable_layer(functional.gelu(hidden, approximate="tanh"), *parameters[6:])
            return total + _masked(branch, second_mask, second_rate)

        with dense.without_autocast(x):
            if not backend.backward_on_kernel(dy):
                return *backend.portable_gradients(portable, (attended, x, *parameters), dy), None, None
            grad = _masked(dy.to(settings.dtype), second_mask, second_rate)
            grad, *of_down = _layer_backward(grad, hidden, down, parameters[6:], wanted[6:8])
            grad, *of_up = _layer_backward(grad, normed, up, parameters[4:6], wanted[4:6], product, up_bias)
            dx, grad, *of_norm = _norm_backward(grad, dy, total, stats, parameters[:2], wanted[:2], 1, settings)
            grad = _masked(dx if grad is None else grad, first_mask, first_rate)
            grad, *of_out = _layer_backward(grad, attended, out, parameters[2:4], wanted[2:4])
        return grad, dx, *of_norm, *of_out, *of_up, *of_down, None, None


def _dropout(x: Tensor, rate: float) -> tuple[Tensor, Tensor | None]:
    """It draws the same random numbers as ``nn.Dropout``."""
    return torch.native_dropout(x, rate, True) if rate else (x, None)


def _masked(x: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    return x if mask is None else _dropout_backward(x, mask, 1 / (1 - rate) if rate < 1 else 0.0)


def _normalize(x: Tensor, addend: Tensor | None, affine: Sequence[Tensor], index: int, settings: Settings) -> Any:
    gain, offset = affine
    eps = settings.eps[index]
    return norm_rows.forward(x, addend, gain, offset, x.shape[1:], eps, True, settings.dtype, settings.kernel)


def _norm_backward(
    grad: Tensor, grad_residual: Tensor, x: Tensor, stats: Tensor, affine: Sequence[Tensor], wanted: Sequence[bool],
    index: int, settings: Settings,
) -> Any:  # fmt: skip
    """The gradients of x, of the second norm's addend if its dtype is another, and of `affine`."""
    gain, offset = affine
    addend_dtype = settings.dtype if index == 1 and settings.dtype != x.dtype else None
    return norm_rows.backward(
        grad, x, stats, gain, offset, x.shape[1:], settings.eps[index], True, False, x.dtype, any(wanted),
        settings.kernel, grad_residual, addend_dtype,
    )  # fmt: skip


def _layer_backward(
    grad: Tensor, x: Tensor, weight: Tensor, parameters: Sequence[Tensor], wanted: Sequence[bool],
    gelu_product: Tensor | None = None, gelu_bias: Tensor | None = None,
) -> Any:  # fmt: skip
    """The gradients of x and of `parameters`, whose weight the GEMM read as `weight`."""
    layer = dense.Layer(weight.t(), gelu_bias, dense.NONE if gelu_product is None else dense.GELU)
    grad, grad_bias = dense.activation_backward(grad, layer, gelu_product, parameters[1].dtype if wanted[1] else None)
    grad_weight = wide_product.product(x.t(), grad, parameters[0].dtype) if wanted[0] else None
    return grad.mm(layer.weight), grad_weight, grad_bias


def _portable_norm(x: Tensor, affine: Sequence[Tensor], index: int, settings: Settings) -> Tensor:
    return norm.portable(x, affine[0], affine[1], [x.shape[1]], settings.eps[index], True).to(settings.dtype)


def _portable_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias.to(x.dtype), x, weight.to(x.dtype))
