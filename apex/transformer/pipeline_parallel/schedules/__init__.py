"""The three schedules. Each runs one global batch's forward and backward passes, and accumulates the gradients."""

from collections.abc import Callable
from typing import Any

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel.schedules._arguments import interleavable_microbatches
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_no_pipelining import forward_backward_no_pipelining
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_with_interleaving import (
    _forward_backward_pipelining_with_interleaving,
)
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_without_interleaving import (
    forward_backward_pipelining_without_interleaving,
)

__all__ = [
    "_forward_backward_pipelining_with_interleaving",
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "get_forward_backward_func",
]


def get_forward_backward_func(
    virtual_pipeline_model_parallel_size: int | None, pipeline_model_parallel_size: int
) -> Callable[..., list[Any]]:
    """No pipelining if `parallel_state` has one stage; otherwise 1F1B, interleaved if there is a virtual size."""
    if parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return forward_backward_no_pipelining
    if virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    interleavable_microbatches(pipeline_model_parallel_size)
    return _forward_backward_pipelining_with_interleaving
