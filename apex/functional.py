"""Fused functions for the layers of a transformer that you write yourself."""

from typing import Any, Literal

import torch
from torch import Tensor

from apex import _torch
from apex._ops import activation as _activation
from apex._ops import backend, gated, norm, qk_rotary

__all__ = ["gated_activation", "qk_norm_rotary_embedding", "rotary_embedding"]

_ACTIVATIONS = {
    "silu": _activation.SILU,
    "gelu": _activation.GELU_ERF,
    "gelu_tanh": _activation.GELU_TANH,
    "relu": _activation.RELU,
    "sigmoid": _activation.SIGMOID,
    "identity": _activation.NONE,
}
_HEAD_DIMENSIONS = {"bhsd": 1, "bshd": 2}


def gated_activation(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"] = "silu",
) -> Tensor:
    """``activation(gate) * up``: SwiGLU by default, and GeGLU with either GELU.

    Without `up`, the last dimension of `gate` holds both, the gate first, as one merged projection gives them.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"gated_activation: activation is {activation!r}; use one of {list(_ACTIVATIONS)}")
    if not _torch.is_tracing():
        _check_floating("gated_activation", gate, gate=gate, up=up)
        if up is None and (gate.dim() == 0 or gate.shape[-1] % 2):
            raise RuntimeError(
                f"gated_activation: {list(gate.shape)} has no two halves in its last dimension; pass gate and up apart"
            )
        if up is not None and (up.shape != gate.shape or up.dtype != gate.dtype):
            raise RuntimeError(
                f"gated_activation: gate is {gate.dtype} {list(gate.shape)}, and up is {up.dtype} {list(up.shape)}; "
                "give them one shape and dtype"
            )
    return gated.gated(gate, up, gated.Spec(_ACTIVATIONS[activation]))


def rotary_embedding(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The queries and keys, rotated by their positions, in their own dtype.

    Args:
        query: [batch, heads, sequence, channels], or [batch, sequence, heads, channels] for the layout "bshd".
        key: likewise, with any number of heads; or None.
        cos, sin: [sequence, n] or [batch, sequence, n], where n is `rotary_dim`, or half of it for an entry per pair.
        rotary_dim: how many leading channels rotate; by default all.
        interleaved: channel 2j pairs with 2j + 1, and not channel j with j + rotary_dim/2.
    """
    spec, cos, sin = _rotation("rotary_embedding", query, key, cos, sin, layout, rotary_dim, interleaved)
    return qk_rotary.rotate(query, key, cos, sin, None, None, spec)


def qk_norm_rotary_embedding(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    layout: Literal["bhsd", "bshd"] = "bhsd",
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`rotary_embedding` after an RMSNorm of each head.

    Args:
        query_weight, key_weight: [channels], shared by the heads; or None for a norm without a weight.
        weight_offset: is added to the weights. Gemma's is 1.
    """
    name = "qk_norm_rotary_embedding"
    spec, cos, sin = _rotation(name, query, key, cos, sin, layout, rotary_dim, interleaved)
    _check_norm(name, query, key, eps, weight_offset, query_weight=query_weight, key_weight=key_weight)
    eps, offset = float(eps), float(weight_offset)
    if backend.on_kernel(query, key, query_weight, key_weight) and query.shape[3] > qk_rotary.MOST_NORMED_CHANNELS:
        rows = norm.Spec((query.shape[3],), eps, False, query.dtype, query.dtype, True, offset=offset)
        query = norm.NORM(rows, query, query_weight, None)
        key = None if key is None else norm.NORM(rows, key, key_weight, None)
        return qk_rotary.rotate(query, key, cos, sin, None, None, spec)
    spec = qk_rotary.Spec(*spec[:5], eps, offset)
    return qk_rotary.rotate(query, key, cos, sin, query_weight, key_weight, spec)


def _rotation(
    name: str, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, layout: str, rotary_dim: int | None,
    interleaved: bool,
) -> tuple[qk_rotary.Spec, Tensor, Tensor]:  # fmt: skip
    """The spec, and the tables in four dimensions."""
    if layout not in _HEAD_DIMENSIONS:
        raise ValueError(f'{name}: layout is {layout!r}; use "bhsd" or "bshd"')
    if query.dim() != 4 or cos.dim() not in (2, 3):
        raise RuntimeError(
            f"{name} takes a 4-D query and tables of 2 or 3 dimensions, not {list(query.shape)} and {list(cos.shape)}"
        )
    heads_at, channels, entries = _HEAD_DIMENSIONS[layout], _size(query, 3), _size(cos, -1)
    width = channels if rotary_dim is None else rotary_dim
    if width % 2 or not 0 <= width <= channels:
        raise ValueError(f"{name}: {width} of {channels} channels cannot rotate; give an even rotary_dim that fits")
    if entries != width and 2 * entries != width:
        raise RuntimeError(
            f"{name}: the tables are {entries} wide, and {width} channels rotate; they need an entry for each channel "
            "or each pair, or set rotary_dim"
        )
    spec = qk_rotary.Spec(width, heads_at, bool(interleaved), bool(entries != width))
    if not _torch.is_tracing():
        _check_floating(name, query, query=query, key=key, cos=cos, sin=sin)
        _check_shapes(name, query, key, cos, sin, heads_at)
    cos, sin = ((table if table.dim() == 3 else table[None]).unsqueeze(heads_at) for table in (cos, sin))
    return spec, cos, sin


def _size(x: Tensor, dim: int) -> Any:
    """A number even under torch.jit.trace, where sizes are tensors and a test of one warns."""
    return len(x.unbind(dim)) if _torch.is_tracing() else x.shape[dim]


def _check_floating(name: str, first: Tensor, **tensors: Tensor | None) -> None:
    for label, tensor in tensors.items():
        if tensor is not None and not tensor.is_floating_point():
            raise RuntimeError(f"{name}: {label} is {tensor.dtype}; convert it to a floating dtype")
        if tensor is not None and tensor.device != first.device:
            raise RuntimeError(f"{name}: {label} is on {tensor.device}; move it to {first.device}")


def _check_shapes(name: str, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, heads_at: int) -> None:
    batch, positions, channels = query.shape[0], query.shape[3 - heads_at], query.shape[3]
    if key is not None and (
        key.dtype != query.dtype
        or key.dim() != 4
        or (key.shape[0], key.shape[3 - heads_at], key.shape[3]) != (batch, positions, channels)
    ):
        raise RuntimeError(
            f"{name}: query is {query.dtype} {list(query.shape)}, and key is {key.dtype} {list(key.shape)}; they may "
            "differ only in their number of heads. Check the layout, or rotate each in a call of its own"
        )
    has_other_batch = cos.dim() == 3 and cos.shape[0] != batch and cos.shape[0] != 1
    if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.shape[-2] != positions or has_other_batch:
        raise RuntimeError(
            f"{name}: cos is {cos.dtype} {list(cos.shape)}, and sin is {sin.dtype} {list(sin.shape)}; both must be "
            f"[{positions}, n] or [{batch}, {positions}, n], of one dtype. Check the layout, or slice the tables"
        )


def _check_norm(
    name: str, query: Tensor, key: Tensor | None, eps: float, offset: float, **weights: Tensor | None
) -> None:
    if not 0 <= eps < torch.inf:
        raise ValueError(f"{name}: eps is {eps}; it must be finite and not negative")
    if key is None and weights["key_weight"] is not None:
        raise ValueError(f"{name}: there is a key_weight but no key; pass both or neither")
    if offset != 0 and weights["query_weight"] is None and weights["key_weight"] is None:
        raise ValueError(f"{name}: weight_offset is {offset}, but there is no weight to add it to; leave it at 0")
    if _torch.is_tracing():
        return
    _check_floating(name, query, **weights)
    for label, weight in weights.items():
        if weight is not None and weight.shape != query.shape[3:]:
            raise RuntimeError(f"{name}: {label} is {list(weight.shape)}; it must be [{query.shape[3]}], one head")
