"""SwiGLU, alone or with the projection after it. The formulas are in csrc/swiglu/swiglu.h."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend

_library = torch.library.Library("apex", "FRAGMENT")
_library.define("swiglu_forward(Tensor gate, Tensor up, Tensor(a!) output) -> ()")
_library.define(
    "swiglu_backward(Tensor gate, Tensor up, Tensor grad_output, Tensor(a!) grad_gate, Tensor(b!) grad_up,"
    " Tensor(c!)? output) -> ()"
)
_library.impl("swiglu_forward", lambda *args: None, "Meta")
_library.impl("swiglu_backward", lambda *args: None, "Meta")


def swiglu(gate: Tensor, up: Tensor, weight: Tensor | None = None) -> Tensor:
    """``silu(gate) * up``, projected by any `weight` as in ``F.linear``. The product is not kept for backward."""
    if not backend.on_kernel(gate, up, weight) or gate.shape != up.shape or gate.dtype != up.dtype:
        return _portable(gate, up, weight)
    if weight is not None and torch.is_autocast_enabled(gate.device.type):
        if torch.get_autocast_dtype(gate.device.type) != gate.dtype:
            return functional.linear(swiglu(gate, up), weight)
        weight = weight.to(gate.dtype)
    return _SwiGLU.apply(gate.contiguous(), up.contiguous(), weight)


def _portable(gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
    product = functional.silu(gate) * up
    return product if weight is None else functional.linear(product, weight)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        product = torch.empty_like(gate)
        torch.ops.apex.swiglu_forward.default(gate, up, product)
        ctx.save_for_backward(gate, up, weight)
        # A Function's output that is a view may not be changed in place.
        return product if weight is None else functional.linear(product, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        if not backend.backward_on_kernel(grad):
            return backend.portable_gradients(_portable, (gate, up, weight), grad)
        grad = grad.contiguous()
        # Backward may run under an autocast that forward did not.
        grad_product = grad if weight is None else grad.matmul(weight).to(gate.dtype)
        gate, up = gate.contiguous(), up.contiguous()  # a hook on saved tensors may have laid them out anew
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        product = torch.empty_like(gate) if weight is not None and ctx.needs_input_grad[2] else None
        torch.ops.apex.swiglu_backward.default(gate, up, grad_product, grad_gate, grad_up, product)
        if product is None:
            return grad_gate, grad_up, None
        return grad_gate, grad_up, grad.view(-1, weight.shape[0]).t().mm(product.view(-1, weight.shape[1]))
