"""The older FusedAdam, whose rule is not that of `apex.optimizers.FusedAdam`."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import arithmetic, rules
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, update
from apex._step.checkpoints import check_keys, checked_count
from apex._step.groups import Group, Params
from apex._step.state import State
from apex.contrib.optimizers._legacy import HandedStep, PerParameter
from apex.optimizers._base import Job
from apex.optimizers._upstream import refuse_amsgrad


class FusedAdam(HandedStep):
    """Adam with a step count per parameter. Bias correction scales the rate, and so the weight decay too.

    Args:
        eps_inside_sqrt: divides by sqrt(v + eps) instead of sqrt(v) + eps.
        max_grad_norm: if positive, the limit of each group's gradient norm.
        use_mt, amp_scale_adjustment: hints that change no result.
    """

    _moment_widths = MappingProxyType({"exp_avg": True, "exp_avg_sq": True})
    _pickled_attributes = (*HandedStep._pickled_attributes, "eps_mode")
    _has_count = False  # not in the group
    _torchs_setting = "amsgrad"
    _handed_norms: Mapping[int, Scalar | None] = MappingProxyType({})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        self.eps_mode = int(not eps_inside_sqrt)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults, None, None, False, False, "nearest", 0)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        grads: PerParameter = None,
        output_params: PerParameter = None,
        scale: Scalar = 1.0,
        grad_norms: Iterable[Scalar | None] | None = None,
    ) -> Any:
        """Steps on `grads`, or else `.grad`, divided by `scale`, and rounds the results into `output_params`.

        `grad_norms` has each group's scaled gradient norm; one that clipping needs and lacks is computed.
        """
        norms = [None] * len(self.param_groups) if grad_norms is None else list(grad_norms)
        if len(norms) != len(self.param_groups):
            raise RuntimeError(f"FusedAdam: grad_norms has {len(norms)} entries; pass {len(self.param_groups)}")
        self._handed_norms = dict(zip(map(id, self.param_groups), norms, strict=True))
        return self._step_with(closure, grads, output_params, scale)

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        super()._check_settings(owner, group, at_step)
        if not (group["max_grad_norm"] or 0) >= 0:
            raise ValueError(f"{owner}: max_grad_norm is {group['max_grad_norm']!r}; give a positive number, or 0")

    def _import_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        for position, state in enumerate(states):
            if "step" in group and "exp_avg" in state:  # the newer class counts in the group
                state.setdefault("step", checked_count("FusedAdam", group["step"]))
            elif "exp_avg" in state and any("step" in other for other in states):
                check_keys("FusedAdam", state, ["step"], f"the checkpoint's state of parameter {position}")

    def _apply_rule(self, job: Job, step: Step) -> None:
        group = job.group
        if is_capturing(job.params[0]):
            raise RuntimeError(
                "FusedAdam: this older class counts steps on the host, so a CUDA graph would replay one count for ever;"
                " use apex.optimizers.FusedAdam"
            )
        if limit := group["max_grad_norm"]:
            norm = self._handed_norms.get(id(group))
            if norm is None:
                norm = arithmetic.total_norm([arithmetic.norms(job.operands)])
            step = step._replace(grad_factor=step.grad_factor * _shrink_factor(norm * step.grad_factor, limit))
        if not step.skip:  # the counts are on the host, so `found_inf` is read there
            for state in job.states:
                state["step"] = int(state.get("step", 0)) + 1
            rule = rules.Adam.of(rules.decay(group["weight_decay"], True), group["betas"], group["eps"], False)
            if not self.eps_mode:
                rule = rule._replace(eps=0.0, eps_inside_root=group["eps"])
            update(job.operands, rule, step._replace(lr=step.lr * _correction(job)))


def _shrink_factor(norm: Scalar, limit: float) -> Scalar:
    return arithmetic.shrink_factor(norm, limit) if isinstance(norm, Tensor) else min(1.0, limit / (norm + 1e-6))


def _correction(job: Job) -> Scalar:
    """One number, or one per parameter where some have missed steps."""
    if not job.group["bias_correction"]:
        return 1.0
    beta1, beta2 = job.group["betas"]
    counts = [state["step"] for state in job.states]
    factors = {count: math.sqrt(1 - beta2**count) / (1 - beta1**count) for count in set(counts)}
    if len(factors) == 1:
        return factors[counts[0]]
    return torch.tensor([factors[count] for count in counts], dtype=torch.float64, device=job.operands.device)
