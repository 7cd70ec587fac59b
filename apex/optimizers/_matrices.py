"""Which matrices a parameter holds for Muon, and what is done to each."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from apex._ops import newton_schulz
from apex._ops.newton_schulz import Stack, Triple, as_result
from apex._step.groups import Group

#: The keys of a group that describe its parameters, with their defaults.
LAYOUT: Mapping[str, Any] = {"parts": 1, "transposed": False, "flatten": False}


def _original(outputs: int, inputs: int) -> float:
    return math.sqrt(max(1, outputs / inputs))


_GAINS: Mapping[str | None, Callable[[int, int], float]] = {
    None: _original,
    "original": _original,
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
    "spectral_unclamped": lambda outputs, inputs: math.sqrt(outputs / inputs),
}


class Recipe(NamedTuple):
    """A Muon group's settings, checked."""

    iterations: tuple[Triple, ...]
    eps: float
    gain: Callable[[int, int], float]
    parts: int | tuple[int, ...]
    transposed: bool
    flatten: bool

    @classmethod
    def of(cls, owner: str, group: Group) -> "Recipe":
        steps, adjustment, parts = group["ns_steps"], group["adjust_lr_fn"], group["parts"]
        if not (isinstance(steps, numbers.Integral) and 0 <= int(steps) < 100):
            raise ValueError(f"{owner}: ns_steps is {steps!r}; give a whole number from 0 to 99")
        if not (isinstance(adjustment, str | None) and adjustment in _GAINS):
            raise ValueError(f"{owner}: adjust_lr_fn is {adjustment!r}; choose one of {tuple(_GAINS)}")
        sizes = parts if isinstance(parts, tuple | list) else [parts]
        if not (sizes and all(type(size) is int and size > 0 for size in sizes)):
            raise ValueError(f"{owner}: parts is {parts!r}; give the number of equal parts, or the size of each")
        triples = _triples(owner, group["ns_coefficients"])
        return cls(
            (*triples, *triples[-1:] * int(steps))[: int(steps)],
            float(group["eps"]),
            _GAINS[adjustment],
            parts if isinstance(parts, int) else tuple(parts),
            bool(group["transposed"]),
            bool(group["flatten"]),
        )

    def is_stack(self, shape: Sequence[int]) -> bool:
        return len(shape) == 3 and not self.flatten

    def fault_of(self, shape: Sequence[int]) -> str | None:
        """Why a parameter of this shape does not fit, and the cure."""
        if len(shape) < 2:
            return "which is no matrix; put it in a group with use_muon=False, as muon_groups(model) does"
        outputs, parts = self._matrix_shape(shape)[self.transposed], self.parts
        if outputs % parts if isinstance(parts, int) else outputs != sum(parts):
            return f"whose {outputs} outputs do not make parts={parts}; give it a group with its own parts"
        return None

    def apply(self, *tensors: Tensor) -> list[Tensor]:
        """Orthogonalises each contiguous [parameters, *shape] in place, and returns them in the results' dtype."""
        pieces = [piece for tensor in tensors for piece in self._pieces(tensor)]
        dense = [Stack(matrices.contiguous(), gain) for matrices, gain in pieces]
        newton_schulz.orthogonalise(dense, self.iterations, self.eps)
        for (piece, _), (copy, _) in zip(pieces, dense, strict=True):
            if copy is not piece:
                as_result(piece).copy_(as_result(copy))
        return list(map(as_result, tensors))

    def _pieces(self, tensor: Tensor) -> list[Stack]:
        """Views of its matrices, by part."""
        rows, columns = self._matrix_shape(tensor.shape[1:])
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        parts = self.parts
        if isinstance(parts, int) and (parts == 1 or not self.transposed):
            return [Stack(tensor.view(-1, rows // parts, columns), self.gain(outputs // parts, inputs))]
        sizes = [outputs // parts] * parts if isinstance(parts, int) else parts
        views = tensor.view(-1, rows, columns).split_with_sizes(sizes, 2 if self.transposed else 1)
        return [Stack(view, self.gain(size, inputs)) for view, size in zip(views, sizes, strict=True)]

    def _matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return (shape[1], shape[2]) if self.is_stack(shape) else (shape[0], math.prod(shape[1:]))


def _triples(owner: str, given: Any) -> tuple[Triple, ...]:
    if isinstance(given, str) and given == "polar_express":
        return newton_schulz.POLAR_EXPRESS
    try:
        rows = given if isinstance(given[0], tuple | list) else [given]
        triples = tuple((float(a), float(b), float(c)) for a, b, c in rows)
        if not isinstance(given, str) and math.isfinite(sum(map(sum, triples))):
            return triples
    except (TypeError, ValueError, LookupError):
        pass
    raise ValueError(
        f"{owner}: ns_coefficients is {given!r}; give three finite numbers, three for each step, or 'polar_express'"
    )
