"""Chooses the precision of the user's own functions under O1, and starts O1 without a model."""

from collections.abc import Callable
from typing import Any

import torch

from apex.amp import _casts, _overrides, _replicas
from apex.amp._amp_state import _amp_state
from apex.amp.handle import AmpHandle, NoOpHandle

Function = Callable[..., Any]


def half_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in 16 bits."""
    return _casts.casting(fn, _overrides.half)


def float_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in fp32, and runs with the casts off."""
    return _casts.casting(fn, _overrides.full, keep_casts=False)


def promote_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in fp32 if their dtypes differ."""
    return _casts.casting(fn, _overrides.widest)


def register_half_function(module: Any, name: str) -> None:
    """Applies `half_function` to an attribute of a module or class, for as long as O1 is on."""
    _overrides.register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    """Applies `float_function` to an attribute of a module or class, for as long as O1 is on."""
    _overrides.register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Applies `promote_function` to an attribute of a module or class, for as long as O1 is on."""
    _overrides.register(module, name, promote_function)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle | NoOpHandle:
    """The interface that came before `initialize`: switches O1's casts on for CUDA, or without a GPU for the CPU.

    The last three arguments are hints that change no result: no cast is cached or logged, and no function is banned.
    """
    if enabled:
        _replicas.watch([])
        _amp_state.handle = AmpHandle(loss_scale, enable_caching, verbose)
        _overrides.switch_on(["cuda" if torch.cuda.is_available() else "cpu"], torch.float16)
    else:
        _amp_state.handle = NoOpHandle()
        _casts.switch_off()
    return _amp_state.handle
