"""Each row's loss from a head's products, and their gradient in their place. See csrc/xentropy/xentropy.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops import backend, cross_entropy, op

OPTIONS = "float smoothing, int ignore_index, float logit_scale, float? softcap, float z_loss"
_kernel = op.kernel(
    f"head_cross_entropy(Tensor(a!) products, Tensor labels, {OPTIONS}, Tensor? grad_losses, Tensor(b!) losses) -> ()"
)


class Spec(NamedTuple):
    smoothing: float
    ignore_index: int
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0


def portable(spec: Spec, products: Tensor, labels: Tensor) -> Tensor:
    """Each row's loss, in at least fp32."""
    logits = logits_of(products, spec.logit_scale, spec.softcap)
    losses = cross_entropy.portable(cross_entropy.Spec(spec.smoothing, spec.ignore_index), logits, labels)
    if spec.z_loss == 0:
        return losses
    is_ignored = labels == spec.ignore_index
    totals = logits.masked_fill(is_ignored[:, None], 0).logsumexp(1).masked_fill(is_ignored, 0)
    return losses + spec.z_loss * totals.square()


def run(spec: Spec, products: Tensor, labels: Tensor, grad_losses: Tensor | None, losses: Tensor) -> None:
    """Fills `losses`. Given their gradient, for each or 0-D for all, it overwrites the products with theirs."""
    if backend.on_kernel(products, labels, grad_losses):
        _kernel(products, labels, *spec, grad_losses, losses)
        return
    logits = logits_of(products, spec.logit_scale, spec.softcap)
    plain = cross_entropy.Spec(spec.smoothing, spec.ignore_index)
    each, saved = cross_entropy.forward(plain, logits, labels)
    is_ignored = labels == spec.ignore_index
    totals = (saved[2] + saved[3]).masked_fill(is_ignored, 0)
    losses.copy_(each + spec.z_loss * totals.square() if spec.z_loss else each)
    if grad_losses is None:
        return
    grad_losses = grad_losses.expand(labels.shape)
    grads = cross_entropy.backward(plain, saved, (True, False), grad_losses)[0]
    if spec.z_loss:
        grads += (2 * spec.z_loss * totals * grad_losses)[:, None] * logits.softmax(1)
    if spec.softcap is not None:
        grads *= 1 - (logits / spec.softcap).square()
    products.copy_(grads.mul_(spec.logit_scale).masked_fill_(is_ignored[:, None], 0))


def logits_of(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    wide = products.to(torch.promote_types(products.dtype, torch.float32))
    if softcap is not None:
        return softcap * torch.tanh(wide * (scale / softcap))
    return wide if scale == 1 else wide * scale
