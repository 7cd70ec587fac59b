"""A sharded optimizer takes its parameters' gradients out of `.grad`. This is for what would look for them there."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from apex import _torch
from apex._step.bucketer import B, Bucketer, living

_USE_A_SCALER = "it keeps master weights itself, so use it alone, with torch.autocast and torch.amp.GradScaler"


class Holder(Bucketer[B]):
    #: Whether it has taken any gradient since it was last cleared.
    is_holding = False
    #: Set once a wrapper or an ordinary optimizer needs the same gradients: they then stay in `.grad` until the step.
    leaves_gradients = False
    #: Whether backward sends nothing, as under `no_sync`.
    postpones = False

    def leave_gradients(self) -> None:
        self.leaves_gradients = True


def of(params: Iterable[Tensor]) -> list[Holder[Any]]:
    """Those that take the gradient of any of `params`, which are read only if there is a sharded optimizer."""
    every = [each for each in living() if isinstance(each, Holder)]
    listed = list(params) if every else []
    return [each for each in every if any(map(each.watches, listed))]


def is_any_postponing() -> bool:
    return any(each.postpones for each in living() if isinstance(each, Holder))


def leave_gradients_of(params: Iterable[Tensor]) -> None:
    if not all(each.leaves_gradients for each in living() if isinstance(each, Holder)):
        for holder in of(params):
            holder.leave_gradients()


@_torch.disable_compiler
def refuse(who: str, optimizer: Any, cure: str = _USE_A_SCALER) -> None:
    """Raises if `who` would miss the gradients of `optimizer`, which may be any wrapper of a sharded one."""
    for holder in of(param for group in optimizer.param_groups for param in group["params"]):
        raise RuntimeError(f"{who} cannot reach the gradients, which {holder.owner} takes out of .grad; {cure}")


@_torch.disable_compiler
def refuse_clipping(who: str, params: Sequence[Tensor]) -> None:
    for holder in of(params):
        if holder.is_holding:
            raise RuntimeError(
                f"{who} cannot reach the gradients, which {holder.owner} has taken out of .grad; call"
                " optimizer.clip_grad_norm(max_norm) on a DistributedFusedAdam, or give a DistributedFusedLAMB"
                " max_grad_norm"
            )
