"""A group's step count. Where a step can be skipped it is both a number, as upstream's, and a tensor."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._step.groups import Group, device_of, on_device


class HostCount(int):
    """An int with the methods of a tensor of one element."""

    @functools.cached_property
    def tensor(self) -> Tensor:
        return torch.tensor([int(self)], dtype=torch.int32, device="cpu")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        return int, (number_of(self),)


class DeviceCount(Tensor):
    """A tensor that Python's operators take as an int. Each of them waits for the device; the step never does."""

    __torch_function__ = _torch.no_torch_function
    #: Whether a CUDA graph holds its address. Any other count keeps its value, as a number would.
    is_captured = False

    def __reduce_ex__(self, protocol: object) -> Any:
        return int, (int(self),)

    def __deepcopy__(self, memo: object) -> int:  # type: ignore[override]
        return int(self)


def _as_number(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(count: Tensor, *others: Any) -> Any:
        return function(*others, int(count)) if is_reflected else function(int(count), *others)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
    _function = getattr(operator, _name, divmod)
    for _prefix in ("", "i", "r"):
        setattr(DeviceCount, f"__{_prefix}{_name}__", _as_number(_function, _prefix == "r"))
for _function in (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, operator.neg, operator.pos),
    *(abs, round, math.floor, math.ceil, math.trunc, hash, repr, format),
):
    setattr(DeviceCount, f"__{_function.__name__}__", _as_number(_function))
numbers.Integral.register(DeviceCount)


def number_of(count: Any) -> int:
    """It honours a write through a HostCount's tensor methods."""
    return int(vars(count).get("tensor", count) if type(count) is HostCount else count)


def _on_device(count: Any, device: torch.device) -> Tensor:
    return on_device(count if isinstance(count, Tensor) else number_of(count), (1,), torch.int32, device)


def keep_on_device(group: Group) -> None:
    count = group.get("step", 0)
    group["step"] = _on_device(count.clone() if type(count) is DeviceCount else count, device_of(group))


def advance(group: Group, runs: Tensor | None, is_capturable: bool) -> None:
    """Counts a step. `runs` says on the device whether it will take place; None means that it will."""
    count = group.get("step", 0)
    if runs is None and type(count) is int and not is_capturable:
        group["step"] = count + 1
        return
    if group["params"]:
        device = device_of(group)
    else:
        device = next((each.device for each in (runs, count) if isinstance(each, Tensor)), device_of(group))
    if not is_capturable and (device.type == "cpu" or (runs is None and not isinstance(count, Tensor))):
        kind = HostCount if runs is not None or isinstance(count, HostCount | Tensor) else int
        group["step"] = kind(number_of(count) + (runs is None or bool(runs)))
        return
    tensor: Any = _on_device(count, device)
    increment = 1 if runs is None else runs.to(device)
    if type(tensor) is DeviceCount and is_capturing(tensor):
        tensor.is_captured = True
    if is_capturable or getattr(tensor, "is_captured", False):
        group["step"] = tensor.add_(increment)
    else:
        with torch.inference_mode(False):
            group["step"] = tensor = tensor.add(increment)
        tensor.__class__ = DeviceCount


def separate(groups: list[Group]) -> None:
    """Gives a count of its own to each group that was copied from another, or assigned another's."""
    seen: set[int] = set()
    for group in groups:
        if isinstance(count := group.get("step"), Tensor):
            if id(count) in seen:
                group["step"] = count.clone()
            seen.add(id(count))
