"""Softmax cross-entropy with label smoothing. The formulas are in csrc/xentropy/xentropy.h.

A row's log-sum-exp is kept as two numbers, its maximum and the rest: their sum would round the rest away when the
logits are large.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend, op

_PROBLEM = "Tensor logits, Tensor labels, float smoothing, int? padding_label"
_forward_kernel = op.kernel(
    f"cross_entropy_forward({_PROBLEM}, Tensor(a!) maxima, Tensor(b!) log_sums, Tensor(c!) losses) -> ()"
)
_backward_kernel = op.kernel(
    f"cross_entropy_backward({_PROBLEM}, Tensor maxima, Tensor log_sums, Tensor grad_losses, Tensor(a!) grad_logits)"
    " -> ()"
)

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Spec(NamedTuple):
    smoothing: float
    padding_label: int | None


def check(logits: Tensor, labels: Tensor, smoothing: float, **per_row: Tensor) -> None:
    """Raises unless the labels, and each named tensor, have one entry for each row of logits."""
    if not logits.is_floating_point() or labels.dtype not in _LABEL_DTYPES:
        raise RuntimeError(
            f"cross-entropy takes floating logits and integer labels, not {logits.dtype} and {labels.dtype}; "
            "use torch.nn.functional.cross_entropy for class probabilities"
        )
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"cross-entropy's smoothing is {smoothing}; it must lie between 0 and 1")
    for name, tensor in {"labels": labels, **per_row}.items():
        if logits.dim() != 2 or tensor.dim() != 1 or (not _torch.is_tracing() and tensor.shape[0] != logits.shape[0]):
            raise RuntimeError(
                f"cross-entropy takes logits [N, V] and {name} [N], not {list(logits.shape)} and "
                f"{list(tensor.shape)}; flatten any other dimensions into N"
            )
        if tensor.device != logits.device:
            raise RuntimeError(f"cross-entropy has logits on {logits.device}; move {name} there from {tensor.device}")
    if not _torch.is_tracing() and logits.shape[1] == 0:
        raise RuntimeError(f"cross-entropy needs at least one class, but the logits are {list(logits.shape)}")


def forward(spec: Spec, logits: Tensor, labels: Tensor) -> tuple[Tensor, op.Saved]:
    """Each row's loss. It saves the logits, the labels, each row's maximum, and its log-sum-exp less that maximum."""
    if backend.why_not_kernels(logits, labels):
        losses, maxima, log_sums = portable_rows(spec, logits, labels)
    else:
        losses = logits.new_empty(logits.shape[0], dtype=torch.float32)
        maxima, log_sums = torch.empty_like(losses), torch.empty_like(losses)
        _forward_kernel(_with_adjacent_classes(logits), labels.long().contiguous(), *spec, maxima, log_sums, losses)
    return losses, (logits, labels, maxima, log_sums)


def backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad_losses: Tensor) -> tuple[Tensor, None]:
    logits, labels, maxima, log_sums = saved
    if backend.why_not_kernels(logits, labels, grad_losses, maxima, log_sums):
        probabilities = (_widen(logits) - maxima[:, None] - log_sums[:, None]).exp()
        return _gradient(spec, grad_losses, probabilities, labels).to(logits.dtype), None
    grad_logits = backend.new_contiguous(logits)
    _backward_kernel(
        _with_adjacent_classes(logits),
        labels.long().contiguous(),
        *spec,
        maxima.float().contiguous(),
        log_sums.float().contiguous(),
        grad_losses.float().contiguous(),
        grad_logits,
    )
    return grad_logits, None


def portable(spec: Spec, logits: Tensor, labels: Tensor) -> Tensor:
    return portable_rows(spec, logits, labels)[0]


def portable_rows(spec: Spec, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its maximum, and its log-sum-exp less that maximum."""
    smoothing, padding_label = spec
    logits, labels = _widen(logits), labels.long()
    if padding_label is not None:
        # Whatever a padding row holds, NaN included, must not reach a gradient.
        logits = logits.masked_fill((labels == padding_label)[:, None], 0)
    log_probabilities = logits.log_softmax(1)
    is_class = (labels >= 0) & (labels < logits.shape[1])
    maxima, top = logits.detach().max(1, keepdim=True)
    log_sums = -log_probabilities.gather(1, top).squeeze(1)
    maxima = maxima.squeeze(1)
    losses = -log_probabilities.gather(1, labels.masked_fill(~is_class, 0)[:, None]).squeeze(1)
    # A label that is no class gives a NaN loss, with the gradient of the log-sum-exp alone.
    losses = torch.where(is_class, losses, log_sums + logits.gather(1, top).squeeze(1) + torch.nan)
    if smoothing != 0:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    if padding_label is not None:
        losses = losses.masked_fill(labels == padding_label, 0)
    return losses, maxima, log_sums


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad_losses: Tensor) -> op.Gradients:
    logits, labels = saved[:2]
    wide = _widen(logits)
    if spec.padding_label is not None:
        wide = wide.masked_fill((labels.long() == spec.padding_label)[:, None], 0)
    return _gradient(spec, grad_losses, wide.softmax(1), labels).to(logits.dtype), None


def _gradient(spec: Spec, grad_losses: Tensor, probabilities: Tensor, labels: Tensor) -> Tensor:
    smoothing, padding_label = spec
    labels, classes = labels.long()[:, None], probabilities.shape[1]
    is_target = torch.arange(classes, device=labels.device) == labels
    excess = probabilities - smoothing / classes
    grads = grad_losses[:, None] * torch.where(is_target, excess - (1 - smoothing), excess)
    return grads if padding_label is None else grads.masked_fill(labels == padding_label, 0)


def _widen(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


def _with_adjacent_classes(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


CROSS_ENTROPY = op.Op(
    "SoftmaxCrossEntropyLoss",
    portable=portable,
    forward=forward,
    backward=backward,
    portable_backward=_portable_backward,
)
