"""Replaces registered functions, and those whose entries in `amp.lists` were edited, for as long as O1 is on."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from apex._step.state import HALF_DTYPES
from apex.amp import _casts
from apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]
_Choice = Callable[[set[torch.dtype]], torch.dtype | None]

#: By the owner's `id` and the name, so that a later registration replaces an earlier one.
_registered: dict[tuple[int, str], tuple[Any, str, Decorator]] = {}


def half(dtypes: set[torch.dtype]) -> torch.dtype:
    return _casts.switch.dtype


def full(dtypes: set[torch.dtype]) -> torch.dtype:
    return torch.float32


def widest(dtypes: set[torch.dtype]) -> torch.dtype | None:
    return torch.float32 if len(dtypes) > 1 else None


def _unchanged(dtypes: set[torch.dtype]) -> None:
    """For a name that was taken off its list."""


def _banned(message: str, dtypes: set[torch.dtype]) -> None:
    if not dtypes.isdisjoint(HALF_DTYPES):
        raise NotImplementedError(message)


def _entries(lists: Any) -> dict[str, list[Any]]:
    """For each name, what the lists that have it ask for: a choice of dtype, or a ban's message."""
    entries: dict[str, list[Any]] = {}
    for title, choice in (("CASTS", widest), ("SEQUENCE_CASTS", widest), ("FP16_FUNCS", half), ("FP32_FUNCS", full)):
        for name in getattr(lists, title, ()):
            entries.setdefault(name, []).append(choice)
    for name, message in getattr(lists, "BANNED_FUNCS", ()):
        entries.setdefault(name, []).append(message)
    return entries


_UNEDITED = {lists: _entries(lists) for lists in (functional_overrides, torch_overrides, tensor_overrides)}


def _edits() -> Iterator[tuple[Any, str, _Choice]]:
    for lists, unedited in _UNEDITED.items():
        entries = _entries(lists)
        for name in {**unedited, **entries}:
            before, now = unedited.get(name, []), entries.get(name, [])
            if now == before or (name == "binary_cross_entropy" and not now):  # which was never refused here
                continue
            if not callable(getattr(lists.MODULE, name, None)):
                warnings.warn(f"{lists.__name__} lists {name!r}, which torch lacks; leave it out", stacklevel=4)
                continue
            choice = ([each for each in now if each not in before] or now or [_unchanged])[-1]
            yield lists.MODULE, name, functools.partial(_banned, choice) if isinstance(choice, str) else choice


def switch_on(device_types: Iterable[str], dtype: torch.dtype) -> None:
    """Starts O1."""
    _casts.switch_on(device_types, dtype)
    for owner, name, choice in _edits():
        # Inside, autocast is off: it would undo the choice.
        _replace(owner, name, functools.partial(_casts.casting, choose=choice, keep_casts=False))
    for registration in _registered.values():
        _replace(*registration)


def register(owner: Any, name: str, decorator: Decorator) -> None:
    if not callable(getattr(owner, name, None)):
        raise ValueError(f"amp.register_{decorator.__name__}: {owner!r} has no function named {name!r}; name one")
    _registered[id(owner), name] = owner, name, decorator
    if _casts.switch.device_types:
        _replace(owner, name, decorator)


def _replace(owner: Any, name: str, decorator: Decorator) -> None:
    if (function := getattr(owner, name, None)) is None:  # deleted since it was registered
        return
    if function is getattr(function, "_amp_registered", None):
        function = vars(function)["__wrapped__"]
    wrapper: Any = decorator(function)
    wrapper._amp_registered = wrapper
    if name in getattr(owner, "__dict__", {name: None}):
        _casts.switch.undo.callback(setattr, owner, name, getattr(owner, "__dict__", {}).get(name, function))
    else:
        _casts.switch.undo.callback(delattr, owner, name)
    # A class would bind the wrapper to its instances, though a static method or an autograd Function's `apply` is not.
    takes_no_self = isinstance(owner, type) and (
        hasattr(function, "__self__") or any(isinstance(vars(base).get(name), staticmethod) for base in owner.__mro__)
    )
    setattr(owner, name, staticmethod(wrapper) if takes_no_self else wrapper)
