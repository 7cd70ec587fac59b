"""The variables that a step's own code can read: in closures and globals, and in the objects that those hold."""

import contextlib
import dis
import functools
import io
import pickle
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from apex._graphs import trees
from apex._graphs.members import HELPERS, Members

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 6
#: A longer list or dict is data, whose items are not looked into.
_FEW = 64


class Variables:
    """Of an object's attributes only those count that the code names, since a trainer has others that always change."""

    def __init__(self, roots: list[Any], members: Members) -> None:
        self.readers: list[tuple[str, Callable[[], Any]]] = []
        self.containers: list[tuple[str, Any]] = []
        self._members = members
        self._seen: dict[int, Any] = {}
        self._named: set[str] = {"__call__", "forward"}
        self._read: set[str] = set()  # those that are not only called: `optimizer.step()` does not read `self.step`
        self._objects: list[tuple[str, Any, int, set[tuple[int, str]]]] = []
        self._if_named: list[tuple[str, Any]] = []
        for root in roots:
            self._follow("self", root, _DEPTH)
        while self._follow_attributes():
            pass
        self._add_rates()
        for name, value in self._if_named:
            if isinstance(value, list) and "append" not in self._named:  # else it is a log
                self.containers.append((name, value))
            elif not isinstance(value, list) and "next" in self._named:  # nobody can tell where an iterator stands
                self.readers.append((name, object))

    def _add(self, name: str, read: Callable[[], Any], depth: int) -> None:
        self.readers.append((name, read))
        self._follow(name, read(), depth - 1)

    def _follow(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, (nn.Module, *HELPERS)):
            self._members.add(value)
        elif depth and not isinstance(value, trees.CONSTANTS) and id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._note(name, value, depth):
                self._follow(name, part, depth - 1)

    def _note(self, name: str, value: Any, depth: int) -> list[Any]:
        """Returns the parts that are to be followed in turn."""
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, (MethodType, BuiltinMethodType)):
            return [getattr(value, "__func__", None), value.__self__]
        if isinstance(value, (property, staticmethod, classmethod)):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, FunctionType):
            if not _is_users(value.__globals__):  # a library's decorator may hold the user's function
                return [getattr(value, "__wrapped__", None)]
            self._add_function(value, depth)
        elif isinstance(value, (dict, list, tuple)):
            if not isinstance(value, tuple):
                (self.containers if isinstance(value, dict) else self._if_named).append((name, value))
            return list(value.values() if isinstance(value, dict) else value) if len(value) <= _FEW else []
        elif position := _position_of(value):
            self.readers.append((name, position))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._if_named.append((name, value))
        elif trees.has_fields(value) or _is_users(_home_of(value)):
            self._objects.append((name, value, depth, set()))
        return []

    def _add_function(self, function: FunctionType, depth: int) -> None:
        codes = list(_nested(function.__code__))
        self._named.update(word for code in codes for word in (*code.co_names, *code.co_consts) if type(word) is str)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self._read.update(step.argval for step in steps if _reads_attribute(step))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add(name, functools.partial(_contents, cell), depth)
        for name in sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")}):
            self._add(name, functools.partial(function.__globals__.get, name), depth)

    def _add_rates(self) -> None:
        """An optimizer reads its own settings at each replay. They are frozen only where the step reads them too."""
        if "param_groups" in self._read:
            for optimizer in self._members.of_kind(Optimizer):
                for key in sorted(self._read & optimizer.defaults.keys()):
                    self.readers.append((f'group["{key}"]', functools.partial(_setting, optimizer, key)))
        if self._named & {"get_last_lr", "last_epoch"}:
            for scheduler in self._members.of_kind(LRScheduler):
                self.readers.append(("last_epoch", functools.partial(getattr, scheduler, "last_epoch", None)))

    def _follow_attributes(self) -> bool:
        """Returns whether there was any new one."""
        for kind in {kind for module in self._members.of_kind(nn.Module) for kind in type(module).__mro__}:
            self._follow(kind.__name__, kind, _DEPTH)
        is_new = False
        for name, value, depth, done in self._objects:
            kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
            tables = [getattr(value, "__dict__", {}), *(vars(kind) for kind in kinds if _is_users(_home_of(kind)))]
            for number, table in enumerate(tables):
                for key in sorted(self._named & table.keys()):
                    if (number, key) not in done and (key in self._read or not isinstance(table[key], trees.CONSTANTS)):
                        done.add((number, key))
                        is_new = True
                        self._add(f"{name}.{key}", functools.partial(table.get, key), depth)
        return is_new


def _setting(optimizer: Optimizer, key: str) -> str:
    """A tensor is read at each replay, so only its identity counts."""
    values = (group.get(key) for group in optimizer.param_groups)
    return repr([id(value) if isinstance(value, torch.Tensor) else value for value in values])


def _position_of(value: Any) -> Callable[[], Any] | None:
    """For a generator of random numbers on the host, a function that tells where it stands."""
    if type(value) is random.Random:
        return lambda: pickle.dumps(value)
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return lambda: bytes(value.get_state().tolist())
    if (numpy := sys.modules.get("numpy.random")) and isinstance(value, (numpy.Generator, numpy.RandomState)):
        return lambda: pickle.dumps(value)
    return None


def _home_of(value: Any) -> dict[str, Any]:
    """The globals of the module that it is, or that defines its class."""
    kind = value if isinstance(value, type) else type(value)
    return getattr(value if isinstance(value, ModuleType) else sys.modules.get(kind.__module__), "__dict__", {})


def _is_users(namespace: dict[str, Any]) -> bool:
    package, path = namespace.get("__name__", "").partition(".")[0], namespace.get("__file__")
    if package in ("apex", "torch", "transformers"):
        return False
    return package == "__main__" or (path is not None and not path.startswith(_LIBRARIES))


def _reads_attribute(step: dis.Instruction) -> bool:
    if step.opname == "LOAD_ATTR":  # from Python 3.12 on, the lowest bit marks a method
        return sys.version_info < (3, 12) or not (step.arg or 0) & 1
    return step.opname in ("STORE_ATTR", "LOAD_CONST") and type(step.argval) is str  # a string may go to `getattr`


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # not yet assigned
        return cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
