"""The product of a parallel linear layer, whose backward communicates while it multiplies."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops import backend, op, weight_gradient
from apex.transformer import _collectives, parallel_state
from apex.transformer.tensor_parallel import mappings


def _main_grad(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise RuntimeError(
            f"gradient_accumulation_fusion adds to `weight.main_grad`, which the weight of shape {list(weight.shape)}"
            " lacks; set it to float32 zeros of that shape"
        )
    return main_grad


class _Spec(NamedTuple):
    find_main_grad: Callable[[], Tensor] | None
    sums_grad: bool
    gathers_rows: bool


def _forward(spec: _Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, op.Saved]:
    """On matrices, so that the output is no view and may be changed in place."""
    return F.linear(_collectives.gather_rows(x) if spec.gathers_rows else x, weight, bias), (x, weight)


def _backward(spec: _Spec, saved: op.Saved, wanted: Sequence[bool], dy: Tensor) -> op.Gradients:
    (x, weight), (needs_dx, needs_dweight, needs_dbias) = saved, wanted
    main_grad = spec.find_main_grad() if needs_dweight and spec.find_main_grad else None
    start_x, start_dx = _moves(spec.sums_grad, spec.gathers_rows)

    # Each move is started before a product that does not need it.
    whole_x = start_x(x) if needs_dweight else None
    dx = start_dx(dy @ weight) if needs_dx else None
    dweight = None
    if whole_x and main_grad is not None:
        weight_gradient.accumulate(whole_x(), dy, main_grad)
    elif whole_x:
        dweight = dy.t() @ whole_x()
    dbias = dy.sum(0) if needs_dbias else None
    return dx() if dx else None, dweight, dbias


_LINEAR = op.Op(
    "ParallelLinear",
    portable=None,
    forward=_forward,
    backward=_backward,
    portable_backward=_backward,
    why_not=op.why_not_function,
    autocast=backend.cast_like_linear,
)

_Start = Callable[[Tensor], _collectives.Pending]


def _at_once(move: Callable[[Tensor], Tensor]) -> _Start:
    def start(tensor: Tensor) -> _collectives.Pending:
        moved = move(tensor)
        return lambda: moved

    return start


_STAY = _at_once(lambda tensor: tensor)


def _moves(sums_grad: bool, gathers_rows: bool) -> tuple[_Start, _Start]:
    """How backward gets the whole input, and how it combines the ranks' gradients of the input."""
    differentiable = torch.is_grad_enabled()
    if gathers_rows and differentiable:
        return (
            _at_once(mappings.gather_from_sequence_parallel_region),
            _at_once(mappings.reduce_scatter_to_sequence_parallel_region),
        )
    if gathers_rows:
        return _collectives.start_gather_rows, _collectives.start_sum_and_keep_rows
    if sums_grad and differentiable:
        return (
            _at_once(mappings.copy_to_tensor_model_parallel_region),
            _at_once(mappings.reduce_from_tensor_model_parallel_region),
        )
    return _STAY, _collectives.start_sum_in_place if sums_grad else _STAY


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    async_grad_allreduce: bool,
    sequence_parallel_enabled: bool,
) -> Tensor:
    """input · weightᵀ + bias, for this rank's rows of the weight.

    `gradient_accumulation_fusion` adds the weight's gradient to `weight.main_grad` and leaves `weight.grad` alone.
    `async_grad_allreduce` sums the input's gradient over the ranks. With `sequence_parallel_enabled` the input is a
    slice of the first dimension: the slices are gathered, again in backward, and their gradient is reduce-scattered.
    """
    communicates = async_grad_allreduce or sequence_parallel_enabled
    ranks = parallel_state.get_tensor_model_parallel_world_size() if communicates else 1
    if ranks == 1 and not gradient_accumulation_fusion:
        return F.linear(input, weight, bias)

    gathers_rows = sequence_parallel_enabled and ranks > 1
    if input.dim() < (2 if gathers_rows else 1) or input.shape[-1] != weight.shape[1]:
        wanted = f"[{'sequence, ' if gathers_rows else ''}..., {weight.shape[1]}]"
        raise RuntimeError(f"a weight of shape {list(weight.shape)} needs an input {wanted}, not {list(input.shape)}")
    leading = list(input.shape[:-1])
    if gathers_rows:
        leading[0] *= ranks
    # Of the parameter and not its cast copy, and not before backward: trainers attach the buffer late.
    find_main_grad = functools.partial(_main_grad, weight) if gradient_accumulation_fusion else None
    spec = _Spec(find_main_grad, async_grad_allreduce and ranks > 1, gathers_rows)
    return _LINEAR(spec, input.reshape(-1, weight.shape[1]), weight, bias).view(*leading, weight.shape[0])
