"""fp32 copies that stand in for an optimizer's 16-bit parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from apex._step.state import HALF_DTYPES
from apex.amp import _gradients


class MasterWeights:
    """The masters of one optimizer. The lists, under upstream's names, always follow its `param_groups`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._model_of: dict[Tensor, Tensor] = {}

    def _make_masters(self) -> None:
        """Gives a master to each trainable 16-bit parameter that lacks one."""
        master_of: dict[Tensor, Tensor] = {}
        for group in self.optimizer.param_groups:
            params = group["params"]  # changed in place: some optimizers keep a second reference to it
            for index, param in enumerate(params):
                if param.dtype in HALF_DTYPES and param.requires_grad:
                    # A program that rebuilds its groups puts back parameters that have one already.
                    master_of = master_of or {model: master for master, model in self._model_of.items()}
                    if param not in master_of:
                        master_of[param] = self._master_for(param)
                    params[index] = master_of[param]

    def _master_for(self, param: Tensor) -> Tensor:
        with torch.inference_mode(False):
            master = nn.Parameter(param.detach().float())
        self._model_of[master] = param
        if (state := self.optimizer.state.pop(param, None)) is not None:
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                    state[key] = value.float()
            self.optimizer.state[master] = state
        return master

    def _copy_to_model(self) -> None:
        _gradients.scale(list(self._model_of.items()), 1.0)

    def _clear_model_grads(self, set_to_none: bool) -> None:
        clear_grads(list(self._model_of.values()), set_to_none)

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if p in self._model_of] for group in self.optimizer.param_groups]

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[self._model_of[master] for master in group] for group in self.fp32_from_fp16_groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return [
            [p for p in group["params"] if p.requires_grad and p.dtype not in HALF_DTYPES and p not in self._model_of]
            for group in self.optimizer.param_groups
        ]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return [master for group in self.fp32_from_fp16_groups for master in group]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return [param for group in self.fp16_groups for param in group]

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [param for group in self.fp32_from_fp32_groups for param in group]


def clear_grads(params: list[Tensor], set_to_none: bool) -> None:
    for param in params:
        if set_to_none:
            param.grad = None
        elif (grad := param.grad) is not None:
            (grad if grad.grad_fn is None else grad.detach_()).requires_grad_(False).zero_()


def check_saved(owner: str, saved: list[Tensor], masters: list[Tensor]) -> None:
    if len(saved) != len(masters):
        fault = f"has {len(saved)} master weights, and this optimizer {len(masters)}"
    else:
        shapes = ((tuple(old.shape), tuple(new.shape)) for old, new in zip(saved, masters, strict=True))
        fault = next((f"has a master of shape {old} in place of {new}" for old, new in shapes if old != new), "")
    if fault:
        raise ValueError(f"{owner}: the checkpoint {fault}; build the model and the optimizer as when it was saved")


@torch.no_grad()
def restore(saved: list[Tensor], masters: list[Tensor]) -> None:
    for old, master in zip(saved, masters, strict=True):
        master.copy_(old)
