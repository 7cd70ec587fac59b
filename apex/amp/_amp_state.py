"""What the latest `initialize` chose. Other libraries import these names and read these fields."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class AmpState:
    # These exist only after `initialize`, and clients test for that with hasattr.
    opt_properties: Any
    loss_scalers: list[Any]
    handle: Any
    min_loss_scale: float | None
    max_loss_scale: float

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1


_amp_state = AmpState()


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. After `scale_loss` their gradients are unscaled, ready for clipping."""
    for group in optimizer.param_groups:
        yield from group["params"]


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Prints unless the verbosity is 0, or `rank0` is set and this is another rank."""
    distributed = torch.distributed
    silent_rank = rank0 and distributed.is_available() and distributed.is_initialized() and distributed.get_rank() != 0
    if _amp_state.verbosity > 0 and not silent_rank:
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(msg)
    print(f"Warning:  {msg}")
