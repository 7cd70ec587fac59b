"""The 1F1B schedule: stage p of P holds the activations of at most P - p microbatches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from apex.transformer import parallel_state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel._plan import Pass, Schedule
from apex.transformer.pipeline_parallel._stage import ContextMaker, ForwardStep, Shapes, Stage
from apex.transformer.pipeline_parallel.schedules._arguments import exchanged_shape, single_chunk
from apex.transformer.pipeline_parallel.schedules.common import _required_split_rank
from apex.transformer.pipeline_parallel.utils import get_num_microbatches, unwrap_model


def _output_shapes(
    model: nn.Module, stages: int, tensor_shape: Sequence[int] | None, decoder_length: int | None, sharded: bool
) -> list[Shapes]:
    """What each stage sends on."""
    if stages == 1:
        return [[]]
    shape = exchanged_shape(tensor_shape, sharded)
    if getattr(unwrap_model(model), "model_type", None) is not ModelType.encoder_and_decoder:
        return [[shape]] * stages
    split = _required_split_rank()
    if decoder_length is None and split < stages - 1:
        raise RuntimeError("decoder_sequence_length is None; an encoder-decoder model needs it beside tensor_shape")
    decoder_shape = exchanged_shape(tensor_shape, sharded, decoder_length)
    after_split = [decoder_shape, shape] if split else [decoder_shape]
    return [[shape] if stage < split else after_split for stage in range(stages)]


def forward_backward_pipelining_without_interleaving(
    forward_step_func: ForwardStep,
    batch: Any,
    model: nn.Module | list[nn.Module],
    *,
    forward_only: bool,
    tensor_shape: Sequence[int] | None = None,
    decoder_sequence_length: int | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    deallocate_pipeline_outputs: bool = False,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: ContextMaker | None = None,
    custom_grad_sync_func: Callable[[], object] | None = None,
    sync_batch_comm: bool = True,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Runs all microbatches through the pipeline. Returns their reports on the last stage, and [] elsewhere.

    Only the first stage's last backward runs outside `custom_sync_context_handler()`. The other stages call
    `custom_grad_sync_func()` at the end, while they would otherwise be idle.
    """
    chunks, index = single_chunk(model), parallel_state.get_pipeline_model_parallel_rank()
    schedule = Schedule(parallel_state.get_pipeline_model_parallel_world_size(), get_num_microbatches(), forward_only)
    shapes = _output_shapes(
        chunks[0], schedule.stages, tensor_shape, decoder_sequence_length, sequence_parallel_enabled
    )
    stage = Stage(
        schedule,
        index,
        forward_step_func,
        batch,
        chunks,
        dtype,
        grad_scaler,
        disable_autocast,
        input_shapes=shapes[index - 1] if index else (),
        output_shapes=shapes[index],
        partial_checkpoints=num_micro_batches_with_partial_activation_checkpoints,
        frees_outputs=deallocate_pipeline_outputs,
    )
    last_backward = Pass(True, 0, schedule.microbatches - 1)
    reports = stage.run(custom_sync_context_handler, outside=() if index else {last_backward})
    if index and custom_grad_sync_func and not forward_only:
        custom_grad_sync_func()
    return reports
