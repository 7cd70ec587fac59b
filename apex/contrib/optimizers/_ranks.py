"""The process groups of a sharded optimizer, and the collectives that it needs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops import collectives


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

    @property
    def groups(self) -> list[Any]:
        return [group for group in (self.group, self.sharding, self.replicating) if group is not None]

    def sum_over_all(self, values: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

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
        return shard, collectives.reduce_scatter(shard, whole, self.sharding, async_op=True)

    def start_sum_over_replicas(self, shard: Tensor) -> Any:
        return dist.all_reduce(shard, group=self.replicating, async_op=True) if self.replicas > 1 else None

    def start_all_gather(self, whole: Tensor) -> Any:
        """Fills in the other ranks' shards of `whole`."""
        if self.shards == 1:
            return None
        return collectives.all_gather(whole, self.own_part(whole), self.sharding, async_op=True)

    def gathered(self, shard: Tensor) -> Tensor:
        if self.shards == 1:
            return shard
        whole = shard.new_empty(len(shard) * self.shards)
        self.own_part(whole).copy_(shard)
        wait(self.start_all_gather(whole))
        return whole

    def own_part(self, whole: Tensor) -> Tensor:
        return whole.view(self.shards, len(whole) // self.shards)[self.shard]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor with its dimensions in the same order in memory."""
    return torch.empty_like(tensor, device="meta").stride()


def wait(work: Any) -> None:
    if work is not None:
        work.wait()
