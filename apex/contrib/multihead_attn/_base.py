"""What self-attention and encoder-decoder attention share: all but the input projections."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex.contrib._attention import attend, check_dropout, hiding_bias
from apex.normalization.fused_layer_norm import FusedLayerNorm, fused_layer_norm_affine

_NORM_EPS = 1e-5


class MultiheadAttn(nn.Module):
    """`projections` has a row per input projection: its weight's name, its bias's name, and its rows in widths."""

    out_proj_weight: Tensor
    out_proj_bias: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        projections: list[tuple[str, str, int]],
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise AssertionError(f"{owner}: embed_dim {embed_dim} must be a positive multiple of num_heads {num_heads}")
        if impl not in ("fast", "default"):
            raise AssertionError(f"{owner}: impl is {impl!r}; choose 'fast' or 'default'")
        check_dropout(owner, dropout)
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.dropout = dropout
        self.bias = bias
        self.include_norm_add = include_norm_add
        self.impl = impl
        self.head_dim = embed_dim // num_heads
        self.scaling = self.head_dim**-0.5

        # Optimizer checkpoints depend on this order: weights, biases, norm.
        self._projections = [*projections, ("out_proj_weight", "out_proj_bias", 1)]
        for name, _, widths in self._projections:
            self.register_parameter(name, nn.Parameter(torch.empty(widths * embed_dim, embed_dim)))
        for _, name, widths in self._projections:
            self.register_parameter(name, nn.Parameter(torch.empty(widths * embed_dim)) if bias else None)
        if include_norm_add and impl == "fast":
            self.lyr_nrm_gamma_weights = nn.Parameter(torch.empty(embed_dim))
            self.lyr_nrm_beta_weights = nn.Parameter(torch.empty(embed_dim))
        elif include_norm_add:
            self.lyr_nrm = FusedLayerNorm(embed_dim, _NORM_EPS)

    def reset_parameters(self) -> None:
        """Draws every projection as Xavier's rule draws a square one. Biases start at 0, the norm as the identity."""
        bound = math.sqrt(3 / self.embed_dim)
        for weight, bias, _ in self._projections:
            nn.init.uniform_(getattr(self, weight), -bound, bound)
            if self.bias:
                nn.init.zeros_(getattr(self, bias))
        if self.include_norm_add and self.impl == "fast":
            nn.init.ones_(self.lyr_nrm_gamma_weights)
            nn.init.zeros_(self.lyr_nrm_beta_weights)
        elif self.include_norm_add:
            self.lyr_nrm.reset_parameters()

    def extra_repr(self) -> str:
        return (
            f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, bias={self.bias}, "
            f"include_norm_add={self.include_norm_add}"
        )

    def _project(self, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [time, batch, heads, d]."""
        raise NotImplementedError

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        mask_additive: bool,
        is_training: bool,
    ) -> Tensor:
        if not torch.jit.is_tracing():  # sizes are tensors there
            self._check(query, key, key_padding_mask, attn_mask)
        if mask_additive and key_padding_mask is not None and not key_padding_mask.is_floating_point():
            raise RuntimeError(
                f"{type(self).__name__}: with mask_additive, key_padding_mask is added to the scores and cannot be "
                f"{key_padding_mask.dtype}; pass floats, with -inf at the keys to hide"
            )
        dropout = self.dropout if is_training else 0.0
        q, k, v = (each.permute(1, 2, 0, 3) for each in self._project(self._normalize(query), key))
        bias = None
        if key_padding_mask is not None:
            bias = key_padding_mask.to(q.dtype) if mask_additive else hiding_bias(key_padding_mask, q.dtype)
            bias = bias[:, None, None]
        if attn_mask is not None:
            time_bias = hiding_bias(attn_mask, q.dtype)[None, None]
            bias = time_bias if bias is None else bias + time_bias
        joined = attend(q, k, v, bias, dropout).permute(2, 0, 1, 3).flatten(2).contiguous()
        output = functional.linear(joined, self.out_proj_weight, self.out_proj_bias)
        return query + functional.dropout(output, dropout) if self.include_norm_add else output

    def _normalize(self, query: Tensor) -> Tensor:
        if not self.include_norm_add:
            return query
        if self.impl == "default":
            return self.lyr_nrm(query)
        weight, bias = self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
        return fused_layer_norm_affine(query, weight, bias, (self.embed_dim,), _NORM_EPS)

    def _check(self, query: Tensor, key: Tensor, key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> None:
        owner = type(self).__name__
        if query.dim() != 3 or query.shape[2] != self.embed_dim:
            raise RuntimeError(f"{owner}: query is {tuple(query.shape)}; pass [time, batch, {self.embed_dim}]")
        queries, batch, _ = query.shape
        if key.shape[1:] != query.shape[1:]:
            raise RuntimeError(f"{owner}: key is {tuple(key.shape)}; pass [time, {batch}, {self.embed_dim}]")
        for name, mask, layout, shape in (
            ("key_padding_mask", key_padding_mask, "[batch, keys]", (batch, key.shape[0])),
            ("attn_mask", attn_mask, "[queries, keys]", (queries, key.shape[0])),
        ):
            if mask is not None and mask.shape != shape:
                raise RuntimeError(f"{owner}: {name} is {tuple(mask.shape)}; pass {layout}, here {shape}")
