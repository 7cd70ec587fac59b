"""Averages every backward pass. Pickled models name this module's two classes.

torch's reducer serves one backward per forward, and must learn from forward's outputs which parameters to expect.
Programs written for apex rely on every backward being reduced, whatever it reaches, so this one follows backward alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from apex import _torch
from apex._step import holders
from apex._step.bucketer import Bucketer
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


class BackwardReducer(Bucketer[Bucket]):
    def __init__(self, options: Options) -> None:
        super().__init__("DistributedDataParallel", options.overlap)
        self.options = options
        self.flat_grads: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[int, Bucket] = {}
        self._forms: dict[int, tuple[Any, ...]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to other parameters, which its first forward shows it."""
        return BackwardReducer, (self.options,)

    @property
    def groups(self) -> Sequence[Any]:
        return (dist.group.WORLD,)

    def watch(self, params: Sequence[Tensor]) -> None:
        """Follows parameters that were unfrozen, replaced, cast or moved.

        One that is frozen again stays, since it may yet be unfrozen before backward.
        """
        if _torch.current_backward_id() != -1:
            return  # a checkpoint is repeating forward
        self.drop_round()
        params = [param for param in params if param.requires_grad or id(param) in self._forms]
        forms = {id(param): (param.device, param.dtype, param.shape, param.stride()) for param in params}
        if forms == self._forms:
            return
        self.unwatch(self._forms)
        self._forms = forms
        self._buckets = into_buckets(reversed(params), self.options.message_size, self.options.in_fp32)
        self._bucket_of = {id(param): bucket for bucket in self._buckets for param in bucket.params}
        self._watch(params)
        holders.leave_gradients_of(params)

    def watch_output(self, output: Any) -> None:
        """Begins the round as backward enters the model, since on some rank it may reach no parameter."""
        for leaf in _torch.leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._on_output)

    def _on_output(self, grad: Tensor) -> None:
        if self.options.enabled and _torch.is_whole_backward():  # torch.autograd.grad leaves `.grad` alone
            with self._lock:
                self._begin()

    def _on_gradient(self, param: Tensor) -> None:
        if self.options.enabled:
            self._count(param, self._bucket_of[id(param)])

    def _plan(self) -> dict[Bucket, set[int]]:
        return {bucket: set(map(id, bucket.params)) for bucket in self._buckets}

    def _send(self, bucket: Bucket) -> None:
        bucket.send(1 / self.options.predivide)

    def _receive(self) -> None:
        factor = self.options.predivide / dist.get_world_size() if self.options.average else 1.0
        self.flat_grads = receive(self._buckets, factor, self.options.as_views)
