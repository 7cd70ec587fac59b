"""The pool that upstream's halo exchangers are given. Ours send messages, and take nothing from it."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex.parallel import _groups


class _OfAnotherRank(Tensor):
    """Stands for memory that this rank cannot reach, so it refuses a write, which would never arrive."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = [*args[:1]] * is_in_place + [(kwargs or {}).get("out")]
        if any(isinstance(each, cls) for each in written):
            raise RuntimeError(
                f"PeerMemoryPool: {name} would write to another rank's tensor, and ranks share no memory; send it with"
                " torch.distributed, or use a halo exchanger"
            )
        return super().__torch_function__(func, types, args, kwargs)


class PeerMemoryPool:
    """Hands out a tensor for each of `peer_ranks`, by default this machine's ranks. No other rank can see them.

    The two sizes are hints: torch's allocator provides the memory.
    """

    def __init__(self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None) -> None:
        if peer_ranks is None:
            world = _groups.world_size("PeerMemoryPool")
            local = int(os.environ.get("LOCAL_WORLD_SIZE", world))  # set by torchrun
            first = dist.get_rank() // local * local
            peer_ranks = range(first, min(first + local, world))
        self.static_size, self.dynamic_size, self.peer_ranks = static_size, dynamic_size, list(peer_ranks)

    def reset(self) -> None:
        """Has nothing to do: a tensor's memory is freed with its last reference."""

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """Zeros on the current GPU, or without one on the CPU. `dynamic` is a hint."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        layout = torch.channels_last if channels_last else torch.contiguous_format
        tensors = [
            torch.empty(shape, dtype=dtype, device=device, memory_format=layout).zero_() for _ in self.peer_ranks
        ]
        if not _groups.is_running():
            return tensors
        pairs = zip(tensors, self.peer_ranks, strict=True)
        return [tensor if rank == dist.get_rank() else tensor.as_subclass(_OfAnotherRank) for tensor, rank in pairs]
