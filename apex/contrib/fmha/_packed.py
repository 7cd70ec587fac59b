"""Attention within each sequence of a packed [total, 3, heads, d] tensor. Nothing here waits for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._autocast_utils import _cast_if_autocast_enabled
from apex._ops import backend, op
from apex.contrib._attention import MOST_SEQUENCES, attend, hiding_bias, pad_heads

# Above this, flash attention has no backward on cards with 100 KB of shared memory.
_WIDEST_FLASH_HEAD = 192


class _Spec(NamedTuple):
    max_s: int
    dropout: float
    width: int  # of a head, before it is padded


def packed_attention(qkv: Tensor, cu_seqlens: Tensor, max_s: int, dropout: float) -> Tensor:
    """Returns [total, heads, d]. Rows past the last sequence are never used, and get zeros both ways."""
    if not _torch.is_tracing():  # sizes are tensors there
        max_s = _checked_longest(qkv, cu_seqlens, int(max_s), dropout)
    (qkv,) = _cast_if_autocast_enabled(qkv)
    bounds = cu_seqlens.to(qkv.device)
    width = qkv.shape[3]
    spec = _Spec(max_s, float(dropout), width)
    if _why_not_flash(spec, qkv, bounds):
        return _padded(spec, qkv, bounds)
    aligned = pad_heads(qkv).contiguous()
    if not torch.compiler.is_compiling() and aligned.storage_offset() % 8:  # the kernel loads 16 bytes at a time
        aligned = aligned.clone()
    output = _FLASH.apply(spec, aligned, bounds.int().contiguous())
    return output[..., :width].contiguous() if width % 8 else output


def _checked_longest(qkv: Tensor, cu_seqlens: Tensor, max_s: int, dropout: float) -> int:
    """The tightest bound on the lengths that is known without reading a GPU's memory."""
    if qkv.dim() != 4 or qkv.shape[1] != 3 or not qkv.is_floating_point():
        raise RuntimeError(f"FMHA: qkv is {qkv.dtype} {tuple(qkv.shape)}; pass floats of shape [total, 3, heads, d]")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"FMHA: cu_seqlens is {cu_seqlens.dtype} {tuple(cu_seqlens.shape)}; pass batch + 1 int32 or int64 offsets"
        )
    if not 0 <= dropout < 1:
        raise ValueError(f"FMHA: p_dropout is {dropout}; give a probability below 1")
    if max_s < 0:
        raise ValueError(f"FMHA: max_s is {max_s}; give the length of the longest sequence, or more")
    total = qkv.shape[0]
    bounds = cu_seqlens.long()
    lengths = bounds.diff()
    valid = (lengths.clamp(0, max_s) == lengths).all() & (bounds[0] == 0) & (bounds[-1] <= total)
    if not cu_seqlens.is_cpu or torch.compiler.is_compiling() or backend.why_not_function(cu_seqlens):
        _torch.assert_async(valid, "FMHA: cu_seqlens must rise from 0 to at most the rows of qkv, in steps up to max_s")
        return min(max_s, total)
    if not valid:
        raise RuntimeError(
            f"FMHA: cu_seqlens is {cu_seqlens}; it must rise from 0 to at most qkv's {total} rows, "
            f"in steps up to max_s = {max_s}"
        )
    return max(lengths.tolist(), default=0)


@_torch.constant_result
def _has_flash(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _why_not_flash(spec: _Spec, qkv: Tensor, bounds: Tensor) -> str | None:
    if reason := backend.why_not_function(qkv, bounds):
        return reason
    if qkv.dtype not in (torch.float16, torch.bfloat16) or spec.width > _WIDEST_FLASH_HEAD:
        return "flash attention takes neither this dtype nor heads so wide"
    if not (0 < bounds.shape[0] - 1 <= MOST_SEQUENCES and spec.max_s > 0 and qkv.numel() > 0):
        return "the batch is empty, or has too many sequences"
    return None if _has_flash(qkv.device) else "the device has no flash attention"


def _flash_forward(spec: _Spec, qkv: Tensor, bounds: Tensor) -> tuple[Tensor, op.Saved]:
    """torch's variable-length flash attention. Its public wrapper has no dropout, and leaves spare rows unwritten."""
    layout = (bounds, bounds, spec.max_s, spec.max_s)
    output, log_sums, seed, offset, _ = _torch.flash_attention_forward(
        *qkv.unbind(1), *layout, spec.dropout, False, False, scale=spec.width**-0.5
    )
    spare = (torch.arange(qkv.shape[0], device=qkv.device) >= bounds[-1])[:, None, None]
    output = backend.as_output(output.masked_fill_(spare, 0))
    return output, (qkv, bounds, output, log_sums, seed, offset, spare)


def _flash_backward(spec: _Spec, saved: op.Saved, wanted: Sequence[bool], dout: Tensor) -> op.Gradients:
    qkv, bounds, output, log_sums, seed, offset, spare = saved
    layout = (bounds, bounds, spec.max_s, spec.max_s)
    grads = _torch.flash_attention_backward(
        dout, *qkv.unbind(1), output, log_sums, *layout, spec.dropout, False, seed, offset, scale=spec.width**-0.5
    )
    return torch.stack(grads, 1).masked_fill_(spare[:, None], 0), None


def _padded(spec: _Spec, qkv: Tensor, bounds: Tensor) -> Tensor:
    """Spreads the sequences into a [batch, max_s] grid, attends with a padding mask, and packs the result."""
    max_s, dropout, bounds = spec.max_s, spec.dropout, bounds.long()
    if not _torch.is_tracing() and (max_s == 0 or bounds.shape[0] == 1 or qkv.numel() == 0):
        return torch.where(qkv.new_zeros((), dtype=torch.bool), qkv[:, 0], 0)  # zeros, in the graph
    sources = bounds[:-1, None] + torch.arange(max_s, device=qkv.device)
    padding = sources >= bounds[1:, None]
    grid = _rows(qkv, sources.flatten(), padding.flatten()).unflatten(0, (-1, max_s))
    query, key, value = grid.permute(2, 0, 3, 1, 4).unbind()
    attended = attend(query, key, value, hiding_bias(padding, qkv.dtype)[:, None, None], dropout)

    rows = torch.arange(qkv.shape[0], device=qkv.device)
    sequences = torch.searchsorted(bounds.contiguous(), rows, right=True) - 1
    cells = sequences * max_s + rows - bounds[sequences]
    return _rows(attended.transpose(1, 2).flatten(0, 1), cells, rows >= bounds[-1])


def _rows(source: Tensor, index: Tensor, absent: Tensor) -> Tensor:
    """``source[index]``, with zeros where `absent`, whatever the index is there."""
    taken = source.index_select(0, index.masked_fill(absent, 0))
    return taken.masked_fill_(absent.view(-1, *[1] * (source.dim() - 1)), 0)


_FLASH = op.Op(
    "PackedAttention",
    portable=_padded,
    forward=_flash_forward,
    backward=_flash_backward,
    portable_backward=_flash_backward,  # the portable form would drop other weights
    why_not=_why_not_flash,
)
