import pytest

from apex.transformer import parallel_state, tensor_parallel
from tests.transformer.support import clean_state


@pytest.fixture
def one_rank(device):
    """Tensor parallelism over one rank, which needs no process group."""
    with clean_state(device):
        parallel_state.set_tensor_model_parallel_world_size(1)
        parallel_state.set_tensor_model_parallel_rank(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield device


@pytest.fixture
def no_groups():
    with clean_state():
        yield
