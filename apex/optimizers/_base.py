"""The step that every fused optimizer takes. A subclass supplies its state's names and its rule."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step
from apex.optimizers import _groups, _scaling, _state
from apex.optimizers._checkpoints import CheckpointedOptimizer
from apex.optimizers._groups import Group
from apex.optimizers._state import MASTER, REMAINDER, State

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Bf16Mode = Literal["nearest", "remainder", "stochastic"]


class Job(NamedTuple):
    """One group's parameters that have a gradient, checked and ready to launch."""

    group: Group
    states: list[State]
    operands: Operands


class FusedOptimizer(CheckpointedOptimizer):
    """Unscales, clips, skips, and keeps master weights, for any rule. docs/optimizers.md describes the options."""

    #: The norm of the unscaled gradients at the last step, before clipping; None unless `max_grad_norm` is set.
    grad_norm: Tensor | None = None
    max_grad_norm: float | None
    #: What `set_grad_none` reads as until it is given; None for a class without that attribute.
    _set_grad_none_default: ClassVar[bool | None] = True
    #: For apex.amp. Maps an fp32 master in `param_groups` to its model parameter, which receives each result, and
    #: supplies the gradient if the master has none.
    _model_params: Mapping[Tensor, Tensor] = MappingProxyType({})
    #: Whether unscaling by `grad_scale` is written back to the gradients, as GradScaler's users expect.
    _stores_unscaled_grads = True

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
        name = type(self).__name__
        if bf16_mode not in get_args(Bf16Mode):
            raise ValueError(f"{name}: bf16_mode is {bf16_mode!r}; choose one of {get_args(Bf16Mode)}")
        if master_weights and bf16_mode != "nearest":
            raise ValueError(f"{name}: bf16_mode={bf16_mode!r} replaces master weights; leave out master_weights=True")
        if not isinstance(seed, int):
            raise ValueError(f"{name}: seed is {seed!r}; give an integer")
        self.capturable, self.master_weights, self.bf16_mode = capturable, master_weights, bf16_mode
        self._set_grad_none = set_grad_none
        self.defaults = defaults | ({"rounding_seed": seed} if bf16_mode == "stochastic" else {})
        self.max_grad_norm = max_grad_norm
        self._checked_limit()
        # A subclass with a step of its own may know nothing of scales, so there GradScaler does the work, unless
        # upstream too would have left it to the step.
        self._step_supports_amp_scaling = capturable or inspect.unwrap(type(self).step) is FusedOptimizer.step
        super().__init__(params, self.defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: self.__dict__[key] for key in ["max_grad_norm"] if key in self.__dict__}

    @property
    def set_grad_none(self) -> bool:
        if self._set_grad_none_default is None:
            raise AttributeError(f"{type(self).__name__} has no attribute 'set_grad_none'")
        return self._set_grad_none_default if self._set_grad_none is None else self._set_grad_none

    @set_grad_none.setter
    def set_grad_none(self, value: bool) -> None:
        self._set_grad_none = value

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses to pass to `amp_C`."""
        group = next((group for group in self.param_groups if group["params"]), self.param_groups[0])
        return torch.zeros(1, dtype=torch.int32, device=_groups.device_of(group))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # else torch's error is the right one
            self._check_settings(type(self).__name__, self.defaults | param_group)
        super().add_param_group(param_group)
        self._place_settings(self.param_groups[-1])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients, or zeroes them if `set_to_none` or else the constructor's `set_grad_none` is False."""
        if set_to_none is None:
            set_to_none = self._set_grad_none is None or self._set_grad_none
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's value."""
        scaler = self._take_keywords(kwargs)
        if kwargs:
            raise TypeError(f"{type(self).__name__}.step() got an unexpected keyword argument {next(iter(kwargs))!r}")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(scaler)
        return loss

    def _update(self, job: Job, step: Step) -> None:
        """Launches the rule on one group."""
        raise TypeError(f"{type(self).__name__} defines no update rule")

    def _take_keywords(self, kwargs: dict[str, Any]) -> Any:
        """Removes the keywords of `step` that this class knows, and returns the GradScaler among them."""

    def _moments_of(self, group: Group) -> Sequence[str]:
        return list(self._moments)

    def _gradient_factor(self) -> float:
        return 1.0

    def _clip_factor(self, norm: Tensor, limit: float) -> Scalar:
        return arithmetic.shrink_factor(norm, limit)

    def _counts_empty_groups(self) -> bool:
        return True

    def _create_state(self, group: Group, param: Tensor, state: State) -> None:
        for key in self._moments_of(group):
            if state.get(key) is None:
                _state.check_not_capturing(type(self).__name__, param)
                state[key] = torch.zeros_like(param, dtype=self._moment_dtype(key, param))

    @outside_graphs
    def _step(self, scaler: Any) -> None:
        limit = self._checked_limit()
        jobs = [job for number, group in enumerate(self.param_groups) if (job := self._prepare(number, group))]
        scale, found_inf = _scaling.loss_scale_of(self, scaler)
        factor: Scalar = self._gradient_factor()
        if scale is not None:
            factor = factor / (scale.reshape(()).float() if isinstance(scale, Tensor) else scale)
        clip = functools.partial(self._clip_factor, limit=limit) if limit else None
        factor, skip, self.grad_norm = _scaling.judge([job.operands for job in jobs], factor, found_inf, clip)

        if self._counts_steps():
            self._count(jobs, skip)
        store_grad = scale is not None and not limit and self._stores_unscaled_grads
        for job in jobs:
            group = job.group
            count = group["step"] if self._counts_steps() else 1
            seed = (
                group.get("rounding_seed", self.defaults["rounding_seed"]) if self.bf16_mode == "stochastic" else None
            )
            self._update(job, Step(group["lr"], count, factor, 0.0 if skip is None else skip, store_grad, seed))

    def _count(self, jobs: list[Job], skip: Tensor | None) -> None:
        on_host = [job for job in jobs if not isinstance(job.group.get("step"), Tensor)]
        if any(job.operands.device.type == "cuda" for job in on_host) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__}: a CUDA graph would replay one step count for ever; pass capturable=True,"
                " and take one step before capturing"
            )
        runs = None if skip is None else skip == 0
        for group in self.param_groups:
            if group["params"] or self._counts_empty_groups():
                if self.capturable and not isinstance(group.get("step"), Tensor):
                    _groups.keep_count_on_device(group)
                _groups.advance_count(group, runs)

    def _checked_limit(self) -> float | None:
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, int | float | Tensor) and limit >= 0):
            raise ValueError(
                f"{type(self).__name__}: max_grad_norm is {limit!r}; give a positive number, or None for no limit"
            )
        return limit

    def _prepare(self, number: int, group: Group) -> Job | None:
        """Changes no parameter, so that an error in any group leaves them all as they were."""
        name = type(self).__name__
        params = group["params"]
        if not params:
            return None
        self._check_settings(f"{name}, group {number}", group, at_step=True)
        grads = [param.grad for param in params]
        if models := self._model_params:
            grads = [models.get(p, p).grad if grad is None else grad for p, grad in zip(params, grads, strict=True)]
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None
        if len(present) < len(grads):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        if self.capturable and isinstance(group["lr"], Tensor) and group["lr"].is_cpu:
            _groups.keep_rate_on_device(group)  # the parameters have moved since construction

        states = list(map(self.state.__getitem__, params))
        keys = self._moments_of(group)
        try:
            moments = [list(map(itemgetter(key), states)) for key in keys]
        except KeyError:
            for param, state in zip(params, states, strict=True):
                self._create_state(group, param, state)
            moments = [list(map(itemgetter(key), states)) for key in keys]

        def describe(row: int, column: int) -> str:
            position = next(at for at, param in enumerate(group["params"]) if param is params[row])
            role = ["the gradient of ", "", "the copy or remainder of ", *(f"the {key} of " for key in keys)][column]
            return f"{name}: {role}parameter {position} of group {number}"

        columns: list[list[Tensor] | None] = [present, *self._weights(params, states)]
        columns += moments or [None]
        return Job(group, states, Operands(columns, range(1, len(columns)), describe))

    def _weights(self, params: list[Tensor], states: list[State]) -> tuple[list[Tensor], list[Tensor] | None]:
        """The tensors that the rule updates, and their companions. A tensor that needs none is its own."""
        if models := self._model_params:
            return params, [models.get(param, param) for param in params]
        if self.master_weights:
            return list(map(self._master_of, params, states)), params
        if self.bf16_mode == "remainder":
            return params, list(map(self._remainder_of, params, states))
        return params, None

    def _master_of(self, param: Tensor, state: State) -> Tensor:
        if not self._has_master(param):
            return param
        if MASTER not in state:
            _state.check_not_capturing(type(self).__name__, param)
            state[MASTER] = param.detach().float()
        return state[MASTER]

    def _remainder_of(self, param: Tensor, state: State) -> Tensor:
        if not self._has_remainder(param):
            return param
        if REMAINDER not in state:
            _state.check_not_capturing(type(self).__name__, param)
            state[REMAINDER] = torch.zeros_like(param, dtype=torch.int16)
        return state[REMAINDER]

    def _master_groups(self, without_master: Callable[[Tensor], Tensor | None]) -> list[Group]:
        """Upstream's lists of masters, parallel to `param_groups`."""

        def entry(param: Tensor) -> Tensor | None:
            return self._master_of(param, self.state[param]) if self._has_master(param) else without_master(param)

        return [{"params": list(map(entry, group["params"]))} for group in self.param_groups]


def refuse_amsgrad(owner: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{owner}: amsgrad=True is not supported; leave it out, or use torch.optim.Adam")
