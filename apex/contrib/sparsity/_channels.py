"""Which axes of which parameters and buffers must be permuted together, and which must stay."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False)
class ChannelSet:
    """Axes that share one permutation of `period` channels, repeated along each. A period of 1 blocks the set."""

    period: int
    axes: list[tuple[Tensor, int]] = field(default_factory=list)
    _merged_into: "ChannelSet | None" = None

    def root(self) -> "ChannelSet":
        found = self
        while found._merged_into is not None:
            found = found._merged_into
        return found

    def join(self, other: "ChannelSet") -> None:
        kept, merged = sorted((self.root(), other.root()), key=lambda each: -len(each.axes))
        if kept is not merged:
            kept.period = math.gcd(kept.period, merged.period)
            kept.axes += merged.axes
            merged._merged_into = kept

    def block(self) -> None:
        self.root().period = 1


class Flow(NamedTuple):
    """A value in the traced graph whose channels are known. Tracing gives no shapes, so `rank` may be unknown."""

    channels: ChannelSet
    axis: int  # counted from the end, as broadcasting does
    width: int
    rank: int | None


class Ledger:
    """The channel set of every tensor axis that a trace has met."""

    def __init__(self, movable: Iterable[Tensor]) -> None:
        self._movable = set(movable)
        self._sets: dict[tuple[Tensor, int], ChannelSet] = {}

    def axis(self, tensor: Tensor, dim: int) -> ChannelSet:
        if (tensor, dim) not in self._sets:
            period = tensor.shape[dim] if tensor in self._movable else 1
            self._sets[tensor, dim] = ChannelSet(max(period, 1), [(tensor, dim)])
        return self._sets[tensor, dim]

    def pin(self, tensor: Tensor, but: Iterable[int] = ()) -> None:
        """Blocks the tensor's axes."""
        for dim in sorted({*range(tensor.dim())} - {*but}):
            self.axis(tensor, dim).block()

    def follow(self, channels: ChannelSet, dim: int, *tensors: Tensor | None) -> None:
        """Ties one axis of each tensor to the channels, and pins its others."""
        for tensor in tensors:
            if tensor is not None:
                channels.join(self.axis(tensor, dim))
                self.pin(tensor, but=[dim])

    def sets(self) -> list[ChannelSet]:
        """In the order in which they were met."""
        return list(dict.fromkeys(each.root() for each in self._sets.values()))
