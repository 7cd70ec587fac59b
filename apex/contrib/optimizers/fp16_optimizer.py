"""Master weights and loss scaling for the older FusedAdam and FusedSGD, which unscale inside their step."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex.fp16_utils._wrapper import OptimizerWrapper
from apex.fp16_utils.loss_scaler import DynamicLossScaler

_NAME = "FP16_Optimizer"
_DYNAMIC_DEFAULTS = {"init_scale": 2**16, "scale_factor": 2, "scale_window": 1000}
_SCHEDULE_KEYS = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer(OptimizerWrapper, DynamicLossScaler):
    """Gives `init_optimizer` an fp32 master of every parameter, and skips steps whose gradients are not finite.

    `dynamic_loss_args` may hold `init_scale`, `scale_factor` and `scale_window`.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        accepted = inspect.signature(type(init_optimizer).step).parameters
        if "output_params" not in accepted:
            raise TypeError(
                f"{_NAME}: {type(init_optimizer).__name__}.step takes no output_params; wrap the FusedAdam or FusedSGD"
                " of apex.contrib.optimizers, or use apex.fp16_utils.FP16_Optimizer"
            )
        if unknown := set(dynamic_loss_args or ()) - set(_DYNAMIC_DEFAULTS):
            raise ValueError(f"{_NAME}: dynamic_loss_args has {sorted(unknown)}; use {list(_DYNAMIC_DEFAULTS)}")
        given = (dynamic_loss_args or {}) if dynamic_loss_scale else {"init_scale": static_loss_scale}
        super().__init__(**_DYNAMIC_DEFAULTS | given)
        self.optimizer, self.dynamic_loss_scale, self.verbose = init_optimizer, bool(dynamic_loss_scale), verbose
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_groups: list[list[Tensor]] = []
        for group in init_optimizer.param_groups:
            params = group["params"]
            masters = [param.detach().to(torch.float32, copy=True).requires_grad_() for param in params]
            for param, master in zip(params, masters, strict=True):
                if param in init_optimizer.state:
                    init_optimizer.state[master] = init_optimizer.state.pop(param)
            group["params"] = masters
            self.fp16_groups.append(params)
            self.fp32_groups.append(masters)

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        for param in (param for params in self.fp16_groups for param in params):
            param.grad = None if set_grads_to_None or param.grad is None else param.grad.detach().zero_()

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Leaves scaled gradients in the model."""
        super().backward(loss.float(), retain_graph)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs `closure`, which calls `backward`, then updates the weights and the scale."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = [[param.grad for param in params] for params in self.fp16_groups]
        norms = _norms_of(grads)
        overflow = not all(map(math.isfinite, norms))
        if not overflow:
            inner: Any = self.optimizer
            inner.step(grads=grads, output_params=self.fp16_groups, scale=self.cur_scale, grad_norms=norms)
        elif self.verbose:
            print(f"Grad overflow on iteration {self.cur_iter}")
        if self.dynamic_loss_scale:
            self.update_scale(overflow)
        else:
            self.cur_iter += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        keys = ("dynamic_loss_scale", "cur_scale", "cur_iter", *(_SCHEDULE_KEYS if self.dynamic_loss_scale else ()))
        saved = {key: getattr(self, key) for key in keys}
        return saved | {"optimizer_state_dict": self.optimizer.state_dict(), "fp32_groups": self.fp32_groups}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model's own weights are the caller's to load."""
        keys = ("dynamic_loss_scale", "cur_scale", "cur_iter")
        settings = {key: state_dict[key] for key in keys + (_SCHEDULE_KEYS if state_dict[keys[0]] else ())}
        both = state_dict["fp32_groups"], self.fp32_groups
        shapes = [[[tuple(master.shape) for master in masters] for masters in groups] for groups in both]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{_NAME}: the checkpoint's masters have shapes {shapes[0]}, and this optimizer's {shapes[1]};"
                " build it with the same groups"
            )
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        vars(self).update(settings)
        for saved, masters in zip(*both, strict=True):
            for value, master in zip(saved, masters, strict=True):
                master.copy_(value)


@outside_graphs
def _norms_of(groups: list[list[Tensor | None]]) -> list[float]:
    """Each group's gradient norm, read once all are launched."""
    norms = {}
    for number, grads in enumerate(groups):
        if present := [grad for grad in grads if grad is not None]:
            operands = Operands([present], [], lambda row, _: f"{_NAME}: gradient {row} of a group")
            norms[number] = arithmetic.total_norm([arithmetic.norms(operands)])
    return [float(norms.get(number, 0.0)) for number in range(len(groups))]
