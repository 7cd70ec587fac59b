"""Moves tensors between neighbouring stages: forward to the next one, backward to the previous."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._device import current_device


class Send(NamedTuple):
    backward: bool
    tensor: Tensor


class Receive(NamedTuple):
    backward: bool
    shape: Sequence[int]
    dtype: torch.dtype


def _peer(previous: bool) -> int:
    if previous:
        return parallel_state.get_pipeline_model_parallel_prev_rank()
    return parallel_state.get_pipeline_model_parallel_next_rank()


class Transfer:
    """Starts all its sends and receives at once. `received` holds new tensors, which are valid after `wait`.

    With two stages both directions have one peer. gloo tells them apart by tag, but NCCL only by order, so list the
    forward ones first.
    """

    def __init__(self, sends: Sequence[Send], receives: Sequence[Receive]) -> None:
        group, device = parallel_state.get_pipeline_model_parallel_group(), current_device()
        # gloo sends and receives host memory alone.
        wire = torch.device("cpu") if f"{device.type}:gloo" in dist.get_backend_config(group) else device
        self.received = [torch.empty(tuple(each.shape), dtype=each.dtype, device=device) for each in receives]
        self._outgoing = [send.tensor.detach().to(wire).contiguous() for send in sends]
        self._incoming = [
            tensor if wire == device else torch.empty_like(tensor, device=wire) for tensor in self.received
        ]
        self._works: list[dist.Work] = []
        if group.size() == 1:
            self._deliver_to_self(sends, receives)
            return
        operations = [
            dist.P2POp(dist.isend, tensor, _peer(send.backward), group, tag=int(send.backward))
            for send, tensor in zip(sends, self._outgoing, strict=True)
        ] + [
            dist.P2POp(dist.irecv, tensor, _peer(not receive.backward), group, tag=int(receive.backward))
            for receive, tensor in zip(receives, self._incoming, strict=True)
        ]
        if operations:
            self._works = dist.batch_isend_irecv(operations)

    def _deliver_to_self(self, sends: Sequence[Send], receives: Sequence[Receive]) -> None:
        if [send.backward for send in sends] != [receive.backward for receive in receives]:
            raise RuntimeError("a pipeline of 1 stage is its own neighbour, so one call must receive all that it sends")
        for source, target in zip(self._outgoing, self._incoming, strict=True):
            target.copy_(source)

    def wait(self) -> bool:
        """May be called any number of times."""
        for work in self._works:
            work.wait()
        for source, target in zip(self._incoming, self.received, strict=False):
            if source is not target:
                target.detach().copy_(source)
        self._works, self._outgoing, self._incoming = [], [], []
        return True
