import torch

import apex._ops.head_statistics  # noqa: F401
from apex import _native
from tests.stand_ins.operands import check, read, require, stand_in, write


def _problem(logits, labels, padding_label, **per_row):
    """The logits, which of them are targets, and which rows are padding."""
    is_adjacent = logits.dim() == 2 and (logits.shape[1] <= 1 or logits.stride(1) == 1 or logits.numel() == 0)
    require(is_adjacent and logits.dtype in _native.KERNEL_DTYPES, "2-D logits whose classes are adjacent")
    check(len(logits), torch.int64, labels=labels)
    check(len(logits), torch.float32, **per_row)
    labels = labels.view(len(logits), 1)
    is_padding = torch.zeros_like(labels, dtype=torch.bool) if padding_label is None else labels == padding_label
    return read(logits), torch.arange(logits.shape[1]) == labels, is_padding


@stand_in
def cross_entropy_forward(logits, labels, smoothing, padding_label, maxima, log_sums, losses):
    x, is_target, is_padding = _problem(logits, labels, padding_label, maxima=maxima, log_sums=log_sums, losses=losses)
    maximum = x.amax(1, keepdim=True)
    below = maximum - x
    log_sum = (-below).logsumexp(1, keepdim=True)
    loss = below.masked_fill(~is_target, 0).sum(1, keepdim=True).masked_fill(~is_target.any(1, keepdim=True), torch.nan)
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing * below.mean(1, keepdim=True)
    for output, values in ((maxima, maximum), (log_sums, log_sum), (losses, log_sum + loss)):
        write(output, values.masked_fill(is_padding, 0))


def _gradient(logits, labels, smoothing, padding_label, maxima, log_sums, grads):
    x, is_target, is_padding = _problem(logits, labels, padding_label, maxima=maxima, log_sums=log_sums, grads=grads)
    maximum, log_sum, grad = (read(tensor, len(x), 1) for tensor in (maxima, log_sums, grads))
    excess = (x - maximum - log_sum).exp() - (1 - smoothing) * is_target.double() - smoothing / x.shape[1]
    return (grad * excess).masked_fill(is_padding, 0)


@stand_in
def cross_entropy_backward(logits, *rest):
    *problem, grad_logits = rest
    check(logits.numel(), logits.dtype, grad_logits=grad_logits)
    write(grad_logits, _gradient(logits, *problem))


def _head_problem(products, labels, ignore_index, logit_scale, softcap, **per_row):
    """As `_problem`, and the logits' slope."""
    u, is_target, is_padding = _problem(products, labels, ignore_index, **per_row)
    require(len(u) <= 1 or products.stride(0) >= u.shape[1], "rows that do not overlap")
    require(u.shape[1] > 0, "from 1 to 2^31 - 1 classes")
    x = logit_scale * u if softcap is None else softcap * (logit_scale * u / softcap).tanh()
    return x, is_target, is_padding, logit_scale * (1 if softcap is None else 1 - (x / softcap).square())


@stand_in(updates=["products"])
def head_cross_entropy(products, labels, smoothing, ignore_index, logit_scale, softcap, z_loss, grad_losses, losses):
    x, is_target, is_padding, slope = _head_problem(products, labels, ignore_index, logit_scale, softcap, losses=losses)
    total, expected = x.logsumexp(1, keepdim=True), (1 - smoothing) * is_target.double() + smoothing / x.shape[1]
    loss = total + z_loss * total.square() - (expected * x.masked_fill(expected == 0, 0)).sum(1, keepdim=True)
    write(losses, loss.masked_fill(~is_target.any(1, keepdim=True), torch.nan).masked_fill(is_padding, 0))
    if grad_losses is not None:
        check(len(x) if grad_losses.dim() else 1, torch.float32, grad_losses=grad_losses)
        excess = (x - total).exp() * (1 + 2 * z_loss * total) - expected
        write(products, (grad_losses.double().view(-1, 1) * excess * slope).masked_fill(is_padding, 0))


@stand_in
def head_statistics(products, labels, ignore_index, logit_scale, softcap, statistics, argmax):
    x, is_target, is_padding, _ = _head_problem(products, labels, ignore_index, logit_scale, softcap)
    check(4 * len(x), torch.float32, statistics=statistics)
    check(len(x), torch.int64, argmax=argmax)
    log_p, maximum = x.log_softmax(1), x.amax(1)
    log_prob = log_p.masked_fill(~is_target, 0).sum(1).masked_fill(~is_target.any(1), torch.nan)
    columns = [log_prob, torch.special.entr(log_p.exp()).sum(1), maximum, (x - maximum[:, None]).logsumexp(1)]
    write(statistics, torch.stack(columns, 1).masked_fill(is_padding, 0))
    write(argmax, products.argmax(1, keepdim=True).masked_fill(is_padding, -1))


@stand_in(updates=["products"])
def head_statistics_backward(products, labels, ignore_index, logit_scale, softcap, first_class, statistics, *grads):
    per_row = dict(zip(("grad_log_probs", "grad_entropy"), grads, strict=True))
    x, _, is_padding, slope = _head_problem(products, labels, ignore_index, logit_scale, softcap, **per_row)
    require(first_class >= 0, "a first class that is not negative")
    check(4 * len(x), torch.float32, statistics=statistics)
    log_prob, entropy, maximum, log_sum = read(statistics, len(x), 4).split(1, 1)
    grad_log_prob, grad_entropy = (0 if grad is None else read(grad, len(x), 1) for grad in grads)
    is_target = first_class + torch.arange(x.shape[1]) == labels.view(len(x), 1)
    p = torch.where(is_target, log_prob, (x - maximum).clamp(max=0) - log_sum).exp()
    grad = grad_log_prob * (is_target.double() - p) + grad_entropy * (torch.special.entr(p) - p * entropy)
    write(products, (grad * slope).masked_fill(is_padding, 0))
