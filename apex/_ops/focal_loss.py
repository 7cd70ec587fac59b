"""The sigmoid focal loss. The formulas are in csrc/focal_loss/focal_loss.h."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from apex._ops import backend, indices

_PROBLEM = (
    "Tensor logits, Tensor targets, Tensor positives, int real_classes, float alpha, float gamma, float smoothing"
)
_library = torch.library.Library("apex", "FRAGMENT")
_library.define(f"focal_loss_forward({_PROBLEM}, Tensor(a!) partials, Tensor(b!) loss) -> ()")
_library.define(f"focal_loss_backward({_PROBLEM}, Tensor grad_loss, Tensor(a!) grad_logits) -> ()")
_library.impl("focal_loss_forward", lambda *args: None, "Meta")
_library.impl("focal_loss_backward", lambda *args: None, "Meta")

_DROPPED_ROW = -2
_PARTIALS = 4096  # kPartials


class Problem(NamedTuple):
    logits: Tensor
    targets: Tensor
    positives: Tensor
    real_classes: int
    alpha: float
    gamma: float
    smoothing: float


def check(problem: Problem) -> None:
    logits, targets, positives, real_classes, _, _, smoothing = problem
    indices.check_integers("focal_loss", logits.device, targets=targets)
    if not logits.is_floating_point():
        raise RuntimeError(f"focal_loss: the logits are {logits.dtype}; pass floating ones")
    if not isinstance(positives, Tensor) or positives.device != logits.device:
        raise RuntimeError(f"focal_loss: the positives' sum is {positives!r}; pass a tensor on {logits.device}")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"focal_loss: label_smoothing is {smoothing}; it must lie between 0 and 1")
    if torch.jit.is_tracing():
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


def on_kernel(problem: Problem) -> bool:
    # The positives' sum is converted, so its dtype has no say.
    return backend.on_kernel(problem.logits, problem.targets) and backend.takes_function(problem.positives)


def forward(problem: Problem) -> Tensor:
    """The loss. The kernel's has no gradient."""
    if not on_kernel(problem):
        return portable_forward(problem)
    partials, loss = (problem.logits.new_empty(shape, dtype=torch.float32) for shape in ((_PARTIALS,), ()))
    torch.ops.apex.focal_loss_forward.default(*_operands(problem), partials, loss)
    return loss


def backward(problem: Problem, grad_loss: Tensor) -> Tensor:
    if not (on_kernel(problem) and backend.backward_on_kernel(grad_loss)):
        return _portable_backward(problem, grad_loss)
    grad_logits = problem.logits.new_empty(problem.logits.shape)
    torch.ops.apex.focal_loss_backward.default(*_operands(problem), grad_loss, grad_logits)
    return grad_logits


def portable_forward(problem: Problem) -> Tensor:
    """`forward` in torch's operators, differentiable to any order."""
    targets = problem.targets.long()
    indices.require(targets < problem.logits.shape[-1], targets, "focal_loss: a target must be a class or negative")
    z, is_target, ignored = _signed_logits(problem)
    terms = (problem.gamma * logsigmoid(z)).exp() * _entropy(z, problem.smoothing)
    terms = torch.where(is_target, problem.alpha * terms, (1 - problem.alpha) * terms)
    return terms.masked_fill(ignored, 0).sum() / _positives(problem, z.dtype)


def _portable_backward(problem: Problem, grad_loss: Tensor) -> Tensor:
    z, is_target, ignored = _signed_logits(problem)
    of_focus = problem.gamma * (-z).sigmoid() * _entropy(z, problem.smoothing)
    slopes = (problem.gamma * logsigmoid(z)).exp() * (of_focus + z.sigmoid() - problem.smoothing / 2)
    slopes = torch.where(is_target, -problem.alpha * slopes, (1 - problem.alpha) * slopes)
    return (slopes * (grad_loss / _positives(problem, z.dtype))).masked_fill(ignored, 0).to(problem.logits.dtype)


def _signed_logits(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The logits with each target's negated, and the masks of the targets and of what does not count."""
    logits, targets = problem.logits, problem.targets.long().unsqueeze(-1)
    classes = torch.arange(logits.shape[-1], device=logits.device)
    is_target, ignored = classes == targets, (classes >= problem.real_classes) | (targets == _DROPPED_ROW)
    # Whatever is ignored, NaN included, must not reach a gradient.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(ignored, 0)
    return torch.where(is_target, -logits, logits), is_target, ignored


def _entropy(z: Tensor, smoothing: float) -> Tensor:
    return -logsigmoid(-z) - z * (smoothing / 2)


def _positives(problem: Problem, dtype: torch.dtype) -> Tensor:
    return problem.positives.detach().reshape(()).to(dtype)


def _operands(problem: Problem) -> tuple[object, ...]:
    logits, targets, _, *numbers = problem
    return logits.contiguous(), targets.long().contiguous(), _positives(problem, torch.float32), *numbers
