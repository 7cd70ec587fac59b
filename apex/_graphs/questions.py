"""Questions that a step asks of its inputs, such as whether a batch has padding.

A graph holds one answer's branch. The operators between the inputs and the question are noted, so that it can be put
to each later batch before anything runs.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from apex import _torch
from apex._graphs import trees

# Operators that neither draw random numbers nor write to an argument, without any underscores around their names.
_PURE_NAMES = """
    abs add all amax amin and any arange bitwise_and bitwise_not bitwise_or bool cat clamp clone contiguous
    count_nonzero cumsum detach diff eq expand expand_as flatten flip float floordiv full full_like ge getitem gt int
    invert isfinite isinf isnan le logical_and logical_not logical_or long lt masked_fill max min mod mul ne neg
    new_ones new_zeros ones ones_like or pad radd repeat reshape rmul rsub squeeze stack sub sum tensor to transpose
    type unsqueeze view where xor zeros zeros_like
"""
_PURE = frozenset(_PURE_NAMES.split())


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of other formulas. Without a function, it is the input whose number is its one argument."""

    function: Callable[..., Any] | None
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads_inputs: bool

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if self.function is None:
            return inputs[self.args[0]]
        args, kwargs = trees.convert((self.args, self.kwargs), lambda formula: formula(inputs), Formula)
        return self.function(*args, **kwargs)


class Question(NamedTuple):
    formula: Formula
    answer: bool


def hold(questions: dict[str, Question], inputs: Sequence[Tensor], answers: dict[str, bool]) -> bool:
    """Whether these inputs give the same answers. `answers` keeps them, since each costs a wait for the GPU."""
    for text, (formula, answer) in questions.items():
        if text not in answers:
            answers[text] = formula(inputs)
        if answers[text] != answer:
            return False
    return True


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)


class Origins:
    """The formula of each tensor that follows from the inputs alone."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Formula]] = {}
        for number, tensor in enumerate(inputs):
            self._remember(tensor, Formula(None, (number,), {}, True))

    def formula(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Formula | None:
        """Of a call. None if any tensor in it has another origin."""
        parts: list[Formula | None] = []

        def look_up(tensor: Tensor) -> Formula | None:
            known = self._known.get(id(tensor))
            is_current = known is not None and known[0]() is tensor and known[1] == version(tensor)
            parts.append(known[2] if known and is_current else None)
            return parts[-1]

        args, kwargs = trees.convert((args, kwargs), look_up)
        if None in parts:
            return None
        return Formula(function, args, kwargs, any(part.reads_inputs for part in parts if part))

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor], result: Any) -> None:
        name = function.__name__
        if result is None or name == "data_ptr" or (name.endswith("_") and not name.endswith("__")):
            for tensor in operands[: 1 if isinstance(result, Tensor) else None]:  # kernels write without a new version
                self.forget(tensor)
        elif (
            type(result) is Tensor
            and name.strip("_") in _PURE
            and "out" not in kwargs
            and all(id(tensor) in self._known for tensor in operands)
            and (formula := self.formula(function, args, kwargs))
        ):
            self._remember(result, formula)

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def _remember(self, tensor: Tensor, formula: Formula) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), version(tensor), formula
