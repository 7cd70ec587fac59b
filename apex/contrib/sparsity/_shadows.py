"""What an optimizer keeps beside a parameter, and must be pruned or permuted with it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from apex._step.state import MASTER


class Shadows:
    """A view of one optimizer, or of None, as it is now. Masters come and go, so do not keep it."""

    def __init__(self, optimizer: Any) -> None:
        self._state = getattr(optimizer, "state", {})
        # amp and both FP16_Optimizers step fp32 copies in the parameters' place.
        owner = getattr(optimizer, "_amp_stash", optimizer)
        models = getattr(owner, "fp16_groups", None) or []
        copies = getattr(owner, "fp32_from_fp16_groups", None) or getattr(owner, "fp32_groups", None) or []
        self._stand_ins: dict[Tensor, Tensor] = {}
        for params, masters in zip(models, copies, strict=False):
            self._stand_ins.update(zip(params, masters, strict=True))
        self._sharded = any(
            base.__name__.startswith(("DistributedFused", "ZeroRedundancy")) for base in type(optimizer).__mro__
        )

    def values(self, param: Tensor) -> list[Tensor]:
        """The parameter, and each master copy from which a step rewrites it."""
        masters = (self._stand_ins.get(param), self._state.get(param, {}).get(MASTER))
        return [param, *(master for master in masters if master is not None and master is not param)]

    def gradients(self, param: Tensor) -> list[Tensor]:
        found = (getattr(value, name, None) for value in self.values(param) for name in ("grad", "main_grad"))
        return [grad for grad in found if grad is not None]

    def everything(self, param: Tensor) -> list[Tensor]:
        """Values, gradients and state, each once."""
        state = (tensor for value in self.values(param) for tensor in _tensors(self._state.get(value)))
        return list(dict.fromkeys([*self.values(param), *self.gradients(param), *state]))

    def can_move(self) -> bool:
        """False if the state is flattened or sharded, so that a permutation cannot reach it."""
        return not self._sharded and all(
            tensor.numel() == 1 or tensor.dim() == param.dim()
            for param, state in self._state.items()
            if isinstance(param, Tensor)
            for tensor in _tensors(state)
        )


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
