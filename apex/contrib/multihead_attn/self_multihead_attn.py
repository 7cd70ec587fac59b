"""Self-attention."""

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.multihead_attn._base import MultiheadAttn

_PACKED = [("in_proj_weight", "in_proj_bias", 3)]
_SEPARATE = [("q_weight", "q_bias", 1), ("k_weight", "k_bias", 1), ("v_weight", "v_bias", 1)]


class SelfMultiheadAttn(MultiheadAttn):
    """Attention of a [time, batch, embed_dim] sequence to itself.

    The rows of `in_proj_weight` are [heads, 3, d], where torch's are [3, heads, d]. With `include_norm_add` the result
    is ``query + dropout(attention(LayerNorm(query)))``. `impl` only chooses the names of the norm's parameters.
    """

    in_proj_weight: Tensor
    in_proj_bias: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        projections = _SEPARATE if separate_qkv_params else _PACKED
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.separate_qkv_params = separate_qkv_params
        self.mask_additive = mask_additive
        self.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Nonzero mask entries hide keys. As upstream, `key`, `value` and `need_weights` are not read."""
        return self._attend(query, query, key_padding_mask, attn_mask, self.mask_additive, is_training), None

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        if not self.separate_qkv_params:
            packed = functional.linear(query, self.in_proj_weight, self.in_proj_bias)
            return packed.unflatten(2, (self.num_heads, 3, self.head_dim)).unbind(3)
        # Joining the weights costs less than three products and the sum of their gradients.
        weight = torch.cat([getattr(self, name) for name, _, _ in _SEPARATE])
        bias = torch.cat([getattr(self, name) for _, name, _ in _SEPARATE]) if self.bias else None
        return functional.linear(query, weight, bias).unflatten(2, (3, self.num_heads, self.head_dim)).unbind(2)
