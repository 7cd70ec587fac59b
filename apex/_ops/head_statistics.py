"""Each row's log-probability, entropy and argmax from a head's products. See csrc/xentropy/xentropy.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, cross_entropy, head_rows, op

OPTIONS = "int ignore_index, float logit_scale, float? softcap"
_forward_kernel = op.kernel(
    f"head_statistics(Tensor products, Tensor labels, {OPTIONS}, Tensor(a!) statistics, Tensor(b!) argmax) -> ()"
)
_backward_kernel = op.kernel(
    f"head_statistics_backward(Tensor(a!) products, Tensor labels, {OPTIONS}, int first_class, Tensor statistics,"
    " Tensor? grad_log_probs, Tensor? grad_entropy) -> ()"
)

#: A row's statistics: its target's log-probability, its entropy, its maximum, and its log-sum-exp less that maximum.
PER_ROW = 4
#: The argmax of an ignored row.
NO_CLASS = -1
# Its exponential is 0. As a factor beside that 0, it stands for any less: -inf would give NaN.
_LEAST_LOG = -1000.0


class Spec(NamedTuple):
    ignore_index: int
    logit_scale: float
    softcap: float | None


def portable(spec: Spec, products: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities and the entropy, in at least fp32, and the argmax."""
    return _portable_rows(spec, products, labels)[:3]


def forward(spec: Spec, products: Tensor, labels: Tensor, statistics: Tensor, argmax: Tensor) -> None:
    """Fills `statistics` and `argmax`."""
    if backend.on_kernel(products, labels):
        _forward_kernel(products, labels, *spec, statistics, argmax)
        return
    log_probs, entropy, top, maxima, log_sums = _portable_rows(spec, products, labels)
    torch.stack([log_probs, entropy, maxima, log_sums], 1, out=statistics)
    argmax.copy_(top)


def backward(
    spec: Spec, products: Tensor, labels: Tensor, first_class: int, statistics: Tensor, grad_log_probs: Tensor | None,
    grad_entropy: Tensor | None,
) -> None:  # fmt: skip
    """Overwrites the products, which may be only those of some classes from `first_class` on, with their gradient."""
    if backend.on_kernel(products, labels):
        _backward_kernel(products, labels, *spec, first_class, statistics, grad_log_probs, grad_entropy)
        return
    log_probs, entropy, maxima, log_sums = statistics.split(1, 1)
    logits = head_rows.logits_of(products, spec.logit_scale, spec.softcap)
    is_target = torch.arange(products.shape[1], device=labels.device) + first_class == labels[:, None]
    # As in the kernel, for products that are rounded otherwise than forward's were.
    log_p = torch.where(is_target, log_probs, (logits - maxima).clamp_(max=0).sub_(log_sums)).clamp_(min=_LEAST_LOG)
    p = log_p.exp()
    grads = torch.zeros_like(p) if grad_entropy is None else log_p.add_(entropy).mul_(p).mul_(-grad_entropy[:, None])
    if grad_log_probs is not None:
        grads.addcmul_(torch.where(is_target, log_probs.expm1(), p), grad_log_probs[:, None], value=-1)
    if spec.softcap is not None:
        grads *= 1 - (logits / spec.softcap).square()
    products.copy_(grads.mul_(spec.logit_scale).masked_fill_((labels == spec.ignore_index)[:, None], 0))


def _portable_rows(spec: Spec, products: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    is_ignored = labels == spec.ignore_index
    # As in the kernels, the products of an ignored row get a gradient of zero, whatever they hold.
    logits = head_rows.logits_of(products.masked_fill(is_ignored[:, None], 0), spec.logit_scale, spec.softcap)
    losses, maxima, log_sums = cross_entropy.portable_rows(cross_entropy.Spec(0.0, None), logits, labels)
    log_p = logits.log_softmax(1).clamp(min=_LEAST_LOG)
    entropy = -(log_p.exp() * log_p).sum(1)
    argmax = products.argmax(1).masked_fill(is_ignored, NO_CLASS)
    return (-losses).masked_fill(is_ignored, 0), entropy.masked_fill(is_ignored, 0), argmax, maxima, log_sums
