"""Interleaved 1F1B: with V chunks of the model on each stage, the pipeline idles for 1/V as long."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from apex.transformer import parallel_state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel._plan import Pass, Schedule
from apex.transformer.pipeline_parallel._stage import ContextMaker, ForwardStep, Stage
from apex.transformer.pipeline_parallel.schedules._arguments import exchanged_shape, interleavable_microbatches
from apex.transformer.pipeline_parallel.utils import unwrap_model

_SyncFunc = Callable[[Iterator[nn.Parameter]], object]


def _check_chunks(model: object) -> None:
    if not isinstance(model, list) or not model:
        raise RuntimeError(f"interleaving needs build_model's list of chunks as the model, not {type(model).__name__}")
    expected = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    if expected not in (None, len(model)):
        raise RuntimeError(f"the model has {len(model)} chunks, but the virtual pipeline size is {expected}")
    if getattr(unwrap_model(model[0]), "model_type", None) is ModelType.encoder_and_decoder:
        raise RuntimeError("an encoder-decoder model cannot be interleaved; leave the virtual pipeline size None")


def _forward_backward_pipelining_with_interleaving(
    forward_step_func: ForwardStep,
    batch: Any,
    model: list[nn.Module],
    *,
    forward_only: bool,
    tensor_shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    deallocate_pipeline_outputs: bool = False,
    async_comm: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: ContextMaker | None = None,
    custom_grad_sync_func: _SyncFunc | None = None,
    custom_param_sync_func: _SyncFunc | None = None,
    sync_batch_comm: bool = True,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    overlap_p2p_comm: bool = False,
    batch_p2p_comm: bool = True,
    **kwargs: Any,
) -> list[Any]:
    """Runs all microbatches through the pipeline. Returns their reports on the last stage, and [] elsewhere.

    `custom_param_sync_func` gets a chunk's parameters before its first forward, and `custom_grad_sync_func` after its
    last backward. Without the latter, that backward runs outside `custom_sync_context_handler()`.
    """
    _check_chunks(model)
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    schedule = Schedule(stages, interleavable_microbatches(stages), forward_only, interleaved=len(model))
    shapes = [exchanged_shape(tensor_shape, sequence_parallel_enabled)]
    stage = Stage(
        schedule,
        parallel_state.get_pipeline_model_parallel_rank(),
        forward_step_func,
        batch,
        model,
        dtype,
        grad_scaler,
        disable_autocast,
        input_shapes=shapes,
        output_shapes=shapes,
        partial_checkpoints=num_micro_batches_with_partial_activation_checkpoints,
        frees_outputs=deallocate_pipeline_outputs,
    )
    first_forwards = [Pass(False, chunk, 0) for chunk in range(len(model))]
    last_backwards = [Pass(True, chunk, schedule.microbatches - 1) for chunk in range(len(model))]

    def calls(sync: _SyncFunc | None, passes: list[Pass]) -> dict[Pass, Callable[[], object]]:
        return {own: functools.partial(sync, model[own.chunk].parameters()) for own in passes} if sync else {}

    return stage.run(
        custom_sync_context_handler,
        outside=() if custom_grad_sync_func else last_backwards,
        before=calls(custom_param_sync_func, first_forwards),
        after=calls(custom_grad_sync_func, last_backwards),
    )
