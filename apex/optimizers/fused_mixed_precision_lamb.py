"""LAMB with master weights, and its counters on the device."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import update_functions
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode
from apex._step.state import HALF_DTYPES
from apex.optimizers._lamb import Lamb
from apex.optimizers._upstream import refuse_amsgrad


class FusedMixedPrecisionLamb(Lamb):
    """FusedLAMB, always capturable. The keyword-only arguments are FusedAdam's.

    Args:
        step: the count to start from.
        reduced_precision_dtype: parameters of this dtype are updated through an fp32 copy.
    """

    _pickled_attributes = (*Lamb._pickled_attributes, "reduced_precision_dtype")
    _set_grad_none_default = None

    multi_tensor_lamb = staticmethod(update_functions.multi_tensor_lamb_mp)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        *,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
    ) -> None:
        refuse_amsgrad("FusedMixedPrecisionLamb", amsgrad)
        if bf16_mode != "nearest" and reduced_precision_dtype is not None:
            raise ValueError(
                f"FusedMixedPrecisionLamb: bf16_mode={bf16_mode!r} replaces master weights;"
                " leave out reduced_precision_dtype"
            )
        self.adam_w_mode, self.use_nvlamb = int(bool(adam_w_mode)), use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        defaults = {"lr": lr, "step": int(step), "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging}
        super().__init__(
            params, defaults, None, max_grad_norm, True, reduced_precision_dtype is not None, bf16_mode, seed
        )

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """Each group's master weights, with None for a parameter that has none."""
        return self._master_groups(lambda param: None)

    def _has_master(self, param: Tensor) -> bool:
        return param.dtype == self.reduced_precision_dtype and param.dtype in HALF_DTYPES

    def _take_keywords(self, kwargs: dict[str, Any]) -> Any:
        return kwargs.pop("grad_scaler", None)
