"""A convolution that cuts an image or a video into patches is one GEMM. cuDNN is slow with so few channels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import _torch
from apex._fuse import guards
from apex._ops import backend

NAME = "patch embedding"
_MOST_CHANNELS = 4
_LEAST_SIDE = 4  # cuDNN was quicker for patches of 2 by 2
_STOCK = {kind: guards.stock_forward(kind) for kind in (nn.Conv2d, nn.Conv3d)}


def is_embedding(module: Any) -> bool:
    kind = guards.original_of(type(module))
    return (
        kind in _STOCK
        and kind.forward is _STOCK[kind]
        and module.in_channels <= _MOST_CHANNELS
        and module.groups == 1
        and module.stride == module.kernel_size
        and max(module.stride) >= _LEAST_SIDE
        and set(module.dilation) == {1}
        and (module.padding == "valid" or not any(module.padding))
    )


def apply(module: Any, x: Tensor) -> Any:
    """NotImplemented in fp32, where a convolution may use TF32 and a GEMM may not, and for what torch would refuse."""
    weight, bias = _torch.tensor_of(module, "weight"), _torch.tensor_of(module, "bias")
    if not backend.on_kernel(x, weight, bias) or x.dim() != weight.dim() or x.shape[1] != weight.shape[1]:
        return NotImplemented
    dtype, sizes = backend.autocast_dtype(x), weight.shape[2:]
    if dtype is None and all(tensor is None or tensor.dtype == x.dtype for tensor in (weight, bias)):
        dtype = x.dtype
    is_cut = sizes == module.stride and all(map(int.__le__, sizes, x.shape[2:]))
    if dtype not in (torch.float16, torch.bfloat16) or not is_cut:
        return NotImplemented
    patches = x
    for dim, size in enumerate(sizes, 2):
        patches = patches.unfold(dim, size, size)
    rows = patches.movedim(1, x.dim() - 1).to(dtype, memory_format=torch.contiguous_format).flatten(x.dim() - 1)
    y = functional.linear(rows, weight.flatten(1), bias).movedim(-1, 1)
    return y if _has_channels_last(x) or _has_channels_last(weight) else y.contiguous()  # as torch lays it out


def _has_channels_last(x: Tensor) -> bool:
    """By the order of the strides, since a crop is dense in neither layout."""
    if x.is_contiguous():
        return False
    strides = x.movedim(1, -1).stride()
    return strides[-1] > 0 and list(strides) == sorted(strides, reverse=True)
