"""d_weight += d_outputᵀ · input, in place. The operands are [..., in] and [..., out], and d_weight is [out, in]."""

import torch
from torch import Tensor

from apex._ops import weight_gradient


def wgrad_gemm_accum_fp32(input_2d: Tensor, d_output_2d: Tensor, d_weight: Tensor) -> None:
    """Into a float32 `d_weight`. The product of 16-bit operands is never rounded to 16 bits."""
    if d_weight.dtype != torch.float32:
        raise RuntimeError(
            f"wgrad_gemm_accum_fp32: d_weight is {d_weight.dtype}; use wgrad_gemm_accum_fp16 for 16 bits"
        )
    weight_gradient.accumulate(input_2d, d_output_2d, d_weight)


def wgrad_gemm_accum_fp16(input_2d: Tensor, d_output_2d: Tensor, d_weight: Tensor) -> None:
    """Into a `d_weight` of the operands' dtype, float16 or bfloat16."""
    if d_weight.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(
            f"wgrad_gemm_accum_fp16: d_weight is {d_weight.dtype}; use wgrad_gemm_accum_fp32 for float32"
        )
    weight_gradient.accumulate(input_2d, d_output_2d, d_weight)
