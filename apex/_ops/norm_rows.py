"""One forward or backward pass of a norm, outside autograd, on the kernels or in PyTorch.

Callers have checked the shapes. csrc/norm/norm.h has the formulas. `stats` is [1, rows] or [2, rows]: rstd, then
any means. They share a tensor because on small inputs each allocation shows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import op
from apex._ops.backend import as_output

_forward_kernel = op.kernel(
    "norm_forward(Tensor x, Tensor? addend, Tensor? weight, Tensor? bias, Tensor(a!) y, Tensor(b!)? sum,"
    " Tensor(c!) stats, int width, float eps, bool centered, float offset, Tensor(d!)? row_max=None) -> ()"
)
_backward_kernel = op.kernel(
    "norm_backward(Tensor dy, Tensor saved, Tensor stats, Tensor? weight, Tensor? bias, Tensor? dsum,"
    " Tensor(a!) dx, Tensor(b!)? daddend, Tensor(c!)? dweight, Tensor(d!)? dbias, Tensor(e!) workspace, int width,"
    " float eps, bool centered, bool from_output, float offset) -> ()"
)

# Each block of the backward kernel writes a row of partial sums. These bounds leave every GPU room to fill itself.
_MAX_BLOCKS = 1024
_MAX_PARTIAL_COLUMNS = 1 << 22

Shape = tuple[int, ...]


class Spec(NamedTuple):
    shape: Shape  # of a row
    eps: float
    centered: bool
    x_dtype: torch.dtype
    y_dtype: torch.dtype
    kernel: bool  # whether the kernels serve the tensors
    addend_dtype: torch.dtype | None = None  # unless it is x's
    from_output: bool = False  # backward works from y, so that x need not be kept
    place_of_x: Tensor | None = None  # with `from_output`, what stands for x in a double backward
    offset: float = 0.0  # added to a weight, in at least fp32


def _kernel_affine(weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Contiguous, of one dtype, and no bias without a weight."""
    if bias is None:
        return None if weight is None else weight.contiguous(), None
    if weight is None:
        weight = torch.ones_like(bias)
    elif weight.dtype != bias.dtype:
        weight, bias = weight.float(), bias.float()
    return weight.contiguous(), bias.contiguous()


def gain_of(spec: Spec, weight: Tensor | None) -> Tensor | None:
    """The weight with its offset."""
    if weight is None or spec.offset == 0:
        return weight
    return weight.to(torch.promote_types(weight.dtype, torch.promote_types(spec.x_dtype, torch.float32))) + spec.offset


def _wide(parameter: Tensor | None, shape: Shape, dtype: torch.dtype) -> Tensor | None:
    return None if parameter is None else parameter.reshape(shape).to(dtype)


def forward(
    spec: Spec,
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    row_max: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns y, x + addend in x's dtype (or None), and the stats.

    Any `row_max`, float32 [rows], is filled with each row's largest |y| as stored, or NaN if the row has one.
    """
    shape, eps, centered, _, dtype, kernel = spec[:6]
    x = x.contiguous()
    if kernel and (size := x.numel()):
        width = math.prod(shape)
        offset = 0.0 if weight is None else spec.offset
        weight, bias = _kernel_affine(weight, bias)
        y = torch.empty_like(x) if dtype == x.dtype else torch.empty_like(x, dtype=dtype)  # a keyword costs time
        stats = x.new_empty(2 if centered else 1, size // width, dtype=torch.float32)
        total = None
        if addend is not None:
            addend, total = addend.contiguous(), torch.empty_like(x)
        _forward_kernel(x, addend, weight, bias, y, total, stats, width, eps, centered, offset, row_max)
        return y, total, stats

    total = None if addend is None else x + addend.contiguous()
    wide = torch.promote_types(x.dtype, torch.float32)
    x = (x if total is None else total).to(wide)
    weight, bias = _wide(gain_of(spec, weight), shape, wide), _wide(bias, shape, wide)
    if centered:
        y, mean, rstd = torch.native_layer_norm(x, shape, weight, bias, eps)
        statistics = [rstd.flatten(), mean.flatten()]
    else:
        rstd = torch.rsqrt(x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps)
        y = x * rstd if weight is None else x * rstd * weight
        statistics = [rstd.flatten()]
    if dtype != wide:
        y = y.to(dtype)
    if row_max is not None:
        row_max.copy_(y.detach().flatten(-len(shape)).abs().amax(-1).flatten() if y.numel() else y.new_zeros(()))
    return y, None if total is None else as_output(total), torch.stack(statistics)


def unit_from_output(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, eps: float) -> Tensor:
    """Undoes the affine map, in at least fp32. The divisor keeps a magnitude of at least eps."""
    unit = y.to(torch.promote_types(y.dtype, torch.float32))
    weight, bias = _wide(weight, shape, unit.dtype), _wide(bias, shape, unit.dtype)
    if bias is not None:
        unit = unit - bias
    if weight is None:
        return unit
    least = max(eps, torch.finfo(unit.dtype).tiny)
    return unit / torch.where(weight < 0, weight.clamp(max=-least), weight.clamp(min=least))


def per_row(statistic: Tensor, like: Tensor, shape: Shape) -> Tensor:
    """A number per row, shaped to broadcast over the rows of `like`."""
    return statistic.reshape(like.shape[: -len(shape)] + (1,) * len(shape))


def backward(
    spec: Spec,
    dy: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wants_affine: bool,
    dsum: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns dx + dsum, the same in any `addend_dtype` (or None), dweight and dbias.

    `saved` is x, or y if `from_output`. The last two results are None for an absent parameter, or unless wanted.
    """
    shape, eps, centered, dtype, _, kernel, addend_dtype, from_output = spec[:8]
    if kernel and (size := dy.numel()):
        if saved.dtype != dy.dtype:  # a rare pair is widened, which loses nothing, to one that has a kernel
            saved, dy = saved.float(), dy.float() if from_output else dy
        dy, saved = dy.contiguous(), saved.contiguous()
        width = math.prod(shape)
        rows = size // width
        gain, shift = _kernel_affine(weight, bias)
        dx = torch.empty_like(dy, dtype=dtype)
        daddend = None if addend_dtype is None else torch.empty_like(dy, dtype=addend_dtype)
        dweight = torch.empty_like(gain) if wants_affine and gain is not None else None
        dbias = torch.empty_like(shift) if wants_affine and shift is not None else None
        blocks = 0 if dweight is None else min(rows, _MAX_BLOCKS, _MAX_PARTIAL_COLUMNS // width + 1)
        workspace = stats.new_empty(2 * (blocks * width + rows * (width // 1024)) + 4)
        dsum = None if dsum is None else dsum.contiguous()
        _backward_kernel(
            dy, saved, stats, gain, shift, dsum, dx, daddend, dweight, dbias, workspace,
            width, eps, centered, from_output, 0.0 if weight is None else spec.offset,
        )  # fmt: skip
        if gain is weight and shift is bias:
            return dx, daddend, dweight, dbias
    else:
        dx, dweight, dbias = _portable_backward(spec, dy, saved, stats, weight, bias)
        dx = (dx if dsum is None else dx + dsum).contiguous()
        dx, daddend = dx.to(dtype), None if addend_dtype is None else dx.to(addend_dtype)
    if not wants_affine:
        return dx, daddend, None, None
    return dx, daddend, _gradient_of(weight, dweight), _gradient_of(bias, dbias)


def _gradient_of(parameter: Tensor | None, grad: Tensor | None) -> Tensor | None:
    if parameter is None or grad is None:
        return None
    if grad.dtype == parameter.dtype and grad.shape == parameter.shape:
        return grad
    return grad.reshape(parameter.shape).to(parameter.dtype)


def _portable_backward(
    spec: Spec, dy: Tensor, saved: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape, eps, centered, from_output = spec.shape, spec.eps, spec.centered, spec.from_output
    wide = torch.promote_types(saved.dtype, torch.float32)
    dy, saved, rstd = dy.to(wide), saved.to(wide), per_row(stats[0], saved, shape).to(wide)
    weight, bias = _wide(gain_of(spec, weight), shape, wide), _wide(bias, shape, wide)
    if centered and not from_output and saved.numel():
        wanted = [True, weight is not None, bias is not None]
        mean = per_row(stats[1], saved, shape).to(wide)
        return torch.ops.aten.native_layer_norm_backward(dy, saved, shape, mean, rstd, weight, bias, wanted)

    row = tuple(range(-len(shape), 0))
    unit = unit_from_output(saved, weight, bias, shape, eps) if from_output else saved * rstd
    w = dy if weight is None else dy * weight
    dx = rstd * ((w - w.mean(row, keepdim=True) if centered else w) - unit * (w * unit).mean(row, keepdim=True))
    dweight = None if weight is None else (dy * unit).sum_to_size(shape)
    dbias = None if bias is None else dy.unsqueeze(0).sum_to_size(shape)  # a copy even where there is one row
    return dx, dweight, dbias
