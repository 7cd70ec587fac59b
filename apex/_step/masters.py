"""Keeps master weights from overwriting weights that were changed behind the optimizer's back."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from apex import _torch
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._step.state import is_capturing, overlapping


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
        #: Set while a graph is captured whose owner calls `follow` before each replay, so that the graph need not.
        self.is_guarded = False

    def note(self, weights: Sequence[Tensor]) -> None:
        """These weights now agree with their masters."""
        self._marks.update(zip(map(id, weights), _marks_of(weights), strict=True))

    def forget(self) -> None:
        self._marks.clear()

    def changed(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Those that were written or moved since they were noted, or never noted."""
        then, now = list(map(self._marks.get, map(id, weights))), _marks_of(weights)
        if then == now:
            return []
        return [weight for weight, old, new in zip(weights, then, now, strict=True) if old != new]

    def follow(
        self, weights: Sequence[Tensor], master_of: Callable[[Tensor], Tensor | None], for_replays: bool = False
    ) -> None:
        """Brings changed weights into their masters. With `for_replays`, a graph being captured compares them all."""
        if for_replays and weights and is_capturing(weights[0]) and not self.is_guarded:
            changed = weights
        elif not (changed := self.changed(weights)):
            return
        follow([(weight, master) for weight in changed if (master := master_of(weight)) is not None])
        self.note(changed)


def _marks_of(weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    try:
        return list(zip(map(_torch.version, weights), map(Tensor.data_ptr, weights), strict=True))
    except RuntimeError:  # an inference tensor has no counter, and a wrapper may have no address
        return [(0 if weight.is_inference() else _torch.version(weight), 0) for weight in weights]
