"""All of a GPT-2 block but its attention, as two autograd nodes:

    qkv = norm₁(x)·W + b                                                             before the attention
    s = x + dropout(attended·W + b);   y = s + dropout(gelu(norm₂(s)·W + b)·W + b)   after it

At GPT-2's sizes the host can take longer to issue a step than the GPU to run it, so the aim is few nodes, launches and
checks. One launch casts every weight, GEMMs write the weights' gradients in fp32, and the norms take in residual sums.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._ops import backend, dense_passes, norm, norm_rows, wide_product
from apex._ops.activation import GELU_TANH, NONE

_dropout_backward = torch.ops.aten.native_dropout_backward.default


class Settings(NamedTuple):
    dtype: torch.dtype  # of the GEMMs' operands
    eps: tuple[float, float]
    dropouts: tuple[float, float]
    kernel: bool


def block(x: Tensor, parameters: Sequence[Tensor], settings: Settings, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """x is [b, s, h]. `parameters` has the weight and bias of two norms [h], then of four layers [in, out]."""
    norms, layers = parameters[:4], parameters[4:]
    operands = _converted(layers, settings.dtype)
    qkv, x = _before_attention(x, *norms[:2], *layers[:2], operands[:2], settings)
    return _after_attention(attend(qkv).to(settings.dtype), x, *norms[2:], *layers[2:], operands[2:], settings)


def _converted(parameters: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if all(parameter.dtype == dtype for parameter in parameters):
        return parameters
    copies = [torch.empty_like(parameter, dtype=dtype) for parameter in parameters]
    with torch.no_grad():
        _torch.foreach_copy(copies, list(parameters))
    return copies


class _BeforeAttention(torch.autograd.Function):
    """It returns x too, so that the norm's backward kernel adds the gradient that comes by the residual path."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        *parameters, (weight, bias), settings = arguments
        normed, _, stats = _normalize(x, None, parameters[:2], settings.eps[0], settings)
        rows = normed.flatten(0, 1)
        ctx.settings = settings
        ctx.save_for_backward(x, *parameters, weight, rows, stats)
        return torch.addmm(bias, rows, weight).view(*x.shape[:2], weight.shape[1]), x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, *parameters, weight, normed, stats = ctx.saved_tensors
        settings, wanted = ctx.settings, ctx.needs_input_grad
        eps = settings.eps[0]

        def portable(x: Tensor, *parameters: Tensor) -> Tensor:
            return _portable_layer(_portable_norm(x, parameters[:2], eps, settings), *parameters[2:])

        with backend.without_autocast(x):
            if not backend.backward_on_kernel(grad):
                dx, *others = backend.portable_gradients(portable, (x, *parameters), grad)
                return None if dx is None else dx + grad_residual, *others, None, None
            grad, *of_layer = _layer_backward(grad.flatten(0, 1), normed, weight, parameters[2:], wanted[3:5], settings)
            dx, _, *of_norm = _norm_backward(grad, grad_residual, x, stats, parameters[:2], wanted[1:3], eps, settings)
        return dx, *of_norm, *of_layer, None, None


class _AfterAttention(torch.autograd.Function):
    """Its parameters are those of the norm, of the attention's projection, and of the layers up and down."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, x: Tensor, *arguments: Any) -> Tensor:
        *parameters, (out, out_bias, up, up_bias, down, down_bias), settings = arguments
        first_rate, second_rate = settings.dropouts
        branch, first_mask = _dropout(torch.addmm(out_bias, attended.flatten(0, 1), out).view(x.shape), first_rate)
        normed, total, stats = _normalize(x, branch, parameters[:2], settings.eps[1], settings)
        rows = normed.flatten(0, 1)
        product = rows.mm(up)
        if settings.kernel:
            hidden = dense_passes.activate(product, up_bias, GELU_TANH)
        else:
            hidden = functional.gelu(product + up_bias, approximate="tanh")
        branch, second_mask = _dropout(torch.addmm(down_bias, hidden, down).view(x.shape), second_rate)
        ctx.settings = settings
        values = (total, stats, rows, product, hidden, first_mask, second_mask)
        ctx.save_for_backward(attended, x, *parameters, out, up, up_bias, down, *values)
        return total + branch

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        attended, x, *parameters, out, up, up_bias, down = saved[:-7]
        total, stats, normed, product, hidden, first_mask, second_mask = saved[-7:]
        settings, wanted = ctx.settings, ctx.needs_input_grad[2:]
        eps, (first_rate, second_rate) = settings.eps[1], settings.dropouts

        def portable(attended: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
            total = x + _masked(_portable_layer(attended, *parameters[2:4]), first_mask, first_rate)
            hidden = _portable_layer(_portable_norm(total, parameters[:2], eps, settings), *parameters[4:6])
            branch = _portable_layer(functional.gelu(hidden, approximate="tanh"), *parameters[6:])
            return total + _masked(branch, second_mask, second_rate)

        with backend.without_autocast(x):
            if not backend.backward_on_kernel(dy):
                return *backend.portable_gradients(portable, (attended, x, *parameters), dy), None, None
            grad = _masked(dy.to(settings.dtype), second_mask, second_rate).flatten(0, 1)
            grad, *of_down = _layer_backward(grad, hidden, down, parameters[6:], wanted[6:8], settings)
            grad, *of_up = _layer_backward(grad, normed, up, parameters[4:6], wanted[4:6], settings, product, up_bias)
            dx, grad, *of_norm = _norm_backward(
                grad, dy, total, stats, parameters[:2], wanted[:2], eps, settings, has_addend=True
            )
            grad = _masked(dx if grad is None else grad, first_mask, first_rate).flatten(0, 1)
            grad, *of_out = _layer_backward(grad, attended.flatten(0, 1), out, parameters[2:4], wanted[2:4], settings)
        return grad.view(attended.shape), dx, *of_norm, *of_out, *of_up, *of_down, None, None


_before_attention, _after_attention = backend.eager_apply(_BeforeAttention), backend.eager_apply(_AfterAttention)


def _dropout(x: Tensor, rate: float) -> tuple[Tensor, Tensor | None]:
    """It draws the same random numbers as ``nn.Dropout``."""
    return torch.native_dropout(x, rate, True) if rate else (x, None)


def _masked(x: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    return x if mask is None else _dropout_backward(x, mask, 1 / (1 - rate) if rate < 1 else 0.0)


def _normalize(x: Tensor, addend: Tensor | None, affine: Sequence[Tensor], eps: float, settings: Settings) -> Any:
    gain, offset = affine
    spec = norm_rows.Spec(x.shape[2:], eps, True, x.dtype, settings.dtype, settings.kernel)
    return norm_rows.forward(spec, x, addend, gain, offset)


def _norm_backward(
    grad: Tensor, grad_residual: Tensor, x: Tensor, stats: Tensor, affine: Sequence[Tensor], wanted: Sequence[bool],
    eps: float, settings: Settings, has_addend: bool = False,
) -> Any:  # fmt: skip
    """The gradients of x, of any addend if its dtype is another, and of `affine`."""
    gain, offset = affine
    addend_dtype = settings.dtype if has_addend and settings.dtype != x.dtype else None
    spec = norm_rows.Spec(x.shape[2:], eps, True, x.dtype, settings.dtype, settings.kernel, addend_dtype)
    return norm_rows.backward(spec, grad.view(x.shape), x, stats, gain, offset, any(wanted), grad_residual)


def _layer_backward(
    grad: Tensor, x: Tensor, weight: Tensor, parameters: Sequence[Tensor], wanted: Sequence[bool], settings: Settings,
    gelu_product: Tensor | None = None, gelu_bias: Tensor | None = None,
) -> Any:  # fmt: skip
    """The gradients of the matrix x and of `parameters`, whose weight the GEMM read as `weight`."""
    activation = NONE if gelu_product is None else GELU_TANH
    bias_dtype = parameters[1].dtype if wanted[1] else None
    if settings.kernel:
        grad, grad_bias = dense_passes.backward(grad, grad.dtype, bias_dtype, activation, gelu_product, gelu_bias)
    else:
        if gelu_product is not None:
            grad = torch.ops.aten.gelu_backward(grad, gelu_product + gelu_bias, approximate="tanh")
        grad_bias = grad.sum(0, dtype=bias_dtype) if wanted[1] else None
    grad_weight = wide_product.product(x.t(), grad, parameters[0].dtype) if wanted[0] else None
    return functional.linear(grad, weight), grad_weight, grad_bias


def _portable_norm(x: Tensor, affine: Sequence[Tensor], eps: float, settings: Settings) -> Tensor:
    return norm.portable(x, affine[0], affine[1], [x.shape[2]], eps, True).to(settings.dtype)


def _portable_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight.to(x.dtype).t(), bias.to(x.dtype))
