"""Orthogonalises stacks of matrices by Newton-Schulz iterations, on torch's batched GEMMs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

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

#: How many elements are worked on at once, unless one matrix has more. It bounds the temporaries.
BATCH_ELEMENTS = 3 << 25

# On an H100, mirroring an element costs as much as a product over 2,000. Strips must fill the GPU, in whole tiles.
_LEAST_MIRRORED_LENGTH, _MOST_STRIPS, _ELEMENTS_PER_STRIP, _TILE = 4096, 4, 1 << 22, 128

# Below this the squares in an fp32 norm underflow, and the norm would no longer bound the singular values.
_LEAST_NORM = 1e-12


_Item = TypeVar("_Item")


class Stack(NamedTuple):
    matrices: Tensor  # [count, rows, columns]
    gain: float  # of the results


def batches(items: Iterable[_Item], sizes: Iterable[int]) -> Iterator[list[_Item]]:
    """The items in order, as many at a time as BATCH_ELEMENTS allows."""
    batch: list[_Item] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if batch and total + size > BATCH_ELEMENTS:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def input_dtype(device_type: str, param_dtype: torch.dtype) -> torch.dtype:
    """Of the matrices to pass. Most CPUs multiply 16-bit matrices far more slowly than fp32 ones."""
    if param_dtype == torch.float64:
        return param_dtype
    return torch.bfloat16 if device_type == "cuda" else torch.float32


def as_result(matrices: Tensor) -> Tensor:
    """The same memory in the dtype of the iterations. Once normalised, matrices need fp16's digits and no range."""
    return matrices.view(torch.float16) if matrices.dtype == torch.bfloat16 else matrices


def orthogonalise(stacks: Sequence[Stack], iterations: Sequence[Triple], eps: float) -> None:
    """Replaces each matrix of contiguous stacks, which are then to be read through `as_result`."""
    results = [as_result(stack.matrices) for stack in stacks]
    given = [matrix for stack in stacks for matrix in stack.matrices.unbind()]
    operands = Operands([given, [matrix for result in results for matrix in result.unbind()]], [1], _describe)
    arithmetic.scale(operands, arithmetic.norms(operands).clamp_(min=max(eps, _LEAST_NORM)).reciprocal_())

    # Most products are of the small side alone, so stacks that agree in it share them.
    alike: dict[tuple[int, bool], list[Stack]] = {}
    for result, (_, gain) in zip(results, stacks, strict=True):
        count, rows, columns = result.shape
        x, at_once = result.mT if rows > columns else result, max(1, BATCH_ELEMENTS // (rows * columns))
        short, long = sorted((rows, columns))
        pieces = x.split(at_once) if count > at_once else [x]
        alike.setdefault((short, long > 1.5 * short), []).extend(Stack(piece, gain) for piece in pieces)
    for (_, is_wide), members in alike.items():
        for batch in batches(members, [member.matrices.numel() for member in members]):
            _iterate(batch, _stages(iterations, is_wide))


def _describe(row: int, column: int) -> str:
    return f"apex: matrix {row} of those to orthogonalise"


def _iterate(stacks: Sequence[Stack], stages: Sequence[Sequence[Triple]]) -> None:
    """In place, for matrices that are not tall and have equally many rows."""
    if not stages:
        for matrices, gain in stacks:
            matrices.mul_(gain)
        return
    xs = [matrices if len(stages) > 1 else matrices.clone() for matrices, _ in stacks]  # no product works in place
    for stage in stages[:-1]:
        xs = list(map(torch.bmm, _multipliers(xs, stage), xs))
    for (result, gain), multiplier, x in zip(stacks, _multipliers(xs, stages[-1]), xs, strict=True):
        result.baddbmm_(multiplier, x, beta=0, alpha=gain)


def _stages(iterations: Sequence[Triple], is_wide: bool) -> list[Sequence[Triple]]:
    """The Gram form takes several iterations on the small side alone, which pays for wide matrices.

    Rounding gives the Gram matrix negative eigenvalues, which each iteration multiplies by about a**2. So it is
    formed anew after the first two, whose a is largest, and then after every three.
    """
    if not (is_wide and iterations):
        return [[triple] for triple in iterations]
    return [iterations[:2], *(iterations[start : start + 3] for start in range(2, len(iterations), 3))]


def _multipliers(xs: Sequence[Tensor], stage: Sequence[Triple]) -> Sequence[Tensor]:
    """For each x, the square Q for which Q x is x after these iterations."""
    counts, side = [x.shape[0] for x in xs], xs[0].shape[1]

    def by_stack(squares: Tensor) -> Sequence[Tensor]:
        return squares.split_with_sizes(counts) if len(counts) > 1 else [squares]

    gram = xs[0].new_empty(sum(counts), side, side)
    for x, part in zip(xs, by_stack(gram), strict=True):
        _fill_gram(part, x)
    del part  # it would keep the first Gram matrices alive
    product = factor = _polynomial(gram, stage[0], keeps_gram=len(stage) > 1)
    for done, triple in enumerate(stage[1:], 2):
        gram = torch.bmm(torch.bmm(factor, gram), factor.mT)
        factor = _polynomial(gram, triple, keeps_gram=done < len(stage))
        product = torch.bmm(factor, product)
    return by_stack(product)


def _fill_gram(gram: Tensor, x: Tensor) -> None:
    """x x^T is symmetric, so of a large one only strips from the diagonal on are multiplied, and then mirrored."""
    side = x.shape[1]
    strips = min(_MOST_STRIPS, gram.numel() // _ELEMENTS_PER_STRIP) if x.shape[2] >= _LEAST_MIRRORED_LENGTH else 1
    if strips < 2:
        torch.bmm(x, x.mT, out=gram)
        return
    height = -(-side // (strips * _TILE)) * _TILE
    for start in range(0, side, height):
        rows, below = slice(start, start + height), slice(start + height, None)
        gram[:, rows, start:].baddbmm_(x[:, rows], x[:, start:].mT, beta=0)
        gram[:, below, rows] = gram[:, rows, below].mT


def _polynomial(gram: Tensor, triple: Triple, keeps_gram: bool) -> Tensor:
    """a + b G + c G**2. torch copies a product's addend first, so the square is completed on the diagonals instead."""
    a, b, c = triple
    if b * b >= 8 * abs(a * c):  # the completed square would be large beside a, and cancel its digits
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(0, 1, 2).add_(a)
        return polynomial
    diagonal = gram.diagonal(0, 1, 2)
    kept = diagonal.clone() if keeps_gram else None
    diagonal.add_(b / (2 * c))
    polynomial = torch.empty_like(gram).baddbmm_(gram, gram, beta=0, alpha=c)
    polynomial.diagonal(0, 1, 2).add_(a - b * b / (4 * c))
    if kept is not None:
        diagonal.copy_(kept)
    return polynomial
