"""Process groups, with errors that say what is missing."""

import weakref
from typing import Any

import torch.distributed as dist

# Per default group and block size, this rank's block. A new default group thus gets new blocks.
_blocks: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(owner: str) -> int:
    """The size of the default group, without which `owner` cannot work."""
    if not is_running():
        raise RuntimeError(
            f"{owner}: there is no process group; start the program with torchrun, and call"
            " torch.distributed.init_process_group first"
        )
    return dist.get_world_size()


def block_of(owner: str, size: int) -> Any:
    """This rank's group of `size` consecutive ranks. The first call for a size is collective."""
    world = world_size(owner)
    if not isinstance(size, int) or size < 1 or world % size:
        raise ValueError(f"{owner}: the group size is {size!r}; give a whole number that divides the {world} ranks")
    if size == world:
        return dist.group.WORLD
    blocks = _blocks.setdefault(dist.group.WORLD, {})
    if size not in blocks:
        groups = [dist.new_group(list(range(first, first + size))) for first in range(0, world, size)]
        blocks[size] = groups[dist.get_rank() // size]
    return blocks[size]
