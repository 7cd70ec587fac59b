"""The step that every fused optimizer takes. A subclass supplies its state's names and its rule."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import PARAM, Step
from apex._step import count, groups, masters, precision, scaler
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode
from apex._step.request import Request, judge
from apex._step.state import State
from apex.optimizers._upstream import UpstreamOptimizer


class Job(NamedTuple):
    """One group's parameters that have a gradient, checked and ready to launch.

    A rule that works element by element needs only `operands`; one that needs whole tensors finds them in `params`.
    """

    group: Group
    params: list[Tensor]
    states: list[State]
    operands: Operands


class FusedOptimizer(UpstreamOptimizer):
    """Unscales, clips, skips, and keeps master weights, for any rule. The optimizers' guide describes the options."""

    #: The norm of the unscaled gradients at the last step, before clipping; None unless `max_grad_norm` is set.
    grad_norm: Tensor | None = None
    max_grad_norm: float | None
    _supports_scaling: bool | None = None

    def __init__(
        self,
        params: Params,
        defaults: Group,
        set_grad_none: bool | None,
        max_grad_norm: float | None,
        capturable: bool,
        master_weights: bool,
        bf16_mode: Bf16Mode,
        seed: int,
    ) -> None:
        precision.check_options(type(self).__name__, master_weights, bf16_mode)
        if not isinstance(seed, numbers.Integral):
            raise ValueError(f"{type(self).__name__}: seed is {seed!r}; give an integer")
        self.capturable, self.master_weights, self.bf16_mode = capturable, master_weights, bf16_mode
        self._set_grad_none = set_grad_none
        self.defaults = defaults | ({"rounding_seed": int(seed)} if self._rounds_stochastically() else {})
        self.max_grad_norm = max_grad_norm
        self._checked_limit()
        super().__init__(params, self.defaults)
        scaler.listen()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        scaler.listen()

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        is_ours = func is FusedOptimizer.step
        return _torch.with_step_hooks(func) if is_ours else torch.optim.Optimizer.profile_hook_step(func)

    @property
    def _has_fused_step(self) -> bool:
        """False in a subclass with a step of its own, which may know nothing of `grad_scale` and `found_inf`."""
        return inspect.unwrap(type(self).step) is FusedOptimizer.step

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler's question. Upstream says yes if capturable; so do we wherever else that is safe."""
        says_yes = self.capturable if self._supports_scaling is None else self._supports_scaling
        asking = scaler.Scaler.stepping(self)
        if asking is None or self._supports_scaling is False or not (says_yes or self._has_fused_step):
            return says_yes
        is_captured = any(is_capturing(group["params"][0]) for group in self.param_groups if group["params"])
        must_not_sync = is_captured or bool(self._supports_scaling)
        return scaler.takes_scale(self, asking, self._has_fused_step, says_yes, must_not_sync)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._supports_scaling = value

    @functools.cached_property
    def _distinct(self) -> groups.Distinct:
        return groups.Distinct(type(self).__name__)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # else torch's error is the right one
            self._check_settings(type(self).__name__, self.defaults | param_group)
            if self._rounds_stochastically():
                param_group.setdefault("rounding_seed", self.defaults["rounding_seed"] + (len(self.param_groups) << 32))
        super().add_param_group(param_group)
        if self.master_weights and len(self.param_groups) > 1:  # within a group, the step finds them
            params = (param for group in self.param_groups for param in group["params"])
            try:
                masters.check_separate(type(self).__name__, filter(self._has_master, params))
            except RuntimeError:
                self.param_groups.pop()
                raise
        # A group copied from another must not share the tensors that steps and schedulers change in place.
        *others, group = self.param_groups
        rate = group["lr"]
        if isinstance(rate, Tensor) and rate is not self.defaults["lr"] and self.capturable:
            group["lr"] = rate.clone() if any(rate is old["lr"] for old in others) else rate
        count.separate(self.param_groups)
        self._place_settings(group)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's value."""
        given = self._take_keywords(kwargs)
        if kwargs:
            raise TypeError(f"{type(self).__name__}.step() got an unexpected keyword argument {next(iter(kwargs))!r}")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._fused_step(scaler.request_of(self, given))
        return loss

    def _apply_rule(self, job: Job, step: Step) -> None:
        """Launches the rule on one group."""
        raise TypeError(f"{type(self).__name__} defines no update rule")

    def _take_keywords(self, kwargs: dict[str, Any]) -> Any:
        """Removes the keywords of `step` that this class knows, and returns the GradScaler among them."""

    def _gradient_factor(self) -> float:
        return 1.0

    def _clip_factor(self, norm: Tensor, limit: float) -> Scalar:
        return arithmetic.shrink_factor(norm, limit)

    def _counts_empty_groups(self) -> bool:
        return True

    @outside_graphs
    def _fused_step(self, request: Request) -> None:
        limit = self._checked_limit()
        store_grad = request.scale is not None and request.stores_gradients and not limit
        prepared = (self._prepare(number, group, request, store_grad) for number, group in enumerate(self.param_groups))
        jobs = [job for job in prepared if job]
        if jobs and is_capturing(jobs[0].params[0]):
            self._was_captured = True
        mastered = (
            [param for job in jobs for param in job.params] if self.master_weights and not request.outputs else []
        )
        if mastered:
            self._watch.follow(mastered, self._existing_master, for_replays=True)
        clip = functools.partial(self._clip_factor, limit=limit) if limit else None
        factor, skip, self.grad_norm = judge(request, [job.operands for job in jobs], self._gradient_factor(), clip)

        counts_steps = self._counts_steps()
        if counts_steps:
            self._count_step(jobs, skip)
        stochastic = (self.bf16_mode == "stochastic", self.moment_dtype == torch.bfloat16)
        for job in jobs:
            group = job.group
            number = group["step"] if counts_steps else 1
            seed = group.get("rounding_seed", self.defaults["rounding_seed"]) if self._rounds_stochastically() else 0
            step = Step(group["lr"], number, factor, 0.0 if skip is None else skip, store_grad, *stochastic, seed)
            self._apply_rule(job, step)
        if mastered:
            self._watch.note(mastered)

    def _count_step(self, jobs: list[Job], skip: Tensor | None) -> None:
        on_host = [job for job in jobs if not isinstance(job.group.get("step"), Tensor)]
        if any(job.operands.device.type == "cuda" for job in on_host) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__}: a CUDA graph would replay one step count for ever; pass capturable=True,"
                " and take one step before capturing"
            )
        runs = None if skip is None else skip == 0
        if len(self.param_groups) > 1:
            count.separate(self.param_groups)
        for group in self.param_groups:
            if group["params"] or self._counts_empty_groups():
                count.advance(group, runs, self.capturable)

    def _checked_limit(self) -> float | None:
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) >= 0):
            raise ValueError(
                f"{type(self).__name__}: max_grad_norm is {limit!r}; give a positive number, or None for no limit"
            )
        return None if limit is None else float(limit)

    def _prepare(self, number: int, group: Group, request: Request, store_grad: bool) -> Job | None:
        """Changes no parameter, so that an error in any group leaves them all as they were."""
        name = type(self).__name__
        if not group["params"]:
            return None
        self._check_settings(f"{name}, group {number}", group, at_step=True)
        params = self._distinct.params_of(number, group)
        grads = request.gradients_of(params)
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None
        if len(present) < len(grads):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        if self.capturable and not is_capturing(params[0]):
            groups.keep_rate_on_device(group)  # a number may have been assigned, or the parameters moved

        keys = self._moment_keys(group)
        is_stateless = not (keys or self.master_weights or self.bf16_mode == "remainder")
        states = [] if is_stateless else list(map(self.state.__getitem__, params))
        moments = self._moment_columns(group, params, states)

        def describe(row: int, column: int) -> str:
            position = next(at for at, param in enumerate(group["params"]) if param is params[row])
            role = ["the gradient of ", "", "the copy or remainder of ", *(f"the {key} of " for key in keys)][column]
            return f"{name}: {role}parameter {position} of group {number}"

        if self._has_codes:
            precision.check_not_reshaped(params, states, lambda row: describe(row, PARAM))
        columns: list[list[Tensor] | None] = [present]
        if outputs := request.outputs:
            columns += params, [outputs.get(param, param) for param in params]
        else:
            columns += self._weight_columns(params, states)
        columns += moments or [None]
        written = range(0 if store_grad else 1, len(columns))
        operands = Operands(columns, written, describe, self.bf16_mode == "remainder", self._has_codes)
        if (self.bf16_mode == "remainder" or self._rounds_stochastically()) and operands.has_wrappers:
            self._refuse_wrappers(f"{name}: group {number}")
        return Job(group, params, states, operands)
