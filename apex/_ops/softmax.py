"""Scaled softmax over the visible keys. csrc/softmax/softmax.h has the formulas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend, op

_forward_kernel = op.kernel("softmax_forward(Tensor x, Tensor? mask, Tensor(a!) y, float scale, bool causal) -> ()")
_backward_kernel = op.kernel("softmax_backward(Tensor dy, Tensor y, Tensor(a!) dx, float scale, bool causal) -> ()")


class Spec(NamedTuple):
    scale: float
    causal: bool
    kernel: bool  # whether the kernels serve the tensors


def future_keys(scores: Tensor) -> Tensor:
    """True at the keys that a causal query cannot see. The last query sees every key."""
    queries, keys = scores.shape[-2:]
    latest = torch.arange(keys - queries, keys, device=scores.device)
    return torch.arange(keys, device=scores.device) > latest.unsqueeze(1)


def portable(x: Tensor, hidden: Tensor | None, scale: float) -> Tensor:
    """The softmax in ordinary operators."""
    scores = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous() * scale
    if hidden is not None:
        scores = scores.masked_fill(hidden != 0, -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    y = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _broadcasts(shape: torch.Size, full: torch.Size) -> bool:
    return all(shape[dim] == 1 or shape[dim] == full[dim] for dim in range(-len(shape), 0))


def _check(x: Tensor, mask: Tensor | None, causal: bool) -> None:
    if not x.is_floating_point():
        raise RuntimeError(f"apex: softmax takes floating-point scores, not {x.dtype}; convert them with .float()")
    if _torch.is_tracing():  # sizes are tensors there; the portable form's operators check them
        return
    if x.dim() < 2 or (causal and x.shape[-2] != x.shape[-1]):
        needed = "as many queries as keys" if causal else "queries and keys"
        raise RuntimeError(f"apex: this softmax needs scores whose shape ends in {needed}, not {tuple(x.shape)}")
    if mask is not None and (x.dim() != 4 or mask.dim() > 4 or not _broadcasts(mask.shape, x.shape)):
        raise RuntimeError(
            f"apex: the mask's shape {tuple(mask.shape)} must broadcast to the scores' {tuple(x.shape)}, "
            "which must be [batch, heads, queries, keys]"
        )


def _kernel_mask(mask: Tensor, keys: int) -> Tensor:
    """Four dimensions of bytes, with every key present and adjacent."""
    if mask.dtype not in (torch.bool, torch.uint8):
        mask = mask != 0
    if mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[3] != keys or mask.stride(3) != 1:
        mask = mask.expand(-1, -1, -1, keys).contiguous()
    return mask


def _portable_softmax(spec: Spec, x: Tensor, mask: Tensor | None) -> Tensor:
    return portable(x, future_keys(x) if spec.causal else mask, spec.scale)


def _forward(spec: Spec, x: Tensor, mask: Tensor | None) -> tuple[Tensor, op.Saved]:
    if not spec.kernel:
        y = _portable_softmax(spec, x, mask)
    else:
        x = x.contiguous()
        y = torch.empty_like(x)
        _forward_kernel(x, None if mask is None else _kernel_mask(mask, x.shape[-1]), y, spec.scale, spec.causal)
    return y, (y,)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> tuple[Tensor, None]:
    (y,) = saved
    if not spec.kernel or dy.dtype != y.dtype:
        return _portable_backward(spec, saved, wanted, dy)
    y = y.contiguous()
    dx = torch.empty_like(y)
    _backward_kernel(dy.contiguous(), y, dx, spec.scale, spec.causal)
    return dx, None


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> tuple[Tensor, None]:
    (y,) = saved
    wide = torch.promote_types(y.dtype, torch.float32)
    weights, grad = y.to(wide), dy.to(wide)
    if spec.causal:
        hidden = future_keys(y)
        weights, grad = weights.masked_fill(hidden, 0), grad.masked_fill(hidden, 0)
    return (spec.scale * weights * (grad - (grad * weights).sum(-1, keepdim=True))).to(y.dtype).contiguous(), None


SOFTMAX = op.Op(
    "Softmax",
    portable=_portable_softmax,
    forward=_forward,
    backward=_backward,
    portable_backward=_portable_backward,
    why_not=op.why_not_function,
)


def softmax(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool = False) -> Tensor:
    """Differentiable in x. It hides the keys where `mask` is nonzero, or with `causal` those above the diagonal."""
    _check(x, mask, causal)
    spec = Spec(float(scale), causal, backend.why_not_kernels(x, mask) is None)
    return SOFTMAX.apply(spec, x, mask) if spec.kernel else SOFTMAX(spec, x, mask)


@torch.no_grad()
def forward(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool = False) -> Tensor:
    """`softmax` outside autograd."""
    _check(x, mask, causal)
    return _forward(Spec(float(scale), causal, backend.on_kernel(x, mask)), x, mask)[0]


@torch.no_grad()
def backward(dy: Tensor, y: Tensor, scale: float | Tensor, causal: bool = False) -> Tensor:
    """The gradient of the scores, from the result and its gradient."""
    _check(y, None, causal)
    if dy.shape != y.shape:
        raise RuntimeError(f"apex: the gradient's shape {tuple(dy.shape)} must equal the softmax's {tuple(y.shape)}")
    form = _backward if backend.backward_on_kernel(dy) else _portable_backward
    return form(Spec(float(scale), causal, backend.on_kernel(y, dy)), (y,), (True, False), dy)[0]


def batch_per_block(keys: int) -> int:
    """Upstream's rows per block. It limits nothing here, but Megatron chooses its fused softmax by the answer."""
    padded = 1 << max(keys - 1, 0).bit_length()
    return 4 if padded > 128 else 256 // min(padded, 32)
