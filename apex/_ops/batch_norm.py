"""Batch norm in training mode over the joined batches of a process group: one message forward, and one backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops import backend, collectives, op
from apex._ops import batch_norm_passes as passes

# An empty rank's count. It is zero for every purpose, but spares torch's pooling kernel 0 / 0 when it comes first.
_NEARLY_NONE = 1e-30


class Spec(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    group: Any
    #: Whether the weight's and bias's gradients are the group's mean, and not this rank's own.
    averages_grads: bool = False


def synchronized(x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Spec) -> Tensor:
    """Normalises x [N, C, ...] and updates the running statistics. All vectors come from `passes.vectors`."""
    apply = torch.compiler.disable(_apply) if torch.compiler.is_compiling() else _apply
    return apply(spec, x.contiguous(memory_format=passes.memory_format(x)), weight, bias)


def _apply(*args: Any) -> Tensor:
    return BATCH_NORM(*args)


def _forward(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, op.Saved]:
    mean, inv_std, counts = _pooled_statistics(x, spec)
    return passes.normalize(x, mean, inv_std, weight, bias), (x, weight, bias, mean, inv_std, counts.to(torch.int32))


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> op.Gradients:
    x, weight, bias, mean, inv_std, counts = saved
    if torch.is_grad_enabled():
        return _differentiable_gradients(dy, x, weight, bias, counts.sum(), spec)
    dy = dy.contiguous(memory_format=passes.memory_format(x))
    sum_dy, sum_dy_xmu = passes.gradient_sums(dy, x, mean, inv_std, weight)
    totals = torch.stack([sum_dy, sum_dy_xmu])
    dist.all_reduce(totals, group=spec.group)
    total_dy, total_dy_xmu = totals.unbind()
    if spec.averages_grads:
        sum_dy, sum_dy_xmu = total_dy / len(counts), total_dy_xmu / len(counts)
    wants_x, wants_weight, wants_bias = wanted
    return (
        passes.input_gradient(dy, x, mean, inv_std, weight, total_dy, total_dy_xmu, counts) if wants_x else None,
        sum_dy_xmu * inv_std if wants_weight else None,
        sum_dy if wants_bias else None,
    )


BATCH_NORM = op.Op(
    "SyncBatchNorm",
    portable=None,
    forward=_forward,
    backward=_backward,
    portable_backward=_backward,
    why_not=op.why_not_function,
)


def _pooled_statistics(x: Tensor, spec: Spec) -> tuple[Tensor, Tensor, Tensor]:
    """The group's mean and inverse deviation, and each rank's number of values per channel."""
    running_mean, running_var, momentum, eps, group, _ = spec
    channels, count = x.shape[1], x.shape[0] * math.prod(x.shape[2:])
    mean, variance = passes.moments(x)
    rows = _gather_rows(torch.cat([mean, variance, mean.new_full((1,), count or _NEARLY_NONE)]), group)
    means, variances, counts = rows[:, :channels], rows[:, channels:-1], rows[:, -1]
    # Only a rank with so few values need wait for the device to learn the total.
    if count < 2 and (total := round(counts.sum().item())) < 2:
        if total:
            raise ValueError("Batch norm has 1 value per channel on all ranks together; training needs a larger batch")
        return mean, variance, counts
    if backend.is_on_gpu(x):
        # One launch. The first argument gives only the dtype.
        mean, inv_std = torch.batch_norm_gather_stats_with_counts(
            means, means, (variances + eps).rsqrt_(), running_mean, running_var, momentum, eps, counts
        )
        return mean, inv_std, counts
    mean, unbiased, inv_std = passes.pool(means, variances, counts, eps)
    for running, latest in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            running.lerp_(latest, momentum)
    return mean, inv_std, counts


def _gather_rows(row: Tensor, group: Any) -> Tensor:
    rows = row.new_empty(dist.get_world_size(group) * len(row))
    collectives.all_gather(rows, row, group)
    return rows.view(-1, len(row))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(grad, ctx.group), None


def _differentiable_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, total: Tensor, spec: Spec
) -> list[Tensor | None]:
    """For `create_graph`: repeats forward in operators that autograd can follow across ranks."""

    def mean_of(values: Tensor) -> Tensor:
        return _SumOverRanks.apply(passes.channel_sums(values), spec.group) / total.clamp(min=1)

    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        wide = x.to(passes.statistics_dtype(x))
        mean = mean_of(wide)
        variance = mean_of((wide - passes.per_channel(mean, x)).square())
        return passes.portable_normalize(x, mean, (variance + spec.eps).rsqrt(), weight, bias)

    grad_x, *grads = backend.portable_gradients(forward, (x, weight, bias), dy)
    if spec.averages_grads:
        ranks = dist.get_world_size(spec.group)
        grads = [None if grad is None else _SumOverRanks.apply(grad, spec.group) / ranks for grad in grads]
    return [grad_x, *grads]
