import warnings

import pytest

from tests.graphs.cpu_pool import graphs_on


@pytest.fixture
def device(device):
    """CUDA with its graphs, or the CPU with their stand-in. A refusal that a test does not expect fails it."""
    with graphs_on(device), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*runs without a CUDA graph")
        yield device
