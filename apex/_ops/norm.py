"""LayerNorm (centered) and RMSNorm: the checks, the dtype rules, autograd and the form in ordinary operators."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from apex import _torch
from apex._native import KERNEL_DTYPES
from apex._ops import backend, norm_rows, op, small
from apex._ops.backend import PLAIN_TYPES
from apex._ops.norm_rows import Shape, Spec

_HALF_DTYPES = (torch.float16, torch.bfloat16)

#: Elements that take a multiprocessor as long, in torch's norm, as a call of ours takes the host.
_ELEMENTS_PER_MULTIPROCESSOR = 500_000


def checked_shape(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> Shape:
    """`normalized_shape` as a tuple, once it is known to fit the tensors."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if _torch.is_tracing():  # sizes are tensors there; the portable form's operators check them
        return shape
    sizes = tuple(x.shape)  # a tuple is quicker to slice
    if not shape or sizes[-len(shape) :] != shape:
        raise RuntimeError(
            f"apex: the input's shape {sizes} must end in normalized_shape {shape}, which cannot be empty"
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
    """Only a GPU's autocast narrows a norm's result."""
    if not torch.is_autocast_enabled(backend.GPU) or not backend.is_on_gpu(x):
        return dtype
    return backend.autocast_dtype(x, dtype) or dtype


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


_graft_quickly = _torch.quick_apply(_Graft)


def _from_output(spec: Spec, x: Tensor) -> Spec:
    place_of_x = None
    if not torch.compiler.is_compiling():
        with torch.enable_grad():  # double backward needs x's place in the graph, but none of its memory
            place_of_x = _graft_quickly(x.new_empty(()).expand(x.shape), x)
    return Spec(*spec[:6], None, True, place_of_x)


def _if_small(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float,
    centered: bool,
    mixed: bool,
) -> Any:
    """A small call's result from torch's kernel, which also computes in fp32. None for any other call.

    It comes before every check and makes few calls, since torch's whole layer takes the time of a few dozen.
    """
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or not backend.is_on_gpu(x) or _torch.is_transforming():
        return None
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    kind = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    size, width = x.numel(), math.prod(shape)
    if not size or not width or kind not in KERNEL_DTYPES:
        return None
    is_uniform = (weight is None or weight.dtype is kind) and (bias is None or bias.dtype is kind)
    # torch gives a block of threads to each row, however short; packs its loads in fours; and takes one dtype.
    size = (size + size // width * 256) * (2 if width % 4 else 1) * (1 if is_uniform else 4)
    if not small.takes_torch(x, size / _ELEMENTS_PER_MULTIPROCESSOR):
        return None

    rows = total = (x if residual is None else x + residual).contiguous()
    dtype = kind if is_uniform else result_dtype(kind, weight, mixed)
    is_autocast = torch.is_autocast_enabled(backend.GPU)
    if is_autocast and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(backend.GPU)
    if not is_uniform or (dtype is not kind and kind is not torch.float32):
        rows, kind = rows.float(), torch.float32
        weight, bias = None if weight is None else weight.float(), None if bias is None else bias.float()
    would_widen = is_autocast and kind is not torch.float32
    if would_widen:  # a ``torch.autocast`` block would cost as much as the norm
        torch.set_autocast_enabled(backend.GPU, False)
    try:
        y = torch.layer_norm(rows, shape, weight, bias, eps) if centered else torch.rms_norm(rows, shape, weight, eps)
    except (RuntimeError, ValueError):
        checked_shape(x, shape, weight, bias)
        raise
    finally:
        if would_widen:
            torch.set_autocast_enabled(backend.GPU, True)
    y = y if dtype is kind else y.to(dtype)
    return y if residual is None else (y, total)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float,
    centered: bool,
    memory_efficient: bool,
    mixed: bool,
) -> Tensor:
    """The differentiable norm behind every module and function."""
    y = None if memory_efficient else _if_small(x, None, weight, bias, normalized_shape, eps, centered, mixed)
    if y is not None:
        return y
    shape = checked_shape(x, normalized_shape, weight, bias)
    dtype = _under_autocast(result_dtype(x.dtype, weight, mixed), x)
    kernel = backend.why_not_kernels(x, weight, bias) is None
    if not kernel and backend.why_not_function(x, weight, bias):
        return portable(x, weight, bias, list(shape), eps, centered).to(dtype)
    spec = Spec(shape, eps, centered, x.dtype, dtype, kernel)
    if not torch.is_grad_enabled():
        return norm_rows.forward(spec, x, None, weight, bias)[0]
    return NORM.apply(_from_output(spec, x) if memory_efficient else spec, x, weight, bias)


def record(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    centered: bool,
    memory_efficient: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The forward of the public Functions, whose first arguments are x, then any weight and bias."""
    spec = Spec(shape, eps, centered, x.dtype, dtype, backend.why_not_kernels(x, weight, bias) is None)
    return NORM.record(ctx, _from_output(spec, x) if memory_efficient else spec, x, weight, bias)


def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The backward of the same Functions: a gradient for each argument that `apply` was given."""
    wanted = ctx.needs_input_grad
    return (*NORM.gradients(ctx, wanted, dy), *[None] * len(wanted))[: len(wanted)]


def _portable_norm(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return portable(x, norm_rows.gain_of(spec, weight), bias, list(spec.shape), spec.eps, spec.centered).to(
        spec.y_dtype
    )


def _forward(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, op.Saved]:
    y, _, stats = norm_rows.forward(spec, x, None, weight, bias)
    return y, (y if spec.from_output else x, stats, weight, bias)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> op.Gradients:
    x, stats, weight, bias = saved
    dx, _, dweight, dbias = norm_rows.backward(spec, dy, x, stats, weight, bias, wanted[1] or wanted[2])
    return dx, dweight, dbias


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> op.Gradients:
    x, stats, weight, bias = saved
    if spec.from_output:
        with torch.no_grad():  # x less its mean, which a centered norm cannot tell from x
            unit = norm_rows.unit_from_output(x, norm_rows.gain_of(spec, weight), bias, spec.shape, spec.eps)
            x = unit / norm_rows.per_row(stats[0], unit, spec.shape)
        with torch.enable_grad():
            x = _Graft.apply(x, spec.place_of_x)
    return backend.portable_gradients(functools.partial(_portable_norm, spec), (x, weight, bias), dy)


NORM = op.Op(
    "Norm",
    portable=_portable_norm,
    forward=_forward,
    backward=_backward,
    portable_backward=_portable_backward,
    why_not=op.why_not_function,  # on any device, the passes keep less than autograd would
)


def _portable_with_sum(spec: Spec, x: Tensor, addend: Tensor, *affine: Any) -> tuple[Tensor, Tensor]:
    total = x + addend
    return _portable_norm(spec, total, *affine), total


def _forward_with_sum(
    spec: Spec, x: Tensor, addend: Tensor, weight: Tensor | None, bias: Tensor | None, row_max: Tensor | None = None
) -> tuple[Any, op.Saved]:
    y, total, stats = norm_rows.forward(spec, x, addend, weight, bias, row_max)
    return (y, total), (total, stats, weight, bias)


def _backward_with_sum(
    spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor | None, dsum: Tensor | None
) -> op.Gradients:
    if dy is None:
        return dsum, dsum, None, None
    total, stats, weight, bias = saved
    dx, daddend, dweight, dbias = norm_rows.backward(spec, dy, total, stats, weight, bias, wanted[2] or wanted[3], dsum)
    return dx, dx if daddend is None else daddend, dweight, dbias


def _portable_backward_with_sum(
    spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor | None, dsum: Tensor | None
) -> op.Gradients:
    if dy is None:
        return dsum, dsum, None, None
    grad, dweight, dbias = _portable_backward(spec, saved, wanted, dy)
    if grad is not None and dsum is not None:
        grad = grad + dsum
    return grad, grad, dweight, dbias


ADD_NORM = op.Op(
    "AddNorm",
    portable=_portable_with_sum,
    forward=_forward_with_sum,
    backward=_backward_with_sum,
    portable_backward=_portable_backward_with_sum,
    why_not=op.why_not_function,
    has_many_outputs=True,
)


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
    if not _torch.is_tracing() and residual.shape != x.shape:
        raise RuntimeError(
            f"apex: the residual's shape {tuple(residual.shape)} must equal the input's {tuple(x.shape)}"
        )
    if results := _if_small(x, residual, weight, bias, normalized_shape, eps, centered, False):
        return results
    shape = checked_shape(x, normalized_shape, weight, bias)
    sum_dtype = x.dtype if x.dtype == residual.dtype else torch.promote_types(x.dtype, residual.dtype)
    dtype = _under_autocast(result_dtype(sum_dtype, weight, False), x)
    kernel = backend.why_not_kernels(x, residual, weight, bias) is None and residual.is_floating_point()
    if not kernel and backend.why_not_function(x, residual, weight, bias):
        return _portable_with_sum(Spec(shape, eps, centered, sum_dtype, dtype, False), x, residual, weight, bias)
    # The kernel holds the term that has the sum's dtype.
    if x.dtype != sum_dtype:
        x, residual = residual.to(sum_dtype), x
    elif x is residual:  # torch.compile refuses a Function the same tensor twice
        residual = x.view_as(x)
    spec = Spec(shape, eps, centered, sum_dtype, dtype, kernel, None if residual.dtype == sum_dtype else residual.dtype)
    return ADD_NORM.apply(spec, x, residual, weight, bias)
