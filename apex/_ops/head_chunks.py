"""The GEMMs of a head, whose products hidden·Wᵀ + b exist one chunk at a time."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, dense_passes
from apex._ops.wide_product import add_product

# Every chunk reads and writes the weight's whole gradient, which takes a thousand rows of arithmetic or more to hide.
_LEAST_ROWS, _MOST_ROWS, ROW_MULTIPLE = 1024, 4096, 128
# Small heads take more rows than they are wide, as far as this many products, to save launches.
_FEW_PRODUCTS = 1 << 27
# cuBLAS has fast kernels only for rows of whole 16-byte packs, and its best for whole cache lines.
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 64

#: The dtypes in which the gradients of hidden, weight and bias are summed, or None for one that is not wanted.
Totals = Sequence[torch.dtype | None]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def whole(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """All the products at once, for a portable form."""
    return functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def most_rows(classes: int, features: int) -> int:
    """Of a chunk, by default. With as many rows as features, it takes the memory of the weight.

    A model twice as wide as the least chunk has activations beside which the largest one is small.
    """
    if features >= 2 * _LEAST_ROWS:
        return _MOST_ROWS
    return min(_MOST_ROWS, round_up(max(_LEAST_ROWS, features, _FEW_PRODUCTS // classes), ROW_MULTIPLE))


def sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, totals: Totals, chunk_size: int | None,
    visit: Callable[[slice, int, Tensor], None], by_classes: bool = False, frozen: int = 0,
) -> list[Tensor | None]:  # fmt: skip
    """Calls `visit(rows, first class, products)` for each chunk, and returns the gradients that `totals` asks for.

    If it asks for any, `visit` must overwrite the products with their gradient. Every GEMM here names its output, which
    also keeps autocast away from it.

    A chunk has all classes of some rows, so that the weight's gradient is a sum over chunks. `by_classes`, it has some
    classes of all rows, of which there must be one or more, and hidden's gradient is the sum.

    The weight's gradient leaves out its first `frozen` columns.
    """
    (rows, features), classes = hidden.shape, weight.shape[0]
    width = classes if classes % _ALIGNED_CLASSES == 0 else round_up(classes, _PADDED_CLASSES)
    new = hidden.new_empty if rows else hidden.new_zeros
    grad_hidden = None if totals[0] is None else new(rows, features, dtype=totals[0])
    grad_weight = None if totals[1] is None else new(width, features - frozen, dtype=totals[1])
    grad_bias = None if totals[2] is None else hidden.new_zeros(width, dtype=totals[2])
    if by_classes:
        height, breadth = rows, _even_share(width, max(_MOST_ROWS, _FEW_PRODUCTS // rows))
    else:
        height = chunk_size or _even_share(rows, most_rows(classes, 0 if grad_weight is None else features - frozen))
        breadth = width
    hidden = hidden.to(dtype)
    buffer = hidden.new_empty(min(height, rows) * min(breadth, width))

    for left in range(0, width, breadth):
        columns = min(breadth, width - left)
        w = _padded(_part(weight, left, breadth), columns, dtype)
        b = None if bias is None else _padded(_part(bias, left, breadth), columns, dtype)
        for top in range(0, rows, height):
            x = _part(hidden, top, height)
            products = buffer.as_strided((x.shape[0], columns), (columns, 1))
            if b is None:
                torch.mm(x, w.t(), out=products)
            else:
                torch.addmm(b, x, w.t(), out=products)
            # The padding's products are zero, and so is the gradient that they now stand for.
            unpadded = products if left + columns <= classes else products[:, : classes - left]
            visit(slice(top, top + height), left, unpadded)
            if grad_hidden is not None:
                add_product(_part(grad_hidden, top, height), products, w, beta=0 if left == 0 else 1)
            if grad_weight is not None:
                trained = x[:, frozen:] if frozen else x
                add_product(_part(grad_weight, left, breadth), products.t(), trained, beta=0 if top == 0 else 1)
            if grad_bias is not None:
                _part(grad_bias, left, breadth).add_(_column_sums(products, grad_bias.dtype))
    return [grad_hidden, *(None if total is None else total[:classes] for total in (grad_weight, grad_bias))]


def _part(tensor: Tensor, start: int, size: int) -> Tensor:
    return tensor if size >= tensor.shape[0] else tensor[start : start + size]


def _column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if backend.on_kernel(matrix):
        return cast(Tensor, dense_passes.backward(matrix, matrix.dtype, dtype)[1])
    return matrix.sum(0, dtype=dtype)


def _even_share(rows: int, most: int) -> int:
    """For each of the fewest chunks."""
    chunks = max(1, -(-rows // most))
    return round_up(max(1, -(-rows // chunks)), ROW_MULTIPLE)


def _padded(parameter: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    classes = parameter.shape[0]
    if classes == width:
        return parameter.to(dtype)
    padded = parameter.new_empty(width, *parameter.shape[1:], dtype=dtype)
    padded[:classes].copy_(parameter)
    padded[classes:].zero_()
    return padded
