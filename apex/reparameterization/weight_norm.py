"""Weight normalisation: w = g·v/‖v‖."""

import torch
from torch import Tensor, nn

from apex.reparameterization.reparameterization import Reparameterization


def _norm(v: Tensor, dim: int | None) -> Tensor:
    """Over every dimension but `dim`, in at least fp32."""
    dtype = torch.promote_types(v.dtype, torch.float32)
    if dim is None:
        return torch.linalg.vector_norm(v, dtype=dtype)
    others = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    return torch.linalg.vector_norm(v, dim=others, keepdim=True, dtype=dtype)


class WeightNorm(Reparameterization):
    """Splits a weight into its length `name_g` and its direction `name_v`."""

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        owner, leaf = self.get_module_and_name(self.module if module is None else module, name or self.name)
        g, v = getattr(owner, f"{leaf}_g"), getattr(owner, f"{leaf}_v")
        return (v * (g / _norm(v, self.dim))).to(v.dtype)

    def reparameterize(self, name: str, weight: Tensor, dim: int | None) -> tuple[list[str], list[nn.Parameter]]:
        if dim is not None and not -weight.dim() <= dim < weight.dim():
            raise ValueError(
                f"WeightNorm: {name!r} of shape {tuple(weight.shape)} has no dim {dim}; choose one or None"
            )
        v = weight.detach().clone()
        parts = (_norm(v, dim).to(v.dtype), v)
        return [f"{name}_g", f"{name}_v"], [nn.Parameter(part, weight.requires_grad) for part in parts]
