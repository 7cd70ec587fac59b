"""Fills the padding of an image's slice from the neighbouring slices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.contrib.bottleneck.halo_exchangers import HaloExchangerSendRecv, _edges, _split_dim
from apex.contrib.peer_memory.peer_memory import PeerMemoryPool


class PeerHaloExchanger1d:
    """`ranks` hold the slices in order, and each slice is padded by `half_halo` on both sides."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: PeerMemoryPool | None, half_halo: int
    ) -> None:
        self._exchanger = HaloExchangerSendRecv(ranks, rank_in_group)
        self.peer_pool, self.half_halo = peer_pool, half_halo

    @torch.no_grad()
    def __call__(
        self, y: Tensor, H_split: bool = True, explicit_nhwc: bool = False, numSM: int = 0, diagnostics: bool = False
    ) -> None:
        """Works in place, outside autograd. The image's own ends get zeros. The last two arguments are hints."""
        dim = _split_dim(y, explicit_nhwc, H_split)
        pads = _edges(y, dim, self.half_halo)
        interior = y.narrow(dim, self.half_halo, max(0, y.shape[dim] - 2 * self.half_halo))
        self._exchanger.left_right_halo_exchange(*_edges(interior, dim, self.half_halo), *pads)
