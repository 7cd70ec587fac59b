"""`amp_C`'s scaling and norms. `chunk_size` is a tuning hint of upstream's that no kernel here needs."""

import torch
from torch import Tensor

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.calls import TensorLists, extension_function, operands_of
from apex._ops.multi_tensor.table import Scalar


@extension_function
def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar) -> None:
    """Lists x, y: y = scale * x. Sets the flag if x is not finite."""
    if operands := operands_of("multi_tensor_scale", noop_flag, tensor_lists, (0, 1)):
        arithmetic.scale(operands, scale, noop_flag)


@extension_function
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, a: Scalar, b: Scalar, arg_to_check: int
) -> None:
    """Lists x, y, z: z = a * x + b * y. Sets the flag if x (0), y (1) or either (-1) is not finite."""
    if arg_to_check not in (-1, 0, 1):
        raise ValueError(f"multi_tensor_axpby: arg_to_check is {arg_to_check!r}; pass 0 for x, 1 for y or -1 for both")
    if operands := operands_of("multi_tensor_axpby", noop_flag, tensor_lists, (0, 1, 2), written_from=2):
        arithmetic.axpby(operands, a, b, noop_flag, (bool(arg_to_check != 1), bool(arg_to_check != 0)))


@extension_function
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_python: bool | None = None
) -> tuple[Tensor, Tensor]:
    """One list. Returns its norm, of shape [1], and if asked each tensor's. Sets the flag if one is not finite."""
    operands = operands_of("multi_tensor_l2norm", noop_flag, tensor_lists, (0,))
    each = arithmetic.norms(operands, 1.0, noop_flag) if operands else None
    return _results(each, noop_flag, per_tensor_python)


@extension_function
def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    inv_scale: Scalar,
    per_tensor_python: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of x * inv_scale; x stays as it is."""
    operands = operands_of("multi_tensor_unscale_l2norm", noop_flag, tensor_lists, (0,))
    each = arithmetic.norms(operands, inv_scale, noop_flag) if operands else None
    return _results(each, noop_flag, per_tensor_python)


@extension_function
def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Scalar, per_tensor_python: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Lists x, y: y = scale * x, returning `multi_tensor_l2norm` of x."""
    operands = operands_of("multi_tensor_l2norm_scale", noop_flag, tensor_lists, (0, 1))
    each = arithmetic.scale_with_norms(operands, scale, noop_flag) if operands else None
    return _results(each, noop_flag, per_tensor_python)


def _results(each: Tensor | None, flag: Tensor, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    each = flag.new_empty(0, dtype=torch.float32) if each is None else each.float()
    return torch.linalg.vector_norm(each, dim=0, keepdim=True), each if per_tensor else each.new_empty(0)


@extension_function
def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Advances a loss scale in place, without a host sync. It backs off after `hysteresis` overflows in a row."""
    tensors = current_scale, growth_tracker, hysteresis_tracker, found_inf
    if any(tensor.numel() != 1 or tensor.device != current_scale.device for tensor in tensors):
        given = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise RuntimeError(f"update_scale_hysteresis: the tensors are {given}; pass one element each, on one device")
    scale, clean_steps, patience, found = (tensor.view(()) for tensor in tensors)
    overflow = found > 0
    patience.copy_(torch.where(overflow, patience - 1, hysteresis))
    grows = ~overflow & (clean_steps + 1 == growth_interval)
    clean_steps.copy_(torch.where(overflow | grows, 0, clean_steps + 1))
    grown = scale * growth_factor
    kept_or_grown = torch.where(grows & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(overflow & (patience <= 0), scale * backoff_factor, kept_or_grown))
    return current_scale
