"""A parameter group's settings: their checks, and the step count and learning rate that may live on a device."""

import math
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import rules
from apex._ops.multi_tensor.table import Scalar

Group = dict[str, Any]

_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "dampening")


def check_settings(owner: str, settings: Group, known: Group, at_step: bool = False) -> None:
    """Checks the keys of `settings` that are also in `known`: clients keep keys of their own in groups."""
    for key in _NUMBERS:
        if key not in known or key not in settings:
            continue
        value = settings[key]
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(
                    f"{owner}: {key} has shape {tuple(value.shape)}; give a number or a tensor of one element"
                )
            if not value.is_cpu:  # reading it would wait for the device
                continue
            value = value.item()
        try:
            # Schedules may undershoot zero by a rounding error, so a rate's sign is checked only when it is given.
            valid = math.isfinite(value) and (value >= 0 or key == "dampening" or (at_step and key == "lr"))
        except TypeError:
            valid = False
        if not valid:
            raise ValueError(f"{owner}: {key} is {value!r}; give a finite number that is not negative")
    if "betas" in known:
        rules.checked_betas(owner, settings["betas"])


def device_of(group: Group) -> torch.device:
    return group["params"][0].device if group["params"] else torch.device("cpu")


def on_device(value: Scalar, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`value` itself if it already has this form, so that changes made to it in place are seen."""
    if isinstance(value, Tensor):
        if value.device == device or not value.is_cpu:
            value = value.to(device, dtype)
            return value if value.shape == shape else value.reshape(shape)
        value = value.item()
    with torch.inference_mode(False):  # a later step updates it in place, in any mode
        return torch.full(shape, value, dtype=dtype, device=device)


def keep_rate_on_device(group: Group) -> None:
    group["lr"] = on_device(group["lr"], (), torch.float32, device_of(group))


def keep_count_on_device(group: Group) -> None:
    group["step"] = on_device(group.get("step", 0), (1,), torch.int32, device_of(group))


def advance_count(group: Group, runs: Tensor | None) -> None:
    """Counts a step. `runs` says on the device whether it will take place; None means that it will."""
    if runs is None and not isinstance(group.get("step"), Tensor):
        group["step"] = group.get("step", 0) + 1
        return
    if group["params"] or runs is not None:
        device = runs.device if runs is not None and not group["params"] else device_of(group)
        group["step"] = on_device(group.get("step", 0), (1,), torch.int32, device)
    group["step"].add_(1 if runs is None else runs.to(group["step"].device))
