"""torch's GradScaler, with one verdict on overflow for the whole model."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex import _torch
from apex.transformer import parallel_state
from apex.transformer._device import current_device


def _worst(flags: Iterable[Tensor], device: torch.device) -> Tensor:
    """The largest of the overflow flags of all the processes that share the model."""
    worst = torch.zeros((), dtype=torch.float32, device=device)
    for flag in flags:
        worst = worst.maximum(flag.to(worst).reshape(()))
    dist.all_reduce(worst, dist.ReduceOp.MAX, group=parallel_state.get_model_parallel_group())
    return worst


class GradScaler(torch.amp.GradScaler):
    """If any process of the model-parallel group overflows, all skip the step and lower the scale."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(current_device().type, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        # torch makes its scale in `scale`, which only a pipeline's last stage calls.
        _torch.make_scale(self, current_device)
        return super()._check_scale_growth_tracker(funcname)

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # Every path of `step` gets its flags here, that for optimizers which skip on the device included.
        if getattr(optimizer, "_custom_amp_unscale_grads", False):
            flags = optimizer.unscale_grads(inv_scale, found_inf, allow_fp16) or {}
        else:
            flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        return {found_inf.device: _worst([found_inf, *flags.values()], found_inf.device)}

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if self.is_enabled() and new_scale is None:
            # An optimizer that is handed the scaler may have recorded flags of its own.
            scale, _ = self._check_scale_growth_tracker("update")
            records = _torch.scaler_records(self).values()
            worst = _worst((flag for each in records for flag in each["found_inf_per_device"].values()), scale.device)
            for record in records:
                record["found_inf_per_device"] = {scale.device: worst.clone()}
        super().update(new_scale)
