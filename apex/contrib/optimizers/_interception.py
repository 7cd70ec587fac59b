"""Tells the sharded optimizers of the calls by which torch would look for their gradients in `.grad`.

Those calls would find None, and quietly do nothing. torch has no hook for any of them, so building a sharded optimizer
wraps them. For all other parameters they stay as they are.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from apex import _torch
from apex._step import bucketer, holders
from apex._step.scaler import Scaler


class Listener(Protocol):
    def _own(self, params: Iterable[Tensor]) -> list[Tensor]: ...
    def _forget_gradients_of(self, params: list[Tensor]) -> None: ...
    def _unscale_for(self, scaler: Scaler) -> None: ...
    def _share_verdict(self, scaler: Scaler) -> None: ...


_listeners: dict[int, "weakref.ref[Listener]"] = {}  # in the order of their making, which all ranks share


def add(optimizer: Listener) -> None:
    _install()
    key = id(optimizer)
    _listeners[key] = weakref.ref(optimizer, lambda _: _listeners.pop(key, None))


def _owners(params: Iterable[Tensor]) -> list[tuple[Listener, list[Tensor]]]:
    params, living = list(params), [reference() for reference in list(_listeners.values())]
    return [(optimizer, own) for optimizer in living if optimizer is not None and (own := optimizer._own(params))]


@_torch.disable_compiler
def _zero_grad(plain: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    plain(module, *args, **kwargs)
    for optimizer, params in _owners(module.parameters()):
        optimizer._forget_gradients_of(params)


@_torch.disable_compiler
def _unscale(plain: Callable[..., None], grad_scaler: Any, optimizer: Any) -> None:
    scaler = Scaler.given(grad_scaler, optimizer)
    if scaler is None or not scaler.is_ready:
        return plain(grad_scaler, optimizer)
    owners = [owner for owner, _ in _owners(param for group in optimizer.param_groups for param in group["params"])]
    for owner in owners:
        owner._unscale_for(scaler)
    plain(grad_scaler, optimizer)
    for owner in owners:
        owner._share_verdict(scaler)
    return None


def _clip(plain: Callable[..., Any], parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    holders.refuse_clipping("torch's clipping", params)
    return plain(params, *args, **kwargs)


@_torch.disable_compiler
def _note_wrapper(wrapper: Any) -> None:
    bucketer.mark_busy(wrapper.process_group)
    holders.leave_gradients_of(wrapper.parameters())


def _forward_of_wrapper(plain: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note_wrapper(wrapper)
    return plain(wrapper, *args, **kwargs)


def _forward_of_batch_norm(plain: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if layer.training:
        bucketer.mark_busy(layer.process_group)
    return plain(layer, *args, **kwargs)


def _add_param_group(plain: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    plain(optimizer, *args, **kwargs)
    if not hasattr(optimizer, "_forget_gradients_of"):  # an ordinary optimizer, which needs them in `.grad`
        holders.leave_gradients_of(optimizer.param_groups[-1]["params"])


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(plain, *args, **kwargs) if _listeners else plain(*args, **kwargs)

    setattr(owner, name, wrapper)


@functools.cache
def _install() -> None:
    _wrap(nn.Module, "zero_grad", _zero_grad)
    _wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    _wrap(torch.amp.GradScaler, "unscale_", _unscale)
    _wrap(nn.parallel.DistributedDataParallel, "forward", _forward_of_wrapper)
    _wrap(nn.SyncBatchNorm, "forward", _forward_of_batch_norm)
    for name in ("clip_grads_with_norm_", "clip_grad_value_"):
        _wrap(nn.utils, name, _clip)
    # Through its helper, `clip_grad_norm_` is reached even where a program has imported it by name.
    helper = _torch.CLIPPING_HELPER if hasattr(nn.utils.clip_grad, _torch.CLIPPING_HELPER) else None
    _wrap(nn.utils.clip_grad if helper else nn.utils, helper or "clip_grad_norm_", _clip)
