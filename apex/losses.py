"""Losses fused with the layer before them."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend, head_rows, head_statistics
from apex._ops import linear_cross_entropy as _op
from apex._ops import linear_log_probs as _log_probs

__all__ = ["LogProbs", "linear_cross_entropy", "linear_log_probs"]

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    num_items_in_batch: Tensor | float | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """``F.cross_entropy`` of ``F.linear(input, weight, bias)``, in fp32, with a chunk of the logits at a time.

    Args:
        input: [..., H].
        weight: [V, H].
        target: [...], the class of each row. One that is neither a class nor `ignore_index` has a NaN loss.
        num_items_in_batch: what "mean" divides by, in place of the number of targets that are not ignored. Under
            gradient accumulation, pass that number for all the micro-batches together.
        chunk_size: how many rows of logits exist at a time; by default from 1024 to a few times H.
        softcap: the logits are ``softcap * tanh(logit_scale * F.linear(...) / softcap)``.
        logit_scale: multiplies the logits, before any cap.
        z_loss: this times the square of its logits' logsumexp is added to the loss of each row that is not ignored.
    """
    _check_options(reduction, label_smoothing, num_items_in_batch, chunk_size)
    _check_logit_options("linear_cross_entropy", softcap, z_loss, logit_scale=logit_scale)
    hidden, labels, dtype = _rows("linear_cross_entropy", input, weight, target, bias)
    cap = None if softcap is None else float(softcap)
    rows = head_rows.Spec(float(label_smoothing), ignore_index, float(logit_scale), cap, float(z_loss))
    spec = _op.Spec(rows, dtype, chunk_size, reduction != "none", _op.wanted_gradients(hidden, weight, bias))
    loss = _op.reduced(spec, hidden, weight, bias, labels, reduction, num_items_in_batch)
    return loss.view(target.shape) if reduction == "none" else loss


class LogProbs(NamedTuple):
    """Each has the target's shape. On ignored rows they are 0, 0 and -1."""

    log_probs: Tensor
    entropy: Tensor
    argmax: Tensor


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
) -> LogProbs:
    """Under the softmax of ``F.linear(input, weight, bias)``, each row's log-probability of its target, its entropy,
    and its likeliest class. The first two are fp32 and differentiable. A chunk of the logits exists at a time.

    Args:
        input: [..., H].
        weight: [V, H].
        target: [...], the class of each row. One that is neither a class nor `ignore_index` has a NaN log-probability.
        temperature: divides the logits, after any cap.
        softcap: the logits are ``softcap * tanh(logit_scale * F.linear(...) / softcap)``.
        logit_scale: multiplies the logits, before any cap.
    """
    _check_logit_options("linear_log_probs", softcap, 0.0, logit_scale=logit_scale, temperature=temperature)
    hidden, labels, dtype = _rows("linear_log_probs", input, weight, target, bias)
    # Dividing the capped logits is dividing both the scale and the cap.
    cap = None if softcap is None else float(softcap / temperature)
    spec = _log_probs.Spec(head_statistics.Spec(ignore_index, float(logit_scale / temperature), cap), dtype)
    return LogProbs(
        *[each.view(target.shape) for each in _log_probs.LINEAR_LOG_PROBS(spec, hidden, weight, bias, labels)]
    )


def _rows(
    caller: str, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, torch.dtype]:
    """Checks the tensors, and returns the input as [N, H], the target as [N], and the dtype of the logits."""
    if not _torch.is_tracing():
        _check_tensors(caller, input, weight, target, bias)
    dtype = _logits_dtype(caller, input, weight, bias)
    return input.flatten(0, -2) if input.dim() > 1 else input[None], target.flatten().long(), dtype


def _check_logit_options(caller: str, softcap: float | None, z_loss: float, **factors: float) -> None:
    for name, value in (("softcap", softcap), ("z_loss", z_loss), *factors.items()):
        if isinstance(value, Tensor):
            raise TypeError(f"{caller}: {name} is a tensor, which would get no gradient; pass a number")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{caller}: softcap is {softcap}; give a positive number, or None for no cap")
    for name, value in factors.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{caller}: {name} is {value}; it must be positive and finite")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"{caller}: z_loss is {z_loss}; it must be finite and not negative")


def _check_options(reduction: str, smoothing: float, items: Tensor | float | None, chunk_size: int | None) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'linear_cross_entropy: reduction is {reduction!r}; use "mean", "sum" or "none"')
    if not 0 <= smoothing <= 1:
        raise ValueError(f"linear_cross_entropy: label_smoothing is {smoothing}; it must lie between 0 and 1")
    if items is not None and reduction != "mean":
        raise ValueError(f'linear_cross_entropy: num_items_in_batch needs reduction="mean", not {reduction!r}')
    if isinstance(items, Tensor) and not torch.jit.is_tracing() and items.numel() != 1:
        raise ValueError(f"linear_cross_entropy: num_items_in_batch is {list(items.shape)}; sum it to one number")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"linear_cross_entropy: chunk_size is {chunk_size!r}; give a positive integer, or None")


def _check_tensors(caller: str, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    if target.dtype not in _LABEL_DTYPES:
        raise RuntimeError(
            f"{caller}: target is {target.dtype}; pass integer classes, or use "
            "torch.nn.functional.cross_entropy for class probabilities"
        )
    if weight.dim() != 2 or weight.shape[0] == 0 or input.shape != (*target.shape, weight.shape[1]):
        raise RuntimeError(
            f"{caller} takes input [..., H], weight [V, H] with V > 0, and target [...], not "
            f"{list(input.shape)}, {list(weight.shape)} and {list(target.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{caller}: bias is {list(bias.shape)}; it must be [{weight.shape[0]}]")
    for name, tensor in (("weight", weight), ("target", target), ("bias", bias)):
        if tensor is not None and tensor.device != input.device:
            raise RuntimeError(f"{caller}: input is on {input.device}; move {name} there from {tensor.device}")


def _logits_dtype(caller: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """What ``F.linear`` would return."""
    dtypes = [backend.autocast_dtype(x) or x.dtype for x in (input, weight, bias) if x is not None]
    if not dtypes[0].is_floating_point or any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(
            f"{caller}: input, weight and any bias are {dtypes}; convert them to one floating dtype, "
            "or call it under autocast"
        )
    return dtypes[0]
