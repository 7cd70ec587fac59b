"""Saving, loading and copying, the same for every fused optimizer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.optimizers import _groups, _state
from apex.optimizers._groups import Group
from apex.optimizers._state import MASTER, REMAINDER, State


class CheckpointedOptimizer(Optimizer):
    """Writes upstream's checkpoint form, and reads it or torch's without narrowing any state unasked."""

    #: Per-element state, and whether each is kept in fp32 even beside a plain 16-bit parameter.
    _moment_widths: ClassVar[Mapping[str, bool]]
    #: What pickling keeps besides groups and state, of those that are set.
    _pickled_attributes: ClassVar[tuple[str, ...]] = (
        *("capturable", "master_weights", "bf16_mode", "max_grad_norm", "grad_scale"),
        *("_set_grad_none", "_supports_scaling"),
    )
    _has_count: ClassVar[bool] = True

    capturable: bool
    master_weights: bool
    bf16_mode: str
    #: bf16 in a class that offers narrow moments and was asked for them.
    moment_dtype = torch.float32

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name in self._pickled_attributes}
        return super().__getstate__() | kept

    def state_dict(self) -> dict[str, Any]:
        handle = self.register_state_dict_post_hook(lambda _, saved: self._export_checkpoint(saved), prepend=True)
        with handle:
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast all state to the parameter's dtype. So it loads the groups alone, between two hooks that
        # run inside the caller's: the first takes the state out, and the second puts it in.
        held: dict[Any, Any] = {}
        before = self.register_load_state_dict_pre_hook(lambda _, saved: self._import_checkpoint(saved, held))
        after = self.register_load_state_dict_post_hook(lambda _: self._install_state(held), prepend=True)
        with before, after:
            super().load_state_dict(state_dict)

    def _rounds_by_chance(self) -> bool:
        return self.bf16_mode == "stochastic" or self.moment_dtype == torch.bfloat16

    def _counts_steps(self) -> bool:
        """Stochastic rounding needs a count even where the rule does not."""
        return self._has_count or self._rounds_by_chance()

    def _has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in _state.HALF_DTYPES

    def _has_remainder(self, param: Tensor) -> bool:
        return self.bf16_mode == "remainder" and param.dtype == torch.bfloat16

    def _has_narrow_moments(self, param: Tensor) -> bool:
        return self.moment_dtype == torch.bfloat16 and param.dtype != torch.float64

    def _dtype_of_moment(self, key: str, param: Tensor) -> torch.dtype:
        if self._has_narrow_moments(param):
            return self.moment_dtype
        precise = self._has_master(param) or (self.bf16_mode != "nearest" and param.dtype == torch.bfloat16)
        return _state.wide_dtype(param) if self._moment_widths[key] or precise else param.dtype

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        _groups.check_settings(owner, group, self.defaults, at_step)

    def _export_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        """Turns copies of a live group and of its parameters' state into the saved form, in place."""

    def _import_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        """The reverse of `_export_group`."""

    def _export_checkpoint(self, saved: dict[str, Any]) -> None:
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            if "step" in group and self._counts_steps() and not self.capturable:
                group["step"] = int(group["step"])
            states = [dict(saved["state"].get(index, {})) for index in group["params"]]
            self._export_group(group, live["params"], states)
            for index, state in zip(group["params"], states, strict=True):
                if not state:
                    saved["state"].pop(index, None)
                elif state.keys() != saved["state"][index].keys():  # else it stays the live dict, as in torch
                    saved["state"][index] = state

    def _import_checkpoint(self, saved: dict[str, Any], held: dict[Any, Any]) -> dict[str, Any]:
        sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{type(self).__name__}: the checkpoint's parameter groups have sizes {sizes[0]}, and this optimizer's"
                f" {sizes[1]}; build it with the same groups"
            )
        others, groups = dict(saved["state"]), []
        for number, (group, live) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            missing = {key: value for key, value in self.defaults.items() if key != "differentiable"}
            if "rounding_seed" in live:  # each group has its own
                missing["rounding_seed"] = live["rounding_seed"]
            group = missing | dict(group)
            states = [dict(others.pop(index, {})) for index in group["params"]]
            self._import_settings(f"{type(self).__name__}, group {number} of the checkpoint", group, live, states)
            self._import_group(group, live["params"], states)
            for param, state in zip(live["params"], states, strict=True):
                if state := self._placed_state(param, state):
                    held[param] = state
            groups.append(group)
        return {**saved, "state": others, "param_groups": groups}

    def _import_settings(self, owner: str, group: Group, live: Group, states: list[State]) -> None:
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise ValueError(f"{owner}: {option}=True is not supported; resume with torch.optim's optimizer")
        self._check_settings(owner, group, at_step=True)
        if self._counts_steps():
            # torch.optim counts per parameter.
            if "step" not in group and (counts := [int(state.pop("step")) for state in states if "step" in state]):
                group["step"] = max(counts)
            if "step" in group:
                group["step"] = int(group["step"])
        if isinstance(rate := live["lr"], Tensor):
            group["lr"] = torch.full_like(rate, float(group["lr"]))
        else:
            group["lr"] = float(group["lr"]) if isinstance(group["lr"], Tensor) else group["lr"]

    def _placed_state(self, param: Tensor, state: State) -> State:
        # Precision that this optimizer would not maintain is dropped, lest it go stale and be saved again.
        unused = {MASTER: not self._has_master(param), REMAINDER: not self._has_remainder(param)}
        result = {}
        for key, value in state.items():
            if unused.get(key) or (value is None and key in self._moment_widths):
                continue
            if isinstance(value, Tensor):
                dtype = self._dtype_of_moment(key, param) if key in self._moment_widths else None
                if dtype is not None and self._has_narrow_moments(param):
                    value = value.to(dtype)
                value = _state.placed(value, param, dtype)
            result[key] = value
        return result

    def _install_state(self, held: dict[Any, Any]) -> None:
        self.state.update(held)
        for group in self.param_groups:
            self._place_settings(group)

    def _place_settings(self, group: Group) -> None:
        if self.capturable:
            _groups.keep_rate_on_device(group)
            if "step" in group and self._counts_steps():
                _groups.keep_count_on_device(group)
