"""Teaches an optimizer to skip steps and to keep master weights, by shadowing methods on the instance.

Its class stays as it is, because clients recognise optimizers by their exact type.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor

from apex import _torch
from apex._step import checkpoints
from apex._step.request import Request
from apex.amp import _casts, _deferral, _masters
from apex.amp._stash import Stash, finish

#: In `optimizer.state_dict()`: the masters, in the order of the groups.
MASTERS_KEY = "amp_master_params"

Method = Callable[..., Any]


class _ClosureOverflowed(Exception):
    """Leaves a step whose closure has just made gradients that must not be used."""


def attach(optimizer: Any, has_masters: bool) -> None:
    optimizer._amp_stash = stash = Stash(optimizer, has_masters)
    optimizer._amp_lazy_init = optimizer._lazy_init_maybe_master_weights = stash.prepare_masters
    overrides: dict[str, Method] = {"step": _step, "zero_grad": _zero_grad, "load_state_dict": _load}
    if stash.is_fused:
        overrides["_fused_step"] = _fused_update
    if has_masters or not hasattr(optimizer, "refresh_masters"):
        optimizer.refresh_masters = stash.refresh_masters
    if has_masters:
        optimizer._master_params_to_model_params = stash._copy_to_model
        overrides |= {"add_param_group": _add_param_group, "state_dict": _save}
    for name, override in overrides.items():
        _shadow(stash, name, _torch.disable_compiler(override))


def _shadow(stash: Stash, name: str, override: Method) -> None:
    original = getattr(stash.optimizer, name)

    # An LR scheduler marks the `step` that it has wrapped, and takes an unmarked one apart as a bound method.
    @functools.wraps(getattr(original, "__func__", original))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override(stash, original, *args, **kwargs)

    setattr(stash.optimizer, name, MethodType(method, stash.optimizer))


def _step(stash: Stash, original: Method, *args: Any, **kwargs: Any) -> Any:
    closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
    if closure is not None and stash.has_masters:
        raise RuntimeError(
            "amp: step() got a closure, whose forward pass would miss changes to the master weights;"
            " call the closure yourself before step(), or use opt_level='O1'"
        )
    if stash.in_backward:
        raise RuntimeError("amp: step() was called inside scale_loss, on scaled gradients; move it after the block")
    if stash.scaling is not None:  # the last pass had delay_unscale=True
        finish([stash], stash.scaling)
    stash.prepare_masters()
    with _casts.Suspended():
        result = original(*args, **kwargs) if stash.is_fused else _foreign_step(stash, original, closure, args, kwargs)
    stash.drop_master_grads()
    return result


def _foreign_step(
    stash: Stash, original: Method, closure: Method | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    def must_skip() -> bool:
        stash.settle_held_back()
        skip = stash.already_patched
        stash.take_skip()
        return skip

    def guarded_closure() -> Any:
        assert closure is not None
        loss = closure()
        if must_skip():
            raise _ClosureOverflowed(loss)
        return loss

    if must_skip():
        _torch.mark_stepped(stash.optimizer)  # or a scheduler warns that it was stepped first
        return None
    if args and callable(args[0]):
        args = (guarded_closure, *args[1:])
    elif closure is not None:
        kwargs = {**kwargs, "closure": guarded_closure}
    stash.follow_before_update()
    try:
        return stash._step_and_copy(lambda: original(*args, **kwargs))
    except _ClosureOverflowed as overflow:
        return overflow.args[0]


def _fused_update(stash: Stash, original: Method, request: Request) -> None:
    """The innermost part of our own step: it comes after the closure, and after every hook that may read gradients."""
    stash.settle_held_back()
    skip = stash.take_skip()
    if skip is not None and not is_on_host(skip):
        request = request._replace(skip=skip if request.skip is None else skip + request.skip)
    elif skip:
        return
    stash.follow_before_update()
    stash.take_fused_step(original, request)
    stash._note_weights()


def is_on_host(flag: Tensor) -> bool:
    return flag.is_cpu


def _zero_grad(stash: Stash, original: Method, *args: Any, **kwargs: Any) -> Any:
    stash.prepare_masters()
    result = original(*args, **kwargs)
    stash._clear_model_grads(set_to_none=(args[0] if args else kwargs.get("set_to_none")) is not False)
    if stash.in_backward:
        stash.forget_earlier_grads()
    else:
        stash.forget_scaled_grads()
    stash.forget_held_back()
    return result


def _add_param_group(stash: Stash, original: Method, param_group: dict[str, Any]) -> None:
    _deferral.settle_all()
    stash.prepare_masters()
    original(param_group)
    # torch's own check sees only the masters.
    if not set(stash.all_fp16_params).isdisjoint(stash.optimizer.param_groups[-1]["params"]):
        stash.optimizer.param_groups.pop()
        raise ValueError("amp: some parameters appear in more than one parameter group; leave them out of the new one")
    stash.prepare_masters()


def _save(stash: Stash, original: Method, *args: Any, **kwargs: Any) -> dict[str, Any]:
    saved = original(*args, **kwargs)
    if masters := stash.all_fp32_from_fp16_params:
        saved[MASTERS_KEY] = [master.detach() for master in masters]
        saved.update(stash._saved_places())
    return saved


def _load(stash: Stash, original: Method, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not stash.has_masters:
        with checkpoints.checking("amp", stash.optimizer):
            return original(state_dict, *args, **kwargs)
    checkpoints.check_keys("amp", state_dict, ())
    inner = dict(state_dict)
    saved, places = inner.pop(MASTERS_KEY, None), inner.pop(_masters.PLACES_KEY, None)
    return stash._load("amp", lambda: original(inner, *args, **kwargs), inner, saved, places)
