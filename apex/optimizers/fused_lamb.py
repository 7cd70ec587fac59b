"""LAMB."""

from torch import Tensor

from apex._ops.multi_tensor import update_functions
from apex._step.groups import Params
from apex._step.precision import Bf16Mode
from apex.optimizers._lamb import Lamb
from apex.optimizers._upstream import refuse_amsgrad


class FusedLAMB(Lamb):
    """Adam with a trust ratio per tensor, for large batches. The keyword-only arguments are FusedAdam's.

    Args:
        grad_averaging: whether the gradient enters the first moment with weight 1 - beta1, or 1.
        max_grad_norm: clips the joint norm of all gradients, and skips the step if that is not finite. 0 or None
            turns both off.
        use_nvlamb: applies the trust ratio also where weight decay is zero.
    """

    multi_tensor_lamb = staticmethod(update_functions.multi_tensor_lamb)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        capturable: bool = False,
        master_weights: bool = False,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        self.adam_w_mode, self.use_nvlamb = int(bool(adam_w_mode)), use_nvlamb
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging}
        super().__init__(params, defaults, set_grad_none, max_grad_norm, capturable, master_weights, bf16_mode, seed)
