"""`scale_loss`, and the handle through which older programs reach it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex._step import holders
from apex.amp import _casts, _deferral, _optimizers
from apex.amp._amp_state import _amp_state
from apex.amp._stash import Scaling, Stash, finish
from apex.amp.scaler import LossScaler


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yields the scaled loss to call `backward` on. On exit, the unscaled gradients are added to the earlier ones.

    Args:
        optimizers: the optimizer, or a list of all those, whose gradients this pass is for.
        loss_id: which of `initialize`'s `num_losses` scalers to use.
        model: ignored, as upstream.
        delay_unscale: leaves the gradients scaled, for a later pass to add to and unscale.
        delay_overflow_check: unscales, but leaves `update_scale()` and the skipping to the caller.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss came before amp.initialize; first call model, optimizer = amp.initialize(model, optimizer)"
        )
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    scalers = _amp_state.loss_scalers
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"amp.scale_loss: loss_id is {loss_id}, and there are {len(scalers)} scalers;"
            " count from 0, and pass num_losses to amp.initialize"
        )
    stashes = _stashes_of(optimizers)
    with _scaled(loss, stashes, scalers[loss_id], loss_id, delay_unscale, delay_overflow_check) as scaled_loss:
        yield scaled_loss


def disable_casts() -> AbstractContextManager[None]:
    """A block, or a decorator, within which O1 casts nothing. At other levels it has no effect."""
    return _casts.disabled()


def _suspender() -> Callable[[], AbstractContextManager[None]]:
    """Not the block itself, which torch 2.10 cannot return from a compiled function."""
    return _casts.disabled if torch.compiler.is_compiling() else _casts.Suspended


def _listed(optimizers: Any) -> list[Any]:
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


def _stashes_of(optimizers: Any) -> list[Stash]:
    for optimizer in _listed(optimizers):
        if not hasattr(optimizer, "_amp_stash"):
            raise RuntimeError(
                f"amp.scale_loss: this {type(optimizer).__name__} has not been through amp.initialize; pass it there."
                " A copy of one that has is no use: build a new one, and give it the other's state_dict()"
            )
    return list(dict.fromkeys(optimizer._amp_stash for optimizer in _listed(optimizers)))


@contextmanager
def _scaled(
    loss: Tensor,
    stashes: Sequence[Stash],
    scaler: LossScaler,
    loss_id: int,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"amp.scale_loss: the loss is a {type(loss).__name__}; pass the tensor, without .item()")
    if any(stash.in_backward for stash in stashes):
        raise RuntimeError("amp.scale_loss: a block for this optimizer is still open; put one after the other")
    _deferral.settle_all()
    if not scaler.dynamic and scaler.loss_scale() == 1 and not any(s.has_masters or s.scaling for s in stashes):
        with _suspender()():
            yield loss.float()
        return

    for stash in stashes:
        holders.refuse("amp", stash.optimizer)
    scaler._move_to(loss.device)
    scale = scaler._current()
    scaled_loss = loss.float() * (scale.to(loss.device) if isinstance(scale, Tensor) else scale)
    scaling = Scaling(scaler, loss_id, scale, scaler._revision)
    fresh = [stash for stash in stashes if stash.scaling is None]
    claimed: set[int] = set()
    try:
        for stash in stashes:
            stash.begin(scaling, claimed)
            stash.in_backward = True
        with _suspender()():
            yield scaled_loss
    except BaseException:
        for stash in fresh:  # a program may catch an out-of-memory error and go on
            stash.abandon()
        raise
    finally:
        for stash in stashes:
            stash.in_backward = False
    if not delay_unscale:
        finish(stashes, scaling, update_scale=not delay_overflow_check)


class NoOpHandle:
    """What `init(enabled=False)` returns."""

    has_cache = False
    verbose = False

    def is_active(self) -> bool:
        return False

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        """As `amp.scale_loss`, with this handle's scaler."""
        return nullcontext(loss)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> "OptimWrapper":
        return OptimWrapper(optimizer, self, num_loss)

    def _disable_casts(self) -> AbstractContextManager[None]:
        return disable_casts()

    def _clear_cache(self) -> None:
        """There is never a cached cast to clear."""

    def _deactivate(self) -> None:
        """Switches O1's casts off for good."""
        if getattr(_amp_state, "handle", None) is self:
            _casts.switch_off()


class AmpHandle(NoOpHandle):
    """What `init` returns, and `_amp_state.handle` at O1."""

    def __init__(self, loss_scale: float | str = "dynamic", enable_caching: bool = True, verbose: bool = False) -> None:
        self._default_scaler = LossScaler(loss_scale)
        self.has_cache, self.verbose = enable_caching, verbose

    def is_active(self) -> bool:
        return getattr(_amp_state, "handle", None) is self and _casts.are_on()

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        return _scaled(loss, _attached(optimizer), self._default_scaler, 0)


def _attached(optimizers: Any) -> list[Stash]:
    """The older interface has no call that sees the optimizers beforehand."""
    for optimizer in _listed(optimizers):
        if not hasattr(optimizer, "_amp_stash"):
            _optimizers.attach(optimizer, has_masters=False)
    return _stashes_of(optimizers)


class OptimWrapper(Optimizer):
    """An optimizer with `scale_loss(loss)`, whose k-th call since a step uses the k-th dynamic scaler."""

    def __init__(self, optimizer: Optimizer, amp_handle: NoOpHandle, num_loss: int) -> None:
        # Optimizer.__init__ is left out: groups, state and hooks are all the inner optimizer's.
        self._optimizer, self._loss_idx = optimizer, 0
        self._enabled = isinstance(amp_handle, AmpHandle)
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_optimizer", "_loss_idx", "_enabled", "_loss_scaler")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return repr(self._optimizer)

    def scale_loss(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        if not self._enabled:
            return nullcontext(loss)
        index = self._loss_idx
        if index >= len(self._loss_scaler):
            raise RuntimeError(
                f"amp: this is loss {index + 1} since the last step; pass num_loss={index + 1} to wrap_optimizer"
            )
        self._loss_idx += 1
        return _scaled(loss, _attached(self._optimizer), self._loss_scaler[index], index)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._optimizer.step(*args, **kwargs)
        finally:
            self._loss_idx = 0

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state_dict)
