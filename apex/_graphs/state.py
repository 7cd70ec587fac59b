"""The Python state that a graph freezes, and whether it is still what it was."""

import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn
from torch.nn.parallel import DistributedDataParallel

from apex import _torch
from apex._graphs import trees
from apex._graphs.members import Members
from apex._graphs.variables import Variables
from apex._ops import fp8_kept

_VARIES = object()
_traits = operator.attrgetter("requires_grad", "dtype", "shape")


def settings(device_type: str) -> Hashable:
    """The switches that choose kernels."""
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
        fp8_kept.generation,
    )


def memory_of(tensor: Tensor) -> int:
    """The same for all views of one storage."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def fingerprint(tensors: list[Tensor]) -> tuple[list[int], list[Any]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(_traits, tensors))


class Snapshot:
    """Every attribute of the modules, and the variables that the functions name, with what they hold."""

    def __init__(self, roots: list[Any], members: Members, needs_logs: bool) -> None:
        variables = Variables(roots, members, needs_logs)
        self._variables, self._containers = variables.readers, variables.containers
        self._seen: set[int] = set()
        for module in members.of_kind(nn.Module):
            self._add_module(module)
        for hooks in _torch.global_hooks:
            self._add_container("global hooks", hooks)
        self._sizes = [(name, container, len(container)) for name, container in self._containers]
        # Most containers are a module's empty tables of hooks, and one `any` checks those.
        self._empty = [container for _, container in self._containers if not container]
        self._containers = [(name, container) for name, container in self._containers if container]
        self._views = [each.values() if isinstance(each, dict) else each for _, each in self._containers]
        self._values = self._current()
        dense = (each for each in self._values if type(each) in trees.TENSORS and each.layout == torch.strided)
        self.tensors: list[Tensor] = list({id(tensor): tensor for tensor in dense}.values())
        self._fingerprint = fingerprint(self.tensors)
        self._changes: set[tuple[int, Any]] = set()
        #: The name of the last thing seen to differ.
        self.culprit = "a variable"

    def read(self) -> Hashable | None:
        """The constants that now differ, such as the training flags. None if an object was replaced or has moved."""
        values = self._current()
        if len(values) != len(self._values) or any(self._empty):
            self.culprit = next(f"`{name}`" for name, container, size in self._sizes if len(container) != size)
            return None
        changes = []
        for place in itertools.compress(itertools.count(), map(operator.is_not, values, self._values)):
            now, before = _constant(values[place]), _constant(self._values[place])
            if now is _VARIES or before is _VARIES:
                self.culprit = self._name_at(place)
                return None
            if now != before:
                changes.append((place, now))
        if fresh := set(changes) ^ self._changes:
            self.culprit, self._changes = self._name_at(min(place for place, _ in fresh)), set(changes)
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

    def _add_container(self, name: str, container: Any) -> None:
        if id(container) not in self._seen:
            self._seen.add(id(container))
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


def _constant(value: Any) -> Any:
    """A hashable form of a value that is compared by equality, or `_VARIES` for one that is compared by identity."""
    items: Iterable[Any] = value if isinstance(value, (tuple, list)) else (value,)
    return (type(value), *items) if all(isinstance(item, trees.CONSTANTS) for item in items) else _VARIES
