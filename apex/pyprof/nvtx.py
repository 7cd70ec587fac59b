"""Ranges that name a call, its arguments' shapes and dtypes, and its site, for torch.profiler and for NVTX."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from apex.pyprof._marker import Marker

_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, contextlib.ExitStack]] = []


_open = _OpenRanges()
_hooks: list[RemovableHandle] = []


def init() -> None:
    """From now on, every call of an `nn.Module` is a range. Calling this again changes nothing."""
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_forward_pre_hook(_enter_module))
        _hooks.append(nn.modules.module.register_module_forward_hook(_leave_module, always_call=True))


def wrap(mod: Any, fn_name: str) -> None:
    """Makes every call of one function of a Python module, a class or an object a range."""
    function = getattr(mod, fn_name)
    if not callable(function) or isinstance(function, (type, nn.Module)):
        raise TypeError(f"pyprof: {fn_name!r} is {function!r}; name a function or a method, such as 'forward'")
    if getattr(function, "_pyprof_marks", None) == (id(mod), fn_name):
        return
    found = inspect.getattr_static(mod, fn_name, function)
    decorator: Callable[[Any], Any] | None = None
    if isinstance(mod, type) and isinstance(found, classmethod):
        function, decorator = found.__func__, classmethod
    elif isinstance(mod, type) and (isinstance(found, staticmethod) or not hasattr(found, "__get__")):
        decorator = staticmethod
    owner = getattr(mod, "__name__", type(mod).__name__)

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        if _in_graph():
            return function(*args, **kwargs)
        with _range(owner, fn_name, (*args, *kwargs.values())):
            return function(*args, **kwargs)

    vars(marked)["_pyprof_marks"] = (id(mod), fn_name)
    setattr(mod, fn_name, decorator(marked) if decorator else marked)


def _in_graph() -> bool:
    """A range would become part of a traced or compiled program."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _enter_module(module: nn.Module, args: tuple[Any, ...]) -> None:
    if not _in_graph():
        _open.stack.append((module, _range(type(module).__name__, "forward", args)))


def _leave_module(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
    # An earlier hook may have raised before the range was opened.
    if not _in_graph() and _open.stack and _open.stack[-1][0] is module:
        _open.stack.pop()[1].close()


def _range(mod: str, op: str, args: Iterable[Any]) -> contextlib.ExitStack:
    """An open range."""
    label = Marker(mod, op, ", ".join(_described(args)), _call_site()).label()
    stack = contextlib.ExitStack()
    stack.enter_context(torch.profiler.record_function(label))
    if torch.cuda.is_initialized():
        torch.cuda.nvtx.range_push(label)
        stack.callback(torch.cuda.nvtx.range_pop)
    return stack


def _described(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Tensor):
            sizes = "nested" if value.is_nested else ",".join(map(str, value.shape))
            yield f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
        elif isinstance(value, (list, tuple)):
            yield from _described(value)


def _call_site() -> str:
    """The innermost line outside torch."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "na" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
