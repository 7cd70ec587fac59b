"""Scaling, sums and norms of lists: the portable forms of csrc/optim/arithmetic.h.

Without an output column, the result replaces column 0. `nonfinite` becomes 1 on an inf or NaN.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor.layout import Row
from apex._ops.multi_tensor.operands import Kernel, Operands, Outcome, gathered, widened
from apex._ops.multi_tensor.table import Pass, Scalar


def scale(operands: Operands, factor: Scalar, nonfinite: Tensor | None = None, skip: Scalar = 0.0) -> None:
    """y = factor * x, unless `skip` is not zero. The flag judges x."""
    operands.run(_SCALE, lambda _: (factor,), [len(operands.columns) - 1], skip, nonfinite)


def scale_with_norms(operands: Operands, factor: Scalar, nonfinite: Tensor | None = None) -> Tensor:
    """y = factor * x, returning the L2 norm of each x."""
    return operands.run(_SCALE_WITH_NORM, lambda _: (factor,), [len(operands.columns) - 1], nonfinite=nonfinite)[0]


def axpby(
    operands: Operands, a: Scalar, b: Scalar, nonfinite: Tensor | None = None, judge: tuple[bool, bool] = (False, False)
) -> None:
    """z = a * x + b * y. `judge` says which of x and y the flag looks at."""
    operands.run(_AXPBY, lambda _: (a, b, *judge), [2 if len(operands.columns) > 2 else 0], nonfinite=nonfinite)


def follow(operands: Operands) -> None:
    """Wherever the master y does not round to the weight x, it becomes x."""
    operands.run(_FOLLOW, lambda _: (), [1])


def norms(
    operands: Operands, factor: Scalar = 1.0, nonfinite: Tensor | None = None, column: int = 0, maximum: bool = False
) -> Tensor:
    """The L2 norm, or the largest magnitude, of factor * x for each x in column 0 or 1."""
    return operands.run(_MAX_NORM if maximum else _L2_NORM, lambda _: (column, factor), nonfinite=nonfinite)[0]


def total_norm(vectors: Sequence[Tensor]) -> Tensor:
    """The 0-dim L2 norm of several vectors of norms, on the first one's device."""
    device = vectors[0].device
    return torch.linalg.vector_norm(
        vectors[0] if len(vectors) == 1 else torch.cat([part.to(device) for part in vectors])
    )


def shrink_factor(norm: Tensor, limit: Scalar) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies gradients by."""
    return (limit / (norm + 1e-6)).clamp_(max=1.0)


def l2_norm(tensor: Tensor) -> Tensor:
    # torch's own norm adds up naively on a CPU, which loses digits on long tensors; its sum does not.
    return tensor.square().sum().sqrt()


def _scale(with_norm: bool, row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    x = widened(row[0], row[-1])
    stores = {len(row) - 1: x * next(scalars)}
    return Outcome(stores, norms=[l2_norm(x)]) if with_norm else Outcome(stores, judged=[x])


def _axpby(row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    a, b, *judge = scalars
    x, y = widened(row[0], row[-1]), widened(row[1], row[-1])
    judged = [tensor for tensor, wanted in zip((x, y), judge, strict=True) if wanted]
    return Outcome({2 if len(row) > 2 else 0: a * x + b * y}, judged=judged)


def _follow(row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    weight, master = row
    assert weight is not None
    assert master is not None
    return Outcome({1: master.where(master.to(weight.dtype) == weight, weight)})


def _measure(maximum: bool, row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    column, factor = scalars
    x = widened(row[int(column)]) * factor
    # DTensor cannot take the maximum of an empty shard.
    return Outcome({}, [gathered(x).abs().max() if maximum and x.numel() else l2_norm(x)])


_SCALE = Kernel(Pass.SCALE, functools.partial(_scale, False))
_SCALE_WITH_NORM = Kernel(Pass.SCALE_WITH_NORM, functools.partial(_scale, True), norms=1)
_AXPBY = Kernel(Pass.AXPBY, _axpby)
_FOLLOW = Kernel(Pass.FOLLOW, _follow)
_L2_NORM = Kernel(Pass.L2_NORM, functools.partial(_measure, False), norms=1)
_MAX_NORM = Kernel(Pass.MAX_NORM, functools.partial(_measure, True), norms=1)
