"""Checks of an optimizer's checkpoint. They change nothing, and each raises a ValueError that names the fault."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from apex._step.groups import Group, check_settings
from apex._step.state import State

#: The per-element state of our rules and torch's, with the least value of those that have one.
MOMENTS: Mapping[str, float | None] = {
    **dict.fromkeys(("exp_avg", "momentum_buffer", "grad_avg", "ax", "prev")),
    **dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq", "sum", "square_avg", "acc_delta", "exp_inf"), 0.0),
}

# Settings that give a rule away. Programs also keep keys of their own in groups, so an unknown key says nothing.
_TELLING_SETTINGS = (
    *("betas", "dampening", "grad_averaging", "norm_type", "lr_decay", "momentum_decay", "centered", "rho"),
    *("etas", "lambd", "ns_steps", "beta2_decay", "line_search_fn", "use_muon"),
)
# A rule that has one of these cannot do without it.
_DEFINING_SETTINGS = ("betas", "momentum", "grad_averaging", "norm_type")
_ANY_SETTINGS = frozenset((*_TELLING_SETTINGS, *_DEFINING_SETTINGS, "eps"))

_SAME_RUN = "load it into parameters of the shapes and the order that it was saved with"
_DAMAGED = "the checkpoint is damaged or its run had diverged, so use an earlier one"


def check_keys(owner: str, saved: Any, keys: Sequence[str], name: str = "the checkpoint") -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{owner}: {name} is a {type(saved).__name__}; pass what state_dict() returned")
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"{owner}: {name} lacks {', '.join(missing)}; pass what state_dict() returned")


def checked_groups(owner: str, saved: Any, live_groups: Sequence[Group]) -> list[Group]:
    """The saved groups, once it is clear that they list the parameters of `live_groups`, and the state no others."""
    check_keys(owner, saved, ("state", "param_groups"))
    check_keys(owner, saved["state"], (), "the checkpoint's state")
    if not isinstance(groups := saved["param_groups"], list | tuple):
        raise ValueError(f"{owner}: the checkpoint's param_groups is {groups!r}; pass what state_dict() returned")
    for number, group in enumerate(groups):
        check_keys(owner, group, ("params",), f"group {number} of the checkpoint")
    sizes = [[len(group["params"]) for group in each] for each in (groups, live_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{owner}: the checkpoint's parameter groups have sizes {sizes[0]}, and this optimizer's {sizes[1]};"
            " build it with the same groups"
        )
    params: dict[Any, Tensor] = {}
    for number, (group, live) in enumerate(zip(groups, live_groups, strict=True)):
        names, live_names = (list(each.get("param_names", ())) for each in (group, live))
        if names != live_names and sorted(names) == sorted(live_names):
            old, new = next(pair for pair in zip(names, live_names, strict=True) if pair[0] != pair[1])
            raise ValueError(f"{owner}: group {number} of the checkpoint has {old} in place of {new}; {_SAME_RUN}")
        for position, (index, param) in enumerate(zip(group["params"], live["params"], strict=True)):
            name = name_of(live, number, position)
            if params.setdefault(index, param) is not param:
                raise ValueError(f"{owner}: the checkpoint lists {name} under another's number, {index}; {_SAME_RUN}")
            check_keys(owner, saved["state"].get(index, {}), (), f"the checkpoint's state of {name}")
    for index, state in saved["state"].items():  # programs also keep entries of their own there
        has_moments = isinstance(state, Mapping) and not MOMENTS.keys().isdisjoint(state)
        if index not in params and (type(index) is int or has_moments):
            raise ValueError(
                f"{owner}: the checkpoint has state for parameter {index!r}, which is in none of its groups; key the"
                " state as the groups' params list it"
            )
    return list(groups)


def check_whole(owner: str, name: str, state: State, keys: Sequence[str]) -> None:
    """For the state of a parameter that has been trained."""
    if missing := [key for key in keys if state.get(key) is None]:
        raise ValueError(
            f"{owner}: the checkpoint's state of {name} lacks {', '.join(missing)}, so it is incomplete or another"
            " optimizer's; resume with the one that saved it, or load only the model's weights"
        )


def name_of(group: Group, number: int, position: int) -> str:
    names = group.get("param_names", ())
    return f"parameter {position} of group {number}" + (f" ({names[position]})" if position < len(names) else "")


def check_rule(owner: str, group: Group, live: Group, defaults: Group, torchs_setting: str | None = None) -> None:
    """Refuses another optimizer's group. `torchs_setting` marks the class of torch.optim that has the same rule."""
    fault = next((f"has {key}" for key in _TELLING_SETTINGS if key in group and key not in {*live, torchs_setting}), "")
    if not _ANY_SETTINGS.isdisjoint(group):
        fault = fault or next((f"lacks {key}" for key in _DEFINING_SETTINGS if key in defaults.keys() - group), "")
    if "maximize" in group and "foreach" in group and torchs_setting and torchs_setting not in group:
        fault = fault or f"is torch.optim's, and lacks {torchs_setting}"
    if fault:
        raise ValueError(
            f"{owner}: it {fault}, so it is another optimizer's; resume with that one, or load only the model's weights"
        )


def completed(saved: Group, live: Group, defaults: Group) -> Group:
    """A copy of a saved group. A setting that it lacks, as torch's lack some, stays as the live group has it."""
    kept = {key: value if key == "step" else live.get(key, value) for key, value in defaults.items()}
    kept.pop("differentiable", None)  # torch's own
    return kept | dict(saved)


def checked_count(owner: str, value: Any, name: str = "the checkpoint's step") -> int:
    try:
        if not isinstance(value, str) and 0 <= (number := float(value)) < 2**31 and number.is_integer():
            return int(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{owner}: {name} is {value!r}, and a count is a whole number from 0; {_DAMAGED}")


def checked_positive(owner: str, value: Any, name: str) -> float:
    try:
        if 0 < (number := float(value)) < math.inf:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{owner}: the checkpoint's {name} is {value!r}, and no finite number above 0; {_DAMAGED}")


def check_tensor(
    owner: str,
    name: str,
    value: Any,
    shape: Sequence[int],
    at_least: float | None = None,
    dtype: torch.dtype | None = None,
    weight: Tensor | None = None,
    reads_values: bool = True,
) -> None:
    """By default it must be floating and finite. The master of a `weight` may be infinite as that is: a mask, say."""

    def refuse(fault: str, cure: str) -> NoReturn:
        raise ValueError(f"{owner}: the checkpoint's {name} {fault}; {cure}")

    if value is None:
        refuse("is missing", "pass this optimizer's whole checkpoint")
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        refuse(f"is a {getattr(value, 'layout', type(value).__name__)}, and no dense tensor", _DAMAGED)
    if value.shape != tuple(shape):
        refuse(f"has shape {tuple(value.shape)} in place of {tuple(shape)}", _SAME_RUN)
    if (value.dtype != dtype) if dtype else not value.is_floating_point():
        refuse(f"has dtype {value.dtype} in place of {dtype or 'a floating one'}", "pass it as it was saved")
    if not (reads_values and value.is_floating_point() and (bounds := _bounds_of(value))):
        return
    allowed = () if weight is None or all(map(math.isfinite, bounds)) else _bounds_of(weight)
    for bound in bounds:
        if not (math.isfinite(bound) or bound in allowed) or (at_least is not None and bound < at_least):
            refuse(f"holds {bound}", _DAMAGED)


def _bounds_of(tensor: Tensor) -> tuple[float, ...]:
    """Of this rank's part, without a copy. They are NaN if any element is."""
    local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]
    return tuple(map(float, local.aminmax())) if local.numel() and not local.is_meta else ()


def checks_of(owner: str, live: Group, number: int) -> Iterator[Callable[..., None]]:
    """For each parameter of a group, `check_tensor` with a key of its state in place of the first two arguments."""
    # Megatron, known by a key of its groups, loads uninitialised tensors and fills them afterwards.
    reads_values = "wd_mult" not in live

    def check(name: str, key: str, *args: Any, **kwargs: Any) -> None:
        kwargs["reads_values"] = reads_values
        check_tensor(owner, f"{key} of {name}", *args, **kwargs)

    return (functools.partial(check, name_of(live, number, position)) for position in range(len(live["params"])))


def check_coded_shapes(owner: str, live: Group, number: int, shapes: Any, states: Sequence[State]) -> None:
    """Codes would fit any weight with as many blocks, such as a transposed one."""
    if not (isinstance(shapes, list | tuple) and len(shapes) == len(states)):
        raise ValueError(f"{owner}: group {number} of the checkpoint has the shapes {shapes!r}; {_SAME_RUN}")
    for position, (param, shape, state) in enumerate(zip(live["params"], shapes, states, strict=True)):
        if state and tuple(shape) != param.shape:
            raise ValueError(
                f"{owner}: the checkpoint's state of {name_of(live, number, position)} is for shape {tuple(shape)} in"
                f" place of {tuple(param.shape)}; {_SAME_RUN}"
            )


def check_counted(owner: str, live: Group, number: int, states: Sequence[State]) -> None:
    """For a group without a count. Bias correction would take trained moments for the first step's."""
    for position, state in enumerate(states):
        if "wd_mult" not in live and isinstance(mean := state.get("exp_avg"), Tensor) and any(_bounds_of(mean)):
            raise ValueError(
                f"{owner}: the checkpoint has moments for {name_of(live, number, position)}, and no step count;"
                " pass this optimizer's whole checkpoint"
            )


# What the classes of torch.optim keep for every parameter that has state.
_TORCHS_STATE = {
    torch.optim.Adam: ("step", "exp_avg", "exp_avg_sq"),
    torch.optim.AdamW: ("step", "exp_avg", "exp_avg_sq"),
    torch.optim.NAdam: ("step", "exp_avg", "exp_avg_sq"),
    torch.optim.RAdam: ("step", "exp_avg", "exp_avg_sq"),
    torch.optim.SparseAdam: ("step", "exp_avg", "exp_avg_sq"),
    torch.optim.Adafactor: ("step",),  # and its variances
    torch.optim.Adamax: ("step", "exp_avg", "exp_inf"),
    torch.optim.Adagrad: ("step", "sum"),
    torch.optim.Adadelta: ("step", "square_avg", "acc_delta"),
    torch.optim.RMSprop: ("step", "square_avg"),
    torch.optim.ASGD: ("step", "ax"),
    torch.optim.Rprop: ("step", "prev", "step_size"),
    torch.optim.Muon: ("momentum_buffer",),
    torch.optim.SGD: (),
}


def checking(owner: str, optimizer: Any) -> AbstractContextManager[Any]:
    """Has torch.optim's classes and their subclasses check what they load. Ours do so anyway; others are unknown."""
    optimizer = getattr(optimizer, "optim", optimizer)  # LARC's
    base = next((kind for kind in type(optimizer).__mro__ if kind in _TORCHS_STATE), None)
    if base is None:
        return nullcontext()
    check = functools.partial(_check_torchs, owner, base if _has_state_of(base, type(optimizer)) else None)
    return optimizer.register_load_state_dict_pre_hook(check)


def _has_state_of(base: Any, kind: type) -> bool:
    """Whether torch's code makes a subclass's state, as it does if each `step` on the way calls another."""
    for each in kind.__mro__[: kind.__mro__.index(base)]:
        step = inspect.unwrap(vars(each).get("step", base.step))
        names = step.__code__.co_names if inspect.isfunction(step) else ()
        if "_init_group" in vars(each) or not (step is inspect.unwrap(base.step) or "step" in names):
            return False
    return True


def _check_torchs(owner: str, base: Any, optimizer: Any, saved: Any) -> None:
    """`base` is the class whose settings and state the optimizer has, or None if it has forms of its own."""
    groups, defaults = checked_groups(owner, saved, optimizer.param_groups), optimizer.defaults
    known = {key: value for key, value in defaults.items() if key != "eps" or base is not torch.optim.Adafactor}
    for number, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        where = f"{owner}, group {number} of the checkpoint"
        check_keys(owner, group, ("lr",), f"group {number} of the checkpoint")
        check_rule(where, group, live, defaults)
        check_settings(where, defaults | dict(group), known if base else {}, at_step=True)
        rows = zip(group["params"], live["params"], checks_of(owner, live, number), strict=True)
        for position, (index, param, check) in enumerate(rows):
            state, name = saved["state"].get(index, {}), name_of(live, number, position)
            variances = _variance_shapes(param.shape) if base is torch.optim.Adafactor else {}
            if base and not {"step", *MOMENTS, *variances}.isdisjoint(state):
                check_whole(owner, name, state, (*_TORCHS_STATE[base], *variances))
            if "step" in state:
                checked_count(owner, state["step"], f"the checkpoint's step of {name}")
            for key, least in (dict.fromkeys(variances, 0.0) | dict(MOMENTS)).items():
                if (value := state.get(key)) is None or getattr(value, "is_sparse", False) or param.is_complex():
                    continue
                if base:
                    check(key, value, variances.get(key, param.shape), at_least=least)
                elif isinstance(value, Tensor):
                    check(key, value, value.shape, dtype=value.dtype)


def _variance_shapes(shape: Sequence[int]) -> dict[str, Sequence[int]]:
    """Of Adafactor's second moment, which it factors where it can."""
    if len(shape) < 2:
        return {"variance": shape}
    return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}
