"""LayerNorm (centered) and RMSNorm: the checks, the dtype rules, autograd and the form in ordinary operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops import backend, norm_rows
from apex._ops.norm_rows import Shape

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def checked_shape(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> Shape:
    """`normalized_shape` as a tuple, once it is known to fit the tensors."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if torch.jit.is_tracing():  # sizes are tensors there; the portable form's operators check them
        return shape
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"apex: the input's shape {tuple(x.shape)} must end in normalized_shape {shape}, which cannot be empty"
        )
    if weight is not None and weight.shape != shape:
        raise RuntimeError(f"apex: the weight's shape {tuple(weight.shape)} must equal normalized_shape {shape}")
    if bias is not None and bias.shape != shape:
        raise RuntimeError(f"apex: the bias's shape {tuple(bias.shape)} must equal normalized_shape {shape}")
    return shape


def result_dtype(input_dtype: torch.dtype, weight: Tensor | None, mixed: bool) -> torch.dtype:
    """The weight's dtype for the mixed forms, and for fp32 input to a 16-bit layer; else the input's."""
    if not input_dtype.is_floating_point:
        raise RuntimeError(f"apex: a norm takes floating-point input, not {input_dtype}; convert it with .float()")
    if weight is not None and (mixed or (input_dtype == torch.float32 and weight.dtype in _HALF_DTYPES)):
        return weight.dtype
    return input_dtype


def _under_autocast(dtype: torch.dtype, x: Tensor) -> torch.dtype:
    if x.is_cuda and dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return dtype


def portable(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int], eps: float, centered: bool
) -> Tensor:
    """The norm in ordinary operators, left in fp32 or float64. TorchScript can compile it."""
    x = x.contiguous().to(torch.float64 if x.dtype == torch.float64 else torch.float32)
    if weight is not None:
        weight = weight.reshape(shape).to(x.dtype)
    if bias is not None:
        bias = bias.reshape(shape).to(x.dtype)
    if centered:
        return torch.layer_norm(x, shape, weight, bias, eps)
    unit = x * torch.rsqrt((x * x).mean([-1 - dim for dim in range(len(shape))], keepdim=True) + eps)
    return unit if weight is None else unit * weight


def scripted(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int], eps: float, centered: bool, mixed: bool
) -> Tensor:
    """What a module runs in TorchScript, which can follow neither `normalize` nor `result_dtype`."""
    if list(x.shape[-len(shape) :]) != shape:
        raise RuntimeError(f"apex: the input's shape {x.shape} must end in normalized_shape {shape}")
    y = portable(x, weight, bias, shape, eps, centered)
    if weight is not None:  # noqa: SIM102  (TorchScript narrows an Optional only in a test of its own)
        if mixed or (x.dtype == torch.float32 and weight.element_size() == 2):
            return y.to(weight.dtype)
    return y.to(x.dtype)


class _Graft(torch.autograd.Function):
    """`value`, standing in for `source` in the graph."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def forward(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    centered: bool,
    memory_efficient: bool,
    dtype: torch.dtype,
    kernel: bool | None = None,
) -> Tensor:
    """The forward of every norm's ``autograd.Function``, whose first arguments are x, then any weight and bias."""
    if kernel is None:
        kernel = backend.on_kernel(x, weight, bias)
    y, _, stats = norm_rows.forward(x, None, weight, bias, shape, eps, centered, dtype, kernel)
    ctx.settings = (shape, eps, centered, bool(memory_efficient), x.dtype, kernel)
    ctx.save_for_backward(y if memory_efficient else x, stats, weight, bias)
    if memory_efficient and not torch.compiler.is_compiling():
        # Double backward needs x's place in the graph, but none of its memory.
        with torch.enable_grad():
            ctx.place_of_x = _Graft.apply(x.new_empty(()).expand(x.shape), x)
    return y


def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The backward of the same Functions: a gradient for each argument that `apply` was given."""
    count = len(ctx.needs_input_grad)
    return (*_gradients(ctx, dy), *[None] * count)[:count]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, stats, weight, bias = ctx.saved_tensors
    shape, eps, centered, from_output, dtype, kernel = ctx.settings
    if backend.backward_on_kernel(dy):
        wants_affine = any(ctx.needs_input_grad[1:3])
        dx, _, dweight, dbias = norm_rows.backward(
            dy, saved, stats, weight, bias, shape, eps, centered, from_output, dtype, wants_affine, kernel
        )
        return dx, dweight, dbias
    if from_output:
        with torch.no_grad():  # x less its mean, which a centered norm cannot tell from x
            x = norm_rows.unit_from_output(saved, weight, bias, shape, eps) / norm_rows.per_row(stats[0], saved, shape)
        with torch.enable_grad():
            saved = _Graft.apply(x, ctx.place_of_x)
    return _portable_gradients(dy, saved, weight, bias, shape, eps, centered)


def _portable_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, eps: float, centered: bool
) -> tuple[Tensor | None, ...]:
    def form(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return portable(x, weight, bias, list(shape), eps, centered).to(dy.dtype)

    return backend.portable_gradients(form, (x, weight, bias), dy)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
        return forward(ctx, x, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, dy), None


_apply_eagerly = backend.eager_apply(_Norm)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    centered: bool,
    memory_efficient: bool,
    mixed: bool,
) -> Tensor:
    """The differentiable norm behind every module and function, for a `shape` that has been checked."""
    dtype = _under_autocast(result_dtype(x.dtype, weight, mixed), x)
    kernel = backend.on_kernel(x, weight, bias)
    if not kernel and not backend.takes_function(x, weight, bias):
        return portable(x, weight, bias, list(shape), eps, centered).to(dtype)
    if not torch.is_grad_enabled():
        return norm_rows.forward(x, None, weight, bias, shape, eps, centered, dtype, kernel)[0]
    settings = (shape, eps, centered, memory_efficient, dtype, kernel)
    if torch.compiler.is_compiling():
        return _Norm.apply(x, weight, bias, settings)
    return _apply_eagerly(x, weight, bias, settings)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor, weight: Tensor | None, bias: Tensor | None, settings: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None]:
        shape, eps, centered, dtype, kernel = settings
        y, total, stats = norm_rows.forward(x, addend, weight, bias, shape, eps, centered, dtype, kernel)
        ctx.save_for_backward(total, stats, weight, bias)
        ctx.settings = (shape, eps, centered, kernel, None if addend.dtype == x.dtype else addend.dtype)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return dsum, dsum, None, None, None
        total, stats, weight, bias = ctx.saved_tensors
        shape, eps, centered, kernel, addend_dtype = ctx.settings
        if backend.backward_on_kernel(dy) and (dsum is None or backend.backward_on_kernel(dsum)):
            dx, daddend, dweight, dbias = norm_rows.backward(
                dy, total, stats, weight, bias, shape, eps, centered, False, total.dtype,
                any(ctx.needs_input_grad[2:4]), kernel, dsum, addend_dtype,
            )  # fmt: skip
            return dx, dx if daddend is None else daddend, dweight, dbias, None
        grad, dweight, dbias = _portable_gradients(dy, total, weight, bias, shape, eps, centered)
        if grad is not None and dsum is not None:
            grad = grad + dsum
        return grad, grad, dweight, dbias, None


def add_and_normalize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    shape = checked_shape(x, normalized_shape, weight, bias)
    if not torch.jit.is_tracing() and residual.shape != x.shape:
        raise RuntimeError(
            f"apex: the residual's shape {tuple(residual.shape)} must equal the input's {tuple(x.shape)}"
        )
    sum_dtype = x.dtype if x.dtype == residual.dtype else torch.promote_types(x.dtype, residual.dtype)
    dtype = _under_autocast(result_dtype(sum_dtype, weight, False), x)
    if not backend.takes_function(x, residual, weight, bias):
        total = x + residual
        return portable(total, weight, bias, list(shape), eps, centered).to(dtype), total
    # The kernel holds the term that has the sum's dtype.
    if x.dtype != sum_dtype:
        x, residual = residual.to(sum_dtype), x
    elif x is residual:  # torch.compile refuses a Function the same tensor twice
        residual = x.view_as(x)
    kernel = residual.is_floating_point() and backend.on_kernel(x, residual, weight, bias)
    return _AddNorm.apply(x, residual, weight, bias, (shape, eps, centered, dtype, kernel))
