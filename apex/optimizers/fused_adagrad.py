"""Adagrad."""

from types import MappingProxyType

from torch import Tensor

from apex._ops.multi_tensor import rules, update_functions
from apex._ops.multi_tensor.update import Step, update
from apex._step.groups import Params
from apex._step.precision import Bf16Mode
from apex.optimizers._base import FusedOptimizer, Job


class FusedAdagrad(FusedOptimizer):
    """`torch.optim.Adagrad` without learning-rate decay. The keyword-only arguments are FusedAdam's.

    Args:
        adagrad_w_mode: decouples weight decay from the gradient.
    """

    _moment_widths = MappingProxyType({"sum": True})
    _pickled_attributes = (*FusedOptimizer._pickled_attributes, "adagrad_w_mode")
    _has_count = False
    _torchs_setting = "lr_decay"

    multi_tensor_adagrad = staticmethod(update_functions.multi_tensor_adagrad)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
    ) -> None:
        self.adagrad_w_mode = int(bool(adagrad_w_mode))
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, set_grad_none, max_grad_norm, capturable, master_weights, bf16_mode, seed)

    def _apply_rule(self, job: Job, step: Step) -> None:
        group = job.group
        update(
            job.operands, rules.Adagrad(*rules.decay(group["weight_decay"], self.adagrad_w_mode), group["eps"]), step
        )
