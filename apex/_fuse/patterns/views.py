"""Reshapes, transposes and splits, which a tape records so that they do not end it.

Sizes are passed one by one: torch takes several times as long to parse a sequence of them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from apex._fuse.steps import Step, Values, step
from apex._fuse.tape import Pending, Tape, handles


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    """Reads x and the new shape."""

    is_view: ClassVar = True
    method: str

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        x, shape = inputs
        return (x.contiguous() if self.method == "contiguous" else getattr(x, self.method)(*shape),)

    def forward(self, *inputs: Any) -> tuple[Values, Values]:
        return self.portable(inputs, None), (inputs[0].shape,)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return (grads[0].reshape(*saved[0]),)


@dataclass(frozen=True, eq=False)
class Permute(Step):
    is_view: ClassVar = True
    order: tuple[int, ...]

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (inputs[0].permute(*self.order),)

    def forward(self, x: Tensor) -> tuple[Values, Values]:
        return (x.permute(*self.order),), ()

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return (grads[0].permute(*inverse(self.order)),)


@dataclass(frozen=True, eq=False)
class Split(Step):
    """Of the last dimension."""

    is_view: ClassVar = True
    sizes: tuple[int, ...]

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return inputs[0].split_with_sizes(self.sizes, -1)

    def forward(self, x: Tensor) -> tuple[Values, Values]:
        return x.split_with_sizes(self.sizes, -1), ()

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        some = next(grad for grad in grads if grad is not None)
        parts = zip(grads, self.sizes, strict=True)
        return (torch.cat([some.new_zeros(*some.shape[:-1], size) if g is None else g for g, size in parts], -1),)


@functools.cache
def inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _is_open(x: Any) -> bool:
    """A view of a real tensor is made at once."""
    return type(x) is Pending and x.value is None


def _integers(args: tuple[Any, ...]) -> tuple[int, ...] | None:
    numbers = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    return tuple(numbers) if {int} == set(map(type, numbers)) else None


def _reshape(method: str, tape: Tape, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or not _is_open(x) or (sizes := _integers(args)) is None or (shape := _resolve(x.shape, sizes)) is None:
        return NotImplemented
    return tape.record(step(Reshape, method), (x.slot, tape.constant(shape)), shape, x.dtype, x.is_ordered)


@functools.lru_cache(maxsize=1024)
def _resolve(old: torch.Size, sizes: tuple[int, ...]) -> torch.Size | None:
    count, known, shape = old.numel(), math.prod(sizes), list(sizes)
    if known < 0 and -1 in shape:
        shape[shape.index(-1)] = count // -known
    return torch.Size(shape) if math.prod(shape) == count and min(shape) >= 0 else None


@handles(Tensor.view)
def _view(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _reshape("view", tape, x, args, kwargs)


@handles(Tensor.reshape)
def _copy_or_view(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _reshape("reshape", tape, x, args, kwargs)


@handles(Tensor.contiguous)
def _contiguous(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not _is_open(x):
        return NotImplemented
    return tape.record(step(Reshape, "contiguous"), (x.slot, 0), x.shape, x.dtype)


@handles(Tensor.permute)
def _permute(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not _is_open(x) or (order := _integers(args)) is None or sorted(order) != list(range(len(x.shape))):
        return NotImplemented
    return tape.record(step(Permute, order), (x.slot,), [x.shape[dim] for dim in order], x.dtype, False)


@handles(Tensor.transpose)
def _transpose(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not _is_open(x) or len(args) != 2 or not (type(args[0]) is type(args[1]) is int):
        return NotImplemented
    swap, shape = _swap(x.shape, *args)
    return NotImplemented if swap is None else tape.record(swap, (x.slot,), shape, x.dtype, False)


@functools.lru_cache(maxsize=1024)
def _swap(shape: torch.Size, first: int, second: int) -> tuple[Permute | None, torch.Size]:
    order = list(range(len(shape)))
    if not all(-len(shape) <= dim < len(shape) for dim in (first, second)):
        return None, shape
    order[first], order[second] = order[second], order[first]
    return step(Permute, tuple(order)), torch.Size([shape[dim] for dim in order])


def _split(tape: Tape, x: Any, sizes: Sequence[int], dim: Any) -> Any:
    if dim not in (-1, len(x.shape) - 1) or sum(sizes) != x.shape[-1] or min(sizes) <= 0:
        return NotImplemented
    slots, leading = tape.node(step(Split, tuple(sizes)), (x.slot,), len(sizes)), x.shape[:-1]
    parts = zip(slots, sizes, strict=True)
    return tuple([tape.pending(slot, (*leading, size), x.dtype, x.is_ordered) for slot, size in parts])


@handles(Tensor.split, torch.split)
def _split_by_size(tape: Tape, x: Any = None, size: Any = None, dim: Any = 0, **others: Any) -> Any:
    if others or not _is_open(x) or not (sizes := _integers((size,))) or min(sizes) <= 0:
        return NotImplemented
    return _split(tape, x, sizes * max(x.shape[-1] // size, 1) if type(size) is int else sizes, dim)


@handles(Tensor.chunk, torch.chunk)
def _chunk(tape: Tape, x: Any = None, chunks: Any = None, dim: Any = 0, **others: Any) -> Any:
    if others or not _is_open(x) or type(chunks) is not int or chunks <= 0:
        return NotImplemented
    return _split(tape, x, [x.shape[-1] // chunks] * chunks, dim)
