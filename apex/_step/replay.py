"""Lets a CUDA graph hold a fused optimizer's step, whether or not the optimizer is capturable."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from apex._step import count
from apex._step.groups import check_settings


class Replay:
    """One graph's hold on one optimizer, which has taken an eager step.

    The graph reads each group's rate and count from tensors on the device, and `before` keeps those equal to the
    groups'. So schedulers, checkpoints and eager steps go on working between replays.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # Those who keep master weights.
        self._keepers = [optimizer, *filter(None, [getattr(optimizer, "_amp_stash", None)])]
        groups = optimizer.param_groups
        devices = {param.device for group in groups for param in group["params"]}
        if len(devices) != 1:
            raise RuntimeError(
                f"{type(optimizer).__name__}: its parameters are on {sorted(map(str, devices))}, and a CUDA graph holds"
                " the work of one device; move them there, or leave the step uncaptured"
            )
        (device,) = devices
        with torch.inference_mode(False):
            self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self._known_rates: list[float | None] = [None] * len(groups)
        self._counts = {
            number: count.pin(group, device, optimizer.capturable)
            for number, group in enumerate(groups)
            if optimizer._counts_steps() and (group["params"] or optimizer._counts_empty_groups())
        }
        self._grad_norm: Tensor | None = None

    @staticmethod
    def serves(optimizer: Any) -> bool:
        """A subclass with a step of its own may read the rate on the host."""
        return getattr(type(optimizer), "_has_fused_step", None) is not None and optimizer._has_fused_step

    def key(self) -> Hashable:
        """Changes whenever something does that the graph has frozen. Which gradients exist is the caller's to check."""
        optimizer = self._optimizer
        names = [name for name in optimizer.defaults if name not in ("lr", "step", "differentiable")]
        parts = [_frozen(getattr(optimizer, name, None)) for name in optimizer._pickled_attributes]
        for group in optimizer.param_groups:
            parts += [_frozen([group.get(name) for name in names]), tuple(map(Tensor.data_ptr, group["params"]))]
        values = [value for state in optimizer.state.values() if type(state) is dict for value in state.values()]
        return *parts, frozenset([value.data_ptr() for value in values if isinstance(value, Tensor)])

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Enter it before the capture begins. The capture itself takes no step."""
        optimizer = self._optimizer
        self.before()
        optimizer._replayed_rates = dict(zip(map(id, optimizer.param_groups), self._rates, strict=True))
        for keeper in self._keepers:
            keeper._watch.is_guarded = True
        earlier_norm = optimizer.grad_norm
        try:
            yield
        finally:
            self._grad_norm, optimizer.grad_norm, optimizer._replayed_rates = optimizer.grad_norm, earlier_norm, None
            for keeper in self._keepers:
                keeper._watch.is_guarded = False

    @torch.no_grad()
    def before(self) -> None:
        """Call it before each replay. It launches nothing unless a rate, a count or a weight has changed."""
        groups = self._optimizer.param_groups
        for number, (group, pinned) in enumerate(zip(groups, self._rates, strict=True)):
            rate = group["lr"]
            if isinstance(rate, Tensor) and not rate.is_cpu:
                pinned.copy_(rate.reshape(()))
                self._known_rates[number] = None
            elif rate != self._known_rates[number]:
                check_settings(f"{type(self._optimizer).__name__}, group {number}", group, {"lr": None}, at_step=True)
                pinned.fill_(float(rate))
                self._known_rates[number] = float(rate)
        for number, pinned in self._counts.items():
            count.move_into(groups[number], pinned)
        for keeper in self._keepers:
            keeper._follow_weights()

    def after(self) -> None:
        """Call it after each replay, and after advancing the version counters of the parameters, if you do."""
        self._optimizer._opt_called = True  # or a scheduler warns that it was stepped first
        self._optimizer.grad_norm = None if self._grad_norm is None else self._grad_norm.clone()
        for keeper in self._keepers:
            keeper._note_weights()


def _frozen(value: Any) -> Hashable:
    """A step reads a tensor on the host by its value, and one on the device by its address."""
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu else (value.data_ptr(),)
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
