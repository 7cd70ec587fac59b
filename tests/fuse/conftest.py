import pytest
import torch

from apex._fuse import guards
from apex._ops import backend


@pytest.fixture
def device(device, monkeypatch):
    """On a CPU too, modules take their fused paths, which then run the ops' portable forms."""
    if device.type == "cpu":

        def on_kernel(*tensors):
            return not torch.compiler.is_compiling() and backend.takes_function(*tensors)

        monkeypatch.setattr(guards, "on_kernel", on_kernel)
        monkeypatch.setattr(
            guards, "autocast_dtype", lambda x: torch.bfloat16 if torch.is_autocast_enabled("cpu") else None
        )
    return device
