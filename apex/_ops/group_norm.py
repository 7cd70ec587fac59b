"""GroupNorm with an optional SiLU. The formulas are in csrc/group_norm/group_norm.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, op
from apex._ops.backend import contiguous

_PROBLEM = "Tensor input, Tensor? weight, Tensor? bias, int groups, bool silu"
_forward_kernel = op.kernel(
    f"group_norm_forward({_PROBLEM}, float eps, Tensor(a!) statistics, Tensor(b!) partials, Tensor(c!) output) -> ()"
)
_backward_kernel = op.kernel(
    f"group_norm_backward({_PROBLEM}, Tensor grad_output, Tensor statistics, Tensor(a!) partials,"
    " Tensor(b!) group_means, Tensor(c!) grad_input, Tensor(d!)? grad_weight, Tensor(e!)? grad_bias) -> ()"
)

_PIXELS_PER_SLAB = 64  # bounds the workspace at a tenth of a large 16-bit input
_FLOATS_PER_PARTIAL = 3


class Spec(NamedTuple):
    groups: int
    silu: bool
    eps: float
    channels_last: bool  # a hook on saved tensors may lay x out anew


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """Normalises x [N, C, ...]. The result has x's dtype, and is channels-last if x's channels are adjacent."""
    return GROUP_NORM(Spec(groups, silu, eps, _is_channels_last(x)), x, weight, bias)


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


def _new_partials(x: Tensor) -> Tensor:
    samples, channels = x.shape[:2]
    slabs = (x.numel() // (samples * channels) + _PIXELS_PER_SLAB - 1) // _PIXELS_PER_SLAB
    return x.new_empty(samples, slabs, channels, _FLOATS_PER_PARTIAL, dtype=torch.float32)


def _why_not(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> str | None:
    return backend.why_not_kernels(x, weight, bias) or ("the input is empty" if x.numel() == 0 else None)


def _portable_norm(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return portable(x, spec.groups, weight, bias, spec.eps, spec.silu)


def _forward(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, op.Saved]:
    groups, silu, eps, channels_last = spec
    dense = _dense(x, channels_last)
    output = torch.empty_like(dense)
    statistics = x.new_empty(x.shape[0], groups, 2, dtype=torch.float32)
    problem = (dense, contiguous(weight), contiguous(bias), groups, silu)
    _forward_kernel(*problem, eps, statistics, _new_partials(x), output)
    return output, (x, weight, bias, statistics)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    (groups, silu, _, channels_last), (x, weight, bias, statistics) = spec, saved
    dense = _dense(x, channels_last)
    grads = (
        torch.empty_like(dense),
        backend.new_contiguous(weight) if wanted[1] else None,
        backend.new_contiguous(bias) if wanted[2] else None,
    )
    problem = (dense, contiguous(weight), contiguous(bias), groups, silu)
    workspaces = (_new_partials(x), torch.empty_like(statistics))
    _backward_kernel(*problem, _dense(grad, channels_last), statistics, *workspaces, *grads)
    return grads


GROUP_NORM = op.Op("GroupNorm", portable=_portable_norm, forward=_forward, backward=_backward, why_not=_why_not)
