"""The Python state that a graph freezes, and whether it is still what it was."""

import contextlib
import dis
import functools
import itertools
import operator
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn
from torch.nn.parallel import DistributedDataParallel

from apex import _torch
from apex._graphs import trees
from apex._graphs.members import Members

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 4
_VARIES = object()
_traits = operator.attrgetter("requires_grad", "dtype", "shape")


def settings(device_type: str) -> Hashable:
    """torch's switches that choose kernels."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


def fingerprint(tensors: list[Tensor]) -> tuple[list[int], list[Any]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(_traits, tensors))


class Snapshot:
    """Every attribute of the modules, and the variables that a function names, with what they hold."""

    def __init__(self, function: Callable[..., Any], members: Members) -> None:
        self._members = members
        self._seen: set[Hashable] = set()
        self._containers: list[tuple[str, Any]] = []
        self._variables: list[tuple[str, Callable[[], Any]]] = []
        self._add_code("the step", function, frozenset(), _DEPTH)
        for module in members.of_kind(nn.Module):
            self._add_module(module)
        for hooks in _torch.global_hooks:
            self._add_container("global hooks", hooks)
        # Most containers are a module's empty tables of hooks, and one `any` checks those.
        self._empty = [container for _, container in self._containers if not container]
        self._containers = [(name, container) for name, container in self._containers if container]
        self._views = [each.values() if isinstance(each, dict) else each for _, each in self._containers]
        self._values = self._current()
        dense = (each for each in self._values if type(each) in trees.TENSORS and each.layout == torch.strided)
        self.tensors: list[Tensor] = list({id(tensor): tensor for tensor in dense}.values())
        self._fingerprint = fingerprint(self.tensors)
        #: The name of the last thing seen to differ.
        self.culprit = "a variable"

    def read(self) -> Hashable | None:
        """The constants that now differ, such as the training flags. None if an object was replaced or has moved."""
        values = self._current()
        if len(values) != len(self._values) or any(self._empty):
            self.culprit = "the set of a module's hooks or attributes"
            return None
        changes = []
        for place in itertools.compress(itertools.count(), map(operator.is_not, values, self._values)):
            now, before = _constant(values[place]), _constant(self._values[place])
            if now is _VARIES or before is _VARIES:
                self.culprit = self._name_at(place)
                return None
            if now != before:
                changes.append((place, now))
        if changes:
            self.culprit = self._name_at(changes[0][0])
        if fingerprint(self.tensors) != self._fingerprint:
            self.culprit = "a tensor's memory or its `requires_grad`"
            return None
        return tuple(changes)

    def _current(self) -> list[Any]:
        values = [read() for _, read in self._variables]
        values += itertools.chain.from_iterable(self._views)
        return values

    def _name_at(self, place: int) -> str:
        entries = (
            f"{name}.{key}" if isinstance(container, dict) else name
            for name, container in self._containers
            for key in container
        )
        names = itertools.chain((name for name, _ in self._variables), entries)
        return f"`{next(itertools.islice(names, place, None))}`"

    def _is_new(self, *identity: Hashable) -> bool:
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new

    def _add_container(self, name: str, container: Any) -> None:
        if self._is_new(id(container)):
            self._containers.append((name, container))

    def _add_module(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):  # a replay calls it for real
            return
        name = type(module).__name__
        self._add_container(name, vars(module))
        for key, value in vars(module).items():
            if isinstance(value, (dict, list, set)):
                self._add_container(f"{name}.{key}", value)
            elif trees.has_fields(value) and not type(value).__module__.startswith("apex."):
                self._add_container(f"{name}.{key}", vars(value))

    def _add_variable(self, name: str, read: Callable[[], Any], named: frozenset[str], depth: int) -> None:
        self._variables.append((name, read))
        self._add_code(name, read(), named, depth)

    def _add_code(self, name: str, value: Any, named: frozenset[str], depth: int) -> None:
        """Follows what a function can reach. Of an object's attributes only those count that the code names."""
        if isinstance(value, nn.Module):
            self._members.add(value)
        elif not depth or not self._is_new(id(value), named):
            return
        elif isinstance(value, functools.partial):
            for part in (*value.args, *value.keywords.values()):
                self._add_code(name, part, _names_in(value.func), depth)
            self._add_code(name, value.func, named, depth)
        elif isinstance(value, MethodType):
            self._add_code(name, value.__func__, named, depth)
            self._add_code("self", value.__self__, _names_in(value.__func__), depth)
        elif isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, dict) or (isinstance(value, list) and "append" not in named):  # else it is a log
            self._add_container(name, value)
        elif trees.has_fields(value) or (callable(value) and _is_users(type(value).__call__)):
            self._add_object(name, value, named | {"__call__"} if callable(value) else named, depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if not _is_users(function):  # a library's decorator may hold the user's function
            self._add_code(function.__name__, getattr(function, "__wrapped__", None), frozenset(), depth)
            return
        named = _names_in(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_variable(name, functools.partial(_contents, cell), named, depth - 1)
        for name in sorted(set(_globals_in(function.__code__))):
            self._add_variable(name, functools.partial(function.__globals__.get, name), named, depth - 1)

    def _add_object(self, name: str, value: Any, named: frozenset[str], depth: int) -> None:
        fields = getattr(value, "__dict__", {})
        for key in sorted(named):
            method = getattr(type(value), key, None)
            method = method.fget if isinstance(method, property) else method
            if key in fields:
                self._add_variable(f"{name}.{key}", functools.partial(fields.get, key), named, depth - 1)
            elif _is_users(method):
                self._add_code(name, method, named, depth - 1)
                self._add_code(name, value, _names_in(method), depth - 1)


def _constant(value: Any) -> Any:
    """A hashable form of a value that is compared by equality, or `_VARIES` for one that is compared by identity."""
    items: Iterable[Any] = value if isinstance(value, (tuple, list)) else (value,)
    return (type(value), *items) if all(isinstance(item, trees.CONSTANTS) for item in items) else _VARIES


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # not yet assigned
        return cell.cell_contents


def _is_users(function: Any) -> bool:
    if not isinstance(function, FunctionType) or function.__code__.co_filename.startswith(_LIBRARIES):
        return False
    return function.__globals__.get("__name__", "").partition(".")[0] not in ("apex", "torch", "transformers")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names_in(function: Any) -> frozenset[str]:
    code = getattr(function, "__code__", None)
    return frozenset(name for each in (_nested(code) if code else ()) for name in each.co_names)


def _globals_in(code: CodeType) -> Iterator[str]:
    for each in _nested(code):
        yield from (step.argval for step in dis.get_instructions(each) if step.opname.endswith("_GLOBAL"))
