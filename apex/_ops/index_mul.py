"""The two products of csrc/index_mul/index_mul.h. Their gradients call each other, so every order runs on kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend, indices, op

_gather_kernel = op.kernel("gather_multiply(Tensor table, Tensor values, Tensor index, Tensor(a!) output) -> ()")
_scatter_kernel = op.kernel(
    "scatter_multiply(Tensor first, Tensor second, Tensor index, Tensor order, Tensor starts, Tensor(a!) chunk_sums,"
    " Tensor(b!) table) -> ()"
)

_CHUNK = 128  # kChunk
# On an H100 the sort costs 45 µs however few the rows, in which torch's atomic additions take this many elements.
_LEAST_TO_SORT = 3 << 20


class ScatterSpec(NamedTuple):
    table_rows: int


def gather(table: Tensor, values: Tensor, index: Tensor) -> Tensor:
    """``table[index] * values``, for an int64 index."""
    return GATHER(None, table, values, index)


def _why_not(spec: object, first: Tensor, second: Tensor, index: Tensor) -> str | None:
    if reason := backend.why_not_kernels(first, second, index):
        return reason
    is_batched = not torch.compiler.is_compiling() and any(map(_torch.is_batched_gradient, (first, second)))
    return "a tensor is a batch of gradients" if is_batched else None


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _portable_gather(spec: None, table: Tensor, values: Tensor, index: Tensor) -> Tensor:
    indices.require((index >= 0) & (index < table.shape[0]), index, "index_mul_2d: an index must be a row of in1")
    # Widened, so that the table's gradient is summed in float32.
    return (_widen(table).index_select(0, index) * values).to(values.dtype)


def _gather_forward(spec: None, table: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, op.Saved]:
    output = backend.new_contiguous(values)
    _gather_kernel(table.contiguous(), values.contiguous(), index.contiguous(), output)
    return output, (table, values, index)


def _gather_backward(spec: None, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    table, values, index = saved
    grad = grad.contiguous()
    grad_table = SCATTER(ScatterSpec(table.shape[0]), grad, values, index) if wanted[0] else None
    return grad_table, gather(table, grad, index) if wanted[1] else None, None


GATHER = op.Op(
    "GatherMultiply",
    portable=_portable_gather,
    forward=_gather_forward,
    backward=_gather_backward,
    portable_backward=_gather_backward,
    why_not=_why_not,
)


def _why_not_scatter(spec: ScatterSpec, first: Tensor, second: Tensor, index: Tensor) -> str | None:
    if reason := _why_not(spec, first, second, index):
        return reason
    if torch.compiler.is_compiling() or first.numel() >= _LEAST_TO_SORT or torch.are_deterministic_algorithms_enabled():
        return None
    return "there are too few rows to pay for the sort"


def _portable_scatter(spec: ScatterSpec, first: Tensor, second: Tensor, index: Tensor) -> Tensor:
    """A table whose row m is the sum of ``first * second`` over the rows where the index is m."""
    products = _widen(first) * second
    return products.new_zeros(spec.table_rows, first.shape[1]).index_add(0, index, products).to(first.dtype)


def _scatter_forward(spec: ScatterSpec, first: Tensor, second: Tensor, index: Tensor) -> tuple[Tensor, op.Saved]:
    (rows, width), table_rows = first.shape, spec.table_rows
    # A radix sort's time goes with the width of its keys.
    key_type = torch.int16 if table_rows < 2**15 else torch.int32 if table_rows < 2**31 else torch.int64
    keys, order = index.to(key_type).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(table_rows + 1, dtype=key_type, device=index.device))
    chunk_sums = first.new_empty(rows // _CHUNK, width, dtype=torch.float32)
    table = first.new_empty(table_rows, width)
    _scatter_kernel(first.contiguous(), second.contiguous(), index.contiguous(), order, starts, chunk_sums, table)
    return table, (first, second, index)


def _scatter_backward(spec: ScatterSpec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    first, second, index = saved
    return gather(grad, second, index) if wanted[0] else None, gather(grad, first, index) if wanted[1] else None, None


SCATTER = op.Op(
    "ScatterMultiply",
    portable=_portable_scatter,
    forward=_scatter_forward,
    backward=_scatter_backward,
    portable_backward=_scatter_backward,
    why_not=_why_not_scatter,
)
