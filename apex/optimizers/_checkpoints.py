"""Saving, loading and copying, the same for every fused optimizer."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex._step import checkpoints, count, groups
from apex._step.groups import Group
from apex._step.precision import CODED_SHAPES, Precision, take_coded_shape
from apex._step.state import MASTER, REMAINDER, State


class CheckpointedOptimizer(Precision, Optimizer):
    """Writes upstream's checkpoint form, and reads it or torch's without narrowing any state unasked."""

    #: What pickling keeps besides groups and state, of those that are set.
    _pickled_attributes: ClassVar[tuple[str, ...]] = (
        *("capturable", "master_weights", "bf16_mode", "max_grad_norm", "grad_scale"),
        *("_set_grad_none", "_supports_scaling"),
    )
    _has_count: ClassVar[bool] = True
    #: Whether a sound checkpoint has moments for every parameter that has a master or a remainder.
    _always_saves_moments: ClassVar[bool] = True
    #: A setting by which to know the class of torch.optim that has the same rule.
    _torchs_setting: ClassVar[str | None] = None

    capturable: bool
    #: Whether a CUDA graph holds the addresses of the state.
    _was_captured = False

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
        checkpoints.check_keys(type(self).__name__, state_dict, ())
        held: dict[Any, Any] = {}
        captured = (self.param_groups, self.state) if self._was_captured else None
        before = self.register_load_state_dict_pre_hook(lambda _, saved: self._import_checkpoint(saved, held))
        after = self.register_load_state_dict_post_hook(lambda _: self._install_state(held, captured), prepend=True)
        with before, after:
            super().load_state_dict(state_dict)

    def _counts_steps(self) -> bool:
        """Stochastic rounding needs a count even where the rule does not."""
        return self._has_count or self._rounds_stochastically()

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        groups.check_settings(owner, group, self.defaults, at_step)

    def _export_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        """Turns copies of a live group and of its parameters' state into the saved form, in place."""

    def _import_group(self, group: Group, params: list[Tensor], states: list[State]) -> None:
        """The reverse of `_export_group`."""

    def _export_checkpoint(self, saved: dict[str, Any]) -> None:
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            if "step" in group and self._counts_steps() and not self.capturable:
                group["step"] = count.number_of(group["step"])
            elif type(group.get("step")) is count.DeviceCount:
                group["step"] = group["step"].clone()
            states = [dict(saved["state"].get(index, {})) for index in group["params"]]
            shapes = list(map(take_coded_shape, live["params"], states))
            decoded = list(map(self._decode_if_sharded, live["params"], states))
            if self._saves_codes(live["params"]):
                group[CODED_SHAPES] = shapes
            self._export_group(group, live["params"], states)
            for index, state, is_decoded in zip(group["params"], states, decoded, strict=True):
                if not state:
                    saved["state"].pop(index, None)
                elif is_decoded or state.keys() != saved["state"][index].keys():
                    # Any other stays the live dict, as in torch.
                    saved["state"][index] = state

    def _import_checkpoint(self, saved: dict[str, Any], held: dict[Any, Any]) -> dict[str, Any]:
        """Checks all of it before placing any, which may take the device's memory."""
        name, live_groups = type(self).__name__, self.param_groups
        pairs = zip(checkpoints.checked_groups(name, saved, live_groups), live_groups, strict=True)
        imported = [self._checked_group(number, *pair, saved["state"]) for number, pair in enumerate(pairs)]
        others = dict(saved["state"])
        for (group, states), live in zip(imported, live_groups, strict=True):
            for index, param, state in zip(group["params"], live["params"], states, strict=True):
                others.pop(index, None)
                if state := self._placed_state(param, state):
                    held[param] = state
        return {**saved, "state": others, "param_groups": [group for group, _ in imported]}

    def _checked_group(self, number: int, saved: Group, live: Group, state: Any) -> tuple[Group, list[State]]:
        """Copies of a saved group and of its parameters' state, in the live form."""
        name = type(self).__name__
        owner = f"{name}, group {number} of the checkpoint"
        checkpoints.check_rule(owner, saved, live, self.defaults, self._torchs_setting)
        checkpoints.check_keys(name, saved, ("lr",), f"group {number} of the checkpoint")
        group = checkpoints.completed(saved, live, self.defaults)
        states = [dict(state.get(index, {})) for index in group["params"]]
        is_counted = "step" in saved or any("step" in each for each in states)
        trained = {}
        for position, each in enumerate(states):
            where = checkpoints.name_of(live, number, position)
            has_stepped = "step" in each and checkpoints.checked_count(name, each["step"], f"the step of {where}")
            if has_stepped or (self._always_saves_moments and (MASTER in each or REMAINDER in each)):
                trained[where] = each
        if (shapes := group.pop(CODED_SHAPES, None)) is not None:
            checkpoints.check_coded_shapes(name, live, number, shapes, states)
        self._import_settings(owner, group, live, states)
        self._import_group(group, live["params"], states)
        for check, param, each in zip(checkpoints.checks_of(name, live, number), live["params"], states, strict=True):
            self._check_state(check, group, param, each)
        for where, each in trained.items():
            checkpoints.check_whole(name, where, each, self._moment_keys(group))
        if group.get("bias_correction") and not is_counted:
            checkpoints.check_counted(name, live, number, states)
        return group, states

    def _import_settings(self, owner: str, group: Group, live: Group, states: list[State]) -> None:
        for option in ("amsgrad", "maximize", "lr_decay"):
            if group.get(option):
                raise ValueError(f"{owner}: {option}={group[option]} is not supported; resume with torch.optim's class")
        if isinstance(group["lr"], Tensor):  # on the host it can be checked
            group["lr"] = group["lr"].cpu()
        self._check_settings(owner, group, at_step=True)
        if group["lr"] < -1e-6:  # more than a schedule's rounding error
            raise ValueError(f"{owner}: lr is {group['lr']!r}; give a finite number that is not negative")
        if self._counts_steps():
            # torch.optim counts per parameter.
            if "step" not in group and (counts := [int(state.pop("step")) for state in states if "step" in state]):
                group["step"] = max(counts)
            if "step" in group:
                group["step"] = checkpoints.checked_count(owner, group["step"], "step")
        if not isinstance(seed := group.get("rounding_seed", 0), int):
            raise ValueError(f"{owner}: rounding_seed is {seed!r}; give an integer")
        if isinstance(rate := live["lr"], Tensor):
            group["lr"] = torch.full_like(rate, float(group["lr"]))
        else:
            group["lr"] = float(group["lr"]) if isinstance(group["lr"], Tensor) else group["lr"]

    def _install_state(self, held: dict[Any, Any], captured: tuple[list[Group], Any] | None) -> None:
        self.state.update(held)
        self._watch.forget()  # where a loaded master does not round to its weight, the weight prevails
        for group in self.param_groups:
            self._place_settings(group)
        if captured:
            self._move_into(*captured)

    @torch.no_grad()
    def _move_into(self, old_groups: list[Group], old_state: Any) -> None:
        """Puts what was loaded in the tensors that a CUDA graph reads."""
        for group, old_group in zip(self.param_groups, old_groups, strict=True):
            for key in ("lr", "step"):
                if isinstance(old := old_group.get(key), Tensor) and not old.is_cpu:
                    group[key] = old.fill_(float(group.get(key, 0)))
            for param in filter(old_state.get, group["params"]):
                state = self.state[param]
                self._create_state(group, param, state)
                for key, old in old_state[param].items():
                    new = state.get(key, param if key == MASTER else self._initial_value(group, key))
                    if isinstance(old, Tensor) and (not isinstance(new, Tensor) or new.shape == old.shape):
                        state[key] = old.copy_(new) if isinstance(new, Tensor) else old.fill_(new)

    def _initial_value(self, group: Group, key: str) -> float:
        """Of state other than moments and masters."""
        return 0.0

    def _place_settings(self, group: Group) -> None:
        if self.capturable:
            groups.keep_rate_on_device(group)
            if "step" in group and self._counts_steps():
                count.keep_on_device(group)
