"""The process's microbatch calculator, and helpers for a training loop."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands
from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.microbatches import NumMicroBatchesCalculator, build_num_microbatches_calculator
from apex.transformer.tensor_parallel.layers import param_is_not_tensor_parallel_duplicate

#: Other libraries read and assign this name.
_GLOBAL_NUM_MICROBATCHES_CALCULATOR: NumMicroBatchesCalculator | None = None


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    """Tells the schedules how a batch is cut. `rampup_batch_size` is None or [start, increment, samples]."""
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is not None:
        raise AssertionError(
            "the microbatch calculator is already set up; _reconfigure_microbatch_calculator replaces it"
        )
    _reconfigure_microbatch_calculator(rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size)


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = build_num_microbatches_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def _calculator() -> NumMicroBatchesCalculator:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
        raise AssertionError(
            "there is no microbatch calculator yet; call pipeline_parallel.utils.setup_microbatch_calculator first"
        )
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR


def get_micro_batch_size() -> int:
    return _calculator().micro_batch_size


def get_num_microbatches() -> int:
    return _calculator().get()


def get_current_global_batch_size() -> int:
    return _calculator().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    _calculator().update(consumed_samples, consistency_check)


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """The k-th run of rows of each tensor in a list or tuple. Any other kind of batch is returned whole."""
    if not isinstance(batch, (list, tuple)):
        return batch
    size = get_micro_batch_size()
    start, end = k * size, (k + 1) * size
    for index, tensor in enumerate(batch):
        if not 0 <= start < end <= len(tensor):
            raise AssertionError(
                f"microbatch {k} of size {size} needs rows {start} to {end - 1}, but item {index} of the batch has"
                f" {len(tensor)} rows; pass this rank's share of the global batch, with samples along dimension 0"
            )
    return [tensor[start:end] for tensor in batch]


def listify_model(model: nn.Module | list[nn.Module]) -> list[nn.Module]:
    return model if isinstance(model, list) else [model]


def unwrap_model(model: Any, module_instances: type | tuple[type, ...] = (DistributedDataParallel,)) -> Any:
    """The module inside any wrappers of these classes. A list gives a list."""
    if isinstance(model, list):
        return [unwrap_model(chunk, module_instances) for chunk in model]
    while isinstance(model, module_instances):
        model = model.module  # type: ignore[attr-defined]
    return model


def param_is_not_shared(param: Tensor) -> bool:
    """False for a copy, marked `shared`, of a parameter that another stage owns."""
    return not getattr(param, "shared", False)


@torch.no_grad()
def calc_params_l2_norm(model: nn.Module | list[nn.Module], bf16: bool) -> float:
    """The norm of the whole model's parameters, each counted once. Sums are at least fp32, whatever `bf16` says."""
    group = parallel_state.get_model_parallel_group()
    counted: list[Tensor] = [
        param
        for param in nn.ModuleList(listify_model(model)).parameters()
        if param_is_not_shared(param) and param_is_not_tensor_parallel_duplicate(param)
    ]
    squares = torch.zeros((), dtype=torch.float64, device=current_device())
    if counted:
        norms = arithmetic.norms(Operands([counted], [], lambda row, _: f"calc_params_l2_norm: parameter {row}"))
        squares += norms.to(squares).square().sum()
    dist.all_reduce(squares, group=group)
    return squares.sqrt().item()


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    """The mean over the replicas of each scalar, as one detached vector."""
    group = parallel_state.get_data_parallel_group()
    totals = torch.cat([loss.detach().reshape(1) for loss in losses])
    dist.all_reduce(totals, group=group)
    return totals / group.size()


def get_ltor_masks_and_position_ids(
    data: Tensor, eod_token: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For tokens [b, s]: the attention mask [1 or b, 1, s, s], True where hidden; the loss mask; and the positions.

    A document ends with its `eod_token`. The flags restart the positions with each document, hide earlier documents,
    and take that token out of the loss.
    """
    if data.dim() != 2:
        raise RuntimeError(f"the tokens must be [batch, sequence], not {list(data.shape)}")
    places = torch.arange(data.shape[1], device=data.device)
    is_end = data == eod_token
    # Rolling brings a row's last token round to place 0, where a start changes nothing.
    document_starts = (is_end.roll(1, 1) * places).cummax(1).values
    hidden = (places > places[:, None])[None, None]
    if reset_attention_mask:
        hidden = hidden | (places < document_starts[:, None, :, None])
    loss_mask = (~is_end if eod_mask_loss else torch.ones_like(is_end)).float()
    return hidden, loss_mask, places - document_starts if reset_position_ids else places.repeat(len(data), 1)
