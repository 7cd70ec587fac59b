"""Sends buckets while backward runs, and receives them before it returns.

torch's reducer serves one backward per forward, and must learn from forward's outputs which parameters to expect.
Programs written for apex rely on every backward being reduced, whatever it reaches, so this one follows backward alone.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree

from apex.parallel._buckets import Bucket, into_buckets, receive


@dataclass
class Options:
    message_size: float
    overlap: bool
    as_views: bool
    in_fp32: bool
    average: bool
    predivide: float
    enabled: bool = True


@dataclass
class _Pass:
    """How far one backward has come."""

    awaited: list[int]  # per bucket, the gradients still to come
    sent: int = 0  # every rank sends the buckets in one order, whatever order they fill in
    arrived: set[int] = field(default_factory=set)
    #: Buckets with a gradient that came twice, as that of a weight shared by reentrant checkpoints does.
    outdated: set[int] = field(default_factory=set)
    streams: dict[tuple[int, int], Any] = field(default_factory=dict)


class BackwardReducer:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.flat_grads: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._watched: dict[int, tuple[Any, ...]] = {}
        self._hooks: list[Any] = []
        self._pass: _Pass | None = None
        self._lock = threading.Lock()  # autograd has a thread for each device
        weakref.finalize(self, _remove, self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to other parameters, which its first forward shows it."""
        return BackwardReducer, (self.options,)

    def watch(self, params: Sequence[Tensor]) -> None:
        """Follows parameters that were unfrozen, replaced, cast or moved.

        One that is frozen again stays, since it may yet be unfrozen before backward.
        """
        if torch._C._current_graph_task_id() != -1:
            return  # a checkpoint is repeating forward
        self._pass = None  # a backward that raised never finished
        params = [param for param in params if param.requires_grad or id(param) in self._watched]
        watched = {id(param): (param.device, param.dtype, param.shape, param.stride()) for param in params}
        if watched == self._watched:
            return
        _remove(self._hooks)
        self._watched = watched
        self._buckets = into_buckets(reversed(params), self.options.message_size, self.options.in_fp32)
        for index, bucket in enumerate(self._buckets):
            hook = functools.partial(_on_gradient, weakref.ref(self), index)
            for param in bucket.params:
                was_trainable = param.requires_grad
                self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
                param.requires_grad_(was_trainable)

    def watch_output(self, output: Any) -> None:
        """Begins the pass as backward enters the model.

        The first gradient may come from a checkpoint's inner backward, which ends too soon, or on some rank never.
        """
        for leaf in _pytree.tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._on_output)

    def _on_output(self, grad: Tensor) -> None:
        # False in torch.autograd.grad, which leaves the parameters' gradients alone.
        if self.options.enabled and torch.autograd._is_checkpoint_valid():
            with self._lock:
                self._current_pass()

    def _on_gradient(self, index: int, param: Tensor) -> None:
        if not self.options.enabled:
            return
        with self._lock:
            current = self._current_pass()
            if param.is_cuda:
                device = param.get_device()
                if (key := (device, torch._C._cuda_getCurrentRawStream(device))) not in current.streams:
                    current.streams[key] = torch.cuda.current_stream(device)
            if id(param) in current.arrived:
                current.outdated.add(index)
                return
            current.arrived.add(id(param))
            current.awaited[index] -= 1
            while self.options.overlap and current.sent < len(self._buckets) and not current.awaited[current.sent]:
                self._send(current, current.sent)
                current.sent += 1

    def _current_pass(self) -> _Pass:
        if self._pass is None:
            self._pass = _Pass([len(bucket.params) for bucket in self._buckets])
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._finish, self._pass))
        return self._pass

    def _send(self, current: _Pass, index: int) -> None:
        bucket = self._buckets[index]
        if len(current.streams) > 1 and bucket.params[0].is_cuda:
            sender = torch.cuda.current_stream(bucket.params[0].device)
            for stream in current.streams.values():
                sender.wait_stream(stream)
        bucket.send(1 / self.options.predivide)

    def _finish(self, current: _Pass) -> None:
        self._pass, options = None, self.options
        unsent = range(current.sent, len(self._buckets))
        for index in (*unsent, *(sorted(current.outdated) if options.overlap else ())):
            self._send(current, index)
        factor = options.predivide / dist.get_world_size() if options.average else 1.0
        self.flat_grads = receive(self._buckets, factor, options.as_views)


def _on_gradient(reference: "weakref.ref[BackwardReducer]", index: int, param: Tensor) -> None:
    """The parameters must not keep a discarded wrapper reducing."""
    if (reducer := reference()) is not None:
        reducer._on_gradient(index, param)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()
