"""Linear layers with a low-rank adapter: y = xWᵀ + bias + s·dropout(x)AᵀBᵀ.

With the thin V = s·xAᵀ and U = s·dy·B, the gradients are dB = dyᵀV, dA = Uᵀx and dx = UA + dy·W. All operands have the
base layer's dtype, so x is never widened, and the GEMMs write wider adapters' gradients in fp32. Each thin product is
written first and the large one adds to it, since that GEMM has bandwidth to spare. Layers that share x stack their A.
A base layer in FP8 writes its product first, since that GEMM cannot add.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse.patterns import linear
from apex._fuse.patterns.elementwise import Dropout, cast_slot
from apex._fuse.patterns.fp8 import is_rowwise
from apex._fuse.patterns.gated import Gated
from apex._fuse.steps import Graph, Node, Values, step
from apex._fuse.tape import Tape
from apex._ops import dense_passes, fp8, fp8_casts, gated, wide_product

_WEIGHT, _BIAS, _A, _B, _EACH = range(5)  # a layer's parameters, and their count


class Adapter(NamedTuple):
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    rate: float  # of the dropout


@dataclass(frozen=True, eq=False)
class Adapted(linear.Layer):
    """Reads x, and W, the bias, A and B of one layer or several. Fills each one's result."""

    gain: ClassVar = 1.0
    dtype: torch.dtype
    parameter_dtypes: tuple[Any, ...]
    ranks: tuple[int, ...]
    is_transposed: bool  # W is [in, out]
    scale: float
    dropout: Dropout | None  # of a single layer
    narrow: fp8.Spec | None = None  # if the base layers run in FP8
    before: Gated | None = None

    @property
    def draws(self) -> bool:
        return self.dropout is not None

    def takes_as_stored(self, parameter: int) -> bool:
        return self.narrow is not None and parameter % _EACH == _WEIGHT

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        (x,) = self.before.portable((inputs[0], inputs[-1]), None) if self.before else inputs[:1]
        (dropped,) = self.dropout.portable((x,), saved) if self.dropout else (x,)
        parameters = [None if each is None else each.to(self.dtype) for each in inputs[1:]]
        return tuple(
            functional.linear(x, weight.t() if self.is_transposed else weight, bias)
            + functional.linear(functional.linear(dropped, a) * self.scale, b)
            for weight, bias, a, b in zip(*self._by_role(parameters), strict=True)
        )

    def forward(self, first: Tensor, *others: Any) -> tuple[Values, Values]:
        weights, biases, all_a, all_b = self._by_role(others)
        up = others[-1] if self.before else None
        x = gated.forward(first, up, self.before.spec) if self.before else first
        dropped = rows = x.flatten(0, -2)
        leading, mask, maxima = x.shape[:-1], None, None
        if self.dropout:
            (dropped,), (mask,) = self.dropout.forward(x)
            dropped = dropped.flatten(0, -2)
        a = torch.cat(all_a) if len(all_a) > 1 else all_a[0]
        v = rows.new_empty(rows.shape[0], a.shape[0]).addmm_(dropped, a.t(), beta=0, alpha=self.scale)
        if spec := self.narrow and self.narrow.for_call(weights):
            narrow = fp8_casts.cast((rows,), spec.of_input(True, False))
            products, maxima = fp8.forward(spec, narrow, weights, biases)
            outputs = [
                y.addmm_(part, b.t()).view(*leading, b.shape[0])
                for y, b, part in zip(products, all_b, self._parts(v, 1), strict=True)
            ]
        else:
            outputs = [
                functional.linear(part, b, bias)
                .addmm_(rows, weight if self.is_transposed else weight.t())
                .view(*leading, b.shape[0])
                for weight, bias, b, part in zip(weights, biases, all_b, self._parts(v, 1), strict=True)
            ]
        return tuple(outputs), (first, up, a, v, spec, maxima, *weights, *all_b, mask)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Tensor | None) -> Values:
        x, up, a, v, spec, maxima, *matrices, mask = saved
        count, dtypes, wants = len(self.ranks), self.parameter_dtypes, wanted[1:]
        results: list[Any] = [None] * len(dtypes)
        u, terms = torch.empty_like(v), {}
        for layer, (grad, u_part, v_part) in enumerate(zip(grads, self._parts(u, 1), self._parts(v, 1), strict=True)):
            if grad is None:
                u_part.zero_()
                continue
            at = layer * _EACH
            if wants[at + _BIAS] or grad.dtype != self.dtype:
                bias_dtype = dtypes[at + _BIAS] if wants[at + _BIAS] else None
                grad, results[at + _BIAS] = dense_passes.backward(grad, self.dtype, bias_dtype)
            dy = grad.flatten(0, -2)
            u_part.addmm_(dy, matrices[count + layer], beta=0, alpha=self.scale)
            if wants[at + _B]:
                results[at + _B] = linear.weight_gradient(dy, v_part, dtypes[at + _B])
            terms[at] = dy, matrices[layer].t() if self.is_transposed else matrices[layer]

        grad_x = grad_up = None
        wants_x = wanted[0] or (self.before is not None and wanted[-1])
        if spec:
            weights, wants_weights = matrices[:count], any(wants[at + _WEIGHT] for at in terms)
            if wants_x or wants_weights:
                narrow = fp8_casts.cast(self._all_of(terms, v, matrices), spec.of_gradient(wants_x, wants_weights))
        if wants_x:
            if spec:
                total = fp8.input_gradient(spec, narrow, weights, maxima)
                total = self._through_adapters(
                    u, a, mask, total if so_far is None else total.add_(so_far.flatten(0, -2))
                )
            else:
                total = self._through_adapters(u, a, mask, so_far)
                for dy, weight in terms.values():
                    total.addmm_(dy, weight)
            if self.before:
                grad_x, grad_up, x = gated.backward(total, x, up, self.before.spec, True, True)
            else:
                grad_x = total.view(x.shape)
        elif self.before:
            x = gated.forward(x, up, self.before.spec)

        rows = x.flatten(0, -2)
        if spec and wants_weights:
            whole = fp8.weight_gradients(spec, narrow, fp8_casts.cast((rows,), spec.of_input(False, True)), weights)
        for at, (dy, _) in terms.items():
            if wants[at + _WEIGHT] and spec:
                results[at + _WEIGHT] = whole[at // _EACH]
            elif wants[at + _WEIGHT]:
                results[at + _WEIGHT] = linear.weight_gradient(dy, rows, dtypes[at + _WEIGHT], self.is_transposed)
        if trained := [at for at in terms if wants[at + _A]]:
            dropped = rows if mask is None else self._masked(rows, mask, False)
            parts = self._parts(wide_product.product(u.t(), dropped, dtypes[_A]), 0)
            for at in trained:
                results[at + _A] = parts[at // _EACH]
        return grad_x, *results, grad_up

    def _all_of(self, terms: dict[int, Any], v: Tensor, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Each layer's dy, with zeros for a result that was not used."""
        return [
            terms[layer * _EACH][0] if layer * _EACH in terms else v.new_zeros(v.shape[0], b.shape[0])
            for layer, b in enumerate(matrices[len(self.ranks) :])
        ]

    def _through_adapters(self, u: Tensor, a: Tensor, mask: Tensor | None, so_far: Tensor | None) -> Tensor:
        """The rows of x's gradient, but for the base layers' shares."""
        if so_far is not None and mask is None:
            return so_far.flatten(0, -2).addmm_(u, a)
        share = u.mm(a) if mask is None else self._masked(u.mm(a), mask, True)
        return share if so_far is None else so_far.flatten(0, -2).add_(share)

    def _masked(self, rows: Tensor, mask: Tensor, overwrite: bool) -> Tensor:
        assert self.dropout
        mask, scale = mask.flatten(0, -2), self.dropout.scale
        return dense_passes.backward(rows, self.dtype, None, mask=mask, scale=scale, overwrite=overwrite)[0]

    def _by_role(self, parameters: Sequence[Any]) -> list[Any]:
        return [parameters[role : len(self.parameter_dtypes) : _EACH] for role in range(_EACH)]

    def _parts(self, stacked: Tensor, dim: int) -> Sequence[Tensor]:
        return stacked.split_with_sizes(self.ranks, dim) if len(self.ranks) > 1 else (stacked,)


def record(tape: Tape, x: Any, weight: Any, bias: Any, is_transposed: bool, choice: Any, adapter: Adapter) -> Any:
    a, b, scale, rate = adapter
    if (x := tape.take(x)) is None or not (tape.serves(a) and tape.serves(b)):
        return NotImplemented
    base, shape = linear.step_for(tape, x, weight, bias, is_transposed)
    layer = base and _layer(base, x.shape, shape, a.shape, a.dtype, b.shape, b.dtype, scale, rate, tape.autocast)
    if layer is None:
        return NotImplemented
    if choice and (rowwise := is_rowwise(choice, x, weight)) is not None:
        layer = _in_fp8(layer, rowwise)
    inputs = (cast_slot(tape, x, layer.dtype), *map(tape.constant, (weight, bias, a, b)))
    return tape.record(layer, inputs, shape, layer.dtype)


@functools.lru_cache(maxsize=1024)
def _layer(
    base: linear.Linear, x: torch.Size, y: torch.Size, a: torch.Size, a_dtype: torch.dtype, b: torch.Size,
    b_dtype: torch.dtype, scale: float, rate: float, autocast: torch.dtype | None,
) -> Adapted | None:  # fmt: skip
    if len(a) != 2 or (a[1], *b) != (x[-1], y[-1], a[0]) or 0 in (*x, *b):
        return None
    # Outside autocast nothing need scale the loss, so a wider adapter's gradients would underflow in fp16.
    if not autocast and (a_dtype != b_dtype or base.dtype == torch.float16 != a_dtype):
        return None
    dtypes, dropout = (*base.parameter_dtypes, a_dtype, b_dtype), step(Dropout, rate) if rate else None
    return step(Adapted, base.dtype, dtypes, (a[0],), base.is_transposed, scale, dropout)


@functools.lru_cache(maxsize=1024)
def _in_fp8(layer: Adapted, rowwise: bool) -> Adapted:
    return replace(layer, narrow=fp8.Spec(rowwise, layer.dtype, layer.is_transposed))


def stack(graph: Graph) -> None:
    """Joins the layers that read one input. With dropout each adapter has an input of its own."""
    firsts: dict[Any, Node] = {}
    for node in graph.of_kind(Adapted):
        own = node.step
        key: Any = (node.inputs[0], own.is_transposed, own.scale, own.parameter_dtypes[_A], own.narrow)
        if own.narrow:  # one cast takes a few weights, of one dtype
            key += (own.parameter_dtypes[_WEIGHT],)
            if key in firsts and len(firsts[key].outputs) == fp8_casts.MOST_PARTS:
                del firsts[key]
        if not own.dropout and (first := firsts.setdefault(key, node)) is not node:
            dtypes = first.step.parameter_dtypes + own.parameter_dtypes
            first.change(parameter_dtypes=dtypes, ranks=first.step.ranks + own.ranks)
            first.inputs += node.inputs[1:]
            first.outputs += node.outputs
            graph.nodes.remove(node)
