"""GroupNorm with an optional SiLU. The formulas are in csrc/group_norm/group_norm.h."""

from typing import Any

import torch
from torch import Tensor

from apex._ops import backend

_PROBLEM = "Tensor input, Tensor? weight, Tensor? bias, int groups, bool silu"
_library = torch.library.Library("apex", "FRAGMENT")
_library.define(
    f"group_norm_forward({_PROBLEM}, float eps, Tensor(a!) statistics, Tensor(b!) partials, Tensor(c!) output) -> ()"
)
_library.define(
    f"group_norm_backward({_PROBLEM}, Tensor grad_output, Tensor statistics, Tensor(a!) partials,"
    " Tensor(b!) group_means, Tensor(c!) grad_input, Tensor(d!)? grad_weight, Tensor(e!)? grad_bias) -> ()"
)
_library.impl("group_norm_forward", lambda *args: None, "Meta")
_library.impl("group_norm_backward", lambda *args: None, "Meta")

_PIXELS_PER_SLAB = 64  # bounds the workspace at a tenth of a large 16-bit input
_FLOATS_PER_PARTIAL = 3


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """Normalises x [N, C, ...]. The result has x's dtype, and is channels-last if x's channels are adjacent."""
    if not backend.on_kernel(x, weight, bias) or x.numel() == 0:
        return portable(x, groups, weight, bias, eps, silu)
    return _GroupNorm.apply(x, groups, weight, bias, eps, silu)


def portable(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """`group_norm` in torch's operators, for TorchScript too."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    y = x.to(dtype).contiguous()  # torch's channels-last CPU kernel takes the variance as a difference of large sums
    if torch.jit.is_tracing() or y.numel() > 0:  # newer versions of torch refuse an image without pixels
        y = torch.group_norm(y, groups, None, None, eps)
    per_channel = [-1] + [1] * (x.dim() - 2)
    if weight is not None:
        y = y * weight.to(dtype).reshape(per_channel)
    if bias is not None:
        y = y + bias.to(dtype).reshape(per_channel)
    if silu:
        y = torch.nn.functional.silu(y)
    return _dense(y.to(x.dtype), _is_channels_last(x))


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return x.contiguous()
    last = x.dim() - 1
    moved = x.permute([0] + list(range(2, last + 1)) + [1])  # noqa: RUF005 (TorchScript cannot unpack)
    return moved.contiguous().permute([0, last] + list(range(1, last)))  # noqa: RUF005


def _contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _new_partials(x: Tensor) -> Tensor:
    samples, channels = x.shape[:2]
    slabs = (x.numel() // (samples * channels) + _PIXELS_PER_SLAB - 1) // _PIXELS_PER_SLAB
    return x.new_empty(samples, slabs, channels, _FLOATS_PER_PARTIAL, dtype=torch.float32)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool
    ) -> Tensor:
        ctx.channels_last = _is_channels_last(x)
        dense = _dense(x, ctx.channels_last)
        output = torch.empty_like(dense)
        statistics = x.new_empty(x.shape[0], groups, 2, dtype=torch.float32)
        torch.ops.apex.group_norm_forward.default(
            dense, _contiguous(weight), _contiguous(bias), groups, silu, eps, statistics, _new_partials(x), output
        )
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.groups, ctx.eps, ctx.silu = groups, eps, silu
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, bias, statistics = ctx.saved_tensors
        if not backend.backward_on_kernel(grad_output):
            grad_x, grad_weight, grad_bias = backend.portable_gradients(
                lambda x, weight, bias: portable(x, ctx.groups, weight, bias, ctx.eps, ctx.silu),
                (x, weight, bias),
                grad_output,
            )
            return grad_x, None, grad_weight, grad_bias, None, None

        dense = _dense(x, ctx.channels_last)
        grad_x = torch.empty_like(dense)
        grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[2] else None
        grad_bias = bias.new_empty(bias.shape) if ctx.needs_input_grad[3] else None
        torch.ops.apex.group_norm_backward.default(
            dense,
            _contiguous(weight),
            _contiguous(bias),
            ctx.groups,
            ctx.silu,
            _dense(grad_output, ctx.channels_last),
            statistics,
            _new_partials(x),
            torch.empty_like(statistics),
            grad_x,
            grad_weight,
            grad_bias,
        )
        return grad_x, None, grad_weight, grad_bias, None, None
