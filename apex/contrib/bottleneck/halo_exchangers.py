"""Swaps the edges, or halos, of an image's slices between the ranks that hold them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._ops.backend import as_output
from apex._step import bucketer
from apex.parallel import _groups

_Halos = tuple[Tensor, Tensor]


class HaloExchanger:
    """`ranks` hold the slices from left to right, and this process is `ranks[rank_in_group]`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks) or len(set(ranks)) < len(ranks):
            raise ValueError(
                f"{type(self).__name__}: rank_in_group is {rank_in_group} and ranks is {ranks}; list each rank once,"
                " and give this one's place in the list"
            )
        self.ranks, self.rank_in_group, self.group_size = list(ranks), rank_in_group, len(ranks)

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> _Halos | None:
        """Returns the left neighbour's right halo and the right neighbour's left halo, with zeros at the ends.

        Given input halos, it fills those instead.
        """
        sent, targets = (left_output_halo, right_output_halo), (left_input_halo, right_input_halo)
        given = [target for target in targets if target is not None]
        if len(given) == 1 or len({(halo.shape, halo.dtype) for halo in (*sent, *given)}) > 1:
            found = ", ".join(f"{halo.dtype} {tuple(halo.shape)}" for halo in (*sent, *given))
            raise ValueError(f"{type(self).__name__}: the halos are {found}; pass two or four, of one shape and dtype")
        filled = given or [torch.empty_like(halo) for halo in sent]
        with torch.no_grad():
            for target, halo in zip(filled, self._exchange(torch.stack(sent).contiguous()), strict=True):
                target.copy_(halo)
        return None if given else (filled[0], filled[1])

    def _exchange(self, sent: Tensor) -> Sequence[Tensor]:
        """From this rank's two halos stacked, what comes from the left and from the right."""
        raise NotImplementedError

    def _neighbours(self) -> list[tuple[int, int]]:
        """For each that exists, its side (0 is left) and its rank."""
        if self.group_size > 1:
            world = _groups.world_size(type(self).__name__)
            if self.ranks[self.rank_in_group] != dist.get_rank() or not set(self.ranks) <= set(range(world)):
                raise ValueError(
                    f"{type(self).__name__}: this is rank {dist.get_rank()} of {world}, with ranks {self.ranks} and"
                    f" rank_in_group {self.rank_in_group}; list ranks of the default group, and this one's place"
                )
        places = enumerate((self.rank_in_group - 1, self.rank_in_group + 1))
        return [(side, self.ranks[place]) for side, place in places if 0 <= place < self.group_size]


class HaloExchangerNoComm(HaloExchanger):
    """Swaps this rank's own two halos. The result is not the image's: it is for timing a run without messages."""

    def _exchange(self, sent: Tensor) -> Sequence[Tensor]:
        return sent[1], sent[0]


class HaloExchangerAllGather(HaloExchanger):
    """Gathers every halo in the process group `comm`, which holds `ranks`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: Any) -> None:
        super().__init__(ranks, rank_in_group)
        self.comm = comm

    def _exchange(self, sent: Tensor) -> Sequence[Tensor]:
        received = [torch.zeros_like(sent[0])] * 2
        if neighbours := self._neighbours():
            group: Any = self.comm or dist.group.WORLD
            gathered = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
            dist.all_gather(gathered, sent, group)
            for side, rank in neighbours:
                received[side] = gathered[dist.get_group_rank(group, rank)][1 - side]
        return received


class HaloExchangerSendRecv(HaloExchanger):
    """Sends each halo straight to its neighbour."""

    def _exchange(self, sent: Tensor) -> Sequence[Tensor]:
        neighbours = self._neighbours()
        if neighbours and sent.is_cuda and "cuda:gloo" in dist.get_backend_config():
            sent = sent.cpu()  # gloo's send and receive take host memory only
        received, transfers = torch.zeros_like(sent), []
        for side, rank in neighbours:
            transfers += [dist.P2POp(dist.isend, sent[side], rank), dist.P2POp(dist.irecv, received[side], rank)]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return received.unbind()


class HaloExchangerPeer(HaloExchangerSendRecv):
    """`HaloExchangerSendRecv` under upstream's signature for shared GPU memory. The last three arguments are hints."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM


class HaloPadder:
    """Pads a slice with its neighbours' edges. Backward returns the padding's gradient to them."""

    def __init__(self, halo_ex: HaloExchanger) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        dim = _split_dim(y, explicit_nhwc, H_split)
        left, right = _Exchange.apply(self.halo_ex, *_edges(y, dim, half_halo))
        return torch.cat([left, y, right], dim)

    def wait(self) -> None:
        """Has nothing to wait for: the result is made on the current stream."""


class _Exchange(torch.autograd.Function):
    """A swap is its own transpose."""

    @staticmethod
    def forward(ctx: Any, exchanger: Any, left: Tensor, right: Tensor) -> _Halos:
        ctx.exchanger = exchanger
        bucketer.mark_busy(getattr(exchanger, "comm", None))
        from_left, from_right = exchanger.left_right_halo_exchange(left, right)
        return as_output(from_left), as_output(from_right)

    @staticmethod
    def backward(ctx: Any, left: Tensor, right: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *_Exchange.apply(ctx.exchanger, left, right)


def _split_dim(y: Tensor, explicit_nhwc: bool, splits_height: bool) -> int:
    if y.dim() != 4:
        raise ValueError(f"A slice has shape {tuple(y.shape)}; a halo exchange needs four dimensions")
    return (1 if explicit_nhwc else 2) + (not splits_height)


def _edges(y: Tensor, dim: int, width: int) -> _Halos:
    length = y.shape[dim]
    if not 0 <= width <= length:
        raise ValueError(f"half_halo is {width}, and the slice is {length} across; give a halo from 0 to that size")
    return y.narrow(dim, 0, width), y.narrow(dim, length - width, width)
