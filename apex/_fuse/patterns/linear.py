"""Linear layers. The GEMMs are torch's; what is gained is around them.

Under autocast one launch casts all of a program's weights, and the GEMM writes a weight's gradient in fp32. Layers that
share an input sum its gradient in their GEMMs. One kernel undoes the activation or dropout after a layer and sums the
bias's gradient. A gated activation before a layer is not kept, since its backward kernel can write it again.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse.patterns.activation import Activation
from apex._fuse.patterns.elementwise import Dropout, cast_slot
from apex._fuse.patterns.gated import Gated
from apex._fuse.steps import Graph, Step, Values, step
from apex._fuse.tape import Tape, handles
from apex._ops import activation, dense_passes, gated, wide_product


class Layer(Step):
    """Reads x and then parameters; after a gated activation, that one's inputs come first and last."""

    dtype: torch.dtype  # of the GEMMs' operands
    before: Gated | None
    parameter_dtypes: tuple[torch.dtype | None, ...]

    def takes_as_stored(self, parameter: int) -> bool:
        """Whether the parameter in this place needs no copy in `dtype`."""
        return False


@dataclass(frozen=True, eq=False)
class Linear(Layer):
    """Its parameters are the weight and the bias."""

    gain: ClassVar = 0.5
    dtype: torch.dtype
    parameter_dtypes: tuple[torch.dtype, torch.dtype | None]
    is_transposed: bool  # the weight is [in, out]
    is_frozen: bool
    before: Gated | None = None
    after: Activation | Dropout | None = None

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        x, weight, bias = inputs[:3]
        if self.before:
            (x,) = self.before.portable((x, inputs[3]), None)
        weight = weight.t() if self.is_transposed else weight
        y = functional.linear(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))
        return self.after.portable((y,), saved) if self.after else (y,)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor | None = None
    ) -> tuple[Values, Values]:
        rows = gated.forward(x, up, self.before.spec) if self.before else x
        y = functional.linear(rows, weight.t() if self.is_transposed else weight, bias)
        outputs, saved = self.after.forward(y) if self.after else ((y,), (None,))
        return outputs, (None if self.is_frozen and not self.before else x, weight, up, *saved)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Tensor | None) -> Values:
        (x, weight, up, kept), (grad,), (weight_dtype, bias_dtype) = saved, grads, self.parameter_dtypes
        grad_x = grad_up = grad_weight = grad_bias = None
        if self.after or wanted[2] or grad.dtype != self.dtype:
            grad, grad_bias = self.backward_after(grad, kept, bias_dtype if wanted[2] else None)
        matrix, rows = weight.t() if self.is_transposed else weight, grad.flatten(0, -2)
        if self.before:
            grad_x, grad_up, x = gated.backward(rows.mm(matrix), x, up, self.before.spec, wanted[1], True)
        elif so_far is not None:
            (grad_x := so_far).flatten(0, -2).addmm_(rows, matrix)
        elif wanted[0]:
            grad_x = grad.matmul(matrix) if grad.is_contiguous() else rows.mm(matrix).unflatten(0, grad.shape[:-1])
        if wanted[1]:
            grad_weight = weight_gradient(rows, x.flatten(0, -2), weight_dtype, self.is_transposed)
        return grad_x, grad_weight, grad_bias, grad_up

    def backward_after(self, grad: Tensor, kept: Any, bias_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        if isinstance(self.after, Dropout):
            return dense_passes.backward(grad, self.dtype, bias_dtype, mask=kept, scale=self.after.scale)
        kind = self.after.kind if self.after else activation.NONE
        return dense_passes.backward(grad, self.dtype, bias_dtype, kind, kept)


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype, is_transposed: bool = False) -> Tensor:
    left, right = (x, grad) if is_transposed else (grad, x)
    return left.t().mm(right) if dtype == grad.dtype else wide_product.product(left.t(), right, dtype)


def record(tape: Tape, x: Any, weight: Any, bias: Any, is_transposed: bool = False) -> Any:
    if (x := tape.take(x)) is None:
        return NotImplemented
    layer, shape = step_for(tape, x, weight, bias, is_transposed)
    if layer is None:
        return NotImplemented
    inputs = (cast_slot(tape, x, layer.dtype), tape.constant(weight), 0 if bias is None else tape.constant(bias))
    return tape.record(layer, inputs, shape, layer.dtype)


def step_for(tape: Tape, x: Any, weight: Any, bias: Any, is_transposed: bool) -> tuple[Linear | None, torch.Size]:
    """The step and its result's shape. There is none for operands that torch would refuse, or no node may read."""
    if not tape.serves(weight) or not (bias is None or tape.serves(bias)):
        return None, x.shape
    of_bias = (None, None) if bias is None else (bias.shape, bias.dtype)
    return _layer(
        x.shape, x.dtype, weight.shape, weight.dtype, *of_bias, tape.autocast, is_transposed, weight.requires_grad
    )


@functools.lru_cache(maxsize=1024)
def _layer(
    shape: torch.Size, dtype: torch.dtype, sizes: torch.Size, weight_dtype: torch.dtype, bias_shape: torch.Size | None,
    bias_dtype: torch.dtype | None, autocast: torch.dtype | None, is_transposed: bool, is_trained: bool,
) -> tuple[Linear | None, torch.Size]:  # fmt: skip
    if len(sizes) != 2 or len(shape) < 2 or not (autocast or {weight_dtype, bias_dtype or dtype} == {dtype}):
        return None, shape
    features, width = (sizes[1], sizes[0]) if is_transposed else sizes
    if shape[-1] != width or bias_shape not in (None, (features,)):
        return None, shape
    layer = step(Linear, autocast or dtype, (weight_dtype, bias_dtype), is_transposed, not is_trained)
    return layer, torch.Size((*shape[:-1], features))


@handles(functional.linear)
def _linear(tape: Tape, input: Any, weight: Any, bias: Any = None, **others: Any) -> Any:
    return NotImplemented if others else record(tape, input, weight, bias)


def take_in_neighbours(graph: Graph) -> None:
    for node in graph.of_kind(Layer):
        if before := graph.private_maker(node.inputs[0], Gated):
            node.change(before=before.step)
            node.inputs = [before.inputs[0], *node.inputs[1:], before.inputs[1]]
    for after in graph.of_kind(Activation) + graph.of_kind(Dropout):
        layer = graph.private_maker(after.inputs[0], Linear)
        if layer and layer.step.after is None:
            # In the later node's place, which keeps the order of the random draws.
            after.step, after.inputs, taken_in = layer.step, layer.inputs, after.step
            after.change(after=taken_in)
            graph.nodes.remove(layer)


def parameter_casts(graph: Graph) -> list[tuple[int, torch.dtype]]:
    return [
        (slot, node.step.dtype)
        for node in graph.of_kind(Layer)
        for at, (slot, dtype) in enumerate(zip(node.inputs[1:], node.step.parameter_dtypes, strict=False))
        if slot and dtype != node.step.dtype and not node.step.takes_as_stored(at)
    ]


def shared_inputs(graph: Graph) -> set[int]:
    """The slots that linear layers alone read. In backward the first makes a tensor that the rest add to."""
    plain = [node for node in graph.of_kind(Layer) if node.step.before is None]
    return {node.inputs[0] for node in plain if all(reader in plain for reader in graph.readers(node.inputs[0]))}
