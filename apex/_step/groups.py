"""A parameter group's settings: their checks, and the learning rate that may live on a device."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import rules
from apex._ops.multi_tensor.table import Scalar
from apex._step.state import overlapping

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "dampening")


def check_settings(owner: str, settings: Group, known: Group, at_step: bool = False) -> None:
    """Checks the keys of `settings` that are also in `known`: clients keep keys of their own in groups."""
    for key in _NUMBERS:
        if key not in known or key not in settings:
            continue
        value = settings[key]
        if type(value) in (float, int) and 0 <= value < math.inf:  # this runs at every step
            continue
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


class Distinct:
    """Two rows of one launch must not write the same memory. Each list of parameters is examined once."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._sound: dict[int, list[int]] = {}

    def params_of(self, number: int, group: Group) -> list[Tensor]:
        """The group's parameters, with one that is listed twice taken once."""
        ids = list(map(id, params := group["params"]))
        if ids == self._sound.get(number):
            return params
        distinct = list(dict.fromkeys(params))
        if pair := overlapping([param for param in distinct if param.requires_grad or param.grad is not None]):
            first, second = sorted(ids.index(id(param)) for param in pair)
            raise RuntimeError(
                f"{self._owner}: parameters {first} and {second} of group {number} share memory, so their updates"
                " would race; tie them by using one Parameter in both places"
            )
        if len(distinct) == len(ids):
            self._sound[number] = ids
        return distinct
