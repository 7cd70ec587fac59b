"""Where a process keeps the tensors that it makes from nothing."""

import torch


def _has_cuda() -> bool:
    return torch.cuda.is_available()


def current_device() -> torch.device:
    """The current CUDA device, or the CPU if there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if _has_cuda() else torch.device("cpu")
