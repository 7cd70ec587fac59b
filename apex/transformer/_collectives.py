"""Collectives over the tensor-parallel group, without autograd. Only `start_sum_in_place` writes to its argument.

A `start_` function returns at once; calling its result waits, and gives the tensor.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops import collectives
from apex.transformer import parallel_state

Pending = Callable[[], Tensor]


def _pending(work: "dist.Work | None", result: Tensor) -> Pending:
    def finish() -> Tensor:
        if work is not None:
            work.wait()
        return result

    return finish


def _shard_length(tensor: Tensor, dim: int) -> int:
    size = parallel_state.get_tensor_model_parallel_world_size()
    if tensor.shape[dim] % size:
        raise AssertionError(
            f"dimension {dim} of a tensor of shape {list(tensor.shape)} has {tensor.shape[dim]} elements, which do not"
            f" divide among {size} tensor-parallel ranks; pad it to a multiple of {size}"
        )
    return tensor.shape[dim] // size


def start_sum_in_place(scratch: Tensor) -> Pending:
    """The sum overwrites `scratch`, which must be contiguous."""
    group = parallel_state.get_tensor_model_parallel_group()
    return _pending(dist.all_reduce(scratch, group=group, async_op=True), scratch)


def start_gather_rows(shard: Tensor) -> Pending:
    group = parallel_state.get_tensor_model_parallel_group()
    whole = shard.new_empty(group.size() * shard.shape[0], *shard.shape[1:])
    return _pending(collectives.all_gather(whole, shard.contiguous(), group=group, async_op=True), whole)


def start_sum_and_keep_rows(whole: Tensor) -> Pending:
    group = parallel_state.get_tensor_model_parallel_group()
    shard = whole.new_empty(_shard_length(whole, 0), *whole.shape[1:])
    return _pending(collectives.reduce_scatter(shard, whole.contiguous(), group=group, async_op=True), shard)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    return start_sum_in_place(tensor.clone(memory_format=torch.contiguous_format))()


def sum_and_keep_rows(whole: Tensor) -> Tensor:
    return start_sum_and_keep_rows(whole)()


def gather_rows(shard: Tensor) -> Tensor:
    return start_gather_rows(shard)()


def stack_ranks(tensor: Tensor) -> Tensor:
    """Every rank's tensor, along a new first dimension."""
    alone = parallel_state.get_tensor_model_parallel_world_size() == 1
    return tensor[None] if alone else gather_rows(tensor[None])


def gather_columns(shard: Tensor) -> Tensor:
    return torch.cat(stack_ranks(shard).unbind(), dim=-1)


def _keep(whole: Tensor, dim: int) -> Tensor:
    length = _shard_length(whole, dim)
    shard = whole.narrow(dim, parallel_state.get_tensor_model_parallel_rank() * length, length)
    # A view would keep the whole tensor alive.
    return shard.clone(memory_format=torch.contiguous_format)


def keep_rows(whole: Tensor) -> Tensor:
    return _keep(whole, 0)


def keep_columns(whole: Tensor) -> Tensor:
    return _keep(whole, -1)
