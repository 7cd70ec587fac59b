"""The fused forwards of GPT-2's GELU and of the Llama family's feed-forward block."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from apex._fuse import guards
from apex.functional import gated_activation

_SILUS = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def gelu(self: nn.Module, input: Tensor) -> Tensor:
    """One of torch's operators in place of eight, of which autocast runs `pow`, and so the last, in fp32."""
    if isinstance(input, Tensor) and guards.autocast_dtype(input) and not guards.feeds_gemms(self):
        input = input.float()
    return functional.gelu(input, approximate="tanh")


def swiglu_obstacle(module: Any) -> str | None:
    activation = module.act_fn
    if guards.name_of(type(activation)) not in _SILUS:
        return f"its activation is {type(activation).__name__}, not SiLU"
    reason = guards.why_it_must_run(activation)
    return reason and f"act_fn {reason}"


def make_swiglu_forward(original: Any) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not guards.on_kernel(x) or swiglu_obstacle(self):
            return original.forward(self, x)
        return self.down_proj(gated_activation(self.gate_proj(x), self.up_proj(x)))

    return forward
