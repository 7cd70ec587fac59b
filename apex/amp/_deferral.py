"""Leaves unscaling to the fused step, for as long as nobody looks.

`scale_loss` promises unscaled fp32 gradients on the masters. A fused step has no need of them: it can read the model's
scaled 16-bit gradients. So they are made only when something could tell the difference, which is one of:

- reading or setting a master's `.grad`;
- any operation on one of the model's gradients;
- a backward pass that would add to those.

The first two are seen by changing the class of those tensors until the step, and the third by a hook.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from apex import _torch
from apex._ops.multi_tensor.table import Scalar
from apex.amp import _gradients

#: A tensor in the optimizer's groups, its model parameter (itself, unless it is a master), and that one's gradient.
Row = tuple[Tensor, Tensor, Tensor | None]

_open: list["Deferral"] = []
_lock = threading.RLock()  # backward has a thread for each device


@_torch.disable_compiler
def settle_all() -> None:
    """Makes every promised gradient."""
    with _lock:
        while _open:
            _open[-1].settle()


@unserializable_hook
def before_accumulation(grad: Tensor) -> None:
    """The hook for the model's parameters."""
    if _open:
        settle_all()


def _settling(access: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        settle_all()
        return access(*args)

    return wrapper


class _WatchedMaster(nn.Parameter):
    _plain: Any = Tensor.grad
    grad = _grad = property(*map(_settling, (_plain.__get__, _plain.__set__, _plain.__delete__)))  # type: ignore


class _WatchedGrad(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        settle_all()  # which makes the arguments plain tensors again
        return function(*args, **(kwargs or {}))


def can_defer(rows: list[Row]) -> bool:
    """Not for a view, such as one of DistributedDataParallel's buckets: its memory can be reached unseen."""
    grads = (grad for _, _, grad in rows if grad is not None)
    return all(type(grad) is Tensor and _gradients.is_regular(grad) and not _torch.is_view(grad) for grad in grads)


class Deferral:
    """One pass's gradients, still multiplied by `scale`."""

    def __init__(self, rows: list[Row], scale: Scalar) -> None:
        self._rows, self.scale = rows, scale
        self._set_classes(_WatchedMaster, _WatchedGrad)
        _open.append(self)

    def is_intact(self) -> bool:
        """Whether the step would still find these gradients, and no others, in the model."""
        return self in _open and all(model.grad is grad for _, model, grad in self._rows)

    def settle(self) -> None:
        if self in _open:
            rows = self._close()
            self._unscale_masters(rows)
            self._unscale_others(rows)

    @contextlib.contextmanager
    def handed_over(self) -> Iterator[None]:
        """Around the step. Parameters without a master keep their gradients after it, so those are unscaled then."""
        rows = self._close()
        try:
            yield
        except BaseException:
            self._unscale_masters(rows)
            raise
        finally:
            self._unscale_others(rows)

    def _close(self) -> list[Row]:
        _open.remove(self)
        self._set_classes(nn.Parameter, Tensor)
        rows, self._rows = self._rows, []
        return rows

    def _set_classes(self, of_masters: type, of_grads: type) -> None:
        for owner, model, grad in self._rows:
            if owner is not model:
                owner.__class__ = of_masters
            if grad is not None:
                grad.__class__ = of_grads

    def _unscale_masters(self, rows: list[Row]) -> None:
        with torch.inference_mode(False):
            _gradients.assign(
                [(owner, grad, None) for owner, model, grad in rows if owner is not model], 1 / self.scale
            )

    def _unscale_others(self, rows: list[Row]) -> None:
        if grads := [(grad,) for owner, model, grad in rows if owner is model and grad is not None]:
            _gradients.scale(grads, 1 / self.scale)
