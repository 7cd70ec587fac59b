"""Scaled softmax over the visible keys. csrc/softmax/softmax.h has the formulas."""

import math
from typing import Any

import torch
from torch import Tensor

from apex._ops import backend

_library = torch.library.Library("apex", "FRAGMENT")
_library.define("softmax_forward(Tensor x, Tensor? mask, Tensor(a!) y, float scale, bool causal) -> ()")
_library.define("softmax_backward(Tensor dy, Tensor y, Tensor(a!) dx, float scale, bool causal) -> ()")
_library.impl("softmax_forward", lambda *args: None, "Meta")
_library.impl("softmax_backward", lambda *args: None, "Meta")
_forward_op = torch.ops.apex.softmax_forward.default
_backward_op = torch.ops.apex.softmax_backward.default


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


def _check(x: Tensor, mask: Tensor | None, causal: bool) -> None:
    if not x.is_floating_point():
        raise RuntimeError(f"apex: softmax takes floating-point scores, not {x.dtype}; convert them with .float()")
    if torch.jit.is_tracing():  # sizes are tensors there; the portable form's operators check them
        return
    if x.dim() < 2 or (causal and x.shape[-2] != x.shape[-1]):
        needed = "as many queries as keys" if causal else "queries and keys"
        raise RuntimeError(f"apex: this softmax needs scores whose shape ends in {needed}, not {tuple(x.shape)}")
    if mask is not None and (
        x.dim() != 4
        or mask.dim() > 4
        or any(size != 1 and size != full for size, full in zip(mask.shape[::-1], x.shape[::-1], strict=False))
    ):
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


def _forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if not backend.on_kernel(x, mask):
        return portable(x, future_keys(x) if causal else mask, scale)
    x = x.contiguous()
    y = torch.empty_like(x)
    _forward_op(x, None if mask is None else _kernel_mask(mask, x.shape[-1]), y, scale, causal)
    return y


def _backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    if dy.dtype == y.dtype and backend.backward_on_kernel(dy) and backend.on_kernel(y, dy):
        y = y.contiguous()
        dx = torch.empty_like(y)
        _backward_op(dy.contiguous(), y, dx, scale, causal)
        return dx
    wide = torch.promote_types(y.dtype, torch.float32)
    weights, grad = y.to(wide), dy.to(wide)
    if causal:
        hidden = future_keys(y)
        weights, grad = weights.masked_fill(hidden, 0), grad.masked_fill(hidden, 0)
    return (scale * weights * (grad - (grad * weights).sum(-1, keepdim=True))).to(y.dtype).contiguous()


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        y = _forward(x, mask, scale, causal)
        ctx.save_for_backward(y)
        ctx.scale, ctx.causal = scale, causal
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _backward(dy, ctx.saved_tensors[0], ctx.scale, ctx.causal), None, None, None


def softmax(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool = False) -> Tensor:
    """Differentiable in x. It hides the keys where `mask` is nonzero, or with `causal` those above the diagonal."""
    _check(x, mask, causal)
    if backend.takes_function(x, mask):
        return _Softmax.apply(x, mask, float(scale), causal)
    return _forward(x, mask, float(scale), causal)


@torch.no_grad()
def forward(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool = False) -> Tensor:
    """`softmax` outside autograd."""
    _check(x, mask, causal)
    return _forward(x, mask, float(scale), causal)


@torch.no_grad()
def backward(dy: Tensor, y: Tensor, scale: float | Tensor, causal: bool = False) -> Tensor:
    """The gradient of the scores, from the result and its gradient."""
    _check(y, None, causal)
    if dy.shape != y.shape:
        raise RuntimeError(f"apex: the gradient's shape {tuple(dy.shape)} must equal the softmax's {tuple(y.shape)}")
    return _backward(dy, y, float(scale), causal)


def batch_per_block(keys: int) -> int:
    """Upstream's rows per block. It limits nothing here, but Megatron chooses its fused softmax by the answer."""
    padded = 1 << max(keys - 1, 0).bit_length()
    return 4 if padded > 128 else 256 // min(padded, 32)
