"""Rotary position embeddings, differentiable in their input. Tables get no gradient, and autocast changes nothing.

A table of width r turns the first r channels of each head, pairing channel j with j + r/2. The others are copied.
"""

from torch import Tensor

from apex._ops import rotary


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
    """Turns t [s, b, h, d] by the angles ``freqs`` [at least s, 1, 1, r].

    With ``transpose_output_memory`` the result keeps its shape, but its ``transpose(0, 1)`` is what is contiguous.
    """
    return rotary.rotate_sequences(t, freqs, None, transpose_output_memory, backward=False)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Like `fused_apply_rotary_pos_emb`, given the cosines and sines of the angles."""
    return rotary.rotate_sequences(t, cos_, sin_, transpose_output_memory, backward=False)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Turns packed sequences t [tokens, h, d], where sequence k is ``t[cu_seqlens[k]:cu_seqlens[k + 1]]``.

    ``freqs`` is [at least the longest sequence, 1, 1, r]; a position beyond it gives NaN. Tokens after the last
    sequence are copied.
    """
    return rotary.rotate_packed(t, cu_seqlens, freqs, backward=False)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Turns image tokens t [b, img_h·img_w, h, d]: half of each head by the token's row, and half by its column.

    The tables are [1, at least img_h, 1, d/2] and [1, at least img_w, 1, d/2].
    """
    return rotary.rotate_images(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w, backward=False)
