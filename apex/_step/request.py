"""What a caller asks of a step, and what the step makes of it without a host sync."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar


def own_gradients(params: list[Tensor]) -> list[Tensor | None]:
    return [param.grad for param in params]


class Request(NamedTuple):
    """All that GradScaler, amp and the older interface tell a step."""

    #: The gradients are divided by this.
    scale: Scalar | None = None
    #: Nothing changes unless this is None or zero.
    skip: Scalar | None = None
    #: Whether the unscaled gradients replace the scaled ones, as GradScaler's users expect.
    stores_gradients: bool = True
    gradients_of: Callable[[list[Tensor]], list[Tensor | None]] = own_gradients
    #: For a caller that keeps the masters: the weight that receives the result of each tensor of the groups.
    outputs: Mapping[Tensor, Tensor] = MappingProxyType({})


class Verdict(NamedTuple):
    grad_factor: Scalar
    #: A 0-dim tensor that is not zero if the step is skipped, or None if it cannot be.
    skip: Tensor | None
    #: Of the unscaled gradients, where the step clips.
    grad_norm: Tensor | None


def judge(
    request: Request, gradients: Sequence[Operands], grad_factor: Scalar, clip: Callable[[Tensor], Scalar] | None
) -> Verdict:
    """With `clip`, reads the gradients once: an inf or NaN among them shows in their norm."""
    scale, found_inf, skip = request.scale, request.skip, None
    if scale is not None:
        grad_factor = grad_factor / (scale.reshape(()).float() if isinstance(scale, Tensor) else scale)
    if isinstance(found_inf, Tensor):
        skip = found_inf.reshape(())
    elif found_inf:
        skip = torch.ones((), device="cpu")
    if clip is None:
        return Verdict(grad_factor, skip, None)
    if not gradients:
        return Verdict(grad_factor, skip, torch.zeros((), device="cpu"))
    norm = arithmetic.total_norm([arithmetic.norms(operands, grad_factor) for operands in gradients])
    overflow = norm * 0  # NaN unless the norm is finite
    factor = clip(norm)
    if isinstance(grad_factor, Tensor) or grad_factor != 1:
        factor = factor * _beside(grad_factor, norm)
    return Verdict(factor, overflow if skip is None else overflow + _beside(skip, norm), norm)


def _beside(value: Scalar, tensor: Tensor) -> Scalar:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.to(tensor.device)
