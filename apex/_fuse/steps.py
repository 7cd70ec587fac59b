"""What a node of a tape computes. Each pattern has its own steps, and rules that merge neighbouring ones."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor

Values = tuple[Any, ...]
_Step = TypeVar("_Step", bound="Step")


class Step:
    """A subclass is a frozen dataclass of options. Steps are compared by identity, so make them with `step`."""

    #: Whether the outputs share the first input's memory.
    is_view: ClassVar[bool] = False
    #: Whether it gains enough to pay for an autograd node of ours. The gains of a tape must add up to 1.
    gain: ClassVar[float] = 0.0
    #: Whether backward can add the first input's gradient so far into its own.
    absorbs: ClassVar[bool] = False

    @property
    def draws(self) -> bool:
        """Whether, as recorded, it moves the random stream."""
        return False

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        """The outputs, by differentiable operators. Given what `forward` saved, it draws no new random numbers."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> tuple[Values, Values]:
        """The outputs, and what backward needs: in each place always a tensor or None, or never."""
        raise NotImplementedError

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Tensor | None) -> Values:
        """The gradients of the leading inputs. A gradient, given or returned, may have any floating dtype."""
        raise NotImplementedError


@functools.lru_cache(maxsize=4096)
def step(kind: type[_Step], *arguments: Any) -> _Step:
    return kind(*arguments)


@dataclass(eq=False)
class Node:
    step: Any
    inputs: list[int]
    outputs: list[int]

    def change(self, **changes: Any) -> None:
        self.step = replace(self.step, **changes)


class Graph:
    """The nodes that one autograd node will hold, in order, and the slots that are needed outside it."""

    def __init__(self, nodes: list[Node], exposed: set[int]) -> None:
        self.nodes, self.exposed = nodes, exposed
        self.size = 1 + max((slot for node in nodes for slot in node.outputs), default=0)
        self.added: list[int] = []

    def new_slot(self) -> int:
        """For a value that one step passes to another, and that was never recorded."""
        self.added.append(self.size)
        self.size += 1
        return self.size - 1

    def of_kind(self, kind: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.step, kind)]

    def readers(self, slot: int) -> list[Node]:
        return [node for node in self.nodes for read in node.inputs if read == slot]

    def maker(self, slot: int, kind: type) -> Node | None:
        return next((node for node in self.of_kind(kind) if slot in node.outputs), None)

    def private_maker(self, slot: int, kind: type) -> Node | None:
        """The same, if one reader alone will ever see the slot, so that the two nodes may become one."""
        return self.maker(slot, kind) if slot not in self.exposed and len(self.readers(slot)) == 1 else None

    def prune(self) -> None:
        needed, kept = set(self.exposed), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
