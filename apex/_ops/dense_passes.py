"""What the kernels do between GEMMs, outside autograd: csrc/dense/dense.h, and csrc/elementwise/elementwise.h."""

import torch
from torch import Tensor

from apex._ops import op
from apex._ops.activation import NONE
from apex._ops.backend import contiguous

_forward_kernel = op.kernel(
    "bias_activation_forward(Tensor product, Tensor? bias, int activation, Tensor(a!) output) -> ()"
)
_backward_kernel = op.kernel(
    "bias_activation_backward(Tensor? grad_output, Tensor? bias, int activation, Tensor? saved, Tensor? mask,"
    " float scale, Tensor(a!)? grad_product, Tensor(b!)? partials, Tensor(c!)? grad_bias) -> ()"
)
_sum_kernel = op.kernel("scaled_sum(Tensor first, Tensor? second, Tensor? factor, Tensor(a!) output) -> ()")

# The bias's gradient is summed in slabs of rows: enough of them to fill a GPU, in a workspace that stays in its cache.
_ROWS_PER_SLAB, _MOST_SLABS, _MOST_PARTIALS = 32, 512, 1 << 19


def activate(product: Tensor, bias: Tensor | None, kind: int) -> Tensor:
    """act(product + bias). The bias may have another dtype."""
    product = product.contiguous()
    output = torch.empty_like(product)
    _forward_kernel(product, contiguous(bias), kind, output)
    return output


def backward(
    grad: Tensor,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    kind: int = NONE,
    kept: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float = 1.0,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The product's gradient in `dtype` and, given a `bias_dtype`, the bias's.

    Args:
        kept: of `dtype`; the output for `activation.KEEPS_OUTPUT`, else the product without its bias.
        mask: of a dropout after the activation, which multiplied what it kept by `scale`.
        overwrite: the caller owns `grad`, so that its memory can take the result.
    """
    converts = mask is not None or grad.dtype != dtype
    if kind != NONE and converts:
        grad = backward(grad, dtype, None, mask=mask, scale=scale, overwrite=overwrite)[0]
        mask, overwrite = None, True
    writes = converts or kind != NONE
    if not writes and bias_dtype is None:
        return grad, None

    grad = grad.contiguous()
    in_place = writes and overwrite and grad.dtype == dtype
    result = grad if in_place else torch.empty_like(grad, dtype=dtype) if writes else None
    partials = grad_bias = None
    if bias_dtype is not None:
        columns = grad.shape[-1]
        slabs = 1 + min(
            grad.numel() // (_ROWS_PER_SLAB * columns + 1), _MOST_SLABS - 1, _MOST_PARTIALS // (columns + 1)
        )
        partials = grad.new_empty(slabs, columns, dtype=torch.float32)
        grad_bias = grad.new_empty(columns, dtype=bias_dtype)
    bias, kept = (None, None) if kind == NONE else (contiguous(bias), contiguous(kept))
    _backward_kernel(None if in_place else grad, bias, kind, kept, contiguous(mask), scale, result, partials, grad_bias)
    return grad if result is None else result, grad_bias


def add(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of tensors of one shape and any dtypes."""
    first = first.contiguous()
    output = torch.empty_like(first, dtype=dtype)
    _sum_kernel(first, second.contiguous(), None, output)
    return output


def multiply(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """x times one fp32 number."""
    x = x.contiguous()
    output = torch.empty_like(x, dtype=dtype)
    _sum_kernel(x, None, factor, output)
    return output
