"""Rotary embedding of queries and keys together, after an optional RMSNorm of each head. See csrc/rotary/qk.h.

q and k are 4-D, with any strides. The tables broadcast against them, and have size 1 in the dimension of the heads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, op
from apex._ops.backend import contiguous

_TABLES = "Tensor cosines, Tensor sines, Tensor? q_weight, Tensor? k_weight"
_OPTIONS = "SymInt width, int heads_at, bool adjacent, bool per_pair, bool negated, float? eps, float offset"
_forward_kernel = op.kernel(
    f"qk_rotary_forward(Tensor q, Tensor? k, {_TABLES}, Tensor(a!) q_output, Tensor(b!)? k_output, {_OPTIONS}) -> ()"
)
_backward_kernel = op.kernel(
    f"qk_rotary_backward(Tensor grad_q_output, Tensor? grad_k_output, Tensor? q, Tensor? k, {_TABLES},"
    " Tensor(a!) grad_q, Tensor(b!)? grad_k, Tensor(c!)? grad_q_weight, Tensor(d!)? grad_k_weight,"
    f" Tensor(e!)? partials, {_OPTIONS}) -> ()"
)

MOST_CHANNELS, MOST_NORMED_CHANNELS = 2048, 256
# Each block of the backward kernel writes a row of partial sums. These bounds leave every GPU room to fill itself.
_ELEMENTS_PER_BLOCK, _MOST_BLOCKS = 4096, 512

Order = tuple[int, ...]


class Spec(NamedTuple):
    width: int  # how many leading channels rotate
    heads_at: int = 1  # 1 for [b, h, s, d], and 2 for [b, s, h, d]
    adjacent: bool = False  # pairs are (2j, 2j + 1), and not (j, j + width/2)
    per_pair: bool = False  # the tables have an entry for each pair, and not for each channel; they may be wider
    negated: bool = False  # the sines change sign
    eps: float | None = None  # of the norm, or None for no norm
    offset: float = 0.0  # added to the norm's weights
    contiguous: bool = False  # the outputs are, and do not keep the inputs' memory order


def why_not(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, spec: Spec) -> str | None:
    """Why the passes do not serve these shapes and dtypes."""
    if q.dim() != 4 or cos.dim() != 4 or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return "the queries and tables are not 4-D, or the tables differ"
    batch, positions, channels = q.shape[0], q.shape[3 - spec.heads_at], q.shape[3]
    if channels > (most := MOST_CHANNELS if spec.eps is None else MOST_NORMED_CHANNELS):
        return f"a head has more than {most} channels"
    if k is not None and (
        k.dtype != q.dtype
        or k.dim() != 4
        or (k.shape[0], k.shape[3 - spec.heads_at], k.shape[3]) != (batch, positions, channels)
    ):
        return "the keys differ from the queries in more than their number of heads"
    if spec.width % 2 or spec.width > channels or cos.shape[3] < (spec.width // 2 if spec.per_pair else spec.width):
        return "the rotating width does not fit the heads or the tables"
    samples, tokens = cos.shape[0], cos.shape[3 - spec.heads_at]
    if cos.shape[spec.heads_at] != 1 or (samples != batch and samples != 1) or (tokens != positions and tokens != 1):
        return "the tables do not broadcast over the heads"
    return None


def order_of(x: Tensor) -> Order:
    """The dimensions, from the outermost in memory to the channels."""
    first, second, third = 0, 1, 2
    strides = x.stride()
    # Three comparisons, since torch.compile cannot sort by symbolic strides.
    if strides[first] < strides[second]:
        first, second = second, first
    if strides[second] < strides[third]:
        second, third = third, second
    if strides[first] < strides[second]:
        first, second = second, first
    return first, second, third, 3


def _adjacent(x: Any) -> Any:
    return x if x is None or x.stride(3) == 1 else x.contiguous()


def forward(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, spec: Spec
) -> tuple[Tensor, Tensor | None]:
    q, k = _adjacent(q), _adjacent(k)
    q_output, k_output = _new_output(q, spec), None if k is None else _new_output(k, spec)
    _forward_kernel(
        q, k, _adjacent(cos), _adjacent(sin), contiguous(q_weight), contiguous(k_weight), q_output, k_output, *spec[:7]
    )
    return q_output, k_output


def _new_output(x: Tensor, spec: Spec) -> Tensor:
    if not spec.contiguous and (output := torch.empty_like(x)).stride(3) == 1:  # which overlapping heads may not give
        return output
    return x.new_empty(x.shape)


def backward(
    dq: Tensor, dk: Tensor | None, q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, spec: Spec, order: Order, wants_weights: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of q and k, in memory `order`, and of the weights. q and k are needed only with a norm."""
    dtype, device = dq.dtype, dq.device
    grad_q = torch.empty_permuted(dq.shape, order, dtype=dtype, device=device)
    grad_k = None if dk is None else torch.empty_permuted(dk.shape, order, dtype=dtype, device=device)
    q_weight, k_weight = contiguous(q_weight), contiguous(k_weight)
    grad_q_weight = torch.empty_like(q_weight) if wants_weights and q_weight is not None else None
    grad_k_weight = torch.empty_like(k_weight) if wants_weights and k_weight is not None else None
    partials = None
    if grad_q_weight is not None or grad_k_weight is not None:
        blocks = 1 + min(dq.numel() // _ELEMENTS_PER_BLOCK, _MOST_BLOCKS - 1)
        partials = dq.new_empty(blocks, 2, dq.shape[3], dtype=torch.float32)
    # torch.compile does not know a gradient's strides.
    adjacent = contiguous if torch.compiler.is_compiling() else _adjacent
    _backward_kernel(
        adjacent(dq), adjacent(dk), _adjacent(q), _adjacent(k), _adjacent(cos), _adjacent(sin), q_weight, k_weight,
        grad_q, grad_k, grad_q_weight, grad_k_weight, partials, *spec[:7],
    )  # fmt: skip
    return grad_q, grad_k, grad_q_weight, grad_k_weight


def portable(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, spec: Spec
) -> tuple[Tensor, Tensor | None]:
    return _turned(q, cos, sin, q_weight, spec), None if k is None else _turned(k, cos, sin, k_weight, spec)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, spec: Spec) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if spec.eps is not None:
        wide = wide * torch.rsqrt(wide.square().mean(3, keepdim=True) + spec.eps)
        wide = wide if weight is None else wide * (weight.to(wide.dtype) + spec.offset)
    width, pairs = spec.width, spec.width // 2
    halves = (slice(0, width, 2), slice(1, width, 2)) if spec.adjacent else (slice(pairs), slice(pairs, width))
    entries = (slice(pairs), slice(pairs)) if spec.per_pair else halves
    (lower, upper), sin = (wide[..., half] for half in halves), -sin if spec.negated else sin
    turned = [
        lower * cos[..., entries[0]] - upper * sin[..., entries[0]],
        upper * cos[..., entries[1]] + lower * sin[..., entries[1]],
    ]
    if spec.adjacent:
        stacked = torch.stack(turned, 4)
        turned = [stacked.reshape(*stacked.shape[:3], width)]
    output = torch.cat([*turned, wide[..., width:]], 3).to(x.dtype)
    return output.contiguous() if spec.contiguous else output


class _Call(NamedTuple):
    spec: Spec
    order: Order
    shapes: tuple[Any, Any]  # of q and k, for the gradient of an output that was not used


def rotate(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, spec: Spec
) -> tuple[Tensor, Tensor | None]:
    """The differentiable op."""
    if torch.compiler.is_compiling():  # which refuses a Function the same tensor twice
        k, sin, k_weight = (x if x is None else x.view_as(x) for x in (k, sin, k_weight))  # type: ignore[assignment]
    tensors = (q, k, cos, sin, q_weight, k_weight)
    if _why_not(spec, *tensors):
        return portable(*tensors, spec)
    outputs = QK_ROTARY.apply(_Call(spec, order_of(q), (q.shape, None if k is None else k.shape)), *tensors)
    return outputs[0], None if k is None else outputs[1]


def _why_not(spec: Spec, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *weights: Tensor | None) -> str | None:
    if cos.requires_grad or sin.requires_grad:
        return "the tables need a gradient"
    return backend.why_not_kernels(q, k, cos, sin, *weights) or why_not(q, k, cos, sin, spec)


def _forward(call: _Call, *tensors: Any) -> tuple[Any, op.Saved]:
    saved = (None, None, *tensors[2:]) if call.spec.eps is None else tensors
    outputs = forward(*tensors, call.spec)  # type: ignore[call-arg]
    return outputs[:1] if tensors[1] is None else outputs, saved  # torch.compile takes no None among the outputs


def _backward(call: _Call, saved: op.Saved, wanted: Sequence[bool], dq: Any, dk: Any = None) -> op.Gradients:
    if dq is None and dk is None:
        return [None] * 6
    if dq is None:
        dq = dk.new_zeros(call.shapes[0])
    elif dk is None and call.shapes[1] is not None:
        dk = dq.new_zeros(call.shapes[1])
    q, k, cos, sin, q_weight, k_weight = saved
    grads = backward(dq, dk, q, k, cos, sin, q_weight, k_weight, call.spec, call.order, wanted[4] or wanted[5])
    return *grads[:2], None, None, *grads[2:]


def _portable_backward(call: _Call, saved: op.Saved, wanted: Sequence[bool], dq: Any, dk: Any = None) -> op.Gradients:
    q, k, cos, sin, q_weight, k_weight = saved

    def gradients(grad: Tensor | None, x: Tensor | None, weight: Tensor | None) -> op.Gradients:
        if grad is None:
            return None, None
        if x is None:  # without a norm the map is linear, so any point will do
            x = torch.zeros(grad.shape, dtype=grad.dtype, device=cos.device, requires_grad=True)
        if not x.requires_grad and (weight is None or not weight.requires_grad):
            return None, None
        return backend.portable_gradients(lambda x, weight: _turned(x, cos, sin, weight, call.spec), (x, weight), grad)

    (grad_q, grad_q_weight), (grad_k, grad_k_weight) = gradients(dq, q, q_weight), gradients(dk, k, k_weight)
    return grad_q, grad_k, None, None, grad_q_weight, grad_k_weight


QK_ROTARY = op.Op(
    "QkRotary",
    portable=lambda call, *tensors: portable(*tensors, call.spec),  # type: ignore[call-arg]
    forward=_forward,
    backward=_backward,
    portable_backward=_portable_backward,
    why_not=lambda call, *tensors: _why_not(call.spec, *tensors),
    has_many_outputs=True,
)
