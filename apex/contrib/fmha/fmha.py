"""Upstream's two entry points to attention over packed sequences."""

from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch
from apex.contrib.fmha._packed import packed_attention


# Compiled, the two results would be siblings in one node, with no path between them. This is torch.compiler.disable
# without its import of the compiler.
@_torch.disable_compiler
def _recorded(qkv: Tensor, cu_seqlens: Tensor, max_s: int, dropout: float) -> tuple[Tensor, Tensor]:
    """The two ends of a graph through torch's attention, whose own backward knows the dropout mask."""
    with torch.enable_grad():
        source = qkv.view_as(qkv)
        return source, packed_attention(source, cu_seqlens, max_s, dropout)


class FMHAFun(torch.autograd.Function):
    """`qkv` is [total, 3, heads, d], and sequence i owns the rows from ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``.

    The result is [total, heads, d]. Rows past the last sequence are zero, whatever `zero_tensors` says.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool = False,
    ) -> Tensor:
        source, output = _recorded(qkv, cu_seqlens, max_s, p_dropout if is_training else 0.0)
        ctx.save_for_backward(source, output)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        source, output = ctx.saved_tensors
        # The inner graph goes when autograd drops the saved tensors.
        (dqkv,) = torch.autograd.grad(output, source, dout, retain_graph=True, create_graph=torch.is_grad_enabled())
        return dqkv, None, None, None, None, None


class FMHA(nn.Module):
    """`FMHAFun` for [total, 3 × hidden_size] input, sized by a BERT-style `config`. It has no parameters."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h = config.num_attention_heads
        self.hidden_size = config.hidden_size
        if self.h < 1 or self.hidden_size % self.h:
            raise AssertionError(
                f"FMHA: hidden_size {self.hidden_size} must be a multiple of num_attention_heads {self.h}"
            )
        self.d = self.hidden_size // self.h

    def forward(
        self, qkv: Tensor, cu_seqlens: Tensor, max_s: int, is_training: bool = True, zero_tensors: bool = False
    ) -> Tensor:
        dropout = self.p_dropout if is_training else 0.0
        return packed_attention(qkv.reshape(-1, 3, self.h, self.d), cu_seqlens, max_s, dropout).flatten(1)
