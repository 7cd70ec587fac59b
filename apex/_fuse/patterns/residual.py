"""A residual sum and the norm after it, as one kernel each way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from apex._fuse.patterns.elementwise import Add
from apex._fuse.patterns.norm import Norm
from apex._fuse.steps import Graph, Step, Values
from apex._ops import norm, norm_rows


@dataclass(frozen=True, eq=False)
class AddNorm(Step):
    """Reads the term that has the sum's dtype, the other, the weight and the bias. Fills the norm and the sum."""

    gain: ClassVar = 1.0
    spec: norm_rows.Spec

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return norm.ADD_NORM.portable(self.spec, *inputs)

    def forward(self, *inputs: Tensor | None) -> tuple[Values, Any]:
        return norm.ADD_NORM.forward(self.spec, *inputs)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Any:
        return norm.ADD_NORM.backward(self.spec, saved, wanted, *grads)


def take_in_sums(graph: Graph) -> None:
    for node in graph.of_kind(Norm):
        spec, add = node.step.spec, graph.maker(node.inputs[0], Add)
        if add is None or spec.x_dtype not in add.step.dtypes:
            continue
        terms = sorted(zip(add.inputs, add.step.dtypes, strict=True), key=lambda term: term[1] != spec.x_dtype)
        (first, _), (second, dtype) = terms
        add.step = AddNorm(spec._replace(addend_dtype=None if dtype == spec.x_dtype else dtype))
        add.inputs, add.outputs = [first, second, *node.inputs[1:]], [*node.outputs, *add.outputs]
        graph.nodes.remove(node)
