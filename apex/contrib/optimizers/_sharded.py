"""What the sharded optimizers share: buckets, the gradients' way into them, and the step over the shards."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex._ops import collectives
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar, owns_memory
from apex._step import groups as _groups
from apex._step import holders, state
from apex._step.groups import Group, Params
from apex._step.request import Request
from apex._step.scaler import Scaler, is_watched, listen
from apex.contrib.optimizers import _buckets, _interception
from apex.contrib.optimizers._buckets import FLOATS, Batch, Bucket, Dtypes, Member, Selection
from apex.contrib.optimizers._gradients import Gradients
from apex.contrib.optimizers._ranks import Ranks
from apex.contrib.optimizers._reducer import Reducer
from apex.contrib.optimizers._shard import Shard, Storage

Trained = list[tuple[Shard, Selection]]


class ShardedOptimizer(Optimizer):
    """ZeRO stage 2: every rank has all the parameters, and a shard of the reduced gradients and of the state."""

    _claims_amp_scaling = True

    def __init__(
        self,
        params: Params,
        defaults: Group,
        ranks: Ranks,
        dtypes: Dtypes,
        storage: Storage,
        *,
        bucket_bytes: float,
        overlaps: bool,
        averages: bool = True,
        pipeline_size: int = 2,
        keeps_grad_buffer: bool = False,
    ) -> None:
        self._ranks, self._dtypes, self._storage = ranks, dtypes, storage
        # A single rank sends nothing, and is quickest with the fewest launches. Scaled state is unpacked by the bucket.
        self._bucket_bytes = bucket_bytes if ranks.size > 1 or storage.scaled else math.inf
        self._pipeline_size, self._keeps_grad_buffer = pipeline_size, keeps_grad_buffer
        self._reducer = Reducer(ranks, averages, overlaps, pipeline_size)
        self._members: dict[int, Member] = {}
        self._unplaced: dict[int, Member] = {}
        self._shards: list[Shard] = []
        self._group_ids: list[list[int]] = []
        #: The iteration of the GradScaler whose scale has been taken, until the gradients are dropped.
        self._scaled_in: object = None
        #: Not zero if the next step is to be skipped; None if it cannot be.
        self._skip: Tensor | None = None
        super().__init__(params, defaults)
        listen()
        if not self._members:
            raise ValueError(f"{ranks.owner}: every parameter group is empty; give it at least one parameter")
        _interception.add(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{self._ranks.owner} holds process groups, so it cannot be copied; use state_dict()")

    @property
    def device(self) -> torch.device:
        return next(iter(self._members.values())).param.device

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Being asked by a GradScaler, it unscales. It then says no to have an overflow's step left out on the host."""
        if (scaler := Scaler.stepping(self)) is None:
            return self._claims_amp_scaling
        self._unscale_through(scaler, may_borrow=True)
        if is_capturing(next(self._params())):
            return True
        if scaler.stepped is self and scaler.is_plain and not is_watched(self):
            return True
        if scaler.found_inf:
            self._note_step()
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._claims_amp_scaling = value

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective, like the constructor: the new parameters take the first rank's values."""
        if isinstance(param_group, dict):  # else torch's error is the right one
            _groups.check_settings(self._ranks.owner, self.defaults | param_group, self.defaults)
        super().add_param_group(param_group)
        number = len(self.param_groups) - 1
        params = list(dict.fromkeys(self.param_groups[number]["params"]))
        try:
            for position, param in enumerate(params):
                self._check_param(param, f"parameter {position} of group {number}", params[0])
            self._check_apart(params, number)
            collectives.copy_from_first_rank(self._ranks.owner, params, self._ranks.group)
        except RuntimeError:
            self.param_groups.pop()
            raise
        for param in params:
            self._members[id(param)] = self._unplaced[id(param)] = Member(param, len(self._members), number)
        self._group_ids.append(list(map(id, self.param_groups[number]["params"])))
        self._reducer.claim(params)
        self._reducer.place = weakref.WeakMethod(self._place_all)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Forgets the accumulated gradients. `set_to_none` concerns only those that are still in `.grad`."""
        self._drop_gradients()
        for param in [member.param for member in self._members.values() if member.param.grad is not None]:
            if set_to_none or not param.requires_grad:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    @outside_graphs
    def refresh_masters(self) -> None:
        """Brings the model's weights into their masters, after a change that torch does not record.

        An in-place operation on `param.data` is one, and so is a collective such as `broadcast`.
        """
        for shard in self._shards:
            shard.follow_weights(compares_all=True)

    def _drop_gradients(self) -> None:
        self._reducer.clear()
        self._scaled_in = self._skip = None

    def _own(self, params: Iterable[Tensor]) -> list[Tensor]:
        return list(filter(self._reducer.watches, params))

    @outside_graphs
    def _forget_gradients_of(self, params: list[Tensor]) -> None:
        """For a module's `zero_grad`."""
        forgotten = self._reducer.forgotten.union(map(id, params))
        if all(id(param) in forgotten for param in self._params() if param.requires_grad):
            self._drop_gradients()
        else:
            self._reducer.forget(params)

    def _check_apart(self, params: list[Tensor], number: int) -> None:
        if pair := state.overlapping([param for param in (*self._params(), *params) if param.requires_grad]):
            raise RuntimeError(
                f"{self._ranks.owner}: with group {number}, two parameters of shapes {tuple(pair[0].shape)} and"
                f" {tuple(pair[1].shape)} share memory, so one update would be lost; tie them as one Parameter"
            )

    def _check_param(self, param: Tensor, name: str, first: Tensor) -> None:
        device = self.device if self._members else first.device
        if not owns_memory(type(param)):
            fault = f"is a {type(param).__name__}; for parameters that are already sharded, use apex.optimizers"
        elif param.dtype not in FLOATS or param.layout != torch.strided:
            fault = f"has dtype {param.dtype} and layout {param.layout}; use dense, real floating point"
        elif param.is_meta:
            fault = "is on the meta device; give it memory before building the optimizer"
        elif param.device != device:
            fault = f"is on {param.device}, beside parameters on {device}; move them to one device"
        else:
            return
        raise RuntimeError(f"{self._ranks.owner}: {name} {fault}")

    def _member_of(self, param: Tensor) -> Member:
        if id(param) not in self._members:
            given = f"a tensor of shape {tuple(param.shape)}" if isinstance(param, Tensor) else repr(param)
            raise RuntimeError(f"{self._ranks.owner}: {given} is not one of its parameters; pass one that is")
        return self._members[id(param)]

    def _place(self, members: Iterable[Member], dtypes: Dtypes, bucket_bytes: float) -> None:
        """Puts parameters in buckets, unless they are in one."""
        fresh = [member for member in members if self._unplaced.pop(id(member.param), None)]
        buckets = [Bucket(part, dtypes, self._ranks) for part in _buckets.plan(fresh, dtypes, bucket_bytes)]
        shards = [Shard(Gradients(bucket, self._keeps_grad_buffer), self._storage) for bucket in buckets]
        self._shards += shards
        self._reducer.extend(shard.gradients for shard in shards)

    def _place_all(self) -> None:
        if self._unplaced:
            self._place(list(self._unplaced.values()), self._dtypes, self._bucket_bytes)
        self._reducer.place = None

    @outside_graphs
    def _sync(self, may_borrow: bool = False, local_factor: Callable[[list[Tensor]], Scalar] | None = None) -> None:
        self._place_all()
        self._reducer.sync(may_borrow, local_factor)

    def _trained(self) -> Trained:
        return [(shard, selection) for shard in self._shards if (selection := shard.bucket.select()).slots]

    @outside_graphs
    def _reduced_norm(self, numbers: set[int] | None = None) -> Tensor:
        """The 2-norm over all ranks of the reduced gradients, or of those of the parameters with these numbers."""
        grads: list[Tensor] = []
        for shard, selection in self._trained():
            for batch in selection.batches:
                pairs = zip(shard.gradients.of(batch), batch.slots, strict=True)
                grads += [grad for grad, slot in pairs if numbers is None or slot.number in numbers]
        # Every rank must reduce the same dtype, whichever buckets it has pieces of.
        is_wide = any(shard.bucket.dtypes.grad_sync == torch.float64 for shard in self._shards)
        dtype = torch.float64 if is_wide else torch.float32
        each = _buckets.norms(grads).to(dtype) if grads else torch.zeros(1, dtype=dtype, device=self.device)
        return self._ranks.sum_over_shards(each.square().sum()).sqrt()

    def _begin_step(self, closure: Callable[[], Any] | None, keywords: dict[str, Any]) -> tuple[Any, Request]:
        """Checks what can be checked, and returns the closure's value and what the caller asks beside a GradScaler."""
        name = self._ranks.owner
        scaler = Scaler.given(keywords.pop("grad_scaler", None), self) or Scaler.stepping(self)
        if keywords:
            raise TypeError(f"{name}.step() got an unexpected keyword argument {next(iter(keywords))!r}")
        self._check_groups()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if scaler is not None:
            if scaler.is_ready or self._scaled_in is not scaler.iteration:
                self._unscale_for(scaler, may_borrow=True)
                self._share_verdict(scaler)
            return loss, Request()
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:  # which is this rank's alone
            found_inf = self._ranks.sum_over_all(_groups.on_device(found_inf, (), torch.float32, self.device).clone())
        return loss, Request(getattr(self, "grad_scale", None), found_inf)

    def _check_groups(self) -> None:
        name = self._ranks.owner
        if [list(map(id, group["params"])) for group in self.param_groups] != self._group_ids:
            raise RuntimeError(
                f"{name}: the parameters in param_groups have been replaced or moved, and its buckets cannot follow;"
                " use add_param_group or requires_grad_(False), or build a new optimizer"
            )
        for number, group in enumerate(self.param_groups):
            _groups.check_settings(f"{name}, group {number}", group, self.defaults, at_step=True)
        if self._reducer.has_lost_parameters:
            for newer in holders.of([param for param in self._params() if not self._reducer.watches(param)]):
                raise RuntimeError(
                    f"{name}: a newer {newer.owner} takes the gradients of its parameters; give each parameter to one"
                    " sharded optimizer, or delete the newer one"
                )

    def _take_scale(self, scale: Tensor) -> None:
        """Completes the reduction, and has the next step divide by `scale`, or be skipped after an overflow."""
        raise NotImplementedError

    def _skip_if(self, found_inf: Tensor) -> Tensor:
        """Returns whether the next step will be skipped, for this or any other reason."""
        self._skip = found_inf if self._skip is None else self._skip.maximum(found_inf)
        return self._skip

    def _skip_unless_finite(self, norm: Tensor) -> Tensor:
        return self._skip_if(norm.isfinite().logical_not_().float())

    def _note_step(self) -> None:
        """A step has been taken, or skipped."""
        self._reducer.note_step()

    def _unscale_for(self, scaler: Scaler, may_borrow: bool = False) -> None:
        """Once in each of the scaler's iterations."""
        name = self._ranks.owner
        if self._scaled_in is scaler.iteration:
            return
        if self._scaled_in is not None:
            raise RuntimeError(
                f"{name}: it still holds gradients from before the scaler's last update(), which have been unscaled;"
                " call optimizer.zero_grad() between steps"
            )
        if not scaler.is_ready and scaler.has_seen_gradients and self._reducer.is_holding:
            raise RuntimeError(
                f"{name}: this scaler's unscale_ cannot reach gradients that are inside the optimizer; leave it out, or"
                " call DistributedFusedAdam.unscale_grads(grad_scaler=scaler) instead"
            )
        if self._ranks.size == 1:
            self._sync(may_borrow)
        self._take_scale(scaler.scale)
        self._scaled_in = scaler.iteration

    def _share_verdict(self, scaler: Scaler) -> None:
        """The scaler may know of overflows in other parts of the model."""
        if scaler.has_seen_gradients:
            self._skip_if(_groups.on_device(scaler.found_inf, (), torch.float32, self.device).clone())
        assert self._skip is not None  # since `_take_scale`
        scaler.report(self._skip)

    def _unscale_through(self, scaler: Scaler, may_borrow: bool = False) -> None:
        self._unscale_for(scaler, may_borrow)
        if scaler.stepped is self and scaler.is_torchs:
            scaler.mark_unscaled()
        elif scaler.is_ready:  # a wrapper may hold other optimizers, and a subclass may agree with other ranks
            scaler.unscale()
        self._share_verdict(scaler)

    def _prepared(self) -> Trained:
        trained = self._trained()
        for shard, selection in trained:
            shard.prepare(selection)
        return trained

    def _update(self, trained: Trained, apply: Callable[[Batch, Operands], None], skip: Scalar) -> None:
        """One bucket's weights travel while the next ones are computed."""
        travelling: deque[Callable[[], None]] = deque()
        for shard, selection in trained:
            if len(travelling) >= self._pipeline_size:
                travelling.popleft()()
            travelling.append(shard.update(selection, apply, skip))
        for complete in travelling:
            complete()

    def _params(self) -> Iterator[Tensor]:
        return (member.param for member in self._members.values())
