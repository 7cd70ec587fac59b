"""The collectives that data parallelism, model parallelism and the sharded optimizers share."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BROADCAST_BYTES = 1 << 26


# Later versions of torch warn about the names that 2.10 has for these two.
def all_gather(whole: Tensor, shard: Tensor, group: Any, async_op: bool = False) -> Any:
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(whole, shard, group=group, async_op=async_op)


def reduce_scatter(shard: Tensor, whole: Tensor, group: Any, async_op: bool = False) -> Any:
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(shard, whole, group=group, async_op=async_op)


@torch.no_grad()
def on_flattened(tensors: Iterable[Tensor], change: Callable[[Tensor], object]) -> None:
    """Joins the tensors of each dtype and device, has `change` write to the result, and copies it back."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for alike in kinds.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        change(flat)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def copy_from_first_rank(owner: str, params: Sequence[Tensor], group: Any) -> None:
    """Gives every rank the first one's values, once their parameters are known to be alike."""
    if not params or dist.get_world_size(group) == 1:
        return
    _check_alike(owner, params, group)
    first = dist.get_global_rank(group, 0)
    ends = itertools.accumulate(param.nbytes for param in params)
    for _, batch in itertools.groupby(zip(ends, params, strict=True), lambda pair: pair[0] // _BROADCAST_BYTES):
        on_flattened((param for _, param in batch), lambda flat: dist.broadcast(flat, first, group))


def _check_alike(owner: str, params: Sequence[Tensor], group: Any) -> None:
    """Messages of unequal size would hang or end the process, and unequal strides would scramble the gradients."""
    forms = [
        (param.dtype, param.requires_grad, param.shape, param.is_contiguous() or param.stride()) for param in params
    ]
    digest = zlib.crc32(repr(forms).encode())
    extremes = torch.tensor([digest, -digest], device=params[0].device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() != [digest, -digest]:
        raise RuntimeError(
            f"{owner}: the parameters differ between ranks in number, shape, dtype, layout or requires_grad (rank"
            f" {dist.get_rank()} has {len(params)}, of {sum(map(Tensor.numel, params))} elements);"
            " build the same model on each"
        )
