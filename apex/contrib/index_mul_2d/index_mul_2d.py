"""A gather and a product in one pass."""

import torch
from torch import Tensor

from apex._ops import index_mul, indices


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """``in1[idx1] * in2`` for in1 [M, K], in2 [N, K] and idx1 [N] in [0, M). It is differentiable to any order."""
    indices.check_integers("index_mul_2d", in1.device, idx1=idx1)
    is_tracing = torch.jit.is_tracing()
    if (in1.dim(), in2.dim(), idx1.dim()) != (2, 2, 1) or (not is_tracing and in1.shape[1] != in2.shape[1]):
        raise RuntimeError(
            f"index_mul_2d takes in1 [M, K], in2 [N, K] and idx1 [N], not {list(in1.shape)}, {list(in2.shape)} and "
            f"{list(idx1.shape)}"
        )
    if in1.dtype != in2.dtype or in1.device != in2.device or not in1.is_floating_point():
        raise RuntimeError(
            f"index_mul_2d: in1 is {in1.dtype} on {in1.device} and in2 is {in2.dtype} on {in2.device}; "
            "give both one floating dtype and one device"
        )
    if not is_tracing and in2.shape[0] != idx1.shape[0]:
        raise AssertionError(f"index_mul_2d: in2 has {in2.shape[0]} rows and idx1 {idx1.shape[0]}; give each an index")
    return index_mul.gather(in1, in2, idx1.long())
