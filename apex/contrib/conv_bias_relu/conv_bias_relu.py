"""x is [N, C, H, W], weight [K, C, R, S], and bias and scale [1, K, 1, 1] or [K]. Results are channels-last."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._ops import backend, op

# The dtypes for which torch supports cuDNN's convolution with the bias and the ReLU in one call.
_FUSED_DTYPES: tuple[torch.dtype, ...] = (torch.float16, torch.float32)


class _Spec(NamedTuple):
    padding: int
    stride: int


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """conv + bias."""
    _check(x, weight, padding, stride, bias=bias)
    return _channels_last(functional.conv2d(*_operands(x, weight, bias), stride, padding))


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """relu(conv + bias)."""
    _check(x, weight, padding, stride, bias=bias)
    return _RECTIFIED(_Spec(padding, stride), *_operands(x, weight, bias), None)


def ConvBiasMaskReLU(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    """relu((conv + bias)·mask), for an int8 or bool mask of zeros and ones in the result's shape."""
    _check(x, weight, padding, stride, mask, bias=bias)
    return _RECTIFIED(_Spec(padding, stride), *_operands(x, weight, bias), mask.bool())


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    """relu(conv·scale + bias). `scale` and `bias` get no gradient."""
    _check(x, weight, padding, stride, scale=scale, bias=bias)
    # Scaling the filters spares a pass over the activations in each direction.
    scaled = (weight * scale.detach().reshape(-1, 1, 1, 1)).to(weight.dtype)
    return _RECTIFIED(_Spec(padding, stride), *_operands(x, scaled, bias.detach()), None)


def _output_shape(x: Tensor, weight: Tensor, padding: int, stride: int) -> tuple[int, ...]:
    height, width = ((x.shape[axis] + 2 * padding - weight.shape[axis]) // stride + 1 for axis in (2, 3))
    return x.shape[0], weight.shape[0], height, width


def _check(x: Tensor, weight: Tensor, padding: int, stride: int, mask: Tensor | None = None, **vectors: Tensor) -> None:
    """cuDNN's fused call checks nothing for itself."""
    if _torch.is_tracing():  # sizes are tensors there, and the plain operators check them
        return
    if x.dim() != 4 or weight.dim() != 4 or x.shape[1] != weight.shape[1]:
        raise RuntimeError(
            f"conv_bias_relu: x is {tuple(x.shape)} and weight {tuple(weight.shape)};"
            " pass [N, C, H, W] and [K, C, R, S]"
        )
    if not (isinstance(padding, int) and isinstance(stride, int) and padding >= 0 and stride >= 1):
        raise ValueError(f"conv_bias_relu: padding is {padding} and stride {stride}; pass one int each, from 0 and 1")
    shape = _output_shape(x, weight, padding, stride)
    if min(shape[2:]) < 1:
        raise RuntimeError(
            f"conv_bias_relu: the filter {tuple(weight.shape[2:])} exceeds the padded image; raise padding {padding}"
        )
    filters = shape[1]
    for name, vector in vectors.items():
        if vector.shape != (filters,) and vector.shape != (1, filters, 1, 1):
            raise RuntimeError(
                f"conv_bias_relu: {name} is {tuple(vector.shape)}; pass [1, {filters}, 1, 1] or [{filters}]"
            )
    if mask is not None and (mask.shape != shape or mask.is_floating_point()):
        raise RuntimeError(f"conv_bias_relu: mask is {mask.dtype} {tuple(mask.shape)}; pass int8 or bool {shape}")
    for name, tensor in {"weight": weight, "mask": mask, **vectors}.items():
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"conv_bias_relu: {name} is on {tensor.device}; move it to {x.device}, where x is")


def _channels_last(tensor: Tensor) -> Tensor:
    if _torch.is_in_torch_func():  # vmap knows no memory format
        return tensor
    return tensor.contiguous(memory_format=torch.channels_last)


def _operands(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if dtype := backend.autocast_dtype(x):
        x, weight = x.to(dtype), weight.to(dtype)
    if weight.dtype != x.dtype or not x.is_floating_point():
        raise RuntimeError(
            f"conv_bias_relu: x is {x.dtype} and weight {weight.dtype}; give them one floating dtype, or use autocast"
        )
    return _channels_last(x), _channels_last(weight), bias.flatten().to(x.dtype).contiguous()


def _why_not(spec: _Spec, *tensors: Tensor | None) -> str | None:
    return "torch.compile fuses it itself" if torch.compiler.is_compiling() else backend.why_not_function(*tensors)


def _portable(spec: _Spec, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    y = functional.conv2d(x, weight, bias, spec.stride, spec.padding)
    return _channels_last((y if mask is None else y * mask).relu())


def _fuses(x: Tensor, weight: Tensor, padding: int, stride: int) -> bool:
    sizes = (x.numel(), weight.numel(), torch.Size(_output_shape(x, weight, padding, stride)).numel())
    return (
        x.is_cuda
        and x.dtype in _FUSED_DTYPES
        and all(0 < size < 2**31 for size in sizes)  # torch splits larger ones in its plain convolution only
        and torch.version.hip is None
        and torch.backends.cudnn.is_acceptable(x)
    )


def _geometry(spec: _Spec) -> tuple[list[int], list[int], list[int]]:
    return [spec.stride] * 2, [spec.padding] * 2, [1, 1]


def _forward(spec: _Spec, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None) -> tuple[Tensor, op.Saved]:
    if _fuses(x, weight, *spec):
        y = torch.cudnn_convolution_relu(x, weight, bias, *_geometry(spec), 1)
    else:
        y = functional.conv2d(x, weight, bias, spec.stride, spec.padding).relu_()
    y = _channels_last(y if mask is None else y.mul_(mask))
    return y, (x, weight, y)


def _backward(spec: _Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> op.Gradients:
    """The result is zero wherever the mask or the ReLU stops the gradient, so this needs no mask."""
    x, weight, y = saved
    passed = torch.ops.aten.threshold_backward(dy, y, 0)
    grads = torch.ops.aten.convolution_backward(
        passed, x, weight, weight.shape[:1], *_geometry(spec), False, [0, 0], 1, wanted[:3]
    )
    return *grads, None


_RECTIFIED = op.Op(
    "ConvBiasReLU",
    portable=_portable,
    forward=_forward,
    backward=_backward,
    portable_backward=_backward,
    why_not=_why_not,
)
