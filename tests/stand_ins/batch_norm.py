"""torch's own batch-norm passes, which exist only for CUDA and check no sizes."""

import torch

from apex._ops import backend
from apex._ops.batch_norm_passes import channel_sums, memory_format, per_channel
from tests.stand_ins.operands import check, read, require

_library = torch.library.Library("aten", "IMPL")


def _stand_in(function):
    _library.impl(function.__name__, function, "CPU")


def _vectors(x, *vectors):
    require(backend.is_on_gpu(x) and x.numel() > 0, "a GPU's tensor that is not empty")
    for vector in vectors:
        check(x.shape[1], torch.promote_types(x.dtype, torch.float32), vector=vector)
    return [None if vector is None else per_channel(read(vector), x) for vector in vectors]


def _like(x, values):
    return values.to(x.dtype).contiguous(memory_format=memory_format(x))


@_stand_in
def batch_norm_gather_stats_with_counts(x, means, inv_stds, running_mean, running_var, momentum, eps, counts):
    _vectors(means, running_mean, running_var)
    total = counts.double().sum()
    shares = (counts / total.view(1))[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (read(inv_stds) ** -2 - eps + (means - mean) ** 2)).sum(0)
    for running, latest in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(latest.to(running), momentum)
    return mean.to(x), (variance + eps).rsqrt().to(x)


@_stand_in
def batch_norm_elemt(x, weight, bias, mean, inv_std, eps):
    weight, bias, mean, inv_std = _vectors(x, weight, bias, mean, inv_std)
    return _like(x, (x - mean) * inv_std * (1 if weight is None else weight) + (0 if bias is None else bias))


@_stand_in
def batch_norm_backward_reduce(dy, x, mean, inv_std, weight, *wanted):
    require(wanted == (True, False, False), "to be asked for the sums alone")
    centered = x - _vectors(x, mean, inv_std, weight)[0]
    return channel_sums(read(dy)).to(mean), channel_sums(dy * centered).to(mean), mean.new_empty(0), mean.new_empty(0)


@_stand_in
def batch_norm_backward_elemt(dy, x, *rest):
    *vectors, counts = rest
    check(counts.numel(), torch.int32, counts=counts)
    mean, inv_std, weight, sum_dy, sum_dy_xmu = _vectors(x, *vectors)
    grad = dy - (sum_dy + (x - mean) * inv_std**2 * sum_dy_xmu) / counts.sum()
    return _like(x, grad * inv_std * (1 if weight is None else weight))
