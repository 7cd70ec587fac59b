"""What a traced function reads beside its arguments: globals, closures and the functions that it calls.

A match holds only while those stay as they were, so each is either watched or a reason to leave the code alone.
"""

import dis
import enum
import functools
import logging
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from apex._fuse.rewrite import inner_codes

#: How to read something again, and what it was.
Watch = tuple[Callable[[], Any], Any]

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum)
_LIBRARIES = {"torch", "apex", "numpy", "math", "builtins", "operator", "functools", "numbers", "typing", "warnings"}
# Of those libraries' names, the ones that no trace sees and whose answer or effect differs from call to call.
_UNSTEADY = {"is_grad_enabled", "is_inference_mode_enabled", "random", "print", "open"}


class Mismatch(BaseException):
    """Why a computation is not the pattern's. No `except Exception` in the traced code can swallow it."""


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, _PLAIN)


def hold(watches: Iterable[Watch]) -> bool:
    for read, value in watches:  # noqa: SIM110, a generator would double the cost
        if read() is not value:
            return False
    return True


def _is_from_library(value: Any) -> bool:
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__")
    else:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0].lstrip("_") in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Its globals, and all its names. Branches that are never taken count too."""
    codes = [code, *inner_codes(code)]
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    for each in instructions:
        if each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars):
            raise Mismatch(f"it sets {each.argval}")
    names = {name for each in codes for name in each.co_names}
    if unsteady := names & _UNSTEADY:
        raise Mismatch(f"it also uses {min(unsteady)}")
    return {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}, names


class Sources:
    def __init__(self) -> None:
        self.watches: list[Watch] = []
        self._seen: set[tuple[int, int]] = set()

    def add(self, name: str, value: Any, attributes: Iterable[str] = ()) -> None:
        """Raises `Mismatch` if the value could change unseen. `attributes` are those that its reader may look up."""
        if is_plain(value) or isinstance(value, logging.Logger) or (id(value), id(attributes)) in self._seen:
            return
        self._seen.add((id(value), id(attributes)))
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            self.add(name, value.__func__)
        elif isinstance(value, property):
            self.add(name, value.fget)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(name, part)
        elif _is_from_library(value) and (callable(value) or isinstance(value, ModuleType)):
            return
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, (ModuleType, type)):
            for attribute in attributes:
                if hasattr(value, attribute):
                    self._watch(attribute, functools.partial(_attribute, value, attribute), attributes)
        elif not (isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (type, type(None)))):
            raise Mismatch(f"it reads {name}, a {type(value).__name__} that may change")

    def _add_function(self, function: FunctionType) -> None:
        if (id(function), 0) in self._seen:
            return
        self._seen.add((id(function), 0))
        code = function.__code__
        (own, names), found = _names_in(code), function.__globals__
        # A notebook's autoreload gives a function other code.
        self.watches.append((functools.partial(getattr, function, "__code__"), code))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.add("a default", default)
        for name in own & found.keys():
            self._watch(name, functools.partial(found.get, name), names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._watch(name, functools.partial(_contents, cell), names)

    def _watch(self, name: str, read: Callable[[], Any], attributes: Iterable[str]) -> None:
        value = read()
        if not (isinstance(value, ModuleType) and _is_from_library(value)):
            self.watches.append((read, value))
        self.add(name, value, attributes)


def _attribute(owner: Any, name: str) -> Any:
    value = getattr(owner, name, None)
    return value.__func__ if isinstance(value, MethodType) else value


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
