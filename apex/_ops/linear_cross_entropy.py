"""Cross-entropy of the logits hidden·Wᵀ + b, which exist one chunk of rows at a time.

The gradient of a summed loss is known up to one factor as soon as a chunk's logits are. So forward overwrites the
chunk with its gradient and multiplies that out, and backward only applies the factor: three GEMMs, as many as without
chunks. Losses that are not summed have a factor each, so their backward computes the logits again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, dense_passes, head_chunks, head_rows, ignored_rows, op
from apex._ops.head_chunks import wide_dtype

# The largest logsumexp for which an fp16 gradient with a z-loss is sure to fit.
_MOST_TOTAL = 1024


class Spec(NamedTuple):
    rows: head_rows.Spec
    dtype: torch.dtype  # of the GEMMs' operands and the logits
    chunk_size: int | None
    summed: bool  # the result is the sum, over any divisor, and not each row's loss
    wanted: tuple[bool, ...]  # `wanted_gradients`, since forward computes those of a sum
    frozen: int = 0  # how many of the weight's first columns may get zeros for a gradient


def wanted_gradients(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[bool, ...]:
    if not torch.is_grad_enabled():
        return False, False, False
    return hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad


def reduced(
    spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, reduction: str,
    items: Tensor | float | None = None,
) -> Tensor:  # fmt: skip
    """The op, with the divisor that a mean takes: `items`, or else the number of labels that count."""
    wide, divisor = wide_dtype(spec.dtype), None
    if reduction == "mean" and items is None:
        divisor = (labels != spec.rows.ignore_index).sum(dtype=wide)
    elif isinstance(items, Tensor) and (items.requires_grad or items.dim() > 0):
        return _mean(LINEAR_CROSS_ENTROPY(spec, hidden, weight, bias, labels, None), items.to(hidden.device))
    elif items is not None:
        divisor = items.to(hidden.device, wide) if isinstance(items, Tensor) else hidden.new_full((), items, dtype=wide)
    return LINEAR_CROSS_ENTROPY(spec, hidden, weight, bias, labels, divisor)


def _mean(total: Tensor, divisor: Tensor) -> Tensor:
    """As in torch, the mean of nothing is NaN, yet its gradients are zero and so spoil no accumulated ones."""
    is_empty = divisor == 0
    return torch.where(is_empty, (total / divisor).detach(), total / divisor.masked_fill(is_empty, 1))


def portable(
    spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, divisor: Tensor | None
) -> Tensor:
    each = head_rows.portable(spec.rows, head_chunks.whole(hidden, weight, bias, spec.dtype), labels)
    return each if not spec.summed else each.sum() if divisor is None else _mean(each.sum(), divisor)


def forward(
    spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, divisor: Tensor | None
) -> tuple[Tensor, op.Saved]:
    """hidden is [N, H], and the divisor is 0-D. The caller has checked the arguments."""
    inputs = (hidden, weight, bias, labels)
    if not spec.summed or not any(spec.wanted):
        each, saved = _run(spec, inputs, None)[0], []
    else:
        # The gradient that each loss is taken to have. With the mean's share in it, the factor is usually 1.
        if spec.dtype == torch.float16 or divisor is None:
            assumed = hidden.new_full((), _scale(spec), dtype=wide_dtype(spec.dtype))
        else:
            assumed = _share(divisor)
        each, *saved = _run(spec, inputs, assumed)
    loss = each if not spec.summed else each.sum() if divisor is None else each.sum() / divisor
    return loss, (*inputs, divisor, *saved)


def backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    factor: Tensor | None = grad
    divisor, totals = saved[4], saved[5:]
    if not spec.summed:
        factor, totals = None, _run(spec, saved[:4], grad.contiguous())[1:]
    elif spec.dtype == torch.float16:
        factor = (grad if divisor is None else grad * _share(divisor)) / _scale(spec)
    results = zip(totals, saved[:3], spec.wanted, strict=True)
    grads = [_scaled(total, factor, x.dtype) if wants else None for total, x, wants in results]
    if spec.frozen and grads[1] is not None:
        grads[1] = functional.pad(grads[1], (spec.frozen, 0))
    return *grads, None, None


def _share(divisor: Tensor) -> Tensor:
    return divisor.reciprocal().nan_to_num(nan=math.nan, posinf=0.0)


def _scale(spec: Spec) -> float:
    """Forward cannot know fp16's loss scale. This one keeps small probabilities from underflow, and 1 still fits."""
    if spec.dtype != torch.float16:
        return 1.0
    largest = spec.rows.logit_scale * (1 + 2 * spec.rows.z_loss * _MOST_TOTAL)
    return 2.0 ** math.floor(math.log2(65000 / largest))


def _scaled(total: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    if factor is None:
        return total.to(dtype)
    if torch.compiler.is_compiling():
        return (total * factor).to(dtype)
    if dtype != torch.float64 and backend.on_kernel(total, factor):
        return dense_passes.multiply(total, factor, dtype)
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))  # with no wide copy in between


def _run(spec: Spec, inputs: Sequence[Any], grad_losses: Tensor | None) -> Sequence[Tensor]:
    """The losses and, given their gradient, those of hidden, weight and bias. An unwanted one has no elements."""
    wanted = [False] * 3 if grad_losses is None else list(spec.wanted)
    chunk_size, total_dtype, (hidden, weight) = spec.chunk_size, wide_dtype(spec.dtype), inputs[:2]
    is_large = wanted[1] and not spec.frozen
    if is_large and spec.dtype == weight.dtype == torch.bfloat16 and not torch.compiler.is_compiling():
        # One chunk needs no sum in fp32, and the memory saved holds as many more rows as there are features.
        most = chunk_size or head_chunks.most_rows(*weight.shape) + weight.shape[1]
        if hidden.shape[0] <= most:
            chunk_size, total_dtype = most, weight.dtype
    return _sweep_operator(*inputs, grad_losses, wanted, spec.dtype, total_dtype, chunk_size, spec.frozen, *spec.rows)


def _fake_sweep(
    hidden: Tensor, weight: Tensor, bias: Any, labels: Any, grad_losses: Any, wanted: list[bool], dtype: torch.dtype,
    total_dtype: torch.dtype, chunk_size: Any, frozen: int, *_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    wide, shapes = wide_dtype(dtype), (hidden.shape, (weight.shape[0], weight.shape[1] - frozen), weight.shape[:1])
    return hidden.new_empty(hidden.shape[:1], dtype=wide), *(
        hidden.new_empty(shape, dtype=kind) if wants else hidden.new_empty(0)
        for shape, kind, wants in zip(shapes, (wide, total_dtype, wide), wanted, strict=True)
    )


@torch.no_grad()
def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, grad_losses: Tensor | None, wanted: list[bool],
    dtype: torch.dtype, total_dtype: torch.dtype, chunk_size: int | None, frozen: int, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    spec, wide = head_rows.Spec(*options), wide_dtype(dtype)
    kept = ignored_rows.Kept(labels, spec.ignore_index, weight)
    hidden, labels = kept.of(hidden), kept.of(labels).contiguous()
    row_grads = kept.of(grad_losses) if grad_losses is not None and grad_losses.dim() > 0 else None
    each = hidden.new_empty(labels.shape, dtype=wide)

    def visit(rows: slice, first_class: int, products: Tensor) -> None:
        head_rows.run(spec, products, labels[rows], grad_losses if row_grads is None else row_grads[rows], each[rows])

    totals = [kind if wants else None for kind, wants in zip((wide, total_dtype, wide), wanted, strict=True)]
    grads = head_chunks.sweep(hidden, weight, bias, dtype, totals, chunk_size, visit, frozen=frozen)
    grads[0] = None if grads[0] is None else kept.put_back(grads[0])
    return kept.put_back(each), *(hidden.new_empty(0) if grad is None else grad for grad in grads)


# One operator, so that no tracer unrolls the loop over chunks, copies what it updates in place, or fixes the rows kept.
_sweep_operator = op.opaque(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? grad_losses,"
    f" bool[] wanted, ScalarType dtype, ScalarType total_dtype, int? chunk_size, int frozen, {head_rows.OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _sweep,
    _fake_sweep,
)
LINEAR_CROSS_ENTROPY = op.Op(
    "LinearCrossEntropy",
    portable=portable,
    forward=forward,
    backward=backward,
    why_not=lambda spec, *tensors: backend.why_not_function(*tensors),  # chunks save memory on any device
)
