"""Keeps master weights from overwriting weights that were changed behind the optimizer's back."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._step.state import has_memory, overlapping


class _Marks(NamedTuple):
    ids: list[int]
    versions: list[int]
    addresses: list[int]


_NO_MARKS = _Marks([], [], [])


@outside_graphs
def follow(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each pair is (weight, master). Wherever the master does not round to the weight, it takes the weight's value."""
    if pairs:
        arithmetic.follow(Operands(list(zip(*pairs, strict=True)), [1], _describe))


def _describe(row: int, column: int) -> str:
    return f"apex: {('the weight', 'the master')[column]} of changed parameter {row}"


def check_separate(owner: str, params: Iterable[Tensor]) -> None:
    """Of two masters for the same memory, each would overwrite the other's update."""
    if pair := overlapping([param for param in dict.fromkeys(params) if param.requires_grad]):
        raise RuntimeError(
            f"{owner}: two parameters, of shapes {tuple(pair[0].shape)} and {tuple(pair[1].shape)}, share memory, and"
            " their master weights would not; tie them by using one Parameter in both places"
        )


class Watch:
    """Sees writes to weights without reading them, by their version counters and addresses.

    Only a weight that was written is compared with its master, so a program may still write to the master instead.
    """

    def __init__(self) -> None:
        self._marks: dict[int, tuple[int, int]] = {}
        #: The latest note, which is not in `_marks` yet. Nearly every look is at that same list, and needs no dict.
        self._latest = _NO_MARKS

    def note(self, weights: Sequence[Tensor]) -> None:
        """These weights now agree with their masters."""
        marks = _marks_of(weights)
        if marks.ids != self._latest.ids:
            self._file_latest()
        self._latest = marks

    def forget(self) -> None:
        self._marks, self._latest = {}, _NO_MARKS

    def changed(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Those that were written or moved since they were noted, or never noted."""
        if (marks := _marks_of(weights)) == self._latest:
            return []
        self._file_latest()
        rows = zip(weights, *marks, strict=True)
        return [weight for weight, key, version, address in rows if self._marks.get(key) != (version, address)]

    def _file_latest(self) -> None:
        self._marks.update({key: (version, address) for key, version, address in zip(*self._latest, strict=True)})

    def follow(
        self, weights: Sequence[Tensor], master_of: Callable[[Tensor], Tensor | None], for_replays: bool = False
    ) -> None:
        """Brings changed weights into their masters. With `for_replays`, a graph being captured compares them all."""
        if for_replays and weights and is_capturing(weights[0]):
            changed = weights
        elif not (changed := self.changed(weights)):
            return
        follow([(weight, master) for weight in changed if (master := master_of(weight)) is not None])
        self.note(changed)


def _marks_of(weights: Sequence[Tensor]) -> _Marks:
    ids = list(map(id, weights))
    try:
        if all(addresses := list(map(Tensor.data_ptr, weights))):
            return _Marks(ids, list(map(_torch.version, weights)), addresses)
    except RuntimeError:  # an inference tensor has no counter, and a wrapper may have no address
        pass
    with torch.no_grad():  # a DTensor's shard has a counter of its own
        shards = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights]
    versions = [sum(map(_version_of, {weight, shard})) for weight, shard in zip(weights, shards, strict=True)]
    return _Marks(ids, versions, [shard.data_ptr() if has_memory(shard) else 0 for shard in shards])


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)
