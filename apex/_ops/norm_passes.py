"""A norm's single passes with every argument checked, for the extension modules, whose callers run autograd."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops import backend, norm, norm_rows


@torch.no_grad()
def forward(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    mixed: bool = False,
) -> list[Tensor]:
    """Returns y, the means if centered, and rstd."""
    shape = norm.checked_shape(x, normalized_shape, weight, bias)
    dtype = norm.result_dtype(x.dtype, weight, mixed)
    spec = norm_rows.Spec(shape, eps, centered, x.dtype, dtype, backend.on_kernel(x, weight, bias))
    y, _, stats = norm_rows.forward(spec, x, None, weight, bias)
    return [y, *reversed(stats.unbind())]


def _checked_statistic(name: str, statistic: Tensor | None, saved: Tensor, shape: Sequence[int]) -> Tensor:
    rows = math.prod(saved.shape[: -len(shape)])
    if statistic is None or statistic.numel() != rows:
        found = None if statistic is None else tuple(statistic.shape)
        raise RuntimeError(
            f"apex: a tensor of shape {tuple(saved.shape)} needs the forward's {name}, of shape {(rows,)}, not {found}"
        )
    return statistic.to(torch.promote_types(saved.dtype, torch.float32)).reshape(1, rows).contiguous()


@torch.no_grad()
def backward(
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    saved: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    from_output: bool,
) -> list[Tensor]:
    """Returns dx, then the gradient of each parameter given."""
    shape = norm.checked_shape(saved, normalized_shape, weight, bias)
    if dy.shape != saved.shape:
        raise RuntimeError(f"apex: the gradient's shape {tuple(dy.shape)} must equal the input's {tuple(saved.shape)}")
    stats = _checked_statistic("inverse deviation", rstd, saved, shape)
    if centered and not from_output:
        stats = torch.cat([stats, _checked_statistic("mean", mean, saved, shape)])
    dtype = norm.result_dtype(saved.dtype, None, False)
    kernel = backend.on_kernel(saved, dy, stats, weight, bias)
    spec = norm_rows.Spec(shape, eps, centered, dtype, dy.dtype, kernel, None, bool(from_output))
    results = norm_rows.backward(spec, dy, saved, stats, weight, bias, True)
    return [result for result in results if result is not None]
