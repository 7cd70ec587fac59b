"""Sends gradients to the other ranks, a bucket at a time, while backward goes on.

Collectives are paired by their order alone, so every rank must make the same calls whichever parameters it has used.
A backward pass is therefore one round, which sends every bucket once, in a fixed order. What a bucket is, and which
collective carries it, is up to a subclass: DistributedDataParallel has one, and the sharded optimizers another.
"""

import abc
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from apex import _torch
from apex._ops import collectives
from apex._ops.capture import is_capturing


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


B = TypeVar("B", bound=_OnDevice)

_END = 0  # awaited beside the parameters' ids by a bucket that must not leave before backward ends

_serials = itertools.count()
_living: "weakref.WeakValueDictionary[int, Bucketer[Any]]" = weakref.WeakValueDictionary()
_busy_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


@_torch.disable_compiler
def mark_busy(group: Any) -> None:
    """Says that a layer communicates on `group` during backward. Buckets on it then wait for backward's end.

    They would otherwise leave before that layer's call on one rank and after it on another. Little is lost, since
    each such call has to wait for the buckets ahead of it.
    """
    if dist.is_available() and dist.is_initialized():
        _busy_groups.add(group or dist.group.WORLD)


def living() -> "list[Bucketer[Any]]":
    """The newest first, which is the order in which they send."""
    return [bucketer for _, bucketer in sorted(_living.items(), reverse=True)]


@dataclass
class _Round(Generic[B]):
    #: The unsent buckets in order, and the ids of the parameters that each awaits.
    unsent: dict[B, set[int]]
    overlaps: bool
    #: Other bucketers on the same groups, whose buckets go first.
    ahead: "list[weakref.ref[Bucketer[Any]]]"
    #: Buckets with a gradient that came twice, as that of a weight shared by reentrant checkpoints does.
    repeated: set[B] = field(default_factory=set)
    streams: set[torch.Stream] = field(default_factory=set)
    backward_id: int = -1
    #: The function that autograd is to call at the end. A pass that fails lets go of it.
    ending: Callable[[], object] = object


class Bucketer(abc.ABC, Generic[B]):
    def __init__(self, owner: str, overlaps: bool) -> None:
        self.owner = owner
        #: Whether buckets leave before backward ends.
        self.overlaps = overlaps
        self._hooks: dict[int, Any] = {}
        self._round: _Round[B] | None = None
        self._held_back: set[B] = set()
        self._has_compared_repeats = False
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._serial = next(_serials)
        _living[self._serial] = self
        weakref.finalize(self, _remove_all, self._hooks)

    @property
    @abc.abstractmethod
    def groups(self) -> Sequence[Any]:
        """The process groups that it sends on. The first has all of its ranks."""

    @abc.abstractmethod
    def _plan(self) -> dict[B, set[int]]:
        """The buckets of a round in order, each with the ids of its trained parameters."""

    @abc.abstractmethod
    def _on_gradient(self, param: Tensor) -> None:
        """Backward has written `param.grad`. To have it sent, call `_count`."""

    @abc.abstractmethod
    def _send(self, bucket: B) -> None:
        """Starts the bucket's collective."""

    @abc.abstractmethod
    def _receive(self) -> None:
        """Completes a round, all of whose buckets have been sent."""

    def _gather_rest(self) -> None:
        """Backward has ended, and the remaining buckets are about to be sent."""

    def watches(self, param: Tensor) -> bool:
        return id(param) in self._hooks

    def unwatch(self, ids: Iterable[int]) -> None:
        for key in list(ids):
            if key in self._hooks:
                self._hooks.pop(key).remove()

    def drop_round(self) -> None:
        """Forgets a backward pass that raised."""
        self._round = None

    def _watch(self, params: Iterable[Tensor]) -> None:
        self._held_back, self._has_compared_repeats = set(), False
        hook = functools.partial(_call_if_alive, weakref.ref(self))
        for param in params:
            was_trained = param.requires_grad  # a frozen parameter may be thawed later
            self._hooks[id(param)] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
            param.requires_grad_(was_trained)

    def _begin(self) -> _Round[B]:
        """The round of the running backward pass."""
        if self._round is not None and self._round.ending() is None:
            self.drop_round()
        if self._round is None:
            groups, plan = self.groups, self._plan()
            for bucket in [bucket for bucket in plan if bucket in self._held_back]:
                plan[bucket] = plan.pop(bucket) | {_END}
            newer = (other for other in living() if other._serial > self._serial and other._hooks)
            ahead = [weakref.ref(other) for other in newer if any(group in groups for group in other.groups)]
            overlaps = self.overlaps and not any(group in _busy_groups for group in groups)
            self._round = _Round(plan, overlaps, ahead)
            self._await_end(self._round)
        return self._round

    def _count(self, param: Tensor, bucket: B) -> None:
        """Notes that a gradient is ready, and sends what may now leave."""
        current = self._begin()
        if param.is_cuda:
            current.streams.add(torch.accelerator.current_stream(param.get_device()))
        awaited = current.unsent.get(bucket)
        if awaited is None or id(param) not in awaited:
            current.repeated.add(bucket)  # even if it is still here, since on another rank it may have left
            return
        awaited.remove(id(param))
        if not awaited and current.overlaps and all(map(_has_sent_all, current.ahead)):
            self._send_unsent(current, list(itertools.takewhile(lambda each: not current.unsent[each], current.unsent)))

    def _on_any_rank(self, flags: Sequence[bool], device: torch.device) -> list[bool]:
        """Collective, and waits for the device. Alone or within a CUDA graph's capture, it is `flags` as they are."""
        group = self.groups[0]
        size = dist.get_world_size(group)
        if size == 1 or is_capturing(device):
            return list(flags)
        own = torch.tensor(flags, dtype=torch.int32, device=device)
        collectives.all_gather(every := own.repeat(size), own, group)
        return every.view(size, -1).any(0).tolist()

    def _await_end(self, current: _Round[B]) -> None:
        ending = functools.partial(self._after_backward, current)
        current.backward_id, current.ending = _torch.current_backward_id(), weakref.ref(ending)
        _torch.queue_callback(ending)

    def _after_backward(self, current: _Round[B]) -> None:
        if current is not self._round:
            return
        if (node := _torch.current_autograd_node()) is not None:  # this pass ran inside another, as a checkpoint's does

            def await_outer_end(*_: object) -> None:
                handle.remove()
                self._await_end(current)

            handle = node.register_hook(await_outer_end)
            current.ending = weakref.ref(await_outer_end)
            return
        # The order in which this pass has reached the bucketers may be another on another rank.
        ended = [(each, own) for each in living() if (own := each._round) and own.backward_id == current.backward_id]
        for bucketer, own in ended:
            bucketer._gather_rest()
            bucketer._send_unsent(own, list(own.unsent))
        for bucketer, own in ended:
            if own.overlaps:
                bucketer._send_repeats(own)
            bucketer._receive()
            bucketer._round = None

    def _send_unsent(self, current: _Round[B], buckets: Sequence[B]) -> None:
        for bucket in buckets:
            current.unsent.pop(bucket, None)
            sender: Any = torch.accelerator.current_stream(bucket.device) if bucket.device.type == "cuda" else None
            others = current.streams - {sender} if sender is not None else set()
            for stream in others:
                sender.wait_stream(stream)
            self._send(bucket)
            for stream in others:  # lest they reuse the gradients' memory too soon
                stream.wait_stream(sender)

    def _send_repeats(self, current: _Round[B]) -> None:
        """Sends again the buckets that may have left too early, and from now on keeps them for the end."""
        if self._has_compared_repeats and current.repeated <= self._held_back:
            return
        buckets = [bucket for bucket in self._plan() if bucket not in self._held_back]
        flags = [bucket in current.repeated for bucket in buckets]
        if not self._has_compared_repeats:  # asking in every round would make the host wait for the device
            flags = self._on_any_rank(flags, buckets[0].device) if buckets else []
            self._has_compared_repeats = True
        elif dist.get_world_size(self.groups[0]) > 1:
            warnings.warn(
                f"{self.owner}: reentrant checkpoints share a weight that they did not share in the first backward"
                " pass. Unless they do so on every rank, the ranks now pair the wrong messages; use_reentrant=False is"
                " safe",
                RuntimeWarning,
                stacklevel=1,
            )
        again = list(itertools.compress(buckets, flags))
        self._held_back.update(again)
        self._send_unsent(current, again)


def _has_sent_all(reference: "weakref.ref[Bucketer[Any]]") -> bool:
    other = reference()
    return other is None or (other._round is not None and other._round.ending() is not None and not other._round.unsent)


def _call_if_alive(reference: "weakref.ref[Bucketer[Any]]", param: Tensor) -> None:
    """The parameters must not keep a discarded wrapper or optimizer at work."""
    if (bucketer := reference()) is not None:
        with bucketer._lock:
            bucketer._on_gradient(param)


def _remove_all(hooks: dict[int, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
