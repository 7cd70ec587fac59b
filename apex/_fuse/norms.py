"""The norms' fused forwards. Each returns the dtype that the module's own would, unless `guards.feeds_gemms`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._fuse import guards
from apex._ops import backend, norm
from apex._ops import group_norm as group_norm_op

# Autocast runs rms_norm in fp32 only from some version of torch on.
_AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
_FP32_EPS = torch.finfo(torch.float32).eps

# TorchScript skips what is under `not is_scripting()` only if that is a test of its own.
# ruff: noqa: SIM102


def layer_norm(self: nn.LayerNorm, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        weight, bias = self.weight, self.bias
        if guards.on_kernel(input, weight, bias):
            dtype = torch.float32 if guards.autocast_dtype(input) else input.dtype
            return _normalize(self, input, weight, bias, self.normalized_shape, self.eps, True, dtype)
    return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def rms_norm(self: nn.RMSNorm, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        if guards.on_kernel(x, self.weight):
            dtype = torch.float32 if _AUTOCAST_WIDENS_RMS_NORM and guards.autocast_dtype(x) else x.dtype
            eps = _FP32_EPS if self.eps is None else self.eps
            return _normalize(self, x, self.weight, None, self.normalized_shape, eps, False, dtype)
    return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


def group_norm(self: nn.GroupNorm, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        if guards.on_kernel(input, self.weight, self.bias) and _fits_groups(self, input):
            x = input.float() if guards.autocast_dtype(input) else input
            return group_norm_op.group_norm(x, self.num_groups, self.weight, self.bias, self.eps, False)
    return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def make_llama_forward(original: Any) -> Callable[..., Tensor]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if not guards.on_kernel(hidden_states, weight):
            return original.forward(self, hidden_states)
        dtype = torch.promote_types(hidden_states.dtype, weight.dtype)
        return _normalize(self, hidden_states, weight, None, weight.shape, self.variance_epsilon, False, dtype)

    return forward


def _fits_groups(module: nn.GroupNorm, x: Tensor) -> bool:
    """If not, torch has its own answer or error."""
    return x.dim() >= 2 and x.shape[1] == module.num_channels and x.numel() > module.num_groups


def _normalize(
    module: nn.Module, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float,
    centered: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if guards.feeds_gemms(module):
        dtype = guards.autocast_dtype(x) or dtype
    spec = norm.Spec(norm.checked_shape(x, shape, weight, bias), eps, centered, x.dtype, dtype, backend.on_kernel(x))
    return norm.NORM.apply(spec, x, weight, bias)
