"""Cross-entropy of the logits hidden·Wᵀ + b, which exist one chunk of rows at a time.

The gradient of a summed loss is known up to one factor as soon as a chunk's logits are. So forward overwrites the
chunk with its gradient and multiplies that out, and backward only applies the factor: three GEMMs, as many as without
chunks. Losses that are not summed have a factor each, so their backward computes the logits again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops import backend, cross_entropy, op
from apex._ops.wide_product import add_product

# Every chunk reads and writes the weight's whole gradient, which takes thousands of rows of arithmetic to hide.
_MOST_ROWS, _MOST_LOGITS, _ROW_MULTIPLE = 4096, 1 << 28, 128
# cuBLAS has fast kernels only for rows of whole 16-byte packs, and its best for whole cache lines.
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 64
# Forward cannot know the loss scale. This one lifts small probabilities clear of fp16's underflow, and 1 still fits.
_FP16_SCALE = 2.0**15


class Spec(NamedTuple):
    dtype: torch.dtype  # of the GEMMs' operands and the logits
    ignore_index: int
    smoothing: float
    chunk_size: int | None
    summed: bool  # the result is the sum, and not each row's loss
    wanted: tuple[bool, ...]  # `wanted_gradients`, since forward computes those of a sum


def wanted_gradients(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[bool, ...]:
    if not torch.is_grad_enabled():
        return False, False, False
    return hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad


def portable(spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    dtype = spec.dtype
    logits = functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    each = cross_entropy.portable(cross_entropy.Spec(spec.smoothing, spec.ignore_index), logits, labels)
    return each.sum() if spec.summed else each


def forward(spec: Spec, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, op.Saved]:
    """hidden is [N, H]. The caller has checked the arguments."""
    inputs = (hidden, weight, bias, labels)
    scales = hidden.new_full(labels.shape, _scale(spec.dtype), dtype=_wide(spec.dtype))
    each, *grads = _sweep_operator(*inputs, scales, list(spec.wanted) if spec.summed else [False] * 3, *spec[:4])
    return each.sum() if spec.summed else each, (*inputs, *grads)


def backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    if spec.summed:
        factor, grads = grad / _scale(spec.dtype), saved[4:]
    else:
        factor, grads = grad.new_ones(()), _sweep_operator(*saved[:4], grad, list(spec.wanted), *spec[:4])[1:]
    results = zip(grads, saved[:3], spec.wanted, strict=True)
    return *[_scaled(total, factor, x.dtype) if wants else None for total, x, wants in results], None


def _scale(dtype: torch.dtype) -> float:
    return _FP16_SCALE if dtype == torch.float16 else 1.0


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return (total * factor).to(dtype)
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))  # with no wide copy in between


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _new_results(hidden: Tensor, classes: int, wanted: Sequence[bool], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The losses, and the gradients of hidden, weight and bias. One that is not wanted has no elements."""
    shapes = [hidden.shape, (classes, hidden.shape[1]), (classes,)]
    shapes = [hidden.shape[:1], *(shape if wants else (0,) for shape, wants in zip(shapes, wanted, strict=True))]
    return tuple(hidden.new_empty(shape, dtype=_wide(dtype)) for shape in shapes)


def _fake_sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    labels: Any,
    grad_losses: Any,
    wanted: list[bool],
    dtype: torch.dtype,
    *_: Any,
) -> tuple[Tensor, ...]:
    return _new_results(hidden, weight.shape[0], wanted, dtype)


@torch.no_grad()
def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, grad_losses: Tensor, wanted: list[bool],
    dtype: torch.dtype, ignore_index: int, smoothing: float, chunk_size: int | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Fills `_new_results`. Every GEMM here names its output, which also keeps autocast away from it."""
    rows, classes = hidden.shape[0], weight.shape[0]
    width = classes if classes % _ALIGNED_CLASSES == 0 else _round_up(classes, _PADDED_CLASSES)
    each, grad_hidden, grad_weight, grad_bias = _new_results(hidden, width, wanted, dtype)
    hidden, weight = hidden.to(dtype), _padded(weight, width, dtype)
    bias = None if bias is None else _padded(bias, width, dtype)
    step, spec = chunk_size or _rows_per_chunk(rows, width), cross_entropy.Spec(smoothing, ignore_index)
    buffer = hidden.new_empty(min(step, rows), width)
    grad_bias.zero_()
    if rows == 0:
        grad_weight.zero_()

    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        x, logits = hidden[chunk], buffer[: rows - start]
        if bias is None:
            torch.mm(x, weight.t(), out=logits)
        else:
            torch.addmm(bias, x, weight.t(), out=logits)
        problem = (spec, logits[:, :classes], labels[chunk])
        if not any(wanted):
            each[chunk] = cross_entropy.forward(*problem)[0]
            continue
        # The padding's logits are zero, and so is the gradient that they now stand for.
        each[chunk] = cross_entropy.replace_with_gradient(*problem, grad_losses[chunk])
        if wanted[0]:
            add_product(grad_hidden[chunk], logits, weight, beta=0)
        if wanted[1]:
            add_product(grad_weight, logits.t(), x, beta=0 if start == 0 else 1)
        if wanted[2]:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return each, grad_hidden, grad_weight[:classes], grad_bias[:classes]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _rows_per_chunk(rows: int, width: int) -> int:
    """An even share for each of the fewest chunks."""
    most = min(_MOST_ROWS, max(1, _MOST_LOGITS // width // _ROW_MULTIPLE) * _ROW_MULTIPLE)
    chunks = max(1, -(-rows // most))
    return _round_up(max(1, -(-rows // chunks)), _ROW_MULTIPLE)


def _padded(parameter: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    classes = parameter.shape[0]
    if classes == width:
        return parameter.to(dtype)
    padded = parameter.new_empty(width, *parameter.shape[1:], dtype=dtype)
    padded[:classes].copy_(parameter)
    padded[classes:].zero_()
    return padded


# One operator, so that torch.compile neither unrolls the loop over chunks nor copies what it updates in place.
_sweep_operator = op.opaque(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor grad_losses, bool[] wanted,"
    " ScalarType dtype, int ignore_index, float smoothing, int? chunk_size) -> (Tensor, Tensor, Tensor, Tensor)",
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
