import torch


def can_capture():
    """Whether torch's grouped GEMM, in bf16, does without waiting for this GPU."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)
