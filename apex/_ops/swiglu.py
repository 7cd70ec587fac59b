"""SwiGLU, alone or with the projection after it. The formulas are in csrc/swiglu/swiglu.h."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, op

_forward_kernel = op.kernel("swiglu_forward(Tensor gate, Tensor up, Tensor(a!) output) -> ()")
_backward_kernel = op.kernel(
    "swiglu_backward(Tensor gate, Tensor up, Tensor grad_output, Tensor(a!) grad_gate, Tensor(b!) grad_up,"
    " Tensor(c!)? output) -> ()"
)


def swiglu(gate: Tensor, up: Tensor, weight: Tensor | None = None) -> Tensor:
    """``silu(gate) * up``, projected by any `weight` as in ``F.linear``. The product is not kept for backward."""
    if weight is not None and (dtype := backend.autocast_dtype(gate)) is not None:
        if dtype != gate.dtype:
            return functional.linear(swiglu(gate, up), weight)
        weight = weight.to(dtype)
    return SWIGLU(None, gate.contiguous(), up.contiguous(), weight)


def _why_not(spec: None, gate: Tensor, up: Tensor, weight: Tensor | None) -> str | None:
    if reason := backend.why_not_kernels(gate, up, weight):
        return reason
    return "gate and up differ in shape or dtype" if gate.shape != up.shape or gate.dtype != up.dtype else None


def portable(spec: None, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
    product = functional.silu(gate) * up
    return product if weight is None else functional.linear(product, weight)


def forward(spec: None, gate: Tensor, up: Tensor, weight: Tensor | None) -> tuple[Tensor, op.Saved]:
    """gate and up are contiguous."""
    product = torch.empty_like(gate)
    _forward_kernel(gate, up, product)
    # A Function's output that is a view may not be changed in place.
    return product if weight is None else functional.linear(product, weight).detach(), (gate, up, weight)


def backward(spec: None, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    gate, up, weight = saved
    grad = grad.contiguous()
    # Backward may run under an autocast that forward did not.
    grad_product = grad if weight is None else grad.matmul(weight).to(gate.dtype)
    gate, up = gate.contiguous(), up.contiguous()  # a hook on saved tensors may have laid them out anew
    grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
    product = torch.empty_like(gate) if weight is not None and wanted[2] else None
    _backward_kernel(gate, up, grad_product, grad_gate, grad_up, product)
    if product is None:
        return grad_gate, grad_up, None
    return grad_gate, grad_up, grad.view(-1, weight.shape[0]).t().mm(product.view(-1, weight.shape[1]))


SWIGLU = op.Op("SwiGLU", portable=portable, forward=forward, backward=backward, why_not=_why_not)
