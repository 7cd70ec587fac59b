"""Cross-entropy over a vocabulary that is cut among the tensor-parallel ranks.

Each rank reduces its logits to four numbers a row with the ordinary cross-entropy op, and one all-gather shares those.
"""

import math
from typing import Any

import torch
from torch import Tensor

from apex._ops import backend, cross_entropy
from apex.transformer import parallel_state
from apex.transformer._collectives import stack_ranks
from apex.transformer.tensor_parallel.mappings import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)


class _VocabParallelCrossEntropy(torch.autograd.Function):
    """Of logits [N, C/T] and targets [N]. A share `spread` of each target's weight lies evenly on all C classes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, spread: float) -> Tensor:
        width, ranks = logits.shape[1], parallel_state.get_tensor_model_parallel_world_size()
        columns = targets - parallel_state.get_tensor_model_parallel_rank() * width
        is_own = (columns >= 0) & (columns < width)
        columns = columns.masked_fill(~is_own, 0)
        # At full smoothing, the op's loss is the mean of -log p over this shard, taken as a vocabulary of its own.
        spec = cross_entropy.Spec(1.0 if spread else 0.0, None)
        mean, (_, _, maximum, log_sum) = cross_entropy.forward(spec, logits, columns)
        own_target = logits.gather(1, columns[:, None])[:, 0].to(maximum.dtype).masked_fill(~is_own, 0)
        means, maxima, log_sums, own_targets = stack_ranks(torch.stack([mean, maximum, log_sum, own_target])).unbind(1)

        maximum = maxima.amax(0)
        log_sums = (log_sums + (maxima - maximum)).masked_fill(maxima == -math.inf, -math.inf)
        log_sum = log_sums.logsumexp(0)
        is_class = (targets >= 0) & (targets < width * ranks)
        losses = log_sum + torch.where(is_class, maximum - own_targets.sum(0), 0)
        if spread:
            losses = (1 - spread) * losses + spread * (log_sum + (means - log_sums).mean(0))

        ctx.save_for_backward(logits, columns, is_own, own_target, maximum, log_sum)
        ctx.spread, ctx.ranks = spread, ranks
        return backend.as_output(losses.to(logits.dtype))

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, is_own, own_target, maximum, log_sum = ctx.saved_tensors
        grad_losses, columns = grad_losses.to(maximum.dtype), columns[:, None]
        off_target, on_target = ctx.spread / (logits.shape[1] * ctx.ranks), 1 - ctx.spread
        if torch.is_grad_enabled():
            exps = (logits - maximum[:, None]).exp()
            total = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(exps.sum(1)))
            excess = (exps / total[:, None] - off_target).scatter_add(1, columns, is_own[:, None].to(exps) * -on_target)
            return (copy_to_tensor_model_parallel_region(grad_losses)[:, None] * excess).to(logits.dtype), None, None

        # The op would weigh a target by the shard's size, so it is shown none, and the targets are written after it.
        no_targets = torch.full_like(is_own, -1, dtype=torch.int64)
        spec = cross_entropy.Spec(ctx.spread / ctx.ranks, None)
        grads, _ = cross_entropy.backward(spec, (logits, no_targets, maximum, log_sum), (True, False), grad_losses)
        at_target = (grad_losses * ((own_target - maximum - log_sum).exp() - on_target - off_target)).to(grads.dtype)
        grads.scatter_(1, columns, torch.where(is_own[:, None], at_target[:, None], grads.gather(1, columns)))
        return grads, None, None


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The loss [...] of this rank's logits [..., C/T] against the ids [...], the same on all ranks.

    `label_smoothing` is the weight that the C - 1 wrong classes share.
    """
    if vocab_parallel_logits.dim() == 0 or vocab_parallel_logits.shape[:-1] != target.shape:
        raise RuntimeError(
            "vocab_parallel_cross_entropy takes logits [..., classes] and a target [...], not"
            f" {list(vocab_parallel_logits.shape)} and {list(target.shape)}"
        )
    if not 0 <= label_smoothing < 1:
        raise AssertionError(f"label_smoothing is {label_smoothing}; it must be at least 0 and below 1")
    logits, targets = vocab_parallel_logits.reshape(target.numel(), vocab_parallel_logits.shape[-1]), target.reshape(-1)
    cross_entropy.check(logits, targets, label_smoothing)
    classes = logits.shape[1] * parallel_state.get_tensor_model_parallel_world_size()
    spread = label_smoothing * classes / max(classes - 1, 1)
    return _VocabParallelCrossEntropy.apply(logits, targets.long(), spread).view(target.shape)
