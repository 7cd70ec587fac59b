"""The one adapter to `torch.amp.GradScaler`.

GradScaler asks an optimizer whether it unscales by itself, and the right answer depends on who asks: a wrapper that
forwards the question keeps the scale for itself, and some scalers agree on overflows across ranks only if the answer is
no. Nor can an optimizer report an overflow of gradients that have left `.grad`. torch's protocol does not say who asks,
so `listen` wraps `GradScaler.step` in a function that notes its arguments and changes nothing.
"""

import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from apex import _torch
from apex._step import masters
from apex._step.request import Request


class _Call(threading.local):
    """The `GradScaler.step` that this thread is in."""

    scaler: "Scaler | None" = None


_call = _Call()


@functools.cache
def listen() -> None:
    """Makes `Scaler.stepping` work."""
    plain_step = GradScaler.step

    @functools.wraps(plain_step)
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        outer, _call.scaler = _call.scaler, Scaler(self, optimizer) if self.is_enabled() else None
        try:
            return plain_step(self, optimizer, *args, **kwargs)
        finally:
            _call.scaler = outer

    GradScaler.step = step  # type: ignore[method-assign]


class Scaler:
    """A GradScaler's record of one optimizer, or of a wrapper around it, which is then `stepped`."""

    def __init__(self, scaler: Any, stepped: Any) -> None:
        self._scaler, self.stepped = scaler, stepped
        #: Whether it is of torch's class itself.
        self.is_torchs = type(scaler) is GradScaler
        #: fp32 copies of the fp16 gradients that `unscale` has rounded.
        self._exact: dict[Tensor, Tensor] = {}

    @classmethod
    def given(cls, scaler: Any, optimizer: object) -> "Scaler | None":
        return cls(scaler, optimizer) if scaler is not None and scaler.is_enabled() else None

    @staticmethod
    def stepping(optimizer: Any) -> "Scaler | None":
        """The scaler whose `step` has been called on `optimizer`, or on a wrapper of it, and has not yet returned."""
        scaler = _call.scaler
        if scaler is None or scaler.stepped is optimizer:
            return scaler
        first = next(_params(optimizer), None)
        return scaler if any(param is first for param in _params(scaler.stepped)) else None

    @property
    def scale(self) -> Tensor:
        return _torch.scale_of(self._scaler)

    @property
    def is_ready(self) -> bool:
        """Whether the scaler believes that the gradients are still scaled."""
        return self._record["stage"] is OptState.READY

    @property
    def is_plain(self) -> bool:
        """Whether it finds and skips overflows as torch's own does."""
        kind = type(self._scaler)
        return kind.unscale_ is GradScaler.unscale_ and _torch.skips_as_torch_does(kind)

    @property
    def has_seen_gradients(self) -> bool:
        return bool(self._record["found_inf_per_device"])

    @property
    def found_inf(self) -> Tensor:
        """The scaler's verdict, once it has looked at the gradients."""
        first, *others = self._record["found_inf_per_device"].values()
        return sum((flag.to(first.device) for flag in others), first)

    @property
    def _record(self) -> dict[str, Any]:
        return _torch.scaler_records(self._scaler)[id(self.stepped)]

    @property
    def iteration(self) -> object:
        """An object that stays the same until the scaler's `update`."""
        return _torch.scaler_records(self._scaler)

    def report(self, found_inf: Tensor) -> None:
        """Adds an overflow of gradients that the scaler cannot see."""
        found_inf = found_inf.to(self.scale.device, copy=True)  # `update` adds to it in place
        if self.has_seen_gradients:
            found_inf = found_inf.maximum(self.found_inf.to(found_inf).reshape(()))
        self._record["found_inf_per_device"] = {found_inf.device: found_inf}

    def mark_unscaled(self) -> None:
        self._record["stage"] = OptState.UNSCALED

    def check(self) -> None:
        """Looks for an overflow in `.grad`, and changes no gradient."""
        _torch.check_for_overflow(self._scaler, self.stepped)

    @torch.no_grad()
    def unscale(self) -> None:
        """`GradScaler.unscale_`, for fp16 gradients too. The step gets the small ones that this flushes to zero."""
        grads = {param: param.grad for param in _params(self.stepped) if param.grad is not None}
        if not (self.is_plain and any(grad.dtype == torch.float16 for grad in grads.values())):
            self._scaler.unscale_(self.stepped)
            return
        self.check()
        self.mark_unscaled()
        for param, grad in grads.items():
            exact = grad.to(torch.promote_types(grad.dtype, torch.float32)) / self.scale.to(grad.device)
            if grad.copy_(exact).dtype == torch.float16:
                self._exact[param] = exact

    def exact_gradients(self, params: list[Tensor]) -> list[Tensor | None]:
        """What hooks have left in `.grad`, with the bits that `unscale` rounded away from the rest."""
        pairs = [(param.grad, self._exact.get(param)) for param in params]
        masters.follow([(grad, exact) for grad, exact in pairs if grad is not None and exact is not None])
        return [grad if grad is None or exact is None else exact for grad, exact in pairs]


def _params(optimizer: Any) -> Iterator[Tensor]:
    return (param for group in getattr(optimizer, "param_groups", ()) for param in group["params"])


def is_wrapped(optimizer: Any) -> bool:
    """Whether code other than torch's has wrapped `step`. accelerate does, to learn whether the step is skipped."""
    step = getattr(optimizer.step, "__func__", optimizer.step)
    while hasattr(step, "__wrapped__") and _torch.is_hooks_wrapper(step):
        step = step.__wrapped__
    return step is not inspect.unwrap(type(optimizer).step)


def is_watched(optimizer: Any) -> bool:
    """Whether other code runs around the step, which expects unscaled gradients and no call after an overflow."""
    return _torch.has_step_hooks(optimizer) or is_wrapped(optimizer)


def takes_scale(optimizer: Any, scaler: Scaler, is_ours: bool, avoids_sync: bool, must_not_sync: bool) -> bool:
    """The answer to GradScaler's question, for an optimizer whose gradients are in `.grad`.

    Unless its step `is_ours`, that step may look at the gradients, as a hook may.
    """
    is_direct = scaler.stepped is optimizer
    if is_ours and is_direct and scaler.is_plain and not is_watched(optimizer):
        return True
    if not is_ours and "grad_scaler" in inspect.signature(type(optimizer).step).parameters:
        # Written for upstream, it divides by the scale of any scaler that it is handed.
        return must_not_sync or (is_direct and not is_watched(optimizer))
    if scaler.is_ready:
        scaler.unscale()
    return must_not_sync or (avoids_sync and is_direct and not is_wrapped(optimizer))


def request_of(optimizer: Any, given: Any) -> Request:
    """The gradients' scale and overflow: from the GradScaler `given`, or else from the optimizer's attributes."""
    if scaler := Scaler.given(given, optimizer):
        is_scaled = scaler.is_ready
        if is_scaled:
            scaler.check()
        return Request(scaler.scale if is_scaled else None, scaler.found_inf if scaler.has_seen_gradients else None)
    request = Request(getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None))
    if not (scaler := Scaler.stepping(optimizer)):
        return request
    if not hasattr(optimizer, "found_inf"):
        if scaler.is_ready:
            raise RuntimeError(
                f"{type(optimizer).__name__}: GradScaler gave its scale to {type(scaler.stepped).__name__}, which did"
                " not pass it on; call scaler.unscale_(optimizer) first, or pass on grad_scale and found_inf"
            )
        request = request._replace(skip=getattr(scaler.stepped, "found_inf", None))
    return request._replace(gradients_of=scaler.exact_gradients) if scaler._exact else request
