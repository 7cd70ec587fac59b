"""ReLU, SiLU, the sigmoid and both GELUs, as torch's functions or spelled out in a module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._fuse import match
from apex._fuse.steps import Step, Values, step
from apex._fuse.tape import Tape, handles, is_ordered
from apex._ops import activation, dense_passes

NAMES = {
    activation.RELU: "ReLU",
    activation.SIGMOID: "sigmoid",
    activation.GELU_TANH: "GELU",
    activation.GELU_ERF: "GELU",
    activation.SILU: "SiLU",
}
_OPERATORS = "erf exp gelu relu sigmoid silu tanh"


class Match(NamedTuple):
    kind: int
    dtype: torch.dtype  # of the result
    is_spelled_out: bool

    @property
    def name(self) -> str:
        return NAMES[self.kind]

    def apply(self, module: nn.Module, x: Tensor) -> Tensor:
        """One of torch's operators in place of several."""
        return activation.portable(x.to(self.dtype), self.kind)

    def record(self, tape: Tape, module: nn.Module, x: Any) -> Any:
        # Where autocast runs `pow` in fp32, the next layer would narrow the result again.
        return _record(tape, x, self.kind) if x.dtype in (self.dtype, tape.autocast) else NotImplemented


def find(subject: match.Subject, x: Any) -> Match:
    probes, shape, kinds = match.Probes(x.device), (*match.FREE_SIZES[: x.ndim - 1], match.FREE_WIDTHS[0]), list(NAMES)
    with match.in_fp32(probes.device):
        for probe in probes.inputs(shape):
            result, calls = subject.trace(probe, {}, _OPERATORS)
            kinds = [kind for kind in kinds if match.agrees(result, activation.portable(probe.double(), kind))]
            # ReLU is not smooth, so in a longer formula it could hide a cap from any probe.
            if not kinds or (len(calls) > 1 and "relu" in dict(calls)):
                raise match.Mismatch("it computes no known activation")
    (probe,) = probes.inputs(shape, x.dtype) if x.dtype != torch.float32 else [probes.normal(shape)]
    result = subject.trace(probe, {}, _OPERATORS).result
    if not match.agrees(result, activation.portable(probe.double(), kinds[0]), match.narrowest(probes.device, x.dtype)):
        raise match.Mismatch(f"it computes something else in {x.dtype}")
    return Match(kinds[0], result.dtype, len(calls) > 1)


@dataclass(frozen=True, eq=False)
class Activation(Step):
    gain: ClassVar = 0.5
    kind: int

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (activation.portable(inputs[0], self.kind),)

    def forward(self, x: Tensor) -> tuple[Values, Values]:
        y = dense_passes.activate(x, None, self.kind)
        return (y,), (y if self.kind in activation.KEEPS_OUTPUT else x,)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return dense_passes.backward(grads[0], saved[0].dtype, None, self.kind, saved[0])[:1]


def _record(tape: Tape, x: Any, kind: int) -> Any:
    if (x := tape.take(x)) is None or not x.shape or not is_ordered(x):
        return NotImplemented
    return tape.record(step(Activation, kind), (tape.slot_of(x),), x.shape, x.dtype)


@handles(functional.silu)
def _silu(tape: Tape, input: Any, inplace: bool = False) -> Any:
    return NotImplemented if inplace else _record(tape, input, activation.SILU)


@handles(functional.relu, torch.relu)
def _relu(tape: Tape, input: Any, inplace: bool = False) -> Any:
    return NotImplemented if inplace else _record(tape, input, activation.RELU)


@handles(functional.gelu)
def _gelu(tape: Tape, input: Any, approximate: str = "none", **others: Any) -> Any:
    kind = {"none": activation.GELU_ERF, "tanh": activation.GELU_TANH}.get(approximate)
    return NotImplemented if others or kind is None else _record(tape, input, kind)
