"""GroupNorm fused with SiLU, for channels-last images above all."""

import torch
from torch import Tensor

from apex._ops.group_norm import group_norm, portable


class GroupNorm(torch.nn.Module):
    """``torch.nn.GroupNorm``, followed by SiLU if ``act`` is "silu" or "swish".

    The input is [N, C, ...]. The output keeps its dtype and memory format, whatever the parameters' dtype, and under
    autocast too.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups != 0:
            raise ValueError(f"GroupNorm: num_groups ({num_groups}) must divide num_channels ({num_channels})")
        if act is not None and (not isinstance(act, str) or act.lower() not in ("", "silu", "swish")):
            raise ValueError(f'GroupNorm: act is {act!r}; use "silu", "swish" or None')
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.act = act if act is None else act.lower()
        if affine:
            self.weight = torch.nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype))
            self.bias = torch.nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype))
        else:
            self.register_parameter("weight", None)
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.affine:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        silu = False if self.act is None else self.act != ""  # in a form that TorchScript accepts
        if torch.jit.is_scripting():
            return portable(input, self.num_groups, self.weight, self.bias, self.eps, silu)
        if not torch.jit.is_tracing():
            self._check(input)
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, silu)

    def _check(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_channels or not input.is_floating_point():
            raise RuntimeError(
                f"GroupNorm takes a floating input [N, {self.num_channels}, ...], not {input.dtype} "
                f"{list(input.shape)}; channels are dimension 1 in every memory format"
            )
        for name, parameter in (("weight", self.weight), ("bias", self.bias)):
            if parameter is not None and (parameter.shape != (self.num_channels,) or parameter.device != input.device):
                raise RuntimeError(
                    f"GroupNorm: {name} is {list(parameter.shape)} on {parameter.device}, but the input "
                    f"{list(input.shape)} needs [{self.num_channels}] on {input.device}"
                )

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, act={self.act!r}"
