import torch

from apex._ops.softmax import future_keys
from tests.stand_ins.operands import check, read, require, stand_in, write


def _check_scores(scores, **others):
    require(scores.dim() >= 2, "scores of at least 2 dimensions")
    check(scores.numel(), scores=scores)
    check(scores.numel(), scores.dtype, **others)


@stand_in
def softmax_forward(x, mask, y, scale, causal):
    _check_scores(x, y=y)
    if x.numel() == 0:
        return
    scores = read(x) * scale
    if mask is not None:
        require(mask.dtype in (torch.bool, torch.uint8) and mask.dim() == x.dim() == 4, "a 4-D mask of bytes")
        require(mask.shape[3] == x.shape[3] and 1 in (mask.stride(3), x.shape[3]), "a mask of adjacent keys")
        scores = scores.masked_fill(mask.expand(x.shape) != 0, -torch.inf)
    if causal:
        scores = scores.masked_fill(future_keys(x), -torch.inf)
    write(y, scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0))


@stand_in
def softmax_backward(dy, y, dx, scale, causal):
    _check_scores(y, dy=dy, dx=dx)
    dy, y = read(dy, *y.shape), read(y)
    if causal:
        dy, y = (tensor.masked_fill(future_keys(y), 0) for tensor in (dy, y))
    write(dx, scale * y * (dy - (dy * y).sum(-1, keepdim=True)))
