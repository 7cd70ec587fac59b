"""Layer-wise adaptive rate control, as a wrapper of any optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._step import holders

# The inner step reads these, and would miss a value that was assigned to the wrapper.
_INNER_ATTRIBUTES = frozenset(("state", "defaults", "max_grad_norm", "grad_scale", "found_inf"))


class LARC(Optimizer):
    """Rescales each gradient by `trust_coefficient * |param| / |grad|`, then steps `optimizer`.

    With `clip`, that rate is a ceiling on the group's learning rate; without, it multiplies it. Weight decay is
    added here, before the rescaling, and so is switched off for the inner step.
    """

    # GradScaler must unscale first: the rates depend on the true gradients.
    _step_supports_amp_scaling = False

    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        for name, value in (("trust_coefficient", trust_coefficient), ("eps", eps)):
            if not value >= 0:
                raise ValueError(f"LARC: {name} is {value!r}; give a number that is not negative")
        holders.refuse("LARC", optimizer, "use DistributedFusedLAMB, which adapts each layer's rate itself")
        # Optimizer.__init__ is left out: groups, state and hooks are all the inner optimizer's.
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INNER_ATTRIBUTES:
            setattr(self.optim, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _INNER_ATTRIBUTES:
            delattr(self.optim, name)
        else:
            super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return repr(self.optim)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._rescale_gradients()
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    @outside_graphs
    def _rescale_gradients(self) -> None:
        checked = [(group, _operands_of(group, number)) for number, group in enumerate(self.param_groups)]
        scale = getattr(self.optim, "grad_scale", None)  # the inner step divides by it
        scale = 1.0 if scale is None else scale.reshape(()) if isinstance(scale, torch.Tensor) else scale
        for group, operands in checked:
            if operands is None:
                continue
            decay = group.get("weight_decay", 0)
            grad_norms, param_norms = arithmetic.norms(operands, 1 / scale), arithmetic.norms(operands, column=1)
            rates = self.trust_coefficient * param_norms / (grad_norms + decay * param_norms + self.eps)
            if self.clip:
                lr = group["lr"]
                rates = (rates / (lr.reshape(()) if isinstance(lr, torch.Tensor) else lr)).clamp_(max=1.0)
            adapts = (param_norms != 0) & (grad_norms != 0)
            arithmetic.axpby(operands, rates.where(adapts, 1.0), (rates * (decay * scale)).where(adapts, 0.0))


def _operands_of(group: dict[str, Any], number: int) -> Operands | None:
    params = [param for param in dict.fromkeys(group["params"]) if param.grad is not None]
    if not params:
        return None
    columns = [[param.grad for param in params], params]
    return Operands(
        columns, [0], lambda row, column: f"LARC: {('gradient', 'parameter')[column]} {row} of group {number}"
    )
