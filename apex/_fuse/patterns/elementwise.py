"""Casts, sums, products and dropout: the glue between layers, which other patterns take in where they can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse.steps import Step, Values, step
from apex._fuse.tape import Pending, Tape, handles, is_ordered
from apex._native import KERNEL_DTYPES
from apex._ops import dense_passes


@dataclass(frozen=True, eq=False)
class Cast(Step):
    dtype: torch.dtype

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (inputs[0].to(self.dtype),)

    def forward(self, x: Tensor) -> tuple[Values, Values]:
        return (x.to(self.dtype),), ()

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return (grads[0],)


@dataclass(frozen=True, eq=False)
class Add(Step):
    dtypes: tuple[torch.dtype, torch.dtype]

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (inputs[0] + inputs[1],)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Values, Values]:
        return (add(a, b),), ()

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return grads[0], grads[0]


@dataclass(frozen=True, eq=False)
class Multiply(Step):
    dtypes: tuple[torch.dtype, torch.dtype]

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (inputs[0] * inputs[1],)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Values, Values]:
        return (a * b,), (b, a)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return tuple(grads[0] * other if wants else None for other, wants in zip(saved, wanted, strict=True))


@dataclass(frozen=True, eq=False)
class Scale(Step):
    """Reads x and a number."""

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (inputs[0] * inputs[1],)

    def forward(self, x: Tensor, factor: float) -> tuple[Values, Values]:
        return (x * factor,), (factor,)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return (grads[0] * saved[0],)


@dataclass(frozen=True, eq=False)
class Dropout(Step):
    """It draws the same random numbers as ``nn.Dropout``."""

    rate: float

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        (x,) = inputs
        return (functional.dropout(x, self.rate) if saved is None else x * saved[-1] * self.scale,)

    @property
    def draws(self) -> bool:
        return True

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    def forward(self, x: Tensor) -> tuple[Values, Values]:
        y, mask = torch.native_dropout(x, self.rate, True)
        return (y,), (mask,)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return dense_passes.backward(grads[0], grads[0].dtype, None, mask=saved[0], scale=self.scale)[:1]


def add(a: Tensor, b: Tensor) -> Tensor:
    """torch's sum of mixed dtypes is not vectorised."""
    return a + b if a.dtype == b.dtype else dense_passes.add(a, b, torch.promote_types(a.dtype, b.dtype))


def cast_slot(tape: Tape, x: Any, dtype: torch.dtype) -> int:
    """For a reader on the tape. Several share one cast."""
    slot = tape.slot_of(x)
    if x.dtype == dtype:
        return slot
    if (slot, dtype) not in tape.casts:
        (tape.casts[slot, dtype],) = tape.node(step(Cast, dtype), (slot,))
    return tape.casts[slot, dtype]


@handles(Tensor.to)
def _to(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Pending or x.value is not None or not kwargs.keys() <= {"dtype", "device"}:
        return NotImplemented
    dtype = x.dtype
    for target in (*args, *kwargs.values()):
        if type(target) is torch.dtype and target in KERNEL_DTYPES:
            dtype = target
        elif type(target) is not torch.device or target != tape.device:
            return NotImplemented
    if dtype == x.dtype:
        return x
    result = tape.record(step(Cast, dtype), (x.slot,), x.shape, dtype, x.is_ordered)
    if dtype == torch.float32:  # narrowing it again gives x back
        tape.casts[result.slot, x.dtype] = x.slot
    return result


@handles(Tensor.float)
def _float(tape: Tape, x: Any, **kwargs: Any) -> Any:
    return _to(tape, x, torch.float32, **kwargs)


@handles(Tensor.type_as)
def _type_as(tape: Tape, x: Any, other: Any) -> Any:
    return _to(tape, x, other.dtype, other.device)


def pair(tape: Tape, kind: Any, a: Any, b: Any) -> Any:
    a, b = tape.take(a), tape.take(b)
    if a is None or b is None or a.shape != b.shape or not (a.shape and is_ordered(a) and is_ordered(b)):
        return NotImplemented
    dtype = a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    return tape.record(step(kind, (a.dtype, b.dtype)), (tape.slot_of(a), tape.slot_of(b)), a.shape, dtype)


@handles(Tensor.add, torch.add)
def _add(tape: Tape, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if kwargs or len(args) != 2 else pair(tape, Add, *args)


@handles(Tensor.mul, torch.mul)
def _multiply(tape: Tape, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2:
        return NotImplemented
    x, other = args
    if type(other) in (int, float) and type(x) is Pending and x.value is None:
        return tape.record(step(Scale), (x.slot, tape.constant(other)), x.shape, x.dtype, x.is_ordered)
    return pair(tape, Multiply, x, other)


@handles(functional.dropout)
def dropout(tape: Tape, input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    if type(p) not in (int, float) or not 0 <= p < 1:
        return NotImplemented
    if p == 0 or not training:
        return input
    if inplace or (x := tape.take(input)) is None or not x.shape or not is_ordered(x):
        return NotImplemented
    return tape.record(step(Dropout, p), (tape.slot_of(x),), x.shape, x.dtype)
