"""Takes gradients from backward as they appear, and reduces each bucket while backward goes on."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex._ops.multi_tensor.table import Scalar
from apex.contrib.optimizers._buckets import Slot
from apex.contrib.optimizers._gradients import Gradients
from apex.contrib.optimizers._ranks import Ranks, wait

# Each parameter's hook. A new optimizer takes over, since an old one may live until the garbage collector runs.
_hooks = WeakIdKeyDictionary()


def on_gradient(param: Tensor, method: Callable[[Tensor], None]) -> None:
    """Calls `method` whenever backward has written `param.grad`, without keeping the method's object alive."""
    reference = weakref.WeakMethod(method)

    def hook(param: Tensor) -> None:
        if live := reference():
            live(param)

    if param in _hooks:
        _hooks.pop(param).remove()
    trained = param.requires_grad  # a frozen parameter may be thawed later
    _hooks[param] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trained)


class Reducer:
    """Reduces in rounds. A round sends every trained bucket once, in a fixed order, with zeros for what is missing.

    Ranks therefore make the same calls whichever parameters each has used. A backward pass is one round, and `sync`
    adds one if there has been none or gradients have come since.
    """

    def __init__(self, ranks: Ranks, averages: bool, overlaps: bool, pipeline_size: int) -> None:
        self._ranks, self._pipeline_size = ranks, pipeline_size
        self._overlaps = overlaps and ranks.size > 1
        self._factor = 1 / ranks.size if averages else 1.0
        self.buckets: list[Gradients] = []
        self._places: dict[int, tuple[Gradients, Slot]] = {}
        #: While `postpones`, backward sends nothing, and leaves `.grad` alone unless `is_greedy`.
        self.postpones = self.is_greedy = False
        #: Set by what all ranks do alike, so that one without gradients still joins the round.
        self.owes_round = True
        #: Rises whenever the reduced gradients change.
        self.revision = 0
        self._round: dict[Gradients, set[Slot]] | None = None  # the unsent buckets, and what each awaits
        self._scattering: deque[tuple[Gradients, Tensor, Any]] = deque()
        self._summing: list[tuple[Gradients, Tensor, Any]] = []
        self._watched_task = -1
        self._borrowed: list[tuple[Tensor, int]] = []
        self._streams: set[Any] = set()  # those that backward has made gradients on

    def extend(self, buckets: Iterable[Gradients]) -> None:
        for gradients in buckets:
            self.buckets.append(gradients)
            self._places |= {id(slot.param): (gradients, slot) for slot in gradients.bucket.slots}
        self.buckets.sort(key=lambda gradients: -gradients.bucket.slots[-1].number)

    def place_of(self, param: Tensor) -> tuple[Gradients, Slot]:
        return self._places[id(param)]

    def take(self, param: Tensor) -> None:
        """Backward has written `param.grad`."""
        if self.postpones and not self.is_greedy:
            return
        gradients, slot = self._places[id(param)]
        if self._borrowed:
            self._check_borrowed()
        if (grad := param.grad) is not None:
            gradients.add(slot, grad)
            param.grad = None
        if self._overlaps and not self.postpones:
            self._watch_backward()
            if param.is_cuda:
                self._streams.add(torch.cuda.current_stream(param.device))
            unsent = self._open_round()
            if slot in unsent.get(gradients, ()):
                unsent[gradients].remove(slot)
            else:  # reentrant checkpoints share the weight, and on some rank its bucket may have left
                self.owes_round = True
            while unsent and not unsent[first := next(iter(unsent))]:
                self._send(first)

    def sync(self, may_borrow: bool = False, local_factor: Callable[[list[Tensor]], Scalar] | None = None) -> None:
        """Completes the reduction. `local_factor` scales this rank's share, given the tensors that make it up.

        With `may_borrow`, a single rank reads gradients that were set by hand where they lie, instead of copying them.
        """
        self._check_borrowed()
        self._collect(may_borrow)
        if self._round is not None:  # a backward pass has failed halfway
            self._close_round()
        if not (self.owes_round or any(gradients.has_news for gradients in self.buckets)):
            return
        if self._ranks.size > 1:
            self._open_round()
            unsent = [tensor for gradients in self.buckets for tensor in gradients.unsent()]
            self._close_round(local_factor(unsent) if local_factor and unsent else 1.0)
        for gradients in self.buckets:
            gradients.mark_sent()
        self.owes_round = False
        self.revision += 1

    def clear(self) -> None:
        self._drain()
        for gradients in self.buckets:
            gradients.clear()
        self._round, self._borrowed, self.owes_round = None, [], True

    def _collect(self, may_borrow: bool = False) -> None:
        """Takes the gradients that no hook has."""
        is_alone = self._ranks.size == 1
        for gradients in self.buckets:
            bucket = gradients.bucket
            for slot in [slot for slot in bucket.slots if slot.param.grad is not None]:
                param, grad = slot.param, slot.param.grad
                assert grad is not None
                if is_alone and not gradients.keeps_buffer:
                    if may_borrow:
                        self._borrowed.append((grad, grad._version))
                    else:
                        grad = grad.clone()
                gradients.add(slot, grad)
                param.grad = None
                if not param.requires_grad:
                    bucket.thawed.add(slot)

    def _check_borrowed(self) -> None:
        if any(grad._version != version for grad, version in self._borrowed):
            raise RuntimeError(
                f"{self._ranks.owner}: a tensor that was assigned to .grad has changed since the last step, and"
                " gradients are still accumulating; call optimizer.zero_grad() between steps, or assign a copy"
            )

    def _watch_backward(self) -> None:
        if (task := torch._C._current_graph_task_id()) != self._watched_task:
            self._watched_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not None:  # this pass ran inside another, as under reentrant checkpointing

            def watch_outer_pass(*_: object) -> None:
                handle.remove()
                self._watch_backward()

            handle = node.register_hook(watch_outer_pass)
        elif self._round is not None:
            self._collect()
            self._close_round()

    def _open_round(self) -> dict[Gradients, set[Slot]]:
        if self._round is None:
            trained = {gradients: gradients.bucket.select().slots for gradients in self.buckets}
            self._round = {gradients: set(slots) for gradients, slots in trained.items() if slots}
            self.owes_round = False
        return self._round

    def _close_round(self, factor: Scalar = 1.0) -> None:
        for gradients in list(self._open_round()):
            self._send(gradients, factor)
        self._drain()
        self._round, self._streams = None, set()
        self.revision += 1

    @torch.no_grad()
    def _send(self, gradients: Gradients, factor: Scalar = 1.0) -> None:
        del self._open_round()[gradients]
        if len(self._scattering) >= self._pipeline_size:
            self._finish_oldest()
        sender: Any = torch.cuda.current_stream(gradients.bucket.device) if self._streams else None
        others = self._streams - {sender}
        for stream in others:
            sender.wait_stream(stream)
        packed = gradients.pack(factor * self._factor)
        for stream in others:  # lest they reuse the gradients' memory too soon
            stream.wait_stream(sender)
        self._scattering.append((gradients, *self._ranks.start_reduce_scatter(packed)))

    def _finish_oldest(self) -> None:
        gradients, shard, work = self._scattering.popleft()
        wait(work)
        self._summing.append((gradients, shard, self._ranks.start_sum_over_replicas(shard)))

    def _drain(self) -> None:
        while self._scattering:
            self._finish_oldest()
        summing, self._summing = self._summing, []
        for gradients, shard, work in summing:
            wait(work)
            gradients.receive(shard)
