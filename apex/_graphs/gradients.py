"""How gradients get from a graph to the parameters.

A capture never touches a parameter's autograd state, whose accumulator may belong to another stream or carry DDP's
hooks. It differentiates stand-ins. A replay then hands their gradients to the real autograd engine.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._graphs import state
from apex._graphs.refusal import Refusal


@contextlib.contextmanager
def stand_ins(leaves: list[Tensor]) -> Iterator[None]:
    """Each leaf keeps its identity and memory, but for a while has no gradient, hooks or accumulator."""
    before = state.fingerprint(leaves)
    # Autocast's cache knows a leaf by its contents, and a cast from before would be frozen into a graph.
    torch.clear_autocast_cache()
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            other = leaf.detach().requires_grad_(leaf.requires_grad)
            if leaf.requires_grad and leaf.grad_dtype != leaf.dtype:
                other.grad_dtype = leaf.grad_dtype
            _torch.swap_contents(leaf, other)
            stack.callback(_torch.swap_contents, leaf, other)
        stack.callback(torch.clear_autocast_cache)
        yield
        if state.fingerprint(leaves) != before:
            raise Refusal("it gives a parameter other memory, or freezes it; do that outside the step")


class Gradient:
    """Where a graph leaves one leaf's gradient."""

    def __init__(self, alias: Tensor, is_brief: bool) -> None:
        self.alias = alias
        #: Whether the same replay uses the memory again, so that it may be added to `.grad` but not become it.
        self.is_brief = is_brief
        self._storage = alias.untyped_storage()
        self._own_uses = _torch.storage_uses(self._storage)

    def is_held(self) -> bool:
        return _torch.storage_uses(self._storage) > self._own_uses


class Loans:
    """Gradients stay in the pool, since copies would cost their size in memory. The next replay overwrites them."""

    def __init__(self) -> None:
        self._out: dict[Gradient, Tensor] = {}
        #: The leaves whose gradients the program has been seen to keep. They get copies.
        self._kept: set[int] = set()

    def lend(self, leaf: Tensor, gradient: Gradient) -> Tensor:
        would_outlive = gradient.is_brief and (not leaf.is_leaf or leaf.grad is None or _torch.tensor_hooks(leaf))
        if would_outlive or id(leaf) in self._kept:
            return gradient.alias.clone()
        self._out[gradient] = leaf
        return gradient.alias.detach()  # nothing else refers to this, so autograd adopts it

    def reclaim(self) -> bool:
        """Moves each `.grad` out of the pool. False if something else holds one, so that the pool is lost."""
        out, self._out = self._out, {}
        is_free = True
        for gradient, leaf in out.items():
            if not gradient.is_held():
                continue
            if leaf.is_leaf and leaf.grad is not None and leaf.grad.data_ptr() == gradient.alias.data_ptr():
                leaf.grad.data = leaf.grad.clone()
            if gradient.is_held():
                self._kept.add(id(leaf))
                is_free = False
        return is_free


class Emit(torch.autograd.Function):
    """A node whose backward gives the leaves whatever `supply` returns."""

    @staticmethod
    def forward(ctx: Any, supply: Callable[[], Sequence[Tensor]], *leaves: Tensor) -> Tensor:
        ctx.supply = supply
        return leaves[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.supply()


@contextlib.contextmanager
def borrowed(places: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Has each leaf's `.grad` in the place where a graph looks for it. Mostly it is there already."""
    away = [(grad, place) for leaf, place in places if (grad := leaf.grad) is not None]
    away = [(grad, place) for grad, place in away if grad.data_ptr() != place.data_ptr()]
    grads, copies = [grad for grad, _ in away], [place for _, place in away]
    if away:
        _torch.foreach_copy(copies, grads)
    yield
    if away:
        _torch.foreach_copy(grads, copies)
