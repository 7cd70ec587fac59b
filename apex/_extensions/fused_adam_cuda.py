"""The older one-tensor Adam that fairseq calls."""

import math

from torch import Tensor

from apex._ops.multi_tensor import rules
from apex._ops.multi_tensor.calls import checked_count, extension_function
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, update

__all__ = ["adam"]

_NAME = "fused_adam_cuda.adam"
_COLUMNS = ("g", "p", "p_copy", "m", "v")


@extension_function
def adam(
    p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: Scalar,
    grad_scale: Scalar, step: int, mode: int, bias_correction: int, decay: Scalar,
) -> None:  # fmt: skip
    """Adam on g / grad_scale, with eps inside the root (mode 0) or after it (1). A non-empty `p_copy` receives p.

    Bias correction scales the learning rate, and so the weight decay too.
    """
    betas = rules.checked_betas(_NAME, (beta1, beta2))
    if bias_correction:
        count = float(checked_count(_NAME, float(step), True))
        lr = lr * math.sqrt(1 - betas[1] ** count) / (1 - betas[0] ** count)
    rule = rules.Adam.of(rules.decay(decay, True), betas, eps, corrected=False)
    if not mode:
        rule = rule._replace(eps=0.0, eps_inside_root=eps)
    columns = [[g], [p], [p_copy] if p_copy.numel() else None, [m], [v]]
    operands = Operands(columns, range(1, 5), lambda _, column: f"{_NAME}: {_COLUMNS[column]}")
    update(operands, rule, Step(lr, grad_factor=1 / grad_scale))
