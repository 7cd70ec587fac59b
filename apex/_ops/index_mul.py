"""The two products of csrc/index_mul/index_mul.h. Their gradients call each other, so every order runs on kernels."""

from typing import Any

import torch
from torch import Tensor

from apex._ops import backend, indices

_library = torch.library.Library("apex", "FRAGMENT")
_library.define("gather_multiply(Tensor table, Tensor values, Tensor index, Tensor(a!) output) -> ()")
_library.define(
    "scatter_multiply(Tensor first, Tensor second, Tensor index, Tensor order, Tensor starts, Tensor(a!) chunk_sums,"
    " Tensor(b!) table) -> ()"
)
_library.impl("gather_multiply", lambda *args: None, "Meta")
_library.impl("scatter_multiply", lambda *args: None, "Meta")

_CHUNK = 128  # kChunk
# On an H100 the sort costs 45 µs however few the rows, in which torch's atomic additions take this many elements.
_LEAST_TO_SORT = 3 << 20


def gather(table: Tensor, values: Tensor, index: Tensor) -> Tensor:
    """``table[index] * values``, for an int64 index."""
    if _on_kernel(table, values, index):
        return _Gather.apply(table, values, index)
    indices.require((index >= 0) & (index < table.shape[0]), index, "index_mul_2d: an index must be a row of in1")
    # Widened, so that the table's gradient is summed in float32.
    return (_widen(table).index_select(0, index) * values).to(values.dtype)


def scatter(first: Tensor, second: Tensor, index: Tensor, table_rows: int) -> Tensor:
    """A table whose row m is the sum of ``first * second`` over the rows where the index is m."""
    if _on_kernel(first, second, index) and _is_worth_sorting(first):
        return _Scatter.apply(first, second, index, table_rows)
    products = _widen(first) * second
    return products.new_zeros(table_rows, first.shape[1]).index_add(0, index, products).to(first.dtype)


def _on_kernel(first: Tensor, second: Tensor, index: Tensor) -> bool:
    if not backend.on_kernel(first, second, index):
        return False
    with torch.no_grad():  # either may be a batch of gradients; create_graph is no obstacle here
        return backend.backward_on_kernel(first) and backend.backward_on_kernel(second)


def _is_worth_sorting(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.numel() >= _LEAST_TO_SORT or torch.are_deterministic_algorithms_enabled()


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, values: Tensor, index: Tensor) -> Tensor:
        output = values.new_empty(values.shape)
        torch.ops.apex.gather_multiply.default(table.contiguous(), values.contiguous(), index.contiguous(), output)
        ctx.save_for_backward(table, values, index)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        table, values, index = ctx.saved_tensors
        grad = grad.contiguous()
        grad_table = scatter(grad, values, index, table.shape[0]) if ctx.needs_input_grad[0] else None
        return grad_table, gather(table, grad, index) if ctx.needs_input_grad[1] else None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, index: Tensor, table_rows: int) -> Tensor:
        rows, width = first.shape
        # A radix sort's time goes with the width of its keys.
        key_type = torch.int16 if table_rows < 2**15 else torch.int32 if table_rows < 2**31 else torch.int64
        keys, order = index.to(key_type).sort(stable=True)
        starts = torch.searchsorted(keys, torch.arange(table_rows + 1, dtype=key_type, device=index.device))
        chunk_sums = first.new_empty(rows // _CHUNK, width, dtype=torch.float32)
        table = first.new_empty(table_rows, width)
        torch.ops.apex.scatter_multiply.default(
            first.contiguous(), second.contiguous(), index.contiguous(), order, starts, chunk_sums, table
        )
        ctx.save_for_backward(first, second, index)
        return table

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        first, second, index = ctx.saved_tensors
        grad_first = gather(grad, second, index) if ctx.needs_input_grad[0] else None
        return grad_first, gather(grad, first, index) if ctx.needs_input_grad[1] else None, None, None
