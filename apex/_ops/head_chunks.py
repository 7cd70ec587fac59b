"""The GEMMs of a head, whose products hidden·Wᵀ + b exist one chunk of rows at a time."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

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


def most_rows(classes: int, features: int) -> int:
    """Of a chunk, by default. With as many rows as features, it takes the memory of the weight.

    A model twice as wide as the least chunk has activations beside which the largest one is small.
    """
    if features >= 2 * _LEAST_ROWS:
        return _MOST_ROWS
    return min(_MOST_ROWS, round_up(max(_LEAST_ROWS, features, _FEW_PRODUCTS // classes), ROW_MULTIPLE))


def sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, totals: Totals, chunk_size: int | None,
    visit: Callable[[slice, Tensor], None],
) -> list[Tensor | None]:  # fmt: skip
    """Calls `visit(rows, products)` for each chunk, and returns the gradients that `totals` asks for.

    If it asks for any, `visit` must overwrite the products with their gradient. Every GEMM here names its output, which
    also keeps autocast away from it.
    """
    (rows, features), classes = hidden.shape, weight.shape[0]
    width = classes if classes % _ALIGNED_CLASSES == 0 else round_up(classes, _PADDED_CLASSES)
    new = hidden.new_empty if rows else hidden.new_zeros
    grad_hidden = None if totals[0] is None else new(rows, features, dtype=totals[0])
    grad_weight = None if totals[1] is None else new(width, features, dtype=totals[1])
    grad_bias = None if totals[2] is None else hidden.new_zeros(width, dtype=totals[2])
    hidden, weight = hidden.to(dtype), _padded(weight, width, dtype)
    bias = None if bias is None else _padded(bias, width, dtype)
    step = chunk_size or _even_share(rows, most_rows(classes, 0 if grad_weight is None else features))
    buffer = hidden.new_empty(min(step, rows), width)

    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        x, products = hidden[chunk], buffer[: rows - start]
        if bias is None:
            torch.mm(x, weight.t(), out=products)
        else:
            torch.addmm(bias, x, weight.t(), out=products)
        # The padding's products are zero, and so is the gradient that they now stand for.
        visit(chunk, products if width == classes else products[:, :classes])
        if grad_hidden is not None:
            add_product(grad_hidden[chunk], products, weight, beta=0)
        if grad_weight is not None:
            add_product(grad_weight, products.t(), x, beta=0 if start == 0 else 1)
        if grad_bias is not None:
            grad_bias += _column_sums(products, grad_bias.dtype)
    return [grad_hidden, *(None if total is None else total[:classes] for total in (grad_weight, grad_bias))]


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
