"""Master weights and loss scaling for the older FusedAdam and FusedSGD, which unscale inside their step."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex import _torch
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._step import checkpoints
from apex._step.masters import Watch, check_separate
from apex.fp16_utils._wrapper import OptimizerWrapper, checked_lists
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
        check_separate(_NAME, (param for group in init_optimizer.param_groups for param in group["params"]))
        self._master_of: dict[Tensor, Tensor] = {}
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_groups: list[list[Tensor]] = []
        for group in init_optimizer.param_groups:
            params = group["params"]
            for param in dict.fromkeys(params):
                self._master_of[param] = master = param.detach().to(torch.float32, copy=True).requires_grad_()
                if param in init_optimizer.state:
                    init_optimizer.state[master] = init_optimizer.state.pop(param)
            group["params"] = masters = [self._master_of[param] for param in params]
            self.fp16_groups.append(params)
            self.fp32_groups.append(masters)
        self._watch = Watch()
        self._watch.note(list(self._master_of))

    def refresh_masters(self) -> None:
        """Brings the model's weights into their masters, after a change that torch does not record."""
        self._watch.forget()
        self._follow_weights()

    def _follow_weights(self) -> None:
        self._watch.follow(list(self._master_of), self._master_of.get)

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
            # As the innermost hooks, these also see what the program's own write to the model.
            before = inner.register_step_pre_hook(lambda *_: self._follow_weights())
            after = _torch.register_first_step_post_hook(inner, lambda *_: self._watch.note(list(self._master_of)))
            with before, after:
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
        checkpoints.check_keys(_NAME, state_dict, (*keys, "optimizer_state_dict", "fp32_groups"))
        checkpoints.check_keys(_NAME, state_dict, schedule := _SCHEDULE_KEYS if state_dict[keys[0]] else ())
        settings = {key: state_dict[key] for key in keys + schedule}
        _check_schedule(settings)
        both = checked_lists(state_dict["fp32_groups"], "fp32_groups"), self.fp32_groups
        sizes = [list(map(len, groups)) for groups in both]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{_NAME}: the checkpoint's groups of masters have sizes {sizes[0]}, and this optimizer's {sizes[1]};"
                " build it with the same groups"
            )
        for number, (saved, params) in enumerate(zip(both[0], self.fp16_groups, strict=True)):
            for position, (value, param) in enumerate(zip(saved, params, strict=True)):
                name = f"master of parameter {position} of group {number}"
                checkpoints.check_tensor(_NAME, name, value, param.shape, weight=param)
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        vars(self).update(settings)
        for saved, masters in zip(*both, strict=True):
            for value, master in zip(saved, masters, strict=True):
                master.copy_(value)
        self._watch.forget()  # where a loaded master does not round to its weight, the weight prevails


def _check_schedule(settings: dict[str, Any]) -> None:
    for key in settings.keys() & {"cur_scale", "scale_factor", "scale_window"}:
        checkpoints.checked_positive(_NAME, settings[key], key)
    checkpoints.checked_count(_NAME, settings["cur_iter"], "the checkpoint's cur_iter")
    if (last := settings.get("last_overflow_iter", -1)) != -1:
        checkpoints.checked_count(_NAME, last, "the checkpoint's last_overflow_iter")


@outside_graphs
def _norms_of(groups: list[list[Tensor | None]]) -> list[float]:
    """Each group's gradient norm, read once all are launched."""
    norms = {}
    for number, grads in enumerate(groups):
        if present := [grad for grad in grads if grad is not None]:
            operands = Operands([present], [], lambda row, _: f"{_NAME}: gradient {row} of a group")
            norms[number] = arithmetic.total_norm([arithmetic.norms(operands)])
    return [float(norms.get(number, 0.0)) for number in range(len(groups))]
