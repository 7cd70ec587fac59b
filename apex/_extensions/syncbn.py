"""The passes of `apex.parallel.SyncBatchNorm`, local and without autograd.

Channels are dimension 1, or for the `_c_last` functions the last. Statistics are fp32, or float64 for such an input.
"""

import torch
from torch import Tensor

from apex._ops import batch_norm_passes as passes

__all__ = [
    "batchnorm_backward",
    "batchnorm_backward_c_last",
    "batchnorm_forward",
    "batchnorm_forward_c_last",
    "reduce_bn",
    "reduce_bn_c_last",
    "relu_bw_c_last",
    "welford_mean_var",
    "welford_mean_var_c_last",
    "welford_parallel",
]


def _second(x: Tensor) -> Tensor:
    return passes.channels_second("syncbn", x, channel_last=True)


def _dense(input: Tensor) -> Tensor:
    x = passes.channels_second("syncbn", input, channel_last=False)
    return x.contiguous(memory_format=passes.memory_format(x))


def _like(x: Tensor, name: str, other: Tensor) -> Tensor:
    if other.shape != x.shape or other.device != x.device:
        raise ValueError(
            f"syncbn: {name} has shape {tuple(other.shape)} on {other.device}; it needs the input's, {tuple(x.shape)}"
            f" on {x.device}"
        )
    return other.to(x.dtype).contiguous(memory_format=passes.memory_format(x))


@torch.no_grad()
def welford_mean_var(input: Tensor) -> list[Tensor]:
    """The mean and the biased variance."""
    x = _dense(input)
    passes.vectors("syncbn", x)
    return list(passes.moments(x))


@torch.no_grad()
def welford_parallel(
    mean_feature_nodes: Tensor, var_biased_feature_nodes: Tensor, numel: Tensor, eps: float
) -> list[Tensor]:
    """Pools [W, C] moments of [W] values each: the mean, the unbiased variance, 1 / sqrt(biased variance + eps)."""
    means, variances = mean_feature_nodes, var_biased_feature_nodes
    if means.dim() != 2 or variances.shape != means.shape or numel.numel() != len(means):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (means, variances, numel))
        raise ValueError(f"syncbn: welford_parallel got the shapes {shapes}; pass [W, C], [W, C] and [W]")
    dtype = passes.statistics_dtype(means)
    return list(passes.pool(means.to(dtype), variances.to(dtype), numel.flatten().to(means.device, dtype), eps))


@torch.no_grad()
def batchnorm_forward(
    input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None
) -> Tensor:
    x = _dense(input)
    return passes.normalize(x, *passes.vectors("syncbn", x, mean=mean, inv_std=inv_std, weight=weight, shift=shift))


@torch.no_grad()
def reduce_bn(grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> list[Tensor]:
    """Σ dy, Σ dy · (x − mean), and the gradients of the weight and the shift, which are empty without a weight."""
    x = _dense(input)
    mean, inv_std, wide_weight = passes.vectors("syncbn", x, mean=mean, inv_std=inv_std, weight=weight)
    dy = _like(x, "grad_output", grad_output)
    if passes.memory_format(x) == torch.contiguous_format:  # torch's kernel would round partial sums to 16 bits
        x, dy = x.to(mean.dtype), dy.to(mean.dtype)
    sum_dy, sum_dy_xmu = passes.gradient_sums(dy, x, mean, inv_std, wide_weight)
    if weight is None:
        return [sum_dy, sum_dy_xmu, mean.new_empty(0), mean.new_empty(0)]
    return [sum_dy, sum_dy_xmu, (sum_dy_xmu * inv_std).to(weight.dtype), sum_dy.to(weight.dtype, copy=True)]


@torch.no_grad()
def batchnorm_backward(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    """The input's gradient, from `reduce_bn`'s sums added over ranks, and each rank's `count` of values."""
    x = _dense(input)
    mean, inv_std, weight, sum_dy, sum_dy_xmu = passes.vectors(
        "syncbn", x, mean=mean, inv_std=inv_std, weight=weight, sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu
    )
    counts = count.flatten().to(x.device, torch.int32).contiguous()
    dy = _like(x, "grad_output", grad_output)
    return passes.input_gradient(dy, x, mean, inv_std, weight, sum_dy, sum_dy_xmu, counts)


def welford_mean_var_c_last(input: Tensor) -> list[Tensor]:
    return welford_mean_var(_second(input))


@torch.no_grad()
def batchnorm_forward_c_last(
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    fuse_relu: bool,
) -> Tensor:
    """Adds z, and then applies ReLU if asked."""
    y = passes.shaped_like(batchnorm_forward(_second(input), mean, inv_std, weight, shift), input, channel_last=True)
    if z is not None:
        y += _like(input, "z", z)
    return y.relu_() if fuse_relu else y


def reduce_bn_c_last(
    grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> list[Tensor]:
    return reduce_bn(_second(grad_output), _second(input), mean, inv_std, weight)


def batchnorm_backward_c_last(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    grad = batchnorm_backward(_second(grad_output), _second(input), mean, inv_std, weight, sum_dy, sum_dy_xmu, count)
    return passes.shaped_like(grad, input, channel_last=True)


@torch.no_grad()
def relu_bw_c_last(
    grad_output: Tensor,
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    """`grad_output` where the forward's result was above zero, and zero elsewhere."""
    y = batchnorm_forward_c_last(input, z, mean, inv_std, weight, shift, False)
    return _like(input, "grad_output", grad_output).where(y > 0, 0)
