"""Adam with its state sharded across data-parallel ranks."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import arithmetic, rules
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, update
from apex._step import checkpoints, count
from apex._step import groups as _groups
from apex._step.groups import Params
from apex._step.request import Request
from apex._step.scaler import Scaler
from apex.contrib.optimizers import _adam_checkpoints, _subclasses
from apex.contrib.optimizers._buckets import Batch, Bucket, Dtypes, Piece
from apex.contrib.optimizers._ranks import Ranks
from apex.contrib.optimizers._shard import Shard, Storage
from apex.contrib.optimizers._sharded import ShardedOptimizer
from apex.optimizers._upstream import refuse_amsgrad

_NAME = "DistributedFusedAdam"

Tensors = Tensor | Iterable[Tensor]


class DistributedFusedAdam(ShardedOptimizer):
    """FusedAdam on the mean gradient of all ranks, in place of DistributedDataParallel.

    Backward moves each gradient into the optimizer and leaves `.grad` None. They add up there until `zero_grad`.
    docs/guide/sharded-optimizers.md describes the options.
    """

    # Clients name these in annotations. Their fields are not upstream's.
    ParameterFragment = Piece
    ParameterBucket = Bucket
    #: Tells NeMo's GradScaler to call `unscale_grads`.
    _custom_amp_unscale_grads = True
    #: What the next step multiplies the gradients by.
    _factor: Scalar

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = "cuda",
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        _subclasses.refuse_upstreams_insides(type(self), DistributedFusedAdam)
        refuse_amsgrad(_NAME, amsgrad)
        dtypes = Dtypes(dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype).checked(_NAME)
        storage = Storage(store_params, store_param_remainders, with_scaled_states)
        storage.check(_NAME, dtypes)
        for name, value in (("bucket_cap_mb", bucket_cap_mb), ("pipeline_size", pipeline_size)):
            if not (isinstance(value, numbers.Real) and float(value) > 0):
                raise ValueError(f"{_NAME}: {name} is {value!r}; give a positive number")
        ranks = Ranks(_NAME, process_group, distributed_process_group, redundant_process_group)
        self.adam_w_mode, self.capturable = adam_w_mode, capturable
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.process_group, self.distributed_process_group = ranks.group, ranks.sharding
        self.redundant_process_group = ranks.replicating
        self.overlap_grad_sync, self.overlap_param_sync = overlap_grad_sync, overlap_param_sync
        self.contiguous_param_buffer, self.contiguous_grad_buffer = contiguous_param_buffer, contiguous_grad_buffer
        self._shards_at_home = 0
        self._reset_factor()
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(
            params,
            defaults | {"weight_decay": weight_decay},
            ranks,
            dtypes,
            storage,
            bucket_bytes=bucket_cap_mb * 2**20,
            overlaps=overlap_grad_sync,
            averages=average_grad_sync,
            pipeline_size=pipeline_size,
            keeps_grad_buffer=contiguous_grad_buffer,
        )
        self._count = 0
        self._place_settings()

    def parameters(self) -> Iterator[Tensor]:
        return self._params()

    def parameter(self, *args: int) -> Tensor:
        """`parameter(group, index)`."""
        if len(args) != 2:
            raise TypeError(f"{_NAME}.parameter() got {args!r}; pass a group's number and an index in that group")
        return self.param_groups[args[0]]["params"][args[1]]

    def init_params(
        self,
        params: Tensors | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Makes the state of these parameters now, with these dtypes. Those that are in a bucket keep theirs."""
        given = dtype, grad_sync_dtype, param_sync_dtype
        self._init(self._params() if params is None else params, given, self._bucket_bytes)

    def init_params_bucket(
        self,
        params: Tensors,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """`init_params`, with these parameters in one bucket per dtype."""
        self._init(params, (dtype, grad_sync_dtype, param_sync_dtype), math.inf)

    @torch.no_grad()
    def init_param_buffer(self) -> None:
        """Makes the parameters views of one flat buffer per dtype, which spares the step a copy of them."""
        self._place_all()
        kinds: dict[torch.dtype, list[Shard]] = {}
        for shard in self._shards[self._shards_at_home :]:
            kinds.setdefault(shard.bucket.param_dtype, []).append(shard)
        for dtype, shards in kinds.items():
            sizes = [shard.bucket.size + -shard.bucket.size % 8 for shard in shards]  # each starts aligned
            buffer = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
            for shard, home in zip(shards, buffer.split(sizes), strict=True):
                shard.make_home(home[: shard.bucket.size])
        self._shards_at_home = len(self._shards)

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """This rank's unreduced gradient of `param`, which the caller may add to."""
        if not self.contiguous_grad_buffer:
            raise RuntimeError(f"{_NAME}: there is no gradient buffer; pass contiguous_grad_buffer=True")
        self._member_of(param)
        self._place_all()
        gradients, slot = self._reducer.place_of(param)
        return gradients.lend(slot)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Forgets the accumulated gradients and their pending factor."""
        super().zero_grad(set_to_none or self.contiguous_grad_buffer)
        if self.contiguous_grad_buffer and not (set_to_none or self._reducer.leaves_gradients):
            self._place_all()
            for param in self._params():
                gradients, slot = self._reducer.place_of(param)
                if param.requires_grad and (view := gradients.view(slot)).dtype == param.dtype:
                    param.grad = view

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes inside send nothing. Their gradients stay in `.grad`, unless `greedy_grad_copy`."""
        reducer = self._reducer
        before = reducer.postpones, reducer.is_greedy
        reducer.postpones, reducer.is_greedy, reducer.owes_round = True, greedy_grad_copy, True
        try:
            yield
        finally:
            reducer.postpones, reducer.is_greedy = before

    def grad_sync(self) -> None:
        """Collects what is in `.grad`, and completes the reduction."""
        self._sync()

    def param_sync(self) -> None:
        """There is never anything to complete: `step` returns with the new weights on every rank."""

    def grad_norm(self, parameters: Tensors | None = None, norm_type: float = 2.0, force: bool = False) -> Tensor:
        """The norm of the reduced gradients times the pending factor.

        It is kept until they change or `force` is given, whichever `parameters` later calls name.
        """
        if norm_type != 2:
            raise ValueError(f"{_NAME}: norm_type is {norm_type!r}; only the 2-norm is supported")
        chosen = None if parameters is None else {self._member_of(param).number for param in _listed(parameters)}
        self._sync()
        norms = self._current_norms()
        if force:
            norms.clear()
        if "asked" not in norms:
            norms["asked"] = self._whole_norm() if chosen is None else self._reduced_norm(chosen)
        return norms["asked"] * self._factor

    def clip_grad_norm(self, max_norm: float, parameters: Tensors | None = None, norm_type: float = 2.0) -> Tensor:
        """Returns `grad_norm`, and has `step` shrink all gradients so that it is at most `max_norm`."""
        if not isinstance(max_norm, Tensor) and not (isinstance(max_norm, numbers.Real) and max_norm >= 0):
            raise ValueError(f"{_NAME}: max_norm is {max_norm!r}; give a number that is not negative")
        norm = self.grad_norm(parameters, norm_type)
        self._factor = self._factor * arithmetic.shrink_factor(norm, max_norm)
        self._skip_unless_finite(norm)
        return norm

    def unscale_grads(
        self, *args: Any, inv_scale: Scalar | None = None, grad_scaler: Any = None
    ) -> dict[torch.device, Tensor]:
        """Multiplies the pending factor by `inv_scale`, or stands in for `grad_scaler.unscale_`.

        Returns whether any rank has an inf or NaN, in which case `step` is skipped.
        """
        inv_scale = args[0] if inv_scale is None and args else inv_scale
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError(f"{_NAME}.unscale_grads() needs either inv_scale or grad_scaler; pass exactly one")
        if isinstance(inv_scale, Tensor) and inv_scale.numel() != 1:
            raise ValueError(f"{_NAME}: inv_scale has shape {tuple(inv_scale.shape)}; give one element")
        if len(args) == 3 and self._scaled_in is not None:  # a scaler's own call, from the `unscale_` that we follow
            return {self.device: self._skip_unless_finite(self._whole_norm()).clone()}
        if inv_scale is not None:
            return {self.device: self._unscale(inv_scale).clone()}
        scaler = Scaler.given(grad_scaler, self)
        if scaler is None:
            return {self.device: torch.zeros((), device=self.device)}
        if not scaler.is_ready or self._scaled_in is scaler.iteration:
            raise RuntimeError(
                f"{_NAME}: the gradients have been unscaled since the scaler's last update(); do it once"
            )
        self._unscale_through(scaler)
        return {self.device: scaler.found_inf.to(self.device, copy=True)}

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Updates the weights on every rank, and returns the closure's value. It also takes `grad_scaler`."""
        loss, request = self._begin_step(closure, kwargs)
        self._step_shards(request)
        return loss

    def state_dict(self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None) -> dict[str, Any]:
        """Collective. Every rank gets the whole state, on the CPU."""
        if state_dict_format not in (None, 1, 2):
            raise ValueError(f"{_NAME}: state_dict_format is {state_dict_format!r}; use 2")
        if state_dict_format == 1:
            warnings.warn(f"{_NAME} does not write checkpoint format 1, and gives format 2", stacklevel=2)
        with self.register_state_dict_post_hook(lambda _, saved: self._export(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a checkpoint of any number of ranks, without communication. The weights stay until the next step."""
        checkpoints.check_keys(_NAME, state_dict, ())
        held: dict[str, Any] = {}
        before = self.register_load_state_dict_pre_hook(lambda _, saved: self._import(saved, held))
        after = self.register_load_state_dict_post_hook(lambda _: self._install(**held), prepend=True)
        with before, after:
            super().load_state_dict(state_dict)

    @property
    def _count(self) -> Any:
        """It acts as an int, and lies on the device once a step can be skipped there."""
        return self.state["step"]  # type: ignore[index]

    @_count.setter
    def _count(self, steps: int | Tensor) -> None:
        self.state["step"] = steps  # type: ignore[index]

    @torch.no_grad()
    def _init(self, params: Tensors, given: Sequence[torch.dtype | None], bucket_bytes: float) -> None:
        dtypes = Dtypes(*(own or usual for own, usual in zip(given, self._dtypes, strict=True))).checked(_NAME)
        members = [self._member_of(param) for param in _listed(params)]
        self._place(members, dtypes, bucket_bytes)
        wanted = {self._reducer.place_of(member.param)[0] for member in members if member.param.requires_grad}
        for shard in self._shards:
            if shard.gradients in wanted:
                shard.allocate()

    def _place_settings(self) -> None:
        if self.capturable:
            self._count = _groups.on_device(self._count, (1,), torch.int32, self.device)
            for group in self.param_groups:
                group["lr"] = _groups.on_device(group["lr"], (), torch.float32, self.device)

    def _drop_gradients(self) -> None:
        super()._drop_gradients()
        self._reset_factor()

    def _reset_factor(self) -> None:
        self._factor = 1.0
        self._is_unscaled = False
        self._norms: dict[str, Tensor] = {}
        self._norms_revision = -1

    def _current_norms(self) -> dict[str, Tensor]:
        if self._norms_revision != self._reducer.revision:
            self._norms, self._norms_revision = {}, self._reducer.revision
        return self._norms

    def _whole_norm(self) -> Tensor:
        norms = self._current_norms()
        if "whole" not in norms:
            norms["whole"] = self._reduced_norm()
        return norms["whole"]

    def _unscale(self, inv_scale: Scalar) -> Tensor:
        self._sync()
        if isinstance(inv_scale, Tensor):
            inv_scale = _groups.on_device(inv_scale.detach(), (), torch.float32, self.device)
        self._factor, self._is_unscaled = self._factor * inv_scale, True
        return self._skip_unless_finite(self._whole_norm())

    def _take_scale(self, scale: Tensor) -> None:
        self._unscale(scale.reciprocal())

    @outside_graphs
    def _step_shards(self, request: Request) -> None:
        if is_capturing(next(self._params())):
            if not self.capturable:
                raise RuntimeError(f"{_NAME}: a CUDA graph would replay one step count for ever; pass capturable=True")
        else:
            self._place_settings()
        self._sync(may_borrow=True)
        if request.scale is not None and not self._is_unscaled:
            self._unscale(1 / request.scale)
        if isinstance(request.skip, Tensor):
            self._skip_if(request.skip)
        if self.contiguous_param_buffer:
            self.init_param_buffer()
        trained = self._prepared()
        skip: Scalar = 0.0 if self._skip is None else self._skip
        counted = {"params": [next(self._params())], "step": self._count}
        count.advance(counted, None if self._skip is None else self._skip == 0, self.capturable)
        self._count = counted["step"]

        def apply(batch: Batch, operands: Operands) -> None:
            group = self.param_groups[batch.group]
            decays = rules.decay(group["weight_decay"], self.adam_w_mode)
            rule = rules.Adam.of(decays, group["betas"], group["eps"], group["bias_correction"])
            update(operands, rule, Step(group["lr"], self._count, self._factor, skip))

        self._update(trained, apply, skip)
        self._note_step()

    def _export(self, saved: dict[str, Any]) -> None:
        self._place_all()
        entries = _adam_checkpoints.gather(self._shards)
        saved["format"], saved["state"] = _adam_checkpoints.FORMAT, {"step": count.number_of(self._count)}
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            saved["state"] |= {at: entries[id(p)] for at, p in zip(group["params"], live["params"], strict=True)}
            if isinstance(group["lr"], Tensor):
                group["lr"] = float(group["lr"])

    def _import(self, saved: dict[str, Any], held: dict[str, Any]) -> dict[str, Any]:
        """Takes the state out of what torch loads."""
        held["entries"], held["steps"] = _adam_checkpoints.checked(
            _NAME, saved, self.param_groups, self.defaults, bool(self.adam_w_mode)
        )
        pairs = zip(saved["param_groups"], self.param_groups, strict=True)
        groups = [checkpoints.completed(group, live, self.defaults) for group, live in pairs]
        return {"state": {}, "param_groups": [group | {"lr": float(group["lr"])} for group in groups]}

    def _install(self, entries: _adam_checkpoints.Entries, steps: int) -> None:
        self._place_all()
        _adam_checkpoints.scatter(self._shards, entries)
        self._count = steps
        self._place_settings()


def _listed(tensors: Tensors) -> Iterable[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


@torch.no_grad()
def _multi_tensor_copy(
    buffers_in: Sequence[Tensor], buffers_out: Sequence[Tensor], dummy_overflow_buf: Tensor | None = None
) -> None:
    """Copies pairwise, casting between any dtypes. As upstream, `dummy_overflow_buf` reports nothing."""
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (buffers_in, buffers_out)]
    if sizes[0] != sizes[1]:
        raise RuntimeError(f"_multi_tensor_copy: the sizes are {sizes[0]} and {sizes[1]}; make them equal")
    kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for source, target in zip(buffers_in, buffers_out, strict=True):
        targets, sources = kinds.setdefault((source.dtype, target.dtype), ([], []))
        targets.append(target)
        sources.append(source.reshape(target.shape))
    for targets, sources in kinds.values():
        _torch.foreach_copy(targets, sources)


@contextlib.contextmanager
def _disable_pre_forward_hook(param: Tensor) -> Iterator[None]:
    """Parameters have no such hook here: their weights are complete whenever `step` returns."""
    yield
