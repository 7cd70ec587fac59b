"""Encoder-decoder attention."""

from torch import Tensor
from torch.nn import functional

from apex.contrib.multihead_attn._base import MultiheadAttn


class EncdecMultiheadAttn(MultiheadAttn):
    """Attention of `query` to `key`, which supplies the values too. Both are [time, batch, embed_dim].

    The rows of `in_proj_weight_kv` are [heads, 2, d]. `include_norm_add` normalises `query` alone.
    """

    in_proj_weight_q: Tensor
    in_proj_weight_kv: Tensor
    in_proj_bias_q: Tensor | None
    in_proj_bias_kv: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        projections = [("in_proj_weight_q", "in_proj_bias_q", 1), ("in_proj_weight_kv", "in_proj_bias_kv", 2)]
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Nonzero mask entries hide keys. As upstream, `value` and `need_weights` are not read."""
        return self._attend(query, key, key_padding_mask, attn_mask, False, is_training), None

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        q = functional.linear(query, self.in_proj_weight_q, self.in_proj_bias_q)
        kv = functional.linear(key, self.in_proj_weight_kv, self.in_proj_bias_kv)
        heads, width = self.num_heads, self.head_dim
        return q.unflatten(2, (heads, width)), *kv.unflatten(2, (heads, 2, width)).unbind(3)
