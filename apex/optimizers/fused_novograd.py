"""NovoGrad."""

from collections.abc import Callable
from types import MappingProxyType

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic, rules, update_functions
from apex._ops.multi_tensor.update import Step, update
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode
from apex._step.state import HALF_DTYPES, State, pooled
from apex.optimizers._base import FusedOptimizer, Job
from apex.optimizers._upstream import refuse_amsgrad

_NORM = "exp_avg_sq"
# A running norm that is still to take the first gradient's: only the device knows whether a step was skipped.
_UNSET = -1.0


class FusedNovoGrad(FusedOptimizer):
    """Momentum over one running gradient norm per tensor. The keyword-only arguments are FusedAdam's.

    Args:
        reg_inside_moment: normalises the gradient and adds weight decay before the momentum, instead of after.
        grad_averaging: whether the gradient enters the momentum with weight 1 - beta1, or 1.
        norm_type: 2 for the L2 norm, 0 for the largest magnitude.
        init_zero: starts the running norm at zero instead of at the first gradient's.
    """

    _moment_widths = MappingProxyType({"exp_avg": False})
    _always_saves_moments = False  # not until a step has set the norm
    _pickled_attributes = (*FusedOptimizer._pickled_attributes, "moment_mode")

    multi_tensor_novograd = staticmethod(update_functions.multi_tensor_novograd)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        self.moment_mode = int(not reg_inside_moment)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero}
        super().__init__(params, defaults, set_grad_none, max_grad_norm, capturable, master_weights, bf16_mode, seed)

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        super()._check_settings(owner, group, at_step)
        rules.check_norm_type(owner, group["norm_type"])

    def _apply_rule(self, job: Job, step: Step) -> None:
        group, operands = job.group, job.operands
        current = arithmetic.norms(operands, step.grad_factor, maximum=group["norm_type"] == 0)
        for state in job.states:
            if _NORM not in state:
                state[_NORM] = current.new_full((), self._initial_value(group, _NORM))
        running = pooled("FusedNovoGrad", job.states, _NORM, operands.device)
        betas = group["betas"]
        blended = rules.blend_norms(
            running.where(running != _UNSET, current), current, float(betas[1]), group["norm_type"]
        )
        rule = rules.NovoGrad.of(
            group["weight_decay"],
            self.moment_mode,
            betas,
            blended,
            group["eps"],
            group["bias_correction"],
            group["grad_averaging"],
        )
        update(operands, rule, step)
        running.copy_(
            blended.where(step.skip.to(running.device) == 0, running) if isinstance(step.skip, Tensor) else blended
        )

    def _initial_value(self, group: Group, key: str) -> float:
        return _UNSET if key == _NORM and not group["init_zero"] else 0.0

    def _check_state(self, check: Callable[..., None], group: Group, param: Tensor, state: State) -> None:
        super()._check_state(check, group, param, state)
        if state.get("exp_avg") is not None:
            check(_NORM, state.get(_NORM), (), at_least=0.0)

    def _export_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        """Also writes upstream's form: one vector for the 16-bit parameters' norms and one for the others'."""
        for state in states:
            if _NORM in state and state[_NORM] == _UNSET:
                del state[_NORM], state["exp_avg"]
        parts = _by_width(params, states, _NORM)
        if any(parts):
            device = params[0].device
            vectors = [[state[_NORM].to(device, torch.float32).reshape(1) for state in part] for part in parts]
            group[_NORM] = [
                torch.cat([torch.empty(0, dtype=torch.float32, device=device), *vector]) for vector in vectors
            ]

    def _import_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        vectors = group.pop(_NORM, None)
        if vectors is None or any(_NORM in state for state in states):
            return
        for part, vector in zip(_by_width(params, states, "exp_avg"), vectors, strict=True):
            norms = [] if vector is None else vector.clone().unbind()
            if len(norms) != len(part):
                raise ValueError(
                    f"FusedNovoGrad: the checkpoint has {len(norms)} norms for {len(part)} parameters of one precision;"
                    " load it into parameters of the dtypes that it was saved with"
                )
            for state, norm in zip(part, norms, strict=True):
                state[_NORM] = norm


def _by_width(params: list[Tensor], states: list[State], key: str) -> list[list[State]]:
    """The states that have `key`: those of 16-bit parameters, and the others."""
    pairs = [(param.dtype in HALF_DTYPES, state) for param, state in zip(params, states, strict=True) if key in state]
    return [[state for is_half, state in pairs if is_half == wanted] for wanted in (True, False)]
