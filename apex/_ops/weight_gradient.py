"""A linear layer's weight gradient, added to a running total by the GEMM itself."""

import torch
from torch import Tensor

from apex._ops.wide_product import add_product

_HALVES = (torch.float16, torch.bfloat16)


def check(inputs: Tensor, grad_outputs: Tensor, total: Tensor) -> None:
    """Raises unless `accumulate` can take these."""
    if (
        min(inputs.dim(), grad_outputs.dim()) == 0
        or inputs.shape[:-1].numel() != grad_outputs.shape[:-1].numel()
        or total.shape != (grad_outputs.shape[-1], inputs.shape[-1])
    ):
        raise RuntimeError(
            "the weight gradient needs an input [..., in], an output gradient [..., out] with as many rows, and a total"
            f" [out, in]; they are {list(inputs.shape)}, {list(grad_outputs.shape)} and {list(total.shape)}"
        )
    widens = inputs.dtype in _HALVES and total.dtype == torch.float32
    if inputs.dtype != grad_outputs.dtype or not (widens or total.dtype == inputs.dtype):
        raise RuntimeError(
            f"the weight gradient of a {inputs.dtype} input and a {grad_outputs.dtype} output gradient cannot be added"
            f" to a {total.dtype} total; give all three one dtype, or use a float32 total for 16-bit operands"
        )
    if not inputs.device == grad_outputs.device == total.device:
        raise RuntimeError(
            f"the weight gradient has its input on {inputs.device}, its output gradient on {grad_outputs.device} and"
            f" its total on {total.device}; move them to one device"
        )


@torch.no_grad()
def accumulate(inputs: Tensor, grad_outputs: Tensor, total: Tensor) -> None:
    """total += grad_outputsᵀ · inputs, over all leading dimensions, with no temporary of the weight's size."""
    check(inputs, grad_outputs, total)
    if inputs.numel() == 0 or grad_outputs.numel() == 0:
        return
    x, dy = inputs.reshape(-1, total.shape[1]), grad_outputs.reshape(-1, total.shape[0])
    add_product(total, dy.t(), x)
