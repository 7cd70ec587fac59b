"""Each row's log-probability, entropy and argmax under the logits hidden·Wᵀ + b, which exist one chunk at a time.

Forward cannot know the rows' gradients, so backward computes the logits again: four GEMMs. With each row's statistics
saved, a chunk there need not hold whole rows. So it cuts whichever of hidden and weight is the larger. That one's
gradient is written once, in its own dtype, and only the smaller one's is summed in fp32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, head_chunks, head_statistics, ignored_rows, op
from apex._ops.head_chunks import wide_dtype


class Spec(NamedTuple):
    rows: head_statistics.Spec
    dtype: torch.dtype  # of the GEMMs' operands and the logits


def portable(
    spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return head_statistics.portable(spec.rows, head_chunks.whole(hidden, weight, bias, spec.dtype), labels)


def forward(
    spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[tuple[Tensor, ...], op.Saved]:
    """hidden is [N, H]. The caller has checked the arguments."""
    statistics, argmax = _forward_operator(hidden, weight, bias, labels, spec.dtype, *spec.rows)
    # Copies, which the caller is free to change.
    log_probs, entropy = (statistics[:, i].clone(memory_format=torch.contiguous_format) for i in range(2))
    return (log_probs, entropy, argmax), (hidden, weight, bias, labels, statistics)


def backward(
    spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad_log_probs: Tensor | None, grad_entropy: Tensor | None,
    _: Any,
) -> op.Gradients:  # fmt: skip
    if grad_log_probs is None and grad_entropy is None:
        return [None] * 4
    grads = _backward_operator(*saved, grad_log_probs, grad_entropy, list(wanted[:3]), spec.dtype, *spec.rows)
    return *[grad if wants else None for grad, wants in zip(grads, wanted[:3], strict=True)], None


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], *grads: Any) -> op.Gradients:
    used = [i for i in range(2) if grads[i] is not None]

    def outputs(*tensors: Any) -> Tensor:
        results = portable(spec, *tensors)
        return torch.stack([results[i] for i in used])

    with backend.without_autocast(saved[0]):
        return backend.portable_gradients(outputs, saved[:4], torch.stack([grads[i] for i in used]))


def _fake_forward(hidden: Tensor, weight: Any, bias: Any, labels: Tensor, dtype: torch.dtype, *_: Any) -> Any:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, head_statistics.PER_ROW, dtype=wide_dtype(dtype)), labels.new_empty(rows)


@torch.no_grad()
def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    spec = head_statistics.Spec(*options)
    kept = ignored_rows.Kept(labels, spec.ignore_index, weight)
    hidden, labels = kept.of(hidden), kept.of(labels).contiguous()
    statistics, argmax = _fake_forward(hidden, weight, bias, labels, dtype)

    def visit(rows: slice, first_class: int, products: Tensor) -> None:
        head_statistics.forward(spec, products, labels[rows], statistics[rows], argmax[rows])

    head_chunks.sweep(hidden, weight, bias, dtype, [None] * 3, None, visit)
    return kept.put_back(statistics), kept.put_back(argmax, head_statistics.NO_CLASS)


def _fake_backward(
    hidden: Tensor, weight: Tensor, bias: Any, labels: Any, statistics: Any, grad_log_probs: Any, grad_entropy: Any,
    wanted: list[bool], *_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs = zip((hidden, weight, bias), wanted, strict=True)
    return tuple(x.new_empty(x.shape) if wants else hidden.new_empty(0) for x, wants in inputs)


@torch.no_grad()
def _backward(
    hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, statistics: Tensor, grad_log_probs: Tensor | None,
    grad_entropy: Tensor | None, wanted: list[bool], dtype: torch.dtype, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of hidden, weight and bias. An unwanted one has no elements."""
    spec, wide = head_statistics.Spec(*options), wide_dtype(dtype)
    kept = ignored_rows.Kept(labels, spec.ignore_index, weight)
    hidden, labels, statistics = kept.of(hidden), kept.of(labels).contiguous(), kept.of(statistics).contiguous()
    given = [None if grad is None else kept.of(grad).contiguous() for grad in (grad_log_probs, grad_entropy)]

    def visit(rows: slice, first_class: int, products: Tensor) -> None:
        grads = [None if grad is None else grad[rows] for grad in given]
        head_statistics.backward(spec, products, labels[rows], first_class, statistics[rows], *grads)

    by_classes = 0 < hidden.shape[0] < weight.shape[0]
    kinds = (
        dtype if hidden.dtype == dtype and not by_classes else wide,
        dtype if weight.dtype == dtype and by_classes else wide,
        wide,
    )
    totals = [kind if wants else None for kind, wants in zip(kinds, wanted, strict=True)]
    sums = head_chunks.sweep(hidden, weight, bias, dtype, totals, None, visit, by_classes)
    grads = [
        None if total is None else total.to(x.dtype) for total, x in zip(sums, (hidden, weight, bias), strict=True)
    ]
    grads[0] = None if grads[0] is None else kept.put_back(grads[0])
    return tuple(hidden.new_empty(0) if grad is None else grad for grad in grads)


# Operators, for the reasons that linear cross-entropy's sweep is one.
_HEAD = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels"
_forward_operator = op.opaque(
    f"linear_log_probs({_HEAD}, ScalarType dtype, {head_statistics.OPTIONS}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_backward_operator = op.opaque(
    f"linear_log_probs_backward({_HEAD}, Tensor statistics, Tensor? grad_log_probs, Tensor? grad_entropy,"
    f" bool[] wanted, ScalarType dtype, {head_statistics.OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
LINEAR_LOG_PROBS = op.Op(
    "LinearLogProbs",
    portable=portable,
    forward=forward,
    backward=backward,
    portable_backward=_portable_backward,
    why_not=op.why_not_function,  # chunks save memory on any device
    has_many_outputs=True,
)
