"""Multiplies, sums and checks lists of gradients, without a host sync. `flag` becomes 1 on an inf or NaN."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar

Rows = Sequence[tuple[Tensor, ...]]


def is_regular(grad: Tensor) -> bool:
    """Whether a fused pass may take it. A gradient with a graph of its own must stay differentiable."""
    return grad.layout is torch.strided and not grad.requires_grad and not grad.is_complex()


@outside_graphs
def scale(rows: Rows, factor: Scalar, flag: Tensor | None = None) -> None:
    """Each row is (x,) or (x, y), and its last tensor becomes factor * x."""
    if rows:
        arithmetic.scale(_operands(rows), factor, flag)


@outside_graphs
def add(rows: Rows, a: Scalar, b: Scalar, flag: Tensor | None = None) -> None:
    """Each row is (x, y, z), and z becomes a * x + b * y. The flag judges x."""
    if rows:
        arithmetic.axpby(_operands(rows), a, b, flag, judge=(True, False))


@outside_graphs
def check(grads: Sequence[Tensor], flag: Tensor) -> None:
    """Reads regular gradients and writes none."""
    if grads:
        arithmetic.norms(Operands([grads], (), _describe), nonfinite=flag, maximum=True)


def check_any(grad: Tensor, flag: Tensor) -> None:
    """For a gradient of any kind."""
    values = grad.detach() if grad.layout is torch.strided else grad.detach().to_sparse_coo().coalesce().values()
    flag.masked_fill_(~values.isfinite().all().to(flag.device), 1)


def assign(
    rows: Iterable[tuple[Tensor, Tensor | None, Tensor | None]], factor: Scalar, flag: Tensor | None = None
) -> None:
    """Each row is (owner, new, earlier), and `owner.grad` becomes factor * new + earlier. None counts as absent.

    The result overwrites `new` if that has the owner's dtype, and else `earlier`. The flag judges `new`.
    """
    in_place, widened, summed = [], [], []
    for owner, new, earlier in rows:
        if new is None:
            owner.grad = earlier
        elif not is_regular(new) or not (earlier is None or is_regular(earlier)):
            owner.grad = _combined(new.to(owner.dtype), earlier, factor, flag)
        elif earlier is not None:
            owner.grad = result = new if new.dtype == owner.dtype else earlier
            summed.append((new, earlier, result))
        elif new.dtype != owner.dtype:
            owner.grad = result = torch.empty_like(owner)
            widened.append((new, result))
        else:
            in_place.append((new,))
    scale(in_place, factor, flag)
    scale(widened, factor, flag)
    add(summed, factor, 1.0, flag)


def multiply(params: Iterable[Tensor], factor: Scalar, flag: Tensor | None = None) -> None:
    """Multiplies each parameter's own gradient."""
    assign(((param, param.grad, None) for param in params), factor, flag)


def _combined(new: Tensor, earlier: Tensor | None, factor: Scalar, flag: Tensor | None) -> Tensor:
    if flag is not None:
        check_any(new, flag)
    wide = new.to(torch.promote_types(new.dtype, torch.float32))  # 16 bits may not hold the factor
    result = (wide * (factor.to(new.device) if isinstance(factor, Tensor) else factor)).to(new.dtype)
    if earlier is None:
        return result
    # torch adds a sparse tensor to a dense one, but not the reverse.
    return result + earlier if result.layout is torch.strided else earlier + result


def _operands(rows: Rows) -> Operands:
    columns = list(zip(*rows, strict=True))
    return Operands(columns, [len(columns) - 1], _describe)


def _describe(row: int, column: int) -> str:
    return f"amp: tensor {row} of list {column}"
