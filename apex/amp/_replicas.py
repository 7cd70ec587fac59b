"""Knows whether DistributedDataParallel is holding a backward pass back, as it does under `no_sync()`.

Programs wrap their model after `initialize` and tell amp nothing, so it hears of wrappers as torch builds them.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_named(value: Any, name: str) -> bool:
    """By name, since several packages have such a class, some of which import this one."""
    return any(base.__name__ == name for base in type(value).__mro__)


def _note(module: nn.Module, name: str = "module", child: object = None) -> None:
    if name == "module" and is_named(module, "DistributedDataParallel"):
        _wrappers.add(module)


@functools.cache
def _listen() -> None:
    register_module_module_registration_hook(_note)


def watch(models: Iterable[nn.Module]) -> None:
    _listen()
    for model in models:
        for module in model.modules():
            _note(module)


def may_hold_back(params: Iterable[Tensor]) -> bool:
    """Whether these parameters' gradients may have stayed on this rank. A wrong yes changes no result."""
    # torch's wrapper decides in forward, and notes that in the second flag.
    flags = "require_backward_grad_sync", "require_forward_param_sync"
    holding = [wrapper for wrapper in _wrappers if not all(getattr(wrapper, flag, True) for flag in flags)]
    held = {id(param) for wrapper in holding for param in wrapper.parameters()}
    return bool(held) and not held.isdisjoint(map(id, params))
