"""`amp_C`'s optimizer steps. `chunk_size` is a tuning hint of upstream's that no kernel here needs.

A `mode` of 0 adds weight decay to the gradient, and 1 decouples it. No function advances `step`.
"""

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic, rules
from apex._ops.multi_tensor.calls import TensorLists, checked_count, extension_function, operands_of, per_tensor
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar
from apex._ops.multi_tensor.update import Step, clip_factor, rehearse, store_direction, update

# Which of the caller's lists fills the gradient, parameter, companion and state columns.
_ONE_STATE = (0, 1, None, 2)
_TWO_STATES = (0, 1, None, 2, 3)
_ONE_STATE_AND_COPY = (0, 1, 3, 2)
_TWO_STATES_AND_OUTPUT = (0, 1, 4, 2, 3)
_TWO_STATES_AND_MASTER = (0, 4, 1, 2, 3)


@extension_function
def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    epsilon: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: Scalar,
) -> None:  # fmt: skip
    """Lists g, p, m, v. The flag is unused, as upstream."""
    name = "multi_tensor_adam"
    rule = rules.Adam.of(
        rules.decay(weight_decay, mode), rules.checked_betas(name, (beta1, beta2)), epsilon, bias_correction
    )
    if operands := operands_of(name, noop_flag, tensor_lists, _TWO_STATES):
        update(operands, rule, Step(lr, checked_count(name, step, bias_correction)))


@extension_function
def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    epsilon: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: Scalar, inv_scale: Scalar,
) -> None:  # fmt: skip
    """Lists g, p, m, v, and optionally the fp32 masters. Unscales g in place, and does nothing if the flag is set."""
    name = "multi_tensor_adam_capturable"
    rule = rules.Adam.of(
        rules.decay(weight_decay, mode), rules.checked_betas(name, (beta1, beta2)), epsilon, bias_correction
    )
    if operands := operands_of(name, noop_flag, tensor_lists, _TWO_STATES, _TWO_STATES_AND_MASTER, written_from=0):
        update(
            operands, rule, Step(lr, checked_count(name, step, bias_correction), inv_scale, noop_flag, store_grad=True)
        )


@extension_function
def multi_tensor_adam_capturable_master(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    epsilon: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: Scalar, inv_scale: Scalar,
) -> None:  # fmt: skip
    """Lists g, p, m, v, master: `multi_tensor_adam_capturable` on the master, which is then rounded into p."""
    if len(tensor_lists) != 5:
        raise RuntimeError(f"multi_tensor_adam_capturable_master: tensor_lists holds {len(tensor_lists)} lists; pass 5")
    settings = lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay, inv_scale
    multi_tensor_adam_capturable(chunk_size, noop_flag, tensor_lists, *settings)


@extension_function
def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, wd: Scalar, momentum: Scalar, dampening: Scalar,
    lr: Scalar, nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:  # fmt: skip
    """Lists g, p, buffer, and optionally a copy that receives p. Does nothing if the flag is set."""
    name = "multi_tensor_sgd"
    if operands := operands_of(name, noop_flag, tensor_lists, _ONE_STATE, _ONE_STATE_AND_COPY):
        if not momentum:
            operands = Operands([*operands.columns[:-1], None], (), operands.describe)
        decays = rules.decay(wd, wd_after_momentum)
        rule = rules.Sgd(*decays, momentum, 1 - dampening, bool(nesterov), bool(first_run or not momentum))
        update(operands, rule, Step(lr, grad_factor=scale, skip=noop_flag))


@extension_function
def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, epsilon: Scalar, mode: int,
    weight_decay: Scalar,
) -> None:  # fmt: skip
    """Lists g, p, sum. The flag is unused, as upstream."""
    if operands := operands_of("multi_tensor_adagrad", noop_flag, tensor_lists, _ONE_STATE):
        update(operands, rules.Adagrad(*rules.decay(weight_decay, mode), epsilon), Step(lr))


@extension_function
def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, grad_norms: Tensor, lr: Scalar, beta1: Scalar,
    beta2: Scalar, epsilon: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int,
    mode: int, norm_type: int,
) -> None:  # fmt: skip
    """Lists g, p, m. `grad_norms` holds each tensor's running norm. Sets the flag if a norm of g is not finite."""
    name = "multi_tensor_novograd"
    betas, count = rules.checked_betas(name, (beta1, beta2)), checked_count(name, step, bias_correction)
    rules.check_norm_type(name, norm_type)
    if operands := operands_of(name, noop_flag, tensor_lists, _ONE_STATE):
        running = per_tensor(name, "grad_norms", grad_norms, operands).reshape(-1).to(operands.device)
        current = arithmetic.norms(operands, nonfinite=noop_flag, maximum=bool(norm_type == 0))
        blended = rules.blend_norms(running, current, betas[1], norm_type)
        rule = rules.NovoGrad.of(weight_decay, mode, betas, blended, epsilon, bias_correction, grad_averaging)
        update(operands, rule, Step(lr, count))
        grad_norms.copy_(blended.view_as(grad_norms))


@extension_function
def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    epsilon: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Scalar, max_grad_norm: Scalar | None, use_nvlamb_python: bool | None = None,
) -> None:  # fmt: skip
    """Lists g, p, m, v. Sets the flag if the norm of a parameter or of its update is not finite."""
    name = "multi_tensor_lamb"
    betas, count = rules.checked_betas(name, (beta1, beta2)), checked_count(name, step, bias_correction)
    rule = rules.Adam.of(rules.decay(weight_decay, mode), betas, epsilon, bias_correction, grad_averaging)
    if operands := operands_of(name, noop_flag, tensor_lists, _TWO_STATES):
        factor = clip_factor(global_grad_norm, max_grad_norm)
        _lamb(operands, rule, Step(lr, count, factor), noop_flag, weight_decay, use_nvlamb_python)


@extension_function
def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Scalar, beta1: Scalar, beta2: Scalar,
    epsilon: Scalar, step: Scalar, bias_correction: int, weight_decay: Scalar, grad_averaging: int, mode: int,
    global_grad_norm: Scalar, max_grad_norm: Scalar | None, use_nvlamb_python: bool | None, found_inf: Tensor,
    inv_scale: Scalar,
) -> None:  # fmt: skip
    """`multi_tensor_lamb` on g * inv_scale, with an optional fifth list that receives p.

    The norm and its limit are in scaled units. Does nothing if the flag is set; `found_inf` is unused, as upstream.
    """
    name = "multi_tensor_lamb_mp"
    betas, count = rules.checked_betas(name, (beta1, beta2)), checked_count(name, step, bias_correction)
    rule = rules.Adam.of(rules.decay(weight_decay, mode), betas, epsilon, bias_correction, grad_averaging)
    if operands := operands_of(name, noop_flag, tensor_lists, _TWO_STATES, _TWO_STATES_AND_OUTPUT):
        factor = clip_factor(global_grad_norm, max_grad_norm) * inv_scale
        # The flag as it is now: one that this call sets must not stop it.
        _lamb(operands, rule, Step(lr, count, factor, noop_flag.clone()), noop_flag, weight_decay, use_nvlamb_python)


def _lamb(operands: Operands, rule: rules.Adam, step: Step, flag: Tensor, weight_decay: Scalar, nvlamb: object) -> None:
    update(operands, rule, step, _trusted(rehearse(operands, rule, step, flag), weight_decay, nvlamb))


def _trusted(norms: Tensor, weight_decay: Scalar, nvlamb: object) -> Tensor:
    """Without weight decay only NVLAMB uses trust ratios; zero norms turn them off."""
    if nvlamb:
        return norms
    if isinstance(weight_decay, Tensor) and not weight_decay.is_cpu:
        return norms.where(weight_decay.to(norms.device).reshape(()) != 0, 0.0)
    return norms if weight_decay else torch.zeros_like(norms)


@extension_function
def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_decay: Tensor, step: Scalar,
    beta1: Scalar, beta2: Scalar, epsilon: Scalar, global_grad_norm: Scalar, max_global_grad_norm: Scalar | None,
) -> None:  # fmt: skip
    """Lists g, p, m, v, u: advances m and v, and leaves LAMB's direction in u. Here `step` counts from 0."""
    name = "multi_tensor_lamb_stage1_cuda"
    betas, count = rules.checked_betas(name, (beta1, beta2)), checked_count(name, step + 1, True)
    if operands := operands_of(name, noop_flag, tensor_lists, _TWO_STATES_AND_OUTPUT, written_from=2):
        decays = rules.decay(per_tensor(name, "per_tensor_decay", per_tensor_decay, operands), True)
        factor = clip_factor(global_grad_norm, max_global_grad_norm)
        store_direction(operands, rules.Adam.of(decays, betas, epsilon, True), Step(0.0, count, factor))


@extension_function
def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, lr: Scalar, weight_decay: Scalar, use_nvlamb_python: bool | None = None,
) -> None:  # fmt: skip
    """Lists p, u: p -= lr * ratio * u, from the given norms. `weight_decay` only decides whether the ratio applies."""
    name = "multi_tensor_lamb_stage2_cuda"
    if operands := operands_of(name, noop_flag, tensor_lists, (1, 0, None, None)):
        given = {"per_tensor_param_norm": per_tensor_param_norm, "per_tensor_update_norm": per_tensor_update_norm}
        norms = torch.stack([per_tensor(name, *item, operands).reshape(-1) for item in given.items()])
        update(operands, rules.Sgd(), Step(lr), _trusted(norms, weight_decay, use_nvlamb_python))
