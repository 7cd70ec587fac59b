"""Attention's scale, mask and softmax in one pass, on [batch, heads, queries, keys] scores."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from apex._autocast_utils import _cast_if_autocast_enabled
from apex._ops import softmax
from apex.transformer.enums import AttnMaskType

_MaskFunction = Callable[[Tensor, Tensor], Tensor]


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: float | Tensor) -> Tensor:
    """Causal softmax of ``scale * inputs``: each query sees the keys up to its own index."""
    if not torch.jit.is_tracing() and inputs.dim() >= 2 and inputs.shape[-2] != inputs.shape[-1]:
        raise AssertionError(
            f"causal softmax needs as many queries as keys, not scores of shape {tuple(inputs.shape)}; "
            "use scaled_masked_softmax with a mask"
        )
    (inputs,) = _cast_if_autocast_enabled(inputs)
    return softmax.softmax(inputs, None, scale, causal=True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    """Softmax of ``scale * inputs`` over the keys where `mask` is zero. A wholly hidden row gives zeros."""
    (inputs,) = _cast_if_autocast_enabled(inputs)
    return softmax.softmax(inputs, mask, scale)


generic_scaled_masked_softmax = scaled_masked_softmax


class FusedScaleMaskSoftmax(nn.Module):
    """Scales, masks and takes the softmax: fused where `is_kernel_available`, else with `mask_func` and torch.

    Args:
        input_in_fp16, input_in_bf16: which 16-bit dtype the scores have, if either. Only then is the layer fused.
        attn_mask_type: `AttnMaskType.padding` or `AttnMaskType.causal`. The fused causal form ignores the mask.
        scaled_masked_softmax_fusion: whether to fuse at all.
        mask_func: applies a mask to the scores on the unfused path.
        softmax_in_fp32: whether the unfused path widens 16-bit scores. The fused one always does.
        scale: the scores' factor, or None for 1.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: _MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("FusedScaleMaskSoftmax: input_in_fp16 and input_in_bf16 are both set; set one at most")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"FusedScaleMaskSoftmax: scale={scale} needs softmax_in_fp32=True")
        if scaled_masked_softmax_fusion and attn_mask_type not in (AttnMaskType.padding, AttnMaskType.causal):
            raise ValueError(
                f"FusedScaleMaskSoftmax: attn_mask_type is {attn_mask_type!r}; "
                "pass padding or causal from apex.transformer.enums.AttnMaskType"
            )
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise AssertionError(f"scores must be [batch, heads, queries, keys], not of shape {tuple(input.shape)}")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether `forward` fuses scores of shape [b, np, sq, sk]. No size is too large or too odd."""
        if not (self.scaled_masked_softmax_fusion and self.input_in_float16):
            return False
        return sq == sk if self.attn_mask_type == AttnMaskType.causal else _only_hides(mask)

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scale = 1.0 if self.scale is None else self.scale
        if self.attn_mask_type == AttnMaskType.causal:
            return scaled_upper_triang_masked_softmax(input, None, scale)
        return scaled_masked_softmax(input, mask, scale)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widens = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widens else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            # Megatron's mask_func works in place, and must not reach the caller's tensor.
            weights = self.mask_func(scores.clone() if scores is input else scores, mask).softmax(-1)
        elif self.attn_mask_type == AttnMaskType.causal:
            weights = softmax.portable(scores, softmax.future_keys(scores), 1.0)
        else:
            weights = scores.softmax(-1)
        return weights.to(torch.float16 if self.input_in_fp16 else torch.bfloat16) if widens else weights

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """Upstream's answer, which depends on `sk` alone."""
        return softmax.batch_per_block(sk)


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """The padding form, fused whatever the dtype flags say."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: _MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            AttnMaskType.padding,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        return bool(self.scaled_masked_softmax_fusion) and _only_hides(mask)


def _only_hides(mask: Tensor | None) -> bool:
    """A floating-point mask may be meant for adding, which `mask_func` alone knows."""
    return mask is None or not mask.is_floating_point()
