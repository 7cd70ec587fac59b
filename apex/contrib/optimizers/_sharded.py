"""What the sharded optimizers share: buckets, the gradients' way into them, and the step over the shards."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex._ops import collectives
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar, owns_memory
from apex._step import groups as _groups
from apex._step.groups import Group, Params
from apex._step.scaler import Scaler, listen
from apex.contrib.optimizers import _buckets
from apex.contrib.optimizers._buckets import FLOATS, Batch, Bucket, Dtypes, Member, Selection
from apex.contrib.optimizers._gradients import Gradients
from apex.contrib.optimizers._ranks import Ranks
from apex.contrib.optimizers._reducer import Reducer, on_gradient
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
        self._asking_scaler: Scaler | None = None
        super().__init__(params, defaults)
        listen()
        if not self._members:
            raise ValueError(f"{ranks.owner}: every parameter group is empty; give it at least one parameter")

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{self._ranks.owner} holds process groups, so it cannot be copied; use state_dict()")

    @property
    def device(self) -> torch.device:
        return next(iter(self._members.values())).param.device

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler is always told yes: left to itself it would skip on some ranks only."""
        self._asking_scaler = Scaler.stepping(self)
        return self._claims_amp_scaling or self._asking_scaler is not None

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
            collectives.copy_from_first_rank(self._ranks.owner, params, self._ranks.group)
        except RuntimeError:
            self.param_groups.pop()
            raise
        for param in params:
            self._members[id(param)] = self._unplaced[id(param)] = Member(param, len(self._members), number)
            on_gradient(param, self._take_gradient)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Forgets the accumulated gradients. `set_to_none` concerns only those that are still in `.grad`."""
        self._reducer.clear()
        for param in [member.param for member in self._members.values() if member.param.grad is not None]:
            if set_to_none or not param.requires_grad:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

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

    def _take_gradient(self, param: Tensor) -> None:
        self._place_all()
        self._reducer.take(param)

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

    def _begin_step(self, closure: Callable[[], Any] | None, keywords: dict[str, Any]) -> tuple[Any, Scaler | None]:
        """Checks what can be checked, and returns the closure's value and the GradScaler in charge."""
        name = self._ranks.owner
        asking, self._asking_scaler = self._asking_scaler, None
        given = Scaler.given(keywords.pop("grad_scaler", None), self)
        if keywords:
            raise TypeError(f"{name}.step() got an unexpected keyword argument {next(iter(keywords))!r}")
        for number, group in enumerate(self.param_groups):
            _groups.check_settings(f"{name}, group {number}", group, self.defaults, at_step=True)
        with torch.enable_grad():
            return None if closure is None else closure(), asking or given

    def _refuse_outside_unscaling(self, cure: str) -> NoReturn:
        raise RuntimeError(
            f"{self._ranks.owner}: GradScaler.unscale_ cannot reach gradients that are inside the optimizer; {cure}"
        )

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
