"""`torch.nn.utils.clip_grad_norm_`, fused."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic, shards
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._step import holders


@outside_graphs
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales the gradients in place so that their joint norm is at most `max_norm`, and returns the norm before.

    The 2-norm of real tensors is fused, and at least fp32. That of DTensors spans their shards, and like torch's is a
    DTensor if they share a mesh. Everything else is torch's function.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    holders.refuse_clipping("clip_grad_norm_", params)
    grads = [grad for param in params if (grad := param.grad) is not None]
    if not grads:
        return torch.tensor(0.0)
    operands = None
    if float(norm_type) == 2 and not any(map(Tensor.is_complex, grads)):
        operands = Operands([grads], [0], lambda row, _: f"clip_grad_norm_: gradient {row}")
    if operands is None or operands.has_wrappers:
        for param in params:
            _finish_reduction(param)
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)
    norm = arithmetic.total_norm([arithmetic.norms(operands)])
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_: the total norm of the gradients is non-finite ({norm.item()}), so they cannot be"
            " clipped; pass error_if_nonfinite=False to scale them by it anyway"
        )
    arithmetic.scale(operands, arithmetic.shrink_factor(norm, max_norm))
    if type(grads[0]) is shards.dtensor_type():
        mesh, *others = {getattr(grad, "device_mesh", None) for grad in grads}
        return norm if others else shards.replicated(norm, mesh)
    return norm


def _finish_reduction(param: Tensor) -> None:
    """torch 2.10 finds the norm of a DTensor that is still a partial sum, and then leaves it unscaled."""
    grad: Any = param.grad
    if type(grad) is shards.dtensor_type() and any(placement.is_partial() for placement in grad.placements):
        param.grad = grad.redistribute(placements=param.placements)  # type: ignore[attr-defined]
