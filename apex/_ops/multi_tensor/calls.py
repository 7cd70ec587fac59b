"""Checks the arguments that every `amp_C` function shares."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from torch import Tensor

from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar

TensorLists = Sequence[Sequence[Tensor]]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def extension_function(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Runs `function` outside graphs, after checking each argument that is annotated `Scalar`."""
    scalars = [(at, name) for at, (name, kind) in enumerate(function.__annotations__.items()) if kind == Scalar]

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for position, name in scalars:
            value = args[position] if position < len(args) else kwargs.get(name, 0.0)
            if isinstance(value, Tensor):
                fault = value.numel() != 1 and f"has {value.numel()} elements"
            else:
                fault = not isinstance(value, (float, int, numbers.Real)) and f"is {value!r}"
            if fault:
                raise RuntimeError(f"{function.__name__}: {name} {fault}; pass a number or a tensor of one element")
        return function(*args, **kwargs)

    return outside_graphs(checked)


def operands_of(
    name: str, flag: Tensor, lists: TensorLists, *orders: Sequence[int | None], written_from: int = 1
) -> Operands | None:
    """Arranges `lists` into columns, or returns None if they are empty.

    Each of `orders` is a form that the call may take: for each column, which list fills it.
    """
    by_count = {sum(source is not None for source in order): order for order in orders}
    if len(lists) not in by_count:
        counts = " or ".join(map(str, by_count))
        raise RuntimeError(f"{name}: tensor_lists holds {len(lists)} lists; pass {counts}")
    if len({len(tensors) for tensors in lists}) > 1:
        raise RuntimeError(f"{name}: the lists have lengths {[len(tensors) for tensors in lists]}; make them equal")
    if not isinstance(flag, Tensor) or flag.numel() != 1:
        given = f"has shape {tuple(flag.shape)}" if isinstance(flag, Tensor) else f"is {flag!r}"
        raise RuntimeError(f"{name}: noop_flag {given}; pass an int32 tensor of one element")
    if len(lists[0]) == 0:
        return None
    order = by_count[len(lists)]
    columns = [None if source is None else list(lists[source]) for source in order]
    operands = Operands(
        columns, range(written_from, len(order)), lambda row, column: f"{name}: tensor {row} of list {order[column]}"
    )
    if len(operands.devices) > 1:
        devices = " and ".join(sorted(map(str, operands.devices)))
        raise RuntimeError(f"{name}: the tensors are on {devices}; make one call per device")
    return operands


def per_tensor(name: str, argument: str, vector: Tensor, operands: Operands) -> Tensor:
    if vector.numel() != operands.count:
        raise RuntimeError(f"{name}: {argument} has {vector.numel()} elements; pass {operands.count}, one per tensor")
    return vector


def checked_count(name: str, step: Scalar, corrected: object) -> Scalar:
    if corrected and not isinstance(step, Tensor) and step < 1:
        raise ValueError(f"{name}: step is {step}, for which bias correction divides by zero; count from 1")
    return step
