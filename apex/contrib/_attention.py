"""dropout(softmax(q·kᵀ/√d + bias))·v on torch's fused attention, for `multihead_attn` and `fmha`."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from apex import _torch

# torch's CUDA kernels give the batch a grid dimension, which ends here.
MOST_SEQUENCES = 65535


def check_dropout(owner: str, rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{owner}: the dropout rate is {rate}; give a probability from 0 to 1")


def hiding_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """−inf where the mask is nonzero, and 0 elsewhere."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask.bool(), -math.inf)


def pad_heads(tensor: Tensor) -> Tensor:
    """Zeros widen each head to a multiple of 8. At other widths torch keeps the whole score matrix on a GPU."""
    missing = -tensor.shape[-1] % 8
    return functional.pad(tensor, (0, missing)) if missing else tensor


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """Operands and result are [batch, heads, time, d]; `bias` is [batch or 1, 1, queries or 1, keys].

    A query whose every key is at −inf gets zeros.
    """
    if dropout == 1:  # the kernels would divide by zero
        return attend(query, key, value, bias, 0.0) * 0
    if bias is None:
        return _fused(query, key, value, None, dropout)
    # torch's back ends disagree on such rows, so none of them sees one.
    blind = (bias == -math.inf).all(-1, keepdim=True)
    return torch.where(blind, 0, _fused(query, key, value, bias.masked_fill(blind, 0).contiguous(), dropout))


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    if _torch.is_in_torch_func():  # under vmap, torch's fused kernels refuse a bias that is not mapped too
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(query, key, value, bias, dropout)
    if not query.is_cuda or torch.jit.is_tracing():
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout)
    if query.numel() == 0 or key.numel() == 0:  # nothing to launch
        return query @ key.mT @ value
    batch, _, _, width = query.shape
    if not torch.compiler.is_compiling() and batch > MOST_SEQUENCES:  # a graph's batch size stays free
        biases = None if bias is None else bias.expand(batch, -1, -1, -1)
        spans = [slice(start, start + MOST_SEQUENCES) for start in range(0, batch, MOST_SEQUENCES)]
        return torch.cat(
            [_fused(query[at], key[at], value[at], None if biases is None else biases[at], dropout) for at in spans]
        )
    padded = functional.scaled_dot_product_attention(
        pad_heads(query), pad_heads(key), pad_heads(value), bias, dropout, scale=width**-0.5
    )
    return padded[..., :width] if width % 8 else padded
