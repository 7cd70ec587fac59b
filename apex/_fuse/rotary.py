"""Runs an attention module's own code with our rotary embedding.

That code differs between families and versions, and finds the embedding as a global of its file. So it is neither
restated nor patched: each call runs a copy of the function whose globals are a copy too.
"""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from apex._fuse import guards
from apex._ops.rotary import rotate_sequences

_GLOBAL = "apply_rotary_pos_emb"


def obstacle(module: Any) -> str | None:
    function = inspect.unwrap(guards.original_of(type(module)).forward)
    if _GLOBAL not in function.__code__.co_names:
        return f"its forward does not call {_GLOBAL}"
    return None if guards.is_stock(function.__globals__[_GLOBAL]) else f"{_GLOBAL} has been patched"


def make_forward(original: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not guards.on_kernel(args[0] if args else kwargs.get("hidden_states")) or obstacle(self):  # type: ignore[arg-type]
            return original.forward(self, *args, **kwargs)
        return _with_our_rotary(original.forward)(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    return forward


def _with_our_rotary(function: Any) -> Callable[..., Any]:
    names, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        # A decorator holds what it wraps in its closure.
        cells = cells and tuple(CellType(_with_our_rotary(wrapped)) if c.cell_contents is wrapped else c for c in cells)
    else:
        theirs = names[_GLOBAL]
        names = {**names, _GLOBAL: lambda *args, **kwargs: _apply(theirs, *args, **kwargs)}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _apply(theirs: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not (_fits(q, cos, sin) and _fits(k, cos, sin)):
        return theirs(q, k, cos, sin, *args, **kwargs)
    cos, sin = (table.flatten(0, 1)[:, None, None] for table in (cos, sin))
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """x is [b, h, s, d], and the tables [1 or b, s, d]. Our result has x's dtype, and they get no gradient."""
    if not guards.on_kernel(x, cos, sin) or cos.requires_grad or sin.requires_grad or x.dim() != 4:
        return False
    batch, _, length, width = x.shape
    return (
        cos.shape == sin.shape
        and cos.shape in ((1, length, width), (batch, length, width))
        and width % 2 == 0
        # Where theirs would widen x, autocast would narrow it again for attention.
        and x.dtype in (torch.promote_types(x.dtype, cos.dtype), guards.autocast_dtype(x))
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    if cos.shape[0] == length:
        return rotate_sequences(x.permute(2, 0, 1, 3), cos, sin, True, False).permute(1, 2, 0, 3)
    # Samples with positions of their own are one long sequence.
    tokens = x.transpose(1, 2).reshape(batch * length, 1, heads, width)
    return rotate_sequences(tokens, cos, sin, False, False).view(batch, length, heads, width).transpose(1, 2)
