"""Sends and receives between neighbouring stages, for schedules of your own.

A received tensor is a new leaf of `tensor_shape` and `dtype` (None: float32) that requires grad. With `async_comm` it
comes as an object whose `get()` waits for it. With `overlap_p2p_comm` nothing waits, and the result ends in a list of
handles to `wait()` on, or None if nothing moves. The other keywords are accepted for upstream's sake and do nothing.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex.transformer.parallel_state import is_pipeline_first_stage, is_pipeline_last_stage
from apex.transformer.pipeline_parallel._transfer import Receive, Send, Transfer


class FutureTensor:
    """A tensor that may still be on its way."""

    def __init__(self, tensor: Tensor, transfer: Transfer) -> None:
        self._tensor, self._transfer = tensor, transfer

    def get(self) -> Tensor:
        self._transfer.wait()
        return self._tensor


_Shape = Sequence[int] | None
_Received = Tensor | FutureTensor | None


def _exchange(
    shape: _Shape,
    dtype: torch.dtype | None,
    lazy: bool,
    *,
    output: Tensor | None = None,
    input_grad: Tensor | None = None,
    recv_prev: bool = False,
    recv_next: bool = False,
    overlap: bool = False,
) -> tuple[_Received, _Received, list[Transfer] | None]:
    """The input from the previous stage, the output's gradient from the next, and the handles."""
    if shape is None and (recv_prev or recv_next):
        raise RuntimeError("tensor_shape is None; receiving needs it, usually as (sequence, microbatch, hidden)")
    odd = next((each.dtype for each in (output, input_grad) if each is not None and each.dtype != torch.float32), None)
    if dtype is None and odd is not None:
        fault = f"a {odd} tensor is sent as it is, and without dtype a stage receives float32; pass dtype at both ends"
        if recv_prev or recv_next:
            raise RuntimeError(fault)
        warnings.warn(fault, RuntimeWarning, stacklevel=3)  # the other end may have been given this dtype
    sends = [
        Send(backward, tensor.to(dtype or tensor.dtype))
        for backward, tensor in ((False, output), (True, input_grad))
        if tensor is not None
    ]
    receives = [
        Receive(backward, shape or (), dtype or torch.float32)
        for backward, wanted in ((False, recv_prev), (True, recv_next))
        if wanted
    ]
    if not sends and not receives:
        return None, None, None
    transfer = Transfer(sends, receives)
    # A lone send has no future to keep it alive, so it waits.
    if not overlap and not (lazy and receives):
        transfer.wait()
    leaves = (tensor.requires_grad_(tensor.is_floating_point()) for tensor in transfer.received)
    results = (FutureTensor(leaf, transfer) if lazy else leaf for leaf in leaves)
    return next(results) if recv_prev else None, next(results) if recv_next else None, [transfer]


def recv_forward(
    tensor_shape: _Shape,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> _Received:
    """The previous stage's output; None on the first stage."""
    return _exchange(tensor_shape, dtype, async_comm, recv_prev=not is_pipeline_first_stage())[0]


def recv_backward(
    tensor_shape: _Shape = None,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> _Received:
    """The gradient from the next stage; None on the last stage."""
    return _exchange(tensor_shape, dtype, async_comm, recv_next=not is_pipeline_last_stage())[1]


def send_forward(
    output_tensor: Tensor,
    override_scatter_gather_tensors_in_pipeline: bool = False,
    tensor_shape: _Shape = None,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> None:
    """Does nothing on the last stage."""
    if not is_pipeline_last_stage():
        _exchange(tensor_shape, dtype, async_comm, output=output_tensor)


def send_backward(
    input_tensor_grad: Tensor,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> None:
    """Does nothing on the first stage."""
    if not is_pipeline_first_stage():
        _exchange(tensor_shape, dtype, async_comm, input_grad=input_tensor_grad)


def send_forward_recv_backward(
    output_tensor: Tensor,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> _Received:
    """Trades with the next stage; None on the last stage."""
    if is_pipeline_last_stage():
        return None
    return _exchange(tensor_shape, dtype, async_comm, output=output_tensor, recv_next=True)[1]


def send_backward_recv_forward(
    input_tensor_grad: Tensor,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> _Received:
    """Trades with the previous stage; None on the first stage."""
    if is_pipeline_first_stage():
        return None
    return _exchange(tensor_shape, dtype, async_comm, input_grad=input_tensor_grad, recv_prev=True)[0]


def send_forward_recv_forward(
    output_tensor: Tensor | None,
    recv_prev: bool,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    overlap_p2p_comm: bool = False,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> Any:
    """Passes outputs along a ring, in which the first stage follows the last."""
    received, _, handles = _exchange(
        tensor_shape, dtype, async_comm, output=output_tensor, recv_prev=recv_prev, overlap=overlap_p2p_comm
    )
    return (received, handles) if overlap_p2p_comm else received


def send_backward_recv_backward(
    input_tensor_grad: Tensor | None,
    recv_next: bool,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    overlap_p2p_comm: bool = False,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> Any:
    """Passes gradients back along the ring."""
    _, received, handles = _exchange(
        tensor_shape, dtype, async_comm, input_grad=input_tensor_grad, recv_next=recv_next, overlap=overlap_p2p_comm
    )
    return (received, handles) if overlap_p2p_comm else received


def send_forward_backward_recv_forward_backward(
    output_tensor: Tensor | None,
    input_tensor_grad: Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    tensor_shape: _Shape,
    *,
    dtype: torch.dtype | None = None,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    sync_batch_comm: bool = True,
    overlap_p2p_comm: bool = False,
    batch_p2p_comm: bool = True,
    timers: object = None,
) -> tuple[Any, ...]:
    """Both ways along the ring. Returns the input, then the output's gradient."""
    results = _exchange(
        tensor_shape,
        dtype,
        async_comm,
        output=output_tensor,
        input_grad=input_tensor_grad,
        recv_prev=recv_prev,
        recv_next=recv_next,
        overlap=overlap_p2p_comm,
    )
    return results if overlap_p2p_comm else results[:2]
