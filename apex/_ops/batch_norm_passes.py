"""The passes of a batch norm whose statistics are pooled between them, without autograd.

x is [N, C, ...], and every vector is a contiguous [C] in `statistics_dtype(x)`. CUDA tensors run on torch's own
batch-norm kernels, which check no sizes, so callers go through `vectors` first.
"""

import torch
from torch import Tensor

from apex._ops import backend


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def vectors(owner: str, x: Tensor, **named: Tensor | None) -> list:
    """Checks x and its per-channel vectors, and returns them as the passes take them."""
    if not x.is_floating_point():
        raise TypeError(f"{owner}: the input is {x.dtype}; pass a floating tensor")
    dtype, shape, device = statistics_dtype(x), x.shape[1:2], x.device
    for name, vector in named.items():
        if vector is not None and (vector.shape != shape or vector.device != device):
            raise ValueError(
                f"{owner}: the input has {shape[0]} channels on {device}, and {name} has shape {tuple(vector.shape)}"
                f" on {vector.device}; make them agree"
            )
    return [v if v is None or (v.dtype == dtype and v.is_contiguous()) else _as(v, dtype) for v in named.values()]


def _as(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return vector.to(dtype).contiguous()


def channels_second(owner: str, x: Tensor, channel_last: bool) -> Tensor:
    """[N, C, ...], as a view that torch's channels-last kernels take if x is a contiguous [N, ..., C]."""
    if x.dim() < 2:
        raise ValueError(f"{owner}: the input has shape {tuple(x.shape)}; it needs a batch and a channel dimension")
    if not channel_last:
        return x
    return x.movedim(-1, 1) if x.dim() in (4, 5) else x.flatten(0, -2)


def shaped_like(y: Tensor, original: Tensor, channel_last: bool) -> Tensor:
    """Undoes `channels_second`."""
    if not channel_last:
        return y
    return y.movedim(1, -1) if original.dim() in (4, 5) else y.reshape(original.shape)


def memory_format(x: Tensor) -> torch.memory_format:
    """The format nearest to x's own that the kernels take."""
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def _on_gpu(x: Tensor) -> bool:
    return backend.is_on_gpu(x) and x.numel() > 0


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance; zeros for an empty batch."""
    if x.is_cuda and x.numel() > 0:  # on a CPU its results would have x's dtype
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    wide = x.to(statistics_dtype(x))
    if x.numel() == 0:
        return channel_sums(wide), channel_sums(wide)
    variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
    return mean, variance


def pool(means: Tensor, variances: Tensor, counts: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """From [W, C] moments of [W] values each: the mean, the unbiased variance and 1 / sqrt(biased variance + eps)."""
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return mean, variance * (total / (total - 1)), (variance + eps).rsqrt()


def normalize(x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if _on_gpu(x):
        return torch.batch_norm_elemt(x, weight, bias, mean, inv_std, 0.0)
    return portable_normalize(x, mean, inv_std, weight, bias)


def portable_normalize(x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = (x - per_channel(mean, x)) * per_channel(inv_std if weight is None else inv_std * weight, x)
    return (y if bias is None else y + per_channel(bias, x)).to(x.dtype)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Σ dy, and Σ dy · (x − mean)."""
    if _on_gpu(x):
        return torch.batch_norm_backward_reduce(dy, x, mean, inv_std, weight, True, False, False)[:2]
    wide = dy.to(mean.dtype)
    return channel_sums(wide), channel_sums(wide * (x - per_channel(mean, x)))


def input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    """From the sums over all ranks, and their contiguous int32 `counts`."""
    if _on_gpu(x):
        return torch.batch_norm_backward_elemt(dy, x, mean, inv_std, weight, sum_dy, sum_dy_xmu, counts)
    total = counts.sum()
    slope = per_channel(inv_std.square() * sum_dy_xmu / total, x)
    centred = dy - per_channel(sum_dy / total, x) - (x - per_channel(mean, x)) * slope
    return (centred * per_channel(inv_std if weight is None else inv_std * weight, x)).to(x.dtype)
