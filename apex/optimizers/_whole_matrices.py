"""Brings the shards of matrices together to be orthogonalised, and takes the results back."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops.multi_tensor import shards
from apex._ops.newton_schulz import as_result
from apex.optimizers._matrices import Recipe


class Spread(NamedTuple):
    """How parameters of one shape lie on a device mesh. It is the same on every rank, and so are the collectives."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size

    def owners(self, recipe: Recipe) -> int:
        """How many ranks share the work on a stack."""
        dim = self._only_cut(recipe)
        return 1 if dim is None else self.mesh.size(dim)

    def apply(self, recipe: Recipe, local: Tensor) -> Tensor:
        """`Recipe.apply` for this rank's shards of several parameters. Returns its shards of the results."""
        if self.mesh.get_coordinate() is None:
            return as_result(local)
        if not self._cuts(recipe):
            return recipe.apply(local)[0] if local.numel() else as_result(local)
        shared = local.to(self.mesh.device_type)  # shards that are offloaded communicate on the mesh's devices
        dim = self._only_cut(recipe)
        results = self._on_every_rank(recipe, shared) if dim is None else self._on_owners(recipe, shared, dim)
        return results.to(local.device)

    def _cuts(self, recipe: Recipe) -> list[int]:
        """The dimensions of the mesh that cut through matrices. Those that deal out a stack's experts do not."""
        from torch.distributed.tensor import Shard

        def cuts_matrices(placement: Any) -> bool:
            return not (placement.is_replicate() or (placement == Shard(0) and recipe.is_stack(self.shape)))

        return [dim for dim, each in enumerate(self.placements) if self.mesh.size(dim) > 1 and cuts_matrices(each)]

    def _only_cut(self, recipe: Recipe) -> int | None:
        from torch.distributed.tensor import Shard

        cuts = self._cuts(recipe)
        return cuts[0] if len(cuts) == 1 and type(self.placements[cuts[0]]) is Shard else None

    def _on_owners(self, recipe: Recipe, local: Tensor, mesh_dim: int) -> Tensor:
        """Each parameter goes to one rank and back, by two all-to-alls for them all."""
        group, ranks, rank = self.mesh.get_group(mesh_dim), self.mesh.size(mesh_dim), self.mesh.get_local_rank(mesh_dim)
        axis = self.placements[mesh_dim].dim % len(self.shape) + 1
        owned = [(len(local) + other) // ranks for other in range(ranks)]
        lengths = _chunk_lengths(self.shape[axis - 1], ranks)
        shapes = [(owned[rank], *local.shape[1:axis], length, *local.shape[axis + 1 :]) for length in lengths]
        outgoing = [count * math.prod(shapes[rank][1:]) for count in owned]
        incoming = list(map(math.prod, shapes))

        received = local.new_empty(sum(incoming))
        dist.all_to_all_single(received, local.view(-1), incoming, outgoing, group)
        if received.numel():
            pieces = [flat.view(shape) for flat, shape in zip(received.split(incoming), shapes, strict=True)]
            (whole,) = recipe.apply(torch.cat(pieces, axis).contiguous())
            for piece, result in zip(pieces, whole.split(lengths, axis), strict=True):
                as_result(piece).copy_(result)
        results = as_result(local)
        dist.all_to_all_single(results.view(-1), as_result(received), outgoing, incoming, group)
        return results

    def _on_every_rank(self, recipe: Recipe, local: Tensor) -> Tensor:
        """For matrices that are cut twice, whose order of pieces only DTensor knows."""
        from torch.distributed.tensor import DTensor

        strides = torch.empty(self.shape, device="meta").stride()
        for shard in local:
            spread = DTensor.from_local(shard, self.mesh, self.placements, shape=self.shape, stride=strides)
            (whole,) = recipe.apply(spread.full_tensor().contiguous()[None])
            result: Any = shards.placed_like(whole[0], spread)
            as_result(shard).copy_(result.to_local())
        return as_result(local)


def _chunk_lengths(length: int, ranks: int) -> list[int]:
    """As DTensor shards: equal lengths until nothing is left."""
    most = -(-length // ranks)
    return [max(0, min(most, length - rank * most)) for rank in range(ranks)]
