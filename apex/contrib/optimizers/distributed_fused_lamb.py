"""LAMB with its state sharded across data-parallel ranks."""

import hashlib
import itertools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops.multi_tensor import arithmetic, rules
from apex._ops.multi_tensor.operands import Operands, outside_graphs
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, rehearse, update
from apex._step import checkpoints
from apex._step import groups as _groups
from apex._step.groups import Params
from apex._step.request import Request
from apex.contrib.optimizers import _buckets
from apex.contrib.optimizers._buckets import Batch, Dtypes
from apex.contrib.optimizers._ranks import Ranks
from apex.contrib.optimizers._shard import KEYS, MASTER, MOMENTS, Storage
from apex.contrib.optimizers._sharded import ShardedOptimizer, Trained

_NAME = "DistributedFusedLAMB"
_SAVED_KEYS = dict(zip(("fp32_p", "fp32_m", "fp32_v"), KEYS, strict=True))
# Checkpoints are flat shards, so a change to this or to the placing of slots makes the old ones unreadable.
_BUCKET_BYTES = 100 * 2**20


class DistributedFusedLAMB(ShardedOptimizer):
    """FusedLAMB on the mean gradient of all ranks, in place of DistributedDataParallel.

    Backward moves each gradient into the optimizer, and `step` uses them up. A step whose gradients are not finite is
    skipped on every rank. Of the options from `overlap_reductions` on, only `clip_after_ar` changes results.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        self.defaults = defaults
        self._checked_limit()
        ranks = Ranks(_NAME)
        self._adam_w_mode, self._use_nvlamb = adam_w_mode, use_nvlamb
        self._claims_amp_scaling = step_supports_amp_scaling
        self._clips_each_rank = not clip_after_ar and ranks.size > 1
        self._scale: Tensor | None = None
        self._scalers_scale: Tensor | None = None
        self._rate: Tensor | None = None
        self._rate_on_show: Tensor | None = None
        self._norm: Tensor | None = None
        self._norm_revision = -1
        dtypes = Dtypes(torch.float32, torch.float32, torch.float32)
        overlaps = overlap_reductions and clip_after_ar
        super().__init__(params, defaults, ranks, dtypes, Storage(), bucket_bytes=_BUCKET_BYTES, overlaps=overlaps)
        self._step = _groups.on_device(0, (1,), torch.int32, self.device)

    @property
    def L2_grad_norm(self) -> Tensor | None:
        """The norm of the mean gradient, still scaled, as of the last `complete_reductions` or `step`."""
        return self._norm

    @property
    def global_scale(self) -> Tensor:
        return torch.ones(1, device=self.device) if self._scale is None else self._scale

    @property
    def _lr(self) -> Tensor:
        """The rate of every group, once it has been assigned or written in place."""
        if (rate := self._given_rate()) is not None:
            return rate
        self._rate_on_show = _groups.on_device(self.param_groups[0]["lr"], (), torch.float32, self.device).clone()
        return self._rate_on_show

    @_lr.setter
    def _lr(self, rate: Scalar) -> None:
        _groups.check_settings(_NAME, {"lr": rate}, {"lr": None}, at_step=True)
        self._rate = rate if isinstance(rate, Tensor) else _groups.on_device(rate, (), torch.float32, self.device)

    def set_global_scale(self, global_scale: Scalar) -> None:
        """The loss scale, which the gradients are divided by. A tensor is read at each step."""
        if isinstance(global_scale, Tensor):
            if global_scale.numel() != 1:
                raise ValueError(f"{_NAME}: global_scale has shape {tuple(global_scale.shape)}; give one element")
            self._scale = global_scale
        elif isinstance(global_scale, numbers.Real) and global_scale > 0:
            self._scale = _groups.on_device(global_scale, (1,), torch.float32, self.device)
        else:
            raise ValueError(f"{_NAME}: global_scale is {global_scale!r}; give a positive number")

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """While True, backward sends nothing and the gradients stay in `.grad`."""
        self._reducer.postpones = is_accumulation_step

    def set_last_step(self, last_step: bool) -> None:
        """A hint of upstream's that nothing here needs."""

    def complete_reductions(self) -> None:
        """Completes the reduction and takes `L2_grad_norm`. `step` does so too."""
        # Clipping each rank's gradient needs the loss scale, which a GradScaler tells only to `step`.
        if self._scale is not None or not (self._clips_each_rank and self._checked_limit()):
            self._reduce(self._loss_scale(Request(getattr(self, "grad_scale", None))))

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Updates the weights on every rank, and returns the closure's value. It also takes `grad_scaler`."""
        loss, request = self._begin_step(closure, kwargs)
        self._step_shards(request)
        return loss

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """This rank's shards, without communication."""
        self._place_all()
        for shard in self._shards:
            shard.follow_weights()
        saved = {name: torch.cat([shard.read(key) for shard in self._shards]) for name, key in _SAVED_KEYS.items()}
        return {"step": self._step.clone(), **saved, "layout": self._layout()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what the same rank of an equal job saved. The weights stay until the next step."""
        checkpoints.check_keys(_NAME, state_dict, ())
        self._place_all()
        if state_dict.get("layout") != self._layout():
            raise ValueError(
                f"{_NAME}: the checkpoint's layout is {state_dict.get('layout')!r}, and this optimizer's"
                f" {self._layout()!r}; give each rank its own shard, with the same number of ranks and the same model,"
                " frozen as it was at its first backward pass"
            )
        sizes = [shard.bucket.shard_size for shard in self._shards]
        steps = checkpoints.checked_count(_NAME, state_dict.get("step"))
        for name in _SAVED_KEYS:
            checkpoints.check_tensor(_NAME, name, state_dict.get(name), (sum(sizes),), reads_values=False)
        parts = list(zip(*(state_dict[name].split(sizes) for name in _SAVED_KEYS), strict=True))
        for shard, flats in zip(self._shards, parts, strict=True):
            for piece, ((name, key), flat) in itertools.product(
                shard.bucket.pieces, zip(_SAVED_KEYS.items(), flats, strict=True)
            ):
                value, weight = piece.within(flat.contiguous()), piece.slot.param if key == MASTER else None
                where = f"{name} of parameter {piece.slot.number}"
                checkpoints.check_tensor(_NAME, where, value, value.shape, checkpoints.MOMENTS.get(key), weight=weight)
        for shard, (master, *moments) in zip(self._shards, parts, strict=True):
            shard.follow_weights()  # for a cast
            is_trained = bool(shard.bucket.select().slots)
            if is_trained or shard.tensors or any(moment.any() for moment in moments):
                for key, moment in zip(MOMENTS, moments, strict=True):
                    shard.write(key, moment)
            # A master that goes into the parameters is gathered, which must not depend on this rank's moments.
            if is_trained or MASTER in shard.tensors:
                shard.write(MASTER, master)
        self._step.fill_(steps)

    def _lazy_init_stage1(self) -> None:
        """Optional: everything is made when it is first needed."""

    def _lazy_init_stage2(self) -> None:
        """Optional, like the first stage."""

    def _layout(self) -> str:
        forms = [
            (shard.bucket.size, [(slot.number, slot.start, *slot.shape, *slot.strides) for slot in shard.bucket.slots])
            for shard in self._shards
        ]
        digest = hashlib.sha256(repr(forms).encode()).hexdigest()[:16]
        return f"shard {self._ranks.shard} of {self._ranks.shards}, parameters {digest}"

    def _given_rate(self) -> Tensor | None:
        if self._rate is None and self._rate_on_show is not None and _torch.version(self._rate_on_show):
            self._rate = self._rate_on_show
        return self._rate

    def _checked_limit(self) -> float:
        limit = self.defaults["max_grad_norm"] or 0.0
        if not (isinstance(limit, numbers.Real) and float(limit) >= 0):
            raise ValueError(f"{_NAME}: max_grad_norm is {limit!r}; give a positive number, or 0 for no limit")
        return float(limit)

    def _loss_scale(self, request: Request) -> Scalar:
        scale = next((each for each in (self._scale, self._scalers_scale, request.scale) if each is not None), None)
        return 1.0 if scale is None else _groups.on_device(scale, (), torch.float32, self.device)

    def _take_scale(self, scale: Tensor) -> None:
        self._scalers_scale = scale
        self._skip_unless_finite(self._reduce(self._loss_scale(Request())))

    def _drop_gradients(self) -> None:
        super()._drop_gradients()
        self._scalers_scale = None

    def _note_step(self) -> None:
        super()._note_step()
        self._drop_gradients()

    def _reduce(self, scale: Scalar, may_borrow: bool = False) -> Tensor:
        limit = self._checked_limit()

        def clip(grads: list[Tensor]) -> Scalar:
            norm = arithmetic.total_norm([_buckets.norms(grads)])
            return arithmetic.shrink_factor(norm / scale, limit) + norm * 0  # NaN tells the others of an overflow

        self._sync(may_borrow, clip if self._clips_each_rank and limit else None)
        if self._norm is None or self._norm_revision != self._reducer.revision:
            self._norm, self._norm_revision = self._reduced_norm(), self._reducer.revision
        return self._norm

    @outside_graphs
    def _step_shards(self, request: Request) -> None:
        limit, scale = self._checked_limit(), self._loss_scale(request)
        norm = self._reduce(scale, may_borrow=True)
        skip = self._skip_unless_finite(norm)
        if isinstance(request.skip, Tensor):
            skip = self._skip_if(request.skip)
        factor = 1 / scale
        if limit and not self._clips_each_rank:
            factor = factor * arithmetic.shrink_factor(norm / scale, limit)
        trained = self._prepared()
        self._step = self._step.to(self.device).add_(skip == 0)
        rate = self._given_rate()
        steps = [Step(group["lr"] if rate is None else rate, self._step, factor, skip) for group in self.param_groups]
        norms = self._trust_norms(trained, steps)

        def apply(batch: Batch, operands: Operands) -> None:
            own = norms[:, batch.numbers()] if norms is not None and self._adapts(batch.group) else (1.0, 1.0)
            update(operands, self._rule(batch.group), steps[batch.group], own)

        self._update(trained, apply, skip)
        self._note_step()

    def _adapts(self, group: int) -> bool:
        return bool(self._use_nvlamb or self.param_groups[group]["weight_decay"])

    def _rule(self, number: int) -> rules.Adam:
        group = self.param_groups[number]
        decays = rules.decay(group["weight_decay"], self._adam_w_mode)
        return rules.Adam.of(decays, group["betas"], group["eps"], group["bias_correction"], group["grad_averaging"])

    def _trust_norms(self, trained: Trained, steps: list[Step]) -> Tensor | None:
        """The norms of each whole parameter and of its direction, as [2, parameters], in one collective."""
        if not any(map(self._adapts, range(len(steps)))):
            return None
        squares = torch.zeros(2, len(self._members), dtype=torch.float32, device=self.device)
        for shard, selection in trained:
            for batch, operands in shard.operands(selection):
                if self._adapts(batch.group):
                    norms = rehearse(operands, self._rule(batch.group), steps[batch.group])
                    squares.index_copy_(1, batch.numbers(), norms.float().square())
        return self._ranks.sum_over_shards(squares).sqrt_()
