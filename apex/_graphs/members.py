"""The modules, optimizers, schedulers and loss scalers that a call uses. They are found by listening while it runs."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

HELPERS = (Optimizer, LRScheduler, GradScaler)
#: The methods that stay out of the graphs. A replay calls them for real.
_HOST_METHODS = {
    Optimizer: ("step", "zero_grad"),
    LRScheduler: ("step",),
    GradScaler: ("unscale_", "step", "update"),
    DistributedDataParallel: ("forward",),
}
_ABSENT = object()


class Members:
    def __init__(self) -> None:
        # Weak, since models make modules, such as a loss, for a single call.
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def ids(self) -> set[int]:
        return set(self._found)

    def __contains__(self, member: object) -> bool:
        return id(member) in self._found

    def add(self, member: Any) -> None:
        if member not in self:
            family = member.modules() if isinstance(member, nn.Module) else [member]
            self._found.update((id(each), each) for each in family)

    def of_kind(self, kind: Any) -> list[Any]:
        return [member for member in self._found.values() if isinstance(member, kind)]

    def host_methods(self) -> list[tuple[Any, str]]:
        return [
            (owner, name) for kind, names in _HOST_METHODS.items() for owner in self.of_kind(kind) for name in names
        ]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives a class, a module or an instance another attribute for a while."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def listening(notice: Callable[[Any], None]) -> Iterator[None]:
    """Calls `notice` just before a module runs, an optimizer or a scheduler steps, or a scaler scales.

    A global module hook would do for the first, but fused layers and torch's fast paths step aside for hooks.
    """

    def announced(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(member: Any, /, *args: Any, **kwargs: Any) -> Any:
            notice(member)
            return method(member, *args, **kwargs)

        return call

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        notice(optimizer)
        for frame, _ in traceback.walk_stack(sys._getframe(1)):  # wrappers of optimizers run no hooks
            if frame.f_code.co_name == "step" and isinstance(wrapper := frame.f_locals.get("self"), Optimizer):
                notice(wrapper)

    methods = [(nn.Module, "__call__"), (GradScaler, "scale")]
    methods += [(kind, "step") for kind in _family(LRScheduler) if "step" in vars(kind)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(before_step))
        for kind, name in methods:
            stack.enter_context(replaced(kind, name, announced(vars(kind)[name])))
        yield


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))
