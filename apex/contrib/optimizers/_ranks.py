"""The process groups of a sharded optimizer, and the collectives that it needs."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BROADCAST_BYTES = 1 << 26


class Ranks:
    """State is split over the group `sharding` and repeated over `replicating`; together they make up `group`."""

    def __init__(self, owner: str, group: Any = None, sharding: Any = None, replicating: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{owner}: there is no process group; call torch.distributed.init_process_group first, or use"
                " apex.optimizers in a single process"
            )
        if any(given is not None and dist.get_rank(given) < 0 for given in (group, sharding, replicating)):
            raise RuntimeError(f"{owner}: rank {dist.get_rank()} was given a group that it is not in; pass its own")
        self.owner = owner
        self.group: Any = dist.group.WORLD if group is None else group
        self.sharding = self.group if sharding is None else sharding
        self.replicating = replicating
        self.size, self.shards = dist.get_world_size(self.group), dist.get_world_size(self.sharding)
        self.replicas = 1 if replicating is None else dist.get_world_size(replicating)
        #: Which of the shards is this rank's.
        self.shard = dist.get_rank(self.sharding)
        if self.shards * self.replicas != self.size:
            raise RuntimeError(
                f"{owner}: distributed_process_group has {self.shards} ranks and redundant_process_group"
                f" {self.replicas}; their product must be the {self.size} of process_group"
            )

    @torch.no_grad()
    def broadcast(self, params: Sequence[Tensor]) -> None:
        """Gives every rank the first rank's values."""
        if self.size == 1 or not params:
            return
        self._check_alike(params)
        ends = itertools.accumulate(param.nbytes for param in params)
        keyed = [((end // _BROADCAST_BYTES, param.dtype), param) for end, param in zip(ends, params, strict=True)]
        batches: dict[object, list[Tensor]] = {}
        for key, param in keyed:
            batches.setdefault(key, []).append(param)
        for batch in batches.values():
            flat = torch.cat([param.reshape(-1) for param in batch])
            dist.broadcast(flat, dist.get_global_rank(self.group, 0), self.group)
            for param, values in zip(batch, flat.split([param.numel() for param in batch]), strict=True):
                param.copy_(values.view(param.shape))

    def sum_over_shards(self, values: Tensor) -> Tensor:
        """In place."""
        if self.shards > 1:
            dist.all_reduce(values, group=self.sharding)
        return values

    def start_reduce_scatter(self, whole: Tensor) -> tuple[Tensor, Any]:
        """This rank's shard of the sum of `whole`, and the work to wait for first, if any."""
        if self.shards == 1:
            return whole, None
        shard = whole.new_empty(len(whole) // self.shards)
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed after 2.10
        return shard, collective(shard, whole, group=self.sharding, async_op=True)

    def start_sum_over_replicas(self, shard: Tensor) -> Any:
        return dist.all_reduce(shard, group=self.replicating, async_op=True) if self.replicas > 1 else None

    def start_all_gather(self, whole: Tensor) -> Any:
        """Fills in the other ranks' shards of `whole`."""
        if self.shards == 1:
            return None
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return collective(whole, self.own_part(whole), group=self.sharding, async_op=True)

    def gathered(self, shard: Tensor) -> Tensor:
        if self.shards == 1:
            return shard
        whole = shard.new_empty(len(shard) * self.shards)
        self.own_part(whole).copy_(shard)
        wait(self.start_all_gather(whole))
        return whole

    def own_part(self, whole: Tensor) -> Tensor:
        return whole.view(self.shards, len(whole) // self.shards)[self.shard]

    def _check_alike(self, params: Sequence[Tensor]) -> None:
        """Collectives of unequal sizes would hang or end the process."""
        forms = [(tuple(param.shape), dense_strides(param), param.dtype, param.requires_grad) for param in params]
        digest = zlib.crc32(repr(forms).encode())
        extremes = torch.tensor([digest, -digest], device=params[0].device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum() != 0:
            raise RuntimeError(
                f"{self.owner}: the parameters differ between ranks in number, shape, layout, dtype or requires_grad;"
                " build the same model on every rank"
            )


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor with its dimensions in the same order in memory."""
    return torch.empty_like(tensor, device="meta").stride()


def wait(work: Any) -> None:
    if work is not None:
        work.wait()
