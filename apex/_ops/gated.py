"""act(gate)·up. The formulas are in csrc/gated/gated.h.

The tensors are `first` and `up`. Without `up`, the gate and the value are the halves of `first`'s last dimension.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import activation, backend, op

_PROBLEM = "Tensor first, Tensor? up, int activation, bool gate_last"
_forward_kernel = op.kernel(f"gated_forward({_PROBLEM}, Tensor(a!) output) -> ()")
_backward_kernel = op.kernel(
    f"gated_backward({_PROBLEM}, Tensor? grad_output, Tensor(a!) grad_first, Tensor(b!)? grad_up, Tensor(c!)? output)"
    " -> ()"
)


class Spec(NamedTuple):
    kind: int  # of activation
    gate_last: bool = False  # which half is the gate


def gated(first: Tensor, up: Tensor | None, spec: Spec) -> Tensor:
    if up is first:  # torch.compile refuses a Function the same tensor twice
        up = first.view_as(first)
    return GATED(spec, first, up)


def portable(first: Tensor, up: Tensor | None, spec: Spec) -> Tensor:
    if up is None:
        lower, upper = first.tensor_split(2, -1)
        first, up = (upper, lower) if spec.gate_last else (lower, upper)
    return activation.portable(first, spec.kind) * up


def forward(first: Tensor, up: Tensor | None, spec: Spec) -> Tensor:
    first = first.contiguous()
    if up is None:
        product = first.new_empty(*first.shape[:-1], first.shape[-1] // 2)
    else:
        product, up = torch.empty_like(first), up.contiguous()
    _forward_kernel(first, up, *spec, product)
    return product


def backward(
    grad: Tensor, first: Tensor, up: Tensor | None, spec: Spec, wants_product: bool = False, overwrite: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `first` and `up`, and any product: with `overwrite`, in the memory of `grad`."""
    grad, first, up = grad.contiguous(), first.contiguous(), backend.contiguous(up)
    grad_first, grad_up = torch.empty_like(first), None if up is None else torch.empty_like(up)
    in_place = wants_product and overwrite
    product = grad if in_place else torch.empty_like(grad) if wants_product else None
    _backward_kernel(first, up, *spec, None if in_place else grad, grad_first, grad_up, product)
    return grad_first, grad_up, product


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    return backward(grad, saved[0], saved[1], spec)[:2]


def _why_not(spec: Spec, first: Tensor, up: Tensor | None) -> str | None:
    if reason := backend.why_not_kernels(first, up):
        return reason
    if up is not None and (first.shape != up.shape or first.dtype != up.dtype):
        return "gate and up differ in shape or dtype"
    return None


GATED = op.Op(
    "Gated",
    portable=lambda spec, first, up: portable(first, up, spec),
    forward=lambda spec, first, up: (forward(first, up, spec), (first, up)),
    backward=_backward,
    why_not=_why_not,
)
