"""Linear layers whose products run in FP8. apex/_fuse/fp8.py chooses them.

Layers that share an input become one step, with one cast of it. A norm before them finds that cast's maximum. A gated
activation before a layer is computed inside the casts, and in backward it hands the layers before it their gradients
already cast.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from apex import _torch
from apex._fuse.patterns import linear
from apex._fuse.patterns.elementwise import Dropout, cast_slot
from apex._fuse.patterns.gated import Gated
from apex._fuse.patterns.norm import Norm
from apex._fuse.patterns.residual import AddNorm
from apex._fuse.steps import Graph, Node, Values, step
from apex._fuse.tape import Tape
from apex._native import KERNEL_DTYPES
from apex._ops import backend, fp8, fp8_casts, gated
from apex._ops.fp8_casts import Cast

#: An attribute of a chosen layer: its recipe, and the fewest tokens that gain if it is trained and if it is frozen.
#: Pickles hold it.
CHOICE = "_apex_fp8"


@dataclass(frozen=True, eq=False)
class Chosen(linear.Linear):
    """As a layer is recorded. `join` makes a `Scaled` of each."""

    gain: ClassVar = 1.0
    rowwise: bool = False


@dataclass(frozen=True, eq=False)
class Scaled(linear.Layer):
    """Reads x, each layer's weight and bias, and then a gated activation's other input or any row maxima of x."""

    spec: fp8.Spec
    layers: tuple[Chosen, ...]
    before: Gated | None
    #: Whether backward gets x by columns from forward. An x from outside is kept anyway, and is cast again.
    keeps_cast: bool
    #: For the step that made the gate and the value: how it takes their gradients, and in which order.
    hands_over: tuple[fp8_casts.Form, gated.Spec] | None = None

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.spec.dtype

    @property
    def parameter_dtypes(self) -> tuple[torch.dtype | None, ...]:  # type: ignore[override]
        return tuple(dtype for layer in self.layers for dtype in layer.parameter_dtypes)

    def takes_as_stored(self, parameter: int) -> bool:
        return parameter % 2 == 0

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        layers = zip(self.layers, inputs[1:-1:2], inputs[2:-1:2], strict=True)
        return tuple(layer.portable((inputs[0], weight, bias, inputs[-1]), saved)[0] for layer, weight, bias in layers)

    def forward(self, x: Tensor, *others: Any) -> tuple[Values, Values]:
        weights, last, leading = others[:-1:2], others[-1], x.shape[:-1]
        spec = self.spec.for_call(weights)
        if self.before:
            narrow = fp8_casts.cast_gated(x, last, self.before.spec, bool(self.hands_over) and not spec.rowwise)
        else:
            narrow, last = fp8_casts.cast((x,), spec.of_input(True, self.keeps_cast), row_maxima=last), None
        results, maxima = fp8.forward(spec, narrow, weights, others[1:-1:2])
        outputs, kept = [], []
        for layer, rows in zip(self.layers, results, strict=True):
            y = rows.view(*leading, -1)
            (y,), (of_after,) = layer.after.forward(y) if layer.after else ((y,), (None,))
            outputs.append(y)
            kept.append(of_after)
        wide = x if self.before or not (self.keeps_cast or self.layers[0].is_frozen) else None
        return tuple(outputs), (spec, x.shape, wide, last, narrow.maxima, *narrow[3:], maxima, *weights, *kept)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Tensor | None) -> Values:
        spec, shape, x, up, of_x, by_columns, column_scales, of_weights, *rest = saved
        count = len(self.layers)
        results: list[Any] = [None] * len(wanted)
        weights, narrow = rest[:count], Cast(of_x, None, None, by_columns, column_scales)
        wants_x, wants_weights = wanted[0] or (self.before is not None and wanted[-1]), wanted[1]
        grad = next((each for each in grads if type(each) is Cast), None)
        is_handed_over = grad is not None
        if grad is None:
            wide, results[2:-1:2] = self._wide_gradients(grads, rest[count:], wanted[2:-1:2], shape, weights)
            if not (wants_x or wants_weights):
                return tuple(results)
            grad = fp8_casts.cast(wide, spec.of_gradient(wants_x, wants_weights))
            del wide
        if wants_x:
            rows = fp8.input_gradient(spec, grad, weights, of_weights)
            if self.hands_over:
                form, order = self.hands_over
                results[0], narrow = fp8_casts.cast_gated_gradients(rows, x, up, order, form, of_x, wants_weights)
            elif self.before:
                results[0], results[-1], x = gated.backward(rows, x, up, self.before.spec, wants_weights, True)
            else:
                results[0] = rows.view(shape) if so_far is None else so_far.add_(rows.view(shape))
            del rows
        elif self.before:
            x = gated.forward(x, up, self.before.spec)
        if wants_weights:
            if narrow.by_columns is None:
                narrow = fp8_casts.cast((x,), spec.of_input(False, True), maxima=None if self.before else of_x)
            each = zip(fp8.weight_gradients(spec, grad, narrow, weights), grads, strict=True)
            results[1:-1:2] = [result if is_handed_over or given is not None else None for result, given in each]
        return tuple(results)

    def _wide_gradients(
        self, grads: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool], shape: torch.Size, weights: Any
    ) -> tuple[list[Tensor], list[Any]]:
        """Of each layer's product, and of each bias that is wanted."""
        products, biases = [], []
        for layer, grad, of_after, wants_bias, weight in zip(self.layers, grads, kept, wanted, weights, strict=True):
            of_bias = None
            if grad is None:
                grad = weight.new_zeros(*shape[:-1], weight.shape[int(layer.is_transposed)], dtype=layer.dtype)
            elif layer.after or wants_bias or grad.dtype != layer.dtype:
                grad, of_bias = layer.backward_after(grad, of_after, layer.parameter_dtypes[1] if wants_bias else None)
            products.append(grad)
            biases.append(of_bias)
        return products, biases


def _new_maxima(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() // x.shape[-1], dtype=torch.float32)


@dataclass(frozen=True, eq=False)
class MeasuredNorm(Norm):
    """Also fills the largest magnitude of each row."""

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return *super().portable(inputs, saved), None

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Values, Values]:  # type: ignore[override]
        (y,), saved = super().forward(x, weight, bias, maxima := _new_maxima(x))
        return (y, maxima), saved

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        return super().backward(saved, grads[:1], wanted, so_far)


@dataclass(frozen=True, eq=False)
class MeasuredAddNorm(AddNorm):
    """Likewise."""

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        return *super().portable(inputs, saved), None

    def forward(self, *inputs: Any) -> tuple[Values, Any]:
        outputs, saved = super().forward(*inputs, maxima := _new_maxima(inputs[0]))
        return (*outputs, maxima), saved

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Any:
        return super().backward(saved, grads[:2], wanted, so_far)


def is_rowwise(choice: tuple[str, float, float], x: Any, weight: Tensor) -> bool | None:
    """None if this call of the layer stays wide. The answer is the same without gradients, as checkpointing needs."""
    recipe, if_trained, if_frozen = choice
    fits = weight.dim() == 2 and not (weight.shape[0] % fp8_casts.ALIGNMENT or weight.shape[1] % fp8_casts.ALIGNMENT)
    gains = x.shape[:-1].numel() >= (if_trained if weight.requires_grad else if_frozen)
    return recipe == "rowwise" if fits and gains else None


def record(tape: Tape, x: Any, weight: Any, bias: Any, is_transposed: bool, choice: Any) -> Any:
    if (x := tape.take(x)) is None:
        return NotImplemented
    wide, shape = linear.step_for(tape, x, weight, bias, is_transposed)
    if wide is None or (rowwise := is_rowwise(choice, x, weight)) is None:
        return linear.record(tape, x, weight, bias, is_transposed)
    is_frozen = wide.is_frozen or not torch.is_grad_enabled()
    layer = step(Chosen, wide.dtype, wide.parameter_dtypes, is_transposed, is_frozen, None, None, rowwise)
    return tape.record(layer, (cast_slot(tape, x, wide.dtype), *map(tape.constant, (weight, bias))), shape, wide.dtype)


def operands_of(module: nn.Module) -> tuple[Any, Any, bool, Any]:
    """A chosen layer's weight and bias, whether the weight is [in, out], and the choice."""
    weight, bias = _torch.tensor_of(module, "weight"), _torch.tensor_of(module, "bias")
    return weight, bias, not isinstance(module, nn.Linear), vars(module)[CHOICE]


def apply(module: nn.Module, x: Any) -> Any:
    """A chosen layer outside any tape. NotImplemented where its own code is to run, if only for torch's error."""
    if CHOICE not in vars(module) or list(module.children()):
        return NotImplemented
    weight, bias, is_transposed, choice = operands_of(module)
    if not isinstance(x, Tensor) or not backend.takes_function(x, weight, bias) or x.is_nested or x.dim() < 2:
        return NotImplemented
    dtypes, autocast = {each.dtype for each in (x, weight, bias) if each is not None}, backend.autocast_dtype(x)
    rowwise = is_rowwise(choice, x, weight)
    if rowwise is None or x.layout is not torch.strided or not dtypes.issubset(KERNEL_DTYPES):
        return NotImplemented
    width, features = weight.shape if is_transposed else weight.shape[::-1]
    if x.device != weight.device or x.shape[-1] != width or (len(dtypes) > 1 and not autocast):
        return NotImplemented
    spec = fp8.Spec(rowwise, autocast or x.dtype, is_transposed).for_call((weight,))
    y = fp8.LINEAR(spec, x.flatten(0, -2).to(spec.dtype), weight, None if bias is None else bias.to(spec.dtype))
    return y.view(*x.shape[:-1], features)


def join(graph: Graph) -> None:
    made, firsts = {slot for node in graph.nodes for slot in node.outputs}, {}  # type: ignore[var-annotated]
    for node in graph.of_kind(Chosen):
        layer, x = node.step, node.inputs[0]
        spec = fp8.Spec(layer.rowwise, layer.dtype, layer.is_transposed)
        # A dropout keeps its place among the random draws.
        key = node if layer.before or isinstance(layer.after, Dropout) else (x, spec, layer.parameter_dtypes[0])
        first = firsts.get((key, layer.is_frozen))
        if first and len(first.outputs) < fp8_casts.MOST_PARTS:
            first.change(layers=(*first.step.layers, layer))
            first.inputs[-1:-1] = node.inputs[1:]
            first.outputs += node.outputs
            graph.nodes.remove(node)
        else:
            node.step = Scaled(spec, (layer,), layer.before, x in made and not (layer.before or layer.is_frozen))
            node.inputs += [] if layer.before else [0]
            firsts[key, layer.is_frozen] = node
    for node in graph.of_kind(Scaled):
        (_hand_over if node.step.before else _measure_in_norm)(graph, node)


def _hand_over(graph: Graph, node: Node) -> None:
    slots = [slot for slot in (node.inputs[0], node.inputs[-1]) if slot]
    maker, *others = (graph.private_maker(slot, Scaled) for slot in slots)
    if maker is None or others not in ([], [maker]) or len(maker.outputs) != len(slots):
        return
    before = maker.step
    # A bias's gradient, and an activation's, need the wide values.
    needs_wide = any(maker.inputs[2:-1:2]) or any(layer.after for layer in before.layers)
    if before.spec.rowwise == node.step.spec.rowwise and not needs_wide:
        order = node.step.before.spec
        order = order._replace(gate_last=slots != maker.outputs) if others else order
        node.change(hands_over=(before.spec.of_gradient(True, not before.layers[0].is_frozen), order))


def _measure_in_norm(graph: Graph, node: Node) -> None:
    """Scales by rows also need the columns' maxima, which no norm sees."""
    x = node.inputs[0]
    norm = graph.maker(x, Norm) or graph.maker(x, AddNorm)
    if norm is None or node.step.spec.rowwise or norm.outputs[0] != x or len(norm.step.spec.shape) > 1:
        return
    if not isinstance(norm.step, (MeasuredNorm, MeasuredAddNorm)):
        norm.step = (MeasuredNorm if isinstance(norm.step, Norm) else MeasuredAddNorm)(**vars(norm.step))
        norm.outputs.append(graph.new_slot())
    node.inputs[-1] = norm.outputs[-1]
