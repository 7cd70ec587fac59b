"""Sums gradients over ranks, several to a message."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex import _torch
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands

_ALIGNMENT = 8  # elements, so that the kernels move 16 bytes at a time in any dtype


class Bucket:
    """The message for some parameters of one device and dtype: their gradients, then a count for each.

    A count comes back as the number of ranks that had the gradient. Only a rank that lacks one reads the counts, so
    in the usual step the host never waits for the device.
    """

    def __init__(self, params: Sequence[Tensor], in_fp32: bool) -> None:
        self.params, self.device = params, params[0].device
        dtype = torch.promote_types(params[0].dtype, torch.float32) if in_fp32 else params[0].dtype
        self._message, self._slots = _flat_like(params, dtype, _ALIGNMENT, spare=len(params))
        self._counts = self._message[-len(params) :]
        self._ones = params[0].new_ones(len(params))
        self._work: Any = None

    @torch.no_grad()
    def send(self, factor: float) -> None:
        """Starts summing factor * gradient, and leaves the gradients as they are."""
        self._wait()
        grads, slots, absent = [self._ones], [self._counts], []
        for index, (param, slot) in enumerate(zip(self.params, self._slots, strict=True)):
            if (grad := param.grad) is None:
                absent += [slot, self._counts[index]]
            elif grad.is_sparse:
                raise RuntimeError(
                    f"apex.parallel: a parameter of shape {tuple(param.shape)} has a sparse gradient; pass sparse=False"
                    " to its layer, or use torch.nn.parallel.DistributedDataParallel"
                )
            else:
                grads.append(grad)
                slots.append(slot)
        # This holds up backward, and one call of torch's takes the host less time than packing a table would.
        _torch.foreach_copy(slots, grads)
        if absent:
            _torch.foreach_zero(absent)
        if factor != 1:
            self._message[: -len(self.params)].mul_(factor)
        self._work = dist.all_reduce(self._message, async_op=True)

    def sums(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The parameters for which any rank had a gradient, and the sum for each."""
        self._wait()
        if all(param.grad is not None for param in self.params):
            return self.params, self._slots
        used = [index for index, count in enumerate(self._counts.tolist()) if count]
        return [self.params[index] for index in used], [self._slots[index] for index in used]

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()


@torch.no_grad()
def receive(buckets: Sequence[Bucket], factor: float, as_views: bool = False) -> list[Tensor]:
    """Makes each gradient factor * sum. With `as_views` they lie in new flat tensors, which are returned."""
    flats = []
    # One launch for all but the last bucket, which may still be on its way meanwhile.
    for batch in (buckets[:-1], buckets[-1:]):
        sums: list[Tensor] = []
        grads: list[Tensor] = []
        for params, slots in map(Bucket.sums, batch):
            if as_views and params:
                flat, views = _flat_like(params, params[0].dtype)
                flats.append(flat)
                for param, view in zip(params, views, strict=True):
                    param.grad = view
            sums += slots
            grads += map(_grad_of, params)
        _scale(sums, grads, factor)
    return flats


def _scale(sources: list[Tensor], targets: list[Tensor], factor: float) -> None:
    if sources:
        operands = Operands([sources, targets], [1], lambda row, _: f"a gradient of shape {sources[row].shape}")
        arithmetic.scale(operands, factor)


def into_buckets(params: Iterable[Tensor], size: float, in_fp32: bool = False) -> list[Bucket]:
    """Keeps the order, and closes each bucket once it has `size` elements."""
    closed: list[list[Tensor]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    for param in params:
        kind = param.device, param.dtype
        members, filled = filling.pop(kind, ([], 0))
        members.append(param)
        if filled + param.numel() >= size:
            closed.append(members)
        else:
            filling[kind] = members, filled + param.numel()
    return [Bucket(members, in_fp32) for members in (*closed, *(members for members, _ in filling.values()))]


def _grad_of(param: Tensor) -> Tensor:
    if (grad := param.grad) is None:
        grad = param.grad = torch.empty_like(param)
    return grad


def _flat_like(
    params: Sequence[Tensor], dtype: torch.dtype, alignment: int = 1, spare: int = 0
) -> tuple[Tensor, list[Tensor]]:
    """A flat tensor, and for each parameter a view of it with the layout of its gradient."""
    lengths = [-(-param.numel() // alignment) * alignment for param in params]
    flat = torch.zeros(sum(lengths) + spare, dtype=dtype, device=params[0].device)
    views, start = [], 0
    for param, length in zip(params, lengths, strict=True):
        strides = param.stride() if param.is_contiguous() else torch.empty_like(param).stride()
        views.append(flat.as_strided(param.shape, strides, start))
        start += length
    return flat, views
