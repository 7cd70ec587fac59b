"""Matrix products that the GEMM itself writes in a wider dtype, without rounding them to 16 bits first."""

import functools

import torch
from torch import Tensor

# Without a GEMM from 16 bits to fp32 the operands are widened, this much of their inner dimension at a time.
_WIDENED_AT_ONCE = 1024


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """ab in `dtype`. Where there is no such GEMM, it is rounded to the operands' dtype after all."""
    if a.dtype != dtype and dtype == torch.float32 and a.is_cuda and _has_wide_gemm(a):
        return torch.mm(a, b, dtype)
    return a.mm(b).to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor, beta: int = 1) -> None:
    """total = beta·total + ab, with no temporary of the total's size. a and b share a dtype."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.is_cuda and _has_wide_gemm(a):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:
        for columns, rows in zip(a.split(_WIDENED_AT_ONCE, 1), b.split(_WIDENED_AT_ONCE), strict=True):
            total.addmm_(columns.to(total.dtype), rows.to(total.dtype), beta=beta)
            beta = 1


def _has_wide_gemm(a: Tensor) -> bool:
    if torch.version.hip is not None:
        return False
    if a.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _has_bf16_gemm(a.device)


@functools.cache
def _has_bf16_gemm(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)
