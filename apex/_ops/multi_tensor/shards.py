"""Lets passes run on the local shards of DTensors, and joins what they measure across ranks."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from apex import _torch
from apex._ops.multi_tensor.table import Columns


class _Split(NamedTuple):
    """A device mesh, and those of its dimensions along which a tensor is sharded."""

    mesh: Any
    dims: tuple[int, ...]


class Shards:
    """Columns in which each row of DTensors that are all placed alike is replaced by its local tensors.

    Any other row stays as it is. That depends on placements alone, so every rank makes the same collective calls.
    """

    def __init__(self, columns: Columns, kind: type) -> None:
        present = [column for column in columns if column is not None]
        known: dict[tuple[int, Any], _Split | None] = {}
        splits = [_split_of(row, kind, known) for row in zip(*present, strict=True)]
        self.columns: Columns = [
            column and [_local(tensor) if split else tensor for tensor, split in zip(column, splits, strict=True)]
            for column in columns
        ]
        self._spans: dict[_Split, list[slice]] = {}
        start = 0
        for split, rows in itertools.groupby(splits):
            stop = start + len(list(rows))
            if split and split.dims:
                self._spans.setdefault(split, []).append(slice(start, stop))
            start = stop

    @classmethod
    def of(cls, columns: Columns) -> "Shards | None":
        """None unless the first column has a DTensor."""
        kind = dtensor_type()
        return cls(columns, kind) if kind and kind in map(type, columns[0] or ()) else None

    def join_norms(self, norms: Tensor, maximum: bool) -> None:
        """Turns the shards' norms, of shape [norms, rows], into those of the whole tensors."""
        for split, spans in self._spans.items():
            own = torch.cat([norms[:, span] for span in spans], dim=1)
            if maximum:  # back ends may drop a NaN from a maximum
                whole = _reduced(own.nan_to_num(nan=torch.inf, posinf=torch.inf), split, dist.ReduceOp.MAX)
            else:
                whole = _reduced(own.square(), split, dist.ReduceOp.SUM).sqrt()
            for span, part in zip(spans, whole.split([span.stop - span.start for span in spans], dim=1), strict=True):
                norms[:, span] = part

    def join_flag(self, flag: Tensor) -> None:
        for split in self._spans:
            flag.copy_(_reduced(flag.clone(), split, dist.ReduceOp.MAX))


def dtensor_type() -> Any:
    """Importing DTensor takes a second, and none can exist until the program has."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def placed_like(whole: Tensor, like: Any) -> Tensor:
    """A tensor that every rank has whole, as a DTensor that is placed like another. It does not communicate.

    A DTensor is redistributed, if it is placed otherwise.
    """
    mesh, placements = like.device_mesh, like.placements
    if type(whole) is type(like):
        return cast(Any, whole).redistribute(mesh, placements)
    return replicated(whole.to(like.device), mesh).redistribute(placements=placements)


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return _local(tensor) if type(tensor) is dtensor_type() else tensor


def as_shard_of(local: Tensor, like: Any) -> Tensor:
    """A DTensor like another, of which this rank holds `local`. `from_local` would move an offloaded shard."""
    whole = torch.empty_like(like, dtype=local.dtype)
    _local(whole).copy_(local)
    return whole


def replicated(value: Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _local(tensor: Any) -> Tensor:
    local = _torch.local_shard(tensor)
    # The result of a redistribution may still be on its way.
    return local if type(local) is Tensor or not hasattr(local, "wait") else local.wait()


def _split_of(row: Sequence[Any], kind: type, known: dict[tuple[int, Any], _Split | None]) -> _Split | None:
    if set(map(type, row)) != {kind}:
        return None
    lead = _torch.sharding(row[0])
    for spec in map(_torch.sharding, row):
        if spec is not lead and (spec.mesh, spec.placements, spec.shape) != (lead.mesh, lead.placements, lead.shape):
            return None
    key = id(lead.mesh), lead.placements
    if key not in known:
        # The local tensors of a pending sum are not parts of its value.
        is_whole = not any(placement.is_partial() for placement in lead.placements)
        dims = tuple(
            dim
            for dim, placement in enumerate(lead.placements)
            if not placement.is_replicate() and lead.mesh.size(dim) > 1
        )
        known[key] = _Split(lead.mesh, dims) if is_whole else None
    return known[key]


def _reduced(values: Tensor, split: _Split, op: Any) -> Tensor:
    """Shards that are offloaded to the CPU still communicate on the mesh's devices."""
    if split.mesh.get_coordinate() is None:
        return values
    shared = values if values.device.type == split.mesh.device_type else values.to(split.mesh.device_type)
    for dim in split.dims:
        dist.all_reduce(shared, op, split.mesh.get_group(dim))
    return shared.to(values.device)
