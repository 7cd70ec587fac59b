"""An optimizer wrapper with master weights and loss scaling, for a model that is already 16-bit."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from apex import _torch
from apex._step import checkpoints, holders, masters
from apex._step.state import HALF_DTYPES
from apex.amp import _gradients, _masters
from apex.amp._amp_state import master_params
from apex.amp.scaler import LossScaler
from apex.fp16_utils._wrapper import OptimizerWrapper, checked_lists

_NAME = "FP16_Optimizer"


class FP16_Optimizer(OptimizerWrapper, _masters.MasterWeights):
    """Call `optimizer.backward(loss)` in place of `loss.backward()`.

    Args:
        init_optimizer: any optimizer. Its 16-bit parameters are replaced by fp32 masters at once.
        static_loss_scale: the scale, unless `dynamic_loss_scale` is set.
        dynamic_loss_args: keyword arguments for `apex.amp.scaler.LossScaler`.
        verbose: whether to print what was wrapped.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if hasattr(init_optimizer, "_amp_stash"):
            raise RuntimeError("FP16_Optimizer: this optimizer has been through amp.initialize; use one or the other")
        holders.refuse("FP16_Optimizer", init_optimizer)
        self.dynamic_loss_scale, self.verbose = bool(dynamic_loss_scale), verbose
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.overflow = False
        self.first_closure_call_this_step = True
        #: The scale of the model's gradients, from `backward` until they are used or cleared.
        self._grads_scale: float | None = None
        #: For each parameter without a master, the gradient that was unscaled in place, and its version then.
        self._unscaled: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        super().__init__(init_optimizer)
        masters.check_separate(_NAME, (param for param in master_params(self) if param.dtype in HALF_DTYPES))
        self._make_masters()
        self.optimizer._is_in_fp16_optimizer = True  # for apex.capture, which sees only the step inside
        self.maybe_print(
            f"FP16_Optimizer: {len(self._model_of)} 16-bit parameters have masters,"
            f" and {len(self.all_fp32_from_fp32_params)} others need none"
        )

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("FP16_Optimizer cannot be pickled; save its state_dict()")

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """Clears the gradients of the masters and of the model."""
        _masters.clear_grads(list(master_params(self)), set_grads_to_None)
        self._clear_model_grads(set_grads_to_None)
        self._grads_scale, self._unscaled = None, {}

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Adds the scaled gradients to the model's. Among several passes, only the last needs `update_master_grads`."""
        scale = self.loss_scale
        # Gradients from earlier passes are first brought to this pass's scale.
        unscaled = {param for param, (grad, _) in self._unscaled.items() if grad() is param.grad}
        _gradients.multiply(unscaled, scale)
        if self._grads_scale is not None and self._grads_scale != scale:
            scaled = [param for param in self._without_master() if param not in unscaled]
            _gradients.multiply([*self._model_of.values(), *scaled], scale / self._grads_scale)
        self._grads_scale, self._unscaled = scale, {}
        (loss.float() * scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Gives the masters the model's gradients, unscaled; then updates the scale and sets `overflow`."""
        self._make_masters()
        scaler, others = self.loss_scaler, self._without_master()
        rows = [(master, model.grad, None) for master, model in self._model_of.items()]
        rows += [(param, param.grad, None) for param in others if not self._is_unscaled(param)]
        factor = 1 / (self._grads_scale or self.loss_scale)
        if rows:
            scaler._move_to(rows[0][0].device)
        scaler.clear_overflow_state()
        _gradients.assign(rows, factor, scaler._overflow_buf)
        _gradients.multiply(filter(self._is_unscaled, others), 1.0, scaler._overflow_buf)  # only to check them again
        self._note_unscaled(others)
        self.overflow = scaler.update_scale()

    def _without_master(self) -> list[Tensor]:
        return [param for param in dict.fromkeys(master_params(self)) if param not in self._model_of]

    def _is_unscaled(self, param: Tensor) -> bool:
        if param.grad is None or param not in self._unscaled:
            return False
        grad, version = self._unscaled[param]
        return grad() is param.grad and version == _torch.version(param.grad)

    def _note_unscaled(self, params: list[Tensor]) -> None:
        self._unscaled = {p: (weakref.ref(p.grad), _torch.version(p.grad)) for p in params if p.grad is not None}

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clips the unscaled gradients and returns their norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        unscaled = list(filter(self._is_unscaled, self._unscaled))
        norm = clip_grad_norm_(list(master_params(self)), max_norm, norm_type)
        self._note_unscaled(unscaled)
        return norm

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group, or None after an overflow."""
        if self.overflow:
            return None
        return [[None if p.grad is None else p.grad.detach() for p in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the masters and the model, unless the gradients overflowed. A closure must call `backward`."""
        if self.overflow and closure is None:
            print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")
            _torch.mark_stepped(self.optimizer)  # or a scheduler warns that it was stepped first
            return None
        self._follow_weights(for_replays=True)
        arguments = () if closure is None else (lambda: self._evaluate(closure),)
        try:
            return self._step_and_copy(lambda: self.optimizer.step(*arguments))
        finally:
            self.first_closure_call_this_step, self._grads_scale = True, None

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if not self.first_closure_call_this_step:
            self._copy_to_model()
        self.first_closure_call_this_step = False
        while True:
            scale, loss = self.loss_scale, closure()
            self._follow_weights()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise RuntimeError(
                    f"FP16_Optimizer: the closure's gradients overflow even at the least loss scale, {scale};"
                    " look for an inf or NaN in the loss, and see that the closure calls zero_grad()"
                )
            print(f"Gradient overflow within the closure.  Running it again, reducing loss scale to {self.loss_scale}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[master.detach() for master in group] for group in self.fp32_from_fp16_groups],
            **self._saved_places(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the scaler, the optimizer and the masters. The model has its own `load_state_dict`."""
        keys = "dynamic_loss_scale", "overflow", "first_closure_call_this_step", "optimizer_state_dict"
        checkpoints.check_keys(_NAME, state_dict, ("loss_scaler", "fp32_from_fp16", *keys))
        scaler, inner, groups = (state_dict[key] for key in ("loss_scaler", "optimizer_state_dict", "fp32_from_fp16"))
        if not isinstance(scaler, LossScaler):
            raise ValueError(f"{_NAME}: the checkpoint's loss_scaler is {scaler!r}; pass what state_dict() returned")
        checkpoints.checked_positive(_NAME, scaler.loss_scale(), "loss scale")
        checkpoints.checked_count(_NAME, scaler._unskipped, "the checkpoint's count of unskipped steps")
        saved = [master for group in checked_lists(groups, "fp32_from_fp16") for master in group]
        places = state_dict.get(_masters.PLACES_KEY)
        self._load(_NAME, lambda: self.optimizer.load_state_dict(inner), inner, saved, places)
        self.loss_scaler = copy.copy(scaler)
        self.dynamic_loss_scale, self.overflow = state_dict["dynamic_loss_scale"], bool(state_dict["overflow"])
        self.first_closure_call_this_step = state_dict["first_closure_call_this_step"]
