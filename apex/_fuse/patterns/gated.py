"""activation(gate) * up, where the two come apart or as the halves of one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from apex._fuse.patterns.activation import Activation
from apex._fuse.patterns.elementwise import Multiply
from apex._fuse.patterns.views import Split
from apex._fuse.steps import Graph, Step, Values
from apex._ops import gated


@dataclass(frozen=True, eq=False)
class Gated(Step):
    """Reads the gate and the up values, or both as one and then nothing."""

    gain: ClassVar = 1.0
    spec: gated.Spec

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return (gated.portable(inputs[0], inputs[1], self.spec),)

    def forward(self, first: Tensor, up: Tensor | None) -> tuple[Values, Values]:
        return (gated.forward(first, up, self.spec),), (first, up)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return gated.backward(grads[0].to(saved[0].dtype), saved[0], saved[1], self.spec)[:2]


def find(graph: Graph) -> None:
    for product in graph.of_kind(Multiply):
        for activated, up in (product.inputs, product.inputs[::-1]):
            activation = graph.private_maker(activated, Activation)
            if activation is None or len(set(product.step.dtypes)) > 1:
                continue
            gate, kind = activation.inputs[0], activation.step.kind
            split = graph.private_maker(gate, Split)
            is_halved = split is not None and len(split.outputs) == 2 and graph.private_maker(up, Split) is split
            if split is not None and is_halved:
                product.step, product.inputs = Gated(gated.Spec(kind, gate == split.outputs[1])), [split.inputs[0], 0]
            else:
                product.step, product.inputs = Gated(gated.Spec(kind)), [gate, up]
            break
