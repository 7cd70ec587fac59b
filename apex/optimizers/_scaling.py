"""Decides, without a host sync, what a step multiplies its gradients by and whether it runs at all."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar


class Verdict(NamedTuple):
    grad_factor: Scalar
    #: A 0-dim tensor that is not zero if the step is skipped, or None if it cannot be.
    skip: Tensor | None
    #: Of the unscaled gradients, where the step clips.
    grad_norm: Tensor | None


def is_plain_scaler(caller: FrameType) -> bool:
    """Whether `caller` is the step of torch's own GradScaler, asking an optimizer directly.

    No other caller can be trusted to hand over the scale. A wrapper that forwards attributes would keep it for
    itself; sharded and model-parallel scalers agree on overflows only on the path that unscales for the optimizer;
    and trainers refuse to clip for an optimizer that unscales.
    """
    if caller.f_code is not torch.amp.GradScaler.step.__code__:
        return False
    kind = type(caller.f_locals["self"])
    return all(getattr(kind, name) is getattr(torch.amp.GradScaler, name) for name in ("unscale_", "_maybe_opt_step"))


def loss_scale_of(optimizer: torch.optim.Optimizer, scaler: Any) -> tuple[Scalar | None, Scalar | None]:
    """The gradients' scale and whether they overflowed, from the optimizer's attributes or from a GradScaler."""
    if scaler is None or not scaler.is_enabled():
        return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    # GradScaler has no public way to ask these; they are what its own `step` calls.
    record = scaler._per_optimizer_states[id(optimizer)]
    scale = scaler._get_scale_async()
    still_scaled = record["stage"].name == "READY"
    if still_scaled:
        scaler._check_inf_per_device(optimizer)
    found_inf = sum(flag.to(scale.device) for flag in record["found_inf_per_device"].values())
    return scale if still_scaled else None, found_inf


def judge(
    gradients: Sequence[Operands],
    grad_factor: Scalar,
    found_inf: Scalar | None,
    clip: Callable[[Tensor], Scalar] | None,
) -> Verdict:
    """With `clip`, reads the gradients once: an inf or NaN among them shows in their norm."""
    skip = None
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
