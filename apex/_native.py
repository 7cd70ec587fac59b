"""Finds and loads the native library, and explains a failure."""

import functools
import os

import torch

KERNEL_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})


@functools.cache
def serves(device: torch.device) -> bool:
    """Whether native code runs on this device. The first call loads the library."""
    path = os.environ.get("APEX_NATIVE_LIBRARY")
    if not path:
        return False
    torch.ops.load_library(path)
    return device.type in ("cpu", "cuda")
