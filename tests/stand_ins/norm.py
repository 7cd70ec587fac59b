import torch

import apex._ops.norm_rows  # noqa: F401
from tests.stand_ins.operands import check, read, require, stand_in, write


def _affine(weight, bias, width, offset):
    require(width > 0, "a positive width")
    require(weight is not None or bias is None, "a weight for its bias")
    check(width, weight=weight)
    check(width, torch.float32 if weight is None else weight.dtype, bias=bias)
    gain = torch.ones(width).double() if weight is None else read(weight, -1) + offset
    return gain, 0 if bias is None else read(bias, -1)


@stand_in
def norm_forward(x, addend, weight, bias, y, total, stats, width, eps, centered, offset, row_max=None):
    gain, shift = _affine(weight, bias, width, offset)
    rows = x.numel() // width
    require((addend is None) == (total is None), "`addend` and `sum` together")
    check(rows * width, x=x, addend=addend, y=y)
    check(rows * width, x.dtype, sum=total)
    check((1 + centered) * rows, torch.float32, stats=stats)
    check(rows, torch.float32, row_max=row_max)
    if addend is not None:
        write(total, x.float().flatten() + addend.float().flatten())
    x = read(x if total is None else total, rows, width)
    mean = x.mean(1, keepdim=True) if centered else 0
    rstd = ((x - mean).square().mean(1, keepdim=True) + eps).rsqrt()
    write(y, (x - mean) * rstd * gain + shift)
    write(stats, torch.cat([rstd, mean]) if centered else rstd)
    write(row_max, read(y, rows, width).abs().amax(1))


@stand_in
def norm_backward(
    dy, saved, stats, weight, bias, dsum, dx, daddend, dweight, dbias, workspace, width, eps, centered, from_output,
    offset,
):  # fmt: skip
    gain, shift = _affine(weight, bias, width, offset)
    rows, needs_mean, is_wide = dy.numel() // width, centered and not from_output, saved.dtype == torch.float32
    require(rows > 0, "at least one row")
    check(rows * width, dy=dy, saved=saved, dsum=dsum, dx=dx, daddend=daddend)
    check(2 * rows if needs_mean or stats.numel() == 2 * rows else rows, torch.float32, stats=stats)
    check(width, torch.float32 if weight is None else weight.dtype, dweight=dweight, dbias=dbias)
    check(workspace.numel(), torch.float32, workspace=workspace)
    require(saved.dtype == dy.dtype or (is_wide and not from_output), "`saved` of dy's dtype, or a float32 input")
    require(daddend is None or is_wide, "a float32 `saved` for `daddend`")
    require(dweight is not None or dbias is None, "`dweight` for `dbias`")
    require(workspace.data_ptr() % 16 == 0, "an aligned workspace")
    least = 2 * rows * (width // 1024) + (0 if dweight is None else 2 * width)
    require(workspace.numel() >= least, "more: the workspace is too small")

    dy, saved, stats = read(dy, rows, width), read(saved, rows, width), read(stats, -1, rows, 1)
    if from_output:
        unit = (saved - shift) / gain.abs().clamp(min=max(eps, 1e-38)).copysign(gain)
    else:
        unit = (saved - stats[1] if centered else saved) * stats[0]
    w = dy * gain
    grad = stats[0] * (w - centered * w.mean(1, keepdim=True) - unit * (w * unit).mean(1, keepdim=True))
    for output in (dx, daddend):
        write(output, grad if dsum is None else grad + read(dsum, rows, width))
    write(dweight, (dy * unit).sum(0))
    write(dbias, dy.sum(0))
