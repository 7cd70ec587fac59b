"""Tensors inside arguments and results: in tuples, lists, dicts, and objects such as dataclasses or a model's cache."""

import copy
import enum
import operator
import random
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from apex._graphs.members import HELPERS
from apex._graphs.refusal import Refusal

TENSORS = (Tensor, nn.Parameter)
CONSTANTS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_NEVER_LEAVES = frozenset(CONSTANTS) - {float}
_DEPTH = 10  # objects may refer to themselves


def has_fields(value: Any) -> bool:
    """Whether it is an object that stands for its attributes, and not for itself."""
    is_opaque = callable(value) or isinstance(value, (Tensor, ModuleType, random.Random, *HELPERS, *CONSTANTS))
    return not is_opaque and hasattr(value, "__dict__")


def describe(tree: Any) -> tuple[Hashable, list[Tensor]]:
    """All that a graph takes for granted of a tree, and the tree's distinct tensors."""
    found: dict[int, tuple[int, Tensor]] = {}
    return _describe(tree, found, _DEPTH), [tensor for _, tensor in found.values()]


def _describe(value: Any, found: dict[int, tuple[int, Tensor]], depth: int) -> Hashable:
    kind = type(value)
    if isinstance(value, Tensor):
        if kind not in TENSORS or value.layout != torch.strided or value.is_nested:
            raise Refusal(f"it takes or returns a {kind.__name__} that is no plain, dense tensor; use plain ones")
        number, _ = found.setdefault(id(value), (len(found), value))
        return number, value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if depth and isinstance(value, (tuple, list)):
        return kind, *(_describe(item, found, depth - 1) for item in value)
    if depth and isinstance(value, dict):
        return kind, *((name, _describe(item, found, depth - 1)) for name, item in value.items())
    if depth and has_fields(value):
        return kind, _describe(vars(value), found, depth - 1)
    if not isinstance(value, Hashable):
        raise Refusal(
            f"it takes or returns a {kind.__name__}, whose changes cannot be seen; use tensors, in dicts or tuples"
        )
    return kind, value


def computed(tree: Any) -> Any:
    """With real tensors for the logits that `apex.fuse` puts off. A graph cannot wait to see if they are read."""
    deferred: list[Tensor] = []
    convert(tree, lambda tensor: deferred.append(tensor) if _is_deferred(tensor) else None)
    return convert(tree, lambda tensor: tensor.compute() if _is_deferred(tensor) else tensor) if deferred else tree


def _is_deferred(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("apex.") and hasattr(type(tensor), "compute")


def substitute(tree: Any, old: list[Tensor], new: list[Any]) -> Any:
    places = {id(tensor): other for tensor, other in zip(old, new, strict=True)}
    return convert(tree, lambda tensor: places.get(id(tensor), tensor))


def convert(tree: Any, change: Callable[[Any], Any], leaf: Any = Tensor, depth: int = _DEPTH) -> Any:
    """A copy of the tree, with each instance of `leaf` changed."""
    if isinstance(tree, leaf):
        return change(tree)
    if not depth or isinstance(tree, CONSTANTS):
        return tree
    if isinstance(tree, (tuple, list)):
        items = [convert(item, change, leaf, depth - 1) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for name, item in tree.items():
            if type(item) not in _NEVER_LEAVES:  # most of a cache's fields need no call
                result[name] = convert(item, change, leaf, depth - 1)
        return result
    if has_fields(tree):
        fields = convert(vars(tree), change, leaf, depth - 1)
        if any(map(operator.is_not, fields.values(), vars(tree).values())):
            tree = copy.copy(tree)
            vars(tree).update(fields)
    return tree
