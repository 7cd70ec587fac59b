"""Works with `torch.amp.GradScaler`, which cannot see gradients that have left `.grad`.

Its current protocol has no way for an optimizer to report an overflow, and the older one, a `step` parameter named
`grad_scaler`, warns. So the scaler is found among the callers when it asks whether the optimizer unscales.
"""

from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState


class Scaler:
    """A GradScaler's record of one optimizer. It has no public form; these are the fields that its own `step` uses."""

    def __init__(self, scaler: Any, optimizer: object) -> None:
        scaler._check_scale_growth_tracker("step")
        self.scale: Tensor = scaler._get_scale_async()
        self._record = scaler._per_optimizer_states[id(optimizer)]
        self.spans_model: bool = getattr(scaler, "_spans_model", False)

    @classmethod
    def given(cls, scaler: Any, optimizer: object) -> "Scaler | None":
        return cls(scaler, optimizer) if scaler is not None and scaler.is_enabled() else None

    @classmethod
    def among_callers(cls, frame: FrameType | None) -> "Scaler | None":
        """Looks past the `__getattr__` and properties of optimizer wrappers."""
        while frame is not None and frame.f_code.co_name in ("__getattr__", "_step_supports_amp_scaling"):
            frame = frame.f_back
        names = frame.f_locals if frame is not None and frame.f_code.co_name == "step" else {}
        if not (isinstance(names.get("self"), torch.amp.GradScaler) and "optimizer" in names):
            return None
        return cls.given(names["self"], names["optimizer"])

    @property
    def is_ready(self) -> bool:
        """Whether the scaler believes that the gradients are still scaled."""
        return self._record["stage"] is OptState.READY

    @property
    def has_seen_gradients(self) -> bool:
        return bool(self._record["found_inf_per_device"])

    @property
    def found_inf(self) -> Tensor:
        """The verdict of a scaler that `spans_model`, once it has looked at the gradients."""
        (flag,) = self._record["found_inf_per_device"].values()
        return flag

    def report(self, found_inf: Tensor) -> None:
        self._record["found_inf_per_device"] = {found_inf.device: found_inf.clone()}  # `update` adds to it in place
        self._record["stage"] = OptState.UNSCALED
