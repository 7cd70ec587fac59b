"""Chooses the precision of the user's own functions under O1, and starts O1 without a model."""

from collections.abc import Callable
from typing import Any

import torch

from apex.amp import _casts
from apex.amp._amp_state import _amp_state
from apex.amp.handle import AmpHandle, NoOpHandle

Function = Callable[..., Any]


def half_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in 16 bits."""
    return _casts.casting(fn, lambda _: _casts.switch.dtype)


def float_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in fp32, and runs with the casts off."""
    return _casts.casting(fn, lambda _: torch.float32, keep_casts=False)


def promote_function(fn: Function) -> Function:
    """While O1's casts are on, `fn` gets its floating tensors in fp32 if their dtypes differ."""
    return _casts.casting(fn, lambda dtypes: torch.float32 if len(dtypes) > 1 else None)


def register_half_function(module: Any, name: str) -> None:
    """Applies `half_function` to an attribute of a module or class."""
    _register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    """Applies `float_function` to an attribute of a module or class."""
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Applies `promote_function` to an attribute of a module or class."""
    _register(module, name, promote_function)


def _register(module: Any, name: str, decorator: Callable[[Function], Function]) -> None:
    if not callable(getattr(module, name, None)):
        raise ValueError(f"amp.register_{decorator.__name__}: {module!r} has no function named {name!r}; name one")
    function: Any = getattr(module, name)
    if function is getattr(function, "_amp_registered", None):  # a later registration replaces an earlier one
        function = vars(function)["__wrapped__"]
    wrapper: Any = decorator(function)
    wrapper._amp_registered = wrapper
    # A class would bind the wrapper to its instances, though a static method or an autograd Function's `apply` is not.
    takes_no_self = isinstance(module, type) and (
        hasattr(function, "__self__") or any(isinstance(vars(base).get(name), staticmethod) for base in module.__mro__)
    )
    setattr(module, name, staticmethod(wrapper) if takes_no_self else wrapper)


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
        _amp_state.handle = AmpHandle(loss_scale, enable_caching, verbose)
        _casts.switch_on(["cuda" if torch.cuda.is_available() else "cpu"], torch.float16)
    else:
        _amp_state.handle = NoOpHandle()
        _casts.switch_off()
    return _amp_state.handle
