"""ResNet's bottleneck block with frozen batch norm, on whole images or on slices spread over ranks."""

from apex.contrib.bottleneck.bottleneck import Bottleneck, SpatialBottleneck
from apex.contrib.bottleneck.halo_exchangers import (
    HaloExchangerAllGather,
    HaloExchangerNoComm,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
)

__all__ = [
    "Bottleneck",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "SpatialBottleneck",
]
