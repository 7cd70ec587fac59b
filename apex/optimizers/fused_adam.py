"""Adam and AdamW."""

import warnings
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import rules, update_functions
from apex._ops.multi_tensor.update import Step, update
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode, check_moment_dtype
from apex._step.state import State
from apex.optimizers._base import FusedOptimizer, Job
from apex.optimizers._upstream import refuse_amsgrad


class FusedAdam(FusedOptimizer):
    """`torch.optim.AdamW`, or with `adam_w_mode=False` `torch.optim.Adam`, by default with fp32 moments.

    Args:
        bias_correction: whether the moments are divided by 1 - beta ** step.
        set_grad_none: False makes `zero_grad()` zero the gradients instead of dropping them.
        capturable: keeps the learning rate and the step count on the device, for CUDA graphs.
        master_weights: updates an fp32 copy of each 16-bit parameter.
        max_grad_norm: clips the joint norm of all gradients inside the step, and skips it if that is not finite.
        bf16_mode: "remainder" keeps 16 more bits of each bf16 parameter; "stochastic" rounds it stochastically.
        seed: for stochastic rounding.
        moment_dtype: torch.bfloat16 halves the state, and torch.int8 takes 2.25 bytes a parameter in place of 8.
            Both are rounded stochastically, so they still decay.
    """

    _moment_widths = MappingProxyType({"exp_avg": True, "exp_avg_sq": True})
    _pickled_attributes = (*FusedOptimizer._pickled_attributes, "adam_w_mode", "moment_dtype")
    _torchs_setting = "amsgrad"

    multi_tensor_adam = staticmethod(update_functions.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(update_functions.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(update_functions.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = None,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        check_moment_dtype("FusedAdam", moment_dtype)
        self.moment_dtype = moment_dtype
        self.adam_w_mode = int(bool(adam_w_mode))
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, set_grad_none, max_grad_norm, capturable, master_weights, bf16_mode, seed)

    @property
    def param_groups_master(self) -> list[Group]:
        """Each group's master weights. An fp32 parameter is its own; without `master_weights` all are None."""
        return self._master_groups(lambda param: param if self.master_weights else None)

    @param_groups_master.setter
    def param_groups_master(self, masters: list[Group]) -> None:
        self._set_master_groups(masters)

    def _apply_rule(self, job: Job, step: Step) -> None:
        group = job.group
        decays = rules.decay(group["weight_decay"], self.adam_w_mode)
        update(job.operands, rules.Adam.of(decays, group["betas"], group["eps"], group["bias_correction"]), step)

    def _take_keywords(self, kwargs: dict[str, Any]) -> Any:
        for name in ("grads", "output_params", "scale", "grad_norms"):
            if kwargs.pop(name, None) is not None:
                raise RuntimeError(
                    f"FusedAdam.step() no longer takes {name}; leave gradients in .grad, and use the grad_scale"
                    " attribute, master_weights or max_grad_norm"
                )
        return kwargs.pop("grad_scaler", None)

    def _counts_empty_groups(self) -> bool:
        return False

    def _import_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        decoupled = group.get("decoupled_weight_decay", self.adam_w_mode)  # a key of torch.optim's
        if group["weight_decay"] and bool(decoupled) != bool(self.adam_w_mode):
            warnings.warn(
                f"FusedAdam: the checkpoint was trained with the other kind of weight decay; to go on as before,"
                f" pass adam_w_mode={bool(decoupled)}",
                stacklevel=2,
            )
