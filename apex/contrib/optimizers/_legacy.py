"""The older `step`, which is handed gradients, a loss scale and tensors that receive the new weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.table import Scalar
from apex._step import scaler
from apex.optimizers._base import FusedOptimizer

#: A list per parameter group, or with one group a flat list or generator.
PerParameter = Iterable[Any] | None


class HandedStep(FusedOptimizer):
    def _step_with(
        self, closure: Callable[[], Any] | None, grads: PerParameter, outputs: PerParameter, scale: Scalar
    ) -> Any:
        name = type(self).__name__
        if not (scale.numel() == 1 if isinstance(scale, Tensor) else scale > 0):
            raise ValueError(f"{name}: scale is {scale!r}; give a positive number, or a tensor of one element")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        request = scaler.request_of(self, None)
        if grads is not None:
            handed = self._by_parameter("grads", grads)
            request = request._replace(gradients_of=lambda params: list(map(handed.get, params)))
        if outputs is not None:
            request = request._replace(outputs=self._by_parameter("output_params", outputs))
        total = scale if request.scale is None else scale * request.scale
        self._fused_step(request._replace(scale=total, stores_gradients=request.scale is not None))
        return loss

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
