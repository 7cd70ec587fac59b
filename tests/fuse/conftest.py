import pytest


@pytest.fixture
def device(kernel_device):
    """Off a GPU, fused modules would run their own code, so here the kernels have stand-ins."""
    return kernel_device
