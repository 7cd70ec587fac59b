"""Single passes of FastLayerNorm over a [rows, hidden] matrix, on any device."""

import torch
from torch import Tensor

from apex._ops import norm_passes

# ln_bwd is not told the forward's epsilon, so under `memory_efficient` it only keeps the divisor from being zero.
_LEAST_DIVISOR = 1e-12


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    """Returns z in gamma's dtype, mu and rsigma."""
    return norm_passes.forward(x, [gamma.numel()], gamma.flatten(), beta.flatten(), epsilon, centered=True, mixed=True)


def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mu_: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta_: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns dx, dgamma, dbeta, and the last two again as fp32 partial sums of shape [1, hidden]."""
    if memory_efficient and beta_ is None:
        raise RuntimeError("fast_layer_norm.ln_bwd: memory_efficient=True needs `beta_`, the forward's bias")
    weight = gamma.flatten()
    bias = torch.empty_like(weight) if beta_ is None else beta_.flatten()  # its values matter only from the output
    dx, dgamma, dbeta = norm_passes.backward(
        dz, mu_, rsigma, x_or_z, weight.shape, weight, bias, _LEAST_DIVISOR, True, memory_efficient
    )
    partial_sums = [grad.to(torch.float32, copy=True).unsqueeze(0) for grad in (dgamma, dbeta)]
    return [dx, dgamma.view(gamma.shape), dbeta.view(gamma.shape), *partial_sums]
