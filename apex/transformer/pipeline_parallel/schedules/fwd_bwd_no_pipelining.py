"""Gradient accumulation on a single stage."""

from typing import Any

import torch
from torch import nn

from apex.transformer.pipeline_parallel._plan import Pass, Schedule
from apex.transformer.pipeline_parallel._stage import ContextMaker, ForwardStep, Stage
from apex.transformer.pipeline_parallel.schedules._arguments import single_chunk
from apex.transformer.pipeline_parallel.utils import get_num_microbatches


def forward_backward_no_pipelining(
    forward_step_func: ForwardStep,
    batch: Any,
    model: nn.Module | list[nn.Module],
    *,
    forward_only: bool,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    custom_sync_context_handler: ContextMaker | None = None,
    **kwargs: Any,
) -> list[Any]:
    """Runs forward and backward for each microbatch in turn, and returns their reports.

    All microbatches but the last run within `custom_sync_context_handler()`.
    """
    schedule = Schedule(1, get_num_microbatches(), forward_only)
    stage = Stage(schedule, 0, forward_step_func, batch, single_chunk(model), dtype, grad_scaler, disable_autocast)
    last = schedule.microbatches - 1
    return stage.run(custom_sync_context_handler, outside={Pass(False, 0, last), Pass(True, 0, last)})
