"""`apex.optimizers.FusedSGD` with the older `step`."""

from collections.abc import Callable
from typing import Any

from apex import optimizers
from apex._ops.multi_tensor.table import Scalar
from apex.contrib.optimizers._legacy import HandedStep, PerParameter


class FusedSGD(HandedStep, optimizers.FusedSGD):
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        grads: PerParameter = None,
        output_params: PerParameter = None,
        scale: Scalar = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Steps on `grads`, or else `.grad`, divided by `scale`, and rounds the results into `output_params`.

        As upstream, it ignores `grad_norms`.
        """
        return self._step_with(closure, grads, output_params, scale)
