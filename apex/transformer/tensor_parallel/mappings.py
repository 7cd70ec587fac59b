"""Differentiable moves of a tensor between the tensor-parallel ranks. With one rank, each returns its argument.

A tensor is either the same on all ranks, cut along its last dimension (the tensor-parallel region), or cut along its
first (the sequence-parallel region).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._ops.backend import as_output
from apex.transformer import parallel_state
from apex.transformer._collectives import (
    gather_columns,
    gather_rows,
    keep_columns,
    keep_rows,
    sum_and_keep_rows,
    sum_over_ranks,
)

_Move = Callable[[Tensor], Tensor]


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, move: _Move, adjoint: _Move) -> Tensor:
        ctx.reverse = adjoint, move
        return as_output(move(tensor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Mapping.apply(grad, *ctx.reverse), None, None


def _map(tensor: Tensor, move: _Move, adjoint: _Move) -> Tensor:
    if parallel_state.get_tensor_model_parallel_world_size() == 1:
        return tensor
    return _Mapping.apply(tensor, move, adjoint)


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """Leaves the tensor as it is, and sums its gradient over the ranks."""
    return _map(input_, _identity, sum_over_ranks)


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """The sum over the ranks."""
    return _map(input_, sum_over_ranks, _identity)


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """This rank's slice of the last dimension."""
    return _map(input_, keep_columns, gather_columns)


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """The ranks' tensors, joined along the last dimension."""
    return _map(input_, gather_columns, keep_columns)


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    """This rank's slice of the first dimension."""
    return _map(input_, keep_rows, gather_rows)


def gather_from_sequence_parallel_region(input_: Tensor, to_model_parallel: bool = True) -> Tensor:
    """The ranks' tensors, joined along the first dimension.

    With `to_model_parallel` each rank does a different part of what follows, so their gradients are summed.
    """
    return _map(input_, gather_rows, sum_and_keep_rows if to_model_parallel else keep_rows)


def reduce_scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    """This rank's slice, along the first dimension, of the sum over the ranks."""
    return _map(input_, sum_and_keep_rows, gather_rows)
