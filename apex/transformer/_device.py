"""Where a process keeps the tensors that it makes from nothing."""

import torch


def current_device() -> torch.device:
    """The current CUDA device, or the CPU if there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
