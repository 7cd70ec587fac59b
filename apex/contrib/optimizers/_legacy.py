"""The older `step`, which is handed gradients, a loss scale and tensors that receive the new weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.table import Scalar
from apex.optimizers._base import FusedOptimizer

#: A list per parameter group, or with one group a flat list or generator.
PerParameter = Iterable[Any] | None


class HandedStep(FusedOptimizer):
    _handed_grads: Mapping[Tensor, Tensor | None] | None = None
    _handed_scale: Scalar = 1.0

    def _step_with(
        self, closure: Callable[[], Any] | None, grads: PerParameter, outputs: PerParameter, scale: Scalar
    ) -> Any:
        name = type(self).__name__
        if not (scale.numel() == 1 if isinstance(scale, Tensor) else scale > 0):
            raise ValueError(f"{name}: scale is {scale!r}; give a positive number, or a tensor of one element")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        handed = {
            "_handed_scale": scale,
            "_handed_grads": None if grads is None else self._by_parameter("grads", grads),
            "_model_params": {} if outputs is None else self._by_parameter("output_params", outputs),
        }
        vars(self).update(handed)
        try:
            self._fused_step(None)
        finally:
            for key in handed:
                del vars(self)[key]
        return loss

    def _gradients_of(self, params: list[Tensor]) -> list[Tensor | None]:
        if self._handed_grads is None:
            return [param.grad for param in params]
        return [self._handed_grads.get(param) for param in params]

    def _gradient_factor(self) -> Any:
        return super()._gradient_factor() / self._handed_scale

    def _by_parameter(self, argument: str, given: Iterable[Any]) -> dict[Tensor, Tensor]:
        lists = list(given)
        if all(entry is None or isinstance(entry, Tensor) for entry in lists):
            lists = [lists]
        lists = [list(entry) for entry in lists]
        sizes = [len(entry) for entry in lists], [len(group["params"]) for group in self.param_groups]
        if sizes[0] != sizes[1]:
            raise RuntimeError(
                f"{type(self).__name__}: {argument} has lists of sizes {sizes[0]}, and the parameter groups"
                f" {sizes[1]}; pass a list per group, with an entry per parameter"
            )
        return {
            param: tensor
            for group, tensors in zip(self.param_groups, lists, strict=True)
            for param, tensor in zip(group["params"], tensors, strict=True)
            if tensor is not None
        }
