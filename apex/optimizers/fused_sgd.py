"""Stochastic gradient descent with momentum."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import contains
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from apex._ops.multi_tensor import rules, update_functions
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, update
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode
from apex._step.request import Request
from apex._step.state import State, pooled
from apex.optimizers._base import FusedOptimizer, Job

_BUFFER = "momentum_buffer"
# A buffer's first gradient is not damped. Only the device knows whether a step was skipped, so this flag is there.
_IS_NEW = "momentum_is_new"


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`. The keyword-only arguments are FusedAdam's.

    Args:
        wd_after_momentum: adds weight decay to the step instead of the gradient.
        materialize_master_grads: a hint for apex.amp that changes no result.
        set_grad_none: False makes `zero_grad()` zero the gradients instead of dropping them.
    """

    _moment_widths = MappingProxyType({_BUFFER: False})
    _pickled_attributes = (
        *FusedOptimizer._pickled_attributes,
        *("wd_after_momentum", "materialize_master_grads", "most_recent_scale", "scale_set_by_backward"),
    )
    _has_count = False
    _always_saves_moments = False  # momentum may have been zero, or the first step skipped
    _torchs_setting = "dampening"
    _set_grad_none_default = False

    multi_tensor_sgd = staticmethod(update_functions.multi_tensor_sgd)

    def __init__(
        self,
        params: Params,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
        *,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
    ) -> None:
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads
        #: The next step divides the gradients by this.
        self.most_recent_scale = 1.0
        self.scale_set_by_backward = False
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, set_grad_none, max_grad_norm, capturable, master_weights, bf16_mode, seed)

    def get_momentums(self, params: Iterable[Tensor]) -> tuple[list[Tensor], bool]:
        """The momentum buffers of `params`, made if need be, and whether the last one's is new."""
        group_of = {param: group for group in self.param_groups for param in group["params"]}
        buffers, is_new = [], True
        for param in params:
            state = self.state[param]
            if is_new := state.get(_BUFFER) is None:
                self._create_state({**group_of.get(param, self.defaults), "momentum": 1}, param, state)
                if not self._has_fused_step:  # a step of its own would never clear the flag
                    state.pop(_IS_NEW, None)
            buffers.append(state[_BUFFER])
        return buffers, is_new

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        if isinstance(group["lr"], type(required)):
            raise ValueError(f"{owner}: a parameter group has no lr; give one in the group or to the constructor")
        super()._check_settings(owner, group, at_step)
        if group["nesterov"] and not at_step and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError(
                f"{owner}: nesterov came with momentum={group['momentum']} and dampening={group['dampening']};"
                " it needs momentum above 0 and no dampening"
            )

    def _moment_keys(self, group: Group) -> Sequence[str]:
        return [_BUFFER] if group["momentum"] else []

    def _create_state(self, group: Group, param: Tensor, state: State) -> None:
        is_new = state.get(_BUFFER) is None
        super()._create_state(group, param, state)
        if is_new and group["dampening"]:  # undamped, a buffer of zeros gives the same result
            state[_IS_NEW] = torch.ones((), device=param.device)

    def _gradient_factor(self) -> float:
        return 1 / self.most_recent_scale

    def _fused_step(self, request: Request) -> None:
        super()._fused_step(request)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False

    def _apply_rule(self, job: Job, step: Step) -> None:
        group, states, device = job.group, job.states, job.operands.device
        is_new: Scalar = not group["momentum"]
        if group["momentum"] and any(map(contains, states, repeat(_IS_NEW))):
            for state in states:
                if _IS_NEW not in state:
                    state[_IS_NEW] = torch.zeros((), device=device)
            is_new = pooled("FusedSGD", states, _IS_NEW, device)
        decays = rules.decay(group["weight_decay"], self.wd_after_momentum)
        rule = rules.Sgd(*decays, group["momentum"], 1 - group["dampening"], bool(group["nesterov"]), is_new)
        update(job.operands, rule, step)
        if isinstance(is_new, Tensor) and isinstance(step.skip, Tensor):
            is_new.masked_fill_(step.skip.to(device) == 0, 0)
        elif isinstance(is_new, Tensor):
            for state in states:
                del state[_IS_NEW]

    def _export_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        for state in states:
            if state.pop(_IS_NEW, False):
                del state[_BUFFER]
