"""Attributes that upstream's optimizers have, and that other libraries and their subclasses use."""

import functools
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from apex import _torch
from apex._step.groups import Group, device_of
from apex._step.state import MASTER
from apex.optimizers._checkpoints import CheckpointedOptimizer

_TORCHS_ZERO_GRAD = torch.optim.Optimizer.zero_grad  # a mixin's, or a patched one, is always called


class UpstreamOptimizer(CheckpointedOptimizer):
    #: What `set_grad_none` reads as until it is given; None for a class without that attribute.
    _set_grad_none_default: ClassVar[bool | None] = True
    _set_grad_none: bool | None

    @property
    def set_grad_none(self) -> bool:
        if self._set_grad_none_default is None:
            raise AttributeError(f"{type(self).__name__} has no attribute 'set_grad_none'")
        return self._set_grad_none_default if self._set_grad_none is None else self._set_grad_none

    @set_grad_none.setter
    def set_grad_none(self, value: bool) -> None:
        self._set_grad_none = value

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses to pass to `amp_C`."""
        group = next((group for group in self.param_groups if group["params"]), self.param_groups[0])
        return torch.zeros(1, dtype=torch.int32, device=device_of(group))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients, or zeroes them if `set_to_none` or else the constructor's `set_grad_none` is False."""
        if set_to_none is None:
            set_to_none = self._set_grad_none is None or self._set_grad_none
        zero_grad = super().zero_grad
        if not (set_to_none and _torch.may_skip_label() and getattr(zero_grad, "__func__", None) is _TORCHS_ZERO_GRAD):
            zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad = None

    def _master_groups(self, without_master: Callable[[Tensor], Tensor | None]) -> list[Group]:
        """Upstream's lists of masters, parallel to `param_groups`."""

        def entry(group: Group, param: Tensor) -> Tensor | None:
            if not self._has_master(param):
                return without_master(param)
            # Subclasses take any state that is not empty to be complete.
            self._create_state(group, param, self.state[param])
            if MASTER not in self.state[param]:
                self._watch.note([param])
            return self._master_of(param, self.state[param])

        return [{"params": [entry(group, param) for param in group["params"]]} for group in self.param_groups]

    def _set_master_groups(self, masters: list[Group]) -> None:
        for group, given in zip(self.param_groups, masters, strict=True):
            for param, master in zip(group["params"], given["params"], strict=True):
                if master is not None and self._has_master(param):
                    self._create_state(group, param, self.state[param])
                    self.state[param][MASTER] = master
                    self._watch.note([param])  # the master is the newer


def refuse_amsgrad(owner: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{owner}: amsgrad=True is not supported; leave it out, or use torch.optim.Adam")
