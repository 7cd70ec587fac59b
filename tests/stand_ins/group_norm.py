import torch
from torch.nn import functional

import apex._ops.group_norm  # noqa: F401
from tests.stand_ins.operands import check, read, require, stand_in, write


def _problem(x, weight, bias, groups, statistics, partials, *activations):
    """x [samples, groups, channels of a group, pixels], and the weight and bias to broadcast over it."""
    require(x.dim() >= 2 and x.numel() > 0, "an input [samples, channels, ...] that is not empty")
    samples, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, "groups that divide the channels")
    require(partials.dim() == 4 and partials.shape[1] > 0, "a 4-D workspace of at least one slab")
    channels_at = -1 if x.movedim(1, -1).is_contiguous() else 1
    for tensor in (x, *activations):
        require((tensor.shape, tensor.dtype) == (x.shape, x.dtype), "activations of one shape and dtype")
        check(x.numel(), activation=tensor.movedim(1, channels_at))
    check(channels, weight=weight, bias=bias)
    check(samples * groups * 2, torch.float32, statistics=statistics)
    check(samples * partials.shape[1] * channels * 3, torch.float32, partials=partials)
    gain, offset = (
        1 if weight is None else read(weight, groups, -1, 1),
        0 if bias is None else read(bias, groups, -1, 1),
    )
    return read(x, samples, groups, channels // groups, -1), gain, offset


@stand_in
def group_norm_forward(x, weight, bias, groups, silu, eps, statistics, partials, output):
    x, gain, offset = _problem(x, weight, bias, groups, statistics, partials, output)
    variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    z = (x - mean) * rstd * gain + offset
    write(output, functional.silu(z) if silu else z)
    write(statistics, torch.cat([mean, rstd], -1))


@stand_in
def group_norm_backward(
    x, weight, bias, groups, silu, grad_output, statistics, partials, group_means, grad_input, grad_weight, grad_bias
):
    check(x.shape[1], grad_weight=grad_weight, grad_bias=grad_bias)
    check(statistics.numel(), torch.float32, group_means=group_means)
    x, gain, offset = _problem(x, weight, bias, groups, statistics, partials, grad_output, grad_input)
    mean, rstd = read(statistics, -1, groups, 1, 2).split(1, -1)
    unit, dz = (x - mean) * rstd, read(grad_output, *x.shape)
    if silu:
        dz = torch.ops.aten.silu_backward(dz, unit * gain + offset)
    w = dz * gain
    write(grad_input, rstd * (w - w.mean((2, 3), keepdim=True) - unit * (w * unit).mean((2, 3), keepdim=True)))
    write(grad_weight, (dz * unit).sum((0, 3)))
    write(grad_bias, dz.sum((0, 3)))
