import torch

from apex._ops import focal_loss
from tests.stand_ins.operands import check, gradients, read, require, stand_in, write


def _loss(logits, targets, positives, *options):
    """As a function of the logits."""
    spec = focal_loss.Spec(*options)
    require(logits.dim() > 0 and 0 <= spec.real_classes <= logits.shape[-1], "real_classes up to the classes")
    check(targets.numel() * logits.shape[-1], logits=logits)
    check(targets.numel(), torch.int64, targets=targets)
    check(1, torch.float32, positives=positives)
    return lambda x: focal_loss.portable(spec, x, targets.view(x.shape[:-1]), positives)


@stand_in
def focal_loss_forward(logits, *rest):
    *problem, partials, loss = rest
    check(4096, torch.float32, partials=partials)
    check(1, torch.float32, loss=loss)
    write(loss, _loss(logits, *problem)(read(logits)))


@stand_in
def focal_loss_backward(logits, *rest):
    *problem, grad_loss, grad_logits = rest
    check(1, torch.float32, grad_loss=grad_loss)
    check(logits.numel(), logits.dtype, grad_logits=grad_logits)
    write(grad_logits, *gradients(_loss(logits, *problem), [logits], grad_loss))
