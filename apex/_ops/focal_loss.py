"""The sigmoid focal loss. The formulas are in csrc/focal_loss/focal_loss.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from apex import _torch
from apex._ops import backend, indices, op

_PROBLEM = (
    "Tensor logits, Tensor targets, Tensor positives, int real_classes, float alpha, float gamma, float smoothing"
)
_forward_kernel = op.kernel(f"focal_loss_forward({_PROBLEM}, Tensor(a!) partials, Tensor(b!) loss) -> ()")
_backward_kernel = op.kernel(f"focal_loss_backward({_PROBLEM}, Tensor grad_loss, Tensor(a!) grad_logits) -> ()")

_DROPPED_ROW = -2
_PARTIALS = 4096  # kPartials


class Spec(NamedTuple):
    real_classes: int
    alpha: float
    gamma: float
    smoothing: float


def check(spec: Spec, logits: Tensor, targets: Tensor, positives: Tensor) -> None:
    real_classes, _, _, smoothing = spec
    indices.check_integers("focal_loss", logits.device, targets=targets)
    if not logits.is_floating_point():
        raise RuntimeError(f"focal_loss: the logits are {logits.dtype}; pass floating ones")
    if not isinstance(positives, Tensor) or positives.device != logits.device:
        raise RuntimeError(f"focal_loss: the positives' sum is {positives!r}; pass a tensor on {logits.device}")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"focal_loss: label_smoothing is {smoothing}; it must lie between 0 and 1")
    if _torch.is_tracing():
        return
    if logits.dim() == 0 or targets.shape != logits.shape[:-1]:
        raise RuntimeError(
            f"focal_loss takes logits [..., C] and targets [...], not {list(logits.shape)} and {list(targets.shape)}"
        )
    if positives.numel() != 1:
        raise RuntimeError(f"focal_loss: the positives' sum has shape {list(positives.shape)}; sum it to one element")
    if not 0 <= real_classes <= logits.shape[-1]:
        raise RuntimeError(
            f"focal_loss: num_real_classes is {real_classes}; it must lie between 0 and the logits' {logits.shape[-1]}"
        )


def _why_not(spec: Spec, logits: Tensor, targets: Tensor, positives: Tensor) -> str | None:
    # The positives' sum is converted, so its dtype has no say.
    return backend.why_not_kernels(logits, targets) or backend.why_not_function(positives)


def _forward(spec: Spec, *tensors: Tensor) -> tuple[Tensor, op.Saved]:
    if _why_not(spec, *tensors):  # torch.compile enters the public Function on any device
        return portable(spec, *tensors), tensors
    partials, loss = (tensors[0].new_empty(shape, dtype=torch.float32) for shape in ((_PARTIALS,), ()))
    _forward_kernel(*_operands(*tensors), *spec, partials, loss)
    return loss, tensors


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad_loss: Tensor) -> op.Gradients:
    if _why_not(spec, *saved):
        return _portable_backward(spec, saved, wanted, grad_loss)
    grad_logits = backend.new_contiguous(saved[0])
    _backward_kernel(*_operands(*saved), *spec, grad_loss, grad_logits)
    return grad_logits, None, None


def _operands(logits: Tensor, targets: Tensor, positives: Tensor) -> tuple[Tensor, ...]:
    return logits.contiguous(), targets.long().contiguous(), _scalar(positives, torch.float32)


def portable(spec: Spec, logits: Tensor, targets: Tensor, positives: Tensor) -> Tensor:
    targets = targets.long()
    indices.require(targets < logits.shape[-1], targets, "focal_loss: a target must be a class or negative")
    z, is_target, ignored = _signed_logits(spec, logits, targets)
    terms = (spec.gamma * logsigmoid(z)).exp() * _entropy(z, spec.smoothing)
    terms = torch.where(is_target, spec.alpha * terms, (1 - spec.alpha) * terms)
    return terms.masked_fill(ignored, 0).sum() / _scalar(positives, z.dtype)


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad_loss: Tensor) -> op.Gradients:
    logits, targets, positives = saved
    z, is_target, ignored = _signed_logits(spec, logits, targets)
    of_focus = spec.gamma * (-z).sigmoid() * _entropy(z, spec.smoothing)
    slopes = (spec.gamma * logsigmoid(z)).exp() * (of_focus + z.sigmoid() - spec.smoothing / 2)
    slopes = torch.where(is_target, -spec.alpha * slopes, (1 - spec.alpha) * slopes)
    return (slopes * (grad_loss / _scalar(positives, z.dtype))).masked_fill(ignored, 0).to(logits.dtype), None, None


def _signed_logits(spec: Spec, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits with each target's negated, and the masks of the targets and of what does not count."""
    targets, classes = targets.long().unsqueeze(-1), torch.arange(logits.shape[-1], device=logits.device)
    is_target, ignored = classes == targets, (classes >= spec.real_classes) | (targets == _DROPPED_ROW)
    # Whatever is ignored, NaN included, must not reach a gradient.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(ignored, 0)
    return torch.where(is_target, -logits, logits), is_target, ignored


def _entropy(z: Tensor, smoothing: float) -> Tensor:
    return -logsigmoid(-z) - z * (smoothing / 2)


def _scalar(positives: Tensor, dtype: torch.dtype) -> Tensor:
    return positives.detach().reshape(()).to(dtype)


FOCAL_LOSS = op.Op(
    "FocalLoss",
    portable=portable,
    forward=_forward,
    backward=_backward,
    portable_backward=_portable_backward,
    why_not=_why_not,
)
