"""Upstream's interface for halo exchange through shared GPU memory, served by torch.distributed."""

from apex.contrib.peer_memory.peer_halo_exchanger_1d import PeerHaloExchanger1d
from apex.contrib.peer_memory.peer_memory import PeerMemoryPool

__all__ = ["PeerHaloExchanger1d", "PeerMemoryPool"]
