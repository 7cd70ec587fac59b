"""Takes gradients from backward as they appear, and reduces each bucket to this rank's shard."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor.table import Scalar
from apex._step import bucketer, holders
from apex.contrib.optimizers._buckets import Slot
from apex.contrib.optimizers._gradients import Gradients
from apex.contrib.optimizers._ranks import Ranks, wait

# For this many steps the ranks ask each other whether any has had gradients since the reduction. Later the host must
# not wait for the answer, and a program is taken to go on as it began.
_COMPARED_STEPS = 2

# For each process group, the number of the reducer that was last built or stepped on it.
_last_users: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Reducer(holders.Holder[Gradients]):
    """A round sends zeros for what is missing. `sync` adds one if there has been none, or gradients have come since."""

    def __init__(self, ranks: Ranks, averages: bool, overlaps: bool, pipeline_size: int) -> None:
        super().__init__(ranks.owner, overlaps and ranks.size > 1)
        self._ranks, self._pipeline_size = ranks, pipeline_size
        self._factor = 1 / ranks.size if averages else 1.0
        self.buckets: list[Gradients] = []
        self._places: dict[int, tuple[Gradients, Slot]] = {}
        #: Puts new parameters in buckets, and is None when there are none.
        self.place: weakref.WeakMethod[Callable[[], None]] | None = None
        #: While `postpones`, backward leaves `.grad` alone unless this is set.
        self.is_greedy = False
        #: Set by what all ranks do alike, so that one without gradients still joins the round.
        self.owes_round = True
        #: Rises whenever the reduced gradients change.
        self.revision = 0
        self._scattering: deque[tuple[Gradients, Tensor, Any]] = deque()
        self._summing: list[tuple[Gradients, Tensor, Any]] = []
        self._borrowed: list[tuple[Tensor, int, int]] = []  # a gradient, its version, its parameter's id
        self._is_spent = self._has_late_gradients = False
        #: The ids of the parameters whose gradients `forget` has dropped, with none arriving since.
        self.forgotten: set[int] = set()
        self.has_lost_parameters = False
        self._steps = 0
        self._take_turn()

    @property
    def groups(self) -> Sequence[Any]:
        return self._ranks.groups

    def claim(self, params: Sequence[Tensor]) -> None:
        """A new optimizer takes over, since an old one may live until the garbage collector runs."""
        for other in bucketer.living():
            if isinstance(other, Reducer):
                other.has_lost_parameters |= any(map(other.watches, params))
                other.unwatch(map(id, params))
            elif any(map(other.watches, params)):
                self.leave_gradients()
        self._watch(params)

    def extend(self, buckets: Iterable[Gradients]) -> None:
        for gradients in buckets:
            self.buckets.append(gradients)
            self._places |= {id(slot.param): (gradients, slot) for slot in gradients.bucket.slots}
        self.buckets.sort(key=lambda gradients: -gradients.bucket.slots[-1].number)

    def place_of(self, param: Tensor) -> tuple[Gradients, Slot]:
        return self._places[id(param)]

    def leave_gradients(self) -> None:
        """The wrapper may copy a `.grad` that lies in the buffer, which would then count twice."""
        if not self.leaves_gradients:
            for gradients, slot in self._places.values():
                if gradients.is_view(slot, slot.param.grad):
                    slot.param.grad = None
        super().leave_gradients()

    def sync(self, may_borrow: bool = False, local_factor: Callable[[list[Tensor]], Scalar] | None = None) -> None:
        """Completes the reduction. `local_factor` scales this rank's share, given the tensors that make it up.

        With `may_borrow`, a single rank reads gradients that were set by hand where they lie, instead of copying them.
        """
        self._check_borrowed()
        self.drop_round()
        self._collect(may_borrow)
        if not (self.owes_round or self._has_news()):
            return
        if self._ranks.size > 1:
            unsent = [tensor for gradients in self.buckets for tensor in gradients.unsent()]
            factor = local_factor(unsent) if local_factor and unsent else 1.0
            for gradients in self._plan():
                self._send(gradients, factor)
        for gradients in self.buckets:
            gradients.mark_sent()
        self._receive()

    def note_step(self) -> None:
        self._steps += 1
        self._is_spent = True
        self._take_turn()

    def clear(self) -> None:
        self.drop_round()
        for gradients in self.buckets:
            gradients.clear()
        self._borrowed, self.owes_round, self.is_holding, self._is_spent = [], True, False, False

    def forget(self, params: Sequence[Tensor]) -> None:
        """`clear`, for some of the parameters."""
        self.drop_round()
        self.forgotten.update(map(id, params))
        chosen: dict[Gradients, set[Slot]] = {}
        for gradients, slot in filter(None, map(self._places.get, map(id, params))):
            chosen.setdefault(gradients, set()).add(slot)
        for gradients, slots in chosen.items():
            gradients.forget(slots)
        self._borrowed, self.owes_round = [pair for pair in self._borrowed if pair[2] not in self.forgotten], True

    def drop_round(self) -> None:
        """What has left is kept, like the `.grad` that a failed pass has written, and the rest goes with the next."""
        if self._round is not None:
            self.owes_round = True
        super().drop_round()
        self._drain()

    def _take_turn(self) -> None:
        """Optimizers that take turns on a group send when they step, the one moment that is the same on all ranks."""
        self._is_alone = all(_last_users.get(group, self._serial) == self._serial for group in self.groups)
        _last_users.update(dict.fromkeys(self.groups, self._serial))

    def _on_gradient(self, param: Tensor) -> None:
        if self.place is not None and (place := self.place()):
            place()
        if self._is_spent or self.forgotten:
            self._note_arrival()
        if self.leaves_gradients or (self.postpones and not self.is_greedy):
            return
        gradients, slot = self._places[id(param)]
        if self._borrowed:
            self._check_borrowed()
        if (grad := param.grad) is not None:
            gradients.add(slot, grad)
            param.grad, self.is_holding = None, True
        if self.overlaps and not self.postpones and (self._round is not None or self._has_its_groups()):
            self._count(param, gradients)

    def _has_its_groups(self) -> bool:
        return self._is_alone and all(_last_users[group] == self._serial for group in self.groups)

    def _plan(self) -> dict[Gradients, set[int]]:
        trained = {gradients: gradients.bucket.select().slots for gradients in self.buckets}
        return {gradients: {id(slot.param) for slot in slots} for gradients, slots in trained.items() if slots}

    def _gather_rest(self) -> None:
        self._collect()

    @torch.no_grad()
    def _send(self, bucket: Gradients, factor: Scalar = 1.0) -> None:
        if len(self._scattering) >= self._pipeline_size:
            self._finish_oldest()
        self._scattering.append((bucket, *self._ranks.start_reduce_scatter(bucket.pack(factor * self._factor))))

    def _receive(self) -> None:
        self._drain()
        self.owes_round = False
        self.revision += 1

    def _has_news(self) -> bool:
        """Whether gradients have been added since the last round."""
        has_news = any(gradients.has_news for gradients in self.buckets)
        if self._ranks.size == 1:
            return has_news
        changes = [] if has_news else [x for x in map(Gradients.differs_from_sent, self.buckets) if x is not None]
        device = self.buckets[0].device
        if (self._steps < _COMPARED_STEPS or self._has_late_gradients) and not is_capturing(device):
            (has_news,) = self._on_any_rank([has_news or any(changes)], device)
            if has_news:  # sending during backward is then in vain
                self.overlaps, self._has_late_gradients = False, True
        elif changes:
            _torch.assert_async(
                torch.stack(changes).any().logical_not(),
                f"{self.owner}: grad_buffer_view was written to after its reduction; run backward under no_sync(), and"
                " write before the norm is taken",
            )
        return has_news

    def _collect(self, may_borrow: bool = False) -> None:
        """Takes the gradients that no hook has."""
        is_alone = self._ranks.size == 1
        for gradients in self.buckets:
            bucket = gradients.bucket
            for slot in [slot for slot in bucket.slots if slot.param.grad is not None]:
                param, grad = slot.param, slot.param.grad
                assert grad is not None
                if self._is_spent or self.forgotten:
                    self._note_arrival()
                if is_alone and not gradients.keeps_buffer:
                    if may_borrow:
                        self._borrowed.append((grad, _torch.version(grad), id(param)))
                    else:
                        grad = grad.clone()
                gradients.add(slot, grad)
                param.grad, self.is_holding = None, True
                if not param.requires_grad:
                    bucket.thawed.add(slot)

    def _note_arrival(self) -> None:
        was_spent, self._is_spent, self.forgotten = self._is_spent, False, set()
        if not was_spent:
            return
        warnings.warn(
            f"{self.owner}: new gradients are being added to those of the last step, which setting .grad to None does"
            " not reach; call optimizer.zero_grad() between steps",
            RuntimeWarning,
            stacklevel=1,
        )

    def _check_borrowed(self) -> None:
        if any(_torch.version(grad) != version for grad, version, _ in self._borrowed):
            raise RuntimeError(
                f"{self.owner}: a tensor that was assigned to .grad has changed since the last step, and"
                " gradients are still accumulating; call optimizer.zero_grad() between steps, or assign a copy"
            )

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
