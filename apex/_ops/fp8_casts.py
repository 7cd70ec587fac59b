"""Casts of a matrix to FP8, on the kernels or in PyTorch. csrc/fp8/fp8.h has the layouts, and formats.h the scales.

A tensor's leading dimensions count as rows. Callers see to it that none is empty, and that widths are multiples of 16.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, gated, op

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT, MOST_PARTS, _STAMPS = 16, 3, 512
_TOP = {E4M3: 8, E5M2: 15}  # the largest value is 1.75 times 2 to this power

_GATED = "Tensor first, Tensor? up, int activation, bool gate_last"
_TARGET = (
    "bool rowwise, Tensor(a!) maxima, Tensor(b!)? by_rows, Tensor(c!)? row_scales, Tensor(d!)? by_columns,"
    " Tensor(e!)? column_scales"
)
_cast_kernel = op.kernel(
    "fp8_cast(Tensor first, Tensor? second, Tensor? third, bool stacked, Tensor? row_maxima, bool is_measured,"
    f" Tensor(f!)? hash, Tensor(g!)? stamps, {_TARGET}) -> ()"
)
_gated_kernel = op.kernel(
    f"fp8_cast_gated({_GATED}, Tensor(a!) by_rows, Tensor(b!) row_scales, Tensor(c!)? bounds) -> ()"
)
_gradients_kernel = op.kernel(
    f"fp8_cast_gated_gradients({_GATED}, Tensor grad, Tensor? bounds, Tensor(f!) product_maxima, Tensor(g!)? product,"
    f" Tensor(h!)? product_scales, {_TARGET}) -> ()"
)


class Form(NamedTuple):
    """What a cast is to make."""

    rowwise: bool
    dtype: torch.dtype
    by_rows: bool
    by_columns: bool


class Cast(NamedTuple):
    """A layout times its scales, which are [its rows, 1] or [1, 1], gives the values. None where it was not made."""

    maxima: Any
    by_rows: Any
    row_scales: Any
    by_columns: Any  # the transpose, with zeros up to a multiple of 16 columns
    column_scales: Any


class Kept(NamedTuple):
    """Both layouts of a matrix in E4M3, which `refresh` keeps true to it."""

    cast: Cast
    stamps: Tensor  # for each share, the hash of the matrix that it was last cast from, or 0
    hash: Any = None  # of the matrix in one forward pass, which has a tensor of its own for it


def cast(
    parts: Sequence[Tensor],
    form: Form,
    stacked: bool = False,
    maxima: Tensor | None = None,
    row_maxima: Tensor | None = None,
) -> Cast:
    """Of up to MOST_PARTS matrices of one dtype, which lie side by side, or one below the other if `stacked`.

    The pass that finds the maxima is spared by those of an earlier cast, or without `rowwise` by each row's.
    """
    first = parts[0]
    if not on_kernel(first):
        return portable(torch.cat([part.flatten(0, -2) for part in parts], 0 if stacked else 1), form, maxima)
    result = _allocate(first, *_joined_sizes(parts, stacked), form, maxima)
    _cast_kernel(*_operands(parts), stacked, row_maxima, maxima is not None, None, None, form.rowwise, *result)
    return result


def new_kept(shapes: Sequence[torch.Size], device: torch.device, rowwise: bool, stacked: bool) -> Kept:
    """For matrices of these shapes. It is filled by the first `refresh`."""
    stamps = torch.zeros(_STAMPS, dtype=torch.int64, device=device)
    sizes = _joined_sizes([torch.empty(shape, device="meta") for shape in shapes], stacked)
    return Kept(_allocate(stamps, *sizes, Form(rowwise, E4M3, True, True), None), stamps)


def refresh(kept: Kept, parts: Sequence[Tensor], rowwise: bool, stacked: bool, maxima: Tensor | None = None) -> Cast:
    """Reads the parts once, and casts them only if they have changed. The device decides, so a graph can too.

    Given an earlier call's maxima it reads nothing, unless a call since then has cast other values.
    """
    result = Cast(torch.empty_like(kept.cast.maxima) if maxima is None else maxima, *kept.cast[1:])
    _cast_kernel(*_operands(parts), stacked, None, maxima is not None, kept.hash, kept.stamps, rowwise, *result)
    return result


def cast_gated(first: Tensor, up: Tensor | None, spec: gated.Spec, wants_bounds: bool) -> Cast:
    """A gated activation's product by rows, each with its own scale. Its `maxima` are any bounds, [rows, 2].

    Like the next function, it is for tensors that the kernels serve.
    """
    rows, columns = _sizes_of_product(first, up)
    by_rows, scales = first.new_empty(rows, columns, dtype=E4M3), first.new_empty(rows, 1, dtype=torch.float32)
    bounds = scales.new_empty(rows, 2) if wants_bounds else None
    _gated_kernel(_aligned(first), _aligned(up), *spec, by_rows, scales, bounds)
    return Cast(bounds, by_rows, scales, None, None)


def cast_gated_gradients(
    grad: Tensor, first: Tensor, up: Tensor | None, spec: gated.Spec, form: Form, bounds: Any, wants_product: bool
) -> tuple[Cast, Cast]:
    """The gate's and the value's gradients side by side, in `spec`'s order, and any product again by columns.

    It takes the bounds from `cast_gated` exactly if it is not `rowwise`.
    """
    rows, columns = _sizes_of_product(first, up)
    result = _allocate(first, rows, 2 * columns, form, None)
    product = _allocate(first, rows, columns, Form(form.rowwise, E4M3, False, wants_product), None)
    inputs = _aligned(first), _aligned(up), *spec, _aligned(grad), bounds
    _gradients_kernel(*inputs, product.maxima, product.by_columns, product.column_scales, form.rowwise, *result)
    return result, product


def portable(matrix: Tensor, form: Form, maxima: Tensor | None = None) -> Cast:
    """The same bits as the kernel's."""
    matrix, (rows, columns) = matrix.float(), matrix.shape
    if maxima is None:
        sizes = matrix.abs()
        maxima = torch.cat([sizes.amax(0), sizes.amax(1)]) if form.rowwise else sizes.amax().view(1)
    of_columns, of_rows = (maxima[:columns], maxima[columns:]) if form.rowwise else (maxima, maxima)
    by_rows: Any = _quantised(matrix, of_rows, form.dtype) if form.by_rows else (None, None)
    by_columns: Any = (None, None)
    if form.by_columns:
        by_columns = _quantised(functional.pad(matrix.t(), (0, -rows % ALIGNMENT)), of_columns, form.dtype)
    return Cast(maxima, *by_rows, *by_columns)


def _quantised(matrix: Tensor, maxima: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exponents = (maxima.view(torch.int32) + 0x1FFFFF >> 23) - _TOP[dtype]
    scales = (exponents.clamp(min=1) << 23).view(torch.float32).where(maxima.isfinite(), torch.nan).unsqueeze(1)
    limit = 1.75 * 2 ** _TOP[dtype]
    # torch.compile would drop a `contiguous` that one size does not need, though padding by 0 keeps a transpose.
    return (matrix / scales).clamp(-limit, limit).to(dtype, memory_format=torch.contiguous_format), scales


def on_kernel(x: Tensor) -> bool:
    """torch.compile fuses the portable form with its neighbours."""
    return not torch.compiler.is_compiling() and backend.on_kernel(x)


def _aligned(x: Any) -> Any:
    """A parameter may lie anywhere in a flat buffer."""
    is_ready = x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0)
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def _operands(parts: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return *map(_aligned, parts), *(None,) * (MOST_PARTS - len(parts))


def _joined_sizes(parts: Sequence[Tensor], stacked: bool) -> tuple[int, int]:
    columns = parts[0].shape[-1]
    rows = parts[0].numel() // columns
    for part in parts[1:]:
        rows, columns = (rows + part.shape[0], columns) if stacked else (rows, columns + part.shape[-1])
    return rows, columns


def _sizes_of_product(first: Tensor, up: Tensor | None) -> tuple[int, int]:
    columns = first.shape[-1]
    return first.numel() // columns, columns // 2 if up is None else columns


def _allocate(like: Tensor, rows: int, columns: int, form: Form, maxima: Tensor | None) -> Cast:
    rowwise, dtype, wants_rows, wants_columns = form
    by_rows = row_scales = by_columns = column_scales = None
    if maxima is None:
        maxima = like.new_empty(columns + rows if rowwise else 1, dtype=torch.float32)
    if wants_rows:
        by_rows, row_scales = like.new_empty(rows, columns, dtype=dtype), maxima.new_empty(rows if rowwise else 1, 1)
    if wants_columns:
        by_columns = like.new_empty(columns, rows + -rows % ALIGNMENT, dtype=dtype)
        column_scales = row_scales if wants_rows and not rowwise else maxima.new_empty(columns if rowwise else 1, 1)
    return Cast(maxima, by_rows, row_scales, by_columns, column_scales)
