"""An optimizer's `_amp_stash`: carries its gradients from a scaled backward pass to the step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor.table import Scalar
from apex._step.request import Request
from apex._step.state import HALF_DTYPES
from apex.amp import _deferral, _gradients, _overflow_log, _replicas
from apex.amp._amp_state import master_params
from apex.amp._masters import MasterWeights
from apex.amp.scaler import LossScaler
from apex.optimizers._base import FusedOptimizer


class Scaling(NamedTuple):
    """The scale of one backward pass, and where it came from."""

    scaler: LossScaler
    loss_id: int
    scale: Scalar
    revision: int


class Stash(MasterWeights):
    def __init__(self, optimizer: Any, has_masters: bool) -> None:
        super().__init__(optimizer)
        self.has_masters = has_masters
        #: Whether the step is ours, and so can unscale and skip on the device.
        self.is_fused = isinstance(optimizer, FusedOptimizer) and optimizer._has_fused_step
        self.lazy_init_called = False
        self.in_backward = False
        #: Set while the model holds scaled gradients.
        self.scaling: Scaling | None = None
        #: Then, each tensor of the groups, its model parameter, and its gradient from before.
        self._earlier: list[_deferral.Row] = []
        self._deferral: _deferral.Deferral | None = None
        self._hooked: set[Tensor] = set()
        #: Not zero on the device if the next step must be skipped.
        self._skip: Tensor | None = None
        #: Whether the gradients include a pass that DistributedDataParallel has yet to average.
        self._is_held_back = False
        #: The scales of such passes, whose updates wait until the ranks see the same overflows.
        self._owed: dict[LossScaler, Scaling] = {}
        #: Whether the model's gradients include the earlier ones, during a pass that follows such a one.
        self._is_folded = False
        #: Whether the graph being captured already compares the weights with their masters.
        self._graph_follows = False

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.scaling is not None

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped. It waits for the device."""
        skip = self._skip is not None and bool(self._skip)
        _overflow_log.flush()
        return skip

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.has_masters:
            return super().all_fp16_params
        return [param for param in master_params(self.optimizer) if param.dtype in HALF_DTYPES]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [param for param in master_params(self.optimizer) if param.dtype not in HALF_DTYPES]

    def prepare_masters(self) -> None:
        """Makes the missing masters, and follows weights that were loaded into the model since the last step."""
        self.lazy_init_called = True
        if not self.has_masters:
            return
        self._follow_weights()
        self._make_masters()

    def follow_before_update(self) -> None:
        """A graph compares at its backward pass, where it has one, so as to keep what is then written to masters."""
        self._follow_weights(for_replays=not self._graph_follows)
        self._graph_follows = False

    @_torch.disable_compiler
    def begin(self, scaling: Scaling, claimed: set[int]) -> None:
        """Before backward. `claimed` collects parameters' ids, so that one in two optimizers is unscaled once."""
        if self.scaling is None:
            self.prepare_masters()
            self._set_grads_aside(claimed)
            if self._master_of and is_capturing(next(iter(self._master_of))):
                self._follow_weights(for_replays=True)
                self._graph_follows = True
            if self._is_held_back:
                self._fold_earlier_grads(scaling.scale)
        elif (self.scaling.scaler, self.scaling.revision) != (scaling.scaler, scaling.revision):
            # Delayed gradients are about to be joined by others, with a scale that may differ.
            _gradients.multiply((model for _, model, _ in self._earlier), scaling.scale / self.scaling.scale)
        self.scaling = scaling

    def _set_grads_aside(self, claimed: set[int]) -> None:
        models = self._model_of
        for owner in master_params(self.optimizer):
            if id(owner) in claimed:
                continue
            claimed.add(id(owner))
            model, earlier = models.get(owner, owner) if models else owner, owner.grad
            if model is owner and earlier is not None and _torch.is_view(earlier):
                earlier = earlier.clone()  # DistributedDataParallel is about to reuse the bucket that it lies in
            model.grad = None
            self._earlier.append((owner, model, earlier))

    def _fold_earlier_grads(self, scale: Scalar) -> None:
        """Scales them back into the model, where DistributedDataParallel will find them."""
        rows = []
        for _, model, earlier in self._earlier:
            if earlier is not None and _gradients.is_regular(earlier):
                model.grad = torch.empty_like(model)
                rows.append((earlier, model.grad))
            elif earlier is not None:
                model.grad = (earlier * scale).to(model.dtype)
        _gradients.scale(rows, scale)
        self._is_folded = True

    def abandon(self) -> None:
        """After a failed backward pass, puts back the gradients from before it."""
        for owner, model, earlier in self._earlier:
            model.grad = None
            owner.grad = earlier
        self.forget_scaled_grads()

    def forget_earlier_grads(self) -> None:
        self._earlier = [(owner, model, None) for owner, model, _ in self._earlier]

    def forget_scaled_grads(self) -> None:
        self.scaling, self._earlier, self._is_folded = None, [], False

    def forget_held_back(self) -> list[Scaling]:
        """Returns the passes whose scales are still to be updated."""
        owed, self._owed, self._is_held_back = list(self._owed.values()), {}, False
        return owed

    def settle_held_back(self) -> None:
        """Before a step on gradients that were never averaged."""
        if self._is_held_back and (owed := self.forget_held_back()):
            flag = torch.zeros_like(owed[0].scaler._overflow_buf)
            _gradients.multiply(dict.fromkeys(master_params(self.optimizer)), 1.0, flag)
            _update_scales([self], owed, flag)

    def _unscale(self, scale: Scalar, flag: Tensor | None, may_defer: bool) -> None:
        rows = [(owner, model, model.grad) for owner, model, _ in self._earlier]
        if self._is_folded:
            self.forget_earlier_grads()
            self.drop_master_grads()
        # A master's earlier gradient never left it, and may have been changed or dropped there.
        earlier = [grad if owner is model else owner.grad for owner, model, grad in self._earlier]
        self.forget_scaled_grads()
        may_defer = may_defer and self.is_fused and bool(self._model_of) and all(grad is None for grad in earlier)
        if may_defer and _deferral.can_defer(rows):
            self._defer(rows, scale, flag)
        else:
            summands = [(owner, new, old) for (owner, _, new), old in zip(rows, earlier, strict=True)]
            _gradients.assign(summands, scale.reciprocal() if isinstance(scale, Tensor) else 1 / scale, flag)

    def _defer(self, rows: list[_deferral.Row], scale: Scalar, flag: Tensor | None) -> None:
        if flag is not None:
            _gradients.check([grad for _, _, grad in rows if grad is not None], flag)
        for _, model, _ in rows:
            if model not in self._hooked and model.requires_grad:
                model.register_hook(_deferral.before_accumulation)
                self._hooked.add(model)
        self._deferral = _deferral.Deferral(rows, scale)

    def take_skip(self) -> Tensor | None:
        skip, self._skip = self._skip, None
        return skip

    def take_fused_step(self, step: Callable[[Request], None], request: Request) -> None:
        """Tells our own optimizer what to divide by, and where the gradients and the 16-bit weights are."""
        deferral, self._deferral = self._deferral, None
        models = self._model_of
        request = request._replace(outputs=models)
        if deferral is None or not deferral.is_intact():
            _deferral.settle_all()
            step(request)
            return
        scale = deferral.scale if request.scale is None else deferral.scale * request.scale
        with deferral.handed_over():
            step(request._replace(scale=scale, stores_gradients=False, gradients_of=self._model_gradients))

    def _model_gradients(self, params: list[Tensor]) -> list[Tensor | None]:
        return [self._model_of.get(param, param).grad for param in params]

    def drop_master_grads(self) -> None:
        for master in self._model_of:
            master.grad = None


@_torch.disable_compiler
def finish(stashes: Sequence[Stash], scaling: Scaling, update_scale: bool = True) -> None:
    """After backward: unscales and checks the gradients, then updates the scale and arranges any skip."""
    scaler, flag = scaling.scaler, None
    if scaler.dynamic:
        scaler.clear_overflow_state()
        flag = scaler._overflow_buf
    params = (model for stash in stashes for _, model, _ in stash._earlier)
    is_held_back = _replicas.may_hold_back(params)
    for stash in stashes:
        stash._unscale(scaling.scale, flag, may_defer=len(stashes) == 1)  # several might share a parameter
    due = {scaler: scaling} if update_scale and scaler.dynamic else {}
    if is_held_back:
        for stash in stashes:
            stash._is_held_back = True
            stash._owed |= due
    else:
        owed = {each.scaler: each for stash in stashes for each in stash.forget_held_back()}
        _update_scales(stashes, (owed | due).values(), flag)


def _update_scales(stashes: Sequence[Stash], scalings: Iterable[Scaling], flag: Tensor | None) -> None:
    for scaler, loss_id, *_ in scalings:
        if flag is not None and flag is not scaler._overflow_buf:
            scaler._overflow_buf.copy_(flag)
        if (skip := scaler._advance()) is not None:
            _overflow_log.record(loss_id, skip)
            for stash in stashes:
                stash._skip = skip if stash._skip is None else stash._skip.to(skip.device).maximum(skip)
