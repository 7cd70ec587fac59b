"""The variables that a step's own code can read: in closures and globals, and in the objects that those hold."""

import collections
import contextlib
import dis
import functools
import inspect
import io
import itertools
import os
import pickle
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from apex import _torch
from apex._graphs import trees
from apex._graphs.members import HELPERS, Members

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_FRAMEWORKS = ("apex", "torch", "transformers")
_DEPTH = 6
#: A longer list or dict is data, whose items are not looked into, and so is a larger NumPy array.
_FEW, _FEW_BYTES = 64, 2**16
_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD")


class Variables:
    """Of an object's attributes only those count that the code names, since a trainer has others that always change.

    A list that the code only appends to is a log, and does not count; with `needs_logs`, one of tensors does.
    """

    def __init__(self, roots: list[Any], members: Members, needs_logs: bool) -> None:
        self.readers: list[tuple[str, Callable[[], Any]]] = []
        self.containers: list[tuple[str, Any]] = []
        self._members = members
        self._seen: dict[int, Any] = {}
        self._named: set[str] = {"__call__", "forward"}
        self._read: set[str] = set()  # those that are not only called: `optimizer.step()` does not read `self.step`
        self._appended: set[str] = set()
        self._used: set[str] = set()  # in any other way
        self._objects: list[tuple[str, Any, int, set[tuple[int, str]]]] = []
        self._if_named: list[tuple[str, Any]] = []
        self._follow("os.environ", os.environ, 1)
        for root in roots:
            self._follow(type(root).__name__, root, _DEPTH)
        while self._follow_modules() | self._follow_attributes():
            pass
        self._add_helpers()
        for name, value, _, _ in self._objects:
            if not isinstance(value, (nn.Module, ModuleType, type)) and hasattr(value, "__dict__"):
                self.readers.append((f"vars({name})", functools.partial(_count_of, vars(value), self._read)))
        logs = self._appended - self._used
        for name, value in self._if_named:
            if isinstance(value, Iterator):
                if self._named & {"next", "__next__", "send"}:  # nobody can tell where an iterator stands
                    self.readers.append((name, object))
            elif name.rpartition(".")[2] not in logs or (needs_logs and _holds_tensors(value)):
                self.containers.append((name, value))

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
        if isinstance(value, (dict, list, tuple, set, collections.deque)):
            if not isinstance(value, tuple):
                (self.containers if isinstance(value, dict) else self._if_named).append((name, value))
            return list(value.values() if isinstance(value, dict) else value) if len(value) <= _FEW else []
        if position := _position_of(value):
            self.readers.append((name, position))
        elif isinstance(value, Iterator):
            if not isinstance(value, io.IOBase):
                self._if_named.append((name, value))
        elif isinstance(value, (FunctionType, torch.Tensor)) and not vars(value):
            pass  # there are many of these, and an attribute is rare
        elif matters(value):
            self._objects.append((name, value, depth, set()))
        return []

    def _add_function(self, function: FunctionType, depth: int) -> None:
        codes = list(_nested(function.__code__))
        self._named.update(word for code in codes for word in (*code.co_names, *code.co_consts) if type(word) is str)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self._read.update(step.argval for step in steps if _reads_attribute(step))
        loaded = [step.argval for step in steps if step.opname.startswith(_LOADS)]
        for name, following in itertools.pairwise([*loaded, None]):
            (self._appended if following == "append" else self._used).add(name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add(name, functools.partial(_contents, cell), depth)
        for name in sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")}):
            self._add(name, functools.partial(function.__globals__.get, name), depth)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            self._follow(name, parameter.default, depth - 1)

    def _add_helpers(self) -> None:
        """An optimizer reads its own settings at each replay. They are frozen only where the step reads them too."""
        for helper in self._members.of_kind(HELPERS):
            for key in sorted(self._read & vars(helper).keys()):
                if key == "state" or isinstance(vars(helper)[key], (int, float, str)):
                    self.readers.append((f"{type(helper).__name__}.{key}", functools.partial(_attribute, helper, key)))
        if "param_groups" in self._read:
            for optimizer in self._members.of_kind(Optimizer):
                for key in sorted(self._read & set().union(*optimizer.param_groups)):
                    self.readers.append((f'group["{key}"]', functools.partial(_setting, optimizer, key)))
        if "get_last_lr" in self._named:
            for scheduler in self._members.of_kind(LRScheduler):
                self.readers.append(("last_epoch", functools.partial(getattr, scheduler, "last_epoch", None)))

    def _follow_modules(self) -> bool:
        """Returns whether there was any new one."""
        new = [module for module in self._members.of_kind(nn.Module) if id(module) not in self._seen]
        for module in new:
            self._seen[id(module)] = module
            self._objects.append((type(module).__name__, module, _DEPTH, set()))
            for hook in _torch.all_hooks(module):
                self._follow("hook", hook, _DEPTH)
        for kind in {kind for module in new for kind in type(module).__mro__}:
            self._follow(kind.__name__, kind, _DEPTH)
        return bool(new)

    def _follow_attributes(self) -> bool:
        """Returns whether there was any new one."""
        is_new = False
        for name, value, depth, done in self._objects:
            kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
            own = value if isinstance(value, Mapping) else {}
            tables = [(None, getattr(value, "__dict__", {})), (None, own), *((kind, vars(kind)) for kind in kinds)]
            for number, (kind, table) in enumerate(tables):
                for key in sorted(self._named & table.keys()):
                    if (number, key) in done or (key not in self._read and isinstance(table.get(key), trees.CONSTANTS)):
                        continue
                    done.add((number, key))
                    is_new = True
                    self._add_attribute(f"{name}.{key}", value, kind, table, key, depth)
        return is_new

    def _add_attribute(self, name: str, value: Any, kind: type | None, table: Any, key: str, depth: int) -> None:
        """`table` is the object's own, or else that of its class `kind`."""
        found, is_module = table.get(key), isinstance(value, nn.Module)
        is_users = kind is not None and _is_users(_home_of(kind))
        if kind is None and is_module:  # a snapshot has all of a module's own
            self._follow(name, found, depth - 1)
        elif isinstance(found, MemberDescriptorType) or (isinstance(found, property) and not is_users):
            # A library's property, such as Lightning's `current_epoch`, can only be asked.
            if kind and not isinstance(value, type) and kind.__module__.partition(".")[0] not in _FRAMEWORKS:
                read = functools.partial(_attribute, value, key)
                if isinstance(first := read(), trees.CONSTANTS) or first is read():
                    self._add(name, read, depth)
        elif kind is None or (is_users and not is_module):  # a module's classes are followed once for all
            self._add(name, functools.partial(table.get, key), depth)


def matters(value: Any) -> bool:
    """Whether it may hold something that changes. A library's modules and classes are taken to stay as they are."""
    return (
        _is_users(_home_of(value)) if isinstance(value, (type, ModuleType)) else not isinstance(value, trees.CONSTANTS)
    )


def _attribute(value: Any, key: str) -> Any:
    with contextlib.suppress(Exception):  # the step may mean another object's attribute of that name
        return getattr(value, key)


def _count_of(table: dict[str, Any], keys: set[str]) -> int:
    return len(table.keys() & keys)


def _holds_tensors(log: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in _torch.leaves(list(log)))


def _setting(optimizer: Optimizer, key: str) -> str:
    """A tensor is read at each replay, so only its identity counts."""
    values: list[Any] = [group.get(key) for group in optimizer.param_groups]
    if key == "params":
        values = list(itertools.chain(*values))
    return repr([id(value) if isinstance(value, torch.Tensor) else value for value in values])


def _position_of(value: Any) -> Callable[[], Any] | None:
    """For a generator of random numbers on the host or a small array, a function that tells how it stands."""
    if type(value) is random.Random:
        return lambda: pickle.dumps(value)
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return lambda: bytes(value.get_state().tolist())
    if (numpy := sys.modules.get("numpy.random")) and isinstance(value, (numpy.Generator, numpy.RandomState)):
        return lambda: pickle.dumps(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray) and value.nbytes <= _FEW_BYTES:
        return value.tobytes
    return None


def _home_of(value: Any) -> dict[str, Any]:
    """The globals of the module that it is, or that defines its class."""
    kind = value if isinstance(value, type) else type(value)
    return getattr(value if isinstance(value, ModuleType) else sys.modules.get(kind.__module__), "__dict__", {})


def _is_users(namespace: dict[str, Any]) -> bool:
    package, path = namespace.get("__name__", "").partition(".")[0], namespace.get("__file__")
    if package in _FRAMEWORKS:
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
