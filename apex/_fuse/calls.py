"""Decides what becomes of each call that rewritten code makes: it is recorded, followed into, or made as usual."""

import functools
import math
import sys
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import _torch
from apex._fuse import guards, leaves, peft, program, transformers
from apex._fuse.patterns import elementwise, fp8, linear, rotary, window
from apex._fuse.rewrite import rewritten
from apex._fuse.tape import HANDLERS, Pending, Tape, pending_in
from apex._ops import backend
from apex._torch import tensor_of

# These change nothing and read no tensor's values, so the tape need not run first.
_HARMLESS = {getattr, hasattr, id, int, float, bool, dict, range, min, max, math.sqrt, math.prod}
_HARMLESS_METHODS = {
    Tensor: {"size", "dim", "view", "reshape", "transpose", "unsqueeze", "to", "contiguous"},
    dict: {"get", "pop"},
    ContextVar: {"get"},
}
_DROPOUT = guards.stock_forward(nn.Dropout)


class Calls(Tape):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        answers = guards.answers_so_far()
        self._may_skip = _torch.may_skip_call if answers is None else functools.partial(guards.may_skip, answers)

    def run(self) -> None:
        program.run(self)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is MethodType:
            owner = function.__self__
            if type(owner) is Pending:
                return function(*args, **kwargs)
            if isinstance(owner, nn.Module):
                return self._follow(function.__func__, (owner, *args), kwargs)
            if transformers.is_context_variable(owner) and not pending_in((args, kwargs)):
                return function(*args, **kwargs)
            return transformers.call_method(function, self.settle(args), self.settle(kwargs) if kwargs else kwargs)
        if isinstance(function, nn.Module):
            return self.call_module(function, args, kwargs)
        if kind is FunctionType and function not in HANDLERS:
            return self._call_function(function, args, kwargs)
        if kind is FunctionType or kind is BuiltinFunctionType or kind is type:
            if function is isinstance and type(args[0]) is Pending:
                return issubclass(Tensor, args[1])
            if (function is len and type(args[0]) is not Pending) or _is_harmless(function, args, kwargs):
                return function(*args, **kwargs)
            return self.record_or_call(function, args, kwargs)
        return self.call_as_usual(function, args, kwargs)

    def add(self, a: Any, b: Any) -> Any:
        """`a + b`. Of two real tensors it may be a residual sum, after a part that had to be called as usual."""
        if (
            type(a) is Tensor
            and type(b) is Tensor
            and (result := elementwise.pair(self, elementwise.Add, a, b)) is not NotImplemented
        ):
            return result
        return a + b

    def call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.run_forward(module, args, kwargs) if self._may_skip(module) else NotImplemented
        return self.call_as_usual(module, args, kwargs) if result is NotImplemented else result

    def run_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """NotImplemented, with nothing done, if the module must be called as usual."""
        try:
            forward = type(module).forward
        except AttributeError:  # it is scripted
            return NotImplemented
        if guards.is_wrapped(forward):
            return NotImplemented
        if len(args) == 1 and not kwargs and (forward is guards.LINEAR or not _torch.children_of(module)):
            if forward is guards.LINEAR and functional.linear in HANDLERS:
                return linear.record(self, args[0], tensor_of(module, "weight"), tensor_of(module, "bias"))
            if forward is _DROPOUT and functional.dropout in HANDLERS:
                return elementwise.dropout(self, args[0], module.p, module.training, module.inplace)
            if fp8.CHOICE in module.__dict__:
                return fp8.record(self, args[0], *fp8.operands_of(module))
            if transformers.is_conv1d(forward):
                return linear.record(self, args[0], tensor_of(module, "weight"), tensor_of(module, "bias"), True)
            if leaves.is_candidate(module) and (x := self.take(args[0])) is not None and x.ndim:
                found = leaves.identify(module, x, self.autocast)
                if not isinstance(found, str):
                    return found.record(self, module, x)
        elif peft.is_layer(module):
            is_plain = len(args) == 1 and not kwargs and functional.linear in HANDLERS
            return peft.record(self, module, args[0], self._may_skip) if is_plain else NotImplemented
        copy = rewritten(guards.original_of(type(module)).forward)
        return NotImplemented if isinstance(copy, str) else copy(self, module, *args, **kwargs)

    def _call_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.compiler.is_compiling:
            return function(*args, **kwargs)
        if function.__name__ == "forward":  # under a decorator
            return self._follow(function, args, kwargs)
        if kwargs and (hint := transformers.window_of(args, kwargs)):
            self.window = window.Hint(*hint)
            try:
                return self._follow(function, args, kwargs)
            finally:
                self.window = None
        if len(args) > 2 and (type(args[0]) is Pending or type(args[0]) is Tensor) and args[0].ndim == 4:
            result = rotary.record(self, function, args, kwargs)
            if result is not NotImplemented:
                return result
        if self.nodes or (len(args) == 1 and isinstance(args[0], Tensor)):
            return self._follow(function, args, kwargs)
        return self.call_as_usual(function, args, kwargs)

    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        copy = rewritten(function) if _may_follow(function) else ""
        return self.call_as_usual(function, args, kwargs) if isinstance(copy, str) else copy(self, *args, **kwargs)


def _is_harmless(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    methods = _HARMLESS_METHODS.get(type(getattr(function, "__self__", None)), ())
    is_known = function is isinstance or function in _HARMLESS or function.__name__ in methods
    return is_known and Pending not in map(type, (*args, *kwargs.values()))


def run_module(original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The fused forward of a module with children. NotImplemented, with nothing done, where no kernel would run."""
    x = args[0] if args else None
    if type(x) is not Tensor:
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if x is None or not backend.on_kernel(x):
        return NotImplemented
    tape = Calls(x.device)
    if peft.is_layer(module):
        return tape.settle(tape.run_forward(module, args, kwargs))
    copy = rewritten(original.forward)
    return NotImplemented if isinstance(copy, str) else tape.settle(copy(tape, module, *args, **kwargs))


def _may_follow(function: Any) -> bool:
    """torch's own functions are whole operators, and the standard library's may look at their callers."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    package = home.partition(".")[0]
    if package == "torch":
        return home.startswith("torch.nn.modules.") and home != nn.Module.__module__
    return package != "apex" and package not in sys.stdlib_module_names
