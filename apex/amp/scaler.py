"""The loss scaler of apex.amp and of FP16_Optimizer. A dynamic scale lives on the device, so nothing waits for it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._ops.loss_scale import Schedule, update
from apex._ops.multi_tensor.table import Scalar
from apex.amp import _gradients, _overflow_log
from apex.amp._properties import positive

# Without `min_loss_scale`, endless overflows stop here, where the reciprocal is still finite.
_LEAST_SCALE = torch.finfo(torch.float32).tiny
_GREATEST_SCALE = torch.finfo(torch.float32).max

Grads = Iterable[Tensor | None]


class LossScaler:
    """`loss_scale` is a number or "dynamic".

    A dynamic scale is divided by `scale_factor` at an overflow, and multiplied by it after `scale_window` updates
    without one. Other libraries read and assign the underscored fields; reading one waits for the device.
    """

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._max_loss_scale = positive("max_loss_scale", min(max_loss_scale, _GREATEST_SCALE))
        self._min_loss_scale = positive("min_loss_scale", min_loss_scale) if min_loss_scale else None
        if self._min_loss_scale and self._min_loss_scale > self._max_loss_scale:
            raise ValueError(f"amp: min_loss_scale is {min_loss_scale}; keep it below max_loss_scale, {max_loss_scale}")
        for name, value in (("scale_factor", scale_factor), ("scale_window", scale_window)):
            if not value >= 1:
                raise ValueError(f"amp: {name} is {value!r}; give a number that is at least 1")
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._allocate()
        if self.dynamic:
            self._loss_scale = min(self._max_loss_scale, positive("init_scale", init_scale))
        else:
            self._loss_scale = positive("loss_scale", loss_scale, ' or "dynamic"')

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self._scale = torch.ones((), dtype=torch.float32, device="cpu")
            self._clean_updates = torch.zeros((), dtype=torch.int64, device="cpu")
            self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")
        #: The scale, while the host knows it.
        self._known_scale: float | None = None
        #: Counts the occasions on which the scale may have changed.
        self._revision = 0

    def __getstate__(self) -> dict[str, Any]:
        names = "dynamic _loss_scale _unskipped _has_overflow _scale_seq_len _scale_factor"
        return {name: getattr(self, name) for name in [*names.split(), "_min_loss_scale", "_max_loss_scale"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._allocate()
        self._scale_factor = 2.0  # upstream's checkpoints have none
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def _loss_scale(self) -> float:
        if self._known_scale is not None:
            return self._known_scale
        scale = self._scale.item()
        _overflow_log.flush()
        return scale

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self._known_scale = positive("the loss scale", value)
        self._scale.fill_(min(max(self._known_scale, _LEAST_SCALE), _GREATEST_SCALE))
        self._revision += 1

    @property
    def _unskipped(self) -> int:
        return int(self._clean_updates)

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self._clean_updates.fill_(value)

    @property
    def _has_overflow(self) -> bool:
        return bool(self._overflow_buf)

    @_has_overflow.setter
    def _has_overflow(self, value: bool) -> None:
        self._overflow_buf.fill_(bool(value))

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._overflow_buf.zero_()

    def update_scale(self) -> bool:
        """Applies the schedule to the overflow flag, and returns whether to skip the step."""
        overflow = self._advance()
        return overflow is not None and bool(overflow)

    def unscale(
        self,
        model_grads: Grads,
        master_grads: Grads,
        unused_scale: Any,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale. `models_are_masters` is a hint that changes no result."""
        self.unscale_python(model_grads, master_grads, self._current() if scale_override is None else scale_override)

    def unscale_python(self, model_grads: Grads, master_grads: Grads, scale: Scalar) -> None:
        """master = model / scale, for the given scale."""
        _gradients.scale(_present(model_grads, master_grads), 1 / scale, self._overflow_buf)

    def unscale_with_stashed(
        self,
        model_grads: Grads,
        stashed_master_grads: Grads,
        master_grads: Grads,
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """master = model / scale + stashed. `scale_override` gives the scales of model, stashed and master."""
        model, stashed, master = (self._current(), 1.0, 1.0) if scale_override is None else scale_override
        self.unscale_with_stashed_python(
            model_grads, stashed_master_grads, master_grads, master / model, master / stashed
        )

    def unscale_with_stashed_python(
        self, model_grads: Grads, stashed_master_grads: Grads, master_grads: Grads, a: Scalar, b: Scalar
    ) -> None:
        """master = a * model + b * stashed."""
        _gradients.add(_present(model_grads, stashed_master_grads, master_grads), a, b, self._overflow_buf)

    def _move_to(self, device: torch.device) -> None:
        """Leaves the host for the first accelerator that it meets. Filling, unlike copying, waits for nothing."""
        if device.type == "cpu" or not self._scale.is_cpu:
            return
        with torch.inference_mode(False):
            self._scale, self._clean_updates, self._overflow_buf = (
                torch.full_like(tensor, tensor.item(), device=device) if tensor.is_cpu else tensor
                for tensor in (self._scale, self._clean_updates, self._overflow_buf)
            )

    def _current(self) -> Scalar:
        """The scale, in a form that later updates leave alone."""
        return self._scale.clone() if self.dynamic else self._loss_scale

    def _advance(self) -> Tensor | None:
        """Applies the schedule. Returns the reduced scale if the step is to be skipped, else zero; None if static."""
        if not self.dynamic:
            return None
        least, greatest = max(self._min_loss_scale or 0, _LEAST_SCALE), min(self._max_loss_scale, _GREATEST_SCALE)
        schedule = Schedule(self._scale_factor, least, greatest, self._scale_seq_len)
        self._known_scale = None
        self._revision += 1
        return update(schedule, self._overflow_buf, self._scale, self._clean_updates)


def _present(*columns: Grads) -> list[Any]:
    """The rows that have a model gradient."""
    lists = [list(column) for column in columns]
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"LossScaler: the lists have lengths {list(map(len, lists))}; pass equally long ones")
    return [row for row in zip(*lists, strict=True) if row[0] is not None]


torch.serialization.add_safe_globals([LossScaler])  # FP16_Optimizer's checkpoints hold one
