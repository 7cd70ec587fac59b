"""O1's casts, which are torch's autocast left switched on, and the casting of nested arguments."""

import contextlib
import copy
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._step.state import HALF_DTYPES


class _Switch:
    """O1 is on while `device_types` has any. Autocast's own state belongs to the thread that set it."""

    def __init__(self) -> None:
        self.device_types: tuple[str, ...] = ()
        self.dtype = torch.float16
        self.undo = contextlib.ExitStack()


switch = _Switch()


def switch_on(device_types: Iterable[str], dtype: torch.dtype) -> None:
    switch_off()
    switch.device_types, switch.dtype = tuple(sorted(device_types)), dtype
    for device_type in switch.device_types:
        switch.undo.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
        switch.undo.callback(torch.set_autocast_dtype, device_type, torch.get_autocast_dtype(device_type))
        torch.set_autocast_enabled(device_type, True)
        torch.set_autocast_dtype(device_type, dtype)
    # The cache is emptied only on leaving an autocast block, so here it would serve the first step's weights for ever.
    switch.undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    # CUDA autocast refuses this function outright, and old GANs all call it.
    original = F.binary_cross_entropy
    switch.undo.callback(setattr, F, "binary_cross_entropy", original)
    F.binary_cross_entropy = casting(original, lambda _: torch.float32, keep_casts=False)
    vars(F.binary_cross_entropy)["__prepare_scriptable__"] = lambda: original  # TorchScript cannot compile a wrapper


def switch_off() -> None:
    switch.device_types = ()
    switch.undo.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker must not prepare samples in 16 bits
    os.register_at_fork(after_in_child=switch_off)


def are_on() -> bool:
    """Asks autocast, whose state torch carries into checkpoints' recomputation and DataParallel's threads."""
    return any(torch.is_autocast_enabled(device_type) for device_type in switch.device_types)


@contextlib.contextmanager
def disabled(device_types: tuple[str, ...] | None = None) -> Iterator[None]:
    """Suspends O1's casts on this thread."""
    remaining = switch.device_types if device_types is None else device_types
    if not remaining:
        yield
        return
    with torch.autocast(remaining[0], enabled=False), disabled(remaining[1:]):
        yield


class Suspended:
    """`disabled` for amp's own blocks, which no compiler traces, at a tenth of its cost to the host."""

    def __enter__(self) -> None:
        self._were_on = list(filter(torch.is_autocast_enabled, switch.device_types))
        for device_type in self._were_on:
            torch.set_autocast_enabled(device_type, False)

    def __exit__(self, *error: object) -> None:
        for device_type in self._were_on:
            torch.set_autocast_enabled(device_type, True)


def casting(
    function: Callable[..., Any], choose: Callable[[set[torch.dtype]], torch.dtype | None], keep_casts: bool = True
) -> Callable[..., Any]:
    """While the casts are on, gives `function` its tensors in the dtype that `choose` picks from theirs, if any."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not are_on():
            return function(*args, **kwargs)
        found: set[torch.dtype] = set()
        map_leaves(lambda value: found.add(value.dtype) if _is_eligible(value) else None, (args, kwargs))
        if dtype := choose(found):
            args, kwargs = map_leaves(lambda value: value.to(dtype) if _is_eligible(value) else None, (args, kwargs))
        if keep_casts:
            return function(*args, **kwargs)
        with disabled():
            return function(*args, **kwargs)

    return wrapper


def _is_eligible(value: Any) -> bool:
    """As under autocast, float64 is taken to be deliberate."""
    return (
        isinstance(value, Tensor)
        and value.dtype in (torch.float32, *HALF_DTYPES)
        and value.device.type in switch.device_types
    )


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Replaces each leaf for which `function` gives something but None.

    Containers keep their types, unless a mapping cannot be copied. One in which nothing changes is returned itself.
    """
    result = _replacement(function, value)
    return value if result is None else result


def _replacement(function: Callable[[Any], Any], value: Any) -> Any:
    """None says that nothing changed, because torch.compile cannot compare containers by identity."""
    if isinstance(value, Mapping):
        replaced = {key: _replacement(function, old) for key, old in value.items()}
        changed = {key: new for key, new in replaced.items() if new is not None}
        if not changed:
            return None
        if type(value) is dict or not _copies_its_items(value):
            return {**value, **changed}
        result: Any = copy.copy(value)
        for key, new in changed.items():  # the outputs of transformers' models refuse `update`
            result[key] = new
        return result
    if isinstance(value, (list, tuple, set, deque)):
        items = [_replacement(function, item) for item in value]
        if all(item is None for item in items):
            return None
        items = [old if new is None else new for new, old in zip(items, value, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def _copies_its_items(mapping: Mapping[Any, Any]) -> bool:
    """The default copy of a class that wraps a dict shares that dict, so a cast would overwrite the caller's data."""
    return isinstance(mapping, dict) or (isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__"))
