"""Orthogonalises a stack of matrices by Newton-Schulz iterations, on torch's batched GEMMs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands

#: An iteration maps each singular value s to a s + b s**3 + c s**5.
Triple = tuple[float, float, float]

# Without the margin of 5%, rounding can carry a singular value past the point from which it diverges.
POLAR_EXPRESS: tuple[Triple, ...] = (
    *(
        (a / 1.05, b / 1.05**3, c / 1.05**5)
        for a, b, c in [
            (8.287212, -23.595887, 17.300387),
            (4.107059, -2.947850, 0.544843),
            (3.948691, -2.908902, 0.551819),
            (3.318420, -2.488488, 0.510049),
            (2.300652, -1.668904, 0.418807),
        ]
    ),
    (1.875, -1.25, 0.375),  # from here on the classical quintic, which converges to 1
)

#: How many elements are iterated at once, unless one matrix has more. It bounds the temporaries.
BATCH_ELEMENTS = 1 << 26

# Below this the squares in an fp32 norm underflow, and the norm would no longer bound the singular values.
_LEAST_NORM = 1e-12


def input_dtype(device_type: str, param_dtype: torch.dtype) -> torch.dtype:
    """Of the matrices to pass. Most CPUs multiply 16-bit matrices far more slowly than fp32 ones."""
    if param_dtype == torch.float64:
        return param_dtype
    return torch.bfloat16 if device_type == "cuda" else torch.float32


def as_result(matrices: Tensor) -> Tensor:
    """The same memory in the dtype of the iterations. Once normalised, matrices need fp16's digits and no range."""
    return matrices.view(torch.float16) if matrices.dtype == torch.bfloat16 else matrices


def orthogonalise(matrices: Tensor, iterations: Sequence[Triple], eps: float, gain: float) -> None:
    """Replaces each matrix of a contiguous [count, rows, columns], which is then to be read through `as_result`."""
    count, rows, columns = matrices.shape
    at_once = max(1, BATCH_ELEMENTS // (rows * columns))
    for batch in matrices.split(at_once) if count > at_once else [matrices]:
        result = as_result(batch)
        normalised = torch.empty_like(result)
        operands = Operands([batch.unbind(), normalised.unbind()], [1], _describe)
        arithmetic.scale(operands, arithmetic.norms(operands).clamp_(min=max(eps, _LEAST_NORM)).reciprocal_())
        if rows > columns:
            normalised, result = normalised.mT, result.mT
        _iterate(normalised, result, iterations, gain)


def _describe(row: int, column: int) -> str:
    return f"apex: matrix {row} of a stack"


def _iterate(x: Tensor, result: Tensor, iterations: Sequence[Triple], gain: float) -> None:
    """For matrices that are not tall."""
    if not iterations:
        torch.mul(x, gain, out=result)
        return
    *stages, last = _stages(iterations, is_wide=x.shape[2] > 1.5 * x.shape[1])
    for stage in stages:
        x = torch.bmm(_multiplier(x, stage), x)
    result.baddbmm_(_multiplier(x, last), x, beta=0, alpha=gain)


def _stages(iterations: Sequence[Triple], is_wide: bool) -> list[Sequence[Triple]]:
    """The Gram form takes several iterations on the small side alone, which pays for wide matrices.

    Rounding gives the Gram matrix negative eigenvalues, which each iteration multiplies by about a**2. So it is
    formed anew after the first two, whose a is largest, and then after every three.
    """
    if not is_wide:
        return [[triple] for triple in iterations]
    return [iterations[:2], *(iterations[start : start + 3] for start in range(2, len(iterations), 3))]


def _multiplier(x: Tensor, stage: Sequence[Triple]) -> Tensor:
    """The square Q for which Q x is x after these iterations."""
    gram = torch.bmm(x, x.mT)
    product = factor = _polynomial(gram, stage[0])
    for triple in stage[1:]:
        gram = torch.bmm(torch.bmm(factor, gram), factor.mT)
        factor = _polynomial(gram, triple)
        product = torch.bmm(factor, product)
    return product


def _polynomial(gram: Tensor, triple: Triple) -> Tensor:
    """With a on the diagonal, the products that use it need no addend, which torch would first copy."""
    a, b, c = triple
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(0, 1, 2).add_(a)
    return polynomial
