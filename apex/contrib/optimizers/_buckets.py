"""Where each parameter lies in the flat buffers that ranks exchange, and which pieces of them are this rank's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar
from apex.contrib.optimizers._ranks import Ranks, dense_strides

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

# Kernels move whole packs only from addresses that are a multiple of this many elements.
_ALIGNMENT = 8
# Shorter spans go unaligned: they are too short for packs, and padding them would cost over 1% of their memory.
_LEAST_ALIGNED = 1024


class Dtypes(NamedTuple):
    state: torch.dtype
    grad_sync: torch.dtype
    param_sync: torch.dtype

    def checked(self, owner: str) -> "Dtypes":
        for name, dtype in zip(("dtype", "grad_sync_dtype", "param_sync_dtype"), self, strict=True):
            if dtype not in FLOATS:
                raise RuntimeError(f"{owner}: {name} is {dtype!r}; use float32, float16, bfloat16 or float64")
        return self


class Member(NamedTuple):
    param: Tensor
    #: Its place among all of the optimizer's parameters.
    number: int
    group: int


class Slot:
    """A parameter's span in its bucket, where its elements keep their order in memory."""

    def __init__(self, member: Member, start: int) -> None:
        self.param, self.number, self.group = member
        self.start, self.stop = start, start + self.param.numel()
        self.shape, self.strides = self.param.shape, dense_strides(self.param)

    def within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.start)


class Piece(NamedTuple):
    """The part of a slot that lies in this rank's shard. It has the parameter's shape if it is whole, else is flat."""

    slot: Slot
    start_in_shard: int
    start_in_slot: int
    size: int
    is_whole: bool

    def within(self, shard: Tensor) -> Tensor:
        shape, strides = (self.slot.shape, self.slot.strides) if self.is_whole else ((self.size,), (1,))
        return shard.as_strided(shape, strides, shard.storage_offset() + self.start_in_shard)

    def cut_from(self, tensor: Tensor) -> Tensor:
        """This part of a tensor that is shaped like the parameter: a view, unless its layout is another."""
        if self.is_whole:
            return tensor
        slot = self.slot
        if tensor.shape != slot.shape or tensor.stride() != slot.strides:
            tensor = tensor.new_empty_strided(slot.shape, slot.strides).copy_(tensor)
        return tensor.detach().as_strided((self.size,), (1,), tensor.storage_offset() + self.start_in_slot)


class Bucket:
    """Whole parameters of one dtype, end to end and cut into a shard per rank. It travels in one collective."""

    def __init__(self, members: Sequence[Member], dtypes: Dtypes, ranks: Ranks) -> None:
        self.dtypes, self.ranks = dtypes, ranks
        self.params = [member.param for member in members]
        self.device, self.param_dtype = self.params[0].device, self.params[0].dtype
        self.slots: list[Slot] = []
        end = 0
        for member in members:
            self.slots.append(Slot(member, _aligned(end, member.param.numel())))
            end = self.slots[-1].stop
        least = max(1, -(-end // ranks.shards))
        self.shard_size = _aligned(least, least)
        self.size = self.shard_size * ranks.shards
        self.pieces = list(self._cut(ranks.shard * self.shard_size))
        #: Frozen parameters that were given a gradient by hand, and so take part in the next step.
        self.thawed: set[Slot] = set()
        self._selection = Selection(self, [True] * len(members))

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def views(self, shard: Tensor) -> list[Tensor]:
        return [piece.within(shard) for piece in self.pieces]

    def select(self) -> "Selection":
        """What is being trained now."""
        trained = [param.requires_grad for param in self.params]
        if self.thawed:
            trained = [flag or slot in self.thawed for flag, slot in zip(trained, self.slots, strict=True)]
        if trained != self._selection.trained:
            self._selection = Selection(self, trained)
        return self._selection

    def _cut(self, origin: int) -> Iterator[Piece]:
        for slot in self.slots:
            start, stop = max(slot.start, origin), min(slot.stop, origin + self.shard_size)
            if start < stop:
                is_whole = (start, stop) == (slot.start, slot.stop)
                yield Piece(slot, start - origin, start - slot.start, stop - start, is_whole)


class Batch:
    """The trained pieces of one bucket and one parameter group: the rows of one launch."""

    def __init__(self, bucket: Bucket, group: int, positions: list[int]) -> None:
        self.group, self._positions = group, positions
        self.pieces = [bucket.pieces[position] for position in positions]
        self.slots = [piece.slot for piece in self.pieces]
        self._device = bucket.device
        self._numbers: Tensor | None = None

    def of(self, per_piece: list[Tensor]) -> list[Tensor]:
        """This batch's entries of a list that has one for each piece of the bucket."""
        return per_piece if len(per_piece) == len(self.pieces) else list(map(per_piece.__getitem__, self._positions))

    def numbers(self) -> Tensor:
        """The parameters' numbers, copied to the device once."""
        if self._numbers is None:
            self._numbers = torch.tensor([slot.number for slot in self.slots], device=self._device)
        return self._numbers


class Selection:
    def __init__(self, bucket: Bucket, trained: list[bool]) -> None:
        self.trained = trained
        self.slots = [slot for slot, flag in zip(bucket.slots, trained, strict=True) if flag]
        chosen = set(self.slots)
        positions: dict[int, list[int]] = {}
        for position, piece in enumerate(bucket.pieces):
            if piece.slot in chosen:
                positions.setdefault(piece.slot.group, []).append(position)
        self.batches = [Batch(bucket, group, own) for group, own in positions.items()]


def plan(members: Iterable[Member], dtypes: Dtypes, capacity: float) -> Iterator[list[Member]]:
    """Fills buckets of `capacity` bytes of gradient, last parameter first, as backward usually reaches them."""
    kinds: dict[object, list[Member]] = {}
    for member in sorted(members, key=lambda member: -member.number):
        # Frozen parameters get buckets of their own, which hold no state and are never sent.
        kinds.setdefault((member.param.dtype, member.param.requires_grad), []).append(member)
    for alike in kinds.values():
        filling: list[Member] = []
        used = 0
        for member in alike:
            size = member.param.numel() * dtypes.grad_sync.itemsize
            if filling and used + size > capacity:
                yield filling
                filling, used = [], 0
            filling.append(member)
            used += size
        yield filling


def copy(sources: list[Tensor], targets: list[Tensor], factor: Scalar = 1.0, skip: Scalar = 0.0) -> None:
    """targets = factor * sources, in one launch."""
    if sources:
        arithmetic.scale(Operands([sources, targets], [1], _describe), factor, skip=skip)


def norms(tensors: list[Tensor], maximum: bool = False) -> Tensor:
    return arithmetic.norms(Operands([tensors], [], _describe), maximum=maximum)


def _describe(row: int, column: int) -> str:
    return f"a sharded optimizer's parameter or gradient (row {row} of its bucket)"


def _aligned(offset: int, span: int) -> int:
    return offset + -offset % _ALIGNMENT if span >= _LEAST_ALIGNED else offset
