"""The two halves of cross-entropy, without autograd or padding. Callers zero the rows that they want ignored."""

import torch
from torch import Tensor

import apex
from apex._ops import cross_entropy

__version__ = apex.__version__


@torch.no_grad()
def forward(input: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """Each row's loss and log-sum-exp. Both are at least float32, so ``half_to_float`` has no effect."""
    cross_entropy.check(input, labels, smoothing)
    losses, (_, _, maxima, log_sums) = cross_entropy.forward(cross_entropy.Spec(smoothing, None), input, labels)
    return [losses, maxima + log_sums]


@torch.no_grad()
def backward(grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The gradient of the logits, given the log-sum-exp from `forward`."""
    cross_entropy.check(logits, labels, smoothing, grad_loss=grad_loss, max_log_sum_exp=max_log_sum_exp)
    nothing_more = torch.zeros_like(max_log_sum_exp)
    saved = (logits, labels, max_log_sum_exp, nothing_more)
    return cross_entropy.backward(cross_entropy.Spec(smoothing, None), saved, (True, False), grad_loss)[0]
