"""The step that every fused optimizer takes. A subclass supplies its state's names and its rule."""

import functools
import inspect
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_, itemgetter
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
    """Unscales, clips, skips, and keeps master weights, for any rule. docs/guide/optimizers.md has the options."""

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
    _supports_scaling: bool | None = None
    _set_grad_none: bool | None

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
        if not isinstance(seed, numbers.Integral):
            raise ValueError(f"{name}: seed is {seed!r}; give an integer")
        self.capturable, self.master_weights, self.bf16_mode = capturable, master_weights, bf16_mode
        self._set_grad_none = set_grad_none
        self.defaults = defaults | ({"rounding_seed": int(seed)} if self._rounds_by_chance() else {})
        self.max_grad_norm = max_grad_norm
        self._checked_limit()
        super().__init__(params, self.defaults)

    @property
    def _has_fused_step(self) -> bool:
        """False in a subclass with a step of its own, which may know nothing of `grad_scale` and `found_inf`."""
        return inspect.unwrap(type(self).step) is FusedOptimizer.step

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler's question. Upstream says yes if capturable; so do we wherever else that is safe."""
        if self._supports_scaling is not None:
            return self._supports_scaling
        return self.capturable or (self._has_fused_step and _scaling.is_plain_scaler(sys._getframe(1)))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._supports_scaling = value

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
            if self._rounds_by_chance():
                param_group.setdefault("rounding_seed", self.defaults["rounding_seed"] + (len(self.param_groups) << 32))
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
        self._fused_step(scaler)
        return loss

    def _apply_rule(self, job: Job, step: Step) -> None:
        """Launches the rule on one group."""
        raise TypeError(f"{type(self).__name__} defines no update rule")

    def _take_keywords(self, kwargs: dict[str, Any]) -> Any:
        """Removes the keywords of `step` that this class knows, and returns the GradScaler among them."""

    def _moment_keys(self, group: Group) -> Sequence[str]:
        return list(self._moment_widths)

    def _gradient_factor(self) -> float:
        return 1.0

    def _clip_factor(self, norm: Tensor, limit: float) -> Scalar:
        return arithmetic.shrink_factor(norm, limit)

    def _counts_empty_groups(self) -> bool:
        return True

    def _create_state(self, group: Group, param: Tensor, state: State) -> None:
        for key in self._moment_keys(group):
            if state.get(key) is None:
                _state.check_not_capturing(type(self).__name__, param)
                state[key] = torch.zeros_like(param, dtype=self._dtype_of_moment(key, param))

    @outside_graphs
    def _fused_step(self, scaler: Any) -> None:
        limit = self._checked_limit()
        scale, found_inf = _scaling.loss_scale_of(self, scaler)
        store_grad = scale is not None and not limit and self._stores_unscaled_grads
        prepared = (self._prepare_group(number, group, store_grad) for number, group in enumerate(self.param_groups))
        jobs = [job for job in prepared if job]
        factor: Scalar = self._gradient_factor()
        if scale is not None:
            factor = factor / (scale.reshape(()).float() if isinstance(scale, Tensor) else scale)
        clip = functools.partial(self._clip_factor, limit=limit) if limit else None
        factor, skip, self.grad_norm = _scaling.judge([job.operands for job in jobs], factor, found_inf, clip)

        if self._counts_steps():
            self._count_step(jobs, skip)
        stochastic = (self.bf16_mode == "stochastic", self.moment_dtype == torch.bfloat16)
        for job in jobs:
            group = job.group
            count = group["step"] if self._counts_steps() else 1
            seed = group.get("rounding_seed", self.defaults["rounding_seed"]) if any(stochastic) else 0
            step = Step(group["lr"], count, factor, 0.0 if skip is None else skip, store_grad, *stochastic, seed)
            self._apply_rule(job, step)

    def _count_step(self, jobs: list[Job], skip: Tensor | None) -> None:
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
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) >= 0):
            raise ValueError(
                f"{type(self).__name__}: max_grad_norm is {limit!r}; give a positive number, or None for no limit"
            )
        return None if limit is None else float(limit)

    def _prepare_group(self, number: int, group: Group, store_grad: bool) -> Job | None:
        """Changes no parameter, so that an error in any group leaves them all as they were."""
        name = type(self).__name__
        params = group["params"]
        if not params:
            return None
        self._check_settings(f"{name}, group {number}", group, at_step=True)
        grads = self._gradients_of(params)
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None
        if len(present) < len(grads):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        if self.capturable and not _state.is_capturing(params[0]):
            _groups.keep_rate_on_device(group)  # a number may have been assigned, or the parameters moved

        keys = self._moment_keys(group)
        is_stateless = not (keys or self.master_weights or self.bf16_mode == "remainder")
        states = [] if is_stateless else list(map(self.state.__getitem__, params))
        moments = _columns_of(states, keys)
        if moments is None:
            for param, state in zip(params, states, strict=True):
                self._create_state(group, param, state)
            moments = _columns_of(states, keys)

        def describe(row: int, column: int) -> str:
            position = next(at for at, param in enumerate(group["params"]) if param is params[row])
            role = ["the gradient of ", "", "the copy or remainder of ", *(f"the {key} of " for key in keys)][column]
            return f"{name}: {role}parameter {position} of group {number}"

        columns: list[list[Tensor] | None] = [present, *self._weight_columns(params, states)]
        columns += moments or [None]
        written = range(0 if store_grad else 1, len(columns))
        operands = Operands(columns, written, describe, self.bf16_mode == "remainder")
        if operands.has_wrappers:
            refusal = f"{name}: group {number} has tensor subclasses, or DTensors placed unlike their gradients, which"
            if self.bf16_mode != "nearest":
                raise RuntimeError(f"{refusal} bf16_mode={self.bf16_mode!r} cannot round; use master_weights=True")
            if self.moment_dtype == torch.bfloat16:
                raise RuntimeError(f"{refusal} moment_dtype={self.moment_dtype} cannot round; leave that option out")
        return Job(group, states, operands)

    def _gradients_of(self, params: list[Tensor]) -> list[Tensor | None]:
        grads = [param.grad for param in params]
        if models := self._model_params:
            return [models.get(p, p).grad if grad is None else grad for p, grad in zip(params, grads, strict=True)]
        return grads

    def _weight_columns(self, params: list[Tensor], states: list[State]) -> tuple[list[Tensor], list[Tensor] | None]:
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

        def entry(group: Group, param: Tensor) -> Tensor | None:
            if not self._has_master(param):
                return without_master(param)
            # Subclasses take any state that is not empty to be complete.
            self._create_state(group, param, self.state[param])
            return self._master_of(param, self.state[param])

        return [{"params": [entry(group, param) for param in group["params"]]} for group in self.param_groups]

    def _set_master_groups(self, masters: list[Group]) -> None:
        for group, given in zip(self.param_groups, masters, strict=True):
            for param, master in zip(group["params"], given["params"], strict=True):
                if master is not None and self._has_master(param):
                    self._create_state(group, param, self.state[param])
                    self.state[param][MASTER] = master


def _columns_of(states: list[State], keys: Sequence[str]) -> list[list[Tensor]] | None:
    """A list per key, or None if any state is still to be made."""
    try:
        columns = [list(map(itemgetter(key), states)) for key in keys]
    except KeyError:
        return None
    return None if any(map(is_, itertools.chain(*columns), itertools.repeat(None))) else columns


def refuse_amsgrad(owner: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{owner}: amsgrad=True is not supported; leave it out, or use torch.optim.Adam")
