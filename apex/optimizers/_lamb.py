"""What the two LAMB classes share."""

from types import MappingProxyType

from torch import Tensor

from apex._ops.multi_tensor import list_functions, rules
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, clip_factor, rehearse, update
from apex.optimizers._base import FusedOptimizer, Job


class Lamb(FusedOptimizer):
    """Adam's direction, scaled per tensor by the norm of the parameter over that of the direction."""

    _moment_widths = MappingProxyType({"exp_avg": False, "exp_avg_sq": True})
    _pickled_attributes = (*FusedOptimizer._pickled_attributes, "adam_w_mode", "use_nvlamb")

    adam_w_mode: int
    use_nvlamb: bool
    multi_tensor_l2norm = staticmethod(list_functions.multi_tensor_l2norm)

    @property
    def max_grad_norm(self) -> float | None:
        """As upstream, it lives in `defaults`; the groups' key of that name has no effect."""
        return self.defaults["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self.defaults["max_grad_norm"] = limit

    def _clip_factor(self, norm: Tensor, limit: float) -> Scalar:
        return clip_factor(norm, limit)

    def _apply_rule(self, job: Job, step: Step) -> None:
        group = job.group
        decays = rules.decay(group["weight_decay"], self.adam_w_mode)
        rule = rules.Adam.of(decays, group["betas"], group["eps"], group["bias_correction"], group["grad_averaging"])
        if self.use_nvlamb or group["weight_decay"]:
            update(job.operands, rule, step, rehearse(job.operands, rule, step))
        else:
            update(job.operands, rule, step)
