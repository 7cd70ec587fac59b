"""The three products of linear layers that share an input, on torch's scaled GEMM.

The layers' weights are cast as one matrix, and so are their results' gradients, so that backward has two large GEMMs.
Forward casts one layout, and backward the other from the maxima that forward found, unless fp8_kept.py keeps both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._ops import backend, fp8_kept, op
from apex._ops.fp8_casts import E4M3, E5M2, Cast, Form, Kept, cast, refresh


class Spec(NamedTuple):
    rowwise: bool
    dtype: torch.dtype  # of the input and the results
    is_transposed: bool  # the weights are [in, out]
    kept: Kept | None = None  # the weights' casts

    def for_call(self, weights: Sequence[Tensor]) -> "Spec":
        """With any kept casts. Backward must get the spec that its forward had."""
        kept = fp8_kept.find(weights, self.rowwise, not self.is_transposed)
        return self if kept is None else self._replace(kept=kept)

    def of_input(self, by_rows: bool, by_columns: bool) -> Form:
        """The results need the input by rows, and the weights' gradients need it by columns."""
        return Form(self.rowwise, E4M3, by_rows, by_columns)

    def of_gradient(self, by_rows: bool, by_columns: bool) -> Form:
        """The input's gradient needs the results' by rows, and the weights' gradients need it by columns."""
        return Form(self.rowwise, E4M3 if self.rowwise else E5M2, by_rows, by_columns)


def forward(spec: Spec, x: Cast, weights: Sequence[Tensor], biases: Sequence[Any]) -> tuple[list[Tensor], Tensor]:
    """Each layer's rows, in memory of their own, and the weights' maxima."""
    maxima, matrix, scales = _cast_weights(spec, weights, not spec.is_transposed, None)
    if x.row_scales.shape[0] > 1 and not spec.rowwise:  # a gated activation's; the GEMM takes no mix
        scales = scales.expand(matrix.shape[0], 1).contiguous()
    matrices, all_scales = [matrix], [scales] * len(weights)
    if len(weights) > 1:
        sizes = _sizes_of(spec, weights)
        matrices = matrix.split_with_sizes(sizes)
        all_scales = scales.split_with_sizes(sizes) if spec.rowwise else all_scales
    layers = zip(matrices, all_scales, biases, strict=True)
    return [product(x.by_rows, x.row_scales, w, of_w, spec.dtype, bias, True) for w, of_w, bias in layers], maxima


def input_gradient(spec: Spec, grad: Cast, weights: Sequence[Tensor], maxima: Tensor) -> Tensor:
    if spec.kept is None:
        fp8_kept.count_backward(weights, spec.rowwise, not spec.is_transposed)
    _, matrix, scales = _cast_weights(spec, weights, spec.is_transposed, maxima)
    return product(grad.by_rows, grad.row_scales, matrix, scales, spec.dtype)


def weight_gradients(spec: Spec, grad: Cast, x: Cast, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    left, right = (x, grad) if spec.is_transposed else (grad, x)
    whole = product(left.by_columns, left.column_scales, right.by_columns, right.column_scales, weights[0].dtype)
    return whole.split_with_sizes(_sizes_of(spec, weights), int(spec.is_transposed)) if len(weights) > 1 else (whole,)


def product(
    a: Tensor, of_a: Tensor, b: Tensor, of_b: Tensor, dtype: torch.dtype, bias: Any = None, is_quick: bool = False
) -> Tensor:
    """abᵀ + bias, given the scales. A quick product sums in fewer bits, which gradients do not bear."""
    if not a.is_cuda:
        with backend.without_autocast(of_a):
            result = a.float().mm(b.float().t()) * (of_a * of_b.t())
        return (result if bias is None else result + bias).to(dtype)
    # With a scale for each row the GEMM writes only bf16, and it adds a bias only to 16 bits.
    written, of_b = (torch.bfloat16, of_b.t()) if of_b.shape[0] > 1 else (dtype, of_b)
    adds = bias is None or (written == dtype != torch.float32 and bias.is_contiguous() and _is_aligned(bias))
    result = _torch.scaled_mm(a, b.t(), of_a, of_b, bias if adds else None, None, written, is_quick)
    if written != dtype:
        result = result.to(dtype)
    return result if adds else result.add_(bias)


def _is_aligned(bias: Tensor) -> bool:
    return not torch.compiler.is_compiling() and bias.data_ptr() % 16 == 0


def _cast_weights(spec: Spec, weights: Sequence[Tensor], by_rows: bool, maxima: Tensor | None) -> Sequence[Any]:
    """The maxima, one layout and its scales."""
    if spec.kept is None:
        result = cast(weights, Form(spec.rowwise, E4M3, by_rows, not by_rows), not spec.is_transposed, maxima)
    else:
        result = refresh(spec.kept, weights, spec.rowwise, not spec.is_transposed, maxima)
    return result[:3] if by_rows else (result.maxima, result.by_columns, result.column_scales)


def _sizes_of(spec: Spec, weights: Sequence[Tensor]) -> list[int]:
    return [weight.shape[int(spec.is_transposed)] for weight in weights]


def _wide(spec: Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, (weight.t() if spec.is_transposed else weight).to(spec.dtype), bias)


def _forward(spec: Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, op.Saved]:
    narrow = cast((x,), spec.of_input(True, False))
    (y,), maxima = forward(spec, narrow, (weight,), (bias,))
    return backend.as_output(y), (x, weight, bias, narrow.maxima, maxima)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    x, weight, _, of_x, of_weight = saved
    grad_x = grad_weight = None
    if wanted[0] or wanted[1]:
        narrow = cast((grad,), spec.of_gradient(wanted[0], wanted[1]))
        if wanted[0]:
            grad_x = input_gradient(spec, narrow, (weight,), of_weight)
        if wanted[1]:
            (grad_weight,) = weight_gradients(
                spec, narrow, cast((x,), spec.of_input(False, True), False, of_x), [weight]
            )
    return grad_x, grad_weight, grad.sum(0) if wanted[2] else None


#: One layer by itself, on any device. x is a matrix, and it and the bias have the spec's dtype. What no Function can
#: serve, and a backward that is itself differentiated, run wide.
LINEAR = op.Op("Fp8Linear", portable=_wide, forward=_forward, backward=_backward, why_not=op.why_not_function)
