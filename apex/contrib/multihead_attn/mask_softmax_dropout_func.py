"""The middle of attention, for callers that form the scores themselves."""

import torch
from torch import Tensor
from torch.nn import functional

from apex._ops.softmax import softmax
from apex.contrib._attention import check_dropout

_NAME = "fast_mask_softmax_dropout_func"


def fast_mask_softmax_dropout_func(
    is_training: bool, heads: int, inputs: Tensor, pad_mask: Tensor | None, mask_additive: bool, dropout_prob: float
) -> Tensor:
    """dropout(softmax(inputs)) over the keys of [batch·heads, queries, keys] scores.

    `pad_mask` is [batch, keys]. Its nonzero entries hide keys; with `mask_additive` it is added to the scores.
    """
    check_dropout(_NAME, dropout_prob)
    if not torch.jit.is_tracing():  # sizes are tensors there
        _check(heads, inputs, pad_mask, mask_additive)
    scores = inputs.unflatten(0, (inputs.shape[0] // heads, heads))
    mask = None if pad_mask is None else pad_mask.detach()[:, None, None]
    if mask is not None and mask_additive:
        # Added in 16 bits, a large mask value would round the scores away.
        wide = mask.to(torch.promote_types(inputs.dtype, torch.float32))
        weights = softmax(scores + wide, None, 1.0).to(inputs.dtype)
    else:
        weights = softmax(scores, mask, 1.0)
    return functional.dropout(weights.flatten(0, 1), dropout_prob, bool(is_training))


def _check(heads: int, inputs: Tensor, pad_mask: Tensor | None, mask_additive: bool) -> None:
    if inputs.dim() != 3 or heads < 1 or inputs.shape[0] % heads:
        raise RuntimeError(f"{_NAME}: the scores are {tuple(inputs.shape)}; pass [batch × {heads}, queries, keys]")
    if pad_mask is None:
        return
    shape = (inputs.shape[0] // heads, inputs.shape[2])
    if pad_mask.shape != shape:
        raise RuntimeError(f"{_NAME}: pad_mask is {tuple(pad_mask.shape)}; pass [batch, keys], here {shape}")
    if mask_additive and not pad_mask.is_floating_point():
        raise RuntimeError(f"{_NAME}: an additive pad_mask cannot be {pad_mask.dtype}; pass floats, with -inf to hide")
